"""A training run, as the party that guests join."""

from functools import partial
from typing import Any, Literal

import anyio

from asyncrl.cluster.door import Door
from asyncrl.cluster.head import LOST, Head
from asyncrl.cluster.lending import Lending
from asyncrl.cluster.messages import ROLES, Farewell, Share
from asyncrl.cluster.ray_launcher import launch_on_ray
from asyncrl.cluster.relay import no_gap
from asyncrl.cluster.shares import Refusal, Shares
from asyncrl.cluster.vetting import Access
from asyncrl.cluster.visit import Visit, check_guests_spaces
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.replay.archive import FolderShelf
from asyncrl.roles.answers import Answer
from asyncrl.roles.desk import Desk, repeat_for
from asyncrl.roles.loan import Loan
from asyncrl.roles.messages import (
    ACTIONS,
    ARCHIVE,
    BATCHES,
    CONTROL,
    ENVS,
    ROUNDS,
    SHELF,
    UNROLLS,
    WEIGHTS,
    Ask,
    Away,
    Described,
    Played,
    Reset,
    Seated,
)
from asyncrl.roles.reporter import Reporter
from asyncrl.roles.shelf import attend_shelf
from asyncrl.run import checkpoints
from asyncrl.run.cast import Acting, count_frames
from asyncrl.run.outages import OutageWatch
from asyncrl.run.placement import acts_in_workers, share_out
from asyncrl.run.plan import TrainingPlan
from asyncrl.run.settings import USUAL_ENVS
from asyncrl.run.team import Purpose, Role, env_budget, tell_exit
from asyncrl.secret_values import variables_in

CALLED_BY = {
    "replay": (ARCHIVE, SHELF),
    "inference": (WEIGHTS, UNROLLS, ROUNDS),
    "learner": (CONTROL, BATCHES),
}
"""The services that each role calls."""
_FROM_ENVS: dict[str, tuple[type, ...]] = {
    UNROLLS: (Ask, Away, Unrolls, Digest),
    ENVS: (Seated, Answer),
    WEIGHTS: (),
    ROUNDS: (Played,),
}
_WEIGHTS_GAP, _WEIGHTS_RATE = 0.1, 5e6  # Off-policy: seconds at least, and bytes a second at most.
_HANDOVER = 30.0  # Seconds that a role gets to save, before a guest takes it over.


