"""The env RPC: it takes `get_attr`, `set_attr` and `call` to the workers that have the envs.

A `Query` is split among the workers, each of which answers its requests one at a time. The values
that were set are remembered, so that a worker which restarts gives them to its new envs.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import goals
from asyncrl.data.goals import GoalAnswer, GoalQuery
from asyncrl.envs.attributes import Query
from asyncrl.envs.group import EnvGroup
from asyncrl.errors import CallFailed, UsageError
from asyncrl.roles.answers import Answer, answer_query, plain_copy
from asyncrl.roles.messages import ENVS, GOALS, QUERIES, Assigned, RegisterEnvs
from asyncrl.wire import Link, LinkBroken, Switchboard

Assignments = dict[str, dict[int, Any]]
"""The values that were set in envs, by the attribute's name and then by the env's index."""

_WorkerLink = Link[Assigned | Query, RegisterEnvs | Answer]
_ATTEMPTS = 3  # At reading or setting. A method may do anything, so it is called just once.


@dataclass(eq=False)
class _Request:
    """The part of a query that is for one worker, and its answer once there is one."""

    query: Query
    answer: Answer | None = None
    failed_attempts: int = 0


@dataclass(eq=False)
class _WorkerEntry:
    """A worker or a guest, with the requests that wait for it. It outlasts the worker's deaths."""

    indices: range
    requests: deque[_Request] = field(default_factory=deque)
    link: _WorkerLink | None = None
    """The link to its newest incarnation."""
    has_left: bool = False


class EnvRpc:
    """Puts queries to the envs, wherever they are, and remembers the values that were set.

    `worker_indices` has the indices of each worker's envs.
    """

    def __init__(self, worker_indices: Sequence[range], assigned: Assignments) -> None:
        self.assigned = assigned
        """The values that were set, which each env is given whenever it is built."""
        self._workers = {indices.start: _WorkerEntry(indices) for indices in worker_indices}
        self._closed = False
        self._bell = Bell()

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Serve the workers on `ENVS`, and `QUERIES` and `GOALS`, until cancelled."""
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, ENVS, self._serve_worker)
            tasks.start_soon(board.serve, QUERIES, self._serve_caller)
            tasks.start_soon(board.serve, GOALS, self._serve_replay)

    def close(self) -> None:
        """Fail the queries that are waiting, and any that come later."""
        self._closed = True
        self._bell.ring()

    def add_envs(self, indices: range) -> None:
        """Take in a guest's envs, which get the values that the others have."""
        for name, values in repeat_for(self.assigned, indices).items():
            self.assigned[name] = self.assigned[name] | values
        self._workers[indices.start] = _WorkerEntry(indices)
        self._bell.ring()

    def remove_envs(self, indices: range) -> None:
        """Forget the envs of a guest that has left. Queries under way get no answers from them."""
        worker = self._workers.pop(indices.start)
        worker.link = None
        worker.has_left = True
        self._bell.ring()

    async def spans(self, evaluation: range) -> list[range]:
        """Wait until there are envs besides those for `evaluation`, and return their indices.

        They come in order, as the fewest ranges that hold them.
        """

        def training_indices() -> list[range]:
            starts = [start for start in sorted(self._workers) if start not in evaluation]
            return [self._workers[start].indices for start in starts]

        await self._bell.until(lambda: self._closed or training_indices())
        spans: list[range] = []
        for indices in training_indices():
            if spans and spans[-1].stop == indices.start:
                spans[-1] = range(spans[-1].start, indices.stop)
            else:
                spans.append(indices)
        return spans

    async def ask(self, query: Query) -> list[Any]:
        """Return each env's answer, in order. An env that is being rebuilt is waited for."""
        requests: dict[_WorkerEntry, _Request] = {}
        for worker in sorted(self._workers.values(), key=lambda worker: worker.indices.start):
            narrowed = query.narrow(worker.indices)
            if narrowed:
                requests[worker] = _Request(narrowed)
                worker.requests.append(requests[worker])
        self._bell.ring()

        def is_answered() -> bool:
            return all(request.answer or worker.has_left for worker, request in requests.items())

        await self._bell.until(lambda: self._closed or is_answered())
        answers: list[Any] = []
        for worker, request in requests.items():
            if request.answer is None and self._closed:
                raise CallFailed(f"'{query.name}' can't be reached: the envs have been closed.")
            if request.answer and not worker.has_left:
                answers += request.answer.unwrap()
        return answers

    async def _serve_caller(self, link: Link[Answer, Query]) -> None:
        await answer_query(link, await link.receive(), self.ask)

    async def _serve_replay(self, link: Link[GoalAnswer | None, tuple[int, GoalQuery]]) -> None:
        index, query = await link.receive()
        answers = []
        with suppress(CallFailed):
            answers = await self.ask(Query("call", goals.METHOD, index, index + 1, [query], {}))
        is_sound = answers and isinstance(answers[0], GoalAnswer) and answers[0].fits(query)
        await link.send(answers[0] if is_sound else None)

    async def _serve_worker(self, link: _WorkerLink) -> None:
        """Send one incarnation of a worker its envs' values, and then its requests."""
        registration = await link.expect(RegisterEnvs)
        worker = self._workers.get(registration.first)
        if worker is None:  # It is on a guest that has left meanwhile.
            return
        worker.link = link
        self._bell.ring()
        own_values = {
            name: {index: values[index] for index in worker.indices if index in values}
            for name, values in self.assigned.items()
        }
        await link.send(Assigned(own_values))
        while True:
            await self._bell.until(lambda: worker.requests or worker.link is not link)
            if worker.link is not link or not link.is_open:
                return
            await self._send_next_request(worker, link)

    async def _send_next_request(self, worker: _WorkerEntry, link: _WorkerLink) -> None:
        """Get the answer to a worker's first request, or leave that for its next incarnation."""
        request = worker.requests.popleft()
        query = request.query
        try:
            await link.send(query)
            request.answer = await link.expect(Answer)
            if query.verb == "set" and request.answer.error is None:
                values = dict(enumerate(query.arguments, query.start))
                self.assigned[query.name] = self._values_of_present_envs(query.name) | values
        except LinkBroken:
            request.failed_attempts += 1
            if query.verb == "call" or request.failed_attempts == _ATTEMPTS:
                envs = f"envs {query.start}-{query.stop - 1}"
                request.answer = Answer(None, f"the worker of {envs} died during '{query.name}'.")
            raise
        finally:
            if request.answer is None:
                worker.requests.appendleft(request)
            self._bell.ring()

    def _values_of_present_envs(self, name: str) -> dict[int, Any]:
        """Return an attribute's values, without those of envs that have left.

        Those would be out of date for the next guest to get their indices.
        """
        values = self.assigned.get(name, {})
        present = (index for worker in self._workers.values() for index in worker.indices)
        return {index: values[index] for index in present if index in values}


