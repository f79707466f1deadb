"""The acting loop of samplers and evaluations, and its record of each env's stream of rows.

An env steps only when its newest row is answered with an action. So the loop holds an env back
simply by leaving that row unanswered, and a `Quota` says which rows to answer.
"""

from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

import numpy as np
from numpy import count_nonzero  # Several times as fast as `any`, for a few entries.

from asyncrl.concurrency import Bell
from asyncrl.data import Decision, Rows
from asyncrl.data.chunks import ChunkTable
from asyncrl.data.episodes import Episode
from asyncrl.data.rows import slice_rows
from asyncrl.data.trees import Array
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.messages import Reset, StreamsDown

_MAX_FAILURES = 100  # Of one env, while the quota gets no fuller.


class Quota(Protocol):
    """What one call of `Streams.fill` is to collect. The kinds are in `quotas.py`."""

    @property
    def progress(self) -> int:
        """A count that rises as the quota fills."""

    def due(self) -> Array | None:
        """Say of each slot whether it is to step, or return None once the quota is met."""


class Streams:
    """Takes in the rows of a set of envs, has them acted for, and holds the steps until taken.

    A slot is an env's place in `indices`, and arrays are by slot. `bell` must ring whenever
    `connections` has a message. The steps of an episode that a fault cuts short are dropped, unless
    `keep_interrupted`. With `lockstep`, all envs that are due and up are acted for in one batch.
    """

    def __init__(
        self,
        connections: WorkerConnections,
        bell: Bell,
        indices: range,
        table: ChunkTable,
        *,
        keep_interrupted: bool = False,
        lockstep: bool = False,
    ) -> None:
        count = len(indices)
        self.indices = indices
        self.table = table
        self.chunks: deque[Episode] = deque()
        """The chunks that are complete and have not been taken, the oldest first."""
        self.waiting = np.zeros(count, bool)
        """Whether each env has a row that waits for an action."""
        self.down = np.zeros(count, bool)
        """Whether each env is down for a while, so that nobody should wait for it."""
        self.episodes = np.zeros(count, np.int64)
        """How many of each env's episodes end in `chunks`."""
        self.failures: Counter[int] = Counter()
        """How many episodes of each env, by its index, were cut short since the quota last rose."""
        self.on_rows: Callable[[Array, Rows], None] | None = None
        """Called with new rows and their slots, once any episodes that they end are in `chunks`."""

        self._connections = connections
        self._bell = bell
        self._keep_interrupted = keep_interrupted
        self._lockstep = lockstep
        self._steps_in_chunks = np.zeros(count, np.int64)
        self._has_spoken = np.zeros(count, bool)  # Only then is it known which worker has the env.
        self._reset_unsent = np.zeros(count, bool)
        # A worker echoes each reset, and the rows that come before the echo are outdated.
        self._echoes_due = np.zeros(count, np.int64)
        self._is_woken = False
        self._is_closed = False

    @property
    def steps(self) -> Array:
        """How many steps of each env have not been taken. Interrupted ones don't count."""
        held: Array = self._steps_in_chunks + self.table.steps
        return held

    async def fill(self, quota: Quota, act: Callable[[Array], Awaitable[None]]) -> None:
        """Step the envs that `quota` asks for, until it is met.

        `act(slots)` must call `answer` for all of those slots. No message is read meanwhile.
        """
        best_progress = -1
        self.failures.clear()
        while True:
            self.check_open()
            self._is_woken = False
            self.read()
            due = quota.due()
            if due is None:
                return
            if quota.progress > best_progress:
                best_progress = quota.progress
                self.failures.clear()
            elif self.failures:
                self._check_failures()
            slots = (due & self.waiting).nonzero()[0]
            is_batch_short = self._lockstep and (due & ~self.waiting & ~self.down).any()
            if len(slots) and not is_batch_short:
                await act(slots)
            await self._bell.until(self._has_work)

    def wake(self) -> None:
        """Have `fill` ask its quota again, though no worker has said anything."""
        self._is_woken = True
        self._bell.ring()

    def close(self) -> None:
        """Make any `fill`, now or later, raise `UsageError`."""
        self._is_closed = True
        self.wake()

    def check_open(self) -> None:
        """Raise `UsageError` if `close` has been called."""
        if self._is_closed:
            raise UsageError("this sampler is closed. Use it inside its `async with` block.")

    def read(self) -> None:
        """Take in all that the workers have said."""
        for slots, message in self._connections.read():
            self._has_spoken[slots] = True
            if isinstance(message, Rows):
                self._take_rows(slots, message)
            elif isinstance(message, Reset):
                self._echoes_due[slots] -= 1
            else:
                self._interrupt(slots)
                self.waiting[slots] = False
                self.down[slots] = isinstance(message, StreamsDown)
                if message is None:  # The link has ended, so no echo will come.
                    self._echoes_due[slots] = 0
        if count_nonzero(self._reset_unsent):
            self._send_resets()

    def answer(self, slots: Array, decision: Decision, version: int) -> None:
        """Complete the waiting rows of `slots` with a decision, and send its actions."""
        self._keep(self.table.record(slots, decision, version))
        self.waiting[slots] = False
        self._connections.send_actions(slots, decision)

    def reset(self) -> None:
        """Drop all that is held, and have every env begin a new episode."""
        self.table.abandon(np.arange(len(self.indices)))
        self.take_all()
        self._reset_unsent[:] = True
        self._send_resets()

    def take_one(self) -> Episode:
        """Remove and return the oldest complete chunk."""
        chunk = self.chunks.popleft()
        self._count([chunk], -1)
        return chunk

    def take_all(self) -> list[Episode]:
        """Remove and return every step, env by env, those of unfinished episodes too."""
        chunks = [*self.chunks, *self.table.cut(self.table.steps.nonzero()[0])]
        self.chunks.clear()
        self._steps_in_chunks[:] = 0
        self.episodes[:] = 0
        return sorted(chunks, key=lambda chunk: chunk.env)

    def _has_work(self) -> bool:
        return self._connections.has_messages or self._is_woken

    def _check_failures(self) -> None:
        [(env, failures)] = self.failures.most_common(1)
        if failures >= _MAX_FAILURES:
            raise RunFailed(
                f"env {env} failed in {_MAX_FAILURES} episodes in a row, and none got far "
                "enough. The faults are logged above."
            )

    def _take_rows(self, slots: Array, rows: Rows) -> None:
        self.down[slots] = False
        if count_nonzero(self._echoes_due) or count_nonzero(self._reset_unsent):
            is_outdated = self._reset_unsent[slots] | (self._echoes_due[slots] > 0)
            if is_outdated.all():
                return
            slots = slots[~is_outdated]
            rows = slice_rows(rows, ~is_outdated)
        if count_nonzero(rows.is_first):
            self._interrupt(slots[rows.is_first])
        self._keep(self.table.add(slots, rows))
        self.waiting[slots] = True
        if self.on_rows is not None:
            self.on_rows(slots, rows)

    def _interrupt(self, slots: Array) -> None:
        """Give up any episodes that are under way in `slots`, and count them as failures."""
        chunks = self.table.abandon(slots)
        for chunk in chunks:
            self.failures[chunk.env] += 1
        if self._keep_interrupted:
            self.chunks += chunks

    def _keep(self, chunks: list[Episode]) -> None:
        self.chunks += chunks
        self._count(chunks, 1)

    def _count(self, chunks: Iterable[Episode], sign: int) -> None:
        """Add chunks to the counts of steps and episodes, or with a `sign` of -1, take them off."""
        for chunk in chunks:
            if not chunk.interrupted:
                slot = chunk.env - self.indices.start
                self._steps_in_chunks[slot] += sign * len(chunk)
                self.episodes[slot] += sign * chunk.done

    def _send_resets(self) -> None:
        slots = (self._reset_unsent & self._has_spoken).nonzero()[0]
        self._reset_unsent[slots] = False
        self.waiting[slots] = False
        self._echoes_due[self._connections.send_resets(slots)] += 1
