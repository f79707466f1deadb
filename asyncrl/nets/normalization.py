"""Batch and layer normalisation, for the hidden layers of an `Ensemble`."""

from typing import Literal

import torch
from torch import Tensor, nn

from asyncrl.engine.layout import NORM_EPSILON
from asyncrl.engine.normalization import Normalized, normalize
from asyncrl.engine.runner import Engine, are_suitable
from asyncrl.nets.layers import activate

_MOMENTUM = 0.01


class Normalization(nn.Module):
    """Standardises [networks, N, size], scales and shifts that, and applies any activation.

    It computes what an `nn.BatchNorm1d` with a momentum of 0.01, or an `nn.LayerNorm`, does for
    each network.
    """

    running_mean: Tensor
    running_variance: Tensor

    def __init__(
        self,
        kind: Literal["batch", "layer"],
        networks: int,
        size: int,
        activation: str | None,
        engine: Engine | None,
    ) -> None:
        super().__init__()
        if kind not in ("batch", "layer"):
            raise ValueError(f"a normalization is 'batch' or 'layer', not {kind!r}")
        self._is_batch = kind == "batch"
        self._activation = activation
        self._engine = engine
        self.scale = nn.Parameter(torch.ones(networks, 1, size))
        self.shift = nn.Parameter(torch.zeros(networks, 1, size))
        if self._is_batch:
            self.register_buffer("running_mean", torch.zeros(networks, 1, size))
            self.register_buffer("running_variance", torch.ones(networks, 1, size))

    def forward(self, x: Tensor) -> Tensor:
        if self._is_batch and not self.training:
            return self._finish(x, self.running_mean, self._variance(), self.scale, self.shift)
        if self._engine and are_suitable(x, self.scale, self.shift):
            y, mean, variance = normalize(
                self._engine, x, self.scale, self.shift,
                is_batch=self._is_batch, activation=self._activation, plain=self._plain,
            )  # fmt: skip
        else:
            y, mean, variance = self._plain(x, self.scale, self.shift)
        if self._is_batch:
            rows = x.shape[1]
            self._remember(mean, variance * (rows / max(rows - 1, 1)))
        return y

    def as_affine(self) -> tuple[Tensor, Tensor]:
        """Return the factor and the offset that batch normalisation comes to in `eval()` mode."""
        factor = self.scale / (self._variance() + NORM_EPSILON).sqrt()
        return factor, self.shift - self.running_mean * factor

    def _remember(self, mean: Tensor, variance: Tensor) -> None:
        """Add a batch's statistics to the running ones."""
        self.running_mean.lerp_(mean, _MOMENTUM)
        self.running_variance.lerp_(variance, _MOMENTUM)

    def _variance(self) -> Tensor:
        """Return the variance to go by in `eval()` mode."""
        return self.running_variance

    def _plain(self, x: Tensor, scale: Tensor, shift: Tensor) -> Normalized:
        variance, mean = torch.var_mean(x, 1 if self._is_batch else 2, correction=0, keepdim=True)
        return self._finish(x, mean, variance, scale, shift), mean.detach(), variance.detach()

    def _finish(
        self, x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, shift: Tensor
    ) -> Tensor:
        standard = (x - mean) / (variance + NORM_EPSILON).sqrt()
        y = standard * scale + shift
        return activate(y, self._activation) if self._activation else y


class InputNormalization(Normalization):
    """Batch normalisation of a network's inputs, some of which may seldom or never vary.

    The running variance of such an input, as of a contact force, falls towards zero. When it did
    vary, `eval()` mode would make it hundreds of times larger than any batch had. So this also
    goes by the variance of the batches in which it varied.
    """

    active_variance: Tensor

    def __init__(self, size: int, engine: Engine | None) -> None:
        super().__init__("batch", 1, size, None, engine)
        self.register_buffer("active_variance", torch.ones(1, 1, size))

    def _remember(self, mean: Tensor, variance: Tensor) -> None:
        super()._remember(mean, variance)
        # A running mean of the batches' variances, in which each is weighted by itself.
        share = _MOMENTUM * variance / (self.running_variance + NORM_EPSILON)
        self.active_variance.lerp_(variance, share)

    def _variance(self) -> Tensor:
        # Halved, so that an input which always varies goes by its running variance alone.
        return torch.maximum(self.running_variance, self.active_variance / 2)
