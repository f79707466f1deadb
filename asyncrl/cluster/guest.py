"""`join`: call the head until it answers, run what it allocates, and call again if it goes.

This is the guest's side of each session. The head's side is in `admission`.
"""

import logging
import math
import random
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import anyio
from anyio.abc import TaskGroup, TaskStatus
from pydantic import BeforeValidator, Field, PositiveFloat

from asyncrl.actors.descriptors import keep_from_forks
from asyncrl.actors.platform import granted_cpus
from asyncrl.algorithms.settings import Section
from asyncrl.cluster.guest_spec import GuestSpec, resolve_guest_spec
from asyncrl.cluster.guest_system import GuestSystem, open_guest_system
from asyncrl.cluster.protocol import (
    GOODBYE_TIMEOUT,
    PROTOCOL,
    SESSION,
    Accepted,
    Allocation,
    Code,
    CodeRequest,
    ComponentName,
    FromGuest,
    FromHead,
    Goodbye,
    Hello,
    Prepared,
    Welcome,
)
from asyncrl.concurrency import open_tasks
from asyncrl.config.cluster_schema import MAX_ENVS, MAX_WORKERS
from asyncrl.config.layers import Layer, check, flatten, merge
from asyncrl.errors import RunFailed, UsageError, one_line, suggest
from asyncrl.wire import Link, LinkBroken
from asyncrl.wire.addresses import Address
from asyncrl.wire.credentials import TOKEN_VARIABLE, client_credentials, given_token
from asyncrl.wire.handshake import PATIENCE, call
from asyncrl.wire.trunk import Trunk, open_trunk

log = logging.getLogger("asyncrl")

Expected = TypeVar("Expected")
SessionLink = Link[FromGuest, FromHead]

_MIN_BACKOFF = 0.05
_MAX_BACKOFF = 3.0
"""The bounds, in seconds, of the wait between two calls to the head."""
_LAST_STATS_TIMEOUT = 1.0
"""Seconds for which a guest that is leaving puts off its goodbye, while its workers stop."""

_OVERRIDABLE = (
    "env",
    "env_config",
    "wrappers",
    "algo",
    "model.encoder",
    "replay.factory",
    "device",
    "learner.threads",
    "faults",
    "record",
)
"""The job's settings that may differ from host to host."""


async def join(address: str, *, token: str | None = None, **settings: Any) -> None:
    """Make this host a guest of the run or pool at `address`, and return when that has ended.

    `token` is by default the variable ASYNCRL_TOKEN. Cancelling this leaves in good order.
    """
    await start_guest(address, token, [Layer("the arguments", settings)])


async def start_guest(address: str, token: str | None, given: Sequence[Layer]) -> None:
    """Join a head with layers of settings, as `join` and the command do."""
    async with open_tasks() as tasks:
        await _Guest(address, token, given, tasks).run()
        tasks.cancel_scope.cancel()


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [value]
    return value or []


class GuestSettings(Section):
    """The arguments of `join` that are about the guest itself. docs/clusters.md explains each."""

    workers: int | None = Field(None, ge=0, le=MAX_WORKERS)
    envs: int | None = Field(None, ge=1, le=MAX_ENVS)
    role: Annotated[
        list[Literal["replay", "inference", "learner"]],
        BeforeValidator(_as_list),
    ] = Field(default_factory=list)
    allow_code: bool = False
    allow_env: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    tls: bool = True
    authority: Path | None = None
    patience: PositiveFloat | None = 600.0


def read_settings(given: Sequence[Layer]) -> tuple[GuestSettings, Layer]:
    """Split `join`'s arguments into the guest's settings, and the job's that differ here."""
    overrides: dict[str, Any] = merge(given)
    own = {key: overrides.pop(key) for key in overrides.keys() & GuestSettings.model_fields.keys()}
    settings = check(GuestSettings, own, given)
    for name, _ in flatten(overrides):
        if not any(f"{name}.".startswith(f"{known}.") for known in _OVERRIDABLE):
            hint = suggest(name, [*GuestSettings.model_fields, *_OVERRIDABLE])
            raise UsageError(f"a guest can't set '{name}': the head decides the rest. {hint}")
    if settings.role and (settings.envs or settings.workers is not None):
        raise UsageError("a guest has either a role or envs. For both, start two on this host.")
    if settings.authority and not settings.tls:
        raise UsageError("an authority is of no use without TLS. Leave one of them out.")
    return settings, Layer("the guest's settings", overrides)


