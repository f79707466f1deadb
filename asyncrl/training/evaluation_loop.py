"""The evaluation loop: play a run's newest weights every `eval.every_steps` env steps."""

import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import anyio
import numpy as np

from asyncrl.actors import open_fork_server
from asyncrl.concurrency import open_tasks
from asyncrl.config.schema import EvalSettings
from asyncrl.config.specs import TrainingSpec
from asyncrl.data.games import sides_of
from asyncrl.errors import RunFailed
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.env_rpc import Assignments
from asyncrl.rollouts.evaluator import Callbacks, Evaluator, Scores
from asyncrl.rollouts.matches import PolicyAssignment, arrange_match
from asyncrl.runtime.placement import modules_to_preload
from asyncrl.simulators.control import SimulatorControl
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import AVERAGES, EVAL, Row
from asyncrl.stats.rollup import Epochs
from asyncrl.stats.stop import check_metric
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.training.best import CRASHED
from asyncrl.training.env_sharing import EnvSharing
from asyncrl.training.saver import Saver
from asyncrl.wire import encode

log = logging.getLogger("asyncrl")

_ROUNDING = 1e-6
_ZERO_SUM = (
    "can't choose a best, as the agents' returns add up to 0 in each episode. Name an opponent, as "
    "with --set eval.against=random"
)
_RATES = ("win_rate", "draw_rate")
_UNFINISHED = ("failed", "interrupted", "time_limit")


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    """The run as it stood when an evaluation fell due."""

    checkpoint: Checkpoint
    row: Row
    env_steps: int
    """The run's age when the learner had these weights."""


