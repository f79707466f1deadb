"""Adam over one flat buffer. Small networks spend their time per tensor, not per number."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam  # Unlike the class, the function doesn't import the compiler.

from asyncrl.data.trees import Array
from asyncrl.nets.data_parallel import DataParallelGroup
from asyncrl.nets.tensors import to_numpy

# An idle unit's averages decay into subnormal numbers and stay there, which slows a CPU badly.
_NEGLIGIBLE, _SWEEP_EVERY = 1e-25, 128
_BETA1, _BETA2 = 0.9, 0.999
_SMALL = 1 << 15  # Parameters.


def flatten(parameters: list[nn.Parameter]) -> Tensor:
    """Move `parameters` into one buffer, and return it."""
    flat = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(flat, parameters)
    return flat


def _trainable(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [p for p in dict.fromkeys(parameters) if p.requires_grad and p.numel()]


class FlatAdam:
    """The Adam optimiser, with gradient clipping, which skips a step that is not finite.

    It moves `parameters` into one buffer, so make it after they have reached their device.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        eps: float = 1e-5,
        data_parallel: DataParallelGroup | None = None,
    ) -> None:
        self._data_parallel = data_parallel if data_parallel and data_parallel.size > 1 else None
        self._parameters = _trainable(parameters)
        self._eps, self._calls = eps, 0
        flat = flatten(self._parameters)
        self._state = {
            "parameters": flat,
            "momentum": torch.zeros_like(flat),
            "second_moment": torch.zeros_like(flat),
            "steps": flat.new_zeros(()),
        }
        self._arrays = [t.numpy() for t in self._state.values()] if flat.is_cpu else []

    def trains(self, parameters: Iterable[nn.Parameter]) -> bool:
        """Say whether those of `parameters` that can be trained are exactly its own."""
        return list(map(id, _trainable(parameters))) == list(map(id, self._parameters))

    def step(self, loss: Tensor, lr: float, max_norm: float = math.inf) -> float:
        """Descend `loss`, and return the gradient's norm before clipping.

        If the loss or the gradient is not finite, nothing changes and the result is NaN.
        """
        return self._descend(loss.item(), self.gradient(loss), lr, max_norm)

    def step_along(
        self, loss: float, gradients: Mapping[Tensor, Array], lr: float, max_norm: float = math.inf
    ) -> float:
        """As `step`, given the loss's gradient for each parameter that it depends on."""
        parts = [
            gradients[p] if p in gradients else np.zeros(p.numel(), np.float32)
            for p in self._parameters
        ]
        return self._descend(loss, torch.from_numpy(np.concatenate(parts, None)), lr, max_norm)

    def _descend(self, loss: float, gradient: Tensor, lr: float, max_norm: float) -> float:
        if not math.isfinite(loss):
            gradient.fill_(math.nan)  # So that every learner skips this step.
        return self.apply(
            self._data_parallel.average(gradient) if self._data_parallel else gradient, lr, max_norm
        )

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of `loss`, as one vector."""
        parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    def apply(self, gradient: Tensor, lr: float, max_norm: float) -> float:
        """Take the step of `step` from a flat `gradient`, which may be clipped in place."""
        is_small = gradient.is_cpu and len(gradient) <= _SMALL
        vector: Any = gradient.numpy() if is_small else gradient
        with np.errstate(over="ignore", invalid="ignore"):
            norm = math.sqrt(vector @ vector)
        if not math.isfinite(norm):
            return math.nan
        if norm > max_norm:
            vector *= max_norm / norm
        (self._adam_in_numpy if is_small else self._adam)(vector, lr)
        self._calls += 1
        if self._calls % _SWEEP_EVERY == 0:
            for average in (self._state["momentum"], self._state["second_moment"]):
                average.masked_fill_(average.abs() < _NEGLIGIBLE, 0)
        return norm

    def _adam(self, gradient: Tensor, lr: float) -> None:
        parameters, momentum, second_moment, steps = ([t] for t in self._state.values())
        adam(
            parameters, [gradient], momentum, second_moment, [], steps,
            fused=True, amsgrad=False, maximize=False, weight_decay=0.0,
            beta1=_BETA1, beta2=_BETA2, lr=lr, eps=self._eps,
        )  # fmt: skip

    def _adam_in_numpy(self, gradient: Array, lr: float) -> None:
        """`_adam`, without the checks that take most of its time for a small network."""
        parameters, momentum, second_moment, steps = self._arrays
        steps += 1
        momentum += (1 - _BETA1) * (gradient - momentum)
        second_moment += (1 - _BETA2) * (gradient * gradient - second_moment)
        unbiased = math.sqrt(1 - _BETA2 ** float(steps))
        size = lr * unbiased / (1 - _BETA1 ** float(steps))
        parameters -= size * momentum / (np.sqrt(second_moment) + self._eps * unbiased)

    def save(self) -> dict[str, Array]:
        """Return Adam's own state. The parameters are saved by name, with their network."""
        return {name: to_numpy(t) for name, t in self._state.items() if name != "parameters"}

    def load(self, state: Mapping[str, Array]) -> None:
        """Restore what `save` returned.

        The averages begin anew if there are more parameters, or fewer, than were saved.
        """
        if state["momentum"].shape != self._state["momentum"].shape:
            return
        for name, array in state.items():
            self._state[name].copy_(torch.tensor(array))
