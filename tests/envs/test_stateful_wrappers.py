"""A policy is evaluated and deployed as it was trained, and returns are the env's own."""

from types import SimpleNamespace

import anyio
import gymnasium
import pytest
from gymnasium import wrappers

import asyncrl
from asyncrl.storage import checkpoints
from tests.cues import Cues, Levels, Thermostat

pytestmark = pytest.mark.anyio

QUICK = {"workers": 0, "envs": 4, "seed": 0, "learn.unroll": 32, "learner.threads": 1}
NAME = "NormalizeObservation.obs_rms"


class Wrapped(gymnasium.Wrapper):
    """Has the wrapper within it, as an env from a user's factory does."""

    def __init__(self):
        super().__init__(wrappers.NormalizeObservation(Thermostat()))


def train(folder, **settings):
    return anyio.run(lambda: asyncrl.train(dir=folder, stop={"steps": 2500}, **QUICK, **settings))


@pytest.fixture(scope="module")
def normalized(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), env=Thermostat, wrappers=["NormalizeObservation"])


def play(env, act):
    """Return the reward for the first step of ten episodes."""
    return [env.step(act(env.reset(seed=seed)[0]))[1] for seed in range(10)]


async def test_evaluation_and_samplers_get_the_statistics_of_training(normalized):
    assert (await asyncrl.evaluate(normalized.dir, episodes=20)).returns == [5] * 20
    own = {"env": Wrapped, "policy": asyncrl.load_policy(normalized.dir), "explore": False}
    async with asyncrl.open_sampler(**own, workers=0) as sampler:
        assert {sum(episode.rewards) for episode in await sampler.sample(episodes=20)} == {5}


def test_a_deployment_gets_them(normalized):
    with asyncrl.open_blocking_deployment(normalized.dir) as agent:
        assert [agent.act([degrees]) for degrees in [20] * 50 + [10]] == [1] * 50 + [0]


def test_a_loop_of_ones_own_can_get_them(normalized):
    policy, env = asyncrl.load_policy(normalized.dir), Wrapped()
    policy.restore_wrappers(env)
    assert play(env, lambda observation: policy.predict(observation)[0]) == [1] * 10
    with pytest.raises(asyncrl.UsageError, match="has no NormalizeObservation"):
        policy.restore_wrappers(Thermostat())


def test_what_cannot_apply_them_refuses(normalized, tmp_path):
    with pytest.raises(asyncrl.UsageError, match="which the file can't hold"):
        asyncrl.export(normalized.dir, tmp_path / "policy.onnx")
    within = train(tmp_path / "run", env=Wrapped).dir
    refusal = pytest.raises(asyncrl.UsageError, match="restore_wrappers")
    with refusal, asyncrl.open_blocking_deployment(within):
        pass


async def test_a_resumed_run_and_its_evaluations_go_on_from_them(normalized, tmp_path):
    before = checkpoints.find(normalized.dir).wrapper_statistics[NAME]
    assert before["mean"] == pytest.approx(15, abs=1) and before["count"] > 500
    own = {"stop.steps": 3000, "eval.every_steps": 100}
    result = await asyncrl.train(restore=normalized.dir, dir=tmp_path, **own)
    assert checkpoints.find(tmp_path).wrapper_statistics[NAME]["count"] > before["count"]
    assert result.metrics["eval/episode_return"] == 5


def vector_of_levels(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: Levels(3)] * num_envs)


def vector_of_wrapped(num_envs, level):
    return gymnasium.vector.SyncVectorEnv(
        [lambda: wrappers.NormalizeReward(Levels(level))] * num_envs
    )


CLIP = {"ClipReward": {"max_reward": 1}}


@pytest.mark.parametrize(
    "settings",
    [
        {"wrappers": ["NormalizeReward"]},
        {"env": vector_of_wrapped, "vectorize": "vector_entry_point"},
        {"wrappers": [CLIP, "NormalizeReward"], "deterministic": True},
        {"env": lambda level: wrappers.NormalizeReward(Levels(level))},
        {
            "env": vector_of_levels,
            "env_config": {},
            "vectorize": "vector_entry_point",
            "wrappers": [CLIP],
        },
    ],
)
async def test_returns_are_the_envs_own(tmp_path, settings):
    settings = {"env": Levels, "env_config": {"level": 3}} | settings
    result = await asyncrl.train(**settings, **QUICK, dir=tmp_path, stop={"return": 15})
    assert result.metrics["episode_return"] == result.metrics["confirmed_return"] == 15
    assert (await asyncrl.evaluate(tmp_path, env=settings["env"])).returns == [15] * 10


async def test_the_learner_still_gets_the_wrappers_rewards():
    halved = {"ClipReward": {"max_reward": 0.5}}
    async with asyncrl.open_sampler(env=Cues, wrappers=[halved], workers=0) as sampler:
        assert max(max(episode.rewards) for episode in await sampler.sample(episodes=20)) == 0.5


async def test_evaluate_applies_the_attributes_that_were_set(tmp_path):
    async with asyncrl.open_run(env=Levels, dir=tmp_path, **QUICK) as run:
        await run.set_attr("level", 4)
        await run.save()
    for given, level in [({}, 4), ({"env_config.level": 2}, 2), ({"eval.attributes": False}, 1)]:
        assert (await asyncrl.evaluate(tmp_path, **given)).mean_return == 5 * level


class Tracks(Levels):
    """Keeps running statistics that have nothing to do with normalising."""

    def reset(self, seed=None, options=None):
        self.tracker = SimpleNamespace(mean=0.0, var=0.0, count=0)
        return super().reset(seed=seed)


async def test_an_envs_own_statistics_are_left_alone(tmp_path):
    await asyncrl.train(env=Tracks, dir=tmp_path, stop={"iterations": 1}, **QUICK)
    assert checkpoints.find(tmp_path).wrapper_statistics == {}
