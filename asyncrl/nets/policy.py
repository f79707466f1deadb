"""Act in NumPy, so that a worker needs no torch unless there is an encoder to run."""

from collections.abc import Callable, Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np

from asyncrl.data import AgentSpec, Decision, Rows
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.features import Features, normalize
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.memory import memory_cell

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, np.zeros(x.shape[-1], x.dtype), out=x),  # A scalar is slower.
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0)), out=x),
}
"""Each works in place."""


class Layers:
    """A network's memory and dense layers, with one set of weights."""

    def __init__(self, model: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
        self._activation = ACTIVATIONS[model["activation"]]
        self._cell, self._weights = memory_cell(model), weights
        numbers = takewhile(lambda number: f"layer{number}.weight" in weights, count())
        self._dense = [
            (weights[f"layer{n}.weight"].T.copy(), weights[f"layer{n}.bias"]) for n in numbers
        ]

    def __call__(self, x: Array, state: Tree = ()) -> tuple[Array, Tree]:
        """Return the outputs, and the next state of the memory."""
        if cell := self._cell:
            projected = x @ self._weights["memory.input"] + self._weights["memory.bias"]
            state = cell(projected, state, self._weights["memory.recurrent"])
            x = np.concatenate([x, state[:, : cell.size]], 1)
        for number, (weight, bias) in enumerate(self._dense):
            x = (self._activation(x) if number else x) @ weight
            x += bias
        return x, state


class NumPyPolicy:
    """All of a policy but `act`, which passes `inputs` through `layers`."""

    acts_in_workers = True

    def __init__(self, spec: AgentSpec) -> None:
        self.rng = np.random.default_rng(spec.seed)
        self.model = spec.model
        self.features = Features(spec.observation_space, spec.model)
        self.encoder = None
        if (space := self.features.encoded_space) is not None:
            from asyncrl.nets.encoders import Encoder
            from asyncrl.nets.tensors import choose_device

            device = choose_device(spec.device)
            self.encoder = Encoder(space, spec.model, spec.seed).move_to(device)

    def initial_state(self, count: int) -> Tree:
        cell = memory_cell(self.model)
        return np.zeros((count, cell.state_size), np.float32) if cell else ()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        # Copies, because BLAS may round differently for a buffer that arrived unaligned.
        self.weights = {name: array.copy() for name, array in weights.items()}
        self.layers = Layers(self.model, self.weights)
        if self.encoder:
            self.encoder.set_weights(weights)

    def inputs(self, rows: Rows) -> Array:
        weights, x = self.weights, self.features(rows.observation, len(rows.streams))
        if "observation.mean" in weights:
            x = normalize(x, weights["observation.mean"], weights["observation.scale"])
        if self.encoder:
            encoded = self.encoder.infer(self.features.encoded(rows.observation))
            x = np.concatenate([x, encoded], 1)
        return x.astype(np.float32, copy=False)

    def outputs(self, rows: Rows) -> Array:
        """Run a network that has no memory."""
        return self.layers(self.inputs(rows))[0]


class DensePolicy(NumPyPolicy):
    """Acts with the weights of an `ActorCritic`. Its extras are each sample and its log_prob."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        model = spec.model
        self.heads = ActionHeads(spec.observation_space, spec.action_space, model["distributions"])

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        return self.decide(rows, *self.layers(self.inputs(rows), state), explore)

    def candidates(self, rows: Rows, state: Tree, k: int) -> Decision:
        outputs, state = self.layers(self.inputs(rows), state)
        samples, probability = self.heads.best(self._parameters(rows, outputs), k)
        return Decision(self.heads.to_action(samples), state, {"probability": probability})

    def decide(self, rows: Rows, outputs: Array, state: Tree, explore: bool) -> Decision:
        heads, parameters = self.heads, self._parameters(rows, outputs)
        sample = heads.sample(parameters, self.rng) if explore else heads.mode(parameters)
        extras = {"sample": sample, "log_prob": heads.log_prob(parameters, sample)}
        return Decision(heads.to_action(sample), state, extras)

    def _parameters(self, rows: Rows, outputs: Array) -> list[Any]:
        mask, log_std = (
            self.heads.mask(rows.observation, len(rows.streams)),
            self.weights["log_std"],
        )
        return self.heads.parameters(outputs, log_std, mask, self.model["temperature"])
