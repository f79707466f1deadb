"""The role that admits guests. Whatever one of them does wrong ends only its own visit."""

import logging
import socket
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Protocol

import anyio

from asyncrl.actors import Actor, Node
from asyncrl.cluster.code import pickle_whole
from asyncrl.cluster.door import Door
from asyncrl.cluster.messages import (
    PROTOCOL,
    Accepted,
    Code,
    Farewell,
    Knock,
    Prepared,
    Share,
    Want,
    Welcome,
)
from asyncrl.cluster.shares import Refusal, Shares
from asyncrl.cluster.vetting import Access, restore_spaces, vet_tally
from asyncrl.cluster.visit import Visit
from asyncrl.concurrency import open_tasks, shielded
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError, one_line
from asyncrl.roles.messages import Tally
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.wire import Link, LinkBroken, Switchboard, WireError
from asyncrl.wire.handshake import answer_calls
from asyncrl.wire.trunk import open_trunk

log = logging.getLogger("asyncrl")

LOST = "lost_guests"
_GUESTS_SHOWN = 16
_FAILED = Farewell("failed", "see the head's log")


class Party(Protocol):
    """What guests join: a run or a pool. Its methods turn a guest away by raising `Refusal`."""

    kind: Literal["run", "pool"]
    shares: Shares
    parts: dict[str, Any]
    """The objects behind the names in the brief, for guests that allow code."""

    def brief(self, share: Share, roles: list[str]) -> dict[str, Any]:
        """Return, as plain data, all that a guest builds its work from."""

    async def admit(self, visit: Visit, share: Share, spaces: Spaces | None) -> Access:
        """Take in a guest that is ready. `UsageError` means that the party itself is at fault."""

    def see_off(self, visit: Visit, share: Share) -> None:
        """Undo `admit`."""

    def take_tally(self, tally: Tally) -> None: ...

    def farewell(self) -> Farewell | None:
        """Say how the party has ended, unless it goes on or has failed."""


