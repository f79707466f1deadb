"""The base class of the algorithms that learn values from replay."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from asyncrl.algorithms.returns import fit_gamma
from asyncrl.algorithms.settings import (
    BatchSize,
    Fraction,
    Schedule,
    SteadyingSettings,
    TrainRatio,
    TransitionSettings,
    Width,
)
from asyncrl.algorithms.torch_learner import TorchLearner
from asyncrl.data import AgentSpec, Sequences, Transitions
from asyncrl.data.rows import ENV_STATE, NEXT_ENV_STATE
from asyncrl.data.samples import DEMONSTRATION, NEXT_ROW, PRIORITIES, ROW, cut_transitions
from asyncrl.data.trees import Array, Tree, tree_get, tree_map
from asyncrl.nets.actions import ContinuousHead
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.ensemble import Ensemble, Target
from asyncrl.nets.memory import memory_cell
from asyncrl.nets.modules import is_unchanged
from asyncrl.nets.moments import RewardScaler
from asyncrl.nets.observed import Observed
from asyncrl.nets.optimizer import FlatAdam, Scalar
from asyncrl.nets.recurrent import Memory
from asyncrl.nets.tensors import to_arrays, to_numpy
from asyncrl.replay.buffer_source import SampleShape
from asyncrl.replay.source import SourceOptions

_EPSILON = 1e-8  # Adam's.
# Replay gives each row many times over, so later only some batches join the observation statistics.
_MEASURED_AT_FIRST = 16
_MEASURE_EVERY = 8


class ValueSettings(SteadyingSettings, TransitionSettings):
    """The `learn` settings of every algorithm that learns action values from transitions."""

    normalize_rewards: bool = True
    """Divide rewards by their root mean square, so that their unit doesn't matter."""
    fit_gamma: bool = True
    """Lower the discount to suit [short time limits](algorithms.md#short-time-limits). Giving
    `gamma` turns this off."""
    length: int = Field(8, ge=1, le=1 << 14)
    """With `model.memory`, how many of a batch's transitions are in a row."""
    context: int = Field(16, ge=1, le=1 << 14)
    """With `model.memory`, the rows before those, which bring the stored memory up to date."""

    def sample_shape(self, options: SourceOptions) -> SampleShape:
        """Ask for transitions; or with memory, for sequences to cut them from."""
        shape = super().sample_shape(options)
        if not options.has_memory:
            return shape
        length = min(self.length, self.batch)
        return replace(shape, length=length, context=self.context, lookahead=self.n_step)


class CriticSettings(ValueSettings):
    """The `learn` settings of the algorithms that have an actor and several critics."""

    batch: BatchSize = 256
    train_ratio: TrainRatio = 256.0
    lr: Schedule = 3e-4
    """Adam's step size. It may be a schedule."""
    tau: Fraction = 0.005
    """How far the targets move at a time."""
    critics: int = Field(2, ge=1, le=64)
    """How many there are. The lowest value is the target."""
    critic_hidden: list[Width] | None = Field(None, max_length=64)
    """The width of each of a critic's dense layers. Unset, it is `model.hidden`."""


@dataclass(frozen=True)
class TransitionTensors:
    """A batch of transitions as tensors on the learner's device.

    The target for a transition's value is `reward + discount * value(next_obs)`.
    """

    obs: Observed
    next_obs: Observed
    action: Tensor  # DQN's index, [B, 1]; or else from -1 to 1, [B, entries].
    reward: Tensor  # [B]
    discount: Tensor  # [B]
    weight: Tensor  # [B]: the importance weights of prioritised replay.
    noise: tuple[Tensor, ...] = ()  # Standard normal, each like `action`.
    forbidden: Tensor | None = None  # [B, actions]: what the masks of `next_obs` rule out.
    sample: Tensor | None = None  # IQL's: the action as its distribution would draw it.
    mask: Tensor | None = None  # IQL's: what the masks of `obs` allow.
    trains_actor: bool = True  # False while the actor waits for its turn.


