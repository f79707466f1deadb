"""A trunk carries all the links between two hosts over one socket. See docs/formats.md."""

import socket
import struct
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from time import monotonic

import anyio
import lz4.block

from asyncrl.concurrency import Bell, open_tasks, shielded
from asyncrl.wire.codec import WireError
from asyncrl.wire.frames import MAX_FRAME, frame
from asyncrl.wire.links import Link, LinkBroken
from asyncrl.wire.pipes import Pipe
from asyncrl.wire.sockets import MESSAGE, REFUND, PipeLink

PACKED, OPEN, CLOSE, PING, PONG = range(2, 7)
MAX_LINKS = 1 << 13
_NUMBER, _PULSE = struct.Struct(">I"), struct.Struct(">dQ")
_MAX_NAME = 64
_PACKED_FROM, _MAX_RATIO = 1 << 12, 255  # LZ4 can do no better.
_BEATS, _LONGEST_BEAT = 5, 1.0  # In a timeout, at least; and in seconds.
_PINGS_KEPT = 8
_AWAITED = 1 << 10  # More bytes than heartbeats make in a beat: a message is coming in.


class Trunk:
    """One connection between two hosts, which carries many links.

    Either end may open links. They all break together, when the trunk ends.

    It ends once the peer has shown, for `timeout` seconds, neither that it reads what we send nor
    that it is in the middle of sending. Each link has its own credits.
    """

    def __init__(self, sock: socket.socket, *, is_caller: bool, timeout: float) -> None:
        self.timeout = timeout
        self.compress = False
        self.reason: str | None = None
        """Why it ended, once it has."""
        self.changed = Bell()
        self._pipe = Pipe(sock, MAX_FRAME)
        self._parity = int(is_caller)
        self._numbers = count(2 - is_caller, 2)
        self._links: dict[int, _Strand] = {}
        self._calls: deque[tuple[str, Link]] = deque()
        self._round_trips: deque[float] = deque(maxlen=_PINGS_KEPT)
        self._read_by_peer = self._pongs = 0
        self._owes_pong = True  # Behind a backlog, one a beat is all that a peer gets.
        self._scope = anyio.CancelScope()

    @property
    def round_trip(self) -> float:
        """The shortest of the last few round trips, in seconds, so a busy moment doesn't count."""
        return min(self._round_trips, default=0.0)

    def open(self, name: str) -> Link:
        """Return a new link, which the peer's `accept` gives with `name`."""
        if self.reason is not None:
            raise LinkBroken(self.reason)
        link = self._add(number := next(self._numbers))
        self._pipe.write(self._frame(OPEN, number, name.encode()))
        return link

    async def accept(self) -> tuple[str, Link]:
        """Wait for the peer to open a link."""
        await self.changed.until(lambda: self._calls or self.reason)
        if not self._calls:
            raise LinkBroken(self.reason)
        return self._calls.popleft()

    async def measure_round_trip(self) -> None:
        """Measure `round_trip` now, and not only as the heartbeats come."""
        while len(self._round_trips) < _PINGS_KEPT and self.reason is None:
            await self._ping_and_wait()

    def close(self, reason: str = "this end hung up") -> None:
        """End the trunk, and break all its links with `reason`."""
        if self.reason is None:
            self.reason = reason
            for link in self._links.values():
                link._on_break(reason)
            self._links.clear()
            self._scope.cancel()
            self.changed.ring()

    async def run(self) -> None:
        """Carry frames and heartbeats until the trunk ends."""
        try:
            with self._scope:
                async with open_tasks() as tasks:
                    tasks.start_soon(self._keep_watch)
                    await self._pipe.run(self._on_frame)
                    self.close("the peer hung up")
        except (OSError, WireError) as error:
            self.close(str(error))
        finally:
            self.close()

    async def _ping_and_wait(self) -> None:
        pongs = self._pongs
        self._pulse(PING, monotonic())
        await self.changed.until(lambda: self._pongs > pongs or self.reason)

    async def _keep_watch(self) -> None:
        """Send heartbeats, and close the trunk once the peer has been silent for `timeout`.

        Beats are counted, and not seconds: a stall of our own says nothing of the peer.
        """
        silence = 0.0
        while silence < self.timeout * (1 - 1e-9):
            read, received = self._read_by_peer, self._pipe.received
            self._owes_pong = True
            self._pulse(PING, monotonic())
            await anyio.sleep(beat := min(self.timeout / _BEATS, _LONGEST_BEAT))
            is_sending = self._pipe.received > received + _AWAITED and not self._pipe.unsent
            silence = 0.0 if self._read_by_peer > read or is_sending else silence + beat
        self.close(f"it did not answer for {self.timeout:g} s")

    def _pulse(self, kind: int, time: float) -> None:
        self._pipe.write(self._frame(kind, 0, _PULSE.pack(time, self._pipe.received)))

    def _frame(self, kind: int, number: int, body: bytes) -> bytes:
        if self.compress and len(body) >= _PACKED_FROM:
            packed = lz4.block.compress(body)
            kind, body = (PACKED, packed) if len(packed) < len(body) else (kind, body)
        return frame(kind, _NUMBER.pack(number) + body)

    def _add(self, number: int) -> "_Strand":
        self._links[number] = _Strand(self, number)
        return self._links[number]

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if len(payload) < _NUMBER.size or kind > PONG:
            raise WireError(f"the peer sent an invalid frame, of kind {kind}")
        number, body = _NUMBER.unpack_from(payload)[0], payload[_NUMBER.size :]
        if kind in (PING, PONG):
            self._on_pulse(kind, body)
        elif kind == OPEN:
            self._on_open(number, body)
        elif (link := self._links.get(number)) is None:
            pass  # It was on its way when we closed that link.
        elif kind == REFUND:
            link._on_refund()
        elif kind == CLOSE:
            self._links.pop(number)._on_break("the peer closed the link")
        else:
            link.take(body if kind == MESSAGE else _unpack(body))

    def _on_open(self, number: int, name: bytes) -> None:
        if number % 2 == self._parity or number in self._links or len(name) > _MAX_NAME:
            raise WireError("the peer opened a link with an invalid number or name")
        if max(len(self._links), len(self._calls)) >= MAX_LINKS:
            raise WireError(f"the peer opened over {MAX_LINKS:,} links")
        self._calls.append((name.decode(errors="replace"), self._add(number)))
        self.changed.ring()

    def _on_pulse(self, kind: int, body: bytes) -> None:
        if len(body) != _PULSE.size:
            raise WireError("the peer sent an invalid heartbeat")
        time, self._read_by_peer = _PULSE.unpack(body)
        if kind == PONG:
            self._pongs += 1
            self._round_trips.append(monotonic() - time)
            self.changed.ring()
        elif self._owes_pong or not self._pipe.unsent:
            self._owes_pong = False
            self._pulse(PONG, time)


