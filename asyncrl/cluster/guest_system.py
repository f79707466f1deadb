"""The actors that run on a guest: its workers or its roles, with proxies for the rest of the job.

They are the same actors as on one host, in an actor system of the guest's own. It outlasts a break
in the trunk: its proxies wait until the guest has joined again, and its envs stay as they are.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import anyio

from asyncrl.actors import Actor, ForkServer, open_fork_server
from asyncrl.cluster.guest_spec import GuestSpec
from asyncrl.cluster.protocol import CALLED_BY, FromGuest, FromHead, RunDescription
from asyncrl.cluster.proxy import proxy_services, serve_proxy_link
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.envs.attributes import Query
from asyncrl.replay.source import SourceTraits
from asyncrl.roles import RoleFunction
from asyncrl.roles.answers import Answer, answer_query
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
from asyncrl.rollouts.pool import place_members
from asyncrl.rollouts.pool_member import CALLS
from asyncrl.runtime.build import build_learner, build_replay
from asyncrl.runtime.outages import OutageWatch
from asyncrl.runtime.placement import (
    acts_in_workers,
    limiting_threads,
    modules_to_preload,
    place_inference,
    place_workers,
    worker_template,
)
from asyncrl.runtime.system import ActorSystem, Role
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.stats.utilisation import Utilisation
from asyncrl.wire import Link, LinkBroken, Service, Switchboard, WireError, encode
from asyncrl.wire.trunk import Trunk

log = logging.getLogger("asyncrl")

_PREFETCHED_STEPS = 32
"""Off-policy, how far an env may run ahead of its grants, so it needn't wait for the network."""
_STATS_INTERVAL = 0.1
"""The least seconds between two messages of stats, from a worker and to the head."""
_MAX_UNSENT = 1 << 10
"""The most faults, and messages of statistics, that are kept while the head is out of reach."""


@asynccontextmanager
async def open_guest_system(spec: GuestSpec, *, has_worked: bool) -> AsyncIterator["GuestSystem"]:
    """Build a guest's actors, ready to `run`. `has_worked` says whether its envs ever have here."""
    with limiting_threads():
        async with open_fork_server(modules_to_preload(spec.run.recipe.source)) as forks:
            yield GuestSystem(spec, forks, has_worked=has_worked)


