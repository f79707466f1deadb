"""Check what a guest sends, before it reaches a role that all guests share.

A bad message that got through would crash that role. Here it raises `WireError`, which ends only
the session of the guest that sent it. The checks are of types, shapes and ownership, not values.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import ValidationError

from asyncrl.algorithms.settings import Section
from asyncrl.cluster.protocol import Allocation
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.spaces import Space, Spaces, assemble, empty_column, leaves
from asyncrl.data.trees import Tree, tree_leaves, tree_map
from asyncrl.errors import UsageError
from asyncrl.roles.messages import Described, Played, RegisterEnvs, WorkerStats
from asyncrl.rollouts.pool_member import Joined
from asyncrl.stats.faults import Fault
from asyncrl.stats.utilisation import Sums
from asyncrl.wire import WireError


class EnvMessageValidator:
    """Checks the messages of a guest that has envs. `unroll` is the length of the run's unrolls."""

    def __init__(self, allocation: Allocation, spaces: Spaces, *, unroll: int) -> None:
        self._allocation = allocation
        self._spaces = spaces
        self._unroll = unroll

    def validate(self, message: object) -> None:
        """Raise `WireError` unless `message` is about the guest's own envs, and is well formed."""
        if not self._is_about_own_envs(message):
            raise WireError(f"its {type(message).__name__} is not about the envs that it has")
        if not self._is_well_formed(message):
            kind = type(message).__name__
            raise WireError(f"its {kind} does not have the run's types and shapes")

    def _is_about_own_envs(self, message: object) -> bool:
        own = self._allocation.env_indices
        if isinstance(message, Described):
            return restore_spaces(message.spaces) == self._spaces and message.stop <= own.stop
        if isinstance(message, RegisterEnvs):
            return message.first == own.start
        if hasattr(message, "streams"):
            streams = np.asarray(message.streams)
            if streams.dtype.kind != "i" or streams.ndim != 1 or len(streams) == 0:
                return False
            return bool(own.start <= streams.min() and streams.max() < own.stop)
        if isinstance(message, Joined):  # A pool's sampler names itself by its worker's number.
            return message.index in self._allocation.worker_numbers
        return True

    def _is_well_formed(self, message: object) -> bool:
        if isinstance(message, Played):
            return _is_list_of_floats(message.returns) and _is_list_of_floats(message.crashed)
        if not isinstance(message, Rows | Unrolls | Digest):
            return True
        if not isinstance(message.streams, np.ndarray):
            return False
        if isinstance(message, Digest):
            return isinstance(message.steps, int) and isinstance(message.results, list)
        count = len(message.streams)
        if isinstance(message, Rows):
            has_rows = _has_columns(message, self._row_layout, count)
            return has_rows and _shapes_begin_with(message.raw_reward, count)
        # An unroll has one more row than it has actions.
        return (
            _has_columns(message, self._row_layout, self._unroll + 1, count)
            and _has_columns(message, self._action_layout, self._unroll, count)
            and _shapes_begin_with(message.raw_reward, self._unroll + 1, count)
            and isinstance(message.extras, dict)
            and _shapes_begin_with(message.extras, self._unroll, count)
            and _shapes_begin_with(message.state, count)
        )

    @cached_property
    def _row_layout(self) -> dict[str, Tree]:
        """A blank value for each column of a row, which gives that column's dtype and shape."""
        flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.zeros((), bool))
        return {"observation": _blank(self._spaces.observation), "reward": np.zeros(()), **flags}

    @cached_property
    def _action_layout(self) -> dict[str, Tree]:
        """The same, for the columns that the policy adds to a row."""
        return {"action": _blank(self._spaces.action), "version": np.zeros((), int)}


class _StatisticsSchema(Section, allow_inf_nan=True):
    """The types within `WorkerStats.statistics`."""

    base_steps: int
    parts: dict[str, int]
    groups: dict[str, dict[str, tuple[int, int, float, float, float, dict[float, int]]]]


class _WorkerStatsSchema(Section, allow_inf_nan=True, extra="ignore"):
    """The types of the fields of `WorkerStats` that are taken from a guest."""

    step_calls: int
    episodes: list[tuple[float, int]]
    counts: dict[str, int]
    faults: list[tuple[str, str, str | None, str | None, bool]]
    logs: list[dict[str, float]]
    agent_returns: list[list[float]]
    statistics: _StatisticsSchema | None
    utilisation: Sums
    envs_down: int


def validate_stats(stats: WorkerStats) -> WorkerStats:
    """Return a copy of a guest's stats whose values have the right types, or raise `WireError`.

    A guest can't pass its episodes off as an evaluation's, or name a mistake in the env.
    """
    faults = [tuple(vars(fault).values()) for fault in stats.faults]
    try:
        values = _WorkerStatsSchema(**vars(stats) | {"faults": faults}).model_dump()
    except ValidationError:
        raise WireError("its WorkerStats has a value of the wrong type") from None
    values["faults"] = [Fault(*fields) for fields in values["faults"]]
    return replace(stats, **values, evaluation=False, mistake=None)


def restore_spaces(description: Any) -> Spaces:
    """Return the spaces that a guest has described, or raise `WireError`."""
    try:
        return Spaces.restore(description)
    except UsageError as error:  # That would be taken for the head's own fault, and fail the job.
        raise WireError(str(error)) from error


def _blank(space: Space) -> Tree:
    return assemble(space, (empty_column(leaf) for _, leaf in leaves(space)))


def _is_list_of_floats(values: object) -> bool:
    return type(values) is list and all(type(value) is float for value in values)


def _has_columns(message: Rows | Unrolls, layout: dict[str, Tree], *leading: int) -> bool:
    """Say whether `message` has the columns of `layout`, each with these `leading` dimensions."""

    def dtype_and_shape(column: object) -> object:
        return isinstance(column, np.ndarray) and [column.dtype, column.shape]

    expected = tree_map(lambda blank: [blank.dtype, leading + blank.shape], layout)
    columns = {name: getattr(message, name) for name in layout}
    return bool(tree_map(dtype_and_shape, columns) == expected)


def _shapes_begin_with(columns: Tree, *leading: int) -> bool:
    return all(
        isinstance(column, np.ndarray) and column.shape[: len(leading)] == leading
        for _, column in tree_leaves(columns)
    )
