"""Build the actors of a training run from its spec: replay, the learner, inference and workers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from asyncrl.algorithms.opponent_pool import OpponentPoolSpec
from asyncrl.algorithms.settings import SteadyingSettings
from asyncrl.config.registry import Component
from asyncrl.config.specs import MAX_THREADS, RunSpec, TrainingSpec
from asyncrl.config.training import source_for_spaces
from asyncrl.data.seeds import derive_seed
from asyncrl.replay.archive import ChunkStore
from asyncrl.replay.source import SourceTraits
from asyncrl.roles.agent import LearnerSpec
from asyncrl.roles.data_parallel import run_follower, run_leader
from asyncrl.roles.learner import run_learner
from asyncrl.roles.messages import BATCHES, DATA_PARALLEL, EVAL_UNROLLS, UNROLLS, WEIGHTS
from asyncrl.roles.replay import ReplayRoleSpec, run_replay
from asyncrl.roles.warm_start import WarmStart
from asyncrl.roles.worker import WorkerSpec
from asyncrl.runtime.placement import (
    place_eval_workers,
    place_inference,
    place_workers,
    worker_template,
)
from asyncrl.runtime.system import Role
from asyncrl.wire import Switchboard


def build_acting(
    spec: TrainingSpec, *, seed: int, has_worked: bool
) -> tuple[list[Role], list[WorkerSpec]]:
    """Return the central inference servers and the workers, of training and evaluation envs.

    `has_worked` says whether this env has been trained on before.
    """
    template = worker_template(
        spec,
        seed=seed,
        infos=spec.traits.keeps_infos,
        keeps_pace=spec.traits.keeps_pace,
        outlasts_outages=True,
        has_worked=has_worked,
    )
    servers, workers = place_inference(spec, place_workers(spec, template), spec.traits, seed=seed)
    if not spec.settings.constant_eval_envs:
        return servers, workers
    eval_servers, eval_workers = place_inference(
        spec,
        place_eval_workers(spec, template),
        replace(spec.traits, digests=False),
        seed=seed,
        explore=spec.settings.eval.explore,
    )
    return servers + eval_servers, workers + eval_workers


def build_replay(
    spec: RunSpec, buffer: Component | None, open_store: Callable[[Switchboard], ChunkStore]
) -> Role:
    """Return the replay role. `open_store` gives the place for its files, if it is to save any.

    `buffer` is the setting `replay.factory`.
    """
    settings = spec.settings
    own = ReplayRoleSpec(
        make_source=source_for_spaces(spec, buffer),
        envs=settings.envs,
        eval_envs=settings.constant_eval_envs,
        open_store=open_store if settings.replay.save else None,
    )
    services = UNROLLS, EVAL_UNROLLS, BATCHES
    return Role("replay", partial(run_replay, own), services, settings.replay.place)


def build_learner(spec: RunSpec, traits: SourceTraits, warm_start: WarmStart | None) -> Role:
    """Return the learner role. With several `learners`, it is all of their processes."""
    assert spec.algorithm is not None
    settings = spec.settings
    count = settings.learners
    agent = spec.agent(derive_seed(spec.seed, "learner"))
    threads = settings.learner.threads or max(agent.threads // count, 1)
    if count == 1 and not (settings.learner.threads or settings.deterministic):
        agent = replace(agent, kernel_threads=min(spec.learner_cpus, MAX_THREADS))
    own = LearnerSpec(
        algorithm=spec.algorithm.value,
        agent=replace(agent, learners=count, threads=threads),
        on_policy=traits.on_policy,
        # In lockstep, each unroll is acted for with exactly the version that it was granted.
        versions_kept=1 + traits.max_lag if settings.deterministic else 1,
        report_every=settings.every.report,
        warm_start=warm_start,
        pool=_pool_spec(spec) if settings.self_play.is_on else None,
    )
    if isinstance(spec.learn, SteadyingSettings):
        own = replace(own, weight_averaging=spec.learn.weight_averaging)
    if count == 1:
        return Role("learner", partial(run_learner, own), (WEIGHTS,), settings.learner.place)
    return Role(
        "learner",
        partial(run_leader, own),
        (WEIGHTS, DATA_PARALLEL),
        settings.learner.place,
        companions=tuple(partial(run_follower, own, rank) for rank in range(1, count)),
    )


def _pool_spec(spec: RunSpec) -> OpponentPoolSpec:
    settings = spec.settings.self_play
    return OpponentPoolSpec(
        size=settings.pool,
        every=settings.every,
        current=settings.current,
        fixed=tuple(opponent.label for opponent in spec.opponents),
    )
