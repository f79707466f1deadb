"""What a supervisor is told about its children, and what it tells about them."""

import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

USUAL_RESTARTS = 10


class Restart(Exception):
    """Raised by a child that wants to be started afresh, no sooner than `delay` seconds on.

    With a delay, the child is waiting for something, and spends none of its budget.
    """

    def __init__(self, reason: str = "", *, delay: float = 0.0) -> None:
        super().__init__(reason)
        self.delay = float(delay)


@dataclass(frozen=True)
class Budget:
    """How long a supervisor bears with a child that fails again and again.

    Only failures in a row count: `Actor.progressed` clears the slate. The first restart is
    immediate; the next waits `backoff` seconds, doubling up to `max_backoff`. A child that has
    never made progress, and is not known to be `proven`, is probably just broken. So its wait
    doesn't double; or with infinite `restarts`, only after the usual number.
    """

    restarts: float = USUAL_RESTARTS
    backoff: float = 0.05
    max_backoff: float = 30.0
    proven: bool = False

    def delay(self, failures: int, *, proven: bool) -> float:
        """Return the wait that follows the `failures`-th failure in a row."""
        if failures <= 1:
            return 0.0
        doublings = 0
        if proven or self.proven:
            doublings = failures - 2
        elif math.isinf(self.restarts):
            doublings = max(failures - USUAL_RESTARTS, 0)
        return min(self.backoff * 2.0 ** min(doublings, 64), self.max_backoff)


@dataclass(frozen=True)
class Node:
    """A picture of one actor and those below it. `str` draws the tree."""

    name: str
    state: str
    restarts: int = 0
    detail: str = ""
    children: tuple["Node", ...] = ()

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        restarts = f"restarts: {self.restarts}" if self.restarts else ""
        yield f"{self.name} ({', '.join(filter(None, (self.state, self.detail, restarts)))})"
        for child in self.children:
            branch, trunk = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            for number, line in enumerate(child._lines()):
                yield (trunk if number else branch) + line


@dataclass
class Actor:
    """One incarnation of a child: its handle for speaking to its supervisor."""

    name: str
    incarnation: int = 0
    """How many times this child was started before."""
    detail: str = ""
    """Shown beside the name in the tree."""
    below: Callable[[], tuple[Node, ...]] = tuple
    """Gives the nodes under this one in the tree."""
    has_started: bool = False
    has_progressed: bool = False
    notify: Callable[[], None] = field(default=lambda: None, repr=False)

    def started(self) -> None:
        """Let the next child start. Needed only with `Child.signals_start`."""
        self.has_started = True
        self.notify()

    def progressed(self) -> None:
        """Say that real work got done, so that earlier failures no longer count."""
        if not self.has_progressed:
            self.has_progressed = True
            self.notify()


@dataclass(frozen=True)
class Child:
    """How to run a child, and when to run it again.

    A `permanent` child is restarted however it ends, a `transient` one only if it raised, and a
    `temporary` one never. With `signals_start`, later children wait for its `Actor.started`.
    """

    name: str
    run: Callable[[Actor], Awaitable[object]]
    restart: Literal["permanent", "transient", "temporary"] = "permanent"
    budget: Budget = Budget()
    signals_start: bool = False

    def __post_init__(self) -> None:
        if self.restart not in ("permanent", "transient", "temporary"):
            raise ValueError(f"'{self.restart}' is not permanent, transient or temporary")


@dataclass(frozen=True)
class Exit:
    """A report that a child ended without being told to, with `error` or by returning."""

    name: str
    incarnation: int
    error: Exception | None
    delay: float | None
    """Seconds until it starts again; None if it won't."""
