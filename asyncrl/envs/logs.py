"""An observation's `log/` entries, which go to the statistics and never to the agent."""

import numpy as np
from gymnasium import spaces

from asyncrl.data.spaces import NUMERIC, Space, leaves
from asyncrl.data.trees import Array, follow, path_name
from asyncrl.envs.validation import Observations

_PREFIX = "log/"


def split_logs(space: Space) -> tuple[Space, Space | None]:
    """Return what the agent is to see, and the `log/` entries if there are any."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    logs = [(key, part) for key, part in parts.items() if str(key).startswith(_PREFIX)]
    if not logs:
        return space, None
    seen = [(key, part) for key, part in parts.items() if not str(key).startswith(_PREFIX)]
    return spaces.Dict(seen), spaces.Dict(logs)


class EpisodeLogs:
    """Accumulates each `log/` entry over an episode's steps, for each of `count` envs.

    An array counts as its mean, and text is ignored. If wrappers have stacked the entries into
    frames, `stackings` times over, only the newest frame counts.
    """

    def __init__(self, space: Space, count: int, stackings: int) -> None:
        self._newest_frame = (slice(None), *[-1] * stackings)
        self.newest = Observations(space, count)
        self._paths = [path for path, leaf in leaves(space) if isinstance(leaf, NUMERIC)]
        self._sums = np.zeros((len(self._paths), count))
        self._peaks = np.zeros((len(self._paths), count))

    def add(self, slots: Array, is_first_step: Array) -> None:
        """Count the newest step of each of `slots`. An episode's first step starts afresh."""
        newest = self.newest.take(slots)
        for path, sums, peaks in zip(self._paths, self._sums, self._peaks, strict=True):
            values = follow(newest, path)[self._newest_frame]
            values = values.mean(tuple(range(1, values.ndim)), np.float64)
            sums[slots] = np.where(is_first_step, values, sums[slots] + values)
            peaks[slots] = np.where(is_first_step, values, np.maximum(peaks[slots], values))

    def summarize(self, slots: Array, lengths: Array) -> list[dict[str, float]]:
        """Return the sum, mean and maximum of each entry, for the episode of each of `slots`."""
        episodes: list[dict[str, float]] = [{} for _ in slots]
        for path, sums, peaks in zip(self._paths, self._sums, self._peaks, strict=True):
            kinds = {"sum": sums[slots], "mean": sums[slots] / lengths, "max": peaks[slots]}
            for kind, values in kinds.items():
                for episode, value in zip(episodes, values.tolist(), strict=True):
                    episode[f"{path_name(path)}/{kind}"] = value
        return episodes
