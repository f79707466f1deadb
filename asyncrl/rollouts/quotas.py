"""Quotas: each says when a call of `Streams.fill` has enough, and which envs step until then.

The first four are a sampler's, and `ScoredEpisodes` is an evaluation's. Envs that are `coupled` are
those of a native vector env. They move only together, so they play on past their shares.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from asyncrl.data import Rows
from asyncrl.data.episodes import Episode
from asyncrl.data.scores import RowScorekeeper, Score
from asyncrl.data.trees import Array
from asyncrl.errors import RunFailed
from asyncrl.rollouts.streams import Streams

_PATIENCE = 3  # Failures of one env with no gain, before the others make up its share of steps.


class Steps:
    """A quota of at least `count` steps, and fewer than one more for each env.

    If `even`, each env gives the same number, unless one is down or keeps failing.
    """

    def __init__(self, streams: Streams, count: int, *, even: bool) -> None:
        self.progress = 0
        self._streams = streams
        self._count = count
        self._share = _divide_rounding_up(count, len(streams.indices))
        # An earlier call may have left an env more than its share, counting a step under way.
        steps_with_those_under_way = streams.steps + ~streams.waiting
        self._even = even and steps_with_those_under_way.max() <= self._share
        self._everyone = np.ones(len(streams.indices), bool)

    def due(self) -> Array | None:
        streams = self._streams
        steps = streams.steps
        self.progress = int(steps.sum())
        if np.count_nonzero(streams.down) or max(streams.failures.values(), default=0) >= _PATIENCE:
            self._even = False
        if self._even:
            due: Array = steps < self._share
            return due if np.count_nonzero(due) else None
        return self._everyone if self.progress < self._count else None


class StepsUntilEnd:
    """A quota of each env's share of `count` steps, or fewer if its episode ends first."""

    def __init__(self, streams: Streams, count: int) -> None:
        self.progress = 0
        self._streams = streams
        self._share = _divide_rounding_up(count, len(streams.indices))

    def due(self) -> Array | None:
        steps = self._streams.steps
        self.progress = int(steps.sum())
        due: Array = (steps < self._share) & (self._streams.episodes == 0)
        return due if due.any() else None


class Episodes:
    """A quota of whole episodes, `shares[slot]` of each env. One that crashes is played again.

    Each env has a share because taking the first episodes to end would favour short ones.
    """

    def __init__(self, streams: Streams, shares: Array, *, coupled: bool) -> None:
        self.progress = 0
        self._streams = streams
        self._shares = shares
        self._coupled = coupled

    def due(self) -> Array | None:
        self.progress = int(np.minimum(self._streams.episodes, self._shares).sum())
        due: Array = self._streams.episodes < self._shares
        if not due.any():
            return None
        return np.ones_like(due) if self._coupled else due


class NextEpisode:
    """A quota of one episode: whichever ends first."""

    progress = 0

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._everyone = np.ones(len(streams.indices), bool)

    def due(self) -> Array | None:
        return None if self._streams.chunks else self._everyone


