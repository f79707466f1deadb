"""Small additions to anyio that every layer uses."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

T = TypeVar("T")


class Bell:
    """Wakes the tasks that wait for some shared state to change.

    Tasks of one event loop need no lock around that state, so this is a condition variable
    without one, and `ring` can be called from plain functions.
    """

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def ring(self) -> None:
        """Make every waiting task check its condition again."""
        if self._event is not None:
            self._event.set()
            self._event = None

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. If it already is, return without yielding."""
        while not condition():
            if self._event is None:
                self._event = anyio.Event()
            await self._event.wait()


def loop_scheduler() -> Callable[[Callable[[], object]], None]:
    """Return a function by which any thread or signal handler can have this loop make a call.

    It doesn't wait for the loop, as anyio's own way would. Once the loop has ended it does nothing.
    """
    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "run_sync_soon", None) or loop.call_soon_threadsafe

    def schedule(function: Callable[[], object]) -> None:
        with suppress(RuntimeError):
            call_soon(function)

    return schedule


@asynccontextmanager
async def open_tasks() -> AsyncIterator[TaskGroup]:
    """Open a task group that raises its first error as itself, not inside an ExceptionGroup."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        cancelled = anyio.get_cancelled_exc_class()
        # An interrupt outranks an error, and an error outranks the cancellations it caused.
        first = min(
            _leaves(group), key=lambda e: (isinstance(e, cancelled), isinstance(e, Exception))
        )
    else:
        return
    raise first


@asynccontextmanager
async def shielded(work: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run `work` until the block has ended, so that a cancelled block can still say goodbye."""
    shield = anyio.CancelScope(shield=True)

    async def run() -> None:
        with shield:
            await work()

    async with open_tasks() as tasks:
        tasks.start_soon(run)
        try:
            yield
        finally:
            shield.cancel()


class OwnThread:
    """Makes calls in turn, all in one thread, as users' code with thread-local state needs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any], anyio.Event] | None]
        self._calls = SimpleQueue()

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function` in the thread, after any earlier calls, and return its result."""
        outcome: Future[T] = Future()
        self._calls.put((partial(function, *arguments), outcome, done := anyio.Event()))
        await done.wait()
        return outcome.result()

    @asynccontextmanager
    async def running(self, *, abandon_on_cancel: bool = False) -> AsyncIterator["OwnThread"]:
        """Keep the thread running for the length of the block.

        On the way out, a call under way is waited for, unless it is abandoned.
        """
        run = partial(anyio.to_thread.run_sync, abandon_on_cancel=abandon_on_cancel)
        async with open_tasks() as tasks:
            work = partial(self._work, loop_scheduler())
            tasks.start_soon(partial(run, work, limiter=anyio.CapacityLimiter(1)))
            try:
                yield self
            finally:
                self._calls.put(None)

    def _work(self, schedule: Callable[[Callable[[], object]], None]) -> None:
        """Make the calls. Once abandoned, this may outlive the loop, so it never waits for that."""
        while call := self._calls.get():
            function, outcome, done = call
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)
            schedule(done.set)


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error
