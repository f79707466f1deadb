"""Train on several seeds: python benchmarks/learning.py [ALGO]... [--seeds N]

Exits 1 if any seed misses its goal.
"""

import argparse
import asyncio
import math
import sys
import tempfile

import asyncrl

# The return to reach in training, within how many steps, and the least mean in evaluation.
GOALS = {
    ("ppo", "CartPole-v1"): (475, 500_000, 450),
    **{
        (algo, "CartPole-v1"): (450, 1_000_000, -math.inf)
        for algo in ("appo", "impala", "a3c", "es", "ars")
    },
    ("dqn", "CartPole-v1"): (450, 150_000, -math.inf),
    ("td3", "Pendulum-v1"): (-200, 25_000, -math.inf),
    ("ddpg", "Pendulum-v1"): (-200, 25_000, -math.inf),
}
ALGORITHMS = list(dict.fromkeys(algo for algo, _ in GOALS))


async def learns(algo: str, env: str, seed: int) -> bool:
    goal, budget, least = GOALS[algo, env]
    with tempfile.TemporaryDirectory() as folder:
        stop = {"return": goal, "steps": budget}
        result = await asyncrl.train(env=env, algo=algo, seed=seed, stop=stop, dir=folder)
        score = (await asyncrl.evaluate(result.checkpoint, episodes=20)).mean_return
    row, passed = result.metrics, result.reason == "return" and score >= least
    print(
        f"{algo} {env} seed {seed}: return {row['episode_return']:.1f} at {row['env_steps']:,} "
        f"steps and {row['seconds']:.1f} s; evaluation {score:.1f}{'' if passed else '; MISSED'}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=ALGORITHMS)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for name in set(options.algorithms) - set(ALGORITHMS):
        parser.error(f"no goal for '{name}'; choose from {', '.join(ALGORITHMS)}")
    cases = [case for case in GOALS if case[0] in options.algorithms]
    runs = [asyncio.run(learns(*case, seed)) for case in cases for seed in range(options.seeds)]
    sys.exit(not all(runs))
