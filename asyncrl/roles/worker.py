"""The env worker: keeps its envs alive, reports on them, and links them to whoever acts."""

import math
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

import anyio

from asyncrl.actors import Actor, Budget, Child, Escalation, Exit, Supervisor
from asyncrl.actors.child import Terminated
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.envs.calls import Hung
from asyncrl.envs.context import RestartEnv
from asyncrl.envs.edge import BadValue, LossyCast, NotFinite
from asyncrl.envs.group import Lent, Unit
from asyncrl.envs.native import NativeEnvs
from asyncrl.envs.plan import GroupPlan
from asyncrl.envs.singles import SingleEnvs
from asyncrl.envs.vitals import SCOUTS, Vitals
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.desk import answer_queries
from asyncrl.roles.exchange import Exchange
from asyncrl.roles.messages import ACTIONS, ENVS, REPORTS, Described, Tally
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, LinkBroken, LinkClosed, Switchboard

TALLY_INTERVAL = 0.02
_GOODBYE = 1.0
_PROOF_OF_A_MISTAKE = 5  # The same bad value from this many lives of one env.
PATIENCE_FACTOR = 10
"""An attempt that held up working envs is repeated after this many times as long as it took."""
# Seconds between looks at the page, which can wake nobody: by a lent env, and by one held back.
_LOOK_EVERY, _LOOK_WHILE_DOWN = 0.02, 1.0


@dataclass(frozen=True)
class WorkerPlan:
    """`in_halves` steps half of the envs while a distant inference server acts for the rest."""

    group: GroupPlan
    budget: Budget
    restart: bool = True
    in_halves: bool = False
    actions: str = ACTIONS
    """The service that acts for these envs."""
    tally_interval: float = TALLY_INTERVAL

    @property
    def never_gives_up(self) -> bool:
        """Whether envs are retried for as long as the run goes on."""
        return math.isinf(self.budget.restarts)


class EnvWornOut(Exception):
    """An env that once worked in this worker no longer does. A fresh worker may cure that."""


async def run_worker(plan: WorkerPlan, vitals: Vitals, board: Switchboard) -> None:
    """Keep the envs of `plan` stepping until cancelled, and close them however that ends."""
    worker = _Worker(plan, vitals)
    try:
        async with open_tasks() as tasks:
            tasks.start_soon(board.stay_linked, REPORTS, worker.report)
            tasks.start_soon(board.stay_linked, ENVS, worker.answer)
            tasks.start_soon(board.stay_linked, plan.actions, worker.exchange.trade)
            await worker.supervise()
    finally:
        with anyio.move_on_after(_GOODBYE, shield=True):
            await worker.say_goodbye(board)


