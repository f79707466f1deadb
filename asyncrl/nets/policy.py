"""The built-in policies. They need no torch, but for an encoder, a user's network or a GPU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from asyncrl.data import AgentSpec, Decision, Rows
from asyncrl.data.trees import Array, Tree
from asyncrl.errors import UsageError
from asyncrl.nets.features import Features
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.layers import Layers
from asyncrl.nets.memory import memory_cell

OWN_NETWORK = "own/"
"""Begins the names of weights that only the learner's own modules can run."""


# Multiplications in a call, from which dense layers alone are worth the trip to a GPU.
_WORTH_A_GPU = 1 << 23


class NumPyPolicy:
    """The base of the built-in policies, which run their dense layers in NumPy.

    A subclass supplies `act`, from what `run_network` gives. Where `spec.device` is a GPU, that is
    used if there is an encoder, or the batch is large. If a subclass of the learner has changed the
    network that acts, `learner` is a copy of that subclass, and runs its modules in their place.
    """

    acts_in_workers = True

    def __init__(self, spec: AgentSpec) -> None:
        # A policy acts in float32, and so alike on every machine.
        spec = replace(spec, model={**spec.model, "bfloat16": False})
        self.rng = np.random.default_rng(spec.seed)
        self.model = spec.model
        self.features = Features(spec.observation_space, spec.model)
        self.learner: Any = None
        self._spec = spec
        self._gpu_layers: Any = None
        self._may_use_gpu = spec.device != "cpu"
        self.encoder = None
        if (space := self.features.encoded_space) is not None:
            from asyncrl.nets.encoders import Encoder
            from asyncrl.nets.tensors import choose_device

            device = choose_device(spec.device)
            self.encoder = Encoder(space, spec.model, spec.seed).move_to(device)
            self._open_gpu()

    def initial_state(self, count: int) -> Tree:
        """Return the memory of `count` streams at the start of an episode; `()` for none."""
        cell = memory_cell(self.model)
        return np.zeros((count, cell.state_size), np.float32) if cell else ()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Load what the learner's `weights` returned."""
        # Copies, because BLAS may round differently for a buffer that arrived unaligned.
        self.weights = {name: array.copy() for name, array in weights.items()}
        if any(name.startswith(OWN_NETWORK) for name in weights):
            self.learner = self.learner or self._copy_learner()
            self.learner.set_own_weights(weights)
            return
        if self._gpu_layers:
            self._gpu_layers.set_weights(self.weights)
            return
        self.layers = Layers(self.model, self.weights)
        self._weight_count = sum(array.size for array in weights.values())
        if self.encoder:
            self.encoder.set_weights(weights)

    def observe(self, rows: Rows) -> tuple[Array, Tree]:
        """Return the rows' flat features, and what an encoder is to read of them."""
        flat = self.features.standardized(rows.observation, len(rows.streams), self.weights)
        return flat, self.features.encoded(rows.observation, self.weights)

    def run_network(self, rows: Rows, state: Tree = ()) -> tuple[Array, Tree]:
        """Return the built-in network's outputs, and the next state of its memory."""
        x, encoded = self.observe(rows)
        if self._may_use_gpu and len(x) * self._weight_count >= _WORTH_A_GPU:
            self._open_gpu()
            self.set_weights(self.weights)
        layers = self._gpu_layers
        if layers:
            outputs, state = layers(x, encoded, state)
            return outputs, state
        if self.encoder:
            x = np.concatenate([x, self.encoder.infer(encoded)], 1)
        return self.layers(x, state)

    def outputs(self, rows: Rows, state: Tree) -> tuple[Array, Tree]:
        """As `run_network`, with an off-policy subclass's own network if there is one."""
        if not self.learner:
            return self.run_network(rows, state)
        outputs, state = self.learner.outputs_in_torch(*self.observe(rows), state)
        return outputs, state

    def _open_gpu(self) -> None:
        """Act on the GPU from now on, if `spec.device` comes to one."""
        from asyncrl.nets.gpu_layers import GpuLayers
        from asyncrl.nets.tensors import choose_device

        self._may_use_gpu = False
        device = choose_device(self._spec.device)
        if device.type == "cuda":
            self._gpu_layers = GpuLayers(self._spec, device, self.encoder)

    def _copy_learner(self) -> Any:
        if self._spec.find_algorithm is None:
            raise UsageError(
                "these weights are of a network that a subclass made its own. Give that class as "
                "the algorithm."
            )
        return self._spec.find_algorithm().for_acting(self._spec)


class DensePolicy(NumPyPolicy):
    """Acts with the weights of an `ActorCritic`. Its extras are each sample and its log_prob."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self.heads = ActionHeads.of(spec)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        """Sample an action for each row; or unless `explore`, take the mode."""
        return self.decide(*self._run(rows, state), explore)

    def candidates(self, rows: Rows, state: Tree, k: int) -> Decision:
        """Return one row's `k` likeliest actions, with their probabilities."""
        parameters, state = self._run(rows, state)
        samples, probability = self.heads.best(parameters, k)
        return Decision(self.heads.to_action(samples), state, {"probability": probability})

    def decide(self, parameters: list[Any], state: Tree, explore: bool) -> Decision:
        """Choose actions from the distribution's parameters, and return them as a decision."""
        heads = self.heads
        sample = heads.sample(parameters, self.rng) if explore else heads.mode(parameters)
        extras = {"sample": sample, "log_prob": heads.log_prob(parameters, sample)}
        return Decision(heads.to_action(sample), state, extras)

    def parameters(self, rows: Rows, outputs: Array) -> list[Any]:
        """Return the parameters of the action's distribution, given the network's outputs."""
        mask = self.heads.mask(rows.observation, len(rows.streams))
        log_std = self.weights["log_std"]
        return self.heads.parameters(outputs, log_std, mask, self.model["temperature"])

    def _run(self, rows: Rows, state: Tree) -> tuple[list[Any], Tree]:
        if self.learner:
            mask = self.heads.mask(rows.observation, len(rows.streams))
            parameters, state = self.learner.act_in_torch(*self.observe(rows), mask, state)
            return parameters, state
        outputs, state = self.run_network(rows, state)
        return self.parameters(rows, outputs), state
