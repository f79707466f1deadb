"""Step a native vector env, and give its sub-envs the rows that single envs would have.

A stream has a row for an episode's final observation and another for the next one's first. So
does a vector env that resets in the next step. In the other two modes, a sub-env that has ended
makes its first row alone, while the others' actions wait for its own.

An env that declares no mode is taken to reset in the next step, until it shows otherwise.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.data.spaces import assemble, empty_column, leaves
from asyncrl.data.trees import (
    Array,
    Tree,
    as_array,
    follow,
    tree_get,
    tree_leaves,
    tree_map,
    tree_put,
)
from asyncrl.envs.attributes import Query, ask_vector
from asyncrl.envs.calls import Blocking
from asyncrl.envs.context import CURRENT
from asyncrl.envs.group import EnvGroup, EnvHandle
from asyncrl.envs.heartbeat import CALL, RESET, STEP, Heartbeat
from asyncrl.envs.infos import split_infos
from asyncrl.envs.masks import count_options, with_mask
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.validation import as_batch, reset_values, step_values
from asyncrl.errors import UsageError

_FINAL_OBSERVATION = "final_obs", "final_observation"
_FINAL = (*_FINAL_OBSERVATION, "final_info")
_JUMP = 4  # The ratio of squared changes in the observation from which one is taken for a reset.
_ENDINGS = 4  # Of episodes, before observations alone can show the mode.


class NativeEnvs(EnvGroup):
    """It steps once every sub-env has an action, and fails and restarts as a whole."""

    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat) -> None:
        self._all = np.arange(len(spec.indices))
        self._handle = EnvHandle(spec.name_at(0), range(len(self._all)))
        self._ended = np.zeros(len(self._all), bool)
        self._device: Any = None
        self._observed_mode = AutoresetMode.NEXT_STEP
        self._jumps_at_end = np.zeros(len(self._all))
        self._evidence = np.zeros(3)  # Endings, and their squared jumps at the end and just after.
        self._unpaid: Array | None = None  # Rewards of steps that were taken for resets.
        super().__init__(spec, heartbeat, [self._handle])

    def step(self, slots: Array, action: Tree) -> None:
        self._ended[slots] = ended = self.columns.turn(slots)
        tree_put(self._orders, slots, self._actions.fit(action))
        if self._mode != AutoresetMode.NEXT_STEP and ended.any():
            self._attempt(RESET, self._reset_some, slots[ended])
            slots = slots[~ended]
        self.busy.update(slots.tolist())
        if len(self.busy) == len(self._all):
            self._attempt(STEP, self._step, self._all)

    def restart_episodes(self, slots: Array) -> None:
        self.columns.abandon(self._all)
        self.columns.turn(self._all)
        self._attempt(RESET, self._reset_all, self._all)

    def forget_actions(self) -> None:
        self.busy.clear()

    def _attempt(self, kind: int, move: Callable[[Array], None], slots: Array) -> None:
        CURRENT.set(self._handle.instance.context)
        try:
            if 0 in self.columns.crashes:
                raise self.columns.crashes.pop(0)
            with Blocking(self._heartbeat, 0, kind):
                move(slots)
        except Exception as error:
            self._errors |= dict.fromkeys(slots.tolist(), error)
        self.stepped += slots.tolist()

    def _step(self, slots: Array) -> None:
        columns, stepping = self.columns, slots[~self._ended]
        action = tree_map(np.copy, self._orders)
        if self._device is not None:  # An env that gives tensors takes them too.
            action = tree_map(partial(sys.modules["torch"].as_tensor, device=self._device), action)
        self._heartbeat.head[3] += len(stepping)
        is_in_doubt = not self._declares_mode and self._mode == AutoresetMode.NEXT_STEP
        previous = None
        if self._needs_previous or is_in_doubt:
            previous = columns.observations.take(self._all)
        result = step_values(self._handle.instance.step(action))
        if self._unpaid is not None:
            result = result[0], self._rewards(result) + self._unpaid, *result[2:]
            self._unpaid = None
        infos = self._split(result[4])
        if len(stepping) < len(slots):
            columns.write_resets(slots[self._ended], result[0], infos)
        over = columns.write_steps(stepping, result, infos)
        if is_in_doubt and self._shows_same_step(result, previous, over):
            self._observed_mode = AutoresetMode.SAME_STEP
            self._set_mode(self._observed_mode)
            self._unpaid = self._rewards(result) * self._ended
        if self._mode == AutoresetMode.SAME_STEP and len(over):
            self._fresh = columns.observations.take(self._all), infos
            self._write_finals(over, result[4], previous)

    def _rewards(self, result: Any) -> Array:
        return as_batch(result[1], len(self._all), "rewards").reshape(-1)

    def _shows_same_step(self, result: Any, previous: Tree, over: Array) -> bool:
        """Say whether a step gave a final observation, or was no reset where one was expected.

        A reward tells of the second, unless the observation jumped then, as some envs pay for a
        reset too. So do observations that always jump in the step before.
        """
        if _final_observations(result[4]) is not None:
            return True
        if not (len(over) or self._ended.any()):
            return False
        now = self.columns.observations.take(self._all)
        jumps = np.square(_as_vectors(now) - _as_vectors(previous)).sum(1)
        before, after = self._jumps_at_end[self._ended], jumps[self._ended]
        self._jumps_at_end[over] = jumps[over]
        self._evidence += [len(after), before.sum(), after.sum()]
        is_paid = self._rewards(result)[self._ended] != 0
        if is_paid.any() and after[is_paid].sum() < _JUMP * before[is_paid].sum() + 1e-30:
            return True
        endings, all_before, all_after = self._evidence
        return bool(endings >= _ENDINGS and all_before > _JUMP * all_after > 0)

    def _write_finals(self, over: Array, infos: Any, previous: Tree) -> None:
        """Where the env gives no final observation, the one before it is the nearest there is."""
        observations = self.columns.observations
        if (finals := _final_observations(infos)) is None:
            self._needs_previous = True
            if previous is not None:
                observations.put(over, tree_get(previous, over))
            return
        self._needs_previous = False
        assert self.spaces is not None
        finals = tree_map(_as_rows, finals)
        for slot in over.tolist():
            final = tree_get(finals, slot)
            if self.spaces.mask_key:
                final = with_mask(final, np.ones(count_options(self.spaces.action), np.int8))
            observations.write(slot, final)
        self.columns.write_infos(over, self._split(infos.get("final_info", {})))

    def _reset_some(self, slots: Array) -> None:
        if self._mode == AutoresetMode.SAME_STEP:
            self.columns.write_resets(slots, *self._fresh)
        else:
            options = {"reset_mask": np.isin(self._all, slots)}
            observations, infos = reset_values(self._handle.instance.env.reset(options=options))
            self.columns.write_resets(slots, observations, self._split(infos))

    def _reset_all(self, slots: Array) -> None:
        self._take_reset(self._handle.instance.reset())

    def _take_reset(self, result: Any) -> None:
        observations, infos = reset_values(result)
        self.columns.write_resets(self._all, observations, self._split(infos))
        self._unpaid = None
        assert self.spaces is not None
        first = follow(observations, leaves(self.spaces.observation)[0][0])
        self._device = first.device if hasattr(first, "detach") else None

    def _split(self, infos: Any) -> list[Any]:
        if not self.spec.infos:
            return []
        if isinstance(infos, Mapping):
            infos = {k: v for k, v in infos.items() if str(k).removeprefix("_") not in _FINAL}
        return split_infos(infos, len(self._all))

    def _begin(self, handle: EnvHandle, first: Any) -> None:
        assert self.spaces is not None
        space = self.spaces.action
        self._orders = assemble(space, (empty_column(s, len(self._all)) for _, s in leaves(space)))
        declared = _autoreset_mode(handle.instance.env)
        self._declares_mode = declared is not None
        self._set_mode(declared or self._observed_mode)
        self._take_reset(first)

    def _set_mode(self, mode: AutoresetMode) -> None:
        self._mode = mode
        self._needs_previous = mode == AutoresetMode.SAME_STEP
        if self.spec.keeps_pace and self._mode != AutoresetMode.NEXT_STEP:
            raise UsageError(
                f"in the autoreset mode {self._mode.name}, sub-envs make rows at different rates, "
                "which learn.max_lag=0 and deterministic=true don't allow. Use the mode "
                "NEXT_STEP, or leave both settings at their defaults."
            )

    async def _answer(self, handle: EnvHandle, query: Query) -> list[Any]:
        return list(await handle.instance.call(CALL, ask_vector, handle.instance.env, query))


def _final_observations(infos: Any) -> Any:
    if not isinstance(infos, Mapping):
        return None
    return next((infos[key] for key in _FINAL_OBSERVATION if key in infos), None)


def _as_vectors(observations: Tree) -> Array:
    """Return the numbers of a batch of observations, as [N, entries]."""
    columns = [column for _, column in tree_leaves(observations)]
    numbers = [x.reshape(len(x), -1) for x in columns if x.dtype != object]
    return np.concatenate([np.zeros((len(columns[0]), 0)), *numbers], 1)


def _as_rows(values: Any) -> Any:
    """A list may hold None for the sub-envs that go on."""
    return (
        np.fromiter(values, object, len(values)) if isinstance(values, list) else as_array(values)
    )


def _autoreset_mode(env: Any) -> AutoresetMode | None:
    """The attribute comes first: `metadata` is often the class's, and so may be another's."""
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
    return AutoresetMode(mode) if mode else None
