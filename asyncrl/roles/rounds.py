"""Play the rounds that confirm a `return` stop, in which an inference server's envs leave training.

In a round, each env plays one whole episode with fixed weights, and nothing is learned from it.
"""

import anyio
import numpy as np

from asyncrl.concurrency import Bell
from asyncrl.data import Decision, Policy, Rows
from asyncrl.data.rows import slice_rows
from asyncrl.data.scores import Score, Scorekeeper
from asyncrl.data.spaces import Space
from asyncrl.data.table import UnrollTable
from asyncrl.data.trees import Array
from asyncrl.roles.batching import Batcher, Batching
from asyncrl.roles.connections import WorkerConnections, WorkerMessage
from asyncrl.roles.messages import Played, Round, StreamsDown


class PendingResets:
    """Counts the resets that workers have yet to echo. Rows before the echo are outdated."""

    def __init__(self, connections: WorkerConnections) -> None:
        self._connections = connections
        self._counts: dict[int, int] = {}  # By slot.

    def any(self) -> bool:
        """Say whether any reset has yet to be echoed."""
        return bool(self._counts)

    def send(self, *, scored: bool) -> Array:
        """Have the env of every linked worker begin a new episode. Return their slots."""
        slots = self._connections.send_resets(self._connections.linked_slots(), scored=scored)
        for slot in slots.tolist():
            self._counts[slot] = self._counts.get(slot, 0) + 1
        return slots

    def drop_outdated(self, slots: Array, message: WorkerMessage) -> tuple[Array, WorkerMessage]:
        """Return the part of a message that still holds, with its slots. An echo leaves none."""
        if not self._counts or isinstance(message, StreamsDown):
            return slots, message
        if isinstance(message, Rows):
            is_current = ~np.isin(slots, list(self._counts))
            return slots[is_current], slice_rows(message, is_current)
        if message is None:  # The link has ended, so no echo will come.
            for slot in slots.tolist():
                self._counts.pop(slot, None)
            return slots, message
        for slot in slots.tolist():
            remaining = self._counts.pop(slot, 0) - 1
            if remaining > 0:
                self._counts[slot] = remaining
        return slots[:0], message


class RoundPlayer:
    """Plays one round: an episode in each env that is up, with fresh memory.

    The keywords are as in `InferenceSpec`, but no row waits for its batch to fill. Envs that are
    `coupled` step only together, so those that have finished play on, unscored.
    """

    def __init__(
        self,
        request: Round,
        policy: Policy,
        action_space: Space,
        *,
        connections: WorkerConnections,
        resets: PendingResets,
        batching: Batching,
        first_stream: int,
        coupled: bool,
        lockstep: bool,
    ) -> None:
        self._max_steps = request.max_steps
        self._connections = connections
        self._resets = resets
        self._first_stream = first_stream
        self._coupled = coupled
        self._lockstep = lockstep
        self._slots = connections.slots
        self._table = UnrollTable(1, policy.initial_state(1))
        self._table.grow(first_stream + np.arange(self._slots))
        self._batcher = Batcher(
            policy,
            action_space,
            batching,
            slots=self._slots,
            explore=request.explore,
            get_rows=self._table.pending,
            on_decision=self._send_decision,
        )
        self._batcher.set_weights(request.weights)
        self._scorekeeper = Scorekeeper(first_stream + self._slots)
        self._playing = np.zeros(self._slots, bool)
        self._has_begun = np.zeros(self._slots, bool)
        self._scores: list[Score] = []

    async def play(self, down: set[int], bell: Bell) -> Played:
        """Play the round, and return its episodes' returns.

        `down` holds the slots whose envs are down, and is kept up to date. `bell` rings whenever
        a worker's message has come.
        """
        self._catch_up(down)
        self._playing[self._resets.send(scored=False)] = True
        self._playing[[slot for slot in down if slot < self._slots]] = False
        while True:
            self._read_messages(down)
            if not self._playing.any():
                break
            ready = self._ready()
            if len(ready):
                await self._batcher.act(ready)
                await anyio.lowlevel.checkpoint()
            else:
                await bell.until(lambda: self._connections.has_messages)
        scores = sorted(self._scores)
        return Played(
            returns=[score.episode_return for score in scores if not score.crashed],
            crashed=[score.episode_return for score in scores if score.crashed],
        )

    def _catch_up(self, down: set[int]) -> None:
        """Learn which envs have come back, or gone down, since the last round."""
        for all_slots, received in self._connections.read():
            slots, message = self._resets.drop_outdated(all_slots, received)
            if isinstance(message, Rows):
                down.difference_update(all_slots.tolist())  # Even an outdated row shows that.
            else:
                down.update(slots.tolist())

    def _read_messages(self, down: set[int]) -> None:
        for all_slots, received in self._connections.read():
            slots, message = self._resets.drop_outdated(all_slots, received)
            is_known = slots < self._slots  # A guest that has just joined waits for the next round.
            if isinstance(message, Rows):
                down.difference_update(slots.tolist())
                if is_known.any():
                    self._take_rows(slots[is_known], slice_rows(message, is_known))
            else:
                down.update(slots.tolist())
                self._mark_down(slots[is_known])

    def _take_rows(self, slots: Array, rows: Rows) -> None:
        """Score the steps that led to these rows, and finish the episodes that are over."""
        repeated = self._batcher.waiting[slots]
        if repeated.any():  # Its env was rebuilt while it waited.
            self._table.retract(slots[repeated])
        _, unrolls = self._table.add(slots, rows)
        self._batcher.add(slots)
        self._has_begun[slots] = True
        if unrolls is not None:
            for score in self._scorekeeper.add(unrolls):
                self._finish(score)
        for stream in np.flatnonzero(self._scorekeeper.lengths >= self._max_steps).tolist():
            self._finish(self._scorekeeper.so_far(stream))

    def _mark_down(self, slots: Array) -> None:
        """Take streams that are down out of the round. An episode under way counts as crashed."""
        for slot in slots[self._has_begun[slots]].tolist():
            score = self._scorekeeper.so_far(self._first_stream + slot)
            self._finish(score._replace(crashed=True))
        self._table.retract(slots[self._batcher.waiting[slots]])
        self._batcher.waiting[slots] = False
        self._playing[slots] = False

    def _finish(self, score: Score) -> None:
        """Keep a score, if it is its stream's first of this round."""
        slot = score.stream - self._first_stream
        if self._playing[slot]:
            self._playing[slot] = False
            self._scores.append(score)

    def _ready(self) -> Array:
        """Return the slots to act for. In lockstep, none until all that play have a row."""
        waiting = self._batcher.waiting
        if self._lockstep and not waiting[self._playing].all():
            return np.zeros(0, np.int64)
        return np.flatnonzero(waiting if self._coupled else waiting & self._playing)

    def _send_decision(self, slots: Array, decision: Decision) -> None:
        self._table.record(slots, decision, version=0)
        self._connections.send_actions(slots, decision)
