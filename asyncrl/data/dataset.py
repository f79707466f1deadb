"""Recorded episodes as a torch `Dataset` of steps."""

import copy
import math
import numbers
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch.utils.data

from asyncrl.data.episode_files import episode_paths, read_episode
from asyncrl.data.episodes import Recording
from asyncrl.data.trees import Tree, tree_map
from asyncrl.errors import UsageError

Source = str | os.PathLike[str]


class EpisodeDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """A dataset of recorded episodes, in which an item is one step.

    All of the files in `sources` are read into memory, by `threads` threads.
    """

    def __init__(self, sources: Source | Sequence[Source], *, threads: int | None = None) -> None:
        listed = [sources] if isinstance(sources, str | os.PathLike) else sources
        if not (paths := [path for source in listed for path in episode_paths(source)]):
            raise UsageError("a dataset needs episodes. Give a folder of them, or several.")
        with ThreadPoolExecutor(threads if threads is None else max(threads, 1)) as pool:
            episodes = list(pool.map(read_episode, paths))
        self.spaces = episodes[0].spaces
        for path, episode in zip(paths, episodes, strict=True):
            if episode.spaces != self.spaces:
                raise UsageError(
                    f"{path} has {episode.spaces}, but {paths[0]} has {self.spaces}. "
                    "Keep each env's episodes apart."
                )
        # Chunks of one episode stay together. Two folders may each have an episode 0.
        self._hold(episodes, [(path.parent, e.id) for path, e in zip(paths, episodes, strict=True)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        place = int(np.searchsorted(self._starts, index, "right")) - 1
        episode, step = self.episodes[place], index - int(self._starts[place])
        is_last = step == len(episode) - 1
        return {
            "observation": _row(episode.observations, step),
            "action": _row(episode.actions, step),
            "reward": episode.rewards[step],
            "next_observation": _row(episode.observations, step + 1),
            "terminated": is_last and episode.terminated,
            "truncated": is_last and episode.truncated,
        }

    def split(self, *shares: float, seed: int = 0) -> list[Self]:
        """Deal whole episodes, at random, into datasets that have those shares of them."""
        are_shares = all(isinstance(share, numbers.Real) and not share <= 0 for share in shares)
        if not (are_shares and math.isclose(sum(shares), 1)):
            raise UsageError(f"shares must add up to 1, as in split(0.8, 0.2), and are {shares}.")
        owners = list(dict.fromkeys(self._owners))
        order = np.random.default_rng(seed).permutation(len(owners))
        ends = [0, *np.rint(np.cumsum(shares) * len(owners)).astype(int)]
        if min(np.diff(ends)) < 1:
            raise UsageError(f"{len(owners)} episodes are too few to split into {shares}.")
        parts = []
        for start, stop in pairwise(ends):
            chosen = {owners[place] for place in order[start:stop]}
            places = [place for place, owner in enumerate(self._owners) if owner in chosen]
            parts.append(part := copy.copy(self))
            part._hold([self.episodes[p] for p in places], [self._owners[p] for p in places])
        return parts

    def _hold(self, episodes: list[Recording], owners: list[Any]) -> None:
        self.episodes, self._owners = episodes, owners
        self._starts = np.cumsum([0, *map(len, episodes)])


def _row(columns: Tree, step: int) -> Tree:
    """Return a copy, since torch wants arrays that it may write to."""
    return tree_map(lambda column: copy.copy(column[step]), columns)
