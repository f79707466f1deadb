"""Dense layers, written once for NumPy arrays and torch tensors. The engine must equal them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from asyncrl.data.trees import Array, Tree
from asyncrl.nets.arrays import Values, library
from asyncrl.nets.memory import memory_cell

_IN_NUMPY: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, np.zeros(x.shape[-1], x.dtype), out=x),  # A scalar is slower.
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0)), out=x),
}


def activate(x: Values, activation: str) -> Values:
    """Apply the activation of that name. An array is overwritten."""
    if isinstance(x, np.ndarray):
        return _IN_NUMPY[activation](x)
    return getattr(sys.modules["torch"].nn.functional, activation)(x)


def dense_layers(
    x: Values, layers: Sequence[tuple[Values, Values]], activation: str, activate_last: bool = False
) -> Values:
    """Pass `x`, [N, inputs], through each weight, [..., inputs, outputs], and its bias."""
    for number, (weight, bias) in enumerate(layers, 1):
        x = x @ weight
        x += bias
        if activate_last or number < len(layers):
            x = activate(x, activation)
    return x


class Layers:
    """The memory and dense layers that a built-in policy acts with, with one set of weights."""

    PREFIXES = "layer", "memory."
    """The names of its weights begin so."""

    def __init__(self, model: Mapping[str, Any], weights: Mapping[str, Values]) -> None:
        self._activation = model["activation"]
        self._cell = memory_cell(model)
        self._weights = weights
        self._dense = []
        for number in takewhile(lambda number: f"layer{number}.weight" in weights, count()):
            weight = weights[f"layer{number}.weight"].T
            if isinstance(weight, np.ndarray):
                weight = weight.copy()  # NumPy's products are faster in this order.
            self._dense.append((weight, weights[f"layer{number}.bias"]))

    def __call__(self, x: Values, state: Tree = ()) -> tuple[Values, Tree]:
        """Return the outputs, and the next state of the memory."""
        if cell := self._cell:
            projected = x @ self._weights["memory.input"] + self._weights["memory.bias"]
            state = cell(projected, state, self._weights["memory.recurrent"])
            x = library(x).concatenate([x, state[:, : cell.size]], 1)
        return dense_layers(x, self._dense, self._activation), state
