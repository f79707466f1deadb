"""The inference server: acts for every stream that is waiting, and cuts their rows into unrolls."""

import inspect
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import anyio
import numpy as np

from asyncrl.actors import Actor
from asyncrl.algorithms.joint_policy import build_policy
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import AgentSpec, Decision, Policy, Rows, Unrolls
from asyncrl.data.digests import Digest
from asyncrl.data.protocols import AgentTemplate, check_decision
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Space, Spaces
from asyncrl.data.table import UnrollTable
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.messages import (
    ACTIONS,
    ROUNDS,
    UNROLLS,
    WEIGHTS,
    Ask,
    Described,
    FromInference,
    FromWorker,
    Grant,
    Resume,
    Round,
    StreamsDown,
    ToWorker,
    Weights,
)
from asyncrl.roles.rounds import PendingResets, RoundPlayer
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.stats.utilisation import INFERENCE_BATCH, INFERENCE_BUSY, Utilisation
from asyncrl.wire import Link, LinkBroken, Outbox, Service, Switchboard


@dataclass(frozen=True)
class Batching:
    """The settings of `inference`. By default, all rows that wait are acted for at once."""

    batch: int = -1
    max_wait: float = 0.0
    threads: int = 0


@dataclass(frozen=True)
class InferenceSpec:
    """With `lockstep`, all streams act in one batch, with exactly the weights they were granted."""

    policy: Callable[[AgentSpec], Policy]
    agent: AgentTemplate
    streams: range
    unroll: int
    explore: bool = True
    lockstep: bool = False
    batching: Batching = Batching()
    keeps_states: bool = False
    actions: Service[FromWorker, ToWorker] = ACTIONS
    unrolls: Service[FromInference, Grant] = UNROLLS
    digests: bool = False
    """Whether the policy's digest of each unroll is sent in its place."""
    prefetched_credit: int = 0
    """How many unrolls a stream may go on to make while its next grant is on its way."""
    reports_utilisation: bool = False
    plays_rounds: bool = False
    """Whether the run has a `return` stop, which this server is to help confirm."""
    coupled: bool = False
    """Whether the envs of a worker move only together, as in a native vector env."""


async def run_inference(plan: InferenceSpec, board: Switchboard, actor: Actor) -> None:
    """Serve `plan.actions` until cancelled."""
    while True:  # The policy is built from the spaces, which come with the weights.
        with suppress(LinkBroken), await board.connect(WEIGHTS) as link:
            described = await link.expect(Described)
            break
    seed = derive_seed(plan.agent.seed, "policy", actor.incarnation)
    spaces = Spaces.restore(described.spaces)
    policy = build_policy(plan.policy, replace(plan.agent, seed=seed), spaces)
    server = _Server(plan, policy, spaces.action, actor)
    async with open_tasks() as tasks:
        tasks.start_soon(board.stay_linked, WEIGHTS, server.follow_weights)
        tasks.start_soon(board.stay_linked, plan.unrolls, server.feed_replay)
        tasks.start_soon(board.serve, plan.actions, server.connections.attend)
        if plan.reports_utilisation:
            tasks.start_soon(report_utilisation, server.utilisation, board)
        if plan.plays_rounds:
            tasks.start_soon(board.stay_linked, ROUNDS, server.take_rounds)
        await server.act_forever()


