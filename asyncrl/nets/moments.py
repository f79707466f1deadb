"""Running statistics, for normalising observations and rewards.

No constant here has a unit, so multiplying the values by any number changes nothing.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.data.trees import Array

_OUTLIER = 100  # Standard deviations.
_MOST_AT_ONCE = 1 << 17  # Entries.
_LARGEST_MEAN_RETURN = 10  # After scaling.
_RECENT_BATCHES = 1000
_COMMON = 0.9  # The quantile of the rewards' sizes that a policy may come to get all the time.
_HEADROOM = 0.8
_LONGEST_HORIZON = 1000  # Steps, for a discount of 1.


class RunningMoments:
    """The mean and variance of all values so far, merged a batch at a time."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self.mean: Array = np.zeros(shape)
        self.variance: Array = np.ones(shape)

    @property
    def std(self) -> Array:
        return np.sqrt(self.variance)

    def update(self, values: Array) -> None:
        """Add `values`, [N, *shape], leaving out infinities and clipping outliers.

        Physics gives absurd values as it blows up, and one of them would swamp the rest.
        """
        if not len(values):
            return
        if values.ndim != 2 or values.size <= _MOST_AT_ONCE:
            self.merge(self._measure_robustly(values, self.mean, self.variance))
            return
        # A batch of pictures goes a few columns at a time, so that its float64 copies stay small.
        width = max(_MOST_AT_ONCE // len(values), 1)
        spans = [slice(start, start + width) for start in range(0, values.shape[1], width)]
        parts = [
            self._measure_robustly(values[:, x], self.mean[x], self.variance[x]) for x in spans
        ]
        joined = {key: np.concatenate([x[key] for x in parts]) for key in ("mean", "variance")}
        self.merge({"count": len(values), **joined})

    def _measure_robustly(self, values: Array, mean: Array, variance: Array) -> dict[str, Any]:
        """`measure`, with no infinities or outliers. `mean` and `variance` are those so far."""
        is_finite = np.isfinite(values)
        if self.count:
            reach = np.where(variance > 0, _OUTLIER * np.sqrt(variance), np.inf)
            values = np.clip(values, mean - reach, mean + reach)
        if is_finite.all():
            return measure(values)
        finite = np.ma.masked_array(values, ~is_finite, np.float64)
        return {
            "count": len(values),
            "mean": finite.mean(0).filled(mean),
            "variance": finite.var(0).filled(variance if self.count else 0),
        }

    def merge(self, other: Mapping[str, Any]) -> None:
        """Take in statistics of the form that `save` has, unless they would overflow."""
        if not other["count"]:
            return
        fraction = other["count"] / (self.count + other["count"])
        shift = other["mean"] - self.mean
        own_share = (1 - fraction) * (self.variance + fraction * shift**2)
        variance = own_share + fraction * other["variance"]
        if np.isfinite(variance).all():
            self.count += other["count"]
            self.mean = self.mean + fraction * shift
            self.variance = variance

    def as_weights(self, prefix: str) -> dict[str, Array]:
        """Return the statistics as named arrays, which `SharedMoments.load_weights` reads."""
        return {f"{prefix}/{name}": np.array(value) for name, value in self.save().items()}

    def save(self) -> dict[str, Any]:
        """Return the count, mean and variance, in the form that `load` and `merge` take."""
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def load(self, state: Mapping[str, Any]) -> None:
        """Replace the statistics by those that `save` returned."""
        self.count = state["count"]
        self.mean = state["mean"]
        self.variance = state["variance"]


def measure(values: Array) -> dict[str, Any]:
    """Return the statistics of `values`, [N, ...], in the form that `merge` takes."""
    count = len(values)
    mean = np.add.reduce(values, 0, np.float64) / count  # As `mean`, in a third of the time.
    return {"count": count, "mean": mean, "variance": np.add.reduce((values - mean) ** 2) / count}


class SharedMoments(RunningMoments):
    """A worker's copy of the learner's statistics. New values are also kept, to be sent there."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__(shape)
        self._new = RunningMoments(shape)

    def load_weights(self, weights: Mapping[str, Array], prefix: str) -> None:
        """Replace the statistics by the learner's, which `as_weights` put among the weights."""
        self.load({name: weights[f"{prefix}/{name}"].copy() for name in self.save()})

    def merge(self, other: Mapping[str, Any]) -> None:
        """Take in statistics, and also keep them for `take_new`."""
        super().merge(other)
        self._new.merge(other)

    def take_new(self) -> dict[str, Any]:
        """Return the statistics of the values since the last call, for the learner's `merge`."""
        new = self._new
        self._new = RunningMoments(self.mean.shape)
        return new.save()


class ReturnScaler:
    """Divides the rewards of unrolls by the spread of their discounted sum.

    That keeps values near 1. Where the sum is far from zero and hardly varies, as with costs of
    -95 and -100, its mean sets the scale instead. Rewards are never clipped.
    """

    def __init__(self) -> None:
        self.moments = RunningMoments()
        self._sums = np.zeros(0)  # Each stream's discounted sum of rewards so far.
        self._largest = 0.0  # The largest size of any reward so far.

    @property
    def scale(self) -> float:
        """What rewards are divided by; 0 until some have been seen."""
        if not self.moments.count:
            return 0.0
        return math.hypot(self.moments.std, self.moments.mean / _LARGEST_MEAN_RETURN)

    def __call__(self, streams: Array, reward: Array, stepped: Array, gamma: float) -> Array:
        """Update the spread and scale `reward`, [T, B]. Sums restart where `stepped` is false."""
        missing = streams.max() + 1 - len(self._sums)
        if missing > 0:
            self._sums = np.pad(self._sums, (0, missing))
        counted = self._without_first_outliers(reward)
        sums = np.empty(reward.shape)
        running = self._sums[streams]
        for t in range(len(reward)):
            running = (gamma * running + counted[t]) * stepped[t]
            sums[t] = running
        self._sums[streams] = running
        if stepped.any():
            self.moments.merge(measure(sums[stepped]))
        return reward / (self.scale or 1.0)

    def _without_first_outliers(self, reward: Array) -> Array:
        """Clip, for the statistics only, rewards far larger than any before.

        One explosion is not to set the scale for good, but a size that comes again is real.
        """
        limit = max(_OUTLIER * self.scale, self._largest) or math.inf
        self._largest = max(self._largest, float(np.abs(reward).max()))
        return np.clip(reward, -limit, limit)


class RewardScaler:
    """Divides the rewards of sampled transitions by the root mean square of all so far."""

    def __init__(self) -> None:
        self.moments = RunningMoments()

    def __call__(self, reward: Array) -> Array:
        """Add `reward`, [B], to the statistics, and return it scaled."""
        moments = self.moments
        # Counting the zeros before a sparse task's first reward would make that one enormous.
        if moments.count or reward.any():
            moments.merge(measure(reward))
        return reward / math.hypot(moments.std, moments.mean)


class ReturnSpread:
    """Follows the spread of discounted returns in sampled batches, to keep values within a range.

    It goes by the last thousand or so batches, since replay changes as the policy learns.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._batches = 0
        self._mean = 0.0
        self._square = 0.0
        self._repeated = 0.0  # The value of a large but common reward, if it came at every step.
        self._least_scale = 0.0  # What keeps all that has been seen within the limit.

    def __call__(self, reward: Array, discount: Array, returns: Array) -> Array:
        """Add a batch of transitions to the statistics, and return their `reward`, [B], scaled."""
        square = float(np.square(returns).mean())
        largest_reward = float(np.abs(reward).max())
        if math.isfinite(square + largest_reward):
            self._batches += 1
            share = 1 / min(self._batches, _RECENT_BATCHES)
            self._mean += share * (float(returns.mean()) - self._mean)
            self._square += share * (square - self._square)
            # A value looks beyond a time limit, and so may be far larger than any return.
            if_repeated = np.abs(reward) / np.maximum(1 - discount, 1 / _LONGEST_HORIZON)
            self._repeated += share * (float(np.quantile(if_repeated, _COMMON)) - self._repeated)
            largest_return = float(np.abs(returns).max())
            self._least_scale = max(self._least_scale, largest_return / self._limit, largest_reward)
        spread = math.sqrt(max(self._square - self._mean**2, 0))
        scale = max(spread, self._least_scale, self._repeated / (_HEADROOM * self._limit))
        return reward / (scale or 1.0)

    def save(self) -> dict[str, float]:
        """Return what `load` takes."""
        return {
            "batches": self._batches,
            "mean": self._mean,
            "square": self._square,
            "repeated": self._repeated,
            "least_scale": self._least_scale,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned."""
        self._batches = state["batches"]
        self._mean = state["mean"]
        self._square = state["square"]
        self._repeated = state["repeated"]
        self._least_scale = state["least_scale"]
