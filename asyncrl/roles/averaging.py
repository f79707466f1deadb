"""A running mean of a policy's weights, which is what a checkpoint holds.

Each gradient step moves the policy a little at random. A run acts with hundreds of versions in one
episode, so its returns are those of their blend, while any one of them may play far worse.
"""

from collections.abc import Mapping

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.nets.features import SCALE


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013) over about `share` of the updates."""

    def __init__(self, share: float) -> None:
        self.weights: dict[str, Array] = {}
        self._share = share
        self._updates = 0

    def add(self, weights: Mapping[str, Array], updates: int) -> None:
        """Take in the weights as they are after the run's first `updates` updates."""
        kept = 0.0
        if self._share and self._updates:
            kept = (self._updates / updates) ** (1 / self._share)
        self._updates = updates
        self.weights = {name: self._blend(name, new, kept) for name, new in weights.items()}

    def _blend(self, name: str, new: Array, kept: float) -> Array:
        """Counts, flags and single numbers, such as a rate of exploration, are the newest."""
        old = self.weights.get(name)
        if not kept or old is None or new.dtype.kind != "f" or not new.ndim:
            return new
        if name.endswith(SCALE):  # It falls by orders of size once a feature begins to vary.
            old = np.minimum(old, 2 * new)
        return np.asarray(new + kept * (old - new), new.dtype)
