"""The socket that simulators call, and the files in `simulators/` that say where and how."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from asyncrl.actors import Inherited
from asyncrl.cluster.endpoint import keep_credentials, open_listener, publish
from asyncrl.config.simulator_schema import SimulatorSettings
from asyncrl.errors import UsageError
from asyncrl.storage.layout import CERTIFICATE, SIMULATORS, TOKEN, refuse_link
from asyncrl.wire.addresses import Address, own_ip
from asyncrl.wire.credentials import Credentials, server_credentials


@dataclass(frozen=True, kw_only=True)
class Listener:
    """A listening socket and its credentials, in a form that a child process can be given."""

    file: Inherited
    address: Address
    folder: Path
    token: str | None = field(repr=False)
    certificate: Path | None
    """None for no TLS."""
    key: Path | None
    is_loopback: bool

    def socket(self) -> socket.socket:
        """Return a socket of the caller's own, which it is to close."""
        own = socket.socket(fileno=socket.dup(self.file.descriptor))
        own.setblocking(False)
        return own

    def credentials(self) -> Credentials | None:
        if self.token is None:
            return None
        if self.certificate:
            return server_credentials(self.token, self.certificate, self.key)
        return Credentials(self.token, takes_plain_token=self.is_loopback)


@contextmanager
def listen_for_simulators(
    settings: SimulatorSettings, run: Path, *, publishes: bool = True
) -> Iterator[Listener]:
    """Listen, with the port and the credentials that the run had before, if it can.

    Unless it `publishes`, the files that say where to call stay as they are.
    """
    assert settings.listen is not None
    folder = run / SIMULATORS
    refuse_link(folder)
    try:
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise UsageError(f"can't make {folder}: {error.strerror}. Make room for it.") from None
    with open_listener(settings.listen, settings.advertise, folder) as (listening, address):
        is_loopback = own_ip(listening).is_loopback
        tls = settings.uses_tls(is_loopback=is_loopback)
        credentials = keep_credentials(folder, settings, tls=tls) if settings.token else None
        if publishes:
            if credentials is None:  # Clients would send an earlier one.
                (folder / TOKEN).unlink(missing_ok=True)
            publish(folder, address, credentials)
        yield Listener(
            file=Inherited(listening.fileno()),
            address=address,
            folder=folder,
            token=credentials.token if credentials else None,
            certificate=(settings.certificate or folder / CERTIFICATE).expanduser()
            if tls
            else None,
            key=settings.key,
            is_loopback=is_loopback,
        )
