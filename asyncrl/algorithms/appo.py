"""Asynchronous PPO (Petrenko et al., 2020): the clipped objective, on V-trace's estimates.

Acting runs further ahead than PPO's, and each batch is used only a few times.
"""

from pydantic import Field, PositiveFloat, PositiveInt

from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.returns import vtrace
from asyncrl.algorithms.settings import Schedule, load_presets
from asyncrl.data import Batch
from asyncrl.data.trees import Array


class APPO(PPO):
    """PPO with V-trace's advantages and value targets in place of GAE's."""

    class Settings(PPO.Settings):
        unroll: int = Field(32, ge=1, le=1 << 20)
        max_lag: int = Field(2, ge=0, le=64)
        epochs: PositiveInt = 4
        entropy: Schedule = 0.003
        max_rho: PositiveFloat = 1.0
        """Where V-trace clips the ratios of its errors."""
        max_c: PositiveFloat = 1.0
        """Where V-trace clips the ratios of its traces."""

    presets = load_presets("appo")
    metrics = PPO.metrics  # A class with methods of its own must declare them again.

    def estimate(self, batch: Batch, value: Array, log_importance: Array) -> tuple[Array, Array]:
        """Return V-trace's advantage for each action, and its value target, [T, B]."""
        target, advantage, _ = vtrace(
            reward=self.rewards(batch),
            value=value,
            is_terminal=batch.is_terminal[1:],
            stepped=batch.stepped,
            log_ratio=log_importance,
            gamma=self.fitted_gamma,
            lam=self.settings.gae_lambda,
            max_rho=self.settings.max_rho,
            max_c=self.settings.max_c,
        )
        return advantage, target
