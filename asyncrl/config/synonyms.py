"""What Stable-Baselines3's arguments are called here, so that an error can say."""

from collections.abc import Collection

_OURS = {
    "activation_fn": ["model.activation"],
    "batch_size": ["learn.minibatch", "learn.batch"],
    "buffer_size": ["replay.capacity"],
    "clip_range": ["learn.clip"],
    "ent_coef": ["learn.entropy", "learn.alpha"],
    "env_kwargs": ["env_config"],
    "gradient_steps": ["learn.train_ratio"],
    "learning_rate": ["learn.lr"],
    "learning_starts": ["learn.warmup"],
    "n_envs": ["envs"],
    "n_epochs": ["learn.epochs"],
    "n_steps": ["learn.unroll"],
    "net_arch": ["model.hidden"],
    "policy_kwargs": ["model"],
    "target_update_interval": ["learn.target_every"],
    "tensorboard_log": ["sinks"],
    "total_timesteps": ["stop.steps"],
    "train_freq": ["learn.train_ratio"],
    "vf_coef": ["learn.value_weight"],
}


def suggest_synonym(name: str, known: Collection[str]) -> str | None:
    """Of two that a name may stand for, offer the one that is `known`."""
    if not (ours := _OURS.get(name.rpartition(".")[2])):
        return None
    return f"Did you mean '{next((own for own in ours if own in known), ours[0])}'?"
