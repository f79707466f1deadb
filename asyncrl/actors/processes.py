"""Run async functions in child processes, started by a fork server."""

import io
import json
import os
import pickle
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio
import cloudpickle
import sniffio

from asyncrl.actors import log_relay
from asyncrl.actors.child import BACKENDS, FORWARDED, Crash, Inherited, Job, Milestones
from asyncrl.actors.descriptors import allow_descriptors, keep_from_forks
from asyncrl.actors.families import kill_family, kill_group
from asyncrl.actors.forkserver import NUMBER
from asyncrl.actors.output import forward_output
from asyncrl.actors.platform import scratch_file
from asyncrl.actors.specs import Actor
from asyncrl.actors.stream_writer import standard_writer
from asyncrl.concurrency import open_tasks
from asyncrl.errors import UsageError
from asyncrl.wire import Link, LinkBroken, socket_link

ActorFunction = Callable[[Actor], Awaitable[object]]

_BOOT = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]); "
    "from asyncrl.actors.forkserver import main; main(*arguments)"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_POLITE = 0.5  # Seconds between asking a child to stop and interrupting it with SIGTERM.
_MAX_STACK = 1 << 14
_LAST_WORDS = 2.0  # Seconds for the children's output to end, once they have.


class ProcessDied(Exception):
    """A child process raised, exited or was killed. `details` is its traceback or last stack."""

    def __init__(self, reason: str, details: str = "", signal: str | None = None) -> None:
        super().__init__(reason)
        self.details = details
        self.signal = signal


class Process:
    """A running child, leader of its own process group."""

    def __init__(
        self, pid: int, status: socket.socket, link: Link, stacks: IO[bytes], actor: Actor
    ) -> None:
        self.pid = pid
        self._status = status
        self._link = link
        self._stacks = stacks
        self._actor = actor
        self._gone = anyio.Event()
        self._failure: Exception | None = None

    async def wait(self) -> None:
        """Wait until the child and its descendants are gone. Raise unless its function returned."""
        await self._gone.wait()
        if self._failure is not None:
            raise self._failure

    async def abort(self) -> str:
        """Kill the child, and return the stack it was in. Works even if it holds the GIL."""
        await self._signal(signal.SIGUSR1, patience=2.0)
        self.kill()
        await self._gone.wait()
        return self._read_stacks()

    def kill(self) -> None:
        """Have the child and its descendants killed now."""
        with suppress(OSError):
            self._status.send(b"k")

    async def stop(self, grace: float) -> None:
        """Cancel the child's function, then send SIGTERM, and kill after `grace` seconds."""
        with anyio.move_on_after(grace):
            with suppress(LinkBroken):
                await self._link.send("stop")
            with anyio.move_on_after(_POLITE):
                await self._gone.wait()
            await self._signal(signal.SIGTERM, patience=grace)
        self.kill()
        await self._gone.wait()

    async def _signal(self, number: int, patience: float) -> None:
        if not self._gone.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
            with anyio.move_on_after(patience):
                await self._gone.wait()

    async def _watch(self) -> None:
        """Wait for the child's end, and note why it ended."""
        verdict: list[Crash | None] = []
        async with open_tasks() as tasks:
            tasks.start_soon(self._listen, verdict)
            code = await _read_number(self._status)
            if code is None:
                kill_family(self.pid)
                kill_group(self.pid)
            # The link ends with the child, unless a descendant that we can't find holds it.
            tasks.cancel_scope.deadline = anyio.current_time() + 1
        self._failure = self._explain(code, verdict)
        self._gone.set()

    async def _listen(self, verdict: list[Crash | None]) -> None:
        """Handle the child's reports, and append its last message to `verdict`."""
        with suppress(LinkBroken):
            while isinstance(report := await self._link.receive(), Milestones | log_relay.Logged):
                if isinstance(report, log_relay.Logged):
                    log_relay.handle(report)
                    continue
                if report.started:
                    self._actor.started()
                if report.progressed:
                    self._actor.progressed()
            verdict.append(report)

    def _explain(self, code: int | None, verdict: list[Crash | None]) -> Exception | None:
        """Return the error to raise for how the child ended, or None if its function returned."""
        if verdict and (crash := verdict[0]):
            for kind in FORWARDED:
                if kind.__name__ == crash.kind:
                    return kind(crash.error)
            return ProcessDied(f"raised {crash.kind}: {crash.error}", crash.traceback)
        if code is None:
            return ProcessDied("lost its fork server")
        if code < 0:
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            return ProcessDied(f"was killed by {name}", self._read_stacks(), name)
        return None if verdict else ProcessDied(f"exited with status {code}")

    def _read_stacks(self) -> str:
        text = os.pread(self._stacks.fileno(), _MAX_STACK, 0).decode(errors="replace")
        return text.partition("\nExtension modules:")[0]


