"""Give the learner the workers' cores too, for as long as it learns faster with them."""

from collections.abc import Callable
from time import monotonic

_STINT = 0.5  # Seconds, at least, of which one rate is taken.
_BOTTLENECK = 0.8  # The share of the time that it must be busy, for more threads to be tried.
_WORTH_SHARING = 0.002  # Seconds for a gradient step. A shorter one only gets slower.
_MARGIN = 1.05  # By which a trial must win.
_FIRST_TERM, _LONGEST_TERM = 4, 64  # Stints between two trials.


class ThreadTuner:
    """Now and then it tries the other of `few` and `many`, and keeps whichever is faster.

    Rates are by the clock, waits included, so threads that starve the workers lose.
    """

    def __init__(
        self,
        few: int,
        many: int,
        set_threads: Callable[[int], None],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._few, self._now, self._other = few, few, many
        self._set_threads, self._clock = set_threads, clock
        self._to_beat: float | None = None
        self._term, self._left = _FIRST_TERM, 1
        self._began: float | None = None
        self._busy, self._updates = 0.0, 0

    def note(self, updates: int, seconds: float) -> None:
        """Hear that a batch has just been learned from."""
        if self._began is None:  # The first is slow, and says nothing.
            self._began = self._clock()
            return
        self._busy, self._updates = self._busy + seconds, self._updates + updates
        if (elapsed := self._clock() - self._began) >= _STINT and self._updates:
            could_gain = self._busy > max(_BOTTLENECK * elapsed, _WORTH_SHARING * self._updates)
            self._judge(self._updates / elapsed, could_gain)
            self._began, self._busy, self._updates = self._clock(), 0.0, 0

    def _judge(self, rate: float, could_gain: bool) -> None:
        if self._to_beat is not None:
            if rate > _MARGIN * self._to_beat:
                self._term = _FIRST_TERM
            else:
                self._swap()
            self._to_beat, self._left = None, self._term
            self._term = min(2 * self._term, _LONGEST_TERM)
            return
        self._left -= 1
        if self._left <= 0 and (could_gain or self._now != self._few):
            self._to_beat = rate
            self._swap()

    def _swap(self) -> None:
        self._now, self._other = self._other, self._now
        self._set_threads(self._now)
