"""A worker's end of `ACTIONS`: each env that is up has one row, or one action, under way."""

from collections.abc import Callable
from time import monotonic

import anyio
import numpy as np

from asyncrl.concurrency import open_tasks
from asyncrl.data.trees import Array, Tree, tree_get
from asyncrl.envs.group import EnvGroup, EnvHandle
from asyncrl.roles.messages import Actions, Described, Reset, StreamsDown
from asyncrl.stats.utilisation import ENVS_BUSY
from asyncrl.wire import Link, Outbox


class InferenceClient:
    """Trades rows for actions, and is told of each env's comings and goings. Sets are of slots."""

    def __init__(self, group: EnvGroup, on_move: Callable[[], None], *, in_halves: bool) -> None:
        self._group = group
        self._on_move = on_move
        self._first, self._count = group.spec.indices.start, len(group.spec.indices)
        self._in_halves = in_halves and not group.spec.recipe.is_vector
        self._up: set[int] = set()
        self._starting = set(range(self._count))
        self._unsent: set[int] = set()
        self._down: set[int] = set()  # And not yet said to be.
        self._cut: set[int] = set()  # Their next rows go to a reader that has lost the past.
        self._unwanted: set[int] = set()  # Told to reset while in the middle of a move.
        self._outbox = Outbox()
        self._link_scope = anyio.CancelScope()

    async def trade(self, link: Link) -> None:
        group = self._group
        group.forget_actions()
        self._outbox = Outbox()
        self._cut = set(self._up)
        group.columns.is_scored[:] = True  # Its last reader may have gone amid a round.
        self._unsent = self._up - group.busy
        self._down = set(range(self._count)) - self._up - self._starting
        async with open_tasks() as tasks:
            self._link_scope = tasks.cancel_scope
            tasks.start_soon(self._outbox.deliver, link)
            tasks.start_soon(self._announce)
            while not tasks.cancel_scope.cancel_called:
                order: Actions | Reset = await link.receive()
                slots, half = order.streams - self._first, (self._count + 1) // 2
                if isinstance(order, Actions) and order.events:
                    group.take_events(slots, order.events)
                if isinstance(order, Reset):
                    self._outbox.post(order)
                    group.columns.is_scored[slots] = order.scored
                    self._reset(set(slots.tolist()) & self._up)
                elif self._in_halves and len(slots) > half and not group.overlaps:
                    for part in (slice(half), slice(half, None)):
                        self._move(slots[part], tree_get(order.action, part))
                else:
                    self._move(slots, order.action)

    def started(self, handle: EnvHandle) -> None:
        self._starting.difference_update(handle.slots)
        self._up.update(handle.slots)
        self._unsent.update(handle.slots)
        self._group.bell.ring()

    def stopped(self, handle: EnvHandle) -> None:
        for slots in (self._up, self._unsent, self._unwanted):
            slots.difference_update(handle.slots)

    def delayed(self, handle: EnvHandle) -> None:
        """Note that an env won't be rebuilt at once, so that nobody waits for it."""
        if handle.slots.start in self._starting:
            self._starting.difference_update(handle.slots)
            self._down.update(handle.slots)
            self._group.bell.ring()

    def _move(self, slots: Array, action: Tree) -> None:
        if len(self._up) < self._count and not self._up.issuperset(slots.tolist()):
            return  # The worker is stopping, and has closed envs whose actions were on their way.
        began = monotonic()
        self._group.step(slots, action)
        self._collect()
        if not self._group.overlaps:
            self._group.utilisation.add_work(ENVS_BUSY, began)

    def _reset(self, slots: set[int]) -> None:
        self._unsent -= slots
        if self._group.overlaps:
            self._unwanted |= slots & self._group.busy
            slots = slots - self._group.busy
        if slots:
            self._group.restart_episodes(np.array(sorted(slots)))
            self._collect()

    def _collect(self) -> None:
        """Send the rows of the moves that have ended."""
        if not self._group.stepped:
            return
        slots, failed = self._group.collect()
        self._on_move()
        for handle in failed:
            self.stopped(handle)
            self._starting.update(handle.slots)
            if len(handle.slots) > 1 and not self._group.spec.keeps_pace:
                self._link_scope.cancel()  # Actions for its other sub-envs may be on their way.
        if self._unwanted and (unwanted := self._unwanted.intersection(slots.tolist())):
            self._unwanted -= unwanted
            self._group.restart_episodes(np.array(sorted(unwanted)))
            slots = slots[~np.isin(slots, list(unwanted))]
        if failed and not self._group.overlaps:
            self._unsent.update(slots.tolist())
        elif len(slots):
            self._send(slots)

    async def _announce(self) -> None:
        """Send what no action has just asked for: late rows, first rows, and absences."""
        group = self._group

        def may_tell() -> object:
            # Envs that move in turn wait for one that is about to start, and so stay in step.
            return (self._unsent or self._down) and (group.overlaps or not self._starting)

        while group.spaces is None:  # Other workers' envs may work, and must not wait for ours.
            await group.bell.until(lambda: group.spaces or (self._down and not self._starting))
            if group.spaces is None:
                self._outbox.post(StreamsDown([self._first + slot for slot in self._down]))
                self._down = set()
        self._outbox.post(
            Described(group.spaces.describe(), group.overlaps, group.spec.indices.stop)
        )
        while True:
            await group.bell.until(lambda: group.stepped or may_tell())
            self._collect()
            if may_tell():
                down, unsent, self._down, self._unsent = self._down, self._unsent, set(), set()
                if down := down - self._up - self._starting:
                    self._outbox.post(StreamsDown([self._first + slot for slot in down]))
                if unsent:
                    self._send(np.array(sorted(unsent)))

    def _send(self, slots: Array) -> None:
        rows = self._group.columns.rows(slots)
        if self._cut:
            rows.is_first[np.isin(slots, list(self._cut))] = True
            self._cut.difference_update(slots.tolist())
        self._outbox.post(rows)
