"""Run `nn.Linear` layers with activations between them, in the engine where it can."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from asyncrl.data import AgentSpec
from asyncrl.engine.dense import find_stack
from asyncrl.engine.runner import Engine
from asyncrl.nets.layers import activate, dense_layers
from asyncrl.nets.modules import is_unchanged
from asyncrl.nets.tensors import choose_device
from asyncrl.tracing.guards import GLOBAL_HOOKS


def choose_engine(spec: AgentSpec) -> Engine | None:
    """Return the engine that a learner is to compute with, or None for plain torch."""
    if spec.engine == "torch" or choose_device(spec.device).type != "cpu":
        return None
    return Engine(threads=spec.kernel_threads or spec.threads, bfloat16=spec.model["bfloat16"])


class MLP(nn.Module):
    """Linear layers of `sizes`, from the inputs to the outputs, with activations between them."""

    def __init__(self, sizes: Sequence[int], activation: str, engine: Engine | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.activation = activation
        self.engine = engine

    def forward(self, x: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        y = dense(x.reshape(-1, x.shape[-1]), list(self.layers), self.activation, self.engine)
        return y.view(*x.shape[:-1], y.shape[-1])


def dense(
    x: Tensor,
    layers: Sequence[Any],
    activation: str,
    engine: Engine | None,
    *,
    activate_last: bool = False,
    has_rounded_inputs: bool = False,
) -> Tensor:
    """Pass `x`, [N, inputs], through `layers`. The keywords are those of the engine's `Stack`.

    If a layer is of another class or has hooks, each is called in the ordinary way.
    """

    def plain(x: Tensor, *parameters: Tensor) -> Any:
        pairs = [(w.T, b) for w, b in zip(parameters[::2], parameters[1::2], strict=True)]
        return dense_layers(x, pairs, activation, activate_last)

    if engine and are_plain(layers) and not any(GLOBAL_HOOKS):
        parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
        stack = find_stack(engine, x, parameters, activation, activate_last, has_rounded_inputs)
        if stack:
            return stack(x, parameters, plain)
    for number, layer in enumerate(layers, 1):
        x = layer(x)
        if activate_last or number < len(layers):
            x = activate(x, activation)
    return x


def are_plain(layers: Sequence[nn.Module]) -> bool:
    """Say whether each layer is only a product and a bias, which can be computed without it."""
    return all(is_unchanged(layer, nn.Linear) and layer.bias is not None for layer in layers)
