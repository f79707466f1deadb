"""`open_pool`, and the pool as a job that guests join. Each worker of a guest is one more sampler.

The pool itself is in `rollouts`. It is opened here because it may have a head.
"""

import logging
import math
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from asyncrl.cluster.admission import Allocator, Session
from asyncrl.cluster.endpoint import forget_credentials, open_endpoint
from asyncrl.cluster.head import Head
from asyncrl.cluster.protocol import Allocation, ComponentName, Goodbye, PoolDescription
from asyncrl.config import names
from asyncrl.config.resolve import usual_workers
from asyncrl.config.specs import RunSpec
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.env_rpc import repeat_for
from asyncrl.roles.messages import WorkerStats
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.dispatch import Dispatcher
from asyncrl.rollouts.opening import logging_reports, open_sampling_system, sampling_template
from asyncrl.rollouts.pool import Pool, place_members
from asyncrl.rollouts.pool_member import CALLS
from asyncrl.rollouts.spec import PoolSettings, fresh_weights, resolve_sampling
from asyncrl.rollouts.user_policy import assignments_for
from asyncrl.runtime.system import Role

log = logging.getLogger("asyncrl")


@asynccontextmanager
async def open_pool(**settings: Any) -> AsyncIterator[Pool]:
    """Keep a sampler alive in each of `workers` processes while the block runs.

    With `listen`, guests may join, and add samplers of their own.
    """
    spec = await resolve_sampling(PoolSettings, settings)
    members = _list_members(spec.settings)
    if "envs" not in settings:  # The default is for each sampler, and a given count is for all.
        envs = spec.settings.envs * len(members)
        spec = replace(spec, settings=spec.settings.model_copy(update={"envs": envs}))
    dispatcher = Dispatcher(members)
    samplers, workers = place_members(spec, sampling_template(spec), members)
    roles = [Role.serving("pool", CALLS, dispatcher.attend), *samplers]
    reports = logging_reports()
    async with AsyncExitStack() as stack:
        endpoint = None
        if spec.settings.listen:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="asyncrl-")))
            endpoint = stack.enter_context(
                open_endpoint(spec.settings.listen, spec.settings.cluster, folder)
            )
            stack.callback(forget_credentials, folder)
            head = Head(endpoint, PoolJob(spec, dispatcher, reports))
            roles.append(Role("guests", head.serve))
            log.info("to join: %s", endpoint.invitation)
        system, spaces = await stack.enter_async_context(
            open_sampling_system(spec, roles, workers, reports)
        )
        stack.callback(dispatcher.close)
        takes_weights = spec.algorithm is not None or hasattr(spec.settings.policy, "set_weights")
        pool = Pool(
            spaces,
            dispatcher,
            max_in_flight=spec.settings.max_in_flight,
            tree=system.tree,
            takes_weights=takes_weights,
            address=str(endpoint.address) if endpoint else None,
            token=endpoint.credentials.token if endpoint else None,
        )
        weights = await fresh_weights(spec, spaces)
        if weights is not None:
            pool.set_weights(weights, 0)
        await dispatcher.bell.until(lambda: dispatcher.all_joined)
        yield pool


def _list_members(settings: PoolSettings) -> list[int]:
    """Return the numbers of the pool's own samplers. Number 0 is the one in this process."""
    workers = settings.workers
    if workers is None:
        workers = usual_workers()
        if "envs" in settings.model_fields_set:
            workers = min(workers, settings.envs - int(settings.local))
    first = 0 if settings.local else 1
    members = list(range(first, workers + 1))
    if not members:
        raise UsageError("a pool with workers=0 has no sampler. Give it workers, or local=True.")
    return members


class PoolJob:
    """The `Job` of a pool. `admission.Job` says what each of its methods is for."""

    kind: Literal["run", "pool"] = "pool"
    movable_roles: Collection[str] = ()

    def __init__(
        self,
        spec: RunSpec[PoolSettings],
        dispatcher: Dispatcher,
        reports: WorkerReports,
    ) -> None:
        self._spec = spec
        self._dispatcher = dispatcher
        self._reports = reports
        settings = spec.settings
        self.allocator = Allocator(
            first_env=settings.envs,
            first_worker=dispatcher.members[-1] + 1,
            envs_per_worker=math.ceil(settings.envs / len(dispatcher.members)),
            vectorize="sync",
        )
        self.components: Mapping[ComponentName, object] = {
            "env": spec.recipe,
            "policy": spec.policy.value,
            "encoder": settings.model.encoder,
        }

    def describe(self, allocation: Allocation, roles: Collection[str]) -> PoolDescription:
        spec = self._spec
        settings = spec.settings
        with_names = settings.model_dump(exclude={"env", "wrappers", "policy"}) | {
            "env": spec.code_names["env"],
            "wrappers": spec.code_names["wrappers"],
            "model": settings.model.model_dump() | {"encoder": spec.code_names["model.encoder"]},
        }
        return PoolDescription(
            settings=names.storable(with_names),
            policy=names.name_of(spec.policy.value) if spec.policy.value else None,
            seed=derive_seed(spec.seed, "guest", allocation.first_worker),
            assigned=repeat_for(assignments_for(settings.policy), allocation.env_indices),
        )

    async def expected_spaces(self) -> Spaces | None:
        await self._reports.described()
        return self._reports.spaces

    async def add_guest(
        self, session: Session, allocation: Allocation, spaces: Spaces | None
    ) -> None:
        for member in allocation.worker_numbers:
            self._dispatcher.add(member)

    def remove_guest(self, session: Session, allocation: Allocation) -> None:
        for member in allocation.worker_numbers:
            self._dispatcher.remove(member)

    def weights_gap(self, size: int) -> float:
        return 0.0

    def take_stats(self, stats: WorkerStats) -> None:
        self._reports.on_stats(stats)

    def goodbye(self) -> Goodbye | None:
        return Goodbye("done") if self._dispatcher.is_closed else None