class Hosting:
    """`seed` is that of this invocation's acting. `desk` and `outages` are to be set next."""

    kind: Literal["run", "pool"] = "run"
    desk: Desk
    outages: OutageWatch

    def __init__(
        self, plan: TrainingPlan, door: Door, reporter: Reporter, seed: int, loan: Loan | None
    ) -> None:
        settings = plan.settings
        self._plan, self._door, self._reporter = plan, door, reporter
        self._seed, self._loan, self._acting = seed, loan, Acting.of(plan)
        self._is_central = not acts_in_workers(plan, digests=self._acting.digests)
        self.is_pausing = False
        """Whether the run is stopping in order to be resumed."""
        self.take_tally = reporter.take_tally
        self.lending = Lending([role for role in ROLES if self._is_central or role != "inference"])
        self.head = Head(door, self)
        self.parts = {
            "env": plan.recipe,
            "policy": plan.policy.value,
            "encoder": settings.model.encoder,
            "algorithm": plan.algorithm.value,
            "replay": plan.replay and plan.replay.value,
        }
        evaluation = settings.eval_envs
        per_worker = -(-settings.envs // max(plan.workers, 1)) or USUAL_ENVS
        self.shares = Shares(
            settings.envs + evaluation,
            plan.workers + evaluation + 1,
            per_worker,
            settings.vectorize,
        )
        self._awaited = {role for role in ROLES if getattr(settings, role).place == "guest"}
        reporter.missing |= self._awaited
        reporter.ledger.counts.setdefault(LOST, 0)
        reporter.ledger.results |= {"guests": 0, "guest_envs": 0}

    def roles(self) -> list[Role]:
        """They go last, so that the guests are sent away while the other roles still answer."""
        shelf = partial(attend_shelf, FolderShelf(self._door.folder / checkpoints.REPLAY))
        return [
            Role.serving("shelf", SHELF, shelf),
            *self._launcher(),
            Role("guests", self.head.serve, ()),
        ]

    def brief(self, share: Share, roles: list[str]) -> dict[str, Any]:
        for role in set(roles).difference(self.lending.roles):
            raise Refusal(
                f"this run has no {role!r:.40} to hand over, as its policy acts in each worker. "
                "Set inference.place=main or guest on the head."
            )
        plan = self._plan
        replay = plan.stored["replay"] | {"frames": count_frames(plan)}
        is_first = not (plan.settings.envs or self._reporter.listener.spaces)
        return {
            "first_env": plan.recipe.name if is_first else None,
            "settings": plan.stored | {"replay": replay},
            "own_envs": plan.settings.envs,
            "policy": plan.policy.name,
            "seed": derive_seed(self._seed, "guest", share.number),
            "acting": self._acting,
            "assigned": repeat_for(self.desk.assigned, share.indices),
            "loan": self._loan if "learner" in roles else None,
        }

    async def admit(self, visit: Visit, share: Share, spaces: Spaces | None) -> Access:
        services: dict[str, tuple[type, ...]]
        if spaces is None:
            with anyio.move_on_after(_HANDOVER):
                await self._reporter.collect()
            for role in visit.roles:
                self.lending.lend(role, visit.name, visit.trunk)
            self._reporter.missing.difference_update(visit.roles)
            services = {name: (object,) for role in visit.roles for name in CALLED_BY[role]}
        else:
            listener = self._reporter.listener
            if self._plan.settings.envs:  # Ours say what the spaces are, even if they come later.
                await listener.described()
            check_guests_spaces(listener.spaces, spaces)
            listener.hear(spaces)
            self.desk.add_seat(share.indices)
            self.outages.guests[share.number] = share.envs, 0
            acting = {ACTIONS: (Described, Rows, Away, Reset)} if self._is_central else {}
            services = _FROM_ENVS | acting
        self._count(share, 1)
        gap = self._weights_gap if self._acting.is_off_policy else no_gap
        return Access(services, spaces, self._acting.unroll, gap)

    def see_off(self, visit: Visit, share: Share) -> None:
        for role in visit.roles:
            self.lending.take_back(role)
        if share.envs:
            self.desk.remove_seat(share.indices)
            self.outages.guests.pop(share.number, None)
        self._reporter.missing |= self._awaited.intersection(visit.roles)
        self._reporter.changed.ring()
        if self._reporter.reason is None:  # The last row shows who was there at the end.
            self._count(share, -1)

    def farewell(self) -> Farewell | None:
        if (reason := self._reporter.reason) in (None, "failed"):
            return None
        return Farewell("paused" if self.is_pausing or reason == "time_limit" else "done")

    def _weights_gap(self, size: int) -> float:
        """Slightly older weights will do, so sending them is kept from becoming the head's job."""
        guests: int = self._reporter.ledger.results["guests"]
        return max(_WEIGHTS_GAP, guests * size / _WEIGHTS_RATE)

    def _count(self, share: Share, change: int) -> None:
        results = self._reporter.ledger.results
        results["guests"] += change
        results["guest_envs"] += change * share.envs

    def _launcher(self) -> list[Role]:
        workers, envs = self._plan.launched
        if not workers:
            return []
        shares = [len(share) for share in share_out(envs, workers)]
        on_exit = partial(tell_exit, self.take_tally, "worker_restarts")
        budget = env_budget(self._plan, Purpose(self._seed, outlasts_outages=True))
        variables = variables_in(self._plan.stored)
        launch = partial(
            launch_on_ray, self._door, variables, shares, budget, on_exit, self.farewell
        )
        return [Role("launcher", lambda _, actor: launch(self.outages.has_worked, actor), ())]
