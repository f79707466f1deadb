"""Proximal Policy Optimization (Schulman et al., 2017), with the clipped objective.

When acting overlaps learning, a batch comes from slightly older weights. The objective is then
decoupled (Hilton et al., 2022): clipping keeps the policy near the weights this batch began with,
and an importance weight corrects for those that acted, and for any move in the observation
statistics. With no lag and no normalising, that is the textbook loss.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from asyncrl.algorithms.on_policy import GradientSettings, OnPolicyLearner
from asyncrl.algorithms.settings import OnPolicySettings, Schedule, Width, load_presets, value_at
from asyncrl.data import AgentSpec, Batch
from asyncrl.data.trees import Array
from asyncrl.nets.observed import Observed
from asyncrl.nets.optimizer import Scalar
from asyncrl.nets.tensors import to_numpy
from asyncrl.nets.trust_region import StepShare, shortened

_MAX_IMPORTANCE = 2.0  # Where the importance weight for the acting policy is clipped.
# Rows in one forward pass, without an encoder and with one. The activations of a whole batch can
# take gigabytes.
_ROWS_PER_PASS = 1 << 14
_ENCODED_ROWS_PER_PASS = 1 << 8
_BITS_OF_A_SIZE = 6  # Significant bits. Rounding a minibatch up to them adds at most a 32nd.


@dataclass(frozen=True)
class Minibatch:
    """The rows that `PPO.loss` reads, [N, ...]. Indexing it selects rows.

    `log_prob` is under the weights that the batch began with, and `target` is the value's. The
    last three are one number each: what two schedules and `learn.max_kl` now come to.
    """

    observed: Observed
    sample: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor
    clip: Tensor
    entropy_weight: Tensor | None  # None for 0.
    step_share: Tensor | None = None

    def __getitem__(self, rows: Array) -> "Minibatch":
        observed, index = self.observed.select(rows)
        return Minibatch(
            observed=observed,
            sample=self.sample.index_select(0, index),
            log_prob=self.log_prob.index_select(0, index),
            advantage=self.advantage.index_select(0, index),
            target=self.target.index_select(0, index),
            clip=self.clip,
            entropy_weight=self.entropy_weight,
            step_share=self.step_share,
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
        """The most rows in a gradient step; a batch is split evenly, with a few rows repeated to
        round the size. With memory it is split by stream, so this is at least one unroll."""
        clip: Schedule = 0.2
        """How far from 1 the probability ratio may gain. It may be a schedule."""
        normalize_advantages: bool = True
        """Standardise them over the batch."""
        max_kl: PositiveFloat | None = None
        """Shorten the policy's steps, from a thousandth at first, so that a batch moves it about
        this far. It is 0.002 when `init.run` is a clone."""
        freeze_statistics: bool = False
        """Keep the observations' statistics as `init.run` had them, since a change in them moves
        the policy too. It is true when that run is a clone."""
        critic_hidden: list[Width] | None = Field(None, max_length=64)
        """The width of each of the critic's dense layers, which are then its own whatever
        `model.shared` says. Unset, it is `model.hidden`."""

    shares_batches = True
    presets = load_presets("ppo")
    metrics: ClassVar[tuple[str, ...]] = (
        "loss", "policy_loss", "value_loss", "entropy", "kl", "clipped", "grad_norm", "lr",
    )  # fmt: skip

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self._step_share = StepShare(self.settings.max_kl) if self.settings.max_kl else None

    def finish_building(self) -> None:
        super().finish_building()
        named = self.network.named_parameters()
        self._policy_parameters = [x for n, x in named if not n.startswith(("critic.", "value."))]

    def measure(self, *arguments: Any, **keywords: Any) -> None:
        if not (self.settings.freeze_statistics and self.inputs.moments.count):
            super().measure(*arguments, **keywords)

    def learn(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Estimate advantages once, and then take a gradient step for each minibatch."""
        if not batch.valid.any():
            return
        settings = self.settings
        self.env_steps = batch.env_steps
        rows = self.prepare(batch)
        lr = self.step_size()
        for _ in range(settings.epochs):
            for indices in self.split(batch.valid, settings.minibatch, shuffle=True):
                minibatch = rows[indices[self.data_parallel.shard(len(indices))]]
                yield self.run_update(self.update, minibatch, lr=lr)
        if self._step_share:
            self._step_share.adapt(self._divergence(rows, batch))

    def update(self, rows: Minibatch, lr: Scalar) -> dict[str, Any]:
        """Take a gradient step on a minibatch, and return the metrics."""
        loss, metrics = self.loss(rows)
        with shortened(self._policy_parameters, rows.step_share):
            step = self.optimizer.step(loss, lr, self.settings.max_grad_norm)
        return metrics | {"loss": step.loss, "grad_norm": step.grad_norm}

    def loss(self, rows: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what to minimise, and scalars to report."""
        parameters, value = self.network(rows.observed)

        log_ratio = self.heads.log_prob(parameters, rows.sample) - rows.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - rows.clip, 1 + rows.clip)
        policy_loss = -torch.min(ratio * rows.advantage, clipped * rows.advantage).mean()
        value_loss = torch.nn.functional.mse_loss(value, rows.target)
        loss = policy_loss.add(value_loss, alpha=self.settings.value_weight)
        with torch.set_grad_enabled(rows.entropy_weight is not None):
            entropy = self.heads.entropy(parameters).mean()
        if rows.entropy_weight is not None:
            loss = loss - rows.entropy_weight * entropy

        with torch.no_grad():
            return loss, {
                "policy_loss": policy_loss.detach(),
                "value_loss": value_loss.detach(),
                "entropy": entropy.detach(),
                "kl": (ratio - log_ratio).mean() - 1,
                "clipped": (ratio != clipped).float().mean(),
            }

    @torch.no_grad()
    def prepare(self, batch: Batch) -> Minibatch:
        """Update the normalisers, estimate advantages, and return the batch's rows, flattened."""
        shape = batch.reward.shape
        observed, sample = self.observe(batch)
        evaluated = self._evaluate(observed, sample, shape)
        log_prob, value = to_numpy(evaluated).reshape(2, *shape)
        log_importance = log_prob[:-1] - batch.extras["log_prob"]
        advantage, target = self.estimate(batch, value, log_importance)
        if self.settings.normalize_advantages:
            valid_advantage = advantage[batch.valid]
            if len(valid_advantage) > 1:
                advantage = (advantage - valid_advantage.mean()) / (valid_advantage.std() + 1e-8)
        advantage *= np.exp(np.minimum(log_importance, math.log(_MAX_IMPORTANCE)))
        entropy_weight = value_at(self.settings.entropy, self.env_steps)
        estimates = self.tensor(np.array([advantage.ravel(), target.ravel()], np.float32))
        return Minibatch(
            observed=observed,
            sample=sample,
            log_prob=evaluated[0],
            advantage=estimates[0],
            target=estimates[1],
            clip=self.scalar(value_at(self.settings.clip, self.env_steps)),
            entropy_weight=self.scalar(entropy_weight) if entropy_weight > 0 else None,
            step_share=self.scalar(self._step_share.value) if self._step_share else None,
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
            count = min(count, len(rows))
            if not shuffle:
                return np.array_split(rows, count)
            # Each size needs a trace, so sizes are rounded up, and a few rows are used twice.
            grain = 1 << max((len(rows) // count).bit_length() - _BITS_OF_A_SIZE, 0)
            length = min(math.ceil(len(rows) / count / grain) * grain, size, len(rows))
            return list(np.resize(self.rng.permutation(rows), (count, length)))
        streams = arrange(np.flatnonzero(wanted.any(0)))
        groups = np.array_split(streams, min(count, len(streams)))
        return [rows[np.isin(rows % wanted.shape[1], group)] for group in groups]

    def save(self) -> dict[str, Any]:
        return super().save() | ({"step_share": self._step_share.value} if self._step_share else {})

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        if self._step_share and "step_share" in state:
            self._step_share.value = state["step_share"]

    @torch.no_grad()
    def _divergence(self, rows: Minibatch, batch: Batch) -> float:
        """Estimate the KL divergence of the policy from what it was when `rows` were prepared."""
        log_prob, _ = self._evaluate(rows.observed, rows.sample, batch.reward.shape)
        log_ratio = to_numpy(log_prob - rows.log_prob)[np.flatnonzero(batch.valid)]
        return float(np.square(log_ratio).mean() / 2)

    def _evaluate(self, observed: Observed, sample: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return the log probability and the value of every row, as [2, rows]."""
        results = torch.empty((2, len(sample)), device=self.device)
        log_prob, value = results  # Views, which fill `results`.
        has_encoder = self.inputs.features.encoded_space is not None
        rows_per_pass = _ENCODED_ROWS_PER_PASS if has_encoder else _ROWS_PER_PASS
        for rows in self.split(np.ones(shape, bool), rows_per_pass, shuffle=False):
            selection, index = observed.select(rows)
            parameters, value[index] = self.network(selection)
            log_prob[index] = self.heads.log_prob(parameters, sample.index_select(0, index))
        return results
