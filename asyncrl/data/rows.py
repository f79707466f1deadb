"""Experience, as columns of rows.

A stream is one agent in one env. A row is an observation, the reward that came with it, three
flags, and the action then chosen. An episode of T steps has T + 1 rows, the last of which holds
the final observation; its action is never taken. An `is_first` row that follows no `is_last` row
marks an interruption. So an action was carried out exactly when the next row is not `is_first`.
"""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from itertools import compress
from typing import Any

import numpy as np

from asyncrl.data.trees import Array, Tree, tree_get, tree_map
from asyncrl.wire import message

STATE = "asyncrl/state"
"""Among the extras of unrolls, if replay asks for it: the policy's memory before each row."""
INFO = "asyncrl/info"
"""Likewise, each row's `info`, as the bytes of `wire.encode`."""
ENV_STATE, NEXT_ENV_STATE = "asyncrl/env_state", "asyncrl/next_env_state"
"""Among the extras, under `model.critic_state`: the env's `state()` at each row, flattened; and at
the row that its action leads to, or a transition's last. Sequences have only the first."""
OVERRIDDEN = -1
"""The `version` of an action that a simulator took in place of the policy's."""


@message
class Rows:
    """The newest row of each of N streams, still without its action. Arrays are [N, ...]."""

    streams: Array
    observation: Tree
    reward: Array
    is_first: Array
    is_last: Array
    is_terminal: Array
    infos: list[Any] | None = None
    """Only a sampler asks for these."""
    raw_reward: Tree = field(default=(), kw_only=True)
    """If a wrapper normalises or clips `reward`, what the env itself paid; or else `()`."""


@message
class Unrolls:
    """T rows of each of B streams, and one more to bootstrap from, which opens the next unroll."""

    streams: Array  # [B]
    state: Tree  # [B, ...]: the policy's memory before the first row.
    observation: Tree  # [T + 1, B, ...]
    reward: Array  # [T + 1, B]: row t + 1 holds the reward for action t.
    is_first: Array  # [T + 1, B]
    is_last: Array  # [T + 1, B]
    is_terminal: Array  # [T + 1, B]
    action: Tree  # [T, B, ...]
    extras: dict[str, Array]  # [T, B, ...]
    version: Array  # [T, B]: of the weights that acted, or `OVERRIDDEN`.
    raw_reward: Tree = field(default=(), kw_only=True)  # [T + 1, B] or `()`, as in `Rows`.

    @property
    def scored_reward(self) -> Array:
        """[T + 1, B]: the rewards that episodes' returns are made of."""
        return self.raw_reward if isinstance(self.raw_reward, np.ndarray) else self.reward

    @property
    def stepped(self) -> Array:
        """[T, B]: where the action was carried out, and led to the next row."""
        return ~self.is_first[1:]


@message
class UngrantedUnrolls(Unrolls):
    """Unrolls of simulators that could not wait for a grant. They earn the learner no training."""


@message
class Batch(Unrolls):
    """The unrolls that a learner gets. Treat its arrays as read-only."""

    valid: Array  # [T, B]: actions to train on; the policy's, carried out, and not too old.
    env_steps: int  # In all earlier batches of the run: the clock for schedules.


def slice_rows(rows: Rows, chosen: Array) -> Rows:
    """Return the rows for which `chosen` is true."""
    columns = dict(vars(rows))
    infos = columns.pop("infos")
    return Rows(**tree_get(columns, chosen), infos=infos and list(compress(infos, chosen)))


def join_unrolls(parts: Sequence[Unrolls]) -> Unrolls:
    """Put unrolls side by side."""
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part.raw_reward, np.ndarray) for part in parts):
        parts = [replace(part, raw_reward=part.scored_reward) for part in parts]
    return _map_streams(lambda axis, *columns: np.concatenate(columns, axis), *parts)


def slice_unrolls(unrolls: Unrolls, chosen: slice | Array) -> Unrolls:
    """Return some of the unrolls; for a slice, without a copy."""
    return _map_streams(lambda axis, column: column[:, chosen] if axis else column[chosen], unrolls)


def _map_streams(function: Callable[..., Array], *parts: Unrolls) -> Unrolls:
    def field(name: str) -> Any:
        axis = 0 if name in ("streams", "state") else 1
        return tree_map(lambda *cs: function(axis, *cs), *(vars(part)[name] for part in parts))

    return Unrolls(**{name: field(name) for name in vars(parts[0])})
