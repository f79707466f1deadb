"""A worker: it builds its envs, keeps them stepping, and rebuilds any that fails.

Each env is a child of the worker's own supervisor, so one that raises is rebuilt alone. A crash or
a hang is dealt with from outside, by the watchdog. The stepping itself is in `envs/group.py`.

Beside its envs, a worker keeps three links: `InferenceClient` sends rows and gets actions,
`StatsSender` tells the coordinator what happens, and `answer_queries` answers the env RPC.
"""

import math
import traceback
from bdb import BdbQuit
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Self

import anyio

from asyncrl.actors import Actor, Budget, Child, Escalation, Exit, Supervisor, breakpoints
from asyncrl.actors.child import Terminated
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.concurrency import open_tasks
from asyncrl.envs.calls import Hung
from asyncrl.envs.context import RestartEnv
from asyncrl.envs.group import EnvHandle, Released
from asyncrl.envs.heartbeat import CANARIES, Heartbeat
from asyncrl.envs.native import NativeEnvs
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.sync import SyncEnvs
from asyncrl.envs.validation import BadValue, LossyCast, NotFinite
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles import RoleFunction
from asyncrl.roles.env_rpc import answer_queries
from asyncrl.roles.inference_client import InferenceClient
from asyncrl.roles.messages import ACTIONS, ENVS, REPORTS, FromWorker, ToWorker
from asyncrl.roles.stats_sender import StatsSender
from asyncrl.stats.faults import Fault
from asyncrl.wire import Service, Switchboard

STATS_INTERVAL = 0.02
"""The usual number of seconds between a worker's messages to the coordinator."""
PATIENCE_FACTOR = 10
"""An attempt that held up working envs is repeated after this many times as long as it took."""
_PROOF_OF_A_MISTAKE = 5  # Bad values from this many builds of one env.
# The heartbeat wakes nobody, so an env that waits to be built looks at it after this many seconds.
_POLL_WHILE_RELEASED = 0.02
_POLL_WHILE_DOWN = 1.0


@dataclass(frozen=True)
class ColocatedActor:
    """A role that runs in a worker's process and acts for its envs, such as an inference server."""

    run: RoleFunction
    """The role's work. It serves `WorkerSpec.actions`."""
    unroll: int = 1
    """How many steps of an env it collects before it sends them on. Fewer die with the worker."""
    has_fallback: bool = False
    """Whether a central server can take over, if the worker keeps dying soon after its start."""
    runs_user_code: bool = False
    """If so, it may block the worker for any time, and its progress counts as the worker's."""


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What a worker is built from. Worker 0 runs in the main process."""

    group: EnvGroupSpec
    """Its envs, and its own number."""
    budget: Budget
    """The restarts that each env gets."""
    restart: bool = True
    """If false, any fault but `RestartEnv` fails the run."""
    actions: Service[FromWorker, ToWorker] = ACTIONS
    """The service that acts for these envs."""
    colocated: ColocatedActor | None = None
    """What serves `actions` in the worker's own process, if anything does."""
    in_halves: bool = False
    """Whether to step half of the envs while a distant inference server acts for the rest."""
    stats_interval: float = STATS_INTERVAL
    """The seconds between its messages to the coordinator."""

    def with_envs(self, indices: range, number: int) -> Self:
        """Return this spec, for the worker `number` with the envs `indices`."""
        return replace(self, group=replace(self.group, indices=indices, worker=number))

    @property
    def never_gives_up(self) -> bool:
        """Whether envs are retried for as long as the run goes on."""
        return math.isinf(self.budget.restarts)


class EnvWornOut(Exception):
    """An env that once worked in this worker no longer does. A fresh worker may cure that."""


async def run_worker(spec: WorkerSpec, heartbeat: Heartbeat, board: Switchboard) -> None:
    """Keep the envs of `spec` stepping until cancelled, and close them however that ends."""
    worker = _Worker(spec, heartbeat, board)
    answer = partial(answer_queries, worker.group, on_assigned=worker.has_attributes.set)
    try:
        async with open_tasks() as tasks:
            tasks.start_soon(board.stay_linked, REPORTS, worker.stats.run)
            tasks.start_soon(board.stay_linked, ENVS, answer)
            tasks.start_soon(board.stay_linked, spec.actions, worker.inference_client.run)
            await worker.supervise()
    finally:
        await worker.stats.send_last(board)


