"""Validate what passes between an env and the rest of the system.

Values are copied, coerced to their space and checked here, once, so that nothing further on has to.
"""

import copy
import math
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import NUMERIC, Opaque, Space, are_possible, assemble, empty_column, leaves
from asyncrl.data.trees import Array, Path, Tree, as_array, follow, is_within, path_name
from asyncrl.envs.infos import plain_info

_NUMBERS = (int, float, np.number)
_ROUNDING = 1e-3  # How far from a whole number one may be, and still be meant as that.
_PIXEL_RANGE = 16  # A picture that spans this many levels loses nothing by being rounded.


class BadValue(Exception):
    """An env returned something unusable. The text completes the sentence "env 3 ..."."""

    ended_episode = False
    """Whether it came from a step that said that its episode was over."""

    @property
    def value(self) -> str:
        """What was wrong, without the verb, for when the value came from a caller and no env."""
        return str(self).removeprefix("returned ")


class WrongShape(BadValue):
    """An env returned an array of another shape than it should."""


class NotOneReward(BadValue):
    """An env returned a reward that is not one number."""


class OldInterface(BadValue):
    """An env's `reset` or `step` returned what those of Gym did, before Gymnasium."""


class NotFinite(BadValue):
    """An env returned NaN or an infinity. That may be bad luck, and no mistake in its code."""


class LossyCast(BadValue):
    """An env returned values that their space's dtype would change. No restart cures that."""


class Observations:
    """Holds the newest observation of each of `count` envs, with a column for each leaf.

    Each write also fills the columns of `also`, which takes other entries of the same observation.
    """

    def __init__(self, space: Space, count: int, also: "Observations | None" = None) -> None:
        self._space = space
        self._leaves = [
            (_Column if isinstance(leaf, NUMERIC) else _ObjectColumn)(path, leaf, count)
            for path, leaf in leaves(space)
        ]
        self._written_leaves: list[_Column] = self._leaves + (also._leaves if also else [])
        has_one_leaf = len(self._written_leaves) == 1
        self.write = self._leaves[0].write if has_one_leaf else self._write_all
        """`write(slot, observation)` copies one env's observation, or raises `BadValue`."""

    def _write_all(self, slot: int, observation: Any) -> None:
        for leaf in self._written_leaves:
            leaf.write(slot, observation)

    def write_batch(self, slots: Array, batch: Any) -> None:
        """Copy `slots` from the observations of all `count` envs, as a vector env gives them."""
        for leaf in self._written_leaves:
            leaf.write_batch(slots, batch)

    def check(self, slots: Array) -> dict[int, BadValue]:
        """Return an error for each slot whose values fit their columns, but not their space."""
        return {slot: error for leaf in self._leaves for slot, error in leaf.check(slots).items()}

    def require_valid(self, slots: Array) -> None:
        """Raise the first error that `check` finds, if there is one."""
        errors = self.check(slots)
        if errors:
            raise next(iter(errors.values()))

    def take(self, slots: Array) -> Tree:
        """Return a copy of those slots' observations."""
        return assemble(self._space, (leaf.values.take(slots, axis=0) for leaf in self._leaves))

    def put(self, slots: Array, observation: Tree) -> None:
        """Overwrite the observations of `slots` with ones that `take` returned."""
        for leaf in self._leaves:
            leaf.values[slots] = follow(observation, leaf.path)


class Copier:
    """Makes a batch of one from a value of `space`, or raises `BadValue`.

    The entries that are named in `optional` may be missing or None.
    """

    def __init__(self, space: Space, optional: Collection[str] = ()) -> None:
        self.complete = OptionalEntries(space, optional)
        self._columns = Observations(space, 1)
        self._only_slot = np.zeros(1, np.int64)
        is_floats = isinstance(space, spaces.Box) and space.low.dtype.kind == "f"
        self._float_template = empty_column(space, 1) if is_floats else None
        self._largest = float(np.finfo(space.dtype or float).max) if is_floats else 0.0

    def from_list(self, value: Any) -> Array | None:
        """Return the batch if `value` is a flat list of finite numbers that fits, or else None.

        This is a fast path for what simulators mostly send.
        """
        template = self._float_template
        if template is None or type(value) is not list:
            return None
        try:
            if not math.hypot(*value) < self._largest:  # Nor is it if any is NaN.
                return None
            batch = np.array([value], template.dtype)
        except (TypeError, ValueError, OverflowError):
            return None
        return batch if batch.shape == template.shape else None

    def __call__(self, value: Any) -> Tree:
        template = self._float_template
        if template is not None:  # The usual case, in a third of the time.
            try:
                batch = np.array([value])
            except ValueError:
                batch = template[:0]
            if batch.shape == template.shape and batch.dtype.kind == "f":
                batch = batch.astype(template.dtype, copy=False)
                if np.count_nonzero(np.isfinite(batch)) == batch.size:
                    return batch
        self._columns.write(0, self.complete(value))
        errors = self._columns.check(self._only_slot)
        if errors:
            raise errors[0]
        return self._columns.take(self._only_slot)


