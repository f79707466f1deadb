"""`asyncrl compare`: which experiment did best, how sure that is, and how they differ.

`ranking.py` works out the figures. This file chooses the metric, and shows them as tables and as
a picture, for which it needs the extra `plot`.
"""

import base64
import html
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from asyncrl.errors import UsageError
from asyncrl.safe_text import safe_text
from asyncrl.stats.interquartile import CONFIDENCE, bootstrap_interval, interquartile_mean
from asyncrl.stats.metrics import EVAL
from asyncrl.tools.experiments import Experiment, check_metric_names, read_experiments
from asyncrl.tools.figures import COLOURS, open_figure, render, save_figure, style_axes
from asyncrl.tools.ranking import Estimate, Ranking, rank, scores_at

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Table: TypeAlias = list[list[str]]  # Its first row is the heading.

_TRAINING_RETURN = "episode_return"
_EVALUATION_RETURN = EVAL + _TRAINING_RETURN
_DIGITS = 4  # Significant ones, in the largest figure of a table.
_LONGEST_VALUE = 60  # Of a setting.
_MOST_DRAWN = 30  # Experiments on one env.
_CURVE_POINTS = 50
# In inches.
_WIDTH = 11.0
_LEAST_HEIGHT = 3.2
_BAR_HEIGHT = 0.3


@dataclass(frozen=True, repr=False)
class Comparison:
    """A ranking of the experiments on each env. Print it, or let a notebook show it."""

    rankings: list[Ranking]

    @cached_property
    def figure(self) -> "Figure":
        """The matplotlib figure: for each env, the intervals, and the curves that led to them."""
        heights = [
            max(_LEAST_HEIGHT, _BAR_HEIGHT * len(ranking.estimates[:_MOST_DRAWN]))
            for ranking in self.rankings
        ]
        with open_figure((_WIDTH, sum(heights))) as figure:
            rows = figure.subplots(len(heights), 2, squeeze=False, height_ratios=heights)
            for ranking, (left, right) in zip(self.rankings, rows, strict=True):
                _draw_intervals(left, ranking)
                _draw_curves(right, ranking)
        return figure

    def __repr__(self) -> str:
        blocks = []
        for ranking in self.rankings:
            blocks += [_title(ranking), *map(_as_text, _tables(ranking)), "\n".join(ranking.notes)]
        return safe_text("\n\n".join(filter(None, blocks)))

    def _repr_html_(self) -> str:
        parts = []
        for ranking in self.rankings:
            parts.append(f"<p><b>{html.escape(_title(ranking))}</b></p>")
            parts += map(_as_html, _tables(ranking))
            parts += [f"<p>{html.escape(note)}</p>" for note in ranking.notes]
        with suppress(UsageError):  # Without matplotlib, the tables are still worth showing.
            picture = base64.b64encode(render(self.figure, "png")).decode()
            parts.append(f'<img src="data:image/png;base64,{picture}">')
        return "\n".join(parts)


def compare(
    *folders: str | Path, metric: str | None = None, out: str | Path | None = None
) -> Comparison:
    """Rank the experiments in `folders` by the interquartile mean of their runs' scores.

    The runs on each env are scored at the same count of env steps. `metric` is by default the
    return in evaluation if they all have that, and else in training. With `out`, a picture is
    written to that file, as PNG or SVG.
    """
    wanted = [metric] if metric else [_TRAINING_RETURN, _EVALUATION_RETURN]
    experiments = read_experiments(folders, wanted, "env_steps")
    by_env: dict[str, list[Experiment]] = {}
    for experiment in experiments:
        by_env.setdefault(experiment.env, []).append(experiment)

    rankings = []
    for on_env in by_env.values():
        chosen = metric or _usual_metric(on_env)
        if any(chosen in run.series for experiment in on_env for run in experiment.runs):
            rankings.append(rank(on_env, chosen))
    if not rankings:
        check_metric_names(experiments, wanted[:1])
        raise UsageError(f"no row of these runs has env_steps and {wanted[0]}. Try another metric.")
    for env in sorted(by_env.keys() - {ranking.env for ranking in rankings}):
        rankings[-1].notes.append(f"The runs on {env} are left out: none has {wanted[0]}.")

    comparison = Comparison(rankings)
    if out is not None:
        save_figure(comparison.figure, out)
    return comparison


def _usual_metric(experiments: Sequence[Experiment]) -> str:
    """Choose the return in evaluation if every run that has begun has one of trained weights."""
    begun = [run for experiment in experiments for run in experiment.runs if run.series]
    evaluations = [run.series.get(_EVALUATION_RETURN) for run in begun]
    if all(series is not None and series.x[-1] > 0 for series in evaluations):
        return _EVALUATION_RETURN
    return _TRAINING_RETURN


