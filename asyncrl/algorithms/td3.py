"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from asyncrl.algorithms.off_policy import (
    CriticSettings,
    OffPolicyLearner,
    TransitionTensors,
    critic_input,
    each_critic,
    one_network,
)
from asyncrl.algorithms.settings import (
    Schedule,
    load_presets,
    value_at,
)
from asyncrl.data import AgentSpec, Sequences, Transitions
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.actions import ContinuousHead
from asyncrl.nets.ensemble import Ensemble, frozen
from asyncrl.nets.optimizer import Scalar
from asyncrl.nets.value_policies import NoisyPolicy


class TD3(OffPolicyLearner):
    """Learns a deterministic actor for continuous actions, against the lowest of its critics.

    Actions, and so the noises, are in units in which the bounds are -1 and 1.
    """

    class Settings(CriticSettings):
        lr: Schedule = 1e-3
        """Adam's step size. It may be a schedule."""
        noise: Schedule = 0.1
        """The standard deviation of exploration. It may be a schedule."""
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
        self.continuous_head = ContinuousHead(spec.action_space)
        action_size = self.continuous_head.size
        self.actor = Ensemble(self.size, action_size, spec.model, self.generator, self.engine)
        self.critics = Ensemble(
            self.critic_size + action_size,
            1,
            self.critic_model(),
            self.generator,
            self.engine,
            count=settings.critics,
        )
        self.add("actor", self.actor, with_target=True)
        self.add("critics", self.critics, with_target=True, encodes=True)

    def learn(self, batch: Transitions | Sequences) -> Iterator[dict[str, Any]]:
        """Make one update."""
        [metrics] = super().learn(batch)
        yield metrics | {"noise": value_at(self.settings.noise, self.env_steps)}

    def update(self, batch: TransitionTensors, lr: Scalar) -> dict[str, Any]:
        """Step the critics; and when it is their turn, the actor and the targets too.

        If the critics' loss is not finite, nothing changes.
        """
        loss, errors, obs, values = self.critic_loss(batch)
        critic_step = self.optimizers["critics"].step(loss, lr)
        metrics = {
            "loss": critic_step.loss,
            "value": values.detach().mean(),
            "priorities": errors.detach().abs().mean(0),
        }
        if not batch.trains_actor:
            return metrics

        obs = obs.detach()  # Only the critics' loss trains the encoder.
        action = one_network(self.actor(obs)).tanh()
        with frozen(self.critics):
            first_critic_value = each_critic(self.critics(critic_input(batch.obs, obs, action)))[0]
        actor_loss = -first_critic_value.mean()
        self.optimizers["actor"].step(actor_loss, lr, after=critic_step)
        for target in self.targets.values():
            target.polyak_update(self.settings.tau * critic_step.taken)
        return metrics | {"actor_loss": actor_loss.detach()}

    def critic_loss(self, batch: TransitionTensors) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the critics' loss, errors [critics, B], the observations' features, and values."""
        settings = self.settings
        with torch.no_grad():
            # Target policy smoothing: clipped noise on the target actor's action.
            limit = settings.target_noise_clip
            noise = (batch.noise[0] * settings.target_noise).clamp(-limit, limit)
            next_obs = self.encode(batch.next_obs)
            next_action = one_network(self.targets["actor"](next_obs)).tanh()
            next_action = (next_action + noise).clamp(-1, 1)
            next_values = self.targets["critics"](
                critic_input(batch.next_obs, next_obs, next_action)
            )
            target = batch.reward.addcmul(batch.discount, each_critic(next_values).amin(0))

        obs = self.encode(batch.obs)
        values = each_critic(self.critics(critic_input(batch.obs, obs, batch.action)))
        errors = values - target
        return (errors * errors * batch.weight).mean(), errors, obs, values

    def action_columns(self, batch: Transitions) -> dict[str, Tree]:
        """Return the actions, the noise for the target's, and whether it is the actor's turn."""
        action = self.unit_actions(batch, self.continuous_head)
        return {
            "action": action,
            "noise": (self.data_parallel.noise(self.rng, *action.shape),),
            "trains_actor": (self.updates + 1) % self.settings.policy_delay == 0,
        }

    def weights(self) -> dict[str, Array]:
        """Return the actor's weights, with what the policy needs in order to explore."""
        noise = np.array(value_at(self.settings.noise, self.env_steps))
        exploration = {"noise": noise, "untrained": np.array(not self.updates)}
        return self.policy_weights() | exploration