class GuestSystem:
    """A guest's actors for one allocation: envs for a run, samplers for a pool, or roles."""

    def __init__(self, spec: GuestSpec, forks: ForkServer, *, has_worked: bool) -> None:
        self.allocation = spec.welcome.allocation
        self._spec = spec
        self._had_worked = has_worked
        self._stats = _StatsBuffer()
        self._reports = WorkerReports(self._take_stats)
        self._trunk: Trunk | None = None
        self._trunk_changed = Bell()
        self._acts_here = False

        job = spec.welcome.job
        if not isinstance(job, RunDescription):
            roles, workers = self._build_samplers()
        elif spec.roles:
            roles = self._build_roles(job, spec.roles)
            workers = []
        else:
            roles, workers = self._build_envs(job.traits)
        self._roles = [Role.serving("coordinator", REPORTS, self._reports.attend), *roles]
        settings = spec.run.settings
        self._system = ActorSystem(
            [replace(worker, stats_interval=_STATS_INTERVAL) for worker in workers],
            forks=forks,
            faults=settings.faults,
            seed=job.seed,
            on_stats=self._take_stats,
            assigned=job.assigned,
        )
        # Only a training run's envs outlast outages. A pool's have a budget of restarts.
        self._outages: OutageWatch | None = None
        if isinstance(job, RunDescription) and not spec.roles:
            self._outages = OutageWatch(self._system.watchdogs, settings, has_worked=has_worked)

    async def run(self) -> NoReturn:
        """Run the actors until cancelled, or until a fault is beyond cure."""
        async with open_tasks() as tasks:
            if self._outages:  # A guest has nothing to save when an outage begins.
                tasks.start_soon(self._outages.run, anyio.lowlevel.checkpoint)
            await self._system.run(self._roles)
        raise AssertionError("unreachable")

    def connect(self, trunk: Trunk) -> None:
        """Let the proxies use `trunk`, on which the head has accepted this guest."""
        self._trunk = trunk
        self._trunk_changed.ring()

    async def describe_spaces(self) -> dict[str, Any] | None:
        """Wait until an env has been built, and describe its spaces. With no envs, return None."""
        if not self.allocation.envs:
            return None
        return await self._reports.described()

    def has_worked(self) -> bool:
        """Say whether an env has ever completed a step on this host."""
        return self._outages.has_worked() if self._outages else self._had_worked

    async def send_stats(self, link: Link[FromGuest, FromHead]) -> None:
        """Tell the head what has happened on this host since it was last told."""
        envs_down = self._outages.count_down() if self._outages else 0
        await self._stats.send(link, envs_down=envs_down)

    async def keep_sending_stats(self, link: Link[FromGuest, FromHead]) -> NoReturn:
        """Send stats now, and again whenever there are more, but not too often."""
        while True:
            await self.send_stats(link)
            await anyio.sleep(_STATS_INTERVAL)
            await self._stats.wait_for_more()

    def _take_stats(self, stats: WorkerStats) -> None:
        self._stats.add(stats)
        if self._outages:
            self._outages.hear(stats)

    async def _wait_for_trunk(self) -> Trunk:
        await self._trunk_changed.until(lambda: self._trunk and self._trunk.reason is None)
        assert self._trunk is not None
        return self._trunk

    def _build_proxy(self, *services: Service) -> Role:
        """Return a role that stands in for these services of the head."""
        names = [service.name for service in services]

        async def run(board: Switchboard, actor: Actor) -> None:
            await proxy_services(names, self._wait_for_trunk, board)

        return Role("proxy", run, services)

    # A guest that runs samplers for a pool.

    def _build_samplers(self) -> tuple[list[Role], list[WorkerSpec]]:
        spec = self._spec.run
        samplers, workers = place_members(
            spec,
            sampling_template(spec, seed=spec.seed, has_worked=self._had_worked),
            self.allocation.worker_numbers,
            self.allocation.first_env,
            allows_code=self._spec.allows_code,
        )
        return [self._build_proxy(CALLS), *samplers], workers

    # A guest that takes over roles of a training run.

    def _build_roles(self, job: RunDescription, names: Collection[str]) -> list[Role]:
        spec = self._spec.run
        roles = []
        if "replay" in names:
            roles.append(build_replay(spec, self._spec.buffer, RemoteChunkStore))
        if "learner" in names:
            roles.append(build_learner(spec, job.traits, job.warm_start))
        if "inference" in names:
            servers, _ = place_inference(spec, [], job.traits, seed=job.seed)
            roles += servers
        offered = {service for role in roles for service in role.services}
        called = {service for name in names for service in CALLED_BY[name]}
        calls = Role("calls", partial(self._serve_heads_calls, offered))
        return [self._build_proxy(*called - offered), *roles, calls]

    async def _serve_heads_calls(
        self, offered: Collection[Service], board: Switchboard, actor: Actor
    ) -> NoReturn:
        """Join each link that the head opens to the service that it names, if that is `offered`."""
        while True:
            trunk = await self._wait_for_trunk()
            with suppress(LinkBroken):
                async with open_tasks() as tasks:
                    while True:
                        name, link = await trunk.accept()
                        if Service(name) not in offered:
                            raise WireError(f"the head called {name!r}, which is not here")
                        tasks.start_soon(serve_proxy_link, board, name, link)

    # A guest that steps envs for a training run.

    def _build_envs(self, traits: SourceTraits) -> tuple[list[Role], list[WorkerSpec]]:
        spec = self._spec.run
        template = worker_template(
            spec,
            seed=spec.seed,
            infos=traits.keeps_infos,
            keeps_pace=traits.keeps_pace,
            outlasts_outages=True,
            has_worked=self._had_worked,
        )
        workers = place_workers(
            spec,
            template,
            first_env=self.allocation.first_env,
            first_worker=self.allocation.first_worker,
        )
        credit = 0 if traits.on_policy else math.ceil(_PREFETCHED_STEPS / traits.unroll)
        servers, workers = place_inference(
            spec, workers, traits, seed=spec.seed, prefetched_credit=credit
        )
        if not acts_in_workers(spec, traits):
            [central] = servers
            run = partial(self._act_on_head_or_here, central.run)
            servers = [replace(central, run=run, place="main")]
        proxy = self._build_proxy(WEIGHTS, UNROLLS, ROUNDS)
        return [proxy, Role("queries", self._answer_heads_queries), *servers], workers

    async def _act_on_head_or_here(
        self, run_inference: RoleFunction, board: Switchboard, actor: Actor
    ) -> None:
        """Use the head's inference server until the network proves slow, and then run one here.

        Slow means a round trip longer than `cluster.slow_link`. There is no way back.
        """
        slow_link = self._spec.welcome.connection.slow_link
        limit = math.inf if slow_link is None else slow_link

        def is_slow_or_gone(trunk: Trunk) -> bool:
            return trunk.round_trip > limit or trunk.reason is not None

        async def wait_for_fast_trunk() -> Trunk:
            trunk = await self._wait_for_trunk()
            if trunk.round_trip > limit:  # The proxy is about to be cancelled.
                await anyio.sleep_forever()
            return trunk

        async with open_tasks() as tasks:
            tasks.start_soon(proxy_services, [ACTIONS.name], wait_for_fast_trunk, board)
            while not self._acts_here:
                trunk = await self._wait_for_trunk()
                await trunk.changed.until(partial(is_slow_or_gone, trunk))
                if trunk.round_trip > limit:
                    self._acts_here = True
                    log.info(
                        "a round trip takes %.1f ms, so inference moves to this host",
                        trunk.round_trip * 1000,
                    )
            tasks.cancel_scope.cancel()
        await run_inference(board, actor)

    async def _answer_heads_queries(self, board: Switchboard, actor: Actor) -> NoReturn:
        """Pass the queries of the head's env RPC to this host's. To the head, it is one worker."""
        link: Link[RegisterEnvs | Answer, Assigned | Query]
        while True:
            trunk = await self._wait_for_trunk()
            with suppress(LinkBroken), trunk.open(ENVS.name) as link:
                await link.send(RegisterEnvs(self.allocation.first_env))
                await self._catch_up(await link.expect(Assigned))
                while True:
                    await answer_query(link, await link.expect(Query), self._system.env_rpc.ask)

    async def _catch_up(self, assigned: Assigned) -> None:
        """Set the attributes that were set on the head while this guest was away."""
        env_rpc = self._system.env_rpc
        indices = self.allocation.env_indices
        for name, values in assigned.values.items():
            known = env_rpc.assigned.get(name, {})
            wanted = [values.get(index) for index in indices]
            current = [known.get(index) for index in indices]
            if values and encode(wanted) != encode(current):  # Arrays can't be compared with `!=`.
                await env_rpc.ask(Query("set", name, indices.start, indices.stop, wanted, {}))


