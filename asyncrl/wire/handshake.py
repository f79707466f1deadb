"""The handshake, in which both ends prove that they hold the token without sending it.

Each proof covers the server's certificate as its maker sees it. So one who stands in between, with
a certificate of their own, can pass on neither. See docs/formats.md.
"""

import hmac
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import anyio
import msgpack

from asyncrl.concurrency import open_tasks
from asyncrl.errors import UsageError, one_line
from asyncrl.wire.addresses import Address, connect_to
from asyncrl.wire.credentials import TOKEN_VARIABLE, Credentials, fingerprint

T = TypeVar("T")

PATIENCE = 10.0
"""Seconds for a whole handshake."""
MAX_PENDING = 512
"""Handshakes under way. One more ends the oldest, so that silent callers can't keep others out."""
_MAX_BYTES, _NONCE = 1 << 10, 32
_TLS_RECORD = b"\x16"
_BREATHER = 0.1
_BOTH_ENDS = "Turn TLS off at both ends, or at neither"


@dataclass(frozen=True)
class Protocol:
    """The name and version of what is spoken once the handshake is over."""

    name: str
    version: int


class Refused(UsageError):
    """One end would not have the other. Trying again won't help."""


async def answer_calls(
    listener: socket.socket,
    protocol: Protocol,
    credentials: Credentials | None,
    on_admitted: Callable[[socket.socket, str], None],
    on_refused: Callable[[str, str], None],
) -> NoReturn:
    """Accept connections, and pass each caller that proves itself to `on_admitted`.

    Both callbacks get the caller's host. With no `credentials`, every caller is admitted.
    """
    pending: dict[anyio.CancelScope, None] = {}

    async def screen(caller: _Peer, host: str, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                if credentials:
                    await _challenge(caller, protocol, credentials)
                return on_admitted(caller.socket, host)
        except Refused as refusal:
            on_refused(host, str(refusal))
        except ssl.SSLError as error:
            if not isinstance(error, ssl.SSLEOFError):
                on_refused(host, f"TLS failed: {error.reason}")
        except OSError:
            pass
        finally:
            pending.pop(scope, None)
        return caller.socket.close()

    async with open_tasks() as tasks:
        while True:
            await anyio.wait_readable(listener)
            try:
                sock, (host, *_) = listener.accept()
                caller = _Peer(sock)
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:  # Out of descriptors. Callers wait in the backlog.
                on_refused("any host", f"no caller can be taken: {error.strerror}")
                _end_oldest(pending)
                await anyio.sleep(_BREATHER)
                continue
            if len(pending) >= MAX_PENDING:
                _end_oldest(pending)
            pending[scope := anyio.CancelScope(deadline=anyio.current_time() + PATIENCE)] = None
            tasks.start_soon(screen, caller, host.removeprefix("::ffff:"), scope)
    raise AssertionError("unreachable")


async def call(address: Address, protocol: Protocol, credentials: Credentials) -> socket.socket:
    """Return a socket to a server that has proved itself. After `OSError`, try again."""
    # A server may go on at once after its proof, and none of that must be read here.
    server = _Peer(await connect_to(address, PATIENCE), read_size=1)
    try:
        with anyio.fail_after(PATIENCE):
            await _respond(server, address, protocol, credentials)
    except BaseException as error:
        server.socket.close()
        if isinstance(error, Refused):
            raise Refused(f"can't join {address}: {error}.") from None
        raise
    return server.socket


def _end_oldest(pending: dict[anyio.CancelScope, None]) -> None:
    if oldest := next(iter(pending), None):
        del pending[oldest]
        oldest.cancel()


async def _challenge(caller: "_Peer", protocol: Protocol, credentials: Credentials) -> None:
    """Run the server's side of the handshake. A refusal is sent to the caller, and raised."""
    try:
        is_tls = await caller.first_byte() == _TLS_RECORD
        if is_tls and credentials.context:
            await caller.start_tls(credentials.context)
        elif is_tls:
            caller.socket.recv(1 << 16)  # Left unread, it would reset the connection.
            raise Refused(f"the caller uses TLS, and the server does not. {_BOTH_ENDS}")
        hello = await caller.receive()
        if credentials.context and not is_tls:
            raise Refused(f"the server uses TLS, and the caller does not. {_BOTH_ENDS}")
        if credentials.takes_plain_token and "protocol" not in hello:
            return _check_plain_token(hello.get("token"), credentials.token)
        if hello.get("protocol") != protocol.name:
            raise Refused(f"the server speaks '{protocol.name}', and the caller does not")
        if (version := hello.get("version")) != protocol.version:
            raise Refused(
                f"the protocols differ: the server has version {protocol.version}, and the caller "
                f"{version!r:.20}. Install the same release of asyncrl on both"
            )
        nonces = _nonce(hello) + (own := secrets.token_bytes(_NONCE))
        prove = partial(_proof, credentials.token, protocol, nonces, credentials.fingerprint)
        await caller.send({"nonce": own})
        if not _holds(await caller.receive(), prove("client")):
            raise Refused(
                f"the token is wrong, or a proxy stands in between. Set {TOKEN_VARIABLE} to the "
                "contents of the server's token file"
            )
        await caller.send({"proof": prove("server")})
    except Refused as refusal:
        with suppress(OSError):
            await caller.send({"error": str(refusal)})
        raise


def _check_plain_token(given: Any, token: str) -> None:
    if not isinstance(given, str):
        raise Refused("the first message must be {'token': ...}, with the server's token as text")
    if not hmac.compare_digest(given.strip().encode(), token.encode(errors="surrogateescape")):
        raise Refused("the token is wrong. Send the contents of the server's token file")


async def _respond(
    server: "_Peer", address: Address, protocol: Protocol, credentials: Credentials
) -> None:
    """Run the caller's side of the handshake."""

    async def ask(**fields: Any) -> dict[str, Any]:
        await server.send(fields)
        if "error" in (answer := await server.receive()):
            raise Refused(one_line(answer["error"]))
        return answer

    seen = b""
    try:
        if credentials.context:
            seen = fingerprint(await server.start_tls(credentials.context, address.host))
    except ssl.SSLCertVerificationError as error:
        raise Refused(f"its certificate is not accepted: {error.verify_message}") from None
    except ssl.SSLError as error:
        if error.reason != "WRONG_VERSION_NUMBER":
            raise
        raise Refused(f"it does not use TLS. Check the port. {_BOTH_ENDS}") from None
    own = secrets.token_bytes(_NONCE)
    nonces = own + _nonce(await ask(protocol=protocol.name, version=protocol.version, nonce=own))
    prove = partial(_proof, credentials.token, protocol, nonces, seen)
    if not _holds(await ask(proof=prove("client")), prove("server")):
        raise Refused("the server does not hold the token. Check the address")


def _nonce(message: dict[str, Any]) -> bytes:
    if not (isinstance(nonce := message.get("nonce"), bytes) and len(nonce) == _NONCE):
        raise Refused(f"the handshake lacks a nonce of {_NONCE} bytes")
    return nonce


def _proof(token: str, protocol: Protocol, nonces: bytes, certificate: bytes, side: str) -> bytes:
    text = f"{protocol.name} {side}".encode() + nonces + certificate
    return hmac.digest(token.encode(errors="surrogateescape"), text, "sha256")


def _holds(message: dict[str, Any], proof: bytes) -> bool:
    return isinstance(given := message.get("proof"), bytes) and hmac.compare_digest(given, proof)


class _Peer:
    """The other end of a handshake, and the socket to it.

    A caller waits for its turn, so a server reads nothing here that follows the handshake.
    """

    def __init__(self, sock: socket.socket, read_size: int = _MAX_BYTES) -> None:
        self._read_size = read_size
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock

    async def first_byte(self) -> bytes:
        return await self._patiently(partial(self.socket.recv, 1, socket.MSG_PEEK))

    async def start_tls(self, context: ssl.SSLContext, server: str | None = None) -> bytes:
        """Return the peer's certificate. A caller names the `server`."""
        self.socket = sock = context.wrap_socket(
            self.socket, server is None, do_handshake_on_connect=False, server_hostname=server
        )
        await self._patiently(sock.do_handshake)
        return sock.getpeercert(binary_form=True) or b""

    async def send(self, message: dict[str, Any]) -> None:
        self.socket.sendall(msgpack.packb(message))  # A new socket has room for this much.

    async def receive(self) -> dict[str, Any]:
        unpacker, size = msgpack.Unpacker(max_buffer_size=_MAX_BYTES), 0
        try:
            while True:
                if not (data := await self._patiently(partial(self.socket.recv, self._read_size))):
                    raise ConnectionResetError("the peer hung up")
                if (size := size + len(data)) > _MAX_BYTES:
                    break
                unpacker.feed(data)
                for message in unpacker:
                    if isinstance(message, dict) and unpacker.tell() == size:
                        return message
                    raise ValueError
        except (ValueError, TypeError, msgpack.UnpackException):
            pass
        raise Refused("what was sent is not asyncrl's handshake. Check the address")

    async def _patiently(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except (BlockingIOError, ssl.SSLWantReadError):
                await anyio.wait_readable(self.socket)
            except ssl.SSLWantWriteError:
                await anyio.wait_writable(self.socket)
