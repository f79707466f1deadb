"""A worker's end of `ACTIONS`: it sends the envs' rows, and steps them with the answers."""

from collections.abc import Callable
from time import monotonic

import anyio
import numpy as np

from asyncrl.concurrency import open_tasks
from asyncrl.data import Decision, Rows
from asyncrl.data.trees import Array, Tree, tree_get
from asyncrl.envs.group import EnvGroup, EnvHandle
from asyncrl.roles.messages import Described, DirectLoop, FromWorker, Reset, StreamsDown, ToWorker
from asyncrl.stats.utilisation import ENVS_BUSY
from asyncrl.wire import Link, Outbox

_DIRECT_SECONDS = 0.004  # After so long, a direct loop lets the other tasks of its process run.


class InferenceClient:
    """Connects a worker's envs to whoever acts. Each that is up has a row or an action under way.

    The worker says when each env has `started`, has `stopped` or is `delayed`, and hears through
    `on_step` whenever steps have ended. With `in_halves`, a large batch of actions is stepped in
    two parts, so that the policy can act on the first while the second steps. Where
    `find_direct_loop` gives one, the server is in this process, and most moves need no message.

    All sets here are of slots, which are the envs' indices in this worker.
    """

    def __init__(
        self,
        group: EnvGroup,
        on_step: Callable[[], None],
        *,
        find_direct_loop: Callable[[], DirectLoop | None],
        in_halves: bool,
    ) -> None:
        self._find_direct_loop = find_direct_loop
        self._group = group
        self._on_step = on_step
        self._first_stream = group.spec.indices.start
        self._slots = len(group.spec.indices)
        self._all = np.arange(self._slots)
        self._in_halves = in_halves and not group.spec.recipe.is_vector
        self._up: set[int] = set()
        self._starting = set(range(self._slots))
        self._unsent: set[int] = set()  # Each has a row that has yet to be sent.
        self._down_unreported: set[int] = set()
        # Their next rows are marked as first, since the server on a new link knows no earlier ones.
        self._new_to_server: set[int] = set()
        self._reset_after_step: set[int] = set()  # They were told to reset in the middle of a step.
        self._outbox: Outbox[FromWorker] = Outbox()
        self._link_scope = anyio.CancelScope()

    async def run(self, link: Link[FromWorker, ToWorker]) -> None:
        """Send rows over `link` and carry out the answers, until it breaks or must be replaced."""
        group = self._group
        self._begin_link()
        half = (self._slots + 1) // 2
        async with open_tasks() as tasks:
            self._link_scope = tasks.cancel_scope
            tasks.start_soon(self._outbox.deliver, link)
            tasks.start_soon(self._send_unprompted)
            while not tasks.cancel_scope.cancel_called:
                message = await link.receive()
                slots = message.streams - self._first_stream
                if isinstance(message, Reset):
                    self._outbox.post(message)  # The echo tells which rows come after the reset.
                    group.columns.is_scored[slots] = message.scored
                    self._reset(set(slots.tolist()) & self._up)
                    continue
                if message.events:
                    group.take_events(slots, message.events)
                if self._in_halves and len(slots) > half and not group.overlaps:
                    for part in (slice(half), slice(half, None)):
                        self._step(slots[part], tree_get(message.action, part))
                else:
                    self._step(slots, message.action, self._find_direct_loop())

    def started(self, handle: EnvHandle) -> None:
        """Note that an env has been built and reset, so that its first row is sent."""
        self._starting.difference_update(handle.slots)
        self._up.update(handle.slots)
        self._unsent.update(handle.slots)
        self._group.bell.ring()

    def stopped(self, handle: EnvHandle) -> None:
        """Note that an env has failed or is closing, so that nothing more is done for it."""
        for slots in (self._up, self._unsent, self._reset_after_step):
            slots.difference_update(handle.slots)

    def delayed(self, handle: EnvHandle) -> None:
        """Note that an env won't be rebuilt at once, so that nobody waits for it."""
        if handle.slots.start in self._starting:
            self._starting.difference_update(handle.slots)
            self._down_unreported.update(handle.slots)
            self._group.bell.ring()

    def _begin_link(self) -> None:
        """Forget the last server, and prepare to tell the new one the state of every env."""
        group = self._group
        group.forget_actions()
        group.columns.is_scored[:] = True  # The last server may have gone during a round.
        self._outbox = Outbox()
        self._new_to_server = set(self._up)
        self._unsent = self._up - group.busy
        self._down_unreported = set(range(self._slots)) - self._up - self._starting

    def _step(self, slots: Array, action: Tree, direct_loop: DirectLoop | None = None) -> None:
        if len(self._up) < self._slots and not self._up.issuperset(slots.tolist()):
            return  # The worker is stopping, and has closed envs whose actions were on their way.
        deadline = monotonic() + _DIRECT_SECONDS
        rows = self._move(slots, action)
        # After a move of all the envs, no other message of this worker is on its way.
        if rows and direct_loop and len(slots) == len(rows.streams) == self._slots:
            rows = direct_loop(rows, self._move_all, deadline)
        if rows:
            self._outbox.post(rows)

    def _move(self, slots: Array, action: Tree) -> Rows | None:
        """Step the envs, and return the rows that are ready to be sent."""
        group = self._group
        began = monotonic()
        group.step(slots, action)
        rows = self._take_rows()
        if not group.overlaps:
            group.utilisation.add_work(ENVS_BUSY, began)
        return rows

    def _move_all(self, decision: Decision) -> Rows | None:
        if decision.events:
            self._group.take_events(self._all, decision.events)
        return self._move(self._all, decision.action)

    def _reset(self, slots: set[int]) -> None:
        self._unsent -= slots
        if self._group.overlaps:
            self._reset_after_step |= slots & self._group.busy
            slots = slots - self._group.busy
        if slots:
            self._group.restart_episodes(np.array(sorted(slots)))
            self._collect()

    def _collect(self) -> None:
        """Send the rows of the steps that have ended."""
        if rows := self._take_rows():
            self._outbox.post(rows)

    def _take_rows(self) -> Rows | None:
        """Return the rows of the steps that have ended, and note the envs that failed instead."""
        if not self._group.stepped:
            return None
        slots, failed = self._group.collect()
        self._on_step()
        for handle in failed:
            self.stopped(handle)
            self._starting.update(handle.slots)
            if len(handle.slots) > 1 and not self._group.spec.keeps_pace:
                self._link_scope.cancel()  # Actions for its other sub-envs may be on their way.
        if self._reset_after_step:
            slots = self._do_deferred_resets(slots)
        if failed and not self._group.overlaps:
            self._unsent.update(slots.tolist())  # They wait for the failed ones to start again.
            return None
        return self._rows(slots) if len(slots) else None

    def _do_deferred_resets(self, stepped: Array) -> Array:
        """Reset the envs that were told to while they stepped. Return the rest of `stepped`."""
        due = self._reset_after_step.intersection(stepped.tolist())
        if not due:
            return stepped
        self._reset_after_step -= due
        self._group.restart_episodes(np.array(sorted(due)))
        rest: Array = stepped[~np.isin(stepped, list(due))]
        return rest

    async def _send_unprompted(self) -> None:
        """Send all that is no direct answer: the spaces, first rows, late rows and streams down."""
        group = self._group
        await self._describe_envs()
        while True:
            await group.bell.until(lambda: group.stepped or self._has_backlog_to_send())
            self._collect()
            if not self._has_backlog_to_send():
                continue
            self._report_down(self._down_unreported - self._up - self._starting)
            if self._unsent:
                slots = np.array(sorted(self._unsent))
                self._unsent = set()
                self._outbox.post(self._rows(slots))

    async def _describe_envs(self) -> None:
        """Send the spaces, once an env has been built.

        Until then, report the envs that are down: other workers' may work, and must not wait.
        """
        group = self._group
        while group.spaces is None:
            await group.bell.until(
                lambda: group.spaces or (self._down_unreported and not self._starting)
            )
            if group.spaces is None:
                self._report_down(self._down_unreported)
        self._outbox.post(
            Described(
                group.spaces.describe(), overlaps=group.overlaps, stop=group.spec.indices.stop
            )
        )

    def _has_backlog_to_send(self) -> bool:
        if not (self._unsent or self._down_unreported):
            return False
        # Envs that step one after another wait for one that is about to start, to stay together.
        return self._group.overlaps or not self._starting

    def _report_down(self, slots: set[int]) -> None:
        """Tell the server that `slots` are down, which leaves none unreported."""
        self._down_unreported = set()
        if slots:
            self._outbox.post(StreamsDown([self._first_stream + slot for slot in slots]))

    def _rows(self, slots: Array) -> Rows:
        rows = self._group.columns.rows(slots)
        if self._new_to_server:
            rows.is_first[np.isin(slots, list(self._new_to_server))] = True
            self._new_to_server.difference_update(slots.tolist())
        return rows
