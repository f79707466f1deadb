"""Run linear layers: where that is faster, as one autograd node that computes in NumPy.

That node can't be differentiated twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.nets.precision import in_bfloat16
from asyncrl.nets.stack import Gradients, Stack, suits_numpy

TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
}


def dense(
    x: Tensor, layers: Sequence[nn.Module], activation: str, *, activate_last: bool
) -> Tensor:
    """Pass `x`, [N, inputs], through `layers`, with `activation` between them."""
    activated = len(layers) - (not activate_last)
    if layers and are_plain(layers) and suits_numpy(x):
        parameters = [p for layer in layers for p in layer.parameters()]
        run: Callable[..., Tensor] = _NumPyStack.apply
        return run(Stack.of(layers, activation, activate_last=activate_last), x, *parameters)
    for number, layer in enumerate(layers):
        x = TORCH_ACTIVATIONS[activation](layer(x)) if number < activated else layer(x)
    return x


def dense_from_bfloat16(
    x: Tensor, layers: Sequence[nn.Module], activation: str, *, activate_last: bool
) -> Tensor:
    """`dense`, for a CNN's thousands of bfloat16 features: the first hidden layer is so too."""
    has_hidden = len(layers) > (0 if activate_last else 1)
    if has_hidden and are_plain(layers[:1]):
        with in_bfloat16():
            x = layers[0](x)
        x, layers = TORCH_ACTIVATIONS[activation](x.float()), layers[1:]
    return dense(x, layers, activation, activate_last=activate_last)


def are_plain(layers: Sequence[nn.Module]) -> bool:
    """Say whether each layer is only a product and a bias, which NumPy can compute as well."""
    return all(is_unchanged(layer, nn.Linear) and layer.bias is not None for layer in layers)


def is_unchanged(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Say whether `module` is exactly a `kind`, with that class's own `forward`, and no hooks."""
    if type(module) is not kind or "forward" in vars(module):
        return False
    is_patched = kind.forward.__module__ != kind.__module__
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return not (is_patched or any(hooks))


class _NumPyStack(torch.autograd.Function):
    """One autograd node that runs a whole `Stack` forwards and backwards."""

    @staticmethod
    def forward(context: Any, stack: Stack, x: Tensor, *parameters: Tensor) -> Tensor:
        context.saved = stack, (values := stack.forward(x.detach().numpy().T)), parameters
        return torch.from_numpy(values[-1].T.copy())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> Any:
        stack, values, parameters = context.saved
        gradients: Gradients = {}
        is_needed, gradient = context.needs_input_grad[1], output_gradient.numpy().T.copy()
        of_input = stack.backward(values, gradient, gradients, of_input=is_needed)
        own = (torch.from_numpy(gradients[parameter]) for parameter in parameters)
        return None, torch.from_numpy(of_input.T) if is_needed else None, *own
