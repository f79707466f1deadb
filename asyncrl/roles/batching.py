"""Gather the rows that wait for an action into batches, and call the policy on them.

The inference server, its confirmation rounds and `serve` all act through a `Batcher`. Each of them
keeps the rows and the policy's memory itself, and decides which waiting rows may be acted for.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

import anyio
import numpy as np

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import Decision, Policy, Rows
from asyncrl.data.protocols import check_decision
from asyncrl.data.spaces import Space
from asyncrl.data.trees import Array, Tree


@dataclass(frozen=True)
class Batching:
    """The settings of `inference`. By default, all rows that wait are acted for at once."""

    batch: int = -1
    """The most rows in one call of the policy, or -1 for no limit."""
    max_wait: float = 0.0
    """The seconds that a row may wait for its batch to fill."""
    threads: int = 0
    """How many calls may run at once, each in a thread. With 0, they run in the event loop."""


class Batcher:
    """Tracks which slots have a row that waits, and calls the policy on batches of those rows.

    A slot is a stream's index in its owner's arrays, and has at most one row that waits.
    `get_rows(slots)` returns those rows and the memory to act on them with. It may be called in a
    thread, so it must change nothing. `on_decision(slots, decision)` gets the policy's answer, in
    the event loop, once those slots have stopped waiting.
    """

    def __init__(
        self,
        policy: Policy,
        action_space: Space,
        batching: Batching,
        *,
        slots: int,
        explore: bool,
        get_rows: Callable[[Array], tuple[Rows, Tree]],
        on_decision: Callable[[Array, Decision], None],
    ) -> None:
        self.waiting = np.zeros(slots, bool)
        """Whether each slot has a row that waits. To withdraw a row, set its entry to False."""
        self.can_act_now = False
        """Whether `act_now` may be used: the settings are the defaults, and the policy has been
        seen not to be async."""
        self._policy = policy
        self._action_space = action_space
        self._batching = batching
        self.explore = explore
        self._get_rows = get_rows
        self._on_decision = on_decision
        self._has_default_settings = batching == Batching()
        self._arrival_times = np.zeros(slots)
        self._next_weights: Mapping[str, Array] | None = None
        self._has_checked_decision = False

    def grow(self, slots: int) -> None:
        """Make room for `slots` in all."""
        padding = (0, slots - len(self.waiting))
        self.waiting = np.pad(self.waiting, padding)
        self._arrival_times = np.pad(self._arrival_times, padding)

    def add(self, slots: Array | int) -> None:
        """Note that a row has begun to wait in each of `slots`."""
        self.waiting[slots] = True
        if not self._has_default_settings:  # By default no row is left for a later batch.
            self._arrival_times[slots] = monotonic()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Have the policy take up `weights` before its next batch, and never during one."""
        self._next_weights = weights

    async def wait_to_fill(self, ready: Callable[[], Array], streams: int, bell: Bell) -> None:
        """Wait for a full batch, until the row that has waited longest has waited `max_wait`.

        `ready()` returns the slots that may be acted for, of which there must be one at first.
        `bell` rings when they change. A batch with a row of each of the `streams` is full too.
        """
        size = streams if self._batching.batch < 0 else min(self._batching.batch, streams)
        waited = monotonic() - self._arrival_times[ready()].min()
        with anyio.move_on_after(self._batching.max_wait - waited):
            await bell.until(lambda: len(ready()) >= size)

    async def act(self, ready: Array) -> None:
        """Act for one batch of the `ready` slots in each thread. Any others go on waiting."""
        if self.can_act_now:
            self.act_now(ready)
            return
        self._take_up_weights()
        async with open_tasks() as tasks:
            for slots in self._choose_batches(ready):
                tasks.start_soon(self._act_for, slots)

    def act_now(self, ready: Array) -> None:
        """Act for all of the `ready` slots without going through the event loop.

        This is the fast path of `act`, and is allowed only if `can_act_now`.
        """
        decision = self.decide(*self._get_rows(ready))
        self.waiting[ready] = False
        self._on_decision(ready, decision)

    def decide(self, rows: Rows, memory: Tree) -> Any:
        """Return the policy's decision for rows that have not waited here, if `can_act_now`."""
        self._take_up_weights()
        return self._policy.act(rows, memory, self.explore)

    def _take_up_weights(self) -> None:
        if self._next_weights is not None:
            self._policy.set_weights(self._next_weights)
            self._next_weights = None

    def _choose_batches(self, ready: Array) -> list[Array]:
        """Return at most one batch for each thread, of the rows that have waited longest."""
        threads = max(self._batching.threads, 1)
        oldest_first = ready[np.argsort(self._arrival_times[ready], kind="stable")]
        size = self._batching.batch
        if size < 0:
            size = math.ceil(len(ready) / threads)
        starts = range(0, len(ready), size)[:threads]
        return [np.sort(oldest_first[start : start + size]) for start in starts]

    async def _act_for(self, slots: Array) -> None:
        if self._batching.threads:
            decision = await anyio.to_thread.run_sync(self._call_policy, slots)
        else:
            decision = self._call_policy(slots)
        is_async = inspect.isawaitable(decision)
        if is_async:
            decision = await decision
        if not self._has_checked_decision:
            # The first decision shows whether the policy understood, and sets the actions' dtypes.
            decision = check_decision(decision, self._action_space, len(slots))
            self._has_checked_decision = True
        self.waiting[slots] = False
        self._on_decision(slots, decision)
        self.can_act_now = self._has_default_settings and not is_async

    def _call_policy(self, slots: Array) -> Any:
        """Return whatever the user's `act` does: a decision, an awaitable, or a mistake."""
        rows, memory = self._get_rows(slots)
        return self._policy.act(rows, memory, self.explore)
