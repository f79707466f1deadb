"""The driver: it puts a training run together, and sees it through to its last checkpoint."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import anyio

from asyncrl.actors import ForkServer
from asyncrl.actors.output import guard_output
from asyncrl.algorithms.opponent_pool import metric_names
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.training_job import TrainingJob, roles_for_guests_only
from asyncrl.concurrency import open_tasks
from asyncrl.config import limits
from asyncrl.config.policy_map import add_policy_map
from asyncrl.config.specs import TrainingSpec
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.envs import wrapper_statistics
from asyncrl.errors import RunFailed, UsageError
from asyncrl.replay.archive import FolderChunkStore
from asyncrl.roles.confirmation import Confirmation
from asyncrl.roles.coordinator import Coordinator, ResumedState
from asyncrl.roles.env_rpc import Assignments, repeat_for
from asyncrl.roles.messages import ARCHIVE, CONTROL, REPORTS, ROUNDS
from asyncrl.runtime.build import build_acting, build_learner, build_replay
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.placement import limiting_threads
from asyncrl.runtime.system import HURRY, ActorSystem, Role
from asyncrl.safe_text import safe_text
from asyncrl.simulators.control import SimulatorControl
from asyncrl.simulators.listener import Listener
from asyncrl.stats.metrics import Metrics, Row
from asyncrl.stats.stop import StopRule
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.folder import Folder
from asyncrl.training.bottleneck import find_bottleneck
from asyncrl.training.env_sharing import EnvSharing
from asyncrl.training.evaluation_loop import EvaluationLoop
from asyncrl.training.logger import RunLogger
from asyncrl.training.resume import StartingPoint
from asyncrl.training.saver import Saver
from asyncrl.training.statistics_sync import StatisticsSync

log = logging.getLogger("asyncrl")

_STATUS_INTERVAL = 1.0
_MIN_SECONDS_FOR_BOTTLENECK = 2.0  # Seconds of training, before which utilisation says little.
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


class Driver:
    """One invocation of a training run: its actor system, and the tasks that log and save it.

    `deadline` is when `time_limit` runs out, on the event loop's clock. `endpoint` is where guests
    join, and `listener` where simulators call, if the run has either.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        folder: Folder,
        start: StartingPoint,
        *,
        forks: ForkServer,
        deadline: float,
        endpoint: Endpoint | None,
        listener: Listener | None,
    ) -> None:
        settings = spec.settings
        saved = start.checkpoint
        self.folder = folder
        self.result: Result | None = None
        self._spec = spec
        self._forks = forks
        self._deadline = deadline
        self._hurry = anyio.Event()

        self.metrics = Metrics(
            spec.window,
            saved.metrics if saved else None,
            evaluates=settings.constant_eval_envs > 0,
            declared=spec.watch.declared,
            count_envs_down=self._count_envs_down,
        )
        if settings.self_play.is_on:
            labels = [opponent.label for opponent in spec.opponents]
            self.metrics.promise(metric_names(labels, is_rated=settings.self_play.pool > 0))
        self.logger = RunLogger(self.metrics, folder, spec.sinks, settings.faults.timeouts["call"])
        self.coordinator = self._build_coordinator(saved)

        # A resumed run must not replay the episodes that the run began with.
        age = self.metrics.counts["iterations" if spec.traits.on_policy else "env_steps"]
        seed = derive_seed(spec.seed, "acting", age)
        servers, workers = build_acting(spec, seed=seed, has_worked=start.has_worked)
        self.system = ActorSystem(
            workers,
            forks=forks,
            faults=settings.faults,
            seed=seed,
            on_stats=self.coordinator.take_stats,
            assigned=_saved_attributes(saved, settings.envs),
        )
        self._outages = OutageWatch(self.system.watchdogs, settings, has_worked=start.has_worked)
        self.coordinator.subscribe(self._outages.hear)

        simulators = None
        if listener:
            simulators = SimulatorControl(
                spec, listener, coordinator=self.coordinator, outages=self._outages, seed=seed
            )
        sharing = None
        if settings.eval.every_steps and settings.envs and not settings.eval_envs:
            sharing = EnvSharing(settings, self.system.watchdogs, self.coordinator, self._outages)
        self._confirmation = Confirmation(
            self.coordinator,
            episodes=spec.window,
            explore=settings.eval.explore,
            max_steps=settings.eval.max_steps,
            shared_envs=sharing,
        )
        self._statistics = StatisticsSync(
            self.system.env_rpc, settings, saved.wrapper_statistics if saved else {}
        )
        self.saver = Saver(
            spec,
            folder,
            start,
            coordinator=self.coordinator,
            confirmation=self._confirmation,
            env_rpc=self.system.env_rpc,
            statistics=self._statistics,
            on_fault=self.logger.add_fault,
        )
        self._evaluations = None
        if settings.eval.every_steps:
            self._evaluations = EvaluationLoop(
                spec,
                self.coordinator,
                self.saver,
                on_fault=self.logger.add_fault,
                add_row=self._add_row,
                sharing=sharing,
                simulators=simulators if settings.evaluates_on_simulators else None,
            )
        self._last_evaluation = anyio.CancelScope(deadline=deadline)

        warm_start = start.find_warm_start(settings.init)
        self._job = None
        if endpoint:
            self._job = TrainingJob(
                spec,
                endpoint,
                coordinator=self.coordinator,
                env_rpc=self.system.env_rpc,
                outages=self._outages,
                seed=seed,
                warm_start=warm_start,
            )

        self._roles = [Role("coordinator", self.coordinator.serve, (REPORTS, CONTROL, ARCHIVE))]
        has_return_stop = self.coordinator.rule.return_target is not None
        if has_return_stop or endpoint:  # A guest may go by an older stop rule.
            self._roles.append(Role("confirmation", self._confirmation.serve, (ROUNDS,)))
        store = FolderChunkStore(folder.path / checkpoints.REPLAY)
        self._roles += [
            build_replay(spec, spec.buffer, lambda board: store),
            build_learner(spec, spec.traits, warm_start),
            *servers,
            *(simulators.roles() if simulators else ()),
            *(self._job.roles() if self._job else ()),
        ]

    def interrupt(self) -> None:
        """Stop the run, and give its envs and sinks only a few seconds to finish."""
        self._hurry.set()
        self.coordinator.stop("interrupted")

    def hold_guests(self) -> None:
        """Have the guests wait for a resume when the run stops."""
        if self._job:
            self._job.hold_guests()

    async def run(self) -> None:
        """Return once the run has stopped and saved. Cancelling this doesn't stop it."""
        with anyio.CancelScope(shield=True), guard_output():
            if self._stop_if_already_met():
                self._conclude()
                return
            async with open_tasks() as tasks:
                for sink in self.logger.sinks:
                    tasks.start_soon(sink.run)
                error = await self._work_and_finish()
                if self.coordinator.reason == "time_limit":
                    self._hurry.set()
                await self.logger.close_sinks(self._hurry)
            self.logger.flush_faults()
            if error:
                raise error
            self._conclude()

    def _build_coordinator(self, saved: Checkpoint | None) -> Coordinator:
        spec = self._spec
        settings = spec.settings
        rule = StopRule(
            settings.limits, reproducible=settings.deterministic, in_batches=spec.traits.keeps_order
        )
        resumed = None
        if saved:
            replay = saved.replay if settings.replay.save else None
            resumed = ResumedState(spaces=saved.spaces, snapshot=saved.snapshot, replay=replay)
        return Coordinator(
            self.metrics,
            rule,
            spec.traits,
            on_fault=self.logger.add_fault,
            on_report=self.logger.add_report,
            accept_spaces=self._accept_spaces,
            resumed=resumed,
            lockstep=settings.deterministic,
            missing_roles=roles_for_guests_only(settings),
        )

    def _accept_spaces(self, spaces: Spaces) -> Spaces:
        limits.check_spaces(self._spec.settings, self._spec.traits.unroll, spaces)
        return add_policy_map(self._spec, spaces)

    def _count_envs_down(self) -> int:
        return self._outages.count_down()

    def _stop_if_already_met(self) -> bool:
        """Say whether a resumed run has nothing left to do, and if so stop it unstarted."""
        met = self.coordinator.rule.met(self.metrics, between_iterations=True)
        if not (self.saver.newest and met):
            return False
        log.warning(
            "%s has met this stop rule already, so nothing was trained. Raise stop, or "
            "choose another dir.",
            self.folder.path,
        )
        self.coordinator.stop(met)
        self.system.close()
        return True

    async def _work_and_finish(self) -> BaseException | None:
        """Train and save. Return any error, so that the sinks can finish before it is raised."""
        error = None
        try:
            with limiting_threads():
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
        """Run the actors until the stop, and then any last evaluation."""
        on_simulators = self._spec.settings.evaluates_on_simulators
        async with open_tasks() as helpers:
            helpers.start_soon(self._kill_when_hurried)
            helpers.start_soon(self._save_if_stop_is_slow)
            helpers.start_soon(self._keep_writing_status)
            async with open_tasks() as tasks:
                placement = self._job.remote_placement if self._job else None
                tasks.start_soon(self.system.run, self._roles, placement)
                tasks.start_soon(self._keep_logging_and_saving)
                tasks.start_soon(self._outages.run, self.saver.try_to_save)
                if self._evaluations:
                    tasks.start_soon(self._evaluations.run)
                with anyio.CancelScope(deadline=self._deadline):
                    await self.coordinator.wait_until(lambda: self.coordinator.reason)
                self.coordinator.stop("time_limit")
                await self._wind_down()
                if on_simulators:  # They must still be connected.
                    await self._evaluate_last()
                tasks.cancel_scope.cancel()
            if not on_simulators:  # The training envs must be gone.
                await self._evaluate_last()
            helpers.cancel_scope.cancel()

    async def _evaluate_last(self) -> None:
        if self._evaluations:
            with self._last_evaluation:
                await self._evaluations.evaluate_last()

    async def _wind_down(self) -> None:
        """Close the envs, and collect the state for the last checkpoint while the roles answer."""
        if self._wrappers_have_statistics() and not self._hurry.is_set():
            await self._statistics.gather_last()
        async with open_tasks() as tasks:
            tasks.start_soon(self.system.stop_workers)
            if self._job:
                tasks.start_soon(self._job.head.end_env_sessions)
            await self.coordinator.collect_state()
            self.coordinator.close()

    async def _finish(self, error: BaseException | None) -> None:
        """Write the last checkpoint, row and status. Each is written even if one before fails."""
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
        """Set `result`, and wake whoever waits for it."""
        assert self.coordinator.reason is not None
        row = self.metrics.row()
        bottleneck = None
        seconds = row["seconds"] - max(self.saver.totals_at_start["seconds"], 0)
        if seconds >= _MIN_SECONDS_FOR_BOTTLENECK and row["cpu_percent"]:
            utilisation = self.metrics.utilisation.ratios()
            cores, update_rate = row["cpu_percent"] / 100, row["updates"] / row["seconds"]
            bottleneck = find_bottleneck(self._spec, utilisation, cores, update_rate)
        self.result = Result(
            dir=self.folder.path,
            checkpoint=self.saver.newest or self.folder.path,
            metrics=row,
            reason=self.coordinator.reason,
            best=self.saver.best.path(),
            bottleneck=bottleneck,
        )
        self.coordinator.notify()

    async def _keep_logging_and_saving(self) -> None:
        await self.coordinator.wait_until(lambda: self.coordinator.has_begun)
        self.saver.take_over_folder()
        every = self._spec.settings.every
        async with open_tasks() as tasks:
            tasks.start_soon(self.saver.save_by_time, every.save)
            if every.save_iterations:
                tasks.start_soon(self.saver.save_by_iterations, every.save_iterations)
            if self._wrappers_have_statistics():
                tasks.start_soon(self._statistics.run)
            tasks.start_soon(self.logger.measure_usage, max(every.log, _STATUS_INTERVAL))
            while True:
                await anyio.sleep(every.log)
                if self.coordinator.reason is None:
                    self._add_row()

    def _wrappers_have_statistics(self) -> bool:
        spaces = self.coordinator.spaces
        return bool(self.coordinator.has_begun and spaces and spaces.has_statistics)

    async def _keep_writing_status(self) -> None:
        while True:
            self._write_status(None, ended=False)
            await anyio.sleep(_STATUS_INTERVAL)

    async def _save_if_stop_is_slow(self) -> None:
        await self.coordinator.wait_until(lambda: self.coordinator.reason)
        await anyio.sleep(_SLOW_STOP)
        await self.saver.try_to_save()

    async def _kill_when_hurried(self) -> None:
        await self._hurry.wait()
        self._last_evaluation.cancel()
        await anyio.sleep(HURRY)
        self.coordinator.close()
        self._forks.kill_all()

    def _add_row(self) -> None:
        self.saver.take_over_folder()
        self.logger.add_row(self.coordinator.reason)
        self.coordinator.check_rule()
        self.coordinator.notify()

    def _write_status(self, error: Exception | None, *, ended: bool) -> None:
        reason = "failed" if error else self.coordinator.reason
        self.folder.write_status(
            {
                "pid": os.getpid(),
                "env": self._spec.recipe.name,
                "algo": self._spec.algorithm.name,
                "rule": str(self.coordinator.rule),
                "reason": reason if ended else None,
                "error": safe_text(str(error)) if error else None,
                "last_evaluation": self._evaluations and self._evaluations.last_outcome,
                "metrics": self.metrics.row(),
                "tree": None if ended else str(self.system.tree()),
            }
        )


def _saved_attributes(saved: Checkpoint | None, envs: int) -> Assignments:
    """Return what to set in a resumed run's envs: their attributes, and wrappers' statistics."""
    if saved is None:
        return {}
    assigned = dict(saved.assigned)
    if saved.wrapper_statistics:
        assigned[wrapper_statistics.ATTRIBUTE] = {0: saved.wrapper_statistics}
    return repeat_for(assigned, range(envs)) if envs else assigned
