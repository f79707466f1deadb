"""Data-parallel learning: each learner gets the whole batch, and differentiates its own shard.

So all keep the same normalisers and take the same steps, and only gradients are exchanged.
"""

import numpy as np
import torch
from torch import Tensor, distributed

from asyncrl.data import AgentSpec
from asyncrl.data.trees import Array


class DataParallelGroup:
    """One learner's view of the learners that train together. It may be the only one.

    `shard` begins a gradient step, and the other methods refer to the last shard that it gave.
    """

    def __init__(self, spec: AgentSpec) -> None:
        self.size = spec.learners
        self._rank = spec.rank
        self._total_rows = 1
        self._shard = slice(None)
        self._weight = 1.0  # Of this learner's gradient in the average.

    def shard(self, count: int) -> slice:
        """Return this learner's slice of `count` rows. With too few to go round, each has all."""
        if self.size == 1:
            return slice(None)
        self._total_rows = count
        if count < self.size:
            self._shard = slice(None)
            self.weigh(count)
        else:
            start = count * self._rank // self.size
            stop = count * (self._rank + 1) // self.size
            self._shard = slice(start, stop)
            self.weigh(stop - start)
        return self._shard

    def weigh(self, rows: float) -> None:
        """Say how many rows the next losses are means of, if that is not the shard's size."""
        self._weight = rows

    def average(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the mean over all learners' rows."""
        # The weight travels as one more entry, so that one exchange sums both.
        total = torch.cat([gradient, gradient.new_ones(1)]).mul_(self._weight)
        distributed.all_reduce(total)
        return total[:-1] / total[-1]

    def gather(self, values: Tensor) -> Tensor:
        """Given a value for each row of the last shard, return one for every row."""
        if self._shard == slice(None):
            return values
        whole = values.new_zeros(self._total_rows)
        whole[self._shard] = values
        distributed.all_reduce(whole)
        return whole

    def noise(self, rng: np.random.Generator, rows: int, width: int) -> Array:
        """Return standard normal noise for the last shard, which has `rows`.

        It is drawn for all rows, as a lone learner would, so that the learners stay in step.
        """
        count = rows if self.size == 1 else self._total_rows
        return rng.standard_normal((count, width), np.float32)[self._shard]
