"""Gather the rows of many streams, each moving at its own pace, into unrolls."""

from typing import Any

import numpy as np

from asyncrl.data.extras import make_room_for
from asyncrl.data.goals import encode_infos
from asyncrl.data.protocols import Decision
from asyncrl.data.rows import INFO, OVERRIDDEN, STATE, Rows, Unrolls
from asyncrl.data.trees import Array, Tree, as_array, tree_get, tree_map, tree_put

_ROW_FIELDS = ("observation", "reward", "raw_reward", "is_first", "is_last", "is_terminal")


class UnrollTable:
    """Collects rows into unrolls, and holds the policy's memory, with a slot for each stream.

    Columns are [T + 1, slots, ...], shaped after the first values they are given. `add` appends a
    row, which waits at its slot's cursor until `record` adds the action.
    """

    def __init__(self, length: int, initial_state: Tree, *, keeps_states: bool = False) -> None:
        """Make a table with no slots yet, for unrolls of `length` steps.

        `initial_state` is the memory of one stream at the start of an episode, [1, ...]. With
        `keeps_states`, the memory before each row is stored among its extras. So is each row's
        `info`, if rows have any.
        """
        self._length = length
        initial_state = tree_map(as_array, initial_state)
        self._initial = initial_state
        self._has_memory = not (isinstance(initial_state, tuple) and not initial_state)
        self._keeps_states = keeps_states and self._has_memory
        self._streams = np.zeros(0, np.int64)
        self._cursor = np.zeros(0, np.int64)  # The index of each slot's newest row; -1 for none.
        self._rows: dict[str, Tree] = {}
        self._infos: dict[int, bytes] = {}  # Of each slot's newest row.
        self._decisions: dict[str, Tree] = {}
        # Each slot's memory now, and as it was before the first row of its unroll.
        self._state = tree_map(lambda leaf: leaf[:0], initial_state)
        self._opening_state = self._state

    def grow(self, streams: Array) -> None:
        """Add a slot for each of `streams`, after those there are."""
        count = len(streams)
        self._streams = np.append(self._streams, streams)
        self._cursor = np.append(self._cursor, np.full(count, -1))
        self._rows = _add_slots(self._rows, count, axis=1)
        self._decisions = _add_slots(self._decisions, count, axis=1)
        self._state = _add_slots(self._state, count, axis=0)
        self._opening_state = _add_slots(self._opening_state, count, axis=0)

    def add(self, slots: Array, rows: Rows) -> tuple[Array, Unrolls | None]:
        """Append a row to each slot. Return the slots that this filled, and their unrolls."""
        cursor = self._cursor[slots] + 1
        self._cursor[slots] = cursor
        values = {name: getattr(rows, name) for name in _ROW_FIELDS}
        if not self._rows:
            self._rows = self._allocate(values)
        cells = _cells(cursor, slots)
        tree_put(self._rows, cells, values)
        if rows.infos is not None:
            self._infos.update(zip(slots.tolist(), encode_infos(rows.infos), strict=True))
        if self._has_memory:
            tree_put(self._state, slots[rows.is_first], self._initial)
        if isinstance(cells[0], int) and cells[0] < self._length:
            return slots[:0], None
        full = slots[cursor == self._length]
        if not len(full):
            return full, None
        unrolls = self._cut(full) if self._decisions else None
        # The row to bootstrap from opens the next unroll.
        tree_put(self._rows, (0, full), tree_get(self._rows, (self._length, full)))
        self._cursor[full] = 0
        return full, unrolls

    def retract(self, slots: Array) -> None:
        """Drop the newest row of each slot, which will never get an action."""
        self._cursor[slots] -= 1

    def pending(self, slots: Array) -> tuple[Rows, Tree]:
        """Return the newest row of each slot, and the memory to act on it with."""
        cells = _cells(self._cursor[slots], slots)
        columns = {name: _copy_cells(column, cells) for name, column in self._rows.items()}
        return Rows(self._streams[slots], **columns), self.memory(slots)

    def memory(self, slots: Array) -> Tree:
        """Return a copy of the memory to act on each slot's newest row with."""
        return tree_get(self._state, slots) if self._has_memory else ()

    def room(self) -> int:
        """Return how many more rows every slot can take, without completing an unroll."""
        return self._length - 1 - int(self._cursor.max())

    def record(self, slots: Array, decision: Decision, version: int) -> None:
        """Complete the newest row of each slot with what the policy chose."""
        cursor = self._cursor[slots]
        if self._has_memory:
            self._state = tree_map(widen_dtype, self._state, decision.state)
            self._opening_state = tree_map(widen_dtype, self._opening_state, decision.state)
        values: dict[str, Tree] = {
            "action": decision.action,
            "extras": decision.extras,
            "version": np.array([version]),  # For every row.
        }
        if self._keeps_states:
            values["extras"] = {**decision.extras, STATE: tree_get(self._state, slots)}
        if self._infos:
            infos = np.array([self._infos[slot] for slot in slots.tolist()], object)
            values["extras"] = {**values["extras"], INFO: infos}
        if not self._decisions:
            self._decisions = self._allocate(values)
        make_room_for(values["extras"], self._decisions["extras"])
        tree_put(self._decisions, _cells(cursor, slots), values)
        if self._has_memory:
            opening = slots[cursor == 0]
            tree_put(self._opening_state, opening, tree_get(self._state, opening))
            tree_put(self._state, slots, decision.state)

    def override(self, slot: int, action: Tree | None, extras: dict[str, Array]) -> None:
        """Mark the action of a slot's newest row as one that was not taken.

        Any `action` and `extras`, [1, ...], replace those that it has.
        """
        cell = self._cursor[slot], slice(slot, slot + 1)
        if action is not None:
            tree_put(self._decisions["action"], cell, action)
        self._decisions["version"][cell] = OVERRIDDEN
        for name, values in extras.items():
            tree_put(self._decisions["extras"][name], cell, values)

    def _cut(self, slots: Array) -> Unrolls:
        """Return a copy of the unrolls in `slots`, which are full."""
        return Unrolls(
            streams=self._streams[slots],
            state=tree_get(self._opening_state, slots),
            **tree_map(lambda column: column.take(slots, axis=1), self._rows),
            **tree_map(lambda column: column[:-1].take(slots, axis=1), self._decisions),
        )

    def _allocate(self, values: Tree) -> Any:
        """Return empty columns for values like these, which are [N, ...]."""
        shape = self._length + 1, len(self._streams)
        return tree_map(lambda leaf: np.zeros(shape + leaf.shape[1:], leaf.dtype), values)


