"""Work out episodes' returns from their rows."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asyncrl.data.joint import ROW, agent_returns
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.trees import Array

_LONGER_THAN_IN_TRAINING = 10  # Times the longest recent episode, for one to count as endless.


class Score(NamedTuple):
    """The outcome of one episode."""

    stream: int
    episode_return: float
    length: int
    agent_returns: tuple[float, ...] = ()
    """If the env has many agents, what each earned; NaN if it took no part."""
    crashed: bool = False
    """Whether a fault cut it short. Its return and length are then those up to that."""


def counted_returns(scores: Sequence[Score]) -> list[float]:
    """Return what each episode counts for. One that crashed can't beat any that finished.

    Leaving it out would score only the survivors, and where steps cost, its own return would make
    crashing pay.
    """
    finished = [score.episode_return for score in scores if not score.crashed]
    worst = min(finished, default=math.inf)
    return [
        min(score.episode_return, worst) if score.crashed else score.episode_return
        for score in scores
    ]


def step_limit(max_steps: int, recent: Mapping[str, Sequence[float]]) -> int:
    """Return the length from which an episode is taken for endless, given training's `recent`."""
    longest = max(recent.get("episode_length") or [0])
    return int(max(max_steps, _LONGER_THAN_IN_TRAINING * longest))


class Scorekeeper:
    """Adds up the return and length of each stream's episode, across unrolls.

    Streams are numbered from 0 to `streams` - 1. Only episodes seen from their start get a score.
    """

    def __init__(self, streams: int) -> None:
        self._returns = np.full(streams, np.nan)  # NaN until a stream's first episode begins.
        self.lengths = np.zeros(streams, np.int64)
        """The steps so far of each stream's episode."""

    def so_far(self, stream: int) -> Score:
        """Return the score of the episode that a stream has under way."""
        return Score(stream, float(self._returns[stream]), int(self.lengths[stream]))

    def add(self, unrolls: Unrolls) -> list[Score]:
        """Take the next unroll of some streams, and return the episodes that end, in time order.

        Those that a fault cut short are among them, as `crashed`.
        """
        streams = unrolls.streams
        scores = []
        returns = np.where(unrolls.is_first[0], 0.0, self._returns[streams])
        lengths = np.where(unrolls.is_first[0], 0, self.lengths[streams])
        for t in range(1, len(unrolls.reward)):
            reward = unrolls.scored_reward[t]
            first = unrolls.is_first[t]
            last = unrolls.is_last[t]
            # A first row that follows no last row means that the episode was interrupted.
            scores += [
                Score(int(streams[i]), float(returns[i]), int(lengths[i]), crashed=True)
                for i in np.flatnonzero(first & ~unrolls.is_last[t - 1] & ~np.isnan(returns))
            ]
            returns = np.where(first, 0.0, returns + reward)
            lengths = np.where(first, 0, lengths + 1)
            scores += [
                Score(int(streams[i]), float(returns[i]), int(lengths[i]))
                for i in np.flatnonzero(last & ~first & ~np.isnan(returns))
            ]
        self._returns[streams] = returns
        self.lengths[streams] = lengths
        return scores


class RowScorekeeper:
    """Adds up the return and length of each stream's episode, a row at a time.

    It is for whoever acts, and so makes no unrolls. Streams are numbered from 0 to `streams` - 1.
    """

    def __init__(self, streams: int) -> None:
        self.steps = 0
        """The steps of all streams, in all episodes."""
        self.lengths = np.zeros(streams, np.int64)
        """The steps so far of each stream's episode."""
        self._returns = np.zeros(streams)
        self._agent_returns: dict[int, Array] = {}  # By stream, if the env has many agents.
        self._is_last = np.zeros(streams, bool)
        self._has_begun = np.zeros(streams, bool)  # The episode has had an action, and not ended.

    def add(self, streams: Array, rows: Rows) -> list[Score]:
        """Take the next row of each of `streams`, and return the episodes that this ends.

        A first row ends an episode that had begun, as `crashed`.
        """
        scores = []
        rewards = rows.raw_reward if isinstance(rows.raw_reward, np.ndarray) else rows.reward
        opening = streams[rows.is_first]
        for stream in opening.tolist():
            if self._has_begun[stream]:
                scores.append(self.abandon(stream))
        self.steps += len(streams) - len(opening)
        self._returns[streams] += rewards
        self.lengths[streams] += 1
        if len(opening):
            self._returns[opening] = 0.0
            self.lengths[opening] = 0
        if isinstance(rows.observation, dict) and ROW in rows.observation:
            each = zip(streams.tolist(), agent_returns(rows.observation), strict=True)
            self._agent_returns.update(each)
        self._is_last[streams] = rows.is_last
        for stream in streams[rows.is_last].tolist():
            if self._has_begun[stream]:
                scores.append(self._end(stream, crashed=False))
        return scores

    def note_actions(self, streams: Array) -> None:
        """Hear that the newest rows of `streams` have been answered.

        An episode begins with its first action, so an env that fails before that has lost none.
        """
        self._has_begun[streams] = ~self._is_last[streams]

    def is_mid_episode(self, stream: int) -> bool:
        """Say whether a stream's episode has completed a step, and has not ended."""
        return bool(self._has_begun[stream] and self.lengths[stream])

    def abandon(self, stream: int) -> Score:
        """End a stream's episode as crashed, and return its score so far."""
        return self._end(stream, crashed=True)

    def _end(self, stream: int, *, crashed: bool) -> Score:
        self._has_begun[stream] = False
        return Score(
            stream,
            episode_return=float(self._returns[stream]),
            length=int(self.lengths[stream]),
            agent_returns=tuple(map(float, self._agent_returns.get(stream, ()))),
            crashed=crashed,
        )
