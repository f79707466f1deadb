"""Soft Actor-Critic, with a learned temperature (Haarnoja et al., 2018)."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from asyncrl.algorithms.direct import still_has
from asyncrl.algorithms.direct.sac import DirectSAC
from asyncrl.algorithms.off_policy import OffPolicyLearner, ValueSettings, each_critic, one_network
from asyncrl.algorithms.settings import BatchSize, Fraction, Schedule, TrainRatio, load_presets
from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.trees import Array
from asyncrl.nets.actions import ContinuousHead
from asyncrl.nets.ensemble import Ensemble
from asyncrl.nets.value_policies import LOG_STD_RANGE, SquashedPolicy


class SAC(OffPolicyLearner):
    """Actions, and so entropies, are in units in which the bounds are -1 and 1."""

    class Settings(ValueSettings):
        batch: BatchSize = 256
        train_ratio: TrainRatio = 256.0
        lr: Schedule = 3e-4
        """Adam's step size. It may be a schedule."""
        tau: Fraction = 0.005
        """How far the targets move at a time."""
        critics: int = Field(2, ge=1, le=64)
        """How many there are. The lowest value is the target."""
        alpha: PositiveFloat = 1.0
        """Where the learned temperature starts."""
        target_entropy: float | None = None
        """What the temperature steers to. Unset, it is -1 for each entry of an action."""

    policy = SquashedPolicy
    network_attributes: ClassVar[Mapping[str, str]] = {"actor": "actor", "critics": "critics"}
    presets = load_presets("sac")
    metrics: ClassVar[tuple[str, ...]] = ("loss", "actor_loss", "value", "entropy", "alpha", "lr")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        settings = self.settings
        self.controls = ContinuousHead(spec.action_space)
        inputs, actions = self.size, self.controls.size
        self.target_entropy = (
            -actions if settings.target_entropy is None else settings.target_entropy
        )
        self.actor = Ensemble(inputs, 2 * actions, spec.model, self.generator)
        self.critics = Ensemble(inputs + actions, 1, spec.model, self.generator, settings.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha)))
        self.add("actor", self.actor)
        self.add("critics", self.critics, with_target=True, encodes=True)
        self.add("temperature", nn.ParameterDict({"log_alpha": self.log_alpha}))

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        batch = self.share(batch)
        lr, alpha = self.step_size(), math.exp(self.log_alpha.item())
        if (metrics := (self._direct or self).update(batch, lr, alpha)) is None:
            yield {"loss": math.nan}
            return
        self.updates += 1
        priorities = self.data_parallel.gather(metrics["priorities"])
        yield metrics | {"alpha": alpha, "lr": lr, "priorities": priorities}

    def update(self, batch: Transitions, lr: float, alpha: float) -> dict[str, Any] | None:
        """Step the critics, the actor and the temperature; or none, if the loss is not finite."""
        optimizers = self.optimizers
        loss, errors, now = self.critic_loss(batch)
        if not math.isfinite(optimizers["critics"].step(loss, lr)):
            return None
        self.targets["critics"].follow(self.settings.tau)

        action, log_prob = self.draw(now := now.detach())
        entropy = -log_prob.mean()
        value = each_critic(self.critics(torch.cat([now, action], 1))).min(0).values.mean()
        actor_loss = -value.add(entropy, alpha=alpha)
        optimizers["actor"].step(actor_loss, lr)
        optimizers["temperature"].step(self.log_alpha * (entropy.item() - self.target_entropy), lr)

        return {
            "loss": loss.item(),
            "actor_loss": actor_loss.item(),
            "value": value.item(),
            "entropy": entropy.item(),
            "priorities": errors.detach().abs().mean(0),
        }

    def critic_loss(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Return the critics' loss, their errors [critics, B], and the observations' features."""
        now, later, reward, discount, weight = self.unpack(batch)
        with torch.no_grad():
            next_action, next_log_prob = self.draw(later)
            next_values = self.targets["critics"](torch.cat([later, next_action], 1))
            next_value = each_critic(next_values).amin(0) - self.log_alpha.exp() * next_log_prob
            goal = reward.addcmul(discount, next_value)
        values = self.critics(torch.cat([now, self.tensor(batch.extras["unit"])], 1))
        errors = each_critic(values) - goal
        return (errors.square() * weight).mean(), errors, now

    def draw(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions that gradients pass through, and their log-probabilities."""
        distribution = self.controls.distribution
        mean, log_std = one_network(self.actor(features)).chunk(2, 1)
        parameters = mean, log_std.clamp(*LOG_STD_RANGE)
        sample = distribution.sample(parameters, self.data_parallel.noise(self.rng))
        return sample.tanh(), distribution.log_prob(parameters, sample)

    def weights(self) -> dict[str, Array]:
        exploration = {"untrained": np.array(not self.updates)}
        return self.policy_weights() | exploration

    @cached_property
    def _direct(self) -> DirectSAC | None:
        """Made at the first update, when any subclass has put its own parts in place."""
        return DirectSAC(self) if self.is_dense() and still_has(self, _WORKED_OUT) else None


# Noted now, before anything can patch them.
_WORKED_OUT = SAC.update, SAC.critic_loss, SAC.draw, SAC.unpack
