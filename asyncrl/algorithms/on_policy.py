"""The base class of PPO, APPO, IMPALA, A3C and BC: their network, inputs and saved state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from asyncrl.algorithms import returns
from asyncrl.algorithms.settings import Fraction, Schedule, SteadyingSettings, value_at
from asyncrl.algorithms.torch_learner import TorchLearner
from asyncrl.data import AgentSpec, Unrolls
from asyncrl.data.rows import ENV_STATE, NEXT_ENV_STATE
from asyncrl.data.trees import Array, Tree, tree_map
from asyncrl.errors import UsageError
from asyncrl.nets.actor_critic import ActorCritic
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.moments import ReturnScaler
from asyncrl.nets.observed import Observed
from asyncrl.nets.optimizer import FlatAdam
from asyncrl.nets.policy import DensePolicy
from asyncrl.nets.recurrent import Memory
from asyncrl.nets.tensors import to_numpy

_EPSILON = 1e-5  # Adam's.


class GradientSettings(SteadyingSettings):
    """The `learn` settings of every policy-gradient algorithm."""

    lr: Schedule = 5e-4
    """Adam's step size. It may be a schedule."""
    gamma: Fraction = 0.99
    """The discount."""
    fit_gamma: bool = True
    """Lower the discount to suit [short time limits](algorithms.md#short-time-limits). Giving
    `gamma` turns this off."""
    gae_lambda: Fraction = 0.95
    """How far advantages look ahead: 0 is one step, and 1 the whole unroll."""
    entropy: Schedule = 0.0
    """The weight of the entropy bonus. It may be a schedule. With `self_play`, it is 0.05."""
    value_weight: NonNegativeFloat = 0.5
    """The weight of the value's loss."""
    max_grad_norm: PositiveFloat = 0.5
    """A longer gradient is scaled down to this."""
    normalize_rewards: bool = True
    """Divide rewards by the spread of the discounted return, so that their unit doesn't matter."""
    clip_rewards: bool = False
    """Clip rewards to between -1 and 1, for learning only."""


@dataclass(frozen=True)
class Outputs:
    """What the network makes of whole unrolls, with gradients."""

    log_prob: Tensor  # [T, B]
    entropy: Tensor  # [T, B]
    value: Tensor  # [T + 1, B]


