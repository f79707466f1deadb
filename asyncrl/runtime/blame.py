"""Decide which env is to blame when a worker dies, and how long it waits for its next try.

An env that raises is counted and rebuilt by its own worker. One that crashes or hangs takes the
worker with it, so its failure is counted here, from what the heartbeat showed last. The counts
and waits are written back to the heartbeat, where the worker's next incarnation finds them.
"""

from dataclasses import replace
from time import monotonic

import numpy as np

from asyncrl.actors import Actor
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.envs.heartbeat import CANARIES, LONGEST_HOLD, Call, Heartbeat
from asyncrl.roles.worker import PATIENCE_FACTOR, WorkerSpec

_FORGIVEN_AFTER = 1000  # Steps, after which an env's earlier kills of its worker no longer count.
# A worker has died early if no env of it made this many unrolls.
_EARLY_DEATH_UNROLLS = 4
# After this many early deaths in a row, a central inference server acts for its envs.
_EARLY_DEATHS_BORNE = 2


class DeathHistory:
    """The deaths of one worker, and what follows from them for its envs."""

    def __init__(self, spec: WorkerSpec, heartbeat: Heartbeat) -> None:
        self.colocated = spec.colocated
        """The colocated actor for the next incarnation. It is dropped if early deaths keep losing
        its unfinished unrolls, and a central server can take over."""
        self._spec = spec
        self._heartbeat = heartbeat
        self._indices = spec.group.indices
        self._is_alive = False
        self._deaths = 0
        self._early_deaths = 0
        # Whether the last death was a hang, or no env had stepped between a hang and it.
        self._has_hung = False
        # The slot that was blamed for the last deaths, and how many those were.
        self._last_blamed: int | None = None
        self._kills_in_a_row = 0
        # For each env, its deaths in a row that interrupted envs which were working.
        self._disruptions = np.zeros(len(self._indices), np.int64)

    def note_start(self) -> None:
        """Note that a new incarnation of the worker is starting."""
        self._is_alive = True

    def note_death(self, actor: Actor, *, hung: bool) -> None:
        """Count a death against the env that was in a call, or if none was, against them all.

        `hung` says that the watchdog killed the worker. `actor` is told if this death is not to
        count against the worker's own budget of restarts.
        """
        heartbeat = self._heartbeat
        call = heartbeat.call()
        self._is_alive = False
        self._deaths += 1
        self._has_hung = hung or (self._has_hung and not heartbeat.steps.any())
        if self._made_progress(call):
            actor.progressed()
        self._count_early_death()

        if call and not self._spec.group.recipe.is_vector:
            blamed = slice(call.slot, call.slot + 1)
            failures = heartbeat.note_failure(blamed, at_least=self._count_kill(call.slot))
        else:
            blamed = slice(0, None)
            failures = heartbeat.note_failure(blamed)
        # An env that died as it was rebuilt after an evaluation is no longer released to it.
        heartbeat.is_released[blamed] = np.logical_and(
            heartbeat.is_released[blamed], heartbeat.release_requested[blamed]
        )
        if call and self._spec.never_gives_up:
            # The env does the waiting in place of its worker, so that the other envs can go on.
            self._delay_retry(call, blamed, failures)
            actor.progressed()

    def count_down(self) -> int:
        """Return how many envs are down.

        After a hang they all count as down until one steps, since it might take a whole timeout
        for each of them to show that it is.
        """
        is_stepping = self._is_alive and self._heartbeat.steps.any()
        if self._has_hung and not is_stepping:
            return len(self._indices)
        return int(self._heartbeat.down().sum())

    def failing_envs(self, times: int) -> list[int]:
        """Return the indices of the envs that have failed at least this many times in a row."""
        is_failing = self._heartbeat.failures() >= times
        if is_failing[:CANARIES].all():  # The rest wait for the canaries, and have not been tried.
            is_failing |= self._heartbeat.down()
        return [self._indices[slot] for slot in np.flatnonzero(is_failing)]

    def never_works(self) -> bool:
        """Say whether no env has ever stepped, though they have had the usual number of tries."""
        if self._heartbeat.has_stepped:
            return False
        failures = self._heartbeat.failures(slice(CANARIES))
        are_tries_spent = failures.all() and failures.max() > USUAL_RESTARTS
        return bool(are_tries_spent or self._deaths > 2 * USUAL_RESTARTS)

    def _made_progress(self, call: Call | None) -> bool:
        """Say whether the incarnation took enough steps for any of them to have left the worker.

        If it died in a call, only that env's steps count, however well the others did.
        """
        steps = self._heartbeat.steps
        taken = steps[call.slot] if call else steps.max()
        return bool(taken >= (self.colocated.unroll if self.colocated else 1))

    def _count_early_death(self) -> None:
        """Drop the colocated actor if the worker keeps dying within its first few unrolls."""
        steps = self._heartbeat.steps
        if not (self.colocated and self.colocated.has_fallback and steps.any()):
            return
        if steps.max() < _EARLY_DEATH_UNROLLS * self.colocated.unroll:
            self._early_deaths += 1
        else:
            self._early_deaths = 0
        if self._early_deaths == _EARLY_DEATHS_BORNE:
            self.colocated = None

    def _count_kill(self, slot: int) -> int:
        """Count a death caused by this env, and return the least that its failures now amount to.

        A step clears an env's failures. But one that shares its worker may step a little each
        time, and yet leave the others no time to end an episode, so its kills in a row all count.
        """
        if slot == self._last_blamed and self._heartbeat.steps[slot] < _FORGIVEN_AFTER:
            self._kills_in_a_row += 1
        else:
            self._kills_in_a_row = 1
        self._last_blamed = slot
        return self._kills_in_a_row if len(self._indices) > 1 else 1

    def _delay_retry(self, call: Call, blamed: slice, failures: int) -> None:
        """Set when the blamed envs may next be built.

        They get the usual backoff. If others in the worker are working, which another death would
        interrupt, they are held back for longer, and that wait grows beyond `max_backoff`.
        """
        heartbeat = self._heartbeat
        budget = self._spec.budget
        backoff = budget.delay(failures, proven=heartbeat.has_stepped)
        heartbeat.retry_at[blamed] = monotonic() + backoff

        if failures <= 1:
            self._disruptions[call.slot] = 0
        if not heartbeat.down().all():  # A try while all are down interrupts nobody.
            self._disruptions[call.slot] += 1
        disruptions = int(self._disruptions[call.slot])
        long_backoff = replace(budget, max_backoff=LONGEST_HOLD).delay(disruptions, proven=True)
        seconds_lost = monotonic() - call.since
        heartbeat.hold_back(blamed, max(long_backoff, PATIENCE_FACTOR * seconds_lost))