def _title(ranking: Ranking) -> str:
    return f"{ranking.env}: {ranking.metric} at {ranking.env_steps:,} env steps"


def _tables(ranking: Ranking) -> list[_Table]:
    if ranking.differing:
        return [_table_of_scores(ranking), _table_of_settings(ranking)]
    return [_table_of_scores(ranking)]


def _table_of_scores(ranking: Ranking) -> _Table:
    largest = max(abs(estimate.iqm) for estimate in ranking.estimates)
    decimals = max(0, _DIGITS - 1 - math.floor(math.log10(largest or 1)))

    def span(*numbers: float) -> str:
        return " to ".join(f"{number:,.{decimals}f}" for number in numbers)

    table = [["experiment", "runs", "IQM", f"{CONFIDENCE:.0%} interval", "range of runs"]]
    for estimate in ranking.estimates:
        scores = estimate.scores.values()
        interval = span(*estimate.interval) if estimate.interval else "-"
        extremes = span(min(scores), max(scores)) if len(scores) > 1 else "-"
        table.append([estimate.name, str(len(scores)), span(estimate.iqm), interval, extremes])
    return table


def _table_of_settings(ranking: Ranking) -> _Table:
    """Lay out the settings that differ, with whichever are fewer, they or experiments, across."""
    rows = [
        [estimate.name, *(_setting_text(estimate, name) for name in ranking.differing)]
        for estimate in ranking.estimates
    ]
    if len(ranking.differing) <= len(rows):
        return [["experiment", *ranking.differing], *rows]
    return [list(row) for row in zip(["setting", *ranking.differing], *rows, strict=True)]


def _setting_text(estimate: Estimate, name: str) -> str:
    if name not in estimate.settings:
        return "-"
    value = estimate.settings[name]
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[: _LONGEST_VALUE // 2]}...{text[-_LONGEST_VALUE // 2 :]}"


def _as_text(table: _Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _as_html(table: _Table) -> str:
    lines = []
    for number, row in enumerate(table):
        tag = "td" if number else "th"
        cells = "".join(f"<{tag}>{html.escape(safe_text(cell))}</{tag}>" for cell in row)
        lines.append(f"<tr>{cells}</tr>")
    return f"<table>{''.join(lines)}</table>"


def _colour(place: int) -> str:
    """Return the colour of an experiment. Those too far down to have a curve are grey."""
    return f"C{place}" if place < COLOURS else "0.7"


def _draw_intervals(axes: "Axes", ranking: Ranking) -> None:
    """Draw each experiment's interval as a bar, its IQM as a stroke and its runs as dots."""
    estimates = ranking.estimates[:_MOST_DRAWN]
    for place, estimate in enumerate(estimates):
        colour = _colour(place)
        if estimate.interval:
            low, high = estimate.interval
            axes.barh(place, high - low, left=low, height=0.5, color=colour, alpha=0.35)
        axes.vlines(estimate.iqm, place - 0.3, place + 0.3, color=colour, linewidth=2.5)
        scores = list(estimate.scores.values())
        axes.plot(scores, [place] * len(scores), "o", color="0.2", markersize=3)
    axes.set_yticks(range(len(estimates)), [safe_text(estimate.name) for estimate in estimates])
    axes.set_ylim(len(estimates) - 0.4, -0.6)
    axes.use_sticky_edges = False  # Or a bar's end would be the panel's, and cut a dot in half.
    axes.set_title(f"{ranking.env} at {ranking.env_steps:,} env steps")
    axes.set_xlabel(f"{ranking.metric}: IQM, {CONFIDENCE:.0%} interval and runs")
    style_axes(axes)


def _draw_curves(axes: "Axes", ranking: Ranking) -> None:
    """Draw the leading experiments' IQM over training, each with its interval as a band."""
    for place, estimate in enumerate(ranking.estimates[:COLOURS]):
        first = min(max(own.x[0] for own in estimate.series), ranking.env_steps)
        steps = np.unique(np.linspace(first, ranking.env_steps, _CURVE_POINTS))
        scores = np.array([scores_at(estimate.series, step) for step in steps])  # [points, runs]
        colour = _colour(place)
        axes.plot(steps, interquartile_mean(scores), color=colour, marker="o", markevery=[-1])
        if estimate.interval:
            low, high = np.array([bootstrap_interval(own) for own in scores]).T
            axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.set_xlabel("env_steps")
    axes.set_ylabel(f"IQM of {ranking.metric}")
    style_axes(axes)
