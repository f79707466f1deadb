"""An env and an agent whose score is known from the settings alone, so that sweeps are quick."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from asyncrl.algorithms.settings import OnPolicySettings
from asyncrl.data import Decision
from tests.agents import Weightless


class Dial(gymnasium.Env):
    """Pays most for the action 0.7. It can't be built with `broken`, and dies with `fatal`."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Box(0, 1, ())

    def __init__(self, pause=0.0, broken=False, fatal=False, notes=None, endless=False, brake=None):
        if broken:
            raise OSError("no licence")
        if fatal:
            os._exit(3)
        if notes:
            (Path(notes) / str(os.getpid())).write_text(str(sorted(os.sched_getaffinity(0))))
        self.pause, self.endless, self.brake = pause, endless, brake

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        time.sleep(1 if self.brake and Path(self.brake).exists() else self.pause)
        return 0, -abs(float(action) - 0.7), not self.endless, False, {}


class Turner(Weightless):
    """Always acts with its setting `turn`."""

    class Settings(OnPolicySettings):
        unroll: int = 5
        turn: float = 0.0

    def __init__(self, spec):
        self.turn = spec.learn["turn"]

    def initial_state(self, count):
        return ()

    def act(self, rows, state, explore):
        return Decision(np.full(len(rows.streams), self.turn, np.float32))

    def learn(self, batch):
        yield {}
