"""Find peers by the name of a service, wherever it lives.

A service's listening socket is bound before anything starts and outlives the actor behind it.
A client that calls while that actor restarts simply waits in the backlog, so nobody polls.
"""

import socket
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NoReturn

import anyio
from anyio.abc import TaskGroup
from typing_extensions import TypeVar

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.wire.links import Link, LinkBroken, channel_pair
from asyncrl.wire.sockets import socket_link

Request = TypeVar("Request", default=Any)
Reply = TypeVar("Reply", default=Any)


@dataclass(frozen=True)
class Service(Generic[Request, Reply]):
    """A service's name, with the types of what its clients send and of what it sends them.

    A bare name does as well, but then a type checker can't tell what is said on its links.
    """

    name: str

    def __str__(self) -> str:
        return self.name


def bind_service(folder: Path, name: str) -> socket.socket:
    """Bind the Unix socket through which other processes reach the service `name`."""
    listener = socket.socket(socket.AF_UNIX)
    (folder / name).unlink(missing_ok=True)  # An earlier service of that name has ended.
    listener.bind(str(folder / name))
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


class Switchboard:
    """One process's view of all services: channels to its own, sockets to the others."""

    def __init__(
        self, tasks: TaskGroup, hosted: Mapping[str, socket.socket | None], folder: Path | None
    ) -> None:
        self._tasks = tasks
        self.folder = folder
        self._callers: dict[str, deque[Link]] = {name: deque() for name in hosted}
        self._bell = Bell()
        self._direct_calls: dict[str, Callable[..., Any]] = {}
        for name, listener in hosted.items():
            if listener is not None:
                tasks.start_soon(self._accept, name, listener)

    async def connect(self, service: Service[Request, Reply] | str) -> Link[Request, Reply]:
        """Return a new link to `service`."""
        await anyio.lowlevel.checkpoint()
        name = str(service)
        if name in self._callers:
            ours, theirs = channel_pair()
            self._hold(name, theirs)
            return ours
        if self.folder is None:
            raise LookupError(f"there is no service named '{name}'")
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(str(self.folder / name))
        except OSError:
            sock.close()
            raise
        return socket_link(sock, self._tasks)

    async def serve(
        self,
        service: Service[Request, Reply] | str,
        handler: Callable[[Link[Reply, Request]], Awaitable[None]],
    ) -> NoReturn:
        """Run `handler` on each link to `service`. One that breaks ends only its own handler."""
        callers = self._callers[str(service)]
        async with open_tasks() as tasks:
            while True:
                await self._bell.until(lambda: callers)
                tasks.start_soon(_handle, handler, callers.popleft())
        raise AssertionError("unreachable")

    async def stay_linked(
        self,
        service: Service[Request, Reply] | str,
        handler: Callable[[Link[Request, Reply]], Awaitable[None]],
    ) -> NoReturn:
        """Run `handler` on a link to `service`, and on a new link whenever that one ends."""
        while True:
            await _handle(handler, await self.connect(service))

    @contextmanager
    def offering_direct_call(
        self, service: Service | str, function: Callable[..., Any]
    ) -> Iterator[None]:
        """Let clients in this process call `function` within the block, to spare a message."""
        self._direct_calls[str(service)] = function
        try:
            yield
        finally:
            del self._direct_calls[str(service)]

    def direct_call(self, service: Service | str) -> Callable[..., Any] | None:
        """Return what the server of `service` now offers, if it runs in this process."""
        return self._direct_calls.get(str(service))

    async def _accept(self, name: str, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            await anyio.wait_readable(listener)
            with suppress(BlockingIOError, ConnectionAbortedError):
                self._hold(name, socket_link(listener.accept()[0], self._tasks))

    def _hold(self, name: str, link: Link) -> None:
        self._callers[name].append(link)
        self._bell.ring()


async def _handle(handler: Callable[[Link], Awaitable[None]], link: Link) -> None:
    with link, suppress(LinkBroken):
        await handler(link)


@asynccontextmanager
async def open_switchboard(
    hosted: Mapping[str, socket.socket | None], folder: Path | None = None
) -> AsyncIterator[Switchboard]:
    """Open a switchboard for the services `hosted` here, each with its listening socket, if any.

    Other services are looked for in `folder`. Links work until the block has ended, even when
    it is cancelled, so that actors can say goodbye as they stop.
    """
    shield = anyio.CancelScope(shield=True)

    async def operate(task_status: anyio.abc.TaskStatus[Switchboard]) -> None:
        with shield:
            async with open_tasks() as pumps:
                task_status.started(Switchboard(pumps, hosted, folder))
                await anyio.sleep_forever()

    async with open_tasks() as tasks:
        try:
            # Cancelled, trio's `start` would wait for the task to end, which its shield prevents.
            with anyio.CancelScope(shield=True):
                board = await tasks.start(operate)
            yield board
        finally:
            shield.cancel()
