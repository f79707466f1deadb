"""Linear layers and their gradients in NumPy, for small networks on the CPU.

There, most of torch's time goes on its bookkeeping for each operation. Values are columns,
[features, N], since NumPy is slow along a short last axis.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.data.trees import Array
from asyncrl.nets.policy import ACTIVATIONS

Gradients = dict[Tensor, Array]
"""By parameter, each in that one's order of entries."""

_WORTH_SHARING = 1 << 22  # Multiplications, for a product to go to torch's threads.
# Each activation's derivative, from its output.
_SLOPES: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda y: np.subtract(1, square := np.square(y), out=square),
    "relu": lambda y: y > 0,
    "elu": lambda y: np.minimum(y, 0) + 1,
}


def suits_numpy(values: Tensor, *, is_small: bool = False) -> bool:
    """Say whether NumPy is the faster way to run layers on `values`.

    Torch's threads are worth its bookkeeping, unless the network `is_small`.
    """
    is_plain = values.is_cpu and values.dtype == torch.float32
    return is_plain and (is_small or torch.get_num_threads() == 1)


class Stack:
    """A sequence of linear layers, with their forward and backward passes in NumPy.

    It shares the memory of each layer's weight and bias, and so follows their training.

    A weight is [outputs, inputs], or with `transposed`, [networks, inputs, outputs]. Then each
    layer's values are [networks, features, N].
    """

    def __init__(
        self,
        layers: Sequence[Sequence[Tensor]],
        activation: str,
        *,
        activate_last: bool = False,
        transposed: bool = False,
    ) -> None:
        self._layers, self._transposed = layers, transposed
        self._activation, self._slope = ACTIVATIONS[activation], _SLOPES[activation]
        self._activated = len(layers) - (not activate_last)
        arrays = [[parameter.detach().numpy() for parameter in layer] for layer in layers]
        self._weights = [weight.mT if transposed else weight for weight, _ in arrays]
        self._biases = [bias.mT if transposed else bias[:, None] for _, bias in arrays]

    @classmethod
    def of(cls, layers: Sequence[nn.Module], activation: str, *, activate_last: bool) -> Self:
        """Return the stack of some `nn.Linear` layers."""
        pairs = [tuple(layer.parameters()) for layer in layers]
        return cls(pairs, activation, activate_last=activate_last)

    def forward(self, x: Array) -> list[Array]:
        """Return `x`, and what each layer makes of it."""
        values = [x := np.ascontiguousarray(x)]
        for number, (weight, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            x = _product(weight, x)
            x += bias
            values.append(self._activation(x) if number < self._activated else x)
        return values

    def backward(
        self,
        values: list[Array],
        gradient: Array,
        into: Gradients | None,
        *,
        of_input: bool = False,
    ) -> Array:
        """Given the output's `gradient`, add the parameters' `into` those, and return the input's.

        That is worked out only `of_input`. The output's may be overwritten.
        """
        ones = np.ones(gradient.shape[-1], gradient.dtype)  # A product sums faster than `sum`.
        for number in reversed(range(len(self._layers))):
            (weight, bias), x = self._layers[number], values[number]
            if number < self._activated:
                gradient *= self._slope(values[number + 1])
            if into is not None:
                left, right = (x, gradient) if self._transposed else (gradient, x)
                add(into, weight, _product(left, right.mT))
                add(into, bias, gradient @ ones)
            if number or of_input:
                gradient = _product(self._weights[number].mT, gradient)
        return gradient


def _product(a: Array, b: Array) -> Array:
    if a.shape[-1] == 1:  # `matmul` is slow at this.
        return np.asarray(a * b)
    if a.size * b.shape[-1] >= _WORTH_SHARING and torch.get_num_threads() > 1:
        return torch.matmul(torch.from_numpy(a), torch.from_numpy(b)).numpy()
    return np.asarray(a @ b)


def add(into: Gradients, parameter: Tensor, gradient: Array) -> None:
    """Add `gradient` to what `into` has for `parameter`."""
    if (known := into.setdefault(parameter, gradient)) is not gradient:
        known += gradient
