"""Share training envs with evaluations, so that those need no further instances of a simulator."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import numpy as np

from asyncrl.concurrency import Bell
from asyncrl.config.schema import Settings
from asyncrl.envs.heartbeat import Heartbeat
from asyncrl.roles.coordinator import Coordinator
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.watchdog import Watchdog


class EnvSharing:
    """Has some training envs close, to release their instances to an evaluation.

    Each closes as its episode ends, or once that has had `eval.max_steps`. The others train on.
    Workers are asked, and answer, through their heartbeat pages.
    """

    def __init__(
        self,
        settings: Settings,
        watchdogs: list[Watchdog],
        coordinator: Coordinator,
        outages: OutageWatch,
    ) -> None:
        self.times_returned = 0
        """How often released envs have all been built again."""
        self._count = settings.periodic_eval_envs
        self._max_steps = settings.eval.max_steps
        self._watchdogs = watchdogs
        self._coordinator = coordinator
        self._outages = outages
        # A page can wake nobody, but a worker sends its stats after each change to these flags.
        self._bell = Bell()
        coordinator.subscribe(lambda stats: self._bell.ring())

    @property
    def are_released(self) -> bool:
        """Whether any training env is closed for an evaluation."""
        return any(watchdog.heartbeat.is_released.any() for watchdog in self._watchdogs)

    def choose(self) -> range:
        """Return the indices to release: of the runs with the fewest envs down, the last."""
        is_down = np.concatenate([watchdog.heartbeat.down() for watchdog in self._watchdogs])
        down_in_run = np.convolve(is_down, np.ones(self._count), "valid")
        first = int(np.flatnonzero(down_in_run == down_in_run.min())[-1])
        return range(first, first + self._count)

    @asynccontextmanager
    async def release(self) -> AsyncIterator[range]:
        """Yield the indices of envs that have closed. They are built again after the block."""
        indices = self.choose()
        pages = list(self._by_worker(indices))
        for heartbeat, slots in pages:
            heartbeat.request_release(slots, self._max_steps)
        try:
            await self._bell.until(lambda: all(h.is_released[slots].all() for h, slots in pages))
            yield indices
        finally:
            for heartbeat, slots in pages:
                heartbeat.cancel_release(slots)
            self.note_envs_down(0)
        await self._bell.until(lambda: not self.are_released)
        self.times_returned += 1
        self._coordinator.notify()

    def note_envs_down(self, count: int) -> None:
        """Hear how many of an evaluation's envs are down, which counts toward an outage."""
        self._outages.hear_of_evaluation(count)

    def _by_worker(self, indices: range) -> Iterator[tuple[Heartbeat, slice]]:
        """Yield the page of each worker that has some of these envs, and their slots in it."""
        for watchdog in self._watchdogs:
            first = watchdog.indices.start
            start = max(indices.start, first)
            stop = min(indices.stop, watchdog.indices.stop)
            if start < stop:
                yield watchdog.heartbeat, slice(start - first, stop - first)
