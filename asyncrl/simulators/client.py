"""`connect`: a blocking client of a run that simulators call, or of `serve`."""

import ipaddress
import logging
import math
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import anyio.from_thread
import gymnasium
import msgpack
import numpy as np

from asyncrl.data.plain_spaces import write_space
from asyncrl.data.spaces import NUMERIC, Space, assemble, leaves
from asyncrl.data.trees import follow
from asyncrl.deploy.connection import PROTOCOL
from asyncrl.errors import UsageError
from asyncrl.wire import handshake
from asyncrl.wire.addresses import Address
from asyncrl.wire.credentials import client_credentials, given_token

log = logging.getLogger("asyncrl")

_FIRST_WAIT, _LONGEST_WAIT = 0.05, 1.0  # Seconds between two calls.


def connect(
    server: str | os.PathLike[str],
    *,
    token: str | None = None,
    tls: bool | None = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    real_time: bool = False,
    patience: float = math.inf,
) -> "Client":
    """Return a client of `server`, which is `HOST:PORT`, or the folder of a run on this host.

    The token is by default the folder's, or `ASYNCRL_TOKEN`. TLS is by default used off loopback.
    The spaces are declared if both are given. Whenever there is no connection, a request keeps
    calling for `patience` seconds, and then raises `ConnectionError`.
    """
    if (observation_space is None) != (action_space is None):
        raise UsageError("give both observation_space and action_space, or neither.")
    introduction: dict[str, Any] = {"real_time": real_time}
    if observation_space is not None and action_space is not None:
        spaces = {"observation": observation_space, "action": action_space}
        introduction["spaces"] = {side: write_space(space) for side, space in spaces.items()}
    return Client(_Line(server, token, tls, introduction, patience), action_space)


class Client:
    """A simulator's end of `serve`'s protocol, as `connect` returns it.

    A request that the server refuses raises `UsageError`, and leaves the episode as it was.
    """

    def __init__(self, line: "_Line", action_space: Space | None) -> None:
        self._line = line
        self._action_space = action_space
        self._playing: set[Any] = set()  # The agents that are amid an episode. None is a lone one.

    def act(
        self, observation: Any, reward: Any = None, *, info: Any = None, action: Any = None
    ) -> Any:
        """Return the action for `observation`.

        `reward` is that of the last step. `action` is what was done in it, if not what was given.
        """
        request = {"observation": observation, "reward": reward, "info": info, "action": action}
        return self._ask({None: request})[None]

    def finish(
        self,
        observation: Any,
        reward: Any = None,
        *,
        truncated: bool = False,
        info: Any = None,
        action: Any = None,
    ) -> None:
        """Report an episode's last step. The next `act` begins another."""
        request = {"observation": observation, "reward": reward, "info": info, "action": action}
        self._ask({None: request | {"terminated": not truncated, "truncated": truncated}})

    def act_for(self, agents: Mapping[str | int, Mapping[str, Any]]) -> dict[Any, Any]:
        """Send a request of the protocol for each agent. Return the actions of those that go on."""
        return self._ask(agents)

    def close(self) -> None:
        self._line.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, requests: Mapping[Any, Mapping[str, Any]]) -> dict[Any, Any]:
        # A server heeds `resumed` only in an episode that it has not seen begin.
        parts = {
            name: {key: value for key, value in request.items() if value is not None}
            | ({"resumed": True} if name in self._playing else {})
            for name, request in requests.items()
        }
        if None in parts:
            answers = {None: self._line.ask(parts[None])}
        else:
            answers = self._line.ask({"agents": parts})["agents"]
        actions = {name: answer["action"] for name, answer in answers.items() if answer}
        self._playing = (self._playing - answers.keys()) | actions.keys()
        return {name: self._as_in_space(action) for name, action in actions.items()}

    def _as_in_space(self, action: Any) -> Any:
        space = self._action_space
        if space is None:
            return action
        parts = (_as_leaf(follow(action, path), leaf) for path, leaf in leaves(space))
        return assemble(space, parts)


def _as_leaf(value: Any, space: Space) -> Any:
    is_array = isinstance(space, NUMERIC) and not isinstance(space, gymnasium.spaces.Discrete)
    return np.array(value, space.dtype) if is_array else value


class _Line:
    """A connection that is made, and made again, whenever a request needs one."""

    def __init__(
        self,
        server: str | os.PathLike[str],
        token: str | None,
        tls: bool | None,
        introduction: dict[str, Any],
        patience: float,
    ) -> None:
        is_address = isinstance(server, str) and server.rpartition(":")[2].strip().isdecimal()
        self._server = Address.parse(str(server)) if is_address else Path(server).expanduser()
        self._token = token
        self._tls = tls
        self._introduction = introduction
        self._patience = patience
        self._packer = msgpack.Packer(default=_as_plain)
        self._socket: socket.socket | None = None

    def ask(self, request: dict[str, Any]) -> Any:
        """Return the reply to a request, which is sent again on each new connection."""
        data = self._packer.pack(request)
        deadline = None
        wait = _FIRST_WAIT
        while True:
            try:
                if self._socket is None:
                    self._open()
                return self._exchange(data)
            except OSError as error:
                self.close()
                if deadline is None:
                    deadline = time.monotonic() + self._patience
                    log.warning("can't reach %s (%s), and will keep trying", self._server, error)
                if time.monotonic() >= deadline:
                    raise ConnectionError(f"can't reach {self._server}: {error}") from error
            except UsageError:
                raise
            except BaseException:  # Such as Ctrl-C. The reply would be taken for the next one's.
                self.close()
                raise
            time.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _open(self) -> None:
        """Call the server, prove the token, and introduce the client."""
        address, token = self._find_server()
        if token is None:
            self._socket = socket.create_connection(address, handshake.PATIENCE)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            tls = not _is_loopback(address.host) if self._tls is None else self._tls
            credentials = client_credentials(token, tls=tls)
            # In a thread, so that it works in a notebook, whose own loop is running.
            with anyio.from_thread.start_blocking_portal() as portal:
                self._socket = portal.call(handshake.call, address, PROTOCOL, credentials)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.settimeout(handshake.PATIENCE)
        self._replies = msgpack.Unpacker(strict_map_key=False)
        try:
            self._exchange(b"")  # The greeting.
            self._socket.settimeout(None)  # Training may keep a request waiting.
            self._exchange(self._packer.pack(self._introduction))
        except UsageError:
            self.close()
            raise

    def _find_server(self) -> tuple[Address, str | None]:
        """Return the address and the token. A run's files may be yet to come, or may change."""
        if isinstance(self._server, Address):
            return self._server, self._token or given_token()
        folder = self._server / "simulators"
        address = Address.parse((folder / "address").read_text("utf-8-sig"))
        if self._token or not (folder / "token").exists():
            return address, self._token
        return address, (folder / "token").read_text("utf-8-sig").strip()

    def _exchange(self, data: bytes) -> Any:
        assert self._socket is not None
        if data:
            self._socket.sendall(data)
        while (reply := next(self._replies, None)) is None:
            received = self._socket.recv(1 << 16)
            if not received:
                raise ConnectionResetError("the server hung up")
            self._replies.feed(received)
        if "error" in reply:
            raise UsageError(reply["error"])
        return reply


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _as_plain(value: Any) -> Any:
    """Turn what msgpack lacks into what it has: an array into lists, and the rest into text."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
