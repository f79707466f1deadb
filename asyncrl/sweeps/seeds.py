"""`asyncrl train --seeds`: train one experiment on several seeds, side by side."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import anyio

from asyncrl.concurrency import open_tasks
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.errors import RunFailed, UsageError
from asyncrl.sweeps.processes import CpuShare
from asyncrl.sweeps.runner import Watcher, open_runner, ray_for_runs, read_status, resolve_shared
from asyncrl.training.progress import describe_row

log = logging.getLogger("asyncrl")

MAX_SEEDS = 1000
_PART = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def read_seeds(text: str) -> list[int]:
    """Return the seeds that text such as `0-4` or `1,2,10-12` lists."""
    seeds: list[int] = []
    for part in text.split(","):
        found = _PART.fullmatch(part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise UsageError(f"--seeds can't be '{text}'. Give a range or a list: 0-4, or 1,2,7.")
        if len(seeds) + len(span) > MAX_SEEDS:
            raise UsageError(f"--seeds lists over {MAX_SEEDS:,} seeds. Give fewer.")
        seeds += span
    return list(dict.fromkeys(seeds))


def folder_of(experiment: Path, seed: int) -> Path:
    """Return the folder of an experiment's run on one seed."""
    return experiment / f"seed-{seed}"


async def train_seeds(given: Sequence[Layer], seeds: Sequence[int], watch: Watcher) -> Path | None:
    """Train or resume a run for each seed, in a subfolder of `dir`, and return that folder.

    `watch` runs meanwhile. A run that fails doesn't stop the others, but is raised at the end.
    It returns None if `time_limit` comes first.
    """
    began = anyio.current_time()
    spec = await resolve_shared(given)
    experiment = spec.settings.dir
    if experiment is None:
        raise UsageError("--seeds needs a folder to put its runs in. Give --dir.")
    if SettingLayers(given=given).value("seed") is not None:
        log.warning("the setting seed is set aside for --seeds")
    if not spec.settings.limits:
        raise UsageError("each seed's run must end by itself. Give a rule, as in --stop steps=1e6.")
    experiment = experiment.expanduser().absolute()
    waiting = iter(seeds)
    errors: dict[int, UsageError | RunFailed] = {}

    async def work(share: CpuShare) -> None:
        for seed in waiting:
            folder = folder_of(experiment, seed)
            own = Layer("--seeds", {"seed": seed, "time_limit": None})
            try:
                await runner.train([*given, own], folder, share)
            except (UsageError, RunFailed) as error:
                errors[seed] = error
                log.warning("seed %d failed: %s", seed, error)
            else:
                log.info("seed %d: %s", seed, describe_row(read_status(folder)["metrics"]))

    ray = ray_for_runs(given, spec)
    async with open_runner(spec, runs=len(seeds), ray=ray) as runner, open_tasks() as helpers:
        log.info("%d seeds, %d at a time, in %s", len(seeds), len(runner.shares), experiment)
        helpers.start_soon(watch, runner)
        async with open_tasks() as tasks:
            tasks.cancel_scope.deadline = began + (spec.settings.time_limit or math.inf)
            for share in runner.shares:
                tasks.start_soon(work, share)
        helpers.cancel_scope.cancel()
    if errors:
        is_usage = all(isinstance(error, UsageError) for error in errors.values())
        failed = ", ".join(map(str, sorted(errors)))
        raise (UsageError if is_usage else RunFailed)(f"these seeds failed: {failed}. See above.")
    return None if tasks.cancel_scope.cancel_called else experiment
