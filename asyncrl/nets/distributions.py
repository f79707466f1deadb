"""Distributions over one action space each, written once for NumPy arrays and torch tensors.

`parameters` turns a network's logits, [N, logit_size], into what the other methods take. A
sample is float32, [N, width], in the distribution's own units: an index from 0, or a point before
scaling and squashing. `to_action` converts it. Learning needs the sample, which clipping loses.
"""

import math
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import LeafSpace
from asyncrl.data.trees import Array
from asyncrl.nets.arrays import (
    Constant,
    Values,
    as_float,
    library,
    like,
    log_softmax,
    pick,
    softplus,
)

FORBIDDEN = -1e9  # Finite, so that 0 * log 0 is 0 and a mask of all zeros allows everything.
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_NEARLY_ONE = 0.999  # No finite sample is squashed to a bound itself.
_FLOAT32_LIMIT = 3.4e38  # As people type it.
MAX_OPTIONS = 1 << 17


class Distribution(Protocol):
    """The interface of a distribution over one leaf of an action space."""

    logit_size: int
    free_size: int
    """How many of the logits, at the end, are log standard deviations."""
    mask_size: int
    width: int
    space: Any

    def parameters(self, logits: Values, mask: Values = None, temperature: float = 1.0) -> Any:
        """Turn logits, [N, logit_size], into what the other methods take."""

    def sample(self, parameters: Any, rng: np.random.Generator) -> Values:
        """Draw a sample for each row, [N, width]."""

    def mode(self, parameters: Any) -> Values:
        """Return each row's greedy sample, [N, width]."""

    def log_prob(self, parameters: Any, sample: Values) -> Values:
        """Return the log probability, or log density, of each row's sample, [N]."""

    def entropy(self, parameters: Any) -> Values:
        """Return each row's entropy, [N]."""

    def to_action(self, sample: Array) -> Array:
        """Turn samples into values of the space."""

    def from_action(self, action: Array) -> Array:
        """Turn values of the space into samples."""

    def options(self, parameters: Array) -> Array | None:
        """Return the log probability of each value of each entry, [N, width, values], if finite."""


class MultiCategorical:
    """Independent categoricals, for any space of whole numbers. A mask has an entry per option."""

    free_size = 0

    def __init__(self, space: LeafSpace) -> None:
        start, sizes = whole_numbers(space)
        if sizes.size * sizes.max() > MAX_OPTIONS:
            raise ValueError(f"it has over {MAX_OPTIONS:,} options")
        self.space = space
        self.start = start
        sizes = sizes.astype(np.int64)
        self.width = len(sizes)
        self.logit_size = self.mask_size = int(sizes.sum())
        # Categoricals of unequal sizes are padded to the largest, to be handled in one operation.
        options = np.arange(sizes.max())
        real = options < sizes[:, None]
        self._shape = real.shape
        self._padded = not real.all()
        self._first_options = sizes.cumsum() - sizes
        self._real = Constant(real)
        self._index = Constant(np.where(real, self._first_options[:, None] + options, 0))

    def parameters(self, logits: Values, mask: Values = None, temperature: float = 1.0) -> Values:
        """Return the log probability of each option, [N, width, options]."""
        xp = library(logits)
        logits = _temper(logits, temperature)
        if mask is not None:
            logits = xp.where(mask, logits, FORBIDDEN)
        if self._padded:
            padded = logits[:, self._index.like(logits)]
            logits = xp.where(self._real.like(logits), padded, 2 * FORBIDDEN)
        return log_softmax(logits.reshape(logits.shape[0], *self._shape))

    def sample(self, parameters: Values, rng: np.random.Generator) -> Values:
        """Draw by the Gumbel-max trick."""
        return self.mode(parameters + like(rng.gumbel(size=parameters.shape), parameters))

    def mode(self, parameters: Values) -> Values:
        return as_float(parameters.argmax(-1))

    def log_prob(self, parameters: Values, sample: Values) -> Values:
        return pick(parameters, sample).sum(-1)

    def entropy(self, parameters: Values) -> Values:
        return -(library(parameters).exp(parameters) * parameters).sum((1, 2))

    def to_action(self, sample: Array) -> Array:
        return _shaped(sample.astype(np.int64) + self.start, self.space)

    def from_action(self, action: Array) -> Array:
        return (action.reshape(len(action), -1).astype(np.int64) - self.start).astype(np.float32)

    def options(self, parameters: Array) -> Array | None:
        return parameters

    def one_hot(self, sample: Array) -> Array:
        """Return samples as [N, logit_size], with a 1 for each entry's option."""
        hot = np.zeros((len(sample), self.logit_size), np.float32)
        np.put_along_axis(hot, sample.astype(np.int64) + self._first_options, 1, axis=1)
        return hot


