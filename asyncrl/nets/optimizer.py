"""Adam over one flat buffer. Small networks spend their time per tensor, not per number."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.adam import adam  # Unlike the class, the function doesn't import the compiler.

from asyncrl.data.trees import Array
from asyncrl.engine.adam import adam_step
from asyncrl.engine.layout import NEGLIGIBLE
from asyncrl.engine.runner import Engine, are_suitable
from asyncrl.nets.data_parallel import DataParallelGroup
from asyncrl.nets.tensors import to_arrays

_BETA1, _BETA2 = 0.9, 0.999
_SWEEP_EVERY = 128  # Steps, in which a negligible average doesn't yet become subnormal.

Scalar: TypeAlias = float | Tensor
"""One number. As a tensor, it can change without an update being traced again."""


class Step(NamedTuple):
    """What came of one step of an optimiser. Reading any of it makes the host wait for a GPU."""

    loss: Tensor
    """NaN if the step was skipped."""
    grad_norm: Tensor
    """Before clipping."""
    taken: Tensor
    """1, or 0 if the step was skipped."""


class FlatAdam:
    """The Adam optimiser, with gradient clipping, which skips a step that is not finite.

    It moves `parameters` into one buffer, so make it after they have reached their device.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        eps: float = 1e-5,
        data_parallel: DataParallelGroup | None = None,
        engine: Engine | None = None,
    ) -> None:
        self._engine = engine
        self._data_parallel = data_parallel if data_parallel and data_parallel.size > 1 else None
        self._parameters = _trainable(parameters)
        self._eps = eps
        self._gather_parameters()
        self._state = {
            "momentum": torch.zeros_like(self._flat),
            "second_moment": torch.zeros_like(self._flat),
            "steps": self._flat.new_zeros(()),
        }

    def trains(self, parameters: Iterable[nn.Parameter]) -> bool:
        """Say whether those of `parameters` that can be trained are exactly its own."""
        return list(map(id, _trainable(parameters))) == list(map(id, self._parameters))

    def step(
        self, loss: Tensor, lr: Scalar, max_norm: float = math.inf, after: Step | None = None
    ) -> Step:
        """Descend `loss`, unless it or its gradient is not finite, or the step `after` was not."""
        gradient = self.gradient(loss)
        loss = loss.detach()
        if after:
            loss = loss + 0 * after.loss
        if self._data_parallel:  # A loss that is not finite is to make every learner skip.
            gradient = self._data_parallel.average(gradient.add_(0 * loss))
        return self.apply(gradient, loss, lr, max_norm)

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of `loss`, as one vector."""
        parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    def apply(self, gradient: Tensor, loss: Scalar, lr: Scalar, max_norm: float) -> Step:
        """As `step`, given the flat `gradient` of `loss`, which may be clipped in place."""
        if self._find_parameters() != self._addresses:  # As an RNN's `flatten_parameters` does.
            self._gather_parameters()
        if self._engine and are_suitable(self._flat, gradient):
            results = adam_step(
                self._engine,
                self._flat,
                gradient,
                self._state,
                loss=torch.as_tensor(loss),
                lr=torch.as_tensor(lr),
                constants=self._flat.new_tensor([_BETA1, _BETA2, self._eps, max_norm]),
            )
            return Step(*results.unbind())
        return self._apply_in_torch(gradient, loss, lr, max_norm)

    def save(self) -> dict[str, Array]:
        """Return Adam's own state. The parameters are saved by name, with their network."""
        return to_arrays(self._state)

    def load(self, state: Mapping[str, Array]) -> None:
        """Restore what `save` returned.

        The averages begin anew if there are more parameters, or fewer, than were saved.
        """
        if state["momentum"].shape != self._state["momentum"].shape:
            return
        for name, array in state.items():
            self._state[name].copy_(torch.tensor(array))

    def _apply_in_torch(self, gradient: Tensor, loss: Scalar, lr: Scalar, max_norm: float) -> Step:
        """Decide on the device whether to skip and how far to clip, so the host never waits."""
        norm = torch.linalg.vector_norm(gradient)
        nan_if_skipped = 0 * (norm + loss)
        skipped = nan_if_skipped.isnan().float()
        divisor = (norm / max_norm).clamp(min=1).float() if max_norm < math.inf else None
        momentum, second_moment, steps = ([tensor] for tensor in self._state.values())
        adam(
            [self._flat], [gradient], momentum, second_moment, [], steps,
            fused=True, grad_scale=divisor, found_inf=skipped,
            amsgrad=False, maximize=False, weight_decay=0.0,
            beta1=_BETA1, beta2=_BETA2, lr=lr, eps=self._eps,
        )  # fmt: skip
        if gradient.is_cpu and steps[0].item() % _SWEEP_EVERY == 0:
            for [average] in (momentum, second_moment):
                average.masked_fill_(average.abs() < NEGLIGIBLE, 0)
        return Step(loss + nan_if_skipped, norm, 1 - skipped)

    def _gather_parameters(self) -> None:
        self._flat = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(self._flat, self._parameters)
        self._addresses = self._find_parameters()

    def _find_parameters(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._parameters]


def _trainable(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [p for p in dict.fromkeys(parameters) if p.requires_grad and p.numel()]
