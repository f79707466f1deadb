"""Give the learner the workers' cores too, for as long as it learns faster with them."""

from collections.abc import Callable
from time import monotonic

_TIME_SLICE = 0.5  # The least number of seconds over which a rate of updates is measured.
# More threads are tried only if the learner is busy for this fraction of the time,
_BOTTLENECK = 0.8
# and a gradient step takes this many seconds. A shorter one only gets slower with them.
_SHORTEST_STEP = 0.002
_MARGIN = 1.05  # The factor by which a trial must be faster, to win.
# The time slices between two trials. They double with each trial that loses.
_FIRST_GAP = 4
_LONGEST_GAP = 64


class ThreadTuner:
    """Chooses between `few` and `many` threads for the learner, by measuring both.

    It begins with `few`. Now and then it tries the other number for one time slice, and keeps
    whichever is faster. Rates are by the clock, waits included, so threads that starve the
    workers lose.
    """

    def __init__(
        self,
        few: int,
        many: int,
        set_threads: Callable[[int], None],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._few = few
        self._many = many
        self._threads = few
        self._set_threads = set_threads
        self._clock = clock
        self._rate_to_beat: float | None = None  # Set while a trial is under way.
        self._next_gap = _FIRST_GAP
        self._slices_until_trial = 1
        # The time slice that is being measured.
        self._began: float | None = None
        self._busy_seconds = 0.0
        self._updates = 0

    def note(self, updates: int, seconds: float) -> None:
        """Note that the learner has just spent `seconds` on a batch, and made `updates` with it."""
        if self._began is None:  # The first batch is slow, and says nothing about the rest.
            self._began = self._clock()
            return
        self._busy_seconds += seconds
        self._updates += updates
        elapsed = self._clock() - self._began
        if elapsed < _TIME_SLICE or not self._updates:
            return
        rate = self._updates / elapsed
        if self._rate_to_beat is None:
            least_busy = max(_BOTTLENECK * elapsed, _SHORTEST_STEP * self._updates)
            self._begin_trial_if_due(rate, could_gain=self._busy_seconds > least_busy)
        else:
            self._end_trial(has_won=rate > _MARGIN * self._rate_to_beat)
        self._began = self._clock()
        self._busy_seconds = 0.0
        self._updates = 0

    def _begin_trial_if_due(self, rate: float, *, could_gain: bool) -> None:
        """Try the other number if it is time. More are tried only if the learner `could_gain`."""
        self._slices_until_trial -= 1
        if self._slices_until_trial <= 0 and (could_gain or self._threads != self._few):
            self._rate_to_beat = rate
            self._switch()

    def _end_trial(self, *, has_won: bool) -> None:
        if has_won:
            self._next_gap = _FIRST_GAP
        else:
            self._switch()
        self._rate_to_beat = None
        self._slices_until_trial = self._next_gap
        self._next_gap = min(2 * self._next_gap, _LONGEST_GAP)

    def _switch(self) -> None:
        self._threads = self._many if self._threads == self._few else self._few
        self._set_threads(self._threads)
