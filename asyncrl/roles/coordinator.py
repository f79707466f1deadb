"""The coordinator: it counts what the roles do, keeps what a checkpoint needs, and stops the run.

It lives in the main process, and its state outlives a restart of its role. Others read that state
through properties, change it only through methods, and wait for it with `wait_until`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.errors import RunFailed
from asyncrl.replay.source import SourceTraits
from asyncrl.roles.messages import (
    ARCHIVE,
    CONTROL,
    REPORTS,
    Begin,
    FromCoordinator,
    Learned,
    OpenReplay,
    Proceed,
    ReplaySaved,
    SaveReplay,
    Snapshot,
    SnapshotRequest,
    WorkerStats,
)
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import EVAL, EVAL_COUNTERS, Metrics
from asyncrl.stats.stop import StopRule, metric_of
from asyncrl.wire import Link, Switchboard

_MAX_FAILED_BATCHES = 5
# A busy learner has this many seconds to answer a request for a snapshot, and a few times as long
# as its last batch and its last snapshot took.
_SNAPSHOT_TIMEOUT = 2.0
_SLACK = 3
_LEARNERS_COUNTERS = ("updates", "skipped_updates", "trained_steps", "stale_steps")


@dataclass(frozen=True, kw_only=True)
class ResumedState:
    """What the coordinator takes from the checkpoint that a run goes on from."""

    spaces: Spaces
    snapshot: Snapshot
    replay: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class CountedSnapshot:
    """A snapshot of the learner, with the run's counters as they stood when it came."""

    snapshot: Snapshot
    learners_counts: dict[str, int]
    """The counters that move with the learner, which a checkpoint of this snapshot must show."""
    env_steps: int


@dataclass
class _Requests:
    """Numbers the requests to one role for its state, so that each caller knows its answer."""

    asked: int = 0
    answered: int = 0

    def add(self) -> int:
        self.asked += 1
        return self.asked


