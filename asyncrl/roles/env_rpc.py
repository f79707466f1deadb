"""The desk: puts queries to the envs, wherever they are, and remembers the values that were set."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.envs.attributes import Query
from asyncrl.envs.group import EnvGroup
from asyncrl.errors import CallFailed
from asyncrl.roles.answers import Answer, answer_query
from asyncrl.roles.messages import ENVS, QUERIES, Assigned, RegisterEnvs
from asyncrl.wire import Link, LinkBroken, Switchboard

Assignments = dict[str, dict[int, Any]]
_ATTEMPTS = 3  # At reading or setting. A method may do anything, so it is called just once.


@dataclass(eq=False)
class _Request:
    query: Query
    answer: Answer | None = None
    attempts: int = 0


@dataclass(eq=False)
class _Seat:
    """One worker's place. The first ticket is the one that it is working on."""

    indices: range
    requests: deque[_Request] = field(default_factory=deque)
    link: Link | None = None
    is_gone: bool = False


class EnvRpc:
    """`assigned` holds the values that were set, by name and then by the env's index."""

    def __init__(self, shares: Sequence[range], assigned: Assignments) -> None:
        self.assigned = assigned
        self._seats = {share.start: _Seat(share) for share in shares}
        self._closed = False
        self._bell = Bell()

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Serve `ENVS` and `QUERIES` until cancelled."""
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, ENVS, self._attend_worker)
            tasks.start_soon(board.serve, QUERIES, self._attend_asker)

    def close(self) -> None:
        self._closed = True
        self._bell.ring()

    def add_envs(self, indices: range) -> None:
        """Take in a guest's envs, which get the values that the others have."""
        for name, values in repeat_for(self.assigned, indices).items():
            self.assigned[name] = self.assigned[name] | values
        self._seats[indices.start] = _Seat(indices)
        self._bell.ring()

    def remove_envs(self, indices: range) -> None:
        """Its envs are no more, and so give no answers."""
        seat = self._seats.pop(indices.start)
        seat.link, seat.is_gone = None, True
        self._bell.ring()

    async def spans(self, evaluation: range) -> list[range]:
        """Wait until there are envs besides those for `evaluation`, and return their indices."""

        def shares() -> list[range]:
            return [self._seats[at].indices for at in sorted(self._seats) if at not in evaluation]

        await self._bell.until(lambda: self._closed or shares())
        spans: list[range] = []
        for share in shares():
            goes_on = spans and spans[-1].stop == share.start
            spans.append(range(spans.pop().start, share.stop) if goes_on else share)
        return spans

    async def ask(self, query: Query) -> list[Any]:
        """Return each env's answer. One that is being rebuilt is waited for."""
        requests = {}
        for seat in self._seats.values():
            if part := query.narrow(seat.indices):
                requests[seat] = _Request(part)
                seat.requests.append(requests[seat])
        self._bell.ring()
        await self._bell.until(
            lambda: self._closed or all(t.answer or seat.is_gone for seat, t in requests.items())
        )
        answers: list[Any] = []
        for seat, request in sorted(requests.items(), key=lambda pair: pair[0].indices.start):
            if request.answer is None and self._closed:
                raise CallFailed(f"'{query.name}' can't be reached: the envs have been closed.")
            answers += request.answer.unwrap() if request.answer and not seat.is_gone else []
        return answers

    async def _attend_worker(self, link: Link) -> None:
        registration: RegisterEnvs = await link.receive()
        if (seat := self._seats.get(registration.first)) is None:  # Its host has left meanwhile.
            return
        seat.link = link
        self._bell.ring()
        own = {
            name: {index: values[index] for index in seat.indices if index in values}
            for name, values in self.assigned.items()
        }
        await link.send(Assigned(own))
        while True:
            await self._bell.until(lambda: seat.requests or seat.link is not link)
            if seat.link is not link or not link.is_open:
                return
            await self._put(seat, link)

    async def _put(self, seat: _Seat, link: Link) -> None:
        request = seat.requests.popleft()
        query = request.query
        try:
            await link.send(query)
            request.answer = answer = await link.receive()
            if query.verb == "set" and answer.error is None:
                values = dict(enumerate(query.arguments, query.start))
                self.assigned[query.name] = self._still_held(query.name) | values
        except LinkBroken:
            request.attempts += 1
            if query.verb == "call" or request.attempts == _ATTEMPTS:
                envs = f"envs {query.start}-{query.stop - 1}"
                request.answer = Answer(None, f"the worker of {envs} died during '{query.name}'.")
            raise
        finally:
            if request.answer is None:
                seat.requests.appendleft(request)
            self._bell.ring()

    def _still_held(self, name: str) -> dict[int, Any]:
        """Those of envs that have gone would be out of date for the next to have their indices."""
        values = self.assigned.get(name, {})
        return {i: values[i] for seat in self._seats.values() for i in seat.indices if i in values}

    async def _attend_asker(self, link: Link) -> None:
        await answer_query(link, await link.receive(), self.ask)


def repeat_for(assigned: Assignments, indices: range) -> Assignments:
    """Return the values for `indices`. Envs that have none take those of the others, in turn."""
    repeated = {}
    for name, values in assigned.items():
        if known := [values[index] for index in sorted(values)]:
            repeated[name] = {i: values.get(i, known[i % len(known)]) for i in indices}
    return repeated


async def ask_envs(board: Switchboard, query: Query) -> list[Any]:
    """`EnvRpc.ask`, from any process."""
    with await board.connect(QUERIES) as link:
        await link.send(query)
        answer: Answer = await link.receive()
        return list(answer.unwrap())


async def answer_queries(group: EnvGroup, link: Link, on_assigned: Callable[[], None]) -> None:
    """A worker's end of `ENVS`."""
    await link.send(RegisterEnvs(group.spec.indices.start))
    assigned: Assigned = await link.receive()
    group.assigned |= assigned.values
    on_assigned()
    while True:
        await answer_query(link, await link.receive(), group.ask)
