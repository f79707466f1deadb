"""A `return` stop hands over a policy that was seen to meet it, as `evaluate` will play it."""

import logging

import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.settings import ModelSettings, OnPolicySettings, TransitionSettings
from asyncrl.config.sources import read_config
from asyncrl.data import AgentSpec, Decision
from asyncrl.roles.weights import WeightAverage
from asyncrl.storage import checkpoints
from asyncrl.wire import encode
from tests import cues
from tests.runs import in_turn

pytestmark = pytest.mark.anyio


class Scripted:
    """Names the cue when it explores. Acting greedily, it misses until update `greedy_from`."""

    class Settings(OnPolicySettings):
        unroll: int = 6
        greedy_from: int = 0

    def __init__(self, spec):
        self.greedy_from, self.updates = spec.learn["greedy_from"], 0

    def initial_state(self, count):
        return ()

    def act(self, rows, state, explore):
        is_right = explore or self.updates >= self.greedy_from
        return Decision((rows.observation.argmax(1) + (not is_right)) % 4)

    def set_weights(self, weights):
        self.updates = int(weights["updates"])

    def learn(self, batch):
        if hasattr(batch, "valid"):  # No greedy miss may be among the rows that are trained on.
            assert batch.reward[1:][batch.valid].all()
        self.updates += 1
        yield {}

    def weights(self):
        return {"updates": np.array(self.updates)}

    def save(self):
        return {"updates": self.updates}

    def load(self, state):
        self.updates = state["updates"]


class ScriptedOffPolicy(Scripted):
    class Settings(TransitionSettings):
        warmup: int = 8
        train_ratio: float = 1.0
        greedy_from: int = 0


class UnluckyAtFirst(Scripted):
    """Its first stretch of greedy actions all miss, and no later ones do."""

    def __init__(self, spec):
        super().__init__(spec)
        self.was_greedy, self.greedy_from = False, 10**9

    def act(self, rows, state, explore):
        if explore and self.was_greedy:
            self.greedy_from = 0
        self.was_greedy = not explore
        return super().act(rows, state, explore)


class Lucky(cues.Cues):
    """Pays, whatever is done, until the first confirmation cuts an episode short.

    It then pays nothing for 60 episodes. Their lengths differ, so some are sure to be cut.
    """

    def __init__(self):
        super().__init__(length=3 + asyncrl.env_context().index)
        self.time, self.unlucky = self.length, 0

    def reset(self, seed=None, options=None):
        if self.unlucky or self.time < self.length:
            self.unlucky += 1
        return super().reset(seed=seed)

    def pay(self, action):
        return 5.0 * (self.time == 0 and not 0 < self.unlucky < 60)


def vector_of_cues(num_envs):
    makers = [lambda n=n: cues.Cues(5 + n) for n in range(num_envs)]
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")


@in_turn(
    "settings",
    [
        {"workers": 0},
        {"workers": 2},
        {"workers": 2, "inference.place": "worker", "learn.max_lag": 0},
        {"workers": 1, "vectorize": "threads", "inference": {"batch": 2, "threads": 1}},
        {"workers": 0, "env": vector_of_cues, "vectorize": "vector_entry_point"},
        {"workers": 0, "deterministic": True},
        {"workers": 0, "algo": ScriptedOffPolicy},
    ],
)
async def test_where_only_sampling_meets_the_target_the_run_stores_that(tmp_path, settings, caplog):
    settings = {
        "env": cues.Cues,
        "algo": Scripted,
        "envs": 4,
        "learn.greedy_from": 10**9,
    } | settings
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"return": 5})
    assert result.reason == "return" and result.metrics["confirmed_return"] >= 5
    assert result.metrics["episode_return"] >= 5 and "only sampled actions" in caplog.text
    assert read_config(tmp_path / "config.yaml").values["eval"]["explore"] is True
    again = {"env": settings["env"], "workers": 0, "inference.place": "auto"}
    assert (await asyncrl.evaluate(tmp_path, **again)).mean_return >= 5
    assert (await asyncrl.evaluate(tmp_path, explore=False, **again)).mean_return == 0
    with asyncrl.open_blocking_deployment(tmp_path) as agent:
        assert (
            agent.act([0, 0, 1, 0]) == asyncrl.load_policy(tmp_path).predict([0, 0, 1, 0])[0] == 2
        )


async def test_a_few_unlucky_greedy_episodes_do_not_make_a_policy_sample(tmp_path):
    own = {"env": cues.Cues, "algo": UnluckyAtFirst, "envs": 4, "workers": 0, "stop.return": 5}
    result = await asyncrl.train(**own, dir=tmp_path)
    assert result.metrics["confirmed_return"] >= 5 and not asyncrl.load_policy(tmp_path).explores


async def test_a_greedy_policy_that_meets_it_is_stored_as_greedy_and_resumes_as_done(tmp_path):
    own = {"env": cues.Cues, "algo": Scripted, "workers": 0, "dir": tmp_path, "stop.return": 5}
    first = await asyncrl.train(**own)
    assert not asyncrl.load_policy(tmp_path).explores
    assert (await asyncrl.train(**own)).metrics["env_steps"] == first.metrics["env_steps"]


