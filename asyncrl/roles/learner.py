"""The learner role: one loop that trains every algorithm, in a thread, on the batches it is sent.

On-policy, it gets one batch at a time. After each it waits for the coordinator's `Proceed`,
so that a run stops at exactly the iteration that met its rule. Off-policy, replay keeps its
prefetch queue full, and it never waits.

It sends the coordinator a snapshot of its state whenever it is asked, and unasked from time to
time. A learner that is restarted begins from the newest snapshot, so it loses the updates since
then: those of about a second, or of a hundred times as long as a snapshot takes, if that is more.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from time import monotonic

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, OwnThread, open_tasks
from asyncrl.data.trees import Array
from asyncrl.replay.source import Feedback, LearnerBatch
from asyncrl.roles.agent import Agent, LearnerSpec
from asyncrl.roles.messages import (
    BATCHES,
    CONTROL,
    WEIGHTS,
    Batches,
    Begin,
    FromCoordinator,
    FromLearner,
    Learned,
    Proceed,
    ReportBatches,
    ReportRequest,
    Snapshot,
    SnapshotRequest,
    ToLearner,
    Weights,
)
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.roles.weights import Publisher
from asyncrl.stats.utilisation import LEARNER_BATCH, LEARNER_BUSY, Utilisation
from asyncrl.wire import Link, Outbox, Switchboard

_TIME_SLICE = 0.05  # Seconds in the thread, after which it begins no further batch.
# Off-policy, weights are published after this many seconds, or this many times what that takes.
_PUBLISHING_GAP = 0.02
_PUBLISHING_RATIO = 10
_PUBLISHING_RATE = 1e8  # And at no more than this many bytes a second.
# And likewise for a snapshot that nobody has asked for.
_SNAPSHOT_GAP = 1.0
_SNAPSHOT_RATIO = 100


async def run_learner(spec: LearnerSpec, board: Switchboard, actor: Actor) -> None:
    """Learn, and publish the weights, until cancelled."""
    publisher = Publisher(spec.versions_kept)

    async def learn(control: Link[Learned, FromCoordinator]) -> None:
        begin = await control.expect(Begin)
        async with OwnThread().running() as thread, open_tasks() as tasks:
            agent = await thread.call(Agent, spec, begin)
            loop = _LearnerLoop(spec, begin, agent, thread, control, publisher)
            tasks.start_soon(loop.follow_coordinator)
            tasks.start_soon(board.stay_linked, BATCHES, loop.follow_replay)
            tasks.start_soon(report_utilisation, loop.utilisation, board)
            await loop.run(actor)

    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, WEIGHTS, publisher.attend)
        await board.stay_linked(CONTROL, learn)


@dataclass
class _Trained:
    """What came of one time slice in the learner's thread."""

    batches: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    metrics: dict[str, float] = field(default_factory=dict)
    episodes: list[tuple[float, int]] = field(default_factory=list)
    priorities: list[tuple[Array, Array]] = field(default_factory=list)
    weights: dict[str, Array] | None = None
    snapshot: Snapshot | None = None


