"""`open_sampler`: each call gives what it asked for, whatever the env does."""

import random

import anyio
import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.data import Decision, chunks
from tests.kinds import (
    MODES,
    Awaited,
    Levelled,
    OneGoodEpisode,
    Parrot,
    Remembering,
    check_chunk,
    vector_of,
)
from tests.runs import in_turn, on_asyncio, on_trio
from tests.simulators import Everything, Flaky

pytestmark = pytest.mark.anyio


@pytest.mark.slow
@in_turn("mode", MODES)
async def test_any_series_of_calls_gives_what_was_asked_and_loses_no_step(mode):
    rng, unfinished, seen = np.random.default_rng(0), {}, set()
    async with asyncrl.open_sampler(**MODES[mode], envs=3, unroll=7, policy=Remembering) as sampler:
        for kind in rng.choice(
            ["steps", "default", "reset", "episodes"], 60, p=[0.7, 0.1, 0.1, 0.1]
        ):
            count = 21 if kind == "default" else int(rng.integers(1, 12))
            if kind in ("reset", "episodes"):
                unfinished.clear()
            if kind == "episodes":
                chunks = await sampler.sample(episodes=count)
                shares = np.bincount([chunk.env for chunk in chunks], minlength=3)
                assert len(chunks) == count and np.ptp(shares) <= 1
                assert all(chunk.done and not chunk.start for chunk in chunks)
            else:
                asked = {} if kind == "default" else {"steps": count, "reset": kind == "reset"}
                chunks = await sampler.sample(**asked)
                assert count <= sum(map(len, chunks)) < count + 3
            for chunk in chunks:
                check_chunk(chunk)
                assert chunk.state["steps"] == chunk.start
                assert (chunk.actions == chunk.observations[:-1, 3]).all()
                assert (chunk.extras["row"] == chunk.observations[:-1, 2]).all()
                if before := unfinished.pop(chunk.env, None):
                    assert (chunk.id, chunk.start) == (before.id, before.start + len(before))
                    assert (chunk.observations[0] == before.observations[-1]).all()
                else:
                    assert chunk.start == 0 and chunk.id not in seen
                seen.add(chunk.id)
                if not chunk.done:
                    unfinished[chunk.env] = chunk


@pytest.mark.slow
@in_turn("mode", MODES, first="trio")
async def test_whole_episodes_stream_as_they_end(mode):
    async with asyncrl.open_sampler(**MODES[mode], envs=3) as sampler:
        await sampler.sample(steps=4)
        episodes = []
        async for episode in sampler:
            episodes.append(episode)
            if len(episodes) > 20 and len({episode.env for episode in episodes}) == 3:
                break
        for count in [1, 2, 3, 4, 5] * 8:  # Streaming leaves steps held, and others under way.
            assert count <= sum(map(len, await sampler.sample(steps=count))) < count + 3
            await anext(sampler)
    for episode in episodes:
        check_chunk(episode)
        assert episode.done and episode.start == 0


@pytest.mark.parametrize("place", [{"workers": 0}, {"workers": 1}, {"vectorize": "async"}])
async def test_a_crashed_episode_is_left_out(place):
    calls = [{"episodes": 2}] * 2 + [{"steps": 10}] * 2
    async with asyncrl.open_sampler(env=OneGoodEpisode, envs=2, **place) as sampler:
        results = [await sampler.sample(**call) for call in calls]
    assert [list(map(len, chunks)) for chunks in results] == [[10, 10], [10, 10], [5, 5], [5, 5]]
    flags = [{i["has_finished"] for chunk in chunks for i in chunk.infos} for chunks in results]
    assert flags == [{False}, {False}, {True}, {False}]


async def test_crashed_steps_come_marked_on_request():
    async with asyncrl.open_sampler(env=OneGoodEpisode, envs=1, keep_interrupted=True) as sampler:
        _, begun = await sampler.sample(steps=15)
        crashed, fresh = await sampler.sample(steps=5)
    assert (crashed.id, crashed.start, len(crashed)) == (begun.id, 5, 4)
    assert crashed.interrupted and not crashed.done
    assert (fresh.start, len(fresh), fresh.interrupted) == (0, 5, False)


@pytest.mark.slow
@in_turn("how", ["segfault", "sleep", "ask"], vectorize=["sync", "threads", "async"])
async def test_sampling_goes_on_when_an_env_dies_hangs_or_waits(how, vectorize):
    patience = 1 if how == "sleep" else 60
    settings = {"env_config": {"how": how, "length": 8}, "faults.step_timeout": patience}
    async with asyncrl.open_sampler(env=Flaky, envs=2, vectorize=vectorize, **settings) as sampler:
        episodes = await sampler.sample(episodes=4)
    assert [(episode.env, len(episode)) for episode in episodes] == [(0, 8)] * 2 + [(1, 8)] * 2
    assert all(episode.observations[0, 1] == 1 for episode in episodes[2:])


