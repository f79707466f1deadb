"""The memory of an `ActorCritic`: a GRU or LSTM, run over whole unrolls by the engine or by torch.

Torch's kernels take a whole sequence in one call, but can't be told that an episode begins inside
it. So for them a clearing step is put in before each first row of an episode. Its input shuts all
the gates, which leaves a state of exactly zero, and lets no gradient through.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.engine.recurrent import recur
from asyncrl.engine.runner import Engine, are_suitable
from asyncrl.nets.memory import Cell
from asyncrl.nets.tensors import to_tensor

_SHUT = -1e4  # Its sigmoid is 0 in any precision, whatever the state adds to it.
_LENGTH_MULTIPLE = 16  # On a CPU, torch compiles and keeps a kernel for each length that it meets.


class Memory(nn.Module):
    """A recurrent layer, with the weights of a `Cell`, and the same results as a loop over it."""

    def __init__(
        self, cell: Cell, inputs: int, generator: torch.Generator, engine: Engine | None = None
    ) -> None:
        super().__init__()
        self._cell = cell
        self._engine = engine
        self.state: Tensor | None = None
        """Where the last call for a single step left the memory. Acting goes on from there."""
        self.input, self.recurrent, self.bias = (
            nn.Parameter(torch.zeros(shape)) for shape in cell.shapes(inputs).values()
        )
        for weight in (self.input, self.recurrent):
            for gate in weight.detach().split(cell.size, 1):
                gate.copy_(nn.init.orthogonal_(torch.empty(gate.shape), generator=generator))
        # The second gate of either cell keeps the past. Left ajar, it lets gradients reach back.
        nn.init.constant_(self.bias[cell.size : 2 * cell.size], 2.0)

    def forward(self, x: Tensor, state: Tensor, is_first: Tensor) -> Tensor:
        """Map [T * B, inputs] to [T * B, size], forgetting all before each first row.

        `state` is the memory before row 0, [B, state_size], and `is_first` is [T, B], on the CPU.
        """
        if len(is_first) == 1:
            projected = torch.addmm(self.bias, x, self.input)
            [after] = self._step_by_step(is_first, projected, state, self.recurrent)
            self.state = after.detach()
            return after[:, : self._cell.size]
        if not (self._engine and are_suitable(x, state, self.recurrent)):
            return self._in_torch(x, state, is_first)

        def plain(*inputs: Tensor) -> Tensor:
            return torch.cat(self._step_by_step(is_first, *inputs))[:, : self._cell.size]

        projected = torch.addmm(self.bias, x, self.input)
        return recur(self._engine, projected, state, self.recurrent, is_first, plain)

    def _step_by_step(
        self, is_first: Tensor, projected: Tensor, state: Tensor, weight: Tensor
    ) -> list[Tensor]:
        """Return the state after each row, by a loop over the cell."""
        states = []
        keeps = ~is_first[..., None].to(state.device, non_blocking=True)
        for row, keep in zip(projected.unflatten(0, is_first.shape), keeps, strict=True):
            state = self._cell(row, state * keep, weight)
            states.append(state)
        return states

    def _in_torch(self, x: Tensor, state: Tensor, is_first: Tensor) -> Tensor:
        length, width = is_first.shape
        # Each row moves later by the clearing steps before it. All steps left over clear too.
        times = np.arange(length)[:, None] + is_first.numpy().cumsum(0)
        places = to_tensor((times * width + np.arange(width)).ravel(), x.device)
        steps = _LENGTH_MULTIPLE * math.ceil((times[-1].max() + 1) / _LENGTH_MULTIPLE)
        # Two more inputs say whether a step is real, which adds the bias, or is to clear.
        real = torch.cat([x, x.new_ones(len(x), 1), x.new_zeros(len(x), 1)], 1)
        clearing = x.new_zeros(steps * width, real.shape[1])
        clearing[:, -1] = 1
        sequence = clearing.index_copy(0, places, real).view(steps, width, -1)
        return self._run(sequence, state).flatten(0, 1).index_select(0, places)

    def _run(self, sequence: Tensor, state: Tensor) -> Tensor:
        """Map [steps, B, inputs + 2] to [steps, B, size], as `nn.GRU` or `nn.LSTM` would."""
        size = self._cell.size
        shut = torch.full_like(self.bias, _SHUT)
        shut[-size:] = 0  # The last block is no gate, but the new content.
        weights = [torch.cat([self.input, self.bias[None], shut[None]]), self.recurrent]
        options = (False, 1, 0.0, torch.is_grad_enabled(), False, False)  # No biases, one layer.
        if not self._cell.is_lstm:
            weights = [weight.T.contiguous() for weight in weights]
            return torch.gru(sequence, state[None].contiguous(), weights, *options)[0]
        weights = [_in_torchs_order(weight) for weight in weights]
        hidden_and_cell = [part[None].contiguous() for part in state.split(size, 1)]
        return torch.lstm(sequence, hidden_and_cell, weights, *options)[0]


def _in_torchs_order(weight: Tensor) -> Tensor:
    """Return an LSTM's weight, [inputs, gates], as [gates, inputs] with the output gate last."""
    input_gate, forget_gate, output_gate, content = weight.T.chunk(4)
    return torch.cat([input_gate, forget_gate, content, output_gate])