class Categorical(MultiCategorical):
    """A single categorical distribution, for a Discrete space."""

    def __init__(self, space: LeafSpace) -> None:
        super().__init__(space)
        if self.width != 1:
            raise ValueError("it has more than one entry")


class Bernoulli:
    """A distribution over independent bits. A zero in the mask keeps its bit off."""

    free_size = 0

    def __init__(self, space: LeafSpace) -> None:
        self.start, sizes = whole_numbers(space)
        if (sizes != 2).any():
            raise ValueError("its entries don't have two values each")
        self.space = space
        self.width = self.logit_size = self.mask_size = len(sizes)

    def parameters(self, logits: Values, mask: Values = None, temperature: float = 1.0) -> Values:
        """Return the logit of each bit, [N, width]."""
        logits = _temper(logits, temperature)
        return logits if mask is None else library(logits).where(mask, logits, FORBIDDEN)

    def sample(self, parameters: Values, rng: np.random.Generator) -> Values:
        return self.mode(parameters + like(rng.logistic(size=parameters.shape), parameters))

    def mode(self, parameters: Values) -> Values:
        return as_float(parameters > 0)

    def log_prob(self, parameters: Values, sample: Values) -> Values:
        return -softplus((1 - 2 * sample) * parameters).sum(-1)

    def entropy(self, parameters: Values) -> Values:
        on = library(parameters).exp(-softplus(-parameters))
        return (on * softplus(-parameters) + (1 - on) * softplus(parameters)).sum(-1)

    def to_action(self, sample: Array) -> Array:
        return _shaped(sample.astype(np.int64) + self.start, self.space)

    def from_action(self, action: Array) -> Array:
        return (action.reshape(len(action), -1).astype(np.int64) - self.start).astype(np.float32)

    def options(self, parameters: Array) -> Array | None:
        return np.asarray(-softplus(np.stack([parameters, -parameters], -1)))


class Gaussian:
    """A diagonal Gaussian over a Box. Logits are the means, then the log standard deviations.

    A bounded entry is scaled so that -1 and 1 are its bounds; densities are in the Box's units.
    A bound of `max_bound` or more stands for infinity. By default, that is the dtype's limit.
    """

    mask_size = 0

    def __init__(self, space: LeafSpace, max_bound: float | None = None) -> None:
        if not isinstance(space, spaces.Box):
            raise ValueError("it is not a Box")
        self.space = space
        self.low, self.high = (np.ravel(x).astype(np.float64) for x in (space.low, space.high))
        self._bounded = np.maximum(-self.low, self.high) < (max_bound or _limit(space))
        low, high = np.where(self._bounded, [self.low, self.high], [[-1.0], [1.0]])
        self.centre = np.clip((low + high) / 2, self.low, self.high)
        self.scale = np.where(high > low, (high - low) / 2, 1.0)
        self.constant = float((np.log(self.scale) + _HALF_LOG_2PI).sum())
        self.width = self.free_size = len(low)
        self.logit_size = 2 * self.width

    def parameters(self, logits: Values, mask: Values = None, temperature: float = 1.0) -> Any:
        """Return the means and the log standard deviations, each [N, width]."""
        mean, log_std = logits[:, : self.width], logits[:, self.width :]
        return mean, log_std if temperature == 1 else log_std + math.log(temperature)

    def sample(self, parameters: Any, rng: np.random.Generator) -> Values:
        mean, _ = parameters
        return self.rsample(parameters, like(rng.standard_normal(mean.shape, np.float32), mean))

    def rsample(self, parameters: Any, noise: Values) -> Values:
        """Return the sample that standard normal `noise`, [N, width], stands for."""
        mean, log_std = parameters
        return mean + library(mean).exp(log_std) * noise

    def mode(self, parameters: Any) -> Values:
        return parameters[0]

    def log_prob(self, parameters: Any, sample: Values) -> Values:
        mean, log_std = parameters
        distance = (sample - mean) * library(mean).exp(-log_std)
        return (-0.5 * distance * distance - log_std).sum(-1) - self.constant

    def entropy(self, parameters: Any) -> Values:
        return parameters[1].sum(-1) + (self.constant + 0.5 * self.width)

    def to_action(self, sample: Array) -> Array:
        action = np.minimum(np.maximum(self.centre + self.scale * sample, self.low), self.high)
        return _shaped(action if self.space.low.dtype.kind == "f" else action.round(), self.space)

    def from_action(self, action: Array) -> Array:
        return np.asarray((action.reshape(len(action), -1) - self.centre) / self.scale, np.float32)

    def options(self, parameters: Array) -> Array | None:
        return None


