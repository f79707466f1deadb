"""Spaces in the small form that any language can write. See docs/simulators.md."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import NUMERIC, Space, Spaces, leaves
from asyncrl.data.trees import Array, Path, path_name
from asyncrl.errors import UsageError, suggest

MAX_DEPTH = 8
MAX_LEAVES = 1 << 8
MAX_ENTRIES = 1 << 22
"""Of a whole space, counting each option of a choice as one."""
_KEYS = {
    "Box": ("shape", "low", "high", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
}
_DTYPES = ("float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool")
_SIDES = ("observation", "action")


def read_spaces(form: Any) -> Spaces:
    """Return the spaces in a map of `observation` and `action`, or raise `UsageError`."""
    if not (isinstance(form, Mapping) and form.keys() == set(_SIDES)):
        raise UsageError("spaces is a map with the two keys 'observation' and 'action'.")
    observation, action = (_Reader().read(form[side], (side,)) for side in _SIDES)
    return Spaces(observation, action)


def write_space(space: Space) -> dict[str, Any]:
    """Return a space in the form that `read_spaces` takes."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "spaces": {k: write_space(v) for k, v in space.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [write_space(part) for part in space]}
        case spaces.Box():
            bounds = {"low": _shortest(space.low), "high": _shortest(space.high)}
            return {"type": "Box", "shape": list(space.shape), **bounds, "dtype": str(space.dtype)}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            start = _shortest(space.start)
            return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": start}
        case spaces.MultiBinary():
            return {
                "type": "MultiBinary",
                "n": space.shape[0] if len(space.shape) == 1 else list(space.shape),
            }
    raise UsageError(f"the space {space!r:.80} can't be declared. Use {', '.join(_KEYS)}.")


def find_difference(theirs: Spaces, ours: Spaces, optional: set[Path]) -> str | None:
    """Name the first entry in which two sets of spaces differ, and say how, if there is one.

    `theirs` may lack the entries of the observation whose paths are `optional`.
    """
    for side in _SIDES:
        given = dict(leaves(getattr(theirs, side)))
        wanted = dict(leaves(getattr(ours, side)))
        for path in wanted | given:
            if path not in given and side == "observation" and path in optional:
                continue
            if path not in given or path not in wanted or not _are_alike(given[path], wanted[path]):
                return (
                    f"its '{path_name((side, *path))}' is {_as_text(given.get(path))}, and the "
                    f"run's is {_as_text(wanted.get(path))}"
                )
    return None


def _are_alike(first: Space, second: Space) -> bool:
    """Compare two leaves. The form has no dtype for a choice, so none counts."""
    if isinstance(first, spaces.Box) or not isinstance(second, NUMERIC):
        return bool(first == second)
    return write_space(first) == write_space(second)


def _as_text(space: Space | None) -> str:
    if space is None:
        return "absent"
    return f"{write_space(space) if isinstance(space, NUMERIC) else space!r:.300}"


def _shortest(values: Array) -> Any:
    """Return an array as nested lists, or as one number if its entries are all the same."""
    is_uniform = values.size and (values == values.flat[0]).all()
    return values.flat[0].item() if is_uniform else values.tolist()


