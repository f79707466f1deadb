"""A training run, as the party that guests join."""

from functools import partial
from typing import Any, Literal

import anyio

from asyncrl.cluster.allocation import Allocator, Refusal
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.head import LOST, Head
from asyncrl.cluster.protocol import CALLED_BY, Allocation, Goodbye
from asyncrl.cluster.proxy import no_gap
from asyncrl.cluster.ray import launch_on_ray
from asyncrl.cluster.remote_placement import RemotePlacement
from asyncrl.cluster.session import GuestSession, check_guests_spaces
from asyncrl.cluster.validation import Access
from asyncrl.config.cluster_schema import GUEST_ROLES
from asyncrl.config.resolve import TrainingPlan
from asyncrl.config.schema import USUAL_ENVS
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.replay.archive import FolderChunkStore
from asyncrl.roles.answers import Answer
from asyncrl.roles.chunk_store import serve_chunks
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.env_rpc import EnvRpc, repeat_for
from asyncrl.roles.messages import (
    ACTIONS,
    CHUNKS,
    ENVS,
    ROUNDS,
    UNROLLS,
    WEIGHTS,
    Ask,
    Described,
    Played,
    RegisterEnvs,
    Reset,
    StreamsDown,
)
from asyncrl.roles.warm_start import WarmStart
from asyncrl.runtime.build import Acting, count_frames
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.placement import acts_in_workers, split_evenly
from asyncrl.runtime.system import Purpose, Role, env_budget, tell_exit
from asyncrl.secret_values import variables_in
from asyncrl.storage import checkpoints
from asyncrl.wire import Service

_FROM_ENVS: dict[Service, tuple[type, ...]] = {
    UNROLLS: (Ask, StreamsDown, Unrolls, Digest),
    ENVS: (RegisterEnvs, Answer),
    WEIGHTS: (),
    ROUNDS: (Played,),
}
_WEIGHTS_GAP, _WEIGHTS_RATE = 0.1, 5e6  # Off-policy: seconds at least, and bytes a second at most.
_HANDOVER = 30.0  # Seconds that a role gets to save, before a guest takes it over.


