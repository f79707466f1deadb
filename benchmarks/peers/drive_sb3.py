"""Run one workload on Stable-Baselines3. It gets no Monitor or normalising to slow it."""

import math
import time
from functools import partial
from statistics import fmean

import torch
import workloads
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from workloads import SOLVED, WARM_UP_STEPS, WARM_UP_UPDATES, WINDOW, make_env, rate


def throughput(work: workloads.Throughput, seed: int, threads: int, device: str = "cpu") -> float:
    """Its default networks are the workloads'. The one with an LSTM is sb3-contrib's."""
    torch.set_num_threads(threads)
    kind, policy = (SubprocVecEnv, "CnnPolicy") if work.has_pixels else (DummyVecEnv, "MlpPolicy")
    algorithm = PPO
    if work.lstm:
        shared = {"lstm_hidden_size": work.lstm, "shared_lstm": True, "enable_critic_lstm": False}
        algorithm, policy = partial(RecurrentPPO, policy_kwargs=shared), "MlpLstmPolicy"
    model = algorithm(
        policy,
        kind([partial(make_env, work.env)] * work.envs),
        n_steps=work.unroll,
        n_epochs=work.epochs,
        batch_size=work.minibatch,
        seed=seed,
        device=device,
    )
    learn = partial(model.learn, work.batch, reset_num_timesteps=False)
    return rate(lambda: learn().num_timesteps, work.warm_up)


def updates(work: workloads.Updates, seed: int, threads: int, device: str = "cpu") -> float:
    torch.set_num_threads(threads)
    model = {"dqn": DQN, "sac": SAC}[work.algo](
        "MlpPolicy",
        DummyVecEnv([partial(make_env, work.env)]),
        policy_kwargs={"net_arch": [256, 256]},
        batch_size=work.batch,
        train_freq=work.steps_per_update,
        gradient_steps=1,
        learning_starts=WARM_UP_STEPS,
        seed=seed,
        device=device,
    )
    model.learn(WARM_UP_STEPS)
    learn = partial(model.learn, WARM_UP_UPDATES * work.steps_per_update, reset_num_timesteps=False)
    return rate(lambda: learn().num_timesteps / work.steps_per_update, 1)


def solve(seed: int, threads: int) -> float:
    """The settings are the tuned ones of RL Baselines3 Zoo."""
    torch.set_num_threads(threads)
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * max(left, 0),
        clip_range=lambda left: 0.2 * max(left, 0),
        stats_window_size=WINDOW,
        seed=seed,
        device="cpu",
    )

    def is_solved() -> bool:
        episodes = model.ep_info_buffer
        return len(episodes) == WINDOW and fmean(episode["r"] for episode in episodes) >= SOLVED

    model.learn(100_000, callback=lambda *_: not is_solved())
    return time.time() if is_solved() else math.inf


if __name__ == "__main__":
    workloads.drive(throughput, updates, solve)
