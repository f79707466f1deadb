"""Store only the newest frame of a stacked observation, and stack it again when it is sampled."""

import numpy as np

from asyncrl.data.rows import Unrolls
from asyncrl.data.spaces import Space, assemble, empty_column, leaves
from asyncrl.data.trees import Array, Tree, follow
from asyncrl.errors import UsageError
from asyncrl.replay.storage import Storage


class Frames:
    """Strips stacked observations down to their newest frame, and stacks them again.

    A stack is an array of two or more axes, of which the first has `depth` frames, oldest first. As
    an episode begins, the older frames must be zeros, or copies of the newest.
    """

    def __init__(self, space: Space, depth: int) -> None:
        self._space = space
        self._depth = depth
        blanks = [(path, empty_column(leaf)) for path, leaf in leaves(space)]
        self._is_stack = {path: x.ndim > 1 and len(x) == depth > 1 for path, x in blanks}
        self.row_bytes = sum(x.nbytes // (depth if self._is_stack[p] else 1) for p, x in blanks)
        if depth > 1 and not any(x.shape[:1] == (depth,) for _, x in blanks):
            raise UsageError(
                f"replay.frames is {depth}, but no array in {space} has that many frames along "
                "its first axis. Stack them with FrameStackObservation, or set replay.frames=1."
            )

    def strip(self, unrolls: Unrolls) -> tuple[Tree, Array]:
        """Return the observations to store, which leave out each unroll's last row.

        Also return `after_zeros`: for each row, whether it opens an episode with zeros for its
        older frames, and not copies.
        """
        arrays = []
        after_zeros = unrolls.is_first.copy()
        for path, is_stack in self._is_stack.items():
            values = follow(unrolls.observation, path)
            if is_stack:
                self._check(values, unrolls)
                after_zeros[unrolls.is_first] &= ~_any_per_row(values[unrolls.is_first][:, :-1])
            arrays.append(values[:-1, :, -1] if is_stack else values[:-1])
        return assemble(self._space, iter(arrays)), after_zeros[:-1]

    def observe(self, storage: Storage, ids: Array) -> Tree:
        """Return the observations of stored rows, stacked again.

        The storage must still hold the `depth` - 1 rows before each.
        """
        columns = storage.columns
        if self._depth == 1:
            return storage.take(columns["observation"], ids)
        # By age, the row that each frame comes from. None reaches back past its episode's first.
        sources = storage.walk(ids, 1 - self._depth)
        is_zero = np.zeros(sources.shape, bool)
        for age in range(1, self._depth):
            newer = sources[age - 1]
            opens = storage.take(columns["is_first"], newer)
            sources[age][opens] = newer[opens]
            is_zero[age] = opens & storage.take(columns["after_zeros"], newer)
        sources, is_zero = (np.moveaxis(x[::-1], 0, -1) for x in (sources, is_zero))
        arrays = []
        for path, is_stack in self._is_stack.items():
            column = follow(columns["observation"], path)
            arrays.append(storage.take(column, sources if is_stack else ids))
            if is_stack:
                arrays[-1][is_zero] = 0
        return assemble(self._space, iter(arrays))

    def _check(self, stacks: Array, unrolls: Unrolls) -> None:
        """Raise `UsageError` unless `observe` could make these stacks again from single frames."""
        # Under `faults.crash_reward`, a last row may repeat the one before it.
        shifted = (stacks[1:, :, :-1] != stacks[:-1, :, 1:])[unrolls.stepped & ~unrolls.is_last[1:]]
        opening = stacks[1:][unrolls.is_last[:-1]]
        older = opening[:, :-1]
        newest = opening[:, -1:]
        if shifted.any() or (_any_per_row(older) & _any_per_row(older != newest)).any():
            raise UsageError(
                f"replay.frames is {self._depth}, but the observations are not stacks that gain "
                "one frame a step and begin padded with zeros or copies. If the env reuses one "
                "array for its frames, make it return copies. Otherwise set replay.frames=1."
            )


def _any_per_row(values: Array) -> Array:
    return np.asarray(values.any(tuple(range(1, values.ndim))))
