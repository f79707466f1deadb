"""An agent of one's own, with no torch, which tells a server outside the run what it has seen."""

import tempfile
from collections import Counter
from pathlib import Path

import anyio
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl import wire
from asyncrl.algorithms.settings import SequenceSettings
from asyncrl.data import Decision
from asyncrl.storage import checkpoints
from tests.runs import in_turn
from tests.waiting import until

pytestmark = pytest.mark.anyio

ENVS, BATCH, LENGTH = 4, 8, 16


class Pictures(gymnasium.Env):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (64, 64, 3), np.uint8), count=spaces.Discrete(101)
    )
    action_space = spaces.Discrete(5)

    def observe(self):
        return {"image": np.full((64, 64, 3), self.count, np.uint8), "count": self.count}

    def reset(self, seed=None, options=None):
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 1.0, self.count == 100, False, {}


class Counting:
    class Settings(SequenceSettings):
        server: str

    def __init__(self, spec):
        self.server = Path(spec.learn["server"])
        self.rows = 0

    async def tell(self, **counts):
        async with wire.open_switchboard({}, self.server) as board:
            with await board.connect("counts") as link:
                await link.send(counts)
                await link.receive()

    def initial_state(self, count):
        return np.zeros(count, np.int64)

    async def act(self, rows, state, explore):
        assert (rows.observation["count"] == state).all()
        assert explore == (rows.streams < ENVS).all()
        await self.tell(**{"steps" if explore else "eval_steps": int((~rows.is_last).sum())})
        return Decision(state % 5, state + 1, {"state": state})

    def set_weights(self, weights):
        pass

    def learn(self, batch):
        count = batch.observation["count"]
        assert batch.observation["image"].shape == (LENGTH, BATCH, 64, 64, 3)
        assert (batch.observation["image"][..., 0, 0, 0] == count).all()
        assert (batch.extras["state"] == count).all() and (batch.streams < ENVS).all()
        assert (np.diff(count, axis=0) == 1)[batch.stepped].all()
        self.rows += count.size
        anyio.run(lambda: self.tell(rows=count.size))
        yield {"rows": self.rows}

    def report(self, batch):
        anyio.run(
            lambda: self.tell(**{"reports" if batch.streams[0] < ENVS else "eval_reports": 1})
        )
        return {"count": batch.observation["count"].mean()}

    def weights(self):
        return {}

    def save(self):
        anyio.run(lambda: self.tell(saves=1))
        return {"rows": self.rows}

    def load(self, state):
        anyio.run(lambda: self.tell(loads=1))
        self.rows = state["rows"]


@pytest.fixture
async def server():
    counts = Counter()

    async def attend(link):
        counts.update(await link.receive())
        await link.send(None)

    with tempfile.TemporaryDirectory() as folder, wire.bind_service(Path(folder), "counts") as port:
        switchboard = wire.open_switchboard({"counts": port})
        async with switchboard as board, anyio.create_task_group() as tasks:
            tasks.start_soon(board.serve, "counts", attend)
            yield folder, counts
            tasks.cancel_scope.cancel()


@pytest.mark.slow
@in_turn(("ratio", "eval_envs"), [(-1, 2), (1, 2), (1, 0), (32, 2)])
async def test_the_whole_loop_and_one_resume(tmp_path, server, ratio, eval_envs):
    folder, counts = server
    learn = {"batch": BATCH, "length": LENGTH, "warmup": 0, "ahead": 2, "unroll": 8}
    settings = {
        "env": Pictures,
        "algo": Counting,
        "dir": tmp_path,
        "envs": ENVS,
        "eval_envs": eval_envs,
        "learn": learn | {"train_ratio": ratio, "server": folder},
        "replay.capacity": 10_000,
        "every": {"log": 0.1, "report": 0.2, "save": 0.2},
        "faults.restart": False,
    }
    awaited = {"env_steps": 1000, "trained_steps": 500, "episodes": 1, "report/count": 1}
    if eval_envs:
        awaited |= {"eval/env_steps": 300, "eval/episodes": 1, "eval/report/count": 1}
    async with asyncrl.open_run(**settings) as run:
        await until(lambda: all(run.metrics().get(k, 0) >= n for k, n in awaited.items()))
        await until(lambda: len(checkpoints.numbered(tmp_path)) >= 2)
    row = run.result.metrics
    assert counts["steps"] >= row["env_steps"] > 400
    assert counts["reports"] >= 1 and counts["saves"] >= 2 and not counts["loads"]
    assert len(checkpoints.numbered(tmp_path)) >= 2
    assert (row["episode_return"], row["episode_length"]) == (100, 100)
    assert counts["rows"] == row["trained_steps"] > 100
    if ratio > 0:
        assert (
            0 <= ratio * row["env_steps"] - counts["rows"] < 2 * BATCH * LENGTH + ratio * ENVS * 8
        )
    if eval_envs:
        assert counts["eval_steps"] >= row["eval/env_steps"] > 200 and counts["eval_reports"]
        assert row["eval/env_steps"] / eval_envs < 1.02 * row["env_steps"] / ENVS + 3 * 8
        assert row["eval/episode_return"] == 100 and 0 < row["eval/report/count"] < 100
    else:
        assert not counts["eval_steps"] and not [name for name in row if name.startswith("eval/")]

    async with asyncrl.open_run(**settings) as run:
        await until(lambda: run.metrics()["rows"] > row["trained_steps"])
    assert counts["loads"] == 1
    assert checkpoints.find(tmp_path).snapshot.state["rows"] == counts["rows"]
