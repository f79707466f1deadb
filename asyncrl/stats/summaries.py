"""Summaries of values: they take little room, and those of two workers merge exactly."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_GROUPS = 256
OTHERS = "other"
"""The group of a statistic's values once it has `MAX_GROUPS` of them."""
_EXACT_BELOW = 1000


@dataclass(slots=True)
class Summary:
    """The count, sum, extremes and histogram of some values.

    An array counts once, and gives each of its entries. Only finite numbers are entries.
    """

    count: int = 0
    entries: int = 0
    sum: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    buckets: Counter[float] = field(default_factory=Counter)

    def add(self, value: Any, *, bucketed: bool) -> None:
        """Add a value; and if `bucketed`, to the histogram too."""
        self.count += 1
        if isinstance(value, numbers.Real | np.bool_):
            if math.isfinite(number := float(value)):
                self._take(1, number, number, number)
                if bucketed:
                    self.buckets[_bucket(number)] += 1
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self._add_entries(value[np.isfinite(value)].astype(np.float64), bucketed)

    def merge(self, saved: list[Any]) -> None:
        """Add what another summary's `save` returned."""
        count, entries, total, low, high, buckets = saved
        self.count += count
        self._take(entries, total, low, high)
        self.buckets.update(buckets)

    def save(self) -> list[Any]:
        """Return the summary as plain data."""
        return [self.count, self.entries, self.sum, self.min, self.max, dict(self.buckets)]

    def reduce(self, reducer: str, zeros: int = 0) -> Any:
        """Return the result, as if `zeros` zeros had been added too. None if there is none."""
        entries = self.entries + zeros
        if reducer in ("count", "sum"):
            return self.count + zeros if reducer == "count" else self.sum
        if not entries:
            return None
        if reducer == "mean":
            return self.sum / entries
        if reducer == "histogram":
            buckets = sorted((self.buckets + Counter({0.0: zeros})).items())
            return {"values": [value for value, _ in buckets], "counts": [n for _, n in buckets]}
        extreme, own = (min, self.min) if reducer == "min" else (max, self.max)
        return extreme(own, 0.0) if zeros else own

    def _add_entries(self, entries: NDArray[np.float64], bucketed: bool) -> None:
        if len(entries):
            self._take(len(entries), *map(float, (entries.sum(), entries.min(), entries.max())))
        if bucketed:
            for number, times in zip(*np.unique(entries, return_counts=True), strict=True):
                self.buckets[_bucket(float(number))] += int(times)

    def _take(self, entries: int, total: float, low: float, high: float) -> None:
        self.entries += entries
        self.sum += total
        self.min, self.max = min(self.min, low), max(self.max, high)


class Period:
    """What a step, an episode or an epoch has gathered, by statistic and then by group."""

    def __init__(self) -> None:
        self.base_steps = 0
        self._groups: dict[str, dict[str, Summary]] = {}
        # How many shorter periods gave a statistic a value that is 0 for each group they left out.
        self._parts: Counter[str] = Counter()

    def add(self, name: str, group: str, value: Any, *, bucketed: bool = False) -> None:
        """Add a value to one group of a statistic."""
        self._summary(name, group).add(value, bucketed=bucketed)

    def add_part(self, name: str) -> None:
        """Count a shorter period in which the statistic is 0 for each group that it left out."""
        self._parts[name] += 1

    def has(self, name: str) -> bool:
        """Say whether the statistic has been given any value."""
        return name in self._groups

    def reduce(self, name: str, reducer: str, *, grouped: bool) -> dict[str, Any]:
        """Return each group's result. A statistic that is not grouped has the one group ""."""
        groups = self._groups.get(name) or ({} if grouped else {"": Summary()})
        parts = self._parts[name]
        return {key: own.reduce(reducer, max(parts - own.count, 0)) for key, own in groups.items()}

    def merge(self, saved: Mapping[str, Any]) -> None:
        """Add what another period's `save` returned."""
        self.base_steps += saved["base_steps"]
        self._parts.update(saved["parts"])
        for name, groups in saved["groups"].items():
            for group, summary in groups.items():
                self._summary(name, group).merge(summary)

    def save(self) -> dict[str, Any]:
        """Return the period as plain data."""
        groups = {n: {k: s.save() for k, s in own.items()} for n, own in self._groups.items()}
        return {"base_steps": self.base_steps, "parts": dict(self._parts), "groups": groups}

    def _summary(self, name: str, group: str) -> Summary:
        groups = self._groups.setdefault(name, {})
        if group not in groups and len(groups) >= MAX_GROUPS:
            group = OTHERS
        return groups.get(group) or groups.setdefault(group, Summary())


def _bucket(number: float) -> float:
    """Return the histogram bucket of a number.

    Small whole numbers are kept as they are, and the rest to two significant digits.
    """
    is_exact = number.is_integer() and abs(number) < _EXACT_BELOW
    return number if is_exact else float(f"{min(max(number, -1e308), 1e308):.1e}")
