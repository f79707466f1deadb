"""A ring of rows in preallocated columns, in which each row is linked to its stream's next."""

from typing import Any

import numpy as np

from asyncrl.actors.platform import free_memory
from asyncrl.data.trees import Array, Tree, tree_leaves, tree_map, tree_put
from asyncrl.errors import UsageError

BOOKKEEPING = 48
"""About how many bytes a row needs for its links, and in a selector."""
BEGIN_EMPTY = "remove the folder named replay from the run's, to begin with no rows"
"""The remedy that errors give when saved rows don't fit a resumed run."""


class Storage:
    """Holds the newest `capacity` rows of all streams, and can follow a stream from row to row.

    Rows have ids from 1 up, in their order of arrival, so 0 is no row. The oldest make room. A
    stream's later rows have higher ids, so all that follow a row outlast it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.ids = range(1, 1)  # Those of the rows that are held. Each is in slot id % capacity.
        self.columns: dict[str, Tree] = {}
        self.row_bytes = 0
        self._next, self._previous = np.zeros((2, capacity), np.int64)
        self._newest = np.zeros(0, np.int64)  # For each stream, the id of its newest row.

    def append(self, rows: dict[str, Tree]) -> Array:
        """Take up to `capacity` rows, [N, ...], with a column `streams`. Return their ids."""
        self._prepare_for(rows)
        ids = self._advance(len(rows["streams"]))
        tree_put(self.columns, ids % self.capacity, rows)

        # Link each row to the one before it in its stream, which may be among the new ones.
        by_stream = np.argsort(rows["streams"], kind="stable")
        streams = rows["streams"][by_stream]
        chained = ids[by_stream]
        missing = streams[-1] + 1 - len(self._newest)
        if missing > 0:
            self._newest = np.pad(self._newest, (0, missing))
        before = self._newest[streams]
        np.copyto(before[1:], chained[:-1], where=streams[1:] == streams[:-1])
        np.maximum.at(self._newest, streams, chained)
        self._previous[chained % self.capacity] = before
        held = before >= self.ids.start
        self._next[before[held] % self.capacity] = chained[held]
        return ids

    def skip_to(self, stop: int) -> Array:
        """Leave the ids below `stop` unused, and end every stream. Return the ids left blank."""
        self._newest[:] = 0
        count = min(stop - self.ids.stop, self.capacity)
        self.ids = range(self.ids.start if self.ids else stop, stop - count)
        return self._advance(count)

    def take(self, column: Tree, ids: Array) -> Any:
        """Return those rows of a column, or of a tree of them."""
        slots = ids % self.capacity
        return tree_map(lambda values: values.take(slots, axis=0), column)

    def walk(self, ids: Array, steps: int) -> Array:
        """Follow the stream of each of N rows for `steps` rows, backwards if that is negative.

        Return the ids on the way, [1 + abs(steps), N]. They are 0 from where a stream has no row.
        """
        links = self._next if steps > 0 else self._previous
        path = np.empty((1 + abs(steps), *ids.shape), np.int64)
        path[0] = ids
        for step in range(abs(steps)):
            ids = links.take(ids % self.capacity) * (ids > 0)
            path[step + 1] = ids = ids * (ids >= self.ids.start)
        return path

    def _advance(self, count: int) -> Array:
        """Take the next `count` ids, evicting the oldest rows and clearing their links."""
        stop = self.ids.stop + count
        self.ids = range(max(self.ids.start, stop - self.capacity), stop)
        ids = np.arange(stop - count, stop)
        self._next[ids % self.capacity] = self._previous[ids % self.capacity] = 0
        return ids

    def _prepare_for(self, rows: dict[str, Tree]) -> None:
        """Allocate the columns for the first rows, and refuse later rows of another layout."""
        layout = tree_map(lambda x: f"{x.dtype}{list(x.shape[1:])}", rows)
        if not self.columns:
            self.row_bytes = sum(x[:1].nbytes for _, x in tree_leaves(rows))
            check_room(self.capacity, self.row_bytes)
            self.columns = tree_map(
                lambda x: np.zeros((self.capacity, *x.shape[1:]), x.dtype), rows
            )
            self._layout = layout
        elif layout != self._layout:
            name = next(name for name in layout if layout[name] != self._layout.get(name))
            raise UsageError(
                f"replay holds rows whose {name} is {self._layout.get(name)}, but was given "
                f"{layout[name]}. Keep a policy's extras alike from call to call. If you resumed "
                f"with a changed agent, {BEGIN_EMPTY}."
            )


def check_room(capacity: int, row_bytes: int) -> None:
    """Raise `UsageError` if a buffer won't fit in memory.

    The operating system itself would promise the memory, and later kill the process.
    """
    needed = capacity * (row_bytes + BOOKKEEPING)
    free = free_memory()
    if needed > free:
        raise UsageError(
            f"a replay of {capacity:,} rows of {row_bytes:,} bytes needs {needed / 1e9:,.1f} GB, "
            f"and {free / 1e9:,.1f} GB of memory is free. Lower replay.capacity and any "
            "replay.eval_capacity, or set replay.frames if observations are stacks of frames."
        )
