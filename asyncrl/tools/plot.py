"""`asyncrl plot`: read runs' metrics, and draw their learning curves.

Runs that differ only in their seeds, or in settings that don't change what is learned, are one
experiment. Each experiment has one curve: the mean of its runs, with a band for their range.
Only `draw` needs matplotlib, which is an extra.
"""

import io
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asyncrl.config.layers import flatten
from asyncrl.config.sources import read_config
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, import_extra, suggest
from asyncrl.files import replace_file
from asyncrl.stats.metrics import EVAL
from asyncrl.storage.layout import CONFIG, METRICS, PREVIOUS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SEARCH_DEPTH = 3  # How many folders down runs are looked for.
_MOST_POINTS = 400  # In one curve.
_FEW_POINTS = 5  # A line with fewer gets markers, so that it can be seen.
# A label names at most this many settings, each in at most this many characters.
_MOST_LABEL_SETTINGS = 2
_LONGEST_LABEL_SETTING = 28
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

_FORMATS = ("png", "svg")
_MOST_COLUMNS = 3
_MOST_PANELS = 48
_COLOURS = 10  # In matplotlib's cycle. After each round of them, the style of line changes.
_LINE_STYLES = ("-", "--", ":")
_DOTS_PER_INCH = 130
# In inches.
_PANEL_WIDTH = 5.4
_PANEL_HEIGHT = 3.6
_LEGEND_LINE_HEIGHT = 0.2


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One metric of one experiment: the mean of its runs, and their range.

    At each x, those are of the runs that have a value there.
    """

    env: str
    metric: str
    label: str
    runs: int
    x: Array
    mean: Array
    low: Array
    high: Array
    is_whole: Array
    """At each x, whether all of the runs have a value."""

    @property
    def is_sparse(self) -> bool:
        """Whether its runs logged too seldom to make a good picture."""
        return len(self.x) < _FEW_POINTS * min(self.runs, 20)


class _Series(NamedTuple):
    """One metric of one run, in the order of x."""

    x: Array
    y: Array


@dataclass(frozen=True)
class _History:
    """What was read from one run's folder."""

    folder: Path
    settings: dict[str, Any]
    """By dotted name, and only those that tell one experiment from another."""
    series: dict[str, _Series]
    """By name, those of the wanted metrics that it has."""
    names: set[str]
    """Every metric for which it has a number."""


def read_curves(folders: Sequence[Path], metrics: Sequence[str], x: str) -> list[Curve]:
    """Return a curve of each metric against `x`, for each experiment in `folders`.

    Each folder is a run's, or holds runs.
    """
    found = (run.resolve() for folder in folders for run in _find_runs(folder.expanduser()))
    histories = [_read_run(folder, metrics, x) for folder in dict.fromkeys(found)]
    names = {name for history in histories for name in history.names}
    for name in (x, *metrics):
        if name not in names:
            hint = suggest(name, names)
            raise UsageError(f"no row of these runs has a value for '{name}'. {hint}")

    experiments: dict[str, list[_History]] = {}
    for history in histories:
        experiments.setdefault(repr(history.settings), []).append(history)
    one_of_each = [runs[0] for runs in experiments.values()]
    curves = []
    for metric in metrics:
        for runs in experiments.values():
            series = [run.series[metric] for run in runs if metric in run.series]
            if series:
                env = _short_name(runs[0].settings.get("env"))
                label = _label(runs[0], one_of_each)
                curves.append(_average(series, env=env, metric=metric, label=label))
    if not curves:
        raise UsageError(f"no row of these runs has both {x} and {metrics[0]}. Give another --x.")
    return curves


def _find_runs(folder: Path) -> list[Path]:
    """Return the folders of the runs in `folder`, without the earlier runs that a run keeps."""
    patterns = ("*/" * depth + METRICS for depth in range(_SEARCH_DEPTH + 1))
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    runs = [file.parent for file in files if file.with_name(CONFIG).is_file()]
    if not runs:
        raise UsageError(f"{folder} holds no run. Give a run's folder, or a folder of them.")
    return [run for run in runs if not (run.parent in runs and run.name.startswith(PREVIOUS))]


def _read_run(folder: Path, metrics: Sequence[str], x: str) -> _History:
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
    settings = {
        name: value for name, value in config.items() if name.partition(".")[0] not in _INCIDENTAL
    }
    series = {metric: _Series(*np.array(sorted(own), float).T) for metric, own in points.items()}
    return _History(folder, settings, series, names)


