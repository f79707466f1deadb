"""XQC (Palenicek et al., 2025): Soft Actor-Critic with a critic that is easy to optimise.

Three things together keep the critic's loss well conditioned: batch normalisation, weights that are
held at unit norm, and a cross-entropy over the bins of a value in place of the squared error.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from asyncrl.algorithms.off_policy import TransitionTensors, critic_input
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.settings import (
    BatchSize,
    Fraction,
    Schedule,
    TrainRatio,
    load_presets,
)
from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.samples import RETURN
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.ensemble import NormalizedEnsemble, evaluating, frozen, project_weights
from asyncrl.nets.moments import ReturnSpread
from asyncrl.nets.optimizer import Scalar
from asyncrl.replay.buffer_source import SampleShape
from asyncrl.replay.source import SourceOptions


class XQC(SAC):
    """Learns a stochastic actor for continuous actions, from far fewer steps than SAC needs."""

    class Settings(SAC.Settings):
        batch: BatchSize = 128
        train_ratio: TrainRatio = 128.0
        n_step: int = Field(3, ge=1, le=1 << 10)
        lr: Schedule = 1e-3
        """Adam's step size. It may be a schedule."""
        tau: Fraction = 0.01
        """How far the targets move at a time."""
        alpha: PositiveFloat = 0.01
        """Where the learned temperature starts."""
        target_entropy: float | None = None
        """What the temperature steers to. Unset, it is -0.5 for each entry of an action."""
        policy_delay: PositiveInt = 2
        """Updates of the critics for each of the actor."""
        bins: int = Field(101, ge=2, le=1 << 12)
        """The values among which a critic shares out its probability."""
        value_limit: PositiveFloat = 5.0
        """Those are evenly spaced, from minus this to this."""
        normalize_rewards: bool = True
        """Divide rewards by the spread of the discounted return, which keeps values within
        `value_limit`."""

        def sample_shape(self, options: SourceOptions) -> SampleShape:
            return replace(super().sample_shape(options), keeps_returns=True)

    shares_batches = False  # Each learner would normalise by its own part of a batch.
    presets = load_presets("xqc")
    weight_keys: ClassVar[tuple[str, ...]] = (*SAC.weight_keys, "returns")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        settings = self.settings
        if settings.target_entropy is None:
            self.target_entropy = -self.continuous_head.size / 2
        limit = settings.value_limit
        self.support = torch.linspace(-limit, limit, settings.bins, device=self.device)
        self.return_spread = ReturnSpread(limit)

    def make_actor(self, inputs: int, outputs: int) -> nn.Module:
        return NormalizedEnsemble(inputs, outputs, self._spec.model, self.generator, self.engine)

    def make_critics(self, inputs: int) -> nn.Module:
        bins, count = self.settings.bins, self.settings.critics
        model = self.critic_model()
        return NormalizedEnsemble(inputs, bins, model, self.generator, self.engine, count)

    def finish_building(self) -> None:
        """Have the target critics normalise by each batch's own statistics, as the critics do."""
        super().finish_building()
        self.targets["critics"].network.train()

    def update(self, batch: TransitionTensors, lr: Scalar) -> dict[str, Any]:
        """Step the critics; and when it is their turn, the actor and the temperature.

        If the critics' loss is not finite, no step is taken.
        """
        optimizers = self.optimizers
        loss, errors, obs = self.critic_loss(batch)
        critic_step = optimizers["critics"].step(loss, lr)
        project_weights(self.critics)
        self.targets["critics"].polyak_update(self.settings.tau * critic_step.taken)
        metrics = {"loss": critic_step.loss, "priorities": errors.abs().mean(0)}
        if not batch.trains_actor:
            return metrics

        obs = obs.detach()  # Only the critics' loss trains the encoder.
        alpha = self.log_alpha.detach().exp()
        action, log_prob = self.rsample(obs, batch.noise[1])
        entropy = -log_prob.mean()
        with frozen(self.critics), evaluating(self.critics):
            logits = self.critics(critic_input(batch.obs, obs, action))
        value = self.mean_value(logits.log_softmax(-1).exp()).min(0).values.mean()
        actor_loss = -value.addcmul(alpha, entropy)
        optimizers["actor"].step(actor_loss, lr, after=critic_step)
        project_weights(self.actor)
        entropy = entropy.detach()
        temperature_loss = self.log_alpha * (entropy - self.target_entropy)
        optimizers["temperature"].step(temperature_loss, lr, after=critic_step)
        return metrics | {
            "actor_loss": actor_loss.detach(),
            "value": value.detach(),
            "entropy": entropy,
            "alpha": alpha,
        }

    def critic_loss(self, batch: TransitionTensors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the critics' loss, their errors [critics, B], and the observations' features.

        Current and next rows go through a critic as one batch, so that both are normalised alike.
        """
        count = len(batch.reward)
        obs = self.encode(batch.obs)
        with torch.no_grad(), evaluating(self.actor):
            next_obs = self.encode(batch.next_obs)
            next_action, next_log_prob = self.rsample(next_obs, batch.noise[0])
        current_rows = critic_input(batch.obs, obs, batch.action)
        both = torch.cat([current_rows, critic_input(batch.next_obs, next_obs, next_action)])

        with torch.no_grad():
            each = self.targets["critics"](both, slice(count, None)).log_softmax(-1).exp()
            lowest = self.mean_value(each).argmin(0)
            next_probs = each.gather(0, lowest[None, :, None].expand(each[:1].shape))[0]
            next_values = self.support - (self.log_alpha.exp() * next_log_prob)[:, None]
            values = batch.reward[:, None] + batch.discount[:, None] * next_values
            target = project_distribution(next_probs, values, self.settings.value_limit)

        log_probs = self.critics(both, slice(count)).log_softmax(-1)
        cross_entropy = -(target * log_probs).sum(-1)
        errors = self.mean_value(log_probs.detach().exp()) - self.mean_value(target)
        return (cross_entropy * batch.weight).mean(), errors, obs

    def mean_value(self, probs: Tensor) -> Tensor:
        """Return the mean of each distribution over the bins, [..., bins]."""
        return (probs * self.support).sum(-1)

    def normalized_rewards(self, reward: Array, batch: Transitions) -> Array:
        return self.return_spread(reward, batch.discount, batch.extras[RETURN])

    def action_columns(self, batch: Transitions) -> dict[str, Tree]:
        """Return SAC's columns, and whether it is the actor's turn."""
        is_turn = self.updates % self.settings.policy_delay == 0
        return super().action_columns(batch) | {"trains_actor": is_turn}

    def save(self) -> dict[str, Any]:
        return super().save() | {"returns": self.return_spread.save()}

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        self.return_spread.load(state["returns"])


def project_distribution(probs: Tensor, values: Tensor, limit: float) -> Tensor:
    """Move `probs`, [B, bins], which lie at `values`, onto even bins from -`limit` to `limit`.

    Each is shared between the two bins beside it, which keeps the mean (Bellemare et al., 2017).
    """
    last = probs.shape[1] - 1
    place = (values.clamp(-limit, limit) + limit) * (last / (2 * limit))
    # A value that is NaN goes to bin 0, from where its share makes the loss NaN.
    lower = torch.where(place >= 0, place, 0.0).clamp(max=last - 1).floor()
    upper_share = probs * (place - lower)
    projected = torch.zeros_like(probs).scatter_add(1, lower.long(), probs - upper_share)
    return projected.scatter_add(1, (lower + 1).long(), upper_share)
