"""Follow a sampler's streams: who waits for an action, and which steps are there to be returned."""

from collections import Counter, deque
from collections.abc import Iterable

import numpy as np
from numpy import count_nonzero  # Several times as fast as `any`, for a few entries.

from asyncrl.data import Decision, Rows
from asyncrl.data.chunks import ChunkTable
from asyncrl.data.episodes import Episode
from asyncrl.data.rows import slice_rows
from asyncrl.data.trees import Array, Tree
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.messages import Reset, StreamsDown


class Streams:
    """Arrays are by slot. The counts cover all that has not been taken, and nothing interrupted."""

    def __init__(
        self,
        connections: WorkerConnections,
        indices: range,
        initial_state: Tree,
        *,
        keep_interrupted: bool,
    ) -> None:
        self.table = ChunkTable(indices, initial_state)
        self.chunks: deque[Episode] = deque()
        self.waiting, self.down, self._known, self._unreset = np.zeros((4, len(indices)), bool)
        self.episodes, self._steps, self._echoes = np.zeros((3, len(indices)), np.int64)
        self.failures: Counter[int] = Counter()
        """Interruptions by the env's index, for the caller to clear."""
        self._connections = connections
        self._indices = indices
        self._keep_interrupted = keep_interrupted

    @property
    def steps(self) -> Array:
        held: Array = self._steps + self.table.steps
        return held

    def read(self) -> None:
        """Take in all that the workers have said."""
        for slots, news in self._connections.read():
            self._known[slots] = True
            if isinstance(news, Rows):
                self._take_rows(slots, news)
            elif isinstance(news, Reset):
                self._echoes[slots] -= 1
            else:
                self._interrupt(slots)
                self.waiting[slots] = False
                self.down[slots] = isinstance(news, StreamsDown)
                if news is None:
                    self._echoes[slots] = 0
        if count_nonzero(self._unreset):
            self._send_resets()

    def answer(self, slots: Array, decision: Decision, version: int) -> None:
        self._keep(self.table.record(slots, decision, version))
        self.waiting[slots] = False
        self._connections.send_actions(slots, decision)

    def reset(self) -> None:
        """Drop all that is held, and have every env begin a new episode."""
        self.table.abandon(np.arange(len(self._indices)))
        self.take_all()
        self._unreset[:] = True
        self._send_resets()

    def take_one(self) -> Episode:
        """Return the oldest chunk."""
        self._count([chunk := self.chunks.popleft()], -1)
        return chunk

    def take_all(self) -> list[Episode]:
        """Return every step there is, env by env."""
        chunks = [*self.chunks, *self.table.cut(self.table.steps.nonzero()[0])]
        self.chunks.clear()
        self._steps[:] = self.episodes[:] = 0
        return sorted(chunks, key=lambda chunk: chunk.env)

    def _take_rows(self, slots: Array, rows: Rows) -> None:
        self.down[slots] = False
        if count_nonzero(self._echoes) or count_nonzero(self._unreset):
            if (outdated := self._unreset[slots] | (self._echoes[slots] > 0)).all():
                return
            slots, rows = slots[~outdated], slice_rows(rows, ~outdated)
        if count_nonzero(rows.is_first):
            self._interrupt(slots[rows.is_first])
        self._keep(self.table.add(slots, rows))
        self.waiting[slots] = True

    def _interrupt(self, slots: Array) -> None:
        chunks = self.table.abandon(slots)
        for chunk in chunks:
            self.failures[chunk.env] += 1
        if self._keep_interrupted:
            self.chunks += chunks

    def _keep(self, chunks: list[Episode]) -> None:
        self.chunks += chunks
        self._count(chunks, 1)

    def _count(self, chunks: Iterable[Episode], sign: int) -> None:
        for chunk in chunks:
            if not chunk.interrupted:
                self._steps[slot := chunk.env - self._indices.start] += sign * len(chunk)
                self.episodes[slot] += sign * chunk.done

    def _send_resets(self) -> None:
        slots = (self._unreset & self._known).nonzero()[0]
        self._unreset[slots] = self.waiting[slots] = False
        self._echoes[self._connections.send_resets(slots)] += 1
