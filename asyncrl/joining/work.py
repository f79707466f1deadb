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
from asyncrl.cluster.messages import Welcome
from asyncrl.cluster.relay import forward, put_through
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.envs.attributes import Query
from asyncrl.joining.plan import Planner
from asyncrl.joining.tallies import INTERVAL, Tallies
from asyncrl.roles.answers import answer_query
from asyncrl.roles.listener import Listener
from asyncrl.roles.messages import (
    ACTIONS,
    ENVS,
    REPORTS,
    ROUNDS,
    UNROLLS,
    WEIGHTS,
    Assigned,
    Seated,
    Tally,
)
from asyncrl.roles.shelf import DistantShelf
from asyncrl.run.cast import Acting, cast_learner, cast_replay
from asyncrl.run.hosting import CALLED_BY
from asyncrl.run.hosts import RoleFunction
from asyncrl.run.outages import OutageWatch
from asyncrl.run.parts import Part
from asyncrl.run.placement import (
    acts_in_workers,
    modules_to_preload,
    place_envs,
    place_inference,
    sharing_cores,
)
from asyncrl.run.plan import Plan
from asyncrl.run.team import Post, Purpose, Role, Team
from asyncrl.sampling.member import CALLS
from asyncrl.sampling.placement import place_members
from asyncrl.wire import LinkBroken, Switchboard, WireError, encode
from asyncrl.wire.trunk import Trunk

log = logging.getLogger("asyncrl")

_STEPS_AHEAD = 32  # Off-policy, so that envs don't stand still while a grant crosses the network.


class Work:
    """It outlasts a break in the trunk: its links wait until `connect` gives it another."""

    def __init__(self, welcome: Welcome) -> None:
        self.share = welcome.share
        self.tallies = Tallies()
        self.had_worked = False
        """Whether this guest's envs worked for an earlier share."""
        self._brief, self._slow_link = welcome.brief, welcome.cluster["slow_link"]
        self._listener = Listener(self._take_tally)
        self._outages: OutageWatch | None = None
        self._trunk: Trunk | None = None
        self._bell = Bell()
        self._has_moved = False
        self._plan: Plan
        self._cast: tuple[Purpose, list[Role], list[Post]]
        self._team: Team

    @classmethod
    async def plan(
        cls, welcome: Welcome, planner: Planner, roles: Sequence[str], *, allows_code: bool
    ) -> Self:
        work = cls(welcome)
        if roles:
            await work._cast_roles(planner, roles)
        elif welcome.kind == "pool":
            await work._cast_members(planner, allows_code)
        else:
            await work._cast_envs(planner)
        return work

    async def run(self) -> NoReturn:
        purpose, roles, posts = self._cast
        purpose = replace(purpose, has_worked=self.had_worked)
        roles = [Role.serving("reporter", REPORTS, self._listener.attend), *roles]
        posts = [replace(post, tally_interval=INTERVAL) for post in posts]
        on_tally, assigned = self._take_tally, self._brief.get("assigned")
        preload = modules_to_preload(Part(self._plan.recipe.source, ""))
        with sharing_cores():
            async with open_fork_server(preload) as forks:
                self._team = Team(self._plan, purpose, roles, posts, forks, on_tally, assigned)
                async with open_tasks() as tasks:
                    if purpose.outlasts_outages:
                        keepers, settings = self._team.keepers, self._plan.settings
                        self._outages = OutageWatch(keepers, settings, has_worked=self.had_worked)
                        self.tallies.count_down = self._outages.count_down
                        tasks.start_soon(self._outages.run, anyio.lowlevel.checkpoint)
                    await self._team.run()
        raise AssertionError("unreachable")

    def has_worked(self) -> bool:
        return self._outages.has_worked() if self._outages else self.had_worked

    def _take_tally(self, tally: Tally) -> None:
        self.tallies.add(tally)
        if self._outages:
            self._outages.hear(tally)

    async def spaces(self) -> dict[str, Any] | None:
        """Wait until an env has been built, if there are any."""
        return await self._listener.described() if self.share.envs else None

    def connect(self, trunk: Trunk) -> None:
        self._trunk = trunk
        self._bell.ring()

    async def _route(self) -> Trunk:
        await self._bell.until(lambda: self._trunk and self._trunk.reason is None)
        assert self._trunk is not None
        return self._trunk

    def _relay(self, *services: str) -> Role:
        return Role("relay", lambda board, _: forward(services, self._route, board), services)

    async def _cast_envs(self, planner: Planner) -> None:
        self._plan = plan = await planner.for_envs()
        acting: Acting = self._brief["acting"]
        purpose = Purpose(plan.seed, keeps_pace=acting.keeps_pace, outlasts_outages=True)
        servers, posts = place_inference(
            plan,
            purpose,
            place_envs(plan, self.share.first, self.share.number),
            acting.unroll,
            keeps_states=acting.keeps_states,
            digests=acting.digests,
            overdraft=math.ceil(_STEPS_AHEAD / acting.unroll) if acting.is_off_policy else 0,
        )
        if not acts_in_workers(plan, digests=acting.digests):
            [own] = servers
            servers = [replace(own, run=partial(self._act_where_it_pays, own.run), place="main")]
        seat = Role("seat", lambda board, _: self._keep_seat(), ())
        self._cast = purpose, [self._relay(WEIGHTS, UNROLLS, ROUNDS), seat, *servers], posts

    async def _cast_members(self, planner: Planner, allows_code: bool) -> None:
        self._plan = plan = await planner.for_pool()
        share = self.share
        roles, posts = place_members(plan, share.numbers, share.first, allows_code=allows_code)
        self._cast = Purpose(plan.seed, infos=True), [self._relay(CALLS), *roles], posts

    async def _cast_roles(self, planner: Planner, names: Sequence[str]) -> None:
        self._plan = plan = await planner.for_roles()
        acting: Acting = self._brief["acting"]
        purpose, roles = Purpose(self._brief["seed"]), []
        if "replay" in names:
            roles.append(cast_replay(plan, DistantShelf))
        if "learner" in names:
            roles.append(cast_learner(plan, self._brief["loan"]))
        if "inference" in names:
            servers, _ = place_inference(
                plan,
                purpose,
                [],
                acting.unroll,
                keeps_states=acting.keeps_states,
                digests=acting.digests,
            )
            roles += servers
        offered = {service for role in roles for service in role.services}
        called = {service for name in names for service in CALLED_BY[name]}
        calls = Role("calls", partial(self._take_calls, offered), ())
        self._cast = purpose, [self._relay(*called - offered), *roles, calls], []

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
            tasks.start_soon(forward, [ACTIONS], route, board)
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
            with suppress(LinkBroken), (await self._route()).open(ENVS) as link:
                await link.send(Seated(self.share.first))
                await self._catch_up(await link.receive())
                while True:
                    await answer_query(link, await link.receive(), self._team.desk.ask)

    async def _catch_up(self, assigned: Assigned) -> None:
        """Set what was set while this guest was away."""
        desk, indices = self._team.desk, self.share.indices
        for name, values in assigned.values.items():
            known = desk.assigned.get(name, {})
            wanted, had = ([each.get(i) for i in indices] for each in (values, known))
            if values and encode(wanted) != encode(had):
                await desk.ask(Query("set", name, indices.start, indices.stop, wanted, {}))
