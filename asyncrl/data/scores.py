"""Work out episodes' returns from their rows."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asyncrl.data.rows import Unrolls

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
