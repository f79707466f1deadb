"""What DQN, TD3 and SAC have in common besides their updates: inputs, and a state to save."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.data import AgentSpec, Transitions
from asyncrl.data.trees import Array, Tree, tree_get
from asyncrl.errors import UsageError
from asyncrl.nets.crew import Crew
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.ensemble import Ensemble, Target
from asyncrl.nets.inputs import Inputs
from asyncrl.nets.optimizer import FlatAdam
from asyncrl.nets.tensors import choose_device, to_numpy, to_tensor


class OffPolicyLearner:
    """`networks`, `optimizers` and `targets` go by the same names.

    An encoder is trained by the values' loss alone, as in Yarats et al. (2021).
    """

    shares_batches = True
    weight_keys: ClassVar[tuple[str, ...]] = ("network", "observations")

    def __init__(self, spec: AgentSpec) -> None:
        if spec.model["memory"] != "none":
            raise UsageError(
                f"{type(self).__name__} learns from single transitions, so it can't have "
                "model.memory. Stack frames with FrameStackObservation, or use ppo."
            )
        self.set_threads(spec.threads)
        self.device = choose_device(spec.device)
        self.generator = torch.Generator().manual_seed(spec.seed)
        self.rng = np.random.default_rng(spec.seed)
        self.inputs = Inputs(spec)
        self.crew = Crew(spec)
        self.env_steps = self.updates = 0
        self.networks = nn.ModuleDict()
        self.optimizers: dict[str, FlatAdam] = {}
        self.targets: dict[str, Target] = {}
        self.encoder, self.size = None, self.inputs.size
        if (space := self.inputs.features.encoded_space) is not None:
            self.encoder = Encoder(space, spec.model, spec.seed).check_copies().move_to(self.device)
            self.networks["encoder"] = self.encoder
            self.size += self.encoder.size

    def add(
        self, name: str, network: nn.Module, *, with_target: bool = False, encodes: bool = False
    ) -> None:
        """With `encodes`, its optimiser trains the encoder too."""
        self.networks[name] = network.to(self.device)
        if with_target:
            self.targets[name] = Target(network)
        encoder = self.encoder.parameters() if encodes and self.encoder else ()
        parameters = [*network.parameters(), *encoder]
        self.optimizers[name] = FlatAdam(parameters, eps=1e-8, crew=self.crew)

    def share(self, batch: Transitions) -> Transitions:
        """Add the whole batch to the statistics, and return this learner's part of it."""
        self.env_steps = batch.env_steps
        self.inputs.measure(batch.observation, len(batch.keys))
        if self.crew.size == 1:
            return batch
        columns = {name: x for name, x in vars(batch).items() if name != "env_steps"}
        return Transitions(**tree_get(columns, self.crew.share(len(batch.keys))))

    def unpack(self, batch: Transitions) -> tuple[Tensor, ...]:
        """Return the features, the next features, and the rewards, discounts and weights."""
        count = len(batch.keys)
        now = self.tensor(self.inputs(batch.observation, count))
        later = self.tensor(self.inputs(batch.next_observation, count))
        if self.encoder:
            now = self.encode(now, batch.observation, self.encoder)
            with torch.no_grad():
                later = self.encode(later, batch.next_observation, self.encoder)
        numbers = np.array([batch.reward, batch.discount, batch.weight], np.float32)
        return now, later, *self.tensor(numbers)

    def encode(self, features: Tensor, observation: Tree, encoder: Encoder | Target) -> Tensor:
        """Return the flat ones of `features`, followed by what `encoder` makes of the rest."""
        encoded = encoder(self.inputs.features.encoded(observation))
        return torch.cat([features[:, : self.inputs.size], encoded], 1)

    def input_weights(self) -> dict[str, Array]:
        """Return what a policy needs in order to make the same features."""
        return self.inputs.weights() | (self.encoder.policy_weights() if self.encoder else {})

    def is_dense(self) -> bool:
        """Say whether it has only dense layers, on the CPU."""
        kinds = {type(network) for network in self.networks.values()}
        return self.device.type == "cpu" and kinds <= {Ensemble, nn.ParameterDict}

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def tensor(self, array: Array) -> Tensor:
        return to_tensor(array, self.device)

    def save(self) -> dict[str, Any]:
        return {
            "network": {name: to_numpy(t) for name, t in self.networks.state_dict().items()},
            "observations": self.inputs.moments.save(),
            "targets": {name: to_numpy(target.values) for name, target in self.targets.items()},
            "optimizers": {name: optimizer.save() for name, optimizer in self.optimizers.items()},
            "progress": [self.env_steps, self.updates],
            "rng": self.rng.bit_generator.state,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        shapes = {name: tuple(t.shape) for name, t in self.networks.state_dict().items()}
        if shapes != {name: array.shape for name, array in state["network"].items()}:
            raise UsageError(
                "the checkpoint's networks have other shapes. Leave learn.dueling and "
                "learn.critics as they were, or choose another --dir."
            )
        self.networks.load_state_dict({n: torch.tensor(a) for n, a in state["network"].items()})
        self.inputs.moments.load(state["observations"])
        self.env_steps, self.updates = state["progress"]
        self.rng.bit_generator.state = state["rng"]
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        for name, target in self.targets.items():
            target.values.copy_(torch.tensor(state["targets"][name]))
            if not self.updates:  # The weights may be another run's.
                target.follow()
