"""Every form of env is built with its config and wrappers, or refused by name."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.config.registry import find_env
from tests.kinds import MODES, Awaited, Levelled, Tensors
from tests.runs import ROOT, in_turn, on_asyncio

pytestmark = pytest.mark.anyio
NATIVE = {"vectorize": "vector_entry_point"}


@pytest.fixture
def register():
    before = dict(gymnasium.registry)
    yield gymnasium.register
    gymnasium.registry.clear()
    gymnasium.registry.update(before)


class Configured(Levelled):
    def __init__(self, config):
        super().__init__(config["length"])


async def lengths(**settings):
    async with asyncrl.open_sampler(envs=2, **settings) as sampler:
        return list(map(len, await sampler.sample(episodes=2)))


@pytest.mark.slow
@in_turn(
    "env",
    [
        Levelled,
        Configured,
        lambda length: Levelled(length),
        lambda cfg: Levelled(cfg["length"]),
        lambda env_config: Levelled(**env_config),
        "tests.kinds:Levelled",
        f"{ROOT}/tests/kinds.py:Levelled",
        "Made-v0",
        "tests.kinds:Made-v0",
        "Whole-v0",
    ],
)
async def test_every_form_of_env_gets_its_config(env, register):
    register("Made-v0", lambda length: Levelled(length), kwargs={"length": 2})
    register("Whole-v0", lambda config: Configured(config))
    assert await lengths(env=env, env_config={"length": 6}) == [6, 6]


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("vectorize", ["sync", "async"])
async def test_env_config_overrides_registered_arguments_key_by_key(vectorize, register):
    registered = {"forward_reward_weight": 2.0, "reset_noise_scale": 0.2}
    register("Paddler-v0", gymnasium.spec("Swimmer-v4").entry_point, kwargs=registered)
    settings = {"env_config": {"forward_reward_weight": 3.0}, "envs": 2, "vectorize": vectorize}
    async with asyncrl.open_sampler(env="Paddler-v0", **settings) as sampler:
        assert await sampler.get_attr("_forward_reward_weight") == [3.0] * 2
        assert await sampler.get_attr("_reset_noise_scale") == [0.2] * 2


@pytest.mark.slow
@in_turn("mode", MODES, first="trio")
async def test_an_env_knows_its_context_after_a_restart(mode):
    async with asyncrl.open_sampler(**MODES[mode], envs=2, env_config={"crash_at": 2}) as sampler:
        episodes = await sampler.sample(episodes=2)
    workers = MODES[mode].get("workers", 2 if mode == "async" else 1)
    for episode in episodes:
        index = 0 if mode.isupper() else episode.env
        worker = min(workers, 1 + index)
        for info in episode.infos:
            assert (info["index"], info["worker"], info["restarts"]) == (index, worker, 1)


@pytest.mark.slow
@on_asyncio
async def test_all_autoreset_modes_give_the_transitions_of_single_envs():
    class Still:
        def act(self, rows, state, explore):
            return asyncrl.data.Decision(rows.observation[:, 2])

    async def transitions(mode):
        async with asyncrl.open_sampler(**MODES[mode], envs=3, policy=Still()) as sampler:
            columns = asyncrl.to_columns(await sampler.sample(episodes=12))
        return {name: columns[name].tolist() for name in columns.keys() - {"id", "extras"}}

    single = await transitions("sync")
    for mode in gymnasium.vector.AutoresetMode:
        assert await transitions(mode.name) == single


@pytest.mark.parametrize("env", ["Fast-v0", "Factory-v0", Tensors])
async def test_a_native_env_gets_its_size_and_config_and_may_use_tensors(env, register):
    register("Fast-v0", vector_entry_point="tests.kinds:Tensors")
    register("Factory-v0", lambda num_envs, **config: Tensors(num_envs, **config))
    settings = NATIVE | {"env_config": {"level": 2.0}, "envs": 3, "workers": 0}
    async with asyncrl.open_sampler(env=env, **settings) as sampler:
        assert await sampler.get_attr("level") == [2.0] * 3
        await sampler.set_attr("level", [1.0, 2.0, 3.0])
        for episode in await sampler.sample(episodes=6):
            assert episode.observations.tolist() == [[0], [1], [2]]
            assert (episode.rewards == (1 + episode.env) * episode.actions).all()
            assert episode.infos[-1] == {"size": 3, "time": 2}


async def test_a_native_env_takes_gymnasiums_vector_wrappers_and_time_limit():
    settings = {
        "env_config": {"max_episode_steps": 4},
        "wrappers": [{"ClipReward": {"max_reward": 0.5}}],
    }
    async with asyncrl.open_sampler(env="CartPole-v1", **NATIVE, **settings) as sampler:
        for episode in await sampler.sample(episodes=20):
            assert episode.rewards.tolist() == [0.5] * 4 and episode.truncated


async def test_a_coroutine_env_takes_time_limits_and_transforms(register, tmp_path):
    register("Awaited-v0", Awaited, max_episode_steps=2)
    wrappers = [
        {"TransformAction": {"func": lambda a: a + 10, "action_space": spaces.Discrete(3)}},
        {"TransformObservation": {"func": lambda o: o[3:], "observation_space": spaces.Box(0, 9)}},
        {"TransformReward": {"func": lambda reward: -reward}},
    ]
    settings = {"wrappers": wrappers, "env_config": {"diary": tmp_path}, "envs": 2}
    async with asyncrl.open_sampler(env="Awaited-v0", **settings) as sampler:
        assert await sampler.call("doubled") == [0, 2]
        for episode in await sampler.sample(episodes=6):
            assert episode.truncated and episode.observations.tolist() == [[0], [1], [2]]
            assert np.array_equal(episode.rewards, -10 - episode.actions)
    assert {path.name for path in tmp_path.iterdir()} == {"0", "1"}  # Each was closed.


@in_turn(
    ("settings", "why"),
    [
        ({"env": Awaited, "wrappers": ["MaxAndSkipObservation"]}, "MaxAndSkipObservation can't"),
        ({"env": "CartPole-v1", "wrappers": ["TimeLimit"], **NATIVE}, "TimeLimit can't apply"),
        ({"env": "CartPole-v1", "faults.crash_reward": -1, **NATIVE}, "fails as a whole"),
        ({"env": "Acrobot-v1", **NATIVE}, "no vector entry point"),
        ({"env": lambda: gymnasium.make_vec("CartPole-v1")}, "vectorize=vector_entry_point"),
        ({"env": lambda num_envs: gymnasium.make_vec("CartPole-v1", 5), **NATIVE}, "gave 5 envs"),
    ],
    first="trio",
)
async def test_what_cannot_work_is_refused_by_name(settings, why):
    with pytest.raises(asyncrl.UsageError, match=why):
        await lengths(**settings)


def test_a_package_that_declares_a_namespace_is_asked_to_register_it(tmp_path, monkeypatch):
    (about := tmp_path / "games-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: games\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[gymnasium.envs]\nGames = own_games:register\n")
    (tmp_path / "own_games.py").write_text(
        "import gymnasium\ndef register(): gymnasium.register('Games/Snap-v0', dict)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert find_env("Games/Snap-v0", stored=False).name == "Games/Snap-v0"
    del gymnasium.registry["Games/Snap-v0"]
    with pytest.raises(asyncrl.UsageError, match="as in --env module:Zzz-Qq-v0"):
        find_env("Zzz-Qq-v0", stored=False)
