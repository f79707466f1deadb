"""This process's descriptors: its limit on them, and those that no fork of it may hold."""

import os
import resource
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

_AMPLE = 8192  # And under the 10,240 that macOS allows a soft limit to be.


class _File(Protocol):
    def fileno(self) -> int: ...


_private: WeakSet[_File] = WeakSet()


def allow_descriptors(wanted: int = 0) -> int:
    """Raise the soft limit to an ample number, or to `wanted`, as far as allowed. Return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(wanted, _AMPLE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if wanted > soft:
        with suppress(ValueError, OSError):  # The kernel has a lower limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def keep_from_forks(file: _File) -> None:
    """Have any fork of this process let go of `file`, by which others know that it lives."""
    _private.add(file)


def _let_go() -> None:
    """In a new fork, point each private descriptor at the null device."""
    # Replaced, not closed, because the file object will close its number again.
    with open(os.devnull, "rb") as null:  # noqa: PTH123
        for file in _private:
            with suppress(OSError, ValueError):  # It has been closed.
                os.dup2(null.fileno(), file.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_let_go)
