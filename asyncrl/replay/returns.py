"""Add to each row the discounted return so far, by whose spread an algorithm may scale rewards."""

from dataclasses import replace

import numpy as np

from asyncrl.data.rows import Unrolls
from asyncrl.data.samples import RETURN


class RunningReturns:
    """Follows each stream's discounted sum of rewards, from one unroll to the next."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._sums: dict[int, float] = {}  # By stream.

    def __call__(self, unrolls: Unrolls) -> Unrolls:
        """Return `unrolls` with the extra `RETURN`, which counts each action's own reward."""
        streams = unrolls.streams.tolist()
        running = np.array([self._sums.get(stream, 0.0) for stream in streams])
        running *= ~unrolls.is_first[0]
        sums = np.empty(unrolls.version.shape, np.float32)
        for t, (reward, stepped) in enumerate(
            zip(unrolls.reward[1:], unrolls.stepped, strict=True)
        ):
            running = (self._gamma * running + reward) * stepped
            sums[t] = running
        self._sums.update(zip(streams, running.tolist(), strict=True))
        return replace(unrolls, extras=unrolls.extras | {RETURN: sums})
