"""The work that every library is given: the same env, network, batch and gradient steps."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SOLVE, SOLVED, WINDOW = "solve-cartpole", 475, 20
SECONDS, SOLVING_SECONDS = 6, 60
WARM_UP_STEPS, WARM_UP_UPDATES = 1000, 100


@dataclass(frozen=True)
class Throughput:
    """PPO, timed over whole batches after `warm_up` of them. By default, two 64-64 tanh nets."""

    env: str
    envs: int
    unroll: int
    epochs: int = 4
    minibatch: int = 512
    warm_up: int = 3
    lstm: int = 0
    """The size of an LSTM before the two nets, which they share."""

    @property
    def batch(self) -> int:
        return self.envs * self.unroll

    @property
    def has_pixels(self) -> bool:
        """If so, it has frame skip 4, four 84x84 frames, and one Nature CNN for both heads."""
        return self.env.startswith("ALE/")


@dataclass(frozen=True)
class Updates:
    """One env and 256-256 networks, timed after a warm-up."""

    algo: str
    env: str
    batch: int
    steps_per_update: int


THROUGHPUT = {
    "ppo-cartpole": Throughput("CartPole-v1", envs=64, unroll=32),
    "ppo-wide": Throughput("CartPole-v1", envs=4096, unroll=64, epochs=1, minibatch=32_768),
    "ppo-cheetah": Throughput("HalfCheetah-v5", envs=16, unroll=128),
    "ppo-lstm": Throughput(
        "CartPole-v1", envs=8, unroll=128, epochs=10, minibatch=256, warm_up=2, lstm=64
    ),
    "ppo-pong": Throughput("ALE/Pong-v5", envs=8, unroll=128, minibatch=256, warm_up=1),
}
UPDATES = {
    "sac-pendulum": Updates("sac", "Pendulum-v1", batch=256, steps_per_update=1),
    "dqn-cartpole": Updates("dqn", "CartPole-v1", batch=64, steps_per_update=2),
}


def make_env(name: str) -> Any:
    """For the peers. It is what asyncrl builds for that name."""
    import gymnasium

    is_old = gymnasium.__version__.startswith("0.")  # As Sample Factory needs.
    if not name.startswith("ALE/"):
        return gymnasium.make(
            name.replace("-v5", "-v4") if is_old else name, disable_env_checker=True
        )
    from ale_py.env import AtariEnv

    env = gymnasium.wrappers.AtariPreprocessing(AtariEnv("pong", frameskip=1))
    stack = gymnasium.wrappers.FrameStack if is_old else gymnasium.wrappers.FrameStackObservation
    return stack(env, 4)


def rate(advance: Callable[[], float], warm_up: int) -> float:
    """Return how fast the count that `advance` returns grows, over whole calls."""
    first = [advance() for _ in range(warm_up)][-1]
    began = time.perf_counter()
    while True:
        last = advance()
        if (seconds := time.perf_counter() - began) >= SECONDS:
            return (last - first) / seconds


def drive(throughput: Callable, updates: Callable | None, solve: Callable | None) -> None:
    """Do what the arguments say: WORKLOAD SEED SETTING RESULT_FILE, of which SETTING is JSON.

    The result is a rate, or for `solve`, the time of day at which it was solved.
    """
    name, seed, setting, file = sys.argv[1:]
    given = {"seed": int(seed), **json.loads(setting)}
    if name == SOLVE:
        value = solve(**given)
    else:
        work = THROUGHPUT.get(name)
        value = throughput(work, **given) if work else updates(UPDATES[name], **given)
    Path(file).write_text(str(value))
