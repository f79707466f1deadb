"""Sort an observation's entries: flat, normalised features, and what an encoder is to read."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import MASK, NUMERIC, LeafSpace, Space, assemble, entry_names, leaves
from asyncrl.data.trees import Array, Path, Tree, follow, is_within, path_name
from asyncrl.errors import UsageError, suggest
from asyncrl.nets.arrays import Values, as_float
from asyncrl.nets.distributions import whole_numbers

MAX_FEATURES = 1 << 17
CLIP = 10.0
PICTURE_SIDE = 36
"""From this side on, an image of bytes is taken for a picture, whose range is known."""
MEAN, SCALE = "observation.mean", "observation.scale"
"""The names of the observation's statistics among a policy's weights."""
_SMALLEST_SIDE = 16
_SMALLEST_BOARD_SIDE = 4
_MOST_BOARD_VALUES = 32
_LOW, _HIGH = np.array(-CLIP, np.float32), np.array(CLIP, np.float32)  # Faster than Python's.


class Features:
    """Turns observations into a network's input: flat features, and entries for an encoder.

    Boxes and bits are flattened; Discrete and MultiDiscrete entries become one-hot.

    Images are left for a CNN, and everything for `model.encoder` if there is one. Statistics have
    an entry for each flat feature, followed by those of the images that are standardised.
    """

    def __init__(self, space: Space, model: Mapping[str, Any], *, privileged: bool = False) -> None:
        """With `privileged`, read only the entries of `model.critic_only`, and flatten them all."""
        kept = _kept_leaves(space, model, privileged)
        has_own = model["encoder"] is not None and not privileged
        self.encoded_paths = [
            path
            for path, leaf in kept
            if not privileged and (has_own or image_axes(leaf) or _is_board(path, leaf, model))
        ]
        self.encoded_space = _narrow(space, self.encoded_paths)
        """The part of the space that goes to an encoder, if any does."""
        flat = [
            (path, _readable(path, leaf)) for path, leaf in kept if path not in self.encoded_paths
        ]
        self.flat = [(path, _one_hot_layout(leaf)) for path, leaf in flat]
        """The path of each entry that is flattened, and how it is made one-hot if it is."""
        sizes = [_size(leaf) for _, leaf in flat]
        self.size = sum(sizes)
        if self.size > MAX_FEATURES:
            raise UsageError(
                f"the observation space {space} makes {self.size:,} inputs, and a dense network "
                f"takes at most {MAX_FEATURES:,}. Shrink the observation with a wrapper."
            )
        self.images: list[tuple[Path, tuple[int, ...], slice]] = []
        """The path and shape of each image that is standardised, and its span of the statistics."""
        numbers = [leaf for _, leaf in flat]
        for path, leaf in kept:
            is_for_a_cnn = path in self.encoded_paths and not has_own
            if is_for_a_cnn and isinstance(leaf, spaces.Box) and is_standardized_image(leaf, model):
                numbers.append(leaf)
                sizes.append(_size(leaf))
                self.images.append((path, leaf.shape, slice(sum(sizes[:-1]), sum(sizes))))
        boxes = [leaf for leaf in numbers if isinstance(leaf, spaces.Box)]
        self.dtype = np.result_type(np.float32, *(box.dtype for box in boxes))
        """float32, unless that would round away small changes in a large number."""
        measured = [isinstance(leaf, spaces.Box) and leaf.dtype != bool for leaf in numbers]
        self.measured = np.repeat(np.array(measured, bool), sizes)
        """Which entries of the statistics are measurements, and so worth normalising."""
        read = [leaf for _, leaf in kept if isinstance(leaf, spaces.Box) and not has_own]
        self._refuses_infinity = not model["normalize_observations"] and not all(
            box.is_bounded() for box in read
        )

    def __call__(self, observation: Tree, count: int) -> Array:
        """Return [count, size], for `count` observations under any leading axes."""
        parts = []
        for path, one_hot in self.flat:
            values = follow(observation, path).reshape(count, -1)
            if one_hot is not None:
                offsets, size = one_hot
                hot = values.astype(np.int64) + offsets
                values = np.zeros((count, size), np.float32)
                np.put_along_axis(values, hot, 1, axis=1)
            parts.append(values)
        if len(parts) == 1:
            return np.array(parts[0], self.dtype)
        return np.concatenate(parts or [np.zeros((count, 0))], axis=1, dtype=self.dtype)

    def measurements(self, observation: Tree, count: int) -> Array:
        """Return what statistics are kept of, [count, entries]."""
        flat = self(observation, count)
        images = [follow(observation, path).reshape(count, -1) for path, _, _ in self.images]
        return np.concatenate([flat, *images], 1, dtype=self.dtype) if images else flat

    def standardized(self, observation: Tree, count: int, weights: Mapping[str, Array]) -> Array:
        """Return the flat features as float32, normalised by any statistics among `weights`."""
        features = self(observation, count)
        if MEAN in weights:
            return normalize(features, weights[MEAN][: self.size], weights[SCALE][: self.size])
        if self._refuses_infinity and np.isinf(features).any():
            raise UsageError(
                "an observation is infinite, which a network can read only once it is normalised. "
                "Set model.normalize_observations=true, or clip it with a wrapper."
            )
        return features.astype(np.float32, copy=False)

    def encoded(self, observation: Tree, weights: Mapping[str, Values]) -> Tree:
        """Return the entries that `encoded_space` describes, in arrays or tensors; `()` for none.

        They are as they came, but for the images that are standardised.
        """
        if self.encoded_space is None:
            return ()
        entries = {path: follow(observation, path) for path in self.encoded_paths}
        for path, shape, span in self.images:
            mean, scale = (weights[name][span].reshape(shape) for name in (MEAN, SCALE))
            entries[path] = as_float(((entries[path] - mean) * scale).clip(-CLIP, CLIP))
        return assemble(self.encoded_space, iter(entries.values()))


def image_axes(space: Space) -> tuple[int, int] | None:
    """Return the axes of an image's height and width. Its other axes are channels and frames."""
    if not isinstance(space, spaces.Box):
        return None
    if len(space.shape) not in ((2, 3, 4) if space.dtype == np.uint8 else (3, 4)):
        return None
    axes = _side_axes(space.shape)
    return axes if min(space.shape[axis] for axis in axes) >= _SMALLEST_SIDE else None


