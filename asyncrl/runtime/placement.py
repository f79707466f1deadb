"""Decide where the envs and the inference servers live."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise

from gymnasium.envs.registration import EnvSpec
from threadpoolctl import threadpool_limits

from asyncrl.actors.platform import LINUX
from asyncrl.config.registry import Component
from asyncrl.config.resolve import Plan
from asyncrl.config.schema import Settings
from asyncrl.data.seeds import derive_seed
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.errors import UsageError
from asyncrl.roles.inference import Batching, InferenceSpec, run_inference
from asyncrl.roles.messages import ACTIONS, EVAL_ACTIONS, EVAL_UNROLLS, UNROLLS
from asyncrl.runtime.child_process import ColocatedActor, RoleFunction
from asyncrl.runtime.system import Post, Purpose, Role
from asyncrl.stats.stop import return_target

# Gymnasium's other envs load GLFW or SDL as they are imported. On macOS, a fork may then abort.
_SAFE_ANYWHERE = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
_SAFE_ON_LINUX = ("gymnasium.envs.",)
_LENT = 0.25  # The share of the training envs that makes way for an evaluation.


def split_evenly(envs: int, count: int, first: int = 0) -> list[range]:
    """Split the envs' indices into `count` even runs."""
    edges = (first + envs * share // count for share in range(count + 1))
    return [range(*ends) for ends in pairwise(edges)]


def place_envs(plan: Plan, first_env: int = 0, first_worker: int = 1) -> list[Post]:
    """Share the envs among the workers."""
    shares = split_evenly(plan.settings.envs, max(plan.workers, 1), first_env)
    numbered = enumerate(shares, first_worker if plan.workers else 0)
    return [Post(number, share) for number, share in numbered if share]


def place_eval_envs(plan: Plan, recipe: EnvRecipe) -> list[Post]:
    """Give the evaluation envs workers of their own. Indices and numbers follow the others'."""
    settings, apart = plan.settings, plan.uses_processes
    workers = settings.eval_envs if settings.vectorize == "async" else settings.eval.workers
    count = min(workers if apart else 1, settings.eval_envs)
    shares = split_evenly(settings.eval_envs, count, settings.envs)
    numbered = enumerate(shares, plan.workers + 1 if apart else 0)
    return [Post(number, share, EVAL_ACTIONS, evaluates=recipe) for number, share in numbered]


def count_periodic_eval_envs(settings: Settings) -> int:
    """Return how many envs play for `eval.every_steps`: `eval_envs`, or a share of the others."""
    if not settings.eval.every_steps:
        return 0
    return min(settings.eval_envs or math.ceil(settings.envs * _LENT), settings.eval.episodes)


def place_inference(
    plan: Plan,
    purpose: Purpose,
    posts: list[Post],
    unroll: int,
    *,
    explore: bool = True,
    keeps_states: bool = False,
    digests: bool = False,
    prefetched_credit: int = 0,
) -> tuple[list[Role], list[Post]]:
    """Return the central server, if one may be needed, and `posts` with any of their own."""
    settings, place = plan.settings, plan.settings.inference.place
    beside = any(post.evaluates for post in posts)
    lockstep = settings.deterministic and not purpose.evaluation
    batching = Batching(**settings.inference.model_dump(exclude={"place"}))
    if lockstep and (place == "worker" or batching != Batching()):
        raise UsageError(
            "deterministic=true acts for all envs in one batch, so inference.place can't be "
            "worker, and the rest of inference must be left as it is."
        )
    actions, unrolls = (EVAL_ACTIONS, EVAL_UNROLLS) if beside else (ACTIONS, UNROLLS)

    def server(streams: range, number: int) -> RoleFunction:
        agent = plan.agent(derive_seed(purpose.seed, "inference", number))
        if number and place == "auto":  # Only the central server is to open a GPU.
            agent = replace(agent, device="cpu")
        own = InferenceSpec(
            plan.policy.value,
            agent,
            streams,
            unroll,
            explore=explore,
            lockstep=lockstep,
            batching=batching,
            keeps_states=keeps_states,
            actions=actions,
            unrolls=unrolls,
            digests=digests,
            prefetched_credit=prefetched_credit,
            reports_utilisation=not purpose.evaluation,
            plays_rounds=not purpose.evaluation and return_target(settings.limits) is not None,
            coupled=settings.is_vector,
        )
        return partial(run_inference, own)

    streams = range(posts[0].indices.start, posts[-1].indices.stop) if posts else range(0)
    name = "evaluation inference" if beside else "inference"
    central = Role(name, server(streams, 0), (actions,), place)
    if not (plan.uses_processes and acts_with_envs(plan, digests=digests, lockstep=lockstep)):
        return [central], posts
    has_fallback = place == "auto"
    posts = [
        replace(
            post, colocated=ColocatedActor(server(post.indices, post.number), unroll, has_fallback)
        )
        for post in posts
    ]
    return ([central] if has_fallback else []), posts


def acts_in_workers(plan: Plan, *, digests: bool) -> bool:
    """Say whether `inference.place` comes to `worker`."""
    if (place := plan.settings.inference.place) != "auto":
        return place == "worker"
    allows_it = bool(getattr(plan.policy.value, "acts_in_workers", False))
    return allows_it and (digests or plan.settings.model.encoder is None)


def acts_with_envs(plan: Plan, *, digests: bool, lockstep: bool) -> bool:
    """Say whether each process that steps envs also acts for them, on its own."""
    return not lockstep and (not plan.uses_processes or acts_in_workers(plan, digests=digests))


def modules_to_preload(env: Component) -> list[str]:
    """List what the fork server imports. A user's module might start threads, so not that."""
    modules = [
        "asyncrl.runtime.child_process",
        "asyncrl.roles.inference",
        "asyncrl.nets.value_policies",
    ]
    entry = env.value.entry_point if isinstance(env.value, EnvSpec) else None
    if isinstance(entry, str) and entry.startswith(_SAFE_ON_LINUX if LINUX else _SAFE_ANYWHERE):
        modules.append(entry.partition(":")[0])
    return [*modules, "uvloop", "anyio._backends._asyncio"]


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Hold this process's thread pools down, and put them back afterwards."""
    with ExitStack() as stack:
        # Idle BLAS threads spin, on the very cores that the workers and the learner need.
        stack.enter_context(threadpool_limits(1, "blas"))
        if torch := sys.modules.get("torch"):  # The learner sets its own number.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield
