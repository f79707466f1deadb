"""The search space of a sweep: a range or some choices for each of several settings."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from asyncrl.algorithms.settings import Section
from asyncrl.config.layers import Layer, check, source_of
from asyncrl.errors import UsageError

MAX_CHOICES = 256
_RANGE_KEYS = {"low", "high", "log"}
# What every run of a sweep must have alike, for their scores to be comparable.
_FIXED = ("dir", "env", "eval", "seed", "stop", "time_limit", "search", "sweep")
_FORMS = "a list of choices, or a range such as {low: 1e-5, high: 1e-2, log: true}"

_DISCOUNTS = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
_USUAL_CHOICES: dict[str, list[Any]] = {
    "gamma": _DISCOUNTS,
    "gae_lambda": [0.8, 0.9, 0.95, 0.98, 1.0],
    "entropy": [0.0, 0.001, 0.003, 0.01, 0.03],
    "epochs": [2, 4, 10, 20],
    "n_step": [1, 3, 5],
    "tau": [0.002, 0.005, 0.01, 0.02],
    "target_every": [50, 250, 1000],
}
_USUAL_FACTORS = {"lr": 8.0, "noise": 4.0}  # By which a value may be over or under its default.
_UNROLL_FACTORS = (0.25, 0.5, 1, 2)


class _RangeForm(Section):
    """A range, as the user writes it."""

    low: float = Field(allow_inf_nan=False)
    high: float = Field(allow_inf_nan=False)
    log: bool = False

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low should be less than high")
        if self.log and self.low <= 0:
            raise ValueError("with log, low should be over 0")
        return self


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, drawn evenly or, with `log`, evenly in their logarithm."""

    low: float
    high: float
    log: bool = False
    is_whole: bool = False

    def value(self, drawn: float) -> float:
        """Return the setting for a draw. Three digits are as good as more, and can be read."""
        if self.is_whole:
            return int(drawn)
        scale = drawn if self.log else (self.high - self.low) / 10
        rounded = round(drawn, 2 - math.floor(math.log10(scale)))
        return min(max(rounded, self.low), self.high)

    def extremes(self) -> list[Any]:
        return [self.value(self.low), self.value(self.high)]


@dataclass(frozen=True)
class Choices:
    """Some values, of any kind. A draw is the index of one."""

    values: list[Any]

    def value(self, drawn: float) -> Any:
        return self.values[int(drawn)]

    def extremes(self) -> list[Any]:
        return self.values


Space = dict[str, Range | Choices]
"""By the dotted name of each setting."""


def read_space(search: Any, current: Mapping[str, Any], layers: list[Layer]) -> Space:
    """Return the space that the section `search` describes.

    `current` has the settings by dotted name, and so shows which take whole numbers.
    """
    if not isinstance(search, Mapping):
        raise UsageError(f"search should give each setting {_FORMS}.")
    space: Space = {}
    for path, form in _entries(search, ("search",)):
        name = ".".join(path[1:])
        where = source_of(path, layers)
        if name.partition(".")[0] in _FIXED:
            raise UsageError(
                f"{name}{where} can't be searched, as all trials must have it alike. Move it out "
                "of search."
            )
        if isinstance(form, Mapping):
            space[name] = _read_range(
                form, check(_RangeForm, form, layers, path), current.get(name)
            )
        elif isinstance(form, list | tuple) and 0 < len(form) <= MAX_CHOICES:
            space[name] = Choices(list(form))
        else:
            raise UsageError(
                f"the search for {name}{where} can't be {form!r:.80}. Give {_FORMS}. There may be "
                f"up to {MAX_CHOICES} choices."
            )
    return space


def usual_space(learn: Mapping[str, Any], fixed: Collection[str], *, on_policy: bool) -> Space:
    """Return a space over the settings in an algorithm's `learn` that matter most.

    Those whose names are `fixed` are left as they are.
    """
    space: dict[str, Range | Choices] = {}
    for name, value in learn.items():
        if name in _USUAL_CHOICES:
            space[name] = Choices(_USUAL_CHOICES[name])
        elif name in _USUAL_FACTORS and (usual := _largest(value)) > 0:
            factor = _USUAL_FACTORS[name]
            space[name] = Range(usual / factor, usual * factor, log=True)
        elif name == "unroll" and on_policy and "gamma" in learn:
            space[name] = Choices([math.ceil(value * factor) for factor in _UNROLL_FACTORS])
    return {f"learn.{name}": own for name, own in space.items() if name not in fixed}


def _largest(value: Any) -> float:
    """Return a number itself, the peak of a schedule, or 0 for anything else."""
    if isinstance(value, list | tuple):
        return max((float(point[-1]) for point in value), default=0.0)
    return value if isinstance(value, float) else 0.0


def _entries(section: Mapping[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
    """Yield the path and the form of each setting, whether its name is dotted or nested."""
    for key, form in section.items():
        if isinstance(form, Mapping) and form and _RANGE_KEYS.isdisjoint(form):
            yield from _entries(form, (*path, str(key)))
        else:
            yield (*path, str(key)), form


def _read_range(written: Mapping[str, Any], form: _RangeForm, current: Any) -> Range:
    """A setting that has a number shows whether it is whole. For any other, the bounds do."""
    are_whole = form.low.is_integer() and form.high.is_integer()
    if type(current) in (int, float):
        is_whole = are_whole and type(current) is int
    else:
        is_whole = type(written["low"]) is type(written["high"]) is int
    return Range(form.low, form.high, form.log, is_whole)
