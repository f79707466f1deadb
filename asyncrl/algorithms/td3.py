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
    """Learns a deterministic actor for continuous actions, against the lowest of its critics.

    Actions, and so the noises, are in units in which the bounds are -1 and 1.
    """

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
        action_size = ContinuousHead(spec.action_space).size
        self.actor = Ensemble(self.size, action_size, spec.model, self.generator)
        self.critics = Ensemble(
            self.size + action_size, 1, spec.model, self.generator, count=settings.critics
        )
        self._mean_value = math.nan
        self.add("actor", self.actor, with_target=True)
        self.add("critics", self.critics, with_target=True, encodes=True)

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        """Step the critics; and every `policy_delay` updates, the actor and the targets too."""
        settings = self.settings
        batch = self.prepare(batch)
        lr = self.step_size()
        loss, errors, obs = self.critic_loss(batch)
        if not math.isfinite(self.optimizers["critics"].step(loss, lr)):
            yield {"loss": math.nan}
            return

        self.updates += 1
        metrics = {"loss": loss.item(), "value": self._mean_value}
        if self.updates % settings.policy_delay == 0:
            obs = obs.detach()  # Only the critics' loss trains the encoder.
            action = one_network(self.actor(obs)).tanh()
            first_critic_value = each_critic(self.critics(torch.cat([obs, action], 1)))[0]
            actor_loss = -first_critic_value.mean()
            self.optimizers["actor"].step(actor_loss, lr)
            metrics["actor_loss"] = actor_loss.item()
            for target in self.targets.values():
                target.polyak_update(settings.tau)
        yield metrics | {
            "noise": value_at(settings.noise, self.env_steps),
            "lr": lr,
            "priorities": self.data_parallel.gather(errors.detach().abs().mean(0)),
        }

    def critic_loss(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Return the critics' loss, their errors [critics, B], and the observations' features."""
        settings = self.settings
        tensors = self.unpack(batch)
        action = self.tensor(batch.extras["unit"])

        # Target policy smoothing: clipped noise on the target actor's action.
        rng = self.data_parallel.noise(self.rng)
        noise = self.tensor(rng.standard_normal(action.shape, np.float32))
        limit = settings.target_noise_clip
        noise = (noise * settings.target_noise).clamp(-limit, limit)
        next_action = one_network(self.targets["actor"](tensors.next_obs)).tanh()
        next_action = (next_action + noise).clamp(-1, 1)
        next_values = self.targets["critics"](torch.cat([tensors.next_obs, next_action], 1))
        target = tensors.reward.addcmul(tensors.discount, each_critic(next_values).amin(0))

        values = each_critic(self.critics(torch.cat([tensors.obs, action], 1)))
        self._mean_value = values.detach().mean().item()
        errors = values - target
        loss = (errors.square() * tensors.weight).mean()
        return loss, errors, tensors.obs

    def weights(self) -> dict[str, Array]:
        """Return the actor's weights, with what the policy needs in order to explore."""
        noise = np.array(value_at(self.settings.noise, self.env_steps))
        exploration = {"noise": noise, "untrained": np.array(not self.updates)}
        return self.policy_weights() | exploration
