"""Rank the experiments on one env by their interquartile mean, at one count of env steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncrl.stats.interquartile import FEWEST_FOR_INTERVAL, bootstrap_interval, interquartile_mean
from asyncrl.stats.metrics import EVAL
from asyncrl.tools.experiments import Experiment, History, Series

# Runs with the same limit on steps end a little apart, and a short one has no row but its last.
_STEP_TOLERANCE = 0.05
_MUCH_LONGER = 2  # The reader is told if some run went on for this many times the steps.
_FEWEST_FOR_TRUST = 10  # With fewer runs, a bootstrap interval is clearly too narrow.
_MOST_NAMES = 5  # In one note.
_OF_EVALUATION = ("eval.env", "eval.env_config", "eval.explore", "eval.against")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """How well one experiment did."""

    name: str
    iqm: float
    """The interquartile mean of `scores`."""
    interval: tuple[float, float] | None
    """Its 95% bootstrap interval. One or two runs have none."""
    scores: dict[str, float]
    """By the name of each run."""
    settings: dict[str, Any]
    """Those that differ among the experiments of its ranking."""
    series: list[Series] = field(repr=False)
    """The metric in each run, against env steps."""


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The experiments on one env, the highest first."""

    env: str
    metric: str
    env_steps: int
    """Where every run was scored."""
    estimates: list[Estimate]
    differing: list[str]
    """The names of the settings that differ."""
    notes: list[str]
    """What a reader should know before relying on the figures."""


def rank(experiments: Sequence[Experiment], metric: str) -> Ranking:
    """Rank experiments that share an env. At least one of their runs must have `metric`."""
    runs = [run for experiment in experiments for run in experiment.runs]
    logged = [run for run in runs if metric in run.series]
    env_steps = _choose_steps([run.series[metric] for run in logged])
    scored = [run for run in logged if _covers(run.series[metric], env_steps)]
    folders = {run.folder for run in scored}
    ranked = [each for each in experiments if any(run.folder in folders for run in each.runs)]
    differing = _differing_settings(ranked)

    estimates = []
    notes = _notes_on_steps(runs, scored, metric, env_steps)
    for experiment in ranked:
        own = [run for run in experiment.runs if run.folder in folders]
        series = [run.series[metric] for run in own]
        scores = scores_at(series, env_steps)
        settings = experiment.settings
        estimates.append(
            Estimate(
                name=experiment.name,
                iqm=float(interquartile_mean(scores)),
                interval=bootstrap_interval(scores),
                scores=dict(zip([run.name for run in own], scores.tolist(), strict=True)),
                settings={name: settings[name] for name in differing if name in settings},
                series=series,
            )
        )
        seeds = [run.config["seed"] for run in own if run.config.get("seed") is not None]
        if len(set(seeds)) < len(seeds):
            notes.append(f"Some runs of {experiment.name} share a seed, so may not be independent.")
    if metric.startswith(EVAL):
        notes += _notes_on_evaluation(scored)
    return Ranking(
        env=experiments[0].env,
        metric=metric,
        env_steps=round(env_steps),
        estimates=sorted(estimates, key=lambda estimate: -estimate.iqm),
        differing=differing,
        notes=notes + _notes_on_few_runs(estimates),
    )


def scores_at(series: Sequence[Series], env_steps: float) -> np.ndarray:
    """Return each run's value at `env_steps`, by interpolating between the rows on either side."""
    return np.array([np.interp(env_steps, own.x, own.y) for own in series])


def _choose_steps(series: Sequence[Series]) -> float:
    """Return the last step at which the most runs have a value: usually, the shortest one's end."""
    ends = {float(own.x[-1]) for own in series}
    return max(ends, key=lambda end: (sum(_covers(own, end) for own in series), end))


def _covers(series: Series, env_steps: float) -> bool:
    return bool(series.x[0] <= env_steps * (1 + _STEP_TOLERANCE) and env_steps <= series.x[-1])


def _differing_settings(experiments: Sequence[Experiment]) -> list[str]:
    """Name the settings that differ, except those that only one of the algorithms has."""
    differing = []
    for name in dict.fromkeys(name for each in experiments for name in each.settings):
        algorithms = [each.settings.get("algo") for each in experiments if name in each.settings]
        values = {
            repr(each.settings.get(name))
            for each in experiments
            if each.settings.get("algo") in algorithms or not name.startswith("learn.")
        }
        if len(values) > 1:
            differing.append(name)
    return differing


def _notes_on_steps(
    runs: Sequence[History], scored: Sequence[History], metric: str, env_steps: float
) -> list[str]:
    """Say which runs are left out, and which one keeps the rest from being compared later."""
    notes = []
    ends = {run.name: run.series[metric].x[-1] for run in scored}
    left_out = [run.name for run in runs if run.name not in ends]
    if left_out:
        notes.append(
            f"Left out, with no {metric} at {env_steps:,.0f} steps: {_list(left_out)}. "
            "A short run has more rows with a lower every.log."
        )
    longest = max(ends.values())
    if longest > _MUCH_LONGER * env_steps:
        shortest = [name for name, end in ends.items() if end == env_steps]
        notes.append(
            f"Some runs go on to {longest:,.0f} steps. To compare there, leave out or resume the "
            f"shorter ones, beginning with {_list(shortest)}."
        )
    return notes


def _notes_on_evaluation(runs: Sequence[History]) -> list[str]:
    """Say if the runs were evaluated in different ways, which doesn't part their experiments."""
    names = dict.fromkeys(name for run in runs for name in run.config)
    differing = [
        name
        for name in names
        if ".".join(name.split(".")[:2]) in _OF_EVALUATION
        and len({repr(run.config.get(name)) for run in runs}) > 1
    ]
    if not differing:
        return []
    return [f"The runs were not evaluated alike: they differ in {_list(differing)}."]


def _notes_on_few_runs(estimates: Sequence[Estimate]) -> list[str]:
    counts = [len(estimate.scores) for estimate in estimates]
    notes = []
    if min(counts) < FEWEST_FOR_INTERVAL:
        notes.append("One or two runs give no interval, and a difference may be luck. Add seeds.")
    if any(FEWEST_FOR_INTERVAL <= count < _FEWEST_FOR_TRUST for count in counts):
        notes.append(f"An interval from fewer than {_FEWEST_FOR_TRUST} runs is often too narrow.")
    return notes


def _list(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMES])
    more = len(names) - _MOST_NAMES
    return f"{shown} and {more} more" if more > 0 else shown
