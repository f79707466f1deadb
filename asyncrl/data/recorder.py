"""Put episodes together from unrolls of one row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncrl.data.episodes import Recording
from asyncrl.data.rows import Unrolls, slice_unrolls
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import tree_get, tree_map


class Recorder:
    """Holds the steps of each stream's episode. Those of an interrupted one are dropped."""

    def __init__(self) -> None:
        self._steps: dict[int, list[Unrolls]] = {}

    def add(self, unrolls: Unrolls) -> None:
        """Append each stream's step to its episode. A first row discards what came before it."""
        for column, stream in enumerate(unrolls.streams.tolist()):
            if unrolls.is_first[:, column].any():
                self._steps.pop(stream, None)
            if unrolls.stepped[0, column]:
                own = slice_unrolls(unrolls, np.array([column]))
                self._steps.setdefault(stream, []).append(own)

    def unfinished(self) -> Iterator[int]:
        """Yield the streams that are in the middle of an episode."""
        return (s for s, steps in list(self._steps.items()) if not steps[-1].is_last[1, 0])

    def take(self, stream: int, number: int, spaces: Spaces) -> Recording:
        """Return the stream's episode so far, with `number` as its id."""
        steps = self._steps.pop(stream)

        def column(name: str, row: int = 0) -> Any:
            rows = [tree_get(vars(step)[name], (row, slice(1))) for step in steps]
            if name == "observation":
                rows.append(tree_get(steps[-1].observation, (1, slice(1))))
            return tree_map(lambda *parts: np.concatenate(parts), *rows)

        is_last, is_terminal = bool(steps[-1].is_last[1, 0]), bool(steps[-1].is_terminal[1, 0])
        return Recording(
            id=number,
            env=stream,
            start=0,
            observations=column("observation"),
            infos=[{} for _ in range(len(steps) + 1)],
            actions=column("action"),
            rewards=column("reward", 1),
            extras=column("extras"),
            versions=column("version"),
            state=tree_get(steps[0].state, (0, ...)),
            terminated=is_terminal,
            truncated=is_last and not is_terminal,
            spaces=spaces,
        )
