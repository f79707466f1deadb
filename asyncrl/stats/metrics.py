"""A run's counters, clock and recent episodes: everything behind a row of metrics."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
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
SUCCESS_RATE = "success_rate"
"""The mean of `info["is_success"]` at the ends of episodes, for an env that gives that."""
EVAL = "eval/"
"""Begins the names of what evaluation envs do."""
POLICY = "policy/"
"""With a policy's name and a slash, begins the names of its metrics, if there are many agents."""
SELF_PLAY = "self_play/"
"""Begins the names of the metrics of the pool of opponents."""
RATING = f"{SELF_PLAY}rating"
EVAL_COUNTERS = ("env_steps", "episodes", "interrupted_episodes", "silent_episodes")
_RATE_SECONDS = 5


class Metrics:
    """A run's metrics. They are totals over all the invocations that have trained in its folder.

    Means are of the last `window` episodes. `saved` is what `save` returned. `evaluates` says
    whether there are evaluation envs to count, and `declared` which statistics of events to keep.
    """

    def __init__(
        self,
        window: int,
        saved: Mapping[str, Any] | None = None,
        *,
        evaluates: bool = False,
        declared: Declared | None = None,
        count_envs_down: Callable[[], int] = lambda: 0,
    ) -> None:
        saved = saved or {}
        prefixes = ("", EVAL) if evaluates else ("",)
        self._epochs: dict[str, Epochs] = {}  # Of the envs' events, by prefix.
        if declared is not None:
            totals = saved.get("totals", {})
            self._epochs = {prefix: Epochs(declared, totals.get(prefix)) for prefix in prefixes}
        self._results: Row = {}  # Of the last epoch, of the last evaluation, and of the cluster.
        self._promised: list[str] = []
        counters = [*COUNTERS, *(EVAL + name for name in EVAL_COUNTERS if evaluates)]
        self.counts: dict[str, int] = dict.fromkeys(counters, 0) | saved.get("counts", {})
        self._usage: dict[str, float] = dict(saved.get("usage", {}))
        self.learner_metrics: dict[str, float] = dict(saved.get("learner_metrics", {}))
        self.utilisation = utilisation.Utilisation()
        """The utilisation over the whole of this invocation."""
        self._new_utilisation = utilisation.Utilisation()
        self._last_utilisation: dict[str, float] = dict(saved.get("loads", {}))
        self._count_envs_down = count_envs_down
        self.window = window
        self._holds_window = False
        self.confirmed_return: float | None = saved.get("confirmed_return")
        """What the saved policy played, once that has confirmed a `return` stop."""
        self._recent: dict[str, deque[float]]  # By statistic: its value in the last episodes.
        self._recent = {p + name: deque(maxlen=window) for p in prefixes for name in AVERAGES}
        self._recent |= {name: deque(v, window) for name, v in saved.get("recent", {}).items()}
        self._seconds: float = saved.get("seconds", 0.0)
        self._started: float | None = None
        self._frozen = False
        self._keeps_window = False
        self._marks: deque[tuple[float, int]] = deque(maxlen=_RATE_SECONDS)

    @property
    def seconds(self) -> float:
        """The time spent training, less any for which the process was suspended."""
        running = 0.0 if self._started is None else awake_clock().now() - self._started
        return round(self._seconds + running, 3)

    @property
    def names(self) -> list[str]:
        """The metrics that every row has."""
        rates = "steps_per_second", *usage.NAMES, *utilisation.NAMES
        return ["seconds", *self.counts, "envs_down", *self._recent, *rates]

    @property
    def later_names(self) -> list[str]:
        """The metrics that rows will come to have, of events and of evaluations."""
        own = [prefix + name for prefix, epochs in self._epochs.items() for name in epochs.names]
        return [*own, *self._promised]

    def has_full_window(self, name: str) -> bool:
        """Say whether a mean rests on a whole `window` of episodes. Other metrics always do."""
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
        self._seconds = self.seconds
        self._started = None
        self._frozen = True
        self._keeps_window = met in self._recent

    def hold_window(self) -> None:
        """Count episodes, but leave them out of the means, until `release_window`."""
        self._holds_window = True

    def release_window(self) -> None:
        self._holds_window = False

    def set_confirmed_return(self, value: float | None) -> None:
        """Record what the saved policy played when it confirmed a stop, or that it has not."""
        self.confirmed_return = value

    def set_usage(self, values: Mapping[str, float]) -> None:
        """Record what the run takes of its machine."""
        self._usage = dict(values)

    def promise(self, names: Iterable[str]) -> None:
        """Say which metrics are yet to come, so that a stop rule may name them."""
        self._promised += names

    def set_results(self, results: Row, *, replacing: str | None = None) -> None:
        """Show `results` in every row from now on, in place of any that begin with `replacing`."""
        if replacing is not None:
            self._results = {k: v for k, v in self._results.items() if not k.startswith(replacing)}
        self._results |= results

    def add_counter(self, name: str) -> None:
        """Keep one more counter, beside those that every run has."""
        self.counts.setdefault(name, 0)

    def add_counts(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            self.counts[name] += count

    def add_learner_metrics(self, values: Mapping[str, float]) -> None:
        """Record the newest means of what `learn` yields, and of the agent's report."""
        self.learner_metrics |= values

    def add_events(self, summaries: dict[str, Any], prefix: str = "") -> None:
        """Add a worker's summaries of its envs' events to the epoch under way."""
        self._epochs[prefix].merge(summaries)

    def add_episode(self, episode_return: float, length: int, prefix: str = "") -> None:
        """Count an episode, and add its return and length to the means."""
        self.counts[f"{prefix}episodes"] += 1
        self.add_statistics({"episode_return": episode_return, "episode_length": length}, prefix)

    def add_statistics(self, episode: Mapping[str, float], prefix: str = "") -> None:
        """Add one episode's values to the means of the same names."""
        if not (self._keeps_window or self._holds_window):
            for name, value in episode.items():
                self._recent.setdefault(prefix + name, deque(maxlen=self.window)).append(value)

    def add_utilisation(self, sums: utilisation.Sums) -> None:
        if not self._frozen:
            self.utilisation.merge(sums)
            self._new_utilisation.merge(sums)

    def close_utilisation(self) -> None:
        """Have rows show the utilisation since the last call. A figure not heard of stands."""
        self._last_utilisation |= self._new_utilisation.ratios()
        self._new_utilisation.take()

    def add_policy_returns(self, returns: Mapping[str, float], prefix: str = "") -> None:
        """Add what each policy earned in one episode of many agents."""
        self.add_statistics({f"{POLICY}{k}/episode_return": v for k, v in returns.items()}, prefix)

    def value(self, name: str) -> Any:
        """Return one metric, or None if there is nothing to base it on yet."""
        if name in self.counts:
            return self.counts[name]
        if name in self._recent:
            values = self._recent[name]
            # Unlike `fmean`, `sum` doesn't raise when huge returns overflow.
            return sum(values) / len(values) if values else None
        if name == "seconds":
            return self.seconds
        if name == "envs_down":
            return self._count_envs_down()
        if name == "steps_per_second":
            return self._rate()
        if name in utilisation.NAMES:
            return self._last_utilisation.get(name)
        if name.removeprefix(EVAL).startswith((TOTALS, "base_steps")):
            return (self._results | self._totals()).get(name)
        own = self._usage if name in usage.NAMES else self.learner_metrics
        return own.get(name, self._results.get(name))

    def close_epoch(self) -> None:
        """Have rows show the statistics of the events since the last call."""
        for prefix, epochs in self._epochs.items():
            results = {prefix + name: value for name, value in epochs.close().items()}
            self.set_results(results, replacing=prefix + STATS)

    def row(self) -> Row:
        """Return every metric. JSON has no NaN, so a value that is not finite becomes None."""
        values = {name: self.value(name) for name in (*self.names, *self.learner_metrics)}
        values |= self._results | self._totals()
        if self.confirmed_return is not None:
            values["confirmed_return"] = self.confirmed_return
        return {
            k: v if not isinstance(v, float) or math.isfinite(v) else None
            for k, v in values.items()
        }

    def save(self) -> dict[str, Any]:
        """Return what a checkpoint holds of the metrics."""
        return {
            "seconds": self.seconds,
            "counts": dict(self.counts),
            "recent": {name: list(values) for name, values in self._recent.items()},
            "confirmed_return": self.confirmed_return,
            "usage": dict(self._usage),
            "loads": dict(self._last_utilisation),
            "learner_metrics": dict(self.learner_metrics),
            "totals": {prefix: epochs.save() for prefix, epochs in self._epochs.items()},
        }

    def _totals(self) -> Row:
        return {p + k: v for p, epochs in self._epochs.items() for k, v in epochs.totals().items()}

    def _rate(self) -> float:
        """Return the env steps a second, over the last few seconds."""
        if not self._marks:
            return 0.0
        now = self.seconds
        steps = self.counts["env_steps"]
        if now >= self._marks[-1][0] + 1:
            self._marks.append((now, steps))
        then, before = self._marks[0]
        return round((steps - before) / (now - then), 1) if now > then else 0.0
