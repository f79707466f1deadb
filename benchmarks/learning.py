"""Train on several seeds: python benchmarks/learning.py [ALGO]... [--seeds N]

Exits 1 if any seed misses its goal.
"""

import argparse
import asyncio
import sys
import tempfile

import asyncrl

ENV, TARGET, BUDGET = "CartPole-v1", 450, 1_000_000
ALGORITHMS = ["impala", "a3c", "es", "ars"]  # saved_policy.py has the others.


async def learns(algo: str, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        stop = {"return": TARGET, "steps": BUDGET}
        result = await asyncrl.train(env=ENV, algo=algo, seed=seed, stop=stop, dir=folder)
        score = (await asyncrl.evaluate(result.checkpoint, episodes=20)).mean_return
    row, passed = result.metrics, result.reason == "return"
    print(
        f"{algo} seed {seed}: return {row['episode_return']:.1f} at {row['env_steps']:,} "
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
    seeds = range(options.seeds)
    runs = [asyncio.run(learns(algo, seed)) for algo in options.algorithms for seed in seeds]
    sys.exit(not all(runs))
