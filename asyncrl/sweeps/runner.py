"""Train several runs side by side, each in a process with its own share of the CPUs."""

import json
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from asyncrl.actors import ProcessDied
from asyncrl.actors.platform import free_memory, granted_cpus, split_cpus
from asyncrl.cluster import ray_actors
from asyncrl.config import registry
from asyncrl.config.cluster_schema import RaySettings
from asyncrl.config.layers import Layer, SettingLayers, check, merge
from asyncrl.config.resolve import find_env
from asyncrl.config.schema import Settings
from asyncrl.config.specs import TrainingSpec
from asyncrl.config.training import resolve_training
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import RunFailed, UsageError
from asyncrl.stats.metrics import Row
from asyncrl.storage.layout import STATUS
from asyncrl.sweeps.processes import POLL, CpuShare, RunRequest, Starter, open_local_starter
from asyncrl.sweeps.ray_processes import open_ray_starter

_MEMORY_PER_RUN = 1 << 30  # Bytes, by which the usual number of runs at once is limited.
# These would be shared by all the runs, or need a run to be in the user's own process.
_FOR_ONE_RUN = ("listen", "simulators.listen", "restore", "debug", "record.dir")


class Runner:
    """Trains runs that differ in their settings, but have the env of `recipe`.

    At most one run is to use each of `shares` at a time.
    """

    def __init__(self, start: Starter, recipe: EnvRecipe, shares: list[CpuShare]) -> None:
        self.shares = shares
        self.rows: dict[Path, Row | None] = {}
        """The newest metrics of each run that is under way, by its folder."""
        self._start = start
        self._recipe = recipe

    async def train(
        self,
        layers: Sequence[Layer],
        folder: Path,
        share: CpuShare,
        should_stop: Callable[[Row], bool] = lambda row: False,
    ) -> bool:
        """Train or resume one run, until it ends or `should_stop` says so of its newest metrics.

        Return whether it ended by itself. Raise `UsageError` or `RunFailed` if it can't go on.
        """
        request = RunRequest(layers=layers, folder=folder, recipe=self._recipe, share=share)
        self.rows[folder] = None
        try:
            async with self._start(request) as process:
                while True:
                    with anyio.move_on_after(POLL):
                        await process.wait()
                        return True
                    status = read_status(folder)
                    # The status may be an earlier invocation's.
                    if process.pid and status.get("pid") == process.pid:
                        self.rows[folder] = status["metrics"]
                        if should_stop(status["metrics"]):
                            return False
        except ProcessDied as death:
            raise RunFailed(f"its process {death}") from death
        finally:
            del self.rows[folder]


Watcher = Callable[[Runner], Coroutine[Any, Any, None]]
"""Shows a runner's progress, until it is cancelled."""


@asynccontextmanager
async def open_runner(
    spec: TrainingSpec, *, runs: int, ray: RaySettings | None, parallel: int | None = None
) -> AsyncIterator[Runner]:
    """Yield a runner for up to `runs` runs like `spec`, of which `parallel` are to train at once.

    By default there is one for each CPU, as far as the memory allows. With `ray`, there are as many
    as Ray's nodes have room for.
    """
    if ray:
        await ray_actors.connect_to_ray(ray)
        count = min(parallel or ray_actors.count_places(ray) or 1, runs)
        ray_actors.warn_if_short_of_places(ray, count, "runs at once")
        async with open_ray_starter(ray, spec.stored) as start:
            yield Runner(start, spec.recipe, [CpuShare(max(int(ray.cpus), 1))] * count)
        return
    cpus = granted_cpus()
    usual = max(free_memory() // _MEMORY_PER_RUN, 1)
    count = min(parallel or min(cpus, usual), runs)
    shares = [CpuShare(max(cpus // count, 1), allowed) for allowed in split_cpus(count)]
    async with open_local_starter() as start:
        yield Runner(start, spec.recipe, shares)


def ray_for_runs(given: Sequence[Layer], spec: TrainingSpec) -> RaySettings | None:
    """Return what each run needs of Ray, if the settings have Ray place them."""
    launcher = check(Settings, {"launcher": merge(given).get("launcher")}, given).launcher
    return spec.settings.cluster.ray if launcher else None


async def resolve_shared(given: Sequence[Layer]) -> TrainingSpec:
    """Check the settings that several runs are to share, before any of them starts.

    A `launcher` is set aside: it places whole runs, and each has its workers beside it.
    """
    layers = SettingLayers(given=[*given, Layer("one of several runs", {"launcher": None})])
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
