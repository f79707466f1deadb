"""The roles of a training run: a queue and its learner on-policy, or else replay and its."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from gymnasium.wrappers import FrameStackObservation

from asyncrl.algorithms.settings import (
    DigestSettings,
    OffPolicySettings,
    OnPolicySettings,
    SequenceSettings,
    SteadyingSettings,
    TransitionSettings,
)
from asyncrl.config.resolve import TrainingPlan
from asyncrl.data.seeds import derive_seed
from asyncrl.errors import UsageError
from asyncrl.replay.archive import ChunkStore, FolderChunkStore
from asyncrl.replay.buffer import Buffer, ReplaySpec
from asyncrl.replay.digests import DigestQueue
from asyncrl.replay.queue import UnrollQueue
from asyncrl.roles.agent import LearnerSpec
from asyncrl.roles.coordinator import Coordinator
from asyncrl.roles.data_parallel import run_follower, run_leader
from asyncrl.roles.learner import OnPolicyPlan, run_learner
from asyncrl.roles.messages import (
    ARCHIVE,
    BATCHES,
    CONTROL,
    DATA_PARALLEL,
    EVAL_UNROLLS,
    REPORTS,
    UNROLLS,
    WEIGHTS,
)
from asyncrl.roles.queue import run_queue
from asyncrl.roles.replay import ReplayPlan, run_replay
from asyncrl.roles.replay_learner import OffPolicyPlan, run_replay_learner
from asyncrl.roles.warm_start import WarmStart
from asyncrl.runtime.child_process import RoleFunction
from asyncrl.runtime.placement import place_envs, place_eval_envs, place_inference
from asyncrl.runtime.system import Post, Purpose, Role
from asyncrl.storage import checkpoints
from asyncrl.wire import Switchboard, message

_REPORT_LENGTH = 16


@message
class Acting:
    """All that envs and inference servers need to know of how the run learns."""

    unroll: int
    keeps_states: bool
    digests: bool
    keeps_pace: bool
    is_off_policy: bool

    @classmethod
    def of(cls, plan: TrainingPlan) -> Self:
        learn = plan.learn
        waits = isinstance(learn, OnPolicySettings) and not learn.max_lag
        return cls(
            learn.unroll,
            isinstance(learn, SequenceSettings) and learn.context > 0,
            isinstance(learn, DigestSettings),
            waits or plan.settings.deterministic,
            isinstance(learn, OffPolicySettings),
        )


def cast_roles(
    plan: TrainingPlan,
    coordinator: Coordinator,
    folder: Path,
    warm_start: WarmStart | None,
    *,
    has_worked: bool,
) -> tuple[Purpose, list[Role], list[Post]]:
    """Return what a `ActorSystem` needs, to go on from where `coordinator` stands."""
    settings, acting = plan.settings, Acting.of(plan)
    # A resumed run must not replay the episodes that the run began with.
    age = coordinator.metrics.counts["env_steps" if acting.is_off_policy else "iterations"]
    purpose = Purpose(
        derive_seed(plan.seed, "acting", age),
        keeps_pace=acting.keeps_pace,
        outlasts_outages=True,
        has_worked=has_worked,
    )
    place = partial(place_inference, plan, unroll=acting.unroll, keeps_states=acting.keeps_states)
    servers, posts = place(purpose, place_envs(plan), digests=acting.digests)
    if settings.constant_eval_envs:
        watching = replace(purpose, evaluation=True)
        beside = place_eval_envs(plan, plan.eval_recipe)
        eval_servers, eval_posts = place(watching, beside, explore=settings.eval.explore)
        servers, posts = servers + eval_servers, posts + eval_posts
    roles = [
        Role("coordinator", coordinator.serve, (REPORTS, CONTROL, ARCHIVE)),
        cast_replay(plan, lambda board: FolderChunkStore(folder / checkpoints.REPLAY)),
        cast_learner(plan, warm_start),
    ]
    return purpose, roles + servers, posts


def find_warm_start(plan: TrainingPlan) -> WarmStart | None:
    if (init := plan.settings.init).run is None:
        return None
    return WarmStart(str(init.run), checkpoints.find(init.run).snapshot.state, init.only)


def cast_replay(plan: TrainingPlan, chunk_store: Callable[[Switchboard], ChunkStore]) -> Role:
    settings, learn = plan.settings, plan.learn
    run: RoleFunction
    if isinstance(learn, OnPolicySettings | DigestSettings):
        queue = (
            partial(DigestQueue, learn.batch, learn.max_lag)
            if isinstance(learn, DigestSettings)
            else partial(UnrollQueue, settings.envs, learn.max_lag)
        )
        run = partial(run_queue, queue, settings.envs, settings.constant_eval_envs)
    else:
        run = partial(run_replay, _plan_replay(plan, learn, chunk_store))
    return Role("replay", run, (UNROLLS, EVAL_UNROLLS, BATCHES), settings.replay.place)


def cast_learner(plan: TrainingPlan, warm_start: WarmStart | None) -> Role:
    settings, learn, count = plan.settings, plan.learn, plan.settings.learners
    agent = plan.agent(derive_seed(plan.seed, "learner"))
    threads = settings.learner.threads or max(agent.threads // count, 1)
    agent = replace(agent, learners=count, threads=threads)
    common = plan.algorithm.value, agent, settings.every.report, warm_start
    run: Any
    own: LearnerSpec
    if isinstance(learn, OnPolicySettings | DigestSettings):
        run = run_learner
        own = OnPolicyPlan(*common, settings.envs, learn.max_lag, settings.deterministic)
    else:
        run, own = run_replay_learner, OffPolicyPlan(*common, _batch_rows(learn))
    if isinstance(learn, SteadyingSettings):
        own = replace(own, weight_averaging=learn.weight_averaging)
    if count == 1:
        own = replace(own, most_threads=plan.most_threads)
        return Role("learner", partial(run, own), (WEIGHTS,), settings.learner.place)
    others = tuple(partial(run_follower, own, rank) for rank in range(1, count))
    lead = partial(run_leader, run, own)
    return Role(
        "learner", lead, (WEIGHTS, DATA_PARALLEL), settings.learner.place, companions=others
    )


def _batch_rows(learn: TransitionSettings | SequenceSettings) -> int:
    return learn.batch * (learn.length if isinstance(learn, SequenceSettings) else 1)


def _plan_replay(
    plan: TrainingPlan,
    learn: TransitionSettings | SequenceSettings,
    chunk_store: Callable[[Switchboard], ChunkStore],
) -> ReplayPlan:
    settings, replay = plan.settings, plan.settings.replay
    frames = count_frames(plan)
    shape: dict[str, Any]
    if isinstance(learn, SequenceSettings):
        shape = {"length": learn.length, "context": learn.context}
        span = learn.context + learn.length
    else:
        shape = {"n_step": learn.n_step, "gamma": learn.gamma}
        span = learn.n_step + 1
    report_length = settings.report.length or shape.get("length", _REPORT_LENGTH)

    def least(envs: int, length: int) -> int:
        """With fewer rows, a sample's first might be gone before its last had come."""
        return envs * (frames + length + 2 * learn.unroll) + 2 * learn.batch

    eval_least = least(settings.constant_eval_envs, shape.get("context", 0) + report_length)
    eval_capacity = replay.eval_capacity or max(replay.capacity // 10, eval_least)
    for name, capacity, needed in (
        ("capacity", replay.capacity, least(settings.envs, span)),
        ("eval_capacity", eval_capacity, eval_least),
    ):
        if capacity < needed:
            raise UsageError(
                f"replay.{name} is {capacity:,}, too few rows for each env to complete a sample. "
                f"Raise it to {needed:,}, or use fewer envs."
            )
    seed = derive_seed(plan.seed, "replay")
    spec = partial(ReplaySpec, seed=seed, frames=frames, **shape)
    specs: dict[str, Any] = {
        "training": partial(
            spec, capacity=replay.capacity, selector=replay.selector, alpha=replay.alpha
        )
    }
    if settings.constant_eval_envs:
        specs["evaluation"] = partial(spec, capacity=eval_capacity, evaluation=True)
    return ReplayPlan(
        plan.replay.value if plan.replay else Buffer,
        specs,
        learn.model_dump(include=set(OffPolicySettings.model_fields)),
        _batch_rows(learn),
        settings.envs,
        settings.constant_eval_envs,
        replay.beta,
        settings.report.batches,
        report_length,
        chunk_store if replay.save else None,
    )


def count_frames(plan: TrainingPlan) -> int:
    """Return the size of the stack that the outermost wrapper makes, if its frames are arrays."""
    if plan.settings.replay.frames:
        return plan.settings.replay.frames
    for wrapper, arguments in plan.recipe.wrappers[-1:]:
        if wrapper is FrameStackObservation and isinstance(arguments.get("padding_type", ""), str):
            return int(arguments.get("stack_size", 1))
    return 1