class ForkServer:
    """Starts children in milliseconds, from a process that has already imported `preload`.

    What children print is copied to our stderr. If this process dies, even by `kill -9`, they and
    their descendants are ended, and `folder` is removed. The descriptors in `hold` stay open
    until then, so a lock on one says that some may still be alive.
    """

    def __init__(self, preload: Sequence[str], hold: Sequence[int]) -> None:
        self._hold = list(hold)
        self._preload = list(preload)
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._processes: set[Process] = set()
        self._forking = anyio.Lock()
        self._output: threading.Thread | None = None
        # A Unix socket's whole path must fit in 104 bytes.
        parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 60 else "/tmp"
        self._folder = Path(parent, f"asyncrl-{secrets.token_hex(6)}")

    @property
    def folder(self) -> Path:
        """A private folder with a short path, for sockets."""
        self.warm_up()
        return self._folder

    def warm_up(self) -> socket.socket:
        """Start the server, unless it is running, without waiting for its imports."""
        if self._server is not None:
            if self._server[0].poll() is None:
                return self._server[1]
            self._server[1].close()
        first = self._server is None
        ours, theirs = socket.socketpair()
        keep_from_forks(ours)
        allow_descriptors()  # The server inherits the limit.
        output, their_output = os.pipe()
        with theirs, io.FileIO(their_output, "w"):
            arguments = [
                list(map(str, sys.path)),
                theirs.fileno(),
                str(self._folder),
                self._preload,
            ]
            server = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _BOOT, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                # With the reading end too, an env can still print as it closes after our death.
                pass_fds=[theirs.fileno(), output, *self._hold],
                start_new_session=True,  # Ctrl-C is for the parent, which stops things in order.
                env={**_ONE_THREAD, **os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"},
            )
        self._server = server, ours
        self._output = forward_output(output)
        if first:
            self._folder.mkdir(mode=0o700)
        return ours

    async def run(self, function: ActorFunction, actor: Actor, *, grace: float = 5.0) -> None:
        """Run `function(actor)` in a new process. `partial(forks.run, function)` is a child."""
        async with self.open_process(function, actor, grace=grace) as process:
            await process.wait()

    @asynccontextmanager
    async def open_process(
        self, function: ActorFunction, actor: Actor, *, grace: float = 5.0
    ) -> AsyncIterator[Process]:
        """Start `function(actor)` in a new process, which is stopped when the block ends."""
        processes: list[Process] = []
        started, finished = anyio.Event(), anyio.Event()

        async def attend() -> None:
            with anyio.CancelScope(shield=True), ExitStack() as files:
                async with open_tasks() as tasks:
                    process = await self._start(function, actor, files, tasks)
                    processes.append(process)
                    self._processes.add(process)
                    files.callback(self._processes.discard, process)
                    tasks.start_soon(process._watch)
                    started.set()
                    await finished.wait()
                    await process.stop(grace)
                    tasks.cancel_scope.cancel()

        async with open_tasks() as tasks:
            tasks.start_soon(attend)
            try:
                await started.wait()
                actor.detail = f"pid {processes[0].pid}"
                yield processes[0]
            finally:
                finished.set()

    def kill_all(self) -> None:
        """Kill every child now, whatever grace it was given."""
        for process in self._processes:
            process.kill()

    async def aclose(self) -> None:
        """End the server, and wait until it has gone."""
        if self._server is not None:
            server, requests = self._server
            requests.close()
            await anyio.to_thread.run_sync(self._wait_for_end, server)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _wait_for_end(self, server: subprocess.Popen[bytes]) -> None:
        server.wait()
        if self._output:
            self._output.join(_LAST_WORDS)
        standard_writer(2).flush()

    async def _start(
        self, function: ActorFunction, actor: Actor, files: ExitStack, tasks: anyio.abc.TaskGroup
    ) -> Process:
        pickler = _Pickler()
        work = pickler.dumps(function, actor.name)
        path = [os.fsencode(entry) for entry in sys.path]
        async with self._forking:
            stacks = files.enter_context(scratch_file())
            status, their_status = map(files.enter_context, socket.socketpair())
            control, their_control = map(files.enter_context, socket.socketpair())
            with their_status, their_control:
                theirs = [file.fileno() for file in (their_status, their_control, stacks)]
                await self._request_fork(theirs + pickler.descriptors, status)
        pid = await _read_number(status)
        if pid is None:
            raise ProcessDied("lost its fork server")
        link = socket_link(control, tasks)
        with suppress(LinkBroken):  # Already dead: its status will say why.
            cwd, argv = bytes(Path.cwd()), list(map(os.fsencode, sys.argv))
            levels = log_relay.parents_levels()
            job = Job(
                name=actor.name,
                incarnation=actor.incarnation,
                cwd=cwd,
                path=path,
                argv=argv,
                log_levels=levels,
                function=work,
            )
            await link.send(job)
        return Process(pid, status, link, stacks, actor)

    async def _request_fork(self, descriptors: list[int], status: socket.socket) -> None:
        """Pass descriptors to the server, and wait until it has answered on `status`, or died.

        They must stay open until then: macOS may lose one that is closed while on its way.
        """
        requests = self.warm_up()
        request = bytes([BACKENDS.index(sniffio.current_async_library())])
        with suppress(ConnectionError):  # The server is dying.
            socket.send_fds(requests, [request], descriptors)

        async def wait_for(sock: socket.socket) -> None:
            await anyio.wait_readable(sock)
            tasks.cancel_scope.cancel()

        with requests.dup() as watched:  # `warm_up` may close the original meanwhile.
            keep_from_forks(watched)
            async with open_tasks() as tasks:
                tasks.start_soon(wait_for, status)
                tasks.start_soon(wait_for, watched)


@asynccontextmanager
async def open_fork_server(
    preload: Sequence[str] = (), hold: Sequence[int] = ()
) -> AsyncIterator[ForkServer]:
    """Open a fork server. Its process starts at first use, or at `warm_up`."""
    forks = ForkServer(preload, hold)
    try:
        yield forks
    finally:
        with anyio.CancelScope(shield=True):
            await forks.aclose()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a child's function, and collects the `Inherited` descriptors within it."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self.descriptors: list[int] = []
        super().__init__(self._file)

    def dumps(self, function: ActorFunction, name: str) -> bytes:
        try:
            self.dump(function)
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            raise UsageError(
                f"can't send {name} its work: {error}. Create such objects inside the function "
                "or constructor that uses them, not in its closure or its globals."
            ) from error
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Inherited:
            return None
        self.descriptors.append(value.descriptor)
        return len(self.descriptors) - 1


async def _read_number(status: socket.socket) -> int | None:
    """Read what the fork server writes next; None if it has died."""
    await anyio.wait_readable(status)
    with suppress(OSError):
        if data := status.recv(NUMBER.size):
            return int(NUMBER.unpack(data)[0])
    return None
