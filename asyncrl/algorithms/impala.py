"""IMPALA (Espeholt et al., 2018): one gradient step for each batch, corrected by V-trace."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from asyncrl.algorithms.on_policy import GradientSettings, OnPolicyLearner
from asyncrl.algorithms.returns import vtrace
from asyncrl.algorithms.settings import Fraction, OnPolicySettings, Schedule, load_presets
from asyncrl.data import Batch
from asyncrl.nets.tensors import to_numpy


class IMPALA(OnPolicyLearner):
    class Settings(GradientSettings, OnPolicySettings):
        unroll: int = Field(20, ge=1, le=1 << 20)
        max_lag: int = Field(2, ge=0, le=64)
        lr: Schedule = 1e-3
        gae_lambda: Fraction = 1.0
        entropy: Schedule = 0.003
        max_rho: PositiveFloat = 1.0
        """Where V-trace clips the ratios of its errors."""
        max_c: PositiveFloat = 1.0
        """Where V-trace clips the ratios of its traces."""

    shares_batches = True
    presets = load_presets("impala")
    metrics: ClassVar[tuple[str, ...]] = (
        "loss", "policy_loss", "value_loss", "entropy", "rho", "grad_norm", "lr",
    )  # fmt: skip

    def learn(self, batch: Batch) -> Iterator[dict[str, float]]:
        if not batch.valid.any():
            return
        settings, self.env_steps = self.settings, batch.env_steps
        only = None
        own: Any = slice(None)
        if self.data_parallel.size > 1:
            useful = np.flatnonzero(batch.valid.any(0))
            only = own = useful[self.data_parallel.share(len(useful))]
        outputs, valid = self.forward(batch, only), batch.valid[:, own]
        self.data_parallel.weigh(valid.sum())
        target, advantage, rho = vtrace(
            self.rewards(batch)[:, own],
            to_numpy(outputs.value),
            batch.is_terminal[1:, own],
            batch.stepped[:, own],
            to_numpy(outputs.log_prob) - batch.extras["log_prob"][:, own],
            settings.gamma,
            settings.gae_lambda,
            settings.max_rho,
            settings.max_c,
        )
        loss, metrics = self.actor_critic_loss(outputs, rho * advantage, target, valid)
        lr = self.step_size()
        norm = self.optimizer.step(loss, lr, settings.max_grad_norm)
        metrics |= {"rho": rho[valid].mean(), "grad_norm": norm, "lr": lr}
        yield metrics if math.isfinite(norm) else {"loss": math.nan}