class OffPolicyLearner(TorchLearner):
    """A learner that trains on transitions from replay. A subclass supplies the update.

    It registers each network with `add`, so `networks`, `optimizers` and `targets` go by the same
    names. The value network's optimiser also trains the encoder, as in Yarats et al. (2021), the
    memory, and whatever a subclass adds.
    """

    shares_batches = True
    network_attributes: ClassVar[Mapping[str, str]]
    """For each of `networks` that a subclass may replace, its attribute. The first one acts."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.generator = torch.Generator().manual_seed(spec.seed)
        self.scale_rewards = RewardScaler()
        self.updates = 0
        self._values_name = ""
        self.networks = nn.ModuleDict()
        self.optimizers: dict[str, FlatAdam] = {}
        self.targets: dict[str, Target] = {}
        self.encoder: Encoder | None = None
        self.size = self.inputs.size
        """How many features the networks read: the flat ones, the encoder's and the memory's."""
        space = self.inputs.features.encoded_space
        if space is not None:
            self.encoder = Encoder(space, spec.model, spec.seed).check_copies().move_to(self.device)
            self.networks["encoder"] = self.encoder
            self.size += self.encoder.size
        self.memory: Memory | None = None
        self._cell = memory_cell(spec.model)
        if self._cell:
            self.memory = Memory(self._cell, self.size, self.generator, self.engine)
            self.networks["memory"] = self.memory.to(self.device)
            self.size += self._cell.size
        self.critic_size = self.size + self.privileged.size
        """How many features a critic reads, besides the action."""

    def add(
        self, name: str, network: nn.Module, *, with_target: bool = False, encodes: bool = False
    ) -> None:
        """Register a network, and give it an optimiser and, if asked, a target network.

        With `encodes`, its optimiser trains the encoder and the memory too.
        """
        self.networks[name] = network.to(self.device)
        if with_target:
            self.targets[name] = Target(network)
        if encodes:
            self._values_name = name
        self.optimizers[name] = self.make_optimizer(network.parameters(), _EPSILON)

    def critic_model(self) -> Mapping[str, Any]:
        """Return the section `model` for building critics, with any `learn.critic_hidden`."""
        hidden = self.settings.critic_hidden
        return self._spec.model if hidden is None else {**self._spec.model, "hidden": hidden}

    def built_in_modules(self) -> nn.Module:
        return self.networks

    def finish_building(self) -> None:
        """Take up the networks that a subclass replaced or added, with optimisers and targets.

        An optimiser of another class than `FlatAdam` is the subclass's own, and is left alone.
        """
        for name, attribute in self.network_attributes.items():
            self.networks[name] = getattr(self, attribute)
        shared = {"encoder": self.encoder, "memory": self.memory}
        self.networks.update({name: part for name, part in shared.items() if part})
        super().finish_building()
        for name, optimizer in self.optimizers.items():
            parameters = list(self.networks[name].parameters())
            if name == self._values_name:
                for part in filter(None, shared.values()):
                    parameters += part.parameters()
                parameters += self.added.parameters()
            if type(optimizer) is FlatAdam and not optimizer.trains(parameters):
                self.optimizers[name] = self.make_optimizer(parameters, _EPSILON)
        self.targets = {name: Target(self.networks[name]) for name in self.targets}

    def learn(self, batch: Transitions | Sequences) -> Iterator[dict[str, Any]]:
        """Make one update from `batch`, which is of sequences if there is a memory."""
        sequences = None
        if isinstance(batch, Sequences):
            sequences = batch
            batch = cut_transitions(sequences, self.settings.n_step, self.settings.gamma)
        tensors = self.unpack(self.prepare(batch), sequences)
        self.updates += 1
        metrics = self.run_update(self.update, tensors, lr=self.step_size())
        priorities = self.data_parallel.gather(metrics[PRIORITIES])
        if sequences:  # A sequence has the highest of its transitions' priorities.
            is_real = self.tensor(batch.weight > 0)
            priorities = (priorities * is_real).view(-1, len(sequences.keys)).amax(0)
        yield metrics | {PRIORITIES: priorities}

    @abstractmethod
    def update(self, batch: TransitionTensors, lr: Scalar) -> dict[str, Any]:
        """Step the optimisers and the targets, and return the metrics, priorities among them."""

    @abstractmethod
    def action_columns(self, batch: Transitions) -> dict[str, Tree]:
        """Return the arrays for `TransitionTensors.action`, and any of its optional fields."""

    def unit_actions(self, batch: Transitions, head: ContinuousHead) -> Array:
        """Return continuous actions on the scale from -1 to 1, [B, entries]."""
        unit = batch.extras["unit"]
        if DEMONSTRATION not in batch.extras:
            return unit
        return np.where(batch.extras[DEMONSTRATION][:, None], head.from_action(batch.action), unit)

    def shape_rewards(self, batch: Transitions) -> Array:
        """Return each transition's reward, [B], in the env's units. Override it to shape."""
        return batch.reward

    def prepare(self, batch: Transitions) -> Transitions:
        """Update the normalisers, shape and scale the rewards, and return what to learn from.

        Of several learners, each measures the whole batch and gets back only its own shard.
        """
        self.env_steps = batch.env_steps
        if self.updates < _MEASURED_AT_FIRST or self.updates % _MEASURE_EVERY == 0:
            self.measure(batch.observation, len(batch.keys), env_state=batch.extras.get(ENV_STATE))
        reward = self.shape_rewards(batch)
        if self.settings.normalize_rewards:
            reward = self.normalized_rewards(reward, batch)
        batch = replace(batch, reward=reward, discount=self._fitted_discount(batch))
        if self.data_parallel.size == 1:
            return batch
        columns = {name: x for name, x in vars(batch).items() if not isinstance(x, int)}
        return Transitions(**tree_get(columns, self.data_parallel.shard(len(batch.keys))))

    def _fitted_discount(self, batch: Transitions) -> Array:
        """Return the discounts, lowered to suit a short time limit."""
        gamma = self.settings.gamma
        if not (self.settings.fit_gamma and batch.steps_per_truncation):
            return batch.discount
        fitted = fit_gamma(gamma, batch.steps_per_truncation)
        if fitted == gamma:
            return batch.discount
        return np.asarray(batch.discount ** (math.log(fitted) / math.log(gamma)))

    def normalized_rewards(self, reward: Array, batch: Transitions) -> Array:
        """Return the shaped `reward` of `batch` in the unit that values are learned in."""
        return self.scale_rewards(reward)

    def unpack(self, batch: Transitions, sequences: Sequences | None = None) -> TransitionTensors:
        """Turn a batch into the tensors that a loss reads, given any sequences it was cut from."""
        count = len(batch.keys)
        if sequences is None:
            obs = self._network_inputs(batch.observation, count)
            next_obs = self._network_inputs(batch.next_observation, count)
        else:
            history = self._history(sequences)
            obs = history | {"chosen": batch.extras[ROW]}
            next_obs = history | {"chosen": batch.extras[NEXT_ROW]}
        if self.privileged.size:
            state, next_state = batch.extras.get(ENV_STATE), batch.extras.get(NEXT_ENV_STATE)
            obs["privileged"] = self.privileged_features(batch.observation, count, state)
            next_obs["privileged"] = self.privileged_features(
                batch.next_observation, count, next_state
            )
        columns = self.action_columns(batch)
        for name in ("reward", "discount", "weight"):
            columns[name] = np.asarray(getattr(batch, name), np.float32)
        obs, next_obs, columns = self.tensors((obs, next_obs, columns))
        return TransitionTensors(Observed(**obs), Observed(**next_obs), **columns)

    def _network_inputs(self, observation: Tree, count: int) -> dict[str, Any]:
        features = self.inputs(observation, count)
        return {"features": features, "encoded": self.inputs.encoded(observation)}

    def _history(self, sequences: Sequences) -> dict[str, Any]:
        """Return the fields of an `Observed` that holds every row of `sequences`."""
        assert self._cell is not None
        count = sequences.reward.size
        rows = tree_map(lambda x: x.reshape(count, *x.shape[2:]), sequences.observation)
        state = sequences.state
        if not isinstance(state, np.ndarray):  # Demonstrations have none stored.
            state = np.zeros((len(sequences.keys), self._cell.state_size), np.float32)
        is_first = torch.tensor(sequences.is_first)
        return self._network_inputs(rows, count) | {"state": state, "is_first": is_first}

    def encode(self, observed: Observed, *, as_target: bool = False) -> Tensor:
        """Return what the networks read, [N, size].

        With `as_target`, the targets of the encoder and the memory are used, if they have any.
        """
        targets = self.targets if as_target else {}
        x = observed.features
        if self.encoder:
            x = torch.cat([x, targets.get("encoder", self.encoder)(observed.encoded)], 1)
        if self.memory:
            recalled = targets.get("memory", self.memory)(x, observed.state, observed.is_first)
            x = torch.cat([x, recalled], 1)
        return x if observed.chosen is None else x.index_select(0, observed.chosen)

    def policy_weights(self) -> dict[str, Array]:
        """Return what a policy needs in order to give the acting network's outputs."""
        network = self._acting_network()
        if not (isinstance(network, Ensemble) and self.acts_in_numpy()):
            return self.own_weights() | self.inputs.weights()
        weights = network.policy_weights() | self.inputs.weights()
        if self.encoder:
            weights |= to_arrays(self.encoder.policy_tensors())
        if self.memory:
            weights |= to_arrays(dict(self.memory.named_parameters("memory")))
        return weights

    def acts_in_numpy(self) -> bool:
        """Say whether the built-in policy computes what the acting network does."""
        encoder = self.encoder
        has_plain_encoder = not encoder or (isinstance(encoder, Encoder) and encoder.is_as_built())
        has_plain_memory = not self.memory or is_unchanged(self.memory, Memory)
        network = self._acting_network()
        has_plain_layers = isinstance(network, Ensemble) and network.acts_in_numpy()
        return has_plain_layers and has_plain_encoder and has_plain_memory

    @torch.no_grad()
    def outputs_in_torch(self, features: Array, encoded: Tree, state: Tree) -> tuple[Array, Tree]:
        """Return the acting network's outputs, [N, outputs], and the next state of memory."""
        observed = Observed(*self.tensors((features, encoded)))
        if self.memory:
            # The caller has already cleared the memory of streams whose episodes begin.
            is_first = torch.zeros((1, len(features)), dtype=torch.bool)
            observed = replace(observed, state=self.tensor(state), is_first=is_first)
        outputs = to_numpy(self.act_on(self.encode(observed)))
        if self.memory and self.memory.state is not None:
            state = to_numpy(self.memory.state)
        return outputs, state

    def act_on(self, features: Tensor) -> Tensor:
        """Run the acting network on features, [N, size], and return [N, outputs]."""
        return one_network(self._acting_network()(features))

    def _acting_network(self) -> nn.Module:
        return self.networks[next(iter(self.network_attributes))]

    def save(self) -> dict[str, Any]:
        """Return a copy of all that resuming needs. The keys are stored in checkpoints."""
        return {
            "network": self.save_modules(),
            "rewards": self.scale_rewards.moments.save(),
            **self.save_statistics(),
            "targets": {name: target.save() for name, target in self.targets.items()},
            "optimizers": {name: optimizer.save() for name, optimizer in self.optimizers.items()},
            "progress": [self.env_steps, self.updates],
            "rng": self.rng.bit_generator.state,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned."""
        self.load_modules(state["network"])
        if "rewards" in state:  # Format 1 has none.
            self.scale_rewards.moments.load(state["rewards"])
        self.load_statistics(state)
        self.env_steps, self.updates = state["progress"]
        self.rng.bit_generator.state = state["rng"]
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        for name, target in self.targets.items():
            target.load(state["targets"][name])
            # Before any update, the weights may be another run's. Buffers are always copied.
            target.polyak_update(0.0 if self.updates else 1.0)


def critic_input(observed: Observed, features: Tensor, action: Tensor) -> Tensor:
    """Return what a critic reads, given the `features` that `encode` made of `observed`."""
    return torch.cat([observed.with_privileged(features), action], 1)


def one_network(outputs: Tensor) -> Tensor:
    """Return [N, outputs], from an ensemble of one or from an ordinary module."""
    return outputs[0] if outputs.ndim == 3 else outputs


def each_critic(values: Tensor) -> Tensor:
    """Return [critics, N], from an ensemble's [critics, N, 1] or an ordinary module's [N, 1]."""
    return values.reshape(-1, values.shape[-2])
