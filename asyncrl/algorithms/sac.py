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
    """Learns a stochastic actor for continuous actions, which maximises value plus entropy.

    Actions, and so entropies, are in units in which the bounds are -1 and 1.
    """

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
        self.continuous_head = ContinuousHead(spec.action_space)
        action_size = self.continuous_head.size
        self.target_entropy = settings.target_entropy
        if self.target_entropy is None:
            self.target_entropy = -action_size
        self.actor = Ensemble(self.size, 2 * action_size, spec.model, self.generator)
        self.critics = Ensemble(
            self.size + action_size, 1, spec.model, self.generator, count=settings.critics
        )
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha)))
        self.add("actor", self.actor)
        self.add("critics", self.critics, with_target=True, encodes=True)
        self.add("temperature", nn.ParameterDict({"log_alpha": self.log_alpha}))

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        """Make one update, in NumPy where that computes the same as `update`."""
        batch = self.prepare(batch)
        lr = self.step_size()
        alpha = math.exp(self.log_alpha.item())
        update = self._direct.update if self._direct else self.update
        metrics = update(batch, lr, alpha)
        if metrics is None:
            yield {"loss": math.nan}
            return
        self.updates += 1
        priorities = self.data_parallel.gather(metrics["priorities"])
        yield metrics | {"alpha": alpha, "lr": lr, "priorities": priorities}

    def update(self, batch: Transitions, lr: float, alpha: float) -> dict[str, Any] | None:
        """Step the critics, the actor and the temperature, and return the metrics.

        If the critics' loss is not finite, nothing changes and the result is None.
        """
        optimizers = self.optimizers
        loss, errors, obs = self.critic_loss(batch)
        if not math.isfinite(optimizers["critics"].step(loss, lr)):
            return None
        self.targets["critics"].polyak_update(self.settings.tau)

        obs = obs.detach()  # Only the critics' loss trains the encoder.
        action, log_prob = self.rsample(obs)
        entropy = -log_prob.mean()
        value = each_critic(self.critics(torch.cat([obs, action], 1))).min(0).values.mean()
        actor_loss = -value.add(entropy, alpha=alpha)
        optimizers["actor"].step(actor_loss, lr)
        temperature_loss = self.log_alpha * (entropy.item() - self.target_entropy)
        optimizers["temperature"].step(temperature_loss, lr)

        return {
            "loss": loss.item(),
            "actor_loss": actor_loss.item(),
            "value": value.item(),
            "entropy": entropy.item(),
            "priorities": errors.detach().abs().mean(0),
        }

    def critic_loss(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Return the critics' loss, their errors [critics, B], and the observations' features."""
        tensors = self.unpack(batch)
        with torch.no_grad():
            next_action, next_log_prob = self.rsample(tensors.next_obs)
            next_values = self.targets["critics"](torch.cat([tensors.next_obs, next_action], 1))
            next_value = each_critic(next_values).amin(0) - self.log_alpha.exp() * next_log_prob
            target = tensors.reward.addcmul(tensors.discount, next_value)
        action = self.tensor(batch.extras["unit"])
        values = each_critic(self.critics(torch.cat([tensors.obs, action], 1)))
        errors = values - target
        loss = (errors.square() * tensors.weight).mean()
        return loss, errors, tensors.obs

    def rsample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return reparameterised samples of the actor's actions, and their log-probabilities."""
        distribution = self.continuous_head.distribution
        mean, log_std = one_network(self.actor(features)).chunk(2, 1)
        parameters = mean, log_std.clamp(*LOG_STD_RANGE)
        sample = distribution.sample(parameters, self.data_parallel.noise(self.rng))
        return sample.tanh(), distribution.log_prob(parameters, sample)

    def weights(self) -> dict[str, Array]:
        """Return the actor's weights, and whether the policy is still to explore uniformly."""
        exploration = {"untrained": np.array(not self.updates)}
        return self.policy_weights() | exploration

    @cached_property
    def _direct(self) -> DirectSAC | None:
        """The faster NumPy version of `update`, or None if a subclass has changed what that does.

        It is made at the first update, when any subclass has put its own networks in place.
        """
        if not (self.is_dense() and still_has(self, _REPLACED_BY_DIRECT)):
            return None
        return DirectSAC(self)


# The original methods, noted on import, before anything can patch them.
_REPLACED_BY_DIRECT = SAC.update, SAC.critic_loss, SAC.rsample, SAC.unpack
