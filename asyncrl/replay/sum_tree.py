"""Draw indices in proportion to weights that keep changing."""

import numpy as np

from asyncrl.data.trees import Array

_FAN_OUT = 16  # A level costs a few NumPy calls whatever its width, so wide and shallow is fastest.


class SumTree:
    """A tree over `size` weights, in which finding an index or changing a weight takes log time.

    Each node is the sum of its children, added up afresh so that no rounding accumulates.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []  # From the leaves up, each [parents, children].
        while size > 1 or not self._levels:
            size = (size + _FAN_OUT - 1) // _FAN_OUT
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    def set(self, indices: Array, weights: Array | float) -> None:
        """Set the weights at `indices`, and the sums above them."""
        for level in self._levels:
            level.reshape(-1)[indices] = weights
            indices = indices // _FAN_OUT
            weights = level.take(indices, axis=0).sum(1)

    def find(self, fractions: Array) -> Array:
        """Return the indices at which the running sum reaches these fractions of the total.

        The fractions are from 0 to 1. An index whose weight is 0 is never returned.
        """
        indices = np.zeros(len(fractions), np.int64)
        each = np.arange(len(fractions))
        targets = fractions * self._levels[-1].sum()
        for level in reversed(self._levels):
            weights = level.take(indices, axis=0)
            ends = weights.cumsum(1)
            targets = np.clip(targets, 0, np.nextafter(ends[:, -1], 0))
            child = (ends > targets[:, None]).argmax(1)
            targets -= ends[each, child] - weights[each, child]
            indices = indices * _FAN_OUT + child
        return indices
