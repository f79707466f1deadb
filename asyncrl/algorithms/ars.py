"""Augmented Random Search (Mania et al., 2018), in the version that the paper calls V2."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from pydantic import Field

from asyncrl.algorithms.evolution import EvolutionLearner, EvolutionSettings
from asyncrl.algorithms.settings import Schedule, load_presets
from asyncrl.data import Results


class ARS(EvolutionLearner):
    """Steps along the best perturbations, each weighted by its pair's difference in return."""

    class Settings(EvolutionSettings):
        batch: int = Field(16, ge=1, le=1 << 16)
        lr: Schedule = 0.02
        """The step size. It may be a schedule."""
        top: float = Field(1.0, gt=0, le=1)
        """The share of pairs that is used, by their better return. Under 1, that favours
        gambles over the expected return."""

    presets = load_presets("ars")
    metrics: ClassVar[tuple[str, ...]] = ("return_spread", "step_norm", "lr")

    def learn(self, batch: Results) -> Iterator[dict[str, float]]:
        """Take one step from a generation of pairs."""
        seeds, returns = self.take(batch)
        count = math.ceil(self.settings.top * len(seeds))
        best = np.argsort(-returns.max(1), kind="stable")[:count]
        direction = self.blend([seeds[pair] for pair in best], self.gains(returns[best]))
        yield self.advance(batch, direction) | {"return_spread": returns[best].std()}
