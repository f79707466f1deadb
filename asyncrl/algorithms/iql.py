"""Implicit Q-learning (Kostrikov et al., 2022), which learns from logged episodes alone.

It never asks for the value of an action that is not in the data, where a critic could only guess.
A state's value is an upper expectile of its logged actions' values, and the actor clones those
actions, the better ones far more. Unlike the paper's, advantages are standardised for that, so that
`beta` suits any rewards.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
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
from asyncrl.errors import UsageError
from asyncrl.nets.distributions import MultiCategorical
from asyncrl.nets.ensemble import Ensemble
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.optimizer import Scalar, Step
from asyncrl.nets.policy import DensePolicy
from asyncrl.nets.tensors import to_numpy
from asyncrl.replay.buffer_source import BufferSource
from asyncrl.replay.demonstrations import OfflineSource
from asyncrl.replay.source import SourceOptions

_LARGEST_WEIGHT = 100.0
_TINY = 1e-12
_LEAST_LOG_STD = -5.0  # A scripted player's actions would drive it down for ever.
_MASKED = -1e8  # Only an action that its mask forbids has a lower log probability.


class IQL(OffPolicyLearner):
    """Learns a policy that is better than the one in `replay.demonstrations`, for any actions."""

    class Settings(CriticSettings):
        expectile: float = Field(0.7, gt=0, lt=1)
        """With 0.5, a state's value is the mean of its logged actions'; towards 1, the best."""
        beta: NonNegativeFloat = 3.0
        """An action is cloned with the weight exp(`beta` times its advantage), in units of the
        advantages' root mean square. 0 is plain cloning."""
        online: bool = False
        """Learn from the envs' own steps too, to fine-tune. Only then do `train_ratio` and `warmup`
        apply."""

        def source_class(self, options: SourceOptions) -> type[BufferSource]:
            if self.online:
                return super().source_class(options)
            if not options.demonstrations:
                raise UsageError(
                    "iql needs episodes to learn from. Give a folder, or a Minari dataset's id: "
                    "--set replay.demonstrations=DIR."
                )
            if options.hindsight:
                raise UsageError(
                    "replay.hindsight relabels the envs' own steps, which iql learns from only "
                    "with learn.online=true."
                )
            return OfflineSource

    policy = DensePolicy
    network_attributes: ClassVar[Mapping[str, str]] = {
        "actor": "actor",
        "critics": "critics",
        "value": "value",
    }
    presets = load_presets("iql")
    weight_keys: ClassVar[tuple[str, ...]] = (*OffPolicyLearner.weight_keys, "rewards")
    metrics: ClassVar[tuple[str, ...]] = ("loss", "value_loss", "actor_loss", "value", "lr")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.heads = ActionHeads.of(spec)
        self._temperature = spec.model["temperature"]
        shared = self.generator, self.engine
        critic_model = self.critic_model()
        action_size = self._action_features(np.zeros((1, self.heads.samples[-1].stop))).shape[1]
        self.actor = Ensemble(self.size, self.heads.output_size, spec.model, *shared)
        self.critics = Ensemble(
            self.critic_size + action_size, 1, critic_model, *shared, self.settings.critics
        )
        self.value = Ensemble(self.critic_size, 1, critic_model, *shared)
        self.log_std = nn.Parameter(
            torch.full((self.heads.free_size,), float(spec.model["log_std"]))
        )
        self.add("actor", self.actor)
        self.add("critics", self.critics, with_target=True, encodes=True)
        self.add("value", self.value)
        if self.heads.free_size:
            self.add("spread", nn.ParameterDict({"log_std": self.log_std}))

    def update(self, batch: TransitionTensors, lr: Scalar) -> dict[str, Any]:
        """Step the critics, the state's value and the actor, and return the metrics.

        If the critics' loss is not finite, nothing changes.
        """
        settings = self.settings
        loss, errors, obs = self.critic_loss(batch)
        critic_step = self.optimizers["critics"].step(loss, lr)
        self.targets["critics"].polyak_update(settings.tau * critic_step.taken)

        obs = obs.detach()  # Only the critics' loss trains the encoder.
        with torch.no_grad():
            action_values = self.targets["critics"](critic_input(batch.obs, obs, batch.action))
        value = self.value(batch.obs.with_privileged(obs)).view(-1)
        advantage = each_critic(action_values).amin(0) - value
        side = torch.where(advantage > 0, settings.expectile, 1 - settings.expectile)
        value_loss = (side * advantage * advantage * batch.weight).mean()
        self.optimizers["value"].step(value_loss, lr, after=critic_step)

        advantage = advantage.detach()
        spread = (advantage * advantage).mean().sqrt() + _TINY
        exponent = (settings.beta * advantage / spread).clamp(max=math.log(_LARGEST_WEIGHT))
        actor_loss = self._clone(batch, obs, exponent.exp() * batch.weight, lr, critic_step)
        return {
            "loss": critic_step.loss,
            "value_loss": value_loss.detach(),
            "actor_loss": actor_loss,
            "value": value.detach().mean(),
            "priorities": errors.detach().abs().mean(0),
        }

    def critic_loss(self, batch: TransitionTensors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the critics' loss, their errors [critics, B], and the observations' features."""
        with torch.no_grad():
            next_obs = batch.next_obs.with_privileged(self.encode(batch.next_obs))
            target = batch.reward.addcmul(batch.discount, self.value(next_obs).view(-1))
        obs = self.encode(batch.obs)
        errors = each_critic(self.critics(critic_input(batch.obs, obs, batch.action))) - target
        return (errors * errors * batch.weight).mean(), errors, obs

    def _clone(
        self, batch: TransitionTensors, obs: Tensor, weight: Tensor, lr: Scalar, after: Step
    ) -> Tensor:
        """Make the logged actions likelier, each by its `weight`, and return the loss."""

        def loss_of(outputs: Tensor, log_std: Tensor) -> Tensor:
            log_std = log_std.clamp(min=_LEAST_LOG_STD)
            parameters = self.heads.parameters(outputs, log_std, batch.mask, self._temperature)
            log_prob = self.heads.log_prob(parameters, batch.sample)
            return -torch.where(log_prob > _MASKED, log_prob * weight, 0.0).mean()

        outputs = one_network(self.actor(obs))
        loss = loss_of(outputs, self.log_std.detach())
        self.optimizers["actor"].step(loss, lr, after=after)
        if self.heads.free_size:
            self.optimizers["spread"].step(loss_of(outputs.detach(), self.log_std), lr, after=after)
        return loss.detach()

    def action_columns(self, batch: Transitions) -> dict[str, Tree]:
        """Return the actions as the critics read them and as samples, and their masks."""
        sample = self.heads.from_action(batch.action)
        mask = self.heads.mask(batch.observation, len(sample))
        return {"action": self._action_features(sample), "sample": sample, "mask": mask}

    def _action_features(self, sample: Array) -> Array:
        """Return samples with each categorical entry one-hot."""
        parts = []
        for head, span in zip(self.heads.heads, self.heads.samples, strict=True):
            own = sample[:, span]
            parts.append(head.one_hot(own) if isinstance(head, MultiCategorical) else own)
        return np.concatenate(parts, 1, dtype=np.float32)

    def act_in_torch(
        self, features: Array, encoded: Tree, mask: Array | None, state: Tree
    ) -> tuple[list[Any], Tree]:
        """Return the parameters of the rows' actions, in NumPy, and the next state of memory."""
        outputs, state = self.outputs_in_torch(features, encoded, state)
        return self.heads.parameters(outputs, self._log_std(), mask, self._temperature), state

    def weights(self) -> dict[str, Array]:
        """Return the actor's weights."""
        return self.policy_weights() | {"log_std": self._log_std()}

    def _log_std(self) -> Array:
        return np.maximum(to_numpy(self.log_std), _LEAST_LOG_STD)