class _Server:
    """A stream is acted for when it has both a row that waits and a grant. Arrays are by slot."""

    def __init__(self, plan: InferenceSpec, policy: Any, space: Space, actor: Actor) -> None:
        self._plan = plan
        self._policy = policy
        self._space = space
        self._actor = actor
        self._first = plan.streams.start
        self._table = UnrollTable(
            plan.unroll, policy.initial_state(1), keeps_states=plan.keeps_states
        )
        self._waiting, self._granted, self._asked, self._down = np.zeros((4, 0), bool)
        self._since = np.zeros(0)  # When each row that waits came.
        self._prefetched_credit = np.zeros(0, np.int64)
        self._grow(len(plan.streams))
        self._is_plain = plan.batching == Batching()
        self._is_checked = False
        self.connections = WorkerConnections(plan.streams, self._on_news)
        self._resets = PendingResets(self.connections)
        self._orders: deque[tuple[Round | Resume, Outbox]] = deque()
        self._is_playing_rounds = False
        self._acts_at_once: bool = False  # Until the policy is seen not to be async.
        self._is_acting = False
        self._replay = Outbox()
        self._weights: deque[Weights] = deque(maxlen=None if plan.lockstep else 1)
        self._in_use: Weights | None = None
        self._oldest_allowed = 0
        self.utilisation = Utilisation()
        self._bell = Bell()

    async def act_forever(self) -> None:
        while True:
            await self._bell.until(lambda: self._can_act() or self._can_play_rounds())
            if self._can_play_rounds():
                await self._play_rounds()
                continue
            if self._plan.batching.max_wait:
                await self._fill_batch()
                if not self._can_act():
                    continue
            began = monotonic()
            if self._acts_at_once:
                self._act_now()
            else:
                await self._act_in_tasks()
            self.utilisation.add_work(INFERENCE_BUSY, began)

    async def feed_replay(self, link: Link) -> None:
        # What was posted for an earlier link is void: this replay knows nothing of it.
        self._replay = Outbox()
        self._tell(StreamsDown, np.flatnonzero(self._down))
        self._tell(Ask, np.flatnonzero(self._asked))
        async with open_tasks() as tasks:
            tasks.start_soon(self._replay.deliver, link)
            while True:
                grant: Grant = await link.receive()
                slots = np.array(grant.streams) - self._first
                slots = slots[self._asked[slots]]
                self._asked[slots], self._granted[slots] = False, True
                self._prefetched_credit[slots] = self._plan.prefetched_credit
                self._oldest_allowed = max(self._oldest_allowed, grant.version)
                self._bell.ring()

    async def follow_weights(self, link: Link) -> None:
        await link.receive()  # The spaces.
        while True:
            self._weights.append(await link.receive())
            self._bell.ring()

    async def take_rounds(self, link: Link) -> None:
        answers = Outbox()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(answers.deliver, link)
                while True:
                    self._orders.append((await link.receive(), answers))
                    self._bell.ring()
        finally:
            self._orders.append((Resume(), answers))
            self._bell.ring()

    def _can_play_rounds(self) -> bool:
        """In lockstep, rounds begin at a point that timing can't move: when the grants run out."""
        if not self._orders:
            return False
        order = self._orders[0][0]
        if not (self._plan.lockstep and isinstance(order, Round)):
            return True
        has_acted = self._in_use is not None and self._in_use.version >= order.after_version
        return has_acted and bool((self._waiting & ~self._granted).all())

    async def _play_rounds(self) -> None:
        """Play each round that is ordered until `Resume`. To training, that is an interruption."""
        if isinstance(self._orders[0][0], Resume):
            self._orders.popleft()
            return
        self._is_playing_rounds = True
        self._drop_waiting_rows(np.arange(len(self._waiting)))
        down = set(np.flatnonzero(self._down).tolist())
        while True:
            await self._bell.until(lambda: self._orders)
            order, answers = self._orders.popleft()
            if isinstance(order, Resume):
                break
            player = RoundPlayer(
                order,
                self._policy,
                self.connections,
                self._resets,
                first_stream=self._first,
                coupled=self._plan.coupled,
                lockstep=self._plan.lockstep,
                batch=self._plan.batching.batch,
                in_thread=self._plan.batching.threads > 0,
            )
            answers.post(await player.play(down, self._bell))
        self._is_playing_rounds, self._in_use = False, None
        self._resets.send(scored=True)
        self._read_news()
        is_back = self._waiting[list(down)]
        self._mark_down(np.array(list(down), np.int64)[~is_back])

    def _on_news(self) -> None:
        if self._is_playing_rounds:
            self._bell.ring()
        if self._is_acting or self._is_playing_rounds:
            return
        began = monotonic()
        self._read_news()
        # With several workers, others' rows may have come too, and can share the batch.
        if len(self.connections) == 1 and self._acts_at_once and self._can_act():
            self._act_now()
        elif self._can_act() or self._orders:
            self._bell.ring()
        self.utilisation.add_work(INFERENCE_BUSY, began)

    def _grow(self, slots: int) -> None:
        self._table.grow(self._first + np.arange(had := len(self._waiting), slots))
        for name in ("_waiting", "_granted", "_asked", "_down", "_since", "_prefetched_credit"):
            setattr(self, name, np.pad(getattr(self, name), (0, slots - had)))

    def _read_news(self) -> None:
        if self.connections.slots > len(self._waiting):
            self._grow(self.connections.slots)
        for piece in self.connections.read():
            slots, news = self._resets.sift(*piece)
            if not len(slots):
                continue
            if isinstance(news, Rows):
                self._take_rows(slots, news)
            else:
                self._mark_down(slots)

    def _take_rows(self, slots: Array, news: Rows) -> None:
        self._drop_waiting_rows(slots)
        full, unrolls = self._table.add(slots, news)
        self._waiting[slots], self._down[slots] = True, False
        if not self._is_plain:
            self._since[slots] = monotonic()
        if unrolls is not None:
            self._replay.post(self._digest(unrolls) if self._plan.digests else unrolls)
            self._granted[full] = False
            self._actor.progressed()
        if not self._granted[slots].all():
            asking = slots[~(self._granted[slots] | self._asked[slots])]
            self._asked[asking] = True
            self._tell(Ask, asking)
            if self._plan.prefetched_credit:
                self._granted[full] = self._prefetched_credit[full] > 0
                self._prefetched_credit[full] -= 1

    def _digest(self, unrolls: Unrolls) -> Digest:
        results = getattr(self._policy, "digest", lambda _: None)(unrolls)
        if not isinstance(results, list):
            raise UsageError(
                "with DigestSettings, the policy needs a method digest(unrolls) that returns a "
                "list of results. See docs/agents.md."
            )
        return Digest(unrolls.streams, int(unrolls.stepped.sum()), results)

    async def _fill_batch(self) -> None:
        """Wait for a full batch, until the row that has waited longest has waited `max_wait`."""
        batching = self._plan.batching
        count = max(len(self._plan.streams), self.connections.linked_streams)
        size = count if batching.batch < 0 else min(batching.batch, count)
        waited = monotonic() - self._since[self._ready()].min()
        with anyio.move_on_after(batching.max_wait - waited):
            await self._bell.until(lambda: len(self._ready()) >= size)

    def _choose_batches(self) -> list[Array]:
        """Return a batch for each thread, of the rows that have waited longest."""
        slots, threads = self._ready(), max(self._plan.batching.threads, 1)
        slots = slots[np.argsort(self._since[slots], kind="stable")]
        if (size := self._plan.batching.batch) < 0:
            size = -(-len(slots) // threads)
        return [np.sort(slots[i : i + size]) for i in range(0, len(slots), size)][:threads]

    def _act_now(self) -> None:
        self._take_up_weights()
        self._answer(slots := self._ready(), self._decide(slots))

    async def _act_in_tasks(self) -> None:
        self._take_up_weights()
        self._is_acting = True
        async with open_tasks() as tasks:
            for slots in self._choose_batches():
                tasks.start_soon(self._act_for, slots)
        self._is_acting = False
        self._read_news()

    async def _act_for(self, slots: Array) -> None:
        if self._plan.batching.threads:
            decision = await anyio.to_thread.run_sync(self._decide, slots)
        else:
            decision = self._decide(slots)
        is_async = inspect.isawaitable(decision)
        self._answer(slots, await decision if is_async else decision)
        self._acts_at_once = self._is_plain and not is_async

    def _ready(self) -> Array:
        return (self._waiting & self._granted).nonzero()[0]

    def _decide(self, slots: Array) -> Any:
        return self._policy.act(*self._table.pending(slots), self._plan.explore)

    def _answer(self, slots: Array, decision: Decision) -> None:
        assert self._in_use is not None
        if not self._is_checked:  # The first shows what the policy understood, and sets the dtypes.
            decision = check_decision(decision, self._space, len(slots))
            self._is_checked = True
        self._table.record(slots, decision, self._in_use.version)
        self._waiting[slots] = False
        self.connections.send_actions(slots, decision)
        self.utilisation.add(INFERENCE_BATCH, len(slots))

    def _mark_down(self, slots: Array) -> None:
        self._drop_waiting_rows(slots)
        if not self._plan.lockstep:
            self._granted[slots] = self._asked[slots] = False
            self._down[slots] = True
            self._tell(StreamsDown, slots)

    def _drop_waiting_rows(self, slots: Array) -> None:
        if (waiting := self._waiting[slots]).any():
            self._table.retract(slots[waiting])
            self._waiting[slots] = False

    def _tell(self, kind: type[Ask | StreamsDown], slots: Array) -> None:
        if len(slots):
            self._replay.post(kind((slots + self._first).tolist()))

    def _can_act(self) -> bool:
        if not self._weights or self._weights[-1].version < self._oldest_allowed:
            return False
        ready = self._waiting & self._granted
        return bool(ready.all() if self._plan.lockstep else ready.any())

    def _take_up_weights(self) -> None:
        while self._weights[0].version < self._oldest_allowed:
            self._weights.popleft()
        if self._in_use is not self._weights[0]:
            self._in_use = self._weights[0]
            self._policy.set_weights(self._in_use.arrays)
