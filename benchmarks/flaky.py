"""A CartPole that fails on demand, and a way to kill the workers that hold it."""

import mmap
import os
import random
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import anyio
import gymnasium

import asyncrl


class FlakyCartPole(gymnasium.Wrapper):
    """Each `reset` and `step` raises with probability `rate`."""

    def __init__(self, rate: float = 0.0):
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self.rate = rate

    def reset(self, **arguments):
        self.maybe_fail()
        return self.env.reset(**arguments)

    def step(self, action):
        self.maybe_fail()
        return self.env.step(action)

    def maybe_fail(self):
        if random.random() < self.rate:
            raise ConnectionError("the simulator went away")


class RemoteCartPole(FlakyCartPole):
    """It also fails while its byte in the file `switches` is set: 1 raises, and 2 exits."""

    def __init__(self, rate: float, switches: str):
        super().__init__(rate)
        with Path(switches).open("rb") as file:
            self.switches = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.index = asyncrl.env_context().index
        self.maybe_fail()

    def maybe_fail(self):
        super().maybe_fail()
        if self.switches[self.index] == 2:
            os._exit(1)
        if self.switches[self.index]:
            raise ConnectionRefusedError("the simulator is down")


def kill_worker(run: "asyncrl.Run", number: int) -> float | None:
    """Kill a worker if it is up, and return when."""
    if found := re.search(rf"worker {number} \(running, pid (\d+)", str(run.tree())):
        with suppress(ProcessLookupError):
            now = time.monotonic()
            os.kill(int(found[1]), signal.SIGKILL)
            return now
    return None


async def kill_workers(run: "asyncrl.Run", workers: int, interval: float) -> None:
    while True:
        await anyio.sleep(interval)
        kill_worker(run, random.randint(1, workers))
