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
from asyncrl.algorithms.settings import DigestSettings, Fraction, Schedule, load_presets
from asyncrl.data import AgentSpec, Results, Unrolls
from asyncrl.data.trees import Array
from asyncrl.nets.features import Features
from asyncrl.nets.moments import SharedMoments
from asyncrl.nets.policy import DensePolicy
from asyncrl.nets.tensors import to_numpy

_NETWORK = "network/"  # Begins the names of the whole network's weights, which workers need.


class GradientPolicy(DensePolicy):
    """A3C's worker half: it acts, and computes gradients with its own copy of the learner."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__(spec)
        self._learner_spec = spec  # Unlike acting, its gradients may be in bfloat16.
        self._observations = SharedMoments(self.features.measured.shape)
        privileged = Features(spec.observation_space, spec.model, privileged=True)
        self._privileged = SharedMoments(privileged.measured.shape)
        self._rewards = SharedMoments()

    @cached_property
    def _learner_copy(self) -> "A3C":
        """This worker's copy of the learner, whose statistics are collected for the real one.

        It is made at the first digest, so that only training needs the learner's class.
        """
        find_algorithm = self._spec.find_algorithm or (lambda: A3C)
        copy: A3C = find_algorithm()(replace(self._learner_spec, threads=torch.get_num_threads()))
        copy.inputs.moments = self._observations
        copy.privileged.moments = self._privileged
        copy.scale_rewards.moments = self._rewards
        return copy

    def digest(self, unrolls: Unrolls) -> list[dict[str, Any]]:
        """Return the gradient on `unrolls` at the newest weights, and the new statistics."""
        if not unrolls.stepped.any():
            return []
        learner = self._learner_copy
        weights = self.weights
        names = [name for name in weights if name.startswith(_NETWORK)]
        learner.load_modules({name.removeprefix(_NETWORK): weights[name] for name in names})
        self._observations.load_weights(weights, "observations")
        if learner.privileged.size:
            self._privileged.load_weights(weights, "privileged")
        self._rewards.load_weights(weights, "rewards")
        learner.env_steps = int(weights["env_steps"])
        result = learner.gradient(unrolls)
        statistics = {
            "observations": self._observations.take_new(),
            "privileged": self._privileged.take_new(),
            "rewards": self._rewards.take_new(),
        }
        return [result | statistics]


class A3C(OnPolicyLearner):
    """An actor-critic whose workers run `gradient`, and whose learner runs `learn`."""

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
        """Compute the loss's gradient on some unrolls. This runs in a worker's copy."""
        outputs = self.forward(unrolls)
        value = to_numpy(outputs.value)
        advantage = self.generalized_advantages(unrolls, value)
        target = advantage + value[:-1]
        loss, metrics = self.actor_critic_loss(outputs, advantage, target, unrolls.stepped)
        return {
            "gradient": to_numpy(self.optimizer.gradient(loss)),
            "buffers": [to_numpy(buffer) for buffer in self._buffers()],
            "metrics": {name: float(x) for name, x in (metrics | {"loss": loss.detach()}).items()},
        }

    def learn(self, batch: Results) -> Iterator[dict[str, Any]]:
        """Apply each worker's gradient in turn, and merge its statistics."""
        self.env_steps = batch.env_steps
        lr = self.step_size()
        for result in batch.values:
            self.inputs.moments.merge(result["observations"])
            self.privileged.moments.merge(result["privileged"])
            self.scale_rewards.moments.merge(result["rewards"])
            metrics = result["metrics"]
            if not math.isfinite(metrics["loss"]):
                yield {"loss": math.nan}
                continue
            gradient, buffers = self.tensors((result["gradient"], tuple(result["buffers"])))
            for buffer, values in zip(self._buffers(), buffers, strict=True):
                buffer.copy_(values)
            step = self.optimizer.apply(gradient, metrics["loss"], lr, self.settings.max_grad_norm)
            yield metrics | {"loss": step.loss, "grad_norm": step.grad_norm, "lr": lr}

    def weights(self) -> dict[str, Array]:
        """Return the acting weights, and all else that a worker needs to compute a gradient."""
        return {
            **super().weights(),
            **{_NETWORK + name: array for name, array in self.save_modules().items()},
            **self.inputs.moments.as_weights("observations"),
            **(self.privileged.moments.as_weights("privileged") if self.privileged.size else {}),
            **self.scale_rewards.moments.as_weights("rewards"),
            "env_steps": np.array(self.env_steps),
        }

    def _buffers(self) -> list[torch.Tensor]:
        """Return what a forward pass may change, such as BatchNorm's statistics."""
        return [*self.network.buffers(), *self.added.buffers()]
