"""The evaluator: it plays a policy on new envs, and adds up the results.

`evaluate`, `open_evaluator` and training's evaluation loop all come here. It acts in its caller's
task, with the sampler's loop. Which env plays which episode is up to `quotas.ScoredEpisodes`.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import anyio

from asyncrl.actors import ForkServer
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.algorithms.joint_policy import build_policy
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.config.specs import RunSpec
from asyncrl.data import Decision
from asyncrl.data.chunks import ChunkTable
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.data.episodes import Episode, Recording
from asyncrl.data.scores import Score, counted_returns
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.envs.attributes import Query
from asyncrl.envs.recorder import as_frame
from asyncrl.errors import CallFailed, RunFailed, UsageError
from asyncrl.roles.batching import Batcher, Batching
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.env_rpc import EnvRpc
from asyncrl.roles.messages import ACTIONS, WorkerStats
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.rollouts.matches import Outcome, PolicyAssignment
from asyncrl.rollouts.opening import start_envs
from asyncrl.rollouts.quotas import ScoredEpisodes
from asyncrl.rollouts.streams import Streams
from asyncrl.runtime.placement import place_workers, worker_template
from asyncrl.runtime.system import Role
from asyncrl.runtime.watchdog import Watchdog
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.stats.metrics import Metrics

log = logging.getLogger("asyncrl")

_USUAL_FRAME_RATE = 30
_HAND_ON_AFTER = 3  # Failures in a row.
_GIVE_UP_AFTER = USUAL_RESTARTS + 3  # An env that has worked gets a few more, in a fresh worker.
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
    """The episodes won. Like `draws` and `losses`, it is None unless there is an opponent."""
    draws: int | None = None
    losses: int | None = None
    statistics: dict[str, Any] = field(default_factory=dict)
    """Of events, `log/` entries and each policy's returns, named as in a row of metrics."""
    crashed: int = 0
    """How many of the episodes a fault cut short."""

    @property
    def mean_return(self) -> float:
        """The mean of `returns`, or NaN if no episode finished."""
        return sum(self.returns) / len(self.returns) if self.returns else math.nan


@dataclass(frozen=True, kw_only=True)
class Callbacks:
    """Where an evaluation sends what it finds as it goes along."""

    on_score: Callable[[Score], None] = lambda score: None
    folder: EpisodeFolder | None = None
    """Where to write the episodes. Without one, their steps are not kept."""
    on_frame: Callable[[Array, float], None] | None = None
    """Called with each picture of env 0, and the frames per second."""
    on_progress: Callable[[str], None] = log.info
    on_down: Callable[[int], None] = lambda count: None
    """Called with how many envs are down, whenever that may have changed."""


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Plays policies on the envs of `spec`, which it builds anew each time, with the same seeds."""

    spec: RunSpec
    forks: ForkServer
    explore: bool
    max_steps: float = math.inf
    """An episode that outlasts this many steps ends the evaluation, with `RunFailed`."""
    first_env: int = 0
    """The index of the first env, which may have to follow those of training."""
    first_worker: int = 1
    """The number of the first worker, likewise."""
    first_seeded: int = 0
    """The envs' indices count from this one in their seeds."""
    is_env_proven: bool = False
    """Whether the env is known to work, so that its bad values are faults and no mistake."""

    async def play(
        self,
        assignments: Sequence[PolicyAssignment],
        callbacks: Callbacks,
        *,
        episodes: float,
        steps: float = math.inf,
    ) -> Scores:
        """Play `episodes` episodes, or `steps` steps if those end first, and return the scores.

        Each of `assignments` plays an equal share in turn. Their episodes are one series.
        """
        results = _Results(self.spec, callbacks)
        seed = derive_seed(self.spec.seed, "evaluation")
        for number, assignment in enumerate(assignments):
            own_episodes = _share(episodes, number, len(assignments))
            own_steps = _share(steps, number, len(assignments))
            if own_episodes and own_steps:
                playthrough = _Playthrough(self, assignment, callbacks, results, seed)
                await playthrough.run(episodes=own_episodes, steps=own_steps)
                seed = derive_seed(seed, "next")
        return results.total(is_match=assignments[0].is_match)


