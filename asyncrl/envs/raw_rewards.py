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
    raw_totals: Array
    """Where each reward is added, with an entry for each sub-env. Its reader clears it."""


class _SingleMeter(_Meter, gymnasium.RewardWrapper[Any, Any]):
    def reward(self, reward: Any) -> Any:
        self.raw_totals += np.sum(reward)
        return reward


class _VectorMeter(_Meter, gymnasium.vector.VectorRewardWrapper[Any, Any, Any]):
    def rewards(self, rewards: Any) -> Any:
        self.raw_totals += as_array(rewards).reshape(-1)
        return rewards


def insert_meter(env: Any) -> None:
    """Put a meter within the innermost wrapper of `env` that rescales rewards, if there is one."""
    parts = _sub_envs(env)
    if any(isinstance(layer, _RESCALING) for part in parts for layer in layers_of(part)):
        for part in parts:
            insert_meter(part)
        return
    for wrapper in [layer for layer in layers_of(env) if isinstance(layer, _RESCALING)][-1:]:
        inner: Any = wrapper.env
        is_vector = isinstance(inner, gymnasium.vector.VectorEnv)
        meter: Any = _VectorMeter(inner) if is_vector else _SingleMeter(inner)
        meter.raw_totals = np.zeros(inner.num_envs if is_vector else 1)
        wrapper.env = meter


def connect_meter(env: Any, totals: Array) -> bool:
    """Have the meter in `env` add its rewards to `totals`. Return whether there is one."""
    for layer in layers_of(env):
        if isinstance(layer, _Meter):
            layer.raw_totals = totals
            return True
    parts = enumerate(_sub_envs(env))
    return sum(connect_meter(part, totals[at : at + 1]) for at, part in parts) > 0


def _sub_envs(env: Any) -> list[Any]:
    bare = getattr(env, "unwrapped", env)
    return bare.envs if isinstance(bare, gymnasium.vector.SyncVectorEnv) else []
