"""Admit `serve`'s clients, read their requests and write their replies.

One task and one selector do that for all: a task for each would cost more than all the other work.
"""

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
from asyncrl.data.trees import Array
from asyncrl.deploy.connection import (
    PROTOCOL,
    Connection,
    Garbled,
    RequestParser,
    greeting,
    make_packer,
)
from asyncrl.deploy.messages import Observation, Pending
from asyncrl.deploy.served_policy import ServedPolicy
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import SessionSpec
from asyncrl.errors import UsageError
from asyncrl.stats.faults import Fault
from asyncrl.wire.credentials import Credentials
from asyncrl.wire.handshake import answer_calls


@dataclass(eq=False)
class _Client:
    """One connected simulator."""

    connection: Connection
    stream: int
    """The number by which the policy knows its memory."""
    session: Session
    awaits_policy: bool = False
    watched_events: int = 0
    """What the selector watches its socket for."""


class Clients:
    """Serves up to `capacity` clients, each with a session of its own.

    Nothing is read from a client while it awaits an answer, or has not taken one. So one that
    floods us, or never reads, fills only its own buffers.
    """

    def __init__(
        self,
        spec: SessionSpec,
        policy: ServedPolicy,
        *,
        capacity: int,
        on_fault: Callable[[Fault], None],
    ) -> None:
        self._spec = spec
        self._policy = policy
        self._capacity = capacity
        self._on_fault = on_fault
        self._parser = RequestParser(spec.bare.observation, spec.optional_entries)
        self._greeting = greeting(spec.bare, spec.optional_entries)
        self._packer = make_packer()
        self._free_streams = list(reversed(range(capacity)))
        self._clients: set[_Client] = set()
        # Their next requests have been read already, so the selector won't tell of them.
        self._sent_ahead: set[_Client] = set()
        self._bell = Bell()

    async def serve(self, listener: socket.socket, credentials: Credentials | None) -> None:
        """Serve those who call `listener` until cancelled, and then disconnect them all."""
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
                    tasks.start_soon(self._attend_sent_ahead)
                    await _whenever_readable(self._selector.fileno(), self._attend_ready)
            finally:
                for client in list(self._clients):
                    self._drop(client)

    async def _attend_sent_ahead(self) -> None:
        """Take the requests that were sent ahead, one of each client at a time, to be fair."""
        while True:
            await self._bell.until(lambda: self._sent_ahead)
            await anyio.lowlevel.checkpoint()
            clients = self._sent_ahead & self._clients
            self._sent_ahead = set()
            for client in clients:
                self._attend(client, self._on_ready)

    def _attend_ready(self) -> None:
        for key, _ in self._selector.select(0):
            self._attend(key.data, self._on_ready)

    def _note_refusal(self, host: str, why: str) -> None:
        self._on_fault(Fault(f"a caller from {host}", f"was refused, as {why}"))

    def _admit(self, sock: socket.socket, host: str) -> None:
        """Greet a caller that has passed the handshake, or tell it that there is no room."""
        if not self._free_streams:
            with sock:
                refusal = {"error": f"all {self._capacity} places are taken"}
                Connection(sock, self._packer).send(refusal)
            return
        session = Session(self._spec, self._on_fault)
        connection = Connection(sock, self._packer)
        client = _Client(connection, self._free_streams.pop(), session)
        self._clients.add(client)
        self._attend(client, lambda client: client.connection.send(self._greeting))

    def _attend(self, client: _Client, work: Callable[..., None], *arguments: Any) -> None:
        """Call `work(client, *arguments)`, and then watch for whatever the client needs next.

        Anything that goes wrong in it costs only that client its connection.
        """
        connection = client.connection
        try:
            work(client, *arguments)
        except (ConnectionError, TimeoutError, EOFError, ssl.SSLError):
            self._drop(client)
            return
        except Exception as error:
            if not isinstance(error, Garbled):
                self._on_fault(Fault.of("a client's episode", error))
            with suppress(OSError):
                connection.send({"error": str(error)})
            self._drop(client)
            return
        if client.awaits_policy:  # Most send nothing meanwhile, so the selector is left as it is.
            return
        if connection.unsent:
            self._watch(client, selectors.EVENT_WRITE)
            return
        if connection.may_have_request:
            self._sent_ahead.add(client)
            self._bell.ring()
        self._watch(client, selectors.EVENT_READ)

    def _on_ready(self, client: _Client) -> None:
        """Write to a client or read from it, whichever it is time for."""
        if client.awaits_policy:
            self._watch(client, 0)  # It has sent ahead, and must wait.
        elif client.connection.unsent:
            client.connection.flush()
        else:
            for message in client.connection.receive():
                self._on_request(client, message)

    def _on_request(self, client: _Client, message: Any) -> None:
        try:
            request = self._parser.parse(message)
            result = client.session.check(
                request.observation,
                request.reward,
                request.info,
                state=request.observation,
                terminated=request.terminated,
                truncated=request.truncated,
            )
        except UsageError as error:
            client.connection.send({"error": str(error)})
        else:
            self._pass_on(client, client.session.observe(result))

    def _on_action(self, client: _Client, action: Any, events: dict[str, Array], row: int) -> None:
        client.awaits_policy = False
        self._pass_on(client, client.session.apply_action(action, events, row))

    def _pass_on(self, client: _Client, pending: Pending) -> None:
        """Give an observation to the policy, and an action or the episode's end to the client."""
        if isinstance(pending, Observation):
            client.awaits_policy = True
            on_action = partial(self._attend, client, self._on_action)
            self._policy.request(client.stream, pending, on_action)
        elif pending is None:
            client.connection.send({})
        else:
            client.connection.send({"action": pending.value})

    def _watch(self, client: _Client, events: int) -> None:
        """Have the selector watch a client's socket for `events`, or with 0, for nothing."""
        if events == client.watched_events:
            return
        if client.watched_events:
            self._selector.unregister(client.connection.socket)
        if events:
            self._selector.register(client.connection.socket, events, client)
        client.watched_events = events

    def _drop(self, client: _Client) -> None:
        self._watch(client, 0)
        client.connection.socket.close()
        self._clients.remove(client)
        self._free_streams.append(client.stream)
        try:
            client.session.close()
        except Exception as error:
            self._on_fault(Fault.of("a client's episode", error))


async def _whenever_readable(descriptor: int, react: Callable[[], None]) -> None:
    """Call `react` whenever `descriptor` is readable, until cancelled.

    On asyncio this bypasses anyio, which registers the descriptor anew for each wait. For a
    selector's descriptor, Linux would then visit all of its sockets each time.
    """
    if sniffio.current_async_library() != "asyncio":
        while True:
            await anyio.wait_readable(descriptor)
            react()
    loop = asyncio.get_running_loop()
    loop.add_reader(descriptor, react)
    try:
        await anyio.sleep_forever()
    finally:
        loop.remove_reader(descriptor)
