"""The inference server: it acts for the workers' streams, and cuts their rows into unrolls.

A stream may make an unroll only once replay has granted it one, which is how envs are made to wait
for the learner. Batching rows and calling the policy are the job of `batching.Batcher`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple

import numpy as np

from asyncrl.actors import Actor
from asyncrl.algorithms.joint_policy import build_policy
from asyncrl.algorithms.opponents import Opponent
from asyncrl.algorithms.self_play_policy import SelfPlayPolicy
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import AgentSpec, Decision, Policy, Rows, Unrolls
from asyncrl.data.digests import Digest
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Space
from asyncrl.data.table import UnrollTable
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.roles.batching import Batcher, Batching
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.grants import Grants
from asyncrl.roles.messages import (
    ACTIONS,
    ROUNDS,
    UNROLLS,
    WEIGHTS,
    FromInference,
    FromWorker,
    Grant,
    Played,
    Resume,
    Round,
    ToWorker,
    Weights,
)
from asyncrl.roles.rounds import PendingResets, RoundPlayer
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.roles.weights import Subscriber, fetch_spaces
from asyncrl.stats.utilisation import INFERENCE_BATCH, INFERENCE_BUSY, Utilisation
from asyncrl.wire import Link, Outbox, Service, Switchboard


@dataclass(frozen=True, kw_only=True)
class InferenceSpec:
    """All that an inference server is built from."""

    policy: Callable[[AgentSpec], Policy]
    agent: AgentTemplate
    streams: range
    """The streams that it starts with. Guests may add more after them."""
    unroll: int
    """The number of steps in an unroll."""
    explore: bool = True
    lockstep: bool = False
    """Whether all streams act in one batch, with exactly the weights that they were granted."""
    batching: Batching = field(default_factory=Batching)
    keeps_states: bool = False
    """Whether the policy's memory is stored with every row, and not only with the first."""
    actions: Service[FromWorker, ToWorker] = ACTIONS
    unrolls: Service[FromInference, Grant] = UNROLLS
    digests: bool = False
    """Whether the policy's digest of each unroll is sent in its place."""
    prefetched_credit: int = 0
    """How many unrolls a stream may go on to make while its next grant is on its way."""
    reports_utilisation: bool = False
    plays_rounds: bool = False
    """Whether the run has a `return` stop, which this server is to help confirm."""
    opponents: Sequence[Opponent] | None = None
    """In self-play, the fixed ones."""
    coupled: bool = False
    """Whether the envs of a worker step only together, as in a native vector env."""


async def run_inference(spec: InferenceSpec, board: Switchboard, actor: Actor) -> None:
    """Run an inference server, which answers workers on `spec.actions`, until cancelled."""
    spaces = await fetch_spaces(board)
    seed = derive_seed(spec.agent.seed, "policy", actor.incarnation)
    agent = replace(spec.agent, seed=seed)
    policy: Policy
    if spec.opponents is None:
        policy = build_policy(spec.policy, agent, spaces)
    else:
        policy = SelfPlayPolicy(spec.policy, agent, spaces, spec.opponents)
    server = _InferenceServer(spec, policy, spaces.action, actor)
    async with open_tasks() as tasks:
        tasks.start_soon(board.stay_linked, WEIGHTS, server.weights.follow)
        tasks.start_soon(board.stay_linked, spec.unrolls, server.grants.feed_replay)
        tasks.start_soon(board.serve, spec.actions, server.connections.attend)
        if spec.reports_utilisation:
            tasks.start_soon(report_utilisation, server.utilisation, board)
        if spec.plays_rounds:
            tasks.start_soon(board.stay_linked, ROUNDS, server.receive_rounds)
        with board.offering_direct_call(spec.actions, server.act_directly):
            await server.act_forever()


class _RoundRequest(NamedTuple):
    """A message on `ROUNDS`, with where its answer goes."""

    message: Round | Resume
    answers: Outbox[Played]


