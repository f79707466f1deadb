"""What `serve` and its clients say: msgpack maps, one after another. See docs/deployment.md."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np

from asyncrl.data.spaces import NUMERIC, Space, Spaces, assemble, leaves
from asyncrl.data.trees import follow
from asyncrl.errors import UsageError, suggest
from asyncrl.wire.handshake import Protocol
from asyncrl.wire.pipes import NOT_READY

PROTOCOL = Protocol("asyncrl serve", 1)
MAX_REQUEST = 1 << 24
_MAX_ITEMS = 1 << 20  # Of one list or map, for which msgpack makes room before they have come.
_KEYS = ("observation", "reward", "terminated", "truncated", "info")
_FLAGS = (None, False, True)
_READ_SIZE = 1 << 16


class Garbled(Exception):
    """Nothing more can be read from this connection."""


class Connection:
    """A client's socket, on which no call waits. `OSError` and `EOFError` mean that it has gone."""

    def __init__(self, sock: socket.socket, packer: msgpack.Packer) -> None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self.unsent = b""
        self._pack = packer.pack
        self._unpacker = msgpack.Unpacker(
            read_size=_READ_SIZE,
            strict_map_key=False,
            max_buffer_size=MAX_REQUEST + _READ_SIZE,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_ITEMS,
        )
        self._received = self._understood = 0
        self.may_have_request = False
        """Whether there are bytes that have been read, and not yet looked at."""

    def receive(self) -> list[Any]:
        """Return the next request, if it has all come. Bytes are read only when they are needed."""
        if not self.may_have_request:
            self._read()
        try:
            request = self._unpacker.unpack()
        except msgpack.OutOfData:
            self.may_have_request = False
            if self._received - self._understood >= MAX_REQUEST:
                raise Garbled(f"a request is over the limit of {MAX_REQUEST:,} bytes") from None
            return []
        except (ValueError, TypeError) as error:
            raise Garbled(f"this is not msgpack within the limits: {error!r}") from None
        self._understood = self._unpacker.tell()
        self.may_have_request = self._received > self._understood
        return [request]

    def send(self, reply: Mapping[str, Any]) -> None:
        self.unsent += self._pack(reply)
        self.flush()

    def flush(self) -> None:
        with suppress(*NOT_READY):
            while self.unsent:  # TLS takes one record at a time.
                self.unsent = self.unsent[self.socket.send(self.unsent) :]

    def _read(self) -> None:
        try:
            data = self.socket.recv(_READ_SIZE)
        except NOT_READY:
            return
        if not data:
            raise EOFError
        self._received += len(data)
        self._unpacker.feed(data)


def make_packer() -> msgpack.Packer:
    """Return one for connections to share. Arrays become lists."""
    return msgpack.Packer(default=lambda array: array.tolist(), unicode_errors="replace")


def greeting(spaces: Spaces) -> dict[str, Any]:
    both = {"observation_space": str(spaces.observation), "action_space": str(spaces.action)}
    return {"protocol": PROTOCOL.version, **both}


class Requests:
    """Reads those for one observation space."""

    def __init__(self, space: Space) -> None:
        self._space, self._leaves = space, leaves(space)

    def read(self, request: Any) -> tuple[Any, Any, Any, tuple[bool, bool]]:
        """Return the observation, the reward, the info, and how the episode has ended."""
        if not (isinstance(request, dict) and "observation" in request):
            raise UsageError("a request is a map with the key 'observation'.")
        for key in request.keys() - _KEYS:
            raise UsageError(
                f"unknown key {key!r:.80} in a request. {suggest(str(key)[:80], _KEYS)}"
            )
        terminated, truncated = request.get("terminated"), request.get("truncated")
        if terminated not in _FLAGS or truncated not in _FLAGS:
            raise UsageError("terminated and truncated are true or false.")
        end = bool(terminated), bool(truncated)
        observation = self._with_arrays(request["observation"])
        return observation, request.get("reward"), request.get("info"), end

    def _with_arrays(self, observation: Any) -> Any:
        if not self._leaves[0][0]:
            return _array(observation, self._space)
        try:
            parts = [_array(follow(observation, path), leaf) for path, leaf in self._leaves]
        except (LookupError, TypeError):
            return observation  # Its check will say what is missing, unless `info` has it.
        return assemble(self._space, iter(parts))


def _array(value: Any, space: Space) -> Any:
    if not (isinstance(value, bytes) and isinstance(space, NUMERIC)):
        return value
    try:
        return np.frombuffer(value, np.dtype(space.dtype).newbyteorder("<")).reshape(space.shape)
    except ValueError:
        raise UsageError(f"{len(value):,} bytes are not a value of {space}.") from None
