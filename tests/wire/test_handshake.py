import random
import socket
import ssl
import stat
from contextlib import ExitStack
from dataclasses import replace

import anyio
import msgpack
import pytest
from anyio.streams.tls import TLSStream

from asyncrl.concurrency import open_tasks
from asyncrl.errors import UsageError
from asyncrl.wire import handshake
from asyncrl.wire.addresses import Address, listen_at
from asyncrl.wire.credentials import (
    Credentials,
    client_credentials,
    own_certificate,
    server_credentials,
    server_token,
)
from asyncrl.wire.handshake import Protocol, Refused, call
from tests.wire.servers import CLIENT, TEST, TOKEN, credentials_in, open_endpoint, open_proxy

pytestmark = pytest.mark.anyio
PLAIN = Credentials(TOKEN)


@pytest.mark.parametrize("listen", ["localhost:0", "[::1]:0"])
async def test_both_ends_prove_themselves_over_tls(tmp_path, listen):
    async with open_endpoint(credentials_in(tmp_path), listen) as endpoint:
        with (
            await call(Address.parse(str(endpoint.address)), TEST, CLIENT) as ours,
            await endpoint.next(),
        ):
            assert ours.version() == "TLSv1.3"


async def test_the_token_is_not_sent_even_without_tls():
    async with open_endpoint(PLAIN) as endpoint, open_proxy(endpoint.address) as proxy:
        with await call(proxy.address, TEST, PLAIN), await endpoint.next():
            assert b"proof" in proxy.seen and TOKEN.encode() not in proxy.seen
    assert TOKEN not in repr(PLAIN)


@pytest.mark.parametrize(
    ("is_tls", "protocol", "client", "complaint"),
    [
        (True, TEST, replace(CLIENT, token="another"), "token is wrong"),
        (False, TEST, Credentials("another"), "token is wrong"),
        (True, Protocol("test", 4), CLIENT, "server has version 3, and the caller 4"),
        (True, Protocol("other", 3), CLIENT, "speaks 'test'"),
        (True, TEST, PLAIN, "Turn TLS off at both ends"),
        (False, TEST, CLIENT, "Turn TLS off at both ends"),
    ],
)
async def test_both_sides_are_told_why(tmp_path, is_tls, protocol, client, complaint):
    async with open_endpoint(credentials_in(tmp_path) if is_tls else PLAIN) as endpoint:
        with pytest.raises(Refused, match=complaint):
            await call(endpoint.address, protocol, client)
        assert complaint in await endpoint.next()


async def test_a_server_without_the_token_is_not_believed():
    """It takes any proof, and sends the caller's own back."""

    async def pretend(listener):
        await anyio.wait_readable(listener)
        async with await anyio.abc.SocketStream.from_socket(listener.accept()[0]) as stream:
            await stream.receive()
            await stream.send(msgpack.packb({"nonce": bytes(32)}))
            await stream.send(await stream.receive())

    with listen_at(Address.parse("0")) as listener:
        async with open_tasks() as tasks:
            tasks.start_soon(pretend, listener)
            with pytest.raises(Refused, match="does not hold the token"):
                await call(Address(*listener.getsockname()), TEST, PLAIN)


async def test_the_token_vouches_for_one_certificate_only(tmp_path):
    """A proxy that ends TLS itself passes on every word faithfully, and still is found out."""

    async def stand_between(listener):
        await anyio.wait_readable(listener)
        raw = await anyio.abc.SocketStream.from_socket(listener.accept()[0])
        loose = {"standard_compatible": False}
        own = credentials_in(tmp_path, name="proxy.pem").context
        async with (
            await TLSStream.wrap(raw, server_side=True, ssl_context=own, **loose) as near,
            await anyio.connect_tcp(
                *endpoint.address, ssl_context=CLIENT.context, tls_standard_compatible=False
            ) as far,
        ):
            for _ in range(2):
                await far.send(await near.receive())
                await near.send(await far.receive())

    with listen_at(Address.parse("0")) as listener:
        async with open_endpoint(credentials_in(tmp_path)) as endpoint, open_tasks() as tasks:
            tasks.start_soon(stand_between, listener)
            with pytest.raises(Refused, match="a proxy stands in between"):
                await call(Address(*listener.getsockname()), TEST, CLIENT)


