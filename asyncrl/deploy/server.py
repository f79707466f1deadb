"""`open_server`: answer outside simulators over TCP. See docs/deployment.md."""

import hashlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from pydantic import Field

from asyncrl.actors import Actor, Child, Escalation, Supervisor
from asyncrl.actors.descriptors import allow_descriptors
from asyncrl.actors.output import guard_output
from asyncrl.cluster.endpoint import can_keep_credentials, keep_credentials
from asyncrl.concurrency import open_tasks
from asyncrl.config.cluster_schema import TlsSettings
from asyncrl.config.layers import Layer, check, merge
from asyncrl.config.schema import InferenceSettings, Seed
from asyncrl.data.spaces import empty_column, leaves
from asyncrl.deploy.batcher import Batcher
from asyncrl.deploy.clients import Clients
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import TO_DEPLOY, SessionSettings, resolve_session
from asyncrl.errors import RunFailed, UsageError
from asyncrl.files import state_folder
from asyncrl.roles.inference import Batching, InferenceSpec
from asyncrl.roles.messages import Weights
from asyncrl.roles.weights import Publisher
from asyncrl.runtime.placement import sharing_cores
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import TOKEN
from asyncrl.storage.load_policy import TrainedPolicy, open_policy
from asyncrl.wire.addresses import Address, listen_at, own_ip
from asyncrl.wire.credentials import TOKEN_VARIABLE, Credentials, given_token

log = logging.getLogger("asyncrl")

LISTEN = "127.0.0.1:7470"
SERVE = "serve"
"""The folder, in the run's, of a token and a certificate that let nobody join the run."""
_LONGEST_UNROLL, _UNROLL_BYTES = 64, 1 << 26


class ServerSettings(SessionSettings, TlsSettings):
    listen: str = Field(LISTEN, coerce_numbers_to_str=True)
    token: bool = True
    tls: bool | None = None
    clients: int = Field(1000, ge=1, le=1 << 16)
    reload: float | None = Field(1.0, ge=0.001)
    inference: InferenceSettings = InferenceSettings()
    seed: Seed | None = None
    algo: Any = None
    encoder: Any = None


@dataclass
class Server:
    """Where it listens, and the checkpoint whose weights act."""

    address: tuple[str, int]
    checkpoint: Path
    token: str | None = field(default=None, repr=False)
    """What clients must prove that they hold, if anything."""


def open_server(
    source: str | os.PathLike[str], **settings: Any
) -> AbstractAsyncContextManager[Server]:
    """Serve a checkpoint, or a run's newest as they come, while the block runs."""
    return start_server(source, [Layer("the arguments", settings)])


@asynccontextmanager
async def start_server(
    source: str | os.PathLike[str], given: Sequence[Layer]
) -> AsyncIterator[Server]:
    """`open_server`, for settings in layers."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"can't serve {source!r:.80}. Give the path of a run or a checkpoint.")
    settings = check(ServerSettings, merge(given), given)
    if settings.statistics or any(settings.monitor.model_dump().values()):
        raise UsageError("serve keeps no statistics. Give it record.dir, or use open_deployment.")
    source = Path(source).expanduser()
    host = _Host(source, settings)
    allow_descriptors(2 * settings.clients)
    with sharing_cores(), listen_at(Address.parse(settings.listen)) as listener:
        credentials = _guard(listener, settings, checkpoints.run_of(source) / SERVE)
        host.server.address = listener.getsockname()[:2]
        host.server.token = credentials.token if credentials else None
        async with open_tasks() as tasks:
            tasks.start_soon(host.supervise, listener, credentials)
            if settings.reload:
                tasks.start_soon(host.follow_run, settings.reload)
            yield host.server
            tasks.cancel_scope.cancel()


def _guard(listener: socket.socket, settings: ServerSettings, folder: Path) -> Credentials | None:
    """Return what clients must prove, if anything."""
    is_private = own_ip(listener).is_loopback
    tls = bool(settings.certificate or not is_private) if settings.tls is None else settings.tls
    if not settings.token:
        if tls or not is_private:
            raise UsageError("token=false is only for loopback, with no TLS. Leave it out.")
        return None
    if folder.is_symlink():
        raise UsageError(f"{folder} is a symbolic link. Remove it, and a new token is made.")
    folder = _own_folder(folder, settings, tls=tls)
    credentials = keep_credentials(folder, settings, tls=tls)
    credentials = replace(credentials, takes_plain_token=is_private and not tls)
    where = TOKEN_VARIABLE if given_token() else folder / TOKEN
    log.info("clients need the token in %s, and %s", where, "TLS" if tls else "no TLS")
    return credentials


def _own_folder(folder: Path, settings: ServerSettings, *, tls: bool) -> Path:
    """Return where to keep the token: `folder`, unless that is read-only or another user's."""
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        if can_keep_credentials(folder, settings, tls=tls):
            return folder
    own = state_folder() / SERVE / hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    with suppress(OSError):  # It isn't needed if both the token and the certificate were given.
        own.mkdir(0o700, parents=True, exist_ok=True)
    return own


