"""Kill a worker whose env call outlasts its timeout, so that its supervisor can replace it.

A worker is a process that steps some envs. As it begins a call into one, it writes the env's slot
(its position in the worker), the kind of call and the time on its heartbeat: a page of memory that
it shares with the main process. The page can be read even while the worker is stuck in C code.

`DeadlineWatch` reads the page, and kills the process when a deadline passes. The timeouts are the
settings `faults.start_timeout`, `reset_timeout`, `step_timeout`, `call_timeout` and
`close_timeout`. `Watchdog` runs a worker under one, and `asyncrl check` runs its trial under one.

What a timeout does depends on how the env is called:

- A plain env blocks its worker. The process is killed, and all of its envs are built again.
- A coroutine env's call is cancelled by the worker itself, and only that env is built again. The
  process is killed if the call blocks, or has not unwound within another `close_timeout`.
- With `vectorize=threads` the process is killed, because nothing else can end a thread.
- With `workers=0` the envs are in the main process, so nothing is killed. A coroutine is still
  cancelled, and a thread is abandoned, but a plain call that hangs blocks the run for ever.

Which env is blamed for a death, and how long it waits before its next try, is in `blame.py`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

import anyio
import numpy as np

from asyncrl.actors import Actor, ForkServer, Inherited, Node, Process, ProcessDied
from asyncrl.actors.output import guard_descriptors
from asyncrl.actors.platform import scratch_file
from asyncrl.concurrency import open_tasks
from asyncrl.envs.heartbeat import CANARIES, AwaitedCall, Call, Heartbeat
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.messages import UNROLLS, StreamsDown, WorkerStats
from asyncrl.roles.worker import WorkerSpec, run_worker
from asyncrl.runtime.blame import DeathHistory
from asyncrl.runtime.child_process import PULSE, host_worker
from asyncrl.stats.clock import awake_clock
from asyncrl.stats.faults import Fault
from asyncrl.wire import LinkBroken, Switchboard

# An idle worker touches its heartbeat every `PULSE` seconds. It may miss a few before it is killed.
_MIN_SILENCE = 5 * PULSE
_HALVES_FROM = 16  # With fewer envs, a second message costs more than stepping in halves saves.
_ENVS_SHOWN = 8  # In the picture of the supervision tree.


@dataclass(frozen=True, kw_only=True)
class Deadline:
    """A time at which a process is to be killed, unless its heartbeat has changed by then."""

    due: float
    """That time, on `time.monotonic`'s clock."""
    seconds: float
    """The timeout that will have run out."""
    call: Call | AwaitedCall | None
    """The env call that must end, or None if the process must only show that it is alive."""


class WorkerDied(ProcessDied):
    """A watched process crashed or exited, or was killed for missing a deadline."""

    def __init__(
        self,
        cause: ProcessDied,
        circumstances: str,
        *,
        calls: Sequence[Call | AwaitedCall],
        missed: Deadline | None = None,
    ) -> None:
        super().__init__(f"{cause}{circumstances}", cause.details, cause.signal)
        self.how = str(cause)
        """How the process ended, with no mention of envs, as in "was killed by SIGSEGV"."""
        self.calls = calls
        """The env calls that were under way."""
        self.missed = missed
        """The deadline for which it was killed, or None if it died by itself."""


@dataclass(frozen=True)
class Launch:
    """When a worker's process was started, and how many envs had been built before then."""

    at: float
    builds: int


