import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl.data.episode_files import EpisodeFolder
from asyncrl.data.spaces import Spaces
from asyncrl.envs import recorder
from tests.deploy.envs import Weather
from tests.runs import ROOT, in_turn, on_asyncio, on_trio, read_lines
from tests.shops import HEADS, Clerk, Errand, FullDisk, Shop, SlowShop


def record(folder, episodes=5, steps=10, env=None, **more):
    """Play by hand, and return the id and the actions of each episode."""
    env, played = asyncrl.watch(env or Shop(), record={"dir": folder, **more}), {}
    env.action_space.seed(0)
    for _ in range(episodes):
        env.reset()
        played[env.journal.episode_id] = actions = [env.action_space.sample() for _ in range(steps)]
        for action in actions:
            env.step(action)
    env.close()
    return played


@pytest.mark.parametrize("length", [10, 100])
def test_an_episode_is_written_when_it_ends_or_is_reset(tmp_path, length):
    played = record(tmp_path, env=Shop(length))
    assert {path.name for path in tmp_path.iterdir()} == {f"{id}.msgpack" for id in played}
    episodes = list(asyncrl.read_episodes(tmp_path))
    assert len(episodes) == 5 and [episode.id for episode in episodes] == list(played)
    for episode in episodes:
        assert episode.actions.tolist() == played[episode.id]
        assert episode.observations["hour"].tolist() == list(range(11))
        assert episode.rewards.tolist() == list(range(1, 11)) and episode.infos[3]["stock"] == {
            "a": -3
        }
        assert episode.terminated == (length == 10) and not episode.interrupted


def test_domain_states_and_frames_go_to_a_users_writer():
    class Writer(list):
        write = list.append

    what = {"writer": (written := Writer()), "states": "books", "frames": True}
    env = asyncrl.watch(Shop(length=2, render_mode="rgb_array"), record=what)
    env.reset(), env.step(0), env.step(1)
    [episode] = written
    assert episode.domain_states == [{"hour": n, "sales": list(range(n))} for n in range(3)]
    assert episode.frames[:, 0, 0, 0].tolist() == [0, 20, 40]


@pytest.mark.anyio
@on_asyncio
async def test_a_writer_is_closed_only_by_the_env_that_built_it():
    heard = []

    class Writer:
        def write(self, recording):
            heard.append("write")

        def close(self):
            heard.append("close")

    class Awaiting:
        async def write(self, recording): ...

    async def play(writer):
        settings = {"env": Shop, "env_config": {"length": 2}, "workers": 0, "episodes": 2}
        async with asyncrl.open_evaluator(Clerk(), record={"writer": writer}, **settings) as judge:
            await judge.evaluate()

    await play(Writer())
    await play(Writer)
    assert heard == ["write"] * 4 + ["close"] * 2
    with pytest.raises(asyncrl.UsageError, match="async"):
        await play(Awaiting)


