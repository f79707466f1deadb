"""When a call of `sample` has enough, and which envs are to step until then."""

from typing import Protocol

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.rollouts.streams import Streams

_PATIENCE = 3  # Failures of one env with no gain, before the others make up its share of steps.


class Quota(Protocol):
    @property
    def progress(self) -> int:
        """A count that rises as the quota fills."""

    def due(self) -> Array | None:
        """Say which slots are to step, or return None once the quota is met."""


class Steps:
    """At least `count` steps, and fewer than one more for each env. If `even`, the same of each."""

    def __init__(self, streams: Streams, count: int, *, even: bool) -> None:
        self.progress = 0
        self._streams = streams
        self._count = count
        self._share = -(-count // len(streams.steps))
        self._even = even and (streams.steps + ~streams.waiting).max() <= self._share
        self._everyone = np.ones(len(streams.steps), bool)

    def due(self) -> Array | None:
        streams, steps = self._streams, self._streams.steps
        self.progress = int(steps.sum())
        if np.count_nonzero(streams.down) or max(streams.failures.values(), default=0) >= _PATIENCE:
            self._even = False
        if self._even:
            due: Array = steps < self._share
            return due if np.count_nonzero(due) else None
        return self._everyone if self.progress < self._count else None


class Episodes:
    """`shares` episodes of each env. Taking the first to end would favour short ones.

    Envs that are `coupled` move only together, so those that have played their share play on.
    """

    def __init__(self, streams: Streams, shares: Array, *, coupled: bool) -> None:
        self.progress = 0
        self._streams = streams
        self._shares = shares
        self._coupled = coupled

    def due(self) -> Array | None:
        self.progress = int(np.minimum(self._streams.episodes, self._shares).sum())
        due: Array = self._streams.episodes < self._shares
        return due | self._coupled if due.any() else None


class Rollouts:
    """Of each env, its share of `count` steps, or fewer if its episode ends first."""

    def __init__(self, streams: Streams, count: int) -> None:
        self.progress = 0
        self._streams = streams
        self._share = -(-count // len(streams.steps))

    def due(self) -> Array | None:
        self.progress = int((steps := self._streams.steps).sum())
        due: Array = (steps < self._share) & (self._streams.episodes == 0)
        return due if due.any() else None


class NextChunk:
    """Whichever episode ends first."""

    progress = 0

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._everyone = np.ones(len(streams.steps), bool)

    def due(self) -> Array | None:
        return None if self._streams.chunks else self._everyone