class Coordinator:
    """The one place that hears from workers, replay and the learner, and knows how the run stands.

    With `lockstep`, episodes are taken from the learner's batches, whose order is reproducible.
    `accept_spaces` gets the first env's spaces, and may add a policy map to them or refuse them.
    `on_report` gets the arrays of the agent's `report`. `missing_roles` are those that only a guest
    may run: until one does, they aren't waited for.
    """

    def __init__(
        self,
        metrics: Metrics,
        rule: StopRule,
        traits: SourceTraits,
        *,
        on_fault: Callable[[Fault], None],
        on_report: Callable[[dict[str, Array]], None],
        accept_spaces: Callable[[Spaces], Spaces] = lambda spaces: spaces,
        resumed: ResumedState | None = None,
        lockstep: bool = False,
        missing_roles: Collection[str] = (),
    ) -> None:
        self._metrics = metrics
        self._rule = rule
        self._traits = traits
        self._on_fault = on_fault
        self._on_report = on_report
        self._lockstep = lockstep
        self._missing_roles = set(missing_roles)
        self._subscribers: list[Callable[[WorkerStats], None]] = []
        self._reports = WorkerReports(
            self.take_stats, expected=resumed.spaces if resumed else None, accept=accept_spaces
        )
        self._step_calls: dict[tuple[int, bool], int] = {}  # By worker, and whether it evaluates.
        self._bell = Bell()

        self._has_begun = False
        self._reason: str | None = None
        self._is_closed = False
        self._failed_batches = 0

        self._newest = self._with_counts(resumed.snapshot) if resumed else None
        self._has_learned_since_snapshot = False
        self._has_learner_halted = False
        self._is_learner_held = False  # On-policy, while it waits for `Proceed`.
        self._batch_seconds = 0.0
        self._snapshot_seconds = 0.0
        self._snapshots = _Requests()

        self._saved_replay = resumed.replay if resumed else None
        self._has_replay_opened = False
        self._replay_saves = _Requests()

        self._is_confirming = False
        self._confirms_from = {"episodes": metrics.counts["episodes"] + 1}
        if lockstep:
            # Rounds begin once a given version of the weights has acted for all that it may. The
            # first version acts for several batches, so that marks a fixed point only after two.
            self._confirms_from["iterations"] = metrics.counts["iterations"] + 2

    # How the run stands.

    @property
    def metrics(self) -> Metrics:
        return self._metrics

    @property
    def rule(self) -> StopRule:
        return self._rule

    @property
    def spaces(self) -> Spaces | None:
        """The run's spaces, once an env has been built or a checkpoint has said."""
        return self._reports.spaces

    @property
    def has_begun(self) -> bool:
        """Whether the envs and the learner have both been built."""
        return self._has_begun

    @property
    def reason(self) -> str | None:
        """Why the run is to stop, once it is."""
        return self._reason

    @property
    def is_confirming(self) -> bool:
        """Whether the training return has met its target, and the policy is being tried."""
        return self._is_confirming

    @property
    def is_diverging(self) -> bool:
        """Whether the learner's last batches gave no finite loss."""
        return self._failed_batches > 0

    @property
    def newest(self) -> CountedSnapshot:
        """The learner's newest snapshot. There is one once the run has begun."""
        assert self._newest is not None
        return self._newest

    @property
    def saved_replay(self) -> dict[str, Any] | None:
        """What replay last saved, if it saves anything."""
        return self._saved_replay

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. It is checked at each snapshot, iteration and stop."""
        await self._bell.until(condition)

    def notify(self) -> None:
        """Have `wait_until` check again, for a condition that depends on the caller's own state."""
        self._bell.ring()

    # The role.

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Serve workers, replay and the learner, and watch the clock, until cancelled."""
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, REPORTS, self._reports.attend)
            tasks.start_soon(board.serve, ARCHIVE, self._serve_replay)
            tasks.start_soon(board.serve, CONTROL, lambda link: self._serve_learner(link, actor))
            await self.wait_until(lambda: self._has_begun)
            while self._metrics.seconds < self._rule.time_limit:
                # The process may spend some of this suspended, which doesn't count.
                await anyio.sleep(self._rule.time_limit - self._metrics.seconds)
            self.stop("seconds")

    def close(self) -> None:
        """Stop waiting for the other roles' state, as they are going."""
        self._is_closed = True
        self.notify()

    def set_missing_roles(self, roles: Collection[str]) -> None:
        """Say which roles run nowhere for now, and so are not to be waited for."""
        self._missing_roles = set(roles)
        self.notify()

    # Workers.

    def subscribe(self, on_stats: Callable[[WorkerStats], None]) -> None:
        """Have `on_stats` called with all workers' stats, as they come."""
        self._subscribers.append(on_stats)

    async def wait_for_spaces(self) -> None:
        """Wait until an env has been built."""
        await self._reports.described()

    def add_spaces(self, spaces: Spaces) -> None:
        """Take the spaces of a guest's envs or of a dataset. Others than the run's are refused."""
        self._reports.hear(spaces)

    def take_stats(self, stats: WorkerStats) -> None:
        """Count what a worker reports. Other roles send their faults and utilisation this way."""
        for fault in stats.faults:
            self._on_fault(fault)
        for on_stats in self._subscribers:
            on_stats(stats)
        prefix = EVAL if stats.evaluation else ""
        self._reports.add_statistics(stats, self._metrics, prefix)
        if not stats.evaluation:
            self._metrics.add_utilisation(stats.utilisation)

        worker = stats.worker, stats.evaluation
        known_steps = self._step_calls.get(worker, 0)
        self._step_calls[worker] = max(known_steps, stats.step_calls)
        new = {**stats.counts, "env_steps": max(stats.step_calls - known_steps, 0)}
        counts = {(prefix + name if name in EVAL_COUNTERS else name): n for name, n in new.items()}
        learner_scores_episodes = self._lockstep and not stats.evaluation
        steps_before = self._metrics.counts["env_steps"]
        self._count(counts, () if learner_scores_episodes else stats.episodes, prefix)
        self._count_iterations_since(steps_before)

    # Stopping.

    def stop(self, reason: str) -> None:
        """Call the stop. The first reason stands."""
        if self._reason is None:
            self._reason = reason
            self._metrics.freeze(metric_of(reason))
            self.notify()

    def check_names(self, learners_metrics: Iterable[str]) -> None:
        """Refuse a stop rule that names an unknown metric, given the learner's own."""
        metrics = self._metrics
        self._rule.check_names([*metrics.names, *metrics.later_names, *learners_metrics])

    def check_rule(self, *, between_iterations: bool = False) -> None:
        """Stop if a limit has been reached. For a `return`, begin to confirm it instead."""
        if not self._has_begun or self._reason:
            return
        met = self._rule.met(self._metrics, between_iterations=between_iterations)
        if met:
            self.stop(met)
        elif self._may_confirm() and self._rule.is_ready_to_confirm(self._metrics):
            self._is_confirming = True
            self._metrics.hold_window()
            self.notify()

    def end_confirming(self, confirmed_return: float | None) -> None:
        """Stop the run; or with None, go on until a window of new episodes meets the target."""
        self._is_confirming = False
        self._metrics.release_window()
        self._metrics.set_confirmed_return(confirmed_return)
        self._confirms_from = {"episodes": self._metrics.counts["episodes"] + self._metrics.window}
        if confirmed_return is not None:
            self.stop(self._rule.return_name)
        self.notify()

    # What a checkpoint needs.

    async def collect_state(self) -> None:
        """Bring `newest` and `saved_replay` up to date.

        The learner goes first, so that replay has every row that it trained on.
        """
        await self.refresh_snapshot()
        number = self._replay_saves.add()
        await self._wait_for("replay", lambda: self._replay_saves.answered >= number)

    async def refresh_snapshot(self) -> None:
        """Bring `newest` up to date. After the stop, that also halts the learner.

        A learner that hangs, or whose batch is far slower than its last, is not waited for.
        `newest` then stays as it is, with the counters that go with it.
        """
        if self._traits.on_policy and not self._has_learned_since_snapshot:
            return  # It may be in the middle of a long batch, which need not be waited for.
        number = self._snapshots.add()
        is_last = self._reason is not None

        def has_answered() -> bool:
            return self._snapshots.answered >= number or self._is_snapshot_final()

        timeout = _SNAPSHOT_TIMEOUT + _SLACK * (self._batch_seconds + self._snapshot_seconds)
        with anyio.move_on_after(None if self._is_learner_held else timeout) as scope:
            await self._wait_for("learner", has_answered)
        if scope.cancelled_caught and is_last:
            self._has_learner_halted = True
            self.notify()

    async def _wait_for(self, role: str, has_answered: Callable[[], bool]) -> None:
        def is_pointless() -> bool:
            return self._is_closed or not self._has_begun or role in self._missing_roles

        self.notify()
        await self.wait_until(lambda: has_answered() or is_pointless())

    def _is_snapshot_final(self) -> bool:
        """Say whether the run has stopped, and nothing that the learner does counts any more.

        An off-policy learner must have halted, or replay would go on handing it samples.
        """
        if self._has_learner_halted:
            return True
        is_current = self._traits.on_policy and not self._has_learned_since_snapshot
        return is_current and self._reason is not None

    async def _serve_replay(self, link: Link[OpenReplay | SaveReplay, ReplaySaved]) -> None:
        spaces = await self._reports.described()
        age = self._metrics.counts["env_steps" if self._traits.needs_envs else "updates"]
        await link.send(OpenReplay(spaces, self._saved_replay, age))
        saves = self._replay_saves
        number = saves.answered
        while True:
            answer = await link.receive()
            for fault in answer.faults:
                self._on_fault(fault)
            self._saved_replay = answer.state or self._saved_replay
            self._has_replay_opened = True
            saves.answered = number
            self.notify()
            await self.wait_until(lambda: saves.asked > saves.answered)
            number = saves.asked
            await link.send(SaveReplay())

    async def _serve_learner(self, link: Link[FromCoordinator, Learned], actor: Actor) -> None:
        """Start one incarnation of the learner from the newest snapshot, and follow it."""
        await self.wait_until(lambda: self._has_replay_opened)  # It may yet refuse its settings.
        self._is_learner_held = False
        state = self._newest.snapshot.state if self._newest else None
        await link.send(Begin(await self._reports.described(), state, dict(self._metrics.counts)))
        async with open_tasks() as tasks:
            tasks.start_soon(self._request_snapshots, link)
            self._take_learned(await link.receive())
            if self._traits.on_policy and self._reason is None:
                await link.send(Proceed())  # Even amid a confirmation: servers need its weights.
            while True:
                learned = await link.receive()
                self._take_learned(learned)
                if learned.counts:
                    actor.progressed()
                if learned.counts and self._traits.on_policy:
                    tasks.start_soon(self._let_learner_proceed, link)

    async def _request_snapshots(self, link: Link[FromCoordinator, Learned]) -> None:
        """Pass requests on to the learner. The first after the stop tells it to halt."""
        snapshots = self._snapshots
        sent = snapshots.answered

        def is_unsent() -> bool:
            return snapshots.asked > sent

        while True:
            await self.wait_until(is_unsent)
            sent = snapshots.asked
            halt = self._reason is not None
            await link.send(SnapshotRequest(sent, halt))
            if halt:
                return

    async def _let_learner_proceed(self, link: Link[FromCoordinator, Learned]) -> None:
        """Let an on-policy learner go on after an iteration, once any confirmation has failed."""
        await self.wait_until(lambda: self._reason or not self._is_confirming)
        if self._reason is None:
            self._is_learner_held = False
            await link.send(Proceed())

    def _take_learned(self, learned: Learned) -> None:
        if self._is_snapshot_final():
            return
        is_first = not self._has_begun
        if is_first:  # It was of the weights that this run resumed from.
            self._metrics.set_confirmed_return(None)
        self._metrics.add_counts(learned.counts)
        if learned.counts:
            self._is_learner_held = self._traits.on_policy
            self._batch_seconds = learned.seconds
        elif learned.snapshot:
            self._snapshot_seconds = learned.seconds
        if learned.snapshot:
            self._newest = self._with_counts(learned.snapshot)
            self._has_learned_since_snapshot = False
            self._has_begun = True
            self._metrics.start_clock()
        elif learned.counts:
            self._has_learned_since_snapshot = True
        if learned.answers:
            self._snapshots.answered = max(self._snapshots.answered, learned.answers.number)
            self._has_learner_halted = learned.answers.halt
        if learned.snapshot or self._traits.on_policy:
            self.notify()

        self._metrics.add_learner_metrics(learned.metrics)
        for fault in learned.faults:
            self._on_fault(fault)
        if learned.report:
            self._on_report(learned.report)
        self._note_updates(learned.counts)
        self._count({}, learned.episodes)
        self.check_rule(between_iterations=is_first or bool(learned.counts))
        if self._failed_batches >= _MAX_FAILED_BATCHES:
            raise RunFailed(
                f"the loss has not been finite for {self._failed_batches} batches in a row. "
                "Lower learn.lr, or look for huge rewards and observations."
            )

    def _note_updates(self, counts: Mapping[str, int]) -> None:
        """Keep count of the batches in a row that gave no finite loss."""
        skipped = counts.get("skipped_updates")
        if skipped:
            self._on_fault(Fault("learner", f"skipped {skipped} updates: the loss was not finite"))
        if counts.get("updates"):
            self.check_names(self._metrics.learner_metrics)
            self._failed_batches = 0
        elif skipped:
            self._failed_batches += 1

    def _with_counts(self, snapshot: Snapshot) -> CountedSnapshot:
        counts = self._metrics.counts
        names = [*_LEARNERS_COUNTERS, *(["iterations"] if self._traits.on_policy else [])]
        return CountedSnapshot(
            snapshot=snapshot,
            learners_counts={name: counts[name] for name in names},
            env_steps=counts["env_steps"],
        )

    # Counting.

    def _count(
        self,
        counts: Mapping[str, int],
        episodes: Iterable[tuple[float, int]] = (),
        prefix: str = "",
    ) -> None:
        self._metrics.add_counts(counts)
        for episode_return, length in episodes:
            self._metrics.add_episode(episode_return, length, prefix)
            self.check_rule()
        self.check_rule()

    def _count_iterations_since(self, steps_before: int) -> None:
        """Off-policy, count an iteration for every `iteration_steps` env steps."""
        every = self._traits.iteration_steps
        if every is None:
            return
        passed = self._metrics.counts["env_steps"] // every - steps_before // every
        if passed:
            self._count({"iterations": passed})
            self.notify()

    def _may_confirm(self) -> bool:
        counts = self._metrics.counts
        is_due = all(counts[name] >= least for name, least in self._confirms_from.items())
        return is_due and not self._is_confirming
