"""The head's role `guests`: it runs a session for each guest, and ends them all with its job.

Who gets in is decided in `admission`. This file sees to it that whatever a guest does wrong ends
only its own session.
"""

import logging
import socket
from functools import partial
from typing import NoReturn

import anyio

from asyncrl.actors import Actor, Node
from asyncrl.cluster.admission import Admission, GuestLeft, Job, Refusal, Session
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.protocol import PROTOCOL, FromGuest, FromHead, Goodbye, Hello
from asyncrl.cluster.proxy import serve_proxy_link
from asyncrl.concurrency import open_tasks, shielded
from asyncrl.errors import UsageError, one_line
from asyncrl.roles.messages import WorkerStats
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.wire import Link, LinkBroken, Service, Switchboard, WireError
from asyncrl.wire.handshake import answer_calls
from asyncrl.wire.trunk import Trunk, open_trunk

log = logging.getLogger("asyncrl")

LOST_GUESTS = "lost_guests"
"""The counter of accepted guests whose sessions ended without a goodbye."""

_GUESTS_SHOWN = 16
_JOB_FAILED = Goodbye("failed", "see the head's log")


class Head:
    """Answers the calls that reach `endpoint`, and joins the callers to `job` as guests."""

    def __init__(self, endpoint: Endpoint, job: Job) -> None:
        self._endpoint = endpoint
        self._job = job
        self._admission = Admission(job, endpoint.settings)
        self._sessions: list[Session] = []
        # Failed handshakes are kept out of faults.jsonl, which a stranger could otherwise fill.
        self._handshake_faults = FaultLog()

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Admit guests until cancelled, and then tell them how the job ended."""
        endpoint = self._endpoint
        actor.below = self._status_nodes
        actor.detail = str(endpoint.address)

        def on_handshake(sock: socket.socket, ip: str) -> None:
            actor.progressed()
            tasks.start_soon(self._serve_connection, board, sock, ip)

        def on_failed_handshake(ip: str, reason: str) -> None:
            self._handshake_faults.add(Fault(f"a caller from {ip}", f"was refused, as {reason}"))

        async with open_tasks() as tasks:
            try:
                await answer_calls(
                    endpoint.listener,
                    PROTOCOL,
                    endpoint.credentials,
                    on_handshake,
                    on_failed_handshake,
                )
            finally:
                tasks.cancel_scope.cancel()  # So that no session begins after the goodbyes.
                with anyio.CancelScope(shield=True):
                    await self._say_goodbye(self._sessions)

    async def end_env_sessions(self) -> None:
        """Say goodbye to the guests that have envs. Those with roles stay, so they can save."""
        await self._say_goodbye([session for session in self._sessions if not session.roles])

    async def _say_goodbye(self, sessions: list[Session]) -> None:
        goodbye = self._job.goodbye() or _JOB_FAILED
        async with open_tasks() as tasks:
            for session in sessions:
                tasks.start_soon(session.say_goodbye, goodbye)

    async def _serve_connection(self, board: Switchboard, sock: socket.socket, ip: str) -> None:
        """Serve a caller that has passed the handshake, until its trunk ends."""
        settings = self._endpoint.settings
        async with open_trunk(sock, is_caller=False, timeout=settings.timeout) as trunk:
            trunk.compress = settings.compress
            try:
                session = await self._wait_for_hello(trunk, ip)
            except Exception as error:
                self._report(ip, _describe_loss(error))
                return
            await anyio.lowlevel.checkpoint_if_cancelled()
            # A session outlasts the role's cancellation, to hear the guest's last stats. It ends
            # with its trunk, which `say_goodbye` closes.
            with anyio.CancelScope(shield=True):
                await self._run_session(board, session)

    async def _wait_for_hello(self, trunk: Trunk, ip: str) -> Session:
        link: Link[FromHead, FromGuest]
        with anyio.fail_after(self._endpoint.settings.timeout):
            _, link = await trunk.accept()
            hello = await link.expect(Hello)
        return Session(trunk, link, hello, ip)

    async def _run_session(self, board: Switchboard, session: Session) -> None:
        """Run a session to its end. Only a `UsageError`, which is the job's own fault, escapes."""
        self._sessions.append(session)
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(self._serve_calls, board, session)
                await self._converse(session)
                tasks.cancel_scope.cancel()
        except UsageError:
            await session.say_goodbye(_JOB_FAILED)
            raise
        except Exception as error:
            if not session.was_told_goodbye:
                was_accepted = session in self._admission.accepted
                self._report(session.name, _describe_loss(error), is_lost=was_accepted)
        finally:
            session.trunk.close()
            self._sessions.remove(session)
            self._admission.release(session)
            session.ended.set()

    async def _converse(self, session: Session) -> None:
        """Speak on the session's own link, until the guest has said goodbye."""
        goodbye = self._job.goodbye()
        if goodbye:
            await _turn_away(session, goodbye)
            return
        try:
            await self._admission.admit(session)
            await self._admission.take_stats_until_goodbye(session)
        except Refusal as refusal:
            self._report(session.name, f"was refused, as {refusal}")
            await _turn_away(session, Goodbye("refused", str(refusal)))
        except GuestLeft as left:
            if left.goodbye.outcome in ("refused", "failed"):
                self._report(session.name, f"could not go on, as {one_line(left.goodbye.reason)}")
            elif not session.was_told_goodbye:
                log.info("%s left", session.name)

    async def _serve_calls(self, board: Switchboard, session: Session) -> NoReturn:
        """Join each further link that the guest opens to the service that it names."""
        async with open_tasks() as tasks:
            while True:
                name, link = await session.trunk.accept()
                service: Service = Service(name)
                access = self._admission.check_call(session, service)
                validate = partial(access.validate, service)
                tasks.start_soon(
                    serve_proxy_link, board, name, link, validate, self._job.weights_gap
                )
        raise AssertionError("unreachable")

    def _report(self, guest: str, what: str, *, is_lost: bool = False) -> None:
        """Record a guest's fault with the job."""
        counts = {LOST_GUESTS: 1} if is_lost else {}
        self._job.take_stats(WorkerStats(counts=counts, faults=[Fault(f"the guest {guest}", what)]))

    def _status_nodes(self) -> tuple[Node, ...]:
        """Return the guests, as they are shown below this role in the supervision tree."""
        nodes = []
        for session in self._admission.allocations:
            state = "running" if session in self._admission.accepted else "starting"
            nodes.append(Node(session.name, state, 0, self._admission.summarize(session)))
        hidden = len(nodes) - _GUESTS_SHOWN
        if hidden > 0:
            nodes[_GUESTS_SHOWN:] = [Node(f"{hidden} more guests", "not shown")]
        return tuple(nodes)


async def _turn_away(session: Session, goodbye: Goodbye) -> None:
    """Say `goodbye`, and ignore all that the guest sends until it says its own."""
    async with shielded(partial(session.say_goodbye, goodbye)):
        while not isinstance(await session.link.receive(), Goodbye):
            pass


def _describe_loss(error: Exception) -> str:
    reason = error if isinstance(error, LinkBroken | WireError) else repr(error)
    return f"was lost: {one_line(reason)}"