class _Worker:
    def __init__(self, plan: WorkerPlan, vitals: Vitals) -> None:
        self._plan = plan
        self._vitals = vitals
        kind = NativeEnvs if plan.group.recipe.is_vector else SingleEnvs
        self._group = kind(plan.group, vitals)
        self._units = {unit.name: unit for unit in self._group.units}
        self._news = Bell()
        self.exchange = Exchange(self._group, self._news.ring, in_halves=plan.in_halves)
        self._reporting, self._assigned, self._has_worked = (anyio.Event() for _ in range(3))
        self._terminated = False
        self._counts: Counter[str] = Counter()
        self._faults: list[Fault] = []
        self._mistakes: Counter[str] = Counter()
        self._mistake: str | None = None
        self._told_calls = vitals.step_calls
        self._has_env_news = False
        self._unsent: Tally | None = None
        self._reporter: Link | None = None

    async def supervise(self) -> None:
        supervisor = Supervisor(
            [
                Child(name, partial(self._keep_env, unit), budget=self._plan.budget)
                for name, unit in self._units.items()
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
            if self._vitals.steps[self._units[name].slots.start]:
                raise EnvWornOut(f"{escalation}, and last {fault.what}") from error
            raise RunFailed(f"{escalation}. The last time, {fault}") from error

    async def answer(self, link: Link) -> None:
        await answer_queries(self._group, link, self._assigned.set)

    async def report(self, link: Link) -> None:
        """Tell the reporter the spaces, and then what happens."""
        described, born = False, anyio.current_time()
        self._has_env_news, self._reporter = True, link
        self._reporting.set()
        while True:
            await self._news.until(self._has_news)
            self._has_env_news = False
            if not described and self._group.spaces is not None:
                await link.send(Described(self._group.spaces.describe()))
                described = True
            await self._send_tally(link)
            # A young worker reports more often, in case its envs always kill it young.
            await anyio.sleep(min(self._plan.tally_interval, (anyio.current_time() - born) / 8))

    async def say_goodbye(self, board: Switchboard) -> None:
        """Stay until the last tally has been read, since its reader is the next to be stopped."""
        if self._has_news() or self._plan.group.watch.declared is not None:
            with suppress(OSError, LinkBroken), await board.connect(REPORTS) as link:
                if self._unsent:
                    await self._send_tally(link)
                await self._send_tally(link)
                await link.send(None)
                await link.receive()

    async def _send_tally(self, link: Link) -> None:
        """One whose sending is cancelled goes first the next time."""
        self._unsent = self._unsent or self._take_tally()
        await link.send(self._unsent)
        self._unsent = None

    async def _report_now(self) -> None:
        if self._reporter is not None and self._reporter.is_open:
            with anyio.move_on_after(_GOODBYE, shield=True), suppress(LinkBroken, LinkClosed):
                await self._reporter.send(self._take_tally())

    async def _keep_env(self, unit: Unit, actor: Actor) -> None:
        """Keep an env until it fails. Making way for an evaluation is no failure."""
        if unit.slots.start >= SCOUTS:
            await self._has_worked.wait()
        if not actor.incarnation:  # One that may kill the worker lets the others go first.
            await anyio.sleep(min(self._vitals.failures(unit.span)[0], USUAL_RESTARTS) / 1000)
        while True:
            await self._wait_for_turn(unit)
            with suppress(Lent):
                await self._live(unit, actor)

    async def _wait_for_turn(self, unit: Unit) -> None:
        vitals, slot = self._vitals, unit.slots.start
        while True:
            is_wanted = bool(vitals.builds[slot] and vitals.is_wanted[unit.span].any())
            wait = vitals.retry_at[slot] - monotonic()
            if not is_wanted and wait <= 0:
                break
            self.exchange.delayed(unit)
            if wait > 0:
                await self._group.set_down(unit)
            if vitals.is_lent[slot] != is_wanted:
                vitals.is_lent[unit.span] = is_wanted
                self._tell_of_envs()
            await anyio.sleep(_LOOK_EVERY if is_wanted else min(wait, _LOOK_WHILE_DOWN))
        if self._terminated:  # Cancellation is on its way, but a start might block it for minutes.
            await anyio.sleep_forever()

    async def _live(self, unit: Unit, actor: Actor) -> None:
        """Build an env, step it until it fails or is lent, and close it."""
        slot, began = unit.slots.start, monotonic()
        steps = self._vitals.steps[slot]
        try:
            await self._start(unit)
            await self._group.keep(unit)
        except Terminated:
            self._terminated = True
            raise
        except (UsageError, Lent):
            raise
        except Exception as error:
            await self._take_failure(unit, error, monotonic() - began)
            raise
        finally:
            self.exchange.stopped(unit)
            inherited = actor.incarnation == 0 and self._vitals.had_stepped[slot]
            if inherited or self._vitals.steps[slot] > steps:
                actor.progressed()
            await self._close(unit)

    async def _start(self, unit: Unit) -> None:
        try:
            await self._group.start(unit)
            self.exchange.started(unit)
            self._has_worked.set()
        finally:
            self._vitals.is_lent[unit.span] = False
            self._tell_of_envs()

    def _tell_of_envs(self) -> None:
        self._has_env_news = True
        self._news.ring()

    async def _take_failure(self, unit: Unit, error: Exception, seconds: float) -> None:
        """Record the end of a life that lasted `seconds`. Raise if it is to have no other."""
        if isinstance(error, BadValue):
            self._refuse_if_incurable(unit, error)
        is_waiting = isinstance(error, RestartEnv) and error.delay > 0
        failures = 0 if is_waiting else self._vitals.note_failure(unit.span)
        self._faults.append(fault := self._describe(unit.name, error))
        await self._report_now()  # Closing or rebuilding a broken env may well kill us.
        if not (self._plan.restart or isinstance(error, RestartEnv)):
            raise RunFailed(str(fault)) from error
        if not (self._plan.never_gives_up and self._vitals.is_down(unit.slots.start)):
            return
        if failures == USUAL_RESTARTS + 1 and self._vitals.steps[unit.slots.start]:
            raise EnvWornOut(
                f"{unit.name} failed {failures} times in a row, and last {fault.what}"
            ) from error
        if not (self._group.overlaps or is_waiting):
            self._vitals.hold_back(unit.span, PATIENCE_FACTOR * seconds)
        await self._group.set_down(unit)

    def _refuse_if_incurable(self, unit: Unit, error: BadValue) -> None:
        """Raise `UsageError` if the env is written wrongly, so that no restart will help.

        That shows when it has never completed a step, or never an episode's last one.
        """
        vitals, recipe = self._vitals, self._plan.group.recipe
        has_stepped = vitals.has_stepped or self._plan.budget.proven
        never_ends = error.ended_episode and not self._group.columns.has_finished_episode
        if not isinstance(error, NotFinite) and (never_ends or not has_stepped):
            self._mistakes[unit.name] += 1
        if isinstance(error, LossyCast) or self._mistakes[unit.name] >= _PROOF_OF_A_MISTAKE:
            when = " at the end of each episode" if never_ends and has_stepped else ""
            self._mistake = f"{recipe.name}{when} {error}. `asyncrl check` may say more."
            may_work_elsewhere = self._plan.never_gives_up and not has_stepped
            if isinstance(error, LossyCast) or not may_work_elsewhere:
                raise UsageError(self._mistake) from error

    async def _close(self, unit: Unit) -> None:
        try:
            await self._group.close(unit)
        except Exception as error:
            self._faults.append(self._describe(f"{unit.name}, in close,", error))

    def _on_exit(self, exit: Exit) -> None:
        self._counts["env_restarts"] += exit.delay is not None
        if exit.delay:
            self.exchange.delayed(self._units[exit.name])
            if not self._has_worked.is_set() and self._vitals.down().all():
                for unit in self._group.units[SCOUTS:]:
                    self.exchange.delayed(unit)
        self._news.ring()

    def _describe(self, name: str, error: Exception | None) -> Fault:
        if isinstance(error, BadValue):
            return Fault(f"{name} ({self._plan.group.recipe.name})", str(error))
        if isinstance(error, Hung):
            return Fault(name, str(error), "".join(traceback.format_tb(error.__traceback__)))
        return Fault.of(name, error)

    def _has_news(self) -> bool:
        stepped = self._vitals.step_calls != self._told_calls or self._group.columns.finished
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

    def _take_tally(self) -> Tally:
        self._told_calls, columns = self._vitals.step_calls, self._group.columns
        group, findings = self._plan.group, self._group.findings
        while findings.write_errors:
            self._faults.append(Fault.of("the recorder", findings.write_errors.pop()))
        cut = {"interrupted_episodes": columns.interrupted, "silent_episodes": columns.silent}
        tally = Tally(
            worker=group.worker,
            step_calls=self._told_calls,
            episodes=columns.finished,
            counts={**self._counts, **cut},
            faults=self._faults,
            logs=columns.logs,
            evaluation=group.evaluation,
            agent_returns=columns.agent_returns,
            statistics=None if group.watch.declared is None else findings.inbox.take(),
            loads=self._group.loads.take(),
            mistake=self._mistake,
        )
        columns.agent_returns = []
        columns.finished, columns.logs, columns.interrupted, columns.silent = [], [], 0, 0
        self._counts, self._faults = Counter(), []
        return tally
