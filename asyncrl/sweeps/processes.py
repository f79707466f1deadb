"""Start one of several runs in a process on this host, with its own share of the CPUs."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import anyio

from asyncrl.actors import Actor, open_fork_server
from asyncrl.actors.platform import LINUX, confine_to
from asyncrl.config.layers import Layer
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.storage.folder import is_live
from asyncrl.training.train import retry_with_process_per_env, start_run

log = logging.getLogger("asyncrl")

POLL = 0.5  # Seconds between looks at a run's folder.
GRACE = 60.0  # Seconds that a run gets to save, once it is told to stop.
_USUAL_WAIT = 10.0  # Seconds in which a run ends whose parent has just been killed.


@dataclass(frozen=True)
class CpuShare:
    """The CPUs of one run: how many it may keep busy, and to which it is confined, if to any."""

    count: int
    allowed: frozenset[int] | None = None


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """All that a process needs to train or resume one run."""

    layers: Sequence[Layer]
    folder: Path
    recipe: EnvRecipe
    share: CpuShare


class RunProcess(Protocol):
    """The process of a run that is under way."""

    @property
    def pid(self) -> int | None:
        """What the run writes in its status. It is None until the process exists."""

    async def wait(self) -> None:
        """Wait for its end. Raise `UsageError`, `RunFailed` or `ProcessDied` if it has failed."""


Starter = Callable[[RunRequest], AbstractAsyncContextManager[RunProcess]]
"""Starts a run, which saves and stops when the block ends."""


@asynccontextmanager
async def open_local_starter() -> AsyncIterator[Starter]:
    """Yield a starter of runs on this host."""

    @asynccontextmanager
    async def start(request: RunRequest) -> AsyncIterator[RunProcess]:
        await _wait_until_unused(request.folder)
        work = partial(_train_in_child, request)
        async with forks.open_process(work, Actor(request.folder.name), grace=GRACE) as process:
            yield process

    # Torch's import would cost each run seconds. On macOS, a fork may abort after it.
    preload = [__name__, "asyncrl.algorithms.ppo"] if LINUX else [__name__]
    async with open_fork_server(preload) as forks:
        yield start


async def _wait_until_unused(folder: Path) -> None:
    """Wait for any earlier run in the folder to end. That it is there is no fault of this one."""
    with anyio.move_on_after(_USUAL_WAIT):
        while is_live(folder):
            await anyio.sleep(POLL)
    if is_live(folder):
        log.warning("waiting for %s, which another process is using", folder)
    while is_live(folder):
        await anyio.sleep(POLL)


async def _train_in_child(request: RunRequest, actor: Actor) -> None:
    async def train(given: Sequence[Layer]) -> None:
        async with start_run(given) as run:
            await run.wait()

    confine_to(request.share.allowed, request.share.count)
    logging.getLogger("asyncrl").setLevel(logging.WARNING)
    request.recipe.register()
    own = Layer("the run's folder", {"dir": request.folder, "launcher": None})
    await retry_with_process_per_env(train, [*request.layers, own])
