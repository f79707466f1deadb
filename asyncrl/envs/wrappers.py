"""Wrappers that settings can name: two that reshape actions, a sum of rewards, and a time limit."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from numpy.typing import ArrayLike

from asyncrl.data.spaces import MASK, Space, Spaces, has_mask, leaves
from asyncrl.data.trees import Path, follow, path_name
from asyncrl.envs.proxy_wrappers import ProxyWrapper, SpacesOnlyEnv, layers_of, takes_turns
from asyncrl.errors import UsageError, suggest

Env = gymnasium.Env[Any, Any]
MAX_BINS = 1 << 16


class NoSuchHead(UsageError):
    """A wrapper found no head to act on. Of many agents, those without one are left unwrapped."""


class SplitHead(gymnasium.ActionWrapper[Any, Any, Any], RecordConstructorArgs):
    """Replaces a Box, MultiDiscrete or MultiBinary head by a Dict with a head for each group.

    `groups` gives each name its indices into the flattened head, and uses every index once.
    `head` is a path such as `arm/joints`, and may be left out if there is only one.
    """

    def __init__(
        self, env: Env, groups: Mapping[str, Sequence[int]], head: str | None = None
    ) -> None:
        RecordConstructorArgs.__init__(self, groups=groups, head=head)
        super().__init__(env)
        kinds = spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary
        found = _find_heads(self, None if head is None else [head], kinds)
        if len(found) > 1:
            names = ", ".join(map(path_name, found))
            raise UsageError(f"SplitHead can't tell which head to split. Give head, from: {names}.")
        [(self._path, self._head)] = found.items()
        size = math.prod(self._head.shape)
        try:
            self._groups = {name: np.array(indices, ndmin=1) for name, indices in groups.items()}
            self._order = np.concatenate(list(self._groups.values()))
        except (AttributeError, ValueError):
            self._order = np.zeros(0)
        if self._order.dtype.kind != "i" or sorted(self._order.tolist()) != list(range(size)):
            raise UsageError(
                f"SplitHead's groups are {groups!r:.80}. Give each name a list of indices, and "
                f"use each from 0 to {size - 1} once, as in {{left: [0, 1], right: [2]}}."
            )
        is_masked = has_mask(env.observation_space) or any(
            hasattr(layer, "action_masks") for layer in layers_of(env)
        )
        is_shuffled = (np.diff(self._order) < 0).any()
        if is_masked and is_shuffled and not isinstance(self._head, spaces.Box):
            raise UsageError(
                f"SplitHead's groups would put the head out of step with the env's {MASK}. "
                "List the indices in their order."
            )
        parts = [
            (name, _select_entries(self._head, indices)) for name, indices in self._groups.items()
        ]
        self.action_space = _replace_at(env.action_space, self._path, lambda _: spaces.Dict(parts))

    def action(self, action: Any) -> Any:
        """Return the env's action."""
        return _replace_at(action, self._path, self._join)

    def reverse_action(self, action: Any) -> Any:
        """Return the action that `action` turns into the env's."""
        return _replace_at(action, self._path, self._split)

    def _split(self, whole: Any) -> dict[str, Any]:
        return {name: np.ravel(whole)[indices] for name, indices in self._groups.items()}

    def _join(self, parts: Mapping[str, Any]) -> Any:
        whole = np.empty(len(self._order), self._head.dtype)
        whole[self._order] = np.concatenate([np.ravel(parts[name]) for name in self._groups])
        return whole.reshape(self._head.shape)


