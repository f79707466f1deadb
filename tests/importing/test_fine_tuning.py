"""A model that Stable-Baselines3 has trained still plays well after further training here."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import asyncrl
from asyncrl.storage import checkpoints
from tests.importing.models import imported

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


class Aim(gymnasium.Env):
    """Act 2 for an observation of `centre - 1`, and 6 for `centre + 1`. Chance loses about 20."""

    def __init__(self, discrete=False, centre=0.0):
        self.centre = centre
        self.observation_space = spaces.Box(centre - 1, centre + 1, (1,))
        self.action_space = spaces.Discrete(8) if discrete else spaces.Box(0, 8, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return np.float32([self.centre + self.side]), {}

    def step(self, action):
        miss = abs(np.ravel(action)[0] - (4 + 2 * self.side))
        return np.float32([self.centre + self.side]), -8 * float(miss), True, False, {}


def worst_miss(run, centre):
    policy = asyncrl.load_policy(run)
    actions = [policy.predict(np.float32([centre + side]))[0] for side in (-1, 1)]
    return np.abs(np.ravel(actions) - [2, 6]).max()


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "SAC", "TD3"])
async def test_a_trained_model_stays_good(algorithm, tmp_path):
    torch.set_num_threads(1)
    config = {"discrete": algorithm in ("PPO", "DQN"), "centre": 500.0 * (algorithm == "PPO")}
    env = make_vec_env(Aim, 8, env_kwargs=config, seed=0)
    usual = {
        "learning_rate": 0.01,
        "batch_size": 64,
        "policy_kwargs": {"net_arch": [32]},
        "seed": 0,
    }
    if algorithm == "PPO":
        env = VecNormalize(env)
        model = sb3.PPO("MlpPolicy", env, n_steps=16, n_epochs=4, **usual).learn(1500)
        env.save(tmp_path / "statistics.pkl")
        settings = {"vec_normalize": tmp_path / "statistics.pkl"}
    else:
        model = getattr(sb3, algorithm)(
            "MlpPolicy", env, learning_starts=1000, train_freq=1, buffer_size=5000, **usual
        ).learn(3400)
        settings = {"learn": {"warmup": 400}}
    run = await imported(model, tmp_path, env=Aim, env_config=config, **settings)
    before = checkpoints.find(run).snapshot.weights
    assert worst_miss(run, config["centre"]) < 0.7

    if algorithm != "PPO":  # The warm-up is played by the model, and not at random.
        result = await asyncrl.train(dir=run, stop={"steps": 200}, window=100)
        assert result.metrics["updates"] == 0 and result.metrics["episode_return"] > -8
    result = await asyncrl.train(dir=run, stop={"steps": 2000}, window=100, learn={"lr": 1e-3})
    assert result.metrics["updates"] > 50 and result.metrics["episode_return"] > -8
    assert worst_miss(run, config["centre"]) < 0.7
    after = checkpoints.find(run).snapshot.weights
    assert not np.array_equal(before["layer0.weight"], after["layer0.weight"])
