"""Read a saved model's spaces, hold an env's to them, and line up the two networks' inputs."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import Space, Spaces, leaves
from asyncrl.data.trees import Array, Path
from asyncrl.errors import UsageError, one_line
from asyncrl.importing.pickles import Call, as_array, items_of
from asyncrl.importing.saved_model import SavedModel
from asyncrl.nets.features import MAX_FEATURES, image_axes
from asyncrl.nets.heads import consecutive_spans

_AS_GOOD_AS_INFINITE = 1e30  # Envs have changed such bounds to infinity between releases.


def read_spaces(model: SavedModel) -> Spaces:
    """Return the model's spaces. Refuse those that its networks and ours would treat otherwise."""
    described = model.value("observation_space")
    observation: Space
    if isinstance(described, Call) and described.name == "Dict":
        entries = items_of(described.state["spaces"]).items()
        observation = spaces.Dict([(key, _read_leaf(model, part)) for key, part in entries])
    else:
        observation = _read_leaf(model, described)
    action = _read_leaf(model, model.value("action_space"))

    if any(_is_image(leaf) for _, leaf in leaves(observation)):
        raise model.unsupported("it observes an image")
    if isinstance(action, spaces.Box) and action.low.dtype.kind != "f":
        raise model.unsupported("its actions are a Box of whole numbers")
    return Spaces(observation, action)


def check_env_spaces(model: SavedModel, saved: Spaces, env: Spaces) -> None:
    """Raise `UsageError` unless an env with these spaces is one that the model can play."""
    if env.has_statistics:
        raise UsageError(
            f"a wrapper of the env keeps running statistics, and {model.path} doesn't hold those "
            "that it was trained with. Leave the wrapper out if the model was trained without it, "
            "and otherwise clone the model. See docs/migrating.md."
        )
    for what, theirs, ours in (
        ("observations", saved.observation, env.observation),
        ("actions", saved.action, env.action),
    ):
        if not _are_alike(theirs, ours, may_be_stacked=what == "observations"):
            raise UsageError(
                f"{model.path} has the {what} {one_line(theirs, 400)}, but the env has "
                f"{one_line(ours, 400)}. Give the env, env_config and wrappers that it was "
                "trained with."
            )


def input_spans(observation: Space) -> dict[Path, slice]:
    """Return the columns that each entry of an observation has among a network's inputs."""
    sizes = {path: spaces.flatdim(leaf) for path, leaf in leaves(observation)}
    return dict(zip(sizes, consecutive_spans(list(sizes.values())), strict=True))


def input_order(saved: Space, env: Space) -> Array:
    """Return the model's input for each of ours. They differ if a Dict's keys were reordered."""
    spans = input_spans(saved)
    return np.concatenate([np.r_[spans[path]] for path, _ in leaves(env)])


def _read_leaf(model: SavedModel, described: Any) -> Space:
    if not isinstance(described, Call):
        raise TypeError("a space is missing")
    state = described.state
    if described.name == "Box":
        low, high = as_array(state["low"]), as_array(state["high"])
        return spaces.Box(low, high, dtype=low.dtype.type)
    if described.name == "MultiBinary":
        shape = [_count(size) for size in state["_shape"]]
        _count(math.prod(shape))
        return spaces.MultiBinary(shape)
    if described.name not in ("Discrete", "MultiDiscrete"):
        raise model.unsupported(f"it has a space of the custom class {described.name}")
    if as_array(state.get("start", 0)).any():
        raise model.unsupported(f"it has a {described.name} space that doesn't start at 0")
    if described.name == "Discrete":
        return spaces.Discrete(_count(state["n"]))
    sizes = as_array(state["nvec"])
    if not (sizes > 0).all():
        raise ValueError("a space is empty")
    return spaces.MultiDiscrete(sizes)


def _count(described: Any) -> int:
    count = int(as_array(described).item())
    if not 0 < count <= MAX_FEATURES:
        raise ValueError(f"a space has {count:,} values")
    return count


def _is_image(space: Space) -> bool:
    """Say whether we would give a space to a CNN, or Stable-Baselines3 would divide it by 255."""
    if not isinstance(space, spaces.Box):
        return False
    has_pixels = space.dtype == np.uint8 and (space.low == 0).all() and (space.high == 255).all()
    return image_axes(space) is not None or bool(has_pixels and len(space.shape) == 3)


def _are_alike(saved: Space, env: Space, *, may_be_stacked: bool) -> bool:
    """Say whether two spaces are equal, but for their dtypes and the order of their keys."""
    match saved, env:
        case spaces.Dict(spaces=theirs), spaces.Dict(spaces=ours):
            return theirs.keys() == ours.keys() and all(
                _are_alike(theirs[key], ours[key], may_be_stacked=may_be_stacked) for key in ours
            )
        case spaces.Box() as first, spaces.Box() as second:
            if first.shape != second.shape:
                return False
            if np.allclose(_bounds(first), _bounds(second)):
                return True
            return may_be_stacked and _is_stack(_bounds(first), _bounds(second))
        case spaces.Discrete() as one, spaces.Discrete() as other:
            return bool(one.n == other.n and not other.start)
        case spaces.MultiDiscrete() as many, spaces.MultiDiscrete() as others:
            return np.array_equal(many.nvec, others.nvec) and not others.start.any()
        case spaces.MultiBinary(), spaces.MultiBinary():
            return saved.shape == env.shape
    return False


def _bounds(box: spaces.Box) -> Array:
    """Return the lower and the upper bounds, [2, entries]."""
    bounds = np.array([box.low.ravel(), box.high.ravel()], np.float64)
    return bounds.clip(-_AS_GOOD_AS_INFINITE, _AS_GOOD_AS_INFINITE)


def _is_stack(saved: Array, env: Array) -> bool:
    """Say whether these are the bounds of one stack of frames.

    `VecFrameStack` lays frames end to end, but repeats each of their bounds in place.
    """
    size = env.shape[1]
    for frames in (count for count in range(2, size) if size % count == 0):
        if np.allclose(np.tile(saved[:, ::frames], frames), env):
            return True
    return False
