"""Look after one worker from outside: hold its envs to their deadlines, and explain its death."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic

import anyio
import numpy as np

from asyncrl.actors import Actor, ForkServer, Inherited, Node, Process, ProcessDied
from asyncrl.actors.output import guard_descriptors
from asyncrl.actors.platform import scratch_file
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.concurrency import open_tasks
from asyncrl.envs.heartbeat import CANARIES, LONGEST_HOLD, Call, Heartbeat
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.messages import UNROLLS, StreamsDown, WorkerStats
from asyncrl.roles.worker import PATIENCE_FACTOR, WorkerSpec, run_worker
from asyncrl.runtime.child_process import PULSE, host_worker
from asyncrl.stats.clock import awake_clock
from asyncrl.stats.faults import Fault
from asyncrl.wire import LinkBroken, Switchboard

_ENVS_SHOWN = 8
_LONG_LIFE = 1000  # Steps, after which an env's earlier kills of its worker are forgiven.
_MIN_SILENCE = 5 * PULSE
_SHORT_LIFE, _SHORT_LIVES = 4, 2  # In unrolls; and how many such lives in a row are borne.
_HALVES_FROM = 16  # With fewer envs, a second message costs more than the overlap saves.


class Watchdog:
    """Worker 0 runs in this process, where only awaited calls can be held to a deadline."""

    def __init__(
        self,
        plan: WorkerSpec,
        on_stats: Callable[[WorkerStats], None],
    ) -> None:
        self.number = plan.group.worker
        self.indices = plan.group.indices
        self.evaluates = plan.group.evaluation
        self._plan = plan
        self._colocated = plan.colocated
        self._on_stats = on_stats
        self._timeouts = plan.group.timeouts
        self._short_lives = self._deaths = 0
        self._culprit, self._kills = -1, 0  # The slot that the last deaths were due to; how many.
        self._has_hung = self._is_alive = False
        count = len(plan.group.indices)
        self._harm = np.zeros(count, np.int64)  # Each env's kills in a row, while others worked.
        self._page = scratch_file()
        self._page.write(bytes(Heartbeat.size(count)))
        self.heartbeat = Heartbeat(count, self._page.fileno())
        self._launch = Call("start", 0, 0.0), 0.0

    def close(self) -> None:
        self._page.close()

    def count_down(self) -> int:
        """After a hang all are, until one steps: each might take a timeout to show it alone."""
        is_stalled = self._has_hung and not (self._is_alive and self.heartbeat.steps.any())
        return len(self.indices) if is_stalled else int(self.heartbeat.down().sum())

    def is_hopeless(self) -> bool:
        """Say whether all of its envs have had the usual number of tries, and none has worked."""
        failures = self.heartbeat.failures(slice(CANARIES))
        is_spent = failures.all() and failures.max() > USUAL_RESTARTS
        return not self.heartbeat.has_stepped and bool(
            is_spent or self._deaths > 2 * USUAL_RESTARTS
        )

    def failing_envs(self, times: int) -> list[int]:
        """Return the indices of the envs that are down, and have failed this often in a row."""
        is_failing = self.heartbeat.failures() >= times
        if is_failing[:CANARIES].all():  # The rest have not been tried.
            is_failing |= self.heartbeat.down()
        return [self.indices[slot] for slot in np.flatnonzero(is_failing)]

    async def run(self, forks: ForkServer, board: Switchboard, actor: Actor) -> None:
        """Run one incarnation of the worker."""
        self.heartbeat.begin_incarnation()
        self._is_alive = True
        actor.below = self._nodes
        interrupted = 0
        try:
            if self.number:
                await self._excuse_down_envs(board)
                await self._run_process(forks, actor)
            else:
                guard_descriptors()
                awake_clock().doubt_gaps()
                await run_worker(self._plan, self.heartbeat, board)
        except Exception:
            interrupted = int(np.count_nonzero(self.heartbeat.episode_length))
            self._judge(actor)
            self._blame(actor)
            raise
        finally:
            counts = {"interrupted_episodes": interrupted}
            calls, evaluation = self.heartbeat.step_calls, self._plan.group.evaluation
            self._on_stats(WorkerStats(self.number, calls, counts=counts, evaluation=evaluation))

    async def _excuse_down_envs(self, board: Switchboard) -> None:
        """Tell replay not to wait for them. Their worker may never live long enough to."""
        down = np.flatnonzero(self.heartbeat.down()) + self.indices.start
        if len(down) and self._plan.never_gives_up and not self.evaluates:
            with (
                anyio.move_on_after(PULSE),
                suppress(LinkBroken),
                await board.connect(UNROLLS) as link,
            ):
                await link.send(StreamsDown(down.tolist()))

    async def _run_process(self, forks: ForkServer, actor: Actor) -> None:
        group = self._plan.group
        distant = self._colocated is None and not group.deterministic
        plan = replace(self._plan, in_halves=distant and len(group.indices) >= _HALVES_FROM)
        page = Inherited(self._page.fileno())
        work = partial(host_worker, replace(plan, colocated=self._colocated), page, forks.folder)
        builds = self.heartbeat.builds.sum()
        async with forks.open_process(work, actor) as process:
            self._launch = Call("start", 0, monotonic()), builds
            try:
                await self._watch(process, self._timeouts)
            except anyio.get_cancelled_exc_class():
                with anyio.CancelScope(shield=True):
                    await self._stop(process, actor.name)
                raise

    async def _watch(self, process: Process, timeouts: Mapping[str, float]) -> None:
        """Wait for the process to end, and end it if a call into an env takes too long."""
        while True:
            due, offence = min(self._deadlines(timeouts), default=(math.inf, ""))
            # A worker that was suspended with us gets its time again.
            due = max(due, awake_clock().woke_at() + min(*timeouts.values(), _MIN_SILENCE))
            if due <= monotonic():
                self._is_alive = False
                raise ProcessDied(f"was killed because {offence}", await process.abort())
            try:
                # No call that begins during a wait this short can run out before it is over.
                with anyio.move_on_after(min(due - monotonic(), *timeouts.values())):
                    return await process.wait()
            except ProcessDied as death:
                raise ProcessDied(f"{death}{self._during()}", death.details, death.signal) from None

    def _deadlines(self, timeouts: Mapping[str, float]) -> Iterator[tuple[float, str]]:
        """Yield the times at which the worker is to be killed, as things stand, and why."""

        def hung(slot: int, name: str, limit: float) -> str:
            setting = name if limit == self._timeouts[name] else "close"
            where = f"{self._name(slot)} hung in {name}"
            return f"{where} for over {limit:g} s (faults.{setting}_timeout)"

        may_block = self._colocated is not None and self._colocated.runs_user_code
        if call := self._call():
            yield call.since + timeouts[call.name], hung(call.slot, call.name, timeouts[call.name])
        elif not may_block:
            silence = max(timeouts["step"], _MIN_SILENCE)
            offence = f"it hung between calls for over {silence:g} s{self._during()}"
            yield self.heartbeat.last_seen + silence, offence
        for name, slot, due in self.heartbeat.awaited_calls():
            if may_block and self.heartbeat.last_seen < due + PULSE:  # It may be just unattended.
                due = max(due, monotonic()) + PULSE
            yield due, hung(slot, name, self._timeouts[name])

    def _during(self) -> str:
        if call := self.heartbeat.call():
            return f" while {self._name(call.slot)} was in {call.name}"
        calls = [f"{self._name(slot)} was in {n}" for n, slot, _ in self.heartbeat.awaited_calls()]
        return f" while {' and '.join(calls)}" if calls else ""

    async def _stop(self, process: Process, name: str) -> None:
        """Give each env `close_timeout` to close, and a call that is under way no longer."""
        patience = self._timeouts["close"]
        timeouts = {call: min(limit, patience) for call, limit in self._timeouts.items()}
        async with open_tasks() as tasks:
            tasks.start_soon(process.stop, patience * (len(self._plan.group.indices) + 1))
            try:
                with suppress(UsageError, RunFailed):
                    await self._watch(process, timeouts)
            except ProcessDied as death:
                if death.signal != "SIGTERM":  # Which is how `stop` interrupts a slow call.
                    self._on_stats(WorkerStats(self.number, faults=[Fault.of(name, death)]))

    def _call(self) -> Call | None:
        """Until the first env is built, the worker's own start counts as that env's."""
        launch, builds = self._launch
        is_held_back = (self.heartbeat.retry_at[:CANARIES] > launch.since).all()
        is_launching = self.heartbeat.builds.sum() == builds and not is_held_back
        return self.heartbeat.call() or (launch if is_launching else None)

    def _judge(self, actor: Actor) -> None:
        """Decide if a life that has ended counts as progress. Other envs can't excuse a culprit."""
        call, steps = self.heartbeat.call(), self.heartbeat.steps
        needed = self._colocated.unroll if self._colocated else 1
        if (steps[call.slot] if call else steps.max()) >= needed:
            actor.progressed()
        if self._colocated and self._colocated.has_fallback and steps.any():
            self._short_lives = self._short_lives + 1 if steps.max() < _SHORT_LIFE * needed else 0
            if self._short_lives == _SHORT_LIVES:
                self._colocated = None

    def _blame(self, actor: Actor) -> None:
        """Count a death against the env that was in a call, or if none was, against them all.

        A culprit that is down does the waiting, so that the worker's other envs can go on.
        """
        heartbeat, plan = self.heartbeat, self._plan
        self._deaths += 1
        self._has_hung = not self._is_alive or (self._has_hung and not heartbeat.steps.any())
        self._is_alive = False
        call = heartbeat.call()
        is_known = call is not None and not plan.group.recipe.is_vector
        slots = slice(call.slot, call.slot + 1) if call and is_known else slice(0, None)
        failures = heartbeat.note_failure(slots, self._count_kills(slots.start) if is_known else 1)
        heartbeat.is_released[slots] *= heartbeat.release_requested[slots]
        if call and plan.never_gives_up:
            delay = plan.budget.delay(failures, proven=heartbeat.has_stepped)
            heartbeat.retry_at[slots] = monotonic() + delay
            # Attempts in an outage harmed nobody, so they don't lengthen the wait.
            self._harm[call.slot] = (failures > 1) * self._harm[call.slot] + (
                not heartbeat.down().all()
            )
            patient = replace(plan.budget, max_backoff=LONGEST_HOLD)
            growing = patient.delay(int(self._harm[call.slot]), proven=True)
            heartbeat.hold_back(slots, max(growing, PATIENCE_FACTOR * (monotonic() - call.since)))
            actor.progressed()

    def _count_kills(self, slot: int) -> int:
        """Return how many deaths in a row are due to one env, that shares its worker.

        It may step a little each time, and yet leave the others no time to end an episode.
        """
        is_again = slot == self._culprit and self.heartbeat.steps[slot] < _LONG_LIFE
        self._culprit, self._kills = slot, self._kills + 1 if is_again else 1
        return self._kills if len(self.indices) > 1 else 1

    def _name(self, slot: int) -> str:
        return self._plan.group.name_at(slot)

    def _nodes(self) -> tuple[Node, ...]:
        """Describe the envs, or of many the most often restarted."""
        indices, builds, call = (
            self._plan.group.indices,
            self.heartbeat.builds,
            self.heartbeat.call(),
        )
        nodes = []
        for slot in sorted(np.argsort(-builds, kind="stable")[:_ENVS_SHOWN].tolist()):
            state, detail = f"{self.heartbeat.steps[slot]:,.0f} steps", ""
            if self.heartbeat.is_down(slot):
                state = "down"
            elif self.heartbeat.is_released[slot]:
                state = "lent to an evaluation"
            if call and call.slot == slot and (seconds := monotonic() - call.since) >= 1:
                detail = f"in {call.name} for {seconds:.0f} s"
            nodes.append(Node(f"env {indices[slot]}", state, max(int(builds[slot]) - 1, 0), detail))
        if len(indices) > _ENVS_SHOWN:
            nodes.append(Node(f"{len(indices) - _ENVS_SHOWN} more envs", "not shown"))
        return tuple(nodes)
