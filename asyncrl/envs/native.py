"""Step a native vector env, and give its sub-envs the rows that single envs would have.

A stream has a row for an episode's final observation and another for the next one's first. So
does a vector env that resets in the next step. In the other two modes, a sub-env that has ended
makes its first row alone, while the others' actions wait for its own.

If an env declares no mode and gives no final observation, the step that ends an episode may hold
either a final observation or a first one. So the last rows of its first episodes are withheld for
one step, which `ModeEvidence` judges. If that step looks like a reset, they are delivered as they
were. If not, they are dropped and the whole env is reset, which readers see as an interruption.

An evaluation would score an interrupted episode as a crash. So there the env drains instead: each
sub-env finishes its episode and then makes no rows, and the env is reset when all have finished.
"""

import logging
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.data.goals import SUCCESS
from asyncrl.data.spaces import assemble, empty_column, leaves
from asyncrl.data.trees import Array, Tree, as_array, follow, tree_get, tree_map, tree_put
from asyncrl.envs.attributes import Query, ask_vector
from asyncrl.envs.autoreset import (
    FINAL_OBSERVATION_KEYS,
    ModeEvidence,
    declared_mode,
    final_observations,
)
from asyncrl.envs.calls import Blocking
from asyncrl.envs.context import CURRENT
from asyncrl.envs.group import EnvGroup, EnvHandle
from asyncrl.envs.heartbeat import CALL, RESET, STEP, Heartbeat
from asyncrl.envs.infos import split_infos
from asyncrl.envs.masks import count_options, with_mask
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.validation import Observations, as_batch, reset_values, step_values
from asyncrl.errors import UsageError

_FINAL_KEYS = (*FINAL_OBSERVATION_KEYS, "final_info")
log = logging.getLogger("asyncrl")


