"""Describe faults, and log them without flooding the terminal."""

import logging
import traceback
from typing import Self

from asyncrl.actors import ProcessDied, Restart
from asyncrl.actors.child import printable
from asyncrl.secret_values import hide_secrets
from asyncrl.wire import message

log = logging.getLogger("asyncrl")

_MAX_WHAT, _MAX_TRACEBACK = 1 << 10, 1 << 14
_MAX_KINDS = 256


@message
class Fault:
    """Something went wrong. `who` and `what` read as one sentence."""

    who: str
    what: str
    traceback: str | None = None
    """Of the exception; or the stack, of a process that hung or crashed."""
    signal: str | None = None
    requested: bool = False
    """The env raised `RestartEnv`, which is recorded but not logged."""

    @classmethod
    def of(cls, who: str, error: BaseException | None) -> Self:
        """Describe how `who` ended: with `error`, or by returning when it should not have."""
        if error is None:
            return cls(who, "ended unasked")
        if isinstance(error, ProcessDied):
            stack = _shorten(error.details, _MAX_TRACEBACK) or None
            return cls(who, _shorten(str(error), _MAX_WHAT), stack, error.signal)
        if isinstance(error, Restart):
            reason = _shorten(str(error), _MAX_WHAT)
            return cls(who, f"asked for a restart{reason and ': '}{reason}", requested=True)
        what = "raised " + "".join(traceback.format_exception_only(error)).strip()
        text = "".join(traceback.format_exception(error))
        return cls(who, _shorten(what, _MAX_WHAT), _shorten(text, _MAX_TRACEBACK))

    def __str__(self) -> str:
        return f"{self.who} {self.what}\n{self.traceback or ''}".rstrip()


class FaultLog:
    """Logs each kind of fault in full once. Repeats are logged as a count, ever more rarely."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add(self, fault: Fault) -> None:
        if fault.requested:
            return
        # Messages often hold values that differ each time, so the frames say what is the same.
        frames = [line for line in (fault.traceback or "").splitlines() if ' File "' in line]
        kind = "".join(c for c in fault.what.partition(":")[0] if not c.isdigit()) + "".join(frames)
        count = self._counts[kind] = self._counts.pop(kind, 0) + 1
        if len(self._counts) > _MAX_KINDS:
            del self._counts[next(iter(self._counts))]
        if count == 1:
            log.warning("%s", fault)
        elif count.bit_count() == 1:
            log.warning("%s %s (%d times so far)", fault.who, fault.what.partition("\n")[0], count)


def _shorten(text: str, limit: int) -> str:
    if len(text := hide_secrets(text)) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return printable(text)
