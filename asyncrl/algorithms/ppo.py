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
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from asyncrl.algorithms.direct import still_has
from asyncrl.algorithms.direct.ppo import DirectPPO
from asyncrl.algorithms.on_policy import GradientSettings, OnPolicyLearner
from asyncrl.algorithms.settings import OnPolicySettings, Schedule, load_presets, value_at
from asyncrl.data import Batch
from asyncrl.data.trees import Array
from asyncrl.nets.observed import Observed, take
from asyncrl.nets.tensors import to_numpy

_MAX_IMPORTANCE = 2.0  # Where the importance weight for the acting policy is clipped.
# Rows in one forward pass, without an encoder and with one. The activations of a whole batch can
# take gigabytes.
_ROWS_PER_PASS = 1 << 14
_ENCODED_ROWS_PER_PASS = 1 << 8


class _StepResult(NamedTuple):
    """What one gradient step reports."""

    grad_norm: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Minibatch:
    """The rows that `PPO.loss` reads, [N, ...]. Indexing it selects rows.

    `log_prob` is under the weights that the batch began with, and `target` is the value's.
    """

    observed: Observed
    sample: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor

    def __getitem__(self, rows: Array) -> "Minibatch":
        return Minibatch(
            observed=self.observed[rows],
            sample=take(self.sample, rows),
            log_prob=take(self.log_prob, rows),
            advantage=take(self.advantage, rows),
            target=take(self.target, rows),
        )


class PPO(OnPolicyLearner):
    """Trains on each batch for several epochs of minibatches, with the clipped objective.

    To change the algorithm, subclass it: override `loss`, and extend `Settings`.
    """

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
        """Estimate advantages once, and then take a gradient step for each minibatch."""
        if not batch.valid.any():
            return
        settings = self.settings
        self.env_steps = batch.env_steps
        rows = self.prepare(batch)
        lr = self.step_size()
        step = self._make_direct_step(rows, lr) or partial(self._step, rows, lr)
        for _ in range(settings.epochs):
            for indices in self.split(batch.valid, settings.minibatch, shuffle=True):
                shard = self.data_parallel.shard(len(indices))
                norm, metrics = step(indices[shard])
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
        shape = batch.reward.shape
        observed, sample = self.observe(batch)
        log_prob, value = self._evaluate(observed, sample, shape)
        log_importance = to_numpy(log_prob).reshape(shape)[:-1] - batch.extras["log_prob"]
        advantage, target = self.estimate(batch, to_numpy(value).reshape(shape), log_importance)
        if self.settings.normalize_advantages:
            valid_advantage = advantage[batch.valid]
            if len(valid_advantage) > 1:
                advantage = (advantage - valid_advantage.mean()) / (valid_advantage.std() + 1e-8)
        advantage *= np.exp(np.minimum(log_importance, math.log(_MAX_IMPORTANCE)))
        return Minibatch(
            observed=observed,
            sample=sample,
            log_prob=log_prob,
            advantage=self.tensor(advantage.astype(np.float32).ravel()),
            target=self.tensor(target.astype(np.float32).ravel()),
        )

    def estimate(self, batch: Batch, value: Array, log_importance: Array) -> tuple[Array, Array]:
        """Return each action's advantage, and the target for the value before it, [T, B]."""
        advantage = self.generalized_advantages(batch, value)
        return advantage, advantage + value[:-1]

    def split(self, wanted: Array, size: int, *, shuffle: bool) -> list[Array]:
        """Split the flat indices of the `wanted` rows into minibatches of about `size`.

        `wanted` is a mask, [T, B]. With memory, the rows of a stream stay together.
        """
        arrange = self.rng.permutation if shuffle else np.asarray
        # Counted on all rows, so that the ends of episodes don't change how many steps are taken.
        count = math.ceil(wanted.size / size)
        rows = np.flatnonzero(wanted)
        if not self.has_memory:
            return np.array_split(arrange(rows), min(count, len(rows)))
        streams = arrange(np.flatnonzero(wanted.any(0)))
        groups = np.array_split(streams, min(count, len(streams)))
        return [rows[np.isin(rows % wanted.shape[1], group)] for group in groups]

    def _step(self, rows: Minibatch, lr: float, indices: Array) -> _StepResult:
        """Take a gradient step on the rows at `indices`, by autograd."""
        loss, metrics = self.loss(rows[indices])
        norm = self.optimizer.step(loss, lr, self.settings.max_grad_norm)
        scalars = metrics | {"loss": loss}
        return _StepResult(norm, {name: torch.as_tensor(x).item() for name, x in scalars.items()})

    def _make_direct_step(
        self, rows: Minibatch, lr: float
    ) -> Callable[[Array], _StepResult] | None:
        """Return a faster `_step` in NumPy, or None if the loss or the network rules that out."""
        if not still_has(self, _REPLACED_BY_DIRECT):
            return None
        direct = DirectPPO.of(self.network)
        if direct is None:
            return None
        settings = self.settings
        columns = _as_arrays(rows.observed, rows.sample, rows.log_prob, rows.advantage, rows.target)
        clip = value_at(settings.clip, self.env_steps)
        bonus = value_at(settings.entropy, self.env_steps)

        def step(indices: Array) -> _StepResult:
            minibatch = [None if column is None else column.take(indices, 0) for column in columns]
            gradients, metrics = direct.loss(minibatch, clip, bonus, settings.value_weight)
            norm = self.optimizer.step_along(metrics["loss"], gradients, lr, settings.max_grad_norm)
            return _StepResult(norm, metrics)

        return step

    def _evaluate(self, observed: Observed, sample: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return the log probability and the value of every row, as [2, rows]."""
        direct = DirectPPO.of(self.network)
        if direct is not None:
            return self.tensor(direct.evaluate(*_as_arrays(observed, sample)))
        results = torch.empty((2, len(sample)), device=self.device)
        log_prob, value = results  # Views, which fill `results`.
        has_encoder = self.inputs.features.encoded_space is not None
        rows_per_pass = _ENCODED_ROWS_PER_PASS if has_encoder else _ROWS_PER_PASS
        for rows in self.split(np.ones(shape, bool), rows_per_pass, shuffle=False):
            parameters, value[rows] = self.network(observed[rows])
            log_prob[rows] = self.heads.log_prob(parameters, take(sample, rows))
        return results


_REPLACED_BY_DIRECT = (PPO.loss,)  # Noted on import, before anything can patch it.


def _as_arrays(observed: Observed, sample: Tensor, *more: Tensor) -> list[Array | None]:
    """Return the columns that `DirectPPO` takes: features, samples, masks, and then `more`."""
    tensors = observed.features, sample, observed.mask, *more
    return [None if tensor is None else tensor.numpy() for tensor in tensors]
