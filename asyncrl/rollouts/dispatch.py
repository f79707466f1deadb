"""The pool's end of `CALLS`: a queue of calls for each member, which outlives its process."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.roles.answers import Answer
from asyncrl.roles.messages import Weights
from asyncrl.rollouts.pool_member import Begun, Joined, Order
from asyncrl.wire import Link, Outbox


class Pending:
    """A call under way in `worker`. Awaiting it gives the result, or raises the failure."""

    def __init__(self, worker: int, order: Order, retries: int, bell: Bell) -> None:
        self.worker = worker
        self.order = order
        self.retries = retries
        self.answer: Answer | None = None
        self._bell = bell

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._bell.until(lambda: self.answer).__await__()
        assert self.answer is not None
        return self.answer.unwrap()


class _Seat:
    def __init__(self) -> None:
        self.calls: deque[Pending] = deque()
        self.outbox: Outbox | None = None
        self.weights: Weights | None = None  # As last posted.
        self.has_begun = False  # Of the first call.


class Dispatcher:
    """Weights go out just ahead of a member's next call, so a version that none uses never does."""

    def __init__(self, members: Iterable[int]) -> None:
        self.weights: Weights | None = None
        self.is_closed = False
        self.bell = Bell()
        self._seats = {index: _Seat() for index in members}

    @property
    def all_joined(self) -> bool:
        return all(seat.outbox for seat in self._seats.values())

    def backlog(self, member: int) -> int:
        return len(self._seats[member].calls)

    def send(self, member: int, order: Order, retries: int) -> Pending:
        seat = self._seats[member]
        seat.calls.append(call := Pending(member, order, retries, self.bell))
        self._post(seat, call)
        return call

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(sorted(self._seats))

    def add(self, member: int) -> None:
        self._seats[member] = _Seat()
        self.bell.ring()

    def remove(self, member: int) -> None:
        self._fail(self._seats.pop(member), f"the host of worker {member} left during this call.")

    def close(self) -> None:
        self.is_closed = True
        for seat in self._seats.values():
            self._fail(seat, "the pool was closed before this call ended.")

    async def attend(self, link: Link) -> None:
        joined: Joined = await link.receive()
        if (seat := self._seats.get(joined.index)) is None:  # Its host has left meanwhile.
            return
        await self.bell.until(lambda: seat.outbox is None)  # All that the last one said is heard.
        seat.outbox, seat.weights = Outbox(), None
        for call in seat.calls:
            self._post(seat, call)
        self.bell.ring()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(seat.outbox.deliver, link)
                while True:
                    if isinstance(news := await link.receive(), Begun):
                        seat.has_begun = True
                    elif seat.calls:
                        self._settle(seat, news)
        finally:
            if seat.has_begun and seat.calls:
                seat.calls[0].retries -= 1
                if seat.calls[0].retries < 0:
                    death = f"worker {joined.index} died during this call. Its fault is logged."
                    self._settle(seat, Answer(None, death))
            seat.outbox, seat.has_begun = None, False
            self.bell.ring()

    def _post(self, seat: _Seat, call: Pending) -> None:
        if seat.outbox is not None:
            if seat.weights is not self.weights:
                seat.weights = self.weights
                seat.outbox.post(self.weights)
            seat.outbox.post(call.order)

    def _fail(self, seat: _Seat, why: str) -> None:
        while seat.calls:
            self._settle(seat, Answer(None, why))

    def _settle(self, seat: _Seat, answer: Answer) -> None:
        seat.calls.popleft().answer, seat.has_begun = answer, False
        self.bell.ring()
