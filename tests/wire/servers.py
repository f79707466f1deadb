"""A server on loopback that admits callers, and two ends of a trunk."""

import math
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio

from asyncrl.concurrency import open_tasks
from asyncrl.wire.addresses import Address, listen_at
from asyncrl.wire.credentials import client_credentials, own_certificate, server_credentials
from asyncrl.wire.handshake import Protocol, answer_calls, call
from asyncrl.wire.trunk import open_trunk

TOKEN, TEST = "a token for tests alone", Protocol("test", 3)
CLIENT = client_credentials(TOKEN, tls=True)


def credentials_in(folder, token=TOKEN, name="certificate.pem"):
    return server_credentials(token, own_certificate(folder / name))


@asynccontextmanager
async def open_endpoint(credentials, listen="0"):
    """`next()` gives each socket that is admitted, or the reason for each refusal."""
    send, receive = anyio.create_memory_object_stream(math.inf)
    tell = (lambda sock, _: send.send_nowait(sock)), (lambda _, why: send.send_nowait(why))
    with send, receive, listen_at(Address.parse(listen)) as listener:
        async with open_tasks() as tasks:
            tasks.start_soon(answer_calls, listener, TEST, credentials, *tell)
            yield SimpleNamespace(
                address=Address(*listener.getsockname()[:2]), next=receive.receive
            )
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def open_trunks(folder, timeout=60):
    async with open_endpoint(credentials_in(folder)) as endpoint:
        ours, theirs = await call(endpoint.address, TEST, CLIENT), await endpoint.next()
    async with (
        open_trunk(ours, is_caller=True, timeout=timeout) as near,
        open_trunk(theirs, is_caller=False, timeout=timeout) as far,
    ):
        yield near, far


@asynccontextmanager
async def open_proxy(target, delay=0.0):
    """Yield an address whose callers reach `target`, and all the bytes that have passed."""
    proxy = SimpleNamespace(seen=bytearray(), delay=delay, is_cut=False)

    async def carry(source, sink, scope):
        try:
            async for data in source:
                proxy.seen += data
                await anyio.sleep(proxy.delay)
                if not proxy.is_cut:
                    await sink.send(data)
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):
            pass
        if not proxy.is_cut:
            scope.cancel()

    async def handle(near):
        try:
            async with near, await anyio.connect_tcp(*target) as far, open_tasks() as both:
                both.start_soon(carry, near, far, both.cancel_scope)
                both.start_soon(carry, far, near, both.cancel_scope)
        except OSError:
            pass

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        proxy.address = Address("127.0.0.1", listener.extra(anyio.abc.SocketAttribute.local_port))
        async with open_tasks() as tasks:
            tasks.start_soon(listener.serve, handle)
            yield proxy
            tasks.cancel_scope.cancel()
