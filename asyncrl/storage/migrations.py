"""Bring what an earlier release stored up to date, as it is read. See docs/formats.md.

A run goes on as it began, so each setting that is newer than it gets the value that stands for
what that release did, and not today's default.
"""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from asyncrl.algorithms.settings import ModelSettings
from asyncrl.config.schema import USUAL_ENVS, EvalSettings, FaultSettings
from asyncrl.stats.stop import return_target

# The settings that version 1 lacked, each with the value that stands for what it did.
_VERSION_1 = {"raw_returns": False, "check_env": False}
_MODEL_1 = {
    "normalize_images": False,
    "normalize_pictures": False,
    "mask": False,
    "max_bound": 1e6,
    "cnn_padding": False,
    "bfloat16": False,
    "board_side": 0,
    "encoder_training": False,
    "small_boards": False,
}
_MODEL_2 = {
    "critic_only": [],
    "critic_state": False,
    "small_boards": False,
    "normalize_pictures": False,
}
NEWEST_OF_MODEL = tuple(_MODEL_2)
"""The settings of `model` that even a run of version 2 may lack."""
_EVAL_1 = {"attributes": False}
_LEARN_1 = {
    "lr_decay": 0.0,
    "weight_averaging": 0.0,
    "normalize_rewards": False,
    "huber": 1.0,
    "ranks": True,
}
_BUDGET_1 = 10  # The default of `faults.budget` in version 1.
_EPSILON_1 = 1e-8  # What format 1 added to every variance as it used it.
_MODULES_1 = {
    "asyncrl.nets.policy": ("DensePolicy",),
    "asyncrl.nets.value_policies": ("GreedyPolicy", "NoisyPolicy", "SquashedPolicy"),
    "asyncrl.algorithms.a3c": ("GradientPolicy",),
    "asyncrl.algorithms.evolution": ("TrialPolicy",),
    "asyncrl.nets.uniform": ("RandomPolicy",),
    "asyncrl.envs.wrappers": ("DiscretizeHeads", "SplitHead", "SumRewards", "TimeLimit"),
    "asyncrl.replay.buffer": ("Buffer",),
    "asyncrl.stats.tensorboard": ("TensorBoard",),
}
"""Where built-in classes were when they were stored by their paths. This never changes."""


def upgrade_name(name: Any) -> Any:
    """Return the stable name of a built-in class that was stored by its path.

    Any other name is returned as it is. In a list of names, or a name with its arguments, each name
    is upgraded.
    """
    if isinstance(name, list):
        return [upgrade_name(each) for each in name]
    if isinstance(name, Mapping):
        return {upgrade_name(key): arguments for key, arguments in name.items()}
    if not isinstance(name, str):
        return name
    module, _, attribute = name.partition(":")
    return f"asyncrl:{attribute}" if attribute in _MODULES_1.get(module, ()) else name


def upgrade_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings with `upgrade_name` applied to each that may name a built-in."""
    upgraded = dict(settings)
    for key in upgraded.keys() & {"wrappers", "sinks"}:
        upgraded[key] = upgrade_name(upgraded[key])
    replay = upgraded.get("replay")
    if isinstance(replay, Mapping) and "factory" in replay:
        upgraded["replay"] = {**replay, "factory": upgrade_name(replay["factory"])}
    return upgraded


def upgrade_settings(
    settings: Mapping[str, Any], learn: type[BaseModel] | None = None
) -> dict[str, Any]:
    """Return a run's settings, with those that its version lacked filled in.

    `learn` is its algorithm's `Settings`. The result is of version 2 only if that is given, since
    it says which keys the section `learn` has.
    """
    if settings.get("version", 1) != 1:
        return {**settings, "model": _MODEL_2 | (settings.get("model") or {})}
    upgraded: dict[str, Any] = _VERSION_1 | dict(settings)
    upgraded["model"] = ModelSettings(**_MODEL_1).model_dump() | (settings.get("model") or {})
    upgraded["eval"] = _EVAL_1 | (settings.get("eval") or {})
    faults = {"outage_timeout": FaultSettings().outage_timeout} | (settings.get("faults") or {})
    if faults.get("budget") == _BUDGET_1:  # Version 1 stored its default as if it had been given.
        faults["budget"] = None
    upgraded["faults"] = faults
    if upgraded["eval"].get("every_steps") and not settings.get("eval_envs"):
        episodes = upgraded["eval"].get("episodes", EvalSettings().episodes)
        upgraded["eval_envs"] = min(settings.get("envs") or USUAL_ENVS, episodes)
    if learn is not None:
        added = {key: value for key, value in _LEARN_1.items() if key in learn.model_fields}
        upgraded |= {"learn": added | (settings.get("learn") or {}), "version": 2}
    return upgraded


def upgrade_run(run: dict[str, Any]) -> dict[str, Any]:
    """Return a `run.msgpack` of format 1 as one of format 2."""
    # In format 1, a `return` stop needed only the mean of the last returns. "ledger" is the key
    # under which every format stores the metrics.
    returns = run["ledger"]["recent"].get("episode_return")
    mean = sum(returns) / len(returns) if returns else -math.inf
    target = return_target(run["settings"]["stop"])
    confirmed = mean if target is not None and mean >= target else None
    metrics = run["ledger"] | {"confirmed_return": confirmed}
    return run | {"ledger": metrics, "wrapper_statistics": {}}


def upgrade_learner(state: dict[str, Any], policy: str) -> dict[str, Any]:
    """Return a `learner.msgpack` of format 1 as one of format 2. A user's own stays as it is."""
    if not (policy.startswith("asyncrl.") and "observations" in state):
        return state
    return state | {"observations": _with_epsilon(state["observations"])}


def _with_epsilon(moments: dict[str, Any]) -> dict[str, Any]:
    """Return running moments with format 1's epsilon added to their variance."""
    if isinstance(next(iter(moments.values())), dict):  # By policy.
        return {name: _with_epsilon(of_policy) for name, of_policy in moments.items()}
    return moments | {"variance": moments["variance"] + _EPSILON_1}
