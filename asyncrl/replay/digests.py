"""The queue of what policies make of their own unrolls, such as gradients or returns."""

from typing import Any

import numpy as np

from asyncrl.data.digests import Digest
from asyncrl.replay.gate import Gate


class DigestQueue(Gate):
    """A batch is all the results there are, once those are `size`. No stream is waited for.

    Grants stop while more than `max_lag` batches' worth is queued or being learned from.
    """

    def __init__(self, size: int, max_lag: int) -> None:
        super().__init__(lambda: len(self._results) // size + self._learning <= max_lag)
        self._size = size
        self._results: list[Any] = []
        self._steps = self._version = 0
        self._learning = True

    @property
    def depth(self) -> float:
        """How many batches wait."""
        return len(self._results) / self._size

    def put(self, digest: Digest) -> None:
        self._results += digest.results
        self._steps += digest.steps

    def learner_is_free(self, version: int) -> None:
        self._version, self._learning = version, False

    def grant(self) -> tuple[list[int], int]:
        return super().grant()[0], self._version

    def take(self) -> Digest | None:
        """Return the learner's next batch, if it is due, with all the steps since the last."""
        if self._learning or len(self._results) < self._size:
            return None
        batch = Digest(np.zeros(0, np.int64), self._steps, self._results)
        self._results, self._steps, self._learning = [], 0, True
        return batch
