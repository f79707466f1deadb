"""Where a run's time goes, and what is made of that."""

import re
import time
from dataclasses import replace
from functools import partial

import pytest

import asyncrl
from asyncrl.algorithms import BUILT_IN
from asyncrl.config.layers import Layer, SettingLayers
from asyncrl.config.registry import find_algorithm, find_env
from asyncrl.config.training import resolve_training
from asyncrl.stats.usage import count_gpus
from asyncrl.stats.utilisation import NAMES
from asyncrl.training.bottleneck import find_bottleneck
from tests.agents import Checker, Replaying
from tests.runs import CHECKED, in_turn
from tests.simulators import Counting

PAUSE = 0.05


class SlowEnv(Counting):
    def step(self, action):
        time.sleep(PAUSE / 10)
        return super().step(action)


class SlowPolicy(Checker):
    def act(self, rows, state, explore):
        time.sleep(PAUSE)
        return super().act(rows, state, explore)


class SlowLearner(Replaying):
    def learn(self, batch):
        time.sleep(PAUSE)
        yield from super().learn(batch)


@pytest.mark.slow
@pytest.mark.anyio
@in_turn(
    ("settings", "busiest", "remedy"),
    [
        ({"env": SlowEnv}, "envs", "vectorize=threads"),
        ({"algo": SlowPolicy}, "inference", "inference.place=worker"),
        ({"algo": SlowLearner}, "learner", "learn.train_ratio"),
    ],
)
async def test_the_role_that_is_made_slow_is_named(tmp_path, settings, busiest, remedy):
    same = {"workers": 1, "every.log": 0.5, "stop": {"seconds": 2.5}, "dir": tmp_path}
    result = await asyncrl.train(**CHECKED | same | settings)
    row = result.metrics
    assert None not in [row[name] for name in NAMES]
    assert max(NAMES[:3], key=row.get) == f"busy/{busiest}" and row["inference_batch"] == 4
    assert f"{busiest}. To go" in result.bottleneck and remedy in result.bottleneck


def make_spec(algo, settings):
    chosen = find_env("CartPole-v1", stored=False), find_algorithm(algo, stored=False)
    settings = settings | {"learn.online": True} if algo == "iql" else settings
    return resolve_training(SettingLayers(given=[Layer("the test", settings)]), *chosen)


def advise_busy_learner(monkeypatch, algo, device, gpus, update_rate=10):
    monkeypatch.setattr("asyncrl.training.bottleneck.count_gpus", lambda: gpus)
    shares = dict(zip(NAMES, (0.1, 0.1, 0.9), strict=False))
    return find_bottleneck(make_spec(algo, {"device": device}), shares, 1, update_rate)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("algo", BUILT_IN)
def test_what_a_busy_learner_is_told_to_change_can_be_changed(monkeypatch, algo, device):
    advice = advise_busy_learner(monkeypatch, algo, device, gpus=2)
    assert "was the learner" in advice
    for key in re.findall(r"(?:raise|lower) ([\w.]+)", advice):
        make_spec(algo, {"device": device, key: 2})


def test_an_offline_learner_is_not_told_to_lower_a_ratio_that_it_ignores():
    online = make_spec("iql", {})
    learn = online.settings.learn | {"online": False}
    offline = replace(online, settings=online.settings.model_copy(update={"learn": learn}))
    shares = dict(zip(NAMES, (0.1, 0.1, 0.9), strict=False))
    assert "train_ratio" in find_bottleneck(online, shares, 1, 10)
    assert "train_ratio" not in find_bottleneck(offline, shares, 1, 10)


def test_a_gpu_is_advised_only_where_there_is_one_and_it_would_help(monkeypatch):
    advise = partial(advise_busy_learner, monkeypatch)
    assert "cuda" in advise("ppo", "cpu", gpus=1) and "cuda" in advise("sac", "cpu", gpus=1)
    assert "cuda" not in advise("ppo", "cpu", gpus=0)
    assert "cuda" not in advise("ppo", "cpu", gpus=1, update_rate=1000)
    assert "cuda" not in advise("es", "cpu", gpus=1)
    assert "raise learners" in advise("ppo", "cuda", gpus=2)
    assert "raise learners" not in advise("ppo", "cuda", gpus=1)
    assert "raise learners" not in advise("ppo", "cuda:1", gpus=2)
    assert advise("ppo", "auto", gpus=0) == advise("ppo", "cpu", gpus=0)


@pytest.mark.parametrize(
    ("visible", "expected"), [("", 0), ("-1", 0), ("3", 1), ("0, 2,-1,1", 2), ("GPU-8932f937", 1)]
)
def test_only_the_gpus_that_a_job_was_granted_are_counted(monkeypatch, visible, expected):
    monkeypatch.setattr("asyncrl.stats.usage._find_gpus", lambda: [object()] * 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert count_gpus() == expected


@pytest.mark.parametrize(("cpus", "usual", "on_atari"), [(1, 1, 1), (2, 2, 1), (4, 3, 3)])
def test_a_learner_of_atari_is_left_a_cpu_even_of_two(monkeypatch, cpus, usual, on_atari):
    monkeypatch.setattr("asyncrl.config.resolve.granted_cpus", lambda: cpus)
    for env, expected in (("MountainCar-v0", usual), ("ALE/Pong-v5", on_atari)):
        chosen = find_env(env, stored=False), find_algorithm("ppo", stored=False)
        assert resolve_training(SettingLayers(given=[]), *chosen).workers == expected