async def test_the_others_make_up_for_an_env_that_never_gets_far():
    config = {"at": 3, "lives": 1 << 30, "length": 50}
    async with asyncrl.open_sampler(env=Flaky, env_config=config, envs=2, workers=0) as sampler:
        assert 40 <= sum(map(len, await sampler.sample(steps=40))) < 42
        with pytest.raises(asyncrl.RunFailed, match="env 1 failed in 100 episodes in a row"):
            await sampler.sample(episodes=2)


async def test_a_slow_coroutine_env_holds_up_no_other():
    async with asyncrl.open_sampler(env=Awaited, env_config={"stuck": 1}, envs=3) as sampler:
        assert {chunk.env for chunk in await sampler.sample(steps=300)} <= {0, 2}


@pytest.mark.slow
@in_turn("mode", MODES, first="trio")
async def test_a_cancelled_call_leaves_the_sampler_usable(mode):
    async with asyncrl.open_sampler(**MODES[mode], envs=3) as sampler:
        for seconds in (0, 0.001, 0.02):
            for asked in ({"steps": 10**9}, {"episodes": 10**9}):
                with anyio.move_on_after(seconds):
                    await sampler.sample(**asked)
                chunks = await sampler.sample(steps=5)
                assert 5 <= sum(map(len, chunks)) < 8
                for chunk in chunks:
                    check_chunk(chunk)


async def test_a_version_may_be_a_time_in_nanoseconds():
    version = 1_700_000_000_123_456_789  # More digits than a float holds.
    async with asyncrl.open_sampler(
        env=Levelled, envs=1, workers=0, policy=Remembering()
    ) as sampler:
        assert sampler.set_weights({"offset": np.array(0)}, version) == version
        [chunk] = await sampler.sample(steps=1)
    assert chunk.versions.tolist() == [version]


async def test_chunks_hold_the_version_and_convert_to_columns():
    policy = Remembering()
    async with asyncrl.open_sampler(env=Levelled, envs=2, workers=0, policy=policy) as sampler:
        assert (sampler.policy, sampler.index) == (policy, 0)
        chunks = await sampler.sample(steps=4)
        assert sampler.set_weights({"offset": np.array(100)}) == 1
        chunks += await sampler.sample(steps=4)
        random = await sampler.sample(steps=4, random=True)
    columns = asyncrl.to_columns(chunks)
    assert columns["env"].tolist() == [0, 0, 1, 1, 0, 0, 1, 1]
    assert columns["step"].tolist() == [0, 1, 0, 1, 2, 0, 2, 3]
    assert columns["versions"].tolist() == [0] * 4 + [1] * 4
    assert (columns["actions"] == columns["step"] + 100 * columns["versions"]).all()
    assert (columns["next_observations"][:, 2] == columns["extras"]["row"] + 1).all()
    assert [np.flatnonzero(columns[end]).tolist() for end in ("terminated", "truncated")] == [
        [4],
        [7],
    ]
    assert not random[0].extras and set(asyncrl.to_columns(random)["versions"]) == {-1}


@pytest.mark.slow
@on_asyncio
async def test_an_algorithms_name_gives_a_fresh_network_and_a_seed_repeats():
    async def sample(seed):
        async with asyncrl.open_sampler(env="CartPole-v1", policy="PPO", seed=seed) as sampler:
            assert sampler.weights["layer0.weight"].shape[1] == 4
            return asyncrl.to_columns(await sampler.sample(steps=400))

    first, again, other = [await sample(seed) for seed in (1, 1, 2)]
    assert np.allclose(first["extras"]["log_prob"], np.log(0.5), atol=0.1)
    assert np.array_equal(first["observations"], again["observations"])
    assert not np.array_equal(first["observations"], other["observations"])


async def test_random_actions_cover_the_space_and_obey_masks():
    async with asyncrl.open_sampler(env=Everything, seed=0, faults={"restart": False}) as sampler:
        actions = asyncrl.to_columns(await sampler.sample(steps=400))["actions"]
    box, multi, bits, small = actions["rest"]
    assert set(actions["move"]) == {-1, 0, 1, 2} and set(multi[:, 1]) == {-5, -4, -3}
    assert set(bits.flat) == {0, 1} and set(small.flat) == set(range(-3, 4))
    assert np.allclose(np.quantile(box, [0, 0.25, 1]), [2, 2.25, 3], atol=0.05)


@pytest.mark.parametrize("workers", [0, 1])
async def test_text_passes_unchanged_to_and_from_an_async_policy(workers):
    words = ["", "naïve \udc80\0", "far longer than the space allows \0"]

    class Speaker:
        async def act(self, rows, state, explore):
            await anyio.sleep(0)
            return Decision([words[turn % 3] for turn in rows.observation["turn"]])

    async with asyncrl.open_sampler(env=Parrot, policy=Speaker(), workers=workers) as sampler:
        for episode in await sampler.sample(episodes=9):
            assert list(episode.actions) == words == list(episode.observations["said"][1:])
        [episode] = await sampler.sample(episodes=1, random=True)
        assert all(word in sampler.action_space for word in episode.actions)


