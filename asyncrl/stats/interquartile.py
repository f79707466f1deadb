"""The interquartile mean of runs' scores, and its bootstrap interval.

See Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
FEWEST_FOR_INTERVAL = 3
"""Resampling two runs only gives their range, which misses the true median half of the time."""
_RESAMPLES = 10_000
_SEED = 0


def interquartile_mean(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the mean along the last axis, without the lowest and the highest quarter.

    A quarter is rounded down, so of fewer than four scores this is the mean.
    """
    count = scores.shape[-1]
    cut = count // 4
    return np.asarray(np.sort(scores, axis=-1)[..., cut : count - cut].mean(axis=-1))


def bootstrap_interval(scores: NDArray[np.float64]) -> tuple[float, float] | None:
    """Return the percentile interval of the interquartile mean of `[runs]` scores, if any.

    The same scores, in any order, always give the same interval.
    """
    if len(scores) < FEWEST_FOR_INTERVAL:
        return None
    resamples = np.random.default_rng(_SEED).choice(np.sort(scores), (_RESAMPLES, len(scores)))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(interquartile_mean(resamples), [tail, 1 - tail])
    return float(low), float(high)
