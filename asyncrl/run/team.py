"""Put roles and workers under one supervision tree, with a switchboard between them."""

import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self

import anyio

from asyncrl.actors import (
    Actor,
    Budget,
    Child,
    Escalation,
    Exit,
    ForkServer,
    Inherited,
    Node,
    Supervisor,
)
from asyncrl.actors.output import guard_output
from asyncrl.cluster.lending import Lending
from asyncrl.cluster.relay import Route, forward
from asyncrl.concurrency import open_tasks
from asyncrl.envs.plan import GroupPlan
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.desk import Desk
from asyncrl.roles.messages import ACTIONS, ENVS, QUERIES, Tally
from asyncrl.roles.worker import TALLY_INTERVAL, WorkerPlan
from asyncrl.run.hosts import Lodger, RoleFunction, host_role
from asyncrl.run.keeper import Keeper
from asyncrl.run.plan import Plan
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, Switchboard, bind_service, open_switchboard

HURRY = 3.0
"""Seconds that envs get to close once the caller has been cancelled."""
_FATAL = (UsageError, RunFailed, Escalation)


@dataclass(frozen=True)
class Role:
    name: str
    run: RoleFunction
    services: tuple[str, ...]
    place: str = "main"
    restarts: float = 3
    """In a row, at most. Unlike a simulator, a role that keeps failing has a bug."""
    companions: tuple[RoleFunction, ...] = ()
    """With any, it and each of them have a process, and all start and end together."""

    @classmethod
    def serving(
        cls, name: str, service: str, attend: Callable[[Link], Coroutine[Any, Any, None]]
    ) -> Self:
        """Return a role that does nothing but `attend` to each caller of `service`."""
        return cls(name, lambda board, _: board.serve(service, attend), (service,))

    @property
    def has_process(self) -> bool:
        return self.place == "process" or bool(self.companions)


@dataclass(frozen=True)
class Post:
    """A worker's envs, and the service that acts for them. Worker 0 is in this process."""

    number: int
    indices: range
    actions: str = ACTIONS
    lodger: Lodger | None = None
    evaluates: EnvRecipe | None = None
    """The envs' recipe, if they are evaluation envs beside a run's own."""
    tally_interval: float = TALLY_INTERVAL


@dataclass(frozen=True)
class Purpose:
    """What the envs are stepped for. All but the last two are as in `GroupPlan`."""

    seed: int
    evaluation: bool = False
    infos: bool = False
    keeps_pace: bool = False
    first_seeded: int = 0
    outlasts_outages: bool = False
    """Whether envs are retried without end, unless `faults.budget` says otherwise. Whoever asks
    for that must decide when to give up."""
    has_worked: bool = False
    """Whether the env is known to have worked before, as in a run that is resumed."""


