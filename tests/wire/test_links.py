"""One conformance test, over every kind of link."""

import socket
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import numpy as np
import pytest

from asyncrl.concurrency import open_tasks
from asyncrl.wire import (
    LinkBroken,
    LinkClosed,
    Outbox,
    WireError,
    bind_service,
    channel_pair,
    encode,
    open_switchboard,
    socket_link,
)
from asyncrl.wire.frames import frame
from asyncrl.wire.links import WINDOW
from tests.wire.servers import open_trunks

pytestmark = pytest.mark.anyio
LARGE = np.arange(1 << 20)  # Far more than a socket's buffer.


@pytest.fixture(params=["channel", "socket", "trunk"])
def linked(request, tmp_path):
    @asynccontextmanager
    async def open_pair():
        async with AsyncExitStack() as stack:
            tasks = await stack.enter_async_context(open_tasks())
            if request.param == "trunk":
                near, far = await stack.enter_async_context(open_trunks(tmp_path))
                left, right = near.open("name"), (await far.accept())[1]
            else:
                sockets = socket.socketpair() if request.param == "socket" else ()
                left, right = [socket_link(sock, tasks) for sock in sockets] or channel_pair()
            yield left, right, tasks
            tasks.cancel_scope.cancel()

    return open_pair


async def send_all(link, messages):
    for message in messages:
        await link.send(message)


async def test_messages_arrive_in_order_both_ways(linked):
    async with linked() as (left, right, tasks):
        tasks.start_soon(send_all, left, range(200))
        tasks.start_soon(send_all, right, range(0, -200, -1))
        for number in range(200):
            assert (await right.receive(), await left.receive()) == (number, -number)


async def test_a_slow_reader_stops_the_writer(linked):
    sent = []

    async def flood(link):
        while True:
            await link.send(len(sent))
            sent.append(None)

    async with linked() as (left, right, tasks):
        tasks.start_soon(flood, left)
        for read in range(100):
            await anyio.wait_all_tasks_blocked() if read % 25 == 0 else None
            assert await right.receive() == read
            assert len(sent) <= read + 1 + WINDOW


async def test_an_outbox_keeps_order_whether_or_not_the_peer_keeps_up(linked):
    outbox, posted, read = Outbox(), 0, 0
    async with linked() as (left, right, tasks):
        tasks.start_soon(outbox.deliver, left)
        for posts, reads in [
            (1, 1),
            (3, 0),
            (3 * WINDOW, WINDOW),
            (1, 5),
            (2, 2 * WINDOW + 1),
            (1, 1),
        ]:
            for _ in range(posts):
                outbox.post(posted := posted + 1)
            for _ in range(reads):
                assert await right.receive() == (read := read + 1)
            await anyio.wait_all_tasks_blocked()
    assert read == posted


async def test_many_tasks_send_large_messages_at_once(linked):
    async with linked() as (left, right, tasks):
        for number in range(4):
            tasks.start_soon(left.send, (number, LARGE))
        received = [await right.receive() for _ in range(4)]
    assert sorted(number for number, _ in received) == [0, 1, 2, 3]
    assert all(np.array_equal(array, LARGE) for _, array in received)


async def test_cancelled_calls_damage_nothing(linked):
    async with linked() as (left, right, _):
        async with open_tasks() as doomed:
            doomed.start_soon(left.send, LARGE)
            doomed.start_soon(left.receive)
            for _ in range(3):
                await anyio.lowlevel.checkpoint()
            doomed.cancel_scope.cancel()
        await left.send("after")
        await right.send("back")
        assert np.array_equal(await right.receive(), LARGE)
        assert (await right.receive(), await left.receive()) == ("after", "back")


async def test_last_words_arrive_before_the_break(linked):
    async with linked() as (left, right, _):
        await right.send("never read")
        await send_all(left, range(WINDOW))
        left.close()
        assert [await right.receive() for _ in range(WINDOW)] == list(range(WINDOW))
        with pytest.raises(LinkBroken):
            await right.receive()
        with pytest.raises(LinkBroken):
            await right.send(1)


async def test_closing_wakes_those_who_wait(linked):
    async def expect(error, call):
        with pytest.raises(error):
            await call

    async with linked() as (left, right, _), open_tasks() as waiting:
        waiting.start_soon(expect, LinkClosed, left.receive())
        waiting.start_soon(expect, LinkBroken, send_all(right, [0] * 10 * WINDOW))
        left.close()


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (frame(0, b"\xc1"), "not a valid message"),
        (frame(9, b""), "unknown kind"),
        (frame(0, bytes(101)), "over the limit"),
        (frame(0, encode(0)) * (WINDOW + 1), "credit"),
    ],
)
async def test_a_peer_that_breaks_the_rules_is_cut_off(data, complaint):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
        async with open_tasks() as tasks:
            link = socket_link(ours, tasks, max_frame=100)
        with pytest.raises(LinkBroken, match=complaint):
            await link.send(0)


async def test_a_message_that_cannot_be_sent_leaves_the_link_usable():
    async with open_tasks() as tasks:
        left, right = (socket_link(sock, tasks, max_frame=100) for sock in socket.socketpair())
        for message in [bytes(200), object()] * WINDOW:
            with pytest.raises(WireError):
                await left.send(message)
        await left.send("fine")
        assert await right.receive() == "fine"
        left.close()


@pytest.mark.parametrize("distant", [False, True])
async def test_a_caller_waits_for_a_service_and_finds_its_successor(distant):
    heard = []

    async def listen(link):
        heard.append(await link.receive())
        await link.send("thanks")
        await link.receive()

    with tempfile.TemporaryDirectory(dir="/tmp") as name, bind_service(Path(name), "news") as sock:
        async with (
            open_switchboard({"news": sock}) as home,
            open_switchboard({}, Path(name)) as away,
            open_tasks() as tasks,
        ):
            tasks.start_soon((away if distant else home).stay_linked, "news", listen)
            for incarnation in range(3):
                async with open_tasks() as service:

                    async def greet(link, incarnation=incarnation, service=service):
                        await link.send(incarnation)
                        await link.receive()
                        service.cancel_scope.cancel()

                    service.start_soon(home.serve, "news", greet)
            tasks.cancel_scope.cancel()
    assert heard == [0, 1, 2]


@pytest.mark.parametrize("delay", range(6))
async def test_a_switchboard_can_be_cancelled_at_any_point_of_its_opening(delay):
    async def operate():
        async with open_switchboard({}):
            await anyio.sleep_forever()

    async with open_tasks() as tasks:
        tasks.start_soon(operate)
        for _ in range(delay):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    assert tasks.cancel_scope.cancelled_caught
