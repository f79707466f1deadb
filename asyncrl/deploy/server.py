"""`open_server`, which gives outside simulators a trained policy's actions over TCP.

See docs/deployment.md.
"""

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
from asyncrl.algorithms.joint_policy import build_policy
from asyncrl.cluster.endpoint import can_keep_credentials, keep_credentials
from asyncrl.concurrency import open_tasks
from asyncrl.config.layers import Layer, check, differences, merge
from asyncrl.config.schema import InferenceSettings, Seed
from asyncrl.config.simulator_schema import ClientSettings
from asyncrl.data.seeds import derive_seed
from asyncrl.deploy.clients import Clients
from asyncrl.deploy.served_policy import ServedPolicy
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import TO_DEPLOY, SessionSettings, resolve_session
from asyncrl.errors import RunFailed, UsageError
from asyncrl.files import state_folder
from asyncrl.roles.batching import Batching
from asyncrl.runtime.placement import limiting_threads
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.storage import checkpoints
from asyncrl.storage.compatibility import OF_LEARNING_ONLY
from asyncrl.storage.layout import TOKEN
from asyncrl.storage.load_policy import TrainedPolicy, open_policy
from asyncrl.wire.addresses import Address, listen_at, own_ip
from asyncrl.wire.credentials import TOKEN_VARIABLE, Credentials, given_token

log = logging.getLogger("asyncrl")

LISTEN = "127.0.0.1:7470"
SERVE = "serve"
"""The folder, in the run's, of a token and a certificate that let nobody join the run."""


class ServerSettings(SessionSettings, ClientSettings):
    """The settings of `serve`, which docs/deployment.md describes."""

    listen: str = Field(LISTEN, coerce_numbers_to_str=True)
    reload: float | None = Field(1.0, ge=0.001)
    inference: InferenceSettings = InferenceSettings()
    seed: Seed | None = None
    algo: Any = None
    encoder: Any = None


@dataclass
class Server:
    """A running server, as `open_server` gives it."""

    address: tuple[str, int]
    checkpoint: Path
    """The one whose weights act. It changes as newer ones are taken up."""
    token: str | None = field(default=None, repr=False)
    """What clients must prove that they hold, if anything."""


def open_server(
    source: str | os.PathLike[str], **settings: Any
) -> AbstractAsyncContextManager[Server]:
    """Serve a checkpoint, or a run's newest as they come, while the block runs."""
    return start_server(source, [Layer("the arguments", settings)])


@asynccontextmanager
async def start_server(
    source: str | os.PathLike[str], layers: Sequence[Layer]
) -> AsyncIterator[Server]:
    """Do as `open_server` does, with settings in layers."""
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"can't serve {source!r:.80}. Give the path of a run or a checkpoint.")
    settings = check(ServerSettings, merge(layers), layers)
    if settings.statistics or any(settings.monitor.model_dump().values()):
        raise UsageError("serve keeps no statistics. Give it record.dir, or use open_deployment.")
    source = Path(source).expanduser()
    runner = _ServerRunner(source, settings)
    allow_descriptors(2 * settings.clients)
    with limiting_threads(), listen_at(Address.parse(settings.listen)) as listener:
        credentials = _choose_credentials(listener, settings, checkpoints.run_of(source) / SERVE)
        server = Server(
            address=listener.getsockname()[:2],
            checkpoint=runner.first_checkpoint,
            token=credentials.token if credentials else None,
        )
        async with open_tasks() as tasks:
            tasks.start_soon(runner.supervise, listener, credentials)
            if settings.reload:
                tasks.start_soon(runner.follow_run, server, settings.reload)
            yield server
            tasks.cancel_scope.cancel()


def _choose_credentials(
    listener: socket.socket, settings: ServerSettings, folder: Path
) -> Credentials | None:
    """Return the token and any TLS that clients need, and log where the token is kept."""
    is_loopback = own_ip(listener).is_loopback
    tls = settings.uses_tls(is_loopback=is_loopback)
    if not settings.token:
        return None
    if folder.is_symlink():
        raise UsageError(f"{folder} is a symbolic link. Remove it, and a new token is made.")
    folder = _credentials_folder(folder, settings, tls=tls)
    credentials = keep_credentials(folder, settings, tls=tls)
    where = TOKEN_VARIABLE if given_token() else folder / TOKEN
    log.info("clients need the token in %s, and %s", where, "TLS" if tls else "no TLS")
    return replace(credentials, takes_plain_token=is_loopback and not tls)