class EvaluationLoop:
    """Evaluates the newest weights when that is due, and offers them as the best checkpoint.

    Learning goes on meanwhile, so evaluations that fall due during another become one, unless
    `eval.backlog` lets them wait. With `sharing`, each takes the place of some training envs. With
    `simulators`, those play it. Otherwise it has envs of its own.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        coordinator: Coordinator,
        saver: Saver,
        *,
        on_fault: Callable[[Fault], None],
        add_row: Callable[[], None],
        sharing: EnvSharing | None,
        simulators: SimulatorControl | None,
    ) -> None:
        self.last_outcome: str | None = None
        """Once the last weights have had their turn, `scored` or `given up`."""
        self._spec = spec
        self._settings = spec.settings.eval
        self._coordinator = coordinator
        self._saver = saver
        self._best = saver.best
        self._sharing = sharing
        self._simulators = simulators
        self._has_paid = False  # Whether any agent's return has been other than 0.
        self._has_summed = False  # And likewise the sum over an episode's agents.
        coordinator.subscribe(lambda stats: self._hear_of_games(stats.agent_returns))
        self._periodic = anyio.CancelScope()
        self._queue: deque[_Candidate] = deque()  # The first is being played.
        self._add_row = add_row
        self._on_fault = on_fault
        # Training finds out by itself if its own env is written wrongly.
        self._is_env_proven = self._settings.env is None and not self._settings.env_config
        # The attributes that the envs had when the best checkpoint was scored, encoded.
        self._attributes_of_best = b""
        if self._best.checkpoint:
            self._attributes_of_best = encode(self._attributes(self._best.checkpoint))

        names = [*AVERAGES, "env_steps", "crashed_episodes"]
        if spec.watch.declared is not None:
            names += Epochs(spec.watch.declared).names
        for opponent in spec.against:
            names += [f"against/{opponent.label}/{rate}" for rate in _RATES]
        if spec.against:
            names += _RATES
        promised = [EVAL + name for name in names]
        coordinator.metrics.promise(promised)
        if self._settings.metric.startswith(EVAL):
            check_metric(self._settings.metric, promised, "eval.metric")

    async def run(self) -> None:
        """Evaluate until cancelled, or until `evaluate_last`."""
        with self._periodic:
            await self._evaluate_periodically()

    async def _evaluate_periodically(self) -> None:
        await self._coordinator.wait_until(lambda: self._coordinator.has_begun)
        async with self._open_evaluator() as evaluator, open_tasks() as tasks:
            tasks.start_soon(self._queue_candidates)
            while True:
                await self._coordinator.wait_until(lambda: self._queue)
                if self._sharing is None:
                    await self._evaluate_first(evaluator)
                else:
                    async with self._sharing.release() as indices:
                        await self._evaluate_first(_in_place_of(indices, evaluator))
                self._coordinator.notify()

    async def _queue_candidates(self) -> None:
        """Take the weights when that is due. The untrained go first, to show a wrong setting."""
        coordinator = self._coordinator
        counts = coordinator.metrics.counts
        every = self._settings.every_steps or 1
        due_at = 0
        last_iteration = -1

        def is_due() -> bool:
            has_room = len(self._queue) <= self._settings.backlog and not coordinator.reason
            is_newer = counts["iterations"] > last_iteration
            return has_room and is_newer and counts["env_steps"] >= due_at

        while True:
            await coordinator.wait_until(is_due)
            due_at = (counts["env_steps"] // every + 1) * every
            await coordinator.refresh_snapshot()
            last_iteration = counts["iterations"]
            self._queue.append(self._take_candidate())
            coordinator.notify()

    async def _evaluate_first(self, evaluator: Evaluator) -> None:
        """Evaluate the first candidate in the queue, and remove it."""
        await self._evaluate(evaluator, self._queue[0])
        self._queue.popleft()
        if self._settings.backlog:  # The next may replace its results before a row is due.
            self._add_row()

    async def evaluate_last(self) -> None:
        """Give the last weights their chance, if the run met a rule not about evaluation."""
        reason = str(self._coordinator.reason)
        if not self._coordinator.has_begun or reason in _UNFINISHED:
            return
        if reason.startswith(EVAL):
            self.last_outcome = "scored"
            return
        self._periodic.cancel()
        log.info("evaluating the last weights")
        async with self._open_evaluator() as evaluator:
            if self._sharing:
                evaluator = _in_place_of(self._sharing.choose(), evaluator)
            while self._settings.backlog and self._queue:
                await self._evaluate_first(evaluator)
            has_scores = await self._evaluate(evaluator, self._take_candidate())
            self.last_outcome = "scored" if has_scores else "given up"

    @asynccontextmanager
    async def _open_evaluator(self) -> AsyncIterator[Evaluator]:
        """Yield an evaluator whose envs and workers are numbered after training's."""
        spec = self._spec
        settings = spec.settings
        envs = settings.periodic_eval_envs
        workers = envs if settings.vectorize == "async" else min(self._settings.workers, envs)
        evaluating = replace(
            spec,
            settings=settings.model_copy(update={"envs": envs}),
            seed=spec.seed if self._settings.seed is None else self._settings.seed,
            workers=workers if spec.uses_processes else 0,
            recipe=spec.eval_recipe,
            watch=replace(spec.watch, record=None),
        )
        async with open_fork_server(modules_to_preload(spec.eval_recipe.source)) as forks:
            yield Evaluator(
                spec=evaluating,
                forks=forks,
                explore=self._settings.explore,
                first_env=settings.envs,
                first_worker=spec.workers + 1,
                max_steps=self._settings.max_steps,
            )

    def _take_candidate(self) -> _Candidate:
        return _Candidate(
            checkpoint=self._saver.take_checkpoint(),
            row=self._saver.take_row(),
            env_steps=self._coordinator.newest.env_steps,
        )

    async def _evaluate(self, evaluator: Evaluator, candidate: _Candidate) -> bool:
        """Play a candidate, show its results in the metrics, and offer it as the best.

        Return False if the evaluation had to be given up.
        """
        attributes = self._attributes(candidate.checkpoint)
        try:
            await self._rescore_best(evaluator, attributes)
            scores = await self._play(evaluator, candidate.checkpoint, attributes)
        except RunFailed as error:
            self._on_fault(Fault("the evaluation", f"was given up: {error}"))
            return False
        results = _as_metrics(scores) | {f"{EVAL}env_steps": candidate.env_steps}
        self._coordinator.metrics.set_results(results, replacing=EVAL)
        row = candidate.row | results
        if self._says_nothing():
            if self._has_paid:
                self._on_fault(Fault("the evaluation", _ZERO_SUM))
            self._coordinator.check_rule()
            return True
        try:
            await self._best.consider(candidate.checkpoint, row, scores)
        except OSError as error:
            self._on_fault(Fault("the best checkpoint", f"could not be saved: {error}"))
        if self._best.checkpoint is candidate.checkpoint:
            self._attributes_of_best = encode(attributes)
        elif not self._best.has_score(row):
            self._explain_missing_score(row, results)
        self._coordinator.check_rule()
        return True

    async def _rescore_best(self, evaluator: Evaluator, attributes: Assignments) -> None:
        """Replay the best if a curriculum has moved on, as its score was on an easier env."""
        best = self._best.checkpoint
        if best is None or encode(attributes) == self._attributes_of_best:
            return
        if self._settings.metric.startswith(EVAL):
            scores = await self._play(evaluator, best, attributes)
            self._best.rescore(_as_metrics(scores), scores)
        self._attributes_of_best = encode(attributes)

    async def _play(
        self, evaluator: Evaluator, checkpoint: Checkpoint, attributes: Assignments
    ) -> Scores:
        if self._simulators:
            return await self._simulators.evaluate(checkpoint.snapshot.weights)
        assignment = PolicyAssignment.of(checkpoint, self._spec.policy, attributes)
        callbacks = Callbacks(
            on_progress=log.debug, on_score=lambda score: self._hear_of_games([score.agent_returns])
        )
        if self._sharing:
            callbacks = replace(callbacks, on_down=self._sharing.note_envs_down)
        evaluator = replace(evaluator, is_env_proven=self._is_env_proven)
        play = partial(evaluator.play, callbacks=callbacks, episodes=self._settings.episodes)
        if self._spec.against:
            matches = {
                each.label: await play(arrange_match(assignment, each))
                for each in self._spec.against
            }
            scores = _all_matches(matches)
        else:
            scores = await play([assignment])
        self._is_env_proven = True
        return scores

    def _hear_of_games(self, returns: Iterable[Sequence[float]]) -> None:
        """Note whether episodes of many agents have added up to 0, given what each agent earned."""
        for agents in () if self._has_summed else returns:
            earned = np.nan_to_num(np.array(agents))
            size = np.abs(earned).sum()
            self._has_paid |= bool(size)
            self._has_summed |= bool(abs(earned.sum()) > _ROUNDING * size)

    def _says_nothing(self) -> bool:
        """Say whether the score is the sum over sides, and that has only ever been 0."""
        spaces = self._coordinator.spaces
        has_sides = spaces is not None and spaces.policy_map is not None and sides_of(spaces).any()
        is_by_return = self._settings.metric == EvalSettings().metric and not self._spec.against
        return bool(has_sides and is_by_return and not self._has_summed)

    def _attributes(self, checkpoint: Checkpoint) -> Assignments:
        """Return the attributes that training has set, less any that `eval.env_config` outranks."""
        settings = self._settings
        if not settings.attributes or settings.env is not None:
            return {}
        return {k: v for k, v in checkpoint.assigned.items() if k not in settings.env_config}

    def _explain_missing_score(self, row: Row, results: Row) -> None:
        """Refuse an unknown `eval.metric`, or else report that it had no value this time."""
        metrics = self._coordinator.metrics
        if not (row["updates"] and metrics.learner_metrics):
            return  # It may be one of the learner's, which has yet to name them.
        metric = self._settings.metric
        check_metric(metric, [*row, *metrics.later_names, *metrics.learner_metrics], "eval.metric")
        names = ", ".join(name for name, value in results.items() if value is not None)
        what = f"gave no {metric}, so its weights are not kept. It gave {names}"
        self._on_fault(Fault("the evaluation", what))


