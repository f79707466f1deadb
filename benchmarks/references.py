"""Train to the published scores: python benchmarks/references.py [ALGO:ENV]... [--plot FILE]

Each case has the default settings, three seeds, and its reference's budget of steps. Runs are kept
in --dir, and a finished one is not trained again. With --no-presets, the envs lose their ids.
Exits 1 if any case falls short.
"""

import argparse
import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from without_presets import plain

import asyncrl

SEEDS, EPISODES, TOLERANCE = range(3), 30, 0.1


@dataclass(frozen=True)
class Case:
    """RL Baselines3 Zoo's scores are of greedy episodes, and CleanRL's of those in training."""

    algo: str
    env: str
    reference: float
    steps: int
    is_greedy: bool = True

    def __str__(self) -> str:
        return f"{self.algo}:{self.env}"

    def folder(self, root: Path, seed: int) -> Path:
        return root / f"{self.algo}-{self.env}-{seed}"


CASES = [
    Case("ppo", "Acrobot-v1", -74, 1_000_000),
    Case("ppo", "LunarLander-v3", 242, 1_000_000),
    Case("ppo", "Pendulum-v1", -172, 100_000),
    Case("ppo", "Hopper-v5", 2383, 1_000_000, is_greedy=False),
    Case("ppo", "HalfCheetah-v5", 1443, 1_000_000, is_greedy=False),
    Case("dqn", "Acrobot-v1", -77, 100_000),
    Case("dqn", "LunarLander-v3", 154, 100_000),
    Case("sac", "Pendulum-v1", -157, 20_000),
]


async def reaches(case: Case, root: Path, *, has_presets: bool) -> bool:
    trained, greedy, seconds = [], [], []
    for seed in SEEDS:
        settings = {"env": case.env, "algo": case.algo, "seed": seed, "every.log": 0.25}
        if not has_presets:
            settings |= plain(case.env)
        stop, folder = {"steps": case.steps}, case.folder(root, seed)
        result = await asyncrl.train(**settings, stop=stop, dir=folder)
        trained.append(result.metrics["episode_return"])
        seconds.append(result.metrics["seconds"])
        scores = await asyncrl.evaluate(result.checkpoint, episodes=EPISODES, seed=100 + seed)
        greedy.append(scores.mean_return)
    score = fmean(greedy if case.is_greedy else trained)
    passed = score >= case.reference - TOLERANCE * abs(case.reference)
    print(
        f"{case}: {score:,.0f} against {case.reference:,}{'' if passed else ', MISSED'}; greedy "
        f"{np.round(greedy)}, in training {np.round(trained)}, {fmean(seconds):.0f} s a run",
        flush=True,
    )
    return passed


def plot(cases: list[Case], root: Path, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    lines = -(-len(cases) // 4)
    figure = Figure((13, 2.8 * lines), layout="constrained")
    for case, axes in zip(cases, figure.subplots(lines, 4).flat, strict=False):
        for seed in SEEDS:
            text = (case.folder(root, seed) / "metrics.jsonl").read_text()
            rows = [row for row in map(json.loads, text.splitlines()) if row["episodes"]]
            steps, returns = ([row[key] for row in rows] for key in ("env_steps", "episode_return"))
            axes.plot(steps, returns, lw=1)
        axes.axhline(case.reference, color="black", linestyle="--", lw=1)
        axes.set(title=f"{case.algo.upper()}, {case.env}", xlabel="env steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.savefig(file, dpi=80)


if __name__ == "__main__":
    known = {str(case): case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(known))
    parser.add_argument("--dir", type=Path, default=Path("runs/references"))
    parser.add_argument("--plot", type=Path, help="draw the training returns in this file")
    parser.add_argument("--no-presets", action="store_true")
    options = parser.parse_args()
    for name in set(options.cases) - known.keys():
        parser.error(f"unknown case '{name}'; choose from {', '.join(known)}")
    chosen = [known[name] for name in options.cases]
    has_presets = not options.no_presets
    root = options.dir if has_presets else options.dir / "no-presets"
    passes = [asyncio.run(reaches(case, root, has_presets=has_presets)) for case in chosen]
    if options.plot:
        plot(chosen, root, options.plot)
    sys.exit(not all(passes))
