"""The socket that a head listens on, and the files by which guests and a resume find it."""

import logging
import os
import re
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from asyncrl.actors.descriptors import keep_from_forks
from asyncrl.config.cluster_schema import ClusterSettings, TlsSettings
from asyncrl.errors import UsageError
from asyncrl.files import replace_file
from asyncrl.storage.layout import ADDRESS, CERTIFICATE, TOKEN
from asyncrl.wire.addresses import Address, listen_at, own_ip
from asyncrl.wire.credentials import (
    TOKEN_VARIABLE,
    Credentials,
    given_token,
    own_certificate,
    server_credentials,
    server_token,
)

log = logging.getLogger("asyncrl")

_ADDRESS = re.compile(rb"\S+:\d{1,5}\n")


@dataclass(frozen=True)
class Endpoint:
    listener: socket.socket
    address: Address
    """The one for guests to call."""
    credentials: Credentials
    settings: ClusterSettings
    folder: Path

    @property
    def invitation(self) -> str:
        """The command that joins. It names the token's file, since the token is never shown."""
        token = f'{TOKEN_VARIABLE}="$(cat {shlex.quote(str(self.folder / TOKEN))})"'
        flags = "" if self.settings.tls else " --no-tls"
        return f"{token} asyncrl join {shlex.quote(str(self.address))}{flags}"


@contextmanager
def open_endpoint(listen: str, settings: ClusterSettings, folder: Path) -> Iterator[Endpoint]:
    """Listen, with the port, token and certificate that `folder` has, if it has them."""
    asked = Address.parse(listen)
    _refuse_foreign_files(folder)
    with _listen(asked, folder / ADDRESS) as listener:
        keep_from_forks(listener)
        host = asked.host
        if settings.advertise or own_ip(listener).is_unspecified:
            host = (settings.advertise or socket.gethostname()).strip("[]")
        address = Address(host, listener.getsockname()[1])
        credentials = keep_credentials(folder, settings, tls=settings.tls)
        try:
            if given_token():
                replace_file(folder / TOKEN, f"{credentials.token}\n".encode(), private=True)
            # Last, because scripts wait for this one.
            replace_file(folder / ADDRESS, f"{address}\n".encode())
        except OSError as error:
            raise UsageError(f"can't write in {folder}: {error.strerror}. Make room.") from None
        yield Endpoint(listener, address, credentials, settings, folder)


def keep_credentials(folder: Path, settings: TlsSettings, *, tls: bool) -> Credentials:
    """Return a server's credentials. Those that were not given are made once, in `folder`."""
    try:
        token = server_token(folder / TOKEN)
        if not tls:
            return Credentials(token)
        certificate = settings.certificate or own_certificate(folder / CERTIFICATE)
    except OSError as error:
        raise UsageError(
            f"can't keep a token and a certificate in {folder}: {error.strerror}. Set "
            f"{TOKEN_VARIABLE} and give a certificate, or make that folder writable."
        ) from None
    return server_credentials(token, certificate, settings.key)


def _refuse_foreign_files(folder: Path) -> None:
    """`address` and `token` are rewritten. Ours are one line each, and come together."""
    address, token = folder / ADDRESS, folder / TOKEN
    has_listened = address.is_file() and _ADDRESS.fullmatch(address.read_bytes()) is not None
    foreign = None if has_listened or not address.exists() else address
    given = given_token()
    if given and token.exists() and token.read_bytes().strip() != os.fsencode(given):
        is_former = has_listened and len(token.read_bytes().splitlines()) == 1
        foreign = foreign if is_former else token
    if foreign:
        raise UsageError(f"listening would overwrite {foreign}, which is not ours. Move it away.")


def _listen(address: Address, before: Path) -> socket.socket:
    if not address.port and before.exists():
        with suppress(UsageError, OSError, UnicodeError):
            return listen_at(address._replace(port=Address.parse(before.read_text()).port))
        log.warning("the port that this run had is taken, so its guests must be started again")
    return listen_at(address)