def repeat_for(assigned: Assignments, indices: range) -> Assignments:
    """Return the values for `indices`. Envs that have none take those of the others, in turn."""
    repeated = {}
    for name, values in assigned.items():
        known = [values[index] for index in sorted(values)]
        if known:
            repeated[name] = {i: values.get(i, known[i % len(known)]) for i in indices}
    return repeated


async def ask_envs(board: Switchboard, query: Query) -> list[Any]:
    """Return what `EnvRpc.ask` does, from any process."""
    with await board.connect(QUERIES) as link:
        await link.send(query)
        answer = await link.receive()
        return list(answer.unwrap())


async def ask_about_goals(board: Switchboard, index: int, query: GoalQuery) -> GoalAnswer | None:
    """Return the answer of the env at `index`, or None if it can't be had."""
    with suppress(LinkBroken), await board.connect(GOALS) as link:
        await link.send((index, query))
        return await link.receive()
    return None


async def answer_queries(
    group: EnvGroup,
    link: Link[RegisterEnvs | Answer, Assigned | Query],
    on_assigned: Callable[[], None],
) -> None:
    """Be a worker's end of `ENVS`: take the values that were set, and then answer each query.

    `on_assigned` is called when `group` has those values, and so its envs may be built.
    """
    await link.send(RegisterEnvs(group.spec.indices.start))
    assigned = await link.expect(Assigned)
    group.assigned |= assigned.values
    on_assigned()
    while True:
        await answer_query(link, await link.expect(Query), group.ask)


class EnvAccess:
    """Reads and sets the attributes of running envs, and calls their methods.

    It reaches each env under its wrappers, between its steps. Values must be plain data.
    """

    def __init__(
        self,
        spans: Callable[[], Awaitable[list[range]]],
        ask: Callable[[Query], Awaitable[list[Any]]],
    ) -> None:
        """`spans` gives the indices of the envs that there are now. `ask` puts a query to them."""
        self._spans = spans
        self._ask = ask

    async def get_attr(self, name: str) -> list[Any]:
        """Return each env's value of an attribute."""
        return await self._query(await self._spans(), "get", name, [], {})

    async def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute, now and after every restart. A list or tuple has a value per env."""
        spans = await self._spans()
        count = sum(map(len, spans))
        values = list(values) if isinstance(values, list | tuple) else [values] * count
        if len(values) != count:
            raise UsageError(
                f"set_attr got {len(values)} values of '{name}' for {count} envs. Give one for "
                f"each env; to give every env the same list, use [value] * {count}."
            )
        await self._query(spans, "set", name, values, {})

    async def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each env, plain or async, and return the results."""
        return await self._query(await self._spans(), "call", name, list(arguments), keywords)

    async def _query(
        self,
        spans: list[range],
        verb: Literal["get", "set", "call"],
        name: str,
        arguments: list[Any],
        keywords: dict[str, Any],
    ) -> list[Any]:
        """Ask each span of envs in turn. To `set`, `arguments` has a value for each env of all."""
        arguments, keywords = plain_copy((arguments, keywords), f"a value for '{name}'")
        answers = []
        envs_asked = 0
        for span in spans:
            own = arguments
            if verb == "set":
                own = arguments[envs_asked : envs_asked + len(span)]
            envs_asked += len(span)
            answers += await self._ask(Query(verb, name, span.start, span.stop, own, keywords))
        return answers
