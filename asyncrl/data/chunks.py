"""Gather the rows of many streams into episodes, and cut chunks from those still under way."""

import secrets
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from asyncrl.data.episodes import RANDOM, Episode
from asyncrl.data.extras import make_room_for
from asyncrl.data.protocols import Decision
from asyncrl.data.rows import Rows
from asyncrl.data.table import widen_dtype
from asyncrl.data.trees import Array, Tree, as_array, tree_get, tree_leaves, tree_map, tree_put

# A slot has as many rows as fit in this many bytes for the whole table, within the limits below.
_TABLE_BYTES = 1 << 24
_FEWEST_ROWS = 8
_MOST_ROWS = 256


class ChunkTable:
    """Collects rows into episodes, and holds the policy's memory, with a slot for each stream.

    A slot holds the rows since its episode began or was last cut. Columns are [slots, rows, ...]. A
    stream that fills its slot sets the rows aside as a chunk, so one long episode costs the others
    nothing. Random actions have their own columns, as they lack extras.
    """

    def __init__(self, streams: range, initial_state: Tree, *, keeps_steps: bool = True) -> None:
        """Make an empty slot for each of `streams`.

        `initial_state` is the memory of one stream at the start of an episode, [1, ...]. Without
        `keeps_steps`, the rows of a full slot are dropped, so a long episode takes no more memory
        than a short one, and comes out as only its last steps.
        """
        size = len(streams)
        self._keeps_steps = keeps_steps
        self._cursor = np.zeros(size, np.int64)  # The index of each slot's newest row.
        self._start = np.zeros(size, np.int64)  # Its episode's steps before those in the columns.
        self._steps_aside = np.zeros(size, np.int64)  # How many of those are still in `_aside`.
        self._aside: dict[int, list[Episode]] = {}
        self._streams = np.array(streams)
        self._ids = [0] * size
        self._next_id = count(secrets.randbits(62))
        self._infos: list[list[Any]] = [[] for _ in streams]
        self._is_last = np.zeros(size, bool)
        self._is_terminal = np.zeros(size, bool)
        self._is_random = np.zeros(size, bool)
        self._rows: dict[str, Tree] = {}
        self._decisions: dict[bool, dict[str, Tree]] = {}  # By whether they are random.
        self._initial = tree_map(as_array, initial_state)
        self._has_memory = not (isinstance(initial_state, tuple) and not initial_state)
        self._state = tree_get(self._initial, np.zeros(size, np.int64))

    @property
    def steps(self) -> Array:
        """How many steps each slot holds."""
        steps: Array = self._cursor + self._steps_aside
        return steps

    def add(self, slots: Array, rows: Rows) -> list[Episode]:
        """Append a row to each slot, and return the episodes that end.

        An episode that a first row interrupts must have been abandoned.
        """
        cursor = np.where(rows.is_first, 0, self._cursor[slots] + 1)
        self._cursor[slots] = cursor
        values = {"observation": rows.observation, "reward": rows.reward}
        if not self._rows:
            size = len(self._streams) * sum(leaf[:1].nbytes for _, leaf in tree_leaves(values))
            self._capacity = min(max(_TABLE_BYTES // size, _FEWEST_ROWS), _MOST_ROWS)
            self._rows = self._allocate(values)
        tree_put(self._rows, (slots, cursor), values)
        self._is_last[slots] = rows.is_last
        self._is_terminal[slots] = rows.is_terminal
        opening = slots[rows.is_first]
        for slot in opening.tolist():
            self._ids[slot] = next(self._next_id)
            self._infos[slot] = []
        if self._has_memory:
            tree_put(self._state, opening, self._initial)
        infos = rows.infos or [{} for _ in range(len(slots))]  # Only a sampler's rows have any.
        for slot, info in zip(slots.tolist(), infos, strict=True):
            self._infos[slot].append(info)
        if self._capacity - 1 in cursor.tolist():
            self._make_room(slots[(cursor == self._capacity - 1) & ~rows.is_last])
        return self.cut(slots[rows.is_last])

    def pending(self, slots: Array) -> tuple[Rows, Tree]:
        """Return the newest row of each slot, and the memory to act on it with."""
        cursor = self._cursor[slots]
        is_last = self._is_last[slots]
        rows = Rows(
            self._streams[slots],
            **tree_get(self._rows, (slots, cursor)),
            is_first=(cursor + self._start[slots] == 0) & ~is_last,
            is_last=is_last,
            is_terminal=self._is_terminal[slots],
        )
        return rows, tree_get(self._state, slots)

    def record(self, slots: Array, decision: Decision, version: int) -> list[Episode]:
        """Complete the newest row of each slot with what the policy chose.

        A chunk's actions are all random or all a policy's. Where that changes, the steps so far are
        cut, and returned.
        """
        is_random = version == RANDOM
        others = self.cut(slots[self._is_random[slots] != is_random])
        self._is_random[slots] = is_random
        values: dict[str, Tree] = {
            "actions": decision.action,
            "extras": decision.extras,
            "versions": np.full(len(slots), version),
            "state": tree_get(self._state, slots),
        }
        if is_random not in self._decisions:
            self._decisions[is_random] = self._allocate(values)
        make_room_for(decision.extras, self._decisions[is_random]["extras"])
        tree_put(self._decisions[is_random], (slots, self._cursor[slots]), values)
        if self._has_memory and not is_random:
            self._widen_memory(decision.state)
            tree_put(self._state, slots, decision.state)
        return others

    def cut(self, slots: Array) -> list[Episode]:
        """Take the steps that `slots` hold. Each one's newest row stays, to open its next chunk."""
        if not len(slots):  # As after most steps.
            return []
        slots = slots[self.steps[slots] > 0]
        if not len(slots):
            return []
        return self._prepend_set_aside(slots, self._drain(slots))

    def abandon(self, slots: Array) -> list[Episode]:
        """Give up the episodes under way in `slots`, and return what is left of them."""
        begun = slots[self._cursor[slots] + self._start[slots] > 0]
        if not len(begun):
            return []
        chunks = self._chunks(begun, interrupted=True)
        self._cursor[begun] = 0
        self._start[begun] = 0
        return self._prepend_set_aside(begun, chunks)

    def _make_room(self, full: Array) -> None:
        """Empty the slots that are full, and set their steps aside if those are to be kept."""
        chunks = self._drain(full)
        if self._keeps_steps:
            for slot, chunk in zip(full.tolist(), chunks, strict=True):
                self._steps_aside[slot] += len(chunk)
                self._aside.setdefault(slot, []).append(chunk)

    def _widen_memory(self, state: Tree) -> None:
        """Let the memory's columns hold `state`: it may begin as whole numbers, and not stay so."""
        self._state = tree_map(widen_dtype, self._state, state)
        for columns in self._decisions.values():
            columns["state"] = tree_map(widen_dtype, columns["state"], state)

    def _drain(self, slots: Array) -> list[Episode]:
        """Return the steps in the columns as chunks, and move each newest row to the front."""
        chunks = self._chunks(slots)
        steps = self._cursor[slots]
        is_last = self._is_last[slots]
        kept = self._rows if is_last.all() else (self._rows, self._decisions)
        tree_put(kept, (slots, 0), tree_get(kept, (slots, steps)))
        for slot in slots.tolist():
            self._infos[slot] = self._infos[slot][-1:]
        self._start[slots] = np.where(is_last, 0, self._start[slots] + steps)
        self._cursor[slots] = 0
        return chunks

    def _prepend_set_aside(self, slots: Array, chunks: list[Episode]) -> list[Episode]:
        """Join each slot's chunk to the earlier ones that were set aside."""
        if not self._aside:
            return chunks
        self._steps_aside[slots] = 0
        each = zip(slots.tolist(), chunks, strict=True)
        return [_join([*self._aside.pop(slot, ()), chunk]) for slot, chunk in each]

    def _chunks(self, slots: Array, *, interrupted: bool = False) -> list[Episode]:
        """Return a copy of the steps in each slot's columns."""
        chunks = []
        rows = self._rows
        for slot in slots.tolist():
            steps = self._cursor.item(slot)
            is_terminal = self._is_terminal.item(slot)
            decisions = self._decisions[self._is_random.item(slot)]
            taken = slot, slice(steps)
            # Positional, because keywords measurably slow the sampling of short episodes.
            chunk = Episode(
                self._ids[slot],
                self._streams.item(slot),  # env
                self._start.item(slot),
                _copy(rows["observation"], (slot, slice(steps + 1))),  # observations
                self._infos[slot],
                _copy(decisions["actions"], taken),
                rows["reward"][slot, 1 : steps + 1].copy(),  # rewards
                _copy(decisions["extras"], taken),
                decisions["versions"][taken].copy(),
                _copy(decisions["state"], (slot, 0, ...)),
                is_terminal,  # terminated
                self._is_last.item(slot) and not is_terminal,  # truncated
                interrupted,
            )
            chunks.append(chunk)
        return chunks

    def _allocate(self, values: Tree) -> Any:
        """Return empty columns for values like these, which are [N, ...]."""
        shape = len(self._streams), self._capacity
        return tree_map(lambda leaf: np.zeros(shape + leaf.shape[1:], leaf.dtype), values)


def _copy(columns: Tree, index: Any) -> Any:
    """Return a copy of `index` of each leaf. An array and an empty tree take shorter ways."""
    if type(columns) is np.ndarray:
        return columns[index].copy()
    if not columns:
        return type(columns)()
    return tree_map(lambda column: column[index].copy(), columns)


def _join(chunks: list[Episode]) -> Episode:
    """Join consecutive chunks of one episode. Each begins with the last row of the one before."""
    *earlier, last = chunks
    if not earlier:
        return last
    columns = [
        {
            "observations": tree_get(chunk.observations, slice(None if chunk is last else -1)),
            "actions": chunk.actions,
            "rewards": chunk.rewards,
            "extras": chunk.extras,
            "versions": chunk.versions,
        }
        for chunk in chunks
    ]
    joined = tree_map(lambda *pieces: np.concatenate(pieces), *columns)
    infos = [info for chunk in earlier for info in chunk.infos[:-1]] + last.infos
    first = earlier[0]
    return replace(last, start=first.start, state=first.state, infos=infos, **joined)
