"""Gather a guest's tallies into one, so that the head hears of a host, and not of each worker."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import anyio

from asyncrl.concurrency import Bell
from asyncrl.roles.messages import WorkerStats
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.stats.utilisation import Utilisation
from asyncrl.wire import Link

INTERVAL = 0.1
_MAX_KEPT = 1 << 10  # Of faults and of statistics, while the head is out of reach.


class GuestStats:
    """Steps are sent as a total, so none is lost or counted twice when the trunk breaks."""

    def __init__(self) -> None:
        self.count_down: Callable[[], int] = lambda: 0
        self._step_calls: dict[int, int] = {}
        self._sum = WorkerStats(0, counts=Counter())
        self._faults: deque[Fault] = deque(maxlen=_MAX_KEPT)
        self._statistics: deque[WorkerStats] = deque(maxlen=_MAX_KEPT)
        self._utilisation = Utilisation()
        self._log = FaultLog()
        self._has_messages = False
        self._bell = Bell()

    def add(self, stats: WorkerStats) -> None:
        own, known = self._sum, self._step_calls.get(stats.worker, 0)
        self._step_calls[stats.worker] = max(known, stats.step_calls)
        own.episodes.extend(stats.episodes)
        own.logs.extend(stats.logs)
        own.agent_returns.extend(stats.agent_returns)
        own.counts.update(stats.counts)
        self._utilisation.merge(stats.utilisation)
        for fault in stats.faults:
            self._faults.append(fault)
            self._log.add(fault)
        if stats.statistics:
            self._statistics.append(WorkerStats(0, statistics=stats.statistics))
        self._has_messages = True
        self._bell.ring()

    async def keep_sending(self, link: Link) -> NoReturn:
        while True:
            await self.send(link)
            await anyio.sleep(INTERVAL)
            await self._bell.until(lambda: self._has_messages)

    async def send(self, link: Link) -> None:
        steps, faults = sum(self._step_calls.values()), list(self._faults)
        stats = replace(
            self._sum,
            step_calls=steps,
            faults=faults,
            utilisation=self._utilisation.take(),
            envs_down=self.count_down(),
        )
        self._sum, self._has_messages = WorkerStats(0, counts=Counter()), False
        self._faults.clear()
        await link.send(stats)
        while self._statistics:
            await link.send(self._statistics.popleft())
