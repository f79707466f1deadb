"""`open_pool`: calls on samplers in other processes, and what becomes of them in a fault."""

import asyncio
import os
import signal
import sys
import threading
import time

import anyio
import numpy as np
import pytest

import asyncrl
from tests.kinds import MODES, Levelled, Remembering, check_chunk
from tests.runs import ROOT, in_turn, on_asyncio, on_trio
from tests.waiting import wait_until

pytestmark = pytest.mark.anyio


def index(sampler):
    return sampler.index


def index_once_open(sampler, gate):
    wait_until(gate.exists)
    return sampler.index


async def test_calls_reach_all_workers_or_the_chosen():
    async def steps(sampler, count):
        return sum(map(len, await sampler.sample(steps=count)))

    async with asyncrl.open_pool(env="CartPole-v1", workers=2) as pool:
        assert await pool.call(lambda sampler: sampler.index) == [1, 2]
        assert await pool.call(lambda sampler: "torch" in sys.modules) == [False, False]
        assert await pool.call(steps, 16, workers=[2]) == [16]
        assert await pool.call(index, workers=[]) == []
        assert list(map(len, await pool.call("sample", episodes=3))) == [3, 3]
        handles = await pool.call(index, workers=[2, 1], wait=False)
        assert [(handle.worker, await handle) for handle in handles] == [(2, 2), (1, 1)]
        assert "worker 2 (running" in str(pool.tree())


@in_turn("vectorize", ["sync", "async"], first="trio")
async def test_the_local_sampler_is_number_0(vectorize):
    settings = {"workers": 2, "local": True, "envs": 3, "vectorize": vectorize}
    async with asyncrl.open_pool(env=Levelled, **settings) as pool:
        assert await pool.call(index) == [0, 1, 2]
        pids = await pool.call(lambda sampler: os.getpid())
        assert pids[0] == os.getpid() and len(set(pids)) == 3
        assert await pool.call("call", "scaled", 10) == [[0], [10], [20]]


@pytest.mark.slow
@in_turn("vectorize", ["sync", "async"])
async def test_five_workers_of_five_envs(vectorize):
    settings = {"workers": 5, "envs": 25, "unroll": 10, "vectorize": vectorize}
    async with asyncrl.open_pool(env="CartPole-v1", **settings) as pool:
        for _ in range(2):
            results = await pool.call("sample")
            assert [50 <= sum(map(len, chunks)) <= 54 for chunks in results] == [True] * 5
    ids = [chunk.id for chunks in results for chunk in chunks]
    assert len(set(ids)) == len(ids)


@in_turn("mode", ["threads", "coroutine", "SAME_STEP"])
async def test_every_kind_of_env_can_be_pooled(mode):
    async with asyncrl.open_pool(**MODES[mode] | {"workers": 2}, envs=4) as pool:
        results = await pool.call("sample", episodes=2)
    assert [[episode.env for episode in episodes] for episodes in results] == [[0, 1], [2, 3]]
    for episode in (*results[0], *results[1]):
        check_chunk(episode)


async def test_mujoco_with_a_fresh_network():
    async with asyncrl.open_pool(env="HalfCheetah-v5", workers=2, envs=2, policy="ppo") as pool:
        [one], [two] = await pool.call("sample", steps=20)
        sums = await pool.call(lambda sampler: sampler.weights["layer0.weight"].sum())
        assert sums == [pool.weights["layer0.weight"].sum()] * 2
    assert one.actions.shape == (20, 6) and one.extras["log_prob"].shape == (20,)
    assert not np.allclose(one.actions, two.actions, atol=0.5)


@pytest.mark.slow
@on_asyncio
async def test_copies_of_a_trained_policy_explore_differently():
    policy = asyncrl.load_policy(ROOT / "tests/fixtures/run-format-1", seed=0)

    def explore(sampler):
        return [sampler.policy.predict(np.zeros(4), explore=True)[0] for _ in range(200)]

    async with asyncrl.open_pool(env="CartPole-v1", workers=2, policy=policy) as pool:
        one, two = await pool.call(explore)
    assert one != two
    with pytest.raises(asyncrl.UsageError, match="the policy's observation_space is"):
        async with asyncrl.open_pool(env="Acrobot-v1", policy=policy):
            pass


@on_asyncio
async def test_a_pool_with_default_sizes_fits_in_a_gigabyte(monkeypatch):
    monkeypatch.setattr("asyncrl.config.limits.free_memory", lambda: 10**9)
    async with asyncrl.open_pool(env="CartPole-v1") as pool:
        assert await pool.call(lambda sampler: 1)


