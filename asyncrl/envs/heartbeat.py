"""A page of memory on which a worker shows its supervisor what its envs are doing.

Writing to it costs a fraction of a microsecond, and it can be read when the worker has hung or
died. It outlives each incarnation of the worker.
"""

import mmap
from dataclasses import dataclass
from time import monotonic

import numpy as np

from asyncrl.data.trees import Array

CALLS = ("", "start", "reset", "step", "call", "close")
IDLE, START, RESET, STEP, CALL, CLOSE = range(len(CALLS))
CANARIES = 64
"""No more envs of a worker are tried until one has worked, so that a broken one fails quickly."""
LONGEST_HOLD = 600.0
"""Seconds for which an env that is down may be held back, for the sake of those beside it."""
_DOWN_FROM = 2  # Failures in a row. After just one, an env is rebuilt at once.
RELEASE_WITHIN = 4
"""The place in `Heartbeat.head` of the steps after which a wanted env's episode is cut short."""
_HEAD = 5
_FEW = 3
_COLUMNS = 11


@dataclass(frozen=True)
class Call:
    """A call that is holding up the worker. `since` is on `time.monotonic`'s clock."""

    name: str
    slot: int
    since: float


class Heartbeat:
    """The page for `count` envs, over the file `descriptor`; -1 keeps it in this process."""

    def __init__(self, count: int, descriptor: int = -1) -> None:
        page = mmap.mmap(descriptor, self.size(count))
        self.head = memoryview(page).cast("d")[:_HEAD]
        """The current call's start, slot and kind, written in that order; then `step_calls`;
        then, while any env is wanted, the steps after which its episode is not waited for."""
        columns = np.frombuffer(page, np.float64)[_HEAD:].reshape(_COLUMNS, count)
        self.builds = columns[0]
        self.episode_length = columns[1]
        self.steps = columns[2]
        """How many steps each env has completed in this incarnation of the worker."""
        self.had_stepped = columns[3]
        """Whether it completed any in an earlier incarnation."""
        self.awaited = columns[4]
        """The kind of call that each env is in, of those that the worker doesn't block on."""
        self.due = columns[5]
        """When the worker is to be killed, if that call has not ended."""
        self.retry_at = columns[6]
        """When each env may next be built."""
        self.release_requested = columns[7]
        """Whether the supervisor wants the env closed, for an evaluation to take its place."""
        self.is_released = columns[8]
        """Whether it has been closed for that, and not yet tried again."""
        self._failures = columns[9]
        self._steps_at_failure = columns[10]

    @staticmethod
    def size(count: int) -> int:
        """Return the page's size in bytes."""
        return 8 * (_HEAD + _COLUMNS * count)

    @property
    def step_calls(self) -> int:
        """Calls of any env's `step`, by all incarnations."""
        return int(self.head[3])

    def call(self) -> Call | None:
        """Return the call under way, if there is one."""
        kind = int(self.head[2])
        return Call(CALLS[kind], int(self.head[1]), self.head[0]) if kind else None

    def awaited_calls(self) -> list[tuple[str, int, float]]:
        """Return the name, slot and deadline of the few awaited calls that are due first."""
        # The worker writes while we read. It sets a deadline first, so that is read last.
        kinds, due = self.awaited.copy(), self.due.copy()
        slots = kinds.nonzero()[0]
        first = slots[np.argsort(due[slots])[:_FEW]].tolist()
        return [(CALLS[int(kinds[slot])], slot, float(due[slot])) for slot in first]

    def failures(self, slots: slice = slice(None)) -> Array:
        """Return how many times each env has failed since it last completed a step."""
        return np.where(self.steps[slots] > self._steps_at_failure[slots], 0, self._failures[slots])

    def note_failure(self, slots: slice, at_least: int = 1) -> int:
        """Count a failure of these envs, and return how many the first has had in a row."""
        self._failures[slots] = failures = np.maximum(self.failures(slots) + 1, at_least)
        self._steps_at_failure[slots] = self.steps[slots]
        return int(failures[0])

    def down(self) -> Array:
        """Say of each env whether it keeps failing, or is waiting for others that all do."""
        is_down: Array = self.failures() >= _DOWN_FROM
        if is_down[:CANARIES].all() and not self.steps[CANARIES:].any():
            is_down[:] = True
        return is_down

    def is_down(self, slot: int) -> bool:
        return bool(self.failures(slice(slot, slot + 1))[0] >= _DOWN_FROM)

    def hold_back(self, slots: slice, seconds: float) -> None:
        """Put off the next attempt at envs that are down, if it would hold up any that work."""
        if self.is_down(slots.start) and not self.down().all():
            until = monotonic() + min(seconds, LONGEST_HOLD)
            self.retry_at[slots] = np.maximum(self.retry_at[slots], until)

    @property
    def has_stepped(self) -> bool:
        """Whether any env has completed a step, in any incarnation."""
        return bool(self.steps.any() or self.had_stepped.any())

    def rest(self) -> None:
        """Show that no call is under way, and that the worker was alive just now."""
        self.head[0], self.head[2] = monotonic(), IDLE

    @property
    def last_seen(self) -> float:
        return self.head[0]

    def begin_incarnation(self) -> None:
        """Clear what belonged to the worker that has gone."""
        self.rest()
        self.had_stepped[self.steps > 0] = 1
        self._failures[:] = self.failures()
        self._steps_at_failure[:] = 0
        self.steps[:] = self.episode_length[:] = self.awaited[:] = 0
