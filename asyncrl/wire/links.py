"""A link is a two-way, ordered stream of messages in which a slow reader slows the writer."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Self

import anyio.lowlevel
from typing_extensions import TypeVar

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.wire.codec import WireError

Sent = TypeVar("Sent", contravariant=True, default=Any)
Received = TypeVar("Received", covariant=True, default=Any)
Expected = TypeVar("Expected")

WINDOW = 16
"""How many messages a sender may be ahead of its receiver."""

_REFUND_SIZE = WINDOW // 2
"""Credits go back this many at a time, so that most messages cost no reply."""


class LinkBroken(Exception):
    """The peer closed the link, died, or sent something invalid."""


class LinkClosed(Exception):
    """This end was closed by its own user."""


class Link(ABC, Generic[Sent, Received]):
    """One end of a link. Any number of tasks may use it at once.

    A message belongs to the link once sent: change neither it nor what you receive, since
    within a process both are the same object. Cancelling a call never damages the link.
    """

    copies: bool
    """Whether the peer gets a copy of each message, rather than the object itself."""

    def __init__(self) -> None:
        self._inbox: deque[Received] = deque()
        self._credits = WINDOW
        self._taken = 0
        self._closed = False
        self._broken: str | None = None
        self._bell = Bell()

    async def send(self, message: Sent) -> None:
        """Send `message`, waiting while the peer has `WINDOW` of them unread."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self._bell.until(lambda: self._credits or not self.is_open)
        self._check_open()
        await self._transmit(message)

    async def receive(self) -> Received:
        """Return the next message. All that the peer sent comes out before `LinkBroken`."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self._bell.until(lambda: self._inbox or not self.is_open)
        if not self._inbox:
            self._check_open()
        self._taken += 1
        if self._taken == _REFUND_SIZE:
            self._taken = 0
            self._refund()
        return self._inbox.popleft()

    async def expect(self, kind: type[Expected]) -> Expected:
        """Return the next message, where the protocol allows only one kind."""
        message = await self.receive()
        if not isinstance(message, kind):
            raise WireError(f"expected {kind.__name__}, but got {type(message).__name__}")
        return message

    @abstractmethod
    def offer(self, message: Sent) -> bool:
        """Send `message` if that can begin with no wait at all, and say whether it did."""

    def close(self) -> None:
        """Close this end. The peer still receives every message whose `send` had returned."""
        if not self._closed:
            self._closed = True
            self._inbox.clear()
            self._hang_up()
            self._bell.ring()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        """False once this end is closed, or knows that the link has broken."""
        return not self._closed and self._broken is None

    def _check_open(self) -> None:
        if self._closed:
            raise LinkClosed
        if self._broken is not None:
            raise LinkBroken(self._broken)

    def _on_message(self, message: Any) -> None:
        self._inbox.append(message)
        self._bell.ring()

    def _on_refund(self) -> None:
        self._credits += _REFUND_SIZE
        self._bell.ring()

    def _on_break(self, reason: str) -> None:
        self._broken = reason
        self._bell.ring()

    @abstractmethod
    async def _transmit(self, message: Any) -> None:
        """Spend a credit, and get `message` to the peer's `_on_message`."""

    @abstractmethod
    def _refund(self) -> None:
        """Get word to the peer's `_on_refund`."""

    @abstractmethod
    def _hang_up(self) -> None:
        """Get word to the peer's `_on_break`."""


class Outbox(Generic[Sent]):
    """Lets a server answer one peer without waiting for it, so that a stuck peer stalls no other.

    Post only answers to the peer's own requests: those are what bound the queue.
    """

    def __init__(self) -> None:
        self._messages: deque[Sent] = deque()
        self._bell = Bell()
        self._idle_link: Link[Sent, object] | None = None

    @property
    def backlog(self) -> int:
        """How many messages are queued."""
        return len(self._messages)

    def post(self, message: Sent) -> None:
        """Send `message` now if that takes no wait, or else queue it for `deliver`."""
        if self._messages or not (self._idle_link and self._idle_link.offer(message)):
            self._messages.append(message)
            self._bell.ring()

    async def deliver(self, link: Link[Sent, object]) -> None:
        """Send what is posted, until the link breaks. Its reader is left to notice that."""
        with suppress(LinkBroken):
            while True:
                self._idle_link = link
                await self._bell.until(lambda: self._messages)
                self._idle_link = None
                await link.send(self._messages.popleft())


async def splice(
    near: Link, far: Link, validate: Callable[[Any], None] = lambda message: None
) -> None:
    """Pass messages both ways until either link ends. `validate` sees those from `far` first."""

    async def carry(source: Link, target: Link, check: Callable[[Any], None]) -> None:
        with suppress(LinkBroken):
            while True:
                check(message := await source.receive())
                try:
                    await target.send(message)
                except LinkBroken:
                    return  # The other direction ends it all, once it has passed the last words.
                del message
        tasks.cancel_scope.cancel()

    async with open_tasks() as tasks:
        tasks.start_soon(carry, near, far, lambda message: None)
        tasks.start_soon(carry, far, near, validate)


class _ChannelLink(Link):
    """One end of a link within a process."""

    copies = False
    peer: "_ChannelLink"

    def offer(self, message: Any) -> bool:
        if possible := self._credits > 0 and self.is_open:
            self._credits -= 1
            self.peer._on_message(message)
        return possible

    async def _transmit(self, message: Any) -> None:
        self.offer(message)

    def _refund(self) -> None:
        self.peer._on_refund()

    def _hang_up(self) -> None:
        self.peer._on_break("the peer closed the link")


def channel_pair() -> tuple[Link, Link]:
    """Return the two ends of a link within this process. Messages pass without a copy."""
    left, right = _ChannelLink(), _ChannelLink()
    left.peer, right.peer = right, left
    return left, right
