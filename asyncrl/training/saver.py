"""Save a run: what goes into a checkpoint, when one is written, and what it replaces."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from asyncrl.actors.platform import release_freed_memory
from asyncrl.config.resolve import TrainingPlan
from asyncrl.config.schema import PolicySettings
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
from asyncrl.training.best_folder import BestFolder
from asyncrl.training.statistics_sync import StatisticsSync
from asyncrl.wire import WireError


class Saver:
    """Writes a run's checkpoints and `config.yaml`, from the state that the other arguments own."""

    def __init__(
        self,
        plan: TrainingPlan,
        folder: Folder,
        resumed: tuple[Path, Checkpoint] | None,
        *,
        coordinator: Coordinator,
        confirmation: Confirmation,
        env_rpc: EnvRpc,
        sync: StatisticsSync,
        on_fault: Callable[[Fault], None],
    ) -> None:
        metrics = coordinator.metrics
        self.newest = resumed[0] if resumed else None
        self.resumed_at = {"seconds": metrics.seconds if resumed else -1, **metrics.counts}
        """The run's totals as this invocation began."""
        self.best = BestFolder(folder.path, plan.stored)
        self._plan = plan
        self._folder = folder
        self._coordinator = coordinator
        self._confirmation = confirmation
        self._env_rpc = env_rpc
        self._sync = sync
        self._on_fault = on_fault
        self._env_changes = resumed[1].env_changes if resumed else 0
        self._has_taken_over = False
        self._saving = anyio.Lock()

    async def save(self) -> Path:
        """Write a checkpoint of the learner between two batches, or raise `RunFailed`."""
        coordinator = self._coordinator
        async with self._saving:
            await coordinator.collect()
            if not self._is_worth_saving():
                return self.newest or self._folder.path
            self.take_over()
            state = self.take_checkpoint()
            try:
                await anyio.to_thread.run_sync(self._write, state, self._coordinator.metrics.row())
            except (OSError, WireError) as error:
                fault = Fault(
                    "checkpoint", f"could not be saved, so the older ones are kept: {error}"
                )
                self._on_fault(fault)
                raise RunFailed(f"the {fault}") from error
            await self._prune()
            await anyio.to_thread.run_sync(release_freed_memory)
            return self.newest or self._folder.path

    async def try_to_save(self) -> None:
        with suppress(RunFailed):  # It was logged, and the next attempt may find room.
            await self.save()

    async def keep_saving(self, interval: float) -> None:
        while True:
            await anyio.sleep(interval)
            await self.try_to_save()

    async def save_by_iterations(self, count: int) -> None:
        """Learning goes on meanwhile, so saves that fall due during another become one."""
        coordinator = self._coordinator
        counts, done = coordinator.metrics.counts, self.resumed_at["iterations"]

        def is_due() -> bool:
            return counts["iterations"] // count > done // count and not coordinator.reason

        while True:
            await coordinator.changed.until(is_due)
            done = counts["iterations"]
            await self.try_to_save()

    def take_checkpoint(self) -> Checkpoint:
        coordinator, policy = self._coordinator, self._plan.policy.name
        spaces, snapshot = coordinator.reports.spaces, coordinator.snapshot
        assert spaces is not None and snapshot is not None
        metrics, assigned = self._coordinator.metrics.save(), dict(self._env_rpc.assigned)
        metrics["counts"] |= coordinator.counts_of_snapshot
        assigned.pop(wrapper_statistics.ATTRIBUTE, None)
        if confirmed := self._confirmation.confirmed:
            snapshot = replace(snapshot, weights=confirmed.weights)
        return Checkpoint(
            settings=self.stored_settings(),
            policy=policy,
            spaces=spaces,
            snapshot=snapshot,
            metrics=metrics,
            assigned=assigned,
            replay=coordinator.replay,
            wrapper_statistics=self._sync.pooled,
            env_changes=self._env_changes,
        )

    def take_over(self) -> None:
        """Rewrite the folder's past. This waits until the settings have been seen to work."""
        if not self._has_taken_over:
            self._has_taken_over = True
            try:
                self.best.set_aside_if_stale()
                if self.newest:
                    checkpoints.set_aside_after(self._folder.path, self.newest)
            except OSError as error:
                self._on_fault(Fault("a checkpoint", f"could not be set aside: {error}"))
            self._folder.write_config(self.stored_settings())
            self._folder.drop_rows_after(self.resumed_at)

    def stored_settings(self) -> dict[str, Any]:
        """Return the settings, with what the run has found out in place of what was given."""
        spaces, stored = self._coordinator.reports.spaces, self._plan.stored
        if (confirmed := self._confirmation.confirmed) and confirmed.needs_sampling:
            sampling = {"explore": True, "explore_deployed": True}
            stored = stored | {"eval": stored["eval"] | sampling}
        if not (spaces and (policy_map := spaces.policy_map)):
            return stored
        policies = {name: PolicySettings().model_dump() for name in policy_map.policies}
        return stored | {"policy_map": policy_map.table, "policies": policies | stored["policies"]}

    def _is_worth_saving(self) -> bool:
        coordinator = self._coordinator
        if not coordinator.has_begun:
            return False
        if coordinator.reason == "failed" and not self._coordinator.metrics.counts["iterations"]:
            return False  # It would only tie the folder to settings that don't work.
        # While the loss is not finite, these weights may be why. An older checkpoint is safer.
        suspect = coordinator.failed_batches and coordinator.reason in (None, "failed")
        return not (suspect and self.newest)

    def _write(self, checkpoint: Checkpoint, metrics: Row) -> None:
        self.newest = checkpoints.save(self._folder.path, checkpoint, metrics)

    async def _prune(self) -> None:
        keep = self._plan.settings.keep_checkpoints
        try:
            await anyio.to_thread.run_sync(checkpoints.prune, self._folder.path, keep)
        except OSError as error:
            self._on_fault(Fault("an old checkpoint", f"could not be removed: {error}"))
