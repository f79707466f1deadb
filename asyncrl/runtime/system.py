"""The actor system: roles and workers under one supervision tree, with a switchboard between."""

import math
import socket
from bdb import BdbQuit
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, Protocol, Self, TypeVar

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
from asyncrl.config.schema import FaultSettings
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles import RoleFunction
from asyncrl.roles.env_rpc import Assignments, EnvRpc
from asyncrl.roles.messages import ENVS, EVAL_ACTIONS, GOALS, QUERIES, WorkerStats
from asyncrl.roles.worker import WorkerSpec
from asyncrl.runtime.child_process import host_role
from asyncrl.runtime.watchdog import Watchdog
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, Service, Switchboard, bind_service, open_switchboard

Request = TypeVar("Request")
Reply = TypeVar("Reply")

HURRY = 3.0
"""Seconds that envs get to close once the caller has been cancelled."""
_FATAL = (UsageError, RunFailed, Escalation, BdbQuit)
_WORKERS = "workers"


@dataclass(frozen=True)
class Role:
    """An actor other than a worker: its work, the services that it offers, and where it runs."""

    name: str
    run: RoleFunction
    services: tuple[Service, ...] = ()
    place: str = "main"
    """`process` gives it a process of its own, and with `guest` it runs only on another host."""
    restarts: float = 3
    """The most restarts in a row. Unlike a simulator, a role that keeps failing has a bug."""
    companions: tuple[RoleFunction, ...] = ()
    """With any, it and each of them have a process, and all start and end together."""

    @classmethod
    def serving(
        cls,
        name: str,
        service: Service[Request, Reply],
        handler: Callable[[Link[Reply, Request]], Awaitable[None]],
    ) -> Self:
        """Return a role that does nothing but run `handler` for each client of `service`."""
        return cls(name, lambda board, _: board.serve(service, handler), (service,))

    @property
    def service_names(self) -> list[str]:
        return [service.name for service in self.services]

    @property
    def has_process(self) -> bool:
        return self.place == "process" or bool(self.companions)


class RolePlacement(Protocol):
    """Moves roles to other hosts and back. The cluster has the only one."""

    roles: list[str]
    """The names of the roles that may move."""

    async def run(
        self,
        role: Role,
        run_here: Callable[[Actor], Awaitable[object]],
        open_board: Callable[[], AbstractAsyncContextManager[Switchboard]],
        actor: Actor,
    ) -> None:
        """Call `run_here`, or else pass the role's services on `open_board()` to another host."""


