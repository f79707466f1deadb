"""The reporter of an off-policy run, which must ask the learner and replay for their state."""

from collections.abc import Callable
from typing import Any

from asyncrl.actors import Actor
from asyncrl.concurrency import open_tasks
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.messages import ARCHIVE, Learned, Restore, Save, Store, Stored, WorkerStats
from asyncrl.wire import Link, Switchboard

_LEARNERS_COUNTS = ("updates", "skipped_updates", "trained_steps")


class ReplayCoordinator(Coordinator):
    """An iteration is `iteration_steps` env steps. Requests for state are numbered."""

    def __init__(self, *arguments: Any, iteration_steps: int) -> None:
        super().__init__(*arguments)
        self._iteration_steps = iteration_steps
        self._has_replay = self._has_halted = self._is_closed = False
        self._snapshots_asked = self._snapshots = self._stores_asked = self._stores = 0

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Serve `ARCHIVE` too."""
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, ARCHIVE, self._attend_replay)
            await super().serve(board, actor)

    async def collect(self) -> None:
        """The learner goes first, so that replay has every row that it trained on."""
        await self.refresh_snapshot()
        self._stores_asked = number = self._stores_asked + 1
        await self._ask("replay", lambda: self._stores >= number)

    async def refresh_snapshot(self) -> None:
        self._snapshots_asked = number = self._snapshots_asked + 1
        await self._ask("learner", lambda: self._snapshots >= number or self._has_halted)

    def close(self) -> None:
        self._is_closed = True
        self.changed.ring()

    def take_stats(self, stats: WorkerStats) -> None:
        before = self.metrics.counts["env_steps"] // self._iteration_steps
        super().take_stats(stats)
        passed = self.metrics.counts["env_steps"] // self._iteration_steps - before
        if passed:
            self._count({"iterations": passed})
            self._snapshots_asked += 1
            self.changed.ring()

    async def _ask(self, role: str, is_answered: Callable[[], bool]) -> None:
        self.changed.ring()
        await self.changed.until(
            lambda: is_answered() or self._is_closed or not self.has_begun or role in self.missing
        )

    async def _attend_replay(self, link: Link) -> None:
        spaces = await self.reports.described()
        await link.send(Restore(spaces, self.replay, self.metrics.counts["env_steps"]))
        number = self._stores
        while True:
            stored: Stored = await link.receive()
            for fault in stored.faults:
                self._on_fault(fault)
            self.replay = stored.state or self.replay
            self._has_replay, self._stores = True, number
            self.changed.ring()
            await self.changed.until(lambda: self._stores_asked > self._stores)
            number = self._stores_asked
            await link.send(Store())

    async def _attend_learner(self, link: Link, actor: Actor) -> None:
        await self.changed.until(lambda: self._has_replay)  # It may yet refuse its settings.
        await self._begin(link)
        last_order = Save(self._snapshots, halt=False)

        def is_wanted() -> bool:
            return self._snapshots_asked > last_order.number

        async def give_orders() -> None:
            nonlocal last_order
            while not last_order.halt:
                await self.changed.until(is_wanted)
                last_order = Save(self._snapshots_asked, halt=self.reason is not None)
                await link.send(last_order)

        async with open_tasks() as tasks:
            tasks.start_soon(give_orders)
            while True:
                learned: Learned = await link.receive()
                if not self._has_halted:
                    self._take_learned(learned)
                if learned.snapshot and not self._has_halted:
                    self.counts_of_snapshot = {n: self.metrics.counts[n] for n in _LEARNERS_COUNTS}
                    self._snapshots = max(self._snapshots, learned.answers)
                    self._has_halted = last_order.halt and learned.answers == last_order.number
                if learned.counts:
                    actor.progressed()
