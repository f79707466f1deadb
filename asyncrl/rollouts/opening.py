"""`open_sampler`, and the one way to start the envs of a sampler, a pool or an evaluation."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio

from asyncrl.actors import Actor, ForkServer, open_fork_server
from asyncrl.concurrency import Bell
from asyncrl.config.specs import RunSpec
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.env_rpc import Assignments, repeat_for
from asyncrl.roles.messages import ACTIONS, REPORTS, WorkerStats
from asyncrl.roles.worker import WorkerSpec
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.pool_member import run_member
from asyncrl.rollouts.sampler import Sampler, attach_sampler
from asyncrl.rollouts.spec import SamplerSettings, fresh_weights, resolve_sampling, sampler_spec
from asyncrl.rollouts.user_policy import assignments_for
from asyncrl.runtime.placement import modules_to_preload, place_workers, worker_template
from asyncrl.runtime.system import HURRY, ActorSystem, Role
from asyncrl.stats.faults import FaultLog
from asyncrl.wire import Switchboard


@asynccontextmanager
async def open_sampler(**settings: Any) -> AsyncIterator[Sampler]:
    """Yield a `Sampler`, and keep its envs alive while the block runs.

    The policy acts in this process. The settings are listed under "Sampling" in docs/agents.md.
    """
    spec = await resolve_sampling(SamplerSettings, settings)
    own_spec = sampler_spec(spec, index=0, indices=range(spec.settings.envs), service=ACTIONS)
    attached: list[Sampler] = []
    is_stopping = anyio.Event()
    bell = Bell()

    async def attach(board: Switchboard, actor: Actor) -> None:
        async with attach_sampler(own_spec, board, actor.incarnation) as sampler:
            attached.append(sampler)
            bell.ring()
            try:
                await anyio.sleep_forever()
            finally:
                is_stopping.set()

    roles = [Role("sampler", attach, (ACTIONS,))]
    workers = place_workers(spec, sampling_template(spec))
    async with open_sampling_system(spec, roles, workers, logging_reports()) as (_, spaces):
        await bell.until(lambda: attached)
        sampler = attached[0]
        weights = await fresh_weights(spec, spaces)
        if weights is not None:
            sampler.set_weights(weights, version=0)
        try:
            yield sampler
        except UsageError:
            # If a failure has closed the sampler, that is about to be raised, and says more.
            if is_stopping.is_set():
                with anyio.move_on_after(HURRY):
                    await anyio.sleep_forever()
            raise


def sampling_template(
    spec: RunSpec, *, seed: int | None = None, has_worked: bool = False
) -> WorkerSpec:
    """Return the spec that a sampler's or a pool's workers share."""
    if seed is None:
        seed = derive_seed(spec.seed, "sampling")
    return worker_template(spec, seed=seed, infos=True, has_worked=has_worked)


def logging_reports() -> WorkerReports:
    """Return the receiver of a sampler's or a pool's reports, which only logs their faults."""
    faults = FaultLog()

    def log_faults(stats: WorkerStats) -> None:
        for fault in stats.faults:
            faults.add(fault)

    return WorkerReports(log_faults)


@asynccontextmanager
async def open_sampling_system(
    spec: RunSpec[SamplerSettings],
    roles: Sequence[Role],
    workers: Sequence[WorkerSpec],
    reports: WorkerReports,
) -> AsyncIterator[tuple[ActorSystem, Spaces]]:
    """Start a sampler's or a pool's envs on a fork server of their own, and wait for the spaces."""
    preloaded = [*modules_to_preload(spec.recipe.source), run_member.__module__]
    async with (
        open_fork_server(preloaded) as forks,
        start_envs(
            spec,
            workers,
            roles,
            forks=forks,
            seed=derive_seed(spec.seed, "sampling"),
            reports=reports,
            assigned=assignments_for(spec.settings.policy),
        ) as system,
    ):
        yield system, Spaces.restore(await reports.described())


@asynccontextmanager
async def start_envs(
    spec: RunSpec,
    workers: Sequence[WorkerSpec],
    roles: Sequence[Role],
    *,
    forks: ForkServer,
    seed: int,
    reports: WorkerReports,
    assigned: Assignments,
) -> AsyncIterator[ActorSystem]:
    """Supervise `workers`, and the `roles` that act for them, while the block runs.

    The block begins at once, before any env has been built. `reports` hears what the workers say,
    and of their deaths. `assigned` are attributes to set in the envs; an env
    that has no value there takes another's.
    """
    indices = range(workers[0].group.indices.start, workers[-1].group.indices.stop)
    system = ActorSystem(
        workers,
        forks=forks,
        faults=spec.settings.faults,
        seed=seed,
        on_stats=reports.on_stats,
        assigned=repeat_for(assigned, indices),
    )
    coordinator = Role.serving("coordinator", REPORTS, reports.attend)
    async with system.running([coordinator, *roles]):
        yield system