def _nature(policy: TrainedPolicy) -> tuple[Any, ...]:
    """All but its weights."""
    return policy.spaces, *(policy.settings[key] for key in ("algo", "model", "wrappers"))


class _Host:
    def __init__(self, source: Path, settings: ServerSettings) -> None:
        self._source, self._settings = source, settings
        path = checkpoints.locate(source)[0]
        self._policy = policy = self._load(path, trust=settings.trust)
        self.server = Server(("", 0), path)
        self._session = resolve_session(policy, settings, {})
        self._faults = FaultLog()
        Session(self._session, self._faults.add).close()  # Refuse now what would fail every client.
        self._publisher, self._version = Publisher(), 0
        self._publisher.publish(policy.spaces.describe(), Weights(0, dict(policy.weights)))

    async def supervise(self, listener: socket.socket, credentials: Credentials | None) -> None:
        """A policy that raises takes its clients' memories with it, so they must connect again."""
        supervisor = Supervisor(
            [Child("the policy", partial(self._serve, listener, credentials))],
            fatal=(UsageError,),
            on_exit=lambda exit: self._faults.add(Fault.of(exit.name, exit.error)),
        )
        try:
            with guard_output():
                await supervisor.run()
        except Escalation as escalation:
            raise RunFailed(f"{escalation}. The faults are logged above.") from escalation

    async def follow_run(self, interval: float) -> None:
        seen = self.server.checkpoint
        while True:
            await anyio.sleep(interval)
            if (newest := [seen, *checkpoints.numbered(self._source)][-1]) == seen:
                continue
            try:
                policy = await anyio.to_thread.run_sync(self._load, seen := newest)
                if _nature(policy) != _nature(self._policy):
                    raise UsageError("it has other spaces, wrappers, model or algorithm")
            except UsageError as error:
                log.warning("%s is passed over: %s", newest, error)
                continue
            if self._session.wrapper_statistics:
                self._session.wrapper_statistics.update(policy.wrapper_statistics)
            self._version += 1
            self._publisher.publish({}, Weights(self._version, dict(policy.weights)))
            self.server.checkpoint = newest
            log.info("now serving %s", newest)

    def _load(self, path: Path, *, trust: bool = False) -> TrainedPolicy:
        """Only the first checkpoint is accepted. A later one may name nothing new."""
        own = self._settings
        given = {"algo": own.algo, "model": {"encoder": own.encoder}, "wrappers": own.wrappers}
        policy = open_policy(path, TO_DEPLOY, given, seed=own.seed, trust=trust)
        return policy.of_actor(own.actor)

    async def _serve(
        self, listener: socket.socket, credentials: Credentials | None, actor: Actor
    ) -> None:
        policy, own, streams = self._policy, self._settings, range(self._settings.clients)
        batching = Batching(**own.inference.model_dump(exclude={"place"}))
        # Unrolls are thrown away here. Longer ones take more memory, and need fewer grants.
        size = sum(empty_column(leaf, 1).nbytes for _, leaf in leaves(policy.observation_space))
        unroll = min(max(_UNROLL_BYTES // (size * own.clients + 1), 1), _LONGEST_UNROLL)
        plan = InferenceSpec(
            policy.kind, policy.agent, streams, unroll, self._session.explore, False, batching
        )
        batcher = Batcher(plan, policy.spaces, self._publisher)
        async with open_tasks() as tasks:
            tasks.start_soon(batcher.run, actor)
            clients = Clients(self._session, batcher, own.clients, self._faults.add)
            await clients.serve(listener, credentials)