@dataclass(frozen=True)
class DeadlineWatch:
    """Holds one process to the deadlines of the env calls that its `heartbeat` shows."""

    process: Process
    heartbeat: Heartbeat
    group: EnvGroupSpec
    """The process's envs, with their timeouts."""
    may_block: bool
    """Whether it also runs code that may block it for any time, such as a user's policy.

    If not, it is killed when it stays silent between calls for longer than a step may take.
    """
    launch: Launch | None = None
    """If given, the process's own start counts as its first env's, and has the same timeout."""

    async def wait(self, *, longest_call: float = math.inf) -> None:
        """Wait for the process to return. If it dies, or has to be killed, raise `WorkerDied`.

        `longest_call` shortens the timeouts of blocking calls, for a process that is being stopped.
        """
        timeouts = {name: min(limit, longest_call) for name, limit in self.group.timeouts.items()}
        shortest = min(timeouts.values())
        while True:
            deadline = min(self._deadlines(timeouts), key=lambda each: each.due, default=None)
            seconds_left = math.inf
            if deadline is not None:
                # A process that was suspended with us, as by Ctrl-Z, gets time to catch up.
                caught_up_at = awake_clock().woke_at() + min(shortest, _MIN_SILENCE)
                seconds_left = max(deadline.due, caught_up_at) - monotonic()
                if seconds_left <= 0:
                    raise await self._kill(deadline)
            try:
                # The page wakes nobody. But no call that begins during a wait this short can run
                # out before the wait is over.
                with anyio.move_on_after(min(seconds_left, shortest)):
                    await self.process.wait()
                    return
            except ProcessDied as death:
                calls = self._calls_under_way()
                raise WorkerDied(death, self._describe_calls(calls), calls=calls) from None

    async def _kill(self, missed: Deadline) -> WorkerDied:
        """Kill the process and its descendants. Return an error with the stack that it was in."""
        calls = self._calls_under_way()
        if missed.call is None:
            why = f"it hung between calls for over {missed.seconds:g} s"
            why += self._describe_calls(calls)
        else:
            name = missed.call.name
            setting = name if missed.seconds == self.group.timeouts[name] else "close"
            why = (
                f"{self.group.name_at(missed.call.slot)} hung in {name} "
                f"for over {missed.seconds:g} s (faults.{setting}_timeout)"
            )
        stack = await self.process.abort()
        killed = ProcessDied("was killed", stack)
        return WorkerDied(killed, f" because {why}", calls=calls, missed=missed)

    def _deadlines(self, timeouts: Mapping[str, float]) -> Iterator[Deadline]:
        """Yield the deadlines that apply, as the heartbeat stands."""
        heartbeat = self.heartbeat
        blocking = heartbeat.call() or self._launch_as_call()
        if blocking:
            seconds = timeouts[blocking.name]
            yield Deadline(due=blocking.since + seconds, seconds=seconds, call=blocking)
        elif not self.may_block:
            seconds = max(timeouts["step"], _MIN_SILENCE)
            yield Deadline(due=heartbeat.last_seen + seconds, seconds=seconds, call=None)
        # The calls of coroutines and threads. The worker writes the deadline of each itself.
        for awaited in heartbeat.awaited_calls():
            due = awaited.due
            if self.may_block and heartbeat.last_seen < due + PULSE:
                # The call may be over, and the event loop too busy to have noticed.
                due = max(due, monotonic()) + PULSE
            yield Deadline(due=due, seconds=self.group.timeouts[awaited.name], call=awaited)

    def _launch_as_call(self) -> Call | None:
        """Return the process's own start as a call into its first env, until it builds an env."""
        launch = self.launch
        if launch is None or self.heartbeat.builds.sum() != launch.builds:
            return None
        # A worker tries only its first `CANARIES` envs until one works. It builds none while all
        # of those are waiting for their next try.
        if (self.heartbeat.retry_at[:CANARIES] > launch.at).all():
            return None
        return Call("start", slot=0, since=launch.at)

    def _calls_under_way(self) -> Sequence[Call | AwaitedCall]:
        """Return the call that blocks the process, or else the first few that it awaits."""
        blocking = self.heartbeat.call()
        if blocking:
            return [blocking]
        return self.heartbeat.awaited_calls()

    def _describe_calls(self, calls: Sequence[Call | AwaitedCall]) -> str:
        """Return a clause such as " while env 3 was in step", or nothing if there are no calls."""
        clauses = [f"{self.group.name_at(call.slot)} was in {call.name}" for call in calls]
        return f" while {' and '.join(clauses)}" if clauses else ""