class OnPolicyLearner(TorchLearner):
    """A learner that trains an actor-critic network on unrolls. A subclass supplies `learn`.

    One optimiser trains `network`, and whatever a subclass adds.
    """

    policy: ClassVar[type] = DensePolicy

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.heads = ActionHeads.of(spec)
        self.network = ActorCritic(
            spec,
            self.inputs.features,
            self.heads,
            self.privileged.size,
            critic_hidden=getattr(self.settings, "critic_hidden", None),
        )
        self.optimizer = self.make_optimizer(self.network.parameters(), _EPSILON)
        self.scale_rewards = ReturnScaler()
        self._steps_seen = 0
        self._truncations = 0
        self.has_memory = spec.model["memory"] != "none"

    def built_in_modules(self) -> nn.Module:
        return self.network

    def finish_building(self) -> None:
        """Have the optimiser train what a subclass replaced or added, and find the memory."""
        super().finish_building()
        parameters = [*self.network.parameters(), *self.added.parameters()]
        if type(self.optimizer) is FlatAdam and not self.optimizer.trains(parameters):
            self.optimizer = self.make_optimizer(parameters, _EPSILON)
        memories = [part for part in self.network.modules() if isinstance(part, Memory)]
        if self.has_memory and len(memories) != 1:
            raise UsageError(
                "with model.memory, a network of your own must keep the built-in one's `memory` "
                "and call it once. Do so, or leave model.memory out."
            )
        self._memory = memories[0] if self.has_memory else None

    def observe(self, unrolls: Unrolls) -> tuple[Observed, Tensor]:
        """Update the observation statistics, and return the network's input and the samples.

        Both cover all (T + 1) * B rows, flattened. A sample is an action as the policy drew it.
        """
        count = unrolls.reward.size
        observation = unrolls.observation
        stepped = np.flatnonzero(unrolls.stepped)
        allowed = self.heads.mask(observation, count)
        if allowed is not None:
            self.heads.warn_of_empty(allowed[stepped])
        env_state = unrolls.extras.get(ENV_STATE)
        if env_state is not None:
            env_state = np.concatenate([env_state, unrolls.extras[NEXT_ENV_STATE][-1:]])
        self.measure(observation, count, stepped, env_state)
        encoded = self.inputs.encoded(observation)
        # The row to bootstrap from has no action; a filler lets one pass cover all rows.
        taken = unrolls.extras["sample"]
        arrays = (
            self.inputs(observation, count),
            tree_map(lambda values: values.reshape(count, *values.shape[2:]), encoded),
            allowed,
            unrolls.state if self.has_memory else None,
            np.concatenate([taken, taken[-1:]]).reshape(count, -1),
            self.privileged_features(observation, count, env_state),
        )
        features, encoded, mask, state, sample, privileged = self.tensors(arrays)
        is_first = torch.tensor(unrolls.is_first) if self.has_memory else None
        return Observed(features, encoded, mask, state, is_first, privileged=privileged), sample

    @property
    def fitted_gamma(self) -> float:
        """The discount to learn with, given the unrolls that `rewards` has seen."""
        gamma: float = self.settings.gamma
        if not (self.settings.fit_gamma and self._truncations):
            return gamma
        return returns.fit_gamma(gamma, self._steps_seen // self._truncations)

    def shape_rewards(self, unrolls: Unrolls) -> Array:
        """Return the reward for each action, [T, B], in the env's units. Override it to shape."""
        return unrolls.reward[1:]

    def rewards(self, unrolls: Unrolls) -> Array:
        """Return the reward to learn from for each action, [T, B], and update its statistics."""
        settings = self.settings
        is_truncated = unrolls.is_last[1:] & ~unrolls.is_terminal[1:] & unrolls.stepped
        self._truncations += int(np.count_nonzero(is_truncated))
        self._steps_seen += int(np.count_nonzero(unrolls.stepped))
        reward = self.shape_rewards(unrolls)
        if settings.clip_rewards:
            reward = np.clip(reward, -1, 1)
        if settings.normalize_rewards:
            reward = self.scale_rewards(unrolls.streams, reward, unrolls.stepped, self.fitted_gamma)
        return reward

    def generalized_advantages(self, unrolls: Unrolls, value: Array) -> Array:
        """Return each action's advantage by GAE, [T, B], given each row's value, [T + 1, B]."""
        return returns.generalized_advantages(
            reward=self.rewards(unrolls),
            value=value,
            is_terminal=unrolls.is_terminal[1:],
            stepped=unrolls.stepped,
            gamma=self.fitted_gamma,
            lam=self.settings.gae_lambda,
        )

    def forward(self, unrolls: Unrolls, only: Array | None = None) -> Outputs:
        """Run the network on every unroll, or `only` on those at these indices in the batch."""
        observed, sample = self.observe(unrolls)
        shape = unrolls.reward.shape
        if only is not None:
            rows = np.arange(len(sample)).reshape(shape)[:, only]
            observed, index = observed.select(rows.ravel())
            sample = sample.index_select(0, index)
            shape = rows.shape
        parameters, value = self.network(observed)
        log_prob = self.heads.log_prob(parameters, sample)
        entropy = self.heads.entropy(parameters)
        return Outputs(
            log_prob=log_prob.view(shape)[:-1],
            entropy=entropy.view(shape)[:-1],
            value=value.view(shape),
        )

    def actor_critic_loss(
        self, outputs: Outputs, advantage: Array, target: Array, valid: Array
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the actor-critic loss over the `valid` actions, and its metrics.

        That is the plain policy gradient's loss, plus the value's, less an entropy bonus. The
        arrays are [T, B].
        """
        numbers = np.array([advantage[valid], target[valid]], np.float32)
        index, (valid_advantage, valid_target) = self.tensors((np.flatnonzero(valid), numbers))
        log_prob, value, entropy = (
            x.reshape(-1).index_select(0, index)
            for x in (outputs.log_prob, outputs.value, outputs.entropy)
        )
        policy_loss = -(log_prob * valid_advantage).mean()
        value_loss = torch.nn.functional.mse_loss(value, valid_target)
        entropy = entropy.mean()
        entropy_weight = value_at(self.settings.entropy, self.env_steps)
        loss = policy_loss + self.settings.value_weight * value_loss - entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy.detach(),
        }

    def blank_privileged(self, count: int) -> Tensor | None:
        """Return zeros for `Observed.privileged`, where the network's values go unused."""
        size = self.privileged.size
        return torch.zeros((count, size), device=self.device) if size else None

    @torch.no_grad()
    def act_in_torch(
        self, features: Array, encoded: Tree, mask: Array | None, state: Tree
    ) -> tuple[list[Any], Tree]:
        """Return the parameters of the rows' actions, in NumPy, and the next state of memory."""
        blank = self.blank_privileged(len(features))
        observed = replace(Observed(*self.tensors((features, encoded, mask))), privileged=blank)
        if self._memory:
            # The caller has already cleared the memory of streams whose episodes begin.
            is_first = torch.zeros((1, len(features)), dtype=torch.bool)
            observed = replace(observed, state=self.tensor(state), is_first=is_first)
        parameters, _ = self.network(observed)
        if self._memory and self._memory.state is not None:
            state = to_numpy(self._memory.state)
        return [tree_map(to_numpy, head) for head in parameters], state

    def weights(self) -> dict[str, Array]:
        """Return the weights that the policy acts with, and the observation statistics."""
        network = self.network
        is_plain = isinstance(network, ActorCritic) and network.acts_in_numpy()
        weights = network.policy_weights() if is_plain else self.own_weights()
        return weights | self.inputs.weights()

    def save(self) -> dict[str, Any]:
        """Return a copy of all that resuming needs. The keys are stored in checkpoints."""
        return {
            "network": self.save_modules(),
            "optimizer": self.optimizer.save(),
            **self.save_statistics(),
            "rewards": self.scale_rewards.moments.save(),
            "steps_seen": self._steps_seen,
            "truncations": self._truncations,
            "rng": self.rng.bit_generator.state,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned."""
        self.load_modules(state["network"])
        self.optimizer.load(state["optimizer"])
        self.load_statistics(state)
        self.scale_rewards.moments.load(state["rewards"])
        self._steps_seen = state.get("steps_seen", 0)  # Format 1 has neither.
        self._truncations = state.get("truncations", 0)
        self.rng.bit_generator.state = state["rng"]
