"""Suggest algorithms from an env's spaces, and settings from its timing."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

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
from asyncrl.tools.check import CheckResult

# The seconds that a default learner spends on each env step. The envs should keep up with that.
_LEARNING_PER_STEP = 50e-6
_MOSTLY_WAITING = 0.5  # An env that computes for less than this fraction of a step mostly waits.
_WAITING_ENVS = 32  # How many copies to suggest of such an env.
_SLOW_START = 2.0  # Seconds.
# XQC computes for several milliseconds a step, and PPO needs some twenty times as many steps.
_COSTLY_STEP = 1e-3
_PPO_SECOND = {"ppo": "needs more steps, but less computing for each"}
_OFF_POLICY_REASON = "needs fewer steps, but more computing for each"


class Suggestion(NamedTuple):
    """Settings to train with, and the reason for them as a sentence."""

    settings: dict[str, Any]
    reason: str


def suggest_algorithms(result: CheckResult, spaces: Spaces) -> dict[str, str]:
    """Return the algorithms that suit these spaces, each with its reason, the first choice first.

    If none does, raise the `UsageError` that building their networks would.
    """
    model = result.settings.model.model_dump()
    if is_joint(spaces.observation):
        for agent_spaces in split_spaces(spaces).values():
            _require_network(agent_spaces, model | {"ignore": [], "critic_only": []})
        return {"ppo": "the first to try", "appo": "for many hosts"}
    _require_network(spaces, model)
    off_policy = {}
    with suppress(UsageError):
        DiscreteHead(AgentSpec(spaces.observation, spaces.action, model, {}, 0))
        off_policy["dqn"] = _OFF_POLICY_REASON
    with suppress(UsageError):
        ContinuousHead(spaces.action)
        off_policy["xqc"] = _OFF_POLICY_REASON
    findings = result.findings
    if off_policy and findings.has_goals:
        return dict.fromkeys(off_policy, "with hindsight, since it has goals") | _PPO_SECOND
    if "xqc" in off_policy and findings.seconds.get("step", 0) >= _COSTLY_STEP:
        return {"xqc": "its steps are costly, and this needs the fewest"} | _PPO_SECOND
    return {"ppo": "the first to try"} | off_policy


def algorithm_settings(result: CheckResult, algorithm: str) -> dict[str, Any]:
    """Return the settings that choose one of the algorithms that were suggested."""
    if algorithm == "ppo":
        return {}
    return {"algo": algorithm} | ({"replay.hindsight": True} if result.findings.has_goals else {})


def _require_network(spaces: Spaces, model: dict[str, Any]) -> None:
    """Raise `UsageError` if the built-in networks can't take these observations or actions."""
    observation, _ = split_logs(spaces.observation)
    Features(observation, model)
    ActionHeads(observation, spaces.action, {})


def suggest_settings(result: CheckResult) -> Suggestion:
    """Suggest how many workers and envs to have, and how to vectorize them."""
    findings = result.findings
    if findings.needs_processes:
        return Suggestion({"vectorize": "async"}, "Its copies can't share a process.")
    if result.settings.vectorize != "sync":
        return Suggestion({"vectorize": result.settings.vectorize}, "That is your own choice.")

    step_seconds = findings.seconds["step"]
    workers = _count_workers(step_seconds * min(findings.computing, 1))
    many_envs = {"workers": workers, "envs": max(_WAITING_ENVS, workers)}
    if findings.is_coroutine:
        return Suggestion(many_envs, "Its copies are coroutines, so more of them wait at once.")
    if findings.computing < _MOSTLY_WAITING and step_seconds > _LEARNING_PER_STEP:
        reason = "It mostly waits, so give each of many copies a thread."
        return Suggestion({**many_envs, "vectorize": "threads"}, reason)
    if findings.seconds["start"] > _SLOW_START:
        return Suggestion({"vectorize": "async"}, "It starts slowly, so give each copy a process.")
    if getattr(result.env.value, "vector_entry_point", None) and not result.settings.wrappers:
        reason = "It has a native vector form, which steps all copies in one call."
        return Suggestion({"workers": 1, "vectorize": "vector_entry_point"}, reason)

    settings = {"workers": workers, "vectorize": "sync"}
    if workers > USUAL_ENVS:
        settings["envs"] = workers
    reason = "It computes, so workers should fill the CPUs." if workers > 1 else "It is cheap."
    return Suggestion(settings, reason)


def _count_workers(cpu_seconds_per_step: float) -> int:
    """Return how many workers would keep up with the learner, as far as there are CPUs for them."""
    cpus = granted_cpus()
    available = cpus - 1 if cpus > 2 else cpus  # One is for the learner, if it can be spared.
    needed = math.ceil(cpu_seconds_per_step / _LEARNING_PER_STEP)
    return max(min(needed, available), 1)
