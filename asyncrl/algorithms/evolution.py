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
from asyncrl.nets.memory import memory_cell
from asyncrl.nets.moments import SharedMoments
from asyncrl.nets.policy import DensePolicy, Layers

Weights = Mapping[str, Array]
_SPREAD_DECAY = 0.8  # In each generation.
_MAX_UNSENT = 1 << 20  # In a sampler, nobody calls `digest`.


class EvolutionSettings(DigestSettings):
    batch: int = Field(32, ge=1, le=1 << 16)
    """The fewest pairs of episodes in a generation."""
    noise: PositiveFloat = 0.05
    """The perturbations' standard deviation."""


def perturbation(seed: int, size: int) -> Array:
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def moved(weights: Weights, step: Array) -> dict[str, Array]:
    """Add one flat vector to `weights`, taken in the order of their names."""
    names = sorted(weights)
    parts = np.split(step.astype(np.float32), np.cumsum([weights[n].size for n in names[:-1]]))
    return {n: weights[n] + x.reshape(weights[n].shape) for n, x in zip(names, parts, strict=True)}


@dataclass
class _Pair:
    """Two episodes of one stream: with a perturbation added, and then taken away."""

    seed: int
    generation: int
    networks: list[Layers]
    returns: list[float]
    earned: float = 0.0


class TrialPolicy(DensePolicy):
    """Always acts greedily. To explore, each stream has weights of its own."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self._noise = spec.learn["noise"]
        self._measured = Inputs(spec)
        self._measured.moments = self._moments = SharedMoments(self.features.measured.shape)
        self._pairs: dict[int, _Pair] = {}
        self._finished: deque[_Pair] = deque(maxlen=_MAX_UNSENT)

    def act(self, rows: Rows, state: Tree, explore: bool) -> Decision:
        if not explore:
            return super().act(rows, state, explore)
        x, outputs, states = self.inputs(rows), [], []
        news = rows.streams, rows.reward, rows.is_first, rows.is_last
        for row, own in enumerate(zip(*(column.tolist() for column in news), strict=True)):
            alone = slice(row, row + 1)
            output, memory = self._follow(*own)(x[alone], tree_get(state, alone))
            outputs.append(output)
            states.append(memory)
        state = np.concatenate(states) if isinstance(state, np.ndarray) else state
        return self.decide(self.parameters(rows, np.concatenate(outputs)), state, explore=False)

    def digest(self, unrolls: Unrolls) -> list[dict[str, Any]]:
        self._moments.borrow(self.weights, "observations")
        stepped = np.flatnonzero(unrolls.stepped)
        self._measured.measure(unrolls.observation, unrolls.reward.size, stepped)
        pairs = [self._finished.popleft() for _ in range(len(self._finished))]
        return [
            {name: vars(pair)[name] for name in ("seed", "generation", "returns")}
            | {"observations": self._moments.hand_over()}
            for pair in pairs
        ]

    def _follow(self, stream: int, reward: float, is_first: bool, is_last: bool) -> Layers:
        """Keep the stream's score, and return its network. An interrupted trial is played again."""
        pair = self._pairs.get(stream) or self._pairs.setdefault(stream, self._new_pair())
        network = pair.networks[len(pair.returns)]
        pair.earned = 0.0 if is_first else pair.earned + reward
        if is_last and not is_first:
            pair.returns.append(pair.earned)
            if len(pair.returns) == 2:
                self._finished.append(self._pairs.pop(stream))
                pair.networks.clear()
        return network

    def _new_pair(self) -> _Pair:
        centre = {n: x for n, x in self.weights.items() if n.startswith(("layer", "memory"))}
        seed = int(self.rng.integers(1 << 63))
        step = self._noise * perturbation(seed, sum(x.size for x in centre.values()))
        networks = [Layers(self.model, moved(centre, sign * step)) for sign in (1, -1)]
        return _Pair(seed, int(self.weights["generation"]), networks, [])


class EvolutionLearner:
    """Its network is in NumPy. The last layer begins as zeros."""

    Settings: ClassVar[Any]
    policy = TrialPolicy
    weight_keys: ClassVar[tuple[str, ...]] = ("network", "observations")

    def __init__(self, spec: AgentSpec) -> None:
        model, rng = spec.model, np.random.default_rng(spec.seed)
        self.settings = self.Settings(**spec.learn)
        self.generation = 0
        self.variance = 0.0
        """Of returns, over the last generations."""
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
        if cell := memory_cell(model):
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
        return [p["seed"] for p in batch.values], np.array([p["returns"] for p in batch.values])

    def gains(self, returns: Array) -> Array:
        """Return each pair's difference in return, divided by the spread of returns.

        The spread falls slowly. With each generation's own, one that holds a rare jackpot would
        count no more than one that doesn't, and the search would not follow the expected return.
        """
        variance = float(returns.var())
        self.variance = variance + _SPREAD_DECAY * max(self.variance - variance, 0)
        return np.asarray((returns[:, 0] - returns[:, 1]) / (math.sqrt(self.variance) or 1))

    def advance(self, batch: Results, direction: Array) -> dict[str, float]:
        """Take a step. Old pairs make it shorter, or many workers would make it overshoot."""
        age = self.generation - np.mean([pair["generation"] for pair in batch.values])
        lr = value_at(self.settings.lr, batch.env_steps) / max(float(age), 1)
        self.network, self.generation = moved(self.network, lr * direction), self.generation + 1
        return {"step_norm": lr * float(np.linalg.norm(direction)), "lr": lr}

    def blend(self, seeds: list[int], shares: Array) -> Array:
        """Return the mean of those perturbations, each times its share."""
        total = np.zeros(self.size)
        for seed, share in zip(seeds, shares, strict=True):
            total += share * perturbation(seed, self.size)
        return total / len(seeds)

    def weights(self) -> dict[str, Array]:
        statistics = self.inputs.weights() | self.inputs.moments.as_weights("observations")
        log_std = np.zeros(self._heads.free_size, np.float32)
        others = {"log_std": log_std, "generation": np.array(self.generation)}
        return self.network | statistics | others

    def save(self) -> dict[str, Any]:
        return {
            "network": dict(self.network),
            "observations": self.inputs.moments.save(),
            "generation": self.generation,
            "variance": self.variance,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        self.network, self.generation = dict(state["network"]), state["generation"]
        self.variance = state.get("variance", 0.0)
        self.inputs.moments.load(state["observations"])
