"""Dense networks for learning from replay: several of one shape as one, and their targets."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from asyncrl.data.trees import Array
from asyncrl.engine.dense import find_stack
from asyncrl.engine.runner import Engine
from asyncrl.errors import UsageError
from asyncrl.nets.layers import dense_layers
from asyncrl.nets.modules import is_unchanged
from asyncrl.nets.normalization import InputNormalization, Normalization
from asyncrl.nets.optimizer import Scalar
from asyncrl.nets.tensors import to_arrays, to_numpy


class Ensemble(nn.Module):
    """`count` independent dense networks of one shape, which read the same inputs.

    With `normalization`, each hidden layer is normalised before its activation.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        model: Mapping[str, Any],
        generator: torch.Generator,
        engine: Engine | None,
        count: int = 1,
        normalization: Literal["batch", "layer"] | None = None,
    ) -> None:
        super().__init__()
        self._activation = model["activation"]
        self._engine = engine
        self._depth = len(model["hidden"]) + 1
        for number, (fan_in, fan_out) in enumerate(pairwise([inputs, *model["hidden"], outputs])):
            for name, rows in (("weight", fan_in), ("bias", 1)):  # As `nn.Linear` would begin.
                values = torch.rand(count, rows, fan_out, generator=generator) * 2 - 1
                self.register_parameter(f"{name}{number}", nn.Parameter(values * fan_in**-0.5))
        self.normalizations = None
        if normalization:
            self.normalizations = nn.ModuleList(
                Normalization(normalization, count, size, self._activation, engine)
                for size in model["hidden"]
            )

    def forward(self, x: Tensor) -> Tensor:
        """Map [N, inputs] to [count, N, outputs]."""
        layers = self._layers()
        if self.normalizations is None:
            return self._dense(x, [parameter for layer in layers for parameter in layer])
        return self._dense(self._normalized_hidden(x), layers[-1])

    def acts_in_numpy(self) -> bool:
        """Say whether `policy_weights` is all there is to what it computes."""
        return is_unchanged(self, Ensemble) and self.normalizations is None

    def _normalized_hidden(self, x: Tensor) -> Tensor:
        layers = self._layers()
        for number, normalization in enumerate(self.normalizations or ()):
            layer = layers[number]
            x = normalization(self._dense(x, layer, has_rounded_inputs=number > 0, is_hidden=True))
        return x

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        numbers = range(self._depth)
        return [(getattr(self, f"weight{n}"), getattr(self, f"bias{n}")) for n in numbers]

    def _acting_layers(self) -> list[tuple[Tensor, Tensor]]:
        return self._layers()

    def _dense(self, x: Tensor, parameters: Sequence[Tensor], **options: bool) -> Tensor:
        engine = self._engine
        stack = engine and find_stack(engine, x, parameters, self._activation, **options)
        return stack(x, parameters, self._plain) if stack else self._plain(x, *parameters)

    def _plain(self, x: Tensor, *parameters: Tensor) -> Tensor:
        layers = list(zip(parameters[::2], parameters[1::2], strict=True))
        batched = x.expand(len(parameters[0]), -1, -1)
        result: Tensor = dense_layers(batched, layers, self._activation)
        return result

    def policy_weights(self) -> dict[str, Array]:
        """Return a copy of the first network, as `NumPyPolicy` takes it."""
        tensors = {}
        for number, (weight, bias) in enumerate(self._acting_layers()):
            tensors[f"layer{number}.weight"] = weight[0]
            tensors[f"layer{number}.bias"] = bias[0, 0]
        return {name: array.T for name, array in to_arrays(tensors).items()}


class NormalizedEnsemble(Ensemble):
    """An ensemble with batch normalisation of its inputs and before each activation.

    `project` keeps each hidden unit's weights at unit norm. A normalised layer doesn't depend on
    their norm, which would otherwise grow, and so shrink what a step of Adam does.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        model: Mapping[str, Any],
        generator: torch.Generator,
        engine: Engine | None,
        count: int = 1,
    ) -> None:
        super().__init__(inputs, outputs, model, generator, engine, count, "batch")
        self.input_normalization = InputNormalization(inputs, engine)
        for _, bias in self._layers()[:-1]:  # Normalising would take it away again.
            bias.requires_grad_(False).zero_()
        self.project()

    def forward(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        """Map [N, inputs] to the outputs for `rows`. All N count in a batch's statistics."""
        if not self.training:
            return self._dense(x[rows], [part for layer in self._acting_layers() for part in layer])
        hidden = self._normalized_hidden(self.input_normalization(x[None])[0])
        return self._dense(hidden[..., rows, :], self._layers()[-1])

    @torch.no_grad()
    def project(self) -> None:
        """Scale each hidden unit's weights back to unit norm."""
        for weight, _ in self._layers()[:-1]:
            weight.div_((weight * weight).sum(1, keepdim=True).sqrt())

    def acts_in_numpy(self) -> bool:
        are_plain = all(is_unchanged(part, Normalization) for part in self.normalizations or ())
        are_plain = are_plain and is_unchanged(self.input_normalization, InputNormalization)
        return are_plain and is_unchanged(self, NormalizedEnsemble)

    def _acting_layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return plain dense layers, into which the running statistics are folded."""
        layers = self._layers()
        weight, bias = layers[0]
        factor, offset = self.input_normalization.as_affine()
        layers[0] = weight * factor.mT, bias + (weight * offset.mT).sum(1, keepdim=True)
        for number, normalization in enumerate(self.normalizations or ()):
            weight, bias = layers[number]
            factor, offset = cast(Normalization, normalization).as_affine()
            layers[number] = weight * factor, bias * factor + offset
        return layers


def project_weights(network: nn.Module) -> None:
    """Bring the hidden weights back to unit norm, if `network` is a `NormalizedEnsemble`."""
    if isinstance(network, NormalizedEnsemble):
        network.project()


class Target:
    """A target network: a copy that trails the online one, to steady what it is trained to."""

    def __init__(self, network: nn.Module) -> None:
        if any("forward" in vars(part) for part in network.modules()):
            raise UsageError(
                "a network that has a target can't have its forward replaced on the object, since "
                "the target's copy would still call the original. Replace it with a module."
            )
        self.network: Any = copy.deepcopy(network).requires_grad_(False).eval()
        self._parameters = list(zip(self.network.parameters(), network.parameters(), strict=True))
        self._buffers = list(zip(self.network.buffers(), network.buffers(), strict=True))

    def __call__(self, *inputs: Any) -> Tensor:
        result: Tensor = self.network(*inputs)
        return result

    @torch.no_grad()
    def polyak_update(self, tau: Scalar = 1.0) -> None:
        """Move the parameters `tau` of the way to the online network's, and copy its buffers."""
        for parameter, online in self._parameters:
            parameter.lerp_(online, tau)
        for buffer, online_buffer in self._buffers:
            buffer.copy_(online_buffer)

    def save(self) -> Array:
        """Return the parameters, as one vector."""
        return to_numpy(torch.cat([parameter.reshape(-1) for parameter, _ in self._parameters]))

    def load(self, values: Array) -> None:
        """Restore what `save` returned."""
        parameters = [parameter for parameter, _ in self._parameters]
        parts = torch.tensor(values).split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Let gradients pass through what `network` computes here, without working out its own."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Have `network` normalise by its running statistics within the block, and leave them alone."""
    was_training = network.training
    network.eval()
    try:
        yield
    finally:
        network.train(was_training)
