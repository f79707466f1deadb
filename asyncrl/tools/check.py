"""Run `asyncrl check`'s trial of an env in a child process, under the watchdog's deadlines.

A hang or a crash is then only one more finding.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from asyncrl.actors import Actor, Inherited, open_fork_server
from asyncrl.actors.platform import scratch_file
from asyncrl.concurrency import open_tasks
from asyncrl.config import registry
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.config.resolve import find_env, resolve
from asyncrl.config.schema import RecordSettings, Settings
from asyncrl.envs.heartbeat import Heartbeat
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.watch import WatchSpec
from asyncrl.runtime.child_process import keep_pulse
from asyncrl.runtime.watchdog import DeadlineWatch, WorkerDied
from asyncrl.tools.problems import Problem
from asyncrl.tools.trial import Findings, Trial
from asyncrl.tools.vector_trial import try_vector_env
from asyncrl.wire import decode, encode

_COPIES = 2
_IN_TRAINING = (
    "Training replaces the worker and goes on. With vectorize=async, no other env is lost."
)


@dataclass(frozen=True)
class CheckResult:
    """An env, the settings that it was tried with, and what the trial found."""

    env: registry.Component
    settings: Settings
    findings: Findings


async def check_env(given: Sequence[Layer]) -> CheckResult:
    """Try the env that these layers of settings name."""
    layers = SettingLayers(given=given)
    env = find_env(layers)
    spec = resolve(layers, Settings, env=env, adjust=_adjust_for_check)
    settings = spec.settings
    if settings.is_vector:
        return CheckResult(env, settings, await try_vector_env(spec, given))
    group = EnvGroupSpec(
        recipe=spec.recipe,
        indices=range(_COPIES),
        worker=1,
        seed=settings.seed or 0,
        timeouts=settings.faults.timeouts,
        watch=WatchSpec(),
    )
    try:
        findings = await _run_trial(group, one_per_process=settings.vectorize == "async")
    except WorkerDied as death:
        findings = Findings(problems=[_explain_death(death)])
    return CheckResult(env, settings, findings)


def _adjust_for_check(settings: Settings) -> Settings:
    """Turn recording off."""
    return settings.model_copy(update={"record": RecordSettings()})


async def _run_trial(group: EnvGroupSpec, *, one_per_process: bool) -> Findings:
    """Return the findings of a trial in a new process. Raise `WorkerDied` if that doesn't end."""
    with scratch_file() as page, scratch_file() as output:
        page.truncate(Heartbeat.size(_COPIES))
        heartbeat = Heartbeat(_COPIES, page.fileno())
        work = partial(
            _host_trial,
            group=group,
            one_per_process=one_per_process,
            page=Inherited(page.fileno()),
            output=Inherited(output.fileno()),
        )
        async with open_fork_server([]) as forks, forks.open_process(work, Actor("env")) as process:
            # Between its calls, the trial imports libraries and runs their checkers.
            await DeadlineWatch(process, heartbeat, group, may_block=True).wait()
        output.seek(0)
        findings: Findings = decode(output.read())
        return findings


async def _host_trial(
    actor: Actor, *, group: EnvGroupSpec, one_per_process: bool, page: Inherited, output: Inherited
) -> None:
    """In the child process, run the trial and write its findings to `output`."""
    group.recipe.register()
    heartbeat = Heartbeat(_COPIES, page.descriptor)
    async with open_tasks() as tasks:
        tasks.start_soon(keep_pulse, heartbeat)
        findings = await Trial(group, heartbeat, one_per_process=one_per_process).run()
        tasks.cancel_scope.cancel()
    os.write(output.descriptor, encode(findings))


def _explain_death(death: WorkerDied) -> Problem:
    """Describe the hang or the crash that ended a trial, with the stack that it was in."""
    if death.missed and death.missed.call:
        call = death.missed.call.name
        what = f"hung in {call} for over {death.missed.seconds:g} s"
        remedy = f"If it is only slow, raise faults.{call}_timeout. {_IN_TRAINING}"
    else:
        what = f"{death.how} in {death.calls[0].name}" if death.calls else death.how
        remedy = _IN_TRAINING
    return Problem(what, f"{remedy}\n{death.details}".strip(), is_error=True)
