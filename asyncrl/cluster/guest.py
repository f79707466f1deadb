"""`join`: call the head until it answers, do the work it gives, and call again if it goes."""

import logging
import math
import random
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from asyncrl.actors.descriptors import keep_from_forks
from asyncrl.actors.platform import granted_cpus
from asyncrl.cluster.guest_job import Work
from asyncrl.cluster.guest_settings import read_settings
from asyncrl.cluster.guest_spec import Planner
from asyncrl.cluster.protocol import (
    GOODBYE,
    PROTOCOL,
    SESSION,
    Accepted,
    Allocation,
    Code,
    Goodbye,
    Hello,
    Prepared,
    Want,
    Welcome,
)
from asyncrl.concurrency import open_tasks
from asyncrl.config.layers import Layer
from asyncrl.errors import RunFailed, UsageError, one_line
from asyncrl.wire import Link, LinkBroken
from asyncrl.wire.addresses import Address
from asyncrl.wire.credentials import TOKEN_VARIABLE, client_credentials, given_token
from asyncrl.wire.handshake import PATIENCE, call
from asyncrl.wire.trunk import Trunk, open_trunk

log = logging.getLogger("asyncrl")

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.05, 3.0


async def join(address: str, *, token: str | None = None, **settings: Any) -> None:
    """Lend this host to the run or pool at `address`, and return when that has ended.

    `token` is by default the variable ASYNCRL_TOKEN. Cancelling this leaves in good order.
    """
    await start_guest(address, token, [Layer("the arguments", settings)])


async def start_guest(address: str, token: str | None, given: Sequence[Layer]) -> None:
    """`join`, for settings in layers."""
    guest = _Guest(address, token, given)
    async with open_tasks() as tasks:
        await guest.stay(tasks)
        tasks.cancel_scope.cancel()


class _Dismissed(Exception):
    """The head has said `Goodbye`, which is the argument."""


