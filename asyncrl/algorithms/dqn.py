"""Deep Q-learning (Mnih et al., 2015), with double (van Hasselt et al., 2016) and duelling
(Wang et al., 2016) values. Replay makes the n-step returns, and does the prioritising.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from asyncrl.algorithms.direct import still_has
from asyncrl.algorithms.direct.dqn import DirectDQN
from asyncrl.algorithms.off_policy import OffPolicyLearner, ValueSettings, one_network
from asyncrl.algorithms.settings import (
    BatchSize,
    Schedule,
    TrainRatio,
    load_presets,
    value_at,
)
from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.trees import Array
from asyncrl.nets.actions import DiscreteHead
from asyncrl.nets.ensemble import Ensemble, Target
from asyncrl.nets.tensors import to_numpy
from asyncrl.nets.value_policies import GreedyPolicy


class DQN(OffPolicyLearner):
    """Learns the value of each discrete action, and acts epsilon-greedily on those values."""

    class Settings(ValueSettings):
        batch: BatchSize = 64
        train_ratio: TrainRatio = 32.0
        n_step: int = Field(3, ge=1, le=1 << 10)
        lr: Schedule = 5e-4
        """Adam's step size. It may be a schedule."""
        epsilon: Schedule = Field(default_factory=lambda: [[1000.0, 1.0], [20_000.0, 0.05]])
        """The chance of a random action. It may be a schedule."""
        target_every: PositiveInt = 250
        """Updates between copies to the target network."""
        double: bool = True
        """Have the network choose the next action, and the target value it."""
        dueling: bool = True
        """Learn a state's value and its actions' advantages apart."""
        huber: PositiveFloat | None = None
        """The error from which the loss grows linearly. Unset, it is squared throughout. With a
        number, rare large rewards count for less than they are worth."""
        max_grad_norm: PositiveFloat = 100.0
        """A longer gradient is scaled down to this."""

    policy = GreedyPolicy
    network_attributes: ClassVar[Mapping[str, str]] = {"q": "network"}
    presets = load_presets("dqn")
    metrics: ClassVar[tuple[str, ...]] = ("loss", "value", "grad_norm", "epsilon", "lr")

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.discrete_head = DiscreteHead(spec)
        outputs = self.discrete_head.size
        if self.settings.dueling:
            outputs += 1  # The state's value.
        self.network = Ensemble(self.size, outputs, spec.model, self.generator)
        self.add("q", self.network, with_target=True, encodes=True)
        if self.encoder and list(self.encoder.parameters()):
            self.targets["encoder"] = Target(self.encoder)

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        """Take one gradient step, and copy the network to its target when that is due."""
        settings = self.settings
        optimizer = self.optimizers["q"]
        batch = self.prepare(batch)
        lr = self.step_size()
        if self._direct:
            loss, gradients, value, error = self._direct.loss(batch)
            norm = optimizer.step_along(loss, gradients, lr, settings.max_grad_norm)
        else:
            # A subclass's tuple may go on after these three.
            loss_tensor, value_tensor, error_tensor = self.loss(batch)[:3]
            norm = optimizer.step(loss_tensor, lr, settings.max_grad_norm)
            loss = loss_tensor.item()
            value = to_numpy(value_tensor)
            error = to_numpy(error_tensor)
        if not math.isfinite(norm):
            yield {"loss": math.nan}
            return

        self.updates += 1
        if self.updates % settings.target_every == 0:
            for target in self.targets.values():
                target.polyak_update(tau=1.0)
        yield {
            "loss": loss,
            "value": float(value.sum()) / len(value),
            "grad_norm": norm,
            "epsilon": value_at(settings.epsilon, self.env_steps),
            "lr": lr,
            "priorities": self.data_parallel.gather(self.tensor(np.abs(error))),
        }

    def loss(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the value of each action that was taken, [B], and its TD error, [B]."""
        tensors = self.unpack(batch)
        next_obs = tensors.next_obs
        with torch.no_grad():
            target_features = next_obs
            target_encoder = self.targets.get("encoder")
            if target_encoder:
                target_features = self.encode(next_obs, batch.next_observation, target_encoder)
            next_values = self.values(self.targets["q"](target_features))
            # In double Q-learning the online network chooses the action that the target values.
            ranking = self.values(self.network(next_obs)) if self.settings.double else next_values
            forbidden = self.discrete_head.forbidden(batch.next_observation, len(next_obs))
            if forbidden is not None:
                ranking = ranking.masked_fill(self.tensor(forbidden), -math.inf)
            next_action = ranking.argmax(1, keepdim=True)
            next_value = next_values.gather(1, next_action)[:, 0]
            target = tensors.reward.addcmul(tensors.discount, next_value)

        action = self.tensor(self.discrete_head.from_action(batch.action)[:, None])
        value = self.values(self.network(tensors.obs)).gather(1, action).view(-1)
        error = value - target
        # The Huber loss. With no limit, it is half the squared error throughout.
        limit = self.settings.huber or math.inf
        slope = error.detach().clamp(-limit, limit)
        loss = (slope * (error - slope / 2)) @ tensors.weight / len(target)
        return loss, value, error

    def values(self, outputs: Tensor) -> Tensor:
        """Turn the network's outputs into the value of each action, [N, actions]."""
        outputs = one_network(outputs)
        if not self.settings.dueling:
            return outputs
        advantages, value = torch.split(outputs, self.discrete_head.size, 1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def acts_in_numpy(self) -> bool:
        """Say whether the built-in policy can act, which also needs `values` to be unchanged."""
        return super().acts_in_numpy() and still_has(self, [_VALUES])

    def act_on(self, features: Tensor) -> Tensor:
        """Return the value of each action, [N, actions]."""
        return self.values(self.network(features))

    def weights(self) -> dict[str, Array]:
        """Return the Q-network's weights, and the `epsilon` to explore with."""
        epsilon = np.array(value_at(self.settings.epsilon, self.env_steps))
        return self.policy_weights() | {"epsilon": epsilon}

    @cached_property
    def _direct(self) -> DirectDQN | None:
        """The faster NumPy version of `loss`, or None if a subclass has changed what that does.

        It is made at the first update, when any subclass has put its own networks in place.
        """
        if not (self.is_dense() and still_has(self, _REPLACED_BY_DIRECT)):
            return None
        return DirectDQN(
            network=self.network.stack(),
            target=self.targets["q"].network.stack(),
            inputs=self.inputs,
            discrete_head=self.discrete_head,
            double=self.settings.double,
            dueling=self.settings.dueling,
            huber=self.settings.huber,
        )


# The original methods, noted on import, before anything can patch them.
_VALUES = DQN.values
_REPLACED_BY_DIRECT = DQN.loss, _VALUES, DQN.unpack
