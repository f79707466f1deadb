"""Find runs in folders, read their metrics, and sort them into experiments.

Runs that differ only in their seeds, or in settings that don't change what is learned, are one
experiment. `plot` and `compare` both begin here.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncrl.config.layers import flatten
from asyncrl.config.sources import read_config
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, suggest
from asyncrl.stats.metrics import EVAL
from asyncrl.storage.layout import CONFIG, METRICS, PREVIOUS

_SEARCH_DEPTH = 5  # How many folders down runs are looked for. A sweep's are three below it.
# These settings and sections don't change what a run learns.
_INCIDENTAL = {
    "cluster",
    "eval",
    "eval_envs",
    "every",
    "keep_checkpoints",
    "launcher",
    "learner",
    "listen",
    "monitor",
    "record",
    "report",
    "seed",
    "sinks",
    "statistics",
    "stop",
    "version",
    "workers",
}


class Series(NamedTuple):
    """One metric of one run, in the order of x."""

    x: Array
    y: Array


@dataclass(frozen=True, kw_only=True)
class History:
    """What was read from one run's folder."""

    folder: Path
    name: str
    """Its path, from the folder that holds all of the runs that were read."""
    config: dict[str, Any]
    """All of its settings, by dotted name."""
    series: dict[str, Series]
    """By name, those of the wanted metrics that it has."""
    metric_names: set[str]
    """Every metric for which it has a number."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The runs that are repeats of each other."""

    name: str
    """The folder that holds its runs and no others; or else its first run, as in `a/0 +2`."""
    settings: dict[str, Any]
    """By dotted name, and only those that tell one experiment from another."""
    runs: list[History]

    @property
    def env(self) -> str:
        return short_name(self.settings.get("env"))


def read_experiments(
    folders: Sequence[str | Path], metrics: Sequence[str], x: str
) -> list[Experiment]:
    """Read `metrics` against `x` from the runs in `folders`. Each is a run's, or holds runs."""
    if not folders:
        raise UsageError("no folder was given. Give runs' folders, or folders of them.")
    found: list[Path] = []
    for folder in folders:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(
                f"a folder should be a path, not a {type(folder).__name__}. Give each as an "
                "argument of its own; a Result has its folder as `dir`."
            )
        found += [run.resolve() for run in _find_runs(Path(folder).expanduser())]
    root = Path(os.path.commonpath(found))
    if root in found:
        root = root.parent
    histories = [_read_run(folder, root, metrics, x) for folder in dict.fromkeys(found)]

    repeats: dict[str, list[History]] = {}
    for history in histories:
        repeats.setdefault(repr(sorted(_essential(history).items())), []).append(history)
    return [
        Experiment(name=_name(runs, histories), settings=_essential(runs[0]), runs=runs)
        for runs in repeats.values()
    ]


def check_metric_names(experiments: Sequence[Experiment], wanted: Sequence[str]) -> None:
    """Raise `UsageError` for a metric that none of the runs has."""
    names = {name for each in experiments for run in each.runs for name in run.metric_names}
    for name in wanted:
        if name not in names:
            hint = suggest(name, names)
            raise UsageError(f"no row of these runs has a value for '{name}'. {hint}")


def short_name(name: object) -> str:
    """Drop the module or file from a name such as `package.module:Name`."""
    return str(name).rpartition(":")[2]


def _find_runs(folder: Path) -> list[Path]:
    runs = list(_runs_within(folder, _SEARCH_DEPTH))
    if not runs:
        raise UsageError(f"{folder} holds no run. Give a run's folder, or a folder of them.")
    return runs


def _runs_within(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the runs at or below `folder`, without the earlier runs that a run keeps."""
    with suppress(OSError):  # It is a file, or it is not ours to read.
        is_run = (folder / METRICS).is_file() and (folder / CONFIG).is_file()
        if is_run:
            yield folder
        skipped = (".", PREVIOUS) if is_run else "."
        for child in sorted(folder.iterdir()) if depth else ():
            if child.is_dir() and not child.name.startswith(skipped):
                yield from _runs_within(child, depth - 1)


def _read_run(folder: Path, root: Path, metrics: Sequence[str], x: str) -> History:
    config = dict(flatten(read_config(folder / CONFIG).nested()))
    # An evaluation's score is repeated in later rows, but belongs where its weights were taken.
    moves_scores = x == "env_steps" and config.get("eval.every_steps")
    names: set[str] = set()
    points: dict[str, set[tuple[float, float]]] = {}
    for row in _read_rows(folder / METRICS):
        names.update(row)
        if x not in row:
            continue
        for metric in row.keys() & metrics:
            position = row[x]
            if moves_scores and metric.startswith(EVAL):
                position = row.get(EVAL + x, position)
            points.setdefault(metric, set()).add((position, row[metric]))
    return History(
        folder=folder,
        name=str(folder.relative_to(root)),
        config=config,
        series={metric: Series(*np.array(sorted(own), float).T) for metric, own in points.items()},
        metric_names=names,
    )


def _read_rows(file: Path) -> Iterator[dict[str, float]]:
    """Yield the finite numbers in each row of a metrics file."""
    with file.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:  # A live run's last line may be half written.
                continue
            if isinstance(row, dict):
                yield {
                    name: value
                    for name, value in row.items()
                    if isinstance(value, int | float) and math.isfinite(value)
                }


def _essential(run: History) -> dict[str, Any]:
    """Return the settings that bear on what a run learns."""
    return {k: v for k, v in run.config.items() if k.partition(".")[0] not in _INCIDENTAL}


def _name(runs: Sequence[History], all_runs: Sequence[History]) -> str:
    if len(runs) == 1:
        return runs[0].name
    if len(runs) == len(all_runs):
        return Path(os.path.commonpath([run.folder for run in runs])).name
    shared = os.path.commonpath([run.name for run in runs])
    within = [run for run in all_runs if Path(run.name).is_relative_to(shared)]
    if len(within) == len(runs):
        return shared
    return f"{runs[0].name} +{len(runs) - 1}"