def test_a_long_episode_is_written_in_chunks_that_stay_together(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STEPS", 4)
    record(tmp_path, episodes=2, steps=14)
    assert [(e.start, len(e)) for e in asyncrl.read_episodes(tmp_path)] == [
        (0, 4),
        (4, 4),
        (8, 4),
        (12, 2),
    ] * 2
    for half in asyncrl.EpisodeDataset(tmp_path).split(0.5, 0.5):
        assert [item["observation"]["hour"] for item in half] == list(range(14))


@pytest.mark.slow
@pytest.mark.anyio
@in_turn("how", [{"workers": 2}, {"workers": 0, "env": SlowShop}])
async def test_training_and_evaluation_record_in_one_format(tmp_path, how):
    settings = {"env": Shop, "env_config": {"length": 3}, "algo": Clerk, "envs": 2} | how
    result = await asyncrl.train(
        **settings, dir=tmp_path / "run", record={"dir": tmp_path / "a"}, stop={"steps": 50}
    )
    trained = list(asyncrl.read_episodes(tmp_path / "a"))
    assert sum(episode.done for episode in trained) >= result.metrics["episodes"] > 10
    assert {episode.env for episode in trained} == {0, 1}
    await asyncrl.evaluate(result.dir, episodes=3, out=tmp_path / "b")
    await asyncrl.evaluate(result.dir, episodes=3, record={"dir": tmp_path / "c", "states": "hour"})
    assert len(list((tmp_path / "a").iterdir())) == len(trained)
    assert [e.domain_states for e in asyncrl.read_episodes(tmp_path / "c")] == [[0, 1, 2, 3]] * 3
    assert len(asyncrl.EpisodeDataset([tmp_path / "b", tmp_path / "c"])) == 18


@pytest.mark.anyio
@on_trio
async def test_many_agents_are_recorded_jointly(tmp_path):
    settings = {"env": Errand, "workers": 0, "envs": 1, "learn": {"unroll": 8, "epochs": 1}}
    await asyncrl.train(
        **settings, dir=tmp_path / "run", record={"dir": tmp_path / "a"}, stop={"iterations": 1}
    )
    await asyncrl.evaluate(tmp_path / "run", episodes=1, out=tmp_path / "b")
    a, b = (next(asyncrl.read_episodes(tmp_path / name)) for name in "ab")
    np.testing.assert_equal(a.observations, b.observations)
    assert a.spaces == b.spaces and a.rewards.sum() == 3


@pytest.mark.anyio
@on_asyncio
async def test_a_crash_is_recorded_and_a_failing_writer_costs_no_env(tmp_path):
    settings = {"env": Shop, "algo": Clerk, "workers": 0, "envs": 1, "stop": {"steps": 30}}
    await asyncrl.train(
        **settings, env_config={"breaks_at": 4}, dir=tmp_path / "a", record={"dir": tmp_path / "e"}
    )
    assert (3, True) in {(len(e), e.interrupted) for e in asyncrl.read_episodes(tmp_path / "e")}
    result = await asyncrl.train(
        **settings, env_config={"length": 3}, dir=tmp_path / "b", record={"writer": FullDisk}
    )
    assert result.metrics["env_restarts"] == 0
    assert {fault["who"] for fault in read_lines(tmp_path / "b/faults.jsonl")} == {"the recorder"}


def test_a_dataset_has_an_item_for_each_step_and_splits_by_episode(tmp_path):
    played = record(tmp_path, env=Shop(length=10))
    (tmp_path / "._junk.msgpack").write_bytes(b"what macOS leaves")
    dataset = asyncrl.EpisodeDataset(tmp_path, threads=3)
    assert isinstance(dataset, torch.utils.data.Dataset) and len(dataset) == 50
    batch = next(iter(torch.utils.data.DataLoader(dataset, batch_size=50)))
    assert batch["action"].tolist() == [action for own in played.values() for action in own]
    assert batch["observation"]["hour"].tolist() == list(range(10)) * 5
    assert batch["next_observation"]["hour"].tolist() == batch["reward"].tolist()
    assert batch["terminated"].tolist() == ([False] * 9 + [True]) * 5
    large, small = dataset.split(0.8, 0.2, seed=1)
    assert (len(large), len(small)) == (40, 10)
    assert sorted(episode.id for episode in large.episodes + small.episodes) == list(played)
    with pytest.raises(asyncrl.UsageError, match="too few"):
        dataset.split(0.99, 0.01)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_damaged_file_is_named(tmp_path, where, is_cut):
    shutil.rmtree(tmp_path / "a", ignore_errors=True)
    record(tmp_path / "a", episodes=2, steps=2)
    data = bytearray((path := max((tmp_path / "a").iterdir())).read_bytes())
    data[place := int(where * len(data))] ^= 0x10
    path.write_bytes(data[:place] if is_cut else data)
    with pytest.raises(asyncrl.UsageError, match=path.name):
        asyncrl.EpisodeDataset(tmp_path / "a")


@pytest.fixture
def minari(tmp_path, monkeypatch):
    """Minari, with no datasets. It needs NumPy 2, so `make test-lowest` goes without it."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return pytest.importorskip("minari")


class Gallery(Shop):
    observation_space = spaces.Dict(
        [
            ("z", spaces.Box(0, 255, (40, 40, 3), np.uint8)),
            ("a", spaces.Tuple([spaces.Text(9), spaces.Discrete(3)])),
        ]
    )

    def observe(self):
        return self.observation_space.sample()

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"stock": {"a": 0}, "note": "é", "odd": None}


def test_minari_reads_what_we_export_and_gives_all_of_it_back(tmp_path, minari):
    env = Gallery(length=3, actions=HEADS, render_mode="rgb_array")
    record(tmp_path / "a", episodes=2, steps=3, env=env, states="books", frames=True)
    asyncrl.to_minari(tmp_path / "a", "shop/test-v0")
    ours, dataset = list(asyncrl.read_episodes(tmp_path / "a")), minari.load_dataset("shop/test-v0")
    assert (dataset.total_steps, dataset.action_space) == (6, HEADS)
    assert list(minari.list_local_datasets()) == ["shop/test-v0"]
    for episode, theirs in zip(ours, dataset, strict=True):
        np.testing.assert_equal(theirs.observations, episode.observations)
        np.testing.assert_equal(
            (theirs.actions, theirs.rewards), (episode.actions, episode.rewards)
        )
        assert theirs.terminations.tolist() == [False, False, True] and not theirs.truncations.any()
        assert theirs.infos["stock"]["a"].tolist() == [0, -1, -2, -3]
    asyncrl.from_minari("shop/test-v0", tmp_path / "b")
    for path in (tmp_path / "a").iterdir():
        assert (tmp_path / "b" / path.name).read_bytes() == path.read_bytes()
    with pytest.raises(asyncrl.UsageError, match="already"):
        asyncrl.to_minari(tmp_path / "a", "shop/test-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_of_minaris_survives_the_way_here_and_back(tmp_path, minari):
    h5py = pytest.importorskip("h5py")
    rng, buffers = np.random.default_rng(0), []
    for steps in (1, 4):
        ends = np.arange(steps) == steps - 1
        values = (
            rng.random((steps + 1, 4), np.float32),
            rng.integers(2, size=steps),
            rng.random(steps),
        )
        infos = {"x": {"y": rng.random((steps + 1, 2))}, "word": ["ü"] * (steps + 1)}
        infos |= {"each step": rng.random(steps), "once": {"a": np.arange(7), "b": 0.5}}
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                None, steps, {"low": 0.5}, *values, ends, ends, infos
            )
        )
    before = minari.create_dataset_from_buffers(
        "theirs-v0", buffers, "CartPole-v1", author="A. Lab"
    )
    before.storage.update_metadata({"lab": 3})
    before.storage.update_episode_metadata([{"goal": 1, "map/size": 2}, {"goal": 2}])
    asyncrl.from_minari("theirs-v0", tmp_path / "a")
    assert len(asyncrl.EpisodeDataset(tmp_path / "a")) == 5
    asyncrl.to_minari(tmp_path / "a", "back-v0")
    after = minari.load_dataset("back-v0")
    np.testing.assert_equal(list(map(vars, after)), list(map(vars, before)))
    np.testing.assert_equal(
        *(list(own.storage.get_episode_metadata([0, 1])) for own in (after, before))
    )
    assert after.storage.metadata["author"] == {"A. Lab"} and after.env_spec.id == "CartPole-v1"
    assert after.storage.metadata["lab"] == 3
    with h5py.File(after.storage.data_path / "main_data.hdf5", "a") as file:
        file["episode_0/rewards"][:] = 9
    asyncrl.from_minari("back-v0", tmp_path / "b")
    assert next(asyncrl.read_episodes(tmp_path / "b")).rewards.tolist() == [9]


def test_a_failed_export_leaves_nothing_in_minari(tmp_path, minari):
    record(tmp_path / "a", episodes=2)
    first = next(asyncrl.read_episodes(tmp_path / "a"))
    other = Spaces(first.spaces.observation, spaces.Discrete(9))
    EpisodeFolder(tmp_path / "a", fresh=False).write(replace(first, id=first.id + 5, spaces=other))
    for dataset_id, complaint in (("a-v0", "other spaces"), ("no version", "no id for Minari")):
        with pytest.raises(asyncrl.UsageError, match=complaint):
            asyncrl.to_minari(tmp_path / "a", dataset_id)
    with pytest.raises(asyncrl.UsageError, match="can't load a-v0"):
        asyncrl.from_minari("a-v0", tmp_path / "b")
    assert not minari.list_local_datasets()


@pytest.mark.slow
@pytest.mark.anyio
@on_asyncio
async def test_20_expert_episodes_are_cloned_and_ppo_starts_from_the_clone(tmp_path):
    await asyncrl.evaluate(
        ROOT / "tests/fixtures/run-format-1", episodes=20, out=tmp_path / "expert"
    )
    usual = {"env": "CartPole-v1", "seed": 0, "workers": 1, "learner.threads": 1}
    cloning = {"algo": "bc", "learn.dataset": tmp_path / "expert", "stop": {"updates": 500}}
    await asyncrl.train(**usual, **cloning, dir=tmp_path / "bc")
    assert (await asyncrl.evaluate(tmp_path / "bc")).mean_return >= 450
    going_on = {"init.run": tmp_path / "bc", "learn.lr": 1e-4, "stop": {"iterations": 1}}
    await asyncrl.train(**usual, **going_on, dir=tmp_path / "ppo")
    assert (await asyncrl.evaluate(tmp_path / "ppo")).mean_return >= 450


@pytest.mark.anyio
@on_trio
@pytest.mark.parametrize(
    ("dataset", "complaint"),
    [(None, "needs episodes"), ("a", "but the env has"), ("b", "holds no")],
)
async def test_what_cannot_be_cloned_is_refused(tmp_path, dataset, complaint):
    record(tmp_path / "a", episodes=1)
    learn = {"dataset": dataset and tmp_path / dataset}
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(
            env="CartPole-v1", algo="bc", workers=0, learn=learn, dir=tmp_path / "run"
        )


@pytest.mark.anyio
@on_asyncio
async def test_actions_that_their_masks_forbid_are_not_cloned(tmp_path):
    for name in "ab":
        record(tmp_path / name, env=Weather("one"))
    learn = {"dataset": [tmp_path / "a", tmp_path / "b"]}
    settings = {"env": Weather, "env_config": {"actions": "one"}, "algo": "bc", "workers": 0}
    with pytest.raises(asyncrl.UsageError, match="masks forbid"):
        await asyncrl.train(**settings, learn=learn, dir=tmp_path / "run")