class _Strand(PipeLink):
    """One of a trunk's links."""

    def __init__(self, trunk: Trunk, number: int) -> None:
        super().__init__(trunk._pipe)
        self._trunk, self._number = trunk, number

    def _frame(self, kind: int, payload: bytes) -> bytes:
        return self._trunk._frame(kind, self._number, payload)

    def _hang_up(self) -> None:
        if self._trunk._links.pop(self._number, None):
            self._pipe.write(self._frame(CLOSE, b""))
            self._pipe.drained.ring()


def _unpack(packed: bytes) -> bytes:
    """Decompress a message.

    The size comes first, and is checked before any room is made for it.
    """
    if (size := int.from_bytes(packed[:4], "little")) > min(MAX_FRAME, _MAX_RATIO * len(packed)):
        raise WireError(f"a compressed message can't have {size:,} bytes")
    try:
        return bytes(lz4.block.decompress(packed))
    except (lz4.block.LZ4BlockError, ValueError) as error:
        raise WireError(f"not a valid compressed message: {error}") from error


@asynccontextmanager
async def open_trunk(
    sock: socket.socket, *, is_caller: bool, timeout: float
) -> AsyncIterator[Trunk]:
    """Make a trunk of `sock`. It works until the block has ended, even when that is cancelled."""
    trunk = Trunk(sock, is_caller=is_caller, timeout=timeout)
    async with shielded(trunk.run):
        yield trunk
