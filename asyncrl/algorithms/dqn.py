"""Deep Q-learning (Mnih et al., 2015), with double (van Hasselt et al., 2016) and duelling
(Wang et al., 2016) values. Replay makes the n-step returns, and does the prioritising.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from asyncrl.algorithms.off_policy import (
    OffPolicyLearner,
    TransitionTensors,
    ValueSettings,
    one_network,
)
from asyncrl.algorithms.settings import (
    BatchSize,
    Schedule,
    TrainRatio,
    load_presets,
    value_at,
)
from asyncrl.data import AgentSpec, Sequences, Transitions
from asyncrl.data.trees import Array, Tree
from asyncrl.errors import UsageError
from asyncrl.nets.actions import DiscreteHead
from asyncrl.nets.ensemble import Ensemble, NormalizedEnsemble, Target, project_weights
from asyncrl.nets.optimizer import Scalar
from asyncrl.nets.value_policies import GreedyPolicy

_NO_LIMIT = 1e18  # The square of a larger error would overflow anyway.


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
        batch_norm: bool = False
        """Use XQC's network: batch normalisation, and hidden weights of unit norm. It learns from
        fewer steps, and computes more for each."""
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
        if self.settings.batch_norm and self.data_parallel.size > 1:
            raise UsageError(
                "with learn.batch_norm, a batch can't be shared among learners. Leave either out."
            )
        kind = NormalizedEnsemble if self.settings.batch_norm else Ensemble
        self.network = kind(self.size, outputs, spec.model, self.generator, self.engine)
        self.add("q", self.network, with_target=True, encodes=True)
        if self.encoder and list(self.encoder.parameters()):
            self.targets["encoder"] = Target(self.encoder)
        if self.memory:
            self.targets["memory"] = Target(self.memory)

    def finish_building(self) -> None:
        """With `batch_norm`, have the target go by each batch's own statistics, as in XQC."""
        super().finish_building()
        self.targets["q"].network.train(self.settings.batch_norm)

    def learn(self, batch: Transitions | Sequences) -> Iterator[dict[str, Any]]:
        """Make one update, and copy the network to its target when that is due."""
        settings = self.settings
        [metrics] = super().learn(batch)
        if self.updates % settings.target_every == 0:
            for target in self.targets.values():
                target.polyak_update(tau=1.0)
        yield metrics | {"epsilon": value_at(settings.epsilon, self.env_steps)}

    def update(self, batch: TransitionTensors, lr: Scalar) -> dict[str, Any]:
        """Take one gradient step, and return the metrics."""
        loss, value, error = self.loss(batch)[:3]  # A subclass's tuple may go on after these.
        step = self.optimizers["q"].step(loss, lr, self.settings.max_grad_norm)
        project_weights(self.network)
        return {
            "loss": step.loss,
            "value": value.detach().mean(),
            "grad_norm": step.grad_norm,
            "priorities": error.detach().abs(),
        }

    def loss(self, batch: TransitionTensors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the value of each action that was taken, [B], and its TD error, [B]."""
        estimate = self._estimate_jointly if self.settings.batch_norm else self._estimate
        values, next_values, ranking = estimate(batch)
        with torch.no_grad():
            if batch.forbidden is not None:
                ranking = ranking.masked_fill(batch.forbidden, -math.inf)
            next_value = next_values.gather(1, ranking.argmax(1, keepdim=True)).view(-1)
            target = batch.reward.addcmul(batch.discount, next_value)

        value = values.gather(1, batch.action).view(-1)
        error = value - target
        # The Huber loss. With no limit, it is half the squared error throughout.
        limit = self.settings.huber or _NO_LIMIT
        losses = torch.nn.functional.huber_loss(value, target, reduction="none", delta=limit)
        return (losses * batch.weight).mean(), value, error

    def _estimate(self, batch: TransitionTensors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values of `obs`, the target's of `next_obs`, and those that rank the next."""
        with torch.no_grad():
            next_features = self.encode(batch.next_obs, as_target=True)
            ranking = next_values = self.values(self.targets["q"](next_features))
            if self.settings.double:  # The online network chooses what the target values.
                ranking = self.values(self.network(self.encode(batch.next_obs)))
        return self.values(self.network(self.encode(batch.obs))), next_values, ranking

    def _estimate_jointly(self, batch: TransitionTensors) -> tuple[Tensor, Tensor, Tensor]:
        """`_estimate`, with current and next rows as one batch, which normalises both alike."""
        count = len(batch.reward)
        with torch.no_grad():
            target_features = [self.encode(x, as_target=True) for x in (batch.obs, batch.next_obs)]
            next_values = self.values(self.targets["q"](torch.cat(target_features)))[count:]
            next_features = self.encode(batch.next_obs)
        both = self.values(self.network(torch.cat([self.encode(batch.obs), next_features])))
        ranking = both[count:].detach() if self.settings.double else next_values
        return both[:count], next_values, ranking

    def action_columns(self, batch: Transitions) -> dict[str, Tree]:
        """Return the index of each action, and which actions the next observation rules out."""
        head = self.discrete_head
        return {
            "action": head.from_action(batch.action)[:, None],
            "forbidden": head.forbidden(batch.next_observation, len(batch.keys)),
        }

    def values(self, outputs: Tensor) -> Tensor:
        """Turn the network's outputs into the value of each action, [N, actions]."""
        outputs = one_network(outputs)
        if not self.settings.dueling:
            return outputs
        advantages, value = torch.split(outputs, self.discrete_head.size, 1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def acts_in_numpy(self) -> bool:
        """Say whether the built-in policy can act, which also needs `values` to be unchanged."""
        return super().acts_in_numpy() and getattr(self.values, "__func__", None) is _VALUES

    def act_on(self, features: Tensor) -> Tensor:
        """Return the value of each action, [N, actions]."""
        return self.values(self.network(features))

    def weights(self) -> dict[str, Array]:
        """Return the Q-network's weights, and the `epsilon` to explore with."""
        epsilon = np.array(value_at(self.settings.epsilon, self.env_steps))
        return self.policy_weights() | {"epsilon": epsilon}


_VALUES = DQN.values  # Noted on import, before anything can patch it.
