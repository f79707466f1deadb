"""Read runs' metrics, and gather the runs that differ only in their seeds."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.config.layers import flatten
from asyncrl.config.sources import read_config
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, suggest
from asyncrl.stats.metrics import EVAL
from asyncrl.storage.layout import CONFIG, METRICS, PREVIOUS

_POINTS, _DEPTH, _NAMED_SETTINGS, _DETAIL = 400, 3, 2, 28
# These don't change what a run learns.
_INCIDENTAL = {
    *(
        "version",
        "seed",
        "stop",
        "every",
        "keep_checkpoints",
        "sinks",
        "eval",
        "eval_envs",
        "report",
    ),
    *("statistics", "monitor", "record", "workers", "learner", "listen", "launcher", "cluster"),
}


@dataclass(frozen=True)
class History:
    folder: Path
    settings: dict[str, Any]
    """By dotted name, and only those that tell one experiment from another."""
    series: dict[str, Array]
    """By metric: x and y, [2, N]."""


@dataclass(frozen=True)
class Curve:
    """The mean of `runs` runs, and their range. At each x, it is of those that have a value."""

    env: str
    metric: str
    label: str
    runs: int
    x: Array
    mean: Array
    low: Array
    high: Array
    is_whole: Array
    """Where that is all of them."""


def read_curves(folders: Sequence[Path], metrics: Sequence[str], x: str) -> list[Curve]:
    """Each of `folders` is a run's, or holds runs."""
    found = dict.fromkeys(run.resolve() for folder in folders for run in _find(folder.expanduser()))
    names: set[str] = set()
    experiments: dict[str, list[History]] = {}
    for history in (_read(folder, metrics, x, names) for folder in found):
        experiments.setdefault(repr(history.settings), []).append(history)
    for name in (name for name in (x, *metrics) if name not in names):
        raise UsageError(f"no row of these runs has a value for '{name}'. {suggest(name, names)}")
    firsts = [runs[0] for runs in experiments.values()]
    curves = [
        _average(series, str(runs[0].settings.get("env")), metric, _label(runs[0], firsts))
        for metric in metrics
        for runs in experiments.values()
        if (series := [run.series[metric] for run in runs if metric in run.series])
    ]
    if not curves:
        raise UsageError(f"no row of these runs has both {x} and {metrics[0]}. Give another --x.")
    return curves


def _find(folder: Path) -> Iterator[Path]:
    patterns = ("*/" * depth + METRICS for depth in range(_DEPTH + 1))
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    if not (runs := [file.parent for file in files if file.with_name(CONFIG).is_file()]):
        raise UsageError(f"{folder} holds no run. Give a run's folder, or a folder of them.")
    return (run for run in runs if not (run.parent in runs and run.name.startswith(PREVIOUS)))


def _read(folder: Path, metrics: Sequence[str], x: str, names: set[str]) -> History:
    """Add to `names` every metric that has a number."""
    points: dict[str, list[tuple[float, float]]] = {metric: [] for metric in metrics}
    config = dict(flatten(read_config(folder / CONFIG).nested()))
    # An evaluation's score is repeated in later rows, but belongs where its weights were taken.
    moves_scores = x == "env_steps" and config.get("eval.every_steps")
    with (folder / METRICS).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, AttributeError):  # A live run's last line may be torn.
                row = {k: v for k, v in json.loads(line).items() if isinstance(v, int | float)}
                names.update(row)
                for metric in points.keys() & row.keys() if x in row else ():
                    is_score = moves_scores and metric.startswith(EVAL)
                    points[metric].append(
                        (row.get(EVAL + x if is_score else x, row[x]), row[metric])
                    )
    settings = {
        name: value for name, value in config.items() if name.partition(".")[0] not in _INCIDENTAL
    }
    series = {metric: np.array(sorted(set(own)), float).T for metric, own in points.items() if own}
    return History(folder, settings, series)


def _label(own: History, everyone: Sequence[History]) -> str:
    """Name the algorithm, and what sets this run apart from others of it on the same env."""
    settings, same = own.settings, ("env", "algo")
    rivals = [
        h.settings for h in everyone if all(h.settings.get(k) == settings.get(k) for k in same)
    ]
    keys = dict.fromkeys(key for rival in rivals for key in rival)
    apart = [key for key in keys if any(rival.get(key) != settings.get(key) for rival in rivals)]
    details = [f"{key}={settings[key]}" for key in apart if settings.get(key) is not None]
    brief = [detail for detail in details if len(detail) <= _DETAIL][:_NAMED_SETTINGS]
    details = details if brief == details else [*brief, f"as in {own.folder.name}"]
    return ", ".join([str(settings.get("algo")).rpartition(":")[2], *details])


def _average(series: Sequence[Array], env: str, metric: str, label: str) -> Curve:
    x = np.unique(np.concatenate([own[0] for own in series]))
    x = x[np.unique(np.linspace(0, len(x) - 1, _POINTS).round().astype(int))]
    each = np.array([np.interp(x, xs, ys, np.nan, np.nan) for xs, ys in series])
    mean, low, high = (reduce(each, 0) for reduce in (np.nanmean, np.nanmin, np.nanmax))
    return Curve(
        env.rpartition(":")[2],
        metric,
        label,
        len(series),
        x,
        mean,
        low,
        high,
        ~np.isnan(each).any(0),
    )
