"""Save a run: what goes into a checkpoint, when one is written, and what it replaces."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from asyncrl.actors.platform import release_freed_memory
from asyncrl.config.schema import PolicySettings
from asyncrl.config.specs import TrainingSpec
from asyncrl.envs import wrapper_statistics
from asyncrl.errors import RunFailed
from asyncrl.roles.confirmation import Confirmation
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.env_rpc import EnvRpc
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import Row
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.folder import Folder
from asyncrl.training.best import BestCheckpoint
from asyncrl.training.resume import StartingPoint
from asyncrl.training.statistics_sync import StatisticsSync
from asyncrl.wire import WireError

_WORST_RETURN = "worst_eval_return"  # Among a checkpoint's metrics.
_BEFORE_ANY_ROW = -1  # In seconds.


class Saver:
    """Writes a run's checkpoints and `config.yaml`, from the state that other objects own."""

    def __init__(
        self,
        spec: TrainingSpec,
        folder: Folder,
        start: StartingPoint,
        *,
        coordinator: Coordinator,
        confirmation: Confirmation,
        env_rpc: EnvRpc,
        statistics: StatisticsSync,
        on_fault: Callable[[Fault], None],
    ) -> None:
        metrics = coordinator.metrics
        self.newest = start.path
        """The run's newest checkpoint, if it has one."""
        seconds = metrics.seconds if start.checkpoint else _BEFORE_ANY_ROW
        self.totals_at_start = {"seconds": seconds, **metrics.counts}
        """The run's totals as this invocation began. Rows of metrics beyond them are dropped."""
        worst_return = start.checkpoint.metrics.get(_WORST_RETURN) if start.checkpoint else None
        self.best = BestCheckpoint(folder.path, spec.settings.eval, spec.stored, worst_return)
        self._spec = spec
        self._folder = folder
        self._coordinator = coordinator
        self._confirmation = confirmation
        self._env_rpc = env_rpc
        self._statistics = statistics
        self._on_fault = on_fault
        self._env_changes = start.checkpoint.env_changes if start.checkpoint else 0
        self._has_taken_over = False
        self._lock = anyio.Lock()

    async def save(self) -> Path:
        """Write a checkpoint of the learner between two batches, or raise `RunFailed`."""
        async with self._lock:
            await self._coordinator.collect_state()
            if self._is_worth_saving():
                self.take_over_folder()
                await self._write(self.take_checkpoint(), self.take_row())
                await self._prune()
                await anyio.to_thread.run_sync(release_freed_memory)
            return self.newest or self._folder.path

    async def try_to_save(self) -> None:
        """Save, and go on if that fails. It was logged, and the next attempt may find room."""
        with suppress(RunFailed):
            await self.save()

    async def save_by_time(self, interval: float) -> None:
        """Save every `interval` seconds, until cancelled."""
        while True:
            await anyio.sleep(interval)
            await self.try_to_save()

    async def save_by_iterations(self, count: int) -> None:
        """Save every `count` iterations, until cancelled.

        Learning goes on meanwhile, so saves that fall due during another become one.
        """
        coordinator = self._coordinator
        counts = coordinator.metrics.counts
        saved_at = self.totals_at_start["iterations"]

        def is_due() -> bool:
            return counts["iterations"] // count > saved_at // count and not coordinator.reason

        while True:
            await coordinator.wait_until(is_due)
            saved_at = counts["iterations"]
            await self.try_to_save()

    def take_checkpoint(self) -> Checkpoint:
        """Return the run as it stands, with the learner's newest snapshot."""
        coordinator = self._coordinator
        assert coordinator.spaces is not None
        snapshot = coordinator.newest.snapshot
        if self._confirmation.confirmed:
            snapshot = replace(snapshot, weights=self._confirmation.confirmed.weights)
        metrics = coordinator.metrics.save()
        metrics[_WORST_RETURN] = self.best.worst_return
        metrics["counts"] |= coordinator.newest.learners_counts
        assigned = dict(self._env_rpc.assigned)
        assigned.pop(wrapper_statistics.ATTRIBUTE, None)
        return Checkpoint(
            settings=self.stored_settings(),
            policy=self._spec.policy.name,
            spaces=coordinator.spaces,
            snapshot=snapshot,
            metrics=metrics,
            assigned=assigned,
            replay=coordinator.saved_replay,
            wrapper_statistics=self._statistics.pooled,
            env_changes=self._env_changes,
            opponents=self._spec.opponent_records,
        )

    def take_row(self) -> Row:
        """Return the row of metrics that goes with `take_checkpoint`."""
        return self._coordinator.metrics.row() | self._coordinator.newest.learners_counts

    def take_over_folder(self) -> None:
        """Make the folder's files agree with this invocation, once.

        That rewrites its past, and so waits until the settings have been seen to work.
        """
        if self._has_taken_over:
            return
        self._has_taken_over = True
        try:
            self.best.set_aside_if_stale()
            if self.newest:
                checkpoints.set_aside_after(self._folder.path, self.newest)
        except OSError as error:
            self._on_fault(Fault("a checkpoint", f"could not be set aside: {error}"))
        self._folder.write_config(self.stored_settings())
        self._folder.drop_rows_after(self.totals_at_start)

    def stored_settings(self) -> dict[str, Any]:
        """Return the settings, with what the run has found out in place of what was given."""
        stored = dict(self._spec.stored)
        confirmed = self._confirmation.confirmed
        if confirmed and confirmed.needs_sampling:
            stored["eval"] = stored["eval"] | {"explore": True, "explore_deployed": True}
        spaces = self._coordinator.spaces
        if spaces and spaces.policy_map:
            usual = {name: PolicySettings().model_dump() for name in spaces.policy_map.policies}
            stored["policy_map"] = spaces.policy_map.table
            stored["policies"] = usual | stored["policies"]
        return stored

    def _is_worth_saving(self) -> bool:
        coordinator = self._coordinator
        if not coordinator.has_begun:
            return False
        if coordinator.reason == "failed" and not coordinator.metrics.counts["iterations"]:
            return False  # It would only tie the folder to settings that don't work.
        # While the loss is not finite, these weights may be why. An older checkpoint is safer.
        is_suspect = coordinator.is_diverging and coordinator.reason in (None, "failed")
        return not (is_suspect and self.newest)

    async def _write(self, checkpoint: Checkpoint, row: Row) -> None:
        def write() -> None:  # It sets `newest` itself, in case its caller is cancelled meanwhile.
            self.newest = checkpoints.save(self._folder.path, checkpoint, row)

        try:
            await anyio.to_thread.run_sync(write)
        except (OSError, WireError) as error:
            fault = Fault("checkpoint", f"could not be saved, so the older ones are kept: {error}")
            self._on_fault(fault)
            raise RunFailed(f"the {fault}") from error

    async def _prune(self) -> None:
        keep = self._spec.settings.keep_checkpoints
        try:
            await anyio.to_thread.run_sync(checkpoints.prune, self._folder.path, keep)
        except OSError as error:
            self._on_fault(Fault("an old checkpoint", f"could not be removed: {error}"))
