"""A GRU or an LSTM over whole unrolls as one autograd node, whose passes are kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asyncrl.engine.layout import RecurrentCall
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


def recur(
    engine: Engine,
    projected: Tensor,
    state: Tensor,
    weight: Tensor,
    is_first: Tensor,
    plain: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Return the outputs, [T * B, size], with the state cleared before each row that `is_first`.

    `projected` is the inputs' share of the gates, [T * B, gates], `state` is [B, state_size], and
    `weight` is [size, gates]. `plain(projected, state, weight)` is the same in torch, for a
    gradient that is itself differentiated.
    """
    size, gates = weight.shape
    state_size = 2 * size if gates == 4 * size else size
    shapes = (is_first.numel(), gates), (is_first.shape[1], state_size)
    if gates not in (3 * size, 4 * size) or (projected.shape, state.shape) != shapes:
        raise ValueError(
            f"a memory with a weight of {tuple(weight.shape)} takes inputs and a state of "
            f"{shapes}, not {tuple(projected.shape)} and {tuple(state.shape)}"
        )
    if not are_suitable(projected, state, weight):
        return plain(projected, state, weight)
    run: Callable[..., Tensor] = _Node.apply
    return run(engine, plain, is_first.bool().contiguous(), projected, state, weight)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        engine: Engine,
        plain: Any,
        is_first: Tensor,
        projected: Tensor,
        state: Tensor,
        weight: Tensor,
    ) -> Tensor:
        rows, size = projected.shape[0], weight.shape[0]
        states = state.new_empty((len(is_first) + 1, *state.shape))
        states[0] = state
        arrays = {
            "weight": weight.contiguous(),
            "is_first": is_first,
            "states": states,
            "saved": state.new_empty((rows, 5, size)),
        }
        outputs = state.new_empty((rows, size))
        own = {"projected": projected.contiguous(), "outputs": outputs}
        _run(engine, engine.library.recurrent_forward, arrays | own)
        context.own = engine, plain, arrays
        context.save_for_backward(projected, state, weight)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        engine, plain, arrays = context.own
        inputs = projected, state, weight = context.saved_tensors
        if needs_autograd(gradient):
            return None, None, None, *gradients_by_autograd(plain, inputs, gradient)
        size, gates = weight.shape
        of_projected = projected.new_empty(projected.shape)
        of_recalled = of_projected if gates == 4 * size else torch.empty_like(of_projected)
        of_state = state.new_zeros(state.shape)
        own = {
            "output_gradient": gradient.contiguous(),
            "projected_gradient": of_projected,
            "recalled_gradient": of_recalled,
            "carried": of_state,
        }
        _run(engine, engine.library.recurrent_backward, arrays | own)
        of_weight = arrays["states"][:-1, :, :size].flatten(0, 1).T @ of_recalled
        return None, None, None, of_projected, of_state, of_weight


def _run(engine: Engine, kernel: Kernel, arrays: dict[str, Tensor]) -> None:
    """Call `kernel` with `arrays` by their names in `RecurrentCall`, with the streams split."""
    length, streams = arrays["is_first"].shape
    size, gates = arrays["weight"].shape
    packed_size = padded(size) * padded(gates)
    ranges = engine.split(streams, length * streams * size * gates)
    fields = dict.fromkeys(RecurrentCall._fields, 0)
    fields |= {name: array.data_ptr() for name, array in arrays.items()}
    fields |= {"is_lstm": gates == 4 * size, "size": size, "length": length, "streams": streams}

    parts = []
    for part, (start, stop) in enumerate(ranges):
        address = scratch(packed_size + streams * gates, part)
        own = {"start": start, "stop": stop, "scratch": address, "scratch_size": packed_size}
        parts.append(pack_arguments(RecurrentCall(**fields | own)))
    launch(kernel, parts)
