"""Find, for any row of a ring, a random later row of the same episode."""

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.replay.storage import Storage

LONGEST = 1000
"""An episode of more rows is taken in parts of this many, so that an endless one has futures."""


class Futures:
    """An index of a storage's finished episodes, in which each one's rows lie together.

    It holds nothing that the rows don't, so it is built again after a resume.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # While a row is held, at most the rest of the ring and as many new rows are listed after.
        self._listed = np.zeros(2 * storage.capacity, np.int64)
        self._count = 0
        # By a row's slot: its place in the list, and how many of its episode's rows come after it.
        self._place, self._later = np.zeros((2, storage.capacity), np.int64)
        self._unfinished: dict[int, list[int]] = {}  # By stream, the ids of its episode so far.
        self._next_id = 0

    def update(self) -> None:
        """Take in the rows that the storage has been given since the last call."""
        storage = self._storage
        ids = np.arange(max(self._next_id, storage.ids.start), storage.ids.stop)
        self._next_id = storage.ids.stop
        if not (len(ids) and storage.columns):
            return
        self._later[ids % storage.capacity] = 0
        names = "streams", "is_first", "is_last"
        columns = [storage.take(storage.columns[name], ids).tolist() for name in names]
        rows = zip(ids.tolist(), storage.walk(ids, -1)[1].tolist(), *columns, strict=True)
        for row, previous, stream, is_first, is_last in rows:
            episode = self._unfinished.get(stream)
            if episode and (is_first or previous != episode[-1]):
                self._finish(stream)
            episode = self._unfinished.setdefault(stream, [])
            episode.append(row)
            if is_last or len(episode) == LONGEST:
                self._finish(stream)

    def draw(self, ids: Array, rng: np.random.Generator) -> Array:
        """Return a later row for each of `ids`; or 0 if it has none, or its episode goes on."""
        slots = ids % self._storage.capacity
        later = self._later[slots]
        places = self._place[slots] + rng.integers(1, np.maximum(later, 1), endpoint=True)
        return np.asarray(self._listed[places % len(self._listed)] * (later > 0))

    def _finish(self, stream: int) -> None:
        ids = np.array(self._unfinished.pop(stream))
        ids = ids[ids >= self._storage.ids.start]
        slots = ids % self._storage.capacity
        places = self._count + np.arange(len(ids))
        self._listed[places % len(self._listed)] = ids
        self._place[slots] = places
        self._later[slots] = np.arange(len(ids))[::-1]
        self._count += len(ids)