class _Reader:
    """Reads one space, and holds it to the limits before any large array is made."""

    def __init__(self) -> None:
        self._leaves = 0
        self._entries = 0

    def read(self, form: Any, path: Path) -> Space:
        try:
            return self._read(form, path)
        except UsageError:
            raise
        except (ValueError, TypeError, OverflowError, AssertionError) as error:
            reason = str(error).rstrip(".")
            raise UsageError(
                f"the space of '{path_name(path):.80}' can't be read: {reason:.200}. "
                "See docs/simulators.md."
            ) from None

    def _read(self, form: Any, path: Path) -> Space:
        kind = _kind_of(form)
        if kind in ("Dict", "Tuple"):
            return self._read_parts(kind, form.get("spaces"), path)
        if kind == "Box":
            return self._read_box(form)
        key = "nvec" if kind == "MultiDiscrete" else "n"
        sizes = _sizes(form.get(key), key)
        if kind == "MultiBinary":
            self._count(math.prod(sizes.ravel().tolist()))
            return spaces.MultiBinary(sizes.item() if sizes.size == 1 else sizes.tolist())
        self._count(int(sizes.sum()))
        start = np.broadcast_to(_whole_numbers(form.get("start", 0), "start"), sizes.shape)
        if kind == "MultiDiscrete":
            return spaces.MultiDiscrete(np.atleast_1d(sizes), start=np.atleast_1d(start))
        return spaces.Discrete(sizes.item(), start=start.item())

    def _read_parts(self, kind: str, parts: Any, path: Path) -> Space:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        if kind == "Tuple":
            if not (isinstance(parts, list | tuple) and parts):
                raise ValueError("'spaces' is a list of one or more spaces")
            return spaces.Tuple([self.read(part, (*path, n)) for n, part in enumerate(parts)])
        if not (isinstance(parts, Mapping) and parts and all(type(key) is str for key in parts)):
            raise ValueError("'spaces' is a map from one or more names to spaces")
        # Sorted, since some languages' maps have no order.
        return spaces.Dict([(key, self.read(parts[key], (*path, key))) for key in sorted(parts)])

    def _read_box(self, form: Mapping[str, Any]) -> Space:
        name = form.get("dtype", "float32")
        if name not in _DTYPES:
            raise ValueError(f"'dtype' is one of {', '.join(_DTYPES)}")
        dtype = np.dtype(name)
        limits: tuple[float, float] = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype).min, np.iinfo(dtype).max
        low, high = (
            np.array(limit if form.get(key) is None else form[key], dtype)
            for key, limit in zip(("low", "high"), limits, strict=True)
        )
        shape = low.shape or high.shape
        if form.get("shape") is not None:
            shape = (
                ()
                if form["shape"] == []
                else tuple(_sizes(form["shape"], "shape").ravel().tolist())
            )
        elif not shape:
            raise ValueError("it needs a 'shape', or bounds that are lists")
        self._count(math.prod(shape))
        if not (low <= high).all():
            raise ValueError("each of 'low' is a number, and no more than that of 'high'")
        low, high = (np.broadcast_to(bound, shape).copy() for bound in (low, high))
        return spaces.Box(low, high, shape, dtype.type)

    def _count(self, entries: int) -> None:
        self._leaves += 1
        self._entries += entries
        if self._leaves > MAX_LEAVES or self._entries > MAX_ENTRIES:
            raise ValueError(f"a space has at most {MAX_LEAVES} parts and {MAX_ENTRIES:,} entries")


def _kind_of(form: Any) -> str:
    """Return the type that a form names, in any letter case, and refuse keys that it lacks."""
    given = form.get("type") if isinstance(form, Mapping) else None
    kind = {name.lower(): name for name in _KEYS}.get(str(given).lower())
    if kind is None:
        raise ValueError(f"it is a map whose 'type' is one of {', '.join(_KEYS)}")
    for key in form.keys() - {"type", *_KEYS[kind]}:
        hint = suggest(str(key)[:80], _KEYS[kind])
        raise ValueError(f"a {kind} has no {key!r:.40}. {hint}")
    return kind


def _whole_numbers(value: Any, key: str) -> Array:
    """Read a number or a list. Some languages have only floats."""
    numbers = np.array(value, np.float64)
    if not (numbers.size and (abs(numbers) < 1 << 31).all() and (numbers % 1 == 0).all()):
        raise ValueError(f"'{key}' takes whole numbers")
    return numbers.astype(np.int64)


def _sizes(value: Any, key: str) -> Array:
    sizes = _whole_numbers(value, key)
    if sizes.min() < 1 or sizes.size > MAX_ENTRIES:
        raise ValueError(f"'{key}' takes whole numbers from 1")
    return sizes