def _in_place_of(indices: range, evaluator: Evaluator) -> Evaluator:
    """Return the evaluator with its envs at these indices. Their seeds don't depend on which."""
    return replace(evaluator, first_env=indices.start, first_seeded=indices.start)


def _all_matches(matches: dict[str, Scores]) -> Scores:
    """Return the scores against several opponents as one, with the rates of wins and draws."""
    statistics = {}
    for label, scores in matches.items():
        for rate, count in zip(_RATES, (scores.wins, scores.draws), strict=True):
            statistics[f"against/{label}/{rate}"] = (count or 0) / len(scores.returns)
    for rate in _RATES:
        statistics[rate] = fmean(statistics[f"against/{label}/{rate}"] for label in matches)
    every = matches.values()
    return Scores(
        returns=[value for scores in every for value in scores.returns],
        lengths=[length for scores in every for length in scores.lengths],
        statistics=statistics,
        crashed=sum(scores.crashed for scores in every),
    )


def _as_metrics(scores: Scores) -> Row:
    """Return an evaluation's results under their names in a row of metrics."""
    means = {"episode_return": scores.mean_return, "episode_length": fmean(scores.lengths)}
    named = {EVAL + name: value for name, value in (means | scores.statistics).items()}
    return named | {CRASHED: scores.crashed}
