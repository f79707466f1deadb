"""Check what a guest sends before a role that all share gets it. A fault ends only that visit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import ValidationError

from asyncrl.algorithms.settings import Section
from asyncrl.cluster.protocol import Allocation
from asyncrl.cluster.proxy import no_gap
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.spaces import Space, Spaces, assemble, empty_column, leaves
from asyncrl.data.trees import Tree, tree_leaves, tree_map
from asyncrl.errors import UsageError
from asyncrl.roles.messages import Described, Played, RegisterEnvs, WorkerStats
from asyncrl.stats.faults import Fault
from asyncrl.stats.utilisation import Sums
from asyncrl.wire import Service, WireError


@dataclass(frozen=True)
class Access:
    """The services that a guest may call, each with the classes of message that it may send."""

    services: Mapping[Service, tuple[type, ...]] = field(default_factory=dict)
    spaces: Spaces | None = None
    """If it has envs, theirs. It may then speak for its own streams only."""
    unroll: int = 0
    weights_gap: Callable[[int], float] = no_gap

    def validate(self, allocation: Allocation, service: Service, message: Any) -> None:
        kind = type(message).__name__
        if not isinstance(message, self.services[service]):
            raise WireError(f"it sent a {kind} to '{service}'")
        if self.spaces is not None and not self._is_own(allocation, message):
            raise WireError(f"its {kind} is not about the envs that it has")
        if self.spaces is not None and not self._is_whole(message):
            raise WireError(f"its {kind} does not have the run's types and shapes")

    def _is_own(self, allocation: Allocation, message: Any) -> bool:
        own = allocation.indices
        if isinstance(message, Described):
            return restore_spaces(message.spaces) == self.spaces and message.stop <= own.stop
        if isinstance(message, RegisterEnvs):
            return message.first == own.start
        if not hasattr(message, "streams"):
            return not hasattr(message, "index") or message.index in allocation.numbers
        streams = np.asarray(message.streams)
        is_list = streams.dtype.kind == "i" and streams.ndim == 1 and len(streams) > 0
        return bool(is_list and own.start <= streams.min() and streams.max() < own.stop)

    def _is_whole(self, message: Any) -> bool:
        if isinstance(message, Played):
            both = message.returns, message.crashed
            return all(type(own) is list and {*map(type, own)} <= {float} for own in both)
        if not isinstance(message, Rows | Unrolls | Digest):
            return True
        if not isinstance(message.streams, np.ndarray):
            return False
        if isinstance(message, Digest):
            return isinstance(message.steps, int) and isinstance(message.results, list)
        count, (row, choice) = len(message.streams), self._layouts
        if isinstance(message, Rows):
            return _fits(message, row, count) and _begins_with(message.raw_reward, count)
        return (
            _fits(message, row, self.unroll + 1, count)
            and _fits(message, choice, self.unroll, count)
            and _begins_with(message.raw_reward, self.unroll + 1, count)
            and isinstance(message.extras, dict)
            and _begins_with(message.extras, self.unroll, count)
            and _begins_with(message.state, count)
        )

    @cached_property
    def _layouts(self) -> tuple[dict[str, Tree], dict[str, Tree]]:
        """One value of each column of a row, and of what is chosen for it."""
        assert self.spaces is not None
        flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.zeros((), bool))
        row = {"observation": _blank(self.spaces.observation), "reward": np.zeros(()), **flags}
        return row, {"action": _blank(self.spaces.action), "version": np.zeros((), int)}


class _Statistics(Section, allow_inf_nan=True):
    base_steps: int
    parts: dict[str, int]
    groups: dict[str, dict[str, tuple[int, int, float, float, float, dict[float, int]]]]


class _WorkerStats(Section, allow_inf_nan=True, extra="ignore"):
    step_calls: int
    episodes: list[tuple[float, int]]
    counts: dict[str, int]
    faults: list[tuple[str, str, str | None, str | None, bool]]
    logs: list[dict[str, float]]
    agent_returns: list[list[float]]
    statistics: _Statistics | None
    utilisation: Sums
    envs_down: int


def validate_stats(stats: WorkerStats) -> WorkerStats:
    """Return a copy whose values have the types that they should."""
    faults = [tuple(vars(fault).values()) for fault in stats.faults]
    try:
        values = _WorkerStats(**vars(stats) | {"faults": faults}).model_dump()
    except ValidationError:
        raise WireError("its WorkerStats has a value of the wrong type") from None
    values["faults"] = [Fault(*fields) for fields in values["faults"]]
    return replace(stats, **values, evaluation=False, mistake=None)


def restore_spaces(spaces: Any) -> Spaces:
    try:
        return Spaces.restore(spaces)
    except UsageError as error:  # Which would be taken for a fault of the head's own.
        raise WireError(str(error)) from error


def _blank(space: Space) -> Tree:
    return assemble(space, (empty_column(leaf) for _, leaf in leaves(space)))


def _fits(message: Any, layout: dict[str, Tree], *shape: int) -> bool:
    def describe(column: Any) -> object:
        return isinstance(column, np.ndarray) and [column.dtype, column.shape]

    expected = tree_map(lambda blank: [blank.dtype, shape + blank.shape], layout)
    return bool(tree_map(describe, {name: getattr(message, name) for name in layout}) == expected)


def _begins_with(columns: Tree, *shape: int) -> bool:
    each = (column for _, column in tree_leaves(columns))
    return all(isinstance(x, np.ndarray) and x.shape[: len(shape)] == shape for x in each)
