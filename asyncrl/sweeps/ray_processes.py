"""Start one of several runs on a node that Ray chooses, and resume it elsewhere if that is lost.

The run is an ordinary one, in a child of a Ray actor. It writes its own folder, which every node
must see at the same path, so no metrics or checkpoints pass through Ray.
"""

import logging
import os
import pickle
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NoReturn

import anyio
import cloudpickle
from anyio.from_thread import start_blocking_portal

from asyncrl.actors import ProcessDied
from asyncrl.cluster import ray_actors
from asyncrl.concurrency import open_tasks
from asyncrl.config.cluster_schema import RaySettings
from asyncrl.errors import RunFailed, UsageError
from asyncrl.sweeps.processes import GRACE, RunProcess, RunRequest, Starter, open_local_starter

log = logging.getLogger("asyncrl")

_ATTEMPTS = 4  # At one run, if Ray keeps losing its actor.
_LOST_LOCK_TIMEOUT = 120.0  # NFS keeps a dead host's locks for 90 s, by default.


@dataclass(frozen=True, kw_only=True)
class _Order:
    """What an actor is sent. The `request` can be unpickled once it has the `cwd` and `path`."""

    cwd: Path
    path: list[str]
    marker: Path
    """A new file beside the run's folder. A node that lacks it has another filesystem."""
    request: bytes


@asynccontextmanager
async def open_ray_starter(needs: RaySettings) -> AsyncIterator[Starter]:
    """Yield a starter of runs on Ray, to which this process has connected.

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
        run = _RemoteRun(request, needs, end_all)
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
        end_all: Callable[[Exception], Awaitable[NoReturn]],
    ) -> None:
        self.pid: int | None = None
        self._request = request
        self._needs = needs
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
                    self._request = replace(self._request, lock_timeout=_LOST_LOCK_TIMEOUT)
                elif self.pid is None:
                    await self._end_all(
                        RunFailed(
                            "Ray can't start a run. Install the same Python and packages on every "
                            f"node. Ray says: {loss.details}"
                        )
                    )
        self._ended.set()

    async def _run_in_new_actor(self) -> Exception | None:
        """Return the run's own failure, if any. Raise `ProcessDied` if Ray loses the actor."""
        actor = ray_actors.start_actor(_RunActor, self._needs)
        try:
            public_key = await ray_actors.wait_for_result(actor.public_key.remote())
            parent = self._request.folder.parent
            parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=parent, prefix=".ray-") as marker:
                order = _Order(
                    cwd=Path.cwd(),
                    path=list(map(str, sys.path)),
                    marker=Path(marker.name),
                    request=cloudpickle.dumps(self._request),
                )
                encrypted = ray_actors.encrypt(pickle.dumps(order), public_key)
                started = await ray_actors.wait_for_result(actor.start.remote(encrypted))
            if isinstance(started, UsageError):
                await self._end_all(started)
            self.pid = started
            try:
                failure: Exception | None = await ray_actors.wait_for_result(actor.wait.remote())
            finally:
                await ray_actors.wait_for_end(actor.stop.remote(), GRACE)
            return failure
        finally:
            ray_actors.kill_actor(actor)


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
        for folder, is_shared in (
            (order.marker.parent, order.marker.exists()),
            (order.cwd, order.cwd.is_dir()),
        ):
            if not is_shared:
                return UsageError(
                    f"Ray's node {os.uname().nodename} doesn't share {folder}. Put the current "
                    "folder and --dir on a filesystem that all nodes have at the same path."
                )
        os.chdir(order.cwd)
        sys.path += [entry for entry in order.path if entry not in sys.path]
        request = pickle.loads(order.request)
        self._portal = self._stack.enter_context(start_blocking_portal())
        in_portal = self._portal.wrap_async_context_manager
        starter = self._stack.enter_context(in_portal(open_local_starter()))
        self._process = self._stack.enter_context(in_portal(starter(request)))
        return self._process.pid

    def wait(self) -> Exception | None:
        """Wait for the run's end, and return what it failed with."""
        try:
            self._portal.call(self._process.wait)
        except (UsageError, RunFailed, ProcessDied) as error:
            return error
        return None

    def stop(self) -> None:
        """Have the run save and stop, unless it has ended."""
        self._stack.close()
