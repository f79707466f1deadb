"""What a guest and its head say on the first link of their trunk. See docs/formats.md."""

from typing import Any, Literal

from asyncrl.roles.messages import ARCHIVE, BATCHES, CHUNKS, CONTROL, ROUNDS, UNROLLS, WEIGHTS
from asyncrl.wire import Service, message
from asyncrl.wire.handshake import Protocol

PROTOCOL = Protocol("asyncrl cluster", 3)
SESSION = "visit"
"""A guest sends `Hello`, any `Want`s, `Prepared`, each `WorkerStats`, and at last `Goodbye`.

The first three get `Welcome`, `Code` and `Accepted`. The head may send `Goodbye` at any time.
"""

CALLED_BY: dict[str, tuple[Service, ...]] = {
    "replay": (ARCHIVE, CHUNKS),
    "inference": (WEIGHTS, UNROLLS, ROUNDS),
    "learner": (CONTROL, BATCHES),
}
"""The services that each role calls."""
GOODBYE = 2.0
"""Seconds for which one who has said `Goodbye` waits for the other."""


@message
class Allocation:
    """A guest's part of the run. No other guest of that `head` ever gets its `number`."""

    head: str
    number: int
    """That of its first worker."""
    workers: int
    first: int
    envs: int

    @property
    def indices(self) -> range:
        return range(self.first, self.first + self.envs)

    @property
    def numbers(self) -> range:
        return range(self.number, self.number + max(self.workers, 1))


@message
class Hello:
    """None leaves a count to the head. A guest that was here before asks for its `former` share."""

    name: str
    roles: list[str]
    cpus: int
    workers: int | None
    envs: int | None
    former: Allocation | None


@message
class Welcome:
    allocation: Allocation
    cluster: dict[str, Any]
    """The settings `timeout`, `slow_link` and `compress`."""
    kind: Literal["run", "pool"]
    brief: dict[str, Any]


@message
class Want:
    """A guest that allows code asks for a part that it can't find by name."""

    part: str


@message
class Code:
    pickled: bytes


@message
class Prepared:
    spaces: dict[str, Any] | None
    """Of its envs, if it has any."""


@message
class Accepted:
    """From now on, the guest may open other links."""


@message
class Goodbye:
    """After `paused`, the head is expected back."""

    how: Literal["done", "paused", "refused", "failed"]
    why: str = ""
