"""The few operations that NumPy and torch spell differently, so that one formula serves both."""

import sys
from typing import Any, TypeAlias

import numpy as np

from asyncrl.data.trees import Array, is_on_gpu

Values: TypeAlias = Any
"""A NumPy array while acting, a torch tensor while learning."""


def library(values: Values) -> Any:
    """Return the module that `values` belongs to, without importing torch."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def like(array: Array, values: Values) -> Values:
    """Return `array` in the library, and on the device, of `values`."""
    if isinstance(values, np.ndarray):
        return np.asarray(array)
    return library(values).asarray(array, device=values.device)


class Constant:
    """An array that a formula needs on whichever device it runs. It goes to each only once."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._on_gpus: dict[Any, Values] = {}

    def like(self, values: Values) -> Values:
        """Return the array in the library, and on the device, of `values`."""
        if not is_on_gpu(values):
            return like(self._array, values)
        if values.device not in self._on_gpus:
            self._on_gpus[values.device] = like(self._array, values)
        return self._on_gpus[values.device]


def as_float(values: Values) -> Values:
    """Convert to float32."""
    return values.astype(np.float32) if isinstance(values, np.ndarray) else values.float()


def repeat_rows(row: Values, count: int) -> Values:
    """Return `count` rows that equal `row`."""
    return row[None].repeat(count, 0) if isinstance(row, np.ndarray) else row.expand(count, -1)


def log_softmax(logits: Values) -> Values:
    """Normalise over the last axis."""
    if not isinstance(logits, np.ndarray):
        return logits.log_softmax(-1)
    shifted = logits - np.maximum.reduce(logits, -1, keepdims=True)
    shifted -= np.log(np.add.reduce(np.exp(shifted), -1, keepdims=True))
    return shifted


def pick(values: Values, index: Values) -> Values:
    """Return `values[n, k, index[n, k]]`, for an index of any dtype."""
    if not isinstance(values, np.ndarray):
        return values.gather(-1, index.long()[..., None])[..., 0]
    starts = np.arange(0, values.size, values.shape[-1]).reshape(index.shape)
    return values.take(starts + index.astype(np.int64))


def softplus(values: Values) -> Values:
    """Return log(1 + exp(values)), without overflow."""
    xp = library(values)
    return xp.logaddexp(values, xp.zeros_like(values))


def sigmoid(values: Values) -> Values:
    """Return 1 / (1 + exp(-values)), without overflow."""
    return 0.5 * np.tanh(0.5 * values) + 0.5 if isinstance(values, np.ndarray) else values.sigmoid()
