"""Measure how few steps off-policy learning needs: python benchmarks/few_steps.py PART...

Every run has default settings, with presets off. See docs/performance.md for what each part does.
Two runs go at a time, with a thread each. They are kept in --dir, and none is trained twice.
"""

import argparse
import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np

import asyncrl

SEEDS, EPISODES = range(3), 20
PAPER = {"Hopper-v5": 2735, "Walker2d-v5": 2374, "HalfCheetah-v5": 6754}  # XQC, at 50,000 steps.
BIT_FLIP = f"{Path(__file__).parents[1] / 'examples/goals.py'}:BitFlip"


class Plain(gymnasium.Wrapper):
    """A registered env without its id, and so without presets; `hidden` entries are left out."""

    def __init__(self, name, hidden=()):
        super().__init__(gymnasium.make(name, disable_env_checker=True))
        if hidden:
            space = self.env.observation_space
            low, high = (np.delete(bound, hidden) for bound in (space.low, space.high))
            self.env = gymnasium.wrappers.TransformObservation(
                self.env, lambda x: np.delete(x, hidden), gymnasium.spaces.Box(low, high)
            )


def plain(name: str, **config) -> dict:
    return {"env": f"{Path(__file__)}:Plain", "env_config": {"name": name, **config}}


async def train_and_score(folder: Path, settings: dict) -> dict:
    usual = {"workers": 1, "learner.threads": 1, "replay.save": False}
    result = await asyncrl.train(**usual | settings, dir=folder)
    scores = await asyncrl.evaluate(result.checkpoint, episodes=EPISODES, seed=100, workers=0)
    row = {name: result.metrics.get(name) for name in ("env_steps", "seconds", "success_rate")}
    return row | {"played": scores.mean_return, "reason": result.reason}


def run(folder: Path, settings: dict) -> dict:
    file = folder.with_name(f"{folder.name}.json")
    if not file.exists():
        file.write_text(json.dumps(asyncio.run(train_and_score(folder, settings))))
    return json.loads(file.read_text())


def race(root: Path, cases: dict[str, dict]) -> dict[str, list[dict]]:
    """Train each case on every seed, print what came of it, and return that."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        futures = {name: [] for name in cases}
        for seed in SEEDS:
            for name, settings in cases.items():
                futures[name].append(
                    pool.submit(run, root / f"{name}-{seed}", settings | {"seed": seed})
                )
        results = {}
        for name, own in futures.items():
            rows = results[name] = [future.result() for future in own]
            columns = {key: [row[key] for row in rows] for key in rows[0]}
            print(f"{name}: played {fmean(columns['played']):,.1f};", columns, flush=True)
    return results


def mujoco(root: Path, algo: str, envs: list[str], steps: int) -> dict[str, list[dict]]:
    settings = {"algo": algo, "stop": {"steps": steps}}
    return race(root, {f"{algo}-{env}": plain(env) | settings for env in envs})


def xqc(root: Path) -> None:
    results = mujoco(root, "xqc", list(PAPER), 50_000)
    shares = [fmean(row["played"] for row in results[f"xqc-{env}"]) / PAPER[env] for env in PAPER]
    print(f"share of the paper's scores: {fmean(shares):.0%}", np.round(shares, 2))


def sac(root: Path) -> None:
    mujoco(root, "sac", list(PAPER), 50_000)


def untuned(root: Path) -> None:
    for algo in ("xqc", "sac"):
        mujoco(root, algo, ["Ant-v5", "Humanoid-v5"], 100_000)


def bits(root: Path) -> None:
    settings = {"env": BIT_FLIP, "algo": "dqn", "window": 100}
    settings["stop"] = {"success_rate": 0.95, "steps": 100_000}
    race(root, {"bits-hindsight": settings | {"replay.hindsight": True}, "bits": settings})


def parking(root: Path) -> None:
    settings = plain("highway_env:parking-v0") | {"algo": "xqc", "replay.hindsight": True}
    stop = {"success_rate": 0.9, "steps": 100_000}
    race(root, {"parking": settings | {"window": 100, "stop": stop}})


def memory(root: Path) -> None:
    pendulum = plain("Pendulum-v1", hidden=[2]) | {"algo": "xqc"}
    pendulum["stop"] = {"return": -250, "steps": 100_000}
    cartpole = plain("CartPole-v1", hidden=[1, 3]) | {"algo": "dqn"}
    cartpole["stop"] = {"return": 450, "steps": 300_000}
    cases = {"pendulum-gru": pendulum, "cartpole-gru": cartpole}
    race(root, {name: case | {"model.memory": "gru"} for name, case in cases.items()})


def record(folder: Path, name: str, players: list, episodes: int) -> Path:
    """Record `episodes` of each player, which is a function from an observation to an action."""
    if not folder.exists():
        env = gymnasium.make(name)
        for number, player in enumerate(players):
            spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
            policy = Scripted(player, **spaces)
            own = {"dir": folder}
            asyncio.run(_play(policy, name, own, episodes, seed=number))
    return folder


async def _play(policy, name: str, record: dict, episodes: int, seed: int) -> None:
    settings = {"env": name, "envs": 1, "workers": 0, "seed": seed, "record": record}
    async with asyncrl.open_evaluator(policy, **settings, episodes=episodes) as evaluator:
        scores = await evaluator.evaluate()
    print(f"recorded {episodes} episodes of {scores.mean_return:,.1f}", flush=True)


class Scripted:
    def __init__(self, player, observation_space, action_space):
        self.player = player
        self.observation_space = observation_space
        self.action_space = action_space

    def initial_state(self, count):
        return ()

    def set_weights(self, weights):
        pass

    def act(self, rows, state, explore):
        return asyncrl.data.Decision(np.array([self.player(x) for x in rows.observation]))


def demonstrations(root: Path) -> None:
    """MountainCar pays -1 a step until the flag, which random play almost never reaches."""
    folder = record(root / "pushes", "MountainCar-v0", [lambda x: 2 * int(x[1] >= 0)], 10)
    settings = plain("MountainCar-v0") | {"algo": "dqn", "stop": {"return": -140, "steps": 200_000}}
    race(root, {"car-shown": settings | {"replay.demonstrations": str(folder)}, "car": settings})


def swing_up(x):
    """Pump Pendulum's energy up to that of standing, and then balance."""
    angle, speed = np.arctan2(x[1], x[0]), x[2]
    if abs(angle) < 0.6:
        return np.clip([-10 * angle - 2 * speed], -2, 2).astype(np.float32)
    energy = speed**2 / 2 + 15 * (x[0] - 1)
    return np.clip([-energy * speed], -2, 2).astype(np.float32)


def offline(root: Path) -> None:
    rng = np.random.default_rng(0)
    players = [swing_up, *[lambda x: rng.uniform(-2, 2, 1).astype(np.float32)] * 4]
    folder = str(record(root / "mixed", "Pendulum-v1", players, 20))
    cases = {
        "iql": {"algo": "iql", "replay.demonstrations": folder},
        "bc": {"algo": "bc", "learn.dataset": folder},
    }
    race(root, {name: plain("Pendulum-v1") | case for name, case in cases.items()})


if __name__ == "__main__":
    every = xqc, sac, untuned, bits, parking, memory, demonstrations, offline
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--dir", type=Path, default=Path("runs/few-steps"))
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        parts[name](options.dir.absolute())
