"""`open_sampler` and `open_pool`: place the samplers and their envs, and supervise them."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio

from asyncrl.actors import Actor, open_fork_server
from asyncrl.cluster.door import open_door
from asyncrl.cluster.head import Head
from asyncrl.concurrency import Bell
from asyncrl.data.joint import is_joint
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.desk import repeat_for
from asyncrl.roles.listener import Listener
from asyncrl.roles.messages import ACTIONS, REPORTS, Tally
from asyncrl.run.given import assignments_for
from asyncrl.run.placement import modules_to_preload, place_envs
from asyncrl.run.plan import usual_workers
from asyncrl.run.team import Post, Purpose, Role, Team
from asyncrl.sampling.dispatch import Dispatcher
from asyncrl.sampling.hosting import PoolHosting
from asyncrl.sampling.member import CALLS, run_member
from asyncrl.sampling.placement import place_members
from asyncrl.sampling.plan import PoolSettings, SamplerSettings, SamplingPlan, plan_sampling
from asyncrl.sampling.pool import Pool
from asyncrl.sampling.sampler import Sampler, attach_sampler
from asyncrl.stats.faults import FaultLog
from asyncrl.wire import Switchboard

log = logging.getLogger("asyncrl")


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
    async with _open_team(plan, roles, place_envs(plan), *_listen_to_envs(plan)) as (_, spaces):
        await bell.until(lambda: attached)
        if (weights := await plan.fresh_weights(spaces)) is not None:
            attached[0].set_weights(weights, 0)
        yield attached[0]


@asynccontextmanager
async def open_pool(**settings: Any) -> AsyncIterator[Pool]:
    """Keep a sampler alive in each of `workers` processes while the block runs."""
    plan = await plan_sampling(PoolSettings, settings)
    own = plan.settings
    assert isinstance(own, PoolSettings)
    members = _list_members(own)
    if "envs" not in settings:
        plan = replace(plan, settings=own.model_copy(update={"envs": own.envs * len(members)}))
    dispatcher = Dispatcher(members)
    roles, posts = place_members(plan, members)
    roles.insert(0, Role.serving("pool", CALLS, dispatcher.attend))
    listening, door = _listen_to_envs(plan), None
    async with AsyncExitStack() as stack:
        if own.listen:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="asyncrl-")))
            door = stack.enter_context(open_door(own.listen, own.cluster, folder))
            head = Head(door, PoolHosting(plan, dispatcher, *listening))
            roles.append(Role("guests", head.serve, ()))
            log.info("to join: %s", door.invitation)
        team, spaces = await stack.enter_async_context(_open_team(plan, roles, posts, *listening))
        stack.callback(dispatcher.close)
        takes_weights = plan.algorithm is not None or hasattr(own.policy, "set_weights")
        pool = Pool(spaces, dispatcher, own.max_in_flight, team.tree, takes_weights, door)
        if (weights := await plan.fresh_weights(spaces)) is not None:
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


def _listen_to_envs(plan: SamplingPlan) -> tuple[Listener, Callable[[Tally], None]]:
    faults = FaultLog()

    def log_faults(tally: Tally) -> None:
        for fault in tally.faults:
            faults.add(fault)

    def accept(spaces: Spaces) -> Spaces:
        if is_joint(spaces.observation):
            raise UsageError(
                f"{plan.recipe.name} has many agents, and a sampler follows one. Use train, or "
                "evaluate with out= for its episodes."
            )
        return spaces

    listener = Listener(log_faults)
    listener.accept = accept
    return listener, log_faults


@asynccontextmanager
async def _open_team(
    plan: SamplingPlan,
    roles: Sequence[Role],
    posts: Sequence[Post],
    listener: Listener,
    on_tally: Callable[[Tally], None],
) -> AsyncIterator[tuple[Team, Spaces]]:
    reporter = Role.serving("reporter", REPORTS, listener.attend)
    purpose = Purpose(derive_seed(plan.seed, "sampling"), infos=True)
    async with open_fork_server([*modules_to_preload(plan.env), run_member.__module__]) as forks:
        assigned = repeat_for(assignments_for(plan.settings.policy), range(plan.settings.envs))
        team = Team(plan, purpose, [reporter, *roles], posts, forks, on_tally, assigned)
        async with team.running():
            yield team, Spaces.restore(await listener.described())
