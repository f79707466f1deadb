"""What these CPUs could do at best: step bare envs, and multiply matrices at their peak rate."""

import multiprocessing
import os
import time
from itertools import pairwise

import gymnasium
import numpy as np
from peers.workloads import THROUGHPUT, UPDATES, make_env

CPUS, _SECONDS = len(os.sched_getaffinity(0)), 1.5


def _dense(*sizes: int) -> list[int]:
    return [inputs * outputs for inputs, outputs in pairwise(sizes)]


# The multiplications that each layer makes for one row: of the policy, and of any separate value.
_LAYERS = {
    "ppo-cartpole": (_dense(4, 64, 64, 2), _dense(4, 64, 64, 1)),
    "ppo-cheetah": (_dense(17, 64, 64, 6), _dense(17, 64, 64, 1)),
    "ppo-lstm": ([4 * 256, 64 * 256, *_dense(68, 64, 64, 2)], [0, *_dense(68, 64, 64, 1)]),
    "ppo-wide": (_dense(4, 128, 3), []),
    "ppo-pong": ([400 * 32 * 256, 81 * 64 * 512, 49 * 64 * 576, *_dense(3136, 512, 7)], []),
}
# How many passes through a 256-256 network an update needs. A gradient is one, or two for weights.
_PASSES = {"dqn": 4, "sac": 16}


def on_all_cpus(function, *arguments) -> float:
    with multiprocessing.get_context("spawn").Pool(CPUS) as pool:
        return sum(pool.starmap(function, [arguments] * CPUS, 1))


def bare_steps(name: str, vector: int = 0) -> float:
    """Return the steps a second of a plain loop, whose actions were drawn beforehand."""
    env = gymnasium.make_vec(name, vector) if vector else make_env(name)
    actions = [env.action_space.sample() for _ in range(100)]
    env.reset()
    steps, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < _SECONDS:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if not vector and (terminated or truncated):
                env.reset()
        steps += len(actions) * max(vector, 1)
    return steps / seconds


def multiplications() -> float:
    """Return how many one thread makes in a second, in the faster of NumPy and torch."""
    import torch
    from threadpoolctl import threadpool_limits

    rates, square = [], np.ones((512, 512), np.float32)
    with threadpool_limits(1):
        torch.set_num_threads(1)
        for matrix in (square, torch.from_numpy(square)):
            count, began = 0, time.perf_counter()
            while (seconds := time.perf_counter() - began) < _SECONDS / 2:
                count += len(matrix @ matrix) ** 3
            rates.append(count / seconds)
    return max(rates)


def ceiling(workload: str) -> float:
    """Return its rate, were nothing done but env steps and float32 matrix products."""
    if updates := UPDATES.get(workload):
        products = _PASSES[updates.algo] * updates.batch * 256 * 256
        stepping = updates.steps_per_update / on_all_cpus(bare_steps, updates.env)
    else:
        work, (policy, value) = THROUGHPUT[workload], _LAYERS[workload]
        forward, firsts = sum(policy) + sum(value), sum(policy[:1] + value[:1])
        products = sum(policy) + work.epochs * (3 * forward - firsts)
        stepping = 1 / on_all_cpus(bare_steps, work.env, work.envs * (workload == "ppo-wide"))
    return 1 / (stepping + products / on_all_cpus(multiplications))
