"""Small envs, each made to show one thing."""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl


class Counting(gymnasium.Env):
    """Shows its index, how often it was rebuilt, its row's number, and the step of its episode.

    The reward is the action, which lets a learner check that each action reached the right env.
    """

    observation_space = spaces.Box(0, 1e9, (4,), np.float64)
    action_space = spaces.Discrete(1 << 16)

    def __init__(self, length=None):
        self.context = asyncrl.env_context()
        self.length = length or 3 + self.context.index
        self.row = -1
        self.buffer = np.zeros(4)  # Reused, as careless envs do.

    def observe(self):
        self.row += 1
        self.buffer[:] = self.context.index, self.context.restarts, self.row, self.time
        return self.buffer

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        over, odd = self.time == self.length, self.context.index % 2 == 1
        return self.observe(), action, over and not odd, over and odd, {}


class Flaky(Counting):
    """Env `culprit` (or all, if None) fails in the `at`-th call of `where`, in its first `lives`.

    With a `diary`, it notes its builds and closes there, holds a lock in the shape of a socket
    (in a helper process, with `helper`), and so fails if two of one index ever live at once.
    """

    def __init__(
        self, how="raise", where="step", at=5, lives=1, culprit=1, diary=None, helper=False, **rest
    ):
        super().__init__(**rest)
        self.how, self.where, self.calls_left, self.diary = how, where, at, diary
        self.doomed = culprit in (None, self.context.index) and self.context.restarts < lives
        self.helper = None
        if diary:
            self.port = socket.socket(socket.AF_UNIX)
            claim(self.port, f"{diary}.{self.context.index}")
            if helper:
                self.helper = subprocess.Popen(
                    ["sleep", "200"], pass_fds=[self.port.fileno()], start_new_session=True
                )
            self.note("built")
        if where == "start":
            self.calls_left = 1
            self.maybe_fail("start")

    def note(self, event):
        if self.diary:
            pids = [os.getpid(), *([self.helper.pid] if self.helper else [])]
            with Path(self.diary).open("a") as file:
                print(json.dumps({"event": event, "pids": pids, **vars(self.context)}), file=file)

    def maybe_fail(self, call):
        self.calls_left -= call == self.where
        if not (self.doomed and call == self.where and self.calls_left == 0):
            return False
        self.note("failing")
        match self.how:
            case "raise":
                raise ZeroDivisionError("the physics blew up")
            case "ask":
                raise asyncrl.RestartEnv("no licence", delay=0.2)
            case "sys.exit":
                sys.exit(0)
            case "exit":
                os._exit(7)
            case "segfault":
                ctypes.string_at(0)
            case "kill":
                signal.raise_signal(signal.SIGKILL)
            case "sleep":
                time.sleep(1000)
            case "hold the GIL":
                re.match("(a*)*b", "a" * 100)
        return True

    def reset(self, seed=None, options=None):
        observation, info = super().reset()
        return observation * np.nan if self.maybe_fail("reset") else observation, info

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.maybe_fail("step"):
            if self.how.endswith("reward"):
                reward = float(self.how.split()[0])
            else:
                observation = observation + float(self.how.split()[0])
        return observation, reward, *rest

    def close(self):
        self.note("closed")
        if self.diary:
            self.port.close()
        self.maybe_fail("close")


def claim(port, name):
    """Listen at `name`, unless somebody still does."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(name) == 0:
            raise OSError("the port is still in use")
    Path(name).unlink(missing_ok=True)
    port.bind(name)
    port.listen()


class Slow(Counting):
    def __init__(self, seconds=0.01, culprit=None):
        super().__init__()
        self.seconds = seconds * (culprit in (None, self.context.index))

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Picky(Counting):
    def __init__(self, size):
        assert size == (3, (4, 5))
        super().__init__()


class Chatty(Counting):
    """Prints, in every way there is, and fills `info` with what can't be sent."""

    def __init__(self):
        super().__init__()
        print("built \udc80")

    def step(self, action):
        print('{"not": "json"')
        os.write(1, b"\xff\xfe raw\n")
        info = {"self": self, 3: (x for x in ()), "episode": "none of ours"}
        return *super().step(action)[:4], info


class Printing(Counting):
    def step(self, action):
        print("a step " * 20)
        print("and a warning", file=sys.stderr, flush=True)
        return super().step(action)


class Guess(gymnasium.Env):
    """One step: copy the sign that is shown, for a reward of 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, continuous=False, offset=0.0):
        self.action_space = spaces.Box(-4, 4, (1,)) if continuous else spaces.Discrete(2, start=7)
        self.offset = offset

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return [self.sign + self.offset], {}

    def step(self, action):
        assert action in self.action_space
        guess = action[0] if np.ndim(action) else action - 7.5
        return [self.offset], float(guess * self.sign > 0), True, False, {}


class Everything(gymnasium.Env):
    """Has every kind of space, and a mask. It raises at an action that is not allowed."""

    def __init__(self):
        self.action_space = spaces.Dict(
            move=spaces.Discrete(4, start=-1),
            rest=spaces.Tuple(
                [
                    spaces.Box(2, 3, (2, 1), np.float64),
                    spaces.MultiDiscrete([2, 3], start=[5, -5]),
                    spaces.MultiBinary(2),
                    spaces.Box(-3, 3, (1,), np.int16),
                ]
            ),
        )
        self.observation_space = spaces.Dict(
            action_mask=spaces.Dict(move=spaces.MultiBinary(4)),
            image=spaces.Box(0, 255, (2, 2, 3), np.uint8),
            flags=spaces.Box(0, 1, (2,), bool),
            half=spaces.Box(-1, 1, (), np.float16),
            echo=self.action_space,
        )

    def observe(self):
        self.allowed = self.np_random.permutation([0, 0, 1, 1])
        return self.observation_space.sample() | {"action_mask": {"move": self.allowed}}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space and self.allowed[action["move"] + 1]
        self.time += 1
        return self.observe(), 1, False, self.time == 5, {}


class Unreliable(Flaky):
    """Fails at every call of `where`, while `outage` is a file that lists its index, or "all"."""

    def __init__(self, outage, how="raise", where="step", **rest):
        self.outage = Path(outage)
        super().__init__(how=how, where=where, culprit=None, lives=1 << 30, **rest)

    def maybe_fail(self, call):
        with suppress(FileNotFoundError):
            if {"all", str(self.context.index)} & {*self.outage.read_text().split()}:
                self.calls_left = 1
                return super().maybe_fail(call)
        return False
