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

POLL = 0.5  # Seconds between looks at a run's folder.
GRACE = 60.0  # Seconds that a run gets to save, once it is told to stop.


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
    lock_timeout: float = 10.0
    """Seconds to wait for the folder, in which a run may be ending whose parent was killed."""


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
        with anyio.move_on_after(request.lock_timeout):
            while is_live(request.folder):
                await anyio.sleep(POLL)
        work = partial(_train_in_child, request)
        async with forks.open_process(work, Actor(request.folder.name), grace=GRACE) as process:
            yield process

    # Torch's import would cost each run seconds. On macOS, a fork may abort after it.
    preload = [__name__, "asyncrl.algorithms.ppo"] if LINUX else [__name__]
    async with open_fork_server(preload) as forks:
        yield start


async def _train_in_child(request: RunRequest, actor: Actor) -> None:
    async def train(given: Sequence[Layer]) -> None:
        async with start_run(given) as run:
            await run.wait()

    confine_to(request.share.allowed, request.share.count)
    logging.getLogger("asyncrl").setLevel(logging.WARNING)
    request.recipe.register()
    own = Layer("the run's folder", {"dir": request.folder, "launcher": None})
    await retry_with_process_per_env(train, [*request.layers, own])