class Team:
    """The desk, `roles`, and then a worker for each of `posts`. They stop in the reverse order."""

    def __init__(
        self,
        plan: Plan,
        purpose: Purpose,
        roles: Sequence[Role],
        posts: Sequence[Post],
        forks: ForkServer,
        on_tally: Callable[[Tally], None],
        assigned: dict[str, dict[int, Any]] | None = None,
        lending: Lending | None = None,
    ) -> None:
        self.desk = Desk([post.indices for post in posts], assigned or {})
        self.keepers: list[Keeper] = []
        """One for each worker, once the team runs."""
        self._lending = lending
        self._plan = plan
        self._purpose = purpose
        self._roles = [Role("attributes", self.desk.serve, (ENVS, QUERIES)), *roles]
        self._posts = posts
        self._forks = forks
        self._on_tally = on_tally
        self._supervisor = Supervisor(
            fatal=_FATAL, on_exit=partial(tell_exit, on_tally, "role_restarts")
        )

    def tree(self) -> Node:
        return replace(self._supervisor.tree(), name="run")

    async def run(self) -> NoReturn:
        """Run until cancelled, or until a fault is beyond cure."""
        with guard_output(), ExitStack() as stack:
            stack.callback(self.desk.close)
            here = [role for role in self._roles if not role.has_process]
            alone = here == self._roles and not any(post.number for post in self._posts)
            sockets = None if alone else self._forks.folder
            listeners = {
                name: stack.enter_context(bind_service(sockets, name))
                for role in self._roles
                for name in role.services
                if sockets
            }
            hosted = {name: listeners.get(name) for role in here for name in role.services}
            async with open_switchboard(hosted, sockets) as board:
                for role in self._roles:
                    self._supervisor.add(self._role_child(role, board, listeners))
                self._supervisor.add(self._workers_child(board, stack))
                try:
                    await self._supervisor.run()
                except Escalation as escalation:
                    fault = Fault.of(escalation.last.name, escalation.last.error)
                    was_restarted = self._plan.settings.faults.restart
                    before = f"{escalation}. The last time, " if was_restarted else ""
                    raise RunFailed(f"{before}{fault}") from escalation.last.error
        raise AssertionError("unreachable")

    async def dismiss_workers(self) -> None:
        """Stop the workers ahead of the roles."""
        with suppress(KeyError):  # They had not been started.
            await self._supervisor.remove("workers")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run while the block does. If that raises, the envs get only `HURRY` seconds to close."""
        gone = anyio.Event()

        async def run() -> None:
            try:
                await self.run()
            finally:
                gone.set()

        async with open_tasks() as tasks:
            tasks.start_soon(run)
            try:
                yield
            except BaseException:
                tasks.cancel_scope.cancel()
                with anyio.move_on_after(HURRY, shield=True):
                    await gone.wait()
                self._forks.kill_all()
                raise
            tasks.cancel_scope.cancel()

    def _role_child(
        self, role: Role, board: Switchboard, listeners: dict[str, socket.socket]
    ) -> Child:
        budget = budget_of(self._plan, role.restarts)
        here: Callable[[Actor], Awaitable[object]] = partial(role.run, board)
        relay: Callable[[Route], Awaitable[None]] = partial(forward, role.services, board=board)
        if role.has_process:
            own = {name: listeners[name] for name in role.services}
            here, relay = partial(self._run_processes, role, own), partial(_relay_at, own)
        if not (self._lending and role.name in self._lending.roles):
            return Child(role.name, here, budget=budget)
        run = partial(self._lending.run, role.name, None if role.place == "guest" else here, relay)
        return Child(role.name, run, budget=budget)

    async def _run_processes(
        self, role: Role, listeners: dict[str, socket.socket], actor: Actor
    ) -> None:
        services = {name: Inherited(sock.fileno()) for name, sock in listeners.items()}
        place = self._forks.folder, self._purpose.seed
        run = partial(self._forks.run, grace=1.0)
        async with open_tasks() as tasks:
            for number, companion in enumerate(role.companions, 2):
                own = Actor(f"{role.name} {number}", actor.incarnation)
                tasks.start_soon(run, partial(host_role, companion, {}, *place), own)
            await run(partial(host_role, role.run, services, *place), actor)
            tasks.cancel_scope.cancel()

    def _workers_child(self, board: Switchboard, stack: ExitStack) -> Child:
        on_exit = partial(tell_exit, self._on_tally, "worker_restarts")
        workers = Supervisor(fatal=_FATAL, on_exit=on_exit, independent=True)
        budget = env_budget(self._plan, self._purpose)
        for post in self._posts:
            keeper = Keeper(self._worker_plan(post), post.lodger, self._on_tally)
            self.keepers.append(keeper)
            stack.callback(keeper.close)
            run = partial(keeper.run, self._forks, board)
            kind = "evaluation worker" if post.evaluates else "worker"
            workers.add(Child(f"{kind} {post.number}", run, budget=budget))
        return Child("workers", workers.run)

    def _worker_plan(self, post: Post) -> WorkerPlan:
        settings, faults = self._plan.settings, self._plan.settings.faults
        purpose = Purpose(self._purpose.seed, evaluation=True) if post.evaluates else self._purpose
        watch = self._plan.watch
        group = GroupPlan(
            post.evaluates or self._plan.recipe,
            post.indices,
            post.number,
            watch=replace(watch, record=None) if post.evaluates else watch,
            timeouts=faults.timeouts,
            threads=settings.vectorize == "threads",
            deterministic=settings.deterministic,
            crash_reward=faults.crash_reward if faults.restart else None,
            episode_timeout=settings.episode_timeout,
            seed=purpose.seed,
            evaluation=purpose.evaluation,
            infos=purpose.infos,
            keeps_pace=purpose.keeps_pace,
            first_seeded=purpose.first_seeded,
        )
        budget = env_budget(self._plan, self._purpose)
        if not faults.restart:  # Then only `RestartEnv` spends it.
            budget = replace(budget, restarts=faults.restarts)
        return WorkerPlan(
            group, budget, faults.restart, actions=post.actions, tally_interval=post.tally_interval
        )


def budget_of(plan: Plan, most: float = math.inf) -> Budget:
    """Return that of a role."""
    faults = plan.settings.faults
    restarts = min(faults.restarts, most) if faults.restart else 0
    return Budget(restarts, faults.backoff, faults.max_backoff)


def env_budget(plan: Plan, purpose: Purpose) -> Budget:
    """Return that of an env, or of its worker."""
    budget = replace(budget_of(plan), proven=purpose.has_worked)
    is_endless = purpose.outlasts_outages and plan.settings.faults.outlasts_outages
    return replace(budget, restarts=math.inf) if is_endless else budget


def tell_exit(on_tally: Callable[[Tally], None], counter: str, exit: Exit) -> None:
    if not isinstance(exit.error, _FATAL):
        counts = {counter: int(exit.delay is not None)}
        on_tally(Tally(counts=counts, faults=[Fault.of(exit.name, exit.error)]))


async def _relay_at(listeners: dict[str, socket.socket], route: Route) -> None:
    """Stand in for the process that would be behind `listeners`."""
    async with open_switchboard(listeners) as board:
        await forward(listeners, route, board)
