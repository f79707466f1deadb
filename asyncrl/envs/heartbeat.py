"""A page of shared memory on which a worker shows its watchdog what its envs are doing.

Writing to it costs a fraction of a microsecond, and it can be read when the worker has hung or
died. It outlives each incarnation of the worker.
"""

import mmap
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import numpy as np

from asyncrl.data.trees import Array

CALLS = ("", "start", "reset", "step", "call", "close")
"""The name of each kind of call into an env, indexed by the constants below."""
IDLE, START, RESET, STEP, CALL, CLOSE = range(len(CALLS))
CANARIES = 64
"""How many of a worker's envs are tried until one has worked, so that a broken one fails soon."""
LONGEST_HOLD = 600.0
"""Seconds for which an env that is down may be held back, for the sake of those beside it."""
_DOWN_FROM = 2  # Failures in a row. After just one, an env is rebuilt at once.
_MOST_AWAITED_CALLS = 3  # That the watchdog is told of.

# The fields of `Heartbeat.head`. The first three describe the call that blocks the worker, and
# are written in this order, so that a reader who sees its kind also sees the rest.
CALL_SINCE = 0
CALL_SLOT = 1
CALL_KIND = 2
STEP_CALLS = 3
"""How many times any env's `step` has been called."""
RELEASE_WITHIN = 4
"""While a release is requested, the length at which an episode is cut short for it; else 0."""
_HEAD_FIELDS = 5
_COLUMNS = 11


@dataclass(frozen=True)
class Call:
    """A call that is holding up the worker. `since` is on `time.monotonic`'s clock."""

    name: str
    slot: int
    since: float


class AwaitedCall(NamedTuple):
    """A call that the worker awaits without blocking. If it lasts until `due`, the worker dies."""

    name: str
    slot: int
    due: float


class Heartbeat:
    """The page of a worker that has `count` envs. Each of its arrays has an entry for each slot.

    It is mapped from the file `descriptor`. With -1, it stays within this process.
    """

    def __init__(self, count: int, descriptor: int = -1) -> None:
        page = mmap.mmap(descriptor, self.size(count))
        self.head = memoryview(page).cast("d")[:_HEAD_FIELDS]
        """The fields that concern the whole worker. The loops that step envs write to it directly,
        since a method call for each step would cost more than the writes."""
        columns = np.frombuffer(page, np.float64)[_HEAD_FIELDS:].reshape(_COLUMNS, count)
        self.builds = columns[0]
        """How many times each env has been built, or begun to be."""
        self.episode_length = columns[1]
        """How many steps each env's current episode has had."""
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
        """Whether the env is to be closed, to release its instance to an evaluation."""
        self.is_released = columns[8]
        """Whether it has been closed for that, and not yet tried again."""
        self._failures = columns[9]
        self._steps_at_failure = columns[10]

    @staticmethod
    def size(count: int) -> int:
        """Return the page's size in bytes."""
        return 8 * (_HEAD_FIELDS + _COLUMNS * count)

    def count_steps(self, count: int = 1) -> None:
        """Add to `step_calls`. The loop over plain envs does so itself, to save a call."""
        self.head[STEP_CALLS] += count

    @property
    def step_calls(self) -> int:
        """How many times any env's `step` has been called, by all incarnations of the worker."""
        return int(self.head[STEP_CALLS])

    def call(self) -> Call | None:
        """Return the call that is blocking the worker, if there is one."""
        kind = int(self.head[CALL_KIND])
        if kind == IDLE:
            return None
        return Call(CALLS[kind], slot=int(self.head[CALL_SLOT]), since=self.head[CALL_SINCE])

    def awaited_calls(self) -> list[AwaitedCall]:
        """Return the few awaited calls that are due first."""
        # The worker writes while we read. It sets a deadline first, so that is read last.
        kinds = self.awaited.copy()
        due = self.due.copy()
        slots = kinds.nonzero()[0]
        first = slots[np.argsort(due[slots])[:_MOST_AWAITED_CALLS]].tolist()
        return [AwaitedCall(CALLS[int(kinds[slot])], slot, float(due[slot])) for slot in first]

    def failures(self, slots: slice = slice(None)) -> Array:
        """Return how many times each env has failed since it last completed a step."""
        return np.where(self.steps[slots] > self._steps_at_failure[slots], 0, self._failures[slots])

    def note_failure(self, slots: slice, at_least: int = 1) -> int:
        """Count a failure of these envs, and return how many the first has had in a row."""
        failures = np.maximum(self.failures(slots) + 1, at_least)
        self._failures[slots] = failures
        self._steps_at_failure[slots] = self.steps[slots]
        return int(failures[0])

    def down(self) -> Array:
        """Say of each env whether it keeps failing, or is waiting for canaries that all do."""
        is_down: Array = self.failures() >= _DOWN_FROM
        if is_down[:CANARIES].all() and not self.steps[CANARIES:].any():
            is_down[:] = True
        return is_down

    def is_down(self, slot: int) -> bool:
        """Say whether one env keeps failing."""
        return bool(self.failures(slice(slot, slot + 1))[0] >= _DOWN_FROM)

    def hold_back(self, slots: slice, seconds: float) -> None:
        """Put off the next attempt at envs that are down, if it would hold up any that work."""
        if self.is_down(slots.start) and not self.down().all():
            until = monotonic() + min(seconds, LONGEST_HOLD)
            self.retry_at[slots] = np.maximum(self.retry_at[slots], until)

    def request_release(self, slots: slice, within_steps: int) -> None:
        """Ask the worker to close these envs, each as its episode ends.

        An episode that reaches `within_steps` is cut short. `is_released` shows which are closed.
        """
        self.release_requested[slots] = True
        self.head[RELEASE_WITHIN] = within_steps

    def cancel_release(self, slots: slice) -> None:
        """End the request for `slots`, so that the worker builds the released envs again.

        A worker has one request at a time, so give all the slots that it was made for.
        """
        self.release_requested[slots] = False
        self.head[RELEASE_WITHIN] = 0

    @property
    def has_stepped(self) -> bool:
        """Whether any env has completed a step, in any incarnation."""
        return bool(self.steps.any() or self.had_stepped.any())

    def rest(self) -> None:
        """Show that no call is under way, and that the worker was alive just now."""
        self.head[CALL_SINCE] = monotonic()
        self.head[CALL_KIND] = IDLE

    @property
    def last_seen(self) -> float:
        """When the worker last began a call or came to rest, on `time.monotonic`'s clock."""
        return self.head[CALL_SINCE]

    def begin_incarnation(self) -> None:
        """Clear what belonged to the worker that has gone."""
        self.rest()
        self.had_stepped[self.steps > 0] = 1
        self._failures[:] = self.failures()
        self._steps_at_failure[:] = 0
        self.steps[:] = self.episode_length[:] = self.awaited[:] = 0
