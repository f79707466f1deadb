"""Lock a folder, on any file system.

`flock` is used where there is one, on an empty file of its own, since on SMB it also bars reading.
Where there is none, as on some Lustre and NFS mounts, the holder keeps touching a lease file.
"""

import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from asyncrl.files import create_file, open_to_append

LEASE_SECONDS = 15.0
"""A lease from another host has lapsed once it has not been touched for this long."""
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_LEASE = ".asyncrl-lease-"
_ATTEMPTS, _PAUSE = 5, 0.02  # `is_locked` holds the lock for an instant.


class Locked(Exception):
    """Another process has the lock."""


@contextmanager
def hold_lock(path: Path) -> Iterator[BinaryIO]:
    """Hold the lock of this name, or raise `Locked`. The end of the process always frees it."""
    with open_to_append(path) as file:
        for attempt in range(_ATTEMPTS):
            time.sleep(_PAUSE if attempt else 0)
            if (is_ours := try_flock(file, fcntl.LOCK_EX)) is not False:
                break
        if is_ours is False:
            raise Locked
        if is_ours:
            yield file
        else:
            with _hold_lease(path.parent):
                yield file


def is_locked(path: Path) -> bool:
    """Say whether some process holds the lock now."""
    try:
        with path.open("rb") as file:
            is_free = try_flock(file, fcntl.LOCK_SH)
    except OSError:
        return False
    if is_free is not None:
        return not is_free
    with suppress(OSError):
        for lease in _leases(path.parent)[-1:]:
            if (is_running := _holder_is_running(lease)) is not None:
                return is_running
            return time.time() - lease.stat().st_mtime < LEASE_SECONDS
    return False


def try_flock(file: BinaryIO, kind: int) -> bool | None:
    """Take a lock without waiting, and say whether that worked. None means there is no `flock`."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # SMB gives the second.
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return None
    return True


@contextmanager
def _hold_lease(folder: Path) -> Iterator[None]:
    """Hold the folder's lease, which replaces `flock`, or raise `Locked`.

    Leases are numbered, so that of two who find the last one lapsed, only one makes the next.
    """
    while older := _leases(folder):
        with suppress(FileNotFoundError):  # It was released meanwhile, so numbers begin again.
            if not _has_lapsed(older[-1]):
                raise Locked
            break
    lease = folder / f"{_LEASE}{_number(older[-1]) + 1 if older else 1}"
    holder = {"host": _host(), "pid": os.getpid(), "began": psutil.Process().create_time()}
    try:
        create_file(lease, json.dumps(holder).encode())
    except FileExistsError:
        raise Locked from None
    for lapsed in older:
        lapsed.unlink(missing_ok=True)
    released = threading.Event()
    threading.Thread(target=_renew, args=[lease, released], name="lease", daemon=True).start()
    try:
        yield
    finally:
        released.set()
        lease.unlink(missing_ok=True)


def _renew(lease: Path, released: threading.Event) -> None:
    while not released.wait(LEASE_SECONDS / 15):
        with suppress(OSError):
            os.utime(lease)


def _has_lapsed(lease: Path) -> bool:
    """Say whether a lease's holder has gone.

    Hosts' clocks differ, so a lease from another is watched for a change.
    """
    if (is_running := _holder_is_running(lease)) is not None:
        return not is_running
    touched_at, deadline = _touched_at(lease), time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(LEASE_SECONDS / 30)
        if _touched_at(lease) != touched_at:
            return False
    return True


def _touched_at(lease: Path) -> int:
    with lease.open("rb") as file:  # NFS asks its server again when a file is opened.
        return os.fstat(file.fileno()).st_mtime_ns


def _holder_is_running(lease: Path) -> bool | None:
    """Say whether the process that holds a lease is alive; None if this host can't tell."""
    try:
        holder = json.loads(lease.read_bytes())
        if holder["host"] != _host():
            return None
        process = psutil.Process(holder["pid"])
        is_same = abs(process.create_time() - holder["began"]) < LEASE_SECONDS
        return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except (OSError, ValueError, LookupError, TypeError, psutil.Error):
        return None


def _host() -> str:
    """Name the set of processes that we can see. Containers may share a host's name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _leases(folder: Path) -> list[Path]:
    found = [path for path in folder.glob(f"{_LEASE}*") if path.name[len(_LEASE) :].isdecimal()]
    return sorted(found, key=_number)


def _number(lease: Path) -> int:
    return int(lease.name[len(_LEASE) :])