def _credentials_folder(in_run: Path, settings: ServerSettings, *, tls: bool) -> Path:
    """Return where to keep the token: `in_run`, unless that is read-only or another user's."""
    with suppress(OSError):
        in_run.mkdir(0o700, exist_ok=True)
        if can_keep_credentials(in_run, settings, tls=tls):
            return in_run
    in_state = state_folder() / SERVE / hashlib.sha256(bytes(in_run.resolve())).hexdigest()[:16]
    with suppress(OSError):  # It isn't needed if both the token and the certificate were given.
        in_state.mkdir(0o700, parents=True, exist_ok=True)
    return in_state


def _differ_only_in_weights(first: TrainedPolicy, second: TrainedPolicy) -> bool:
    keys = ("algo", "model", "wrappers")
    old, new = ({key: policy.settings[key] for key in keys} for policy in (first, second))
    same_settings = all(name in OF_LEARNING_ONLY for name, _, _ in differences(old, new))
    return same_settings and first.spaces == second.spaces


class _ServerRunner:
    """Loads the policy, keeps it serving through faults, and gives it a run's newer weights."""

    def __init__(self, source: Path, settings: ServerSettings) -> None:
        self._source = source
        self._settings = settings
        self.first_checkpoint, _ = checkpoints.locate(source)
        self._trained = self._load(self.first_checkpoint, trust=settings.trust)
        self._weights = dict(self._trained.weights)  # The newest, for a restart to begin with.
        self._served: ServedPolicy | None = None
        self._session_spec = resolve_session(self._trained, settings)
        self._faults = FaultLog()
        # Refuse now what would fail every client.
        Session(self._session_spec, self._faults.add).close()

    async def supervise(self, listener: socket.socket, credentials: Credentials | None) -> None:
        """Serve until cancelled, and restart a policy that raises.

        Its clients' memories are lost with it, so they are disconnected and must call again.
        """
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

    async def follow_run(self, server: Server, interval: float) -> None:
        """Look for a newer checkpoint every `interval` seconds, and serve it if it fits."""
        last_seen = self.first_checkpoint
        while True:
            await anyio.sleep(interval)
            found = checkpoints.numbered(self._source)
            if not found or found[-1] == last_seen:
                continue
            last_seen = found[-1]
            try:
                newer = await anyio.to_thread.run_sync(self._load, last_seen)
                if not _differ_only_in_weights(newer, self._trained):
                    raise UsageError("it has other spaces, wrappers, model or algorithm")
            except UsageError as error:
                log.warning("%s is passed over: %s", last_seen, error)
                continue
            if self._session_spec.wrapper_statistics:
                self._session_spec.wrapper_statistics.update(newer.wrapper_statistics)
            self._weights = dict(newer.weights)
            if self._served:
                self._served.set_weights(self._weights, explore=self._session_spec.explore)
            server.checkpoint = last_seen
            log.info("now serving %s", last_seen)

    def _load(self, path: Path, *, trust: bool = False) -> TrainedPolicy:
        """Load a checkpoint. Only the first gets `trust`, so later ones may name nothing new."""
        settings = self._settings
        overrides = {
            "algo": settings.algo,
            "model": {"encoder": settings.encoder},
            "wrappers": settings.wrappers,
        }
        policy = open_policy(path, TO_DEPLOY, overrides, seed=settings.seed, trust=trust)
        return policy.of_actor(settings.actor)

    async def _serve(
        self, listener: socket.socket, credentials: Credentials | None, actor: Actor
    ) -> None:
        """Build the policy afresh, and serve clients with it until it raises."""
        trained = self._trained
        settings = self._settings
        seed = derive_seed(trained.agent.seed, "policy", actor.incarnation)
        self._served = ServedPolicy(
            build_policy(trained.kind, replace(trained.agent, seed=seed), trained.spaces),
            trained.spaces.action,
            Batching(**settings.inference.model_dump(exclude={"place"})),
            streams=settings.clients,
        )
        self._served.set_weights(self._weights, explore=self._session_spec.explore)
        clients = Clients(capacity=settings.clients, on_fault=self._faults.add)
        clients.start(self._session_spec, self._served)
        async with open_tasks() as tasks:
            tasks.start_soon(self._served.act_forever, actor)
            await clients.serve(listener, credentials)
