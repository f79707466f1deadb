"""Measure what a run adds to its envs: python benchmarks/overheads.py [acting|subclass|growth]...

See docs/performance.md for what each part does.
"""

import argparse
import logging
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import anyio
from ceilings import CPUS, bare_steps, on_all_cpus

import asyncrl

ROUNDS = 3
CARTPOLE = {
    "env": "CartPole-v1",
    "workers": CPUS,
    "learn": {"unroll": 32, "epochs": 4, "minibatch": 512},
}


async def rows_of(**settings) -> list[dict]:
    with TemporaryDirectory() as folder:
        async with asyncrl.open_run(**settings, every={"log": 0.1}, dir=folder) as run:
            return [row async for row in run]


def rate(rows: list[dict]) -> float:
    steps, seconds = (rows[-1][key] - rows[0][key] for key in ("env_steps", "seconds"))
    return steps / seconds


def steady_rate(**settings) -> float:
    return rate(anyio.run(partial(rows_of, **settings, stop={"seconds": 4}))[5:])


def show(name: str, ratios: list[float]) -> None:
    print(f"{name}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def acting() -> None:
    from asyncrl.algorithms.ppo import PPO

    class Idle(PPO):
        def learn(self, batch):
            yield {"loss": 0.0}

    for env in ("CartPole-v1", "HalfCheetah-v5"):
        for envs in (32, 128):
            settings = {"env": env, "algo": Idle, "workers": CPUS, "envs": envs * CPUS}
            shares = [
                steady_rate(**settings, **{"learn.unroll": 32}) / on_all_cpus(bare_steps, env)
                for _ in range(ROUNDS)
            ]
            show(f"{env}, {envs} envs a worker, as a share of bare loops", shares)


def subclass() -> None:
    from asyncrl.algorithms.ppo import PPO

    class Overrides(PPO):
        def loss(self, rows):
            loss, metrics = super().loss(rows)
            return 0.5 * loss, metrics

    run = partial(steady_rate, **CARTPOLE, envs=64)
    ratios = [[], [], []]
    for _ in range(ROUNDS):
        built_in = run()
        ratios[0].append(run(algo=Overrides) / built_in)
        ratios[1].append(run(algo=Overrides, learner={"trace": False}) / built_in)
        ratios[2].append(run(learner={"engine": "torch"}) / built_in)
    for name, own in zip(("an overridden loss", "untraced", "plain torch"), ratios, strict=True):
        show(f"PPO, {name}, as a share of the built-in one", own)


def growth() -> None:
    few, many = (partial(steady_rate, **CARTPOLE, envs=envs) for envs in (64, 640))
    show("cost of a step, ten times the envs", [few() / many() for _ in range(ROUNDS)])
    ratios = []
    for _ in range(ROUNDS):
        rows = anyio.run(partial(rows_of, **CARTPOLE, envs=64, stop={"steps": 600_000}))
        early, late = (
            [r for r in rows if n <= r["env_steps"] <= n + 60_000] for n in (40_000, 540_000)
        )
        ratios.append(rate(early) / rate(late))
    show("cost of a step, ten times the steps", ratios)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (acting, subclass, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    for name in set(chosen) - parts.keys():
        parser.error(f"unknown part '{name}'; choose from {', '.join(parts)}")
    logging.getLogger("asyncrl").setLevel(logging.ERROR)
    for name in chosen:
        parts[name]()