class ScoredEpisodes:
    """An evaluation's quota: the scores of `episodes` episodes, or at most `steps` steps.

    Episode n belongs to env n % envs, since taking the first to end would favour short ones. One
    that crashes is scored, since playing it again would favour the survivors. Only an env that
    keeps failing hands on the episodes that it has yet to begin.

    `on_score` gets the scores in the order of the episodes' numbers. `on_episode` gets each episode
    that did not crash as it ends, with its number as its id. One that outlasts `max_steps` raises
    `RunFailed`. Whoever acts must call `note_actions`.
    """

    def __init__(
        self,
        streams: Streams,
        *,
        episodes: float,
        steps: float,
        max_steps: float,
        coupled: bool,
        on_score: Callable[[Score], None],
        on_episode: Callable[[Episode], None],
    ) -> None:
        envs = len(streams.indices)
        self.progress = 0
        """How many episodes have ended, in whatever order."""
        self.scored = 0
        """How many scores `on_score` has been given."""
        self._streams = streams
        self._episodes = episodes
        self._steps = steps
        self._max_steps = max_steps
        self._coupled = coupled
        self._on_score = on_score
        self._on_episode = on_episode
        self._scorekeeper = RowScorekeeper(envs)
        self._schedule = _Schedule(envs, episodes)
        self._early: dict[int, Score] = {}  # By number, those that ended before a lower number.
        self._failing: set[int] = set()
        streams.on_rows = self._take_rows

    @property
    def steps_taken(self) -> int:
        """How many steps all the envs have taken."""
        return self._scorekeeper.steps

    def due(self) -> Array | None:
        if self._failing:
            self._hand_on_episodes()
        if self.scored >= self._episodes or self.steps_taken >= self._steps:
            return None
        due: Array = self._schedule.has_episode | self._coupled
        return due

    def note_actions(self, slots: Array) -> None:
        """Hear that the waiting rows of `slots` have been answered."""
        self._scorekeeper.note_actions(slots)

    def note_failing(self, indices: Iterable[int]) -> None:
        """Have the envs with these indices hand on their episodes, once all rows have been read."""
        self._failing = {index - self._streams.indices.start for index in indices}
        self._streams.wake()

    def take_unfinished(self) -> None:
        """Give `on_episode` the episodes that the limit on steps has cut off."""
        for chunk in self._streams.take_all():
            self._pass_on(chunk)

    def _take_rows(self, slots: Array, rows: Rows) -> None:
        while self._streams.chunks:
            self._pass_on(self._streams.take_one())
        for score in self._scorekeeper.add(slots, rows):
            self._finish(score)
        if self._scorekeeper.lengths.max() > self._max_steps:
            raise RunFailed(
                f"an episode went on for over {self._max_steps:,} steps. Add a TimeLimit "
                "wrapper, or raise eval.max_steps; or to play a fixed number, give evaluate steps."
            )

    def _pass_on(self, chunk: Episode) -> None:
        slot = chunk.env - self._streams.indices.start
        if self._schedule.has_episode[slot]:
            self._on_episode(replace(chunk, id=self._schedule.current(slot)))

    def _finish(self, score: Score) -> None:
        """Count the score of an env's current episode, and report all whose turn has come."""
        if not self._schedule.has_episode[score.stream]:
            return  # It is a coupled env that has played on.
        self._early[self._schedule.take(score.stream)] = score
        self.progress += 1
        while self.scored in self._early:
            self._on_score(self._early.pop(self.scored))
            self.scored += 1

    def _hand_on_episodes(self) -> None:
        """Deal out to the other envs, if there are any, what the failing ones had yet to begin."""
        failing = self._failing
        self._failing = set()
        others = [slot for slot in range(len(self._streams.indices)) if slot not in failing]
        if not others or self._episodes == math.inf:
            return
        for slot in sorted(failing):
            if self._scorekeeper.is_mid_episode(slot):
                if self._streams.waiting[slot]:
                    continue  # It has just taken a step, so it works again.
                self._finish(self._scorekeeper.abandon(slot))
            self._schedule.hand_on(slot, others)


class _Schedule:
    """The numbers of the episodes that each env has yet to play: its own, then those handed on."""

    def __init__(self, envs: int, episodes: float) -> None:
        self.has_episode = np.arange(envs) < episodes
        self._envs = envs
        self._episodes = episodes
        self._next_own = list(range(envs))
        self._handed_on: list[deque[int]] = [deque() for _ in range(envs)]

    def current(self, slot: int) -> int:
        """Return the number of the episode that an env is playing, or is to begin."""
        own = self._next_own[slot]
        return own if own < self._episodes else self._handed_on[slot][0]

    def take(self, slot: int) -> int:
        """Return the number of an env's current episode, and move on to its next."""
        number = self.current(slot)
        if self._next_own[slot] < self._episodes:
            self._next_own[slot] += self._envs
        else:
            self._handed_on[slot].popleft()
        has_own = self._next_own[slot] < self._episodes
        self.has_episode[slot] = has_own or bool(self._handed_on[slot])
        return number

    def hand_on(self, slot: int, others: list[int]) -> None:
        """Share all of an env's remaining episodes evenly among `others`."""
        while self.has_episode[slot]:
            least_busy = min(others, key=lambda other: len(self._handed_on[other]))
            self._handed_on[least_busy].append(self.take(slot))
            self.has_episode[least_busy] = True


def _divide_rounding_up(count: int, parts: int) -> int:
    return (count + parts - 1) // parts
