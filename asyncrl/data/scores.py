"""Work out episodes' returns from their rows."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asyncrl.data.rows import Unrolls

_LONGER_THAN_IN_TRAINING = 10


class Score(NamedTuple):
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
    worst = min((s.episode_return for s in scores if not s.crashed), default=math.inf)
    return [min(s.episode_return, worst) if s.crashed else s.episode_return for s in scores]


def step_limit(max_steps: int, recent: Mapping[str, Sequence[float]]) -> int:
    """Return the length from which an episode is taken for endless, given training's `recent`."""
    longest = max(recent.get("episode_length") or [0])
    return int(max(max_steps, _LONGER_THAN_IN_TRAINING * longest))


class Scorekeeper:
    """Follows streams 0 to `streams` - 1 across unrolls. Only episodes seen whole get a score."""

    def __init__(self, streams: int) -> None:
        self._returns = np.full(streams, np.nan)
        self.lengths = np.zeros(streams, np.int64)
        """Of the episodes under way."""

    def so_far(self, stream: int) -> Score:
        """Return the score of the episode that a stream has under way."""
        return Score(stream, float(self._returns[stream]), int(self.lengths[stream]))

    def add(self, unrolls: Unrolls) -> list[Score]:
        """Take the next unroll of some streams, and return the episodes that end, in time order.

        Those that a fault cut short are among them, as `crashed`.
        """
        streams, scores = unrolls.streams, []
        returns = np.where(unrolls.is_first[0], 0.0, self._returns[streams])
        lengths = np.where(unrolls.is_first[0], 0, self.lengths[streams])
        for t in range(1, len(unrolls.reward)):
            reward, first, last = unrolls.scored_reward[t], unrolls.is_first[t], unrolls.is_last[t]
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
        self._returns[streams], self.lengths[streams] = returns, lengths
        return scores
