"""An inference server's part in confirming a stop: it leaves training, and plays whole episodes."""

import inspect
from functools import partial
from typing import Any

import anyio
import numpy as np

from asyncrl.concurrency import Bell
from asyncrl.data import Rows
from asyncrl.data.rows import slice_rows
from asyncrl.data.scores import Score, Scorekeeper
from asyncrl.data.table import UnrollTable
from asyncrl.data.trees import Array
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.messages import Played, Reset, Round, StreamsDown


class PendingResets:
    """The resets that workers have yet to echo. A row that comes before the echo is outdated."""

    def __init__(self, connections: WorkerConnections) -> None:
        self._connections = connections
        self._counts: dict[int, int] = {}

    def send(self, *, scored: bool) -> Array:
        """Have the env of every linked worker begin a new episode. Return their slots."""
        slots = self._connections.send_resets(self._connections.linked_slots(), scored=scored)
        for slot in slots.tolist():
            self._counts[slot] = self._counts.get(slot, 0) + 1
        return slots

    def sift(self, slots: Array, news: Rows | StreamsDown | Reset | None) -> tuple[Array, Any]:
        """Return what still holds of a piece of news. Of an echo, that is no slots."""
        if not self._counts:
            return slots, news
        if isinstance(news, Rows):
            is_current = ~np.isin(slots, list(self._counts))
            return slots[is_current], slice_rows(news, is_current)
        for slot in () if isinstance(news, StreamsDown) else slots.tolist():
            left = self._counts.pop(slot, 0) - 1
            if left > 0 and news is not None:
                self._counts[slot] = left
        return slots[:0] if isinstance(news, Reset) else slots, news


class RoundPlayer:
    """Plays one episode in each env that is up, with fresh memory, and learns from none of it.

    Envs that are `coupled` move only together, so those that have finished play on, unscored.
    The other keywords are as in the server's plan.
    """

    def __init__(
        self,
        order: Round,
        policy: Any,
        connections: WorkerConnections,
        resets: PendingResets,
        *,
        first_stream: int,
        coupled: bool,
        lockstep: bool,
        batch: int,
        in_thread: bool,
    ) -> None:
        self._order, self._policy, self._connections, self._resets = (
            order,
            policy,
            connections,
            resets,
        )
        self._first, self._coupled, self._lockstep = first_stream, coupled, lockstep
        self._batch, self._in_thread = batch if batch > 0 else None, in_thread
        self._count = connections.slots
        self._table = UnrollTable(1, policy.initial_state(1))
        self._table.grow(first_stream + np.arange(self._count))
        self._scorekeeper = Scorekeeper(first_stream + self._count)
        self._playing, self._waiting, self._has_begun = np.zeros((3, self._count), bool)
        self._scores: list[Score] = []

    async def play(self, down: set[int], bell: Bell) -> Played:
        """`down` is the slots whose envs are down, which this keeps up to date."""
        self._policy.set_weights(self._order.weights)
        self._catch_up(down)
        self._playing[self._resets.send(scored=False)] = True
        self._playing[[slot for slot in down if slot < self._count]] = False
        while True:
            self._read_news(down)
            if not self._playing.any():
                break
            if len(slots := self._ready()):
                await self._act(slots[: self._batch])
            else:
                await bell.until(lambda: self._connections.has_messages)
        scores = sorted(self._scores)
        returns = [score.episode_return for score in scores if not score.crashed]
        return Played(returns, [score.episode_return for score in scores if score.crashed])

    def _catch_up(self, down: set[int]) -> None:
        """Learn which envs have come back, or gone, since the last round."""
        for piece in self._connections.read():
            slots, news = self._resets.sift(*piece)
            if isinstance(news, Rows):
                down.difference_update(piece[0].tolist())
            else:
                down.update(slots.tolist())

    def _read_news(self, down: set[int]) -> None:
        for piece in self._connections.read():
            slots, news = self._resets.sift(*piece)
            is_known = slots < self._count  # A guest that has just joined waits for the next round.
            if isinstance(news, Rows):
                down.difference_update(slots.tolist())
                if is_known.any():
                    self._take_rows(slots[is_known], slice_rows(news, is_known))
            else:
                down.update(slots.tolist())
                self._lose(slots[is_known])

    def _take_rows(self, slots: Array, rows: Rows) -> None:
        if (repeated := self._waiting[slots]).any():  # Its env was rebuilt while it waited.
            self._table.retract(slots[repeated])
        _, unrolls = self._table.add(slots, rows)
        self._waiting[slots] = self._has_begun[slots] = True
        for score in self._scorekeeper.add(unrolls) if unrolls else ():
            self._finish(score)
        for stream in np.flatnonzero(self._scorekeeper.lengths >= self._order.max_steps).tolist():
            self._finish(self._scorekeeper.so_far(stream))

    def _lose(self, slots: Array) -> None:
        for slot in slots[self._has_begun[slots]].tolist():
            self._finish(self._scorekeeper.so_far(self._first + slot)._replace(crashed=True))
        self._table.retract(slots[self._waiting[slots]])
        self._playing[slots] = self._waiting[slots] = False

    def _finish(self, score: Score) -> None:
        if self._playing[slot := score.stream - self._first]:
            self._playing[slot] = False
            self._scores.append(score)

    def _ready(self) -> Array:
        if self._lockstep and not self._waiting[self._playing].all():
            return np.zeros(0, np.int64)
        return np.flatnonzero(self._waiting if self._coupled else self._waiting & self._playing)

    async def _act(self, slots: Array) -> None:
        act = partial(self._policy.act, *self._table.pending(slots), self._order.explore)
        decision = await anyio.to_thread.run_sync(act) if self._in_thread else act()
        if inspect.isawaitable(decision):
            decision = await decision
        self._table.record(slots, decision, 0)
        self._waiting[slots] = False
        self._connections.send_actions(slots, decision)
        await anyio.lowlevel.checkpoint()
