"""A training run as a job that guests join: what they are told, and what their coming changes."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal

import anyio

from asyncrl.cluster.admission import Allocator, Session
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.head import LOST_GUESTS, Head
from asyncrl.cluster.protocol import Allocation, ComponentName, Goodbye, RunDescription
from asyncrl.cluster.proxy import RemotePlacement
from asyncrl.cluster.ray import RayLauncher
from asyncrl.config.cluster_schema import GUEST_ROLES
from asyncrl.config.schema import USUAL_ENVS, Settings
from asyncrl.config.specs import TrainingSpec
from asyncrl.config.training import count_frames
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.replay.archive import FolderChunkStore
from asyncrl.roles.chunk_store import serve_chunks
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.env_rpc import EnvRpc, repeat_for
from asyncrl.roles.messages import CHUNKS, WorkerStats
from asyncrl.roles.warm_start import WarmStart
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.placement import acts_in_workers, split_evenly
from asyncrl.runtime.system import Role, env_budget, report_exit
from asyncrl.secret_values import variables_in
from asyncrl.storage import checkpoints

_MIN_WEIGHTS_GAP = 0.1
"""Off-policy, the least seconds between two versions of the weights, for each guest."""
_MAX_WEIGHTS_RATE = 5e6
"""Off-policy, the most bytes of weights that are sent in a second, among all guests."""
_HANDOVER_TIMEOUT = 30.0
"""Seconds that the learner and replay get to save, before a guest takes a role over."""


def roles_for_guests_only(settings: Settings) -> set[str]:
    """Return the roles that run nowhere until a guest takes them."""
    return {role for role in GUEST_ROLES if getattr(settings, role).place == "guest"}


class TrainingJob:
    """The `Job` of a training run. `seed` is the one that this invocation of the run acts with."""

    kind: Literal["run", "pool"] = "run"

    def __init__(
        self,
        spec: TrainingSpec,
        endpoint: Endpoint,
        *,
        coordinator: Coordinator,
        env_rpc: EnvRpc,
        outages: OutageWatch,
        seed: int,
        warm_start: WarmStart | None,
    ) -> None:
        self._spec = spec
        self._endpoint = endpoint
        self._coordinator = coordinator
        self._env_rpc = env_rpc
        self._outages = outages
        self._seed = seed
        self._warm_start = warm_start
        self._is_pausing = False
        self._guests = 0
        self._guest_envs = 0

        settings = spec.settings
        movable: list[str] = list(GUEST_ROLES)
        if acts_in_workers(spec, spec.traits):
            movable.remove("inference")
        self.movable_roles: Collection[str] = movable
        self.remote_placement = RemotePlacement(movable)
        self.components: Mapping[ComponentName, object] = {
            "env": spec.recipe,
            "policy": spec.policy.value,
            "encoder": settings.model.encoder,
            "algorithm": spec.algorithm.value,
            "opponents": spec.opponents,
            "replay": spec.buffer.value if spec.buffer else None,
        }
        # Guests come after the evaluation envs, each of which may have a worker of its own.
        self.allocator = Allocator(
            first_env=settings.envs + settings.eval_envs,
            first_worker=spec.workers + settings.eval_envs + 1,
            envs_per_worker=math.ceil(settings.envs / max(spec.workers, 1)) or USUAL_ENVS,
            vectorize=settings.vectorize,
        )
        self.head = Head(endpoint, self)
        coordinator.metrics.add_counter(LOST_GUESTS)
        self._publish_counts()

    # For the run's driver.

    def roles(self) -> list[Role]:
        """Return the roles that a head adds to a run.

        Start them after the others. They then stop first, and the guests' last calls are answered.
        """
        store = FolderChunkStore(self._endpoint.folder / checkpoints.REPLAY)
        roles = [Role.serving("chunk store", CHUNKS, partial(serve_chunks, store))]
        if self._spec.launched_workers:
            roles.append(Role("launcher", self._make_launcher().run))
        return [*roles, Role("guests", self.head.serve)]

    def hold_guests(self) -> None:
        """Have the guests wait for a resume when the run stops."""
        self._is_pausing = True

    # For the head. `admission.Job` says what each of these is for.

    def describe(self, allocation: Allocation, roles: Collection[str]) -> RunDescription:
        spec = self._spec
        replay = spec.stored["replay"] | {"frames": count_frames(spec)}
        may_set_spaces = not spec.settings.envs and not self._coordinator.spaces
        return RunDescription(
            settings=spec.stored | {"replay": replay},
            policy=spec.policy.name,
            seed=derive_seed(self._seed, "guest", allocation.first_worker),
            assigned=repeat_for(self._env_rpc.assigned, allocation.env_indices),
            traits=spec.traits,
            head_envs=spec.settings.envs,
            required_env=spec.recipe.name if may_set_spaces else None,
            warm_start=self._warm_start if "learner" in roles else None,
            opponent_records=spec.opponent_records,
        )

    async def expected_spaces(self) -> Spaces | None:
        if self._spec.settings.envs:  # The head's own envs set them, even if a guest is quicker.
            await self._coordinator.wait_for_spaces()
        return self._coordinator.spaces

    async def add_guest(
        self, session: Session, allocation: Allocation, spaces: Spaces | None
    ) -> None:
        if spaces is None:
            # A role moves as it would be restarted, so what it starts from should be fresh.
            with anyio.move_on_after(_HANDOVER_TIMEOUT):
                await self._coordinator.collect_state()
            for role in session.roles:
                self.remote_placement.hand_over(role, session.name, session.trunk)
            self._update_missing_roles()
        else:
            self._coordinator.add_spaces(spaces)
            self._env_rpc.add_envs(allocation.env_indices)
            self._outages.add_guest(allocation.first_worker, allocation.envs)
        self._guests += 1
        self._guest_envs += allocation.envs
        self._publish_counts()

    def remove_guest(self, session: Session, allocation: Allocation) -> None:
        for role in session.roles:
            self.remote_placement.take_back(role)
        if allocation.envs:
            self._env_rpc.remove_envs(allocation.env_indices)
            self._outages.remove_guest(allocation.first_worker)
        self._update_missing_roles()
        # Once the run is stopping, the counts stay, so the last row shows who was there at the end.
        if self._coordinator.reason is None:
            self._guests -= 1
            self._guest_envs -= allocation.envs
            self._publish_counts()

    def weights_gap(self, size: int) -> float:
        if self._spec.traits.on_policy:
            return 0.0
        # Slightly older weights will do, so sending them is kept from taking all the head's time.
        return max(_MIN_WEIGHTS_GAP, self._guests * size / _MAX_WEIGHTS_RATE)

    def take_stats(self, stats: WorkerStats) -> None:
        self._coordinator.take_stats(stats)

    def goodbye(self) -> Goodbye | None:
        reason = self._coordinator.reason
        if reason in (None, "failed"):
            return None
        if self._is_pausing or reason == "time_limit":
            return Goodbye("paused")
        return Goodbye("done")

    def _publish_counts(self) -> None:
        counts = {"guests": self._guests, "guest_envs": self._guest_envs}
        self._coordinator.metrics.set_results(counts)

    def _update_missing_roles(self) -> None:
        """Tell the coordinator which roles run nowhere, so that it doesn't wait for them."""
        roles = roles_for_guests_only(self._spec.settings)
        missing = {role for role in roles if not self.remote_placement.is_on_guest(role)}
        self._coordinator.set_missing_roles(missing)

    def _make_launcher(self) -> RayLauncher:
        spec = self._spec
        runs = split_evenly(spec.launched_envs, spec.launched_workers)
        return RayLauncher(
            self._endpoint,
            env_counts=[len(indices) for indices in runs],
            variables=variables_in(spec.stored),
            budget=env_budget(spec.settings.faults, outlasts_outages=True),
            on_exit=partial(report_exit, self.take_stats, "worker_restarts"),
            has_ended=lambda: self.goodbye() is not None,
            has_worked=self._outages.has_worked,
        )
