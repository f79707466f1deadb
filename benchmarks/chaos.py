"""Measure what faults cost: python benchmarks/chaos.py [recovery|learning|kills|soak]...

See docs/performance.md for what each part does.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio
import numpy as np
import psutil
from flaky import FlakyCartPole, RemoteCartPole, kill_worker, kill_workers
from processes import footprint

import asyncrl
from asyncrl.algorithms.ppo import PPO
from asyncrl.storage import checkpoints

TUNED = PPO.presets["CartPole"] | {"env": FlakyCartPole, "stop": {}}
RATE, KILL_INTERVAL = 1e-3, 2.0


@asynccontextmanager
async def open_disturbed(
    *, chaos: bool, workers: int = 1, interval: float = KILL_INTERVAL, **settings
):
    settings = TUNED | {"env_config": {"rate": RATE * chaos}, "workers": workers} | settings
    with TemporaryDirectory() as folder:
        async with (
            asyncrl.open_run(**settings, dir=folder) as run,
            anyio.create_task_group() as tasks,
        ):
            if chaos:
                tasks.start_soon(kill_workers, run, workers, interval)
            yield run
            tasks.cancel_scope.cancel()


class Timed(FlakyCartPole):
    """The first env of each of two workers writes down the time of every step."""

    def __init__(self, folder: str, rate: float):
        super().__init__(rate)
        context = asyncrl.env_context()
        self.worker, self.file = context.worker, None
        if context.index in (0, TUNED["envs"] // 2):
            self.file = Path(folder, str(self.worker)).open("ab", buffering=0)  # noqa: SIM115

    def step(self, action):
        if self.file:
            self.file.write(np.float64([time.monotonic(), os.getpid()]).tobytes())
        return super().step(action)


async def recovery() -> None:
    with TemporaryDirectory() as folder:
        timed = {"env": Timed, "env_config": {"folder": folder, "rate": 0}}
        async with open_disturbed(chaos=False, workers=2, **timed) as run:
            await anext(run)
            kills = []
            for _ in range(30):
                kills.append(kill_worker(run, 1))
                await anyio.sleep(1)
        victim, other = (np.fromfile(Path(folder, n)).reshape(-1, 2) for n in "12")
    delays = victim[1:, 0][np.diff(victim[:, 1]) != 0] - kills
    print(f"from kill -9 to the new worker's first step: {summary(delays, '.3f')} s")
    times, gaps = other[1:, 0], np.diff(other[:, 0])
    for label, shift in (("while it is replaced", 0), ("over as long, half a second later", 0.5)):
        spans = zip(np.add(kills, shift), delays, strict=True)
        longest = [gaps[(times > at) & (times - gaps < at + delay)].max() for at, delay in spans]
        print(f"the other worker's longest gap {label}: {summary(longest, '.3f')} s")


async def learning() -> None:
    """Rates are of steps trained on, so that those lost with a worker count against it."""
    for workers in (1, 2):
        ratios = []
        for seed in range(5):
            rates = []
            for chaos in (False, True):
                settings = {"seed": seed, "stop": {"seconds": 10}, "every.log": 0.05}
                async with open_disturbed(chaos=chaos, workers=workers, **settings) as run:
                    rows = [row async for row in run]
                rates.append(rows[-1]["trained_steps"] / rows[-1]["seconds"])
            ratios.append(rates[1] / rates[0])
            solved = (row["seconds"] for row in rows if (row["episode_return"] or 0) >= 475)
            print(
                f"  seed {seed}: {rates[1]:,.0f} against {rates[0]:,.0f} steps/s, with "
                f"{rows[-1]['env_restarts']} env and {rows[-1]['worker_restarts']} worker "
                f"restarts; solved at {next(solved, None)} s"
            )
        print(f"workers={workers}: share of the undisturbed rate {summary(ratios, '.2f')}")


async def kills() -> None:
    rng, seen, lingering = random.Random(0), Counter(), []
    with TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-m", "asyncrl", "train", "--env", "CartPole-v1", "--dir", name]
        command += ["--set", "every.save=0.001", "--set", "every.log=0.02"]

        def saved() -> int:
            newest = checkpoints.numbered(folder)[-1:]
            return checkpoints.load(newest[0]).metrics["counts"]["iterations"] if newest else 0

        def last_number() -> int:
            return max((int(path.name) for path in checkpoints.numbered(folder)), default=0)

        for _ in range(100):
            before, number, early = saved(), last_number(), rng.random() < 0.15
            with subprocess.Popen(
                [*command, "--stop", "steps=1e9"], stdout=subprocess.DEVNULL
            ) as run:
                while not early and last_number() == number and run.poll() is None:
                    time.sleep(0.01)
                time.sleep(rng.uniform(0, 2 if early else 0.3))
                if run.poll() is not None:
                    sys.exit(f"the folder did not resume: exit status {run.returncode}")
                family = psutil.Process(run.pid).children(recursive=True)
                run.kill()
            began = time.monotonic()
            while family := [process for process in family if is_alive(process)]:
                time.sleep(0.005)
            lingering.append(time.monotonic() - began)
            saving = any((folder / "checkpoints").glob(".*"))
            seen["while starting" if early else "during a save" if saving else "between saves"] += 1
            for path in checkpoints.numbered(folder):
                checkpoints.load(path)  # Which raises if it is damaged.
            if saved() < before:
                sys.exit("progress was lost")
        stop = ["--stop", f"iterations={saved() + 1}"]
        subprocess.run([*command, *stop], stdout=subprocess.DEVNULL, check=True)
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        steps = [json.loads(line)["env_steps"] for line in lines]
    print(f"100 kills, each resumed: {dict(seen)}; one history: {steps == sorted(steps)}")
    print(f"the last process was gone after {summary(lingering, '.2f')} s")


async def soak() -> None:
    """Each line is a period of three minutes. Memory is the median of its undisturbed minute."""
    rng, envs, memories = random.Random(0), TUNED["envs"], []
    with TemporaryDirectory() as scratch:
        switches = np.memmap(path := Path(scratch, "switches"), np.uint8, "w+", shape=envs)
        settings = {"env": RemoteCartPole, "env_config": {"rate": 10 * RATE, "switches": str(path)}}
        settings |= {"every.save": 10}
        async with open_disturbed(chaos=True, workers=2, interval=0.4, **settings) as run:
            for period in range(1, 11):
                samples = []
                for _ in range(12):
                    await anyio.sleep(5)
                    samples.append(tuple(vars(footprint(os.getpid())).values()))
                _, memory, descriptors, processes = np.median(samples, axis=0)
                memories.append(memory)
                some = rng.sample(range(envs), rng.randint(1, envs // 2))
                switches[some] = 1
                switches[some[0]] = 2
                in_part = await outage(run, switches, len(some), 20)
                switches[:] = 1
                await outage(run, switches, envs, 70)
                await anyio.sleep(30)
                row = run.metrics()
                print(
                    f"{3 * period:2} min: {memory:.1f} MiB, {descriptors:.0f} descriptors, "
                    f"{processes:.0f} processes; {in_part:,} steps with {len(some)} envs down; "
                    f"{row['envs_down']} still down; {row['env_restarts']:,} env, "
                    f"{row['worker_restarts']:,} worker and {row['role_restarts']} role restarts; "
                    f"{row['env_steps']:,} steps; faults.jsonl has "
                    f"{(run.dir / 'faults.jsonl').stat().st_size // 1024} KiB"
                )
    print(
        f"from the second period to the last, memory grew by {memories[-1] - memories[1]:.1f} MiB"
    )


async def outage(run: asyncrl.Run, switches: np.memmap, down: int, seconds: float) -> int:
    """Hold `switches` as they are for a while, and clear them. Return the steps trained on."""
    before, most_down = run.metrics()["trained_steps"], 0
    for _ in range(round(seconds)):
        await anyio.sleep(1)
        most_down = max(most_down, run.metrics()["envs_down"])
    if most_down < down:
        raise SystemExit(f"{down} envs were down, but the run showed {most_down}")
    switches[:] = 0
    return run.metrics()["trained_steps"] - before


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def summary(values, style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recovery, learning, kills, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    for name in set(chosen) - parts.keys():
        parser.error(f"unknown part '{name}'; choose from {', '.join(parts)}")
    logging.getLogger("asyncrl").setLevel(logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)
    for name in chosen:
        anyio.run(parts[name])
