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
from itertools import count
from typing import Any

import anyio
import sniffio

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data.spaces import Spaces
from asyncrl.deploy.connection import PROTOCOL, Connection, Garbled, make_packer
from asyncrl.deploy.conversation import Conversation, OtherSpaces
from asyncrl.deploy.requests import RequestParser, greeting, parse_introduction
from asyncrl.deploy.spec import SessionSpec
from asyncrl.deploy.streams import Responder, StreamPool
from asyncrl.errors import UsageError
from asyncrl.stats.faults import Fault
from asyncrl.wire.credentials import Credentials
from asyncrl.wire.handshake import answer_calls

_NO_SPACES = (
    "this run has no env, and has yet to learn its spaces. First send {'spaces': {'observation': "
    "..., 'action': ...}}, as docs/simulators.md shows."
)


@dataclass(eq=False, slots=True)
class _Client:
    """One connected simulator."""

    connection: Connection
    host: str
    conversation: Conversation | None = None
    """None until `Clients.start`."""
    awaits_reply: bool = False
    early_message: Any = None
    """One that came before `Clients.start`."""
    watched_events: int = 0
    """What the selector watches its socket for."""


class Clients:
    """Serves clients that have up to `capacity` agents among them.

    Nothing is read from a client while it awaits a reply, or has not taken one. So one that floods
    us, or never reads, fills only its own buffers.

    If `serve` is called before `start`, then `on_spaces` gets the first that a client declares.
    """

    def __init__(
        self,
        *,
        capacity: int,
        on_fault: Callable[[Fault], None],
        on_spaces: Callable[[Spaces], None] = lambda spaces: None,
    ) -> None:
        self._capacity = capacity
        self._on_fault = on_fault
        self._on_spaces = on_spaces
        self._has_heard_spaces = False
        self._pool: StreamPool | None = None
        self._greeting = greeting(None)
        self._packer = make_packer()
        self._numbers = count()
        self._clients: set[_Client] = set()
        # Their next requests have been read already, so the selector won't tell of them.
        self._sent_ahead: set[_Client] = set()
        self._bell = Bell()

    def __len__(self) -> int:
        """Return how many clients are connected."""
        return len(self._clients)

    def start(self, spec: SessionSpec, responder: Responder) -> None:
        """Have `responder` answer the clients, both those that are there and those to come."""
        self._pool = StreamPool(spec, responder, capacity=self._capacity, on_fault=self._on_fault)
        self._parser = RequestParser(spec.bare, spec.optional_entries)
        self._greeting = greeting(spec.bare, spec.optional_entries)
        for client in list(self._clients):
            self._attend(client, self._begin_conversation, client)
        for client in list(self._clients):
            if client.conversation and client.awaits_reply:
                self._attend(client, client.conversation.take, client.early_message)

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
                if self._pool:
                    self._pool.close()

    async def _attend_sent_ahead(self) -> None:
        """Take the requests that were sent ahead, one of each client at a time, to be fair."""
        while True:
            await self._bell.until(lambda: self._sent_ahead)
            await anyio.lowlevel.checkpoint()
            clients = self._sent_ahead & self._clients
            self._sent_ahead = set()
            for client in clients:
                self._attend(client, self._on_ready, client)

    def _attend_ready(self) -> None:
        for key, _ in self._selector.select(0):
            self._attend(key.data, self._on_ready, key.data)

    def _note_refusal(self, host: str, why: str) -> None:
        self._on_fault(Fault(f"a caller from {host}", f"was refused, as {why}"))

    def _admit(self, sock: socket.socket, host: str) -> None:
        """Greet a caller that has passed the handshake, or tell it that there is no room."""
        connection = Connection(sock, self._packer)
        if not (self._pool.free if self._pool else self._capacity - len(self._clients)):
            with sock:
                connection.send({"error": f"all {self._capacity} places are taken"})
            return
        client = _Client(connection, host)
        self._clients.add(client)
        self._attend(client, self._greet, client)

    def _greet(self, client: _Client) -> None:
        self._begin_conversation(client)
        client.connection.send(self._greeting)

    def _begin_conversation(self, client: _Client) -> None:
        if self._pool:
            client.conversation = Conversation(
                next(self._numbers),
                self._pool,
                self._parser,
                reply=partial(self._reply, client),
                guard=partial(self._attend, client),
            )

    def _attend(self, client: _Client, work: Callable[..., None], *arguments: Any) -> None:
        """Call `work(*arguments)`, and then watch for whatever the client needs next.

        Anything that goes wrong in it costs only that client its connection.
        """
        connection = client.connection
        try:
            work(*arguments)
        except (ConnectionError, TimeoutError, EOFError, ssl.SSLError):
            self._drop(client)
        except OtherSpaces as difference:
            self._note_refusal(client.host, str(difference))
            self._drop(client, f"this client's spaces are not the run's: {difference}.")
        except Exception as error:
            if not isinstance(error, Garbled):
                self._on_fault(Fault.of("a client's episode", error))
            self._drop(client, str(error))
        # Most send nothing while they wait, so the selector is then left as it is.
        if client.awaits_reply or client not in self._clients:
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
        if client.awaits_reply:
            self._watch(client, 0)  # It has sent ahead, and must wait.
        elif client.connection.unsent:
            client.connection.flush()
        else:
            for message in client.connection.receive():
                client.awaits_reply = True
                if client.conversation:
                    client.conversation.take(message)
                else:
                    self._take_early(client, message)

    def _take_early(self, client: _Client, message: Any) -> None:
        """Keep a message for `start`, unless nobody has declared the spaces that this needs."""
        try:
            introduction = parse_introduction(message)
            spaces = introduction.spaces if introduction else None
            if not (spaces or self._has_heard_spaces):
                raise UsageError(_NO_SPACES)
            if spaces and not self._has_heard_spaces:
                self._on_spaces(spaces)
                self._has_heard_spaces = True
        except UsageError as error:
            self._reply(client, {"error": str(error)})
        else:
            client.early_message = message

    def _reply(self, client: _Client, reply: dict[str, Any]) -> None:
        client.awaits_reply = False
        client.connection.send(reply)

    def _watch(self, client: _Client, events: int) -> None:
        """Have the selector watch a client's socket for `events`, or with 0, for nothing."""
        if events == client.watched_events:
            return
        if client.watched_events:
            self._selector.unregister(client.connection.socket)
        if events:
            self._selector.register(client.connection.socket, events, client)
        client.watched_events = events

    def _drop(self, client: _Client, error: str | None = None) -> None:
        """Disconnect a client, with `error` as the last word if there is one."""
        if client not in self._clients:
            return
        self._clients.remove(client)
        if error is not None:
            with suppress(OSError):
                client.connection.send({"error": error})
        self._watch(client, 0)
        client.connection.socket.close()
        if client.conversation:
            client.conversation.close()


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
