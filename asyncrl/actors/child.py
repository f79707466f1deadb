"""Inside a forked child: take a job from the parent, run it, and report how it went."""

import faulthandler
import io
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import anyio

from asyncrl.actors.breakpoints import refuse_breakpoints
from asyncrl.actors.log_relay import Relay
from asyncrl.actors.output import guard_process
from asyncrl.actors.specs import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.errors import RunFailed, SharedCopies, UsageError
from asyncrl.safe_text import safe_text
from asyncrl.wire import Link, LinkBroken, message, socket_link

FORWARDED = (UsageError, SharedCopies, RunFailed)
"""Errors that are raised again in the parent as what they were."""


BACKENDS = ("asyncio", "trio")


@message
class Job:
    """The parent's first message to a child: the pickled function, and the setting to run it in."""

    name: str
    incarnation: int
    cwd: bytes
    path: list[bytes]
    argv: list[bytes]
    log_levels: dict[str, int] | None
    function: bytes


@message
class Milestones:
    """A child's report of whether its actor has started, and has made progress."""

    started: bool
    progressed: bool


@message
class Crash:
    """A child's last message if its function raised. One that returned sends None."""

    kind: str
    error: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an error, in text that is safe to show."""
        text = "".join(traceback.format_exception(error))
        return cls(type(error).__name__, safe_text(str(error)), safe_text(text))


class Terminated(BaseException):
    """SIGTERM, raised inside blocking code that `interrupt_when` allowed it to interrupt."""


_interruptible: list[Callable[[], bool]] = []


def interrupt_when(condition: Callable[[], bool]) -> None:
    """Let SIGTERM raise `Terminated` whenever `condition()`: blocking code can't be cancelled."""
    _interruptible[:] = [condition]


def run_child(backend: str, descriptors: list[int]) -> None:
    """Run one job. `descriptors` are the link to the parent, a file for stacks, and the job's."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptors[0])
    faulthandler.enable(descriptors[1])
    # Chained to the default action, this signal writes the stack and then ends the process.
    faulthandler.register(signal.SIGUSR1, descriptors[1], chain=True)
    guard_process(streams=False)  # Those go through the parent.
    refuse_breakpoints()
    terminated = []

    def on_sigterm(*_: object) -> None:
        terminated.append(True)
        if any(condition() for condition in _interruptible):
            raise Terminated
        with suppress(OSError):
            control.shutdown(socket.SHUT_RD)  # Wakes the event loop, whichever it is.

    signal.signal(signal.SIGTERM, on_sigterm)
    options = {"use_uvloop": True} if backend == "asyncio" else {}
    with suppress(Terminated, LinkBroken):
        anyio.run(_serve, control, descriptors[2:], backend=backend, backend_options=options)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


async def _serve(control: socket.socket, inherited: list[int]) -> None:
    bell = Bell()
    work = anyio.CancelScope()
    async with open_tasks() as tasks:
        link = socket_link(control, tasks)
        job: Job = await link.receive()
        os.chdir(job.cwd)
        sys.path[:] = map(os.fsdecode, job.path)
        sys.argv[:] = map(os.fsdecode, job.argv)
        actor = Actor(job.name, job.incarnation, notify=bell.ring)
        tasks.start_soon(_cancel_when_asked, link, work)
        tasks.start_soon(_forward_milestones, link, actor, bell)
        relay = None if job.log_levels is None else Relay(job.log_levels)
        if relay:
            tasks.start_soon(relay.run, link)
        crash = None
        try:
            with work:
                await _Unpickler(job.function, inherited).load()(actor)
        except Exception as error:
            crash = Crash.of(error)
        with suppress(LinkBroken):
            if relay:
                await relay.send_all(link)
            await link.send(Milestones(actor.has_started, actor.has_progressed))
            await link.send(crash)
        tasks.cancel_scope.cancel()


async def _cancel_when_asked(link: Link, work: anyio.CancelScope) -> None:
    with suppress(LinkBroken):
        await link.receive()
    work.cancel()


async def _forward_milestones(link: Link, actor: Actor, bell: Bell) -> None:
    told = Milestones(False, False)

    def has_changed() -> bool:
        return told != Milestones(actor.has_started, actor.has_progressed)

    with suppress(LinkBroken):
        while True:
            await bell.until(has_changed)
            told = Milestones(actor.has_started, actor.has_progressed)
            await link.send(told)


@dataclass(frozen=True)
class Inherited:
    """An open file or socket. Inside a process's function, it arrives open in the child."""

    descriptor: int


class _Unpickler(pickle.Unpickler):
    """Unpickles a child's function, giving each `Inherited` its descriptor in this process."""

    def __init__(self, data: bytes, inherited: list[int]) -> None:
        super().__init__(io.BytesIO(data))
        self._inherited = inherited

    def persistent_load(self, pid: Any) -> Inherited:
        return Inherited(self._inherited[pid])
