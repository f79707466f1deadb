"""Pass a child process's `logging` records to the handlers that its parent has set up."""

import logging
import sys
from collections import deque
from contextlib import suppress
from typing import Any

from asyncrl.concurrency import Bell, loop_scheduler
from asyncrl.wire import Link, LinkBroken, message

MAX_UNSENT = 10_000
"""Records that may wait in a child. Beyond that, the oldest are dropped."""
_PLAIN = (type(None), bool, int, float, str)


@message
class Logged:
    """The plain attributes of a `LogRecord`, with its message and any traceback as text."""

    attributes: dict[str, Any]
    handled_by: list[str]
    """The loggers that had handlers in the child too, as when a module adds one on import."""


def parents_levels() -> dict[str, int] | None:
    """Return each logger's level, or None if the program has set up no handler of its own."""
    known = logging.root.manager.loggerDict.values()
    loggers = [logging.root, *(each for each in list(known) if isinstance(each, logging.Logger))]
    # Libraries give their own loggers handlers as they are imported, and will in the child too.
    if not any(each.handlers and not _is_a_librarys(each) for each in loggers):
        return None
    return {_name(logger): logger.level for logger in loggers if logger.level}


def handle(logged: Logged) -> None:
    """Give a child's record to this process's handlers."""
    record = logging.makeLogRecord(logged.attributes)
    for logger in _chain(logging.getLogger(record.name)):
        for handler in () if _name(logger) in logged.handled_by else logger.handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


class Relay(logging.Handler):
    """The root handler of a child. Any thread may log, and `run` sends from the event loop."""

    def __init__(self, levels: dict[str, int]) -> None:
        super().__init__()
        self._unsent: deque[Logged] = deque(maxlen=MAX_UNSENT)
        self._bell = Bell()
        self._call_soon = loop_scheduler()
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        logging.root.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        """Queue a record for the parent, as plain data."""
        try:
            self.format(record)  # Which fills in `message` and `exc_text`.
        except Exception:
            self.handleError(record)
            return
        attributes = {k: v for k, v in vars(record).items() if type(v) in _PLAIN}
        attributes |= {"msg": record.message, "args": None}
        chain = _chain(logging.getLogger(record.name))
        handled_by = [_name(each) for each in chain if set(each.handlers) - {self}]
        self._unsent.append(Logged(attributes, handled_by))
        self._call_soon(self._bell.ring)

    async def run(self, link: Link) -> None:
        """Send records to the parent as they come, until the link breaks."""
        with suppress(LinkBroken):
            while True:
                await self._bell.until(lambda: self._unsent)
                await self.send_all(link)

    async def send_all(self, link: Link) -> None:
        """Send the records that are waiting."""
        while self._unsent:
            await link.send(self._unsent.popleft())


def _is_a_librarys(logger: logging.Logger) -> bool:
    package = logger.name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "asyncrl" or file.startswith((sys.prefix, sys.base_prefix))


def _chain(logger: logging.Logger | None) -> list[logging.Logger]:
    """Return a logger, and those that its records propagate to."""
    chain = []
    while logger:
        chain.append(logger)
        logger = logger.parent if logger.propagate else None
    return chain


def _name(logger: logging.Logger) -> str:
    return "" if logger is logging.root else logger.name
