"""Envs of each kind that can be sampled, and policies whose choices can be checked."""

import os
import threading
import time

import anyio
import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl
from asyncrl.data import Decision
from tests.simulators import Counting, Flaky, Guess


class Levelled(Counting):
    """A `Counting` env whose `info` holds its level, its time and its context."""

    level = 0

    def __init__(self, length=None, crash_at=None):
        super().__init__(length)
        self.crash_at = crash_at
        self.thread = threading.get_ident()

    def info(self):
        assert threading.get_ident() == self.thread
        return {"level": self.level, "time": self.time, **vars(asyncrl.env_context())}

    def reset(self, seed=None, options=None):
        return super().reset()[0], self.info()

    def step(self, action):
        if self.row == self.crash_at and not self.context.restarts:
            raise ZeroDivisionError("the physics blew up")
        return *super().step(action)[:4], self.info()

    def scaled(self, factor, offset=0):
        return self.context.index * factor + offset

    def pid(self):
        return os.getpid()

    def fail(self):
        raise KeyError("no such level")

    def die(self):
        os._exit(1)


class Awaited(Levelled):
    """A coroutine env. Env `stuck` never ends a step until it is rebuilt."""

    def __init__(self, stuck=None, diary=None, **rest):
        super().__init__(**rest)
        self.is_stuck = stuck == self.context.index and not self.context.restarts
        self.diary = diary

    async def reset(self, seed=None, options=None):
        await anyio.sleep(0)
        return super().reset()

    async def step(self, action):
        await anyio.sleep(1000 if self.is_stuck else 0.0005 * (self.context.index % 3))
        return super().step(action)

    async def close(self):
        await anyio.sleep(0.001)
        if self.diary:
            (self.diary / str(asyncrl.env_context().index)).touch()

    async def doubled(self):
        await anyio.sleep(0)
        return 2 * self.context.index


class AwaitedFlaky(Flaky):
    """`Flaky`, as a coroutine env."""

    async def step(self, action):
        await anyio.sleep(0)
        return super().step(action)


class AwaitedGuess(Guess):
    """`Guess`, as a coroutine env."""

    async def step(self, action):
        await anyio.sleep(0)
        return super().step(action)


class Stuck(Levelled):
    """Env 1 blocks in its first step, until it is rebuilt."""

    def step(self, action):
        if self.context.index == 1 and not self.context.restarts:
            time.sleep(1000)
        return super().step(action)


class OneGoodEpisode(gymnasium.Env):
    """Ends its first episode at step 10, and raises at any later step 10."""

    observation_space = spaces.Discrete(11)
    action_space = spaces.Discrete(2)
    has_finished = False

    def reset(self, seed=None, options=None):
        self.time = 0
        return 0, {"has_finished": self.has_finished}

    def step(self, action):
        self.time += 1
        info = {"has_finished": self.has_finished}
        if self.time == 10:
            if self.has_finished:
                raise ZeroDivisionError("the physics blew up")
            self.has_finished = True
        return self.time, 0.0, self.time == 10, False, info


class Parrot(gymnasium.Env):
    """Says back what it was told, three times."""

    observation_space = spaces.Dict(said=spaces.Text(5), turn=spaces.Discrete(4))
    action_space = spaces.Text(5)

    async def reset(self, seed=None, options=None):
        self.turn = 0
        return {"said": "", "turn": 0}, {}

    async def step(self, action):
        assert type(action) is str
        self.turn += 1
        return {"said": action, "turn": self.turn}, len(action), self.turn == 3, False, {}


def vector_of(mode, kind=Levelled):
    """Return a factory of a Gymnasium vector env, whose sub-envs count as single ones would."""

    def one(index, **config):
        env = kind(**{"length": 3 + index} | config)
        env.context = type(env.context)(**vars(env.context) | {"index": index})
        # Gymnasium's own `final_obs` is spoilt by an env that reuses its buffer.
        return gymnasium.wrappers.TransformObservation(env, np.copy, None)

    def make(num_envs, **config):
        first = asyncrl.env_context().index
        makers = [lambda i=i: one(i, **config) for i in range(first, first + num_envs)]
        return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)

    return make


