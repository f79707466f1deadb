"""Step envs that are each an object: in turn, or all at once if they are coroutines or threads."""

import asyncio
from bdb import BdbQuit
from functools import partial
from time import monotonic
from typing import Any

from asyncrl.data.trees import Array, Tree
from asyncrl.envs.attributes import Query, ask_env
from asyncrl.envs.calls import Blocking, as_fault
from asyncrl.envs.context import CURRENT
from asyncrl.envs.group import EnvGroup, EnvHandle
from asyncrl.envs.heartbeat import (
    CALL,
    CALL_KIND,
    CALL_SINCE,
    CALL_SLOT,
    RESET,
    STEP,
    STEP_CALLS,
    Heartbeat,
)
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.stats.utilisation import ENVS_BUSY


class SyncEnvs(EnvGroup):
    """A worker's envs, as separate objects. Each steps, fails and restarts by itself."""

    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat) -> None:
        slots = range(len(spec.indices))
        handles = [EnvHandle(spec.name_at(slot), range(slot, slot + 1)) for slot in slots]
        super().__init__(spec, heartbeat, handles)

    def step(self, slots: Array, action: Tree) -> None:
        self._step_or_reset(slots, self._actions.split(action))

    def restart_episodes(self, slots: Array) -> None:
        self.columns.abandon(slots)
        self._step_or_reset(slots, [None] * len(slots))

    def _step_or_reset(self, slots: Array, actions: list[Any]) -> None:
        """Step each env, or reset it if its episode is over: at once, or in the env's own task."""
        chosen = slots.tolist()
        ended = self.columns.begin_step(slots).tolist()
        if self.overlaps:
            self.busy.update(chosen)
            for slot, action, is_over in zip(chosen, actions, ended, strict=True):
                self.handles[slot].add_job(partial(self._step_one, slot, action, is_over))
        else:
            with Blocking(self._heartbeat, chosen[0], STEP):
                self._step_in_turn(chosen, actions, ended)
            self.stepped += chosen

    async def _step_one(self, slot: int, action: Any, is_over: bool) -> None:
        """Step or reset an env that is a coroutine or has a thread, and ring when it is done."""
        instance = self.handles[slot].instance
        columns = self.columns
        began = monotonic()
        try:
            if slot in columns.deferred_errors:
                raise columns.deferred_errors.pop(slot)
            if is_over:
                columns.write_reset(slot, await instance.call(RESET, instance.reset))
            else:
                self._heartbeat.count_steps()
                columns.write_step(slot, await instance.call(STEP, instance.step, action))
        except Exception as error:
            self._errors[slot] = error
        self.utilisation.add_work(ENVS_BUSY, began, len(self.handles))
        self.stepped.append(slot)
        self.bell.ring()

    def _step_in_turn(self, slots: list[int], actions: list[Any], ended: list[bool]) -> None:
        """Step or reset blocking envs, one after another.

        This is the hottest loop there is, so it writes out what `_step_one` and `Caller.call` do.
        The heartbeat already shows a step.
        """
        head = self._heartbeat.head
        handles = self.handles
        columns = self.columns
        write_step = columns.write_step
        set_context = CURRENT.set
        for slot, action, is_over in zip(slots, actions, ended, strict=True):
            instance = handles[slot].instance
            set_context(instance.context)
            try:
                if not is_over:
                    head[CALL_SINCE] = monotonic()
                    head[CALL_SLOT] = slot
                    head[STEP_CALLS] += 1.0
                    write_step(slot, instance.step(action))
                elif slot in columns.deferred_errors:
                    raise columns.deferred_errors.pop(slot)
                else:
                    head[CALL_SINCE] = monotonic()
                    head[CALL_SLOT] = slot
                    head[CALL_KIND] = RESET
                    try:
                        columns.write_reset(slot, instance.reset())
                    finally:
                        head[CALL_SINCE] = monotonic()
                        head[CALL_KIND] = STEP
            except BdbQuit as error:  # Or the user would have to quit once for each env.
                self._errors.update(dict.fromkeys(slots[slots.index(slot) :], error))
                return
            except Exception as error:
                self._errors[slot] = error
            except (SystemExit, asyncio.CancelledError) as error:
                self._errors[slot] = as_fault(error)

    def _begin(self, handle: EnvHandle, first: Any) -> None:
        self.columns.write_reset(handle.slots.start, first)

    async def _answer(self, handle: EnvHandle, query: Query) -> list[Any]:
        return [await handle.instance.call(CALL, ask_env, handle.instance.env, query)]
