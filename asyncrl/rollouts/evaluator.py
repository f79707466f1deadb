"""Play a policy on supervised envs, again and again."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import anyio

from asyncrl.actors import ForkServer
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.config.specs import RunSpec
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.data.episodes import Recording
from asyncrl.data.scores import Score, counted_returns
from asyncrl.data.seeds import derive_seed
from asyncrl.data.trees import Array
from asyncrl.envs.attributes import Query
from asyncrl.envs.recorder import as_frame
from asyncrl.errors import CallFailed, RunFailed, UsageError
from asyncrl.replay.source import SourceTraits
from asyncrl.roles.env_rpc import EnvRpc, repeat_for
from asyncrl.roles.messages import REPORTS, UNROLLS, WEIGHTS, WorkerStats
from asyncrl.roles.referee import Match, Referee
from asyncrl.rollouts.matches import PolicyAssignment
from asyncrl.runtime.placement import place_inference, place_workers, worker_template
from asyncrl.runtime.system import ActorSystem, Role
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import Metrics

log = logging.getLogger("asyncrl")

_USUAL_RATE = 30
_HAND_ON_AFTER = 3  # Failures in a row.
_PROGRESS_INTERVAL = 5.0
_MOST_EPISODES = 1 << 20  # Behind a mean of `log/` entries.


@dataclass(frozen=True)
class Scores:
    """The return and length of each episode that was played.

    One that a fault cut short counts what it had earned, or the worst finished return if lower.
    """

    returns: list[float]
    lengths: list[int]
    wins: int | None = None
    """These three are counted only against an opponent."""
    draws: int | None = None
    losses: int | None = None
    statistics: dict[str, Any] = field(default_factory=dict)
    """Of events, `log/` entries and each policy's returns, named as in a row of metrics."""
    crashed: int = 0
    """How many of the episodes a fault cut short."""

    @property
    def mean_return(self) -> float:
        """NaN if no episode finished."""
        return sum(self.returns) / len(self.returns) if self.returns else math.nan


@dataclass(frozen=True)
class Audience:
    """Who is told of each score, episode and frame. A frame comes with its rate."""

    on_score: Callable[[Score], None] = lambda score: None
    folder: EpisodeFolder | None = None
    on_frame: Callable[[Array, float], None] | None = None
    on_progress: Callable[[str], None] = log.info
    on_down: Callable[[int], None] = lambda count: None
    """Told how many envs are down, whenever that may have changed."""


@dataclass(frozen=True)
class Arena:
    """Builds the envs of `plan` anew for each play. Their indices begin at `first_env`."""

    plan: RunSpec
    forks: ForkServer
    explore: bool
    first_env: int = 0
    first_worker: int = 0
    longest: float = math.inf
    first_seeded: int = 0
    is_proven: bool = False
    """Whether the env is known to work, so that its bad values are faults and no mistake."""

    async def play(
        self,
        assignments: Sequence[PolicyAssignment],
        episodes: float,
        steps: float,
        audience: Audience,
    ) -> Scores:
        """Share the quota among `assignments`, and number their episodes as one series."""
        card, seed = _Card(self.plan, audience), derive_seed(self.plan.seed, "evaluation")
        for number, assignment in enumerate(assignments):
            own_episodes, own_steps = (
                _share(n, number, len(assignments)) for n in (episodes, steps)
            )
            if own_episodes and own_steps:
                await self._play_one(assignment, own_episodes, own_steps, seed, card)
                seed = derive_seed(seed, "next")
        return card.total(is_contest=assignments[0].seats is not None)

    async def _play_one(
        self, assignment: PolicyAssignment, episodes: float, steps: float, seed: int, card: "_Card"
    ) -> None:
        plan, first = replace(self.plan, policy=assignment.policy), self.first_env
        template = worker_template(
            plan, seed=seed, evaluation=True, first_seeded=self.first_seeded, outlasts_outages=True
        )
        posts = place_workers(plan, template, first_env=first, first_worker=self.first_worker + 1)
        streams = range(first, first + plan.settings.envs)
        coupled = plan.settings.is_vector
        match = Match(
            assignment.spaces, assignment.weights, streams, episodes, steps, coupled, self.longest
        )
        on_episode = partial(card.write, card.written) if card.audience.folder else None
        referee = Referee(match, card.metrics, partial(card.add, assignment), on_episode)
        role = Role("referee", lambda board, _: referee.serve(board), (WEIGHTS, UNROLLS, REPORTS))
        servers, posts = place_inference(
            plan, posts, SourceTraits(unroll=1), seed=seed, explore=self.explore
        )
        roles, assigned = [role, *servers], repeat_for(assignment.assigned, streams)
        system = ActorSystem(
            posts,
            forks=self.forks,
            faults=plan.settings.faults,
            seed=seed,
            on_stats=referee.take_stats,
            assigned=assigned,
        )
        if on_frame := card.audience.on_frame:
            referee.before_grant = _Camera(system.env_rpc, on_frame).shoot
        failures = _Failures(system, referee, card.audience, is_proven=self.is_proven)
        referee.on_stats = failures.hear
        async with system.running(roles), open_tasks() as tasks:
            if plan.settings.faults.outlasts_outages:
                tasks.start_soon(failures.run)
            while True:
                with anyio.move_on_after(_PROGRESS_INTERVAL):
                    await referee.wait()
                    break
                card.audience.on_progress(_describe_progress(referee, episodes))
            if referee.before_grant:
                await referee.before_grant()
            tasks.cancel_scope.cancel()


