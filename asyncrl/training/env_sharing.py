"""Have an evaluation take turns with training envs, so that it needs no further instances."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

import numpy as np

from asyncrl.concurrency import Bell
from asyncrl.envs.heartbeat import RELEASE_WITHIN, Heartbeat
from asyncrl.roles.coordinator import Coordinator
from asyncrl.runtime.watchdog import Watchdog


class EnvSharing:
    """Closes `count` training envs for a while, each as its episode ends. The others train on."""

    def __init__(
        self,
        watchdogs: list[Watchdog],
        coordinator: Coordinator,
        count: int,
        longest: int,
        on_down: Callable[[int], None],
    ) -> None:
        """An episode is cut short only once it has had `longest` steps."""
        self.changed = Bell()
        """To be rung for each tally."""
        self.on_down = on_down
        """To be told how many of an evaluation's envs are down."""
        self._watchdogs = watchdogs
        self._coordinator = coordinator
        self._count = count
        self._longest = longest
        coordinator.is_lending = lambda: any(
            watchdog.heartbeat.is_released.any() for watchdog in watchdogs
        )

    def choose(self) -> range:
        """Return the last run of indices with the fewest envs that are down."""
        is_down = np.concatenate([watchdog.heartbeat.down() for watchdog in self._watchdogs])
        down_in_run = np.convolve(is_down, np.ones(self._count), "valid")
        first = int(np.flatnonzero(down_in_run == down_in_run.min())[-1])
        return range(first, first + self._count)

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[range]:
        """Yield indices whose envs are closed. They are built again after the block."""
        indices = self.choose()
        parts = list(self._split(indices))
        for heartbeat, slots in parts:
            heartbeat.release_requested[slots] = True
            heartbeat.head[RELEASE_WITHIN] = self._longest
        try:
            await self.changed.until(lambda: all(v.is_released[slots].all() for v, slots in parts))
            yield indices
        finally:
            for heartbeat, slots in parts:
                heartbeat.release_requested[slots] = heartbeat.head[RELEASE_WITHIN] = False
            self.on_down(0)
        await self.changed.until(lambda: not self._coordinator.is_lending())
        self._coordinator.loans += 1
        self._coordinator.changed.ring()

    def _split(self, indices: range) -> Iterator[tuple[Heartbeat, slice]]:
        for watchdog in self._watchdogs:
            first = watchdog.indices.start
            start, stop = max(indices.start, first), min(indices.stop, watchdog.indices.stop)
            if start < stop:
                yield watchdog.heartbeat, slice(start - first, stop - first)
