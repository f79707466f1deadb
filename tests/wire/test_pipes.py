import socket
from contextlib import suppress

import anyio
import pytest

from asyncrl.concurrency import open_tasks
from asyncrl.wire.pipes import Pipe

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("peer_goes", [False, True])
async def test_whichever_write_ends_a_backlog_wakes_those_who_wait_for_it(peer_goes):
    ours, theirs = socket.socketpair()
    pipe, woken = Pipe(ours, 1 << 30), anyio.Event()

    async def send():
        pipe.write(bytes(1 << 22))
        await pipe.drained.until(lambda: not pipe.unsent)
        woken.set()

    with ours, theirs:
        async with open_tasks() as tasks:
            tasks.start_soon(send)
            await anyio.wait_all_tasks_blocked()
            while pipe.unsent:  # As a heartbeat or a refund may, before the pipe's own writer runs.
                with suppress(OSError):
                    theirs.close() if peer_goes else theirs.recv(1 << 22)
                pipe.write(b"")
            with anyio.fail_after(5):
                await woken.wait()


def test_a_unix_socket_with_macoss_small_buffers_gets_larger_ones():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        (pipe := Pipe(ours, 1 << 20)).write(bytes(100_000))
        assert not pipe.unsent
