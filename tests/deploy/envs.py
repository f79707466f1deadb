"""Envs and checkpoints for the tests of deployment."""

import functools

import anyio
import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl
from tests.shops import HEADS

CHOICES = spaces.Dict({key: HEADS[key] for key in "abcf"})


class Weather(gymnasium.Env):
    """An env whose next observation depends on the action, so that one wrong action shows."""

    def __init__(self, actions="all"):
        self.action_space = {
            "all": HEADS,
            "choices": CHOICES,
            "one": HEADS["b"],
            "box": HEADS["d"],
        }[actions]
        size = {"all": 13, "choices": 13, "one": 3, "box": 0}[actions]
        mask = {"action_mask": spaces.MultiBinary(size)} if size else {}
        self.observation_space = spaces.Dict(
            air=spaces.Box(-50, 50, (3,)), day=spaces.Discrete(7, start=1), **mask
        )
        self.size = size

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(5)
        self.time = 0
        return self.observe(0), {}

    def step(self, action):
        self.time += 1
        push = spaces.flatten(self.action_space, action) @ np.cos(
            np.arange(spaces.flatdim(self.action_space))
        )
        return self.observe(push), float(push), self.time == 30, False, {}

    def observe(self, push):
        mask = np.ones(self.size, np.int8)
        forbidden = self.rng.integers(self.size or 1)
        mask[forbidden : forbidden + 1] = 0
        air = (20 + push + 9 * self.rng.standard_normal(3)).clip(-50, 50).astype(np.float32)
        return {"air": air, "day": self.time % 7 + 1} | ({"action_mask": mask} if self.size else {})


class Smoothed(gymnasium.Wrapper):
    """A user's wrapper with a `step` of its own, which changes both the action and the result."""

    def reset(self, **arguments):
        self.last = 0
        return self.env.reset(**arguments)

    def step(self, action):
        self.last = (action + self.last) / 2
        observation, *rest = self.env.step(self.last.astype(np.float32))
        return observation | {"air": observation["air"] * self.last[0]}, *rest


def train(folder, **settings):
    """Train until the weights are far from where they began, however badly."""
    usual = {
        "env": Weather,
        "workers": 0,
        "envs": 2,
        "seed": 0,
        "model.hidden": [16],
        "learner.threads": 1,
    }
    if settings.get("algo", "ppo") == "ppo":
        usual["learn"] = {"unroll": 16, "epochs": 3, "lr": 0.05}
    else:
        usual["learn"] = {"warmup": 16, "batch": 8, "train_ratio": 4}
    usual |= {"dir": folder, "stop": {"updates": 3}}
    return anyio.run(functools.partial(asyncrl.train, **usual | settings)).dir


def env_loop(folder, steps):
    """Return the actions that the bare env gets in asyncrl's own loop."""
    taken = []

    class Noting(Weather):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    anyio.run(functools.partial(asyncrl.evaluate, folder, env=Noting, steps=steps))
    return taken
