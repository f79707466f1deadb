"""Translate a saved model's architecture and hyperparameters into a run's settings."""

import logging
import math
from typing import Any

from asyncrl.algorithms.settings import ModelSettings
from asyncrl.importing.networks import Networks, hidden_sizes
from asyncrl.importing.pickles import Call, as_array, items_of
from asyncrl.importing.saved_model import SavedModel
from asyncrl.importing.vec_normalize import Normalization

log = logging.getLogger("asyncrl")

# As `model.max_bound`, this makes PPO's actions unscaled, and only clipped, as the model's are.
_UNSCALED = 1e-30
_LEAST_LR = 3e-5  # A schedule usually ends at 0, which would train nothing.
_USUAL_CLIP = 0.2
_USUAL_NOISE = 0.1
_LEAST_WARMUP = 1000  # The file has no replay, so the policy must first fill one.
_LEAST_CAPACITY = 10_000  # Ours must have room for every env's unrolls.


def required_settings(
    model: SavedModel, networks: Networks, normalization: Normalization
) -> dict[str, Any]:
    """Return the settings without which the networks would compute something else."""
    architecture: dict[str, Any] = ModelSettings().model_dump(exclude={"bfloat16"}) | {
        "hidden": hidden_sizes(networks.actor),
        "activation": model.activation,
        "normalize_observations": normalization.observations is not None,
        "mask": False,
    }
    learn: dict[str, Any] = {"normalize_rewards": normalization.return_variance is not None}
    if networks.critics:
        widths = hidden_sizes(networks.critics[0])
        learn["critic_hidden"] = None if widths == architecture["hidden"] else widths
    algorithm = model.algorithm
    if algorithm == "ppo":
        architecture["max_bound"] = _UNSCALED
    elif algorithm == "dqn":
        learn |= {"dueling": False, "batch_norm": False}
    else:
        learn["critics"] = len(networks.critics)
    if algorithm == "td3" and len(networks.critics) == 1 and model.number("policy_delay") == 1:
        algorithm = "ddpg"
    return {"algo": algorithm, "model": architecture, "learn": learn}


def suggested_settings(model: SavedModel) -> dict[str, Any]:
    """Return the settings that go on training as the model was trained. Warn of what can't."""
    learn = {"lr": _learning_rate(model), "gamma": model.number("gamma")}
    # Values in the env's own units may be too large for bfloat16 to tell actions apart.
    settings = {"envs": int(model.number("n_envs")), "model": {"bfloat16": False}}
    if model.algorithm == "ppo":
        return settings | {"learn": learn | _of_ppo(model)}
    translate = {"dqn": _of_dqn, "sac": _of_sac, "td3": _of_td3}[model.algorithm]
    buffer_class = model.attributes.get("replay_buffer_class") or {}
    replay = {
        "capacity": max(int(model.number("buffer_size")), _LEAST_CAPACITY),
        "hindsight": buffer_class.get("__module__") == "stable_baselines3.her.her_replay_buffer",
    }
    return settings | {"learn": learn | _of_replay(model) | translate(model), "replay": replay}


def _of_ppo(model: SavedModel) -> dict[str, Any]:
    for name in ("target_kl", "clip_range_vf"):
        if model.attributes.get(name) is not None:
            log.warning("the model's %s has no equal here, and is left out", name)
    clip = _constant(model, "clip_range")
    if clip is None:
        clip = _USUAL_CLIP
        log.warning("the model's clip_range is a function, so learn.clip is %g", clip)
    return {
        "unroll": int(model.number("n_steps")),
        "minibatch": int(model.number("batch_size")),
        "epochs": int(model.number("n_epochs")),
        "gae_lambda": model.number("gae_lambda"),
        "clip": clip,
        "entropy": model.number("ent_coef"),
        "value_weight": model.number("vf_coef"),
        "max_grad_norm": model.number("max_grad_norm"),
        "normalize_advantages": bool(model.number("normalize_advantage", 1)),
    }


