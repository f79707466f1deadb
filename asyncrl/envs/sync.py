"""Step envs that are each an object: in turn, or all at once if they are coroutines or threads."""

import asyncio
from functools import partial
from time import monotonic
from typing import Any

from asyncrl.data.trees import Array, Tree
from asyncrl.envs.attributes import Query, ask_env
from asyncrl.envs.calls import Blocking, as_fault
from asyncrl.envs.context import CURRENT
from asyncrl.envs.group import EnvGroup, EnvHandle
from asyncrl.envs.heartbeat import CALL, RESET, STEP, Heartbeat
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.stats.utilisation import ENVS_BUSY


class SyncEnvs(EnvGroup):
    def __init__(self, spec: EnvGroupSpec, heartbeat: Heartbeat) -> None:
        handles = [EnvHandle(spec.name_at(s), range(s, s + 1)) for s in range(len(spec.indices))]
        super().__init__(spec, heartbeat, handles)

    def step(self, slots: Array, action: Tree) -> None:
        self._move(slots, self._actions.split(action))

    def restart_episodes(self, slots: Array) -> None:
        self.columns.abandon(slots)
        self._move(slots, [None] * len(slots))

    def _move(self, slots: Array, actions: list[Any]) -> None:
        chosen, ended = slots.tolist(), self.columns.turn(slots).tolist()
        if self.overlaps:
            self.busy.update(chosen)
            for slot, action, is_over in zip(chosen, actions, ended, strict=True):
                self.handles[slot].post(partial(self._move_one, slot, action, is_over))
        else:
            with Blocking(self._heartbeat, chosen[0], STEP):
                self._move_in_turn(chosen, actions, ended)
            self.stepped += chosen

    async def _move_one(self, slot: int, action: Any, is_over: bool) -> None:
        instance, columns, began = self.handles[slot].instance, self.columns, monotonic()
        try:
            if slot in columns.crashes:
                raise columns.crashes.pop(slot)
            if is_over:
                columns.write_reset(slot, await instance.call(RESET, instance.reset))
            else:
                self._heartbeat.head[3] += 1.0
                columns.write_step(slot, await instance.call(STEP, instance.step, action))
        except Exception as error:
            self._errors[slot] = error
        self.utilisation.add_work(ENVS_BUSY, began, len(self.handles))
        self.stepped.append(slot)
        self.bell.ring()

    def _move_in_turn(self, slots: list[int], actions: list[Any], ended: list[bool]) -> None:
        """`_move_one` for each env, with `call` written out. It is the hottest loop there is."""
        head, handles, set_context = self._heartbeat.head, self.handles, CURRENT.set
        columns, write_step = self.columns, self.columns.write_step
        for slot, action, is_over in zip(slots, actions, ended, strict=True):
            instance = handles[slot].instance
            set_context(instance.context)
            try:
                if not is_over:
                    head[0], head[1], head[2] = monotonic(), slot, STEP
                    head[3] += 1.0
                    write_step(slot, instance.step(action))
                elif slot in columns.crashes:
                    raise columns.crashes.pop(slot)
                else:
                    head[0], head[1], head[2] = monotonic(), slot, RESET
                    columns.write_reset(slot, instance.reset())
            except Exception as error:
                self._errors[slot] = error
            except (SystemExit, asyncio.CancelledError) as error:
                self._errors[slot] = as_fault(error)

    def _begin(self, handle: EnvHandle, first: Any) -> None:
        self.columns.write_reset(handle.slots.start, first)

    async def _answer(self, handle: EnvHandle, query: Query) -> list[Any]:
        return [await handle.instance.call(CALL, ask_env, handle.instance.env, query)]