class ActorSystem:
    """One supervision tree: the env RPC, then the roles in order, then a branch of workers.

    They stop in the reverse order. `seed` is for the global generators of roles that have a
    process. `on_stats` hears of restarts and faults. `assigned` are attributes to set in the envs.
    """

    def __init__(
        self,
        workers: Sequence[WorkerSpec],
        *,
        forks: ForkServer,
        faults: FaultSettings,
        seed: int,
        on_stats: Callable[[WorkerStats], None],
        assigned: Assignments | None = None,
    ) -> None:
        self.env_rpc = EnvRpc([worker.group.indices for worker in workers], assigned or {})
        self.watchdogs = [Watchdog(worker, on_stats) for worker in workers]
        self._workers = workers
        self._forks = forks
        self._faults = faults
        self._seed = seed
        self._on_stats = on_stats
        self._supervisor = Supervisor(
            fatal=_FATAL, on_exit=partial(report_exit, on_stats, "role_restarts")
        )

    def tree(self) -> Node:
        """Return a picture of the tree as it stands."""
        return replace(self._supervisor.tree(), name="run")

    async def run(self, roles: Sequence[Role], placement: RolePlacement | None = None) -> NoReturn:
        """Run `roles` and the workers until cancelled, or until a fault is beyond cure."""
        roles = [Role("attributes", self.env_rpc.serve, (ENVS, QUERIES, GOALS)), *roles]
        has_processes = any(role.has_process for role in roles) or any(
            worker.group.worker for worker in self._workers
        )
        socket_folder = self._forks.folder if has_processes else None
        with guard_output(), ExitStack() as stack:
            stack.callback(self.close)
            # This process binds every socket, and keeps it while the role behind it restarts.
            listeners: dict[str, socket.socket] = {}
            served_here: dict[str, socket.socket | None] = {}
            for role in roles:
                for name in role.service_names:
                    if socket_folder:
                        listeners[name] = stack.enter_context(bind_service(socket_folder, name))
                    if not role.has_process:
                        served_here[name] = listeners.get(name)
            async with open_switchboard(served_here, socket_folder) as board:
                for role in roles:
                    self._supervisor.add(self._role_child(role, board, listeners, placement))
                self._supervisor.add(self._workers_child(board))
                await self._supervise()
        raise AssertionError("unreachable")

    @asynccontextmanager
    async def running(self, roles: Sequence[Role]) -> AsyncIterator[None]:
        """Run while the block does. If that raises, the envs get only `HURRY` seconds to close."""
        ended = anyio.Event()

        async def run() -> None:
            try:
                await self.run(roles)
            finally:
                ended.set()

        async with open_tasks() as tasks:
            tasks.start_soon(run)
            try:
                yield
            except BaseException:
                tasks.cancel_scope.cancel()
                with anyio.move_on_after(HURRY, shield=True):
                    await ended.wait()
                self._forks.kill_all()
                raise
            tasks.cancel_scope.cancel()

    async def stop_workers(self) -> None:
        """Stop the workers ahead of the roles."""
        with suppress(KeyError):  # They had not been started.
            await self._supervisor.remove(_WORKERS)

    def close(self) -> None:
        """Free what the system holds. `run` does this itself."""
        self.env_rpc.close()
        for watchdog in self.watchdogs:
            watchdog.close()

    async def _supervise(self) -> None:
        try:
            await self._supervisor.run()
        except Escalation as escalation:
            fault = Fault.of(escalation.last.name, escalation.last.error)
            before = f"{escalation}. The last time, " if self._faults.restart else ""
            raise RunFailed(f"{before}{fault}") from escalation.last.error

    def _role_child(
        self,
        role: Role,
        board: Switchboard,
        listeners: dict[str, socket.socket],
        placement: RolePlacement | None,
    ) -> Child:
        own_listeners = {name: listeners[name] for name in role.service_names if name in listeners}
        run: Callable[[Actor], Awaitable[object]] = partial(role.run, board)
        if role.has_process:
            run = partial(self._run_processes, role, own_listeners)

        def open_board() -> AbstractAsyncContextManager[Switchboard]:
            return open_switchboard(own_listeners) if role.has_process else nullcontext(board)

        if placement and role.name in placement.roles:
            run = partial(placement.run, role, run, open_board)
        return Child(role.name, run, budget=restart_budget(self._faults, at_most=role.restarts))

    async def _run_processes(
        self, role: Role, listeners: dict[str, socket.socket], actor: Actor
    ) -> None:
        """Run one incarnation of a role in a process, and each of its companions in another."""

        async def run(function: RoleFunction, services: dict[str, Inherited], own: Actor) -> None:
            work = partial(host_role, function, services, self._forks.folder, self._seed)
            await self._forks.run(work, own, grace=1.0)

        async with open_tasks() as tasks:
            for number, companion in enumerate(role.companions, 2):
                name = f"{role.name} {number}"
                tasks.start_soon(run, companion, {}, Actor(name, actor.incarnation))
            inherited = {name: Inherited(sock.fileno()) for name, sock in listeners.items()}
            await run(role.run, inherited, actor)
            tasks.cancel_scope.cancel()

    def _workers_child(self, board: Switchboard) -> Child:
        on_exit = partial(report_exit, self._on_stats, "worker_restarts")
        branch = Supervisor(fatal=_FATAL, on_exit=on_exit, independent=True)
        for worker, watchdog in zip(self._workers, self.watchdogs, strict=True):
            kind = "evaluation worker" if worker.actions == EVAL_ACTIONS else "worker"
            budget = worker.budget if worker.restart else replace(worker.budget, restarts=0)
            run = partial(watchdog.run, self._forks, board)
            branch.add(Child(f"{kind} {worker.group.worker}", run, budget=budget))
        return Child(_WORKERS, branch.run)


def restart_budget(faults: FaultSettings, *, at_most: float = math.inf) -> Budget:
    """Return the budget that the settings give an actor, with `at_most` restarts in a row."""
    restarts = min(faults.restarts, at_most) if faults.restart else 0
    return Budget(restarts, faults.backoff, faults.max_backoff)


def env_budget(
    faults: FaultSettings, *, outlasts_outages: bool, has_worked: bool = False
) -> Budget:
    """Return the budget of an env, and of its worker.

    With `outlasts_outages` it has no limit, unless `faults.budget` sets one, and so the caller must
    decide when to give up. `has_worked` says that the env is known to work, as in a resumed run.
    """
    budget = replace(restart_budget(faults), proven=has_worked)
    if outlasts_outages and faults.outlasts_outages:
        return replace(budget, restarts=math.inf)
    return budget


def report_exit(on_stats: Callable[[WorkerStats], None], counter: str, exit: Exit) -> None:
    """Report an actor's end as a fault, and add one to `counter` if it is to be restarted."""
    if not isinstance(exit.error, _FATAL):
        counts = {counter: int(exit.delay is not None)}
        on_stats(WorkerStats(counts=counts, faults=[Fault.of(exit.name, exit.error)]))
