"""Helper threads, which take parts of a kernel's call without ever holding the GIL.

A helper sleeps on its lock `offered`. Its caller writes a part in their slot, and releases that
lock. Whichever of the two then acquires it does the part, so a helper that gets no CPU delays
nothing. If the helper has taken it, the caller sleeps on `done`.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from asyncrl.engine.layout import HelperSlot, SharedCall, SharedPart
from asyncrl.engine.library import Kernel, Library, address_of, pack_arguments

_ADDRESS = ctypes.c_void_p
_allocate = ctypes.PYFUNCTYPE(_ADDRESS)(("PyThread_allocate_lock", ctypes.pythonapi))
_free, _release = (
    ctypes.PYFUNCTYPE(None, _ADDRESS)((f"PyThread_{verb}_lock", ctypes.pythonapi))
    for verb in ("free", "release")
)
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _ADDRESS, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class Helper:
    """A thread that helps one other. It ends once this object is gone."""

    def __init__(self, library: Library) -> None:
        offered, done = _allocate(), _allocate()
        for lock in (offered, done):
            _acquire(lock, 0)
        acquire, release = (ctypes.cast(x, _ADDRESS).value or 0 for x in (_acquire, _release))
        fields = HelperSlot(acquire, release, offered, done, entry=0, arguments=0)
        slot = (ctypes.c_int64 * len(fields))(*fields)
        self.slot = ctypes.addressof(slot)
        threading.Thread(target=_help, args=(library, slot), name="engine", daemon=True).start()
        weakref.finalize(self, _dismiss, slot).atexit = False


class Sharing:
    """A call of `share_call`, for all the `parts` of a kernel. It keeps what that refers to."""

    def __init__(self, kernel: Kernel, parts: Sequence[bytes], helpers: Sequence[Helper]) -> None:
        self._kept = list(parts), list(helpers)
        numbers = list(SharedCall(kernel.address, address_of(parts[0]), len(parts) - 1))
        for helper, part in zip(helpers, parts[1:], strict=True):
            numbers += SharedPart(helper.slot, address_of(part))
        self.arguments = pack_arguments(numbers)


def _help(library: Library, slot: Any) -> None:
    library.be_helper.call(ctypes.cast(slot, ctypes.c_char_p))
    locks = HelperSlot(*slot)
    for lock in (locks.offered, locks.done):
        _release(lock)
        _free(lock)


def _dismiss(slot: Any) -> None:
    slot[HelperSlot._fields.index("entry")] = 0
    _release(HelperSlot(*slot).offered)
