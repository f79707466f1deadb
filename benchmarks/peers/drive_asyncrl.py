"""Run one workload on asyncrl. All but the workload's own settings are its defaults."""

import math
import time
from functools import partial

import anyio
import workloads
from workloads import SECONDS, SOLVED, WARM_UP_STEPS, WARM_UP_UPDATES, WINDOW

import asyncrl

WIDE = {"vectorize": "vector_entry_point", "model": {"hidden": [128], "shared": True}}


async def rate(counter: str, warm_up: int, **settings) -> float:
    """Both readings are taken just as the count has moved, so no batch is counted in part."""
    async with asyncrl.open_run(stop={}, **settings) as run:

        async def read(least: float, seconds: float = 0.0) -> tuple[float, float]:
            await anyio.sleep(seconds)
            least = max(least, run.metrics()[counter] + 1)
            while (row := run.metrics())[counter] < least:
                await anyio.sleep(0.01)
            return row[counter], row["seconds"]

        first, last = await read(warm_up), await read(0, SECONDS)
    return (last[0] - first[0]) / (last[1] - first[1])


async def throughput(work: workloads.Throughput, **settings) -> float:
    """Count only steps that were trained on, so that acting ahead earns nothing."""
    learn = {"unroll": work.unroll, "epochs": work.epochs, "minibatch": work.minibatch}
    settings |= {"env": work.env, "envs": work.envs, "learn": learn | {"lr": 3e-4}}
    settings["model.normalize_pictures"] = False  # The peers only divide pixels by 255.
    settings |= WIDE if work is workloads.THROUGHPUT["ppo-wide"] else {}
    settings |= {"model": {"memory": "lstm", "memory_size": work.lstm}} if work.lstm else {}
    return await rate("trained_steps", (work.warm_up - 0.5) * work.batch, **settings)


async def updates(work: workloads.Updates, **settings) -> float:
    """DQN is the plain one, which is all that Stable-Baselines3 has."""
    learn = {"batch": work.batch, "train_ratio": work.batch / work.steps_per_update}
    learn |= {"double": False, "dueling": False} if work.algo == "dqn" else {}
    settings |= {"env": work.env, "algo": work.algo, "envs": 1, "model.hidden": [256, 256]}
    settings["learn"] = learn | {"n_step": 1, "warmup": WARM_UP_STEPS}
    return await rate("updates", WARM_UP_UPDATES, **settings)


async def solve(**settings) -> float:
    stop = {"return": SOLVED, "seconds": workloads.SOLVING_SECONDS}
    result = await asyncrl.train(env="CartPole-v1", stop=stop, window=WINDOW, **settings)
    return time.time() if result.reason == "return" else math.inf


def blocking(function):
    return lambda *work, **settings: anyio.run(partial(function, *work, **settings))


if __name__ == "__main__":
    workloads.drive(*map(blocking, (throughput, updates, solve)))
