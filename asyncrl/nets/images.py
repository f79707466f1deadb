"""The built-in encoder: a convolutional network for each image."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from asyncrl.data.spaces import leaves
from asyncrl.data.trees import Tree, follow
from asyncrl.errors import UsageError
from asyncrl.nets.features import image_axes

# Each layer's channels, kernel and stride. The first is Mnih et al.'s (2015).
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((16, 4, 2), (32, 3, 2))
_NATURE_FROM = 36  # The smallest side that it fits.
_PATCH = 4  # Bytes in an int32.


class Images(nn.Module):
    """A CNN for each image in `space`."""

    def __init__(self, space: Any, layers: Sequence[Sequence[int]] | None) -> None:
        super().__init__()
        images: list[Any] = leaves(space)
        self._paths = [path for path, _ in images]
        self.networks = nn.ModuleList(_Convolutions(image, layers) for _, image in images)

    def forward(self, observation: Tree) -> Tensor:
        each = zip(self.networks, self._paths, strict=True)
        return torch.cat([network(follow(observation, path)) for network, path in each], 1)


class _Convolutions(nn.Module):
    def __init__(self, space: spaces.Box, layers: Sequence[Sequence[int]] | None) -> None:
        super().__init__()
        axes = image_axes(space)
        assert axes is not None
        self._axes = [axis + 1 for axis in axes]
        bound = float(max(np.abs(x.astype(np.float64)).max() for x in (space.low, space.high)))
        self._scale = 1 / bound if 0 < bound < 1 << 16 else 1.0
        sides = [space.shape[axis] for axis in axes]
        channels, side = math.prod(space.shape) // math.prod(sides), min(sides)
        self.layers = nn.Sequential()
        layers = layers or (_NATURE if side >= _NATURE_FROM else _SMALL)
        for outputs, kernel, stride in layers:
            if kernel > side:
                raise UsageError(
                    f"model.cnn shrinks an image of {space.shape} to nothing. Use fewer layers, "
                    "or smaller kernels and strides."
                )
            layer = nn.Conv2d(channels, outputs, kernel, stride)
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.get_parameter("bias"))
            self.layers.extend([layer, nn.ReLU(inplace=True)])
            channels, side = outputs, (side - kernel) // stride + 1
        _, kernel, stride = layers[0]
        is_stack = space.dtype == np.uint8 and len(space.shape) == 3 and axes == (1, 2)
        self._has_patches = is_stack and stride == _PATCH == math.gcd(kernel, stride, *sides)

    def forward(self, images: Tensor) -> Tensor:
        is_bytes = images.is_cpu and images.dtype == torch.uint8
        is_fast = self._has_patches and is_bytes and not torch.compiler.is_exporting()
        x = self._begin_in_patches(images) if is_fast else self._begin(images)
        for layer in islice(self.layers, 1, None):
            x = layer(x)
        return x.permute(0, 2, 3, 1).flatten(1)

    def _begin(self, images: Tensor) -> Tensor:
        """Apply the first convolution. With the channels last in memory, all are faster."""
        images = images.movedim(self._axes, (1, 2))
        images = images.reshape(*images.shape[:3], -1).contiguous()
        x: Tensor = self.layers[0]((images.float() * self._scale).permute(0, 3, 1, 2))
        return x

    def _begin_in_patches(self, images: Tensor) -> Tensor:
        """`_begin`, with each 4x4 patch as one pixel, so that bytes are moved four at a time."""
        words = images.contiguous().view(torch.int32).unflatten(2, (-1, _PATCH))
        words = words.permute(0, 2, 4, 1, 3).flatten(3).contiguous()  # [N, H / 4, W / 4, C * 4]
        x = words.view(torch.uint8).float().permute(0, 3, 1, 2)
        weight, bias = self.layers[0].parameters()
        kernel = nn.functional.pixel_unshuffle(weight * self._scale, _PATCH)
        return nn.functional.conv2d(x, kernel, bias)