async def test_ones_own_certificate_works_and_an_authority_can_be_demanded(tmp_path):
    key, certificate = tmp_path / "own.key", tmp_path / "own.crt"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=head -addext"
    names = "subjectAltName=IP:127.0.0.1"
    await anyio.run_process([*request.split(), names, "-keyout", key, "-out", certificate])
    async with open_endpoint(server_credentials(TOKEN, certificate, key)) as endpoint:
        for client in (CLIENT, client_credentials(TOKEN, tls=True, authority=certificate)):
            with await call(endpoint.address, TEST, client) as ours, await endpoint.next():
                shown = ssl.DER_cert_to_PEM_cert(ours.getpeercert(binary_form=True))
                assert shown == certificate.read_text()
        other = own_certificate(tmp_path / "other.pem")
        with pytest.raises(Refused, match="certificate is not accepted"):
            await call(endpoint.address, TEST, client_credentials(TOKEN, tls=True, authority=other))
    with pytest.raises(UsageError, match="its own key"):
        server_credentials(TOKEN, certificate, other)


@pytest.mark.parametrize("is_tls", [True, False])
async def test_garbage_and_silence_cost_only_their_own_connections(tmp_path, monkeypatch, is_tls):
    monkeypatch.setattr(handshake, "MAX_PENDING", 8)
    rng, hello = random.Random(0), {"protocol": "test", "version": 3, "nonce": bytes(32)}
    garbage = [rng.randbytes(rng.choice([1, 9, 5000])) for _ in range(30)]
    garbage += [b"\x16" + rng.randbytes(99), b"GET / HTTP/1.1\r\n\r\n", b"\xdd\xff\xff\xff\xff"]
    garbage += [b"\x91" * 1000, msgpack.packb(hello)[:-5], msgpack.packb(hello | {"nonce": 1})]
    garbage += [msgpack.packb(hello) + msgpack.packb({"proof": proof}) for proof in ("", b"", None)]
    async with open_endpoint(credentials_in(tmp_path) if is_tls else PLAIN) as endpoint:
        with ExitStack() as stack:
            for data in [*[b""] * 10, *garbage]:
                stack.enter_context(socket.create_connection(endpoint.address)).sendall(data)
            with await call(endpoint.address, TEST, CLIENT if is_tls else PLAIN) as ours:
                while isinstance(first := await endpoint.next(), str):
                    pass
                with first:
                    assert first.getpeername() == ours.getsockname()


async def test_a_silent_caller_is_hung_up_on(monkeypatch):
    monkeypatch.setattr(handshake, "PATIENCE", 0.01)
    async with (
        open_endpoint(PLAIN) as endpoint,
        await anyio.connect_tcp(*endpoint.address) as stream,
    ):
        with pytest.raises(anyio.EndOfStream):
            await stream.receive()


def test_a_token_is_made_once_and_privately_unless_one_is_given(tmp_path, monkeypatch):
    token = server_token(path := tmp_path / "token")
    for secret in (path, own_certificate(tmp_path / "certificate.pem")):
        assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    path.write_text(f"\ufeff{token}\r\n")
    assert server_token(path) == token and len(token) == 64
    monkeypatch.setenv("ASYNCRL_TOKEN", f"{TOKEN}\n")
    assert server_token(path) == TOKEN
    monkeypatch.setenv("ASYNCRL_TOKEN", "hunter2")
    with pytest.raises(UsageError, match="could be guessed") as refusal:
        server_token(path)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("text", ["localhost", "70000", "::1", "host:", "host:-1", "[::1]"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(UsageError, match="HOST:PORT"):
        Address.parse(text)
