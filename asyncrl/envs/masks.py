"""Find one agent's action mask, wherever its env keeps it, and add it to the observation.

Policies, learners and exported graphs then all read it in one place: `observation["action_mask"]`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from asyncrl.data.spaces import MASK, Space, assemble, entry_names, has_mask, leaves
from asyncrl.data.trees import Array, as_array, follow
from asyncrl.envs.proxy_wrappers import ProxyWrapper, changed, layers_of, then
from asyncrl.envs.validation import reset_values, step_values
from asyncrl.errors import UsageError, suggest

MaskSetting = str | Literal[False] | None
"""The value of `model.mask`."""
_MaskReader = Callable[[Any, Any], Any]
"""Returns the mask, or None, given an observation and its `info`."""
METHOD = "action_masks"
_OPT_OUT = "To train without it, set model.mask=false."


def count_options(action: Space) -> int:
    """Return how many entries a flat mask of these actions has."""
    count = 0
    for _, leaf in leaves(action):
        if isinstance(leaf, spaces.Discrete):
            count += int(leaf.n)
        elif isinstance(leaf, spaces.MultiDiscrete):
            count += int(leaf.nvec.sum())
        elif isinstance(leaf, spaces.MultiBinary):
            count += math.prod(leaf.shape)
    return count


def space_with_mask(observation: Space, options: int) -> spaces.Dict:
    """Return the space of what `with_mask` gives."""
    parts = {"observation": observation}
    if isinstance(observation, spaces.Dict):
        parts = observation.spaces
    return spaces.Dict(list({**parts, MASK: spaces.MultiBinary(options)}.items()))


def with_mask(observation: Any, mask: Any) -> dict[str, Any]:
    """Return an observation, or a batch of them, with `mask` beside its entries."""
    parts = observation if isinstance(observation, Mapping) else {"observation": observation}
    return {**parts, MASK: mask}


def flatten_mask(mask: Any, action: Space, rows: tuple[int, ...] = ()) -> Array:
    """Return a mask that is flat, or nested as the actions are, as bits of [*rows, options]."""
    if isinstance(mask, Mapping):
        parts = [follow(mask, path) for path, leaf in leaves(action) if count_options(leaf)]
    elif isinstance(mask, list | tuple) and not rows and len(mask) and np.ndim(mask[0]):
        parts = list(mask)
    else:
        parts = [mask]
    flat = np.concatenate([as_array(part).reshape(*rows, -1) for part in parts], -1)
    return np.asarray(flat != 0, np.int8)


def sample_allowed(action: Space, observation: Any) -> Any:
    """Draw an action from its space, within the observation's mask if that covers every option."""
    if not (isinstance(observation, Mapping) and MASK in observation):
        return action.sample()
    try:
        mask = flatten_mask(observation[MASK], action)
    except (LookupError, ValueError):  # Only some heads have one.
        return action.sample()
    if len(mask) != count_options(action):
        return action.sample()
    parts = []
    for _, leaf in leaves(action):
        own, mask = np.split(mask, [count_options(leaf)])
        if isinstance(leaf, spaces.Discrete):
            parts.append(leaf.sample(own))
        elif isinstance(leaf, spaces.MultiDiscrete) and leaf.nvec.ndim == 1:
            parts.append(leaf.sample(tuple(np.split(own, leaf.nvec.cumsum()[:-1]))))
        elif isinstance(leaf, spaces.MultiBinary):
            parts.append(leaf.sample() * own.reshape(leaf.shape))
        else:
            parts.append(leaf.sample())
    return assemble(action, iter(parts))


def add_mask(env: Any, setting: MaskSetting, *, is_vector: bool = False) -> Any:
    """Return `env` in a `WithMask`, unless it could have no mask that policies don't see."""
    observation, action = _spaces(env, is_vector)
    has_spaces = isinstance(action, spaces.Space) and isinstance(observation, spaces.Space)
    if setting is False or not has_spaces:
        return env
    options = count_options(action)
    if not options:
        if setting:
            raise UsageError(f"model.mask is set, but {action} has no choice to mask. Unset it.")
        return env
    if setting in (None, MASK) and has_mask(observation):
        entry = observation[MASK]  # type: ignore[index]
        is_stacked = entry.shape and len(entry.shape) > 1 and math.prod(entry.shape) > options
        if not is_stacked:
            return env
    return WithMask(env, setting, is_vector=is_vector)


