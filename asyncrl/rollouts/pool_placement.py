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
    spec: RunSpec[SamplerSettings],
    template: WorkerSpec,
    members: Sequence[int],
    first_env: int = 0,
    *,
    allows_code: bool = True,
) -> tuple[list[Role], list[WorkerSpec]]:
    """Share the envs among `members`, and return the roles and the workers that run them all.

    A member lives in the worker that has its envs. It is a role instead if it is member 0, which
    runs in this process, or if each env is to have a process of its own.
    """
    settings = spec.settings
    if settings.envs < len(members):
        raise UsageError(
            f"envs={settings.envs} is for the whole pool, and leaves some of its {len(members)} "
            "samplers without one. Raise it."
        )
    has_process_per_env = settings.vectorize == "async" and count_workers(settings) > 0
    shares = split_evenly(settings.envs, len(members), first_env)
    roles = []
    workers = []
    for index, share in zip(members, shares, strict=True):
        service = replace(ACTIONS, name=f"{ACTIONS}-{index}")
        own_spec = sampler_spec(spec, index=index, indices=share, service=service)
        run = partial(run_member, own_spec, allows_code=allows_code)
        worker = replace(template, actions=service)
        place = "process" if index else "main"
        as_role = Role(f"sampler {index}", run, (service,), place, restarts=math.inf)
        if has_process_per_env:
            roles.append(as_role)
            workers += [worker.holding(range(env, env + 1), env + 1) for env in share]
        elif index == 0:
            roles.append(as_role)
            workers.append(worker.holding(share, 0))
        else:
            colocated = ColocatedActor(run, runs_user_code=True)
            workers.append(replace(worker.holding(share, index), colocated=colocated))
    return roles, workers
