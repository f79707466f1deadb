"""Suggest algorithms from an env's spaces, and settings from its timing."""

import math
from contextlib import suppress
from typing import Any

from asyncrl.actors.platform import granted_cpus
from asyncrl.config.schema import USUAL_ENVS
from asyncrl.data import AgentSpec
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.envs.logs import split_logs
from asyncrl.errors import UsageError
from asyncrl.nets.actions import ContinuousHead, DiscreteHead
from asyncrl.nets.features import Features
from asyncrl.nets.heads import ActionHeads
from asyncrl.tools.check import Examination

_LEARNING = 50e-6  # Seconds of a learner's for each step, by default: what the envs must match.
_WAITING, _SLOW_START = 0.5, 2.0  # A share of a step, and seconds.
_WAITING_ENVS = 32
_THRIFTY = "needs fewer steps, but more computing for each"


def suggest_algorithms(examination: Examination, found: Spaces) -> dict[str, str]:
    """Return why each suits, the first choice first. If none does, raise `UsageError`."""
    model, has_agents = examination.settings.model.model_dump(), is_joint(found.observation)
    for own in split_spaces(found).values() if has_agents else [found]:
        observation = split_logs(own.observation)[0]
        Features(observation, model | {"ignore": []} if has_agents else model)
        ActionHeads(observation, own.action, {})
    suited = {"ppo": "the first to try"}
    if has_agents:
        return suited | {"appo": "for many hosts"}
    with suppress(UsageError):
        DiscreteHead(AgentSpec(found.observation, found.action, model, {}, 0))
        suited["dqn"] = _THRIFTY
    with suppress(UsageError):
        ContinuousHead(found.action)
        suited["sac"] = _THRIFTY
    return suited


def suggest_settings(examination: Examination) -> tuple[dict[str, Any], str]:
    """Return the settings, and the reason for them."""
    findings, cpus = examination.findings, granted_cpus()
    if findings.needs_processes:
        return {"vectorize": "async"}, "Its copies can't share a process."
    if (given := examination.settings.vectorize) != "sync":
        return {"vectorize": given}, "That is your own choice."
    step, most = findings.seconds["step"], cpus - (cpus > 2)
    workers = max(min(math.ceil(step * min(findings.computing, 1) / _LEARNING), most), 1)
    envs = {"envs": workers} if workers > USUAL_ENVS else {}
    many = {"workers": workers, "envs": max(_WAITING_ENVS, workers)}
    if findings.is_coroutine:
        return many, "Its copies are coroutines, so more of them wait at once."
    if findings.computing < _WAITING and step > _LEARNING:
        return {
            **many,
            "vectorize": "threads",
        }, "It mostly waits, so give each of many copies a thread."
    if findings.seconds["start"] > _SLOW_START:
        return {"vectorize": "async"}, "It starts slowly, so give each copy a process."
    if (
        getattr(examination.env.value, "vector_entry_point", None)
        and not examination.settings.wrappers
    ):
        own = {"workers": 1, "vectorize": "vector_entry_point"}
        return own, "It has a native vector form, which steps all copies in one call."
    reason = "It computes, so workers should fill the CPUs." if workers > 1 else "It is cheap."
    return {"workers": workers, "vectorize": "sync", **envs}, reason
