"""Envs and an agent for clusters.py. Guests find them by name, and need no torch for them."""

import time

import anyio
import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from asyncrl.algorithms.settings import TransitionSettings
from asyncrl.data import Decision


class Sleepy(CartPoleEnv):
    """CartPole whose step blocks for 5 ms, so that many hosts fit on a few cores."""

    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


class Waiting(CartPoleEnv):
    """CartPole whose step awaits a second, so that one process can hold thousands."""

    async def step(self, action):
        await anyio.sleep(1)
        return super().step(action)


class Screens(gymnasium.Env):
    """Shows the observations in a file, over and over, at next to no cost."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, file: str):
        self.screens = np.load(file)
        self.time = 0
        self.observation_space = gymnasium.spaces.Box(0, 255, self.screens.shape[1:], np.uint8)

    def reset(self, seed=None, options=None):
        self.time = (seed or 0) % len(self.screens)
        return self.screens[self.time], {}

    def step(self, action):
        self.time += 1
        return self.screens[self.time % len(self.screens)], 0.0, False, False, {}


class Idle:
    """Acts and learns at no cost, so that the head's time goes to messages and replay alone."""

    Settings = TransitionSettings

    def __init__(self, spec):
        pass

    def initial_state(self, count):
        return ()

    def act(self, rows, state, explore):
        return Decision(np.zeros(len(rows.streams), np.int64))

    def learn(self, batch):
        yield {"loss": 0.0}

    def weights(self):
        return {}

    def save(self):
        return {}

    def load(self, state):
        pass

    set_weights = load
