"""`DQN.loss` and its gradient in NumPy, for dense layers alone. Values are [features, N]."""

from dataclasses import dataclass

import numpy as np

from asyncrl.data import Transitions
from asyncrl.data.trees import Array
from asyncrl.nets.actions import DiscreteHead
from asyncrl.nets.inputs import Inputs
from asyncrl.nets.stack import Gradients, Stack


@dataclass(frozen=True)
class DirectDQN:
    """Computes DQN's loss and gradient without autograd, sharing the networks' memory."""

    network: Stack
    target: Stack
    inputs: Inputs
    discrete_head: DiscreteHead
    double: bool
    dueling: bool
    huber: float | None

    def loss(self, batch: Transitions) -> tuple[float, Gradients, Array, Array]:
        """Return the loss, its gradients, the value of each action taken, and its TD error."""
        count, size = len(batch.keys), self.discrete_head.size
        obs, next_obs = (
            self.inputs(x, count).T for x in (batch.observation, batch.next_observation)
        )
        next_values = self._values(self.target.forward(next_obs))
        ranking = self._values(self.network.forward(next_obs)) if self.double else next_values
        if (forbidden := self.discrete_head.forbidden(batch.next_observation, count)) is not None:
            ranking = np.where(forbidden.T, -np.inf, ranking)
        columns = np.arange(count)
        target = batch.reward + batch.discount * next_values[ranking.argmax(0), columns]

        layers, taken = (
            self.network.forward(obs),
            (self.discrete_head.from_action(batch.action), columns),
        )
        error = (value := self._values(layers)[taken]) - target
        slope = error if self.huber is None else error.clip(-self.huber, self.huber)
        weighted = slope * batch.weight / count

        of_outputs = np.zeros(layers[-1].shape[1:], np.float32)
        of_outputs[taken] = weighted
        if self.dueling:
            of_outputs[:size] -= weighted / size
            of_outputs[size] = weighted
        self.network.backward(layers, of_outputs[None], gradients := Gradients())
        return float(weighted @ (error - slope / 2)), gradients, value, error

    def _values(self, layers: list[Array]) -> Array:
        outputs: Array = layers[-1][0]
        if not self.dueling:
            return outputs
        advantages, value = outputs[:-1], outputs[-1]
        return np.asarray(advantages + (value - advantages.sum(0) / len(advantages)))
