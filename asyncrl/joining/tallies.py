"""Gather a guest's tallies into one, so that the head hears of a host, and not of each worker."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import anyio

from asyncrl.concurrency import Bell
from asyncrl.roles.messages import Tally
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.stats.loads import Loads
from asyncrl.wire import Link

INTERVAL = 0.1
_MAX_KEPT = 1 << 10  # Of faults and of statistics, while the head is out of reach.


class Tallies:
    """Steps are sent as a total, so none is lost or counted twice when the trunk breaks."""

    def __init__(self) -> None:
        self.count_down: Callable[[], int] = lambda: 0
        self._step_calls: dict[int, int] = {}
        self._sum = Tally(0, counts=Counter())
        self._faults: deque[Fault] = deque(maxlen=_MAX_KEPT)
        self._statistics: deque[Tally] = deque(maxlen=_MAX_KEPT)
        self._loads = Loads()
        self._log = FaultLog()
        self._has_news = False
        self._bell = Bell()

    def add(self, tally: Tally) -> None:
        own, known = self._sum, self._step_calls.get(tally.worker, 0)
        self._step_calls[tally.worker] = max(known, tally.step_calls)
        own.episodes.extend(tally.episodes)
        own.logs.extend(tally.logs)
        own.agent_returns.extend(tally.agent_returns)
        own.counts.update(tally.counts)
        self._loads.merge(tally.loads)
        for fault in tally.faults:
            self._faults.append(fault)
            self._log.add(fault)
        if tally.statistics:
            self._statistics.append(Tally(0, statistics=tally.statistics))
        self._has_news = True
        self._bell.ring()

    async def keep_sending(self, link: Link) -> NoReturn:
        while True:
            await self.send(link)
            await anyio.sleep(INTERVAL)
            await self._bell.until(lambda: self._has_news)

    async def send(self, link: Link) -> None:
        steps, faults = sum(self._step_calls.values()), list(self._faults)
        tally = replace(
            self._sum,
            step_calls=steps,
            faults=faults,
            loads=self._loads.take(),
            envs_down=self.count_down(),
        )
        self._sum, self._has_news = Tally(0, counts=Counter()), False
        self._faults.clear()
        await link.send(tally)
        while self._statistics:
            await link.send(self._statistics.popleft())
