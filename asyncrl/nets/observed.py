"""Rows of observations, in the form that an `ActorCritic` takes."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from asyncrl.data.trees import Array, Tree, tree_get
from asyncrl.nets.tensors import to_tensor


@dataclass(frozen=True)
class Observed:
    """N rows of observations, as a network takes them.

    With memory, they are whole unrolls, [T, B] flattened, and outputs are wanted for those
    `chosen`.
    """

    features: Tensor  # [N, size]
    encoded: Tree  # [N, ...], in NumPy: what the encoder reads.
    mask: Tensor | None  # For the chosen rows only.
    state: Tensor | None = None  # [B, size]
    is_first: Tensor | None = None  # [T, B]
    chosen: Array | None = None

    def __getitem__(self, rows: Array) -> "Observed":
        """Return what the network needs in order to give its outputs for `rows`, in that order."""
        mask = None if self.mask is None else take(self.mask, rows)
        if self.state is None or self.is_first is None:
            return Observed(take(self.features, rows), tree_get(self.encoded, rows), mask)
        width = len(self.state)
        times, streams = np.divmod(rows if self.chosen is None else self.chosen[rows], width)
        kept, places = np.unique(streams, return_inverse=True)
        length = times.max() + 1
        needed = (np.arange(length)[:, None] * width + kept).ravel()
        return replace(
            Observed(take(self.features, needed), tree_get(self.encoded, needed), mask),
            state=take(self.state, kept),
            is_first=self.is_first[:length, kept],
            chosen=times * len(kept) + places,
        )


def take(values: Tensor, rows: Array) -> Tensor:
    """Return `values[rows]`, by a way that is faster."""
    return values.index_select(0, to_tensor(rows, values.device))
