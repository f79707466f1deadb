"""Act for simulators with the newest weights, and cut their rows into unrolls for replay."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import anyio.lowlevel
import numpy as np

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell
from asyncrl.data import Decision, Policy, Unrolls
from asyncrl.data.rows import UngrantedUnrolls, slice_unrolls
from asyncrl.data.spaces import Space
from asyncrl.data.table import UnrollTable
from asyncrl.data.trees import Array
from asyncrl.deploy.messages import Observation
from asyncrl.deploy.served_policy import as_rows
from asyncrl.deploy.streams import OnAction, Stream
from asyncrl.envs.validation import Actions
from asyncrl.replay.source import SourceTraits
from asyncrl.roles.batching import Batcher, Batching
from asyncrl.roles.grants import Grants
from asyncrl.roles.messages import Weights
from asyncrl.roles.weights import Subscriber
from asyncrl.simulators.messages import OVERRIDDEN_STEPS, UNUSED_STEPS

_MOST_BACKLOG = 1 << 10  # Messages that replay has yet to take, after which unrolls are dropped.


@dataclass(frozen=True, kw_only=True)
class TrainingStreamsSpec:
    """What `TrainingStreams` is built from, besides the policy."""

    first_stream: int
    """The number by which replay knows a client's stream 0."""
    traits: SourceTraits
    batching: Batching


