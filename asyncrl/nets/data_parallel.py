"""One of several learners: each gets the whole batch, and takes the gradient of its own share.

So all keep the same normalisers and take the same steps, and only gradients are exchanged.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from asyncrl.data import AgentSpec
from asyncrl.data.trees import Array


class DataParallelGroup:
    def __init__(self, spec: AgentSpec) -> None:
        self.size, self._rank = spec.learners, spec.rank
        self._count, self._own = 1, slice(None)
        self._weight = 1.0

    def share(self, count: int) -> slice:
        """Return this learner's part of `count` rows. With too few to go round, each has all."""
        if self.size == 1:
            return slice(None)
        ends = (count * rank // self.size for rank in (self._rank, self._rank + 1))
        self._count, self._own = count, slice(*ends) if count >= self.size else slice(None)
        self.weigh(len(range(count)[self._own]))
        return self._own

    def weigh(self, rows: float) -> None:
        """Say how many rows the next losses are means of, if that is not the share's size."""
        self._weight = rows

    def average(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the mean over all learners' rows."""
        total = torch.cat([gradient, gradient.new_ones(1)]).mul_(self._weight)
        distributed.all_reduce(total)
        return total[:-1].div_(total[-1].item())

    def gather(self, values: Tensor) -> Tensor:
        """Given a value for each row of the last share, return one for every row."""
        if self._own == slice(None):
            return values
        whole = values.new_zeros(self._count)
        whole[self._own] = values
        distributed.all_reduce(whole)
        return whole

    def noise(self, rng: np.random.Generator) -> Any:
        """Return `rng`, or a stand-in that draws for every row and keeps those of the share."""
        return rng if self.size == 1 else _SharedNoise(rng, self._count, self._own)


class _SharedNoise:
    def __init__(self, rng: np.random.Generator, count: int, own: slice) -> None:
        self._rng, self._count, self._own = rng, count, own

    def standard_normal(self, shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
        return np.asarray(self._rng.standard_normal((self._count, *shape[1:]), dtype))[self._own]
