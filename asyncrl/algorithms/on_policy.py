"""What PPO, APPO, IMPALA and A3C have in common: a network, its inputs, and a state to save."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from asyncrl.algorithms.settings import Fraction, Schedule, Section, value_at
from asyncrl.data import AgentSpec, Unrolls
from asyncrl.data.trees import Array, tree_map
from asyncrl.nets.actor_critic import ActorCritic
from asyncrl.nets.crew import Crew
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.inputs import Inputs
from asyncrl.nets.moments import RewardScaler
from asyncrl.nets.observed import Observed, take
from asyncrl.nets.optimizer import FlatAdam
from asyncrl.nets.policy import DensePolicy
from asyncrl.nets.tensors import choose_device, to_numpy, to_tensor


class GradientSettings(Section):
    lr: Schedule = 5e-4
    """Adam's step size. It may be a schedule."""
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = 0.95
    """How far advantages look ahead: 0 is one step, and 1 the whole unroll."""
    entropy: Schedule = 0.0
    """The weight of the entropy bonus. It may be a schedule."""
    value_weight: NonNegativeFloat = 0.5
    """The weight of the value's loss."""
    max_grad_norm: PositiveFloat = 0.5
    """A longer gradient is scaled down to this."""
    normalize_rewards: bool = True
    """Divide rewards by the spread of the discounted return, and clip them at 10."""
    clip_rewards: bool = False
    """Clip rewards to between -1 and 1, for learning only."""


@dataclass(frozen=True)
class Outputs:
    """What the network makes of whole unrolls, with gradients."""

    log_prob: Tensor  # [T, B]
    entropy: Tensor  # [T, B]
    value: Tensor  # [T + 1, B]


class OnPolicyLearner:
    Settings: ClassVar[Any]
    policy: ClassVar[type] = DensePolicy
    weight_keys: ClassVar[tuple[str, ...]] = ("network", "observations")

    def __init__(self, spec: AgentSpec) -> None:
        self.set_threads(spec.threads)
        self.settings = self.Settings(**spec.learn)
        self.device = choose_device(spec.device)
        self.rng = np.random.default_rng(spec.seed)
        self.env_steps = 0
        self.inputs = Inputs(spec)
        self.heads = ActionHeads(
            spec.observation_space, spec.action_space, spec.model["distributions"]
        )
        self.network = ActorCritic(spec, self.inputs.features, self.heads)
        self.crew = Crew(spec)
        self.optimizer = FlatAdam(self.network.parameters(), crew=self.crew)
        self.scale_rewards = RewardScaler()

    def observe(self, unrolls: Unrolls) -> tuple[Observed, Tensor]:
        """Update the statistics, and return all (T + 1) * B rows, with the samples acted on."""
        count, observation = unrolls.reward.size, unrolls.observation
        stepped = np.flatnonzero(unrolls.stepped)
        if (allowed := self.heads.mask(observation, count)) is not None:
            self.heads.warn_of_empty(allowed[stepped])
        encoded = self.inputs.features.encoded(observation)
        observed = Observed(
            self.tensor(self.inputs(observation, count, measure=stepped)),
            tree_map(lambda values: values.reshape(count, *values.shape[2:]), encoded),
            None if allowed is None else self.tensor(allowed),
        )
        if self.network.memory:
            state, is_first = self.tensor(unrolls.state), self.tensor(unrolls.is_first)
            observed = replace(observed, state=state, is_first=is_first)
        # The row to bootstrap from has no action; a filler lets one pass cover all rows.
        taken = unrolls.extras["sample"]
        return observed, self.tensor(np.concatenate([taken, taken[-1:]]).reshape(count, -1))

    def rewards(self, unrolls: Unrolls) -> Array:
        """Return the reward to learn from for each action, [T, B]."""
        settings, reward = self.settings, unrolls.reward[1:]
        if settings.clip_rewards:
            reward = np.clip(reward, -1, 1)
        if settings.normalize_rewards:
            reward = self.scale_rewards(unrolls.streams, reward, unrolls.stepped, settings.gamma)
        return reward

    def forward(self, unrolls: Unrolls, only: Array | None = None) -> Outputs:
        """Run the network on every unroll, or `only` on those at these places in the batch."""
        (observed, sample), shape = self.observe(unrolls), unrolls.reward.shape
        if only is not None:
            rows = np.arange(len(sample)).reshape(shape)[:, only]
            observed, sample, shape = observed[rows.ravel()], take(sample, rows.ravel()), rows.shape
        parameters, value = self.network(observed)
        log_prob, entropy = self.heads.log_prob(parameters, sample), self.heads.entropy(parameters)
        return Outputs(log_prob.view(shape)[:-1], entropy.view(shape)[:-1], value.view(shape))

    def actor_critic_loss(
        self, outputs: Outputs, advantage: Array, target: Array, valid: Array
    ) -> tuple[Tensor, dict[str, float]]:
        """Return the plain policy gradient's loss, with the value's and an entropy bonus."""
        chosen = self.tensor(valid)
        weight, goal = (self.tensor(x[valid].astype(np.float32)) for x in (advantage, target))
        policy_loss = -(outputs.log_prob[chosen] * weight).mean()
        value_loss = torch.nn.functional.mse_loss(outputs.value[:-1][chosen], goal)
        entropy = outputs.entropy[chosen].mean()
        bonus = value_at(self.settings.entropy, self.env_steps)
        loss = policy_loss + self.settings.value_weight * value_loss - bonus * entropy
        parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return loss, {name: x.item() for name, x in (parts | {"loss": loss}).items()}

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def tensor(self, array: Array) -> Tensor:
        return to_tensor(array, self.device)

    def weights(self) -> dict[str, Array]:
        return self.network.policy_weights() | self.inputs.weights()

    def save(self) -> dict[str, Any]:
        return {
            "network": {name: to_numpy(t) for name, t in self.network.state_dict().items()},
            "optimizer": self.optimizer.save(),
            "observations": self.inputs.moments.save(),
            "rewards": self.scale_rewards.moments.save(),
            "rng": self.rng.bit_generator.state,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict({n: torch.tensor(a) for n, a in state["network"].items()})
        self.optimizer.load(state["optimizer"])
        self.inputs.moments.load(state["observations"])
        self.scale_rewards.moments.load(state["rewards"])
        self.rng.bit_generator.state = state["rng"]
