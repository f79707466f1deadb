"""Run one workload on RLlib. Ray calls out unless it is kept from it: let versus.py start this."""

import math
import time

import gymnasium
import numpy as np
import ray
import torch
import workloads
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.tune import register_env
from workloads import SOLVED, WARM_UP_STEPS, WINDOW, make_env, rate

NATURE = {
    "conv_filters": [
        [32, 8, 4, "valid"],
        [64, 4, 2, "valid"],
        [64, 3, 1, "valid"],
        [512, 7, 1, "valid"],
    ],
    "head_fcnet_hiddens": [],  # Each head would get its own. The last filter is the dense layer.
    "vf_share_layers": True,
}
DENSE = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}


def build(config, env: str, seed: int, threads: int):
    def make(_):
        if not env.startswith("ALE/"):
            return make_env(env)
        space = gymnasium.spaces.Box(0, 1, (84, 84, 4))  # Its CNN takes floats, channels last.
        return gymnasium.wrappers.TransformObservation(
            make_env(env), lambda x: np.moveaxis(x, 0, -1) / np.float32(255), space
        )

    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        num_gpus=0,
        resources={"TPU": 0},
    )
    register_env("workload", make)
    algorithm = config.environment("workload").debugging(seed=seed).build_algo()
    torch.set_num_threads(threads)
    return algorithm


def steps(algorithm) -> float:
    return algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]


def throughput(work: workloads.Throughput, seed: int, runners: int, threads: int) -> float:
    config = PPOConfig().rl_module(model_config=NATURE if work.has_pixels else DENSE)
    config.env_runners(
        num_env_runners=runners,
        num_envs_per_env_runner=work.envs // max(runners, 1),
        rollout_fragment_length=work.unroll,
    )
    config.training(
        train_batch_size_per_learner=work.batch,
        minibatch_size=work.minibatch,
        num_epochs=work.epochs,
        lr=3e-4,
        use_kl_loss=False,
    )
    algorithm = build(config, work.env, seed, threads)
    return rate(lambda: steps(algorithm), work.warm_up)


def updates(work: workloads.Updates, seed: int, threads: int) -> float:
    """By default, it makes one update for each fragment."""
    if work.algo == "dqn":
        config = DQNConfig().training(double_q=False, dueling=False)
    else:
        config = SACConfig()
    config.rl_module(model_config={"fcnet_hiddens": [256, 256], "fcnet_activation": "relu"})
    config.env_runners(num_env_runners=0, rollout_fragment_length=work.steps_per_update)
    config.training(
        train_batch_size_per_learner=work.batch,
        num_steps_sampled_before_learning_starts=WARM_UP_STEPS,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 100_000},
    )
    config.reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
    algorithm = build(config, work.env, seed, threads)
    while steps(algorithm) < WARM_UP_STEPS:
        pass
    return rate(lambda: steps(algorithm) / work.steps_per_update, 1)


def solve(seed: int, runners: int, threads: int) -> float:
    """The settings are those of its own tuned example."""
    began, model = time.time(), {"fcnet_hiddens": [32], "fcnet_activation": "linear"}
    config = PPOConfig().rl_module(model_config=model | {"vf_share_layers": True})
    config.training(lr=3e-4, num_epochs=6, vf_loss_coeff=0.01).env_runners(num_env_runners=runners)
    config.reporting(metrics_num_episodes_for_smoothing=WINDOW)
    algorithm = build(config, "CartPole-v1", seed, threads)
    while time.time() < began + workloads.SOLVING_SECONDS:
        if algorithm.train()["env_runners"].get("episode_return_mean", 0) >= SOLVED:
            return time.time()
    return math.inf


if __name__ == "__main__":
    workloads.drive(throughput, updates, solve)
