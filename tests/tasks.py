"""Envs that need pixels, memory or an encoder of one's own."""

from dataclasses import dataclass

import anyio
import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import find_highest_version

TAXI = f"Taxi-v{find_highest_version(None, 'Taxi')}"  # Each Gymnasium has only one version of it.


class Recall(gymnasium.Env):
    """Shows a sign, then nothing for `delay` steps, and pays 1 if the last action names it."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, delay=5, continuous=False):
        self.delay = delay
        self.action_space = spaces.Box(0, 1, ()) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.integers(2), 0
        return [2 * self.sign - 1, 0], {}

    def step(self, action):
        self.time += 1
        over = self.time > self.delay
        reward = float(over and round(float(action)) == self.sign)
        return [0, self.time == self.delay], reward, over, False, {}


class Spot(gymnasium.Env):
    """One step: say which half of a noisy image has a bright square in it, for a reward of 1."""

    def __init__(self, channels_first=False, continuous=False, zoom=1):
        self.zoom = zoom
        self.order = (2, 0, 1) if channels_first else (0, 1, 2)
        shape = np.empty((20 * zoom, 24 * zoom, 3)).transpose(self.order).shape
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = spaces.Box(0, 1, ()) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side, row, column = self.np_random.integers([2, 16, 8])
        image = self.np_random.integers(64, size=(20, 24, 3), dtype=np.uint8)
        image[row : row + 4, 12 * self.side + column :][:, :4] = 255
        self.image = image.repeat(self.zoom, 0).repeat(self.zoom, 1).transpose(self.order)
        return self.image, {}

    def step(self, action):
        return self.image, float(round(float(action)) == self.side), True, False, {}


class Nested(gymnasium.Env):
    """Has nested spaces, and with `masked` a mask. It raises at an action that is not allowed."""

    def __init__(self, continuous=False, masked=False):
        move = spaces.Box(-2, 2, (2,)) if continuous else spaces.Discrete(3, start=1)
        self.action_space = spaces.Dict(arm=spaces.Tuple([move]))
        body = spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.Discrete(4)])
        mask = {"action_mask": spaces.MultiBinary(3)} if masked else {}
        self.observation_space = spaces.Dict({"body": body, **mask})
        self.masked = masked

    def observe(self):
        self.allowed = self.np_random.permutation([0, 1, 1])
        return self.observation_space.sample() | {"action_mask": self.allowed}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        assert not self.masked or self.allowed[action["arm"][0] - 1]
        self.time += 1
        return self.observe(), 1.0, False, self.time == 4, {}


class Reach(gymnasium.Env):
    """Walk a line to a goal, in at most six steps. A step off its end is a crash, and costs 5."""

    def __init__(self, continuous=False, ends_at_goal=True, size=6):
        self.ends_at_goal, self.size = ends_at_goal, size
        place = spaces.Box(-1, size, (1,))
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
        self.action_space = spaces.Box(0, 1, ()) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.choice(self.size, (2, 1), replace=False)
        self.time = 0
        return {"achieved_goal": self.at, "desired_goal": self.goal}, {}

    def step(self, action):
        self.at = self.at + 2 * round(float(action)) - 1
        self.time += 1
        crashed = not 0 <= self.at[0] < self.size
        info = {"is_success": self.at[0] == self.goal[0], "prize": self.time}
        reward = self.compute_reward(self.at, self.goal, info) - 5 * crashed
        terminated = crashed or (self.ends_at_goal and info["is_success"])
        observation = {"achieved_goal": self.at, "desired_goal": self.goal}
        return observation, reward, terminated, self.time == 6, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        """It takes one goal at a time, and needs the step's own `info`."""
        return info["prize"] if achieved_goal[0] == desired_goal[0] else -1


class AwaitedRecall(Recall):
    async def step(self, action):
        await anyio.lowlevel.checkpoint()
        return super().step(action)


@dataclass
class Order:
    item: str
    count: int


class Orders(gymnasium.Space):
    """An env's own class of space, with no `==` and no `sample`."""


class Wordy(gymnasium.Env):
    """One step: copy a bit, which each entry tells in its own way."""

    action_space = spaces.Discrete(2)

    def __init__(self):
        self.observation_space = spaces.Dict(
            bit=spaces.Discrete(2),
            odd=spaces.Dict(
                text=spaces.Text(3),
                items=spaces.Sequence(spaces.Discrete(5)),
                graph=spaces.Graph(spaces.Box(0, 1, (2,)), None),
                order=Orders(),
            ),
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = bit = int(self.np_random.integers(2))
        odd = {
            "text": ["no", "yes"][bit],
            "items": (4,) * bit,
            "graph": spaces.GraphInstance(np.ones((1 + bit, 2), np.float32), None, None),
            "order": Order("bolt", bit),
        }
        self.observation = {"bit": bit, "odd": odd}
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.bit), True, False, {}
