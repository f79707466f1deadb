"""Describe faults, and log them without flooding the terminal."""

import logging
import traceback
from typing import Self

from asyncrl.actors import ProcessDied, Restart
from asyncrl.safe_text import safe_text
from asyncrl.wire import message

log = logging.getLogger("asyncrl")

_MAX_WHAT, _MAX_TRACEBACK = 1 << 10, 1 << 14
_MAX_KINDS = 256


@message
class Fault:
    """Something went wrong. `who` and `what` read as one sentence.

    However one is made, its text is safe to show, and of bounded length.
    """

    who: str
    what: str
    traceback: str | None = None
    """Of the exception; or the stack, of a process that hung or crashed."""
    signal: str | None = None
    requested: bool = False
    """The env raised `RestartEnv`, which is recorded but not logged."""

    def __post_init__(self) -> None:
        for name, limit in (("who", _MAX_WHAT), ("what", _MAX_WHAT), ("traceback", _MAX_TRACEBACK)):
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, _shorten(safe_text(text), limit))

    @classmethod
    def of(cls, who: str, error: BaseException | None) -> Self:
        """Describe how `who` ended: with `error`, or by returning when it should not have."""
        if error is None:
            return cls(who, "ended unasked")
        if isinstance(error, ProcessDied):
            return cls(who, str(error), error.details or None, error.signal)
        if isinstance(error, Restart):
            reason = str(error)
            return cls(who, f"asked for a restart{reason and ': '}{reason}", requested=True)
        what = "raised " + "".join(traceback.format_exception_only(error)).strip()
        return cls(who, what, "".join(traceback.format_exception(error)))

    def __str__(self) -> str:
        return f"{self.who} {self.what}\n{self.traceback or ''}".rstrip()


class FaultLog:
    """Counts faults by kind. Each kind is logged in full once, and then ever more rarely."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add(self, fault: Fault) -> None:
        kind = kind_of(fault)
        count = self._counts[kind] = self._counts.pop(kind, 0) + 1
        if len(self._counts) > _MAX_KINDS:
            del self._counts[next(iter(self._counts))]
        if count == 1 and not fault.requested:
            log.warning("%s", fault)
        elif count.bit_count() == 1 and not fault.requested:
            log.warning("%s %s (%d times so far)", fault.who, fault.what.partition("\n")[0], count)

    def count(self, kind: str) -> int:
        return self._counts.get(kind, 0)


def kind_of(fault: Fault) -> str:
    """Return what repeats of a fault have in common.

    Messages often hold values that differ each time, so the frames say what is the same. Of a
    process's stack only the innermost counts, since other threads may be anywhere.
    """
    frames = [line for line in (fault.traceback or "").splitlines() if ' File "' in line]
    if "most recent call first" in (fault.traceback or ""):
        frames = frames[:1]
    head = fault.what.partition(":")[0]
    return "".join(c for c in head if not c.isdigit()) + "".join(frames)


def _shorten(text: str, limit: int) -> str:
    """Shortening twice changes nothing more."""
    if len(text) <= limit:
        return text
    mark = "\n[...]\n"
    half = (limit - len(mark)) // 2
    return text[:half] + mark + text[-half:]
