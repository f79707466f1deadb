"""The role that admits guests. Whatever one of them does wrong ends only its own visit."""

import logging
import socket
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Protocol

import anyio

from asyncrl.actors import Actor, Node
from asyncrl.cluster.allocation import Allocator, Refusal
from asyncrl.cluster.code import pickle_whole
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.protocol import (
    PROTOCOL,
    Accepted,
    Allocation,
    Code,
    Goodbye,
    Hello,
    Prepared,
    Want,
    Welcome,
)
from asyncrl.cluster.session import GuestSession
from asyncrl.cluster.validation import Access, restore_spaces, validate_stats
from asyncrl.concurrency import open_tasks, shielded
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError, one_line
from asyncrl.roles.messages import WorkerStats
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.wire import Link, LinkBroken, Switchboard, WireError
from asyncrl.wire.handshake import answer_calls
from asyncrl.wire.trunk import open_trunk

log = logging.getLogger("asyncrl")

LOST = "lost_guests"
_GUESTS_SHOWN = 16
_FAILED = Goodbye("failed", "see the head's log")


class Job(Protocol):
    """What guests join: a run or a pool. Its methods turn a guest away by raising `Refusal`."""

    kind: Literal["run", "pool"]
    allocator: Allocator
    parts: dict[str, Any]
    """The objects behind the names in the brief, for guests that allow code."""

    def brief(self, allocation: Allocation, roles: list[str]) -> dict[str, Any]:
        """Return, as plain data, all that a guest builds its work from."""

    async def admit(
        self, session: GuestSession, allocation: Allocation, spaces: Spaces | None
    ) -> Access:
        """Take in a guest that is ready. `UsageError` means that the party itself is at fault."""

    def see_off(self, session: GuestSession, allocation: Allocation) -> None:
        """Undo `admit`."""

    def take_stats(self, stats: WorkerStats) -> None: ...

    def goodbye(self) -> Goodbye | None:
        """Say how the party has ended, unless it goes on or has failed."""


