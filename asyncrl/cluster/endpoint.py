"""The socket that a head listens on, and the files by which guests and a resume find it.

Two of those files are secrets: the token, and the certificate with its key. A run's folder may
have been copied from somebody who knows them, so they are used only if this user's asyncrl wrote
them at that very path. A record of that is kept in the state folder, outside every run. `serve`
keeps its own secrets by the same rule, through `keep_credentials`.
"""

import fcntl
import hashlib
import logging
import os
import re
import shlex
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from asyncrl.actors.descriptors import keep_from_forks
from asyncrl.config.cluster_schema import ClusterSettings, TlsSettings
from asyncrl.errors import UsageError
from asyncrl.files import open_draft, replace_file, state_folder, unused_name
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

_recorded_here: set[Path] = set()  # The entries of this process, in case they can't be written.


@dataclass(frozen=True)
class Endpoint:
    """A head's listening socket, with all that a guest needs to join it."""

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
    """Listen for guests, with the port and the credentials that the run had before, if it can."""
    with open_listener(listen, settings.advertise, folder) as (listener, address):
        credentials = keep_credentials(folder, settings, tls=settings.tls)
        publish(folder, address, credentials)
        yield Endpoint(listener, address, credentials, settings, folder)


@contextmanager
def open_listener(
    listen: str, advertise: str | None, folder: Path
) -> Iterator[tuple[socket.socket, Address]]:
    """Yield a socket, and the address to call it by. Port 0 is first the one noted in `folder`."""
    asked = Address.parse(listen)
    _refuse_foreign_files(folder)
    with _listen(asked, folder / ADDRESS) as listener:
        keep_from_forks(listener)
        host = asked.host
        if advertise or own_ip(listener).is_unspecified:
            host = (advertise or socket.gethostname()).strip("[]")
        yield listener, Address(host, listener.getsockname()[1])


def publish(folder: Path, address: Address, credentials: Credentials | None) -> None:
    """Write the files `address` and `token`, by which callers find a listener."""
    try:
        if credentials and given_token():
            replace_file(folder / TOKEN, f"{credentials.token}\n".encode(), private=True)
            _record_as_own(folder / TOKEN, (folder / TOKEN).read_bytes())
        # Last, because scripts wait for this one.
        replace_file(folder / ADDRESS, f"{address}\n".encode())
    except OSError as error:
        raise UsageError(f"can't write in {folder}: {error.strerror}. Make room.") from None


def keep_credentials(folder: Path, settings: TlsSettings, *, tls: bool) -> Credentials:
    """Return a server's credentials. Those that were not given are made once, in `folder`.

    A token or a certificate there that is not this user's own is renamed, and a new one is made.
    `trust` makes no exception: it accepts a run's code, and says nothing of who else has a copy.
    """
    try:
        if not given_token():
            _ensure_own(folder / TOKEN, server_token)
        token = server_token(folder / TOKEN)
        if not tls:
            return Credentials(token)
        if not settings.certificate:
            _ensure_own(folder / CERTIFICATE, own_certificate)
    except OSError as error:
        raise UsageError(
            f"can't keep a token and a certificate in {folder}: {error.strerror}. Set "
            f"{TOKEN_VARIABLE} and give a certificate, or make that folder writable."
        ) from None
    return server_credentials(token, settings.certificate or folder / CERTIFICATE, settings.key)


def can_keep_credentials(folder: Path, settings: TlsSettings, *, tls: bool) -> bool:
    """Say whether `keep_credentials` can use `folder` without touching another user's files."""
    needed = []
    if not given_token():
        needed.append(folder / TOKEN)
    if tls and not settings.certificate:
        needed.append(folder / CERTIFICATE)
    try:
        existing = [path for path in (folder, *needed) if os.path.lexists(path)]
        if any(path.lstat().st_uid != os.geteuid() for path in existing):
            return False
    except OSError:
        return False
    return os.access(folder, os.W_OK) or all(map(_is_own, needed))


def forget_credentials(folder: Path) -> None:
    """Remove the record of the secrets in a temporary folder, which is about to go."""
    for path in (folder / TOKEN, folder / CERTIFICATE):
        with suppress(OSError):
            entry = _record_entry(path, path.read_bytes())
            _recorded_here.discard(entry)
            entry.unlink()


def _ensure_own(path: Path, make: Callable[[Path], object]) -> None:
    """See that `path` holds a secret of this user's own. `make` writes one at an unused path."""
    if _is_own(path):
        return
    with _one_at_a_time(path.parent), open_draft(path.parent) as draft:
        if _is_own(path):  # Another server has made it meanwhile.
            return
        make(draft)
        _record_as_own(path, draft.read_bytes())
        if os.path.lexists(path):
            kept = path.rename(unused_name(path))
            log.warning(
                "%s was not made there by you on this host, so others may know it. It is kept as "
                "%s, and a new one takes its place",
                path,
                kept.name,
            )
        draft.replace(path)


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Wait for any other server that is making a secret in `folder`, and hold up the next."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems can't lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_own(path: Path) -> bool:
    """Say whether the record shows that this user's asyncrl wrote what is at `path`."""
    try:
        if path.is_symlink() or not path.is_file():
            return False
        entry = _record_entry(path, path.read_bytes())
    except OSError:
        return False
    return entry in _recorded_here or os.path.lexists(entry)


def _record_as_own(path: Path, secret: bytes) -> None:
    entry = _record_entry(path, secret)
    _recorded_here.add(entry)
    try:
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        entry.touch()
    except OSError as error:
        log.warning(
            "can't note in %s that %s is yours (%s), so the next start will replace it. To keep "
            "one token, set %s",
            entry.parent,
            path,
            error.strerror,
            TOKEN_VARIABLE,
        )


def _record_entry(path: Path, secret: bytes) -> Path:
    """Return the empty file whose presence says that `secret` at `path` is this user's own.

    The path counts too. Otherwise a guest or a client, who was told one of the user's tokens,
    could hand it back inside another run.
    """
    place = bytes(path.parent.resolve() / path.name)
    return state_folder() / "credentials" / hashlib.sha256(place + b"\0" + secret).hexdigest()


def _refuse_foreign_files(folder: Path) -> None:
    """Raise `UsageError` if listening would overwrite somebody else's `address` or `token`.

    A head's are one line each, and come together. `token` is overwritten only by a given token.
    """
    address = folder / ADDRESS
    token = folder / TOKEN
    has_listened = address.is_file() and _ADDRESS.fullmatch(address.read_bytes()) is not None
    foreign = None
    if address.exists() and not has_listened:
        foreign = address
    given = given_token()
    if given and token.exists() and token.read_bytes().strip() != os.fsencode(given):
        is_former_token = has_listened and len(token.read_bytes().splitlines()) == 1
        if not is_former_token:
            foreign = token
    if foreign:
        raise UsageError(f"listening would overwrite {foreign}, which is not ours. Move it away.")


def _listen(address: Address, address_file: Path) -> socket.socket:
    """Listen at `address`. For port 0, try the port in `address_file` first, where guests wait."""
    if not address.port and address_file.exists():
        with suppress(UsageError, OSError, UnicodeError):
            former_port = Address.parse(address_file.read_text()).port
            return listen_at(address._replace(port=former_port))
        log.warning("the port that this run had is taken, so its callers must be told the new one")
    return listen_at(address)
