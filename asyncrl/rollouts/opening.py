"""`open_sampler` and `open_pool`: place the samplers and their envs, and supervise them."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio

from asyncrl.actors import Actor, open_fork_server
from asyncrl.concurrency import Bell
from asyncrl.config.specs import RunSpec
from asyncrl.data.joint import is_joint
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.env_rpc import repeat_for
from asyncrl.roles.messages import ACTIONS, REPORTS, WorkerStats
from asyncrl.roles.worker import WorkerSpec
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.pool_member import run_member
from asyncrl.rollouts.sampler import Sampler, attach_sampler
from asyncrl.rollouts.spec import SamplerSettings, fresh_weights, resolve_sampling, sampler_spec
from asyncrl.rollouts.user_policy import assignments_for
from asyncrl.runtime.placement import modules_to_preload, place_workers, worker_template
from asyncrl.runtime.system import ActorSystem, Role
from asyncrl.stats.faults import FaultLog
from asyncrl.wire import Switchboard


@asynccontextmanager
async def open_sampler(**settings: Any) -> AsyncIterator[Sampler]:
    """Keep supervised envs alive while the block runs. The policy acts in this process."""
    plan = await resolve_sampling(SamplerSettings, settings)
    own = sampler_spec(plan, 0, range(plan.settings.envs), ACTIONS)
    attached: list[Sampler] = []
    bell = Bell()

    async def attach(board: Switchboard, actor: Actor) -> None:
        async with attach_sampler(own, board, actor.incarnation) as sampler:
            attached.append(sampler)
            bell.ring()
            await anyio.sleep_forever()

    roles = [Role("sampler", attach, (ACTIONS,))]
    async with open_system(
        plan, roles, place_workers(plan, sampling_template(plan)), *listen_to_envs(plan)
    ) as (_, spaces):
        await bell.until(lambda: attached)
        if (weights := await fresh_weights(plan, spaces)) is not None:
            attached[0].set_weights(weights, 0)
        yield attached[0]


def sampling_template(
    spec: RunSpec, *, seed: int | None = None, has_worked: bool = False
) -> WorkerSpec:
    """Return the spec that a sampler's or a pool's workers share."""
    seed = derive_seed(spec.seed, "sampling") if seed is None else seed
    return worker_template(spec, seed=seed, infos=True, has_worked=has_worked)


def listen_to_envs(plan: RunSpec) -> tuple[WorkerReports, Callable[[WorkerStats], None]]:
    faults = FaultLog()

    def log_faults(stats: WorkerStats) -> None:
        for fault in stats.faults:
            faults.add(fault)

    def accept(spaces: Spaces) -> Spaces:
        if is_joint(spaces.observation):
            raise UsageError(
                f"{plan.recipe.name} has many agents, and a sampler follows one. Use train, or "
                "evaluate with out= for its episodes."
            )
        return spaces

    return WorkerReports(log_faults, accept=accept), log_faults


@asynccontextmanager
async def open_system(
    plan: RunSpec[SamplerSettings],
    roles: Sequence[Role],
    workers: Sequence[WorkerSpec],
    reports: WorkerReports,
    on_stats: Callable[[WorkerStats], None],
) -> AsyncIterator[tuple[ActorSystem, Spaces]]:
    coordinator = Role.serving("coordinator", REPORTS, reports.attend)
    seed = derive_seed(plan.seed, "sampling")
    async with open_fork_server(
        [*modules_to_preload(plan.recipe.source), run_member.__module__]
    ) as forks:
        assigned = repeat_for(assignments_for(plan.settings.policy), range(plan.settings.envs))
        system = ActorSystem(
            workers,
            forks=forks,
            faults=plan.settings.faults,
            seed=seed,
            on_stats=on_stats,
            assigned=assigned,
        )
        async with system.running([coordinator, *roles]):
            yield system, Spaces.restore(await reports.described())
