"""GRU (Cho et al., 2014) and LSTM cells, written once for NumPy arrays and torch tensors."""

from collections.abc import Mapping
from typing import Any

from asyncrl.nets.arrays import Values, library, sigmoid


class Cell:
    """The arithmetic of one GRU or LSTM step. The caller holds the weights.

    A state is one vector, which begins as zeros. Its first `size` entries are the output.
    """

    def __init__(self, model: Mapping[str, Any]) -> None:
        self.is_lstm = model["memory"] == "lstm"
        self.size: int = model["memory_size"]
        self.state_size = self.size * (2 if self.is_lstm else 1)

    def shapes(self, inputs: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight. `projected` is `x @ input + bias`."""
        gates = self.size * (4 if self.is_lstm else 3)
        return {"input": (inputs, gates), "recurrent": (self.size, gates), "bias": (gates,)}

    def __call__(self, projected: Values, state: Values, recurrent: Values) -> Values:
        """Return the next state, [N, state_size]."""
        xp, size = library(state), self.size
        if self.is_lstm:
            gates = projected + state[:, :size] @ recurrent
            opened = sigmoid(gates[:, : 3 * size])
            enter, keep, show = opened[:, :size], opened[:, size:-size], opened[:, -size:]
            cell = keep * state[:, size:] + enter * xp.tanh(gates[:, -size:])
            return xp.concatenate([show * xp.tanh(cell), cell], 1)
        recalled = state @ recurrent
        opened = sigmoid(projected[:, :-size] + recalled[:, :-size])
        proposal = xp.tanh(projected[:, -size:] + opened[:, :size] * recalled[:, -size:])
        return proposal + opened[:, size:] * (state - proposal)


def memory_cell(model: Mapping[str, Any]) -> Cell | None:
    """Return the cell that `model.memory` asks for, or None."""
    return None if model["memory"] == "none" else Cell(model)
