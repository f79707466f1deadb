"""Time a deployed 64-64 policy: `python benchmarks/deployment.py [predict | serve | watch]`."""

import asyncio
import heapq
import random
import re
import selectors
import socket
import subprocess
import sys
import tempfile
from statistics import median
from time import perf_counter

import gymnasium
import msgpack
import numpy as np
import psutil

import asyncrl

ROUNDS = 9
CALLS = 2000  # In each round.
CLIENTS = 500
RATE = 10  # Requests a second, from each client.
SECONDS = 20


def spread(values):
    """Format the median of `values`, and their range."""
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def microseconds(call, observations):
    """Return the mean time that `call` takes for one of `observations`."""
    began = perf_counter()
    for observation in observations:
        call(observation)
    return (perf_counter() - began) / len(observations) * 1e6


def predict(run):
    """Time one greedy action in each kind of deployment, and in Stable-Baselines3, by rounds."""
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    theirs = PPO("MlpPolicy", "CartPole-v1", device="cpu")
    observations = np.random.default_rng(0).normal(0, 0.1, (CALLS, 4)).astype(np.float32)

    async def awaited():
        async with asyncrl.open_deployment(run) as agent:
            began = perf_counter()
            for observation in observations:
                await agent.act(observation, 1.0)
            return (perf_counter() - began) / CALLS * 1e6

    def blocking(**settings):
        with asyncrl.open_blocking_deployment(run, **settings) as agent:
            return microseconds(lambda observation: agent.act(observation, 1.0), observations)

    cases = {
        "Stable-Baselines3": lambda: microseconds(
            lambda x: theirs.predict(x, deterministic=True), observations
        ),
        "blocking": blocking,
        "async": lambda: asyncio.run(awaited()),
        "blocking, with a wrapper": lambda: blocking(wrappers=["RecordEpisodeStatistics"]),
        "blocking, with one that needs a thread": lambda: blocking(wrappers=[Emitting]),
    }
    rounds = [{name: time() for name, time in cases.items()} for _ in range(ROUNDS)]
    for name in cases:
        ratios = [own[name] / own["Stable-Baselines3"] for own in rounds]
        print(f"{name}: {median(own[name] for own in rounds):.0f} µs, ratio {spread(ratios)}")


def serve(run):
    """Measure the latency and the CPU use of `asyncrl serve` under a steady load."""
    command = [sys.executable, "-m", "asyncrl", "serve", run, "--listen", "127.0.0.1:0"]
    command += ["--set", "token=false"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)$", server.stdout.readline())[1])
            process = psutil.Process(server.pid)
            process.cpu_percent()  # The next call measures from here.
            for _ in range(3):
                delays = np.array(load(port)) * 1e3
                p50, p99 = np.percentile(delays, [50, 99])
                print(
                    f"{len(delays) / SECONDS:,.0f} requests/s: p50 {p50:.1f} ms, p99 {p99:.1f} ms, "
                    f"most {delays.max():.0f} ms; server CPU {process.cpu_percent():.0f}%"
                )
        finally:
            server.terminate()


def load(port):
    """Have each client ask on a schedule of its own, and return the delays of all the answers.

    A delay counts from when its request was due, however late that was sent.
    """
    request = msgpack.packb({"observation": [0.01, -0.2, 0.03, 0.4], "reward": 1.0})
    clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(CLIENTS)]
    selector = selectors.DefaultSelector()
    due = {}  # When each request that awaits its answer was due, by client.
    delays = []
    for number, client in enumerate(clients):
        assert msgpack.unpackb(client.recv(4096))["protocol"] == 1
        selector.register(client, selectors.EVENT_READ, number)
    began = perf_counter()
    schedule = sorted((began + random.random() / RATE, number) for number in range(CLIENTS))
    while schedule or due:
        while schedule and schedule[0][0] <= perf_counter():
            when, number = heapq.heappop(schedule)
            due[number] = when
            clients[number].send(request)
        for key, _ in selector.select(schedule[0][0] - perf_counter() if schedule else None):
            assert "action" in msgpack.unpackb(key.fileobj.recv(4096))
            was_due = due.pop(key.data)
            delays.append(perf_counter() - was_due)
            next_due = was_due + 1 / RATE
            if next_due < began + SECONDS:
                heapq.heappush(schedule, (next_due, key.data))
    for client in clients:
        client.close()
    return delays


class Emitting(gymnasium.Wrapper):
    """Emits an event at each step. A deployment needs a thread for its `step`."""

    def step(self, action):
        asyncrl.emit(self, "push", action)
        return self.env.step(action)


def watch(run):
    """Time a CartPole step with and without events and statistics, in alternating rounds."""
    switches = dict.fromkeys(("observations", "actions", "rewards"), True)
    envs = {
        "plain": gymnasium.Wrapper(gymnasium.make("CartPole-v1")),
        "an event that nothing watches": Emitting(gymnasium.make("CartPole-v1")),
        "one statistic": asyncrl.watch(
            Emitting(gymnasium.make("CartPole-v1")), statistics={"push": "mean"}
        ),
        "three switches": asyncrl.watch(
            gymnasium.Wrapper(gymnasium.make("CartPole-v1")), monitor=switches
        ),
    }

    def time(env):
        def step(action):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

        env.reset(seed=0)
        return microseconds(step, [0, 1] * CALLS)

    rounds = [{name: time(env) for name, env in envs.items()} for _ in range(ROUNDS)]
    for name in envs:
        ratios = [own[name] / own["plain"] for own in rounds]
        print(f"{name}: {median(own[name] for own in rounds):.1f} µs, ratio {spread(ratios)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(asyncrl.train(env="CartPole-v1", dir=folder, stop={"iterations": 5}))
        for part in sys.argv[1:] or ["predict", "serve", "watch"]:
            {"predict": predict, "serve": serve, "watch": watch}[part](folder)
