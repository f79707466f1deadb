"""Attend to all of `serve`'s clients in one task. A task for each would cost more than the rest."""

import asyncio
import selectors
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import sniffio

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.deploy.batcher import Batcher
from asyncrl.deploy.connection import PROTOCOL, Connection, Garbled, Requests, greeting, make_packer
from asyncrl.deploy.messages import Question, Turn
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import SessionSpec
from asyncrl.errors import UsageError
from asyncrl.stats.faults import Fault
from asyncrl.wire.credentials import Credentials
from asyncrl.wire.handshake import answer_calls


@dataclass(eq=False)
class _Client:
    connection: Connection
    stream: int
    session: Session
    is_asking: bool = False
    interest: int = 0  # What the selector watches its socket for.


class Clients:
    """Nothing is read from a client while it awaits an answer, or has not taken one.

    So one that floods us, or never reads, fills only its own buffers.
    """

    def __init__(
        self, plan: SessionSpec, batcher: Batcher, places: int, on_fault: Callable[[Fault], None]
    ) -> None:
        self._plan, self._batcher, self._places, self._on_fault = plan, batcher, places, on_fault
        self._requests, self._greeting = Requests(plan.bare.observation), greeting(plan.bare)
        self._packer = make_packer()
        self._free = list(reversed(range(places)))
        self._all: set[_Client] = set()
        self._ahead: set[_Client] = set()  # Their next requests came with their last.
        self._bell = Bell()

    async def serve(self, listener: socket.socket, credentials: Credentials | None) -> None:
        with selectors.DefaultSelector() as self._selector:
            try:
                async with open_tasks() as tasks:
                    tasks.start_soon(
                        answer_calls,
                        listener,
                        PROTOCOL,
                        credentials,
                        self._admit,
                        self._note_refusal,
                    )
                    tasks.start_soon(self._catch_up)
                    await _whenever_readable(self._selector.fileno(), self._attend_ready)
            finally:
                for client in list(self._all):
                    self._drop(client)

    async def _catch_up(self) -> None:
        """Take one request of each at a time, so that none can hold up the others."""
        while True:
            await self._bell.until(lambda: self._ahead)
            await anyio.lowlevel.checkpoint()
            ahead, self._ahead = self._ahead, set()
            for client in ahead & self._all:
                self._attend(client, self._on_ready)

    def _attend_ready(self) -> None:
        for key, _ in self._selector.select(0):
            self._attend(key.data, self._on_ready)

    def _note_refusal(self, host: str, why: str) -> None:
        self._on_fault(Fault(f"a caller from {host}", f"was refused, as {why}"))

    def _admit(self, sock: socket.socket, host: str) -> None:
        if not self._free:
            with sock:
                Connection(sock, self._packer).send(
                    {"error": f"all {self._places} places are taken"}
                )
            return
        session = Session(self._plan, self._on_fault)
        client = _Client(Connection(sock, self._packer), self._free[-1], session)
        self._free.pop()
        self._all.add(client)
        self._attend(client, lambda client: client.connection.send(self._greeting))

    def _attend(self, client: _Client, work: Callable[..., None], *arguments: Any) -> None:
        """Do some work for a client. Whatever goes wrong in it is that client's alone."""
        connection = client.connection
        try:
            work(client, *arguments)
        except (ConnectionError, TimeoutError, EOFError, ssl.SSLError):
            return self._drop(client)
        except Exception as error:
            if not isinstance(error, Garbled):
                self._on_fault(Fault.of("a client's episode", error))
            with suppress(OSError):
                connection.send({"error": str(error)})
            return self._drop(client)
        if client.is_asking:  # Most send nothing meanwhile, so the selector is left as it is.
            return None
        if connection.may_have_request and not connection.unsent:
            self._ahead.add(client)
            self._bell.ring()
        return self._watch(
            client, selectors.EVENT_WRITE if connection.unsent else selectors.EVENT_READ
        )

    def _on_ready(self, client: _Client) -> None:
        if client.is_asking:
            self._watch(client, 0)
        elif client.connection.unsent:
            client.connection.flush()
        else:
            for request in client.connection.receive():
                self._on_request(client, request)

    def _on_request(self, client: _Client, request: Any) -> None:
        try:
            observation, reward, info, end = self._requests.read(request)
            report = client.session.check(observation, reward, info, observation, end)
        except UsageError as error:
            client.connection.send({"error": str(error)})
        else:
            self._take_turn(client, client.session.report(report))

    def _on_choice(self, client: _Client, *choice: Any) -> None:
        client.is_asking = False
        self._take_turn(client, client.session.choose(*choice))

    def _take_turn(self, client: _Client, turn: Turn) -> None:
        if isinstance(turn, Question):
            client.is_asking = True
            self._batcher.ask(client.stream, turn, partial(self._attend, client, self._on_choice))
        else:
            client.connection.send({} if turn is None else {"action": turn.action})

    def _watch(self, client: _Client, interest: int) -> None:
        if interest != client.interest:
            if client.interest:
                self._selector.unregister(client.connection.socket)
            if interest:
                self._selector.register(client.connection.socket, interest, client)
            client.interest = interest

    def _drop(self, client: _Client) -> None:
        self._watch(client, 0)
        client.connection.socket.close()
        self._all.remove(client)
        self._free.append(client.stream)
        try:
            client.session.close()
        except Exception as error:
            self._on_fault(Fault.of("a client's episode", error))


async def _whenever_readable(descriptor: int, react: Callable[[], None]) -> None:
    """On asyncio, anyio registers anew for each wait, and Linux then visits all of our sockets."""
    while sniffio.current_async_library() != "asyncio":
        await anyio.wait_readable(descriptor)
        react()
    loop = asyncio.get_running_loop()
    loop.add_reader(descriptor, react)
    try:
        await anyio.sleep_forever()
    finally:
        loop.remove_reader(descriptor)