def _of_replay(model: SavedModel) -> dict[str, Any]:
    batch = int(model.number("batch_size"))
    return {
        "batch": batch,
        "train_ratio": batch * _updates_per_step(model),
        "n_step": int(model.number("n_steps", 1)),
        "warmup": max(int(model.number("learning_starts")), _LEAST_WARMUP),
    }


def _of_dqn(model: SavedModel) -> dict[str, Any]:
    interval = model.number("target_update_interval") * _updates_per_step(model)
    # A target that moves `tau` of the way each time is about as old as a copy made that seldom.
    interval /= model.number("tau")
    # It moves only between bursts of updates, however short its interval is.
    interval = max(interval, _updates_per_burst(model), 1)
    return {
        "epsilon": max(model.number("exploration_rate"), model.number("exploration_final_eps")),
        "target_every": round(interval),
        "double": False,
        "huber": 1.0,
        "max_grad_norm": model.number("max_grad_norm"),
    }


def _of_sac(model: SavedModel) -> dict[str, Any]:
    if isinstance(model.attributes["ent_coef"], str):
        log_alpha = model.read_tensors("pytorch_variables.pth")["log_ent_coef"]
        alpha = math.exp(log_alpha.item())
    else:
        alpha = max(model.number("ent_coef"), 1e-8)
        log.warning("the model's ent_coef was fixed. Here it starts at %g, and is learned", alpha)
    return {
        "tau": model.number("tau"),
        "alpha": alpha,
        "target_entropy": model.number("target_entropy"),
    }


def _of_td3(model: SavedModel) -> dict[str, Any]:
    noise = model.value("action_noise")
    if isinstance(noise, Call) and noise.name == "VectorizedActionNoise":
        noise = noise.state["_base_noise"]
    if isinstance(noise, Call) and noise.name == "NormalActionNoise":
        sigma = round(float(as_array(noise.state["_sigma"]).mean()), 6)
    else:
        sigma = _USUAL_NOISE
        log.warning("the model has no NormalActionNoise, so learn.noise is %g", sigma)
    return {
        "tau": model.number("tau"),
        "noise": sigma,
        "policy_delay": int(model.number("policy_delay")),
        "target_noise": model.number("target_policy_noise"),
        "target_noise_clip": model.number("target_noise_clip"),
    }


def _steps_per_burst(model: SavedModel) -> float | None:
    """Return the env steps between two bursts of updates, unless that depends on the episodes."""
    match model.value("train_freq"):
        case Call(arguments=(int(steps), Call(arguments=("step",)))):
            return steps * model.number("n_envs")
    return None


def _updates_per_burst(model: SavedModel) -> float:
    gradient_steps = model.number("gradient_steps")  # -1 is one for each env step.
    return gradient_steps if gradient_steps > 0 else _steps_per_burst(model) or 1.0


def _updates_per_step(model: SavedModel) -> float:
    steps = _steps_per_burst(model)
    return _updates_per_burst(model) / steps if steps else 1.0


def _learning_rate(model: SavedModel) -> float:
    """Return the model's rate if it is constant, and otherwise where its schedule had got to."""
    rate = _constant(model, "learning_rate")
    if rate is not None:
        return rate
    rate = _LEAST_LR
    member = "policy.optimizer.pth" if model.algorithm in ("ppo", "dqn") else "actor.optimizer.pth"
    if model.has_member(member):
        group = model.open_member(member).contents["param_groups"][0]
        rate = max(rate, float(as_array(items_of(group)["lr"]).item()))
    log.warning("the model's learning_rate is a schedule, so learn.lr is %g", rate)
    return rate


def _constant(model: SavedModel, name: str) -> float | None:
    """Return an attribute that may be a schedule, if it is a constant one."""
    value = model.value(name)
    if isinstance(value, Call) and value.name == "FloatSchedule":
        value = value.state["value_schedule"]
    if isinstance(value, Call) and value.name == "ConstantSchedule":
        value = value.state["val"]
    if isinstance(value, int | float) or (isinstance(value, Call) and value.name == "scalar"):
        return float(as_array(value).item())
    return None
