"""Random actions for many rows at once, spread as the space's own `sample` spreads them."""

import copy
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from asyncrl.data import AgentSpec, Decision, Rows
from asyncrl.data.spaces import NUMERIC, Space, assemble, has_mask, leaves
from asyncrl.data.trees import Tree, follow
from asyncrl.nets.heads import ActionHeads


class RandomPolicy:
    """A policy that acts at random.

    It chooses only what the observation's mask allows, if all its actions are numbers.
    """

    def __init__(
        self, observation_space: Space, action_space: Space, seed: int | None = None
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._seed = seed
        self._space = copy.deepcopy(action_space)
        self._space.seed(seed)
        self._leaves = leaves(self._space)
        self._rng = np.random.default_rng(seed)
        is_numeric = all(isinstance(leaf, NUMERIC) for _, leaf in self._leaves)
        self._heads = None
        if has_mask(observation_space) and is_numeric:
            self._heads = ActionHeads(observation_space, action_space, {})

    @classmethod
    def of(cls, spec: AgentSpec) -> Self:
        """Return one for an agent's spaces and seed."""
        return cls(spec.observation_space, spec.action_space, spec.seed)

    def reseeded(self, seed: int) -> "RandomPolicy":
        """Return a copy that draws from another seed."""
        return RandomPolicy(self.observation_space, self.action_space, seed)

    def observing(self, observation_space: Space) -> "RandomPolicy":
        """Return a copy for other observations, such as its own with an env's mask added."""
        return RandomPolicy(observation_space, self.action_space, self._seed)

    def initial_state(self, count: int) -> Tree:
        return ()

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        """Draw an action for each row, whether or not it is to `explore`."""
        count = len(rows.streams)
        parts = [_sample(leaf, count, self._rng) for _, leaf in self._leaves]
        if heads := self._heads:
            allowed = heads.to_action(heads.sample(heads.level(rows.observation, count), self._rng))
            for number in np.flatnonzero(heads.masked):
                parts[number] = follow(allowed, self._leaves[number][0])
        return Decision(assemble(self._space, iter(parts)))


def _sample(space: Space, count: int, rng: np.random.Generator) -> Any:
    shape: Any = (count, *(space.shape or ()))
    match space:
        case spaces.Discrete():
            return (rng.random(shape) * space.n).astype(space.dtype) + space.start
        case spaces.MultiDiscrete():
            return (rng.random(shape) * space.nvec).astype(space.dtype) + space.start
        case spaces.MultiBinary():
            return rng.integers(2, size=shape, dtype=np.int8)
        case spaces.Box() if space.low.dtype.kind == "f" and space.is_bounded():
            share = rng.random(shape)
            return np.asarray(space.low * (1 - share) + space.high * share, space.dtype)
    if isinstance(space, NUMERIC):
        return np.array([space.sample() for _ in range(count)], space.dtype)
    return np.fromiter((space.sample() for _ in range(count)), object, count)
