"""`evaluate` and `open_evaluator`: which episodes are played, and how crashes count."""

import json
import threading
import tracemalloc

import anyio
import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.data import Decision
from asyncrl.rollouts import evaluator
from tests.cues import Crashing
from tests.runs import CHECKED, FLAKY, call

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = CHECKED | {"dir": tmp_path_factory.mktemp("run"), "stop": {"iterations": 1}}
    return anyio.run(lambda: asyncrl.train(**settings)).dir


@pytest.mark.parametrize("workers", [0, 2])
async def test_each_env_has_a_quota_so_short_episodes_are_not_favoured(folder, workers):
    scores = await asyncrl.evaluate(folder, episodes=10, workers=workers)
    assert scores.lengths == [3, 4, 5, 6, 3, 4, 5, 6, 3, 4]
    assert scores.returns[:2] == [0 + 1 + 2, 1000 + 1001 + 1002 + 1003]
    assert scores.mean_return == sum(scores.returns) / 10


@pytest.mark.parametrize(("steps", "episodes"), [(2, 0), (3, 1), (11, 3), (12, 4)])
async def test_steps_are_played_on_one_env(folder, steps, episodes):
    assert (await asyncrl.evaluate(folder, steps=steps, workers=0)).lengths == [3] * episodes


@pytest.mark.parametrize("how", ["raise", "segfault"])
async def test_an_interrupted_episode_keeps_its_place(folder, how):
    flaky = {"env": FLAKY["env"], "env_config": {"how": how, "at": 6}, "workers": 4}
    scores = await asyncrl.evaluate(folder, episodes=8, **flaky)
    assert (scores.lengths, scores.crashed) == ([3, 4, 5, 6, 3, 1, 5, 6], 1)


@pytest.fixture(scope="module")
def crashing(tmp_path_factory):
    settings = {"dir": tmp_path_factory.mktemp("run"), "stop": {"iterations": 1}, "workers": 0}
    return anyio.run(lambda: asyncrl.train(env=Crashing, seed=0, **settings)).dir


@pytest.mark.parametrize(("good", "bad", "counted"), [(1, -100, -200), (-10, -1, -50)])
async def test_a_crash_cannot_raise_the_mean(crashing, good, bad, counted):
    scores = await asyncrl.evaluate(crashing, env_config={"share": 0.6, "good": good, "bad": bad})
    assert 0 < scores.crashed == scores.lengths.count(2) < len(scores.returns) == 10
    assert scores.returns == [counted if length == 2 else 5 * good for length in scores.lengths]


def test_the_summary_and_the_json_count_the_crashes(crashing):
    command = "evaluate", crashing, "--set", "env_config.share=0.6"
    crashed = json.loads(call(*command, "--json")[0])["crashed"]
    out = call(*command)[0]
    assert 0 < crashed == out.count("(crashed after 2 steps)") and f"Crashed: {crashed} of" in out


async def test_an_env_that_fails_in_every_episode_has_no_score(crashing):
    with pytest.raises(asyncrl.RunFailed, match="failed in every episode"):
        await asyncrl.evaluate(crashing, env_config={"share": 1})