class Tensors:
    """A native vector env on torch. Episodes are two steps, and pay `level` times the action."""

    single_observation_space = spaces.Box(0, 2, (1,))
    single_action_space = spaces.Discrete(5)

    def __init__(self, num_envs, level=1.0):
        import torch

        self.num_envs = num_envs
        self.level = torch.full((num_envs,), level)
        self.time = torch.zeros(num_envs)

    def reset(self, seed=None, options=None):
        return self.time.zero_()[:, None], {}

    def step(self, action):
        self.time = (self.time + 1) % 3
        info = {"size": self.num_envs, "time": self.time}
        return self.time[:, None], self.level * action.float(), self.time == 2, self.time < 0, info


class Undeclared(gymnasium.vector.VectorEnv):
    """A native vector env that gives no final observation, and by default declares no mode.

    Each sub-env observes its time. Its episodes have its entry of `lengths`, and pay as much.
    """

    single_observation_space = spaces.Box(0, 999, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, same_step, lengths, sparse=False, declares=False, reset_reward=0):
        self.num_envs = num_envs
        self.same_step = same_step
        self.lengths = np.array(lengths)
        self.sparse = sparse
        self.reset_reward = reset_reward
        self.resets = 0
        mode = "SameStep" if same_step else "NextStep"
        self.metadata = {"autoreset_mode": mode} if declares else {}

    def reset(self, seed=None, options=None):
        self.resets += 1
        self.time = np.zeros(self.num_envs, np.float32)
        return self.time[:, None], {}

    def step(self, actions):
        is_reset = self.time == self.lengths
        self.time += 1
        ends = self.time == self.lengths
        self.time[ends if self.same_step else is_reset] = 0
        rewards = self.lengths * ends if self.sparse else ~is_reset
        rewards = rewards + self.reset_reward * is_reset
        return self.time[:, None], rewards.astype(float), np.zeros_like(ends), ends, {}


class Remembering:
    """Acts with its weights' `offset` plus the steps that it remembers of the episode."""

    def __init__(self, spec=None):
        self.offset = 0

    def initial_state(self, count):
        return {"steps": np.zeros(count, np.int64)}

    def set_weights(self, weights):
        self.offset = int(weights["offset"])

    def act(self, rows, state, explore):
        steps = state["steps"]
        return Decision(steps + self.offset, {"steps": steps + 1}, {"row": rows.observation[:, 2]})


MODES = {
    "here": {"env": Levelled, "workers": 0},
    "sync": {"env": Levelled, "workers": 2},
    "threads": {"env": Levelled, "vectorize": "threads", "workers": 1},
    "async": {"env": Levelled, "vectorize": gymnasium.VectorizeMode.ASYNC},
    "coroutine": {"env": Awaited, "workers": 2},
    "coroutine here": {"env": Awaited, "workers": 0},
    **{
        mode.name: {"env": vector_of(mode), "vectorize": "vector_entry_point"}
        for mode in gymnasium.vector.AutoresetMode
    },
}


def check_chunk(chunk):
    """Check that a chunk of a `Counting` env is an unbroken part of one of its episodes."""
    index, restarts, row, time = chunk.observations.T
    steps = chunk.start + np.arange(len(chunk) + 1)
    assert (index == chunk.env).all() and len(set(restarts)) == 1
    assert (time == steps).all() and (np.diff(row) == 1).all()
    assert [info["time"] for info in chunk.infos] == steps.tolist()
    assert (chunk.rewards == chunk.actions).all()
    assert chunk.done == (steps[-1] == 3 + chunk.env)
    assert chunk.truncated == (chunk.done and chunk.env % 2 == 1)
