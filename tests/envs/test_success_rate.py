"""`success_rate` is the mean of `info["is_success"]` at the ends of episodes."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import asyncrl

pytestmark = pytest.mark.anyio


class EveryFourth(gymnasium.Env):
    """It claims success at each first step, and at the last step of every fourth episode."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def __init__(self, tells_of_failure=True):
        self.episodes, self.tells_of_failure = -1, tells_of_failure

    def reset(self, seed=None, options=None):
        self.episodes += 1
        self.time = 0
        return 0, {"is_success": True}

    def step(self, action):
        self.time += 1
        is_success = self.time == 1 or self.episodes % 4 == 0
        info = {"is_success": np.float32(is_success)} if is_success or self.tells_of_failure else {}
        return self.time, 0, False, self.time == 2, info


def vector(num_envs, mode):
    return SyncVectorEnv([EveryFourth] * num_envs, autoreset_mode=mode)


VECTOR = {"env": vector, "vectorize": "vector_entry_point"}


@pytest.mark.parametrize(
    "settings",
    [
        {"env": EveryFourth},
        {"env": EveryFourth, "env_config.tells_of_failure": False, "vectorize": "threads"},
        VECTOR | {"env_config.mode": "NextStep"},
        VECTOR | {"env_config.mode": "SameStep"},
    ],
)
async def test_only_the_last_step_counts(tmp_path, settings):
    usual = {"envs": 2, "workers": 0, "window": 40, "learn.unroll": 32, "dir": tmp_path}
    result = await asyncrl.train(**usual, **settings, stop={"episodes": 100})
    assert result.metrics["success_rate"] == pytest.approx(0.25, abs=0.03)


class Lucky(EveryFourth):
    """Only env 0 ever succeeds, and it always does. No env tells of a failure."""

    def step(self, action):
        return 0, 0, True, False, {"is_success": True} if asyncrl.env_context().index == 0 else {}


async def test_a_worker_whose_envs_have_never_succeeded_counts_too(tmp_path):
    settings = {"envs": 2, "workers": 2, "window": 10_000, "learn": {"unroll": 16, "max_lag": 0}}
    row = (
        await asyncrl.train(env=Lucky, **settings, dir=tmp_path, stop={"episodes": 3000})
    ).metrics
    assert row["success_rate"] == pytest.approx(0.5, abs=0.15)


async def test_an_env_that_says_nothing_has_no_such_metric(tmp_path):
    result = await asyncrl.train(env="CartPole-v1", workers=0, dir=tmp_path, stop={"episodes": 5})
    assert "success_rate" not in result.metrics
