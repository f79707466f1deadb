"""Several learners, which each take a part of the batch and average their gradients."""

import os
import signal
from functools import partial

import anyio
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.actors import Actor, open_fork_server
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.concurrency import open_tasks
from asyncrl.config.registry import find_algorithm
from asyncrl.data import Batch, Transitions
from asyncrl.data.protocols import AgentTemplate
from asyncrl.data.spaces import Spaces
from asyncrl.roles import data_parallel
from asyncrl.roles.agent import Agent, LearnerSpec
from asyncrl.roles.messages import Begin
from asyncrl.wire import decode, encode
from tests.cluster.guests import until_it_learns
from tests.runs import on_asyncio, on_trio
from tests.simulators import Guess
from tests.waiting import pid_of, until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
CASES = {
    "ppo": ({}, {"epochs": 2, "minibatch": 15}),
    "appo": ({"memory": "gru"}, {"minibatch": 15}),
    "impala": ({}, {}),
    "dqn": ({}, {}),
    "td3": ({}, {}),
    "sac": ({}, {}),
}
T, B = 6, 7


def make_batch(name, rng):
    """Return a random batch of the kind that the algorithm `name` learns from."""
    numbers = partial(rng.standard_normal, dtype=np.float32)
    if name in ("dqn", "td3", "sac"):
        action, extras = rng.integers(2, size=B), {"unit": np.tanh(numbers((B, 1)))}
        keys, weight = np.arange(B), rng.random(B)
        rest = numbers(B), np.full(B, 0.9), numbers((B, 3))
        return Transitions(keys, keys, weight, numbers((B, 3)), action, extras, *rest)
    first, action = rng.random((T + 1, B)) < 0.2, rng.integers(2, size=(T, B))
    extras = {"sample": action[..., None].astype(np.float32), "log_prob": -rng.random((T, B))}
    rows = numbers((T + 1, B, 3)), numbers((T + 1, B)), first, ~first, ~first
    state = numbers((B, 64)) if name == "appo" else ()
    return Batch(np.arange(B), state, *rows, action, extras, 0 * action, ~first[1:], 0)


def learn_each(learners=1, rank=0):
    """Return each algorithm's weights before and after three batches, and the last priorities."""
    results = {}
    for name, (model, learn) in CASES.items():
        actions = spaces.Box(-1, 1, (1,)) if name in ("td3", "sac") else spaces.Discrete(2)
        model = ModelSettings(**model).model_dump()
        template = AgentTemplate(model, learn, 0, "cpu", 1, learners=learners, rank=rank)
        begin = Begin(Spaces(spaces.Box(-9, 9, (3,)), actions).describe(), None, {})
        agent = Agent(
            LearnerSpec(algorithm=find_algorithm(name, stored=False).value, agent=template), begin
        )
        before = agent.weights()
        rng = np.random.default_rng(0)
        priorities = [agent.learn(make_batch(name, rng)) for _ in range(3)][-1]
        results[name] = before, agent.weights(), priorities
    return results


async def be_one_of_two(folder, rank, actor):
    spec = LearnerSpec(algorithm=None, agent=AgentTemplate({}, {}, 0, learners=2))
    data_parallel._join_group(spec, str(folder / "meeting"), rank)
    (folder / str(rank)).write_bytes(encode(await anyio.to_thread.run_sync(learn_each, 2, rank)))


@on_asyncio
async def test_two_learners_on_half_a_batch_each_match_one_on_the_whole(tmp_path):
    async with open_fork_server(["torch", __name__]) as forks, open_tasks() as tasks:
        for rank in range(2):
            tasks.start_soon(forks.run, partial(be_one_of_two, tmp_path, rank), Actor("learner"))
    first, second = ((tmp_path / str(rank)).read_bytes() for rank in range(2))
    assert first == second
    results_of_one = await anyio.to_thread.run_sync(learn_each)
    for name, (before, alone, priorities) in results_of_one.items():
        _, shared, gathered = decode(first)[name]
        for key, weights in alone.items():
            np.testing.assert_allclose(shared[key], weights, atol=2e-6, err_msg=f"{name} {key}")
        assert max(np.abs(alone[k] - before[k]).max() for k in alone if "weight" in k) > 2e-4
        assert priorities is None or np.allclose(gathered, priorities, atol=1e-5)


@on_trio
async def test_two_learners_learn_and_are_restarted_together(tmp_path):
    settings = {"env": Guess, "learners": 2, "workers": 0, "window": 200, "seed": 0}
    async with asyncrl.open_run(**settings, learn={"unroll": 32}, dir=tmp_path) as run:
        await until_it_learns(run)
        lead = psutil.Process(await pid_of(run, "learner"))
        [other] = [process for process in lead.parent().children() if process != lead]
        listening = [c.laddr.ip for c in other.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}
        os.kill(other.pid, signal.SIGKILL)
        await until(lambda: run.metrics()["role_restarts"])
        await until_it_learns(run)
        await until(lambda: run.metrics()["episode_return"] > 0.95)
    assert run.result.metrics["role_restarts"] == 1
