"""Pass metrics and reports to a user's sink, which can't hold up or end the training."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from asyncrl.concurrency import Bell, OwnThread
from asyncrl.config.registry import Component
from asyncrl.stats.faults import Fault
from asyncrl.stats.tracker import Tracker
from asyncrl.training.tracking import TrackerSink

log = logging.getLogger("asyncrl")

MAX_WAITING_ROWS = 1 << 16
MAX_WAITING_REPORTS = 256
_HURRIED_TIMEOUT = 5.0  # Seconds for all that is still waiting, when the run is interrupted.
_WARN_AFTER = 2.0  # Seconds of waiting for a sink to close, after which the user is told.


class _Waiting(NamedTuple):
    """A row or a report that has yet to be passed on."""

    number: int
    """Its position among all rows and reports, which reach the sink in that order."""
    values: Mapping[str, Any]


class Sink:
    """Queues rows and reports, and passes them to one user's sink in a thread of its own.

    `factory` makes the user's sink from the run's folder. That has `write(values)`, and maybe
    `close()`. After the run, it has as long as it likes to start, and `call_timeout` seconds for
    each other call. What it raises is only reported, to `on_fault`.
    """

    def __init__(
        self,
        factory: Component,
        folder: Path,
        on_fault: Callable[[Fault], None],
        call_timeout: float,
    ) -> None:
        self._factory = factory
        self._who = f"the sink {factory.name}"
        self._folder = folder
        self._on_fault = on_fault
        self._call_timeout = call_timeout
        self._rows: deque[_Waiting] = deque(maxlen=MAX_WAITING_ROWS)
        self._reports: deque[_Waiting] = deque(maxlen=MAX_WAITING_REPORTS)
        self._count = 0
        self._has_started = False
        self._is_closing = False
        self._final_deadline = math.inf
        self._scope = anyio.CancelScope()
        self._thread = OwnThread()
        self._bell = Bell()
        self._done = anyio.Event()

    def write(self, values: Mapping[str, Any], *, is_report: bool = False) -> None:
        """Queue a row or a report, without waiting. A full queue drops its oldest."""
        waiting = self._reports if is_report else self._rows
        if len(waiting) == waiting.maxlen:
            self._on_fault(Fault(self._who, "is too slow, so the oldest metrics were dropped"))
        self._count += 1
        waiting.append(_Waiting(self._count, values))
        self._bell.ring()

    async def close(self) -> None:
        """Wait until all that was written has been passed on, and the sink has been closed."""
        self._is_closing = True
        self._renew_deadline()
        self._bell.ring()
        with anyio.move_on_after(_WARN_AFTER):
            await self._done.wait()
        if not self._done.is_set():
            log.warning("the run has ended. Waiting for %s to take its metrics.", self._who)
            await self._done.wait()

    def hurry(self) -> None:
        """Give the sink only a few seconds more, for all that is still queued."""
        self._final_deadline = min(self._final_deadline, anyio.current_time() + _HURRIED_TIMEOUT)
        self._scope.deadline = min(self._scope.deadline, self._final_deadline)

    async def run(self) -> None:
        """Pass on what is queued, until `close`. The sink is built only once there is something."""
        with self._scope:
            async with self._thread.running(abandon_on_cancel=True):
                await self._pass_on()
        if self._scope.cancelled_caught:
            left = len(self._rows) + len(self._reports)
            self._on_fault(Fault(self._who, f"had not finished, with {left:,} rows to go"))
        self._done.set()

    async def _pass_on(self) -> None:
        if not await self._has_more():
            return
        sink = await self._call(self._build)
        self._has_started = True
        while await self._has_more():
            values = self._take_oldest()
            if sink is not None:  # It is None if it could not be built.
                await self._call(methodcaller("write", dict(values)), sink)
        if hasattr(sink, "close"):
            await self._call(sink.close)

    def _build(self) -> Any:
        factory = self._factory.value
        if isinstance(factory, type) and issubclass(factory, Tracker):
            return TrackerSink(factory, self._folder)
        return factory(self._folder)

    def _take_oldest(self) -> Mapping[str, Any]:
        queues = [queue for queue in (self._rows, self._reports) if queue]
        return min(queues, key=lambda queue: queue[0].number).popleft().values

    async def _has_more(self) -> bool:
        """Wait until something is queued or the sink is to close, and say whether anything is."""
        await self._bell.until(lambda: self._rows or self._reports or self._is_closing)
        return bool(self._rows or self._reports)

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the user's code in the sink's thread. If it raises, report that and return None."""
        self._renew_deadline()
        try:
            return await self._thread.call(function, *arguments)
        except Exception as error:
            self._on_fault(Fault.of(self._who, error))

    def _renew_deadline(self) -> None:
        """Start the timeout of a call anew. There is none until the run has ended."""
        if self._is_closing and self._has_started:
            self._scope.deadline = min(
                anyio.current_time() + self._call_timeout, self._final_deadline
            )
