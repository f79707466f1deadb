"""A run's counters, clock and recent episodes: everything behind a row of metrics."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from asyncrl.stats import usage, utilisation
from asyncrl.stats.clock import awake_clock
from asyncrl.stats.rollup import STATS, TOTALS, Declared, Epochs

Row: TypeAlias = dict[str, Any]

COUNTERS = (
    "env_steps",
    "trained_steps",
    "stale_steps",
    "iterations",
    "updates",
    "skipped_updates",
    "episodes",
    "interrupted_episodes",
    "silent_episodes",
    "env_restarts",
    "worker_restarts",
    "role_restarts",
)
AVERAGES = ("episode_return", "episode_length")
EVAL = "eval/"
"""Begins the names of what evaluation envs do."""
POLICY = "policy/"
"""With a policy's name and a slash, begins the names of its metrics, if there are many agents."""
EVAL_COUNTERS = ("env_steps", "episodes", "interrupted_episodes", "silent_episodes")
_RATE_SECONDS = 5


class Metrics:
    """Totals for a run's folder, across all the invocations that have trained in it."""

    def __init__(
        self,
        window: int,
        saved: Mapping[str, Any] | None = None,
        *,
        evaluates: bool = False,
        declared: Declared | None = None,
    ) -> None:
        saved = saved or {}
        prefixes, totals = ("", EVAL) if evaluates else ("",), saved.get("totals", {})
        self.epochs = {p: Epochs(declared, totals.get(p)) for p in prefixes if declared is not None}
        """Of the training envs' events, and under `EVAL` the evaluation envs'."""
        self.results: Row = {}
        """Of the last epoch, and of the last evaluation."""
        self.promised: list[str] = []
        """The names of the results that an evaluation will give."""
        counters = [*COUNTERS, *(EVAL + name for name in EVAL_COUNTERS if evaluates)]
        self.counts: dict[str, int] = dict.fromkeys(counters, 0) | saved.get("counts", {})
        self.usage: dict[str, float] = dict(saved.get("usage", {}))
        self.learner_metrics: dict[str, float] = dict(saved.get("learner_metrics", {}))
        self.utilisation = utilisation.Utilisation()
        """Of this invocation."""
        self._new_utilisation = utilisation.Utilisation()
        self._last_utilisation: dict[str, float] = dict(saved.get("loads", {}))
        self.count_down: Callable[[], int] = lambda: 0
        """Gives the metric `envs_down`."""
        self.window = window
        self.holds_window = False
        """While true, episodes are counted, but stay out of the means."""
        self.confirmed_return: float | None = saved.get("confirmed_return")
        """What the saved policy played, once that has confirmed a `return` stop."""
        self._recent: dict[str, deque[float]]  # By statistic: its value in the last episodes.
        self._recent = {p + name: deque(maxlen=window) for p in prefixes for name in AVERAGES}
        self._recent |= {name: deque(v, window) for name, v in saved.get("recent", {}).items()}
        self._seconds: float = saved.get("seconds", 0.0)
        self._started: float | None = None
        self._frozen = self._keeps_window = False
        self._marks: deque[tuple[float, int]] = deque(maxlen=_RATE_SECONDS)

    @property
    def seconds(self) -> float:
        running = 0.0 if self._started is None else awake_clock().now() - self._started
        return round(self._seconds + running, 3)

    @property
    def names(self) -> list[str]:
        rates = "steps_per_second", *usage.NAMES, *utilisation.NAMES
        return ["seconds", *self.counts, "envs_down", *self._recent, *rates]

    @property
    def later_names(self) -> list[str]:
        """Of `results` and of totals, less their groups, which show only with their events."""
        own = [prefix + name for prefix, epochs in self.epochs.items() for name in epochs.names]
        return [*own, *self.promised]

    def is_settled(self, name: str) -> bool:
        """Say whether a metric rests on all that it should: a mean, on a full window."""
        return name not in self._recent or len(self._recent[name]) == self.window

    def start_clock(self) -> None:
        """Start counting seconds, unless that was done before."""
        if self._started is None and not self._frozen:
            self._started = awake_clock().now()
            self._marks.append((self._seconds, self.counts["env_steps"]))

    def freeze(self, met: str) -> None:
        """Stop the clock, so that the last row shows what met the stop rule.

        The window stops too if the metric `met` is a mean. Else it takes the episodes that the
        workers have yet to report, which in a short run may be all of them.
        """
        self._seconds, self._started, self._frozen = self.seconds, None, True
        self._keeps_window = met in self._recent

    def add_episode(self, episode_return: float, length: int, prefix: str = "") -> None:
        self.counts[f"{prefix}episodes"] += 1
        self.add_statistics({"episode_return": episode_return, "episode_length": length}, prefix)

    def add_statistics(self, episode: Mapping[str, float], prefix: str = "") -> None:
        if not (self._keeps_window or self.holds_window):
            for name, value in episode.items():
                self._recent.setdefault(prefix + name, deque(maxlen=self.window)).append(value)

    def add_utilisation(self, sums: utilisation.Sums) -> None:
        if not self._frozen:
            self.utilisation.merge(sums)
            self._new_utilisation.merge(sums)

    def close_utilisation(self) -> None:
        """Have the metrics show the loads since the last call. One not heard of since stands."""
        self._last_utilisation |= self._new_utilisation.ratios()
        self._new_utilisation.take()

    def add_policy_returns(self, returns: Mapping[str, float], prefix: str = "") -> None:
        self.add_statistics({f"{POLICY}{k}/episode_return": v for k, v in returns.items()}, prefix)

    def value(self, name: str) -> Any:
        """Return one metric, or None if there is nothing to base it on yet."""
        if name in self.counts:
            return self.counts[name]
        if (values := self._recent.get(name)) is not None:
            # Unlike `fmean`, `sum` doesn't raise when huge returns overflow.
            return sum(values) / len(values) if values else None
        if name == "seconds":
            return self.seconds
        if name == "envs_down":
            return self.count_down()
        if name == "steps_per_second":
            return self._rate()
        if name in utilisation.NAMES:
            return self._last_utilisation.get(name)
        if name.removeprefix(EVAL).startswith((TOTALS, "base_steps")):
            return (self.results | self._totals()).get(name)
        own = self.usage if name in usage.NAMES else self.learner_metrics
        return own.get(name, self.results.get(name))

    def close_epoch(self) -> None:
        for prefix, epochs in self.epochs.items():
            others = {k: v for k, v in self.results.items() if not k.startswith(prefix + STATS)}
            self.results = others | {prefix + k: v for k, v in epochs.close().items()}

    def row(self) -> Row:
        """Return every metric. JSON has no NaN, so a value that is not finite becomes None."""
        values = {name: self.value(name) for name in (*self.names, *self.learner_metrics)}
        values |= self.results | self._totals()
        if self.confirmed_return is not None:
            values["confirmed_return"] = self.confirmed_return
        return {
            k: v if not isinstance(v, float) or math.isfinite(v) else None
            for k, v in values.items()
        }

    def save(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "counts": dict(self.counts),
            "recent": {name: list(values) for name, values in self._recent.items()},
            "confirmed_return": self.confirmed_return,
            "usage": dict(self.usage),
            "loads": dict(self._last_utilisation),
            "learner_metrics": dict(self.learner_metrics),
            "totals": {prefix: epochs.save() for prefix, epochs in self.epochs.items()},
        }

    def _totals(self) -> Row:
        return {p + k: v for p, epochs in self.epochs.items() for k, v in epochs.totals().items()}

    def _rate(self) -> float:
        if not self._marks:
            return 0.0
        now, steps = self.seconds, self.counts["env_steps"]
        if now >= self._marks[-1][0] + 1:
            self._marks.append((now, steps))
        then, before = self._marks[0]
        return round((steps - before) / (now - then), 1) if now > then else 0.0
