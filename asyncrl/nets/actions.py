"""The two kinds of action that a value of each action can be learned for."""

import numpy as np
from gymnasium import spaces

from asyncrl.data import AgentSpec
from asyncrl.data.spaces import Space, assemble, numeric_leaves
from asyncrl.data.trees import Array, Tree, follow
from asyncrl.errors import UsageError
from asyncrl.nets.distributions import Gaussian, SquashedGaussian
from asyncrl.nets.heads import ActionHeads


class DiscreteHead:
    """One Discrete action, as an index from 0."""

    def __init__(self, spec: AgentSpec) -> None:
        (self._path, space), *others = numeric_leaves(spec.action_space)
        if others or not isinstance(space, spaces.Discrete):
            raise UsageError(
                f"DQN makes one choice, so it can't act in {spec.action_space}. Use a Discrete "
                "space; or sac for a Box, and ppo for any."
            )
        self.size, self._start = int(space.n), space.start
        self.heads = ActionHeads(spec.observation_space, spec.action_space, {})

    def forbidden(self, observation: Tree, count: int) -> Array | None:
        """Return what each observation's mask rules out. One that allows nothing allows all."""
        mask = self.heads.mask(observation, count)
        return None if mask is None else ~mask & mask.any(1, keepdims=True)

    def to_action(self, index: Array) -> Tree:
        return self.heads.to_action(index[:, None])

    def from_action(self, action: Tree) -> Array:
        return np.asarray(follow(action, self._path).astype(np.int64) - self._start)


class ContinuousHead:
    """Any nesting of bounded Boxes, as one vector whose entries go from -1 to 1."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._leaves = numeric_leaves(space)
        try:
            self.scales = [SquashedGaussian(leaf) for _, leaf in self._leaves]
        except ValueError as error:
            raise UsageError(
                f"this algorithm can't act in {space}, since {error}. Use Boxes with bounds; or "
                "dqn for a Discrete space, and ppo for any."
            ) from None
        self._ends = np.cumsum([scale.width for scale in self.scales])
        self.size = int(self._ends[-1])
        self.distribution = SquashedGaussian(spaces.Box(-1, 1, (self.size,)))

    def to_action(self, unit: Array) -> Tree:
        parts = zip(self.scales, np.split(unit, self._ends[:-1], 1), strict=True)
        return assemble(self._space, (Gaussian.to_action(*part) for part in parts))