class SquashedGaussian(Gaussian):
    """A Gaussian passed through tanh into a bounded Box. Its mode is the squashed mean."""

    def __init__(self, space: LeafSpace, max_bound: float | None = None) -> None:
        super().__init__(space, max_bound)
        if not self._bounded.all():
            raise ValueError("it is not bounded")
        nodes, weights = (x.astype(np.float32) for x in np.polynomial.hermite_e.hermegauss(32))
        self._nodes = Constant(nodes)  # For Gauss-Hermite quadrature.
        self._weights = Constant(weights / weights.sum())

    def log_prob(self, parameters: Any, sample: Values) -> Values:
        return super().log_prob(parameters, sample) - _log_tanh_slope(sample).sum(-1)

    def entropy(self, parameters: Any) -> Values:
        """Return the entropy. With no closed form, the squashing's term is found by quadrature."""
        mean, log_std = (part[..., None] for part in parameters)
        points = mean + library(mean).exp(log_std) * self._nodes.like(mean)
        weights = self._weights.like(mean)
        return super().entropy(parameters) + (_log_tanh_slope(points) * weights).sum((1, 2))

    def to_action(self, sample: Array) -> Array:
        return super().to_action(np.tanh(sample))

    def from_action(self, action: Array) -> Array:
        return np.asarray(np.arctanh(super().from_action(action).clip(-_NEARLY_ONE, _NEARLY_ONE)))


def whole_numbers(space: LeafSpace) -> tuple[Array, Array]:
    """Return the lowest value of each entry of `space`, and (as floats) how many values it has."""
    if isinstance(space, spaces.Discrete):
        start, sizes = np.asarray(space.start), np.asarray(space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        start, sizes = space.start, space.nvec
    elif isinstance(space, spaces.MultiBinary):
        start, sizes = np.zeros(space.shape), np.full(space.shape, 2)
    elif space.low.dtype.kind != "f":
        start, sizes = space.low, space.high.astype(np.float64) - space.low + 1
    else:
        raise ValueError("it is continuous")
    return np.ravel(start).astype(np.int64), np.ravel(sizes).astype(np.float64)


def _limit(space: spaces.Box) -> float:
    """Return the size from which a bound only says that the dtype can hold no more.

    A wide type is often given a narrower one's limit. The 255 of a byte is a real bound.
    """
    if space.low.dtype.kind != "f":
        return float(np.iinfo(np.int32).max)
    return min(float(np.finfo(space.low.dtype.name).max), _FLOAT32_LIMIT)


def _temper(logits: Values, temperature: float) -> Values:
    return logits if temperature == 1 else logits / temperature


def _log_tanh_slope(x: Values) -> Values:
    """Return log(1 - tanh(x)²), in a form that stays finite where tanh saturates."""
    return 2 * (math.log(2) - x - softplus(-2 * x))


def _shaped(values: Array, space: LeafSpace) -> Array:
    return values.astype(space.dtype, copy=False).reshape(len(values), *(space.shape or ()))
