"""Evolution Strategies (Salimans et al., 2017): mirrored noise, and Adam."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from asyncrl.algorithms.evolution import EvolutionLearner, EvolutionSettings
from asyncrl.algorithms.settings import Schedule, load_presets
from asyncrl.data import AgentSpec, Results
from asyncrl.data.trees import Array

_BETAS = 0.9, 0.999


def centred_ranks(returns: Array) -> Array:
    """Spread `returns` evenly from -0.5 to 0.5, in their order. Ties share their mean rank."""
    _, places, counts = np.unique(returns, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts + 1) / 2
    return np.asarray(ranks[places].reshape(returns.shape) / (returns.size - 1) - 0.5)


class ES(EvolutionLearner):
    """Estimates the return's gradient from all mirrored pairs, and ascends it with Adam."""

    class Settings(EvolutionSettings):
        lr: Schedule = 0.02
        """Adam's step size. It may be a schedule."""
        weight_decay: NonNegativeFloat = 0.005
        """How strongly the weights are pulled to zero."""
        ranks: bool = False
        """Follow the returns' ranks, as the paper does. That shrugs off outliers, but prefers a
        sure small return to a gamble that is worth more."""

    presets = load_presets("es")
    metrics: ClassVar[tuple[str, ...]] = ("return_spread", "step_norm", "lr")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.adam: dict[str, Any] = {"steps": 0, "momentum": 0.0, "second_moment": 0.0}

    def learn(self, batch: Results) -> Iterator[dict[str, float]]:
        """Take one step from a generation of pairs."""
        seeds, returns = self.take(batch)
        if self.settings.ranks:
            ranks = centred_ranks(returns)
            gains = ranks[:, 0] - ranks[:, 1]
        else:
            gains = self.gains(returns)
        gradient = self.blend(seeds, gains / 2)
        flat = np.concatenate([self.network[name].ravel() for name in sorted(self.network)])
        direction = self.adapt(gradient - self.settings.weight_decay * flat)
        yield self.advance(batch, direction) | {"return_spread": returns.std()}

    def adapt(self, gradient: Array) -> Array:
        """Update Adam's averages with `gradient`, and return Adam's direction."""
        (first, second), steps = _BETAS, self.adam["steps"] + 1
        momentum = first * self.adam["momentum"] + (1 - first) * gradient
        moment = second * self.adam["second_moment"] + (1 - second) * gradient**2
        self.adam = {"steps": steps, "momentum": momentum, "second_moment": moment}
        spread = np.sqrt(moment / (1 - second**steps)) + 1e-8
        return np.asarray(momentum / (1 - first**steps) / spread)

    def save(self) -> dict[str, Any]:
        """Return all that resuming needs, with Adam's averages."""
        return super().save() | {"optimizer": self.adam}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned."""
        super().load(state)
        self.adam = state["optimizer"]
