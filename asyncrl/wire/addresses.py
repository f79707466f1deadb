"""TCP addresses as people write them, and sockets that listen at or call them."""

import ipaddress
import os
import socket
from typing import NamedTuple, Self

import anyio

from asyncrl.errors import UsageError


class Address(NamedTuple):
    """A TCP host and port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `HOST:PORT`, `[IPv6]:PORT`, or a `PORT` on loopback."""
        host, _, port = text.strip().rpartition(":")
        is_bare_ipv6 = ":" in host and not (host.startswith("[") and host.endswith("]"))
        if is_bare_ipv6 or not (port.isdecimal() and len(port) < 6 and int(port) < 1 << 16):
            raise UsageError(
                f"{text!r:.80} is not an address. Give HOST:PORT, as in 10.0.0.5:7400 or "
                "[fd00::5]:7400."
            )
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen_at(address: Address) -> socket.socket:
    """Return a listening socket that never blocks. `[::]` takes IPv4 callers too."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise UsageError(f"can't listen on {address}: {error}. Check the host's name.") from None
    family, *_, place = min(found)  # IPv4, if the name has both.
    try:
        listener = socket.create_server(
            place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=place[0] == "::"
        )
    except (OSError, ValueError) as error:
        reason = os.strerror(number) if (number := getattr(error, "errno", None)) else error
        raise UsageError(f"can't listen on {address}: {reason}. Choose another.") from None
    listener.setblocking(False)
    return listener


def own_ip(listener: socket.socket) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Return the IP address that a socket is bound to."""
    return ipaddress.ip_address(listener.getsockname()[0])


async def connect_to(address: Address, patience: float) -> socket.socket:
    """Try each of the host's addresses for `patience` seconds, and raise the last `OSError`."""
    try:
        found = await anyio.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except ValueError as error:
        raise UsageError(f"{address.host!r:.80} is not a host's name: {error}.") from None
    failure = OSError("it has no address")
    for family, *_, place in sorted(found):
        try:
            with anyio.fail_after(patience):
                return await _connect(socket.socket(family), place)
        except OSError as error:
            failure = error
    raise failure


async def _connect(sock: socket.socket, place: tuple[object, ...]) -> socket.socket:
    try:
        sock.setblocking(False)
        try:
            sock.connect(place)
        except BlockingIOError:
            await anyio.wait_writable(sock)
        if number := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(number, os.strerror(number))
        # Called again and again, a free port of this host is at last picked for our own end.
        if sock.getsockname() == sock.getpeername():
            raise ConnectionRefusedError("nothing listens there")
    except BaseException:
        sock.close()
        raise
    return sock
