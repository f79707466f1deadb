"""Hindsight replay, against what the env itself would have done with each new goal."""

import os
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.algorithms.dqn import DQN
from asyncrl.data.goals import GoalQuery, encode_infos
from asyncrl.envs.goals import judge_goals
from asyncrl.replay.futures import Futures
from asyncrl.storage import checkpoints
from asyncrl.wire import decode
from tests.cluster.guests import open_guests, until_it_learns
from tests.replay.histories import Histories
from tests.runs import ROOT, call, read_lines
from tests.tasks import Reach
from tests.waiting import until

GAMMA = 0.9


@pytest.mark.parametrize("capacity", [23, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_a_future_is_any_later_row_of_the_same_finished_episode(seed, capacity):
    histories = Histories(seed)
    buffer = histories.buffer(capacity)
    storage, rng = buffer.storage, np.random.default_rng(seed)
    running = Futures(storage)
    for _ in range(40):
        buffer.add(histories.unrolls())
        running.update()
    rebuilt = Futures(storage)
    rebuilt.update()

    def later_rows(code):
        stream, number = divmod(code, 1000)
        rows = histories.rows[stream][: histories.sent[stream]]
        for end in range(number, len(rows)):
            if rows[end]["is_last"] or (end + 1 < len(rows) and rows[end + 1]["is_first"]):
                return set(range(code + 1, code + 1 + end - number))
        return set()

    ids = np.array(storage.ids)
    codes = storage.take(storage.columns["action"], ids).tolist()
    for futures in (running, rebuilt):
        drawn = np.array([futures.draw(ids, rng) for _ in range(300)]).T
        found = [set(storage.take(storage.columns["action"], x[x > 0]).tolist()) for x in drawn]
        assert found == list(map(later_rows, codes)) and any(found)


class Timed(Reach):
    """Also observes its clock, and the moves that it has made, so that a sample can be replayed."""

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.observation_space["time"] = gymnasium.spaces.Discrete(7)
        self.observation_space["moves"] = gymnasium.spaces.MultiBinary(6)
        self.observation_space["real"] = self.observation_space["desired_goal"]

    def reset(self, **keywords):
        self.moves = np.zeros(6, np.int8)
        return self.more(*super().reset(**keywords))

    def step(self, action):
        self.moves[self.time] = action
        return self.more(*super().step(action))

    def more(self, observation, *rest):
        return observation | {"time": self.time, "moves": self.moves, "real": self.goal}, *rest


class Told(Timed):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.ends_at_goal & (achieved_goal == desired_goal).all(-1)


class Judge(DQN):
    """Plays each sample again in an env with the sample's goal, and counts what differs."""

    def learn(self, batch):
        env = Timed(ends_at_goal=self.settings.ends_at_goal)
        wrong, short = [], []
        for row in range(len(batch.keys)):
            first, last = (
                {name: x[row] for name, x in own.items()}
                for own in (batch.observation, batch.next_observation)
            )
            env.reset()
            env.at, env.goal, env.time = (
                first["achieved_goal"],
                first["desired_goal"],
                first["time"],
            )
            reward, discount, terminated = 0, 1, False
            while env.time < last["time"] and not terminated:
                observation, own, terminated, _, _ = env.step(last["moves"][env.time])
                reward += discount * own
                discount *= GAMMA
            is_whole = last["time"] - first["time"] == self.settings.n_step or terminated
            really_ended = env.time == 6 or (env.ends_at_goal and env.at == first["real"])
            wrong.append(
                not np.allclose(
                    [batch.reward[row], batch.discount[row], last["time"], *last["desired_goal"]],
                    [reward, discount * (not terminated), observation["time"], *env.goal],
                )
            )
            short.append(not (is_whole or really_ended))
        relabelled = batch.observation["desired_goal"] != batch.observation["real"]
        yield {
            "loss": 0.0,
            "wrong": np.mean(wrong),
            "short": np.mean(short),
            "relabelled": relabelled.mean(),
        }

    class Settings(DQN.Settings):
        ends_at_goal: bool = True


JUDGED = {
    "algo": Judge,
    "replay.hindsight": True,
    "seed": 0,
    "every.log": 0.02,
    "model.hidden": [4],
    # That a goal ends an episode is learned from a sampled success, so the first batch needs one.
    "learn": {"gamma": GAMMA, "warmup": 500, "train_ratio": 48, "batch": 192, "epsilon": 1},
}
SMALL_BUFFER = {"replay.capacity": 400, "learn.batch": 64, "learn.train_ratio": 16}


def assert_all_were_right(rows):
    rows = [row for row in rows if "wrong" in row]
    assert rows and {row["wrong"] for row in rows} == {0}
    assert np.mean([row["short"] for row in rows]) < 0.02  # The resume cuts an episode of each env.
    assert all(0.4 < row["relabelled"] < 0.9 for row in rows)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("anyio_backend", "env", "ends_at_goal", "settings"),
    [
        ("asyncio", Timed, True, {"workers": 0, "learn.n_step": 3}),
        ("trio", Timed, False, SMALL_BUFFER | {"workers": 0, "learn.n_step": 2}),
        ("asyncio", Told, True, {"workers": 1, "replay.place": "process", "learn.n_step": 1}),
    ],
)
async def test_each_sample_is_what_the_env_would_have_given_also_after_a_resume(
    tmp_path, env, ends_at_goal, settings
):
    settings = JUDGED | settings | {"env": env, "dir": tmp_path}
    settings |= {"env_config.ends_at_goal": ends_at_goal, "learn.ends_at_goal": ends_at_goal}
    first = await asyncrl.train(**settings, stop={"updates": 100})
    assert 0 < first.metrics["success_rate"] < 1
    least_at_success, _ = checkpoints.find(tmp_path).replay["hindsight"]
    assert (least_at_success == 1) == (ends_at_goal and env is Timed)
    await asyncrl.train(**settings, stop={"updates": first.metrics["updates"] + 50})
    assert_all_were_right(read_lines(tmp_path / "metrics.jsonl"))
    assert read_lines(tmp_path / "faults.jsonl") == []


def vector_of_timed(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([Timed] * num_envs, autoreset_mode=mode)


@pytest.mark.anyio
@pytest.mark.parametrize(("anyio_backend", "mode"), [("asyncio", "NextStep"), ("trio", "SameStep")])
async def test_a_native_vector_env_relabels_as_its_copies_would(tmp_path, mode):
    native = {"env": vector_of_timed, "env_config.mode": mode, "vectorize": "vector_entry_point"}
    await asyncrl.train(**JUDGED, **native, workers=0, dir=tmp_path, stop={"updates": 50})
    assert_all_were_right(read_lines(tmp_path / "metrics.jsonl"))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_head_with_no_env_has_its_guests_relabel(tmp_path):
    head = JUDGED | {"env": Timed, "listen": "0", "envs": 0, "cluster.slow_link": None, "stop": {}}
    async with open_guests() as guests, asyncrl.open_run(**head, dir=tmp_path) as run:
        guests.start(run)
        await until_it_learns(run, guests=1, by=50)
    assert_all_were_right(read_lines(tmp_path / "metrics.jsonl"))


class Fragile(Timed):
    def compute_reward(self, achieved_goal, desired_goal, info):
        if achieved_goal.ndim > 1 and self.np_random.random() < 0.05:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().compute_reward(achieved_goal, desired_goal, info)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_worker_that_dies_while_it_relabels_costs_only_a_restart(tmp_path):
    async with asyncrl.open_run(**JUDGED, env=Fragile, workers=2, dir=tmp_path, stop={}) as run:
        await until(lambda: run.metrics()["worker_restarts"] >= 4)
        await until_it_learns(run)
    assert run.result.metrics["role_restarts"] == 0


class Stuck(Timed):
    """Env 0 stays in its 20th step until it is let go."""

    let_go = threading.Event()
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 20 and asyncrl.env_context().index == 0:
            self.let_go.wait(100)
        return super().step(action)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_env_that_is_stuck_in_a_step_holds_up_no_relabelling(tmp_path):
    settings = JUDGED | {
        "env": Stuck,
        "envs": 2,
        "workers": 0,
        "vectorize": "threads",
        "check_env": False,
    }
    settings |= {"learn.warmup": 0, "learn.unroll": 16, "faults.step_timeout": None, "stop": {}}
    async with asyncrl.open_run(**settings, dir=tmp_path) as run:
        await until(lambda: run.metrics()["updates"] > 100)
        Stuck.let_go.set()
    assert run.result.metrics["wrong"] == 0


class Farsighted(DQN):
    class Settings(DQN.Settings):
        gamma: float = 0.999


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("settings", "gamma"),
    [
        ({}, 0.95),
        ({"replay.hindsight": False}, 0.99),
        ({"learn.gamma": 0.99}, 0.99),
        ({"algo": Farsighted}, 0.999),
    ],
)
async def test_goals_get_a_shorter_horizon_unless_one_was_chosen(tmp_path, settings, gamma):
    usual = {"env": Reach, "algo": "dqn", "workers": 0, "replay.hindsight": True, "dir": tmp_path}
    await asyncrl.train(**usual | settings, stop={"steps": 10})
    assert checkpoints.find(tmp_path).settings["learn"]["gamma"] == gamma


class FixedHorizon(Timed):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, False, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class CountsEndings(DQN):
    def learn(self, batch):
        is_end = batch.next_observation["time"] == 6
        yield {"ends": is_end.sum(), "lost": np.count_nonzero(batch.discount[is_end])}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_ending_stays_if_it_only_happened_to_come_with_a_success(tmp_path):
    settings = JUDGED | {
        "env": FixedHorizon,
        "algo": CountsEndings,
        "workers": 0,
        "learn.n_step": 1,
    }
    await asyncrl.train(
        **settings, env_config={"ends_at_goal": False}, dir=tmp_path, stop={"updates": 100}
    )
    rows = [row for row in read_lines(tmp_path / "metrics.jsonl") if "ends" in row]
    assert any(row["ends"] for row in rows) and not any(row["lost"] for row in rows)


class SlowToJudge(Reach):
    def compute_reward(self, achieved_goal, desired_goal, info):
        time.sleep(0.01 * (achieved_goal.ndim > 1))
        return super().compute_reward(achieved_goal, desired_goal, info)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_with_a_free_ratio_the_envs_step_between_relabellings(tmp_path):
    learn = {"train_ratio": -1, "warmup": 100, "batch": 8, "ahead": 4, "unroll": 8}
    settings = {
        "env": SlowToJudge,
        "algo": "dqn",
        "workers": 0,
        "model.hidden": [4],
        "learn": learn,
    }
    result = await asyncrl.train(
        **settings, replay={"hindsight": True}, dir=tmp_path, stop={"updates": 200}
    )
    assert result.metrics["env_steps"] > 600  # Fifty turns or more, of about 25 steps.


class Unpaid(Reach):
    def step(self, action):
        observation = {"achieved_goal": self.at, "desired_goal": self.goal}
        return observation, 0, True, False, {}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": "CartPole-v1"}, "achieved_goal and desired_goal"),
        ({"env": Unpaid}, "(?s)can't work out rewards.*KeyError: 'prize'"),
        ({"model.memory": "gru"}, "can't relabel sequences"),
        ({"wrappers": ["NormalizeReward"]}, "Leave that wrapper out"),
    ],
)
async def test_what_cannot_be_relabelled_is_refused(tmp_path, settings, complaint):
    usual = {"env": Reach, "algo": "dqn", "workers": 0, "replay.hindsight": True, "dir": tmp_path}
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(**usual | settings, learn={"warmup": 100}, stop={"updates": 50})


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, info: -np.abs(a - b).sum(-1),
        lambda a, b, info: -np.abs(a - b).sum(axis=1),  # Batches alone.
        lambda a, b, info: -np.abs(a - b).sum(),  # Of a batch, one number.
        lambda a, b, info: -sum(abs(a[i] - b[i]) for i in range(3)),  # Of a batch, wrong numbers.
        lambda a, b, info: -np.abs(np.subtract(a, b, out=a)).sum(-1),
    ],
)
def test_compute_reward_may_be_written_for_one_goal_or_for_batches(function):
    env = gymnasium.Env()
    env.compute_reward = function
    achieved, old, new = np.random.default_rng(0).normal(size=(3, 3, 3))
    query = GoalQuery(achieved, old, new, encode_infos([{}] * 3), np.zeros(3, bool))
    expected = -np.abs(achieved - [old, new]).sum(-1)
    answer = judge_goals(env, query)
    assert answer.fits(query)
    np.testing.assert_allclose(answer.reward, expected)


def test_only_the_large_entries_of_an_info_are_left_out():
    [data] = encode_infos([{"image": np.zeros(999), "margin": 0.1}])
    assert decode(data) == {"margin": 0.1}


@pytest.mark.slow
def test_check_suggests_hindsight_and_the_example_learns_by_it(tmp_path):
    example = ROOT / "examples/goals.py"
    advice = call("check", f"{example}:BitFlip", "--set", "env_config.bits=10")[0]
    _, *command = advice.splitlines()[-1].split()
    assert {"algo=dqn", "replay.hindsight=true"} <= set(command)
    stop = "--stop", "success_rate=0.9", "--stop", "steps=200000"
    call(*command, "--dir", tmp_path, *stop, "--set", "model.hidden=[128]", "--set", "window=100")
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["success_rate"] >= 0.9
