"""An env that guests can import without torch or pytest."""

import time
from pathlib import Path

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Pole(gymnasium.Wrapper):
    """CartPole-v1. While the file `brake` exists it is too slow to be solved before the faults."""

    def __init__(self, brake):
        super().__init__(gymnasium.wrappers.TimeLimit(CartPoleEnv(), 500))
        self.brake = Path(brake)
        self.is_braked = True

    def step(self, action):
        if self.is_braked:
            self.is_braked = self.brake.exists()
            time.sleep(0.002)
        return super().step(action)
