"""Start children in order, restart those that fail, and stop them in reverse."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NoReturn

import anyio
from anyio.abc import TaskGroup

from asyncrl.actors.specs import Actor, Budget, Child, Exit, Node, Restart
from asyncrl.concurrency import Bell, open_tasks

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]


class Escalation(Exception):
    """A child used up its budget, so its supervisor fails too. `last` is the final exit."""

    def __init__(self, last: Exit, failures: int) -> None:
        super().__init__(f"{last.name} failed {failures} times in a row")
        self.last = last


@dataclass(eq=False)
class _Slot:
    """A supervisor's state for one child, which lasts across its restarts."""

    child: Child
    actor: Actor
    scope: anyio.CancelScope | None = None  # Set while the child runs.
    starts: int = 0
    failures: int = 0
    proven: bool = False


class Supervisor:
    """Keeps `children` running. Its `run` can itself be a `Child`, which makes a tree.

    When a child fails, `one_for_one` restarts it alone, `one_for_all` all children, and
    `rest_for_one` it and those listed after it. An error whose type is in `fatal` is raised from
    `run` at once. `on_exit` hears of every child that ends unasked. Children that are
    `independent` of one another start and stop all at once, in no particular order.
    """

    def __init__(
        self,
        children: Iterable[Child] = (),
        *,
        strategy: Strategy = "one_for_one",
        fatal: tuple[type[Exception], ...] = (),
        on_exit: Callable[[Exit], None] = lambda exit: None,
        independent: bool = False,
    ) -> None:
        if strategy not in ("one_for_one", "one_for_all", "rest_for_one"):
            raise ValueError(f"'{strategy}' is not one_for_one, one_for_all or rest_for_one")
        self._strategy = strategy
        self._fatal = fatal
        self._on_exit = on_exit
        self._independent = independent
        self._slots: dict[str, _Slot] = {}
        self._due: dict[_Slot, float] = {}  # Who is to be started, and when.
        self._exits: deque[tuple[_Slot, Exception | None]] = deque()
        self._actor = Actor("supervisor")
        self._running = False
        self._changed = False
        self._bell = Bell()
        for child in children:
            self.add(child)

    def add(self, child: Child) -> None:
        """Add a child after the others, before `run` or during it."""
        if child.name in self._slots:
            raise ValueError(f"there already is a child named '{child.name}'")
        slot = self._slots[child.name] = _Slot(child, Actor(child.name))
        self._due[slot] = -math.inf
        self._wake()

    async def remove(self, name: str) -> None:
        """Stop the child `name`, wait for it to end, and forget it."""
        slot = self._slots.pop(name)
        self._due.pop(slot, None)
        await self._stop([slot])

    def tree(self) -> Node:
        """Return a picture of this supervisor and everything under it."""
        state = "running" if self._running else "stopped"
        return Node(self._actor.name, state, children=self._nodes())

    async def run(self, actor: Actor | None = None) -> NoReturn:
        """Supervise until cancelled, or until a failure escalates. No child outlives the call."""
        if actor is not None:
            self._actor = actor
            actor.below = self._nodes
        self._exits.clear()
        self._due = dict.fromkeys(self._slots.values(), -math.inf)
        for slot in self._due:
            slot.failures = 0
        self._running = True
        async with open_tasks() as tasks:
            try:
                await self._supervise(tasks)
            finally:
                self._due.clear()
                with anyio.CancelScope(shield=True):
                    await self._stop(list(self._slots.values()))
                self._running = False
        raise AssertionError("unreachable")

    async def _supervise(self, tasks: TaskGroup) -> NoReturn:
        while True:
            self._changed = False
            while self._exits:
                await self._handle_exit(*self._exits.popleft())
            wake = self._start_due(tasks)
            awaited = not (self._actor.has_started or self._due)
            if awaited and not any(map(self._is_starting, self._slots.values())):
                self._actor.started()
            with anyio.CancelScope(deadline=wake):
                await self._bell.until(lambda: self._changed)

    def _start_due(self, tasks: TaskGroup) -> float:
        """Start those whose time has come, up to one that is awaited. Return the next such time."""
        now, wake = anyio.current_time(), math.inf
        for slot in list(self._due if self._independent else self._slots.values()):
            if self._due.get(slot, math.inf) <= now:
                del self._due[slot]
                slot.actor = Actor(slot.child.name, slot.starts, notify=self._wake)
                slot.starts += 1
                # The shield leaves it to `_stop` to choose the order in which children end.
                slot.scope = anyio.CancelScope(shield=True)
                tasks.start_soon(self._run_child, slot, slot.scope, name=slot.child.name)
            wake = min(wake, self._due.get(slot, math.inf))
            if not self._independent and self._is_starting(slot):
                break
        return wake

    def _is_starting(self, slot: _Slot) -> bool:
        if slot.scope:  # trio runs new tasks in any order, so even a plain start is awaited.
            return not slot.actor.has_started
        return slot.child.signals_start and slot in self._due

    async def _run_child(self, slot: _Slot, scope: anyio.CancelScope) -> None:
        error = None
        if not slot.child.signals_start:
            slot.actor.started()
        try:
            with scope:
                await slot.child.run(slot.actor)
        except Exception as raised:
            error = raised
        finally:
            slot.scope = None
            self._wake()
        if slot.actor.has_progressed:
            slot.failures, slot.proven = 0, True
            self._actor.progressed()
        if not scope.cancel_called:
            self._exits.append((slot, error))
        elif error is not None:
            self._on_exit(Exit(slot.child.name, slot.actor.incarnation, error, None))

    async def _handle_exit(self, slot: _Slot, error: Exception | None) -> None:
        """Report a child's exit, and then restart it, let it go, or escalate."""
        child = slot.child
        wanted = self._slots.get(child.name) is slot and (
            child.restart == "permanent" or (child.restart == "transient" and error is not None)
        )
        is_waiting = isinstance(error, Restart) and error.delay > 0
        if wanted and not is_waiting:
            slot.failures += 1
        fatal = isinstance(error, self._fatal)
        exhausted = wanted and slot.failures > child.budget.restarts
        delay = _delay(child.budget, slot, error) if wanted and not (fatal or exhausted) else None
        exit = Exit(child.name, slot.actor.incarnation, error, delay)
        self._on_exit(exit)
        if error is not None and fatal:
            raise error
        if exhausted:
            raise Escalation(exit, slot.failures) from error
        if delay is not None:
            await self._schedule_restart(slot, anyio.current_time() + delay)

    async def _schedule_restart(self, failed: _Slot, when: float) -> None:
        if self._strategy == "one_for_one":
            self._due[failed] = when
            return
        slots = list(self._slots.values())
        group = slots if self._strategy == "one_for_all" else slots[slots.index(failed) :]
        again = {s for s in group if s.scope and s.child.restart != "temporary"}
        again |= {failed, *self._due}
        await self._stop(group)
        # One time for all that wait, in the children's order, keeps the starts in that order.
        when = max([when, *self._due.values()])
        again |= set(self._due)
        self._due = {slot: when for slot in self._slots.values() if slot in again}

    async def _stop(self, slots: list[_Slot]) -> None:
        if self._independent:
            for slot in slots:
                if slot.scope:
                    slot.scope.cancel()
        for slot in reversed(slots):
            await self._stop_one(slot)

    async def _stop_one(self, slot: _Slot) -> None:
        if slot.scope:
            slot.scope.cancel()
            await self._bell.until(lambda: slot.scope is None)

    def _wake(self) -> None:
        self._changed = True
        self._bell.ring()

    def _nodes(self) -> tuple[Node, ...]:
        return tuple(self._node(slot) for slot in self._slots.values())

    def _node(self, slot: _Slot) -> Node:
        name, actor, restarts = slot.child.name, slot.actor, max(slot.starts - 1, 0)
        if slot.scope:
            state = "running" if actor.has_started else "starting"
            return Node(name, state, restarts, actor.detail, actor.below())
        return Node(name, "waiting" if slot in self._due else "stopped", restarts)


def _delay(budget: Budget, slot: _Slot, error: Exception | None) -> float:
    asked = error.delay if isinstance(error, Restart) else 0.0
    return max(asked, budget.delay(slot.failures, proven=slot.proven))
