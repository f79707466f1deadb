"""`open_sampler` and `open_pool`: place the samplers and their envs, and supervise them."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio

from asyncrl.actors import Actor, open_fork_server
from asyncrl.concurrency import Bell
from asyncrl.data.joint import is_joint
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.env_rpc import repeat_for
from asyncrl.roles.messages import ACTIONS, REPORTS, WorkerStats
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.pool_member import run_member
from asyncrl.rollouts.sampler import Sampler, attach_sampler
from asyncrl.rollouts.spec import SamplerSettings, SamplingPlan, plan_sampling
from asyncrl.rollouts.user_policy import assignments_for
from asyncrl.runtime.placement import modules_to_preload, place_envs
from asyncrl.runtime.system import ActorSystem, Post, Purpose, Role
from asyncrl.stats.faults import FaultLog
from asyncrl.wire import Switchboard


@asynccontextmanager
async def open_sampler(**settings: Any) -> AsyncIterator[Sampler]:
    """Keep supervised envs alive while the block runs. The policy acts in this process."""
    plan = await plan_sampling(SamplerSettings, settings)
    own = plan.sampler(0, range(plan.settings.envs), ACTIONS)
    attached: list[Sampler] = []
    bell = Bell()

    async def attach(board: Switchboard, actor: Actor) -> None:
        async with attach_sampler(own, board, actor.incarnation) as sampler:
            attached.append(sampler)
            bell.ring()
            await anyio.sleep_forever()

    roles = [Role("sampler", attach, (ACTIONS,))]
    async with open_system(plan, roles, place_envs(plan), *listen_to_envs(plan)) as (_, spaces):
        await bell.until(lambda: attached)
        if (weights := await plan.fresh_weights(spaces)) is not None:
            attached[0].set_weights(weights, 0)
        yield attached[0]


def listen_to_envs(plan: SamplingPlan) -> tuple[WorkerReports, Callable[[WorkerStats], None]]:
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

    reports = WorkerReports(log_faults)
    reports.accept = accept
    return reports, log_faults


@asynccontextmanager
async def open_system(
    plan: SamplingPlan,
    roles: Sequence[Role],
    posts: Sequence[Post],
    reports: WorkerReports,
    on_stats: Callable[[WorkerStats], None],
) -> AsyncIterator[tuple[ActorSystem, Spaces]]:
    coordinator = Role.serving("coordinator", REPORTS, reports.attend)
    purpose = Purpose(derive_seed(plan.seed, "sampling"), infos=True)
    async with open_fork_server([*modules_to_preload(plan.env), run_member.__module__]) as forks:
        assigned = repeat_for(assignments_for(plan.settings.policy), range(plan.settings.envs))
        system = ActorSystem(plan, purpose, [coordinator, *roles], posts, forks, on_stats, assigned)
        async with system.running():
            yield system, Spaces.restore(await reports.described())
