"""Proximal Policy Optimization (Schulman et al., 2017), with the clipped objective.

When acting overlaps learning, a batch comes from slightly older weights. The objective is then
decoupled (Hilton et al., 2022): clipping keeps the policy near the weights this batch began with,
and an importance weight corrects for those that acted, and for any move in the observation
statistics. With no lag and no normalising, that is the textbook loss.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from asyncrl.algorithms.direct import still_has
from asyncrl.algorithms.direct.ppo import DirectPPO
from asyncrl.algorithms.on_policy import GradientSettings, OnPolicyLearner
from asyncrl.algorithms.returns import generalized_advantages
from asyncrl.algorithms.settings import OnPolicySettings, Schedule, load_presets, value_at
from asyncrl.data import Batch
from asyncrl.data.trees import Array
from asyncrl.nets.observed import Observed, take
from asyncrl.nets.tensors import to_numpy

_MAX_IMPORTANCE = 2.0
# Rows, without an encoder and with one. The activations of a whole batch can take gigabytes.
_AT_ONCE, _ENCODED_AT_ONCE = 1 << 14, 1 << 8

Outcome = tuple[float, dict[str, float]]
"""Of a gradient step: the gradient's norm, and the metrics."""


@dataclass(frozen=True)
class Minibatch:
    """Rows, [N, ...]. `log_prob` is under the weights that the batch began with."""

    observed: Observed
    sample: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor

    def __getitem__(self, rows: Array) -> "Minibatch":
        observed, *columns = vars(self).values()
        return Minibatch(observed[rows], *(take(column, rows) for column in columns))


