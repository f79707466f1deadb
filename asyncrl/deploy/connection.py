"""The transport of `serve`: msgpack maps, one after another, on a socket."""

import socket
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from asyncrl.wire.handshake import Protocol
from asyncrl.wire.pipes import NOT_READY

PROTOCOL = Protocol("asyncrl serve", 1)
MAX_REQUEST = 1 << 24
"""The most bytes in one request."""
_MAX_ITEMS = 1 << 20  # Of one list or map, for which msgpack makes room before they have come.
_READ_SIZE = 1 << 16


class Garbled(Exception):
    """A client sent bytes that are no request, so nothing more can be read from it."""


class Connection:
    """A client's socket, on which no call waits. `OSError` or `EOFError` means that it has gone."""

    def __init__(self, sock: socket.socket, packer: msgpack.Packer) -> None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self.unsent = b""
        """The bytes of replies that the socket has had no room for."""
        self._pack = packer.pack
        self._unpacker = msgpack.Unpacker(
            read_size=_READ_SIZE,
            strict_map_key=False,
            max_buffer_size=MAX_REQUEST + _READ_SIZE,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_ITEMS,
        )
        self._bytes_read = 0
        self._bytes_parsed = 0  # As whole requests.
        self.may_have_request = False
        """Whether there are bytes that have been read, and not yet looked at."""

    def receive(self) -> list[Any]:
        """Return a list of the next request, or an empty one if that has not all come.

        None would not do, as a client may send that. Bytes are read only when they are needed.
        """
        if not self.may_have_request:
            self._read()
        try:
            request = self._unpacker.unpack()
        except msgpack.OutOfData:
            self.may_have_request = False
            if self._bytes_read - self._bytes_parsed >= MAX_REQUEST:
                raise Garbled(f"a request is over the limit of {MAX_REQUEST:,} bytes") from None
            return []
        except (ValueError, TypeError) as error:
            raise Garbled(f"this is not msgpack within the limits: {error!r}") from None
        self._bytes_parsed = self._unpacker.tell()
        self.may_have_request = self._bytes_read > self._bytes_parsed
        return [request]

    def send(self, reply: Mapping[str, Any]) -> None:
        """Send as much of `reply` as the socket takes, and keep the rest in `unsent`."""
        self.unsent += self._pack(reply)
        self.flush()

    def flush(self) -> None:
        """Send as much of `unsent` as the socket takes."""
        while self.unsent:  # TLS takes one record at a time.
            try:
                sent = self.socket.send(self.unsent)
            except NOT_READY:
                return
            self.unsent = self.unsent[sent:]

    def _read(self) -> None:
        try:
            data = self.socket.recv(_READ_SIZE)
        except NOT_READY:
            return
        if not data:
            raise EOFError
        self._bytes_read += len(data)
        self._unpacker.feed(data)


def _as_plain(value: Any) -> Any:
    return int(value) if type(value) is np.int64 else value.tolist()  # The first is faster.


def make_packer() -> msgpack.Packer:
    """Return a packer for all connections to share. It writes arrays as lists."""
    return msgpack.Packer(default=_as_plain, unicode_errors="replace")