class _Playthrough:
    """One assignment's share of an evaluation, from starting its envs to closing them."""

    def __init__(
        self,
        evaluator: Evaluator,
        assignment: PolicyAssignment,
        callbacks: Callbacks,
        results: "_Results",
        seed: int,
    ) -> None:
        self._evaluator = evaluator
        self._spec = evaluator.spec
        self._assignment = assignment
        self._callbacks = callbacks
        self._results = results
        self._seed = seed
        self._indices = range(evaluator.first_env, evaluator.first_env + self._spec.settings.envs)
        self._bell = Bell()
        self._connections = WorkerConnections(self._indices, self._bell.ring)
        self._reports = WorkerReports(self._take_stats, expected=assignment.spaces)
        self._failures = _EnvFailures(callbacks.on_down, is_proven=evaluator.is_env_proven)
        self._quota: ScoredEpisodes | None = None  # Until an env has been built.

    async def run(self, *, episodes: float, steps: float) -> None:
        """Start the envs, play on them, and close them."""
        evaluator = self._evaluator
        spec = self._spec
        template = worker_template(
            spec,
            seed=self._seed,
            evaluation=True,
            first_seeded=evaluator.first_seeded,
            outlasts_outages=True,
        )
        workers = place_workers(
            spec, template, first_env=evaluator.first_env, first_worker=evaluator.first_worker
        )
        envs = start_envs(
            spec,
            workers,
            [Role.serving("evaluator", ACTIONS, self._connections.attend)],
            forks=evaluator.forks,
            seed=self._seed,
            reports=self._reports,
            assigned=self._assignment.assigned,
        )
        async with envs as system, open_tasks() as tasks:
            self._failures.watchdogs = system.watchdogs
            if spec.settings.faults.outlasts_outages:  # Otherwise the envs' budget decides.
                tasks.start_soon(self._failures.give_up_when_hopeless)
            tasks.start_soon(self._show_progress, episodes)
            spaces = Spaces.restore(await self._reports.described())
            await self._play(spaces, system.env_rpc, episodes=episodes, steps=steps)
            tasks.cancel_scope.cancel()

    def _needs_lockstep(self, spaces: Spaces) -> bool:
        """Say whether to act for all envs in one batch, so that random actions repeat from a seed.

        Envs that step at their own pace, as coroutines do, are not held up for that.
        """
        settings = self._spec.settings
        has_random_side = bool(spaces.policy_map and spaces.policy_map.random)
        may_be_random = has_random_side or self._assignment.is_match
        is_wanted = self._evaluator.explore or may_be_random or settings.deterministic
        described = self._connections.described
        assert described is not None
        return is_wanted and not (described.overlaps or settings.is_vector)

    async def _play(
        self, spaces: Spaces, env_rpc: EnvRpc, *, episodes: float, steps: float
    ) -> None:
        """Build the policy, and act with it until the quota is met."""
        settings = self._spec.settings
        callbacks = self._callbacks
        await self._bell.until(lambda: self._connections.described)
        agent = self._spec.agent(derive_seed(derive_seed(self._seed, "inference", 0), "policy", 0))
        with _blaming_policy():
            policy = build_policy(self._assignment.policy.value, agent, spaces)
            policy.set_weights(self._assignment.weights)
            memory = policy.initial_state(1)
        table = ChunkTable(self._indices, memory, keeps_steps=callbacks.folder is not None)
        streams = Streams(
            self._connections,
            self._bell,
            self._indices,
            table,
            lockstep=self._needs_lockstep(spaces),
        )
        quota = self._quota = ScoredEpisodes(
            streams,
            episodes=episodes,
            steps=steps,
            max_steps=self._evaluator.max_steps,
            coupled=settings.is_vector,
            on_score=partial(self._results.add_score, self._assignment),
            on_episode=partial(self._results.write_episode, spaces, self._results.next_id),
        )
        quota.note_failing(self._failures.failing_envs(_HAND_ON_AFTER))

        def send_decision(slots: Array, decision: Decision) -> None:
            streams.answer(slots, decision, version=0)
            quota.note_actions(slots)

        batcher = Batcher(
            policy,
            spaces.action,
            Batching(batch=settings.inference.batch, threads=settings.inference.threads),
            slots=len(self._indices),
            explore=self._evaluator.explore,
            get_rows=table.pending,
            on_decision=send_decision,
        )
        camera = _Camera(env_rpc, callbacks.on_frame) if callbacks.on_frame else None

        async def act(slots: Array) -> None:
            if camera:
                await camera.take_frame()
            batcher.add(slots)
            with _blaming_policy():
                while len(slots):
                    await batcher.act(slots)
                    slots = slots[batcher.waiting[slots]]

        await streams.fill(quota, act)
        quota.take_unfinished()
        if camera:
            await camera.take_frame()

    def _take_stats(self, stats: WorkerStats) -> None:
        self._reports.add_statistics(stats, self._results.metrics)
        may_have_changed = self._failures.hear(stats)
        if may_have_changed and self._quota:
            self._quota.note_failing(self._failures.failing_envs(_HAND_ON_AFTER))

    async def _show_progress(self, episodes: float) -> NoReturn:
        of_total = "" if episodes == math.inf else f" of {episodes:,.0f}"
        while True:
            await anyio.sleep(_PROGRESS_INTERVAL)
            steps = self._quota.steps_taken if self._quota else 0
            scored = self._quota.scored if self._quota else 0
            self._callbacks.on_progress(
                f"evaluating: {steps:,} steps, {scored:,}{of_total} episodes so far"
            )


