"""What ES and ARS have in common: trials of perturbed weights, in mirrored pairs.

A seed stands for a perturbation, so a worker sends back only that and two returns, with the
statistics of what it observed. Nobody hands trials out, and so nobody waits for a lost one.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from asyncrl.algorithms.settings import DigestSettings, value_at
from asyncrl.data import AgentSpec, Decision, Results, Rows, Unrolls
from asyncrl.data.trees import Array, Tree, tree_get
from asyncrl.errors import UsageError
from asyncrl.nets.heads import ActionHeads
from asyncrl.nets.inputs import Inputs
from asyncrl.nets.layers import Layers
from asyncrl.nets.memory import memory_cell
from asyncrl.nets.moments import SharedMoments
from asyncrl.nets.policy import DensePolicy

Weights = Mapping[str, Array]
_SPREAD_DECAY = 0.8  # How much of a fall in the returns' variance a generation ignores.
_MAX_UNSENT = 1 << 20  # Finished pairs that are kept. In a sampler, nobody calls `digest`.


class EvolutionSettings(DigestSettings):
    """The `learn` settings that ES and ARS have in common."""

    batch: int = Field(32, ge=1, le=1 << 16)
    """The fewest pairs of episodes in a generation."""
    noise: PositiveFloat = 0.05
    """The perturbations' standard deviation."""


def perturbation(seed: int, size: int) -> Array:
    """Return the standard normal vector that `seed` stands for, the same in every process."""
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def add_flat(weights: Weights, step: Array) -> dict[str, Array]:
    """Return `weights` plus one flat vector, which covers them in the order of their names."""
    names = sorted(weights)
    ends = np.cumsum([weights[name].size for name in names[:-1]])
    pieces = np.split(step.astype(np.float32), ends)
    return {
        name: weights[name] + piece.reshape(weights[name].shape)
        for name, piece in zip(names, pieces, strict=True)
    }


@dataclass
class _Pair:
    """Two episodes of one stream: with a perturbation added, and then taken away."""

    seed: int
    generation: int
    networks: list[Layers]
    returns: list[float]
    running_return: float = 0.0  # Of the episode under way.


class TrialPolicy(DensePolicy):
    """The worker half of ES and ARS: it plays episodes with perturbed weights.

    It always acts greedily. To explore, each stream has weights of its own.
    """

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self._noise = spec.learn["noise"]
        self._measured = Inputs(spec)
        self._moments = SharedMoments(self.features.measured.shape)
        self._measured.moments = self._moments
        self._pairs: dict[int, _Pair] = {}  # The pair under way, by stream.
        self._finished: deque[_Pair] = deque(maxlen=_MAX_UNSENT)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        """Act with each stream's perturbed network; or unless `explore`, with the plain one."""
        if not explore:
            return super().act(rows, state, explore)
        features, _ = self.observe(rows)
        outputs = []
        states = []
        columns = rows.streams, rows.reward, rows.is_first, rows.is_last
        each_row = zip(*(column.tolist() for column in columns), strict=True)
        for index, (stream, reward, is_first, is_last) in enumerate(each_row):
            network = self._advance_trial(stream, reward, is_first, is_last)
            row = slice(index, index + 1)
            output, memory = network(features[row], tree_get(state, row))
            outputs.append(output)
            states.append(memory)
        if isinstance(state, np.ndarray):
            state = np.concatenate(states)
        return self.decide(self.parameters(rows, np.concatenate(outputs)), state, explore=False)

    def digest(self, unrolls: Unrolls) -> list[dict[str, Any]]:
        """Return a result for each finished pair. The first carries the new statistics."""
        self._moments.load_weights(self.weights, "observations")
        stepped = np.flatnonzero(unrolls.stepped)
        self._measured.measure(unrolls.observation, unrolls.reward.size, stepped)
        pairs = [self._finished.popleft() for _ in range(len(self._finished))]
        return [
            {
                "seed": pair.seed,
                "generation": pair.generation,
                "returns": pair.returns,
                "observations": self._moments.take_new(),
            }
            for pair in pairs
        ]

    def _advance_trial(self, stream: int, reward: float, is_first: bool, is_last: bool) -> Layers:
        """Add a row to the stream's trial, and return the network to act on it with.

        A trial that was interrupted is played again.
        """
        if stream not in self._pairs:
            self._pairs[stream] = self._new_pair()
        pair = self._pairs[stream]
        network = pair.networks[len(pair.returns)]
        pair.running_return = 0.0 if is_first else pair.running_return + reward
        if is_last and not is_first:
            pair.returns.append(pair.running_return)
            if len(pair.returns) == 2:
                self._finished.append(self._pairs.pop(stream))
                pair.networks.clear()
        return network

    def _new_pair(self) -> _Pair:
        """Draw a perturbation, and build the two networks on either side of the newest weights."""
        centre = {
            name: array
            for name, array in self.weights.items()
            if name.startswith(("layer", "memory"))
        }
        seed = int(self.rng.integers(1 << 63))
        step = self._noise * perturbation(seed, sum(array.size for array in centre.values()))
        return _Pair(
            seed=seed,
            generation=int(self.weights["generation"]),
            networks=[Layers(self.model, add_flat(centre, sign * step)) for sign in (1, -1)],
            returns=[],
        )