class Watchdog:
    """Runs one worker under its deadlines, and keeps what must outlive each of its incarnations.

    It lives in the main process. The supervisor calls `run` again whenever that raises.
    `on_stats` hears what a worker can't report itself, such as the episodes lost in its death.
    """

    def __init__(self, spec: WorkerSpec, on_stats: Callable[[WorkerStats], None]) -> None:
        self.number = spec.group.worker
        """The worker's number. Worker 0 has no process: it is the one of `workers=0`."""
        self.indices = spec.group.indices
        """The indices of its envs in the run."""
        self.evaluates = spec.group.evaluation
        """Whether they are evaluation envs."""
        self._spec = spec
        self._on_stats = on_stats
        self._page = scratch_file()
        self._page.write(bytes(Heartbeat.size(len(self.indices))))
        self.heartbeat = Heartbeat(len(self.indices), self._page.fileno())
        """The page that all incarnations of the worker write to."""
        self._deaths = DeathHistory(spec, self.heartbeat)

    async def run(self, forks: ForkServer, board: Switchboard, actor: Actor) -> None:
        """Run one incarnation of the worker, until it dies or this is cancelled."""
        self.heartbeat.begin_incarnation()
        self._deaths.note_start()
        actor.below = self._describe_envs
        interrupted_episodes = 0
        try:
            if self.number:
                await self._announce_down_envs(board)
                await self._run_process(forks, actor)
            else:
                guard_descriptors()
                awake_clock().doubt_gaps()
                await run_worker(self._spec, self.heartbeat, board)
        except Exception as error:
            interrupted_episodes = int(np.count_nonzero(self.heartbeat.episode_length))
            hung = isinstance(error, WorkerDied) and error.missed is not None
            self._deaths.note_death(actor, hung=hung)
            raise
        finally:
            stats = WorkerStats(
                worker=self.number,
                step_calls=self.heartbeat.step_calls,
                counts={"interrupted_episodes": interrupted_episodes},
                evaluation=self.evaluates,
            )
            self._on_stats(stats)

    def close(self) -> None:
        """Close the heartbeat's file. The page can still be read, but no worker can be started."""
        self._page.close()

    def count_down(self) -> int:
        """Return how many of the worker's envs are down, which means that they keep failing."""
        return self._deaths.count_down()

    def failing_envs(self, times: int) -> list[int]:
        """Return the indices of the envs that have failed at least this many times in a row."""
        return self._deaths.failing_envs(times)

    def never_works(self) -> bool:
        """Say whether no env of the worker has ever stepped, after the usual number of tries."""
        return self._deaths.never_works()

    async def _run_process(self, forks: ForkServer, actor: Actor) -> None:
        """Start the worker's process, and hold it to its deadlines until it ends."""
        group = self._spec.group
        colocated = self._deaths.colocated  # The inference server inside this worker, if any.
        in_halves = (
            colocated is None and not group.deterministic and len(self.indices) >= _HALVES_FROM
        )
        spec = replace(self._spec, colocated=colocated, in_halves=in_halves)
        work = partial(host_worker, spec, Inherited(self._page.fileno()), forks.folder)
        builds = int(self.heartbeat.builds.sum())
        async with forks.open_process(work, actor) as process:
            watch = DeadlineWatch(
                process,
                self.heartbeat,
                group,
                may_block=colocated is not None and colocated.runs_user_code,
                launch=Launch(at=monotonic(), builds=builds),
            )
            try:
                await watch.wait()
            except anyio.get_cancelled_exc_class():
                with anyio.CancelScope(shield=True):
                    await self._stop(watch, actor.name)
                raise

    async def _stop(self, watch: DeadlineWatch, name: str) -> None:
        """Stop the worker. Each env gets `close_timeout` to close, as does a call under way."""
        close_timeout = self._spec.group.timeouts["close"]
        async with open_tasks() as tasks:
            tasks.start_soon(watch.process.stop, close_timeout * (len(self.indices) + 1))
            try:
                with suppress(UsageError, RunFailed):
                    await watch.wait(longest_call=close_timeout)
            except WorkerDied as death:
                if death.signal != "SIGTERM":  # That is how `stop` interrupts a slow call.
                    self._on_stats(WorkerStats(self.number, faults=[Fault.of(name, death)]))

    async def _announce_down_envs(self, board: Switchboard) -> None:
        """Tell replay not to wait for the envs that are down. The worker may die before it can."""
        down = np.flatnonzero(self.heartbeat.down()) + self.indices.start
        if len(down) and self._spec.never_gives_up and not self.evaluates:
            with (
                anyio.move_on_after(PULSE),
                suppress(LinkBroken),
                await board.connect(UNROLLS) as link,
            ):
                await link.send(StreamsDown(down.tolist()))

    def _describe_envs(self) -> tuple[Node, ...]:
        """Return the envs' nodes in the tree. Of many, only the most often restarted are shown."""
        heartbeat = self.heartbeat
        call = heartbeat.call()
        seconds_in_call = monotonic() - call.since if call else 0.0
        most_built = np.argsort(-heartbeat.builds, kind="stable")[:_ENVS_SHOWN]
        nodes = []
        for slot in sorted(most_built.tolist()):
            if heartbeat.is_down(slot):
                state = "down"
            elif heartbeat.is_released[slot]:
                state = "closed for an evaluation"
            else:
                state = f"{heartbeat.steps[slot]:,.0f} steps"
            detail = ""
            if call and call.slot == slot and seconds_in_call >= 1:
                detail = f"in {call.name} for {seconds_in_call:.0f} s"
            restarts = max(int(heartbeat.builds[slot]) - 1, 0)
            nodes.append(Node(f"env {self.indices[slot]}", state, restarts, detail))
        if len(self.indices) > _ENVS_SHOWN:
            nodes.append(Node(f"{len(self.indices) - _ENVS_SHOWN} more envs", "not shown"))
        return tuple(nodes)
