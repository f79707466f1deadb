"""Pass metrics and reports to a user's sink, which can't hold up or end the training."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from operator import methodcaller
from pathlib import Path
from typing import Any

import anyio

from asyncrl.concurrency import Bell, OwnThread
from asyncrl.config.registry import Component
from asyncrl.stats.faults import Fault

log = logging.getLogger("asyncrl")

MAX_WAITING_ROWS = 1 << 16
MAX_WAITING_REPORTS = 256
_HURRY = 5.0  # Seconds for all that is still waiting, when the run is interrupted.
_WORTH_SAYING = 2.0


class Sink:
    """`factory` makes it from the run's folder. It has `write(values)`, and maybe `close()`.

    After the run, it has as long as it likes to start, and `patience` seconds for each other call.
    """

    def __init__(
        self, factory: Component, folder: Path, on_fault: Callable[[Fault], None], patience: float
    ) -> None:
        self._factory = factory
        self._who = f"the sink {factory.name}"
        self._folder = folder
        self._on_fault = on_fault
        self._patience = patience
        # Rows and reports, each with its place among them all.
        self._rows: deque[tuple[int, Mapping[str, Any]]] = deque(maxlen=MAX_WAITING_ROWS)
        self._reports: deque[tuple[int, Mapping[str, Any]]] = deque(maxlen=MAX_WAITING_REPORTS)
        self._count = 0
        self._has_started = self._is_closing = False
        self._last_moment = math.inf
        self._scope = anyio.CancelScope()
        self._thread = OwnThread()
        self._bell = Bell()
        self._done = anyio.Event()

    def write(self, values: Mapping[str, Any], *, is_report: bool = False) -> None:
        waiting = self._reports if is_report else self._rows
        if len(waiting) == waiting.maxlen:
            self._on_fault(Fault(self._who, "is too slow, so the oldest metrics were dropped"))
        self._count += 1
        waiting.append((self._count, values))
        self._bell.ring()

    async def close(self) -> None:
        """Wait until all that was written has been passed on, and the sink has been closed."""
        self._is_closing = True
        self._renew_deadline()
        self._bell.ring()
        with anyio.move_on_after(_WORTH_SAYING):
            await self._done.wait()
        if not self._done.is_set():
            log.warning("the run has ended. Waiting for %s to take its metrics.", self._who)
            await self._done.wait()

    def hurry(self) -> None:
        """Give it only a few seconds more."""
        self._last_moment = min(self._last_moment, anyio.current_time() + _HURRY)
        self._scope.deadline = min(self._scope.deadline, self._last_moment)

    async def run(self) -> None:
        """Write until `close`. Nothing is built until there is something to write."""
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
        sink = await self._call(self._factory.value, self._folder)
        self._has_started = True
        while await self._has_more():
            oldest = min(filter(None, (self._rows, self._reports)), key=lambda own: own[0][0])
            _, values = oldest.popleft()
            if sink is not None:
                await self._call(methodcaller("write", dict(values)), sink)
        if hasattr(sink, "close"):
            await self._call(sink.close)

    async def _has_more(self) -> bool:
        await self._bell.until(lambda: self._rows or self._reports or self._is_closing)
        return bool(self._rows or self._reports)

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._renew_deadline()
        try:
            return await self._thread.call(function, *arguments)
        except Exception as error:
            self._on_fault(Fault.of(self._who, error))

    def _renew_deadline(self) -> None:
        if self._is_closing and self._has_started:
            self._scope.deadline = min(anyio.current_time() + self._patience, self._last_moment)
