"""Decide what a run does about envs that keep failing: go on, wait for them, or give up.

- While any training env works, the run goes on. Workers retry the others by themselves.
- When all are down, that is an outage. The run saves, and waits for `faults.outage_timeout`.
  With `deterministic`, one env that is down is enough.
- If the env has never worked, it is probably just broken, and the run fails after the usual tries.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import anyio
import numpy as np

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
"""Seconds between the warnings that an outage goes on."""
_SHORTEST_OUTAGE = 0.5  # Seconds for which all envs may be down before anything is said or saved.


@dataclass
class _GuestEnvs:
    """How many envs a guest has, and how many of them it last said were down."""

    count: int
    down: int = 0


class OutageWatch:
    """Counts the envs that are down, here and on guests, and ends a run that can't go on.

    Pass every `WorkerStats` to `hear`. `has_worked` says whether the env is known to have worked
    before, as in a resumed run.
    """

    def __init__(self, watchdogs: list[Watchdog], settings: Settings, *, has_worked: bool) -> None:
        self._training = [watchdog for watchdog in watchdogs if not watchdog.evaluates]
        self._evaluating = [watchdog for watchdog in watchdogs if watchdog.evaluates]
        self._guests: dict[int, _GuestEnvs] = {}
        self._evaluation_envs_down = 0
        self._faults = settings.faults
        self._needs_every_env = settings.deterministic
        # Whether the env has worked where no heartbeat shows it: in an earlier run, or on a guest.
        self._worked_elsewhere = has_worked
        self._last_fault = Fault("an env", "failed")
        self._mistake: str | None = None
        self._is_in_outage = False
        self._bell = Bell()

    def hear(self, stats: WorkerStats) -> None:
        """Take in a worker's or a guest's stats, and look again if they may change anything."""
        self._mistake = stats.mistake or self._mistake
        for fault in stats.faults:
            if fault.who.startswith(("env", "worker", "evaluation worker")):
                self._last_fault = fault
        if stats.worker in self._guests:
            self._guests[stats.worker].down = stats.envs_down
            self._worked_elsewhere |= bool(stats.episodes)
        if stats.faults or stats.envs_down or self._is_in_outage:
            self._bell.ring()

    def add_guest(self, number: int, envs: int) -> None:
        """Count a guest's envs among the run's. Its stats come with `number` as their worker."""
        self._guests[number] = _GuestEnvs(envs)

    def remove_guest(self, number: int) -> None:
        """Stop counting the envs of a guest that has left."""
        self._guests.pop(number, None)

    def hear_of_evaluation(self, down: int) -> None:
        """Note how many are down, of the evaluation envs for which training envs were closed."""
        self._evaluation_envs_down = down
        self._bell.ring()

    def count_down(self) -> int:
        """Return how many training envs are down.

        One that is closed for an evaluation counts as down if the env in its place is.
        """
        down = sum(watchdog.count_down() for watchdog in self._training)
        if self._evaluation_envs_down:
            released = sum(map(_count_released, self._training))
            down += min(self._evaluation_envs_down, released)
        return down + sum(guest.down for guest in self._guests.values())

    def has_worked(self) -> bool:
        """Say whether a training env has ever completed a step."""
        return self._worked_elsewhere or any(
            watchdog.heartbeat.has_stepped for watchdog in self._training
        )

    async def run(self, on_outage: Callable[[], Awaitable[None]]) -> NoReturn:
        """Call `on_outage` as each outage begins. Raise `RunFailed` when it is time to give up.

        The error is a `UsageError` if a worker has found a mistake in how the env is written.
        """
        while True:
            await self._bell.until(lambda: self._find_broken_workers() or self._is_outage())
            broken = self._find_broken_workers()
            if broken:
                self._give_up(broken)
            self._is_in_outage = True
            await self._wait_out(on_outage)
            self._is_in_outage = False

    def _count_envs(self) -> int:
        here = sum(len(watchdog.indices) for watchdog in self._training)
        return here + sum(guest.count for guest in self._guests.values())

    def _can_train(self) -> bool:
        if self._needs_every_env:
            return self.count_down() == 0
        return self.count_down() < self._count_envs()

    def _is_outage(self) -> bool:
        return self.count_down() > 0 and not self._can_train() and self._is_worth_waiting()

    def _is_worth_waiting(self) -> bool:
        """Say whether there is reason to think that the env can work: it has, or a guest may."""
        return self.has_worked() or bool(self._guests)

    def _find_broken_workers(self) -> list[Watchdog]:
        """Return the training workers, or else the evaluation ones, if their env never works."""
        if not self._faults.outlasts_outages:  # Then the budget of restarts ends the run.
            return []
        if not self._is_worth_waiting():
            if self._needs_every_env and any(map(_has_env_out_of_tries, self._training)):
                return self._training
            if self._training and all(watchdog.never_works() for watchdog in self._training):
                return self._training
        if self._worked_elsewhere:
            return []
        if all(watchdog.never_works() for watchdog in self._evaluating):
            return self._evaluating
        return []

    def _give_up(self, broken: list[Watchdog]) -> NoReturn:
        if self._mistake:
            raise UsageError(self._mistake)
        failures = max(int(watchdog.heartbeat.failures().max()) for watchdog in broken)
        kind = "evaluation env" if broken[0].evaluates else "env"
        raise RunFailed(
            f"the {kind} has never worked, and has failed {failures} times in a row. The last "
            f"time, {self._last_fault}"
        )

    async def _wait_out(self, on_outage: Callable[[], Awaitable[None]]) -> None:
        """Return when training can go on. Warn meanwhile, and raise at `faults.outage_timeout`."""
        clock = awake_clock()
        began = clock.now()
        limit = math.inf
        if self._faults.outlasts_outages and self._faults.outage_timeout:
            limit = self._faults.outage_timeout
        if await self._recovers_within(min(_SHORTEST_OUTAGE, limit)):
            return
        await on_outage()
        lasted = clock.now() - began
        while lasted < limit:
            time_left = f", for another {_duration(limit - lasted)}" if limit < math.inf else ""
            log.warning(
                "%d of %d envs have been down for %s. Still trying%s. The last time, %s %s",
                self.count_down(),
                self._count_envs(),
                _duration(lasted),
                time_left,
                self._last_fault.who,
                self._last_fault.what,
            )
            if await self._recovers_within(min(REMINDER_INTERVAL, limit - lasted)):
                log.warning("envs work again, after %s", _duration(clock.now() - began))
                return
            lasted = clock.now() - began
        raise RunFailed(
            f"the envs have been down for {_duration(lasted)} (faults.outage_timeout). Resume the "
            f"run when they are back. The last time, {self._last_fault}"
        )

    async def _recovers_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            await self._bell.until(self._can_train)
        return self._can_train()


def _count_released(watchdog: Watchdog) -> int:
    """Count a worker's envs that are closed for an evaluation, and not already down."""
    heartbeat = watchdog.heartbeat
    return int(np.count_nonzero(heartbeat.is_released[~heartbeat.down()]))


def _has_env_out_of_tries(watchdog: Watchdog) -> bool:
    return bool(watchdog.heartbeat.failures().max() > USUAL_RESTARTS)


def _duration(seconds: float) -> str:
    """Format seconds as in 1:02:03."""
    return str(timedelta(seconds=round(seconds)))