async def test_an_endless_episode_shows_progress_and_ends_at_the_limit(
    crashing, caplog, monkeypatch
):
    caplog.set_level("INFO", "asyncrl")
    monkeypatch.setattr(evaluator, "_PROGRESS_INTERVAL", 0.01)
    with pytest.raises(asyncrl.RunFailed, match="went on for over 300 steps"):
        await asyncrl.evaluate(crashing, env_config={"length": -1}, eval={"max_steps": 300})
    assert "steps, 0 of 10 episodes so far" in caplog.text


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": "CartPole-v1"}, "but this run has"),
        ({"episodes": 0}, "at least 1"),
        ({"episodes": 2.5}, "whole number"),
        ({"steps": float("inf")}, "whole number"),
        ({"model.hidden": [3]}, "not a setting that evaluation can change"),
    ],
)
async def test_what_cannot_be_evaluated_is_refused(folder, settings, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.evaluate(folder, **settings)


class Corridor(gymnasium.Env):
    """Its episodes last `length` steps, with observations of 20 kB. It pays the action."""

    observation_space = gymnasium.spaces.Box(0, 255, (20_000,), np.uint8)
    action_space = gymnasium.spaces.Box(0, 100, ())

    def __init__(self, length=3, broken=None):
        self.length = length
        self.is_broken = asyncrl.env_context().index == broken

    def reset(self, *, seed=None, options=None):
        assert not (self.is_broken and asyncrl.env_context().restarts)
        self.steps = 0
        return np.zeros(20_000, np.uint8), {}

    def step(self, action):
        self.steps += 1
        assert not (self.is_broken and self.steps == 2)
        return np.zeros(20_000, np.uint8), float(action), self.steps == self.length, False, {}


class Halves:
    """Its memory begins as a whole number, and it acts by adding a half to that."""

    def __init__(self):
        self.calls = []

    def initial_state(self, count):
        return np.zeros(count, np.int64)

    def act(self, rows, state, explore):
        self.calls.append((len(rows.streams), threading.current_thread()))
        return Decision(state + 0.5, state + 0.5)


async def play_corridor(policy, **settings):
    settings = {"env": Corridor, "workers": 0, "check_env": False} | settings
    async with asyncrl.open_evaluator(policy, **settings) as opened:
        return await opened.evaluate()


async def test_memory_does_not_grow_with_an_episodes_length():
    await play_corridor(Halves(), episodes=1)  # What is imported is not to count.
    tracemalloc.start()
    try:
        scores = await play_corridor(Halves(), episodes=1, env_config={"length": 2000})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert scores.lengths == [2000] and peak < 2000 * 20_000 / 2


async def test_batches_and_threads_are_as_set_and_a_memory_keeps_its_fractions():
    policy = Halves()
    scores = await play_corridor(policy, episodes=5, inference={"batch": 2, "threads": 2})
    sizes, threads = zip(*policy.calls, strict=True)
    assert scores.returns == [0.5 + 1 + 1.5] * 5
    assert max(sizes) == 2 and threading.current_thread() not in threads


@pytest.mark.parametrize("workers", [0, 2])
async def test_an_env_that_never_comes_back_keeps_its_crash_and_hands_on_the_rest(workers):
    settings = {"envs": 2, "workers": workers, "env_config": {"broken": 1}}
    scores = await play_corridor(Halves(), episodes=6, **settings)
    assert (scores.lengths, scores.crashed) == ([3, 1, 3, 3, 3, 3], 1)


async def test_a_policy_that_raises_fails_the_evaluation():
    class Broken:
        def act(self, rows, state, explore):
            return 1 / 0

    with pytest.raises(asyncrl.RunFailed, match="the policy raised ZeroDivisionError"):
        await play_corridor(Broken())


def test_a_loaded_policy_carries_its_memory_and_checks_its_input(folder):
    policy = asyncrl.load_policy(folder)
    action, state = policy.predict([0, 0, 5, 0])
    assert action == 5 and policy.predict([0, 0, 6, 1], state)[1]["seen"] == 2
    with pytest.raises(asyncrl.UsageError, match=r"predict was given an observation of shape"):
        policy.predict([0, 0])


async def test_sampled_actions_repeat_from_the_seed_on_several_workers():
    env = gymnasium.make("CartPole-v1")
    settings = {"env": "CartPole-v1", "envs": 4, "workers": 2, "seed": 1, "episodes": 24}
    returns = []
    for _ in range(3):
        policy = asyncrl.RandomPolicy(env.observation_space, env.action_space, seed=0)
        async with asyncrl.open_evaluator(policy, explore=True, **settings) as player:
            returns.append((await player.evaluate()).returns)
    assert returns[0] == returns[1] == returns[2] and len(set(returns[0])) > 1
