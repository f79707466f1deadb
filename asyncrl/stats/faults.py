"""Describe faults, and log them without flooding the terminal."""

import logging
import traceback
from typing import Self

from asyncrl.actors import ProcessDied, Restart
from asyncrl.safe_text import safe_text
from asyncrl.wire import message

log = logging.getLogger("asyncrl")

_MAX_WHAT = 1 << 10  # Characters.
_MAX_TRACEBACK = 1 << 14
_MAX_KINDS = 256  # Beyond this, the kind that was seen longest ago is forgotten.


@message
class Fault:
    """A report that something went wrong. `who` and `what` read as one sentence.

    However one is made, its text is safe to show, and of bounded length.
    """

    who: str
    what: str
    traceback: str | None = None
    """The exception's traceback, or the stack of a process that hung or crashed."""
    signal: str | None = None
    """The name of the signal that killed the process, if one did."""
    requested: bool = False
    """The env raised `RestartEnv`, which is recorded but not logged."""

    def __post_init__(self) -> None:
        for name, limit in (("who", _MAX_WHAT), ("what", _MAX_WHAT), ("traceback", _MAX_TRACEBACK)):
            text = getattr(self, name)
            if isinstance(text, str):
                object.__setattr__(self, name, _shorten(safe_text(text), limit))

    @classmethod
    def of(cls, who: str, error: BaseException | None) -> Self:
        """Describe how `who` ended: with `error`, or by returning when it should not have."""
        if error is None:
            return cls(who, "ended unasked")
        if isinstance(error, ProcessDied):
            return cls(who, str(error), traceback=error.details or None, signal=error.signal)
        if isinstance(error, Restart):
            reason = str(error)
            what = f"asked for a restart: {reason}" if reason else "asked for a restart"
            return cls(who, what, requested=True)
        what = "raised " + "".join(traceback.format_exception_only(error)).strip()
        return cls(who, what, traceback="".join(traceback.format_exception(error)))

    def __str__(self) -> str:
        return f"{self.who} {self.what}\n{self.traceback or ''}".rstrip()


class FaultLog:
    """Counts faults by kind. Each kind is logged in full once, and then ever more rarely."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add(self, fault: Fault) -> None:
        """Count a fault, and log it if its kind's count has reached a power of two."""
        kind = kind_of(fault)
        count = self._counts.pop(kind, 0) + 1  # Put back below, as the most recent.
        self._counts[kind] = count
        if len(self._counts) > _MAX_KINDS:
            del self._counts[next(iter(self._counts))]
        if fault.requested:
            return
        if count == 1:
            log.warning("%s", fault)
        elif count.bit_count() == 1:
            first_line = fault.what.partition("\n")[0]
            log.warning("%s %s (%d times so far)", fault.who, first_line, count)

    def count(self, kind: str) -> int:
        """Return how many faults of a kind, as `kind_of` gives it, have been seen."""
        return self._counts.get(kind, 0)


def kind_of(fault: Fault) -> str:
    """Return what repeats of a fault have in common.

    Messages often hold values that differ each time, so the frames say what is the same. Of a
    process's stack only the innermost counts, since other threads may be anywhere.
    """
    frames = [line for line in (fault.traceback or "").splitlines() if ' File "' in line]
    if "most recent call first" in (fault.traceback or ""):
        frames = frames[:1]
    summary = fault.what.partition(":")[0]
    return "".join(c for c in summary if not c.isdigit()) + "".join(frames)


def _shorten(text: str, limit: int) -> str:
    """Cut the middle out of text that is over `limit`. Doing so twice changes nothing more."""
    if len(text) <= limit:
        return text
    mark = "\n[...]\n"
    half = (limit - len(mark)) // 2
    return text[:half] + mark + text[-half:]
