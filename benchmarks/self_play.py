"""Measure self-play and learning with many agents: python benchmarks/self_play.py PART...

See docs/performance.md for what each part does. Runs are kept in --dir, and resumed.
"""

import argparse
import asyncio
from pathlib import Path
from statistics import fmean

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import asyncrl

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = range(3)


class RockPaperScissors(ParallelEnv):
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        lead, self.agents = (actions["a"] - actions["b"] + 1) % 3 - 1, []
        return {"a": 0, "b": 0}, {"a": lead, "b": -lead}, {"a": True, "b": True}, {}, {}


def exploitability(run: Path) -> float:
    """Return what the best reply earns against a policy: from 0 if it is uniform, to 1 if pure."""
    with asyncrl.open_blocking_deployment(run) as agent:
        chances = np.zeros(3)
        for action, chance in agent.candidates(0, k=3):
            chances[action] = chance
    return float((np.roll(chances, 1) - np.roll(chances, -1)).max())


async def circle(root: Path, seeds=SEEDS) -> None:
    for pool in (0, 20):
        found = []
        for seed in seeds:
            result = await asyncrl.train(
                env=RockPaperScissors,
                self_play={"pool": pool, "every": 2000},
                envs=64,
                learn={"unroll": 16, "entropy": 0.05},
                seed=seed,
                workers=0,
                dir=root / f"circle-{pool}-{seed}",
                stop={"steps": 150_000},
            )
            found.append(exploitability(result.dir))
        print(f"pool {pool}: exploitability {fmean(found):.2f}", np.round(found, 2), flush=True)


async def connect_four(root: Path, name: str = "pool", **settings) -> None:
    config = EXAMPLES / "connect_four.yaml"
    result = await asyncrl.train(
        config=config, seed=0, dir=root / f"connect-four-{name}", **settings
    )
    for search in ("Depth2", "Depth4"):
        opponent = f"{config.with_suffix('.py')}:{search}"
        scores = await asyncrl.evaluate(result.dir, against=opponent, episodes=200, envs=20)
        games = f"wins {scores.wins}, draws {scores.draws}, losses {scores.losses}"
        print(f"{name}, after {result.metrics['env_steps']:,} steps, {search}: {games}", flush=True)


async def connect_four_alone(root: Path) -> None:
    await connect_four(root, "alone", self_play={"pool": 0})


async def spread(root: Path, seeds=SEEDS) -> None:
    """Each run plays 100 episodes of `simple_spread`."""
    cases = {
        "dqn": {"algo": "dqn", "stop.steps": 40_000},
        "sac": {"algo": "sac", "stop.steps": 10_000, "env_config.continuous_actions": True},
        "ppo": {"stop.steps": 100_000},
        "ppo-state": {"stop.steps": 100_000, "model.critic_state": True},
    }
    for name, settings in cases.items():
        returns = []
        for seed in seeds:
            folder = root / f"spread-{name}-{seed}"
            await asyncrl.train(env="mpe2.simple_spread_v4", seed=seed, dir=folder, **settings)
            returns.append((await asyncrl.evaluate(folder, episodes=100, seed=100)).mean_return)
        print(f"{name}: played {fmean(returns):.1f}", np.round(returns, 1), flush=True)


async def spread_at_random(root: Path) -> None:
    for is_continuous in (False, True):
        config = {"continuous_actions": is_continuous}
        async with asyncrl.open_sampler(
            env="mpe2.simple_spread_v4", env_config=config, seed=100
        ) as sampler:
            episodes = await sampler.sample(episodes=400)
        print(f"random, {config}: played {fmean(sum(each.rewards) for each in episodes):.1f}")


if __name__ == "__main__":
    every = circle, connect_four, connect_four_alone, spread, spread_at_random
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--dir", type=Path, default=Path("runs/self-play"))
    options = parser.parse_args()
    for name in options.parts:
        asyncio.run(parts[name](options.dir.absolute()))