class _Worker:
    """Supervises the envs of one incarnation of a worker.

    An `EnvHandle` is what is built and fails as one: a single env, or a whole vector env.
    """

    def __init__(self, spec: WorkerSpec, heartbeat: Heartbeat, board: Switchboard) -> None:
        self._spec = spec
        self._heartbeat = heartbeat
        kind = NativeEnvs if spec.group.recipe.is_vector else SyncEnvs
        self.group = kind(spec.group, heartbeat)
        self.stats = StatsSender(self.group, heartbeat, spec.stats_interval)
        self.inference_client = InferenceClient(
            self.group,
            self.stats.bell.ring,
            find_direct_loop=partial(board.direct_call, spec.actions),
            in_halves=spec.in_halves,
        )
        self.has_attributes = anyio.Event()
        """Set when the env RPC has said which attributes the envs are to be given."""
        self._handles = {handle.name: handle for handle in self.group.handles}
        self._has_started_an_env = anyio.Event()
        self._is_terminated = False
        self._bad_values: Counter[str] = Counter()  # By env, those that suggest a mistake in it.

    async def supervise(self) -> None:
        """Run the envs until cancelled, or until one has used up its restarts."""
        supervisor = Supervisor(
            [
                Child(name, partial(self._run_env, handle), budget=self._spec.budget)
                for name, handle in self._handles.items()
            ],
            fatal=(UsageError, RunFailed, EnvWornOut),
            on_exit=self._on_env_exit,
            independent=True,
        )
        await self.stats.is_linked.wait()
        await self.has_attributes.wait()
        try:
            await supervisor.run()
        except Escalation as escalation:
            name = escalation.last.name
            error = escalation.last.error
            fault = self._as_fault(name, error)
            if self._heartbeat.steps[self._handles[name].slots.start]:
                raise EnvWornOut(f"{escalation}, and last {fault.what}") from error
            raise RunFailed(f"{escalation}. The last time, {fault}") from error

    async def _run_env(self, handle: EnvHandle, actor: Actor) -> None:
        """Run an env until it fails. Being closed for an evaluation is no failure."""
        if handle.slots.start >= CANARIES:
            await self._has_started_an_env.wait()
        if actor.incarnation == 0:
            # An env that has been failing may kill the worker, so it lets the others go first.
            failures = self._heartbeat.failures(handle.span)[0]
            await anyio.sleep(min(failures, USUAL_RESTARTS) / 1000)
        while True:
            await self._wait_until_buildable(handle)
            with suppress(Released):
                await self._build_and_step(handle, actor)

    async def _wait_until_buildable(self, handle: EnvHandle) -> None:
        """Wait for as long as an env is held back after failing, or released to an evaluation."""
        heartbeat = self._heartbeat
        slot = handle.slots.start
        while True:
            release_requested = bool(
                heartbeat.builds[slot] and heartbeat.release_requested[handle.span].any()
            )
            until_retry = heartbeat.retry_at[slot] - monotonic()
            if not release_requested and until_retry <= 0:
                break
            self.inference_client.delayed(handle)
            if until_retry > 0:
                await self.group.set_down(handle)
            if heartbeat.is_released[slot] != release_requested:
                heartbeat.is_released[handle.span] = release_requested
                self.stats.note_env_change()
            if release_requested:
                await anyio.sleep(_POLL_WHILE_RELEASED)
            else:
                await anyio.sleep(min(until_retry, _POLL_WHILE_DOWN))
        if self._is_terminated:  # Cancellation is coming, but a build might block it for minutes.
            await anyio.sleep_forever()

    async def _build_and_step(self, handle: EnvHandle, actor: Actor) -> None:
        """Build an env, step it until it fails or is released, and close it."""
        slot = handle.slots.start
        began = monotonic()
        steps_before = self._heartbeat.steps[slot]
        try:
            await self._start(handle)
            await self.group.run_until_failure(handle)
        except Terminated:
            self._is_terminated = True
            raise
        except (UsageError, Released):
            raise
        except BdbQuit as error:
            if not self._spec.group.worker:  # The user has left the debugger.
                raise RunFailed("the debugger was quit") from error
            raise UsageError(f"{handle.name} started a debugger. {breakpoints.REMEDY}") from None
        except Exception as error:
            await self._record_failure(handle, error, monotonic() - began)
            raise
        finally:
            self.inference_client.stopped(handle)
            stepped_in_earlier_worker = actor.incarnation == 0 and self._heartbeat.had_stepped[slot]
            if stepped_in_earlier_worker or self._heartbeat.steps[slot] > steps_before:
                actor.progressed()
            await self._close(handle)

    async def _start(self, handle: EnvHandle) -> None:
        try:
            await self.group.start(handle)
            self.inference_client.started(handle)
            self._has_started_an_env.set()
        finally:
            self._heartbeat.is_released[handle.span] = False
            self.stats.note_env_change()

    async def _close(self, handle: EnvHandle) -> None:
        try:
            await self.group.close(handle)
        except Exception as error:
            self.stats.add_fault(self._as_fault(f"{handle.name}, in close,", error))

    async def _record_failure(self, handle: EnvHandle, error: Exception, seconds: float) -> None:
        """Count and report that an env failed, `seconds` after it began to be built.

        Raise if it is not to be built again in this worker.
        """
        heartbeat = self._heartbeat
        slot = handle.slots.start
        if isinstance(error, BadValue):
            self._refuse_if_incurable(handle, error)
        asked_for_delay = isinstance(error, RestartEnv) and error.delay > 0
        failures = 0 if asked_for_delay else heartbeat.note_failure(handle.span)
        fault = self._as_fault(handle.name, error)
        self.stats.add_fault(fault)
        await self.stats.send_now()  # Closing or rebuilding a broken env may well kill the worker.
        if not (self._spec.restart or isinstance(error, RestartEnv)):
            raise RunFailed(str(fault)) from error
        if not (self._spec.never_gives_up and heartbeat.is_down(slot)):
            return
        if failures == USUAL_RESTARTS + 1 and heartbeat.steps[slot]:
            raise EnvWornOut(
                f"{handle.name} failed {failures} times in a row, and last {fault.what}"
            ) from error
        if not (self.group.overlaps or asked_for_delay):  # The attempt blocked the other envs.
            heartbeat.hold_back(handle.span, PATIENCE_FACTOR * seconds)
        await self.group.set_down(handle)

    def _refuse_if_incurable(self, handle: EnvHandle, error: BadValue) -> None:
        """Raise `UsageError` if the env is written wrongly, so that no restart will help.

        That shows when it has never completed a step, or never an episode's last one. If it may yet
        work in another worker, the mistake is only reported, and the outage watch decides.
        """
        has_stepped = self._heartbeat.has_stepped or self._spec.budget.proven
        never_ends = error.ended_episode and not self.group.columns.has_finished_episode
        if not isinstance(error, NotFinite) and (never_ends or not has_stepped):
            self._bad_values[handle.name] += 1
        is_certain = isinstance(error, LossyCast)
        if not is_certain and self._bad_values[handle.name] < _PROOF_OF_A_MISTAKE:
            return
        when = " at the end of each episode" if never_ends and has_stepped else ""
        mistake = f"{self._spec.group.recipe.name}{when} {error}. `asyncrl check` may say more."
        self.stats.mistake = mistake
        may_work_elsewhere = self._spec.never_gives_up and not has_stepped
        if is_certain or not may_work_elsewhere:
            raise UsageError(mistake) from error

    def _on_env_exit(self, exit: Exit) -> None:
        """Count an env's restart. If that is delayed, see that nobody waits for its rows."""
        self.stats.count("env_restarts", int(exit.delay is not None))
        if exit.delay:
            self.inference_client.delayed(self._handles[exit.name])
            if not self._has_started_an_env.is_set() and self._heartbeat.down().all():
                for handle in self.group.handles[CANARIES:]:  # They wait for the canaries.
                    self.inference_client.delayed(handle)
        self.stats.bell.ring()

    def _as_fault(self, name: str, error: Exception | None) -> Fault:
        if isinstance(error, BadValue):
            return Fault(f"{name} ({self._spec.group.recipe.name})", str(error))
        if isinstance(error, Hung):
            return Fault(name, str(error), "".join(traceback.format_tb(error.__traceback__)))
        return Fault.of(name, error)
