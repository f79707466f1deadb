"""Rows of observations, in the form that a network takes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from asyncrl.data.trees import Array, Tree, tree_map
from asyncrl.nets.tensors import to_tensors

# Torch can hold these, but can't select rows of them.
_AS_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(frozen=True)
class Observed:
    """N rows of observations on a device, as a network takes them.

    With memory, they are whole unrolls, [T, B] flattened, and outputs are wanted for those
    `chosen`.
    """

    features: Tensor  # [N, size]
    encoded: Tree  # [N, ...]: what the encoder reads. Only entries of objects are in NumPy.
    mask: Tensor | None = None  # For the chosen rows only.
    state: Tensor | None = None  # [B, size]
    is_first: Tensor | None = None  # [T, B]. It can decide shapes, so it stays on the CPU.
    chosen: Tensor | None = None
    privileged: Tensor | None = None  # What only a critic may read, for the chosen rows.

    def with_privileged(self, features: Tensor) -> Tensor:
        """Return what a critic reads, given what the actor does."""
        return features if self.privileged is None else torch.cat([features, self.privileged], 1)

    def select(self, rows: Array) -> tuple["Observed", Tensor]:
        """Return what the network needs in order to give its outputs for `rows`, in that order.

        Also return `rows` on the device. Select only from whole unrolls, not from a selection.
        """
        device = self.features.device
        if self.state is None or self.is_first is None:
            index = to_tensors(rows, device)
            return Observed(*self._inputs_of(rows, index), **self._of_chosen(index)), index
        width = len(self.state)
        times, streams = np.divmod(rows, width)
        kept, places = np.unique(streams, return_inverse=True)
        length = times.max() + 1
        needed = (np.arange(length)[:, None] * width + kept).ravel()
        indices = to_tensors((rows, needed, kept, times * len(kept) + places), device)
        index, needed_index, kept_index, chosen = indices
        selection = Observed(
            *self._inputs_of(needed, needed_index),
            **self._of_chosen(index),
            state=self.state.index_select(0, kept_index),
            is_first=torch.from_numpy(self.is_first.numpy()[:length].take(kept, 1)),
            chosen=chosen,
        )
        return selection, index

    def _inputs_of(self, rows: Array, index: Tensor) -> tuple[Tensor, Tree]:
        def take(values: Tensor | Array) -> Tensor | Array:
            if not isinstance(values, Tensor):
                return np.asarray(values[rows])
            signed = values.view(_AS_SIGNED.get(values.dtype, values.dtype))
            return signed.index_select(0, index).view(values.dtype)

        return self.features.index_select(0, index), tree_map(take, self.encoded)

    def _of_chosen(self, index: Tensor) -> dict[str, Tensor]:
        columns = {"mask": self.mask, "privileged": self.privileged}
        return {name: x.index_select(0, index) for name, x in columns.items() if x is not None}
