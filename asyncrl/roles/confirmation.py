"""Confirm a `return` stop by playing the weights that would be saved, on the run's own envs.

The training return is of many versions of the weights, all exploring. It only says when to look.
"""

import logging
import math
from dataclasses import dataclass, field
from statistics import fmean, pstdev

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data.scores import step_limit
from asyncrl.data.trees import Array
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.messages import ROUNDS, Played, Resume, Round
from asyncrl.wire import Link, Outbox, Switchboard

log = logging.getLogger("asyncrl")

_FEWEST_TO_GIVE_UP = 4  # Episodes.
_CLEARLY = 2  # Standard errors.


@dataclass(frozen=True)
class Confirmed:
    """The weights that met the target, and whether they did so only when sampled from."""

    weights: dict[str, Array]
    needs_sampling: bool


@dataclass
class _Outcome:
    """The episodes that one way of acting has played so far."""

    returns: list[float] = field(default_factory=list)
    crashed: list[float] = field(default_factory=list)

    @property
    def mean(self) -> float:
        """The mean of the finished episodes, less what crashed ones had lost beyond any of those.

        A flaky simulator's run must be able to end, so a crash is not charged for the reward that
        it cut off. But a policy that crashes as it goes wrong is charged for going wrong.
        """
        if not self.returns:
            return math.nan
        floor = min(0, *self.returns)
        lost = sum(max(floor - earned, 0) for earned in self.crashed)
        return fmean(self.returns) - lost / (len(self.returns) + len(self.crashed))

    def meets(self, target: float) -> bool:
        return self.mean >= target and len(self.crashed) <= len(self.returns)

    def is_clearly_under(self, target: float) -> bool:
        if (count := len(self.returns)) < _FEWEST_TO_GIVE_UP:
            return False
        return self.mean + _CLEARLY * pstdev(self.returns) / math.sqrt(count - 1) < target

    def __str__(self) -> str:
        crashed = f", and {len(self.crashed)} more crashed" if self.crashed else ""
        return f"{self.mean:,.5g} over {len(self.returns)} episodes{crashed}"


class Confirmation:
    """Has every inference server play rounds of one episode an env, until there are `episodes`."""

    def __init__(
        self, coordinator: Coordinator, *, episodes: int, explore: bool, max_steps: int
    ) -> None:
        self.confirmed: Confirmed | None = None
        self._coordinator = coordinator
        self._episodes, self._explore, self._max_steps = episodes, explore, max_steps
        self._servers: set[Outbox] = set()
        self._awaited: set[Outbox] = set()
        self._answers: list[Played] = []
        self._bell = Bell()

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Serve `ROUNDS`, and confirm whenever the reporter asks, until cancelled."""
        coordinator = self._coordinator
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, ROUNDS, self._attend)
            while True:
                await coordinator.changed.until(
                    lambda: coordinator.is_confirming and not coordinator.reason
                )
                await self._confirm()

    async def _attend(self, link: Link) -> None:
        self._servers.add(server := Outbox())
        self._bell.ring()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(server.deliver, link)
                while True:
                    played = await link.receive()
                    if server in self._awaited:
                        self._answers.append(played)
                        self._awaited.remove(server)
                        self._bell.ring()
        finally:
            self._servers.remove(server)
            self._awaited.discard(server)
            self._bell.ring()

    async def _confirm(self) -> None:
        coordinator, target = self._coordinator, self._coordinator.rule.return_target
        await coordinator.refresh_snapshot()
        assert coordinator.snapshot is not None and target is not None
        weights, explore = coordinator.snapshot.weights, self._explore
        outcome = usual = await self._play(weights, explore, target)
        if not explore and usual.is_clearly_under(target):
            sampled = await self._play(weights, True, target)
            if sampled.meets(target):
                # A few unlucky episodes must not leave a good greedy policy sampling for ever.
                usual = await self._play(weights, False, target)
                outcome = sampled if usual.is_clearly_under(target) else usual
        if coordinator.reason:
            return
        if not outcome.meets(target):
            log.info("the policy as it would be saved played %s, so training goes on", usual)
            for server in self._servers:
                server.post(Resume())
            coordinator.end_confirming(None)
            return
        log.info("the saved policy played %s", outcome)
        if outcome is not usual:
            log.warning(
                "only sampled actions met the target: greedy ones played %s. The run stores "
                "that, so evaluate and deployments sample too.",
                usual,
            )
        self.confirmed = Confirmed(weights, needs_sampling=outcome is not usual)
        coordinator.end_confirming(outcome.mean)

    async def _play(self, weights: dict[str, Array], explore: bool, target: float) -> _Outcome:
        """Stop early if the target is out of reach, or if no env is up to play."""
        version = self._coordinator.metrics.counts["iterations"] - 1
        max_steps = step_limit(self._max_steps, self._coordinator.metrics.save()["recent"])
        order, outcome = Round(weights, explore, max_steps, version), _Outcome()
        while len(outcome.returns) < self._episodes and len(outcome.crashed) <= self._episodes:
            await self._bell.until(lambda: self._servers)
            loans = self._coordinator.loans
            self._awaited, self._answers = set(self._servers), []
            for server in self._servers:
                server.post(order)
            await self._bell.until(lambda: not self._awaited)
            if not any(played.returns or played.crashed for played in self._answers):
                if await self._outlast_loan(loans):
                    continue
                return _Outcome(crashed=outcome.crashed)
            for played in self._answers:
                outcome.returns += played.returns
                outcome.crashed += played.crashed
            if outcome.is_clearly_under(target):
                break
        return outcome

    async def _outlast_loan(self, loans: int) -> bool:
        """If an evaluation has had the envs' place since there were `loans`, wait for its end."""
        coordinator = self._coordinator
        if not coordinator.is_lending() and coordinator.loans == loans:
            return False
        await coordinator.changed.until(lambda: not coordinator.is_lending() or coordinator.reason)
        return not coordinator.reason
