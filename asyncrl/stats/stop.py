"""The rule that ends a run: the first of some metrics to reach its limit."""

import math
import re
from collections.abc import Iterable, Mapping

from asyncrl.errors import UsageError, suggest
from asyncrl.stats.metrics import EVAL, POLICY, SUCCESS_RATE, Metrics, Row
from asyncrl.stats.rollup import STATS, TOTALS

_ALIASES = {"steps": "env_steps", "return": "episode_return"}
_RETURN_NAMES = "return", "episode_return"
_OF_A_POLICY = re.compile(f"^({EVAL})?{POLICY}[^/]+/")


def metric_of(name: str) -> str:
    """Return the metric that a key of `stop` puts a limit on."""
    return _ALIASES.get(name, name)


def return_target(limits: Mapping[str, float]) -> float | None:
    """Return the limit on `episode_return`, if a stop rule has one."""
    return min((limits[name] for name in _RETURN_NAMES if name in limits), default=None)


class StopRule:
    """A run's stop rule. `limits` maps metrics, or `steps` and `return`, to values to stop at.

    `in_batches` says that the learner gets every step once, so that `steps` can be checked between
    its batches. With `reproducible`, only its count is used, which timing can't affect.
    """

    def __init__(
        self, limits: Mapping[str, float], *, reproducible: bool = False, in_batches: bool = True
    ) -> None:
        self._limits = dict(limits)
        self._reproducible = reproducible
        self._in_batches = in_batches
        self.return_target = return_target(limits)
        self.return_name = next((name for name in _RETURN_NAMES if name in limits), "return")

    def __str__(self) -> str:
        if not self._limits:
            return "runs until it is interrupted"
        return "stops at " + " or ".join(f"{k} {v:,.12g}" for k, v in self._limits.items())

    @property
    def time_limit(self) -> float:
        """The limit on `seconds`, or infinity."""
        return self._limits.get("seconds", math.inf)

    def check_names(self, metrics: Iterable[str]) -> None:
        """Refuse a limit on a metric that the run doesn't have, and can't yet come to have."""
        known = [*_ALIASES, *metrics]
        for name in self._limits:
            check_metric(name, known, "stop")

    def met(self, metrics: Metrics, *, between_iterations: bool) -> str | None:
        """Return the name of a limit that has been reached, if there is one.

        `steps` waits for the end of an iteration, so that even a short run learns something.
        `return` is met only once the saved policy has confirmed it.
        """
        for name, limit in self._limits.items():
            metric = metric_of(name)
            value = metrics.value(metric)
            if metric == "env_steps" and self._in_batches:
                value = self._steps(metrics) if between_iterations else None
            elif name in _RETURN_NAMES:
                value = metrics.confirmed_return if metrics.has_full_window(metric) else None
            elif not metrics.has_full_window(metric):
                value = None
            if isinstance(value, int | float) and value >= limit:
                return name
        return None

    def is_ready_to_confirm(self, metrics: Metrics) -> bool:
        """Say whether the training return has reached its target."""
        if self.return_target is None or not metrics.has_full_window("episode_return"):
            return False
        return bool(metrics.value("episode_return") >= self.return_target)

    def seconds_left(self, row: Row) -> float | None:
        """Estimate how long the nearest limit on time, steps or iterations is away."""
        estimates = []
        for name, limit in self._limits.items():
            metric = metric_of(name)
            if metric == "env_steps" and row["steps_per_second"]:
                estimates.append((limit - row[metric]) / row["steps_per_second"])
            elif metric in ("seconds", "iterations", "updates") and row[metric]:
                estimates.append(row["seconds"] * (limit / row[metric] - 1))
        return max(min(estimates), 0.0) if estimates else None

    def _steps(self, metrics: Metrics) -> int:
        # The workers' own count can be a few milliseconds late, which may be several batches.
        trained = metrics.counts["trained_steps"] + metrics.counts["stale_steps"]
        return trained if self._reproducible else max(trained, metrics.counts["env_steps"])


def check_metric(name: str, known: list[str], setting: str) -> None:
    """Refuse a name that is not `known`, nor a policy's or a group's form of one that is."""
    if policy := _OF_A_POLICY.match(name):
        known = [policy[0] + _OF_A_POLICY.sub("", metric) for metric in known]
    kind = name.removeprefix(EVAL)
    is_group = kind.startswith((STATS, TOTALS)) and any(name.startswith(f"{k}/") for k in known)
    may_come = kind == SUCCESS_RATE or kind.startswith(("log/", "report/"))
    if not (name in known or is_group or may_come):
        raise UsageError(f"unknown metric '{name}' in {setting}. {suggest(name, known)}")
