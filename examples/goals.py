"""An env with goals, which only hindsight replay can learn:

    asyncrl train --env examples/goals.py:BitFlip --algo dqn --set replay.hindsight=true

A random player matches 20 bits about once in 50,000 episodes, so there is nothing to learn from
its rewards. But each episode is a success at reaching wherever it did end up.
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlip(gymnasium.Env):
    """Flip one bit a step, until all match the goal's (Andrychowicz et al., 2017)."""

    def __init__(self, bits=20):
        self.bits = bits
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits)
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        is_success = reward == 0
        is_late = self.steps == self.bits
        return self.observe(), reward, is_success, is_late, {"is_success": is_success}

    def compute_reward(self, achieved_goal, desired_goal, info):
        """Return 0 at the goal, and -1 elsewhere. It is faster if it takes batches, as here."""
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}
