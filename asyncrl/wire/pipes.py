"""Frames over a connected socket, plain or TLS, on which no write waits."""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

import anyio

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.wire.frames import FrameReader

NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
"""What a socket raises where it would have waited."""
_READ_SIZE = 1 << 16
_RECORD = 1 << 14  # TLS gives no more at a time, so a read this large may have more behind it.
_READS_IN_A_ROW = 16
_LEAST_BUFFER = 1 << 17  # macOS gives a Unix socket 8 KiB, which one message can fill many times.


class Pipe:
    """A socket that carries frames, and whose `write` never waits.

    It keeps unsent bytes itself, because anyio's streams lose their place when a send is cancelled.
    """

    def __init__(self, sock: socket.socket, max_frame: int) -> None:
        sock.setblocking(False)
        if sock.family == socket.AF_UNIX:
            _widen_buffers(sock)
        self.max_frame = max_frame
        self.unsent = bytearray()
        self.received = 0
        """How many bytes have come."""
        self.drained = Bell()
        self._socket = sock
        self._backlog = Bell()

    async def run(self, on_frame: Callable[[int, bytes], None]) -> None:
        """Carry bytes until the peer hangs up, and close the socket however this ends."""
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(self._write_backlog)
                await self._read(on_frame)
                tasks.cancel_scope.cancel()
        finally:
            with suppress(OSError):  # Closing alone says nothing while a fork has a copy.
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self.drained.ring()

    def write(self, data: bytes) -> None:
        """Send what the socket takes now, and leave the rest for `run` to send."""
        self.unsent += data
        try:
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent)]
        except NOT_READY:
            self._backlog.ring()
        except OSError:
            # The peer is gone. The reader says so, once it has delivered the peer's last words.
            self.unsent.clear()
        if not self.unsent:
            self.drained.ring()

    async def _read(self, on_frame: Callable[[int, bytes], None]) -> None:
        frames = FrameReader(self.max_frame)
        while True:
            await anyio.wait_readable(self._socket)
            for _ in range(_READS_IN_A_ROW):
                try:
                    data = self._socket.recv(_READ_SIZE)
                except NOT_READY:
                    break
                if not data:
                    return
                self.received += len(data)
                for kind, payload in frames.feed(data):
                    on_frame(kind, payload)
                if len(data) < _RECORD:
                    break

    async def _write_backlog(self) -> None:
        while True:
            await self._backlog.until(lambda: self.unsent)
            await anyio.wait_writable(self._socket)
            self.write(b"")


def _widen_buffers(sock: socket.socket) -> None:
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        with suppress(OSError):  # The peer has gone already.
            if sock.getsockopt(socket.SOL_SOCKET, option) < _LEAST_BUFFER:
                sock.setsockopt(socket.SOL_SOCKET, option, _LEAST_BUFFER)
