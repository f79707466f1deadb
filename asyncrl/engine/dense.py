"""A stack of dense layers as one autograd node, whose passes are kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from asyncrl.engine.layout import ACTIVATIONS, BLOCK_ROWS, IDENTITY, DenseCall, Layer
from asyncrl.engine.library import Kernel, pack_arguments
from asyncrl.engine.runner import (
    Engine,
    are_suitable,
    gradients_by_autograd,
    launch,
    needs_autograd,
    padded,
    scratch,
)

_WIDE = 128  # A layer with this many inputs and outputs gains from bfloat16.
_BFLOAT16_SPEEDUP = {"amx": 4, "avx512": 2, "none": 1}


@dataclass(frozen=True)
class Stack:
    """The shape of some dense networks side by side, and how to run them."""

    engine: Engine
    sizes: tuple[int, ...]
    """The inputs, and then each layer's outputs."""
    activation: str
    activate_last: bool
    networks: int | None
    """With a number, weights are [networks, inputs, outputs], and the result has that axis too.
    With None, there is one network, whose weights are [outputs, inputs] as in `nn.Linear`."""
    has_rounded_inputs: bool
    """Whether the inputs may lose digits, as a hidden layer's do. Observations must not."""
    is_hidden: bool
    """Whether the outputs may, even if they are not activated. Values and logits must not."""

    def __call__(
        self, x: Tensor, parameters: Sequence[Tensor], plain: Callable[..., Tensor]
    ) -> Tensor:
        """Run on `x`, [N, inputs] or [networks, N, inputs], given each weight and bias in turn.

        `plain(x, *parameters)` is the same in torch, for a gradient that is itself differentiated.
        """
        if torch.is_grad_enabled():
            run: Callable[..., Tensor] = _Node.apply
            return run(self, plain, x, *parameters)
        return self.forward(x, parameters)[0]

    @cached_property
    def _layers(self) -> list[tuple[int, ...]]:
        """The fields of each `Layer` that are not addresses."""
        layers: list[tuple[int, ...]] = []
        for number, (inputs, outputs) in enumerate(pairwise(self.sizes)):
            is_activated = self.activate_last or number < len(self.sizes) - 2
            may_round = (is_activated or self.is_hidden) and (number > 0 or self.has_rounded_inputs)
            in_bfloat16 = may_round and min(inputs, outputs) >= _WIDE and self.engine.uses_bfloat16
            activation = ACTIVATIONS[self.activation] if is_activated else IDENTITY
            layers.append((inputs, outputs, self.networks is not None, activation, in_bfloat16))
        return layers

    @cached_property
    def _work_per_row(self) -> int:
        work = 0
        speedup = _BFLOAT16_SPEEDUP[self.engine.target.bfloat16]
        for inputs, outputs, _, _, in_bfloat16 in self._layers:
            work += inputs * outputs // (speedup if in_bfloat16 else 1)
        return work * (self.networks or 1)

    @cached_property
    def _scratch_size(self) -> int:
        """Room for any one packed weight, or block of rows."""
        weights = (padded(inputs) * padded(outputs) for inputs, outputs in pairwise(self.sizes))
        return max(*weights, BLOCK_ROWS * padded(max(self.sizes)))

    def forward(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the last layer's values, and the other layers'."""
        rows = x.shape[-2]
        shape = (rows,) if self.networks is None else (self.networks, rows)
        values = [x.new_empty((*shape, size)) for size in self.sizes[1:]]
        ranges = self.engine.split(rows, rows * self._work_per_row)
        self._run(self.engine.library.dense_forward, ranges, x, parameters, values)
        return values[-1], values[:-1]

    def backward(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        values: Sequence[Tensor],
        output_gradient: Tensor,
        *,
        of_x: bool,
        of_parameters: bool,
    ) -> list[Tensor | None]:
        """Return the gradients of `x` and of each parameter, with None for those not wanted."""
        rows = x.shape[-2]
        ranges = self.engine.split(rows, rows * self._work_per_row * (1 + of_parameters))
        x_gradient = x.new_empty(x.shape) if of_x else None
        # Each thread has gradients of its own, which are summed in a fixed order.
        parts = [[x.new_empty(p.shape) for p in parameters] for _ in ranges if of_parameters]
        kernel = self.engine.library.dense_backward
        self._run(kernel, ranges, x, parameters, values, output_gradient, x_gradient, parts)
        if not parts:
            return [x_gradient, *[None] * len(parameters)]
        for part in parts[1:]:
            for total, gradient in zip(parts[0], part, strict=True):
                total += gradient
        return [x_gradient, *parts[0]]

    def _run(
        self,
        kernel: Kernel,
        ranges: list[tuple[int, int]],
        x: Tensor,
        parameters: Sequence[Tensor],
        values: Sequence[Tensor],
        output_gradient: Tensor | None = None,
        x_gradient: Tensor | None = None,
        gradients: Sequence[Sequence[Tensor]] = (),
    ) -> None:
        x = x.contiguous()
        parameters = [parameter.contiguous() for parameter in parameters]

        parts = []
        for part, (start, stop) in enumerate(ranges):
            numbers = list(
                DenseCall(
                    layers=len(values),
                    networks=self.networks or 1,
                    rows=x.shape[-2],
                    start=start,
                    stop=stop,
                    shares_x=x.ndim == 2,
                    x=x.data_ptr(),
                    output_gradient=0 if output_gradient is None else output_gradient.data_ptr(),
                    x_gradient=0 if x_gradient is None else x_gradient.data_ptr(),
                    scratch=scratch(4 * self._scratch_size, part),
                    scratch_size=self._scratch_size,
                )
            )
            own = [g.data_ptr() for g in gradients[part]] if gradients else [0] * len(parameters)
            for n, shape in enumerate(self._layers):
                weight, bias = parameters[2 * n].data_ptr(), parameters[2 * n + 1].data_ptr()
                addresses = weight, bias, values[n].data_ptr(), own[2 * n], own[2 * n + 1]
                numbers += Layer._make(shape + addresses)
            parts.append(pack_arguments(numbers))
        launch(kernel, parts)


def find_stack(
    engine: Engine,
    x: Tensor,
    parameters: Sequence[Tensor],
    activation: str,
    activate_last: bool = False,
    has_rounded_inputs: bool = False,
    is_hidden: bool = False,
) -> Stack | None:
    """Return the stack that runs `x` through `parameters`, or None if that is a job for torch.

    Kernels check nothing, so this is where shapes that don't fit are kept from them.
    """
    if x.ndim < 2 or not parameters or not are_suitable(x, *parameters):
        return None
    shapes = tuple([parameter.shape for parameter in parameters])
    if x.ndim > 2 and x.shape[:-2] != shapes[0][:-2]:
        return None
    options = activate_last, has_rounded_inputs, is_hidden
    return _fit_stack(engine, x.shape[-1], shapes, activation, *options)


@lru_cache(256)
def _fit_stack(
    engine: Engine,
    inputs: int,
    shapes: tuple[tuple[int, ...], ...],
    activation: str,
    activate_last: bool,
    has_rounded_inputs: bool,
    is_hidden: bool,
) -> Stack | None:
    networks = shapes[0][0] if len(shapes[0]) == 3 else None
    sizes = inputs, *(bias[-1] if bias else 0 for bias in shapes[1::2])
    expected: list[tuple[int, ...]] = []
    for fan_in, fan_out in pairwise(sizes):
        if networks is None:
            expected += (fan_out, fan_in), (fan_out,)
        else:
            expected += (networks, fan_in, fan_out), (networks, 1, fan_out)
    if list(shapes) != expected or activation not in ACTIVATIONS:
        return None
    return Stack(engine, sizes, activation, activate_last, networks, has_rounded_inputs, is_hidden)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, stack: Stack, plain: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        output, hidden = stack.forward(x, parameters)
        context.own = stack, plain, hidden
        # A caller may change a linear output in place, and its gradient doesn't depend on it.
        context.save_for_backward(output if stack.activate_last else None, x, *parameters)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        stack, plain, hidden = context.own
        output, x, *parameters = context.saved_tensors
        needed = context.needs_input_grad[2:]
        if needs_autograd(gradient):
            inputs = [x, *parameters]
            return None, None, *gradients_by_autograd(plain, inputs, gradient)
        gradient = gradient.contiguous()
        values = [*hidden, gradient if output is None else output]
        gradients = stack.backward(
            x, parameters, values, gradient, of_x=needed[0], of_parameters=any(needed[1:])
        )
        return None, None, *gradients
