"""`asyncrl plot`: draw runs' learning curves.

Each experiment has one curve: the mean of its runs, with a band for their range. Only the drawing
needs matplotlib, which is an extra.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.tools.experiments import (
    Experiment,
    Series,
    check_metric_names,
    read_experiments,
    short_name,
)
from asyncrl.tools.figures import COLOURS, open_figure, render, save_figure, style_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_POINTS = 400  # In one curve.
_FEW_POINTS = 5  # A line with fewer gets markers, so that it can be seen.
# A label names at most this many settings, each in at most this many characters.
_MOST_LABEL_SETTINGS = 2
_LONGEST_LABEL_SETTING = 28

_MOST_COLUMNS = 3
_MOST_PANELS = 48
_LINE_STYLES = ("-", "--", ":")  # After each round of the colours, the style of line changes.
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


@dataclass(frozen=True, repr=False)
class Plot:
    """Learning curves, and the picture of them, which a notebook shows."""

    curves: list[Curve]
    figure: "Figure"
    """The matplotlib figure, to change or to save."""

    def __repr__(self) -> str:
        return f"<Plot of {'; '.join(dict.fromkeys(curve.label for curve in self.curves))}>"

    def _repr_png_(self) -> bytes:
        return render(self.figure, "png")


def plot(
    *folders: str | Path,
    out: str | Path | None = None,
    metrics: str | Sequence[str] = "episode_return",
    x: str = "env_steps",
) -> Plot:
    """Draw the learning curves of the runs in `folders`, with a panel for each env and metric.

    `x` is `env_steps`, `seconds` or any other metric. With `out`, the picture is also written to
    that file, as PNG or SVG.
    """
    if x == "steps":
        x = "env_steps"
    if isinstance(metrics, str):
        metrics = [metrics]
    if not metrics:
        raise UsageError("metrics is empty. Name at least one, such as episode_return.")
    curves = read_curves(folders, metrics, x)
    figure = _draw(curves, x)
    if out is not None:
        save_figure(figure, out)
    return Plot(curves, figure)


def read_curves(folders: Sequence[str | Path], metrics: Sequence[str], x: str) -> list[Curve]:
    """Return a curve of each metric against `x`, for each experiment in `folders`."""
    experiments = read_experiments(folders, metrics, x)
    check_metric_names(experiments, [x, *metrics])
    curves = []
    for metric in metrics:
        for experiment in experiments:
            series = [run.series[metric] for run in experiment.runs if metric in run.series]
            if series:
                label = _label(experiment, experiments)
                curves.append(_average(series, env=experiment.env, metric=metric, label=label))
    if not curves:
        raise UsageError(f"no row of these runs has both {x} and {metrics[0]}. Give another --x.")
    return curves


def _label(experiment: Experiment, others: Sequence[Experiment]) -> str:
    """Name an experiment's algorithm, and what sets it apart from its rivals on the same env."""
    settings = experiment.settings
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
        shown.append(f"as in {experiment.name}")
    return ", ".join([short_name(settings.get("algo")), *shown])


def _average(series: Sequence[Series], *, env: str, metric: str, label: str) -> Curve:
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


def _draw(curves: Sequence[Curve], x: str) -> "Figure":
    """Return a figure with a panel for each env and metric. `x` names the x axis."""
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

    with open_figure(size) as figure:
        for number, ((env, metric), own) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, title=env, xlabel=x, ylabel=metric)
            _draw_panel(axes, own, labels)
    return figure


def _draw_panel(axes: "Axes", curves: Sequence[Curve], labels: Sequence[str]) -> None:
    """Draw one panel's curves. A label's place in `labels` gives it one look in every panel."""
    lines = []
    names = []
    for curve in curves:
        style_number, colour_number = divmod(labels.index(curve.label), COLOURS)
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
    style_axes(axes)
