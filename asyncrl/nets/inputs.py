"""A learner's end of the way from observations to a network: features, and their statistics."""

import numpy as np

from asyncrl.data import AgentSpec
from asyncrl.data.trees import Array, Tree
from asyncrl.nets.features import Features, normalize
from asyncrl.nets.moments import RunningMoments


class Inputs:
    def __init__(self, spec: AgentSpec) -> None:
        self.features = Features(spec.observation_space, spec.model)
        self._normalizes = spec.model["normalize_observations"]
        self.size = self.features.size
        self.moments = RunningMoments((self.size,))

    def __call__(self, observation: Tree, count: int, measure: Array | slice = slice(0)) -> Array:
        """Return float32 [count, size], having added the rows `measure` to the statistics."""
        features = self.features(observation, count)
        if not self._normalizes:
            return features.astype(np.float32, copy=False)
        self.moments.update(features[measure])
        return normalize(features, *self.weights().values())

    def measure(self, observation: Tree, count: int) -> None:
        """Add all rows to the statistics."""
        if self._normalizes:
            self.moments.update(self.features(observation, count))

    def weights(self) -> dict[str, Array]:
        """Return what a policy needs in order to do the same."""
        if not self._normalizes:
            return {}
        measured, moments = self.features.measured, self.moments
        return {
            "observation.mean": np.where(measured, moments.mean, 0).astype(self.features.dtype),
            "observation.scale": np.where(measured, 1 / moments.std, 1).astype(np.float32),
        }