class OptionalEntries:
    """Fills in those of the `names` entries of `space` that a caller has left out."""

    def __init__(self, space: Space, names: Collection[str]) -> None:
        self._space = space
        self._paths = [path for path, _ in leaves(space)]
        self._fillers = {path: _filler(x) for path, x in leaves(space) if is_within(path, names)}

    def __call__(self, value: Any) -> Any:
        """Return `value` with every entry; or as it is, if it lacks one that is needed."""
        if not self._fillers:
            return value
        parts = []
        for path in self._paths:
            try:
                part = follow(value, path)
            except (LookupError, TypeError):
                if path not in self._fillers:
                    return value
                part = None
            parts.append(self._fillers.get(path) if part is None else part)
        return assemble(self._space, iter(parts))


def _filler(space: Space) -> Any:
    """Return a value of `space`: a first option, or else the nearest to zero."""
    if isinstance(space, spaces.Box):
        return np.clip(empty_column(space), space.low, space.high)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start
    return "" if isinstance(space, spaces.Text) else empty_column(space)[()]


class _Column:
    """Holds one numeric leaf of the observation, at `path`, for each of `count` envs."""

    def __init__(self, path: Path, space: Space, count: int) -> None:
        self.path = path
        self.values = empty_column(space, count)
        self._space = space
        self._shape = self.values.shape[1:]
        self._dtype = self.values.dtype
        self._spans_many_levels = False
        self._description = f"an observation '{path_name(path)}'" if path else "an observation"

    def write(self, slot: int, value: Any) -> None:
        if self.path:
            value = self._follow(value)
        if type(value) is np.ndarray and value.dtype is self._dtype and value.shape == self._shape:
            self.values[slot] = value
        else:
            self.values[slot] = self._coerce(value)

    def write_batch(self, slots: Array, batch: Any) -> None:
        values = as_batch(self._follow(batch), len(self.values), self._description)
        are_floats = self._dtype.kind == values.dtype.kind == "f"
        has_same_dtype = values.dtype == self._dtype != "O"
        if values.shape == self.values.shape and (are_floats or has_same_dtype):
            self.values[slots] = values[slots]
        else:
            for slot in slots.tolist():
                self.values[slot] = self._coerce(values[slot])

    def _follow(self, value: Any) -> Any:
        try:
            return follow(value, self.path)
        except (LookupError, TypeError):
            raise BadValue(
                f"returned no {self._description.removeprefix('an ')}, which its space has"
            ) from None

    def _coerce(self, value: Any) -> Any:
        """Return `value` as an array that the column can hold, or raise `BadValue`."""
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise BadValue(f"returned {self._description} that is not an array: {error}") from None
        if array.dtype.kind not in "biuf":
            raise BadValue(f"returned {self._description} that is not numeric: {value!r:.80}")
        if array.shape != self._shape:
            if array.squeeze().shape != tuple(size for size in self._shape if size != 1):
                raise WrongShape(
                    f"returned {self._description} of shape {array.shape}, "
                    f"but its space says {self._shape}"
                )
            array = array.reshape(self._shape)
        if self._dtype.kind in "iu" and array.dtype != self._dtype and array.size:
            limits = np.iinfo(self._dtype.name)
            if not limits.min <= array.min().item() <= array.max().item() <= limits.max:  # Or NaN.
                raise BadValue(f"returned {self._description} that {self._dtype} can't hold")
            return self._round(array) if array.dtype.kind == "f" else array
        if self._dtype.kind == "b" and not np.isfinite(array).all():
            raise NotFinite(f"returned {self._description} that is NaN or infinite")
        if self._dtype.kind == "b" and not np.isin(array, (0, 1)).all():
            raise self._lossy_cast(array[~np.isin(array, (0, 1))].flat[0])
        return array

    def _round(self, array: Array) -> Array:
        """Round floats for a column of whole numbers, unless that would lose information."""
        rounded = np.rint(array)
        if self._dtype == np.uint8 and array.ndim > 1 and np.ptp(array) >= _PIXEL_RANGE:
            self._spans_many_levels = True
        errors = np.abs(array - rounded)
        if errors.max() > _ROUNDING and not self._spans_many_levels:
            raise self._lossy_cast(array.flat[errors.argmax()])
        return np.asarray(rounded)

    def _lossy_cast(self, value: float) -> LossyCast:
        return LossyCast(
            f"returned {self._description} with values such as {value:.3g}, which its space's "
            f"dtype, {self._dtype}, would round away. Declare it as float32, or return whole "
            "numbers"
        )

    def check(self, slots: Array) -> dict[int, BadValue]:
        space = self._space
        kind = BadValue
        if isinstance(space, spaces.Box) and self._dtype.kind == "f":
            values = self.values.take(slots, axis=0)
            if np.count_nonzero(np.isfinite(values)) == values.size:
                return {}
            kind = NotFinite
            problem = "that is NaN or infinite"
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            values = self.values[slots]
            problem = "outside its space"
        else:
            return {}
        good = are_possible(values, space)
        if np.count_nonzero(good) == good.size:
            return {}
        bad = slots[~good.reshape(len(slots), -1).all(axis=1)]
        return {slot: kind(f"returned {self._description} {problem}") for slot in bad.tolist()}


