"""See an env's own rewards beneath the wrappers that normalise or clip them."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from asyncrl.data.trees import Array, as_array
from asyncrl.envs.proxy_wrappers import layers_of

_RESCALING = (
    wrappers.NormalizeReward,
    wrappers.ClipReward,
    wrappers.vector.NormalizeReward,
    wrappers.vector.ClipReward,
)


class _Meter:
    """A wrapper that adds up the rewards that pass through it, and leaves them unchanged."""

    raw_totals: Array
    """Where each reward is added, with an entry for each sub-env. Its reader clears it."""


class _SingleMeter(_Meter, gymnasium.RewardWrapper[Any, Any]):
    def reward(self, reward: Any) -> Any:
        self.raw_totals += np.sum(reward)
        return reward


class _VectorMeter(_Meter, gymnasium.vector.VectorRewardWrapper):
    def rewards(self, rewards: Any) -> Any:
        self.raw_totals += as_array(rewards).reshape(-1)
        return rewards


def insert_meter(env: Any) -> None:
    """Put a meter within the innermost wrapper of `env` that rescales rewards, if there is one."""
    sub_envs = _sub_envs(env)
    if any(isinstance(layer, _RESCALING) for sub_env in sub_envs for layer in layers_of(sub_env)):
        for sub_env in sub_envs:
            insert_meter(sub_env)
        return
    rescalers = [layer for layer in layers_of(env) if isinstance(layer, _RESCALING)]
    if not rescalers:
        return
    innermost = rescalers[-1]
    inner: Any = innermost.env
    is_vector = isinstance(inner, gymnasium.vector.VectorEnv)
    meter: Any = _VectorMeter(inner) if is_vector else _SingleMeter(inner)
    meter.raw_totals = np.zeros(inner.num_envs if is_vector else 1)
    innermost.env = meter


def connect_meter(env: Any, totals: Array) -> bool:
    """Have the meter in `env` add its rewards to `totals`. Return whether there is one."""
    for layer in layers_of(env):
        if isinstance(layer, _Meter):
            layer.raw_totals = totals
            return True
    connected = [
        connect_meter(sub_env, totals[slot : slot + 1])
        for slot, sub_env in enumerate(_sub_envs(env))
    ]
    return any(connected)


def _sub_envs(env: Any) -> list[Any]:
    """Return the sub-envs of a vector env that holds them in this process, or else none."""
    bare = getattr(env, "unwrapped", env)
    return bare.envs if isinstance(bare, gymnasium.vector.SyncVectorEnv) else []
