"""One env's journal: the events of its steps, where it is in its episode, and its statistics."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from asyncrl.errors import UsageError
from asyncrl.stats.rollup import Declared, Epochs, Event, Inbox, RollUp

HOOK = "_asyncrl_journal"
"""The attribute by which whatever is watched leads `emit` to its journal."""
MAX_EVENTS = 1 << 16


def emit(source: Any, name: str, /, value: Any = 1, **labels: Any) -> None:
    """Note an event of `source`: an env, a wrapper around it, or a deployment.

    A statistic may be grouped by `labels`. If nothing watches `source`, this does nothing.
    """
    if (journal := getattr(getattr(source, "unwrapped", source), HOOK, None)) is not None:
        journal.add(name, value, labels)


class StepLog(NamedTuple):
    """One step of the base env. `time` is the env's before it."""

    episode_id: int
    time: int
    events: list[Event]


class Journal:
    """Collects the events that one env emits, and rolls them up into its statistics.

    A step is one of the base env's; a decision is one call of the outermost `step`.

    A step stays open after the base env has returned, for what the wrappers have to say of it.
    """

    def __init__(
        self,
        declared: Declared,
        inbox: Inbox | None = None,
        on_step: Callable[[StepLog], object] | None = None,
    ) -> None:
        self.episode_id = secrets.randbits(62)
        self.time = 0
        """Steps since the reset; if agents take turns, rounds."""
        self.actor: Any = None
        """Whose turn it is, if agents take turns."""
        self.done = False
        self.base_steps = self.decisions = 0
        self._inbox = inbox or Inbox()
        self._rollup, self._epochs = RollUp(declared, self._inbox), Epochs(declared)
        self._on_step = on_step
        self._waiting: list[Event] = []
        self._recent: list[Event] = []
        self._of_call: list[Event] = []  # Of the decision or reset that is under way.
        self._open_at: int | None = None  # The time of the step that is open.
        self._has_episode = False  # That is, steps or events that no episode's results include.

    def events(self, name: str | None = None) -> list[Event]:
        """Return the events of the last decision or reset: all, or those with that name."""
        return [event for event in self._recent if name in (None, event.name)]

    def statistics(self, level: str = "epoch") -> dict[str, Any]:
        """Return the results of the last `step`, the last `episode`, or the `epoch` so far."""
        if level in self._rollup.last:
            return dict(self._rollup.last[level])
        if level != "epoch":
            raise UsageError(f"there is no level {level!r}. Give step, episode or epoch.")
        self._epochs.merge(self._inbox.take())
        return self._epochs.current() | self._epochs.totals()

    def close_epoch(self) -> dict[str, Any]:
        """Return the epoch's results, with the episode under way as far as it has got."""
        self._end_episode(with_waiting=True)
        results = self.statistics()
        self._epochs.close()
        return results

    def add(self, name: str, value: Any, labels: dict[str, Any]) -> None:
        """Note an event, which counts when its step is closed."""
        if len(self._waiting) == MAX_EVENTS:  # They still count, but no longer show in a log.
            self._rollup.add(self._waiting)
            self._waiting = []
        self._waiting.append(Event(name, _kept(value), labels))

    def begin_episode(self) -> None:
        """End any episode under way, and begin the next. This comes before a reset."""
        self._end_episode(with_waiting=False)
        self.episode_id += 1
        self.time, self.done, self._of_call = 0, False, []

    def end_reset(self) -> None:
        """Note that the outermost `reset` has returned, so that `events` gives its events."""
        self.close_step()
        self._recent, self._of_call = self._of_call + self._waiting, []

    def end_decision(self, *, done: bool) -> None:
        """Note that the outermost `step` has returned; with `done`, the episode has ended."""
        self.close_step()
        self._recent, self._of_call = self._of_call, []
        self.decisions += 1
        if done:
            self._end_episode(with_waiting=True)
        self.done = done

    def open_step(self, *, ends_round: bool) -> None:
        """Begin a step of the base env. `time` moves on only if it `ends_round`."""
        self._open_at, self._has_episode = self.time, True
        self.base_steps += 1
        self.time += ends_round

    def close_step(self) -> None:
        """End the step that is open, if any, and count the events that wait."""
        if (time := self._open_at) is not None:
            self._open_at, events = None, self._count_waiting(is_real=True)
            self._of_call += events
            if self._on_step:
                self._on_step(StepLog(self.episode_id, time, events))

    def _count_waiting(self, *, is_real: bool) -> list[Event]:
        events, self._waiting = self._waiting, []
        self._rollup.add(events)
        self._rollup.end_step(is_real=is_real)
        return events

    def _end_episode(self, *, with_waiting: bool) -> None:
        self.close_step()
        if with_waiting and self._waiting:
            self._count_waiting(is_real=False)
            self._has_episode |= not self.done  # What comes after the end is no episode.
        if self._has_episode:
            self._rollup.end_episode()
            self._has_episode = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of an env, such as one made to look ahead, writes to a journal of its own."""
        return Journal, ({},)


def _kept(value: Any) -> Any:
    """Return an event's value in a form that is safe to keep.

    An env may write to its array again before the step is over.
    """
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, list | tuple):
        with suppress(ValueError):  # It is ragged.
            return array if (array := np.array(value)).dtype.kind in "biuf" else value
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    return value.copy() if isinstance(value, np.ndarray) else value