class Head:
    def __init__(self, door: Door, party: Party) -> None:
        self._door = door
        self._party = party
        self._visits: list[Visit] = []
        self._strangers = FaultLog()  # Not for faults.jsonl, which a stranger could then fill.

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Admit guests until cancelled, and then tell them how things ended."""
        door, actor.below, actor.detail = self._door, self._nodes, str(self._door.address)

        def on_admitted(sock: socket.socket, host: str) -> None:
            actor.progressed()
            tasks.start_soon(self._attend, board, sock, host)

        def on_refused(host: str, why: str) -> None:
            self._strangers.add(Fault(f"a caller from {host}", f"was refused, as {why}"))

        async with open_tasks() as tasks:
            try:
                await answer_calls(
                    door.listener, PROTOCOL, door.credentials, on_admitted, on_refused
                )
            finally:
                with anyio.CancelScope(shield=True):
                    await self.dismiss(roles_too=True)

    async def dismiss(self, *, roles_too: bool = False) -> None:
        """Send away the guests that have envs."""
        farewell = self._party.farewell() or _FAILED
        async with open_tasks() as tasks:
            for visit in self._visits:
                if roles_too or not visit.roles:
                    tasks.start_soon(visit.dismiss, farewell)

    async def _attend(self, board: Switchboard, sock: socket.socket, host: str) -> None:
        async with open_trunk(sock, is_caller=False, timeout=self._door.settings.timeout) as trunk:
            trunk.compress = self._door.settings.compress
            self._visits.append(visit := Visit(host, trunk))
            try:
                await anyio.lowlevel.checkpoint_if_cancelled()
                with anyio.CancelScope(shield=True):  # It ends with its trunk.
                    await self._host(board, visit)
            except UsageError:
                await visit.dismiss(_FAILED)
                raise
            except Exception as error:
                if not visit.is_dismissed:
                    why = error if isinstance(error, LinkBroken | WireError) else repr(error)
                    self._note(visit, f"was lost: {one_line(why)}", lost=True)
            finally:
                trunk.close()
                self._visits.remove(visit)
                if visit.access and visit.share:
                    self._party.see_off(visit, visit.share)
                visit.ended.set()

    async def _host(self, board: Switchboard, visit: Visit) -> None:
        with anyio.fail_after(self._door.settings.timeout):
            link = (await visit.trunk.accept())[1]
            knock: Knock = await link.receive()
        visit.link, visit.name = link, f"{one_line(knock.name, 64)} ({visit.name})"
        async with open_tasks() as tasks:
            tasks.start_soon(visit.put_calls_through, board)
            try:
                await self._converse(visit, link, knock)
            except Refusal as refusal:
                self._note(visit, f"was refused, as {refusal}")
                await _see_out(visit, link, Farewell("refused", str(refusal)))
            tasks.cancel_scope.cancel()

    async def _converse(self, visit: Visit, link: Link, knock: Knock) -> None:
        party = self._party
        if farewell := party.farewell():
            return await _see_out(visit, link, farewell)
        share = await self._allot(visit, knock)
        cluster = self._door.settings.model_dump(include={"timeout", "slow_link", "compress"})
        await link.send(Welcome(share, cluster, party.kind, party.brief(share, knock.roles)))
        while True:
            match await link.receive():
                case Tally() as tally:
                    tally = vet_tally(tally)
                    faults = [replace(f, who=f"{f.who} on {visit.name}") for f in tally.faults]
                    party.take_tally(replace(tally, worker=share.number, faults=faults))
                case Want(part):
                    await link.send(Code(pickle_whole(party.parts[part], part)))
                case Prepared(spaces) if visit.access is None:
                    own = None if knock.roles else restore_spaces(spaces)
                    visit.access = await party.admit(visit, share, own)
                    await link.send(Accepted())
                    log.info("%s joined, %s", visit.name, _describe(visit, share))
                case Farewell("refused" | "failed", why):
                    return self._note(visit, f"could not go on, as {one_line(why)}")
                case Farewell():
                    return None if visit.is_dismissed else log.info("%s left", visit.name)
                case other:
                    raise WireError(f"it sent a {type(other).__name__} out of turn")

    async def _allot(self, visit: Visit, knock: Knock) -> Share:
        for other in [v for v in self._visits if knock.former and v.share == knock.former]:
            other.trunk.close("it has called again")
            await other.ended.wait()
        present = [other for other in self._visits if other.share]
        if len(present) >= (most := self._door.settings.max_guests):
            raise Refusal(f"all {most:,} places are taken. Raise cluster.max_guests on the head.")
        for other in present:
            for role in set(knock.roles).intersection(other.roles):
                raise Refusal(f"{other.name} has the role {role}. Stop that guest first.")
        visit.roles = knock.roles
        visit.share = self._party.shares.allot(knock, [v.share for v in present if v.share])
        return visit.share

    def _note(self, visit: Visit, what: str, *, lost: bool = False) -> None:
        counts = {LOST: 1} if lost and visit.access else {}
        self._party.take_tally(
            Tally(counts=counts, faults=[Fault(f"the guest {visit.name}", what)])
        )

    def _nodes(self) -> tuple[Node, ...]:
        nodes = [
            Node(visit.name, "running" if visit.access else "starting", 0, _describe(visit, share))
            for visit in self._visits
            if (share := visit.share)
        ]
        if (more := len(nodes) - _GUESTS_SHOWN) > 0:
            nodes[_GUESTS_SHOWN:] = [Node(f"{more} more guests", "not shown")]
        return tuple(nodes)


async def _see_out(visit: Visit, link: Link, farewell: Farewell) -> None:
    async with shielded(partial(visit.dismiss, farewell)):
        while not isinstance(await link.receive(), Farewell):
            pass


def _describe(visit: Visit, share: Share) -> str:
    if visit.roles:
        return f"as {' and '.join(visit.roles)}"
    return f"with envs {share.first}-{share.indices[-1]}"
