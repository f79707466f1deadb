"""Put roles and workers under one supervision tree, with a switchboard between them."""

import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Protocol, Self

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
from asyncrl.concurrency import open_tasks
from asyncrl.config.resolve import Plan
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.env_rpc import EnvRpc
from asyncrl.roles.messages import ACTIONS, ENVS, QUERIES, WorkerStats
from asyncrl.roles.worker import STATS_INTERVAL, WorkerSpec
from asyncrl.runtime.child_process import ColocatedActor, RoleFunction, host_role
from asyncrl.runtime.watchdog import Watchdog
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, Service, Switchboard, bind_service, open_switchboard

HURRY = 3.0
"""Seconds that envs get to close once the caller has been cancelled."""
_FATAL = (UsageError, RunFailed, Escalation)


@dataclass(frozen=True)
class Role:
    name: str
    run: RoleFunction
    services: tuple[Service, ...]
    place: str = "main"
    restarts: float = 3
    """In a row, at most. Unlike a simulator, a role that keeps failing has a bug."""
    companions: tuple[RoleFunction, ...] = ()
    """With any, it and each of them have a process, and all start and end together."""

    @classmethod
    def serving(
        cls, name: str, service: Service, attend: Callable[[Link], Coroutine[Any, Any, None]]
    ) -> Self:
        """Return a role that does nothing but `attend` to each caller of `service`."""
        return cls(name, lambda board, _: board.serve(service, attend), (service,))

    @property
    def service_names(self) -> list[str]:
        return [service.name for service in self.services]

    @property
    def has_process(self) -> bool:
        return self.place == "process" or bool(self.companions)


@dataclass(frozen=True)
class Post:
    """A worker's envs, and the service that acts for them. Worker 0 is in this process."""

    number: int
    indices: range
    actions: Service = ACTIONS
    colocated: ColocatedActor | None = None
    evaluates: EnvRecipe | None = None
    """The envs' recipe, if they are evaluation envs beside a run's own."""
    stats_interval: float = STATS_INTERVAL


@dataclass(frozen=True)
class Purpose:
    """What the envs are stepped for. All but the last two are as in `EnvGroupSpec`."""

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


class RolePlacement(Protocol):
    """Moves roles to other hosts and back. The cluster has the only one."""

    roles: list[str]

    async def run(
        self,
        role: Role,
        run_here: Callable[[Actor], Awaitable[object]],
        open_board: Callable[[], AbstractAsyncContextManager[Switchboard]],
        actor: Actor,
    ) -> None:
        """Call `run_here`, or else serve the role's services from afar, on `open_board()`."""


class ActorSystem:
    """The desk, `roles`, and then a worker for each of `posts`. They stop in the reverse order."""

    def __init__(
        self,
        plan: Plan,
        purpose: Purpose,
        roles: Sequence[Role],
        posts: Sequence[Post],
        forks: ForkServer,
        on_stats: Callable[[WorkerStats], None],
        assigned: dict[str, dict[int, Any]] | None = None,
        remote_placement: RolePlacement | None = None,
    ) -> None:
        self.env_rpc = EnvRpc([post.indices for post in posts], assigned or {})
        self.watchdogs: list[Watchdog] = []
        """One for each worker, once the team runs."""
        self._remote_placement = remote_placement
        self._plan = plan
        self._purpose = purpose
        self._roles = [Role("attributes", self.env_rpc.serve, (ENVS, QUERIES)), *roles]
        self._posts = posts
        self._forks = forks
        self._on_stats = on_stats
        self._supervisor = Supervisor(
            fatal=_FATAL, on_exit=partial(tell_exit, on_stats, "role_restarts")
        )

    def tree(self) -> Node:
        return replace(self._supervisor.tree(), name="run")

    async def run(self) -> NoReturn:
        """Run until cancelled, or until a fault is beyond cure."""
        with guard_output(), ExitStack() as stack:
            stack.callback(self.env_rpc.close)
            here = [role for role in self._roles if not role.has_process]
            alone = here == self._roles and not any(post.number for post in self._posts)
            sockets = None if alone else self._forks.folder
            listeners = {
                name: stack.enter_context(bind_service(sockets, name))
                for role in self._roles
                for name in role.service_names
                if sockets
            }
            hosted = {name: listeners.get(name) for role in here for name in role.service_names}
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
        if role.has_process:
            own = {name: listeners[name] for name in role.service_names}
            here = partial(self._run_processes, role, own)

        def open_board() -> AbstractAsyncContextManager[Switchboard]:
            return open_switchboard(own) if role.has_process else nullcontext(board)

        if self._remote_placement and role.name in self._remote_placement.roles:
            here = partial(self._remote_placement.run, role, here, open_board)
        return Child(role.name, here, budget=budget)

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
        on_exit = partial(tell_exit, self._on_stats, "worker_restarts")
        workers = Supervisor(fatal=_FATAL, on_exit=on_exit, independent=True)
        budget = env_budget(self._plan, self._purpose)
        for post in self._posts:
            watchdog = Watchdog(self._worker_plan(post), post.colocated, self._on_stats)
            self.watchdogs.append(watchdog)
            stack.callback(watchdog.close)
            run = partial(watchdog.run, self._forks, board)
            kind = "evaluation worker" if post.evaluates else "worker"
            workers.add(Child(f"{kind} {post.number}", run, budget=budget))
        return Child("workers", workers.run)

    def _worker_plan(self, post: Post) -> WorkerSpec:
        settings, faults = self._plan.settings, self._plan.settings.faults
        purpose = Purpose(self._purpose.seed, evaluation=True) if post.evaluates else self._purpose
        watch = self._plan.watch
        group = EnvGroupSpec(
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
        return WorkerSpec(
            group, budget, faults.restart, actions=post.actions, stats_interval=post.stats_interval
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


def tell_exit(on_stats: Callable[[WorkerStats], None], counter: str, exit: Exit) -> None:
    if not isinstance(exit.error, _FATAL):
        counts = {counter: int(exit.delay is not None)}
        on_stats(WorkerStats(counts=counts, faults=[Fault.of(exit.name, exit.error)]))
