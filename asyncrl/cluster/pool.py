"""A pool, as the party that guests join. Each of their workers becomes one of its samplers."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from asyncrl.cluster.allocation import Allocator, Refusal
from asyncrl.cluster.endpoint import open_endpoint
from asyncrl.cluster.head import Head
from asyncrl.cluster.protocol import Allocation, Goodbye
from asyncrl.cluster.session import GuestSession, check_guests_spaces
from asyncrl.cluster.validation import Access
from asyncrl.config import names
from asyncrl.config.resolve import usual_workers
from asyncrl.config.specs import RunSpec
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.answers import Answer
from asyncrl.roles.env_rpc import repeat_for
from asyncrl.roles.messages import WorkerStats
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.dispatch import Dispatcher
from asyncrl.rollouts.opening import listen_to_envs, open_system, sampling_template
from asyncrl.rollouts.pool import Pool
from asyncrl.rollouts.pool_member import CALLS, Begun, Joined
from asyncrl.rollouts.pool_placement import place_members
from asyncrl.rollouts.spec import PoolSettings, fresh_weights, resolve_sampling
from asyncrl.rollouts.user_policy import assignments_for
from asyncrl.runtime.system import Role

log = logging.getLogger("asyncrl")


@asynccontextmanager
async def open_pool(**settings: Any) -> AsyncIterator[Pool]:
    """Keep a sampler alive in each of `workers` processes while the block runs."""
    plan = await resolve_sampling(PoolSettings, settings)
    own = plan.settings
    members = _list_members(own)
    if "envs" not in settings:
        plan = replace(plan, settings=own.model_copy(update={"envs": own.envs * len(members)}))
    dispatcher = Dispatcher(members)
    roles, posts = place_members(plan, sampling_template(plan), members)
    roles.insert(0, Role.serving("pool", CALLS, dispatcher.attend))
    listening, endpoint = listen_to_envs(plan), None
    async with AsyncExitStack() as stack:
        if own.listen:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="asyncrl-")))
            endpoint = stack.enter_context(open_endpoint(own.listen, own.cluster, folder))
            head = Head(endpoint, PoolJob(plan, dispatcher, *listening))
            roles.append(Role("guests", head.serve, ()))
            log.info("to join: %s", endpoint.invitation)
        system, spaces = await stack.enter_async_context(
            open_system(plan, roles, posts, *listening)
        )
        stack.callback(dispatcher.close)
        takes_weights = plan.algorithm is not None or hasattr(own.policy, "set_weights")
        pool = Pool(
            spaces,
            dispatcher,
            own.max_in_flight,
            system.tree,
            takes_weights,
            str(endpoint.address) if endpoint else None,
            endpoint.credentials.token if endpoint else None,
        )
        if (weights := await fresh_weights(plan, spaces)) is not None:
            pool.set_weights(weights, 0)
        await dispatcher.bell.until(lambda: dispatcher.all_joined)
        yield pool


def _list_members(settings: PoolSettings) -> list[int]:
    count = settings.workers
    if count is None:
        count = usual_workers()
        if "envs" in settings.model_fields_set:
            count = min(count, settings.envs - settings.local)
    if not (members := list(range(1 - settings.local, count + 1))):
        raise UsageError("a pool with workers=0 has no sampler. Give it workers, or local=True.")
    return members


class PoolJob:
    kind: Literal["run", "pool"] = "pool"

    def __init__(
        self,
        plan: RunSpec[PoolSettings],
        dispatcher: Dispatcher,
        reports: WorkerReports,
        on_stats: Callable[[WorkerStats], None],
    ) -> None:
        settings, members = plan.settings, dispatcher.members
        self._plan, self._dispatcher, self._reports = plan, dispatcher, reports
        self.take_stats = on_stats
        per_worker = -(-settings.envs // len(members))
        self.allocator = Allocator(settings.envs, members[-1] + 1, per_worker, "sync")
        self.parts = {
            "env": plan.recipe,
            "policy": plan.policy.value,
            "encoder": settings.model.encoder,
        }

    def brief(self, allocation: Allocation, roles: list[str]) -> dict[str, Any]:
        if roles:
            raise Refusal("this is a pool, which has no roles to hand over. Leave out --role.")
        plan, settings = self._plan, self._plan.settings
        named = settings.model_dump(exclude={"env", "wrappers", "policy"}) | {
            "env": plan.code_names["env"],
            "wrappers": plan.code_names["wrappers"],
            "model": settings.model.model_dump() | {"encoder": plan.code_names["model.encoder"]},
        }
        return {
            "settings": names.storable(named),
            "policy": plan.policy.value and names.name_of(plan.policy.value),
            "seed": derive_seed(plan.seed, "guest", allocation.number),
            "assigned": repeat_for(assignments_for(settings.policy), allocation.indices),
        }

    async def admit(
        self, session: GuestSession, allocation: Allocation, spaces: Spaces | None
    ) -> Access:
        assert spaces is not None
        await self._reports.described()
        check_guests_spaces(self._reports.spaces, spaces)
        for member in allocation.numbers:
            self._dispatcher.add(member)
        return Access({CALLS: (Joined, Begun, Answer)}, spaces)

    def see_off(self, session: GuestSession, allocation: Allocation) -> None:
        for member in allocation.numbers:
            self._dispatcher.remove(member)

    def goodbye(self) -> Goodbye | None:
        return Goodbye("done") if self._dispatcher.is_closed else None
