"""Measure how few steps off-policy learning needs: python benchmarks/few_steps.py PART...

Every run has default settings, with presets off. See docs/algorithms.md and docs/performance.md.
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
from without_presets import minatar, plain

import asyncrl

SEEDS, EPISODES = range(3), 20
PAPER = {"Hopper-v5": 2735, "Walker2d-v5": 2374, "HalfCheetah-v5": 6754}  # XQC, at 50,000 steps.
UNTUNED = ["Ant-v5", "Humanoid-v5"]
BIT_FLIP = f"{Path(__file__).parents[1] / 'examples/goals.py'}:BitFlip"


async def train_and_score(folder: Path, settings: dict) -> dict:
    usual = {"workers": 1, "learner.threads": 1, "replay.save": False}
    result = await asyncrl.train(**usual | settings, dir=folder)
    scores = await asyncrl.evaluate(result.checkpoint, episodes=EPISODES, seed=100, workers=0)
    row = {name: result.metrics.get(name) for name in ("env_steps", "seconds", "success_rate")}
    curve = read_curve(folder)
    returns = curve["return"][curve["episodes"] >= EPISODES]  # The first to end are the shortest.
    row |= {"cpu_seconds": round(curve["cpu_seconds"][-1]), "lowest": min(returns, default=None)}
    return row | {"played": scores.mean_return, "reason": result.reason}


def read_curve(folder: Path) -> dict[str, np.ndarray]:
    """Return a run's training return, with the steps and the seconds of CPU that it had taken."""
    rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    steps, episodes, returns, seconds, percent = (
        np.array([row.get(key) for row in rows], float)
        for key in ("env_steps", "episodes", "episode_return", "seconds", "cpu_percent")
    )
    cpu_seconds = np.nancumsum(np.diff(seconds, prepend=0) * percent / 100)
    return {"steps": steps, "episodes": episodes, "return": returns, "cpu_seconds": cpu_seconds}


def run(folder: Path, settings: dict) -> dict:
    file = folder.with_name(f"{folder.name}.json")
    if not file.exists():
        file.write_text(json.dumps(asyncio.run(train_and_score(folder, settings))))
    return json.loads(file.read_text())


def race(root: Path, cases: dict[str, dict], seeds=SEEDS) -> dict[str, list[dict]]:
    """Train each case on every seed, print what came of it, and return that."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        futures = {name: [] for name in cases}
        for seed in seeds:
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


def mujoco(
    root: Path, algo: str, envs: list[str], steps: int, seeds=SEEDS
) -> dict[str, list[dict]]:
    settings = {"algo": algo, "stop": {"steps": steps}}
    return race(root, {f"{algo}-{env}": plain(env) | settings for env in envs}, seeds)


def xqc(root: Path) -> None:
    results = mujoco(root, "xqc", list(PAPER), 50_000)
    shares = [fmean(row["played"] for row in results[f"xqc-{env}"]) / PAPER[env] for env in PAPER]
    print(f"share of the paper's scores: {fmean(shares):.0%}", np.round(shares, 2))


def sac(root: Path) -> None:
    mujoco(root, "sac", list(PAPER), 50_000, seeds=[0])


def untuned(root: Path) -> None:
    for algo in ("xqc", "sac"):
        mujoco(root, algo, UNTUNED, 100_000, seeds=[0])


def plot(root: Path) -> None:
    """Draw in few_steps.png whichever runs of `xqc`, `sac` and `untuned` there are."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    envs = [env for env in (*PAPER, *UNTUNED) if any(root.glob(f"xqc-{env}-*.json"))]
    figure = Figure((3 + 2.2 * len(envs), 5.4), layout="constrained")
    for env, column in zip(envs, figure.subplots(2, len(envs), sharey="col").T, strict=True):
        for axes, x in zip(column, ("steps", "cpu_seconds"), strict=True):
            for algo, color in (("xqc", "C0"), ("sac", "C1")):
                for number, file in enumerate(sorted(root.glob(f"{algo}-{env}-*.json"))):
                    curve = read_curve(file.with_suffix(""))
                    label = None if number else algo.upper()
                    axes.plot(curve[x], curve["return"], color, lw=1, label=label)
            axes.set_xlabel("env steps" if x == "steps" else "seconds of CPU")
        column[0].set_title(env)
        column[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.axes[0].legend()
    figure.savefig(root / "few_steps.png", dpi=80)


def batch_norm(root: Path) -> None:
    settings = {"algo": "dqn", "window": 100, "stop": {"steps": 60_000}}
    cases = {
        f"{game}-{name}": minatar(game) | settings | {"learn.batch_norm": name == "normalized"}
        for game in ("Breakout", "SpaceInvaders", "Freeway")
        for name in ("usual", "normalized")
    }
    race(root, cases)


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


def offline(root: Path, seeds=SEEDS) -> None:
    rng = np.random.default_rng(0)
    players = [swing_up, *[lambda x: rng.uniform(-2, 2, 1).astype(np.float32)] * 4]
    folder = str(record(root / "mixed", "Pendulum-v1", players, 20))
    cases = {
        "iql": {"algo": "iql", "replay.demonstrations": folder},
        "bc": {"algo": "bc", "learn.dataset": folder},
    }
    race(root, {name: plain("Pendulum-v1") | case for name, case in cases.items()}, seeds)


def fine_tuning(root: Path) -> None:
    """Clone XQC's seed 0, and go on with PPO. Then go on from `offline`'s IQL."""
    cases = {}
    for env in ("Hopper-v5", "Walker2d-v5"):
        mujoco(root, "xqc", [env], 50_000, seeds=[0])
        episodes = root / f"episodes-{env}"
        if not episodes.exists():
            own = {"episodes": EPISODES, "seed": 5, "workers": 0, "record.dir": episodes}
            asyncio.run(asyncrl.evaluate(root / f"xqc-{env}-0", **own))
        clone = plain(env) | {"algo": "bc", "learn.dataset": str(episodes)}
        race(root, {f"clone-{env}": clone}, seeds=[0])
        tuned = plain(env) | {"init.run": str(root / f"clone-{env}-0"), "every.log": 1}
        cases[f"tuned-{env}"] = tuned | {"stop": {"steps": 300_000}}
        unguarded = {"learn.max_kl": None, "learn.freeze_statistics": False}
        cases[f"unguarded-{env}"] = tuned | unguarded | {"stop": {"steps": 50_000}}
    offline(root, seeds=[0])
    online = {"algo": "iql", "learn.online": True, "replay.demonstrations": str(root / "mixed")}
    online |= {"init.run": str(root / "iql-0"), "stop": {"steps": 10_000}, "every.log": 1}
    race(root, cases | {"tuned-iql": plain("Pendulum-v1") | online})


if __name__ == "__main__":
    every = xqc, sac, untuned, plot, batch_norm, bits, parking, memory
    every += demonstrations, offline, fine_tuning
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--dir", type=Path, default=Path("runs/few-steps"))
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        parts[name](options.dir.absolute())
