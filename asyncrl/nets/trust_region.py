"""Hold a policy's change in each batch to a KL divergence, by shortening its steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_FIRST_SHARE = 1e-3
_LEAST_SHARE = 1e-6
_GROWTH = 1.5  # At most, in a batch.


class StepShare:
    """The share of each optimiser's step that the policy's weights take. The critic takes it all.

    It begins small, so that a new critic has learned something before the policy follows it.
    """

    def __init__(self, max_kl: float) -> None:
        self.value = _FIRST_SHARE
        self._max_kl = max_kl

    def adapt(self, kl: float) -> None:
        """Take in the divergence that a batch came to. That goes with the square of the steps."""
        factor = (self._max_kl / kl) ** 0.5 if kl > 0 else _GROWTH
        self.value = min(max(self.value * min(factor, _GROWTH), _LEAST_SHARE), 1.0)


@contextmanager
def shortened(parameters: Sequence[nn.Parameter], share: Tensor | None) -> Iterator[None]:
    """Keep only `share` of what the block changes in `parameters`; or with None, all of it."""
    if share is None:
        yield
        return
    before = [parameter.detach().clone() for parameter in parameters]
    yield
    with torch.no_grad():
        for parameter, old in zip(parameters, before, strict=True):
            parameter.copy_(old.lerp_(parameter, share))
