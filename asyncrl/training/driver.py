"""Drive a planned run from its start to its last checkpoint, whatever ends it."""

import logging
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from asyncrl.actors import ForkServer
from asyncrl.actors.output import guard_output
from asyncrl.algorithms.settings import OffPolicySettings, OnPolicySettings
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.training_job import TrainingJob
from asyncrl.concurrency import open_tasks
from asyncrl.config import limits
from asyncrl.config.policy_map import add_policy_map
from asyncrl.config.resolve import TrainingPlan
from asyncrl.data.spaces import Spaces
from asyncrl.envs import wrapper_statistics
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.confirmation import Confirmation
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.env_rpc import repeat_for
from asyncrl.roles.messages import ROUNDS, WorkerStats
from asyncrl.roles.replay_coordinator import ReplayCoordinator
from asyncrl.runtime.build import cast_roles, find_warm_start
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.placement import count_periodic_eval_envs, sharing_cores
from asyncrl.runtime.system import HURRY, ActorSystem, Role
from asyncrl.safe_text import safe_text
from asyncrl.stats.metrics import Metrics, Row
from asyncrl.stats.stop import StopRule
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.folder import Folder
from asyncrl.training.best import BestCheckpoint
from asyncrl.training.bottleneck import find_bottleneck
from asyncrl.training.env_sharing import EnvSharing
from asyncrl.training.logger import RunLogger
from asyncrl.training.saver import Saver
from asyncrl.training.statistics_sync import StatisticsSync

log = logging.getLogger("asyncrl")

_STATUS_INTERVAL = 1.0
_TELLING = 2.0  # Seconds of training, before which loads say little.
_SLOW_STOP = 0.5  # After this many seconds of stopping, save without waiting for the envs.


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    dir: Path
    checkpoint: Path
    """The newest checkpoint. It is `dir` if the run ended before it could make one."""
    metrics: Row
    """The last row of `metrics.jsonl`."""
    reason: str
    """The key of `stop` that was met, or else `time_limit` or `interrupted`."""
    best: Path | None = None
    """The checkpoint that `eval.every_steps` has found best, if it has found one."""
    bottleneck: str | None = None
    """What held this invocation back, and what to do about it, if it ran long enough to tell."""


def _accept_spaces(plan: TrainingPlan, spaces: Spaces) -> Spaces:
    limits.check_spaces(plan.settings, plan.learn.unroll, spaces)
    return add_policy_map(plan, spaces)


