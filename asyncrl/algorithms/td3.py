"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt

from asyncrl.algorithms.off_policy import OffPolicyLearner
from asyncrl.algorithms.settings import (
    BatchSize,
    Fraction,
    Schedule,
    TrainRatio,
    TransitionSettings,
    load_presets,
    value_at,
)
from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.trees import Array
from asyncrl.nets.actions import Controls
from asyncrl.nets.ensemble import Ensemble
from asyncrl.nets.value_policies import NoisyPolicy


class TD3(OffPolicyLearner):
    """Actions, and so the noises, are in units in which the bounds are -1 and 1."""

    class Settings(TransitionSettings):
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
    presets = load_presets("td3")
    metrics: ClassVar[tuple[str, ...]] = ("loss", "actor_loss", "value", "noise", "lr")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.settings = settings = self.Settings(**spec.learn)
        inputs, actions = self.size, Controls(spec.action_space).size
        self.actor = Ensemble(inputs, actions, spec.model, self.generator)
        self.critics = Ensemble(inputs + actions, 1, spec.model, self.generator, settings.critics)
        self.add("actor", self.actor, with_target=True)
        self.add("critics", self.critics, with_target=True, encodes=True)

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        settings, targets = self.settings, self.targets
        limit = settings.target_noise_clip
        now, later, reward, discount, weight = self.unpack(batch := self.share(batch))
        lr, action = value_at(settings.lr, self.env_steps), self.tensor(batch.extras["unit"])

        noise = self.tensor(self.crew.noise(self.rng).standard_normal(action.shape, np.float32))
        noise = (noise * settings.target_noise).clamp(-limit, limit)
        next_action = (targets["actor"](later)[0].tanh() + noise).clamp(-1, 1)
        next_value = targets["critics"](torch.cat([later, next_action], 1)).amin(0)[:, 0]
        values = self.critics(torch.cat([now, action], 1)).squeeze(2)
        errors = values - reward.addcmul(discount, next_value)
        loss = (errors.square() * weight).mean()
        if not math.isfinite(self.optimizers["critics"].step(loss, lr)):
            yield {"loss": math.nan}
            return

        self.updates += 1
        metrics = {"loss": loss.item(), "value": values.detach().mean().item()}
        if self.updates % settings.policy_delay == 0:
            chosen = self.actor(now := now.detach())[0].tanh()
            actor_loss = -self.critics(torch.cat([now, chosen], 1))[0].mean()
            self.optimizers["actor"].step(actor_loss, lr)
            metrics["actor_loss"] = actor_loss.item()
            for target in targets.values():
                target.follow(settings.tau)
        yield metrics | {
            "noise": value_at(settings.noise, self.env_steps),
            "lr": lr,
            "priorities": self.crew.gather(errors.detach().abs().mean(0)),
        }

    def weights(self) -> dict[str, Array]:
        noise = np.array(value_at(self.settings.noise, self.env_steps))
        exploration = {"noise": noise, "untrained": np.array(not self.updates)}
        return self.actor.policy_weights() | self.input_weights() | exploration
