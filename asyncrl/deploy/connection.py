"""The protocol of `serve`: msgpack maps, one after another, on a socket. See docs/deployment.md."""

import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack
import numpy as np
from gymnasium.spaces import Dict

from asyncrl.data.spaces import NUMERIC, Space, Spaces, assemble, leaves
from asyncrl.data.trees import Path, follow, is_within
from asyncrl.envs.validation import OptionalEntries
from asyncrl.errors import UsageError, suggest
from asyncrl.wire.handshake import Protocol
from asyncrl.wire.pipes import NOT_READY

PROTOCOL = Protocol("asyncrl serve", 1)
MAX_REQUEST = 1 << 24
"""The most bytes in one request."""
_MAX_ITEMS = 1 << 20  # Of one list or map, for which msgpack makes room before they have come.
_KEYS = ("observation", "reward", "terminated", "truncated", "info")
_FLAGS = (None, False, True)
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
        with suppress(*NOT_READY):
            while self.unsent:  # TLS takes one record at a time.
                sent = self.socket.send(self.unsent)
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


def make_packer() -> msgpack.Packer:
    """Return a packer for all connections to share. It writes arrays as lists."""
    return msgpack.Packer(default=lambda array: array.tolist(), unicode_errors="replace")


def greeting(spaces: Spaces, optional: Collection[str] = ()) -> dict[str, Any]:
    """Return the server's first message to a client, which doesn't ask for `optional` entries."""
    return {
        "protocol": PROTOCOL.version,
        "observation_space": str(_without(spaces.observation, optional)),
        "action_space": str(spaces.action),
    }


def _without(space: Space, names: Collection[str], path: Path = ()) -> Space:
    """Return `space` less those keys of its Dicts. A Tuple's places can't be left out."""
    if not (names and isinstance(space, Dict)):
        return space
    kept = [key for key in space if not is_within((*path, key), names)]
    return Dict([(key, _without(space[key], names, (*path, key))) for key in kept])


class Request(NamedTuple):
    """A client's request. Its observation, reward and info are for a `Session` to check."""

    observation: Any
    reward: Any
    info: Any
    terminated: bool
    truncated: bool


class RequestParser:
    """Turns the maps that clients send into requests, for one observation space."""

    def __init__(self, space: Space, optional: Collection[str] = ()) -> None:
        self._complete = OptionalEntries(space, optional)
        self._space = space
        self._leaves = leaves(space)
        first_path, _ = self._leaves[0]
        self._is_nested = bool(first_path)

    def parse(self, message: Any) -> Request:
        """Return the request in `message`, or raise `UsageError` if it is not of that form."""
        if not (isinstance(message, dict) and "observation" in message):
            raise UsageError("a request is a map with the key 'observation'.")
        unknown = message.keys() - _KEYS
        if unknown:
            key = unknown.pop()
            raise UsageError(
                f"unknown key {key!r:.80} in a request. {suggest(str(key)[:80], _KEYS)}"
            )
        terminated = message.get("terminated")
        truncated = message.get("truncated")
        if terminated not in _FLAGS or truncated not in _FLAGS:
            raise UsageError("terminated and truncated are true or false.")
        observation = self._decode_arrays(self._complete(message["observation"]))
        reward = message.get("reward")
        return Request(observation, reward, message.get("info"), bool(terminated), bool(truncated))

    def _decode_arrays(self, observation: Any) -> Any:
        if not self._is_nested:
            return _decode_array(observation, self._space)
        try:
            parts = [_decode_array(follow(observation, path), leaf) for path, leaf in self._leaves]
        except (LookupError, TypeError):
            return observation  # Its check will say what is missing, unless `info` has it.
        return assemble(self._space, iter(parts))


def _decode_array(value: Any, space: Space) -> Any:
    """Return `value` as an array if it is in the binary form, and otherwise as it is."""
    if not (isinstance(value, bytes) and isinstance(space, NUMERIC)):
        return value
    try:
        return np.frombuffer(value, np.dtype(space.dtype).newbyteorder("<")).reshape(space.shape)
    except ValueError:
        raise UsageError(f"{len(value):,} bytes are not a value of {space}.") from None