class Evaluator:
    """Each call plays the same starts on new envs, so nothing is left over from the one before."""

    def __init__(
        self,
        arena: Arena,
        assignment: PolicyAssignment,
        episodes: int,
        on_scores: Callable[[Scores], Awaitable[None] | None] | None = None,
    ) -> None:
        self.episodes = 0
        """How many it has played, in all calls."""
        self._arena, self._assignment, self._quota, self._on_scores = (
            arena,
            assignment,
            episodes,
            on_scores,
        )
        self._lock = anyio.Lock()

    async def evaluate(self, weights: Mapping[str, Array] | None = None) -> Scores:
        """Play the policy, with these weights from now on, and tell `on_scores`."""
        async with self._lock:
            assignment = self._assignment if weights is None else self._with(weights)
            scores = await self._arena.play([assignment], self._quota, math.inf, Audience())
            self._assignment = assignment
            self.episodes += len(scores.returns)
        if self._on_scores and inspect.isawaitable(telling := self._on_scores(scores)):
            await telling
        return scores

    def _with(self, weights: Any) -> PolicyAssignment:
        own = self._assignment.weights
        if not isinstance(weights, Mapping) or own.keys() - weights.keys():
            raise UsageError(
                f"these are not the policy's weights: {weights!r:.80}. Give a dict of arrays, "
                "such as load_policy(checkpoint).weights."
            )
        return replace(self._assignment, weights=dict(weights))


class _Card:
    def __init__(self, plan: RunSpec, audience: Audience) -> None:
        self.metrics = Metrics(_MOST_EPISODES, declared=plan.watch.declared)
        self.audience = audience
        self.written = 0
        self._scores: list[Score] = []
        self._outcomes: list[int] = []

    def add(self, assignment: PolicyAssignment, score: Score) -> None:
        if assignment.seats:
            score, outcome = assignment.judge(score)
            self._outcomes.append(outcome)
        self._scores.append(score)
        self.audience.on_score(score)

    def write(self, first: int, episode: Recording) -> None:
        assert self.audience.folder is not None
        self.audience.folder.write(replace(episode, id=first + episode.id))
        self.written += 1

    def total(self, *, is_contest: bool) -> Scores:
        self.metrics.close_epoch()
        usual = Metrics(1).names
        statistics = {
            name: value for name, value in self.metrics.row().items() if name not in usual
        }
        wins, draws, losses = (self._outcomes.count(n) if is_contest else None for n in (1, 0, -1))
        crashed = sum(score.crashed for score in self._scores)
        if crashed and crashed == len(self._scores):
            raise RunFailed(
                f"the env failed in every episode, {crashed} of them, so there is no score. The "
                "faults are logged above."
            )
        returns = counted_returns(self._scores)
        lengths = [score.length for score in self._scores]
        return Scores(returns, lengths, wins, draws, losses, statistics, crashed)


class _Failures:
    """Hands on the episodes of envs that keep failing, and gives up if all of them do."""

    def __init__(
        self, system: ActorSystem, referee: Referee, audience: Audience, *, is_proven: bool
    ) -> None:
        self._is_proven = is_proven
        self._system, self._referee, self._audience = system, referee, audience
        self._last: Fault | None = None
        self._mistake: str | None = None
        self._down = 0
        self._bell = Bell()

    def hear(self, stats: WorkerStats) -> None:
        self._mistake = stats.mistake or self._mistake
        self._last = stats.faults[-1] if stats.faults else self._last
        if stats.faults or self._down:
            self._down = sum(watchdog.count_down() for watchdog in self._system.watchdogs)
            self._audience.on_down(self._down)
            self._referee.hand_on(self._failing(_HAND_ON_AFTER))
            self._bell.ring()

    async def run(self) -> None:
        await self._bell.until(self._is_hopeless)
        if self._mistake and not self._is_proven:
            raise UsageError(self._mistake)
        raise RunFailed(f"every env keeps failing. The last time, {self._last}")

    def _failing(self, times: int) -> list[int]:
        return [
            index for watchdog in self._system.watchdogs for index in watchdog.failing_envs(times)
        ]

    def _is_hopeless(self) -> bool:
        """Envs that have worked get a few more tries than the rest, in a fresh worker."""
        watchdogs = self._system.watchdogs
        are_spent = len(self._failing(USUAL_RESTARTS + 3)) == sum(len(k.indices) for k in watchdogs)
        return self._last is not None and (are_spent or all(k.is_hopeless() for k in watchdogs))


class _Camera:
    """Asks env 0 for its picture, between its steps."""

    def __init__(self, env_rpc: EnvRpc, on_frame: Callable[[Array, float], None]) -> None:
        self._env_rpc, self._on_frame = env_rpc, on_frame
        self._rate = 0.0

    async def shoot(self) -> None:
        try:
            [picture] = await self._env_rpc.ask(Query("call", "render", 0, 1, [], {}))
        except CallFailed as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(f"the env can't be filmed: {reason}") from error
        if not self._rate:
            self._rate = _USUAL_RATE
            with suppress(UsageError, CallFailed):
                [metadata] = await self._env_rpc.ask(Query("get", "metadata", 0, 1, [], {}))
                self._rate = metadata.get("render_fps") or _USUAL_RATE
        # A native vector env gives a picture for each of its one env.
        picture = picture[0] if isinstance(picture, list | tuple) else picture
        self._on_frame(as_frame(picture)[0], self._rate)


def _describe_progress(referee: Referee, episodes: float) -> str:
    quota = "" if episodes == math.inf else f" of {episodes:,.0f}"
    return f"evaluating: {referee.steps:,} steps, {len(referee.scores):,}{quota} episodes so far"


def _share(total: float, number: int, parts: int) -> float:
    return total if total == math.inf else (total + parts - 1 - number) // parts
