"""Simulators' own conventions work, and a mistake that no restart can cure is a usage error."""

import sys

import anyio
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.config.registry import find_env
from tests import cues
from tests.kinds import Undeclared
from tests.runs import call, read_lines

pytestmark = pytest.mark.anyio

QUICK = {"envs": 2, "workers": 0, "learn.unroll": 16, "learner.threads": 1}


@pytest.mark.parametrize("key", ["final_obs", "final_observation", None])
@pytest.mark.parametrize("declares", [True, False])
@pytest.mark.parametrize("sparse", [False, True])
async def test_a_vector_env_that_resets_in_the_same_step_loses_no_step(declares, key, sparse):
    config = {"declares": declares, "key": key, "sparse": sparse}
    own = {"env_config": config, "vectorize": "vector_entry_point"}
    async with asyncrl.open_sampler(env=cues.SameStep, envs=2, workers=0, **own) as sampler:
        episodes = await sampler.sample(episodes=12)
    assert {sum(episode.rewards) for episode in episodes} == {5}
    for episode in episodes:
        assert episode.observations.ravel().tolist() == [0, 1, 2, 3, 4, 5 if key else 4]


def undeclared(**config):
    return {"env": Undeclared, "env_config": config, "vectorize": "vector_entry_point"}


@pytest.mark.parametrize("lengths", [[5], [1, 1], [2, 2], [3, 3], [4, 5, 6], [300, 7]])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("same_step", [False, True])
async def test_every_episode_is_right_while_the_mode_is_in_doubt(same_step, sparse, lengths):
    settings = undeclared(same_step=same_step, sparse=sparse, lengths=lengths)
    async with asyncrl.open_sampler(**settings, envs=len(lengths), workers=0) as sampler:
        episodes = await sampler.sample(episodes=20)
        resets = await sampler.get_attr("resets")
    for episode in episodes:
        length = lengths[episode.env]
        final = length - 1 if same_step else length
        assert episode.observations.ravel().tolist() == [*range(length), final]
        assert sum(episode.rewards) == length
    assert same_step or set(resets) == {1}


async def test_withheld_rows_reach_a_sampler_that_asks_for_few_steps_at_a_time():
    settings = undeclared(same_step=False, lengths=[2, 3, 5])
    async with asyncrl.open_sampler(**settings, envs=3, workers=0) as sampler:
        chunks = [chunk for _ in range(40) for chunk in await sampler.sample(steps=3)]
    for env, length in enumerate([2, 3, 5]):
        times = [t for chunk in chunks if chunk.env == env for t in chunk.observations[1:, 0]]
        assert times[:20] == [1 + step % length for step in range(20)]


async def test_a_withheld_row_keeps_its_raw_reward_though_the_reset_pays(tmp_path):
    env = undeclared(same_step=False, lengths=[5, 6], reset_reward=100)
    env["wrappers"] = [{"ClipReward": {"max_reward": 0.5}}]
    await asyncrl.train(**env, **QUICK, dir=tmp_path, stop={"iterations": 1})
    scores = await asyncrl.evaluate(tmp_path, episodes=4, envs=2, workers=0)
    assert scores.returns == scores.lengths


@pytest.mark.parametrize(
    ("same_step", "settings"),
    [(True, {}), (False, {}), (False, {"deterministic": True}), (False, {"learn.unroll": 1})],
)
@pytest.mark.parametrize("sparse", [False, True])
async def test_training_scores_only_whole_episodes_of_it(tmp_path, sparse, same_step, settings):
    env = undeclared(same_step=same_step, sparse=sparse, lengths=[5, 5])
    result = await asyncrl.train(**env, **QUICK | settings, dir=tmp_path, stop={"episodes": 20})
    assert result.metrics["episode_return"] == result.metrics["episode_length"] == 5


@pytest.mark.parametrize("lengths", [[5], [1, 2], [3, 3], [2, 30, 7]])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("same_step", [False, True])
async def test_an_evaluation_scores_each_of_its_episodes_in_full(same_step, sparse, lengths):
    policy = asyncrl.RandomPolicy(
        Undeclared.single_observation_space, Undeclared.single_action_space
    )
    settings = undeclared(same_step=same_step, sparse=sparse, lengths=lengths)
    settings |= {"envs": len(lengths), "workers": 0, "episodes": 6 * len(lengths)}
    async with asyncrl.open_evaluator(policy, **settings) as evaluator:
        scores = await evaluator.evaluate()
    assert scores.returns == scores.lengths == 6 * lengths


class ShowsItsModeLate(Undeclared):
    """Its observations never change, and it pays only from its 100th step on."""

    calls = 0

    def reset(self, seed=None, options=None):
        time, info = super().reset()
        return 0 * time, info

    def step(self, actions):
        time, reward, *rest = super().step(actions)
        self.calls += 1
        return 0 * time, reward * (self.calls >= 100), *rest