class TrainingStreams:
    """The `Responder` that a run learns from. Arrays are by a stream's number.

    A row waits for its stream's grant, as an env's does. But it is acted for at once if its client
    is real-time, or has a grant for another stream, which waiting would hold up. An unroll that is
    then completed with no grant is dropped on-policy. Off-policy, replay stores it all the same.

    It adds to `counts`.
    """

    def __init__(
        self, spec: TrainingStreamsSpec, policy: Policy, action_space: Space, counts: Counter[str]
    ) -> None:
        self._spec = spec
        self._policy = policy
        self._counts = counts
        self._bell = Bell()
        self.grants = Grants(spec.first_stream, 0, self._bell)
        self.weights = Subscriber(self._bell)
        self._weights_in_use: Weights | None = None
        self._table = UnrollTable(
            spec.traits.unroll, policy.initial_state(1), keeps_states=spec.traits.keeps_states
        )
        self._batcher = Batcher(
            policy,
            action_space,
            spec.batching,
            slots=0,
            explore=True,
            get_rows=self._table.pending,
            on_decision=self._answer,
        )
        self._actions = Actions(action_space)
        self._arrived: list[tuple[Stream, Observation]] = []
        self._released: list[int] = []
        self._callbacks: dict[int, OnAction] = {}
        self._client = np.zeros(0, np.int64)
        self._cannot_wait = np.zeros(0, bool)
        self._follows_a_gap = np.zeros(0, bool)  # The stream's last unroll was dropped.
        self._hurried_clients: list[int] = []
        self._hurries_everyone = False

    def request(self, stream: Stream, observation: Observation, on_action: OnAction) -> None:
        self._arrived.append((stream, observation))
        self._callbacks[stream.number] = on_action
        self._bell.ring()

    def release(self, stream: Stream) -> None:
        """Stop replay waiting for a stream. Its rows so far open the unroll of its next episode."""
        self._released.append(stream.number)
        self._bell.ring()

    def hurry(self, clients: Collection[int], *, everyone: bool = False) -> None:
        """Say from now on whose rows are not to wait for a grant."""
        self._hurried_clients = list(clients)
        self._hurries_everyone = everyone
        self._bell.ring()

    async def act_forever(self, actor: Actor) -> None:
        """Answer requests until cancelled, or until the policy raises."""
        await self._bell.until(lambda: self.weights.has(0))
        while True:
            await self._bell.until(lambda: self._arrived or self._released or len(self._ready()))
            await anyio.lowlevel.checkpoint()  # Requests that have come meanwhile join the batch.
            self._take_changes()
            if self._spec.batching.max_wait and len(self._ready()):
                await self._batcher.wait_to_fill(self._take_ready, self._count_up(), self._bell)
            ready = self._ready()
            if len(ready):
                self._choose_weights()
                await self._batcher.act(ready)
                actor.progressed()

    def _count_up(self) -> int:
        return int(np.count_nonzero(~self.grants.is_down))

    def _take_ready(self) -> Array:
        self._take_changes()
        return self._ready()

    def _take_changes(self) -> None:
        """Take in the streams that were released and the rows that came. No batch is under way."""
        if self._released:
            slots = np.unique(self._released)
            self._released = []
            slots = slots[slots < len(self._client)]
            self.grants.give_up(slots[~self.grants.is_down[slots]])
        if self._arrived:
            streams, observations = zip(*self._arrived, strict=True)
            self._arrived = []
            self._take_rows(streams, observations)

    def _take_rows(
        self, streams: tuple[Stream, ...], observations: tuple[Observation, ...]
    ) -> None:
        numbers = [stream.number for stream in streams]
        if max(numbers) >= len(self._client):
            self._grow(1 << max(numbers).bit_length())
        slots = np.array(numbers)
        for stream in streams:
            if stream.taken is not None:
                self._override(stream)
        rows = as_rows(slots, observations)
        self._client[slots] = [stream.client for stream in streams]
        self._cannot_wait[slots] = rows.is_last | [stream.is_real_time for stream in streams]
        _, unrolls = self._table.add(slots, rows)
        self._batcher.add(slots)
        if unrolls is not None:
            self._send(unrolls)
        self.grants.ask(slots)

    def _grow(self, slots: int) -> None:
        before = len(self._client)
        self._table.grow(self._spec.first_stream + np.arange(before, slots))
        self._batcher.grow(slots)
        self.grants.grow(slots)
        self.grants.is_down[before:] = True
        self._client = np.pad(self._client, (0, slots - before))
        self._cannot_wait = np.pad(self._cannot_wait, (0, slots - before))
        self._follows_a_gap = np.pad(self._follows_a_gap, (0, slots - before))

    def _override(self, stream: Stream) -> None:
        """Store the action that the client took in place of the one that it was given."""
        action = stream.taken
        if self._spec.traits.on_policy:  # It is left out, and under wrappers may not even fit.
            self._table.override(stream.number, None, {})
        else:
            extras_of = getattr(self._policy, "extras_of", None)
            self._table.override(stream.number, action, extras_of(action) if extras_of else {})
        self._counts[OVERRIDDEN_STEPS] += 1

    def _send(self, unrolls: Unrolls) -> None:
        """Send replay those of some complete unrolls that it can use, and count the rest."""
        slots = unrolls.streams - self._spec.first_stream
        is_granted = self.grants.held[slots]
        is_spare = np.zeros(len(slots), bool)
        if not self._spec.traits.on_policy:
            is_spare = ~is_granted & (self.grants.backlog < _MOST_BACKLOG)
            is_first = unrolls.is_first.copy()
            is_first[0] |= self._follows_a_gap[slots]
            unrolls = replace(unrolls, is_first=is_first)
            self._follows_a_gap[slots] = ~(is_granted | is_spare)
        if is_granted.any():
            self.grants.send(slice_unrolls(unrolls, is_granted))
        if is_spare.any():
            self.grants.send(UngrantedUnrolls(**vars(slice_unrolls(unrolls, is_spare))))
        self._counts[UNUSED_STEPS] += int(unrolls.stepped[:, ~(is_granted | is_spare)].sum())

    def _ready(self) -> Array:
        """Return the slots whose rows may be acted for."""
        waiting = self._batcher.waiting
        if self._hurries_everyone:
            return waiting.nonzero()[0]
        may_act = self._cannot_wait
        if self._hurried_clients:
            may_act = may_act | np.isin(self._client, self._hurried_clients)
        if self.weights.has(self.grants.oldest_version):
            held = self.grants.held
            may_act = may_act | held
            if np.count_nonzero(waiting & ~may_act):
                may_act = may_act | np.isin(self._client, self._client[held])
        return (waiting & may_act).nonzero()[0]

    def _choose_weights(self) -> None:
        weights = self.weights.oldest_from(0)
        if weights is not self._weights_in_use:
            self._weights_in_use = weights
            self._batcher.set_weights(weights.arrays)

    def _answer(self, slots: Array, decision: Decision) -> None:
        assert self._weights_in_use is not None
        self._table.record(slots, decision, self._weights_in_use.version)
        actions = self._actions.split(decision.action)
        for row, (slot, action) in enumerate(zip(slots.tolist(), actions, strict=True)):
            self._callbacks.pop(slot)(action, decision.events, row)