class PPO(OnPolicyLearner):
    """To change the algorithm, subclass it: override `loss`, and extend `Settings`."""

    class Settings(GradientSettings, OnPolicySettings):
        unroll: int = Field(128, ge=1, le=1 << 20)
        epochs: PositiveInt = 10
        """Passes over each batch."""
        minibatch: PositiveInt = 256
        """The most rows in a gradient step; a batch is split evenly. With memory it is split by
        stream, so this is at least one unroll."""
        clip: Schedule = 0.2
        """How far from 1 the probability ratio may gain. It may be a schedule."""
        normalize_advantages: bool = True
        """Standardise them over the batch."""

    shares_batches = True
    presets = load_presets("ppo")
    metrics: ClassVar[tuple[str, ...]] = (
        "loss", "policy_loss", "value_loss", "entropy", "kl", "clipped", "grad_norm", "lr",
    )  # fmt: skip

    def learn(self, batch: Batch) -> Iterator[dict[str, float]]:
        if not batch.valid.any():
            return
        settings, self.env_steps = self.settings, batch.env_steps
        rows, lr = self.prepare(batch), self.step_size()
        step = self._step_directly(rows, lr) or partial(self._step, rows, lr)
        for _ in range(settings.epochs):
            for chosen in self.split(batch.valid, settings.minibatch, shuffle=True):
                norm, metrics = step(chosen[self.data_parallel.share(len(chosen))])
                loss = metrics["loss"] if math.isfinite(norm) else math.nan
                yield metrics | {"loss": loss, "grad_norm": norm, "lr": lr}

    def loss(self, rows: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what to minimise, and scalars to report."""
        clip = value_at(self.settings.clip, self.env_steps)
        bonus = value_at(self.settings.entropy, self.env_steps)
        parameters, value = self.network(rows.observed)

        log_ratio = self.heads.log_prob(parameters, rows.sample) - rows.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - clip, 1 + clip)
        policy_loss = -torch.min(ratio * rows.advantage, clipped * rows.advantage).mean()
        value_loss = torch.nn.functional.mse_loss(value, rows.target)
        loss = policy_loss.add(value_loss, alpha=self.settings.value_weight)
        with torch.set_grad_enabled(bonus > 0):
            entropy = self.heads.entropy(parameters).mean()
        if bonus > 0:
            loss = loss - bonus * entropy

        with torch.no_grad():
            return loss, {
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": entropy,
                "kl": (ratio - log_ratio).mean() - 1,
                "clipped": (ratio != clipped).float().mean(),
            }

    @torch.no_grad()
    def prepare(self, batch: Batch) -> Minibatch:
        """Update the normalisers, estimate advantages, and return the batch's rows, flattened."""
        valid, shape = batch.valid, batch.reward.shape
        observed, sample = self.observe(batch)
        log_prob, value = self._evaluate(observed, sample, shape)
        log_importance = to_numpy(log_prob).reshape(shape)[:-1] - batch.extras["log_prob"]
        advantage, target = self.estimate(batch, to_numpy(value).reshape(shape), log_importance)
        if self.settings.normalize_advantages and len(own := advantage[valid]) > 1:
            advantage = (advantage - own.mean()) / (own.std() + 1e-8)
        advantage *= np.exp(np.minimum(log_importance, math.log(_MAX_IMPORTANCE)))
        estimates = (self.tensor(x.astype(np.float32).ravel()) for x in (advantage, target))
        return Minibatch(observed, sample, log_prob, *estimates)

    def estimate(self, batch: Batch, value: Array, log_importance: Array) -> tuple[Array, Array]:
        """Return each action's advantage, and the target for the value before it, [T, B]."""
        settings, outcomes = self.settings, (batch.is_terminal[1:], batch.stepped)
        advantage = generalized_advantages(
            self.rewards(batch), value, *outcomes, settings.gamma, settings.gae_lambda
        )
        return advantage, advantage + value[:-1]

    def split(self, wanted: Array, size: int, *, shuffle: bool) -> list[Array]:
        """Deal out the numbers of the `wanted` rows. With memory, a stream's stay together."""
        order = self.rng.permutation if shuffle else np.asarray
        # Counted on all rows, so that the ends of episodes don't change how many steps are taken.
        parts, rows = math.ceil(wanted.size / size), np.flatnonzero(wanted)
        if not self.has_memory:
            return np.array_split(order(rows), min(parts, len(rows)))
        streams = order(np.flatnonzero(wanted.any(0)))
        groups = np.array_split(streams, min(parts, len(streams)))
        return [rows[np.isin(rows % wanted.shape[1], group)] for group in groups]

    def _step(self, rows: Minibatch, lr: float, chosen: Array) -> Outcome:
        loss, metrics = self.loss(rows[chosen])
        norm = self.optimizer.step(loss, lr, self.settings.max_grad_norm)
        return norm, {k: torch.as_tensor(x).item() for k, x in (metrics | {"loss": loss}).items()}

    def _step_directly(self, rows: Minibatch, lr: float) -> Callable[[Array], Outcome] | None:
        """Return a faster `_step`, unless the loss or the network is another."""
        if not (still_has(self, _WORKED_OUT) and (direct := DirectPPO.of(self.network))):
            return None
        settings, estimates = self.settings, (rows.log_prob, rows.advantage, rows.target)
        columns = _as_arrays(rows.observed, rows.sample, *estimates)
        clip, bonus = (value_at(x, self.env_steps) for x in (settings.clip, settings.entropy))

        def step(chosen: Array) -> Outcome:
            own = [None if column is None else column.take(chosen, 0) for column in columns]
            gradients, metrics = direct.loss(own, clip, bonus, settings.value_weight)
            norm = self.optimizer.step_along(metrics["loss"], gradients, lr, settings.max_grad_norm)
            return norm, metrics

        return step

    def _evaluate(self, observed: Observed, sample: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return the log probability and the value of every row."""
        if direct := DirectPPO.of(self.network):
            return self.tensor(direct.evaluate(*_as_arrays(observed, sample)))
        log_prob, value = both = torch.empty((2, len(sample)), device=self.device)
        at_once = _AT_ONCE if self.inputs.features.encoded_space is None else _ENCODED_AT_ONCE
        for rows in self.split(np.ones(shape, bool), at_once, shuffle=False):
            parameters, value[rows] = self.network(observed[rows])
            log_prob[rows] = self.heads.log_prob(parameters, take(sample, rows))
        return both


_WORKED_OUT = (PPO.loss,)  # Noted now, before anything can patch them.


def _as_arrays(observed: Observed, sample: Tensor, *more: Tensor) -> list[Array | None]:
    tensors = observed.features, sample, observed.mask, *more
    return [None if tensor is None else tensor.numpy() for tensor in tensors]
