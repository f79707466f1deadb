"""Batch or layer normalisation and an activation, as one autograd node whose passes are kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asyncrl.engine.layout import ACTIVATIONS, IDENTITY, NormCall
from asyncrl.engine.library import pack_arguments
from asyncrl.engine.runner import (
    Engine,
    gradients_by_autograd,
    launch,
    needs_autograd,
)

Normalized = tuple[Tensor, Tensor, Tensor]
"""The outputs; and without gradients, the mean and the variance that were used."""


def normalize(
    engine: Engine,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    is_batch: bool,
    activation: str | None,
    plain: Callable[[Tensor, Tensor, Tensor], Normalized],
) -> Normalized:
    """Standardise `x`, [networks, N, size], over N if `is_batch` or else over size, and activate.

    `scale` and `shift` are [networks, 1, size]. `plain(x, scale, shift)` is the same in torch, for
    a gradient that is itself differentiated.
    """
    if x.ndim != 3 or not scale.shape == shift.shape == (len(x), 1, x.shape[2]):
        raise ValueError(f"a scale of {tuple(scale.shape)} can't normalise {tuple(x.shape)}")
    run: Callable[..., Normalized] = _Node.apply
    inputs = (tensor.contiguous() for tensor in (x, scale, shift))
    return run(
        engine, plain, (is_batch, ACTIVATIONS[activation] if activation else IDENTITY), *inputs
    )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, engine: Engine, plain: Any, kind: Any, x: Tensor, scale: Tensor, shift: Tensor
    ) -> Normalized:
        is_batch, _ = kind
        y = torch.empty_like(x)
        mean = x.new_empty(scale.shape if is_batch else (*x.shape[:2], 1))
        variance = torch.empty_like(mean)
        arrays = x, y, scale, shift, mean, variance
        launch(engine.library.normalize_forward, [_pack(kind, arrays)])
        context.own = engine, plain, kind
        context.save_for_backward(*arrays)
        context.mark_non_differentiable(mean, variance)
        return y, mean, variance

    @staticmethod
    def backward(context: Any, gradient: Tensor, *of_statistics: Tensor) -> Any:
        engine, plain, kind = context.own
        arrays = x, _, scale, shift, _, _ = context.saved_tensors
        if needs_autograd(gradient):
            inputs = [x, scale, shift]
            found = gradients_by_autograd(lambda *own: plain(*own)[0], inputs, gradient)
            return None, None, None, *found
        of_x = torch.empty_like(x)
        of_scale = torch.zeros_like(scale)
        of_shift = torch.zeros_like(shift)
        arrays += of_x, gradient.contiguous(), of_scale, of_shift
        launch(engine.library.normalize_backward, [_pack(kind, arrays)])
        return None, None, None, of_x, of_scale, of_shift


def _pack(kind: tuple[int, int], arrays: tuple[Tensor, ...]) -> bytes:
    """Pack a `NormCall`, given its first two fields and its arrays in their order."""
    return pack_arguments(NormCall(*kind, *arrays[0].shape, *(x.data_ptr() for x in arrays)))
