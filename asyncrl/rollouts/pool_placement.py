"""Decide where a pool's samplers and their envs live, on the head or on a guest."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from asyncrl.config.resolve import count_workers
from asyncrl.errors import UsageError
from asyncrl.roles.messages import ACTIONS
from asyncrl.rollouts.pool_member import run_member
from asyncrl.rollouts.spec import SamplingPlan
from asyncrl.runtime.child_process import ColocatedActor
from asyncrl.runtime.placement import split_evenly
from asyncrl.runtime.system import Post, Role


def place_members(
    plan: SamplingPlan, members: Sequence[int], first_env: int = 0, *, allows_code: bool = True
) -> tuple[list[Role], list[Post]]:
    """A sampler lodges with its envs, unless each of those is to have a process of its own."""
    settings, roles, posts = plan.settings, [], []
    if settings.envs < len(members):
        raise UsageError(
            f"envs={settings.envs} is for the whole pool, and leaves some of its {len(members)} "
            "samplers without one. Raise it."
        )
    is_apart = settings.vectorize == "async" and count_workers(settings)
    shares = split_evenly(settings.envs, len(members), first_env)
    for index, share in zip(members, shares, strict=True):
        service = replace(ACTIONS, name=f"{ACTIONS}-{index}")
        member = partial(run_member, plan.sampler(index, share, service), allows_code)
        if index and not is_apart:
            posts.append(Post(index, share, service, ColocatedActor(member, runs_user_code=True)))
            continue
        place = "process" if index else "main"
        roles.append(Role(f"sampler {index}", member, (service,), place, restarts=math.inf))
        if is_apart:
            posts += [Post(env + 1, range(env, env + 1), service) for env in share]
        else:
            posts.append(Post(0, share, service))
    return roles, posts
