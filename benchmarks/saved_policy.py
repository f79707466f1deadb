"""Does a saved policy play as its run said? python benchmarks/saved_policy.py RULE [ALGO]...

With the rule `return`, a run has its preset, and its checkpoint should play within 10% of the
target, or within the evaluation's standard error. With `steps` it has no preset, and nine seeds in
ten should play no more than 15% under their last training return. Exits 1 if an algorithm misses.
"""

import argparse
import asyncio
import logging
import math
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from statistics import stdev

import gymnasium

import asyncrl

EPISODES = 50


@dataclass(frozen=True)
class Case:
    env: str
    target: float
    most_steps: int
    """Within which the target is to be met."""
    steps: int
    """The budget of a run that is stopped by steps."""


CASES = {
    "ppo": Case("CartPole-v1", 475, 500_000, 50_000),
    "appo": Case("CartPole-v1", 450, 1_000_000, 150_000),
    "dqn": Case("CartPole-v1", 450, 300_000, 50_000),
    "td3": Case("Pendulum-v1", -200, 50_000, 14_000),
    "ddpg": Case("Pendulum-v1", -200, 50_000, 12_000),
}


async def plays_as_said(rule: str, algo: str, seed: int) -> bool:
    case = CASES[algo]
    if rule == "return":
        env, stop = case.env, {"return": case.target, "steps": case.most_steps}
    else:  # A factory has no preset.
        env, stop = partial(gymnasium.make, case.env), {"steps": case.steps}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"env": env, "algo": algo, "seed": seed, "learner.threads": 1}
        result = await asyncrl.train(**settings, stop=stop, dir=folder)
        scores = await asyncrl.evaluate(folder, env=env, episodes=EPISODES)
        explores = asyncrl.load_policy(folder).explores
    played, trained = scores.mean_return, result.metrics["episode_return"]
    error = stdev(scores.returns) / math.sqrt(EPISODES)
    if rule == "return":
        margin = max(0.1 * abs(case.target), error)
        passed = result.reason == "return" and played >= case.target - margin
    else:
        passed = played >= trained - 0.15 * abs(trained)
    print(
        f"{algo} seed {seed}: trained to {trained:.0f} in {result.metrics['env_steps']:,} steps, "
        f"played {played:.0f} ± {error:.0f} ({(played - trained) / abs(trained):+.0%})"
        f"{', sampling' if explores else ''}{'' if passed else '; MISSED'}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rule", choices=["return", "steps"])
    parser.add_argument("algorithms", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for name in set(options.algorithms) - CASES.keys():
        parser.error(f"no case for '{name}'; choose from {', '.join(CASES)}")
    logging.getLogger("asyncrl").setLevel(logging.ERROR)
    needed = options.seeds if options.rule == "return" else math.ceil(0.9 * options.seeds)
    passes = [
        sum(asyncio.run(plays_as_said(options.rule, algo, seed)) for seed in range(options.seeds))
        for algo in options.algorithms
    ]
    sys.exit(min(passes) < needed)
