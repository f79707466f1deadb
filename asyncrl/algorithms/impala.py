"""IMPALA (Espeholt et al., 2018): one gradient step for each batch, corrected by V-trace."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from asyncrl.algorithms.on_policy import GradientSettings, OnPolicyLearner
from asyncrl.algorithms.returns import vtrace
from asyncrl.algorithms.settings import Fraction, OnPolicySettings, Schedule, load_presets
from asyncrl.data import Batch
from asyncrl.data.trees import Array
from asyncrl.nets.tensors import to_arrays


class IMPALA(OnPolicyLearner):
    """An actor-critic that learns from unrolls of older weights, corrected by V-trace."""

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

    def learn(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Take one gradient step on the whole batch."""
        if not batch.valid.any():
            return
        settings = self.settings
        self.env_steps = batch.env_steps
        own_unrolls = self._own_unrolls(batch)
        columns = slice(None) if own_unrolls is None else own_unrolls
        outputs = self.forward(batch, only=own_unrolls)
        valid = batch.valid[:, columns]
        self.data_parallel.weigh(valid.sum())
        estimates = to_arrays({"value": outputs.value, "log_prob": outputs.log_prob})
        target, advantage, rho = vtrace(
            reward=self.rewards(batch)[:, columns],
            value=estimates["value"],
            is_terminal=batch.is_terminal[1:, columns],
            stepped=batch.stepped[:, columns],
            log_ratio=estimates["log_prob"] - batch.extras["log_prob"][:, columns],
            gamma=self.fitted_gamma,
            lam=settings.gae_lambda,
            max_rho=settings.max_rho,
            max_c=settings.max_c,
        )
        loss, metrics = self.actor_critic_loss(outputs, rho * advantage, target, valid)
        lr = self.step_size()
        step = self.optimizer.step(loss, lr, settings.max_grad_norm)
        yield metrics | {
            "loss": step.loss,
            "rho": rho[valid].mean(),
            "grad_norm": step.grad_norm,
            "lr": lr,
        }

    def _own_unrolls(self, batch: Batch) -> Array | None:
        """Return the indices of this learner's shard of the unrolls, or None if it is alone."""
        if self.data_parallel.size == 1:
            return None
        trainable = np.flatnonzero(batch.valid.any(0))
        return trainable[self.data_parallel.shard(len(trainable))]