class _InferenceServer:
    """Acts for each stream that has both a row that waits and a grant. Arrays are by slot."""

    def __init__(
        self, spec: InferenceSpec, policy: Policy, action_space: Space, actor: Actor
    ) -> None:
        self.connections = WorkerConnections(spec.streams, self._on_message)
        self.utilisation = Utilisation()
        self._spec = spec
        self._policy = policy
        self._action_space = action_space
        self._actor = actor
        self._first_stream = spec.streams.start
        self._bell = Bell()

        slots = len(spec.streams)
        self._table = UnrollTable(
            spec.unroll, policy.initial_state(1), keeps_states=spec.keeps_states
        )
        self._table.grow(self._first_stream + np.arange(slots))
        self._batcher = Batcher(
            policy,
            action_space,
            spec.batching,
            slots=slots,
            explore=spec.explore,
            get_rows=self._table.pending,
            on_decision=self._send_decision,
        )
        self._is_acting = False
        self._direct_error: Exception | None = None  # For `act_forever` to raise.

        self.grants = Grants(
            self._first_stream, slots, self._bell, prefetched_credit=spec.prefetched_credit
        )
        # Only in lockstep is a version other than the newest ever wanted.
        self.weights = Subscriber(self._bell, keeps_all=spec.lockstep)
        self._weights_in_use: Weights | None = None

        self._resets = PendingResets(self.connections)
        self._round_requests: deque[_RoundRequest] = deque()
        self._is_playing_rounds = False

    async def act_forever(self) -> None:
        """Do all the acting that `_on_message` can't do at once, and play rounds when asked."""
        while True:
            await self._bell.until(
                lambda: self._direct_error or self._can_act() or self._can_play_rounds()
            )
            if self._direct_error:
                raise self._direct_error
            if self._can_play_rounds():
                await self._play_rounds()
                continue
            if self._spec.batching.max_wait:
                streams = max(len(self._spec.streams), self.connections.linked_streams)
                await self._batcher.wait_to_fill(self._ready, streams, self._bell)
                if not self._can_act():
                    continue
            began = monotonic()
            self._choose_weights()
            if self._batcher.can_act_now:
                self._batcher.act_now(self._ready())
            else:
                self._is_acting = True
                await self._batcher.act(self._ready())
                self._is_acting = False
                self._read_messages()
            self.utilisation.add_work(INFERENCE_BUSY, began)

    def act_directly(
        self, rows: Rows, step: Callable[[Decision], Rows | None], deadline: float
    ) -> Rows | None:
        """Be the `DirectLoop` of a worker in this process, if it has all of this server's streams.

        No other task runs meanwhile, so what allows the first move allows them all.
        """
        count = len(self.grants.held)
        if monotonic() > deadline or not self._may_act_directly(rows):
            return rows
        self._choose_weights()
        assert self._weights_in_use is not None
        version = self._weights_in_use.version
        table = self._table
        slots = np.arange(count)
        seconds = 0.0
        moves = 0
        latest: Rows | None = rows
        # The rows that complete an unroll come as a message, since they need a new grant.
        for _ in range(table.room()):
            began = monotonic()
            if latest is None or len(latest.streams) < count or began > deadline:
                break
            try:
                table.add(slots, latest)
                decision = self._batcher.decide(latest, table.memory(slots))
                table.record(slots, decision, version)
            except Exception as error:  # It is this server that has failed, and not the worker.
                self._direct_error = error
                self._bell.ring()
                return None
            seconds += monotonic() - began
            moves += 1
            latest = step(decision)
        self.utilisation.add(INFERENCE_BATCH, moves * count, per=moves)
        self.utilisation.add_seconds(INFERENCE_BUSY, seconds)
        return latest

    def _may_act_directly(self, rows: Rows) -> bool:
        is_disturbed = self._is_playing_rounds or self._round_requests or self._resets.any()
        return (
            self._batcher.can_act_now
            and not (is_disturbed or self.connections.has_messages)
            and len(rows.streams) == np.count_nonzero(self.grants.held) == len(self.grants.held)
            and not np.count_nonzero(self._batcher.waiting)
            and self._has_allowed_weights()
        )

    async def receive_rounds(self, link: Link[Played, Round | Resume]) -> None:
        """Queue the requests for confirmation rounds. If the link ends, training resumes."""
        answers: Outbox[Played] = Outbox()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(answers.deliver, link)
                while True:
                    self._round_requests.append(_RoundRequest(await link.receive(), answers))
                    self._bell.ring()
        finally:
            self._round_requests.append(_RoundRequest(Resume(), answers))
            self._bell.ring()

    # Rows come in.

    def _on_message(self) -> None:
        """Take in what a worker has sent. If it is the only worker, act at once.

        That is the hot path of a run in one process, and it wakes no other task.
        """
        if self._is_playing_rounds:
            self._bell.ring()  # The round's player reads the messages.
            return
        if self._is_acting:
            return  # They are read once the batch is done.
        began = monotonic()
        self._read_messages()
        # With several workers, others' rows may have come too, and can share the batch.
        if len(self.connections) == 1 and self._batcher.can_act_now and self._can_act():
            self._choose_weights()
            self._batcher.act_now(self._ready())
        elif self._can_act() or self._round_requests:
            self._bell.ring()
        self.utilisation.add_work(INFERENCE_BUSY, began)

    def _read_messages(self) -> None:
        if self.connections.slots > len(self.grants.held):
            self._grow(self.connections.slots)
        for all_slots, received in self.connections.read():
            slots, message = self._resets.drop_outdated(all_slots, received)
            if not len(slots):
                continue
            if isinstance(message, Rows):
                self._take_rows(slots, message)
            else:
                self._mark_down(slots)

    def _grow(self, slots: int) -> None:
        """Make room for `slots` in all, as a guest has brought more streams."""
        before = len(self.grants.held)
        self._table.grow(self._first_stream + np.arange(before, slots))
        self._batcher.grow(slots)
        self.grants.grow(slots)

    def _take_rows(self, slots: Array, rows: Rows) -> None:
        """Add rows to their unrolls, send those that are complete, and ask for the next grants."""
        self._drop_waiting_rows(slots)
        _, unrolls = self._table.add(slots, rows)
        self._batcher.add(slots)
        if unrolls is not None:
            self.grants.send(self._digest(unrolls) if self._spec.digests else unrolls)
            self._actor.progressed()
        self.grants.ask(slots)

    def _digest(self, unrolls: Unrolls) -> Digest:
        digest = getattr(self._policy, "digest", None)
        results = digest(unrolls) if digest else None
        if not isinstance(results, list):
            raise UsageError(
                "with DigestSettings, the policy needs a method digest(unrolls) that returns a "
                "list of results. See docs/agents.md."
            )
        return Digest(unrolls.streams, int(unrolls.stepped.sum()), results)

    def _mark_down(self, slots: Array) -> None:
        """Give up the rows and grants of streams that are down. In lockstep they are waited for."""
        self._drop_waiting_rows(slots)
        if not self._spec.lockstep:
            self.grants.give_up(slots)

    def _drop_waiting_rows(self, slots: Array) -> None:
        """Forget any row that waits in `slots`, since its env will never take an action for it."""
        waiting = self._batcher.waiting[slots]
        if np.count_nonzero(waiting):
            self._table.retract(slots[waiting])
            self._batcher.waiting[slots] = False

    # Actions go out.

    def _has_allowed_weights(self) -> bool:
        return self.weights.has(self.grants.oldest_version)

    def _can_act(self) -> bool:
        if not self._has_allowed_weights():
            return False
        ready = np.count_nonzero(self._batcher.waiting & self.grants.held)
        return bool(ready == len(self.grants.held) if self._spec.lockstep else ready)

    def _ready(self) -> Array:
        """Return the slots that have both a row that waits and a grant."""
        return (self._batcher.waiting & self.grants.held).nonzero()[0]

    def _choose_weights(self) -> None:
        """Have the next batch use the oldest weights at hand that the grants allow."""
        weights = self.weights.oldest_from(self.grants.oldest_version)
        if weights is not self._weights_in_use:
            self._weights_in_use = weights
            self._batcher.set_weights(weights.arrays)

    def _send_decision(self, slots: Array, decision: Decision) -> None:
        """Complete the rows with the policy's decision, and send its actions to their workers."""
        assert self._weights_in_use is not None
        self._table.record(slots, decision, self._weights_in_use.version)
        self.connections.send_actions(slots, decision)
        self.utilisation.add(INFERENCE_BATCH, len(slots))

    # Confirmation rounds.

    def _can_play_rounds(self) -> bool:
        """Say whether the next request for a round may be taken up.

        In lockstep, rounds begin at a point that timing can't shift: when the grants run out.
        """
        if not self._round_requests:
            return False
        message = self._round_requests[0].message
        if not (self._spec.lockstep and isinstance(message, Round)):
            return True
        if self._weights_in_use is None or self._weights_in_use.version < message.after_version:
            return False
        return bool((self._batcher.waiting & ~self.grants.held).all())

    async def _play_rounds(self) -> None:
        """Play each round that is asked for, until `Resume`.

        Training sees an interruption: every episode under way is cut short, and a new one begins.
        """
        if isinstance(self._round_requests[0].message, Resume):
            self._round_requests.popleft()
            return
        self._is_playing_rounds = True
        self._drop_waiting_rows(np.arange(len(self.grants.held)))
        down = set(np.flatnonzero(self.grants.is_down).tolist())
        while True:
            await self._bell.until(lambda: self._round_requests)
            message, answers = self._round_requests.popleft()
            if isinstance(message, Resume):
                break
            player = RoundPlayer(
                message,
                self._policy,
                self._action_space,
                connections=self.connections,
                resets=self._resets,
                batching=self._spec.batching,
                first_stream=self._first_stream,
                coupled=self._spec.coupled,
                lockstep=self._spec.lockstep,
            )
            answers.post(await player.play(down, self._bell))
        self._is_playing_rounds = False
        self._weights_in_use = None  # The policy holds those of the last round.
        self._resets.send(scored=True)
        self._read_messages()
        were_down = np.array(list(down), np.int64)
        self._mark_down(were_down[~self._batcher.waiting[were_down]])
