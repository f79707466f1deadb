"""Hold a trial in a worker's process, so that a hang or a crash is only one more finding."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic

import anyio

from asyncrl.actors import Actor, Inherited, Process, ProcessDied, open_fork_server
from asyncrl.actors.platform import scratch_file
from asyncrl.config import registry
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.config.resolve import find_env, resolve
from asyncrl.config.schema import RecordSettings, Settings
from asyncrl.envs.heartbeat import Heartbeat
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.watch import WatchSpec
from asyncrl.errors import UsageError
from asyncrl.tools.findings import Findings, Problem
from asyncrl.tools.trial import Trial
from asyncrl.wire import decode, encode

_COPIES, _LOOK_EVERY = range(2), 0.1
_SURVIVED = "Training replaces the worker and goes on. With vectorize=async, no other env is lost."


@dataclass(frozen=True)
class Examination:
    env: registry.Component
    settings: Settings
    findings: Findings


async def examine(given: Sequence[Layer]) -> Examination:
    layers = SettingLayers(given=given)
    env = find_env(layers)
    spec = resolve(layers, Settings, env=env, adjust=_for_a_check)
    settings = spec.settings
    plan = EnvGroupSpec(
        recipe=spec.recipe,
        indices=_COPIES,
        worker=1,
        seed=settings.seed or 0,
        timeouts=settings.faults.timeouts,
        watch=WatchSpec(),
    )
    with scratch_file() as page, scratch_file() as answer:
        page.truncate(Heartbeat.size(len(_COPIES)))
        heartbeat = Heartbeat(len(_COPIES), page.fileno())
        files = Inherited(page.fileno()), Inherited(answer.fileno())
        work = partial(_hold_trial, plan, settings.vectorize == "async", *files)
        async with open_fork_server([]) as forks, forks.open_process(work, Actor("env")) as process:
            ending = await _watch(process, plan, heartbeat)
        answer.seek(0)
        return Examination(env, settings, Findings([ending]) if ending else decode(answer.read()))


def _for_a_check(settings: Settings) -> Settings:
    if settings.is_vector:
        raise UsageError("check steps one env at a time. Leave vectorize out.")
    return settings.model_copy(update={"record": RecordSettings()})


async def _hold_trial(
    plan: EnvGroupSpec, apart: bool, page: Inherited, answer: Inherited, actor: Actor
) -> None:
    plan.recipe.register()
    findings = await Trial(plan, Heartbeat(len(_COPIES), page.descriptor), apart=apart).run()
    os.write(answer.descriptor, encode(findings))


async def _watch(process: Process, plan: EnvGroupSpec, heartbeat: Heartbeat) -> Problem | None:
    while True:
        try:
            with anyio.move_on_after(_LOOK_EVERY):
                await process.wait()
                return None
        except ProcessDied as death:
            where = f" in {call.name}" if (call := heartbeat.call()) else ""
            return Problem(f"{death}{where}", f"{_SURVIVED}\n{death.details}".strip(), True)
        if (call := heartbeat.call()) and monotonic() > call.since + plan.timeouts[call.name]:
            what = f"hung in {call.name} for over {plan.timeouts[call.name]:g} s"
            remedy = f"If it is only slow, raise faults.{call.name}_timeout. {_SURVIVED}"
            return Problem(what, f"{remedy}\n{await process.abort()}".strip(), True)
