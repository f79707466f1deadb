"""Make a call into an env, whether it blocks, is awaited, or runs in a thread.

Whichever it is, the worker's vitals show it, so that a deadline can be enforced from outside.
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
from asyncrl.envs.heartbeat import CALLS, IDLE, Heartbeat
from asyncrl.envs.spec import EnvGroupSpec

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Hung(Exception):
    """A call outlasted its deadline. The text completes the sentence "env 3 ..."."""


class Blocking:
    """A block in which envs have the worker to themselves.

    It hides our event loop from them, since they may well call `asyncio.run` themselves.
    """

    def __init__(
        self, heartbeat: Heartbeat, slot: int, kind: int, *, hide_loop: bool = True
    ) -> None:
        self._heartbeat = heartbeat
        self._loop = asyncio._get_running_loop()
        if hide_loop:
            asyncio._set_running_loop(None)
        head = heartbeat.head
        head[0], head[1], head[2] = monotonic(), slot, kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._heartbeat.rest()
        asyncio._set_running_loop(self._loop)
        if isinstance(error, SystemExit | asyncio.CancelledError):
            raise as_fault(error)


class Caller:
    """Calls one incarnation of an env. `wrap` is applied to each stretch that a coroutine runs."""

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
        """Return `function(*arguments)`, awaited if need be."""
        CURRENT.set(self._context)
        if self._thread:
            # Only the death of its process ends a thread. Without one, it is left behind.
            result = self._thread.run(function, arguments)
            result = await self._wait(kind, result, give_up=not self._context.worker)
        else:
            with Blocking(self._heartbeat, self._slot, kind, hide_loop=not self.shares_loop):
                result = function(*arguments)
        if inspect.isawaitable(result):
            result = await self._wait(kind, self._watch(kind, result), give_up=True)
        return result

    def close(self) -> None:
        if self._thread:
            self._thread.close()

    async def _wait(self, kind: int, result: Awaitable[Any], *, give_up: bool) -> Any:
        name, heartbeat, where = CALLS[kind], self._heartbeat, None
        limit = self._timeouts[name]
        # One that we cancel gets a while to unwind, before its process is killed.
        heartbeat.due[self._slot] = (
            monotonic() + limit + (self._timeouts["close"] if give_up else 0)
        )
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
    def _watch(self, kind: int, result: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await `result`, showing each stretch that it runs for, as it may block or crash."""
        steps: Any = result if inspect.isgenerator(result) else result.__await__()
        head, slot = self._heartbeat.head, self._slot
        resume, value = steps.send, None
        while True:
            head[0], head[1], head[2] = monotonic(), slot, kind
            try:
                request = self._wrap(resume)(value)
            except StopIteration as stop:
                return stop.value
            finally:
                self._heartbeat.rest()
            try:
                resume, value = steps.send, (yield request)
            except BaseException as error:
                resume, value = steps.throw, error


class _Thread:
    """An env's own thread. Many clients and contexts work only in the thread that made them."""

    def __init__(self, context: EnvContext) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._call_soon = loop_scheduler()
        name = f"env {context.index}"
        serve = partial(copy_context().run, self._serve, context)
        threading.Thread(target=serve, name=name, daemon=True).start()

    async def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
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
    """From an env, `sys.exit` or a cancellation of its own is a fault like any other."""
    fault = RuntimeError(f"the env raised {error!r}")
    fault.__cause__ = error
    return fault


def is_own_exit(error: BaseException) -> bool:
    """Say whether a user's code raised this by itself, though it is no `Exception`."""
    if isinstance(error, asyncio.CancelledError):
        return anyio.current_effective_deadline() != -math.inf
    return isinstance(error, SystemExit)