class _ObjectColumn(_Column):
    """Holds a leaf that is not numeric, copied as plain data.

    What its space says of lengths and contents is not checked.
    """

    def write(self, slot: int, value: Any) -> None:
        self.values[slot] = self._coerce(self._follow(value))

    def write_batch(self, slots: Array, batch: Any) -> None:
        values = self._follow(batch)
        if not isinstance(values, list | tuple) or len(values) != len(self.values):
            values = as_batch(values, len(self.values), self._description)
        for slot in slots.tolist():
            self.values[slot] = self._coerce(values[slot])

    def _coerce(self, value: Any) -> Any:
        if isinstance(self._space, spaces.Text) and not isinstance(value, str):
            raise BadValue(f"returned {self._description} that is not text: {value!r:.80}")
        return plain_info(value)


class Actions:
    """Turns a batch of actions into values of the kind that the space holds."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._leaves = leaves(space)

    def fit(self, action: Tree) -> Tree:
        """Return a copy of the batch in the space's dtypes and bounds, as a vector env takes it."""
        return assemble(self._space, (_fit(s, follow(action, path)) for path, s in self._leaves))

    def split(self, action: Tree) -> list[Any]:
        """Return an action for each env, fitted likewise."""
        columns = [_split(leaf, _fit(leaf, follow(action, path))) for path, leaf in self._leaves]
        _, first_leaf = self._leaves[0]
        if first_leaf is self._space:
            return columns[0]
        return [assemble(self._space, iter(parts)) for parts in zip(*columns, strict=True)]


def _fit(space: Space, values: Array) -> Array:
    if not isinstance(space, NUMERIC):
        return values
    if isinstance(space, spaces.Box):
        values = np.minimum(np.maximum(values, space.low), space.high)
    return values.astype(space.dtype)  # A copy, which an env is free to change in place.


def _split(space: Space, values: Array) -> list[Any]:
    if values.ndim > 1 or isinstance(space, spaces.Discrete) or values.dtype == object:
        return list(values)
    return [np.array(value) for value in values]


def example(space: Space, count: int = 1, seed: int = 0) -> Tree:
    """Return a batch of random observations, as for tracing a network. `Opaque` gives None."""
    parts = leaves(copy.deepcopy(space))
    observations = Observations(space, count)
    for _, leaf in parts:
        leaf.seed(seed)
    for slot in range(count):
        values = (None if isinstance(leaf, Opaque) else leaf.sample() for _, leaf in parts)
        observations.write(slot, assemble(space, values))
    return observations.take(np.arange(count))


def as_batch(value: Any, count: int, what: str) -> Array:
    """Return a vector env's value as an array with an entry for each of its `count` envs."""
    values = as_array(value)
    if values.shape[:1] != (count,):
        raise WrongShape(f"returned {what} of shape {values.shape}, but it holds {count} envs")
    return values


def as_reward(value: Any) -> float:
    """Return any one number as a float, or raise `BadValue`."""
    try:
        return float(value if isinstance(value, _NUMBERS) else np.asarray(value).item())
    except (TypeError, ValueError):
        text = f"returned a reward that is not one number: {value!r:.80}"
        if isinstance(value, list | tuple | np.ndarray):
            text += ". To add them up, use --set 'wrappers=[SumRewards]'"
        raise NotOneReward(text) from None


def reset_values(result: Any) -> Any:
    """Return the result of an env's `reset`, or raise `BadValue` if it is not a pair."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise OldInterface("must return (observation, info) from reset, as Gymnasium envs do")
    return result


def step_values(result: Any) -> Any:
    """Return the result of an env's `step`, or raise `BadValue` if it is not five values."""
    if len(result) != 5:
        raise OldInterface(
            f"returned {len(result)} values from step, where Gymnasium envs return "
            "(observation, reward, terminated, truncated, info)"
        )
    return result
