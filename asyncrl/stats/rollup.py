"""Roll events up from step to episode to epoch, as statistics declare. See docs/data.md."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncrl.stats.summaries import Period

STATS, TOTALS = "stats/", "totals/"
_ZERO_OF_NOTHING = ("count", "sum")


class Event(NamedTuple):
    """One call of `emit`."""

    name: str
    value: Any
    labels: dict[str, Any]


@dataclass(frozen=True)
class Statistic:
    """The declaration of a statistic: its event, and a reducer for each level.

    A level whose reducer is None hands its values on to the next as they are.
    """

    event: str
    step: str | None = None
    episode: str | None = None
    epoch: str = "mean"
    by: Sequence[str] = ()
    total: bool = False

    def group(self, event: Event) -> str:
        """Return the name of the group that an event's labels put it in."""
        labels = (event.labels.get(label) for label in self.by)
        return "/".join(filter(None, (str(label) for label in labels if label is not None)))


Declared = Mapping[str, Statistic]


class Inbox:
    """Where envs leave what is for the epoch. Each may be in a thread of its own."""

    def __init__(self) -> None:
        self.period = Period()
        self.lock = threading.Lock()

    def take(self) -> dict[str, Any]:
        """Return what has been gathered, as plain data, and begin again."""
        with self.lock:
            period, self.period = self.period, Period()
        return period.save()


class RollUp:
    """Reduces one env's events over its step and its episode.

    `last` holds the results of the last of each that ended.
    """

    def __init__(self, declared: Declared, inbox: Inbox) -> None:
        self.last: dict[str, dict[str, Any]] = {"step": {}, "episode": {}}
        self._declared = declared
        self._inbox = inbox
        self._of_event = defaultdict(list)
        for name, statistic in declared.items():
            self._of_event[statistic.event].append((name, statistic))
        self._step, self._episode = Period(), Period()

    def add(self, events: Iterable[Event]) -> None:
        """Give each event to the statistics that are declared on it."""
        with self._inbox.lock:
            for event in events:
                for name, statistic in self._of_event.get(event.name, ()):
                    period = self._step if statistic.step else self._after_step(statistic)
                    self._add(period, name, statistic.group(event), event.value)

    def end_step(self, *, is_real: bool = True) -> None:
        """Reduce the step's values, and pass the results on to the next level.

        Unless it `is_real`, only events that found no step are passed on, and no zeros.
        """
        step, self._step, self.last["step"] = self._step, Period(), {}
        with self._inbox.lock:
            self._inbox.period.base_steps += is_real
            for name, statistic in self._declared.items():
                if statistic.step and (is_real or step.has(name)):
                    values = step.reduce(name, statistic.step, grouped=bool(statistic.by))
                    self._pass_on("step", name, values, self._after_step(statistic))

    def end_episode(self) -> None:
        """Reduce the episode's values, and pass the results on to the epoch."""
        episode, self._episode, self.last["episode"] = self._episode, Period(), {}
        with self._inbox.lock:
            for name, statistic in self._declared.items():
                if statistic.episode:
                    values = episode.reduce(name, statistic.episode, grouped=bool(statistic.by))
                    self._pass_on("episode", name, values, self._inbox.period)

    def _after_step(self, statistic: Statistic) -> Period:
        return self._episode if statistic.episode else self._inbox.period

    def _pass_on(self, level: str, name: str, values: dict[str, Any], period: Period) -> None:
        statistic = self._declared[name]
        so_far = statistic.step, statistic.episode if level == "episode" else None
        if any(reducer in _ZERO_OF_NOTHING for reducer in so_far):
            period.add_part(name)
        for group, value in values.items():
            if value is not None:
                self._add(period, name, group, value)
        self.last[level] |= _named(STATS + name, values)

    def _add(self, period: Period, name: str, group: str, value: Any) -> None:
        bucketed = period is self._inbox.period and self._declared[name].epoch == "histogram"
        period.add(name, group, value, bucketed=bucketed)


class Epochs:
    """The epoch under way and the totals, of any number of envs."""

    def __init__(self, declared: Declared, saved: Mapping[str, Any] | None = None) -> None:
        self._declared = declared
        self._recipes = {
            name: [own.event, own.step, own.episode, own.epoch == "histogram", *own.by]
            for name, own in declared.items()
        }
        self._epoch, self._total = Period(), Period()
        if saved:  # Values that were gathered in another way would spoil a total.
            same = {name for name, how in self._recipes.items() if saved["how"].get(name) == how}
            kept = {key: _only(same, saved[key]) for key in ("groups", "parts")}
            self._total.merge({**saved, **kept})

    @property
    def names(self) -> list[str]:
        """The names of the results, without their groups."""
        totals = [TOTALS + name for name, statistic in self._declared.items() if statistic.total]
        return ["base_steps", *(STATS + name for name in self._declared), *totals]

    def merge(self, taken: Mapping[str, Any]) -> None:
        """Add what `Inbox.take` returned."""
        self._epoch.merge(taken)
        self._total.merge(taken)

    def current(self) -> dict[str, Any]:
        """Return the results of the epoch so far."""
        return self._results(self._epoch, STATS, self._declared)

    def totals(self) -> dict[str, Any]:
        """Return the results over all epochs, of the statistics that ask for a total."""
        kept = {name: statistic for name, statistic in self._declared.items() if statistic.total}
        return {"base_steps": self._total.base_steps} | self._results(self._total, TOTALS, kept)

    def close(self) -> dict[str, Any]:
        """Return the results of the epoch, and begin another."""
        results, self._epoch = self.current(), Period()
        return results

    def save(self) -> dict[str, Any]:
        """Return the totals, with how each was gathered, as plain data for a checkpoint."""
        return self._total.save() | {"how": self._recipes}

    def _results(self, period: Period, prefix: str, declared: Declared) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, statistic in declared.items():
            values = period.reduce(name, statistic.epoch, grouped=bool(statistic.by))
            results |= _named(prefix + name, values)
        return results


def _named(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name}/{group}" if group else name: value for group, value in values.items()}


def _only(names: set[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}
