"""Evaluate a run's weights every so many steps, and keep the best as a checkpoint."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

import anyio

from asyncrl.actors import open_fork_server
from asyncrl.config.registry import Component
from asyncrl.config.resolve import Plan, TrainingPlan
from asyncrl.config.schema import InferenceSettings
from asyncrl.errors import RunFailed, UsageError
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.env_rpc import Assignments
from asyncrl.rollouts.evaluator import Arena, Audience, Scores
from asyncrl.rollouts.matches import PolicyAssignment
from asyncrl.runtime.placement import count_periodic_eval_envs, modules_to_preload
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import AVERAGES, EVAL, Row
from asyncrl.stats.rollup import Epochs
from asyncrl.stats.stop import check_metric
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.training.best_folder import BestFolder
from asyncrl.training.env_sharing import EnvSharing
from asyncrl.wire import encode

log = logging.getLogger("asyncrl")

_RETURN, _CRASHED = f"{EVAL}episode_return", f"{EVAL}crashed_episodes"
_UNFINISHED = ("failed", "interrupted", "time_limit")


class BestCheckpoint:
    """Learning goes on meanwhile, so evaluations that fall due during another become one.

    With `turns`, each takes the place of some training envs. Otherwise it has envs of its own.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        coordinator: Coordinator,
        folder: BestFolder,
        turns: EnvSharing | None,
        take_checkpoint: Callable[[], Checkpoint],
        on_fault: Callable[[Fault], None],
    ) -> None:
        self._plan, self._own, self._coordinator = plan, plan.settings.eval, coordinator
        self._folder, self._take_checkpoint, self._on_fault = folder, take_checkpoint, on_fault
        self._turns = turns
        # Training finds out by itself if its own env is written wrongly.
        self._is_proven = self._own.env is None and not self._own.env_config
        self._sign = 1 if self._own.goal == "max" else -1
        self._record = -math.inf
        self._record_crashes = 0
        self._worst_return = math.inf  # Of any episode in any evaluation.
        self._judged: Any = None  # The snapshot that was last evaluated.
        self._best: Checkpoint | None = None
        self._record_attributes = b""  # Those with which the record was set, encoded.
        if found := folder.standing:
            self._record = self._worth(row := checkpoints.metrics_of(found[0]))
            self._record_crashes = row.get(_CRASHED) or 0
            self._best, self._record_attributes = found[1], encode(self._attributes(found[1]))
        declared = plan.watch.declared
        names = [
            *AVERAGES,
            "env_steps",
            "crashed_episodes",
            *(() if declared is None else Epochs(declared).names),
        ]
        coordinator.metrics.promised = [EVAL + name for name in names]
        if self._own.metric.startswith(EVAL):
            check_metric(self._own.metric, coordinator.metrics.promised, "eval.metric")

    async def keep_evaluating(self) -> None:
        """Begin with the first weights, which also shows at once if the settings are wrong."""
        coordinator, metrics, every = (
            self._coordinator,
            self._coordinator.metrics,
            self._own.every_steps or 1,
        )
        await coordinator.changed.until(lambda: coordinator.has_begun)
        due = 0

        def is_due() -> bool:
            return metrics.counts["env_steps"] >= due and coordinator.snapshot is not self._judged

        async with self._open_arena() as arena:
            while True:
                await coordinator.changed.until(is_due)
                due = (metrics.counts["env_steps"] // every + 1) * every
                weights = self._take_weights()
                if self._turns is None:
                    await self._judge(arena, *weights)
                    continue
                async with self._turns.borrow() as indices:
                    await self._judge(_in_place_of(indices, arena), *weights)

    async def evaluate_last(self) -> None:
        """Give the last weights their chance, if the run met a rule that was not about this."""
        coordinator, reason = self._coordinator, str(self._coordinator.reason)
        if coordinator.has_begun and reason not in _UNFINISHED and not reason.startswith(EVAL):
            log.info("evaluating the last weights")
            async with self._open_arena() as arena:
                own = _in_place_of(self._turns.choose(), arena) if self._turns else arena
                await self._judge(own, *self._take_weights())

    @asynccontextmanager
    async def _open_arena(self) -> AsyncIterator[Arena]:
        plan, own, settings = self._plan, self._own, self._plan.settings
        envs = count_periodic_eval_envs(settings)
        workers = envs if settings.vectorize == "async" else min(own.workers, envs)
        inference = InferenceSettings(place="main")  # No worker then has torch to import.
        evaluating = Plan(
            settings.model_copy(update={"envs": envs, "inference": inference}),
            plan.seed if own.seed is None else own.seed,
            workers if plan.uses_processes else 0,
            plan.eval_recipe,
            plan.policy,
            watch=replace(plan.watch, record=None),
            find_algorithm=plan.find_algorithm,
        )
        async with open_fork_server(
            modules_to_preload(Component(plan.eval_recipe.source, ""))
        ) as forks:
            yield Arena(evaluating, forks, own.explore, settings.envs, plan.workers, own.max_steps)

    def _take_weights(self) -> tuple[Checkpoint, Row, int]:
        """Return the run as it stands: a checkpoint, its metrics, and its weights' env steps."""
        checkpoint, coordinator = self._take_checkpoint(), self._coordinator
        self._judged = coordinator.snapshot
        return checkpoint, coordinator.metrics.row(), coordinator.steps_of_snapshot

    async def _judge(
        self, arena: Arena, checkpoint: Checkpoint, row: Row, weights_age: int
    ) -> None:
        metrics, attributes = self._coordinator.metrics, self._attributes(checkpoint)
        try:
            if self._best and encode(attributes) != self._record_attributes:
                await self._score_best_again(arena, self._best, attributes)
            scores = await self._play(arena, checkpoint, attributes)
        except RunFailed as error:
            self._on_fault(Fault("the evaluation", f"was given up: {error}"))
            return
        results = _metrics(scores) | {f"{EVAL}env_steps": weights_age}
        others = {k: v for k, v in metrics.results.items() if not k.startswith(EVAL)}
        metrics.results, row = others | results, row | results
        worth = self._worth(row)
        merit = self._less_crashes(worth, scores)
        if merit > -math.inf and merit >= self._record:
            try:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(self._folder.keep, checkpoint, row)
                self._record, self._record_crashes = merit, scores.crashed
                self._best, self._record_attributes = checkpoint, encode(attributes)
            except OSError as error:
                self._on_fault(Fault("the best checkpoint", f"could not be saved: {error}"))
        elif worth == -math.inf and row["updates"] and metrics.learner_metrics:
            known = [*row, *metrics.later_names, *metrics.learner_metrics]
            check_metric(self._own.metric, known, "eval.metric")
            names = ", ".join(name for name, value in results.items() if value is not None)
            what = f"gave no {self._own.metric}, so its weights are not kept. It gave {names}"
            self._on_fault(Fault("the evaluation", what))
        self._coordinator.check_rule()

    async def _score_best_again(
        self, arena: Arena, best: Checkpoint, attributes: Assignments
    ) -> None:
        """A curriculum has moved on, and a score on an easier env must not stand."""
        if self._own.metric.startswith(EVAL):
            scores = await self._play(arena, best, attributes)
            self._record = -math.inf
            self._record = self._less_crashes(self._worth(_metrics(scores)), scores)
            self._record_crashes = scores.crashed
        self._record_attributes = encode(attributes)

    async def _play(self, arena: Arena, checkpoint: Checkpoint, attributes: Assignments) -> Scores:
        assignment = PolicyAssignment.of(checkpoint, self._plan.policy, attributes)
        quiet = Audience(on_progress=log.debug)
        if self._turns:
            quiet = replace(quiet, on_down=self._turns.on_down)
        arena = replace(arena, is_proven=self._is_proven)
        scores = await arena.play([assignment], self._own.episodes, math.inf, quiet)
        self._is_proven = True
        self._worst_return = min(self._worst_return, *scores.returns)
        return scores

    def _attributes(self, checkpoint: Checkpoint) -> Assignments:
        """Return those that training has set, less any that the settings of `eval` outrank."""
        own = self._own
        if not own.attributes or own.env is not None:
            return {}
        return {k: v for k, v in checkpoint.assigned.items() if k not in own.env_config}

    def _less_crashes(self, worth: float, scores: Scores) -> float:
        """Return what an evaluation competes with, so that crashing never helps it to win.

        By return, a crashed episode counts as the worst that any evaluation has seen. By any
        other metric, weights that crashed more often than the best so far can't take its place.
        """
        if not scores.crashed:
            return worth
        if self._own.metric == _RETURN and self._sign > 0:
            finished = sorted(scores.returns)[scores.crashed :]
            return fmean(finished + [self._worst_return] * scores.crashed)
        is_first = self._record == -math.inf
        return worth if is_first or scores.crashed <= self._record_crashes else -math.inf

    def _worth(self, row: Row) -> float:
        if isinstance(value := row.get(self._own.metric), dict):
            raise UsageError(f"eval.metric is {self._own.metric}, a histogram. Name one number.")
        return -math.inf if value is None else self._sign * float(value)


def _in_place_of(indices: range, arena: Arena) -> Arena:
    """The starts stay the same, whichever indices are to be had."""
    return replace(arena, first_env=indices.start, first_seeded=indices.start)


def _metrics(scores: Scores) -> Row:
    means = {"episode_return": scores.mean_return, "episode_length": fmean(scores.lengths)}
    named = {EVAL + name: value for name, value in (means | scores.statistics).items()}
    return named | {_CRASHED: scores.crashed}