@in_turn("vectorize", ["sync", "async"], first="trio")
async def test_mujoco_steps_as_it_does_by_hand(vectorize):
    async with asyncrl.open_sampler(env="Hopper-v5", envs=2, vectorize=vectorize) as sampler:
        seeds = await sampler.get_attr("np_random_seed")
        episodes = await sampler.sample(episodes=2)
    for seed, episode in zip(seeds, episodes, strict=True):
        env = gymnasium.make("Hopper-v5")
        assert (env.reset(seed=seed)[0] == episode.observations[0]).all()
        steps = [env.step(action) for action in episode.actions]
        assert np.array_equal([step[0] for step in steps], episode.observations[1:])
        assert [step[4] for step in steps] == episode.infos[1:] and steps[-1][2]


async def test_bad_calls_are_refused_and_do_no_harm():
    class Wrong:
        def act(self, rows, state, explore):
            return self.answer

    async with asyncrl.open_sampler(env=Levelled, envs=2, workers=0, policy=Wrong()) as sampler:
        for asked in ({"steps": 1, "episodes": 1}, {"steps": -1}, {"episodes": -1}, {"steps": 1.5}):
            with pytest.raises(ValueError, match=next(iter(asked))):
                await sampler.sample(**asked)
        for answer, why in (([0, 1], "returned a list"), (Decision([0]), r"shape \(1,\) for 2")):
            sampler.policy.answer = answer
            with pytest.raises(asyncrl.UsageError, match=why):
                await sampler.sample()
        assert await sampler.sample(steps=0) == await sampler.sample(episodes=0) == []
        assert len(await sampler.sample(episodes=3, random=True)) == 3
    with pytest.raises(asyncrl.UsageError, match="closed"):
        await sampler.sample()


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"unrol": 5}, "Did you mean 'unroll'"),
        ({"algo": "ppo"}, "policy="),
        ({"stop": {"steps": 1}}, "unknown setting 'stop'"),
        ({"policy": len}, "no act method"),
        ({"policy": type("Bare", (), {"act": None})}, "or give an instance"),
        ({"env": "Hopper-v5", "vectorize": "vector_entry_point"}, "no vector entry point"),
        ({"policy": "ppq"}, "Did you mean 'ppo'"),
        ({"vectorize": "fast"}, "'threads'"),
        ({"vectorize": "async", "envs": 2000}, "1,024 envs at most"),
        ({"env_config": {"lenght": 2}}, "Did you mean 'length'"),
    ],
)
async def test_bad_settings_are_explained(settings, why):
    with pytest.raises(asyncrl.UsageError, match=why):
        async with asyncrl.open_sampler(**{"env": Levelled} | settings):
            pass


@in_turn("mode", ["sync", "threads"])
async def test_episodes_that_outgrow_the_table_come_whole(monkeypatch, mode):
    monkeypatch.setattr(chunks, "_MOST_ROWS", 3)
    settings = MODES[mode] | {"envs": 5, "policy": Remembering, "keep_interrupted": True}
    async with asyncrl.open_sampler(**settings, env_config={"crash_at": 4}) as sampler:
        for count in range(1, 40, 3):
            for chunk in await sampler.sample(steps=count):
                check_chunk(chunk)
        whole = await sampler.sample(episodes=5)
    assert [(episode.start, len(episode)) for episode in whole] == [(0, 3 + n) for n in range(5)]


@pytest.mark.slow
@on_trio
async def test_vector_envs_that_keep_crashing_on_two_workers_stall_no_call():
    class Brittle(Levelled):
        def step(self, action):
            assert random.random() > 0.03
            return super().step(action)

    settings = {"vectorize": "vector_entry_point", "envs": 4, "workers": 2}
    async with asyncrl.open_sampler(env=vector_of("NextStep", Brittle), **settings) as sampler:
        for _ in range(80):
            assert len(await sampler.sample(episodes=3)) == 3


async def test_extras_are_never_cut_to_fit_the_first():
    class Changing:
        def act(self, rows, state, explore):
            return Decision([0], extras=self.extras)

    async with asyncrl.open_sampler(env=Levelled, envs=1, workers=0, policy=Changing()) as sampler:
        for value in (1, 0.5, 2):
            sampler.policy.extras = {"x": [value]}
            assert (await sampler.sample(steps=1))[-1].extras["x"].tolist() == [value]
        for extras, why in (({"x": [[1, 2]]}, "Pad it"), ({"x": [1], "y": [1]}, "the same ones")):
            sampler.policy.extras = extras
            with pytest.raises(asyncrl.UsageError, match=why):
                await sampler.sample(steps=1)


async def test_a_vector_wrappers_attribute_is_reached():
    settings = {"vectorize": "vector_entry_point", "wrappers": ["NormalizeObservation"], "envs": 2}
    async with asyncrl.open_sampler(env=vector_of("NextStep"), **settings) as sampler:
        await sampler.set_attr("update_running_mean", False)
        assert await sampler.get_attr("update_running_mean") == [False, False]
        assert await sampler.get_attr("length") == [3, 4]
