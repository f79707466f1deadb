"""Train several runs side by side, each in a process with its own share of the CPUs."""

import json
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from asyncrl.actors import Actor, ForkServer, ProcessDied, open_fork_server
from asyncrl.actors.platform import LINUX, confine_to, free_memory, granted_cpus, split_cpus
from asyncrl.config import registry
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.config.resolve import find_env
from asyncrl.config.specs import TrainingSpec
from asyncrl.config.training import resolve_training
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import RunFailed, UsageError
from asyncrl.stats.metrics import Row
from asyncrl.storage.folder import is_live
from asyncrl.storage.layout import STATUS
from asyncrl.training.train import retry_with_process_per_env, start_run

_MEMORY_PER_RUN = 1 << 30  # Bytes, by which the usual number of runs at once is limited.
_POLL = 0.5  # Seconds between looks at a run's status.
_GRACE = 60.0  # Seconds that a run gets to save, once it is told to stop.
_OLD_RUN_TIMEOUT = 10.0  # Seconds for a run to end whose parent has just been killed.
# These would be shared by all the runs, or need a run to be in the user's own process.
_FOR_ONE_RUN = ("listen", "simulators.listen", "launcher", "restore", "debug", "record.dir")


@dataclass(frozen=True)
class CpuShare:
    """The CPUs of one run: how many it may keep busy, and to which it is confined."""

    count: int
    allowed: frozenset[int]


class Runner:
    """Trains runs that differ in their settings, but have the env of `recipe`.

    At most one run is to use each of `shares` at a time.
    """

    def __init__(self, forks: ForkServer, recipe: EnvRecipe, shares: list[CpuShare]) -> None:
        self.shares = shares
        self.rows: dict[Path, Row | None] = {}
        """The newest metrics of each run that is under way, by its folder."""
        self._forks = forks
        self._recipe = recipe

    async def train(
        self,
        layers: Sequence[Layer],
        folder: Path,
        share: CpuShare,
        should_stop: Callable[[Row], bool] = lambda row: False,
    ) -> None:
        """Train or resume one run, until it ends or `should_stop` says so of its newest metrics.

        Raise `UsageError` or `RunFailed` if it can't go on.
        """
        with anyio.move_on_after(_OLD_RUN_TIMEOUT):
            while is_live(folder):
                await anyio.sleep(_POLL)
        layers = [*layers, Layer("the run's folder", {"dir": folder})]
        work = partial(_train_in_child, layers, self._recipe, share)
        self.rows[folder] = None
        try:
            async with self._forks.open_process(work, Actor(folder.name), grace=_GRACE) as process:
                while True:
                    with anyio.move_on_after(_POLL):
                        await process.wait()
                        return
                    status = read_status(folder)
                    if status.get("pid") == process.pid:  # Or it is an earlier invocation's.
                        self.rows[folder] = status["metrics"]
                        if should_stop(status["metrics"]):
                            return
        except ProcessDied as death:
            raise RunFailed(f"its process {death}") from death
        finally:
            del self.rows[folder]


Watcher = Callable[[Runner], Coroutine[Any, Any, None]]
"""Shows a runner's progress, until it is cancelled."""


@asynccontextmanager
async def open_runner(
    spec: TrainingSpec, *, runs: int, parallel: int | None = None
) -> AsyncIterator[Runner]:
    """Yield a runner for up to `runs` runs like `spec`, of which `parallel` are to train at once.

    By default there is one for each CPU, as far as the memory allows.
    """
    cpus = granted_cpus()
    usual = max(free_memory() // _MEMORY_PER_RUN, 1)
    count = min(parallel or min(cpus, usual), runs)
    shares = [CpuShare(max(cpus // count, 1), allowed) for allowed in split_cpus(count)]
    # Torch's import would cost each run seconds. On macOS, a fork may abort after it.
    preload = [__name__, "asyncrl.algorithms.ppo"] if LINUX else [__name__]
    async with open_fork_server(preload) as forks:
        yield Runner(forks, spec.recipe, shares)


async def resolve_shared(given: Sequence[Layer]) -> TrainingSpec:
    """Check the settings that several runs are to share, before any of them starts."""
    layers = SettingLayers(given=given)
    for key in _FOR_ONE_RUN:
        if layers.value(key) not in (None, False):
            raise UsageError(f"{key} is for one run at a time, and here are many. Leave it out.")
    is_offline = layers.value("env") is None and layers.value("replay.demonstrations")
    env = None if is_offline else find_env(layers)
    algorithm = await registry.load_algorithm(layers.value("algo"), stored=False)
    return resolve_training(layers, env, algorithm)


def read_status(folder: Path) -> dict[str, Any]:
    """Return a run's `status.json`, or nothing if it has none yet."""
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / STATUS).read_bytes()))
    return {}


async def _train_in_child(
    layers: Sequence[Layer], recipe: EnvRecipe, share: CpuShare, actor: Actor
) -> None:
    async def train(given: Sequence[Layer]) -> None:
        async with start_run(given) as run:
            await run.wait()

    confine_to(share.allowed, share.count)
    logging.getLogger("asyncrl").setLevel(logging.WARNING)
    recipe.register()
    await retry_with_process_per_env(train, layers)