class _StatsBuffer:
    """Adds up a guest's worker stats, so that the head hears of a host, and not of each worker.

    Steps are sent as a total, so none is lost or counted twice when the trunk breaks. Faults are
    also logged on this host.
    """

    def __init__(self) -> None:
        self._step_calls_by_worker: dict[int, int] = {}
        self._unsent = WorkerStats(0, counts=Counter())
        self._faults: deque[Fault] = deque(maxlen=_MAX_UNSENT)
        self._statistics: deque[WorkerStats] = deque(maxlen=_MAX_UNSENT)
        self._utilisation = Utilisation()
        self._fault_log = FaultLog()
        self._has_more = False
        self._bell = Bell()

    def add(self, stats: WorkerStats) -> None:
        known = self._step_calls_by_worker.get(stats.worker, 0)
        self._step_calls_by_worker[stats.worker] = max(known, stats.step_calls)
        self._unsent.episodes.extend(stats.episodes)
        self._unsent.logs.extend(stats.logs)
        self._unsent.agent_returns.extend(stats.agent_returns)
        self._unsent.counts.update(stats.counts)
        self._utilisation.merge(stats.utilisation)
        for fault in stats.faults:
            self._faults.append(fault)
            self._fault_log.add(fault)
        if stats.statistics:  # These are not added up here, so each has a message of its own.
            self._statistics.append(WorkerStats(0, statistics=stats.statistics))
        self._has_more = True
        self._bell.ring()

    async def wait_for_more(self) -> None:
        await self._bell.until(lambda: self._has_more)

    async def send(self, link: Link[FromGuest, FromHead], *, envs_down: int) -> None:
        """Send all that has been added, and forget all of it but the count of steps."""
        stats = replace(
            self._unsent,
            step_calls=sum(self._step_calls_by_worker.values()),
            faults=list(self._faults),
            utilisation=self._utilisation.take(),
            envs_down=envs_down,
        )
        self._unsent = WorkerStats(0, counts=Counter())
        self._faults.clear()
        self._has_more = False
        await link.send(stats)
        while self._statistics:
            await link.send(self._statistics.popleft())
