"""Decide what a run does about envs that keep failing: go on, wait for them, or give up."""

import logging
import math
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import NoReturn

import anyio

from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.concurrency import Bell
from asyncrl.config.schema import Settings
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.messages import WorkerStats
from asyncrl.runtime.watchdog import Watchdog
from asyncrl.stats.clock import awake_clock
from asyncrl.stats.faults import Fault

log = logging.getLogger("asyncrl")

REMINDER_INTERVAL = 60.0
_BLIP = 0.5  # Seconds for which all envs may be down before that is an outage.


class OutageWatch:
    """Watches the envs of `watchdogs`, and those of guests. Give it every tally.

    While any env works, it does nothing. Workers retry the others by themselves.
    """

    def __init__(self, watchdogs: list[Watchdog], settings: Settings, *, has_worked: bool) -> None:
        self._guests: dict[int, tuple[int, int]] = {}  # By number: its envs, and those down.
        self._lent_down = 0
        self._watchdogs = watchdogs
        self._faults = settings.faults
        self._needs_every_env = settings.deterministic
        self._had_worked = has_worked
        self._last_fault = Fault("an env", "failed")
        self._mistake: str | None = None
        self._is_waiting = False
        self._bell = Bell()

    def hear(self, stats: WorkerStats) -> None:
        self._mistake = stats.mistake or self._mistake
        for fault in stats.faults:
            if fault.who.startswith(("env", "worker", "evaluation worker")):
                self._last_fault = fault
        if stats.worker in self._guests:
            self._guests[stats.worker] = self._guests[stats.worker][0], stats.envs_down
            self._had_worked |= bool(stats.episodes)
        if stats.faults or stats.envs_down or self._is_waiting:
            self._bell.ring()

    def add_guest(self, number: int, envs: int) -> None:
        """Count a guest's envs among the run's."""
        self._guests[number] = envs, 0

    def remove_guest(self, number: int) -> None:
        self._guests.pop(number, None)

    def hear_of_evaluation(self, down: int) -> None:
        """Take the count of those that are down, of the envs that have training envs' places."""
        self._lent_down = down
        self._bell.ring()

    def count_down(self) -> int:
        """Return how many training envs are down."""
        own = sum(watchdog.count_down() for watchdog in self._training)
        if self._lent_down:
            lent = [
                watchdog.heartbeat.is_released * ~watchdog.heartbeat.down()
                for watchdog in self._training
            ]
            own += min(self._lent_down, int(sum(map(sum, lent))))
        return own + sum(down for _, down in self._guests.values())

    def has_worked(self) -> bool:
        """Say whether a training env has ever completed a step."""
        return self._had_worked or any(
            watchdog.heartbeat.has_stepped for watchdog in self._training
        )

    async def run(self, on_outage: Callable[[], Awaitable[None]]) -> NoReturn:
        """Call `on_outage` as each one begins. Raise `RunFailed` when it is time to give up."""
        while True:
            await self._bell.until(lambda: self._find_hopeless() or self._is_outage())
            if hopeless := self._find_hopeless():
                self._give_up(hopeless)
            self._is_waiting = True
            await self._wait_out(on_outage)
            self._is_waiting = False

    @property
    def _training(self) -> list[Watchdog]:
        return [watchdog for watchdog in self._watchdogs if not watchdog.evaluates]

    def _count_envs(self) -> int:
        own = sum(len(watchdog.indices) for watchdog in self._training)
        return own + sum(envs for envs, _ in self._guests.values())

    def _can_train(self) -> bool:
        down, envs = self.count_down(), self._count_envs()
        return not down if self._needs_every_env else down < envs

    def _is_outage(self) -> bool:
        return bool(self.count_down()) and not self._can_train() and self._has_proof()

    def _has_proof(self) -> bool:
        return self.has_worked() or bool(self._guests)

    def _find_hopeless(self) -> list[Watchdog]:
        """Return the training workers, or else the evaluation ones, if their env never works."""
        if not self._faults.outlasts_outages:  # The budget decides.
            return []
        if not self._has_proof():
            if self._needs_every_env and any(map(_has_spent_env, self._training)):
                return self._training
            if self._training and all(watchdog.is_hopeless() for watchdog in self._training):
                return self._training
        evaluating = [watchdog for watchdog in self._watchdogs if watchdog.evaluates]
        are_hopeless = all(watchdog.is_hopeless() for watchdog in evaluating)
        return evaluating if are_hopeless and not self._had_worked else []

    def _give_up(self, watchdogs: list[Watchdog]) -> NoReturn:
        if self._mistake:
            raise UsageError(self._mistake)
        failures = max(int(watchdog.heartbeat.failures().max()) for watchdog in watchdogs)
        kind = "evaluation env" if watchdogs[0].evaluates else "env"
        raise RunFailed(
            f"the {kind} has never worked, and has failed {failures} times in a row. The last "
            f"time, {self._last_fault}"
        )

    async def _wait_out(self, on_outage: Callable[[], Awaitable[None]]) -> None:
        clock, faults = awake_clock(), self._faults
        began = clock.now()
        limit = (faults.outlasts_outages and faults.outage_timeout) or math.inf
        if await self._recovers_within(min(_BLIP, limit)):
            return
        await on_outage()
        while (lasted := clock.now() - began) < limit:
            left = f", for another {_show(limit - lasted)}" if limit < math.inf else ""
            log.warning(
                "%d of %d envs have been down for %s. Still trying%s. The last time, %s %s",
                self.count_down(),
                self._count_envs(),
                _show(lasted),
                left,
                self._last_fault.who,
                self._last_fault.what,
            )
            if await self._recovers_within(min(REMINDER_INTERVAL, limit - lasted)):
                log.warning("envs work again, after %s", _show(clock.now() - began))
                return
        raise RunFailed(
            f"the envs have been down for {_show(lasted)} (faults.outage_timeout). Resume the "
            f"run when they are back. The last time, {self._last_fault}"
        )

    async def _recovers_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            await self._bell.until(self._can_train)
        return self._can_train()


def _has_spent_env(watchdog: Watchdog) -> bool:
    return bool(watchdog.heartbeat.failures().max() > USUAL_RESTARTS)


def _show(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