class Patient(Scripted):
    def learn(self, batch):
        self.updates += 1
        yield {}


class Relapses(Patient):
    """From its first greedy action, it misses every cue until 30 more updates have been made."""

    relapsed_at = None

    def act(self, rows, state, explore):
        if not explore and self.relapsed_at is None:
            self.relapsed_at = self.updates
        misses = self.relapsed_at is not None and self.updates < self.relapsed_at + 30
        return Decision((rows.observation.argmax(1) + misses) % 4)


@in_turn("settings", [{"workers": 0}, {"workers": 2}, {"workers": 0, "learn.max_lag": 0}])
async def test_training_goes_on_after_a_policy_fails_to_confirm(tmp_path, settings, caplog):
    caplog.set_level(logging.INFO, "asyncrl")
    own = {"env": cues.Cues, "algo": Relapses, "envs": 4, "window": 12, "stop.return": 5}
    result = await asyncrl.train(**own, **settings, dir=tmp_path)
    assert "so training goes on" in caplog.text
    assert result.metrics["confirmed_return"] == 5 and result.metrics["updates"] >= 30


async def test_an_unconfirmed_run_is_not_taken_for_finished(tmp_path):
    own = {"env": cues.Cues, "algo": Scripted, "workers": 0, "dir": tmp_path}
    first = await asyncrl.train(**own, stop={"iterations": 8})
    assert first.metrics["episode_return"] == 5 and "confirmed_return" not in first.metrics
    assert (await asyncrl.train(**own, stop={"return": 5})).metrics["confirmed_return"] == 5


async def test_a_flaky_env_can_confirm(tmp_path):
    own = {"env": cues.Crashing, "env_config": {"share": 0.2, "bad": 1}, "algo": Patient}
    result = await asyncrl.train(**own, workers=1, dir=tmp_path, stop={"return": 5})
    assert result.metrics["confirmed_return"] == 5 and result.metrics["env_restarts"]


@pytest.mark.slow
async def test_a_deterministic_run_confirms_alike_for_any_number_of_workers(tmp_path, caplog):
    caplog.set_level(logging.INFO, "asyncrl")
    own = {"env": Lucky, "envs": 4, "window": 12, "seed": 1, "deterministic": True}
    own |= {"learn.unroll": 6, "stop.return": 5}
    results = [await asyncrl.train(**own, workers=n, dir=tmp_path / str(n)) for n in (0, 1, 2)]
    assert "so training goes on" in caplog.text
    weights = [checkpoints.find(result.dir).snapshot.weights for result in results]
    assert len({encode(sorted(own.items())) for own in weights}) == 1


def test_the_saved_weights_average_out_noise_and_keep_up_with_a_trend():
    average, rng = WeightAverage(0.02), np.random.default_rng(0)
    for update in range(1, 10_001):
        weights = {"noisy": rng.normal(size=50), "rising": np.full(1, float(update))}
        average.add(weights | {"epsilon": np.array(update / 10)}, update)
    assert average.weights["noisy"].std() < 0.1
    assert 9700 < average.weights["rising"][0] < 9900 and average.weights["epsilon"] == 1000


def test_a_features_early_huge_scale_does_not_linger_in_them():
    average = WeightAverage(0.02)
    for update in range(1, 101):
        average.add({"observation.scale": np.full(1, 1e20 if update < 80 else 1.0)}, update)
    assert average.weights["observation.scale"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("learn", "budget", "sizes"),
    [
        ({"lr": 1.0}, 1000, [1, 1, 0.51, 0.02]),
        ({"lr": 1.0}, None, [1, 1, 1, 1]),
        ({"lr": 1.0, "lr_decay": 0}, 1000, [1, 1, 1, 1]),
        ({"lr": [[0, 1], [1000, 2]]}, 1000, [1, 1.5, 1.75, 2]),
    ],
)
def test_a_constant_step_size_falls_near_the_end_of_a_known_budget(learn, budget, sizes):
    env, model = cues.Cues(), ModelSettings().model_dump()
    ppo = PPO(AgentSpec(env.observation_space, env.action_space, model, learn, 0, budget=budget))
    for ppo.env_steps, size in zip((0, 500, 750, 1000), sizes, strict=True):
        assert ppo.step_size() == pytest.approx(size)


async def test_episodes_that_go_wrong_and_then_crash_count_against_a_policy(tmp_path):
    own = {"env": cues.Crashing, "env_config": {"share": 0.35}, "algo": Patient, "workers": 0}
    result = await asyncrl.train(**own, seed=0, dir=tmp_path, stop={"return": 5, "iterations": 12})
    assert result.reason == "iterations" and result.metrics["episode_return"] == 5


async def test_episodes_that_outlast_max_steps_in_training_too_can_confirm(tmp_path):
    own = {"env": cues.Cues, "algo": Scripted, "workers": 0, "eval.max_steps": 3}
    result = await asyncrl.train(**own, dir=tmp_path, stop={"return": 5, "iterations": 200})
    assert result.reason == "return"
