"""Run one workload on Sample Factory, which has PPO alone."""

import math
import time
from collections.abc import Callable
from statistics import fmean

import gymnasium
import numpy as np
import workloads
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner
from workloads import SECONDS, SOLVED, WINDOW

NATURE = {"encoder_conv_architecture": "convnet_atari", "obs_scale": 255, "nonlinearity": "relu"}
DENSE = {"encoder_mlp_layers": "64 64", "nonlinearity": "tanh", "actor_critic_share_weights": False}


def make(name, cfg=None, env_config=None, render_mode=None):
    env = workloads.make_env(name.replace("_", "/"))
    return gymnasium.wrappers.TransformObservation(env, np.asarray) if "ALE" in name else env


def train(env: str, is_done: Callable, **flags) -> None:
    class Watcher(AlgoObserver):
        def on_training_step(self, runner, *_):
            if is_done(runner):
                runner.cfg.train_for_env_steps = 0

    register_env(name := env.replace("/", "_"), make)
    flags |= {"env": name, "device": "cpu", "use_rnn": False, "train_dir": "runs"}
    words = " ".join(f"--{key} {value}" for key, value in flags.items()).split()
    _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
    runner.register_observer(Watcher())
    runner.init()
    runner.run()


def throughput(work: workloads.Throughput, seed: int, workers: int) -> float:
    """With no workers, it is in its serial mode."""
    marks = []

    def is_done(runner) -> bool:
        if (steps := runner.env_steps[0]) >= work.warm_up * work.batch:
            marks.append((steps, time.perf_counter()))
        return bool(marks) and marks[-1][1] >= marks[0][1] + SECONDS

    train(
        work.env,
        is_done,
        seed=seed,
        serial_mode=not workers,
        async_rl=bool(workers),
        num_workers=max(workers, 1),
        num_envs_per_worker=work.envs // max(workers, 1),
        worker_num_splits=2 if workers else 1,
        rollout=work.unroll,
        batch_size=work.minibatch,
        num_batches_per_epoch=work.batch // work.minibatch,
        num_epochs=work.epochs,
        normalize_input=False,
        adaptive_stddev=False,
        **(NATURE if work.has_pixels else DENSE),
    )
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


def solve(seed: int) -> float:
    """The settings are those of its own example for CartPole."""
    times = [math.inf]

    def is_done(runner) -> bool:
        returns = runner.policy_avg_stats.get("reward", [[]])[0]
        if len(returns) == WINDOW and fmean(returns) >= SOLVED:
            times.append(time.time())
        return len(times) > 1

    train(
        "CartPole-v1",
        is_done,
        seed=seed,
        num_workers=2,
        num_envs_per_worker=20,
        policy_workers_per_policy=2,
        batch_size=512,
        reward_scale=0.1,
        stats_avg=WINDOW,
        train_for_seconds=workloads.SOLVING_SECONDS,
    )
    return min(times)


if __name__ == "__main__":
    workloads.drive(throughput, None, solve)
