"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from asyncrl.algorithms.off_policy import OffPolicyLearner, ValueSettings, each_critic, one_network
from asyncrl.algorithms.settings import (
    BatchSize,
    Fraction,
    Schedule,
    TrainRatio,
    load_presets,
    value_at,
)
from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.trees import Array
from asyncrl.nets.actions import ContinuousHead
from asyncrl.nets.ensemble import Ensemble
from asyncrl.nets.value_policies import NoisyPolicy


class TD3(OffPolicyLearner):
    """Actions, and so the noises, are in units in which the bounds are -1 and 1."""

    class Settings(ValueSettings):
        batch: BatchSize = 256
        train_ratio: TrainRatio = 256.0
        lr: Schedule = 1e-3
        """Adam's step size. It may be a schedule."""
        tau: Fraction = 0.005
        """How far the targets move at a time."""
        noise: Schedule = 0.1
        """The standard deviation of exploration. It may be a schedule."""
        critics: int = Field(2, ge=1, le=64)
        """How many there are. The lowest value is the target."""
        policy_delay: PositiveInt = 2
        """Updates of the critics for each of the actor."""
        target_noise: NonNegativeFloat = 0.2
        """The standard deviation of the noise on the target's actions."""
        target_noise_clip: NonNegativeFloat = 0.5
        """Where that noise is clipped."""

    policy = NoisyPolicy
    network_attributes: ClassVar[Mapping[str, str]] = {"actor": "actor", "critics": "critics"}
    presets = load_presets("td3")
    metrics: ClassVar[tuple[str, ...]] = ("loss", "actor_loss", "value", "noise", "lr")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        settings = self.settings
        inputs, actions = self.size, ContinuousHead(spec.action_space).size
        self.actor = Ensemble(inputs, actions, spec.model, self.generator)
        self.critics = Ensemble(inputs + actions, 1, spec.model, self.generator, settings.critics)
        self._mean_value = math.nan
        self.add("actor", self.actor, with_target=True)
        self.add("critics", self.critics, with_target=True, encodes=True)

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        settings, batch = self.settings, self.share(batch)
        lr = self.step_size()
        loss, errors, now = self.critic_loss(batch)
        if not math.isfinite(self.optimizers["critics"].step(loss, lr)):
            yield {"loss": math.nan}
            return

        self.updates += 1
        metrics = {"loss": loss.item(), "value": self._mean_value}
        if self.updates % settings.policy_delay == 0:
            chosen = one_network(self.actor(now := now.detach())).tanh()
            actor_loss = -each_critic(self.critics(torch.cat([now, chosen], 1)))[0].mean()
            self.optimizers["actor"].step(actor_loss, lr)
            metrics["actor_loss"] = actor_loss.item()
            for target in self.targets.values():
                target.follow(settings.tau)
        yield metrics | {
            "noise": value_at(settings.noise, self.env_steps),
            "lr": lr,
            "priorities": self.data_parallel.gather(errors.detach().abs().mean(0)),
        }

    def critic_loss(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Return the critics' loss, their errors [critics, B], and the observations' features."""
        settings, targets = self.settings, self.targets
        now, later, reward, discount, weight = self.unpack(batch)
        action, limit = self.tensor(batch.extras["unit"]), settings.target_noise_clip

        noise = self.tensor(
            self.data_parallel.noise(self.rng).standard_normal(action.shape, np.float32)
        )
        noise = (noise * settings.target_noise).clamp(-limit, limit)
        next_action = (one_network(targets["actor"](later)).tanh() + noise).clamp(-1, 1)
        next_value = each_critic(targets["critics"](torch.cat([later, next_action], 1))).amin(0)
        values = each_critic(self.critics(torch.cat([now, action], 1)))
        self._mean_value = values.detach().mean().item()
        errors = values - reward.addcmul(discount, next_value)
        return (errors.square() * weight).mean(), errors, now

    def weights(self) -> dict[str, Array]:
        noise = np.array(value_at(self.settings.noise, self.env_steps))
        exploration = {"noise": noise, "untrained": np.array(not self.updates)}
        return self.policy_weights() | exploration
