"""Make a call into an env, whether it blocks, is awaited, or runs in a thread.

Whichever it is, the worker's heartbeat shows it, so that a deadline can be enforced from outside.
"""

import asyncio
import inspect
import math
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

import anyio

from asyncrl.concurrency import loop_scheduler
from asyncrl.envs.context import CURRENT, EnvContext
from asyncrl.envs.heartbeat import CALL_KIND, CALL_SINCE, CALL_SLOT, CALLS, IDLE, Heartbeat
from asyncrl.envs.spec import EnvGroupSpec

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
"""A decorator for whatever runs an env's own code."""


class Hung(Exception):
    """A call outlasted its deadline. The text completes the sentence "env 3 ..."."""


class Blocking:
    """A `with` block in which an env blocks the worker, and the heartbeat shows that.

    It hides our event loop from the env, which may well call `asyncio.run` itself.
    """

    def __init__(
        self, heartbeat: Heartbeat, slot: int, kind: int, *, hide_loop: bool = True
    ) -> None:
        self._heartbeat = heartbeat
        self._loop = asyncio._get_running_loop()
        if hide_loop:
            asyncio._set_running_loop(None)
        head = heartbeat.head
        head[CALL_SINCE] = monotonic()
        head[CALL_SLOT] = slot
        head[CALL_KIND] = kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._heartbeat.rest()
        asyncio._set_running_loop(self._loop)
        if isinstance(error, SystemExit | asyncio.CancelledError):
            raise as_fault(error)


class Caller:
    """Makes the calls into one built env, and holds each to its deadline.

    `wrap` is applied to each stretch that a coroutine runs between two waits.
    """

    def __init__(
        self, spec: EnvGroupSpec, context: EnvContext, heartbeat: Heartbeat, wrap: Wrap
    ) -> None:
        self.shares_loop = False
        """Whether the env is written for our event loop, and so may see it."""
        self._timeouts = spec.timeouts
        self._context = context
        self._slot = context.index - spec.indices.start
        self._heartbeat = heartbeat
        self._wrap = wrap
        self._thread = _Thread(context) if spec.threads else None

    async def call(self, kind: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, awaited if need be. `kind` chooses the timeout."""
        CURRENT.set(self._context)
        if self._thread:
            # Only the death of its process ends a thread. In the main process, it is left behind.
            result = self._thread.run(function, arguments)
            result = await self._wait(kind, result, give_up=not self._context.worker)
        else:
            with Blocking(self._heartbeat, self._slot, kind, hide_loop=not self.shares_loop):
                result = function(*arguments)
        if inspect.isawaitable(result):
            result = await self._wait(kind, self._show_stretches(kind, result), give_up=True)
        return result

    def close(self) -> None:
        """Let the env's thread end, if it has one."""
        if self._thread:
            self._thread.close()

    async def _wait(self, kind: int, result: Awaitable[Any], *, give_up: bool) -> Any:
        """Await `result`, with its deadline on the heartbeat.

        With `give_up`, raise `Hung` at the timeout. Without, only the watchdog ends the wait.
        """
        heartbeat = self._heartbeat
        name = CALLS[kind]
        limit = self._timeouts[name]
        where = None
        # A call that we cancel gets a while to unwind, before its process is killed.
        grace = self._timeouts["close"] if give_up else 0
        heartbeat.due[self._slot] = monotonic() + limit + grace
        heartbeat.awaited[self._slot] = kind
        try:
            with anyio.move_on_after(limit if give_up else None):
                try:
                    return await result
                except BaseException as error:
                    where = error.__traceback__
                    if is_own_exit(error):
                        raise as_fault(error) from error
                    raise
        finally:
            heartbeat.awaited[self._slot] = IDLE
        hung = Hung(f"hung in {name} for over {limit:g} s (faults.{name}_timeout)")
        raise hung.with_traceback(where)

    @types.coroutine
    def _show_stretches(self, kind: int, result: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await `result`, and show each stretch that it runs as a call: it may block or crash."""
        steps: Any = result if inspect.isgenerator(result) else result.__await__()
        head = self._heartbeat.head
        slot = self._slot
        resume = steps.send
        value = None
        while True:
            head[CALL_SINCE] = monotonic()
            head[CALL_SLOT] = slot
            head[CALL_KIND] = kind
            try:
                request = self._wrap(resume)(value)
            except StopIteration as stop:
                return stop.value
            finally:
                self._heartbeat.rest()
            try:
                value = yield request
                resume = steps.send
            except BaseException as error:
                value = error
                resume = steps.throw


class _Thread:
    """An env's own thread. Many clients and contexts work only in the thread that made them."""

    def __init__(self, context: EnvContext) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._call_soon = loop_scheduler()
        name = f"env {context.index}"
        serve = partial(copy_context().run, self._serve, context)
        threading.Thread(target=serve, name=name, daemon=True).start()

    async def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Return what `function` does when it is called in this thread."""
        outcome: Future[Any] = Future()
        done = anyio.Event()

        def job() -> None:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error if isinstance(error, Exception) else as_fault(error))
            self._call_soon(done.set)

        self._jobs.put(job)
        await done.wait()
        return outcome.result()

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self, context: EnvContext) -> None:
        CURRENT.set(context)
        while job := self._jobs.get():
            job()
            del job  # Which would keep the env alive.


def as_fault(error: BaseException) -> Exception:
    """Turn an env's `sys.exit`, or a cancellation of its own, into an ordinary exception."""
    fault = RuntimeError(f"the env raised {error!r}")
    fault.__cause__ = error
    return fault


def is_own_exit(error: BaseException) -> bool:
    """Say whether `error` is an exit or a cancellation that a user's code raised by itself."""
    if isinstance(error, asyncio.CancelledError):
        return anyio.current_effective_deadline() != -math.inf
    return isinstance(error, SystemExit)
