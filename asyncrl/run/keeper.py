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
from asyncrl.actors.platform import scratch_file
from asyncrl.concurrency import open_tasks
from asyncrl.envs.vitals import Call, Vitals
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.messages import Tally
from asyncrl.roles.worker import WorkerPlan, run_worker
from asyncrl.run.hosts import PULSE, Lodger, host_worker
from asyncrl.stats.faults import Fault
from asyncrl.wire import Switchboard

_ENVS_SHOWN = 8
_MIN_SILENCE = 5 * PULSE
_SHORT_LIFE, _SHORT_LIVES = 4, 2  # In unrolls; and how many such lives in a row are borne.
_HALVES_FROM = 16  # With fewer envs, a second message costs more than the overlap saves.


class Keeper:
    """Worker 0 runs in this process, where only awaited calls can be held to a deadline."""

    def __init__(
        self, plan: WorkerPlan, lodger: Lodger | None, on_tally: Callable[[Tally], None]
    ) -> None:
        self.number = plan.group.worker
        self._plan = plan
        self._lodger = lodger
        self._on_tally = on_tally
        self._timeouts = plan.group.timeouts
        self._short_lives = 0
        count = len(plan.group.indices)
        self._page = scratch_file()
        self._page.write(bytes(Vitals.size(count)))
        self._vitals = Vitals(count, self._page.fileno())
        self._launch = Call("start", 0, 0.0), 0.0

    def close(self) -> None:
        self._page.close()

    async def run(self, forks: ForkServer, board: Switchboard, actor: Actor) -> None:
        """Run one incarnation of the worker."""
        self._vitals.begin_incarnation()
        actor.below = self._nodes
        interrupted = 0
        try:
            if self.number:
                await self._run_process(forks, actor)
            else:
                await run_worker(self._plan, self._vitals, board)
        except Exception:
            interrupted = int(np.count_nonzero(self._vitals.episode_length))
            self._judge(actor)
            raise
        finally:
            counts = {"interrupted_episodes": interrupted}
            calls, evaluation = self._vitals.step_calls, self._plan.group.evaluation
            self._on_tally(Tally(self.number, calls, counts=counts, evaluation=evaluation))

    async def _run_process(self, forks: ForkServer, actor: Actor) -> None:
        group = self._plan.group
        distant = self._lodger is None and not group.deterministic
        plan = replace(self._plan, in_halves=distant and len(group.indices) >= _HALVES_FROM)
        page = Inherited(self._page.fileno())
        work = partial(host_worker, plan, self._lodger, page, forks.folder)
        builds = self._vitals.builds.sum()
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
            if due <= monotonic():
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

        may_block = self._lodger is not None and self._lodger.runs_user_code
        if call := self._call():
            yield call.since + timeouts[call.name], hung(call.slot, call.name, timeouts[call.name])
        elif not may_block:
            silence = max(timeouts["step"], _MIN_SILENCE)
            offence = f"it hung between calls for over {silence:g} s{self._during()}"
            yield self._vitals.last_seen + silence, offence
        for name, slot, due in self._vitals.awaited_calls():
            if may_block and self._vitals.last_seen < due + PULSE:  # It may be just unattended.
                due = max(due, monotonic()) + PULSE
            yield due, hung(slot, name, self._timeouts[name])

    def _during(self) -> str:
        if call := self._vitals.call():
            return f" while {self._name(call.slot)} was in {call.name}"
        calls = [f"{self._name(slot)} was in {n}" for n, slot, _ in self._vitals.awaited_calls()]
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
                    self._on_tally(Tally(self.number, faults=[Fault.of(name, death)]))

    def _call(self) -> Call | None:
        """Until the first env is built, the worker's own start counts as that env's."""
        launch, builds = self._launch
        return self._vitals.call() or (launch if self._vitals.builds.sum() == builds else None)

    def _judge(self, actor: Actor) -> None:
        """Decide if a life that has ended counts as progress. Other envs can't excuse a culprit."""
        call, steps = self._vitals.call(), self._vitals.steps
        needed = self._lodger.unroll if self._lodger else 1
        if (steps[call.slot] if call else steps.max()) >= needed:
            actor.progressed()
        if self._lodger and self._lodger.has_fallback and steps.any():
            self._short_lives = self._short_lives + 1 if steps.max() < _SHORT_LIFE * needed else 0
            if self._short_lives == _SHORT_LIVES:
                self._lodger = None

    def _name(self, slot: int) -> str:
        return self._plan.group.name_at(slot)

    def _nodes(self) -> tuple[Node, ...]:
        """Describe the envs, or of many the most often restarted."""
        indices, builds, call = self._plan.group.indices, self._vitals.builds, self._vitals.call()
        nodes = []
        for slot in sorted(np.argsort(-builds, kind="stable")[:_ENVS_SHOWN].tolist()):
            state, detail = f"{self._vitals.steps[slot]:,.0f} steps", ""
            if call and call.slot == slot and (seconds := monotonic() - call.since) >= 1:
                detail = f"in {call.name} for {seconds:.0f} s"
            nodes.append(Node(f"env {indices[slot]}", state, max(int(builds[slot]) - 1, 0), detail))
        if len(indices) > _ENVS_SHOWN:
            nodes.append(Node(f"{len(indices) - _ENVS_SHOWN} more envs", "not shown"))
        return tuple(nodes)
