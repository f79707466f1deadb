"""Decide where a pool's samplers and their envs live, on the head or on a guest."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from asyncrl.config.resolve import count_workers
from asyncrl.config.specs import RunSpec
from asyncrl.errors import UsageError
from asyncrl.roles.messages import ACTIONS
from asyncrl.roles.worker import ColocatedActor, WorkerSpec
from asyncrl.rollouts.pool_member import run_member
from asyncrl.rollouts.spec import SamplerSettings, sampler_spec
from asyncrl.runtime.placement import split_evenly
from asyncrl.runtime.system import Role


def place_members(
    plan: RunSpec[SamplerSettings],
    template: WorkerSpec,
    members: Sequence[int],
    first_env: int = 0,
    *,
    allows_code: bool = True,
) -> tuple[list[Role], list[WorkerSpec]]:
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
        member = partial(run_member, sampler_spec(plan, index, share, service), allows_code)
        worker = replace(template, actions=service)
        if index and not is_apart:
            colocated = ColocatedActor(member, runs_user_code=True)
            posts.append(replace(worker.holding(share, index), colocated=colocated))
            continue
        place = "process" if index else "main"
        roles.append(Role(f"sampler {index}", member, (service,), place, restarts=math.inf))
        if is_apart:
            posts += [worker.holding(range(env, env + 1), env + 1) for env in share]
        else:
            posts.append(worker.holding(share, 0))
    return roles, posts
