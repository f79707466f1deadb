"""Share the parts of a call with helper threads. `engine/helpers.py` describes the protocol."""

from asyncrl.engine.kernels.vectors import Pointer, call_entry, call_lock, integers_at, reader
from asyncrl.engine.layout import HelperSlot, SharedCall, SharedPart

_read_slot = reader(HelperSlot)
_read_call = reader(SharedCall)
_read_part = reader(SharedPart)
_CALL_SIZE = len(SharedCall._fields)
_PART_SIZE = len(SharedPart._fields)
_ENTRY, _ARGUMENTS = map(HelperSlot._fields.index, ("entry", "arguments"))
_WAIT, _TRY = 1, 0


def be_helper(arguments: Pointer) -> None:
    """Do each part that is offered in this `HelperSlot`, until its entry is 0."""
    locks = _read_slot(arguments)
    while True:
        call_lock(locks.acquire, locks.offered, _WAIT)
        slot = _read_slot(arguments)
        if not slot.entry:
            return
        call_entry(slot.entry, slot.arguments)
        call_lock(locks.release, locks.done, 0)


def share_call(arguments: Pointer) -> None:
    """Offer each part to its helper, do the first, and then any that has not been taken."""
    call = _read_call(arguments)
    parts = arguments + _CALL_SIZE
    for number in range(call.parts):
        part = _read_part(parts + number * _PART_SIZE)
        slot = _read_slot(integers_at(part.slot))
        integers_at(part.slot)[_ENTRY] = call.entry
        integers_at(part.slot)[_ARGUMENTS] = part.arguments
        call_lock(slot.release, slot.offered, 0)
    call_entry(call.entry, call.arguments)
    for number in range(call.parts):
        part = _read_part(parts + number * _PART_SIZE)
        slot = _read_slot(integers_at(part.slot))
        if call_lock(slot.acquire, slot.offered, _TRY):
            call_entry(call.entry, part.arguments)
        else:
            call_lock(slot.acquire, slot.done, _WAIT)
