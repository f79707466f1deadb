"""The base class of DQN, DDPG, TD3 and SAC: their networks, inputs and saved state."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algorithms.settings import SteadyingSettings, TransitionSettings
from asyncrl.algorithms.torch_learner import TorchLearner
from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.samples import PRIORITIES
from asyncrl.data.trees import Array, Tree, tree_get
from asyncrl.errors import UsageError
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.ensemble import Ensemble, Target
from asyncrl.nets.modules import is_unchanged
from asyncrl.nets.moments import RewardScaler
from asyncrl.nets.observed import Observed
from asyncrl.nets.optimizer import FlatAdam, Scalar
from asyncrl.nets.tensors import to_arrays, to_numpy

_EPSILON = 1e-8  # Adam's.
# Replay gives each row many times over, so later only some batches join the observation statistics.
_MEASURED_AT_FIRST = 16
_MEASURE_EVERY = 8


class ValueSettings(SteadyingSettings, TransitionSettings):
    """The `learn` settings of every algorithm that learns action values from transitions."""

    normalize_rewards: bool = True
    """Divide rewards by their root mean square, so that their unit doesn't matter."""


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
    trains_actor: bool = True  # False while TD3's actor waits for its turn.


class OffPolicyLearner(TorchLearner):
    """A learner that trains on transitions from replay. A subclass supplies the update.

    It registers each network with `add`, so `networks`, `optimizers` and `targets` go by the same
    names. The value network's optimiser also trains the encoder, as in Yarats et al. (2021), and
    whatever a subclass adds.
    """

    shares_batches = True
    network_attributes: ClassVar[Mapping[str, str]]
    """For each of `networks` that a subclass may replace, its attribute. The first one acts."""

    def __init__(self, spec: AgentSpec) -> None:
        if spec.model["memory"] != "none":
            raise UsageError(
                f"{type(self).__name__} learns from single transitions, so it can't have "
                "model.memory. Stack frames with FrameStackObservation, or use ppo."
            )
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
        """How many features the networks read: the flat ones, and then the encoder's."""
        space = self.inputs.features.encoded_space
        if space is not None:
            self.encoder = Encoder(space, spec.model, spec.seed).check_copies().move_to(self.device)
            self.networks["encoder"] = self.encoder
            self.size += self.encoder.size

    def add(
        self, name: str, network: nn.Module, *, with_target: bool = False, encodes: bool = False
    ) -> None:
        """Register a network, and give it an optimiser and, if asked, a target network.

        With `encodes`, its optimiser trains the encoder too.
        """
        self.networks[name] = network.to(self.device)
        if with_target:
            self.targets[name] = Target(network)
        if encodes:
            self._values_name = name
        self.optimizers[name] = self.make_optimizer(network.parameters(), _EPSILON)

    def built_in_modules(self) -> nn.Module:
        return self.networks

    def finish_building(self) -> None:
        """Take up the networks that a subclass replaced or added, with optimisers and targets.

        An optimiser of another class than `FlatAdam` is the subclass's own, and is left alone.
        """
        for name, attribute in self.network_attributes.items():
            self.networks[name] = getattr(self, attribute)
        if self.encoder:
            self.networks["encoder"] = self.encoder
        super().finish_building()
        for name, optimizer in self.optimizers.items():
            parameters = list(self.networks[name].parameters())
            if name == self._values_name:
                if self.encoder:
                    parameters += self.encoder.parameters()
                parameters += self.added.parameters()
            if type(optimizer) is FlatAdam and not optimizer.trains(parameters):
                self.optimizers[name] = self.make_optimizer(parameters, _EPSILON)
        self.targets = {name: Target(self.networks[name]) for name in self.targets}

    def learn(self, batch: Transitions) -> Iterator[dict[str, Any]]:
        """Make one update from `batch`."""
        tensors = self.unpack(self.prepare(batch))
        self.updates += 1
        metrics = self.run_update(self.update, tensors, lr=self.step_size())
        metrics[PRIORITIES] = self.data_parallel.gather(metrics[PRIORITIES])
        yield metrics

    @abstractmethod
    def update(self, batch: TransitionTensors, lr: Scalar) -> dict[str, Any]:
        """Step the optimisers and the targets, and return the metrics, priorities among them."""

    @abstractmethod
    def action_columns(self, batch: Transitions) -> dict[str, Tree]:
        """Return the arrays for `TransitionTensors.action`, and any of its optional fields."""

    def shape_rewards(self, batch: Transitions) -> Array:
        """Return each transition's reward, [B], in the env's units. Override it to shape."""
        return batch.reward

    def prepare(self, batch: Transitions) -> Transitions:
        """Update the normalisers, shape and scale the rewards, and return what to learn from.

        Of several learners, each measures the whole batch and gets back only its own shard.
        """
        self.env_steps = batch.env_steps
        if self.updates < _MEASURED_AT_FIRST or self.updates % _MEASURE_EVERY == 0:
            self.inputs.measure(batch.observation, len(batch.keys))
        reward = self.shape_rewards(batch)
        if self.settings.normalize_rewards:
            reward = self.scale_rewards(reward)
        batch = replace(batch, reward=reward)
        if self.data_parallel.size == 1:
            return batch
        columns = {name: x for name, x in vars(batch).items() if name != "env_steps"}
        return Transitions(**tree_get(columns, self.data_parallel.shard(len(batch.keys))))

    def unpack(self, batch: Transitions) -> TransitionTensors:
        """Turn a batch into the tensors that a loss reads."""
        count = len(batch.keys)
        obs, next_obs = (
            (self.inputs(observation, count), self.inputs.encoded(observation))
            for observation in (batch.observation, batch.next_observation)
        )
        columns = self.action_columns(batch)
        for name in ("reward", "discount", "weight"):
            columns[name] = np.asarray(getattr(batch, name), np.float32)
        obs, next_obs, columns = self.tensors((obs, next_obs, columns))
        return TransitionTensors(Observed(*obs), Observed(*next_obs), **columns)

    def encode(self, observed: Observed, encoder: Target | None = None) -> Tensor:
        """Return what the networks read, [N, size]: the flat features, and then the encoder's."""
        if self.encoder is None:
            return observed.features
        return torch.cat([observed.features, (encoder or self.encoder)(observed.encoded)], 1)

    def policy_weights(self) -> dict[str, Array]:
        """Return what a policy needs in order to give the acting network's outputs."""
        network = self._acting_network()
        if not (isinstance(network, Ensemble) and self.acts_in_numpy()):
            return self.own_weights() | self.inputs.weights()
        weights = network.policy_weights() | self.inputs.weights()
        if self.encoder:
            weights |= to_arrays(self.encoder.policy_tensors())
        return weights

    def acts_in_numpy(self) -> bool:
        """Say whether the built-in policy computes what the acting network does."""
        encoder = self.encoder
        has_plain_encoder = not encoder or (isinstance(encoder, Encoder) and encoder.is_as_built())
        network = self._acting_network()
        return is_unchanged(network, Ensemble) and not network.normalizations and has_plain_encoder

    @torch.no_grad()
    def act_in_torch(self, features: Array, encoded: Tree) -> Array:
        """Return the acting network's outputs, [N, outputs]."""
        return to_numpy(self.act_on(self.encode(Observed(*self.tensors((features, encoded))))))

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
            "observations": self.inputs.moments.save(),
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
        self.inputs.moments.load(state["observations"])
        self.env_steps, self.updates = state["progress"]
        self.rng.bit_generator.state = state["rng"]
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        for name, target in self.targets.items():
            target.load(state["targets"][name])
            # Before any update, the weights may be another run's. Buffers are always copied.
            target.polyak_update(0.0 if self.updates else 1.0)


def one_network(outputs: Tensor) -> Tensor:
    """Return [N, outputs], from an ensemble of one or from an ordinary module."""
    return outputs[0] if outputs.ndim == 3 else outputs


def each_critic(values: Tensor) -> Tensor:
    """Return [critics, N], from an ensemble's [critics, N, 1] or an ordinary module's [N, 1]."""
    return values.reshape(-1, values.shape[-2])
