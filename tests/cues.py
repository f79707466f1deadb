"""Small envs, written as users write theirs, each of which has a known best return."""

import argparse
import logging

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl
from tests import tasks


class Cues(gymnasium.Env):
    """Each of `length` steps shows one of four cues, and naming it pays 1."""

    def __init__(self, length=5):
        self.length = length
        self.observation_space = spaces.Box(0, 1, (4,))
        self.action_space = spaces.Discrete(4)

    def observe(self):
        return np.eye(4, dtype=np.float32)[self.cue]

    def info(self):
        return {}

    def pay(self, action):
        return float(action == self.cue)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(4))
        return self.observe(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.time, self.cue = self.time + 1, int(self.np_random.integers(4))
        return self.observe(), reward, self.time == self.length, False, self.info()


class InUnits(gymnasium.Env):
    """One step: act on the side that is shown. Each of its numbers has a unit of choice."""

    def __init__(self, continuous=False, reward=1.0, cost=0.0, seen=1.0, balance=0.0, high=1.0):
        self.reward, self.cost, self.seen, self.balance = reward, cost, seen, balance
        self.high = high if continuous else 1
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Box(0, high, (1,)) if continuous else spaces.Discrete(2)

    def miss(self, action):
        return abs(float(np.sum(action)) / self.high - self.side)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        noise = self.balance * self.np_random.uniform(0.8, 1.2)
        self.observation = np.array([self.seen * self.side, noise], np.float32)
        return self.observation, {}

    def step(self, action):
        return self.observation, -self.cost - self.reward * self.miss(action), True, False, {}


class Gamble(gymnasium.Env):
    """One step. The action is the chance of giving up a sure 1 for a one-in-five chance of 50."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        gambles, wins = self.np_random.random(2) < [np.sum(action), 0.2]
        return np.zeros(1, np.float32), 50.0 * wins if gambles else 1.0, True, False, {}


class FinalScore(gymnasium.Env):
    """The last of 150 steps pays from 60 to 100, by how many of the actions were 1."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.ones = 0, 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time, self.ones = self.time + 1, self.ones + action
        is_over = self.time == 150
        observation = np.array([self.time, self.ones], np.float32) / 150
        return observation, is_over * (60 + 40 * self.ones / 150), is_over, False, {}


class Ranged(Cues):
    """The cue is which of four range sensors sees nothing."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, np.inf, (4,))

    def observe(self):
        return np.where(super().observe(), np.inf, 3.0).astype(np.float32)


class Prices(Cues):
    """A table of prices near 100, in which the cue's columns are a little dearer."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 1e4, (16, 16))

    def observe(self):
        table = self.np_random.normal(100, 0.3, (16, 16)) + super().observe().repeat(4)
        return table.astype(np.float32)


class Masked(Cues):
    """Shows nothing, and raises at any action but the cue, which only a mask gives away."""

    def __init__(self, where="info", key="action_mask"):
        super().__init__()
        self.where, self.key = where, key
        if where == "observation":
            mask = spaces.MultiBinary(4)
            self.observation_space = spaces.Dict({"x": self.observation_space, key: mask})
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        return np.arange(4) == self.cue

    def observe(self):
        blank = np.zeros(4, np.float32)
        return {"x": blank, self.key: self.mask()} if self.where == "observation" else blank

    def info(self):
        is_given = self.where == "info" or (self.where == "step" and self.time)
        return {self.key: self.mask().astype(np.int8)} if is_given else {}

    def pay(self, action):
        assert action == self.cue, "an illegal move"
        return 1.0


class Thermostat(Cues):
    """Shows 10 or 20 degrees all episode long, so fresh statistics would make both look alike."""

    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = spaces.Box(0, 50, (1,)), spaces.Discrete(2)

    def observe(self):
        self.warm = self.warm if self.time else self.cue % 2
        return np.array([10 + 10 * self.warm], np.float32)

    def pay(self, action):
        return float(action == self.warm)


class Levels(Cues):
    """Pays its `level` for each step."""

    def __init__(self, level=1):
        super().__init__()
        self.level = level

    def pay(self, action):
        return float(self.level)


class Fractions(Cues):
    """Declares whole numbers, and gives fractions."""

    def __init__(self, shape=(20, 20, 1), dtype="uint8", brightest=0.4):
        super().__init__()
        self.brightest = brightest
        self.observation_space = spaces.Box(0, 1 if dtype == "bool" else 255, shape, dtype)

    def observe(self):
        shape = self.observation_space.shape
        return np.linspace(0.1, self.brightest, np.prod(shape)).reshape(shape)


class LateSpace(Cues):
    """Has only two actions until its reset number `at`."""

    def __init__(self, at=1):
        super().__init__()
        self.action_space, self.resets_left = spaces.Discrete(2), at

    def reset(self, seed=None, options=None):
        self.resets_left -= 1
        self.action_space = spaces.Discrete(2 if self.resets_left > 0 else 4)
        return super().reset(seed=seed)


class NoLastObservation(Cues):
    def observe(self):
        return None if self.time == self.length else super().observe()


class ParsesArguments(Cues):
    def __init__(self, required=False):
        parser = argparse.ArgumentParser()
        parser.add_argument("--length", type=int, default=7, required=required)
        super().__init__(parser.parse_args().length)


SIMULATOR = {}
PAY = 1.0


class Options:
    def __init__(self):
        self.bonus = 0.0


OPTIONS = Options()


class InOneSimulator(Cues):
    """All copies in a process have one cue."""

    @property
    def cue(self):
        return SIMULATOR["cue"]

    @cue.setter
    def cue(self, value):
        SIMULATOR["cue"] = value


class InOneClass(Cues):
    """The same, through an attribute of the class."""

    shown = 0

    def observe(self):
        InOneClass.shown = self.cue
        return super().observe()

    def pay(self, action):
        return float(action == self.shown)


class InOneModule(Cues):
    """The same, through an attribute of another module."""

    def observe(self):
        tasks.shown = self.cue
        return super().observe()

    def pay(self, action):
        return float(action == tasks.shown)


class ReadsGlobals(Cues):
    """Reads a global and a class attribute, and draws from the global generator. That is fine."""

    bonuses = (0.0,)
    log = []  # noqa: RUF012

    def reset(self, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.random.random(4).astype(np.float32)

    def pay(self, action):
        return PAY + OPTIONS.bonus + sum(self.bonuses)


class Crashing(Cues):
    """A share of its episodes pay `bad` for each step, and crash before their end."""

    def __init__(self, share=0.0, good=1.0, bad=-100.0, length=5):
        super().__init__(length)
        self.share, self.good, self.bad = share, good, bad

    def reset(self, seed=None, options=None):
        result = super().reset(seed=seed)
        self.is_bad = self.np_random.random() < self.share
        return result

    def pay(self, action):
        if self.is_bad and self.time == 2:
            raise FloatingPointError("the physics diverged")
        return self.bad if self.is_bad else self.good


class SameStep(gymnasium.vector.VectorEnv):
    """Resets in the step that ends an episode, which has five steps and pays 5."""

    def __init__(self, num_envs, declares=True, key=None, sparse=False):
        self.sparse = sparse
        self.num_envs, self.key = num_envs, key
        self.metadata = {"autoreset_mode": "SameStep"} if declares else {}
        self.single_observation_space = spaces.Box(0, 9, (1,))
        self.single_action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = np.zeros((self.num_envs, 1), np.float32)
        return self.time.copy(), {}

    def step(self, actions):
        self.time += 1
        is_over = self.time[:, 0] == 5
        info = {self.key: self.time.copy()} if self.key and is_over.any() else {}
        self.time[is_over] = 0
        reward = 5.0 * is_over if self.sparse else np.ones(self.num_envs)
        return self.time.copy(), reward, np.zeros_like(is_over), is_over, info


class Everything(gymnasium.Env):
    """Meets each default that has changed since format 1. Its return shows any change of action."""

    def __init__(self):
        self.level = 1
        self.observation_space = spaces.Dict(board=spaces.Box(0, 2, (19, 19, 1)))
        self.action_space = spaces.Dict(move=spaces.Discrete(3), spend=spaces.Box(0, 1e6, (1,)))

    def observe(self):
        return {"board": self.np_random.random((19, 19, 1), np.float32)}

    def action_masks(self):
        return [True, False, False]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward = self.level * (action["move"] + 1 + float(action["spend"][0]))
        return self.observe(), reward, self.time == 3, False, {}


class Logs(Cues):
    def __init__(self):
        super().__init__()
        logging.getLogger("sim").debug("too quiet")
        logging.getLogger("sim").info("env %d is built", asyncrl.env_context().index)


def make_cues():
    return Cues(length=3)


def make_cues_indirectly():
    return make_cues()
