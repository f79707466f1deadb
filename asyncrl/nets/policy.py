"""Act in NumPy, so that a worker needs no torch unless it has an encoder or a user's network."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np

from asyncrl.data import AgentSpec, Decision, Rows
from asyncrl.data.trees import Array, Tree
from asyncrl.errors import UsageError
from asyncrl.nets.features import Features
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.memory import memory_cell

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, np.zeros(x.shape[-1], x.dtype), out=x),  # A scalar is slower.
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0)), out=x),
}
"""Each works in place."""
OWN_NETWORK = "own/"
"""Begins the names of weights that only the learner's own modules can run."""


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
    """The base of the built-in policies, which run their dense layers in NumPy.

    A subclass supplies `act`, which passes `inputs` through `layers`. If a subclass of the learner
    has changed the network that acts, `learner` is a copy of that subclass, and runs its modules in
    their place.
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
        self.encoder = None
        if (space := self.features.encoded_space) is not None:
            from asyncrl.nets.encoders import Encoder
            from asyncrl.nets.tensors import choose_device

            device = choose_device(spec.device)
            self.encoder = Encoder(space, spec.model, spec.seed).move_to(device)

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
        self.layers = Layers(self.model, self.weights)
        if self.encoder:
            self.encoder.set_weights(weights)

    def observe(self, rows: Rows) -> tuple[Array, Tree]:
        """Return the rows' flat features, and what an encoder is to read of them."""
        flat = self.features.standardized(rows.observation, len(rows.streams), self.weights)
        return flat, self.features.encoded(rows.observation, self.weights)

    def inputs(self, rows: Rows) -> Array:
        """Return what the dense layers read: the flat features, and then the encoder's."""
        flat, encoded = self.observe(rows)
        return np.concatenate([flat, self.encoder.infer(encoded)], 1) if self.encoder else flat

    def outputs(self, rows: Rows) -> Array:
        """Run a network that has no memory."""
        if self.learner:
            return np.asarray(self.learner.act_in_torch(*self.observe(rows)))
        return self.layers(self.inputs(rows))[0]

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
        outputs, state = self.layers(self.inputs(rows), state)
        return self.parameters(rows, outputs), state
