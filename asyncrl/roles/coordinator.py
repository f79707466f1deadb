"""The reporter: hears from every role, keeps the learner's newest state, and calls the stop."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data.trees import Array
from asyncrl.errors import RunFailed
from asyncrl.roles.messages import (
    CONTROL,
    REPORTS,
    Begin,
    Learned,
    Proceed,
    Snapshot,
    WorkerStats,
)
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import EVAL, EVAL_COUNTERS, Metrics
from asyncrl.stats.stop import StopRule, metric_of
from asyncrl.wire import Link, Switchboard

_MAX_FAILED_BATCHES = 5


class Coordinator:
    """Its state outlives `serve`, so a restart of the role loses nothing.

    With `lockstep`, episodes are taken from the learner's batches, whose order is reproducible.
    """

    def __init__(
        self,
        metrics: Metrics,
        rule: StopRule,
        on_fault: Callable[[Fault], None],
        on_report: Callable[[dict[str, Array]], None],
        *,
        lockstep: bool = False,
    ) -> None:
        self.metrics = metrics
        self.rule = rule
        self.reports = WorkerReports(self.take_stats)
        self.snapshot: Snapshot | None = None
        self.counts_of_snapshot: dict[str, int] = {}
        """The counters that have moved on since `snapshot`, as they stood then."""
        self.replay: dict[str, Any] | None = None
        """What replay last saved, if it saves."""
        self.has_begun = False
        """Whether the envs and the learner have both been built."""
        self.failed_batches = 0
        """How many times in a row the learner has told of no finite loss."""
        self.reason: str | None = None
        """Why the run is to stop, once it is."""
        self.is_confirming = False
        """Whether the training return has met its target, and the policy is being tried."""
        self.steps_of_snapshot = metrics.counts["env_steps"]
        """The run's env steps when `snapshot` was taken."""
        self.missing: set[str] = set()
        """The roles that only a guest may have, and none has. They aren't waited for."""
        self.is_lending: Callable[[], bool] = lambda: False
        """Whether some training env is closed, while an evaluation has its place."""
        self.loans = 0
        """How many such evaluations have ended."""
        self.on_stats: Callable[[WorkerStats], None] = lambda stats: None
        self.changed = Bell()
        self._on_fault = on_fault
        self._on_report = on_report
        self._lockstep = lockstep
        self._confirms_from = {"episodes": metrics.counts["episodes"] + 1}
        if lockstep:  # The first batches all have one version, which so marks no place to pause.
            self._confirms_from["iterations"] = metrics.counts["iterations"] + 2
        self._step_calls: dict[tuple[int, bool], int] = {}

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Serve `REPORTS` and `CONTROL` until cancelled."""
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, REPORTS, self.reports.attend)
            tasks.start_soon(board.serve, CONTROL, lambda link: self._attend_learner(link, actor))
            await self.changed.until(lambda: self.has_begun)
            while (left := self.rule.time_limit - self.metrics.seconds) > 0:
                await anyio.sleep(left)  # Some of which the process may spend suspended.
            self.stop("seconds")

    async def collect(self) -> None:
        """Bring `snapshot` and `replay` up to date. On-policy, they always are."""

    async def refresh_snapshot(self) -> None:
        """Bring `snapshot` alone up to date."""

    def end_confirming(self, confirmed_return: float | None) -> None:
        """Stop the run; or with None, go on until a window of new episodes meets the target."""
        self.is_confirming = self.metrics.holds_window = False
        self.metrics.confirmed_return = confirmed_return
        self._confirms_from = {"episodes": self.metrics.counts["episodes"] + self.metrics.window}
        if confirmed_return is not None:
            self.stop(self.rule.return_name)
        self.changed.ring()

    def close(self) -> None:
        """Make `collect` give up, as the roles are going."""

    def check_names(self, learners: Iterable[str]) -> None:
        """Refuse settings that name an unknown metric, given the learner's own."""
        self.rule.check_names([*self.metrics.names, *self.metrics.later_names, *learners])

    def check_rule(self, *, between_iterations: bool = False) -> None:
        """Call the stop if a limit has been reached."""
        if not self.has_begun or self.reason:
            return
        metrics = self.metrics
        if met := self.rule.met(metrics, between_iterations=between_iterations):
            self.stop(met)
        elif self._may_confirm() and self.rule.is_ready_to_confirm(metrics):
            self.is_confirming = metrics.holds_window = True
            self.changed.ring()

    def stop(self, reason: str) -> None:
        """Call the stop. The first reason stands."""
        if self.reason is None:
            self.reason = reason
            self.metrics.freeze(metric_of(reason))
            self.changed.ring()

    def take_stats(self, stats: WorkerStats) -> None:
        worker, prefix = (stats.worker, stats.evaluation), EVAL if stats.evaluation else ""
        known = self._step_calls.get(worker, 0)
        self._step_calls[worker] = max(known, stats.step_calls)
        for fault in stats.faults:
            self._on_fault(fault)
        self.on_stats(stats)
        self.reports.add_statistics(stats, self.metrics, prefix)
        if not stats.evaluation:
            self.metrics.add_utilisation(stats.utilisation)
        counts = {**stats.counts, "env_steps": max(stats.step_calls - known, 0)}
        counts = {(prefix + k if k in EVAL_COUNTERS else k): n for k, n in counts.items()}
        self._count(counts, () if self._lockstep and not prefix else stats.episodes, prefix)

    def _may_confirm(self) -> bool:
        counts = self.metrics.counts
        is_due = all(counts[name] >= least for name, least in self._confirms_from.items())
        return is_due and not self.is_confirming

    async def _attend_learner(self, link: Link, actor: Actor) -> None:
        await self._begin(link)
        while True:
            learned: Learned = await link.receive()
            if self.reason is None:
                self._take_learned(learned)
            if learned.counts:  # A new learner is not held, since servers wait for its weights.
                actor.progressed()
                await self.changed.until(lambda: self.reason or not self.is_confirming)
            if self.reason is None:
                await link.send(Proceed())

    async def _begin(self, learner: Link) -> None:
        spaces = await self.reports.described()
        state = self.snapshot.state if self.snapshot else None
        await learner.send(Begin(spaces, state, dict(self.metrics.counts)))

    def _take_learned(self, learned: Learned) -> None:
        if not self.has_begun:
            self.metrics.confirmed_return = (
                None  # It was of the weights that this run resumed from.
            )
        if learned.snapshot:
            self.snapshot, self.has_begun = learned.snapshot, True
            self.steps_of_snapshot = self.metrics.counts["env_steps"]
            self.metrics.start_clock()
            self.changed.ring()
        self.metrics.learner_metrics |= learned.metrics
        for fault in learned.faults:
            self._on_fault(fault)
        if learned.report:
            self._on_report(learned.report)
        if learned.counts.get("updates"):
            self.check_names(self.metrics.learner_metrics)
            self.failed_batches = 0
        if skipped := learned.counts.get("skipped_updates"):
            self._on_fault(Fault("learner", f"skipped {skipped} updates: the loss was not finite"))
            self.failed_batches += not learned.counts["updates"]
        self._count(learned.counts, learned.episodes)
        self.check_rule(between_iterations=True)
        if self.failed_batches >= _MAX_FAILED_BATCHES:
            raise RunFailed(
                f"the loss has not been finite for {self.failed_batches} batches in a row. "
                "Lower learn.lr, or look for huge rewards and observations."
            )

    def _count(
        self,
        counts: Mapping[str, int],
        episodes: Iterable[tuple[float, int]] = (),
        prefix: str = "",
    ) -> None:
        for name, count in counts.items():
            self.metrics.counts[name] += count
        for episode in episodes:
            self.metrics.add_episode(*episode, prefix)
            self.check_rule()
        self.check_rule()