def _read_rows(file: Path) -> Iterator[dict[str, float]]:
    """Yield the numbers in each row of a metrics file."""
    with file.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:  # A live run's last line may be half written.
                continue
            if isinstance(row, dict):
                yield {name: value for name, value in row.items() if isinstance(value, int | float)}


def _label(run: _History, others: Sequence[_History]) -> str:
    """Name a run's algorithm, and what sets it apart from others of that on the same env."""
    settings = run.settings
    rivals = [
        other.settings
        for other in others
        if all(other.settings.get(key) == settings.get(key) for key in ("env", "algo"))
    ]
    keys = dict.fromkeys(key for rival in rivals for key in rival)
    differing = [
        key for key in keys if any(rival.get(key) != settings.get(key) for rival in rivals)
    ]
    details = [f"{key}={settings[key]}" for key in differing if settings.get(key) is not None]
    short = [detail for detail in details if len(detail) <= _LONGEST_LABEL_SETTING]
    shown = short[:_MOST_LABEL_SETTINGS]
    if shown != details:
        shown.append(f"as in {run.folder.name}")
    return ", ".join([_short_name(settings.get("algo")), *shown])


def _short_name(name: object) -> str:
    """Drop the module or file from a name such as `package.module:Name`."""
    return str(name).rpartition(":")[2]


def _average(series: Sequence[_Series], *, env: str, metric: str, label: str) -> Curve:
    """Interpolate the runs' series at common points, and return their mean and range."""
    x = np.unique(np.concatenate([own.x for own in series]))
    kept = np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(int))
    x = x[kept]
    values = np.array([np.interp(x, own.x, own.y, left=np.nan, right=np.nan) for own in series])
    return Curve(
        env=env,
        metric=metric,
        label=label,
        runs=len(series),
        x=x,
        mean=np.nanmean(values, axis=0),
        low=np.nanmin(values, axis=0),
        high=np.nanmax(values, axis=0),
        is_whole=~np.isnan(values).any(axis=0),
    )


def draw(curves: Sequence[Curve], x: str, file: Path) -> None:
    """Write a picture to `file`, with a panel for each env and metric. `x` names the x axis."""
    matplotlib = import_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    file_format = file.suffix.lower().removeprefix(".")
    if file_format not in _FORMATS:
        raise UsageError(f"can't tell the format of {file}. End its name in .png or .svg.")
    panels: dict[tuple[str, str], list[Curve]] = {}
    for curve in curves:
        panels.setdefault((curve.env, curve.metric), []).append(curve)
    if len(panels) > _MOST_PANELS:
        raise UsageError(f"that makes over {_MOST_PANELS} panels. Give fewer envs or metrics.")
    columns = 2 if len(panels) == 4 else min(len(panels), _MOST_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    legend_height = _LEGEND_LINE_HEIGHT * max(map(len, panels.values()))
    size = (_PANEL_WIDTH * columns, (_PANEL_HEIGHT + legend_height) * rows)
    labels = list(dict.fromkeys(curve.label for curve in curves))

    picture = io.BytesIO()
    # Labels are users' text, so a dollar sign begins no formula.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=size, dpi=_DOTS_PER_INCH, layout="constrained")
        for number, ((env, metric), own) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, title=env, xlabel=x, ylabel=metric)
            _draw_panel(axes, own, labels)
        figure.savefig(picture, format=file_format)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, picture.getvalue(), durably=False)
    except OSError as error:
        raise UsageError(f"can't write {file}: {error.strerror}. Give another --out.") from None


def _draw_panel(axes: "Axes", curves: Sequence[Curve], labels: Sequence[str]) -> None:
    """Draw one panel's curves. A label's place in `labels` gives it one look in every panel."""
    from matplotlib.ticker import EngFormatter

    lines = []
    names = []
    for curve in curves:
        style_number, colour_number = divmod(labels.index(curve.label), _COLOURS)
        colour = f"C{colour_number}"
        # The mean is drawn boldly where all runs have a value, and faintly throughout.
        lines += axes.plot(
            curve.x[curve.is_whole],
            curve.mean[curve.is_whole],
            color=colour,
            linestyle=_LINE_STYLES[style_number % len(_LINE_STYLES)],
            marker="o" if curve.is_whole.sum() < _FEW_POINTS else "",
            markersize=3,
        )
        axes.plot(curve.x, curve.mean, color=colour, linewidth=0.5, alpha=0.6)
        axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.2, linewidth=0)
        names.append(f"{curve.label} ({curve.runs} runs)" if curve.runs > 1 else curve.label)
    axes.legend(
        lines, names, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.17), frameon=False
    )
    _, largest_x = axes.get_xlim()
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if largest_x > 1e4 else "{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