async def test_submissions_are_limited_and_fetched_by_tag(tmp_path):
    gate = tmp_path / "gate"
    async with asyncrl.open_pool(env=Levelled, workers=2, max_in_flight=2) as pool:
        assert pool.submit(index, tag="quick", workers=[1]) == 1
        assert [pool.submit(index_once_open, gate, tag="slow") for _ in range(3)] == [2, 1, 0]
        assert await pool.ready(count=1) == [(1, 1)]
        assert await pool.ready("slow", timeout=0) == await pool.ready("slow", timeout=0.01) == []
        assert await pool.ready("quick") == []
        gate.touch()
        assert await pool.ready("slow") == [(1, 1), (2, 2), (2, 2)]
        assert await pool.ready_then_submit(index) == []
        assert await pool.ready_then_submit(index, timeout=None) == [(1, 1), (2, 2)]
        polled = []
        while len(polled) < 2:
            polled += await pool.ready(timeout=0)
        assert sorted(polled) == [(1, 1), (2, 2)]


async def test_an_exception_comes_back_and_leaves_the_worker_alive():
    def divide(sampler):
        return 1 / (sampler.index - 1)

    async with asyncrl.open_pool(env=Levelled, workers=2) as pool:
        pids = await pool.call(lambda sampler: os.getpid())
        with pytest.raises(asyncrl.CallFailed, match=r"(?s)worker 1 raised ZeroDiv.*in divide"):
            await pool.call(divide)
        pool.submit(divide)
        with pytest.raises(asyncrl.CallFailed):
            await pool.ready()
        assert await pool.ready() == [(2, 1.0)]
        for work, why in ((lambda _: sys.exit(), "SystemExit"), (lambda s: s, "can't be sent")):
            with pytest.raises(asyncrl.CallFailed, match=why):
                await pool.call(work)
        assert await pool.call(lambda sampler: os.getpid()) == pids


@pytest.mark.slow
@in_turn("vectorize", ["sync", "async"], first="trio")
async def test_a_dead_worker_is_replaced_and_given_the_current_weights(vectorize, tmp_path):
    def die_once(sampler):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return "spared"

    settings = {"workers": 2, "envs": 2, "policy": Remembering, "vectorize": vectorize}
    async with asyncrl.open_pool(env=Levelled, **settings) as pool:
        weights = {"offset": np.array(100)}
        assert pool.set_weights(weights) == 1
        weights["offset"] += 1
        await pool.call("sample", steps=2)
        os.kill((await pool.call(lambda sampler: os.getpid()))[0], signal.SIGKILL)
        for [chunk] in await pool.call("sample", steps=1):
            check_chunk(chunk)
            assert (chunk.actions[0] - chunk.start, chunk.versions[0]) == (100, 1)
        assert pool.set_weights(weights, 7) == 7
        for _ in range(12):
            with pytest.raises(asyncrl.CallFailed, match="worker 2 died"):
                await pool.call(lambda sampler: os._exit(1), workers=[2])
        assert await pool.call(die_once, workers=[1], retries=1) == ["spared"]
        assert await pool.call(lambda s: (s.policy.offset, s.version)) == [(101, 7)] * 2


@pytest.mark.slow
@on_trio
async def test_a_function_may_block_for_longer_than_a_step():
    async with asyncrl.open_pool(env=Levelled, workers=1, faults={"step_timeout": 1}) as pool:
        assert await pool.call(lambda sampler: time.sleep(5.5) or "done") == ["done"]


async def test_bad_calls_are_refused():
    async with asyncrl.open_pool(env=Levelled, workers=1, policy=Remembering) as pool:
        for call, why in (
            (lambda: pool.call("smaple"), "Did you mean 'sample'"),
            (lambda: pool.call("sample", steps=-1), "steps can't be -1"),
            (lambda: pool.call(index, workers=[0]), "no worker 0"),
            (lambda: pool.call(index, threading.Lock()), "can't be sent"),
            (lambda: pool.ready(timeout=-1), "timeout can't be"),
        ):
            with pytest.raises(asyncrl.UsageError, match=why):
                await call()
        pool.set_weights({"wrong": np.zeros(1)})
        with pytest.raises(asyncrl.CallFailed, match="KeyError: 'offset'"):
            await pool.call(index)
        pool.set_weights({"offset": np.array(1)})
        assert await pool.call(index) == [1]
        [left] = await pool.call(lambda sampler: anyio.sleep_forever(), wait=False)
    with pytest.raises(asyncrl.CallFailed, match="closed"):
        await left
    for settings, why in (
        ({"workers": 0}, "no sampler"),
        ({"workers": 3, "envs": 2}, "whole pool"),
    ):
        with pytest.raises(asyncrl.UsageError, match=why):
            async with asyncrl.open_pool(env=Levelled, **settings):
                pass


async def test_neither_a_stray_cancellation_nor_unwanted_weights_harm_a_worker():
    async def cancelled(sampler):
        raise asyncio.CancelledError

    async with asyncrl.open_pool(env="CartPole-v1", workers=1) as pool:
        pids = await pool.call(lambda sampler: os.getpid())
        with pytest.raises(asyncrl.CallFailed, match="raised asyncio"):
            await pool.call(cancelled)
        with pytest.raises(asyncrl.UsageError, match="no policy"):
            pool.set_weights({})
        assert await pool.call(lambda sampler: os.getpid()) == pids
