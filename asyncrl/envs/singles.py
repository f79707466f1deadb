"""Step envs that are each an object: in turn, or all at once if they are coroutines or threads."""

import asyncio
from functools import partial
from time import monotonic
from typing import Any

from asyncrl.data.trees import Array, Tree
from asyncrl.envs.attributes import Query, ask_env
from asyncrl.envs.calls import Blocking, as_fault
from asyncrl.envs.context import CURRENT
from asyncrl.envs.group import EnvGroup, Unit
from asyncrl.envs.plan import GroupPlan
from asyncrl.envs.vitals import CALL, RESET, STEP, Vitals
from asyncrl.stats.loads import ENVS_BUSY


class SingleEnvs(EnvGroup):
    def __init__(self, plan: GroupPlan, vitals: Vitals) -> None:
        units = [Unit(plan.name_at(s), range(s, s + 1)) for s in range(len(plan.indices))]
        super().__init__(plan, vitals, units)

    def move(self, slots: Array, action: Tree) -> None:
        self._move(slots, self._actions.split(action))

    def restart_episodes(self, slots: Array) -> None:
        self.columns.abandon(slots)
        self._move(slots, [None] * len(slots))

    def _move(self, slots: Array, actions: list[Any]) -> None:
        chosen, ended = slots.tolist(), self.columns.turn(slots).tolist()
        if self.overlaps:
            self.busy.update(chosen)
            for slot, action, is_over in zip(chosen, actions, ended, strict=True):
                self.units[slot].post(partial(self._move_one, slot, action, is_over))
        else:
            with Blocking(self._vitals, chosen[0], STEP):
                self._move_in_turn(chosen, actions, ended)
            self.moved += chosen

    async def _move_one(self, slot: int, action: Any, is_over: bool) -> None:
        instance, columns, began = self.units[slot].instance, self.columns, monotonic()
        try:
            if slot in columns.crashes:
                raise columns.crashes.pop(slot)
            if is_over:
                columns.write_reset(slot, await instance.call(RESET, instance.reset))
            else:
                self._vitals.head[3] += 1.0
                columns.write_step(slot, await instance.call(STEP, instance.step, action))
        except Exception as error:
            self._errors[slot] = error
        self.loads.add_work(ENVS_BUSY, began, len(self.units))
        self.moved.append(slot)
        self.bell.ring()

    def _move_in_turn(self, slots: list[int], actions: list[Any], ended: list[bool]) -> None:
        """`_move_one` for each env, with `call` written out. It is the hottest loop there is."""
        head, units, set_context = self._vitals.head, self.units, CURRENT.set
        columns, write_step = self.columns, self.columns.write_step
        for slot, action, is_over in zip(slots, actions, ended, strict=True):
            instance = units[slot].instance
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

    def _begin(self, unit: Unit, first: Any) -> None:
        self.columns.write_reset(unit.slots.start, first)

    async def _answer(self, unit: Unit, query: Query) -> list[Any]:
        return [await unit.instance.call(CALL, ask_env, unit.instance.env, query)]
