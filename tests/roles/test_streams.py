"""`Checker` raises at any row that is lost, repeated, reordered or given another's memory."""

import dataclasses
import itertools
import os
from unittest import mock

import numpy as np
import pytest

import asyncrl
from asyncrl.nets.policy import DensePolicy
from asyncrl.roles.connections import WorkerConnections
from tests.agents import Checker
from tests.runs import CHECKED, in_turn, read_lines

pytestmark = pytest.mark.anyio

APART = {"inference.place": "process", "replay.place": "process", "learner.place": "process"}
PLACEMENTS = {
    "all in this process": {"workers": 0},
    "envs here, the rest apart": {"workers": 0, **APART},
    "central inference": {"workers": 2},
    "central inference, in halves": {"workers": 1, "envs": 17},
    "inference in the workers": {"workers": 2, "inference.place": "worker"},
    "inference apart": {"workers": 2, "inference.place": "process"},
    "replay apart": {"workers": 2, "inference.place": "worker", "replay.place": "process"},
    "learner apart": {"workers": 1, "learner.place": "process"},
    "all apart": {"workers": 3, **APART},
    "deterministic": {"workers": 2, "deterministic": True},
}


@pytest.mark.slow
@in_turn("placement", PLACEMENTS, max_lag=[0, 1])
async def test_every_row_reaches_the_learner_once_and_in_order(tmp_path, placement, max_lag):
    settings = CHECKED | PLACEMENTS[placement] | {"learn.max_lag": max_lag, "faults.restart": False}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 40})
    row, batch = result.metrics, settings["envs"] * 8
    assert (row["iterations"], row["updates"]) == (40, 40)
    assert 0 <= row["env_steps"] - row["trained_steps"] - row["stale_steps"] <= 2 * batch
    assert row["stale_steps"] == 0 or max_lag
    assert (row["pid"] != os.getpid()) == ("learner.place" in settings)
    assert read_lines(tmp_path / "faults.jsonl") == []


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda batch: {"observation": batch.observation[:, ::-1]}, "another stream's unroll"),
        (lambda batch: {"reward": np.roll(batch.reward, 1, axis=1)}, "went to another env"),
        (lambda batch: {"state": {"seen": batch.state["seen"] + 1}}, "memory is out of step"),
        (None, "an unroll is lost"),
    ],
)
async def test_the_checker_does_catch_spoiled_batches(tmp_path, spoil, complaint):
    class Spoiled(Checker):
        def learn(self, batch):
            if spoil is None:
                list(super().learn(batch))
            return super().learn(dataclasses.replace(batch, **spoil(batch)) if spoil else batch)

    settings = CHECKED | {"algo": Spoiled, "workers": 0, "faults.restart": False}
    with pytest.raises(asyncrl.RunFailed, match=complaint):
        await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 5})


@pytest.mark.slow
@in_turn("max_lag", [0, 1], first="trio")
async def test_a_straggler_is_waited_for_only_with_no_lag(tmp_path, max_lag):
    slow = {"env": "tests.simulators:Slow", "env_config": {"seconds": 0.02, "culprit": 0}}
    settings = CHECKED | slow | {"workers": 2, "envs": 2, "window": 150, "learn.max_lag": max_lag}
    async with asyncrl.open_run(
        **settings, dir=tmp_path, stop={"iterations": 200 if max_lag else 9}
    ) as run:
        await run.wait()
    # Env 0's episodes take 3 steps and env 1's take 4, so the mean length says who took part.
    assert (run.result.metrics["episode_length"] > 3.65) == bool(max_lag)


@pytest.mark.parametrize("unroll", [1, 2, 8])
async def test_a_worker_beside_its_server_needs_messages_only_between_unrolls(
    tmp_path, monkeypatch, unroll
):
    messages = mock.create_autospec(
        WorkerConnections.send_actions, side_effect=WorkerConnections.send_actions
    )
    monkeypatch.setattr(WorkerConnections, "send_actions", messages)
    monkeypatch.setattr("asyncrl.roles.inference_client._DIRECT_SECONDS", 60)
    settings = CHECKED | {"workers": 0, "learn.unroll": unroll, "faults.restart": False}
    await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 20})
    assert 20 <= messages.call_count < 26


async def test_a_policy_that_raises_between_messages_restarts_its_server_alone(
    tmp_path, monkeypatch
):
    calls, act = itertools.count(), DensePolicy.act

    def act_or_raise(self, rows, state, explore):
        if next(calls) == 20:
            raise ZeroDivisionError
        return act(self, rows, state, explore)

    monkeypatch.setattr(DensePolicy, "act", act_or_raise)
    monkeypatch.setattr("asyncrl.roles.inference_client._DIRECT_SECONDS", 60)
    settings = {"env": "CartPole-v1", "envs": 2, "workers": 0, "stop": {"iterations": 2}}
    row = (await asyncrl.train(**settings, dir=tmp_path)).metrics
    assert (row["role_restarts"], row["worker_restarts"], row["env_restarts"]) == (1, 0, 0)
    assert [fault["who"] for fault in read_lines(tmp_path / "faults.jsonl")] == ["inference"]
