"""The env worker: keeps its envs alive, reports on them, and links them to whoever acts."""

import math
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Self

import anyio

from asyncrl.actors import Actor, Budget, Child, Escalation, Exit, Supervisor
from asyncrl.actors.child import Terminated
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.concurrency import Bell, open_tasks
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
from asyncrl.roles.messages import (
    ACTIONS,
    ENVS,
    REPORTS,
    Described,
    FromWorker,
    ToWorker,
    WorkerStats,
)
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, LinkBroken, LinkClosed, Service, Switchboard

STATS_INTERVAL = 0.02
_GOODBYE = 1.0
_PROOF_OF_A_MISTAKE = 5  # The same bad value from this many lives of one env.
PATIENCE_FACTOR = 10
"""An attempt that held up working envs is repeated after this many times as long as it took."""
# Seconds between looks at the page, which can wake nobody: by a lent env, and by one held back.
_LOOK_EVERY, _LOOK_WHILE_DOWN = 0.02, 1.0


@dataclass(frozen=True)
class ColocatedActor:
    """A role that lives in a worker's process, and acts for its envs."""

    run: RoleFunction
    unroll: int = 1
    """The steps that an env must take before any of them outlives the worker."""
    has_fallback: bool = False
    """Whether a central server can take over, if the worker keeps dying young."""
    runs_user_code: bool = False
    """If so, it may block the worker for any time, and its work counts as the worker's."""


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What a worker is built from. Worker 0 runs in the main process."""

    group: EnvGroupSpec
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

    def holding(self, indices: range, number: int) -> Self:
        """Return this spec, for the worker `number` with the envs `indices`."""
        return replace(self, group=replace(self.group, indices=indices, worker=number))

    @property
    def never_gives_up(self) -> bool:
        """Whether envs are retried for as long as the run goes on."""
        return math.isinf(self.budget.restarts)


class EnvWornOut(Exception):
    """An env that once worked in this worker no longer does. A fresh worker may cure that."""


async def run_worker(plan: WorkerSpec, heartbeat: Heartbeat, board: Switchboard) -> None:
    """Keep the envs of `plan` stepping until cancelled, and close them however that ends."""
    worker = _Worker(plan, heartbeat)
    try:
        async with open_tasks() as tasks:
            tasks.start_soon(board.stay_linked, REPORTS, worker.report)
            tasks.start_soon(board.stay_linked, ENVS, worker.answer)
            tasks.start_soon(board.stay_linked, plan.actions, worker.inference_client.trade)
            await worker.supervise()
    finally:
        with anyio.move_on_after(_GOODBYE, shield=True):
            await worker.say_goodbye(board)


class _Worker:
    def __init__(self, plan: WorkerSpec, heartbeat: Heartbeat) -> None:
        self._plan = plan
        self._heartbeat = heartbeat
        kind = NativeEnvs if plan.group.recipe.is_vector else SyncEnvs
        self._group = kind(plan.group, heartbeat)
        self._handles = {handle.name: handle for handle in self._group.handles}
        self._news = Bell()
        self.inference_client = InferenceClient(
            self._group, self._news.ring, in_halves=plan.in_halves
        )
        self._reporting, self._assigned, self._has_worked = (anyio.Event() for _ in range(3))
        self._terminated = False
        self._counts: Counter[str] = Counter()
        self._faults: list[Fault] = []
        self._mistakes: Counter[str] = Counter()
        self._mistake: str | None = None
        self._told_calls = heartbeat.step_calls
        self._has_env_news = False
        self._unsent: WorkerStats | None = None
        self._coordinator: Link | None = None

    async def supervise(self) -> None:
        supervisor = Supervisor(
            [
                Child(name, partial(self._keep_env, handle), budget=self._plan.budget)
                for name, handle in self._handles.items()
            ],
            fatal=(UsageError, RunFailed, EnvWornOut),
            on_exit=self._on_exit,
            independent=True,
        )
        await self._reporting.wait()
        await self._assigned.wait()
        try:
            await supervisor.run()
        except Escalation as escalation:
            name, error = escalation.last.name, escalation.last.error
            fault = self._describe(name, error)
            if self._heartbeat.steps[self._handles[name].slots.start]:
                raise EnvWornOut(f"{escalation}, and last {fault.what}") from error
            raise RunFailed(f"{escalation}. The last time, {fault}") from error

    async def answer(self, link: Link) -> None:
        await answer_queries(self._group, link, self._assigned.set)

    async def report(self, link: Link) -> None:
        """Tell the reporter the spaces, and then what happens."""
        described, born = False, anyio.current_time()
        self._has_env_news, self._coordinator = True, link
        self._reporting.set()
        while True:
            await self._news.until(self._has_messages)
            self._has_env_news = False
            if not described and self._group.spaces is not None:
                await link.send(Described(self._group.spaces.describe()))
                described = True
            await self._send_stats(link)
            # A young worker reports more often, in case its envs always kill it young.
            await anyio.sleep(min(self._plan.stats_interval, (anyio.current_time() - born) / 8))

    async def say_goodbye(self, board: Switchboard) -> None:
        """Stay until the last tally has been read, since its reader is the next to be stopped."""
        if self._has_messages() or self._plan.group.watch.declared is not None:
            with suppress(OSError, LinkBroken), await board.connect(REPORTS) as link:
                if self._unsent:
                    await self._send_stats(link)
                await self._send_stats(link)
                await link.send(None)
                await link.receive()

    async def _send_stats(self, link: Link) -> None:
        """One whose sending is cancelled goes first the next time."""
        self._unsent = self._unsent or self._take_stats()
        await link.send(self._unsent)
        self._unsent = None

    async def _report_now(self) -> None:
        if self._coordinator is not None and self._coordinator.is_open:
            with anyio.move_on_after(_GOODBYE, shield=True), suppress(LinkBroken, LinkClosed):
                await self._coordinator.send(self._take_stats())

    async def _keep_env(self, handle: EnvHandle, actor: Actor) -> None:
        """Keep an env until it fails. Making way for an evaluation is no failure."""
        if handle.slots.start >= CANARIES:
            await self._has_worked.wait()
        if not actor.incarnation:  # One that may kill the worker lets the others go first.
            await anyio.sleep(min(self._heartbeat.failures(handle.span)[0], USUAL_RESTARTS) / 1000)
        while True:
            await self._wait_for_turn(handle)
            with suppress(Released):
                await self._live(handle, actor)

    async def _wait_for_turn(self, handle: EnvHandle) -> None:
        heartbeat, slot = self._heartbeat, handle.slots.start
        while True:
            release_requested = bool(
                heartbeat.builds[slot] and heartbeat.release_requested[handle.span].any()
            )
            wait = heartbeat.retry_at[slot] - monotonic()
            if not release_requested and wait <= 0:
                break
            self.inference_client.delayed(handle)
            if wait > 0:
                await self._group.set_down(handle)
            if heartbeat.is_released[slot] != release_requested:
                heartbeat.is_released[handle.span] = release_requested
                self._tell_of_envs()
            await anyio.sleep(_LOOK_EVERY if release_requested else min(wait, _LOOK_WHILE_DOWN))
        if self._terminated:  # Cancellation is on its way, but a start might block it for minutes.
            await anyio.sleep_forever()

    async def _live(self, handle: EnvHandle, actor: Actor) -> None:
        """Build an env, step it until it fails or is lent, and close it."""
        slot, began = handle.slots.start, monotonic()
        steps = self._heartbeat.steps[slot]
        try:
            await self._start(handle)
            await self._group.keep(handle)
        except Terminated:
            self._terminated = True
            raise
        except (UsageError, Released):
            raise
        except Exception as error:
            await self._take_failure(handle, error, monotonic() - began)
            raise
        finally:
            self.inference_client.stopped(handle)
            inherited = actor.incarnation == 0 and self._heartbeat.had_stepped[slot]
            if inherited or self._heartbeat.steps[slot] > steps:
                actor.progressed()
            await self._close(handle)

    async def _start(self, handle: EnvHandle) -> None:
        try:
            await self._group.start(handle)
            self.inference_client.started(handle)
            self._has_worked.set()
        finally:
            self._heartbeat.is_released[handle.span] = False
            self._tell_of_envs()

    def _tell_of_envs(self) -> None:
        self._has_env_news = True
        self._news.ring()

    async def _take_failure(self, handle: EnvHandle, error: Exception, seconds: float) -> None:
        """Record the end of a life that lasted `seconds`. Raise if it is to have no other."""
        if isinstance(error, BadValue):
            self._refuse_if_incurable(handle, error)
        is_waiting = isinstance(error, RestartEnv) and error.delay > 0
        failures = 0 if is_waiting else self._heartbeat.note_failure(handle.span)
        self._faults.append(fault := self._describe(handle.name, error))
        await self._report_now()  # Closing or rebuilding a broken env may well kill us.
        if not (self._plan.restart or isinstance(error, RestartEnv)):
            raise RunFailed(str(fault)) from error
        if not (self._plan.never_gives_up and self._heartbeat.is_down(handle.slots.start)):
            return
        if failures == USUAL_RESTARTS + 1 and self._heartbeat.steps[handle.slots.start]:
            raise EnvWornOut(
                f"{handle.name} failed {failures} times in a row, and last {fault.what}"
            ) from error
        if not (self._group.overlaps or is_waiting):
            self._heartbeat.hold_back(handle.span, PATIENCE_FACTOR * seconds)
        await self._group.set_down(handle)

    def _refuse_if_incurable(self, handle: EnvHandle, error: BadValue) -> None:
        """Raise `UsageError` if the env is written wrongly, so that no restart will help.

        That shows when it has never completed a step, or never an episode's last one.
        """
        heartbeat, recipe = self._heartbeat, self._plan.group.recipe
        has_stepped = heartbeat.has_stepped or self._plan.budget.proven
        never_ends = error.ended_episode and not self._group.columns.has_finished_episode
        if not isinstance(error, NotFinite) and (never_ends or not has_stepped):
            self._mistakes[handle.name] += 1
        if isinstance(error, LossyCast) or self._mistakes[handle.name] >= _PROOF_OF_A_MISTAKE:
            when = " at the end of each episode" if never_ends and has_stepped else ""
            self._mistake = f"{recipe.name}{when} {error}. `asyncrl check` may say more."
            may_work_elsewhere = self._plan.never_gives_up and not has_stepped
            if isinstance(error, LossyCast) or not may_work_elsewhere:
                raise UsageError(self._mistake) from error

    async def _close(self, handle: EnvHandle) -> None:
        try:
            await self._group.close(handle)
        except Exception as error:
            self._faults.append(self._describe(f"{handle.name}, in close,", error))

    def _on_exit(self, exit: Exit) -> None:
        self._counts["env_restarts"] += exit.delay is not None
        if exit.delay:
            self.inference_client.delayed(self._handles[exit.name])
            if not self._has_worked.is_set() and self._heartbeat.down().all():
                for handle in self._group.handles[CANARIES:]:
                    self.inference_client.delayed(handle)
        self._news.ring()

    def _describe(self, name: str, error: Exception | None) -> Fault:
        if isinstance(error, BadValue):
            return Fault(f"{name} ({self._plan.group.recipe.name})", str(error))
        if isinstance(error, Hung):
            return Fault(name, str(error), "".join(traceback.format_tb(error.__traceback__)))
        return Fault.of(name, error)

    def _has_messages(self) -> bool:
        stepped = self._heartbeat.step_calls != self._told_calls or self._group.columns.finished
        findings = self._group.findings
        return bool(
            stepped
            or self._group.columns.silent
            or self._has_env_news
            or self._unsent
            or self._faults
            or findings.write_errors
            or findings.inbox.period.base_steps
            or any(self._counts.values())
        )

    def _take_stats(self) -> WorkerStats:
        self._told_calls, columns = self._heartbeat.step_calls, self._group.columns
        group, findings = self._plan.group, self._group.findings
        while findings.write_errors:
            self._faults.append(Fault.of("the recorder", findings.write_errors.pop()))
        cut = {"interrupted_episodes": columns.interrupted, "silent_episodes": columns.silent}
        stats = WorkerStats(
            worker=group.worker,
            step_calls=self._told_calls,
            episodes=columns.finished,
            counts={**self._counts, **cut},
            faults=self._faults,
            logs=columns.logs,
            evaluation=group.evaluation,
            agent_returns=columns.agent_returns,
            statistics=None if group.watch.declared is None else findings.inbox.take(),
            utilisation=self._group.utilisation.take(),
            mistake=self._mistake,
        )
        columns.agent_returns = []
        columns.finished, columns.logs, columns.interrupted, columns.silent = [], [], 0, 0
        self._counts, self._faults = Counter(), []
        return stats
