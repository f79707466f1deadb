"""The built-in encoder: a convolutional network for each image."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from asyncrl.data.spaces import leaves
from asyncrl.data.trees import Tree, follow
from asyncrl.errors import UsageError
from asyncrl.nets.features import (
    PICTURE_SIDE,
    board_axes,
    image_axes,
    is_picture,
    is_standardized_image,
)
from asyncrl.nets.precision import has_bfloat16, in_bfloat16

# Each layer's channels, kernel and stride. The first is Mnih et al.'s (2015).
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((16, 4, 2), (32, 3, 2))
_BOARD = ((16, 3, 1), (16, 3, 1))
_SMALL_BOARD = ((32, 5, 1), (32, 3, 1))
# Adam moves each weight alike, so a layer that reads thousands of features would saturate at
# once. A board's features are scaled down to act like this many.
_BOARD_FEATURES = 64
_PATCH = 4  # Bytes in an int32.


class Images(nn.Module):
    """A CNN for each image in `space`."""

    def __init__(self, space: Any, model: Mapping[str, Any]) -> None:
        super().__init__()
        images: list[Any] = leaves(space)
        self._paths = [path for path, _ in images]
        self.networks = nn.ModuleList(_Convolutions(image, model) for _, image in images)
        self.uses_bfloat16 = all(network.uses_bfloat16 for network in self.networks)

    def forward(self, observation: Tree) -> Tensor:
        """Return the features of all the images, side by side."""
        each = zip(self.networks, self._paths, strict=True)
        return torch.cat([network(follow(observation, path)) for network, path in each], 1)


class _Convolutions(nn.Module):
    """The CNN for one image, which gives its last layer's outputs, flattened."""

    def __init__(self, space: spaces.Box, model: Mapping[str, Any]) -> None:
        super().__init__()
        is_small_board = image_axes(space) is None
        axes = image_axes(space) or board_axes(space, model)
        assert axes is not None
        self._axes = [axis + 1 for axis in axes]
        is_standardized = is_standardized_image(space, model)
        self._scale = 1.0 if is_standardized else _inverse_bound(space)
        sides = [space.shape[axis] for axis in axes]
        channels = math.prod(space.shape) // math.prod(sides)
        usual = _SMALL_BOARD if is_small_board else _default_layers(min(sides), model["board_side"])
        layers = model["cnn"] or usual
        self.layers = nn.Sequential()
        shrunk = sides
        for outputs, kernel, stride in layers:
            if kernel > min(shrunk) and not is_small_board:
                raise UsageError(
                    f"model.cnn shrinks an image of {space.shape} to nothing. Use fewer layers, "
                    "or smaller kernels and strides."
                )
            padding = [_padding(side, kernel, stride) * model["cnn_padding"] for side in shrunk]
            if is_small_board:  # Its edges matter as much as its middle.
                padding = [kernel // 2] * 2
            layer = nn.Conv2d(channels, outputs, kernel, stride, (padding[0], padding[1]))
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.get_parameter("bias"))
            self.layers.extend([layer, nn.ReLU(inplace=True)])
            channels = outputs
            shrunk = [
                (side + 2 * pad - kernel) // stride + 1
                for side, pad in zip(shrunk, padding, strict=True)
            ]
        self._gain = 1.0
        if layers is _BOARD or is_small_board:
            self._gain = math.sqrt(_BOARD_FEATURES / (channels * math.prod(shrunk)))
        _, kernel, stride = layers[0]
        # Only pictures: bytes lose next to nothing in bfloat16, and a large CNN gains most.
        self.uses_bfloat16 = is_picture(space) and has_bfloat16(model)
        is_bytes = space.dtype == np.uint8 and not is_standardized
        is_stack = is_bytes and len(space.shape) == 3 and axes == (1, 2)
        self._has_patches = is_stack and stride == _PATCH == math.gcd(kernel, stride, *sides)

    def forward(self, images: Tensor) -> Tensor:
        is_bytes = images.is_cpu and images.dtype == torch.uint8
        is_fast = self._has_patches and is_bytes and not torch.compiler.is_exporting()
        with in_bfloat16() if self.uses_bfloat16 else nullcontext():
            x = self._begin_in_patches(images) if is_fast else self._begin(images)
            for layer in islice(self.layers, 1, None):
                x = layer(x)
        features = x.permute(0, 2, 3, 1).flatten(1).float()
        return features if self._gain == 1 else features * self._gain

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
        dtype = torch.bfloat16 if self.uses_bfloat16 else torch.float32
        x = words.view(torch.uint8).to(dtype).permute(0, 3, 1, 2)
        weight, bias = self.layers[0].parameters()
        kernel = nn.functional.pixel_unshuffle(weight * self._scale, _PATCH)
        return nn.functional.conv2d(x, kernel, bias)


def _default_layers(side: int, board_side: int) -> Sequence[Sequence[int]]:
    if side <= board_side:
        return _BOARD
    return _NATURE if side >= PICTURE_SIDE else _SMALL


def _padding(side: int, kernel: int, stride: int) -> int:
    """Return the fewest zeros at each end with which the last window reaches the last entry."""
    return next(pad for pad in range(stride) if (side + 2 * pad - kernel) % stride <= pad)


def _inverse_bound(space: spaces.Box) -> float:
    bound = float(max(np.abs(x.astype(np.float64)).max() for x in (space.low, space.high)))
    return 1 / bound if 0 < bound < 1 << 16 else 1.0
