"""The async calls as plain functions, for scripts and notebooks that have no use for an event loop.

Each takes the same arguments as its namesake in `asyncrl`, and returns when that would.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial, wraps
from typing import ParamSpec, TypeVar

import anyio
import sniffio
from anyio.from_thread import start_blocking_portal

from asyncrl.importing.convert import import_model as _import_model
from asyncrl.sweeps.sweep import sweep as _sweep
from asyncrl.tools.check_report import check as _check
from asyncrl.tools.evaluate import evaluate as _evaluate
from asyncrl.training.train import train as _train

__all__ = ["check", "evaluate", "import_model", "sweep", "train"]

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def _blocking(function: Callable[Arguments, Awaitable[T]]) -> Callable[Arguments, T]:
    """Return a function that runs `function` to its end. After Ctrl-C, a run still saves."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        work = partial(function, *arguments, **keywords)
        if not _has_event_loop():
            return anyio.run(work)
        with start_blocking_portal() as portal:  # As in a notebook, whose own loop is in the way.
            return portal.call(work)

    return call


def _has_event_loop() -> bool:
    with suppress(RuntimeError):  # A notebook's loop may be running with no task.
        return asyncio.get_running_loop() is not None
    try:
        sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        return False
    return True


check = _blocking(_check)
evaluate = _blocking(_evaluate)
import_model = _blocking(_import_model)
sweep = _blocking(_sweep)
train = _blocking(_train)