class Head:
    def __init__(self, endpoint: Endpoint, job: Job) -> None:
        self._endpoint = endpoint
        self._job = job
        self._sessions: list[GuestSession] = []
        self._strangers = FaultLog()  # Not for faults.jsonl, which a stranger could then fill.

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Admit guests until cancelled, and then tell them how things ended."""
        endpoint, actor.below, actor.detail = (
            self._endpoint,
            self._nodes,
            str(self._endpoint.address),
        )

        def on_admitted(sock: socket.socket, host: str) -> None:
            actor.progressed()
            tasks.start_soon(self._attend, board, sock, host)

        def on_refused(host: str, why: str) -> None:
            self._strangers.add(Fault(f"a caller from {host}", f"was refused, as {why}"))

        async with open_tasks() as tasks:
            try:
                await answer_calls(
                    endpoint.listener, PROTOCOL, endpoint.credentials, on_admitted, on_refused
                )
            finally:
                with anyio.CancelScope(shield=True):
                    await self.dismiss(roles_too=True)

    async def dismiss(self, *, roles_too: bool = False) -> None:
        """Send away the guests that have envs."""
        goodbye = self._job.goodbye() or _FAILED
        async with open_tasks() as tasks:
            for session in self._sessions:
                if roles_too or not session.roles:
                    tasks.start_soon(session.dismiss, goodbye)

    async def _attend(self, board: Switchboard, sock: socket.socket, host: str) -> None:
        async with open_trunk(
            sock, is_caller=False, timeout=self._endpoint.settings.timeout
        ) as trunk:
            trunk.compress = self._endpoint.settings.compress
            self._sessions.append(session := GuestSession(host, trunk))
            try:
                await anyio.lowlevel.checkpoint_if_cancelled()
                with anyio.CancelScope(shield=True):  # It ends with its trunk.
                    await self._host(board, session)
            except UsageError:
                await session.dismiss(_FAILED)
                raise
            except Exception as error:
                if not session.is_dismissed:
                    why = error if isinstance(error, LinkBroken | WireError) else repr(error)
                    self._note(session, f"was lost: {one_line(why)}", lost=True)
            finally:
                trunk.close()
                self._sessions.remove(session)
                if session.access and session.allocation:
                    self._job.see_off(session, session.allocation)
                session.ended.set()

    async def _host(self, board: Switchboard, session: GuestSession) -> None:
        with anyio.fail_after(self._endpoint.settings.timeout):
            link = (await session.trunk.accept())[1]
            hello: Hello = await link.receive()
        session.link, session.name = link, f"{one_line(hello.name, 64)} ({session.name})"
        async with open_tasks() as tasks:
            tasks.start_soon(session.put_calls_through, board)
            try:
                await self._converse(session, link, hello)
            except Refusal as refusal:
                self._note(session, f"was refused, as {refusal}")
                await _see_out(session, link, Goodbye("refused", str(refusal)))
            tasks.cancel_scope.cancel()

    async def _converse(self, session: GuestSession, link: Link, hello: Hello) -> None:
        job = self._job
        if goodbye := job.goodbye():
            return await _see_out(session, link, goodbye)
        allocation = await self._allot(session, hello)
        cluster = self._endpoint.settings.model_dump(include={"timeout", "slow_link", "compress"})
        await link.send(Welcome(allocation, cluster, job.kind, job.brief(allocation, hello.roles)))
        while True:
            match await link.receive():
                case WorkerStats() as stats:
                    stats = validate_stats(stats)
                    faults = [replace(f, who=f"{f.who} on {session.name}") for f in stats.faults]
                    job.take_stats(replace(stats, worker=allocation.number, faults=faults))
                case Want(part):
                    await link.send(Code(pickle_whole(job.parts[part], part)))
                case Prepared(spaces) if session.access is None:
                    own = None if hello.roles else restore_spaces(spaces)
                    session.access = await job.admit(session, allocation, own)
                    await link.send(Accepted())
                    log.info("%s joined, %s", session.name, _describe(session, allocation))
                case Goodbye("refused" | "failed", why):
                    return self._note(session, f"could not go on, as {one_line(why)}")
                case Goodbye():
                    return None if session.is_dismissed else log.info("%s left", session.name)
                case other:
                    raise WireError(f"it sent a {type(other).__name__} out of turn")

    async def _allot(self, session: GuestSession, hello: Hello) -> Allocation:
        for other in [v for v in self._sessions if hello.former and v.allocation == hello.former]:
            other.trunk.close("it has called again")
            await other.ended.wait()
        present = [other for other in self._sessions if other.allocation]
        if len(present) >= (most := self._endpoint.settings.max_guests):
            raise Refusal(f"all {most:,} places are taken. Raise cluster.max_guests on the head.")
        for other in present:
            for role in set(hello.roles).intersection(other.roles):
                raise Refusal(f"{other.name} has the role {role}. Stop that guest first.")
        session.roles = hello.roles
        session.allocation = self._job.allocator.allot(
            hello, [v.allocation for v in present if v.allocation]
        )
        return session.allocation

    def _note(self, session: GuestSession, what: str, *, lost: bool = False) -> None:
        counts = {LOST: 1} if lost and session.access else {}
        self._job.take_stats(
            WorkerStats(counts=counts, faults=[Fault(f"the guest {session.name}", what)])
        )

    def _nodes(self) -> tuple[Node, ...]:
        nodes = [
            Node(
                session.name,
                "running" if session.access else "starting",
                0,
                _describe(session, allocation),
            )
            for session in self._sessions
            if (allocation := session.allocation)
        ]
        if (more := len(nodes) - _GUESTS_SHOWN) > 0:
            nodes[_GUESTS_SHOWN:] = [Node(f"{more} more guests", "not shown")]
        return tuple(nodes)


async def _see_out(session: GuestSession, link: Link, goodbye: Goodbye) -> None:
    async with shielded(partial(session.dismiss, goodbye)):
        while not isinstance(await link.receive(), Goodbye):
            pass


def _describe(session: GuestSession, allocation: Allocation) -> str:
    if session.roles:
        return f"as {' and '.join(session.roles)}"
    return f"with envs {allocation.first}-{allocation.indices[-1]}"