class _HeadSaidGoodbye(Exception):
    """The head has ended the session, which it may do at any step."""

    def __init__(self, goodbye: Goodbye) -> None:
        self.goodbye = goodbye


@dataclass(frozen=True)
class _RunningSystem:
    """A guest's actors, with the means to stop the task that runs them."""

    system: GuestSystem
    scope: anyio.CancelScope
    stopped: anyio.Event


class _Guest:
    """One call of `join`. Its actors run in `tasks`, so that they can outlast a session."""

    def __init__(
        self, address: str, token: str | None, given: Sequence[Layer], tasks: TaskGroup
    ) -> None:
        self._settings, self._overrides = read_settings(given)
        self._address = Address.parse(str(address))
        token = (token or "").strip() or given_token()
        if not token:
            raise UsageError(
                f"there is no token. Set {TOKEN_VARIABLE} to the contents of the file `token` in "
                "the run's folder."
            )
        self._credentials = client_credentials(
            token, tls=self._settings.tls, authority=self._settings.authority
        )
        self._tasks = tasks
        self._random = random.Random()
        self._backoff = 0.0
        self._former: Allocation | None = None
        self._running: _RunningSystem | None = None
        self._has_worked = False
        self._system_failure: Exception | None = None

    async def run(self) -> None:
        """Hold one session after another, until the job has ended or won't have this guest."""
        while True:
            try:
                sock = await self._call_head()
                async with open_trunk(sock, is_caller=True, timeout=PATIENCE) as trunk:
                    goodbye = await self._run_session(trunk)
            except LinkBroken as error:
                log.warning("lost the head: %s. Calling again.", error)
                if self._settings.role:  # The head has taken it back.
                    await self._stop_system()
                continue
            if goodbye.outcome == "refused":
                raise UsageError(f"the head refused this guest: {one_line(goodbye.reason)}")
            if goodbye.outcome == "failed":
                raise RunFailed(f"the run has failed: {one_line(goodbye.reason)}.")
            if goodbye.outcome == "done":
                log.info("the run has ended")
                return
            log.info("the run has paused. Waiting for it to be resumed.")
            self._backoff = _MAX_BACKOFF / 4

    async def _call_head(self) -> socket.socket:
        """Call until a handshake succeeds. Raise `RunFailed` when `patience` has run out.

        The wait between calls doubles until the guest is accepted. It is jittered, so that guests
        that lost the head together come back one by one.
        """
        patience = self._settings.patience or math.inf
        failure = None
        with anyio.move_on_after(patience):
            while True:
                await anyio.sleep(self._backoff * self._random.uniform(0.5, 1))
                self._backoff = min(max(2 * self._backoff, _MIN_BACKOFF), _MAX_BACKOFF)
                try:
                    sock = await call(self._address, PROTOCOL, self._credentials)
                    keep_from_forks(sock)
                    return sock
                except OSError as error:
                    reason = error.strerror or str(error) or "no answer"
                    if failure is None:
                        log.warning("can't reach %s yet: %s. Trying on.", self._address, reason)
                    failure = reason
        raise RunFailed(
            f"could not reach {self._address} for {patience:g} s: {failure or 'no answer'}. "
            "Check that the head runs, and the address."
        )

    async def _run_session(self, trunk: Trunk) -> Goodbye:
        """Run a session until the head says goodbye, and return that.

        Whatever ends it, the head is sent the last stats and a goodbye, if it can be reached.
        """
        link: SessionLink = trunk.open(SESSION.name)
        system = None
        failure = None
        try:
            welcome = await self._say_hello(trunk, link)
            system = await self._ensure_system(welcome, link)
            await self._serve_head(system, trunk, link)
        except _HeadSaidGoodbye as ending:
            if system:  # Its envs may close too slowly for the head to wait.
                with suppress(LinkBroken):
                    await system.send_stats(link)
            await self._stop_system()
            return ending.goodbye
        except Exception as error:
            failure = error
            raise
        except BaseException:
            failure = self._system_failure  # If there is one, it is what has cancelled this task.
            if system and system.allocation.envs:  # Workers report their last steps as they stop.
                with anyio.move_on_after(_LAST_STATS_TIMEOUT, shield=True):
                    await self._stop_system()
            raise
        finally:
            await _say_goodbye(link, system, failure)

    async def _say_hello(self, trunk: Trunk, link: SessionLink) -> Welcome:
        hello = Hello(
            name=socket.gethostname(),
            roles=sorted(set(self._settings.role)),
            cpus=granted_cpus(),
            workers=self._settings.workers,
            envs=self._settings.envs,
            former=self._former,
        )
        await link.send(hello)
        welcome = await _expect(link, Welcome)
        trunk.timeout = welcome.connection.timeout
        trunk.compress = welcome.connection.compress
        self._former = welcome.allocation
        return welcome

    async def _ensure_system(self, welcome: Welcome, link: SessionLink) -> GuestSystem:
        """Return running actors for the allocation. If that is as before, they are the same."""
        if self._running and self._running.system.allocation == welcome.allocation:
            return self._running.system
        await self._stop_system()
        spec = await resolve_guest_spec(
            welcome,
            self._overrides,
            roles=self._settings.role,
            fetch_code=partial(_fetch_code, link) if self._settings.allow_code else None,
            allowed_variables=self._settings.allow_env,
        )
        # Starting never waits. The shield keeps a cancellation from cutting short its clean-up.
        with anyio.CancelScope(shield=True):
            running: _RunningSystem = await self._tasks.start(self._run_system, spec)
        self._running = running
        return running.system

    async def _serve_head(self, system: GuestSystem, trunk: Trunk, link: SessionLink) -> NoReturn:
        """Say `Prepared`, and once accepted, let the actors use the trunk."""

        async def say_prepared() -> None:
            spaces = await system.describe_spaces()
            await trunk.measure_round_trip()  # It decides where inference runs.
            await link.send(Prepared(spaces))

        async with open_tasks() as tasks:
            tasks.start_soon(system.keep_sending_stats, link)
            tasks.start_soon(say_prepared)  # In a task, as the head may say goodbye meanwhile.
            await _expect(link, Accepted)
            system.connect(trunk)
            self._backoff = 0.0
            log.info("joined %s", self._address)
            await _expect(link, Goodbye)  # `_expect` raises at a goodbye, as at any time.
        raise AssertionError("unreachable")

    async def _run_system(self, spec: GuestSpec, task_status: TaskStatus[_RunningSystem]) -> None:
        stopped = anyio.Event()
        try:
            with anyio.CancelScope() as scope:
                async with open_guest_system(spec, has_worked=self._has_worked) as system:
                    task_status.started(_RunningSystem(system, scope, stopped))
                    await system.run()
        except Exception as error:
            self._system_failure = error
            raise
        finally:
            stopped.set()

    async def _stop_system(self) -> None:
        running = self._running
        if running:
            self._running = None
            self._has_worked = running.system.has_worked()
            running.scope.cancel()
            await running.stopped.wait()


async def _expect(link: SessionLink, kind: type[Expected]) -> Expected:
    """Return the head's next message, which must be a `kind`, or raise `_HeadSaidGoodbye`."""
    message = await link.receive()
    if isinstance(message, Goodbye):
        raise _HeadSaidGoodbye(message)
    if not isinstance(message, kind):
        raise LinkBroken(f"it sent a {type(message).__name__} out of turn")
    return message


async def _fetch_code(link: SessionLink, component: ComponentName) -> bytes:
    await link.send(CodeRequest(component))
    code = await _expect(link, Code)
    return code.pickled


async def _say_goodbye(
    link: SessionLink, system: GuestSystem | None, failure: Exception | None
) -> None:
    """Send the last stats and a goodbye, even if cancelled, and wait for the head to hang up."""
    goodbye = Goodbye("done")
    if failure is not None:
        first_line, _, _ = str(failure).partition("\n")
        goodbye = Goodbye("failed", first_line)
    with anyio.move_on_after(GOODBYE_TIMEOUT, shield=True), suppress(LinkBroken):
        if system:
            await system.send_stats(link)
        await link.send(goodbye)
        while True:
            await link.receive()
