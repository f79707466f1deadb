"""What a guest does for one share: a team like the head's, whose other roles are relayed."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

import anyio

from asyncrl.actors import Actor, open_fork_server
from asyncrl.cluster.guest_spec import Planner
from asyncrl.cluster.guest_stats import INTERVAL, GuestStats
from asyncrl.cluster.protocol import CALLED_BY, Welcome
from asyncrl.cluster.proxy import forward, put_through
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.config.specs import RunSpec
from asyncrl.config.training import choose_source
from asyncrl.envs.attributes import Query
from asyncrl.replay.source import SourceTraits
from asyncrl.roles import RoleFunction
from asyncrl.roles.answers import answer_query
from asyncrl.roles.chunk_store import RemoteChunkStore
from asyncrl.roles.messages import (
    ACTIONS,
    ENVS,
    REPORTS,
    ROUNDS,
    UNROLLS,
    WEIGHTS,
    Assigned,
    RegisterEnvs,
    WorkerStats,
)
from asyncrl.roles.worker import WorkerSpec
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.opening import sampling_template
from asyncrl.rollouts.pool_member import CALLS
from asyncrl.rollouts.pool_placement import place_members
from asyncrl.runtime.build import build_learner, build_replay
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.placement import (
    acts_in_workers,
    modules_to_preload,
    place_inference,
    place_workers,
    sharing_cores,
    worker_template,
)
from asyncrl.runtime.system import ActorSystem, Role
from asyncrl.wire import LinkBroken, Service, Switchboard, WireError, encode
from asyncrl.wire.trunk import Trunk

log = logging.getLogger("asyncrl")

_STEPS_AHEAD = 32  # Off-policy, so that envs don't stand still while a grant crosses the network.


class Work:
    """It outlasts a break in the trunk: its links wait until `connect` gives it another."""

    def __init__(self, welcome: Welcome, *, had_worked: bool) -> None:
        self.allocation = welcome.allocation
        self.stats = GuestStats()
        self.had_worked = had_worked
        """Whether this guest's envs worked for an earlier share."""
        self._brief, self._slow_link = welcome.brief, welcome.cluster["slow_link"]
        self._reports = WorkerReports(self._take_stats)
        self._outages: OutageWatch | None = None
        self._trunk: Trunk | None = None
        self._bell = Bell()
        self._has_moved = False
        self._plan: RunSpec
        self._outlasts_outages = False
        self._cast: tuple[list[Role], list[WorkerSpec]]
        self._system: ActorSystem

    @classmethod
    async def plan(
        cls,
        welcome: Welcome,
        planner: Planner,
        roles: Sequence[str],
        *,
        allows_code: bool,
        had_worked: bool,
    ) -> Self:
        work = cls(welcome, had_worked=had_worked)
        if roles:
            await work._cast_roles(planner, roles)
        elif welcome.kind == "pool":
            await work._cast_members(planner, allows_code)
        else:
            await work._cast_envs(planner)
        return work

    async def run(self) -> NoReturn:
        roles, posts = self._cast
        roles = [Role.serving("coordinator", REPORTS, self._reports.attend), *roles]
        posts = [replace(post, stats_interval=INTERVAL) for post in posts]
        on_stats, assigned = self._take_stats, self._brief.get("assigned")
        preload = modules_to_preload(self._plan.recipe.source)
        with sharing_cores():
            async with open_fork_server(preload) as forks:
                self._system = ActorSystem(
                    posts,
                    forks=forks,
                    faults=self._plan.settings.faults,
                    seed=self._brief["seed"],
                    on_stats=on_stats,
                    assigned=assigned,
                )
                async with open_tasks() as tasks:
                    if self._outlasts_outages:
                        watchdogs, settings = self._system.watchdogs, self._plan.settings
                        self._outages = OutageWatch(watchdogs, settings, has_worked=self.had_worked)
                        self.stats.count_down = self._outages.count_down
                        tasks.start_soon(self._outages.run, anyio.lowlevel.checkpoint)
                    await self._system.run(roles)
        raise AssertionError("unreachable")

    def has_worked(self) -> bool:
        return self._outages.has_worked() if self._outages else self.had_worked

    def _take_stats(self, stats: WorkerStats) -> None:
        self.stats.add(stats)
        if self._outages:
            self._outages.hear(stats)

    async def spaces(self) -> dict[str, Any] | None:
        """Wait until an env has been built, if there are any."""
        return await self._reports.described() if self.allocation.envs else None

    def connect(self, trunk: Trunk) -> None:
        self._trunk = trunk
        self._bell.ring()

    async def _route(self) -> Trunk:
        await self._bell.until(lambda: self._trunk and self._trunk.reason is None)
        assert self._trunk is not None
        return self._trunk

    def _relay(self, *services: Service) -> Role:
        names = [service.name for service in services]
        return Role("relay", lambda board, _: forward(names, self._route, board), services)

    async def _cast_envs(self, planner: Planner) -> None:
        self._plan = plan = await planner.for_envs()
        traits: SourceTraits = self._brief["traits"]
        self._outlasts_outages = True
        template = worker_template(
            plan,
            seed=plan.seed,
            keeps_pace=traits.keeps_pace,
            outlasts_outages=True,
            has_worked=self.had_worked,
        )
        posts = place_workers(
            plan, template, first_env=self.allocation.first, first_worker=self.allocation.number
        )
        credit = 0 if traits.on_policy else math.ceil(_STEPS_AHEAD / traits.unroll)
        servers, posts = place_inference(
            plan, posts, traits, seed=plan.seed, prefetched_credit=credit
        )
        if not acts_in_workers(plan, traits):
            [own] = servers
            servers = [replace(own, run=partial(self._act_where_it_pays, own.run), place="main")]
        seat = Role("seat", lambda board, _: self._keep_seat(), ())
        self._cast = [self._relay(WEIGHTS, UNROLLS, ROUNDS), seat, *servers], posts

    async def _cast_members(self, planner: Planner, allows_code: bool) -> None:
        self._plan = plan = await planner.for_pool()
        allocation = self.allocation
        roles, posts = place_members(
            plan,
            sampling_template(plan, seed=plan.seed, has_worked=self.had_worked),
            allocation.numbers,
            allocation.first,
            allows_code=allows_code,
        )
        self._cast = [self._relay(CALLS), *roles], posts

    async def _cast_roles(self, planner: Planner, names: Sequence[str]) -> None:
        plan, buffer = await planner.for_roles()
        self._plan = plan
        traits: SourceTraits = self._brief["traits"]
        roles = []
        if "replay" in names:
            roles.append(build_replay(plan, choose_source(plan, buffer), RemoteChunkStore))
        if "learner" in names:
            roles.append(build_learner(plan, traits, self._brief["warm_start"]))
        if "inference" in names:
            servers, _ = place_inference(plan, [], traits, seed=self._brief["seed"])
            roles += servers
        offered = {service for role in roles for service in role.services}
        called = {service for name in names for service in CALLED_BY[name]}
        calls = Role("calls", partial(self._take_calls, {service.name for service in offered}), ())
        self._cast = [self._relay(*called - offered), *roles, calls], []

    async def _take_calls(self, offered: set[str], board: Switchboard, actor: Actor) -> None:
        while True:
            trunk = await self._route()
            with suppress(LinkBroken):
                async with open_tasks() as tasks:
                    while True:
                        name, link = await trunk.accept()
                        if name not in offered:
                            raise WireError(f"the head called {name!r}, which is not here")
                        tasks.start_soon(put_through, board, name, link)

    async def _act_where_it_pays(
        self, here: RoleFunction, board: Switchboard, actor: Actor
    ) -> None:
        """The head acts for these envs until the link is seen to be slow. There is no way back."""
        limit = math.inf if self._slow_link is None else self._slow_link

        def is_slow_or_gone(trunk: Trunk) -> object:
            return trunk.round_trip > limit or trunk.reason

        async def route() -> Trunk:
            if (trunk := await self._route()).round_trip > limit:
                await anyio.sleep_forever()
            return trunk

        async with open_tasks() as tasks:
            tasks.start_soon(forward, [ACTIONS.name], route, board)
            while not self._has_moved:
                trunk = await self._route()
                await trunk.changed.until(partial(is_slow_or_gone, trunk))
                if trunk.round_trip > limit:
                    self._has_moved, took = True, trunk.round_trip * 1000
                    log.info("a round trip takes %.1f ms, so inference moves to this host", took)
            tasks.cancel_scope.cancel()
        await here(board, actor)

    async def _keep_seat(self) -> None:
        """To the head's desk, this whole host is one worker."""
        while True:
            with suppress(LinkBroken), (await self._route()).open(ENVS.name) as link:
                await link.send(RegisterEnvs(self.allocation.first))
                await self._catch_up(await link.receive())
                while True:
                    await answer_query(link, await link.receive(), self._system.env_rpc.ask)

    async def _catch_up(self, assigned: Assigned) -> None:
        """Set what was set while this guest was away."""
        env_rpc, indices = self._system.env_rpc, self.allocation.indices
        for name, values in assigned.values.items():
            known = env_rpc.assigned.get(name, {})
            wanted, had = ([each.get(i) for i in indices] for each in (values, known))
            if values and encode(wanted) != encode(had):
                await env_rpc.ask(Query("set", name, indices.start, indices.stop, wanted, {}))
