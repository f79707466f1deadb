"""`asyncrl check`, on envs that each break one thing."""

import os
import shlex
import signal
import socket
import time

import anyio
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from asyncrl.config.registry import Component
from asyncrl.config.schema import Settings
from asyncrl.data.spaces import Spaces
from asyncrl.envs.cartpoles import CartPoles
from asyncrl.envs.heartbeat import Heartbeat
from asyncrl.envs.recipe import EnvRecipe
from asyncrl.envs.spec import EnvGroupSpec
from asyncrl.envs.watch import WatchSpec
from asyncrl.tools.advice import suggest_algorithms, suggest_settings
from asyncrl.tools.check import CheckResult
from asyncrl.tools.trial import Trial
from tests.runs import call, in_turn


class Sound(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.age += 1
        result = self.np_random.random(2, np.float32), 1.0, self.age == 5, False, {}
        return FAULTS[self.fault](*result) if self.fault and self.age >= 3 else result


FAULTS = {
    "four": lambda x, reward, end, cut, info: (x, reward, end, info),
    "nan": lambda x, *rest: (x * np.nan, *rest),
    "shape": lambda x, *rest: (x[:1], *rest),
    "reward": lambda x, _, *rest: (x, float("inf"), *rest),
    "dtype": lambda x, *rest: (x.astype(float), *rest),
    "bounds": lambda x, *rest: (x + 1, *rest),
    "unseeded": lambda x, *rest: (np.random.default_rng().random(2, np.float32), *rest),
    "endless": lambda x, *_: (x, 0.0, False, False, {}),
    "raises": lambda *_: 1 / 0,
    "waits": lambda *result: time.sleep(0.002) or result,
    "hangs": lambda *_: time.sleep(60),
    "crashes": lambda *_: os.kill(os.getpid(), signal.SIGSEGV),
}


class Seedless(Sound):
    def reset(self):
        return super().reset()[0]


class Flaky(Sound):
    steps = 0

    def step(self, action):
        if (steps := self.steps) > 30:
            raise ConnectionError
        self.steps = steps + 1
        return super().step(action)


class Unending(Flaky):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


class Spaceless(Sound):
    action_space = 2


class Listening(Sound):
    port = 0

    def __init__(self):
        super().__init__()
        self.socket = socket.create_server(("127.0.0.1", Listening.port))
        Listening.port, self.close = self.socket.getsockname()[1], self.socket.close


class Awaited(Sound):
    action_space = spaces.Box(-1, 1, (1,))

    async def step(self, action):
        await anyio.sleep(0)
        return super().step(action)


class Uncancellable(Sound):
    async def step(self, action):
        with anyio.CancelScope(shield=True):
            await anyio.sleep_forever()


@pytest.fixture
def try_env(monkeypatch):
    monkeypatch.setattr("asyncrl.tools.trial.STEPS", 60)

    async def try_env(env, **config):
        spec = EnvGroupSpec(
            recipe=EnvRecipe("it", env, config),
            indices=range(2),
            worker=0,
            seed=0,
            timeouts=Settings().faults.timeouts,
            watch=WatchSpec(),
        )
        return await Trial(spec, Heartbeat(2)).run()

    return try_env


@pytest.mark.anyio
@in_turn(
    ("env", "config", "is_error", "what", "remedy"),
    [
        (Sound, {"fault": "four"}, True, "4 values", "terminated, truncated"),
        (Seedless, {}, True, "takes no seed", "seed=None"),
        (Sound, {"fault": "nan"}, True, "NaN", "division"),
        (Awaited, {"fault": "nan"}, True, "NaN", "division"),
        (Sound, {"fault": "shape"}, True, "(1,)", "observation_space"),
        (Sound, {"fault": "reward"}, True, "reward inf", "finite"),
        (Sound, {"fault": "raises"}, True, "ZeroDivisionError", "test_check.py, line"),
        (Flaky, {}, False, "ConnectionError", "rebuilds"),
        (Unending, {}, True, "ConnectionError", "test_check.py, line"),
        (Spaceless, {}, True, "builtins.int for a space", "gymnasium.spaces"),
        (Listening, {}, True, "beside another copy", "env_context().index"),
        (Sound, {"fault": "dtype"}, False, "float64", "np.asarray"),
        (Sound, {"fault": "bounds"}, False, "bounds", "Widen"),
        (Sound, {"fault": "unseeded"}, False, "same seed", "self.np_random"),
        (Sound, {"fault": "endless"}, False, "no episode", "TimeLimit"),
    ],
)
async def test_each_fault_is_found_once(try_env, env, config, is_error, what, remedy):
    [problem] = (await try_env(env, **config)).problems
    assert problem.is_error == is_error
    assert what in problem.what and remedy in problem.remedy


@pytest.mark.anyio
@in_turn(
    ("env", "config", "algorithms", "settings"),
    [
        (Sound, {"fault": "waits"}, ["ppo", "dqn"], {"vectorize": "threads"}),
        (Awaited, {}, ["ppo", "xqc"], {"envs": 32}),
        (CartPoles, {}, ["ppo", "appo"], {}),
    ],
)
async def test_advice_suits_the_env(try_env, env, config, algorithms, settings):
    findings = await try_env(env, **config)
    result = CheckResult(Component(env, "it"), Settings(), findings)
    assert not any(problem.is_error for problem in findings.problems)
    assert suggest_settings(result).settings.items() >= settings.items()
    for seconds, expected in ((1e-4, algorithms), (1e-2, xqc_first(algorithms))):
        findings.seconds["step"] = seconds
        assert list(suggest_algorithms(result, Spaces.restore(findings.spaces))) == expected


def xqc_first(algorithms):
    return sorted(algorithms, key=lambda name: name != "xqc")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"), [("hangs", "hung in step"), ("crashes", "SEGV in step")]
)
def test_a_hang_or_a_crash_is_reported_with_its_place(fault, said):
    settings = "--set", f"env_config.fault={fault}", "--set", "faults.step_timeout=0.5"
    out = call("check", f"{__name__}:Sound", *settings, status=1)[0]
    assert said in out and 'test_check.py", line' in out


@pytest.mark.slow
def test_a_coroutine_that_ignores_its_cancellation_is_killed_and_reported():
    timeouts = "--set", "faults.step_timeout=0.5", "--set", "faults.close_timeout=0.5"
    out = call("check", f"{__name__}:Uncancellable", *timeouts, status=1)[0]
    assert "hung in step for over 0.5 s" in out and "raise faults.step_timeout" in out


@pytest.mark.slow
def test_the_command_that_it_suggests_runs(tmp_path):
    out = call("check", "CartPole-v1", "--set", "env_config={max_episode_steps: 9}")[0]
    assert "No problem found" in out and "vector_entry_point" in out
    call(*shlex.split(out.splitlines()[-1])[1:], "--dir", tmp_path, "--stop", "iterations=1")
