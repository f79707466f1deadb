"""Decide what may change between a checkpoint and the run that resumes from it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl.config.layers import are_equal, differences
from asyncrl.config.names import is_unnamed
from asyncrl.config.schema import ReplaySettings
from asyncrl.errors import UsageError
from asyncrl.replay import archive
from asyncrl.stats.metrics import EVAL
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint

_FIXED = ("env", "wrappers", "algo", "seed", "model")
"""The settings that a resumed run can't change."""
OF_LEARNING_ONLY = ("model.bfloat16",)
"""The exceptions within `model`, which have no bearing on what is stored, or on how it acts."""
_NAMING_CODE = ("env", "algo", "wrappers", "model.encoder")


def refuse_another_run(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Raise `UsageError` if `new`, which may be partial, describes a different experiment."""
    fixed = [key for key in _FIXED if key in new]
    changes = [*differences({k: old[k] for k in fixed}, {k: new[k] for k in fixed})]
    if "policies" in new:
        changes += differences(_policies_models(old), _policies_models(new))
    for name, before, after in changes:
        if name.endswith(OF_LEARNING_ONLY) or (
            name in _NAMING_CODE and _is_same_code(before, after)
        ):
            continue
        raise UsageError(
            f"{folder} holds a run with {name}={before}, so it can't go on with {name}={after}. "
            f"Leave {name} as it was, or choose another --dir."
        )


def is_same_env(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Say whether two sets of settings describe envs that give the same rewards."""
    is_same_code = old["env"] == new["env"] or _is_same_code(old["env"], new["env"])
    return is_same_code and are_equal(_reward_settings(old), _reward_settings(new))


def carry_over(
    path: Path, checkpoint: Checkpoint, settings: Mapping[str, Any], replay: ReplaySettings
) -> Checkpoint:
    """Return the checkpoint at `path`, less whatever no longer holds under `settings`.

    Another `env_config` may be just another port, or may pay other rewards. Old returns are
    dropped, as new ones soon come. Old replay rows are costly, so the user must say in
    `replay.keep`.
    """
    old = checkpoint.settings
    is_same = is_same_env(old, settings)
    if is_same and old["raw_returns"] == settings["raw_returns"]:
        if _is_same_eval_env(old["eval"], settings["eval"]):
            return checkpoint
        recent = {k: v for k, v in checkpoint.metrics["recent"].items() if not k.startswith(EVAL)}
        return replace(checkpoint, metrics=checkpoint.metrics | {"recent": recent})

    replay_folder = checkpoints.run_of(path) / checkpoints.REPLAY
    has_rows = checkpoint.replay and archive.own_files(replay_folder)
    if not is_same and has_rows and replay.save and replay.keep is None:
        raise UsageError(
            "env_config, reset_options or faults.crash_reward has changed, and the saved replay "
            "has the old env's rewards. "
            "If those still hold, as with a new port, add --set replay.keep=true. "
            "To refill the buffer from the new env, add --set replay.keep=false."
        )
    return replace(
        checkpoint,
        metrics=checkpoint.metrics | {"recent": {}, "confirmed_return": None},
        replay=checkpoint.replay if is_same or replay.keep else None,
        env_changes=checkpoint.env_changes + 1,
    )


def _policies_models(settings: Mapping[str, Any]) -> dict[str, Any]:
    policies = settings.get("policies") or {}
    return {
        f"policies.{name}.model": own["model"] for name, own in policies.items() if own.get("model")
    }


def _is_same_eval_env(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return all(are_equal(old.get(key), new[key]) for key in ("env", "env_config"))


def _reward_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings, besides `env`, that may change what an env pays."""
    return {
        "env_config": settings.get("env_config") or {},
        "reset_options": settings.get("reset_options"),
        "crash_reward": (settings.get("faults") or {}).get("crash_reward"),
    }


def _is_same_code(before: Any, after: Any) -> bool:
    """Say whether two stored names, or lists of them, may stand for the same code.

    Code may move between files, and a function may be given again under any name.
    """
    if isinstance(before, dict) and isinstance(after, dict):  # A wrapper with its arguments.
        return list(before.values()) == list(after.values()) and _is_same_code(*before, *after)
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_is_same_code, before, after))
    if not (isinstance(before, str) and isinstance(after, str)):
        return False
    if is_unnamed(before) and is_unnamed(after):
        return True
    return _bare_name(before) == _bare_name(after)


def _bare_name(name: str) -> str:
    """Return the name of a class or a function, without its module or its mark as unnamed."""
    return name.removeprefix("<unnamed ").removesuffix(">").rpartition(":")[2]
