"""Soft Actor-Critic, with a learned temperature (Haarnoja et al., 2018)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from asyncrl.algorithms.off_policy import (
    CriticSettings,
    OffPolicyLearner,
    TransitionTensors,
    critic_input,
    each_critic,
    one_network,
)
from asyncrl.algorithms.settings import load_presets
from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.actions import ContinuousHead
from asyncrl.nets.ensemble import Ensemble, frozen
from asyncrl.nets.optimizer import Scalar
from asyncrl.nets.value_policies import LOG_STD_RANGE, SquashedPolicy


class SAC(OffPolicyLearner):
    """Learns a stochastic actor for continuous actions, which maximises value plus entropy.

    Actions, and so entropies, are in units in which the bounds are -1 and 1.
    """

    class Settings(CriticSettings):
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
        self.continuous_head = ContinuousHead(spec.action_space)
        action_size = self.continuous_head.size
        self.target_entropy = settings.target_entropy
        if self.target_entropy is None:
            self.target_entropy = -action_size
        self.actor = self.make_actor(self.size, 2 * action_size)
        self.critics = self.make_critics(self.critic_size + action_size)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha)))
        self.add("actor", self.actor)
        self.add("critics", self.critics, with_target=True, encodes=True)
        self.add("temperature", nn.ParameterDict({"log_alpha": self.log_alpha}))

    def make_actor(self, inputs: int, outputs: int) -> nn.Module:
        """Build the network that gives the means and the log standard deviations."""
        return Ensemble(inputs, outputs, self._spec.model, self.generator, self.engine)

    def make_critics(self, inputs: int) -> nn.Module:
        """Build the networks that give an action's value."""
        count = self.settings.critics
        return Ensemble(inputs, 1, self.critic_model(), self.generator, self.engine, count)

    def update(self, batch: TransitionTensors, lr: Scalar) -> dict[str, Any]:
        """Step the critics, the actor and the temperature, and return the metrics.

        If the critics' loss is not finite, nothing changes.
        """
        optimizers = self.optimizers
        alpha = self.log_alpha.detach().exp()
        loss, errors, obs = self.critic_loss(batch)
        critic_step = optimizers["critics"].step(loss, lr)
        self.targets["critics"].polyak_update(self.settings.tau * critic_step.taken)

        obs = obs.detach()  # Only the critics' loss trains the encoder.
        action, log_prob = self.rsample(obs, batch.noise[1])
        entropy = -log_prob.mean()
        with frozen(self.critics):
            value = (
                each_critic(self.critics(critic_input(batch.obs, obs, action))).min(0).values.mean()
            )
        actor_loss = -value.addcmul(alpha, entropy)
        optimizers["actor"].step(actor_loss, lr, after=critic_step)
        entropy = entropy.detach()
        temperature_loss = self.log_alpha * (entropy - self.target_entropy)
        optimizers["temperature"].step(temperature_loss, lr, after=critic_step)

        return {
            "loss": critic_step.loss,
            "actor_loss": actor_loss.detach(),
            "value": value.detach(),
            "entropy": entropy,
            "alpha": alpha,
            "priorities": errors.detach().abs().mean(0),
        }

    def critic_loss(self, batch: TransitionTensors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the critics' loss, their errors [critics, B], and the observations' features."""
        with torch.no_grad():
            next_obs = self.encode(batch.next_obs)
            next_action, next_log_prob = self.rsample(next_obs, batch.noise[0])
            next_values = self.targets["critics"](
                critic_input(batch.next_obs, next_obs, next_action)
            )
            next_value = each_critic(next_values).amin(0) - self.log_alpha.exp() * next_log_prob
            target = batch.reward.addcmul(batch.discount, next_value)
        obs = self.encode(batch.obs)
        errors = each_critic(self.critics(critic_input(batch.obs, obs, batch.action))) - target
        return (errors * errors * batch.weight).mean(), errors, obs

    def rsample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return reparameterised samples of the actor's actions, and their log-probabilities."""
        distribution = self.continuous_head.distribution
        mean, log_std = one_network(self.actor(features)).chunk(2, 1)
        parameters = mean, log_std.clamp(*LOG_STD_RANGE)
        sample = distribution.rsample(parameters, noise)
        return sample.tanh(), distribution.log_prob(parameters, sample)

    def action_columns(self, batch: Transitions) -> dict[str, Tree]:
        """Return the actions, and the noise for sampling at `next_obs` and then at `obs`."""
        action = self.unit_actions(batch, self.continuous_head)
        noise = tuple(self.data_parallel.noise(self.rng, *action.shape) for _ in range(2))
        return {"action": action, "noise": noise}

    def weights(self) -> dict[str, Array]:
        """Return the actor's weights, and whether the policy is still to explore uniformly."""
        exploration = {"untrained": np.array(not self.updates)}
        return self.policy_weights() | exploration
