"""Decide where things live: which worker steps which envs, and where the policy acts for them."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import ModuleType

from gymnasium.envs.registration import EnvSpec
from threadpoolctl import threadpool_limits

from asyncrl.actors.platform import LINUX
from asyncrl.config.specs import RunSpec, TrainingSpec
from asyncrl.data.seeds import derive_seed
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.errors import UsageError
from asyncrl.replay.source import SourceTraits
from asyncrl.roles import RoleFunction
from asyncrl.roles.batching import Batching
from asyncrl.roles.inference import InferenceSpec, run_inference
from asyncrl.roles.messages import ACTIONS, EVAL_ACTIONS, EVAL_UNROLLS, UNROLLS
from asyncrl.roles.worker import ColocatedActor, WorkerSpec
from asyncrl.runtime.system import Role, env_budget
from asyncrl.stats.stop import return_target

# Gymnasium's other envs load GLFW or SDL as they are imported. On macOS, a fork may then abort.
_SAFE_ANYWHERE = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
_SAFE_ON_LINUX = ("gymnasium.envs.",)


def worker_template(
    spec: RunSpec,
    *,
    seed: int,
    evaluation: bool = False,
    infos: bool = False,
    keeps_pace: bool = False,
    first_seeded: int = 0,
    outlasts_outages: bool = False,
    has_worked: bool = False,
) -> WorkerSpec:
    """Return the spec that a set of workers share. It has no envs until `WorkerSpec.with_envs`.

    The last two keywords are `env_budget`'s, and the others are fields of `EnvGroupSpec`.
    """
    settings = spec.settings
    faults = settings.faults
    group = EnvGroupSpec(
        recipe=spec.recipe,
        indices=range(0),
        worker=0,
        seed=seed,
        timeouts=faults.timeouts,
        watch=spec.watch,
        threads=settings.vectorize == "threads",
        infos=infos,
        evaluation=evaluation,
        deterministic=settings.deterministic,
        crash_reward=faults.crash_reward if faults.restart else None,
        episode_timeout=settings.episode_timeout,
        keeps_pace=keeps_pace,
        first_seeded=first_seeded,
    )
    budget = env_budget(faults, outlasts_outages=outlasts_outages, has_worked=has_worked)
    if not faults.restart:  # An env may still ask for a restart, by raising `RestartEnv`.
        budget = replace(budget, restarts=faults.restarts)
    return WorkerSpec(group=group, budget=budget, restart=faults.restart)


def split_evenly(envs: int, count: int, first: int = 0) -> list[range]:
    """Split `envs` indices, from `first` on, into `count` runs of nearly equal length."""
    bounds = (first + envs * number // count for number in range(count + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def place_workers(
    spec: RunSpec, template: WorkerSpec, *, first_env: int = 0, first_worker: int = 1
) -> list[WorkerSpec]:
    """Deal the envs out to the workers. With no workers, they go to worker 0, in this process."""
    runs = split_evenly(spec.settings.envs, max(spec.workers, 1), first_env)
    numbered = enumerate(runs, first_worker if spec.workers else 0)
    return [template.with_envs(indices, number) for number, indices in numbered if indices]


def place_eval_workers(spec: TrainingSpec, template: WorkerSpec) -> list[WorkerSpec]:
    """Give workers of their own to the envs that play beside training all the time.

    Their indices and numbers follow those of the training envs and workers. They record nothing.
    """
    settings = spec.settings
    group = replace(
        template.group,
        recipe=spec.eval_recipe,
        watch=replace(spec.watch, record=None),
        evaluation=True,
        infos=False,
        keeps_pace=False,
    )
    template = replace(template, group=group, actions=EVAL_ACTIONS)
    if not spec.uses_processes:
        return [template.with_envs(range(settings.envs, settings.envs + settings.eval_envs), 0)]
    count = settings.eval_envs if settings.vectorize == "async" else settings.eval.workers
    runs = split_evenly(settings.eval_envs, min(count, settings.eval_envs), settings.envs)
    return [template.with_envs(indices, n) for n, indices in enumerate(runs, spec.workers + 1)]


def place_inference(
    spec: RunSpec,
    workers: list[WorkerSpec],
    traits: SourceTraits,
    *,
    seed: int,
    explore: bool = True,
    prefetched_credit: int = 0,
) -> tuple[list[Role], list[WorkerSpec]]:
    """Give `workers` their inference: one central server, or a colocated one in each.

    Return the central server, if it may be needed, and the workers. Under `inference.place=auto`
    it is kept even beside colocated ones, to take over from any whose worker keeps dying young.
    """
    settings = spec.settings
    place = settings.inference.place
    evaluates = any(worker.group.evaluation for worker in workers)
    actions = EVAL_ACTIONS if evaluates else ACTIONS
    lockstep = settings.deterministic and not evaluates
    batching = Batching(**settings.inference.model_dump(exclude={"place"}))
    if lockstep and (place == "worker" or batching != Batching()):
        raise UsageError(
            "deterministic=true acts for all envs in one batch, so inference.place can't be "
            "worker, and the rest of inference must be left as it is."
        )

    def server(streams: range, worker: int) -> RoleFunction:
        agent = spec.agent(derive_seed(seed, "inference", worker))
        if worker and place == "auto":  # Only the central server is to open a GPU.
            agent = replace(agent, device="cpu")
        own = InferenceSpec(
            policy=spec.policy.value,
            agent=agent,
            streams=streams,
            unroll=traits.unroll,
            explore=explore,
            lockstep=lockstep,
            batching=batching,
            keeps_states=traits.keeps_states,
            actions=actions,
            unrolls=EVAL_UNROLLS if evaluates else UNROLLS,
            digests=traits.digests,
            prefetched_credit=prefetched_credit,
            reports_utilisation=not evaluates,
            plays_rounds=not evaluates and return_target(settings.limits) is not None,
            opponents=spec.opponents if settings.self_play.is_on and not evaluates else None,
            coupled=settings.is_vector,
        )
        return partial(run_inference, own)

    all_streams = range(0)
    if workers:
        all_streams = range(workers[0].group.indices.start, workers[-1].group.indices.stop)
    name = "evaluation inference" if evaluates else "inference"
    central = Role(name, server(all_streams, 0), (actions,), place)
    if lockstep or not (spec.uses_processes and acts_in_workers(spec, traits)):
        return [central], workers

    has_fallback = place == "auto"
    with_servers = []
    for worker in workers:
        run = server(worker.group.indices, worker.group.worker)
        colocated = ColocatedActor(run, unroll=traits.unroll, has_fallback=has_fallback)
        with_servers.append(replace(worker, colocated=colocated))
    if has_fallback:
        return [central], with_servers
    return [], with_servers


def acts_in_workers(spec: RunSpec, traits: SourceTraits) -> bool:
    """Say whether `inference.place` comes to `worker`."""
    place = spec.settings.inference.place
    if place != "auto":
        return place == "worker"
    is_cheap = bool(getattr(spec.policy.value, "acts_in_workers", False))
    return is_cheap and (traits.digests or spec.settings.model.encoder is None)


def modules_to_preload(env: object) -> list[str]:
    """List what the fork server imports, given an env's registered spec or its factory.

    That leaves out a user's own module, which might start threads.
    """
    modules = [
        "asyncrl.runtime.child_process",
        "asyncrl.roles.inference",
        "asyncrl.nets.value_policies",
    ]
    entry = env.entry_point if isinstance(env, EnvSpec) else None
    if isinstance(entry, str) and entry.startswith(_SAFE_ON_LINUX if LINUX else _SAFE_ANYWHERE):
        modules.append(entry.partition(":")[0])
    return [*modules, "uvloop", "anyio._backends._asyncio"]


@contextmanager
def limiting_threads() -> Iterator[None]:
    """Hold this process's thread pools down, and put them back afterwards."""
    with ExitStack() as stack:
        # Idle BLAS threads spin, on the very cores that the workers and the learner need.
        stack.enter_context(threadpool_limits(1, "blas"))
        torch = sys.modules.get("torch")
        if torch:  # The learner sets its own number, and on a GPU, whether torch is deterministic.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(
                _restore_determinism, torch, torch.are_deterministic_algorithms_enabled()
            )
        yield


def _restore_determinism(torch: ModuleType, was_enabled: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() != was_enabled:  # Setting it is a slow import.
        torch.use_deterministic_algorithms(was_enabled)