class DiscretizeHeads(gymnasium.ActionWrapper[Any, Any, Any], RecordConstructorArgs):
    """Replaces each entry of Box heads by a choice among the centres of `bins` equal bins.

    `heads` lists their paths, and is by default every Box. `low` and `high` narrow their bounds.
    """

    def __init__(
        self,
        env: Env,
        bins: int,
        heads: Sequence[str] | None = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        RecordConstructorArgs.__init__(self, bins=bins, heads=heads, low=low, high=high)
        super().__init__(env)
        self._bins = _whole_number(bins, "DiscretizeHeads' bins", MAX_BINS)
        self._heads = _find_heads(self, [heads] if isinstance(heads, str) else heads, (spaces.Box,))
        self._ranges = {path: _bin_range(box, low, high) for path, box in self._heads.items()}
        for path, (_, width) in self._ranges.items():
            if self._heads[path].dtype.kind != "f" and (width <= self._bins).any():
                raise UsageError(
                    f"{self._heads[path]} has too few whole numbers for {self._bins} bins. "
                    "Give fewer bins, or leave it as it is."
                )
        self.action_space = env.action_space
        for path in self._heads:
            self.action_space = _replace_at(self.action_space, path, self._choices)

    def action(self, action: Any) -> Any:
        """Return the env's action."""
        for path, box in self._heads.items():
            low, width = self._ranges[path]
            centres = low + width * (np.reshape(follow(action, path), box.shape) + 0.5) / self._bins
            centres = np.asarray(centres if box.dtype.kind == "f" else centres.round(), box.dtype)
            action = _replace_at(action, path, lambda _: centres)  # noqa: B023
        return action

    def reverse_action(self, action: Any) -> Any:
        """Return the bins that the env's action falls in, or is nearest to."""
        for path, (low, width) in self._ranges.items():
            fraction = (follow(action, path) - low) / np.where(width > 0, width, 1)
            bins = np.ravel(np.floor(fraction * self._bins).clip(0, self._bins - 1)).astype(
                np.int64
            )
            action = _replace_at(action, path, lambda _: bins if len(bins) > 1 else bins[0])  # noqa: B023
        return action

    def _choices(self, box: spaces.Box) -> Space:
        size = math.prod(box.shape)
        if size > 1:
            return spaces.MultiDiscrete([self._bins] * size)
        return spaces.Discrete(self._bins)


class SumRewards(gymnasium.RewardWrapper[Any, Any], RecordConstructorArgs):
    """Makes one reward of several, such as those of objectives or of a team's members."""

    def __init__(self, env: Env, weights: ArrayLike = 1.0) -> None:
        RecordConstructorArgs.__init__(self, weights=weights)
        super().__init__(env)
        self._weights = np.asarray(weights, np.float64)

    def reward(self, reward: Any) -> float:
        rewards = np.asarray(reward, np.float64)
        if not rewards.ndim:  # As in a deployment, which is given the sum.
            return float(rewards)
        if self._weights.shape not in ((), rewards.shape):
            raise UsageError(
                f"SumRewards has {self._weights.size} weights for {rewards.size} rewards. "
                "Give one for each."
            )
        return float((rewards * self._weights).sum())


class TimeLimit(gymnasium.wrappers.TimeLimit[Any, Any]):
    """Gymnasium's time limit, in the place of any within it.

    `max_episode_steps` may be set at any time.
    """

    def __init__(self, env: Env, max_episode_steps: int | None = None) -> None:
        if max_episode_steps is None and env.spec:
            max_episode_steps = env.spec.max_episode_steps
        if max_episode_steps is None:
            raise UsageError(
                "TimeLimit finds no limit in the env's spec. Give one, as in "
                "{TimeLimit: {max_episode_steps: 200}}."
            )
        super().__init__(env, _whole_number(max_episode_steps, "max_episode_steps", sys.maxsize))
        lift_time_limits(env)

    @property
    def max_episode_steps(self) -> int:
        return self._max_episode_steps

    @max_episode_steps.setter
    def max_episode_steps(self, steps: int) -> None:
        self._max_episode_steps = _whole_number(steps, "max_episode_steps", sys.maxsize)
        self._cached_spec = None


class EachAgent(ProxyWrapper):
    """Gives each agent of a PettingZoo env an action wrapper of its own."""

    def __init__(self, env: Any, wrap: Callable[[Env], Any]) -> None:
        super().__init__(env)
        self._wrappers = {}
        missing = []
        for agent in env.possible_agents:
            agent_spaces = Spaces(env.observation_space(agent), env.action_space(agent))
            try:
                self._wrappers[agent] = wrap(SpacesOnlyEnv(agent_spaces))
            except NoSuchHead as error:
                missing.append(error)
        if missing and not self._wrappers:
            raise missing[0]
        self._takes_turns = takes_turns(env)

    def action_space(self, agent: Any) -> Any:
        wrapper = self._wrappers.get(agent)
        return wrapper.action_space if wrapper else self.env.action_space(agent)

    def step(self, action: Any) -> Any:
        if self._takes_turns:
            return self.env.step(self._convert(self.env.agent_selection, action))
        return self.env.step({agent: self._convert(agent, own) for agent, own in action.items()})

    def _convert(self, agent: Any, action: Any) -> Any:
        wrapper = self._wrappers.get(agent)
        return wrapper.action(action) if wrapper and action is not None else action


OWN_WRAPPERS = {kind.__name__: kind for kind in (DiscretizeHeads, SplitHead, SumRewards, TimeLimit)}


def lift_time_limits(env: Env) -> None:
    """Keep every time limit in `env` from ending an episode."""
    for layer in layers_of(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            layer._max_episode_steps = sys.maxsize


def _find_heads(
    wrapper: gymnasium.Wrapper[Any, Any, Any, Any], names: Sequence[str] | None, kinds: Any
) -> dict[Path, Any]:
    """Return the heads called `names`, or all, of the `kinds` of space that a wrapper takes."""
    space = wrapper.env.action_space
    candidates = {
        path_name(path): (path, leaf) for path, leaf in leaves(space) if isinstance(leaf, kinds)
    }
    what = f"{type(wrapper).__name__} finds no {' or '.join(kind.__name__ for kind in kinds)} head"
    for name in names or ():
        if str(name) not in candidates:
            raise NoSuchHead(
                f"{what} '{name}' in {space}. {suggest(str(name), filter(None, candidates))}"
            )
    if not candidates:
        raise NoSuchHead(f"{what} in {space}. Leave it out.")
    return dict(candidates[str(name)] for name in (candidates if names is None else names))


def _replace_at(tree: Any, path: Path, change: Callable[[Any], Any]) -> Any:
    """Return a space or an action, with the part at `path` changed."""
    if not path:
        return change(tree)
    is_dict = isinstance(tree, Mapping)
    parts: Any = dict(tree.items() if is_dict else enumerate(tree))
    parts[path[0]] = _replace_at(parts[path[0]], path[1:], change)
    if isinstance(tree, spaces.Space):
        return spaces.Dict(list(parts.items())) if is_dict else spaces.Tuple(parts.values())
    return parts if is_dict else tuple(parts.values())


def _select_entries(space: Any, indices: Any) -> Space:
    """Return the flat space of the entries of `space` at `indices`."""
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(len(indices))
    if isinstance(space, spaces.Box):
        return spaces.Box(
            space.low.take(indices), space.high.take(indices), dtype=space.low.dtype.type
        )
    return spaces.MultiDiscrete(
        space.nvec.take(indices), space.dtype, start=space.start.take(indices)
    )


def _bin_range(box: spaces.Box, low: ArrayLike | None, high: ArrayLike | None) -> tuple[Any, Any]:
    """Return the lowest value of each entry, and how far above that the highest is."""
    try:
        lowest = np.broadcast_to(np.asarray(box.low if low is None else low, box.dtype), box.shape)
        highest = np.broadcast_to(
            np.asarray(box.high if high is None else high, box.dtype), box.shape
        )
        is_within = ((box.low <= lowest) & (lowest <= highest) & (highest <= box.high)).all()
    except (TypeError, ValueError, OverflowError):
        is_within = np.False_
    if not (is_within and np.isfinite([lowest, highest]).all()):
        raise UsageError(
            f"DiscretizeHeads needs finite bounds within {box}, not low={low!r}, high={high!r}. "
            "Give each as one number, or one for each entry."
        )
    return lowest.astype(np.float64), highest.astype(np.float64) - lowest


def _whole_number(value: Any, name: str, most: int) -> int:
    """Return `value` as an integer from 1 to `most`, or raise a `UsageError` about `name`."""
    if not (isinstance(value, int | float | np.integer) and value % 1 == 0 and 1 <= value <= most):
        raise UsageError(f"{name} can't be {value!r}: give a whole number from 1 to {most:,}.")
    return int(value)