class _Results:
    """Collects an evaluation's scores and statistics, and writes its episodes."""

    def __init__(self, spec: RunSpec, callbacks: Callbacks) -> None:
        self.metrics = Metrics(_MOST_EPISODES, declared=spec.watch.declared)
        self.next_id = 0
        """The id after the highest of any episode that has been written."""
        self._callbacks = callbacks
        self._scores: list[Score] = []
        self._outcomes: list[Outcome] = []

    def add_score(self, assignment: PolicyAssignment, score: Score) -> None:
        """Take the next episode's score. In a match, only our own side's return counts."""
        if assignment.is_match:
            score, outcome = assignment.judge(score)
            self._outcomes.append(outcome)
        self._scores.append(score)
        self._callbacks.on_score(score)

    def write_episode(self, spaces: Spaces, first_id: int, episode: Episode) -> None:
        """Write an episode, if there is a folder for them, with `first_id` added to its id."""
        if self._callbacks.folder is not None:
            episode = replace(episode, id=first_id + episode.id)
            self._callbacks.folder.write(Recording(**vars(episode), spaces=spaces))
            self.next_id = max(self.next_id, episode.id + 1)

    def total(self, *, is_match: bool) -> Scores:
        """Return the scores. Raise `RunFailed` if every episode crashed."""
        crashed = sum(score.crashed for score in self._scores)
        if crashed and crashed == len(self._scores):
            raise RunFailed(
                f"the env failed in every episode, {crashed} of them, so there is no score. The "
                "faults are logged above."
            )
        self.metrics.close_epoch()
        of_training = Metrics(1).names
        row = self.metrics.row()
        scores = Scores(
            returns=counted_returns(self._scores),
            lengths=[score.length for score in self._scores],
            statistics={name: value for name, value in row.items() if name not in of_training},
            crashed=crashed,
        )
        if not is_match:
            return scores
        count = self._outcomes.count
        return replace(scores, wins=count("win"), draws=count("draw"), losses=count("loss"))


class _EnvFailures:
    """Logs the envs' faults, says which envs keep failing, and gives up if all of them do.

    Unlike training, an evaluation doesn't wait out an outage, so it has no `OutageWatch`.
    """

    def __init__(self, on_down: Callable[[int], None], *, is_proven: bool) -> None:
        self.watchdogs: Sequence[Watchdog] = ()
        self._on_down = on_down
        self._is_proven = is_proven
        self._log = FaultLog()
        self._last_fault: Fault | None = None
        self._mistake: str | None = None
        self._down = 0
        self._bell = Bell()

    def hear(self, stats: WorkerStats) -> bool:
        """Take a worker's stats, and say whether the set of failing envs may have changed."""
        self._mistake = stats.mistake or self._mistake
        for fault in stats.faults:
            self._log.add(fault)
            self._last_fault = fault
        if not (stats.faults or self._down):
            return False
        self._down = sum(watchdog.count_down() for watchdog in self.watchdogs)
        self._on_down(self._down)
        self._bell.ring()
        return True

    def failing_envs(self, times: int) -> list[int]:
        """Return the indices of the envs that are down, and have failed this often in a row."""
        return [index for watchdog in self.watchdogs for index in watchdog.failing_envs(times)]

    async def give_up_when_hopeless(self) -> NoReturn:
        """Wait until every env has had all its tries, and then raise the reason."""
        await self._bell.until(self._is_hopeless)
        if self._mistake and not self._is_proven:
            raise UsageError(self._mistake)
        raise RunFailed(f"every env keeps failing. The last time, {self._last_fault}")

    def _is_hopeless(self) -> bool:
        if self._last_fault is None:
            return False
        envs = sum(len(watchdog.indices) for watchdog in self.watchdogs)
        none_has_worked = all(watchdog.never_works() for watchdog in self.watchdogs)
        return none_has_worked or len(self.failing_envs(_GIVE_UP_AFTER)) == envs


class _Camera:
    """Takes the frames of a video, by asking env 0 for its picture between its steps."""

    def __init__(self, env_rpc: EnvRpc, on_frame: Callable[[Array, float], None]) -> None:
        self._env_rpc = env_rpc
        self._on_frame = on_frame
        self._rate: float | None = None

    async def take_frame(self) -> None:
        try:
            query = Query("call", "render", start=0, stop=1, arguments=[], keywords={})
            [picture] = await self._env_rpc.ask(query)
        except CallFailed as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(f"the env can't be rendered for a video: {reason}") from error
        if self._rate is None:
            self._rate = await self._ask_rate()
        if isinstance(picture, list | tuple):  # A native vector env gives one for each sub-env.
            picture = picture[0]
        self._on_frame(as_frame(picture)[0], self._rate)

    async def _ask_rate(self) -> float:
        with suppress(UsageError, CallFailed):
            [metadata] = await self._env_rpc.ask(Query("get", "metadata", 0, 1, [], {}))
            rate: float = metadata.get("render_fps") or _USUAL_FRAME_RATE
            return rate
        return _USUAL_FRAME_RATE


@contextmanager
def _blaming_policy() -> Iterator[None]:
    """Turn an error of the policy's into `RunFailed`, which a training run outlives."""
    try:
        yield
    except (UsageError, RunFailed):
        raise
    except Exception as error:
        raise RunFailed(str(Fault.of("the policy", error))) from error


def _share(total: float, number: int, parts: int) -> float:
    """Split `total` into `parts` nearly equal shares, the larger first, and return one."""
    return total if total == math.inf else (total + parts - 1 - number) // parts