@pytest.mark.parametrize("lengths", [[3], [3, 3]])
async def test_an_evaluation_goes_on_when_the_mode_shows_as_all_episodes_end(lengths):
    policy = asyncrl.RandomPolicy(
        Undeclared.single_observation_space, Undeclared.single_action_space
    )
    settings = undeclared(same_step=True, sparse=False, lengths=lengths) | {"env": ShowsItsModeLate}
    settings |= {"envs": len(lengths), "workers": 0, "episodes": 60 * len(lengths)}
    async with asyncrl.open_evaluator(policy, **settings) as evaluator:
        with anyio.fail_after(30):
            scores = await evaluator.evaluate()
    assert not scores.crashed and scores.returns[-10:] == scores.lengths[-10:] == [3] * 10


class UndeclaredWithLogs(Undeclared):
    single_observation_space = spaces.Dict(
        dict.fromkeys(["time", "log/time"], Undeclared.single_observation_space)
    )

    def reset(self, seed=None, options=None):
        time, info = super().reset()
        return {"time": time, "log/time": time}, info

    def step(self, actions):
        time, *rest = super().step(actions)
        return {"time": time, "log/time": time}, *rest


@pytest.mark.parametrize("same_step", [False, True])
async def test_a_vector_env_may_have_log_entries_in_either_mode(tmp_path, same_step):
    env = undeclared(same_step=same_step, declares=same_step, lengths=[5, 5])
    env |= {"env": UndeclaredWithLogs, "faults.restart": False}
    result = await asyncrl.train(**env, **QUICK, dir=tmp_path, stop={"episodes": 6})
    assert result.metrics["episode_length"] == 5


@pytest.mark.parametrize("name", ["PongNoFrameskip-v4", "Pong-v4"])
@pytest.mark.slow
def test_the_older_atari_ids_are_known_and_preprocessed(name):
    out, _ = call("check", name, "--set", "vectorize=async")
    assert "(4, 84, 84)" in out


@pytest.mark.slow
def test_a_constructor_may_parse_the_command_line(tmp_path):
    call("train", "--env", "tests.cues:ParsesArguments", "--dir", tmp_path, "--stop", "steps=1")
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["episode_length"] == 7


@pytest.mark.parametrize(("arguments", "length"), [(["--length", "3"], 3), (["--other"], 7)])
@pytest.mark.parametrize("workers", [0, 1])
async def test_it_gets_the_scripts_arguments_if_it_takes_them(
    monkeypatch, arguments, length, workers
):
    monkeypatch.setattr(sys, "argv", ["script.py", *arguments])
    async with asyncrl.open_sampler(env=cues.ParsesArguments, envs=1, workers=workers) as sampler:
        assert len((await sampler.sample(episodes=1))[0]) == length
    assert sys.argv[1:] == arguments


@pytest.mark.parametrize(
    ("env", "config", "complaint"),
    [
        (cues.ParsesArguments, {"required": True}, "parses the command line"),
        (cues.NoLastObservation, {}, "at the end of each episode returned an observation"),
        (cues.Fractions, {}, "uint8, would round away"),
        (cues.Fractions, {"shape": (2,), "dtype": "int64", "brightest": 200}, "would round away"),
        (cues.Fractions, {"shape": (2,), "dtype": "bool"}, "would round away"),
    ],
)
async def test_a_mistake_is_a_usage_error(tmp_path, env, config, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(env=env, env_config=config, dir=tmp_path, stop={"steps": 999}, **QUICK)


async def test_a_picture_that_spans_many_levels_is_rounded():
    own = {"env": cues.Fractions, "env_config.brightest": 200.3, "workers": 0}
    async with asyncrl.open_sampler(**own) as sampler:
        assert (await sampler.sample(episodes=1))[0].observations.max() == 200


async def test_an_allowed_infinity_is_no_fault_but_needs_normalising(tmp_path):
    own = QUICK | {"env": cues.Ranged, "stop.iterations": 2}
    row = (await asyncrl.train(**own, dir=tmp_path / "a")).metrics
    assert row["env_restarts"] == row["skipped_updates"] == 0
    with pytest.raises(asyncrl.UsageError, match="normalize_observations=true"):
        await asyncrl.train(**own, dir=tmp_path / "b", model={"normalize_observations": False})


async def test_an_envs_log_records_reach_the_scripts_handlers(caplog):
    caplog.set_level("INFO", "sim")
    async with asyncrl.open_sampler(env=cues.Logs, envs=3, workers=2) as sampler:
        await sampler.sample(episodes=3)
        await sampler.get_attr("length")
    said = sorted(record.getMessage() for record in caplog.records if record.name == "sim")
    assert said == [f"env {index} is built" for index in range(3)]


@pytest.mark.parametrize("env", ["tests.cues:make_cues_indirectly", cues.make_cues])
async def test_an_envs_factory_is_found_again_by_its_name(tmp_path, env):
    await asyncrl.train(env=env, dir=tmp_path, stop={"iterations": 1}, **QUICK)
    assert (await asyncrl.evaluate(tmp_path)).lengths == [3] * 10


@pytest.mark.parametrize(
    "name", ["tests.cues:logging.basicConfig", "gymnasium:make", "asyncrl:train", "os:getcwd"]
)
def test_no_function_of_a_library_is_followed_from_a_stored_name(name):
    with pytest.raises(asyncrl.UsageError, match="is not followed"):
        find_env(name, stored=True)
