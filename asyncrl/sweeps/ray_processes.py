"""Start one of several runs on a node that Ray chooses, and resume it elsewhere if that is lost.

The run is an ordinary one, in a child of a Ray actor. It writes its own folder, which every node
must see at the same path, so no metrics or checkpoints pass through Ray.
"""

import logging
import os
import pickle
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NoReturn

import anyio
import cloudpickle
from anyio.from_thread import start_blocking_portal

from asyncrl.actors import ProcessDied
from asyncrl.cluster import ray_actors
from asyncrl.concurrency import open_tasks
from asyncrl.config import registry
from asyncrl.config.cluster_schema import RaySettings
from asyncrl.errors import RunFailed, UsageError
from asyncrl.secret_values import fill_secrets, variables_in
from asyncrl.storage.layout import STATUS
from asyncrl.sweeps.processes import (
    GRACE,
    POLL,
    RunProcess,
    RunRequest,
    Starter,
    open_local_starter,
)

log = logging.getLogger("asyncrl")

_ATTEMPTS = 4  # At one run, if its actor or its process keeps dying.
_LONGEST_CACHING = 90.0  # Seconds. By default, NFS may show a folder as it was 60 s ago.


@dataclass(frozen=True, kw_only=True)
class _Order:
    """What an actor is sent. The `request` can be unpickled once it has the `cwd` and `path`."""

    cwd: Path
    path: list[str]
    marker: Path
    """A new file beside the run's folder. A node that lacks it has another filesystem."""
    variables: list[str]
    """The environment variables that the runs need."""
    sinks: list[str]
    """And the built-in sinks, each of which needs an extra."""
    request: bytes


@dataclass(frozen=True)
class _End:
    """How a run's process ended."""

    failure: UsageError | RunFailed | ProcessDied | None
    status: bytes | None
    """The run's `status.json`, as its node last saw it."""


@asynccontextmanager
async def open_ray_starter(needs: RaySettings, stored: Mapping[str, Any]) -> AsyncIterator[Starter]:
    """Yield a starter of runs on Ray, to which this process has connected.

    `stored` are the settings that the runs share, as a run would store them.

    A node that can't run them ends the whole block, since that says nothing of any run's settings.
    """

    async def fail(error: Exception) -> None:
        raise error

    async def end_all(error: Exception) -> NoReturn:
        outer.start_soon(fail, error)
        await anyio.sleep_forever()
        raise AssertionError("unreachable")

    @asynccontextmanager
    async def start(request: RunRequest) -> AsyncIterator[RunProcess]:
        run = _RemoteRun(request, needs, stored, end_all)
        async with open_tasks() as tasks:
            tasks.start_soon(run.attend)
            yield run
            tasks.cancel_scope.cancel()

    async with open_tasks() as outer:
        yield start


