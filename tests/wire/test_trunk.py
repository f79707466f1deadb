import socket
import struct
from contextlib import asynccontextmanager, suppress

import anyio
import lz4.block
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.concurrency import open_tasks
from asyncrl.wire import LinkBroken, WireError, channel_pair, encode, splice
from asyncrl.wire.frames import FrameReader, frame
from asyncrl.wire.links import WINDOW
from asyncrl.wire.sockets import MESSAGE
from asyncrl.wire.trunk import MAX_LINKS, OPEN, PACKED, PING, Trunk, open_trunk
from tests.wire.servers import open_trunks

pytestmark = pytest.mark.anyio


def on(number, kind, body=b""):
    return frame(kind, struct.pack(">I", number) + body)


@asynccontextmanager
async def open_raw(timeout=60):
    """Yield a trunk, and a stream to it on which anything can be said."""
    ours, theirs = socket.socketpair()
    async with (
        open_trunk(ours, is_caller=False, timeout=timeout) as trunk,
        await anyio.abc.UNIXSocketStream.from_socket(theirs) as stream,
    ):
        yield trunk, stream


async def test_a_link_that_is_not_read_holds_up_no_other(tmp_path):
    async with open_trunks(tmp_path) as (near, far):
        stuck, back = near.open("stuck"), far.open("back")
        for number in range(WINDOW):
            await stuck.send(number)
        assert not stuck.offer("one too many")
        name, link = await near.accept()
        await link.send("hello")
        assert (name, await back.receive()) == ("back", "hello")
        near.close()
        with pytest.raises(LinkBroken, match="hung up"):
            await back.receive()


async def test_pixels_are_compressed_and_noise_is_not(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=1 << 16, dtype=np.uint8)
    async with open_trunks(tmp_path) as (near, far):
        near.compress, link, peer = True, near.open("name"), (await far.accept())[1]
        for array, least, most in ((np.repeat(noise[:256], 256), 0, 0.1), (noise, 1, 1.01)):
            before = far._pipe.received
            await link.send(array)
            assert (await peer.receive() == array).all()
            assert least < (far._pipe.received - before) / array.nbytes < most


async def test_heartbeats_keep_an_idle_trunk_and_measure_it(tmp_path):
    async with open_trunks(tmp_path, timeout=0.2) as (near, far):
        await near.measure_round_trip()
        await anyio.sleep(0.5)
        assert near.reason is far.reason is None and near.round_trip > 0


@pytest.mark.parametrize("pings", [0, 20_000])
async def test_a_peer_that_never_reads_is_cut_off_in_bounded_memory(pings):
    async def chatter():
        with suppress(anyio.BrokenResourceError):
            while True:
                await stream.send(on(0, PING, bytes(16)) * pings)
                assert len(trunk._pipe.unsent) < 1 << 20

    async with open_raw(timeout=0.2) as (trunk, stream), open_tasks() as tasks:
        if pings:
            tasks.start_soon(chatter)
        link = trunk.open("name")
        with pytest.raises(LinkBroken, match=r"did not answer for 0\.2 s"):
            while True:
                await link.send(bytes(1 << 20))
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\x00\xff\xff\xff\xff", "over the limit"),
        (frame(MESSAGE, b""), "invalid frame"),
        (on(1, 99), "invalid frame"),
        (on(1, MESSAGE, b"\xc1"), "not a valid message"),
        (on(1, MESSAGE, encode(0)) * (WINDOW + 1), "more messages than it had credit"),
        (on(1, PACKED, struct.pack("<I", 1 << 29) + b"x"), "can't have 536,870,912 bytes"),
        (on(1, PACKED, b"\x09\0\0\0\xff\xff"), "not a valid compressed"),
        (on(1, OPEN), "invalid number"),
        (on(2, OPEN), "invalid number"),
        (on(0, PING), "invalid heartbeat"),
        (b"".join(on(2 * n + 3, OPEN) for n in range(MAX_LINKS)), "opened over"),
        (on(1, MESSAGE, encode("cut short"))[:-1], "did not answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_peer_that_breaks_the_rules_is_cut_off(data, complaint):
    async with open_raw(timeout=0.05 if "answer" in complaint else 60) as (trunk, stream):
        await stream.send(on(1, OPEN, b"name") + data)
        await trunk.changed.until(lambda: trunk.reason)
        assert complaint in trunk.reason


BODIES = [encode({"a": np.arange(9.0).reshape(3, 3), "b": (np.int8(1), 1 << 70)}), bytes(16)]
BODIES.append(lz4.block.compress(BODIES[0]))
FRAMES = st.builds(on, st.integers(0, 3), st.integers(0, 7), st.sampled_from(BODIES) | st.binary())


@given(st.lists(FRAMES, min_size=1), st.lists(st.tuples(st.integers(0), st.integers(0, 255))))
def test_any_bytes_raise_only_wire_errors(frames, damage):
    data = bytearray(on(1, OPEN, b"name") + b"".join(frames))
    for place, value in damage[:3]:
        data[place % len(data)] = value
    ours, theirs = socket.socketpair()
    with ours, theirs:
        trunk = anyio.run(make_trunk, ours)
        try:
            for kind, payload in FrameReader().feed(bytes(data)):
                trunk._on_frame(kind, payload)
        except WireError:
            pass
        assert all(len(link._inbox) <= WINDOW for link in trunk._links.values())


async def make_trunk(sock):
    return Trunk(sock, is_caller=False, timeout=1)


async def test_a_splice_passes_on_last_words_and_the_end():
    (client, near), (far, server) = channel_pair(), channel_pair()
    await client.send("late")
    await server.send("goodbye")
    server.close()
    with near, far:
        await splice(near, far)
    assert await client.receive() == "goodbye"
    with pytest.raises(LinkBroken):
        await client.receive()
