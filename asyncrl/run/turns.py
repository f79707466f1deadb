"""Have an evaluation take turns with training envs, so that it needs no further instances."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

import numpy as np

from asyncrl.concurrency import Bell
from asyncrl.envs.vitals import WANTED_WITHIN, Vitals
from asyncrl.roles.reporter import Reporter
from asyncrl.run.keeper import Keeper


class Turns:
    """Closes `count` training envs for a while, each as its episode ends. The others train on."""

    def __init__(
        self,
        keepers: list[Keeper],
        reporter: Reporter,
        count: int,
        longest: int,
        on_down: Callable[[int], None],
    ) -> None:
        """An episode is cut short only once it has had `longest` steps."""
        self.changed = Bell()
        """To be rung for each tally."""
        self.on_down = on_down
        """To be told how many of an evaluation's envs are down."""
        self._keepers = keepers
        self._reporter = reporter
        self._count = count
        self._longest = longest
        reporter.is_lending = lambda: any(keeper.vitals.is_lent.any() for keeper in keepers)

    def choose(self) -> range:
        """Return the last run of indices with the fewest envs that are down."""
        is_down = np.concatenate([keeper.vitals.down() for keeper in self._keepers])
        down_in_run = np.convolve(is_down, np.ones(self._count), "valid")
        first = int(np.flatnonzero(down_in_run == down_in_run.min())[-1])
        return range(first, first + self._count)

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[range]:
        """Yield indices whose envs are closed. They are built again after the block."""
        indices = self.choose()
        parts = list(self._split(indices))
        for vitals, slots in parts:
            vitals.is_wanted[slots] = True
            vitals.head[WANTED_WITHIN] = self._longest
        try:
            await self.changed.until(lambda: all(v.is_lent[slots].all() for v, slots in parts))
            yield indices
        finally:
            for vitals, slots in parts:
                vitals.is_wanted[slots] = vitals.head[WANTED_WITHIN] = False
            self.on_down(0)
        await self.changed.until(lambda: not self._reporter.is_lending())
        self._reporter.loans += 1
        self._reporter.changed.ring()

    def _split(self, indices: range) -> Iterator[tuple[Vitals, slice]]:
        for keeper in self._keepers:
            first = keeper.indices.start
            start, stop = max(indices.start, first), min(indices.stop, keeper.indices.stop)
            if start < stop:
                yield keeper.vitals, slice(start - first, stop - first)
