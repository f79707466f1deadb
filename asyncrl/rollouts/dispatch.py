"""The pool's end of `CALLS`: a queue of calls for each member, which outlives its process."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.roles.answers import Answer
from asyncrl.roles.messages import Weights
from asyncrl.rollouts.pool_member import Begun, FromMember, Joined, PoolCall, ToMember
from asyncrl.wire import Link, Outbox


class PendingCall:
    """The handle of a call sent to `worker`. Awaiting it gives the result, or raises the error."""

    def __init__(self, worker: int, request: PoolCall, retries: int, bell: Bell) -> None:
        self.worker = worker
        self.request = request
        self.retries = retries
        """How many more times it may be run again, should its worker die during it."""
        self.answer: Answer | None = None
        self._bell = bell

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._bell.until(lambda: self.answer).__await__()
        assert self.answer is not None
        return self.answer.unwrap()


@dataclass(eq=False)
class _Member:
    """What the pool knows of one member."""

    calls: deque[PendingCall] = field(default_factory=deque)
    """The calls that it has yet to answer, in order."""
    has_begun: bool = False
    """Whether it has begun the first of those."""
    outbox: Outbox[ToMember] | None = None
    """None while it is not linked."""
    weights_sent: Weights | None = None


class Dispatcher:
    """Sends each member its calls, and again to its replacement if it dies.

    Weights go out just ahead of a member's next call, so a version that none uses never does.
    """

    def __init__(self, members: Iterable[int]) -> None:
        self.weights: Weights | None = None
        """The weights for all calls that are sent from now on."""
        self.is_closed = False
        self.bell = Bell()
        """Rings when a call is answered, and when a member is added, joins or leaves."""
        self._members = {index: _Member() for index in members}

    @property
    def members(self) -> tuple[int, ...]:
        """The members' indices, in order."""
        return tuple(sorted(self._members))

    @property
    def all_joined(self) -> bool:
        """Whether every member is linked."""
        return all(member.outbox for member in self._members.values())

    def backlog(self, index: int) -> int:
        """Return how many calls a member has yet to answer."""
        return len(self._members[index].calls)

    def send(self, index: int, request: PoolCall, retries: int) -> PendingCall:
        """Queue a call for a member, and return its handle."""
        member = self._members[index]
        call = PendingCall(index, request, retries, self.bell)
        member.calls.append(call)
        self._send_if_linked(member, call)
        return call

    def add(self, index: int) -> None:
        """Take in a member that a guest has brought."""
        self._members[index] = _Member()
        self.bell.ring()

    def remove(self, index: int) -> None:
        """Forget a member whose guest has left, and fail its calls."""
        member = self._members.pop(index)
        self._fail_all(member, f"the host of worker {index} left during this call.")

    def close(self) -> None:
        """Fail every call that has no answer."""
        self.is_closed = True
        for member in self._members.values():
            self._fail_all(member, "the pool was closed before this call ended.")

    async def attend(self, link: Link[ToMember, FromMember]) -> None:
        """Serve one incarnation of a member: send it its calls, and take its answers."""
        index = (await link.expect(Joined)).index
        member = self._members.get(index)
        if member is None:  # Its host has left meanwhile.
            return
        await self.bell.until(lambda: member.outbox is None)  # The last one has been heard out.
        member.outbox = Outbox()
        member.weights_sent = None
        for call in member.calls:
            self._send_if_linked(member, call)
        self.bell.ring()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(member.outbox.deliver, link)
                while True:
                    message = await link.receive()
                    if isinstance(message, Begun):
                        member.has_begun = True
                    elif isinstance(message, Answer) and member.calls:
                        self._answer_first(member, message)
        finally:
            if member.has_begun and member.calls:
                member.calls[0].retries -= 1
                if member.calls[0].retries < 0:
                    death = f"worker {index} died during this call. Its fault is logged."
                    self._answer_first(member, Answer(None, death))
            member.outbox = None
            member.has_begun = False
            self.bell.ring()

    def _send_if_linked(self, member: _Member, call: PendingCall) -> None:
        if member.outbox is None:
            return
        if self.weights is not None and member.weights_sent is not self.weights:
            member.weights_sent = self.weights
            member.outbox.post(self.weights)
        member.outbox.post(call.request)

    def _fail_all(self, member: _Member, why: str) -> None:
        while member.calls:
            self._answer_first(member, Answer(None, why))

    def _answer_first(self, member: _Member, answer: Answer) -> None:
        member.calls.popleft().answer = answer
        member.has_begun = False
        self.bell.ring()