class EvolutionLearner:
    """The base of ES and ARS, which move the weights towards the better perturbations.

    Its network is in NumPy, and the last layer begins as zeros. A subclass supplies `learn`.
    """

    Settings: ClassVar[Any]
    policy = TrialPolicy
    weight_keys: ClassVar[tuple[str, ...]] = ("network", "observations")

    def __init__(self, spec: AgentSpec) -> None:
        model = spec.model
        rng = np.random.default_rng(spec.seed)
        self.settings = self.Settings(**spec.learn)
        self.generation = 0
        self.variance = 0.0
        """The variance of returns, over the last generations."""
        self.inputs = Inputs(spec)
        if self.inputs.features.encoded_space is not None:
            raise UsageError(
                f"{type(self).__name__} gives each env weights of its own, so it takes no images "
                "and no model.encoder. Flatten the observation or use model.ignore; or use ppo."
            )
        self._heads = ActionHeads.of(spec)

        def weight(*shape: int, inputs: int) -> Array:
            return rng.standard_normal(shape, np.float32) / math.sqrt(inputs)

        size = self.inputs.size
        self.network: dict[str, Array] = {}
        cell = memory_cell(model)
        if cell:
            for name, shape in cell.shapes(size).items():
                self.network[f"memory.{name}"] = weight(*shape, inputs=shape[0])
            size += cell.size
        sizes = [size, *model["hidden"], self._heads.output_size]
        for number, (inputs, outputs) in enumerate(pairwise(sizes)):
            self.network[f"layer{number}.weight"] = weight(outputs, inputs, inputs=inputs)
            self.network[f"layer{number}.bias"] = np.zeros(outputs, np.float32)
        self.network[f"layer{len(model['hidden'])}.weight"].fill(0)
        self.size = sum(array.size for array in self.network.values())

    def take(self, batch: Results) -> tuple[list[int], Array]:
        """Update the statistics, and return each pair's seed and its returns, [pairs, 2]."""
        for pair in batch.values:
            self.inputs.moments.merge(pair["observations"])
        seeds = [pair["seed"] for pair in batch.values]
        returns = np.array([pair["returns"] for pair in batch.values])
        return seeds, returns

    def gains(self, returns: Array) -> Array:
        """Return each pair's difference in return, divided by the spread of returns.

        The spread falls slowly. With each generation's own, one that holds a rare jackpot would
        count no more than one that doesn't, and the search would not follow the expected return.
        """
        variance = float(returns.var())
        self.variance = variance + _SPREAD_DECAY * max(self.variance - variance, 0)
        return np.asarray((returns[:, 0] - returns[:, 1]) / (math.sqrt(self.variance) or 1))

    def advance(self, batch: Results, direction: Array) -> dict[str, float]:
        """Move the weights along `direction`, begin the next generation, and return metrics.

        Old pairs make the step shorter, or many workers would make it overshoot.
        """
        age = self.generation - np.mean([pair["generation"] for pair in batch.values])
        lr = value_at(self.settings.lr, batch.env_steps) / max(float(age), 1)
        self.network = add_flat(self.network, lr * direction)
        self.generation += 1
        return {"step_norm": lr * float(np.linalg.norm(direction)), "lr": lr}

    def blend(self, seeds: list[int], coefficients: Array) -> Array:
        """Return the mean of those perturbations, each times its coefficient."""
        total = np.zeros(self.size)
        for seed, coefficient in zip(seeds, coefficients, strict=True):
            total += coefficient * perturbation(seed, self.size)
        return total / len(seeds)

    def weights(self) -> dict[str, Array]:
        """Return the unperturbed weights, the observation statistics and the generation."""
        statistics = self.inputs.weights() | self.inputs.moments.as_weights("observations")
        log_std = np.zeros(self._heads.free_size, np.float32)
        others = {"log_std": log_std, "generation": np.array(self.generation)}
        return self.network | statistics | others

    def save(self) -> dict[str, Any]:
        """Return all that resuming needs. The keys are stored in checkpoints."""
        return {
            "network": dict(self.network),
            "observations": self.inputs.moments.save(),
            "generation": self.generation,
            "variance": self.variance,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned."""
        self.network = dict(state["network"])
        self.generation = state["generation"]
        self.variance = state.get("variance", 0.0)
        self.inputs.moments.load(state["observations"])