class _Guest:
    def __init__(self, address: str, token: str | None, given: Sequence[Layer]) -> None:
        self._settings, self._own = read_settings(given)
        self._address = Address.parse(str(address))
        if not (token := (token or "").strip() or given_token()):
            raise UsageError(
                f"there is no token. Set {TOKEN_VARIABLE} to the contents of the file `token` in "
                "the run's folder."
            )
        self._credentials = client_credentials(
            token, tls=self._settings.tls, authority=self._settings.authority
        )
        self._random = random.Random()
        self._wait = 0.0
        self._former: Allocation | None = None
        self._work: Work | None = None
        self._has_worked = False
        self._working = anyio.CancelScope()
        self._stopped = anyio.Event()
        self._failure: Exception | None = None

    async def stay(self, tasks: TaskGroup) -> None:
        while True:
            try:
                async with open_trunk(
                    await self._call(), is_caller=True, timeout=PATIENCE
                ) as trunk:
                    goodbye = await self._session(trunk, tasks)
            except LinkBroken as error:
                log.warning("lost the head: %s. Calling again.", error)
                if self._settings.role:  # The head has taken it back.
                    await self._stop_work()
                continue
            if goodbye.how == "refused":
                raise UsageError(f"the head refused this guest: {one_line(goodbye.why)}")
            if goodbye.how == "failed":
                raise RunFailed(f"the run has failed: {one_line(goodbye.why)}.")
            if goodbye.how == "done":
                return log.info("the run has ended")
            log.info("the run has paused. Waiting for it to be resumed.")
            self._wait = _LONGEST_WAIT / 4

    async def _call(self) -> socket.socket:
        """The wait grows until a visit is accepted. It is jittered, so guests come one by one."""
        failure = None
        with anyio.move_on_after(patience := self._settings.patience or math.inf):
            while True:
                await anyio.sleep(self._wait * self._random.uniform(0.5, 1))
                self._wait = min(max(2 * self._wait, _FIRST_WAIT), _LONGEST_WAIT)
                try:
                    keep_from_forks(sock := await call(self._address, PROTOCOL, self._credentials))
                    return sock
                except OSError as error:
                    why = error.strerror or str(error) or "no answer"
                    if failure is None:
                        log.warning("can't reach %s yet: %s. Trying on.", self._address, why)
                    failure = why
        raise RunFailed(
            f"could not reach {self._address} for {patience:g} s: {failure or 'no answer'}. "
            "Check that the head runs, and the address."
        )

    async def _session(self, trunk: Trunk, tasks: TaskGroup) -> Goodbye:
        """Whatever ends it, the head is told, if it can be."""
        link, last_word, work = trunk.open(SESSION), Goodbye("done"), None
        try:
            work = await self._settle_in(trunk, link, tasks)
            async with open_tasks() as own:
                own.start_soon(self._present, work, trunk, link)
                await _hear(link, Accepted)
                work.connect(trunk)
                self._wait = 0.0
                log.info("joined %s", self._address)
                await _hear(link, Goodbye)
            raise AssertionError("unreachable")
        except _Dismissed as dismissal:
            goodbye: Goodbye = dismissal.args[0]
            if work:  # Its envs may close too slowly for the head to wait.
                with suppress(LinkBroken):
                    await work.stats.send(link)
            await self._stop_work()
            return goodbye
        except Exception as error:
            last_word = Goodbye("failed", str(error).partition("\n")[0])
            raise
        except BaseException:
            if self._failure:  # It is what has cancelled us.
                last_word = Goodbye("failed", str(self._failure).partition("\n")[0])
            raise
        finally:
            with anyio.move_on_after(GOODBYE, shield=True), suppress(LinkBroken):
                if work:
                    await work.stats.send(link)
                await link.send(last_word)
                while True:
                    await link.receive()

    async def _settle_in(self, trunk: Trunk, link: Link, tasks: TaskGroup) -> Work:
        """Return the work for the share that the head gives. If that is as before, it goes on."""
        settings, name = self._settings, socket.gethostname()
        counts = granted_cpus(), settings.workers, settings.envs
        await link.send(Hello(name, sorted(set(settings.role)), *counts, self._former))
        welcome = await _hear(link, Welcome)
        trunk.timeout, trunk.compress = welcome.cluster["timeout"], welcome.cluster["compress"]
        self._former = welcome.allocation
        if self._work and self._work.allocation == welcome.allocation:
            return self._work
        await self._stop_work()
        fetch = partial(_fetch, link) if settings.allow_code else None
        planner = Planner(welcome, self._own, fetch, settings.allow_env)
        work = await Work.plan(
            welcome,
            planner,
            settings.role,
            allows_code=settings.allow_code,
            had_worked=self._has_worked,
        )
        self._work, self._working, self._stopped = work, anyio.CancelScope(), anyio.Event()
        tasks.start_soon(self._run_work, work)
        return work

    async def _present(self, work: Work, trunk: Trunk, link: Link) -> None:
        async with open_tasks() as tasks:
            tasks.start_soon(work.stats.keep_sending, link)
            spaces = await work.spaces()
            await trunk.sound()
            await link.send(Prepared(spaces))

    async def _run_work(self, work: Work) -> None:
        try:
            with self._working:
                await work.run()
        except Exception as error:
            self._failure = error
            raise
        finally:
            self._stopped.set()

    async def _stop_work(self) -> None:
        if self._work:
            self._has_worked = self._work.has_worked()
            self._work = None
            self._working.cancel()
            await self._stopped.wait()


async def _hear(link: Link, expected: type[T]) -> T:
    if isinstance(news := await link.receive(), Goodbye):
        raise _Dismissed(news)
    if not isinstance(news, expected):
        raise LinkBroken(f"it sent a {type(news).__name__} out of turn")
    return news


async def _fetch(link: Link, part: str) -> bytes:
    await link.send(Want(part))
    return (await _hear(link, Code)).pickled
