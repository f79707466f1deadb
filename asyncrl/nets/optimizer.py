"""Adam over one flat buffer. Small networks spend their time per tensor, not per number."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam  # Unlike the class, the function doesn't import the compiler.

from asyncrl.data.trees import Array
from asyncrl.nets.crew import Crew
from asyncrl.nets.tensors import to_numpy


def flatten(parameters: list[nn.Parameter]) -> Tensor:
    """Move `parameters` into one buffer, and return it."""
    flat = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(flat, parameters)
    return flat


class FlatAdam:
    """Moves `parameters` into one buffer, so make it after they have reached their device."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], eps: float = 1e-5, crew: Crew | None = None
    ) -> None:
        self._crew = crew if crew and crew.size > 1 else None
        self._parameters = [p for p in parameters if p.requires_grad and p.numel()]
        self._eps = eps
        flat = flatten(self._parameters)
        self._state = {
            "parameters": flat,
            "momentum": torch.zeros_like(flat),
            "second_moment": torch.zeros_like(flat),
            "steps": flat.new_zeros(()),
        }

    def step(self, loss: Tensor, lr: float, max_norm: float = math.inf) -> float:
        """Descend `loss`, and return the gradient's norm before clipping.

        If the loss or the gradient is not finite, nothing changes and the result is NaN.
        """
        gradient = self.gradient(loss)
        if not math.isfinite(loss.item()):
            gradient.fill_(math.nan)  # So that every learner skips this step.
        return self.apply(self._crew.average(gradient) if self._crew else gradient, lr, max_norm)

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of `loss`, as one vector."""
        parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    def apply(self, gradient: Tensor, lr: float, max_norm: float) -> float:
        """The second half of `step`. It may scale `gradient` in place."""
        norm = float(torch.linalg.vector_norm(gradient))
        if not math.isfinite(norm):
            return math.nan
        if norm > max_norm:
            gradient *= max_norm / norm
        parameters, momentum, second_moment, steps = ([t] for t in self._state.values())
        adam(
            parameters, [gradient], momentum, second_moment, [], steps,
            fused=True, amsgrad=False, maximize=False, weight_decay=0.0,
            beta1=0.9, beta2=0.999, lr=lr, eps=self._eps,
        )  # fmt: skip
        return norm

    def save(self) -> dict[str, Array]:
        """Return Adam's own state. The parameters are saved by name, with their network."""
        return {name: to_numpy(t) for name, t in self._state.items() if name != "parameters"}

    def load(self, state: Mapping[str, Array]) -> None:
        for name, array in state.items():
            self._state[name].copy_(torch.tensor(array))
