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
from asyncrl.config.schema import USUAL_ENVS, Settings
from asyncrl.config.specs import TrainingSpec
from asyncrl.config.training import count_frames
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
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.placement import acts_in_workers, split_evenly
from asyncrl.runtime.system import Role, env_budget, report_exit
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


def roles_for_guests_only(settings: Settings) -> set[str]:
    """Return the roles that run nowhere until a guest takes them."""
    return {role for role in GUEST_ROLES if getattr(settings, role).place == "guest"}


class TrainingJob:
    """A training run, as the job that guests join. `seed` is that of this invocation's acting."""

    kind: Literal["run", "pool"] = "run"

    def __init__(
        self,
        plan: TrainingSpec,
        endpoint: Endpoint,
        *,
        coordinator: Coordinator,
        env_rpc: EnvRpc,
        outages: OutageWatch,
        seed: int,
        warm_start: WarmStart | None,
    ) -> None:
        settings = plan.settings
        self._plan, self._endpoint, self._coordinator = plan, endpoint, coordinator
        self._seed, self._warm_start, self._traits = seed, warm_start, plan.traits
        self._env_rpc = env_rpc
        self._outages = outages
        self._is_central = not acts_in_workers(plan, plan.traits)
        self._is_pausing = False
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
            "replay": plan.buffer and plan.buffer.value,
        }
        evaluation = settings.eval_envs
        per_worker = -(-settings.envs // max(plan.workers, 1)) or USUAL_ENVS
        self.allocator = Allocator(
            settings.envs + evaluation,
            plan.workers + evaluation + 1,
            per_worker,
            settings.vectorize,
        )
        self._roles_on_guests: set[str] = set()
        self._guests = 0
        self._guest_envs = 0
        coordinator.metrics.add_counter(LOST)
        coordinator.metrics.set_results({"guests": 0, "guest_envs": 0})

    def hold_guests(self) -> None:
        """Have the guests wait for a resume when the run stops."""
        self._is_pausing = True

    def roles(self) -> list[Role]:
        """They go last, so that the guests are sent away while the other roles still answer."""
        chunk_store = partial(
            serve_chunks, FolderChunkStore(self._endpoint.folder / checkpoints.REPLAY)
        )
        return [
            Role.serving("chunk store", CHUNKS, chunk_store),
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
        is_first = not (plan.settings.envs or self._coordinator.spaces)
        return {
            "first_env": plan.recipe.name if is_first else None,
            "settings": plan.stored | {"replay": replay},
            "own_envs": plan.settings.envs,
            "policy": plan.policy.name,
            "seed": derive_seed(self._seed, "guest", allocation.number),
            "traits": self._traits,
            "assigned": repeat_for(self._env_rpc.assigned, allocation.indices),
            "warm_start": self._warm_start if "learner" in roles else None,
        }

    async def admit(
        self, session: GuestSession, allocation: Allocation, spaces: Spaces | None
    ) -> Access:
        services: dict[Service, tuple[type, ...]]
        if spaces is None:
            with anyio.move_on_after(_HANDOVER):
                await self._coordinator.collect_state()
            for role in session.roles:
                self.remote_placement.lend(role, session.name, session.trunk)
            self._roles_on_guests.update(session.roles)
            self._update_missing_roles()
            services = {name: (object,) for role in session.roles for name in CALLED_BY[role]}
        else:
            if self._plan.settings.envs:  # Ours say what the spaces are, even if they come later.
                await self._coordinator.wait_for_spaces()
            check_guests_spaces(self._coordinator.spaces, spaces)
            self._coordinator.add_spaces(spaces)
            self._env_rpc.add_envs(allocation.indices)
            self._outages.add_guest(allocation.number, allocation.envs)
            acting = {ACTIONS: (Described, Rows, StreamsDown, Reset)} if self._is_central else {}
            services = _FROM_ENVS | acting
        self._count(allocation, 1)
        gap = no_gap if self._traits.on_policy else self._weights_gap
        return Access(services, spaces, self._traits.unroll, gap)

    def see_off(self, session: GuestSession, allocation: Allocation) -> None:
        for role in session.roles:
            self.remote_placement.take_back(role)
        if allocation.envs:
            self._env_rpc.remove_envs(allocation.indices)
            self._outages.remove_guest(allocation.number)
        self._roles_on_guests.difference_update(session.roles)
        self._update_missing_roles()
        if self._coordinator.reason is None:  # The last row shows who was there at the end.
            self._count(allocation, -1)

    def goodbye(self) -> Goodbye | None:
        if (reason := self._coordinator.reason) in (None, "failed"):
            return None
        return Goodbye("paused" if self._is_pausing or reason == "time_limit" else "done")

    def _weights_gap(self, size: int) -> float:
        """Slightly older weights will do, so sending them is kept from becoming the head's job."""
        return max(_WEIGHTS_GAP, self._guests * size / _WEIGHTS_RATE)

    def _count(self, allocation: Allocation, change: int) -> None:
        self._guests += change
        self._guest_envs += change * allocation.envs
        self._coordinator.metrics.set_results(
            {"guests": self._guests, "guest_envs": self._guest_envs}
        )

    def _update_missing_roles(self) -> None:
        missing = roles_for_guests_only(self._plan.settings) - self._roles_on_guests
        self._coordinator.set_missing_roles(missing)

    def _launcher(self) -> list[Role]:
        workers, envs = self._plan.launched_workers, self._plan.launched_envs
        if not workers:
            return []
        allocator = [len(allocation) for allocation in split_evenly(envs, workers)]
        on_exit = partial(report_exit, self.take_stats, "worker_restarts")
        budget = env_budget(self._plan.settings.faults, outlasts_outages=True)
        variables = variables_in(self._plan.stored)
        launch = partial(
            launch_on_ray, self._endpoint, variables, allocator, budget, on_exit, self.goodbye
        )
        return [Role("launcher", lambda _, actor: launch(self._outages.has_worked, actor), ())]