class Driver:
    def __init__(
        self,
        plan: TrainingPlan,
        folder: Folder,
        resumed: tuple[Path, Checkpoint] | None,
        forks: ForkServer,
        deadline: float,
        endpoint: Endpoint | None,
        *,
        has_worked: bool,
    ) -> None:
        """`has_worked` says whether this env has been trained on in the folder before."""
        settings, learn, saved = plan.settings, plan.learn, resumed[1] if resumed else None
        self.metrics = Metrics(
            plan.window,
            saved.metrics if saved else None,
            evaluates=settings.constant_eval_envs > 0,
            declared=plan.watch.declared,
        )
        self.logger = RunLogger(self.metrics, folder, plan.sinks, settings.faults.timeouts["call"])
        whole = isinstance(learn, OnPolicySettings)
        self.rule = StopRule(settings.limits, reproducible=settings.deterministic, in_batches=whole)
        duties = self.metrics, self.rule, self.logger.add_fault, self.logger.add_report
        if isinstance(learn, OffPolicySettings):
            self.coordinator: Coordinator = ReplayCoordinator(
                *duties, iteration_steps=learn.iteration_steps
            )
        else:
            self.coordinator = Coordinator(*duties, lockstep=settings.deterministic)
        self.coordinator.reports.accept = partial(_accept_spaces, plan)
        self.folder = folder
        self.result: Result | None = None
        self.hurry = anyio.Event()
        self._plan = plan
        self._forks = forks
        self._deadline = deadline
        if saved:
            self.coordinator.reports.spaces = saved.spaces
            self.coordinator.snapshot = saved.snapshot
            self.coordinator.replay = saved.replay if settings.replay.save else None
        warm_start = None if saved else find_warm_start(plan)
        purpose, roles, posts = cast_roles(
            plan, self.coordinator, folder.path, warm_start, has_worked=has_worked
        )
        self._confirmation = Confirmation(
            self.coordinator,
            episodes=plan.window,
            explore=settings.eval.explore,
            max_steps=settings.eval.max_steps,
        )
        if self.rule.return_target is not None or endpoint:  # A guest may go by an older stop rule.
            roles.insert(1, Role("confirmation", self._confirmation.serve, (ROUNDS,)))
        self.hosting = hosting = (
            TrainingJob(plan, endpoint, self.coordinator, purpose.seed, warm_start)
            if endpoint
            else None
        )
        before = dict(saved.assigned) if saved else {}
        if saved and saved.wrapper_statistics:
            before[wrapper_statistics.ATTRIBUTE] = {0: saved.wrapper_statistics}
        assigned = repeat_for(before, range(settings.envs)) if settings.envs else before
        roles += hosting.roles() if hosting else []
        rest = (
            forks,
            self.coordinator.take_stats,
            assigned,
            hosting.remote_placement if hosting else None,
        )
        self.system = ActorSystem(plan, purpose, roles, posts, *rest)
        self._outages = OutageWatch(self.system.watchdogs, settings, has_worked=has_worked)
        self.metrics.count_down = self._outages.count_down
        self.coordinator.on_stats = self._hear
        if hosting:
            hosting.env_rpc, hosting.outages = self.system.env_rpc, self._outages
        evaluation = range(settings.envs, settings.envs + settings.constant_eval_envs)
        self._sync = StatisticsSync(
            self.system.env_rpc, evaluation, reproducible=settings.deterministic
        )
        self._sync.pooled = saved.wrapper_statistics if saved else {}
        self.saver = Saver(
            plan,
            folder,
            resumed,
            coordinator=self.coordinator,
            confirmation=self._confirmation,
            env_rpc=self.system.env_rpc,
            sync=self._sync,
            on_fault=self.logger.add_fault,
        )
        self._turns: EnvSharing | None = None
        if settings.eval.every_steps and not settings.eval_envs:
            count, longest = count_periodic_eval_envs(settings), settings.eval.max_steps
            self._turns = EnvSharing(
                self.system.watchdogs,
                self.coordinator,
                count,
                longest,
                self._outages.hear_of_evaluation,
            )
        self._selection, self._last_evaluation = None, anyio.CancelScope(deadline=deadline)
        if settings.eval.every_steps:
            needs = self.saver.best, self._turns, self.saver.take_checkpoint, self.logger.add_fault
            self._selection = BestCheckpoint(plan, self.coordinator, *needs)

    async def run(self) -> None:
        """Return once the run has stopped and saved. Only `coordinator.stop` can end it sooner."""
        with anyio.CancelScope(shield=True), guard_output():
            if self.saver.newest and (met := self.rule.met(self.metrics, between_iterations=True)):
                log.warning(
                    "%s has met this stop rule already, so nothing was trained. Raise stop, or "
                    "choose another dir.",
                    self.folder.path,
                )
                self.coordinator.stop(met)
                self.system.env_rpc.close()
                self._conclude()
                return
            async with open_tasks() as tasks:
                for sink in self.logger.sinks:
                    tasks.start_soon(sink.run)
                error = await self._work_and_finish()
                if self.coordinator.reason == "time_limit":
                    self.hurry.set()
                await self.logger.close_sinks(self.hurry)
            self.logger.flush_faults()
            if error:
                raise error
            self._conclude()

    def _hear(self, stats: WorkerStats) -> None:
        self._outages.hear(stats)
        if self._turns:
            self._turns.changed.ring()

    async def _work_and_finish(self) -> BaseException | None:
        """Return the error, if there is one, so that the sinks can finish before it is raised."""
        error = None
        try:
            with sharing_cores():
                await self._work()
        except BaseException as raised:
            error = raised
            self.coordinator.stop("failed" if isinstance(error, Exception) else "interrupted")
        self.coordinator.close()
        try:
            await self._finish(error)
        except RunFailed as failure:  # Which was logged, and matters less than `error`.
            return error or failure
        return error

    async def _work(self) -> None:
        async with open_tasks() as helpers:
            helpers.start_soon(self._kill_when_hurried)
            helpers.start_soon(self._save_if_stop_is_slow)
            helpers.start_soon(self._keep_status)
            async with open_tasks() as tasks:
                tasks.start_soon(self.system.run)
                tasks.start_soon(self._keep_records)
                tasks.start_soon(self._outages.run, self.saver.try_to_save)
                if self._selection:
                    tasks.start_soon(self._selection.keep_evaluating)
                with anyio.CancelScope(deadline=self._deadline):
                    await self.coordinator.changed.until(lambda: self.coordinator.reason)
                self.coordinator.stop("time_limit")
                if self._wrappers_have_statistics() and not self.hurry.is_set():
                    await self._sync.gather_last()
                async with open_tasks() as ending:
                    ending.start_soon(self.system.dismiss_workers)
                    if self.hosting:
                        ending.start_soon(self.hosting.head.dismiss)
                    await self.coordinator.collect()
                    self.coordinator.close()
                tasks.cancel_scope.cancel()
            if self._selection:
                with self._last_evaluation:
                    await self._selection.evaluate_last()
            helpers.cancel_scope.cancel()

    async def _finish(self, error: BaseException | None) -> None:
        try:
            if self.coordinator.has_begun:
                try:
                    await self.saver.save()
                    if self._confirmation.confirmed:
                        self.folder.write_config(self.saver.stored_settings())
                finally:
                    self._add_row()
        except RunFailed as failure:
            error = error or failure
            raise
        finally:
            if self.coordinator.has_begun or not isinstance(error, UsageError):
                self._write_status(error if isinstance(error, Exception) else None, ended=True)
            else:
                self.folder.restore_status()

    def _conclude(self) -> None:
        assert self.coordinator.reason is not None
        checkpoint = self.saver.newest or self.folder.path
        best = self.saver.best.newest()
        bottleneck, row = None, self.metrics.row()
        if (
            row["seconds"] >= max(self.saver.resumed_at["seconds"], 0) + _TELLING
            and row["cpu_percent"]
        ):
            utilisation = self.metrics.utilisation.ratios()
            bottleneck = find_bottleneck(self._plan, utilisation, row["cpu_percent"] / 100)
        self.result = Result(
            self.folder.path, checkpoint, row, self.coordinator.reason, best, bottleneck
        )
        self.coordinator.changed.ring()

    async def _keep_records(self) -> None:
        await self.coordinator.changed.until(lambda: self.coordinator.has_begun)
        self.saver.take_over()
        every = self._plan.settings.every
        async with open_tasks() as tasks:
            tasks.start_soon(self.saver.keep_saving, every.save)
            if self._wrappers_have_statistics():
                tasks.start_soon(self._sync.run)
            if every.save_iterations:
                tasks.start_soon(self.saver.save_by_iterations, every.save_iterations)
            tasks.start_soon(self.logger.measure_usage, max(every.log, _STATUS_INTERVAL))
            while True:
                await anyio.sleep(every.log)
                if self.coordinator.reason is None:
                    self._add_row()

    def _wrappers_have_statistics(self) -> bool:
        spaces = self.coordinator.reports.spaces
        return bool(self.coordinator.has_begun and spaces and spaces.has_statistics)

    async def _keep_status(self) -> None:
        while True:
            self._write_status(None, ended=False)
            await anyio.sleep(_STATUS_INTERVAL)

    async def _save_if_stop_is_slow(self) -> None:
        await self.coordinator.changed.until(lambda: self.coordinator.reason)
        await anyio.sleep(_SLOW_STOP)
        await self.saver.try_to_save()

    async def _kill_when_hurried(self) -> None:
        await self.hurry.wait()
        self._last_evaluation.cancel()
        await anyio.sleep(HURRY)
        self.coordinator.close()
        self._forks.kill_all()

    def _add_row(self) -> None:
        self.saver.take_over()
        self.logger.add_row(self.coordinator.reason)
        self.coordinator.check_rule()
        self.coordinator.changed.ring()

    def _write_status(self, error: Exception | None, *, ended: bool) -> None:
        self.folder.write_status(
            {
                "pid": os.getpid(),
                "env": self._plan.recipe.name,
                "algo": self._plan.algorithm.name,
                "rule": str(self.rule),
                "reason": ("failed" if error else self.coordinator.reason) if ended else None,
                "error": safe_text(str(error)) if error else None,
                "metrics": self.metrics.row(),
                "tree": None if ended else str(self.system.tree()),
            }
        )