def _cells(cursor: Array, slots: Array) -> tuple[int, slice] | tuple[Array, Array]:
    """Index one row of each slot. Neighbours that move together are a slice, which is faster."""
    rows = cursor.tolist()
    columns = slots.tolist()
    start = columns[0]
    stop = start + len(columns)
    if rows.count(rows[0]) == len(rows) and columns == list(range(start, stop)):
        return rows[0], slice(start, stop)
    return cursor, slots


def _copy_cells(columns: Tree, cells: tuple[Any, Any]) -> Tree:
    if type(columns) is np.ndarray:
        return columns[cells].copy()
    return columns and tree_map(lambda column: column[cells].copy(), columns)


def widen_dtype(column: Array, values: Array) -> Array:
    """Return `column`, converted if its dtype is of a kind that can't hold `values`.

    A memory may begin as whole numbers, and go on in fractions.
    """
    fits = np.can_cast(values.dtype, column.dtype, "same_kind")
    return column if fits else column.astype(values.dtype)


def _add_slots(columns: Tree, count: int, axis: int) -> Any:
    """Return `columns` with `count` more entries of zeros at the end of `axis`."""

    def pad(column: Array) -> Array:
        widths = [(0, 0)] * column.ndim
        widths[axis] = (0, count)
        return np.pad(column, widths)

    return tree_map(pad, columns)