class _LearnerLoop:
    """The learner's work, from one `Begin`. Every call into the agent is made in `thread`."""

    def __init__(
        self,
        spec: LearnerSpec,
        begin: Begin,
        agent: Agent,
        thread: OwnThread,
        control: Link[Learned, FromCoordinator],
        publisher: Publisher,
    ) -> None:
        self.utilisation = Utilisation()
        self._spec = spec
        self._agent = agent
        self._thread = thread
        self._control = control
        self._publisher = publisher
        self._spaces = begin.spaces
        self._totals = Counter(begin.counts)
        self._bell = Bell()

        # What has come from the coordinator.
        self._may_proceed = not spec.on_policy
        self._snapshot_request: SnapshotRequest | None = None

        # What has come from replay, and what is to go back.
        self._replay: Outbox[FromLearner] = Outbox()
        self._is_new_to_replay = True
        self._prefetched: deque[LearnerBatch] = deque()
        self._report_batches: ReportBatches | None = None
        self._owes_feedback = True
        self._priorities: list[tuple[Array, Array]] = []

        self._unpublished: dict[str, Array] | None = None
        self._began = monotonic()
        self._publish_at = 0.0
        self._snapshot_at = 0.0

    async def run(self, actor: Actor) -> None:
        """Take each kind of work in turn, so that none starves another, until told to halt."""
        await self._send_snapshot()
        self._unpublished = await self._thread.call(self._agent.weights)
        while True:
            await self._bell.until(self._has_work)
            if self._owes_feedback and self._may_proceed:
                self._publish_and_give_feedback()
            if self._snapshot_request:
                request = self._snapshot_request
                self._snapshot_request = None
                await self._send_snapshot(request)
                if request.halt:
                    return
            if self._prefetched:
                await self._train()
                actor.progressed()
            if self._report_batches:
                await self._report(self._report_batches)

    async def follow_coordinator(self) -> None:
        """Take in what the coordinator says, for `run` to act on."""
        while True:
            match await self._control.receive():
                case SnapshotRequest() as request:
                    self._snapshot_request = request
                case Proceed():
                    self._may_proceed = True
            self._bell.ring()

    async def follow_replay(self, link: Link[FromLearner, ToLearner]) -> None:
        """Take in what one incarnation of replay sends, for `run` to act on."""
        # What an earlier replay handed out, and its keys, mean nothing to this one.
        self._replay = Outbox()
        self._prefetched = deque()
        self._priorities = []
        self._report_batches = None
        self._is_new_to_replay = True
        self._owes_feedback = True
        self._bell.ring()
        async with open_tasks() as tasks:
            tasks.start_soon(self._replay.deliver, link)
            if self._agent.has_report:
                tasks.start_soon(self._keep_asking_for_report_batches)
            while True:
                match await link.receive():
                    case Batches(batches):
                        self._prefetched += batches
                    case ReportBatches() as report_batches:
                        self._report_batches = report_batches
                self._bell.ring()

    @property
    def _version(self) -> int:
        """The version of the newest weights."""
        return self._totals["iterations" if self._spec.on_policy else "updates"]

    def _has_work(self) -> bool:
        can_give_feedback = self._owes_feedback and self._may_proceed
        has_mail = self._snapshot_request or self._prefetched or self._report_batches
        return can_give_feedback or bool(has_mail)

    async def _send_snapshot(self, request: SnapshotRequest | None = None) -> None:
        began = monotonic()
        snapshot = await self._thread.call(self._agent.snapshot)
        seconds = monotonic() - began
        await self._control.send(Learned(snapshot=snapshot, seconds=seconds, answers=request))

    def _publish_and_give_feedback(self) -> None:
        if self._unpublished is not None:
            self._publisher.publish(self._spaces, Weights(self._version, self._unpublished))
            self._unpublished = None
        feedback = Feedback(
            version=self._version,
            trained_steps=self._totals["trained_steps"],
            stale_steps=self._totals["stale_steps"],
            priorities=self._priorities,
            is_new_learner=self._is_new_to_replay,
        )
        self._replay.post(feedback)
        self._priorities = []
        self._owes_feedback = False
        self._is_new_to_replay = False
        self._bell.ring()

    async def _train(self) -> None:
        """Learn for one time slice, and tell the coordinator what came of it."""
        began = monotonic()
        replay = self._replay
        trained = await self._thread.call(self._train_in_thread, self._prefetched)
        self.utilisation.add_work(LEARNER_BUSY, began)
        self.utilisation.add(LEARNER_BATCH, trained.counts["trained_steps"], trained.batches)
        self._totals.update(trained.counts)
        if replay is self._replay:
            self._priorities = trained.priorities
        self._unpublished = trained.weights
        self._owes_feedback = True
        if self._spec.on_policy:
            self._may_proceed = False
        else:
            self._publish_and_give_feedback()
        learned = Learned(
            snapshot=trained.snapshot,
            counts=dict(trained.counts),
            metrics=trained.metrics,
            episodes=trained.episodes,
            seconds=monotonic() - began,
        )
        await self._control.send(learned)

    def _train_in_thread(self, prefetched: deque[LearnerBatch]) -> _Trained:
        """Learn from at most half of the batches, so that the rest last until more have come."""
        trained = _Trained()
        most = math.ceil(len(prefetched) / 2)
        deadline = monotonic() + _TIME_SLICE
        while trained.batches < most:
            item = prefetched.popleft()
            self._agent.learn(item.batch, item.keys)
            trained.batches += 1
            trained.counts.update(item.counts)
            trained.episodes += item.episodes
            if monotonic() >= deadline:
                break
        results = self._agent.take_results()
        trained.counts.update(updates=results.updates, skipped_updates=results.skipped_updates)
        trained.metrics = results.metrics
        trained.priorities = results.priorities

        began = monotonic()
        if self._spec.on_policy or began >= self._publish_at:
            trained.weights = self._agent.weights()
            cost = monotonic() - began
            sending = sum(array.nbytes for array in trained.weights.values()) / _PUBLISHING_RATE
            self._publish_at = began + max(_PUBLISHING_GAP, _PUBLISHING_RATIO * cost, sending)

        began = monotonic()
        if began >= self._snapshot_at:
            trained.snapshot = self._agent.snapshot()
            cost = monotonic() - began
            # A young learner takes them more often, in case something always kills it young.
            gap = min(_SNAPSHOT_GAP, (began - self._began) / 4)
            self._snapshot_at = began + max(gap, _SNAPSHOT_RATIO * cost)
        return trained

    async def _keep_asking_for_report_batches(self) -> None:
        await self._bell.until(lambda: not self._is_new_to_replay)  # Feedback must go first.
        while True:
            await anyio.sleep(self._spec.report_every)
            self._replay.post(ReportRequest())
            await self._bell.until(lambda: self._report_batches)
            await self._bell.until(lambda: not self._report_batches)

    async def _report(self, report_batches: ReportBatches) -> None:
        report = await self._thread.call(self._agent.report, report_batches.batches)
        await self._control.send(report)
        self._report_batches = None
        self._bell.ring()
