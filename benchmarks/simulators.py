"""Measure training from simulators that call in: python benchmarks/simulators.py PART...

See docs/performance.md for what each part does.
"""

import argparse
import asyncio
import heapq
import multiprocessing
import random
import selectors
import socket
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import gymnasium
import msgpack
import numpy as np
from without_presets import plain

import asyncrl
from asyncrl.wire.addresses import Address

CLIENTS, RATE, SECONDS = 200, 50, 60
KILL_EVERY = 10
SEEDS = range(5)
SPAWN = multiprocessing.get_context("spawn")


class Client:
    """A point on a line, which is paid for staying near 0. It costs next to nothing to step."""

    def __init__(self, folder: Path, selector: selectors.BaseSelector, number: int) -> None:
        self.socket = socket.create_connection(Address.parse((folder / "address").read_text()))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.send(msgpack.packb({"token": (folder / "token").read_text()}))
        self.replies = msgpack.Unpacker()
        self.is_greeted = self.is_introduced = False
        self.due = None  # When the request that awaits its answer was due.
        self.begin()
        selector.register(self.socket, selectors.EVENT_READ, number)

    def begin(self) -> None:
        self.position, self.steps = random.uniform(-1, 1), 0

    def ask(self, due: float) -> None:
        self.due = due
        request = {"observation": [self.position, 0.0, 0.0, 0.0], "reward": -abs(self.position)}
        self.socket.send(msgpack.packb(request | {"truncated": self.steps == 50}))

    def take_reply(self) -> None:
        reply = msgpack.unpackb(self.socket.recv(4096))
        assert "error" not in reply, reply
        if not self.is_greeted:
            self.is_greeted = True
            self.socket.send(msgpack.packb({"real_time": True}))
        elif not self.is_introduced:
            self.is_introduced = True
        elif reply:
            self.position += 0.1 if reply["action"] else -0.1
            self.steps += 1
        else:
            self.begin()


def load(folder: Path, results: multiprocessing.Queue) -> None:
    """Have each client ask on a schedule of its own, and put the delays in `results`.

    A delay counts from when its request was due, however late that was sent. A client that is
    killed resets its connection without a word, and a new one calls in its place.
    """
    selector = selectors.DefaultSelector()
    clients = [Client(folder, selector, number) for number in range(CLIENTS)]
    schedule, delays = [], []
    began = perf_counter()
    kill_at = began + KILL_EVERY
    while (now := perf_counter()) < began + SECONDS:
        if now >= kill_at:
            kill_at += KILL_EVERY
            for number in random.sample(range(CLIENTS), CLIENTS // 10):
                selector.unregister(clients[number].socket)
                clients[number].socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, b"\1" + bytes(7)
                )
                clients[number].socket.close()
                clients[number] = Client(folder, selector, number)
        while schedule and schedule[0][0] <= now:
            due, number, client = heapq.heappop(schedule)
            if client is clients[number]:
                client.ask(due)
        for key, _ in selector.select(schedule[0][0] - now if schedule else 0.01):
            client = clients[key.data]
            client.take_reply()
            if client.due is not None:
                delays.append(perf_counter() - client.due)
                heapq.heappush(schedule, (client.due + 1 / RATE, key.data, client))
            elif client.is_introduced:
                first = perf_counter() + random.random() / RATE
                heapq.heappush(schedule, (first, key.data, client))
    results.put(delays)


async def crowd(root: Path) -> None:
    spaces = {"observation": {"type": "Box", "shape": [4]}, "action": {"type": "Discrete", "n": 2}}
    simulators = {"listen": 0, "spaces": spaces}
    async with asyncrl.open_run(simulators=simulators, seed=0, dir=root / "crowd") as run:
        await anext(run)
        results = SPAWN.Queue()
        process = SPAWN.Process(target=load, args=(run.dir / "simulators", results))
        process.start()
        delays = 1e3 * np.array(await asyncio.to_thread(results.get))
        process.join()
    p50, p99 = np.percentile(delays, [50, 99])
    print(
        f"{len(delays) / SECONDS:,.0f} requests/s: p50 {p50:.1f} ms, p99 {p99:.1f} ms, "
        f"most {delays.max():.0f} ms"
    )
    names = "env_steps", "trained_steps", "stale_steps", "unused_steps", "interrupted_episodes"
    print({name: run.result.metrics[name] for name in (*names, "episode_return")})


def play_cartpole(run: Path, seed: int) -> None:
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with asyncrl.connect(run, **spaces) as client:
        while True:
            observation, _ = env.reset()
            reward, terminated, truncated = None, False, False
            while not (terminated or truncated):
                action = client.act(observation, reward)
                observation, reward, terminated, truncated, _ = env.step(action)
            client.finish(observation, reward, truncated=truncated)


async def one(root: Path) -> None:
    local, called = [], []
    for seed in SEEDS:
        settings = {"seed": seed, "stop": {"return": 475}}
        result = await asyncrl.train(
            **plain("CartPole-v1"), envs=1, **settings, dir=root / f"local-{seed}"
        )
        local.append(result.metrics["env_steps"])
        folder = root / f"called-{seed}"
        process = SPAWN.Process(target=play_cartpole, args=(folder, seed), daemon=True)
        process.start()
        result = await asyncrl.train(simulators={"listen": 0}, **settings, dir=folder)
        process.kill()
        called.append(result.metrics["env_steps"])
    print(f"one local env: {local}\none client: {called}")
    print(f"ratio of the medians: {median(called) / median(local):.2f}")


if __name__ == "__main__":
    parts = {"crowd": crowd, "one": one}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(parts[name](Path(folder)))
