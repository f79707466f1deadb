"""What a guest and its head say on the first link of their trunk. See docs/formats.md."""

from typing import Any, Literal

from asyncrl.wire import message
from asyncrl.wire.handshake import Protocol

PROTOCOL = Protocol("asyncrl cluster", 2)
VISIT = "visit"
"""A guest sends `Knock`, any `Want`s, `Prepared`, each `Tally`, and at last `Farewell`.

The first three get `Welcome`, `Code` and `Accepted`. The head may send `Farewell` at any time.
"""

ROLES = ("replay", "inference", "learner")
"""Those that a guest may take over."""
GOODBYE = 2.0
"""Seconds for which one who has said `Farewell` waits for the other."""


@message
class Share:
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
class Knock:
    """None leaves a count to the head. A guest that was here before asks for its `former` share."""

    name: str
    roles: list[str]
    cpus: int
    workers: int | None
    envs: int | None
    former: Share | None


@message
class Welcome:
    share: Share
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
class Farewell:
    """After `paused`, the head is expected back."""

    how: Literal["done", "paused", "refused", "failed"]
    why: str = ""
