"""The selectors, which choose the items of a buffer to sample: uniform, FIFO or prioritized.

An item is the rows that one sample needs. Its key is the id of its first row.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.replay.storage import Storage
from asyncrl.replay.sum_tree import SumTree

_MIN_PRIORITY = 1e-6  # So that every item keeps a chance.
_MAX_PRIORITY = 1e12  # So that sums stay finite.


class Uniform:
    """A selector for which every item is as likely as any other. It is the others' base class."""

    def __init__(self, storage: Storage, rng: np.random.Generator) -> None:
        self._storage = storage
        self._rng = rng
        self._is_item = np.zeros(storage.capacity, bool)
        self._count = 0

    @property
    def available(self) -> float:
        """How many items can be drawn now. It is infinite if they may repeat."""
        return math.inf if self._count else 0

    def add(self, keys: Array) -> None:
        """Make new items available to draw."""
        self._is_item[self._slots(keys)] = True
        self._count += len(keys)

    def clear(self, ids: Array) -> None:
        """Forget any items in the slots of the ring that the rows `ids` have taken."""
        slots = self._slots(ids)
        self._count -= int(np.count_nonzero(self._is_item[slots]))
        self._is_item[slots] = False

    def draw(self, count: int) -> tuple[Array, Array]:
        """Return the keys of `count` items, and numbers in proportion to their chances."""
        ids = self._storage.ids
        keys = np.zeros(0, np.int64)
        while len(keys) < count:  # Draw rows, and reject those that begin no item.
            tries = min((count + 8) * len(ids) // self._count, 1 << 20)
            drawn = self._rng.integers(ids.start, ids.stop, tries)
            keys = np.concatenate([keys, drawn[self._is_item[self._slots(drawn)]]])
        return keys[:count], np.ones(count)

    def prioritize(self, keys: Array, priorities: Array) -> None:
        """Set the priorities of items that the learner has trained on, if they matter here."""

    def note_untrained(self, keys: Array) -> None:
        """Note which of the items that were drawn the learner has yet to train on."""

    def save(self) -> dict[str, Any]:
        """Return what adding the items again wouldn't restore."""
        return {}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` returned, once the items have been added."""

    def _slots(self, ids: Array) -> Array:
        return ids % self._storage.capacity

    def _held(self) -> Array:
        """Return the ids of all the rows in the storage."""
        return np.arange(self._storage.ids.start, self._storage.ids.stop)

    def _are_items(self, keys: Array) -> Array:
        ids = self._storage.ids
        return (keys >= ids.start) & (keys < ids.stop) & self._is_item[self._slots(keys)]


class Fifo(Uniform):
    """A selector that draws each item once, the oldest first.

    Items that were drawn but not yet trained on are saved as undrawn, so a resumed run gets them.
    """

    _oldest = 0  # No item has a lower key.
    _untrained: Array = np.zeros(0, np.int64)

    @property
    def available(self) -> float:
        return self._count

    def add(self, keys: Array) -> None:
        super().add(keys)
        self._oldest = int(keys.min(initial=self._oldest))

    def draw(self, count: int) -> tuple[Array, Array]:
        ids = self._storage.ids
        keys = np.zeros(0, np.int64)
        reach = count  # How many rows to look through. Not every row begins an item.
        start = max(self._oldest, ids.start)
        while len(keys) < count:
            reach *= 2
            keys = np.arange(start, min(start + reach, ids.stop))
            keys = keys[self._is_item[self._slots(keys)]][:count]
        self.clear(keys)
        self._oldest = int(keys[-1])
        return keys, np.ones(count)

    def note_untrained(self, keys: Array) -> None:
        self._untrained = keys

    def save(self) -> dict[str, Any]:
        left = self._is_item[self._slots(self._held())]
        start = self._storage.ids.start
        left[self._untrained[self._untrained >= start] - start] = True
        return {"start": start, "left": left}

    def load(self, state: Mapping[str, Any]) -> None:
        keys = state["start"] + np.flatnonzero(~state["left"])
        self.clear(keys[self._are_items(keys)])


class Prioritized(Uniform):
    """A selector that draws items in proportion to their priority to the power `alpha`.

    This is prioritized experience replay (Schaul et al., 2016). A new item has the highest priority
    yet seen, so that it is soon tried.
    """

    def __init__(self, storage: Storage, rng: np.random.Generator, alpha: float) -> None:
        super().__init__(storage, rng)
        self._alpha = alpha
        self._tree = SumTree(storage.capacity)
        self._priorities = np.zeros(storage.capacity, np.float32)
        self._highest = 1.0

    def add(self, keys: Array) -> None:
        super().add(keys)
        self._set(keys, np.full(len(keys), self._highest))

    def clear(self, ids: Array) -> None:
        super().clear(ids)
        self._tree.set(self._slots(ids), 0.0)

    def draw(self, count: int) -> tuple[Array, Array]:
        slots = self._tree.find(self._rng.random(count))
        start = self._storage.ids.start
        return start + self._slots(slots - start), self._tree.weights[slots]

    def prioritize(self, keys: Array, priorities: Array) -> None:
        """Set priorities, ignoring items that have been evicted and values that are not finite."""
        usable = self._are_items(keys) & np.isfinite(priorities)
        priorities = np.clip(np.abs(priorities[usable]), _MIN_PRIORITY, _MAX_PRIORITY)
        self._highest = float(priorities.max(initial=self._highest))
        self._set(keys[usable], priorities)

    def save(self) -> dict[str, Any]:
        slots = self._slots(self._held())
        priorities = np.where(self._is_item[slots], self._priorities[slots], np.nan)
        return {"start": self._storage.ids.start, "priorities": priorities, "top": self._highest}

    def load(self, state: Mapping[str, Any]) -> None:
        self._highest = state["top"]
        self.prioritize(state["start"] + np.arange(len(state["priorities"])), state["priorities"])

    def _set(self, keys: Array, priorities: Array) -> None:
        slots = self._slots(keys)
        self._priorities[slots] = priorities
        self._tree.set(slots, self._priorities[slots].astype(np.float64) ** self._alpha)