class TrainingJob:
    """`seed` is that of this invocation's acting. `env_rpc` and `outages` are to be set next."""

    kind: Literal["run", "pool"] = "run"
    env_rpc: EnvRpc
    outages: OutageWatch

    def __init__(
        self,
        plan: TrainingPlan,
        endpoint: Endpoint,
        coordinator: Coordinator,
        seed: int,
        warm_start: WarmStart | None,
    ) -> None:
        settings = plan.settings
        self._plan, self._endpoint, self._coordinator = plan, endpoint, coordinator
        self._seed, self._warm_start, self._acting = seed, warm_start, Acting.of(plan)
        self._is_central = not acts_in_workers(plan, digests=self._acting.digests)
        self.is_pausing = False
        """Whether the run is stopping in order to be resumed."""
        self.take_stats = coordinator.take_stats
        self.remote_placement = RemotePlacement(
            [role for role in GUEST_ROLES if self._is_central or role != "inference"]
        )
        self.head = Head(endpoint, self)
        self.parts = {
            "env": plan.recipe,
            "policy": plan.policy.value,
            "encoder": settings.model.encoder,
            "algorithm": plan.algorithm.value,
            "replay": plan.replay and plan.replay.value,
        }
        evaluation = settings.eval_envs
        per_worker = -(-settings.envs // max(plan.workers, 1)) or USUAL_ENVS
        self.allocator = Allocator(
            settings.envs + evaluation,
            plan.workers + evaluation + 1,
            per_worker,
            settings.vectorize,
        )
        self._awaited = {role for role in GUEST_ROLES if getattr(settings, role).place == "guest"}
        coordinator.missing |= self._awaited
        coordinator.metrics.counts.setdefault(LOST, 0)
        coordinator.metrics.results |= {"guests": 0, "guest_envs": 0}

    def roles(self) -> list[Role]:
        """They go last, so that the guests are sent away while the other roles still answer."""
        chunk_store = partial(
            serve_chunks, FolderChunkStore(self._endpoint.folder / checkpoints.REPLAY)
        )
        return [
            Role.serving("shelf", CHUNKS, chunk_store),
            *self._launcher(),
            Role("guests", self.head.serve, ()),
        ]

    def brief(self, allocation: Allocation, roles: list[str]) -> dict[str, Any]:
        for role in set(roles).difference(self.remote_placement.roles):
            raise Refusal(
                f"this run has no {role!r:.40} to hand over, as its policy acts in each worker. "
                "Set inference.place=main or guest on the head."
            )
        plan = self._plan
        replay = plan.stored["replay"] | {"frames": count_frames(plan)}
        is_first = not (plan.settings.envs or self._coordinator.reports.spaces)
        return {
            "first_env": plan.recipe.name if is_first else None,
            "settings": plan.stored | {"replay": replay},
            "own_envs": plan.settings.envs,
            "policy": plan.policy.name,
            "seed": derive_seed(self._seed, "guest", allocation.number),
            "acting": self._acting,
            "assigned": repeat_for(self.env_rpc.assigned, allocation.indices),
            "loan": self._warm_start if "learner" in roles else None,
        }

    async def admit(
        self, session: GuestSession, allocation: Allocation, spaces: Spaces | None
    ) -> Access:
        services: dict[Service, tuple[type, ...]]
        if spaces is None:
            with anyio.move_on_after(_HANDOVER):
                await self._coordinator.collect()
            for role in session.roles:
                self.remote_placement.lend(role, session.name, session.trunk)
            self._coordinator.missing.difference_update(session.roles)
            services = {name: (object,) for role in session.roles for name in CALLED_BY[role]}
        else:
            reports = self._coordinator.reports
            if self._plan.settings.envs:  # Ours say what the spaces are, even if they come later.
                await reports.described()
            check_guests_spaces(reports.spaces, spaces)
            reports.hear(spaces)
            self.env_rpc.add_envs(allocation.indices)
            self.outages.guests[allocation.number] = allocation.envs, 0
            acting = {ACTIONS: (Described, Rows, StreamsDown, Reset)} if self._is_central else {}
            services = _FROM_ENVS | acting
        self._count(allocation, 1)
        gap = self._weights_gap if self._acting.is_off_policy else no_gap
        return Access(services, spaces, self._acting.unroll, gap)

    def see_off(self, session: GuestSession, allocation: Allocation) -> None:
        for role in session.roles:
            self.remote_placement.take_back(role)
        if allocation.envs:
            self.env_rpc.remove_envs(allocation.indices)
            self.outages.guests.pop(allocation.number, None)
        self._coordinator.missing |= self._awaited.intersection(session.roles)
        self._coordinator.changed.ring()
        if self._coordinator.reason is None:  # The last row shows who was there at the end.
            self._count(allocation, -1)

    def goodbye(self) -> Goodbye | None:
        if (reason := self._coordinator.reason) in (None, "failed"):
            return None
        return Goodbye("paused" if self.is_pausing or reason == "time_limit" else "done")

    def _weights_gap(self, size: int) -> float:
        """Slightly older weights will do, so sending them is kept from becoming the head's job."""
        guests: int = self._coordinator.metrics.results["guests"]
        return max(_WEIGHTS_GAP, guests * size / _WEIGHTS_RATE)

    def _count(self, allocation: Allocation, change: int) -> None:
        results = self._coordinator.metrics.results
        results["guests"] += change
        results["guest_envs"] += change * allocation.envs

    def _launcher(self) -> list[Role]:
        workers, envs = self._plan.launched
        if not workers:
            return []
        allocator = [len(allocation) for allocation in split_evenly(envs, workers)]
        on_exit = partial(tell_exit, self.take_stats, "worker_restarts")
        budget = env_budget(self._plan, Purpose(self._seed, outlasts_outages=True))
        variables = variables_in(self._plan.stored)
        launch = partial(
            launch_on_ray, self._endpoint, variables, allocator, budget, on_exit, self.goodbye
        )
        return [Role("launcher", lambda _, actor: launch(self.outages.has_worked, actor), ())]
