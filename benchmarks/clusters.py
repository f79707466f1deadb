"""Measure a run across hosts: python benchmarks/clusters.py [scale|crowd|costs]...

The hosts are network namespaces, so this needs root. See docs/performance.md for each benchmark.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import lz4.block
import numpy as np
import psutil
from processes import footprint

from asyncrl.wire import encode

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.cluster.network import open_network, why_not
from tests.runs import read_lines
from tests.waiting import wait_until

HERE = Path(__file__).parent
MANY_GUESTS = """
import sys, anyio, asyncrl
async def main():
    async with anyio.create_task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(lambda: asyncrl.join(sys.argv[1], workers=0, envs=50))
anyio.run(main, backend_options={"use_uvloop": True})
"""


class Cluster:
    """A head that trains on one host of `network`, and the guests that join it from others."""

    def __init__(self, network, folder: Path, settings: dict):
        self.network = network
        self.folder = folder
        host = network.add_host()
        settings = {"envs": 0, "stop": {}, "every.log": 0.25, "learner.threads": 1} | settings
        flags = "--dir", folder, "--listen", f"{host.ip}:0", "--config", json.dumps(settings)
        self.quiet = {"cwd": HERE, "stdout": subprocess.DEVNULL}
        self.head = psutil.Process(host.python("-m", "asyncrl", "train", *flags, **self.quiet).pid)
        wait_until((folder / "address").exists)
        self.address = (folder / "address").read_text().strip()
        self.env = {"ASYNCRL_TOKEN": (folder / "token").read_text()}

    def add_host(self, *python):
        """Run Python with these arguments on a new host, which has the token."""
        self.network.add_host(far=True).python(
            *python, env=self.env, stderr=subprocess.DEVNULL, **self.quiet
        )

    def join(self, hosts: int, workers: int, envs: int):
        """Start a guest on each of `hosts` new hosts, and wait until all have joined."""
        for _ in range(hosts):
            sizes = "--workers", workers, "--envs", envs
            self.add_host("-m", "asyncrl", "join", self.address, *sizes)
        wait_until(lambda: self.row().get("guests") == hosts, 120)

    def row(self) -> dict:
        """Return the newest row of metrics, which is empty if there is none yet."""
        rows = read_lines(self.folder / "metrics.jsonl")
        return rows[-1] if rows else {}

    def cpu_seconds(self) -> float:
        times = self.head.cpu_times()
        return times.user + times.system

    def measure(self, seconds: float) -> dict:
        """Return how much each counter, and the head's CPU time, grow in a second."""

        def read() -> dict:
            last = self.row()["seconds"]
            wait_until(lambda: self.row()["seconds"] > last)
            return self.row() | {"cpu": self.cpu_seconds()}

        time.sleep(3)
        first = read()
        time.sleep(seconds)
        last = read()
        names = "env_steps", "trained_steps", "stale_steps", "cpu"
        return {n: (last[n] - first[n]) / (last["seconds"] - first["seconds"]) for n in names}


@contextmanager
def open_cluster(settings: dict, round_trip: float = 0.0):
    with TemporaryDirectory() as folder, open_network(round_trip) as network:
        cluster = Cluster(network, Path(folder, "run"), settings)
        yield cluster
        cluster.head.kill()  # Or it would report the loss of each guest.


def spread(values, digits=2) -> str:
    """Format the median of `values`, with their range."""
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def scale(options):
    """Compare the steps a second of one host, of eight, and of eight that are 50 ms away."""

    def rate(settings: dict, hosts: int, round_trip: float = 0.0) -> float:
        with open_cluster({"env": "distant:Sleepy"} | settings, round_trip) as cluster:
            cluster.join(hosts, workers=options.workers, envs=options.workers)
            rates = cluster.measure(options.seconds)
            return rates["env_steps"] - rates["stale_steps"]

    for name, settings in {
        "ppo": {},
        "ppo, central inference": {"inference.place": "main"},
        "dqn": {"algo": "dqn", "learn.train_ratio": 4},
    }.items():
        cases = (1,), (8,), (8, 0.05)
        rounds = [[rate(settings, *case) for case in cases] for _ in range(options.rounds)]
        one, eight, delayed = np.transpose(rounds)
        print(f"{name}: one host {spread(one, 0)} steps/s; eight over one {spread(eight / one)};")
        print(f"  with 50 ms over without {spread(delayed / eight)}", flush=True)


def crowd(options):
    """Watch the head's CPU, memory and descriptors while it has 200 guests of 50 envs."""
    learn = {"unroll": 8, "epochs": 1, "minibatch": 4096}
    with open_cluster({"env": "distant:Waiting", "learn": learn, "every.log": 2}) as cluster:
        for _ in range(4):
            cluster.add_host("-c", MANY_GUESTS, cluster.address)
        wait_until(lambda: cluster.row().get("guests") == 200, 120)
        for minute in range(1, options.minutes + 1):
            rates = cluster.measure(55)
            row = cluster.row()
            held = footprint(cluster.head.pid)
            print(
                f"minute {minute}: {row['guests']} guests, {row['guest_envs']:,} envs, "
                f"{row['lost_guests']} lost, {rates['env_steps']:,.0f} steps/s, "
                f"head {rates['cpu']:.2f} cores, {held.anonymous:.1f} MiB anonymous, "
                f"{held.descriptors} descriptors",
                flush=True,
            )


def costs(options):
    """Measure the head's CPU time for each message, step and round trip."""
    import ale_py  # noqa: F401
    import gymnasium
    from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

    def head_seconds(screens, envs: int, unroll: int, **more) -> float:
        """Return the head's CPU time for each env step."""
        with TemporaryDirectory() as folder:
            file = Path(folder, "screens.npy")
            np.save(file, screens)
            settings = {
                "env": "distant:Screens",
                "env_config.file": str(file),
                "algo": "distant:Idle",
                "learn": {"unroll": unroll, "train_ratio": 1e-3, "iteration_steps": 1 << 30},
                "replay": {"capacity": 20_000, "save": False},
                "inference.place": "worker",
                "cluster.slow_link": None,
            }
            with open_cluster(settings | more) as cluster:
                cluster.join(1, workers=1, envs=envs)
                rates = cluster.measure(options.seconds / 3)
                return rates["cpu"] / rates["env_steps"]

    pong = AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    pong = FrameStackObservation(pong, 4)
    pong.reset(seed=0)
    pixels = np.array([pong.step(pong.action_space.sample())[0] for _ in range(500)])
    small = np.zeros((1, 16), np.uint8)
    central = {"inference.place": "main"}
    for name, screens, envs, unroll, more in (
        ("a message of one unroll", small, 1, 1, {}),
        ("a step, in messages of 32 unrolls of 64", small, 32, 64, {}),
        ("a round trip to central inference", small, 1, 512, central),
        ("a step of Pong's pixels", pixels, 8, 32, {}),
        ("the same, compressed", pixels, 8, 32, {"cluster.compress": True}),
    ):
        times = [head_seconds(screens, envs, unroll, **more) * 1e6 for _ in range(options.rounds)]
        print(f"{name}: {spread(times)} us of the head's CPU", flush=True)
    sent = encode(pixels[:33])
    print(f"Pong's pixels shrink {len(sent) / len(lz4.block.compress(sent)):.0f} times")


if __name__ == "__main__":
    benchmarks = {"scale": scale, "crowd": crowd, "costs": costs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1, help="of each host, for scale")
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--minutes", type=int, default=6)
    options = parser.parse_args()
    reason = why_not()
    if reason:
        sys.exit(reason)
    for name in options.names or benchmarks:
        benchmarks[name](options)