class _RemoteRun:
    """A run on Ray, through however many actors it takes."""

    def __init__(
        self,
        request: RunRequest,
        needs: RaySettings,
        stored: Mapping[str, Any],
        end_all: Callable[[Exception], Awaitable[NoReturn]],
    ) -> None:
        self.pid: int | None = None
        self._request = request
        self._needs = needs
        self._stored = stored
        self._end_all = end_all
        self._ended = anyio.Event()
        self._failure: Exception | None = None

    async def wait(self) -> None:
        await self._ended.wait()
        if self._failure is not None:
            raise self._failure

    async def attend(self) -> None:
        """See the run to its end. If this is cancelled, the run saves and stops."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self._failure = await self._run_in_new_actor()
                break
            except ProcessDied as loss:
                self._failure = loss
                if attempt < _ATTEMPTS:
                    log.warning("%s %s. It goes on in a new actor", self._request.folder, loss)
                elif self.pid is None:
                    await self._end_all(
                        RunFailed(
                            "Ray can't start a run. Install the same Python and packages on every "
                            f"node. Ray says: {loss.details}"
                        )
                    )
        self._ended.set()

    async def _run_in_new_actor(self) -> Exception | None:
        """Return the run's own failure, if any.

        Raise `ProcessDied` if Ray loses the actor, or if the run's process dies, as it does first
        when a node shuts down.
        """
        actor = ray_actors.start_actor(_RunActor, self._needs)
        try:
            public_key = await ray_actors.wait_for_result(actor.public_key.remote())
            folder = self._request.folder
            folder.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=folder.parent, prefix=".ray-") as marker:
                order = _Order(
                    cwd=Path.cwd(),
                    path=list(map(str, sys.path)),
                    marker=Path(marker.name),
                    variables=[name for name in variables_in(self._stored) if name in os.environ],
                    sinks=[name for name in self._stored["sinks"] if name.isalpha()],
                    request=cloudpickle.dumps(self._request),
                )
                encrypted = ray_actors.encrypt(pickle.dumps(order), public_key)
                started = await ray_actors.wait_for_result(actor.start.remote(encrypted))
            if isinstance(started, UsageError):
                await self._end_all(started)
            self.pid = started
            try:
                end: _End = await ray_actors.wait_for_result(actor.wait.remote())
            finally:
                await ray_actors.wait_for_end(actor.stop.remote(), GRACE)
        finally:
            ray_actors.kill_actor(actor)
        if isinstance(end.failure, ProcessDied):
            raise end.failure
        with anyio.move_on_after(_LONGEST_CACHING):
            while _read_status(folder) != end.status:
                await anyio.sleep(POLL)
        return end.failure


class _RunActor:
    """The Ray actor that is a run's parent. It returns errors, so that Ray doesn't wrap them."""

    def __init__(self) -> None:
        self._recipient = ray_actors.Recipient()
        self._stack = ExitStack()

    def public_key(self) -> bytes:
        return self._recipient.public_key

    def start(self, encrypted: ray_actors.Encrypted) -> int | UsageError | None:
        """Start the run, and return its process's id."""
        order: _Order = pickle.loads(self._recipient.decrypt(encrypted))
        try:
            request = _prepare_node(order)
        except UsageError as error:
            return UsageError(f"Ray's node {os.uname().nodename} can't train these runs: {error}")
        self._folder = request.folder
        self._portal = self._stack.enter_context(start_blocking_portal())
        in_portal = self._portal.wrap_async_context_manager
        starter = self._stack.enter_context(in_portal(open_local_starter()))
        self._process = self._stack.enter_context(in_portal(starter(request)))
        return self._process.pid

    def wait(self) -> _End:
        """Wait for the run's end."""
        failure: UsageError | RunFailed | ProcessDied | None = None
        try:
            self._portal.call(self._process.wait)
        except ProcessDied as death:
            failure = death
        except (UsageError, RunFailed) as error:
            failure = type(error)(f"on {os.uname().nodename}, {error}")
        return _End(failure, _read_status(self._folder))

    def stop(self) -> None:
        """Have the run save and stop, unless it has ended."""
        self._stack.close()


def _prepare_node(order: _Order) -> RunRequest:
    """Make this process like the sweep's own. Raise `UsageError` if the node lacks anything."""
    is_shared = {order.cwd: order.cwd.is_dir(), order.marker.parent: order.marker.exists()}
    for folder in is_shared:
        if not is_shared[folder]:
            raise UsageError(
                f"it doesn't share {folder}. Put the current folder and --dir on a filesystem "
                "that all nodes have at the same path."
            )
    os.chdir(order.cwd)
    sys.path += [entry for entry in order.path if entry not in sys.path]
    os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it, but a run deals out its own threads.
    fill_secrets([f"${{env:{name}}}" for name in order.variables])
    for sink in order.sinks:
        registry.find_sink(sink, stored=False)
    try:
        request: RunRequest = pickle.loads(order.request)
        request.recipe.creator()
    except ImportError as error:
        raise UsageError(f"{error}. Install the same packages on every node.") from None
    return request


def _read_status(folder: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return (folder / STATUS).read_bytes()
    return None
