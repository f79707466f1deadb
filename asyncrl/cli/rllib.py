"""Translate RLlib's `--config` and `--stop` into settings. See docs/migrating.md."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.settings import ModelSettings
from asyncrl.config.layers import Layer, flatten
from asyncrl.config.schema import Settings
from asyncrl.errors import UsageError

_STOP = {
    "training_iteration": "iterations",
    "timesteps_total": "steps",
    "episode_reward_mean": "return",
}
_RENAMED = {
    "num_workers": "workers",
    "model.fcnet_hiddens": "model.hidden",
    "model.fcnet_activation": "model.activation",
    "model.lstm_cell_size": "model.memory_size",
    "evaluation_config.explore": "eval.explore",
    "lr": "learn.lr",
}
_OFF_POLICY = ("dqn", "ddpg", "td3", "sac")
_EVOLUTION = ("es", "ars")
_ENVS_PER_WORKER = 8


def translate_stop(layer: Layer) -> Layer:
    """Return RLlib's stopping rules as the `stop` section. Unknown keys are taken as metrics."""
    return Layer("--stop", {"stop": {_STOP.get(key, key): x for key, x in layer.values.items()}})


def translate_config(layer: Layer, algo: str, *, trains: bool = True) -> Layer:
    """Return an RLlib config as our settings.

    Our own settings pass through. Any other key with no meaning here is noted, and dropped. Unless
    the command `trains`, keys about the model, learning or the number of envs are dropped too.
    """
    values: dict[str, Any] = {}
    given = layer.nested()
    algo = algo.strip().lower()
    model = given.get("model")
    if isinstance(model, Mapping):
        given = {k: x for k, x in given.items() if k != "model"}
        given |= {f"model.{key}": value for key, value in model.items()}
    known = {*Settings.model_fields, *(f"model.{name}" for name in ModelSettings.model_fields)}
    for key, value in flatten({key: x for key, x in given.items() if key not in known}):
        settings = _translate(key, value, algo, given)
        if settings is None:
            print(f"note: {key} has no meaning for {algo} here, so it is ignored.", file=sys.stderr)
        elif trains or not any(name.startswith(("learn.", "model.", "envs")) for name in settings):
            values |= settings
    if trains:
        workers = _number("num_workers", values.get("workers", 0))
        if workers > 1:
            values.setdefault("envs", workers * (1 if algo in _OFF_POLICY else _ENVS_PER_WORKER))
    return Layer(layer.source, values | {key: x for key, x in given.items() if key in known})


def _translate(key: str, value: Any, algo: str, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the settings for one key of the config `given`, or None if it has no meaning here."""
    if key in _RENAMED:
        return {_RENAMED[key]: value}
    match key:
        case "framework" if value != "torch":
            raise UsageError(
                f"framework can't be {value!r}: asyncrl runs on torch. Set it to torch."
            )
        case "framework":
            return {}
        case "model.use_lstm":
            return {"model.memory": "lstm"} if value else {}
        case "num_gpus":
            return {"device": "cuda" if _number(key, value) else "cpu"}
        case "min_time_s_per_reporting":
            return {"every.log": value} if _number(key, value) else {}
        case "gamma" if algo not in _EVOLUTION:
            return {"learn.gamma": value}
        case "timesteps_per_iteration" if algo in _OFF_POLICY:
            return {"learn.iteration_steps": max(_number(key, value), 1)}
        case "episodes_per_batch" if algo in _EVOLUTION:
            return {"learn.batch": math.ceil(_number(key, value) / 2)}
        case "train_batch_size" if algo in _OFF_POLICY:
            return {"learn.batch": value}
        case "train_batch_size" if algo in ("ppo", "appo", "impala"):
            workers = _number("num_workers", given.get("num_workers", 1))
            size = _number(key, value)
            usual_envs = min(max(workers, 1) * _ENVS_PER_WORKER, size)
            envs = _number("envs", given.get("envs", usual_envs))
            return {"envs": envs, "learn.unroll": math.ceil(size / (envs or 1))}
    return None


def _number(key: str, value: Any) -> float:
    """Return `value`, or raise `UsageError` unless it is a finite number of at least 0."""
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise UsageError(f"{key} can't be {value!r:.80}: give a number of at least 0.")
    return value
