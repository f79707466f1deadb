"""Episodes, and chunks of them, as a sampler returns them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, Tree, tree_get, tree_map
from asyncrl.errors import UsageError
from asyncrl.wire import message

RANDOM = -1
"""The version of an action that no weights chose, or none that are known."""


@message
class Episode:
    """T steps in a row of one episode. Action t was chosen for observation t."""

    id: int
    """The same in each chunk of an episode, and in no other."""
    env: int
    start: int
    """How many steps of the episode came before these."""
    observations: Tree  # [T + 1, ...]
    infos: list[Any]  # T + 1 of them.
    actions: Tree  # [T, ...]
    rewards: Array  # [T]
    extras: dict[str, Array]  # [T, ...]
    versions: Array  # [T]: of the weights that acted.
    state: Tree
    """The policy's memory before the first of these steps."""
    terminated: bool = False
    truncated: bool = False
    interrupted: bool = False
    """Its env failed after these steps."""

    @property
    def done(self) -> bool:
        """Whether the episode ended with these steps, by termination or truncation."""
        return self.terminated or self.truncated

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        ends = [end for end in ("terminated", "truncated", "interrupted") if vars(self)[end]]
        steps = f"steps {self.start}-{self.start + len(self)}, reward {self.rewards.sum():g}"
        return f"<Episode of env {self.env}: {steps}, {ends[0] if ends else 'unfinished'}>"

    # Episodes compare by identity, since a dataclass's own `==` fails on arrays.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Recording(Episode):
    """An episode as it is written to a file, or read from one."""

    spaces: Spaces
    domain_states: list[Any] | None = None  # T + 1 of them.
    frames: Array | None = None  # [T + 1, height, width, 3]
    metadata: dict[str, Any] = field(default_factory=dict)
    """What came with it from Minari."""


def to_columns(episodes: Episode | Iterable[Episode]) -> dict[str, Tree]:
    """Join the steps of `episodes` into arrays with an entry for each step."""
    chunks = [episodes] if isinstance(episodes, Episode) else list(episodes)
    if not chunks:
        raise UsageError("to_columns was given no episodes. Sample at least one step.")
    if len({frozenset(chunk.extras) for chunk in chunks}) > 1:
        raise UsageError("these episodes have different extras. Convert each policy's separately.")
    joined: dict[str, Tree] = tree_map(lambda *parts: np.concatenate(parts), *map(_steps, chunks))
    return joined


def _steps(chunk: Episode) -> dict[str, Tree]:
    """Return the columns of one chunk."""
    count = len(chunk)
    is_last = np.arange(count) == count - 1
    return {
        "id": np.full(count, chunk.id),
        "env": np.full(count, chunk.env),
        "step": chunk.start + np.arange(count),
        "observations": tree_get(chunk.observations, slice(-1)),
        "actions": chunk.actions,
        "rewards": chunk.rewards,
        "next_observations": tree_get(chunk.observations, slice(1, None)),
        "terminated": is_last & chunk.terminated,
        "truncated": is_last & chunk.truncated,
        "extras": chunk.extras,
        "versions": chunk.versions,
    }
