"""Dense networks for learning from replay: several of one shape as one, and their targets."""

import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.nets.dense import TORCH_ACTIVATIONS
from asyncrl.nets.optimizer import flatten
from asyncrl.nets.stack import Stack
from asyncrl.nets.tensors import to_numpy


class Ensemble(nn.Module):
    """`count` independent dense networks of one shape, run as one batched product a layer."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        model: Mapping[str, Any],
        generator: torch.Generator,
        count: int = 1,
    ) -> None:
        super().__init__()
        self._activation = model["activation"]
        self._layers: list[list[nn.Parameter]] = []
        for number, (fan_in, fan_out) in enumerate(pairwise([inputs, *model["hidden"], outputs])):
            layer = []
            for name, rows in (("weight", fan_in), ("bias", 1)):  # As `nn.Linear` would begin.
                values = torch.rand(count, rows, fan_out, generator=generator) * 2 - 1
                layer.append(nn.Parameter(values * fan_in**-0.5))
                self.register_parameter(f"{name}{number}", layer[-1])
            self._layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        """Map [N, inputs] to [count, N, outputs]."""
        activation = TORCH_ACTIVATIONS[self._activation]
        first_weight, _ = self._layers[0]
        x = x.expand(len(first_weight), -1, -1)
        for number, (weight, bias) in enumerate(self._layers):
            x = torch.baddbmm(bias, activation(x) if number else x, weight)
        return x

    def stack(self) -> Stack:
        """Return the same networks as a NumPy `Stack`, which shares their memory."""
        return Stack(self._layers, self._activation, transposed=True)

    def policy_weights(self) -> dict[str, Array]:
        """Return a copy of the first network, as `NumPyPolicy` takes it."""
        weights = {}
        for number, (weight, bias) in enumerate(self._layers):
            weights[f"layer{number}.weight"] = to_numpy(weight[0]).T
            weights[f"layer{number}.bias"] = to_numpy(bias[0, 0])
        return weights


class Target:
    """A target network: a copy that trails the online one, to steady what it is trained to."""

    def __init__(self, network: nn.Module) -> None:
        self._online_parameters = list(network.parameters())
        self._online_buffers = list(network.buffers())
        if any("forward" in vars(part) for part in network.modules()):
            raise UsageError(
                "a network that has a target can't have its forward replaced on the object, since "
                "the target's copy would still call the original. Replace it with a module."
            )
        self.network: Any = copy.deepcopy(network).requires_grad_(False).eval()
        self.values = flatten(list(self.network.parameters()))
        """All the copy's parameters, as one vector that shares their memory."""

    def __call__(self, x: Any) -> Tensor:
        result: Tensor = self.network(x)
        return result

    @torch.no_grad()
    def polyak_update(self, tau: float = 1.0) -> None:
        """Move the parameters `tau` of the way to the online network's, and copy its buffers."""
        self.values.lerp_(nn.utils.parameters_to_vector(self._online_parameters), tau)
        for buffer, online in zip(self.network.buffers(), self._online_buffers, strict=True):
            buffer.copy_(online)