class NativeEnvs(EnvGroup):
    """A worker's envs, as the sub-envs of one vector env.

    It steps once every sub-env has an action, and it fails and restarts as a whole.
    """

    _newest: Observations  # Of the env's newest step, while the columns hold withheld rows.
    _before_withheld: Tree  # The observations before the step whose last rows are withheld.
    _first_rows: tuple[Any, list[Any]]
    """The observations and infos of the newest step, for the sub-envs that it reset. They need no
    copy, since they are written before the env steps again."""

    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat) -> None:
        count = len(spec.indices)
        self._all = np.arange(count)
        self._handle = EnvHandle(spec.name_at(0), range(count))
        self._device: Any = None  # Of the env's tensors, if it gives tensors.
        self._ended = np.zeros(count, bool)  # Whose episodes the env's newest step ended.
        self._resets_alone: Array | None = None  # Whose first rows need no step of the env.
        self._is_mode_in_doubt = False
        self._evidence = ModeEvidence(count)  # It outlives each build of the env.
        self._withheld: list[int] = []  # Whose rows the newest step leaves undelivered.
        self._must_interrupt = False
        self._is_draining = False
        super().__init__(spec, heartbeat, [self._handle])

    def step(self, slots: Array, action: Tree) -> None:
        ended = self.columns.begin_step(slots)
        self._ended[slots] = ended
        tree_put(self._pending_actions, slots, self._actions.fit(action))
        if self._resets_alone is not None and ended.any() and not self._is_draining:
            alone = ended & self._resets_alone[slots]
            if alone.any():
                self._attempt(RESET, self._reset_some, slots[alone])
                slots = slots[~alone]
        self.busy.update(slots.tolist())
        if len(self.busy) < len(self._all):
            return
        if self._is_draining:
            if self._ended.all():
                self.restart_episodes(self._all)
                return
            self._withheld = self._all[self._ended].tolist()
        self._attempt(STEP, self._step, self._all)
        if len(self._withheld) == len(self._all):  # There is no action to wait for.
            if self._is_draining:  # Nor is there an episode to finish.
                self.restart_episodes(self._all)
                return
            self._attempt(STEP, self._step, self._all)
        if self._must_interrupt:
            self.stepped.clear()
            self.restart_episodes(self._all)

    def restart_episodes(self, slots: Array) -> None:
        self.columns.abandon(self._all)
        self.columns.begin_step(self._all)
        self._attempt(RESET, self._reset_all, self._all)

    def forget_actions(self) -> None:
        self.busy.intersection_update(self._withheld)

    def _attempt(self, kind: int, call: Callable[[Array], None], slots: Array) -> None:
        """Make a call into the env, and leave a row or an error of each slot for `collect`."""
        CURRENT.set(self._handle.instance.context)
        try:
            if 0 in self.columns.deferred_errors:
                raise self.columns.deferred_errors.pop(0)
            with Blocking(self._heartbeat, 0, kind):
                call(slots)
        except Exception as error:
            self._errors |= dict.fromkeys(slots.tolist(), error)
            self._withheld = []
            self._must_interrupt = False
        if self._withheld:
            slots = np.setdiff1d(slots, self._withheld)
        self.stepped += slots.tolist()

    def _step(self, slots: Array) -> None:
        """Step the env with the pending actions, and write a row for each sub-env."""
        columns = self.columns
        stepping = slots[~self._ended]
        action = tree_map(np.copy, self._pending_actions)
        if self._device is not None:  # An env that gives tensors takes them too.
            action = tree_map(partial(sys.modules["torch"].as_tensor, device=self._device), action)
        self._heartbeat.count_steps(len(stepping))
        previous = None
        if self._needs_previous or self._is_mode_in_doubt:
            previous = columns.observations.take(self._all)
        if self._withheld:
            with columns.keeping_raw_rewards(self._withheld):
                result = step_values(self._handle.instance.step(action))
        else:
            result = step_values(self._handle.instance.step(action))
        infos = self._split_infos(result[4])
        if len(stepping) < len(slots) and not self._withheld:
            columns.write_resets(slots[self._ended], result[0], infos)
        over = columns.write_steps(stepping, result, infos)
        if len(over):
            self._write_successes(over, result[4])
        if self._is_mode_in_doubt and not self._is_draining:
            self._judge_mode(result, previous, over)
            if self._must_interrupt and self.spec.evaluation:
                self._begin_draining()
            else:
                self._withhold(over, previous, first_rows=(result[0], infos))
        if self._mode == AutoresetMode.SAME_STEP and len(over):
            self._first_rows = result[0], infos
            self._write_final_observations(over, result[4], previous)

    def _write_successes(self, over: Array, infos: Any) -> None:
        if isinstance(infos, Mapping):
            infos = infos.get("final_info", infos)
        if isinstance(infos, Mapping):
            if SUCCESS not in infos:
                return
            infos = {key: infos[key] for key in (SUCCESS, f"_{SUCCESS}") if key in infos}
        own = split_infos(list(infos) if isinstance(infos, np.ndarray) else infos, len(self._all))
        for slot in over.tolist():
            self.columns.write_success(slot, own[slot])

    def _judge_mode(self, result: Any, previous: Tree, over: Array) -> None:
        """Weigh a step of an env that declares no mode, and interrupt what may be wrong."""
        evidence = self._evidence
        follows_ending = bool(self._ended.any())
        if final_observations(result[4]) is not None:
            evidence.shows_same_step = True
        elif follows_ending or len(over):
            count = len(self._all)
            rewards, terminated, truncated = (
                as_batch(values, count, "rewards or flags").reshape(count) for values in result[1:4]
            )
            self._newest.write_batch(self._all, result[0])
            evidence.add_step(
                before=previous,
                after=self._newest.take(self._all),
                rewards=rewards,
                had_ended=self._ended,
                ends=np.logical_or(terminated, truncated),
            )
        if evidence.shows_same_step:
            self._is_mode_in_doubt = False
            self._set_mode(AutoresetMode.SAME_STEP)
            self._must_interrupt = follows_ending
            if follows_ending and not self._withheld:
                log.warning(
                    "%s turned out late to reset in the same step, so its episodes so far each "
                    "lack a step. Declare that in its metadata['autoreset_mode'].",
                    self.spec.recipe.name,
                )
        elif self._withheld:
            self._must_interrupt = evidence.is_early and evidence.suggests_same_step

    def _begin_draining(self) -> None:
        """Put off the reset until every episode under way has ended, and interrupt none."""
        self._must_interrupt = False
        self._is_draining = True
        judged = self._all[self._ended]
        if not self._withheld:  # Their last rows have gone, and their first rows are wrong.
            self._withheld = judged.tolist()
            return
        self._withheld = []  # Their rewards and flags are right in either mode.
        if self._mode == AutoresetMode.SAME_STEP:
            self.columns.observations.put(judged, tree_get(self._before_withheld, judged))

    def _withhold(self, over: Array, previous: Tree, first_rows: tuple[Any, list[Any]]) -> None:
        """Let the withheld rows go, and withhold the last rows of `over` if they are in doubt."""
        judged = self._withheld
        self._withheld = []
        if self._must_interrupt or not self._is_mode_in_doubt:
            return
        self._resets_alone = None
        if judged:  # The step was their reset, and its rows come after those that were withheld.
            self._resets_alone = np.isin(self._all, judged)
            self._first_rows = first_rows
        # Where streams keep pace, the others might get no action until the withheld row had come.
        if self._evidence.is_early and not self.spec.keeps_pace:
            self._withheld = over.tolist()
            self._ended[over] = True
            self._before_withheld = previous

    def _write_final_observations(self, over: Array, infos: Any, previous: Tree) -> None:
        """Put final observations in the place of the first ones that a same-step reset gave.

        Where the env gives none, the observation before it is the nearest there is.
        """
        observations = self.columns.observations
        finals = final_observations(infos)
        self._needs_previous = finals is None
        if finals is None:
            if previous is not None:
                observations.put(over, tree_get(previous, over))
            return
        assert self.spaces is not None
        finals = tree_map(_as_rows, finals)
        for slot in over.tolist():
            final = tree_get(finals, slot)
            if self.spaces.mask_key:
                final = with_mask(final, np.ones(count_options(self.spaces.action), np.int8))
            observations.write(slot, final)
        self.columns.write_infos(over, self._split_infos(infos.get("final_info", {})))

    def _reset_some(self, slots: Array) -> None:
        """Make the first rows of sub-envs whose episodes have ended, without a step."""
        if self._mode == AutoresetMode.DISABLED:
            options = {"reset_mask": np.isin(self._all, slots)}
            observations, infos = reset_values(self._handle.instance.env.reset(options=options))
            self.columns.write_resets(slots, observations, self._split_infos(infos))
        else:
            self.columns.write_resets(slots, *self._first_rows)

    def _reset_all(self, slots: Array) -> None:
        self._write_reset(self._handle.instance.reset())

    def _write_reset(self, result: Any) -> None:
        """Make every sub-env's first row from the result of the env's `reset`."""
        observations, infos = reset_values(result)
        self.columns.write_resets(self._all, observations, self._split_infos(infos))
        self._withheld = []
        self._must_interrupt = False
        self._is_draining = False
        if self._is_mode_in_doubt:
            self._evidence.add_reset(self.columns.observations.take(self._all))
        assert self.spaces is not None
        first_path, _ = leaves(self.spaces.observation)[0]
        first_leaf = follow(observations, first_path)
        self._device = first_leaf.device if hasattr(first_leaf, "detach") else None

    def _split_infos(self, infos: Any) -> list[Any]:
        """Return each sub-env's `info`, less what is of a final step, if rows carry infos."""
        if not self.spec.infos:
            return []
        if isinstance(infos, Mapping):
            infos = {
                key: value
                for key, value in infos.items()
                if str(key).removeprefix("_") not in _FINAL_KEYS
            }
        return split_infos(infos, len(self._all))

    def _begin(self, handle: EnvHandle, first: Any) -> None:
        assert self.spaces is not None
        count = len(self._all)
        space = self.spaces.action
        columns = (empty_column(leaf, count) for _, leaf in leaves(space))
        self._pending_actions = assemble(space, columns)
        mode = declared_mode(handle.instance.env)
        if mode is None and self._evidence.shows_same_step:
            mode = AutoresetMode.SAME_STEP
        self._is_mode_in_doubt = mode is None
        if self._is_mode_in_doubt:
            self._newest = Observations(self.spaces.observation, count)
        self._set_mode(mode or AutoresetMode.NEXT_STEP)
        self._write_reset(first)

    def _set_mode(self, mode: AutoresetMode) -> None:
        self._mode = mode
        self._needs_previous = mode == AutoresetMode.SAME_STEP
        if mode == AutoresetMode.NEXT_STEP:
            self._resets_alone = None
            return
        self._resets_alone = np.ones(len(self._all), bool)
        if self.spec.keeps_pace:
            raise UsageError(
                f"in the autoreset mode {mode.name}, sub-envs make rows at different rates, "
                "which learn.max_lag=0 and deterministic=true don't allow. Use the mode "
                "NEXT_STEP, or leave both settings at their defaults."
            )

    async def _answer(self, handle: EnvHandle, query: Query) -> list[Any]:
        return list(await handle.instance.call(CALL, ask_vector, handle.instance.env, query))


def _as_rows(values: Any) -> Any:
    """Return final observations as an array. A list may hold None for the sub-envs that go on."""
    if isinstance(values, list):
        return np.fromiter(values, object, len(values))
    return as_array(values)
