"""The acting halves of DQN, TD3 and SAC. How much they explore comes with their weights."""

import numpy as np

from asyncrl.data import AgentSpec, Decision, Rows
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.actions import ContinuousHead, DiscreteHead
from asyncrl.nets.policy import NumPyPolicy

LOG_STD_RANGE = -20.0, 2.0


class GreedyPolicy(NumPyPolicy):
    """Takes the allowed action of most value; or any allowed one, with the chance `epsilon`."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.choice = DiscreteHead(spec)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        # A duelling network's last output is the state's value, which changes no choice.
        values = self.outputs(rows)[:, : self.choice.size]
        if explore:
            strays = self.rng.random((len(values), 1)) < self.weights["epsilon"]
            values = np.where(strays, self.rng.random(values.shape), values)
        if (forbidden := self.choice.forbidden(rows.observation, len(values))) is not None:
            values = np.where(forbidden, -np.inf, values)
        return Decision(self.choice.to_action(values.argmax(1)))

    def candidates(self, rows: Rows, state: Tree, k: int) -> Decision:
        """Rank actions by their values. The probabilities are a softmax of those."""
        heads, values = self.choice.heads, self.outputs(rows)[:, : self.choice.size]
        mask, temperature = heads.mask(rows.observation, 1), self.model["temperature"]
        samples, probability = heads.best(heads.parameters(values, None, mask, temperature), k)
        return Decision(heads.to_action(samples), (), {"probability": probability})


class NoisyPolicy(NumPyPolicy):
    """Adds Gaussian `noise` to its action. Its extras hold that action, from -1 to 1.

    Until the first update, it explores uniformly.
    """

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.controls = ContinuousHead(spec.action_space)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        if explore and self.weights["untrained"]:
            unit = self.rng.uniform(-1, 1, (len(rows.streams), self.controls.size))
        else:
            unit = self.choose(self.outputs(rows), explore)
        return Decision(self.controls.to_action(unit), (), {"unit": unit.astype(np.float32)})

    def choose(self, outputs: Array, explore: bool) -> Array:
        noise = self.rng.normal(0, self.weights["noise"], outputs.shape) if explore else 0
        return np.clip(np.tanh(outputs) + noise, -1, 1)


class SquashedPolicy(NoisyPolicy):
    """Draws from a squashed Gaussian, whose spread is the network's too."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self._temperature = spec.model["temperature"]

    def choose(self, outputs: Array, explore: bool) -> Array:
        distribution = self.controls.distribution
        mean, log_std = distribution.parameters(outputs, temperature=self._temperature)
        parameters = mean, log_std.clip(*LOG_STD_RANGE)
        return np.asarray(np.tanh(distribution.sample(parameters, self.rng) if explore else mean))
