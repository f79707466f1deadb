"""Confirm a `return` stop, by playing the weights that would be saved on the run's own envs.

The training return is of many versions of the weights, all exploring. It only says when to look.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev
from typing import Protocol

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


class SharedEnvs(Protocol):
    """Training envs that are closed from time to time, so that an evaluation can use them."""

    @property
    def are_released(self) -> bool:
        """Whether any is closed now."""

    @property
    def times_returned(self) -> int:
        """How often they have come back."""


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
    """What each episode that crashed had earned."""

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
        """Say whether the mean reaches `target`, with no more episodes crashed than finished."""
        return self.mean >= target and len(self.crashed) <= len(self.returns)

    def is_clearly_under(self, target: float) -> bool:
        count = len(self.returns)
        if count < _FEWEST_TO_GIVE_UP:
            return False
        standard_error = pstdev(self.returns) / math.sqrt(count - 1)
        return self.mean + _CLEARLY * standard_error < target

    def __str__(self) -> str:
        crashed = f", and {len(self.crashed)} more crashed" if self.crashed else ""
        return f"{self.mean:,.5g} over {len(self.returns)} episodes{crashed}"


class Confirmation:
    """The role that confirms a stop, whenever the coordinator says that it is time.

    It has every inference server play rounds, of one episode an env, until there are `episodes`.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        *,
        episodes: int,
        explore: bool,
        max_steps: int,
        shared_envs: SharedEnvs | None,
    ) -> None:
        self.confirmed: Confirmed | None = None
        self._coordinator = coordinator
        self._episodes = episodes
        self._explore = explore
        self._max_steps = max_steps
        self._shared_envs = shared_envs
        self._servers: set[Outbox[Round | Resume]] = set()
        self._awaited: set[Outbox[Round | Resume]] = set()  # Those still playing this round.
        self._answers: list[Played] = []
        self._bell = Bell()

    async def serve(self, board: Switchboard, actor: Actor) -> None:
        """Serve the inference servers, and confirm as often as needed, until cancelled."""
        coordinator = self._coordinator
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, ROUNDS, self._serve_inference)
            while True:
                await coordinator.wait_until(
                    lambda: coordinator.is_confirming and not coordinator.reason
                )
                await self._confirm()

    async def _serve_inference(self, link: Link[Round | Resume, Played]) -> None:
        server: Outbox[Round | Resume] = Outbox()
        self._servers.add(server)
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
        """Play the newest weights, and then stop the run or have it go on."""
        coordinator = self._coordinator
        target = coordinator.rule.return_target
        assert target is not None
        await coordinator.refresh_snapshot()
        weights = coordinator.newest.snapshot.weights

        usual = await self._play(weights, target, explore=self._explore)
        outcome = usual
        if not self._explore and usual.is_clearly_under(target):
            sampled = await self._play(weights, target, explore=True)
            if sampled.meets(target):
                # A few unlucky episodes must not leave a good greedy policy sampling for ever.
                usual = await self._play(weights, target, explore=False)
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

    async def _play(self, weights: dict[str, Array], target: float, *, explore: bool) -> _Outcome:
        """Play rounds until there are enough episodes. Give up early if that is hopeless."""
        metrics = self._coordinator.metrics
        round_ = Round(
            weights=weights,
            explore=explore,
            max_steps=step_limit(self._max_steps, metrics.save()["recent"]),
            after_version=metrics.counts["iterations"] - 1,
            episodes=self._episodes,
        )
        outcome = _Outcome()
        while len(outcome.returns) < self._episodes and len(outcome.crashed) <= self._episodes:
            await self._bell.until(lambda: self._servers)
            returned_before = self._shared_envs.times_returned if self._shared_envs else 0
            answers = await self._play_round(
                replace(round_, episodes=self._episodes - len(outcome.returns))
            )
            if not any(played.returns or played.crashed for played in answers):
                if await self._wait_for_shared_envs(returned_before):
                    continue
                return _Outcome(crashed=outcome.crashed)
            for played in answers:
                outcome.returns += played.returns
                outcome.crashed += played.crashed
            if outcome.is_clearly_under(target):
                break
        return outcome

    async def _play_round(self, round_: Round) -> list[Played]:
        self._awaited = set(self._servers)
        self._answers = []
        for server in self._servers:
            server.post(round_)
        await self._bell.until(lambda: not self._awaited)
        return self._answers

    async def _wait_for_shared_envs(self, returned_before: int) -> bool:
        """If an evaluation had the envs during the round, wait for them, and say to try again."""
        shared = self._shared_envs
        if shared is None or (not shared.are_released and shared.times_returned == returned_before):
            return False
        coordinator = self._coordinator
        await coordinator.wait_until(lambda: not shared.are_released or coordinator.reason)
        return not coordinator.reason