class WithMask(ProxyWrapper):
    """The outermost wrapper of an env that may have a mask, which adds it to each observation.

    It looks in the observation of each layer, then for `action_masks()`, and then in `info`. Its
    first `reset` shows whether there is a mask, and sets its spaces.
    """

    def __init__(self, env: Any, setting: str | None, *, is_vector: bool = False) -> None:
        super().__init__(env)
        self._key = setting or MASK
        self._is_named = bool(setting)
        self._is_vector = is_vector
        self._rows = (env.num_envs,) if is_vector else ()
        self._options = 0
        self._has_set_spaces = False
        self._read_mask: _MaskReader | None = self._find_in_observations()
        if self._read_mask is None and not setting:
            self._read_mask = self._find_method()

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return changed(self.env.reset(*arguments, **keywords), self._after_reset)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self._read_mask is None and type(result) is tuple and len(result) == 5:
            info = result[4]
            if type(info) is dict and self._key not in info:  # The usual case is spared four calls.
                return result
        return changed(result, self._after_step)

    def found_mask_key(self) -> str | None:
        """Return the name of the mask that it adds, if it adds one."""
        return self._key if self._read_mask else None

    def expect_mask(self) -> bool:
        """Set the spaces for a mask, with no reset. Return whether it must come in `info`."""
        self._read_mask = self._read_mask or self._read_info
        self._set_spaces()
        return self._read_mask == self._read_info

    def _after_reset(self, result: Any) -> Any:
        observation, info = reset_values(result)
        if not self._has_set_spaces:
            if self._read_mask is None and self._read_info(observation, info) is not None:
                self._read_mask = self._read_info
            if self._read_mask is None and self._is_named:
                space, _ = _spaces(self.env, self._is_vector)
                known = [*entry_names(space), *map(str, info or ())]
                raise UsageError(
                    f"model.mask is '{self._key}', which is in neither the observation nor the "
                    f"info of reset. {suggest(self._key, known)}"
                )
            self._set_spaces()
        return (self._add_mask(observation, info), info) if self._read_mask else result

    def _after_step(self, result: Any) -> Any:
        if self._read_mask:
            observation, *rest, info = step_values(result)
            return self._add_mask(observation, info), *rest, info
        _, _, _, _, info = step_values(result)
        if info and self._read_info(None, info) is not None:
            raise UsageError(
                f"the env gives info['{MASK}'] from step, but gave none from reset, so the first "
                f"action of an episode can't be masked. Return it from reset too. {_OPT_OUT}"
            )
        return result

    def _set_spaces(self) -> None:
        self._has_set_spaces = True
        observation, self._action_space = _spaces(self.env, self._is_vector)
        if self._read_mask:
            self._options = count_options(self._action_space)
            name = "single_observation_space" if self._is_vector else "observation_space"
            setattr(self, name, space_with_mask(observation, self._options))

    def _add_mask(self, observation: Any, info: Any) -> Any:
        assert self._read_mask is not None
        mask = self._read_mask(observation, info)
        if mask is None:  # As is common at an episode's end.
            return with_mask(observation, np.ones((*self._rows, self._options), np.int8))
        flat = flatten_mask(mask, self._action_space, self._rows)
        if flat.shape[-1] != self._options:
            raise UsageError(
                f"the env's action mask has {flat.shape[-1]} entries, and its actions, "
                f"{self._action_space}, have {self._options} options. Give an entry for each, "
                f"after any wrappers. {_OPT_OUT}"
            )
        if self._is_vector and self._read_mask == self._read_info:
            flat[~as_array(info.get(f"_{self._key}", np.ones(self._rows, bool)))] = 1
        return with_mask(observation, flat)

    def _read_info(self, observation: Any, info: Any) -> Any:
        return info.get(self._key) if isinstance(info, Mapping) else None

    def _find_in_observations(self) -> _MaskReader | None:
        """Return a reader of the outermost layer that observes one mask, and not a stack."""
        path = tuple(self._key.split("/"))
        _, action_space = _spaces(self.env, self._is_vector)
        options = count_options(action_space)
        outer = self
        for layer in layers_of(self.env):
            space, _ = _spaces(layer, self._is_vector)
            sizes = [
                math.prod(leaf.shape or ()) for at, leaf in leaves(space) if at[: len(path)] == path
            ]
            is_innermost = layer is getattr(layer, "unwrapped", layer)
            if sizes and (sum(sizes) == options or is_innermost):
                if outer is self:
                    return lambda observation, info: follow(observation, path)
                memory = _LastObservation(layer)
                outer.env = memory
                return lambda observation, info: follow(memory.newest_observation, path)
            outer = layer
        return None

    def _find_method(self) -> _MaskReader | None:
        """Return a reader that calls `action_masks()` of a layer, or of every sub-env."""
        for layer in layers_of(self.env):
            method = getattr(layer, METHOD, None)
            if callable(method):
                return lambda observation, info: method()
        bare = self.unwrapped
        holds_envs = isinstance(bare, SyncVectorEnv | AsyncVectorEnv)
        if holds_envs and all(bare.call("has_wrapper_attr", METHOD)):
            return lambda observation, info: np.array(bare.call(METHOD))
        return None


class _LastObservation(ProxyWrapper):
    """Remembers the observation beneath a wrapper that flattens or stacks it."""

    newest_observation: Any = None

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return then(self.env.reset(*arguments, **keywords), self._remember)

    def step(self, action: Any) -> Any:
        return then(self.env.step(action), self._remember)

    def _remember(self, result: Any) -> None:
        self.newest_observation = result[0]


def _spaces(env: Any, is_vector: bool) -> tuple[Space, Space]:
    """Return the observation space and the action space of one env or sub-env."""
    if is_vector:
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space