def board_axes(space: Space, model: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the same for a board: an array of a few whole numbers, too small for an image."""
    if not (model.get("small_boards") and isinstance(space, spaces.Box)):
        return None
    if len(space.shape) not in (2, 3) or space.low.dtype.kind == "f" or image_axes(space):
        return None
    axes = _side_axes(space.shape)
    is_large_enough = min(space.shape[axis] for axis in axes) >= _SMALLEST_BOARD_SIDE
    has_few_values = int(space.high.max()) - int(space.low.min()) < _MOST_BOARD_VALUES
    return axes if is_large_enough and has_few_values else None


def _side_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    height = len(shape) - 2
    if len(shape) > 2:  # Two equal sides make a square. Failing that, the channels are the fewer.
        first, middle, last = shape[-3:]
        if middle != last and (first == middle or last < first):
            height -= 1
    return height, height + 1


def is_standardized_image(space: spaces.Box, model: Mapping[str, Any]) -> bool:
    """Say whether `space` is an image whose entries are normalised like flat features.

    A board, a depth map or a stack of tables needs that, as its bounds say little of its values.
    """
    if not (image_axes(space) and model["normalize_observations"]) or space.dtype == bool:
        return False
    return bool(model["normalize_pictures" if is_picture(space) else "normalize_images"])


def is_picture(space: spaces.Box) -> bool:
    """Say whether `space` is a large image of bytes, as from a camera or a screen."""
    axes = image_axes(space)
    if axes is None or space.dtype != np.uint8:
        return False
    return min(space.shape[axis] for axis in axes) >= PICTURE_SIDE


def normalize(features: Array, mean: Array, scale: Array) -> Array:
    """Standardise `features`, clip them to ten standard deviations, and return float32."""
    standard = (features - mean) * scale
    np.minimum(np.maximum(standard, _LOW, out=standard), _HIGH, out=standard)
    return np.asarray(standard, np.float32)


def _is_board(path: Path, space: Space, model: Mapping[str, Any]) -> bool:
    return path[:1] != (MASK,) and board_axes(space, model) is not None


def _kept_leaves(
    space: Space, model: Mapping[str, Any], privileged: bool
) -> list[tuple[Path, Space]]:
    """List the leaves of `space` that the actor reads, or those that only a critic does."""
    known = entry_names(space)
    for setting in ("ignore", "critic_only"):
        unknown = set(model[setting]) - known
        if unknown:
            name = min(unknown)
            raise UsageError(f"unknown entry '{name}' in model.{setting}. {suggest(name, known)}")
    kept = [
        (path, leaf)
        for path, leaf in leaves(space)
        if not is_within(path, model["ignore"])
        and is_within(path, model["critic_only"]) == privileged
    ]
    if not (kept or privileged):
        settings = " and ".join(f"model.{key}" for key in ("ignore", "critic_only") if model[key])
        raise UsageError(f"{settings} leaves nothing to observe. Keep at least one entry.")
    return kept


def _narrow(space: Space, paths: list[Path], path: Path = ()) -> Space | None:
    """Return `space` with only the leaves at `paths`, or None if that leaves nothing."""
    if isinstance(space, spaces.Dict):
        named = [(key, _narrow(part, paths, (*path, key))) for key, part in space.items()]
        kept = [(key, part) for key, part in named if part is not None]
        return spaces.Dict(kept) if kept else None
    if isinstance(space, spaces.Tuple):
        parts = [_narrow(part, paths, (*path, key)) for key, part in enumerate(space)]
        left = [part for part in parts if part is not None]
        return spaces.Tuple(left) if left else None
    return space if path in paths else None


def _readable(path: Path, space: Space) -> LeafSpace:
    """Return a leaf that can be flattened, or refuse one that is not numbers."""
    if isinstance(space, NUMERIC):
        return space
    name = path_name(path)
    what, remedy = (
        (f"entry '{name}'", f"Leave it out with --set 'model.ignore=[{name}]'")
        if path
        else ("space", "Wrap the env so that it gives numbers")
    )
    raise UsageError(
        f"the observation {what}, {space!r:.60}, is not supported by the built-in networks. "
        f"{remedy}, or read it with a model.encoder of your own."
    )


def _size(space: LeafSpace) -> int:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return int(whole_numbers(space)[1].sum())
    return math.prod(space.shape)


def _one_hot_layout(space: LeafSpace) -> tuple[Array, int] | None:
    """Return what to add to each entry to get its one-hot column, and the number of columns."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    start, sizes = whole_numbers(space)
    return (sizes.cumsum() - sizes).astype(np.int64) - start, _size(space)
