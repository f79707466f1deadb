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
        self.choice = DiscreteHead(spec)
        outputs = self.choice.size + self.settings.dueling
        self.network = Ensemble(self.size, outputs, spec.model, self.generator)
        self.add("q", self.network, with_target=True, encodes=True)
        if self.encoder and list(self.encoder.parameters()):
            self.targets["encoder"] = Target(self.encoder)

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        settings, optimizer, batch = self.settings, self.optimizers["q"], self.share(batch)
        lr = self.step_size()
        if self._direct:
            loss, gradients, value, error = self._direct.loss(batch)
            norm = optimizer.step_along(loss, gradients, lr, settings.max_grad_norm)
        else:
            losses = self.loss(batch)
            norm = optimizer.step(losses[0], lr, settings.max_grad_norm)
            loss, value, error = losses[0].item(), to_numpy(losses[1]), to_numpy(losses[2])
        if not math.isfinite(norm):
            yield {"loss": math.nan}
            return

        self.updates += 1
        if self.updates % settings.target_every == 0:
            for network in self.targets.values():
                network.follow()
        yield {
            "loss": loss,
            "value": float(value.sum()) / len(value),
            "grad_norm": norm,
            "epsilon": value_at(settings.epsilon, self.env_steps),
            "lr": lr,
            "priorities": self.data_parallel.gather(self.tensor(np.abs(error))),
        }

    def loss(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        """Also return the value of each action that was taken, and its error."""
        now, later, reward, discount, weight = self.unpack(batch)
        with torch.no_grad():
            encoder = self.targets.get("encoder")
            trailing = self.encode(later, batch.next_observation, encoder) if encoder else later
            next_values = self.values(self.targets["q"](trailing))
            ranking = self.values(self.network(later)) if self.settings.double else next_values
            forbidden = self.choice.forbidden(batch.next_observation, len(later))
            if forbidden is not None:
                ranking = ranking.masked_fill(self.tensor(forbidden), -math.inf)
            best = ranking.argmax(1, keepdim=True)
            goal = reward.addcmul(discount, next_values.gather(1, best)[:, 0])

        taken = self.tensor(self.choice.from_action(batch.action)[:, None])
        value = self.values(self.network(now)).gather(1, taken).view(-1)
        error = value - goal
        limit = self.settings.huber or math.inf
        slope = error.detach().clamp(-limit, limit)  # The Huber loss, which may be quadratic.
        return (slope * (error - slope / 2)) @ weight / len(goal), value, error

    def values(self, outputs: Tensor) -> Tensor:
        """Turn the network's outputs into the value of each action, [N, actions]."""
        outputs = one_network(outputs)
        if not self.settings.dueling:
            return outputs
        advantages, value = torch.split(outputs, self.choice.size, 1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def acts_in_numpy(self) -> bool:
        return super().acts_in_numpy() and still_has(self, [_VALUES])

    def act_on(self, features: Tensor) -> Tensor:
        return self.values(self.network(features))

    def weights(self) -> dict[str, Array]:
        epsilon = np.array(value_at(self.settings.epsilon, self.env_steps))
        return self.policy_weights() | {"epsilon": epsilon}

    @cached_property
    def _direct(self) -> DirectDQN | None:
        """Made at the first update, when any subclass has put its own parts in place."""
        if not (self.is_dense() and still_has(self, _WORKED_OUT)):
            return None
        stacks, settings = (self.network.stack(), self.targets["q"].network.stack()), self.settings
        return DirectDQN(
            *stacks, self.inputs, self.choice, settings.double, settings.dueling, settings.huber
        )


_VALUES = DQN.values
_WORKED_OUT = DQN.loss, _VALUES, DQN.unpack  # Noted now, before anything can patch them.
