"""The acting halves of DQN, TD3, SAC and XQC. How much they explore comes with their weights."""

import numpy as np

from asyncrl.data import AgentSpec, Decision, Rows
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.actions import ContinuousHead, DiscreteHead
from asyncrl.nets.policy import NumPyPolicy

LOG_STD_RANGE = -20.0, 2.0
"""Where SAC clips its actor's log standard deviations."""


class GreedyPolicy(NumPyPolicy):
    """DQN's epsilon-greedy policy, over the actions that the mask allows."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.discrete_head = DiscreteHead(spec)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        """Take the action of most value; or if exploring, a random one with chance `epsilon`."""
        # A duelling network's last output is the state's value, which doesn't change the ranking.
        outputs, state = self.outputs(rows, state)
        values = outputs[:, : self.discrete_head.size]
        if explore:
            is_random = self.rng.random((len(values), 1)) < float(self.weights["epsilon"])
            if np.count_nonzero(is_random):
                values = np.where(is_random, self.rng.random(values.shape), values)
        forbidden = self.discrete_head.forbidden(rows.observation, len(values))
        if forbidden is not None:
            values = np.where(forbidden, -np.inf, values)
        return Decision(self.discrete_head.to_action(values.argmax(1)), state)

    def candidates(self, rows: Rows, state: Tree, k: int) -> Decision:
        """Rank actions by their values. The probabilities are a softmax of those."""
        heads = self.discrete_head.heads
        outputs, state = self.outputs(rows, state)
        values = outputs[:, : self.discrete_head.size]
        mask = heads.mask(rows.observation, 1)
        parameters = heads.parameters(
            values, log_std=None, mask=mask, temperature=self.model["temperature"]
        )
        samples, probability = heads.best(parameters, k)
        return Decision(heads.to_action(samples), state, extras={"probability": probability})


class NoisyPolicy(NumPyPolicy):
    """The policy of TD3 and DDPG: a deterministic action, plus Gaussian `noise` to explore.

    Until the first update, it explores uniformly. The extra `unit` holds each action on the scale
    from -1 to 1, which the critics read.
    """

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.continuous_head = ContinuousHead(spec.action_space)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        """Choose an action for each row, and scale it to the env's bounds."""
        outputs, state = self.outputs(rows, state)
        if explore and self.weights["untrained"]:
            unit = self.rng.uniform(-1, 1, (len(rows.streams), self.continuous_head.size))
        else:
            unit = self.choose(outputs, explore)
        action = self.continuous_head.to_action(unit)
        return Decision(action, state, extras={"unit": unit.astype(np.float32)})

    def extras_of(self, action: Tree) -> dict[str, Array]:
        """Return the extras that go with actions which it did not choose."""
        return {"unit": self.continuous_head.from_action(action)}

    def choose(self, outputs: Array, explore: bool) -> Array:
        """Turn the actor's outputs into actions from -1 to 1."""
        noise = self.rng.normal(0, self.weights["noise"], outputs.shape) if explore else 0
        return np.clip(np.tanh(outputs) + noise, -1, 1)


class SquashedPolicy(NoisyPolicy):
    """SAC's policy: it samples a tanh-squashed Gaussian, whose mean and spread the actor gives."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self._temperature = spec.model["temperature"]

    def choose(self, outputs: Array, explore: bool) -> Array:
        """Squash a sample of the actor's Gaussian; or unless `explore`, its mean."""
        distribution = self.continuous_head.distribution
        mean, log_std = distribution.parameters(outputs, temperature=self._temperature)
        parameters = mean, log_std.clip(*LOG_STD_RANGE)
        sample = distribution.sample(parameters, self.rng) if explore else mean
        return np.asarray(np.tanh(sample))
