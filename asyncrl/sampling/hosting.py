"""A pool, as the party that guests join. Each of their workers becomes one of its samplers."""

from collections.abc import Callable
from typing import Any, Literal

from asyncrl.cluster.messages import Farewell, Share
from asyncrl.cluster.shares import Refusal, Shares
from asyncrl.cluster.vetting import Access
from asyncrl.cluster.visit import Visit, check_guests_spaces
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.roles.answers import Answer
from asyncrl.roles.desk import repeat_for
from asyncrl.roles.listener import Listener
from asyncrl.roles.messages import Tally
from asyncrl.run import names, parts
from asyncrl.run.given import assignments_for
from asyncrl.sampling.dispatch import Dispatcher
from asyncrl.sampling.member import CALLS, Begun, Joined
from asyncrl.sampling.plan import SamplingPlan


class PoolHosting:
    kind: Literal["run", "pool"] = "pool"

    def __init__(
        self,
        plan: SamplingPlan,
        dispatcher: Dispatcher,
        listener: Listener,
        on_tally: Callable[[Tally], None],
    ) -> None:
        settings, members = plan.settings, dispatcher.members
        self._plan, self._dispatcher, self._listener = plan, dispatcher, listener
        self.take_tally = on_tally
        per_worker = -(-settings.envs // len(members))
        self.shares = Shares(settings.envs, members[-1] + 1, per_worker, "sync")
        self.parts = {
            "env": plan.recipe,
            "policy": plan.policy.value,
            "encoder": settings.model.encoder,
        }

    def brief(self, share: Share, roles: list[str]) -> dict[str, Any]:
        if roles:
            raise Refusal("this is a pool, which has no roles to hand over. Leave out --role.")
        plan, settings = self._plan, self._plan.settings
        wrappers, encoder = parts.find_wrappers(settings, stored=False), settings.model.encoder
        named = settings.model_dump(exclude={"env", "wrappers", "policy"}) | {
            "env": plan.env.name,
            "wrappers": [{part.name: arguments} for part, arguments in wrappers],
            "model": settings.model.model_dump() | {"encoder": encoder and names.name_of(encoder)},
        }
        return {
            "settings": names.storable(named),
            "policy": plan.policy.value and names.name_of(plan.policy.value),
            "seed": derive_seed(plan.seed, "guest", share.number),
            "assigned": repeat_for(assignments_for(settings.policy), share.indices),
        }

    async def admit(self, visit: Visit, share: Share, spaces: Spaces | None) -> Access:
        assert spaces is not None
        await self._listener.described()
        check_guests_spaces(self._listener.spaces, spaces)
        for member in share.numbers:
            self._dispatcher.add(member)
        return Access({CALLS: (Joined, Begun, Answer)}, spaces)

    def see_off(self, visit: Visit, share: Share) -> None:
        for member in share.numbers:
            self._dispatcher.remove(member)

    def farewell(self) -> Farewell | None:
        return Farewell("done") if self._dispatcher.is_closed else None
