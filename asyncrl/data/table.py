"""Gather the rows of many streams, each moving at its own pace, into unrolls."""

from typing import Any

import numpy as np

from asyncrl.data.extras import make_room_for
from asyncrl.data.protocols import Decision
from asyncrl.data.rows import STATE, Rows, Unrolls
from asyncrl.data.trees import Array, Tree, as_array, tree_get, tree_map, tree_put

_ROW_FIELDS = ("observation", "reward", "raw_reward", "is_first", "is_last", "is_terminal")


class UnrollTable:
    """Holds the unroll under way, and the policy's memory, for each of a growing set of slots.

    Columns are [T + 1, slots, ...], shaped after the first values they are given. A slot's
    newest row waits at its cursor until `record` adds the action.
    """

    def __init__(self, length: int, initial_state: Tree, *, keeps_states: bool = False) -> None:
        """`initial_state` is the memory of one stream at the start of an episode, [1, ...]."""
        self._length = length
        self._initial = initial_state = tree_map(as_array, initial_state)
        self._has_memory = not (isinstance(initial_state, tuple) and not initial_state)
        self._keeps_states = keeps_states and self._has_memory
        self._streams = np.zeros(0, np.int64)
        self._cursor = np.zeros(0, np.int64)
        self._rows: dict[str, Tree] = {}
        self._choices: dict[str, Tree] = {}
        self._state = self._opening_state = tree_map(lambda leaf: leaf[:0], initial_state)

    def grow(self, streams: Array) -> None:
        """Add a slot for each of `streams`, after those there are."""
        count = len(streams)
        self._streams = np.append(self._streams, streams)
        self._cursor = np.append(self._cursor, np.full(count, -1))
        self._rows, self._choices = _widen((self._rows, self._choices), count, axis=1)
        self._state, self._opening_state = _widen((self._state, self._opening_state), count, axis=0)

    def add(self, slots: Array, rows: Rows) -> tuple[Array, Unrolls | None]:
        """Append a row to each slot. Return the slots that this filled, and their unrolls."""
        self._cursor[slots] = cursor = self._cursor[slots] + 1
        values = {name: getattr(rows, name) for name in _ROW_FIELDS}
        self._rows = self._rows or self._allocate(values)
        tree_put(self._rows, _cells(cursor, slots), values)
        if self._has_memory:
            tree_put(self._state, slots[rows.is_first], self._initial)
        full = slots[cursor == self._length]
        if not len(full):
            return full, None
        unrolls = self._cut(full) if self._choices else None
        tree_put(self._rows, (0, full), tree_get(self._rows, (self._length, full)))
        self._cursor[full] = 0
        return full, unrolls

    def retract(self, slots: Array) -> None:
        """Drop the newest row of each slot, which will never get an action."""
        self._cursor[slots] -= 1

    def pending(self, slots: Array) -> tuple[Rows, Tree]:
        """Return the newest row of each slot, and the memory to act on it with."""
        cells = _cells(self._cursor[slots], slots)
        columns = tree_map(lambda column: column[cells].copy(), self._rows)
        return Rows(self._streams[slots], **columns), tree_get(self._state, slots)

    def record(self, slots: Array, decision: Decision, version: int) -> None:
        """Complete the newest row of each slot with what the policy chose."""
        cursor = self._cursor[slots]
        if self._has_memory:
            self._state = tree_map(_able_to_hold, self._state, decision.state)
            self._opening_state = tree_map(_able_to_hold, self._opening_state, decision.state)
        values: dict[str, Tree] = {
            "action": decision.action,
            "extras": decision.extras,
            "version": np.full(len(slots), version),
        }
        if self._keeps_states:
            values["extras"] = {**decision.extras, STATE: tree_get(self._state, slots)}
        self._choices = self._choices or self._allocate(values)
        make_room_for(values["extras"], self._choices["extras"])
        tree_put(self._choices, _cells(cursor, slots), values)
        if self._has_memory:
            opening = slots[cursor == 0]
            tree_put(self._opening_state, opening, tree_get(self._state, opening))
            tree_put(self._state, slots, decision.state)

    def _cut(self, slots: Array) -> Unrolls:
        return Unrolls(
            streams=self._streams[slots],
            state=tree_get(self._opening_state, slots),
            **tree_map(lambda column: column.take(slots, axis=1), self._rows),
            **tree_map(lambda column: column[:-1].take(slots, axis=1), self._choices),
        )

    def _allocate(self, values: Tree) -> Any:
        shape = self._length + 1, len(self._streams)
        return tree_map(lambda leaf: np.zeros(shape + leaf.shape[1:], leaf.dtype), values)


def _cells(cursor: Array, slots: Array) -> tuple[Any, Any]:
    """Index one row of each slot. Neighbours that move together are a slice, which is faster."""
    rows, columns = cursor.tolist(), slots.tolist()
    start, stop = columns[0], columns[0] + len(columns)
    together = rows.count(rows[0]) == len(rows) and columns == list(range(start, stop))
    return (rows[0], slice(start, stop)) if together else (cursor, slots)


def _able_to_hold(column: Array, values: Array) -> Array:
    """A memory may begin as whole numbers, and go on in fractions."""
    fits = np.can_cast(values.dtype, column.dtype, "same_kind")
    return column if fits else column.astype(values.dtype)


def _widen(columns: Tree, count: int, axis: int) -> Any:
    def widen(column: Array) -> Array:
        return np.pad(column, [(0, count * (number == axis)) for number in range(column.ndim)])

    return tree_map(widen, columns)
