"""Turn observations into a network's input on the learner, where their statistics are kept."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from asyncrl.data import AgentSpec
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.features import MEAN, SCALE, Features
from asyncrl.nets.moments import RunningMoments

# The scale of a feature that has never varied. It hides any value but an infinity.
_NEARLY_ZERO = 1e-30
_LARGEST_SCALE = 1e30


class Inputs:
    """Makes normalised features for a learner, and keeps the running statistics for that."""

    def __init__(self, spec: AgentSpec, *, privileged: bool = False) -> None:
        """With `privileged`, the features are those of `model.critic_only`."""
        self.features = Features(spec.observation_space, spec.model, privileged=privileged)
        self._normalizes = spec.model["normalize_observations"]
        self.size = self.features.size
        self.moments = RunningMoments(self.features.measured.shape)
        self._weights: dict[str, Array] = {}
        self._weights_of: Array | None = None  # The mean that those were worked out from.

    def __call__(self, observation: Tree, count: int) -> Array:
        """Return the flat features of `count` observations, as float32 [count, size]."""
        return self.features.standardized(observation, count, self.weights())

    def encoded(self, observation: Tree) -> Tree:
        """Return what an encoder is to read."""
        return self.features.encoded(observation, self.weights())

    def measure(self, observation: Tree, count: int, rows: Array | slice = slice(None)) -> None:
        """Add some of `count` observations to the statistics."""
        if self._normalizes:
            self.moments.update(self.features.measurements(observation, count)[rows])

    def weights(self) -> dict[str, Array]:
        """Return what a policy needs in order to make the same features."""
        if self._normalizes and self._weights_of is not self.moments.mean:
            self._weights, self._weights_of = self._standardizing_weights(), self.moments.mean
        return dict(self._weights)

    def _standardizing_weights(self) -> dict[str, Array]:
        measured, dtype = self.features.measured, self.features.dtype
        mean, std = self.moments.mean, self.moments.std
        rounding = np.finfo(dtype).eps * np.abs(mean) / 4
        has_varied = std > np.maximum(rounding, 1 / _LARGEST_SCALE)
        scale = np.divide(1, std, out=np.full(std.shape, _NEARLY_ZERO), where=has_varied)
        return {
            MEAN: np.where(measured, mean, 0).astype(dtype),
            SCALE: np.where(measured, scale, 1).astype(np.float32),
        }


class CriticInputs(Inputs):
    """Makes the features that only a critic reads: of `model.critic_only`, and the env's state.

    Its methods take what `view` returns, in place of an observation.
    """

    def __init__(self, spec: AgentSpec) -> None:
        self._has_state = spec.state_space is not None
        if spec.state_space is not None:
            space = spaces.Tuple([spec.observation_space, spec.state_space])
            names = {
                key: [f"0/{name}" for name in spec.model[key]] for key in ("ignore", "critic_only")
            }
            names["critic_only"].append("1")
            spec = replace(spec, observation_space=space, model={**spec.model, **names})
        super().__init__(spec, privileged=True)

    def view(self, observation: Tree, state: Array | None) -> Tree:
        """Return what the features are made of."""
        return (observation, state) if self._has_state else observation
