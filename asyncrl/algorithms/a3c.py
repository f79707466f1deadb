"""Asynchronous Advantage Actor-Critic (Mnih et al., 2016).

Each worker computes a gradient from its own unrolls. The learner only applies them, as they come.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from asyncrl.algorithms.on_policy import GradientSettings, OnPolicyLearner
from asyncrl.algorithms.returns import generalized_advantages
from asyncrl.algorithms.settings import DigestSettings, Fraction, Schedule, load_presets
from asyncrl.data import AgentSpec, Results, Unrolls
from asyncrl.data.trees import Array
from asyncrl.nets.moments import SharedMoments
from asyncrl.nets.policy import DensePolicy
from asyncrl.nets.tensors import to_numpy

_NETWORK = "network/"


class GradientPolicy(DensePolicy):
    """Keeps a copy of the learner, to compute gradients with."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self._observations = SharedMoments(self.features.measured.shape)
        self._rewards = SharedMoments()

    @cached_property
    def _copy(self) -> "A3C":
        """Made at the first digest, so that only training needs the learner's class."""
        find_algorithm = self._spec.find_algorithm or (lambda: A3C)
        copy: A3C = find_algorithm()(replace(self._spec, threads=torch.get_num_threads()))
        copy.inputs.moments = self._observations
        copy.scale_rewards.moments = self._rewards
        return copy

    def digest(self, unrolls: Unrolls) -> list[dict[str, Any]]:
        if not unrolls.stepped.any():
            return []
        copy, weights = self._copy, self.weights
        names = [name for name in weights if name.startswith(_NETWORK)]
        copy.load_modules({name.removeprefix(_NETWORK): weights[name] for name in names})
        self._observations.borrow(weights, "observations")
        self._rewards.borrow(weights, "rewards")
        copy.env_steps = int(weights["env_steps"])
        result = copy.gradient(unrolls)
        seen = {"observations": self._observations, "rewards": self._rewards}
        return [result | {name: moments.hand_over() for name, moments in seen.items()}]


class A3C(OnPolicyLearner):
    class Settings(GradientSettings, DigestSettings):
        unroll: int = Field(20, ge=1, le=1 << 20)
        lr: Schedule = 1e-3
        gae_lambda: Fraction = 1.0
        entropy: Schedule = 0.003

    policy = GradientPolicy
    presets = load_presets("a3c")
    metrics: ClassVar[tuple[str, ...]] = (
        "loss", "policy_loss", "value_loss", "entropy", "grad_norm", "lr",
    )  # fmt: skip

    def gradient(self, unrolls: Unrolls) -> dict[str, Any]:
        """The worker's half."""
        settings, outputs = self.settings, self.forward(unrolls)
        value, outcomes = to_numpy(outputs.value), (unrolls.is_terminal[1:], unrolls.stepped)
        advantage = generalized_advantages(
            self.rewards(unrolls), value, *outcomes, settings.gamma, settings.gae_lambda
        )
        target = advantage + value[:-1]
        loss, metrics = self.actor_critic_loss(outputs, advantage, target, unrolls.stepped)
        return {
            "gradient": to_numpy(self.optimizer.gradient(loss)),
            "buffers": [to_numpy(buffer) for buffer in self._buffers()],
            "metrics": metrics,
        }

    def learn(self, batch: Results) -> Iterator[dict[str, float]]:
        self.env_steps = batch.env_steps
        lr = self.step_size()
        for result in batch.values:
            self.inputs.moments.merge(result["observations"])
            self.scale_rewards.moments.merge(result["rewards"])
            norm = math.nan
            if math.isfinite(result["metrics"]["loss"]):
                for buffer, values in zip(self._buffers(), result["buffers"], strict=True):
                    buffer.copy_(self.tensor(values))
                gradient = self.tensor(result["gradient"])
                norm = self.optimizer.apply(gradient, lr, self.settings.max_grad_norm)
            metrics = result["metrics"] | {"grad_norm": norm, "lr": lr}
            yield metrics if math.isfinite(norm) else {"loss": math.nan}

    def weights(self) -> dict[str, Array]:
        return {
            **super().weights(),
            **{_NETWORK + name: array for name, array in self.save_modules().items()},
            **self.inputs.moments.as_weights("observations"),
            **self.scale_rewards.moments.as_weights("rewards"),
            "env_steps": np.array(self.env_steps),
        }

    def _buffers(self) -> list[torch.Tensor]:
        """Return what a forward pass may change, such as BatchNorm's statistics."""
        return [*self.network.buffers(), *self.added.buffers()]
