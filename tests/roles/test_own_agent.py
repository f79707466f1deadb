import threading
import time
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import gymnasium
import numpy as np
import pynvml
import pytest
import safetensors.numpy
from gymnasium import spaces

import asyncrl
from asyncrl.data import Decision
from asyncrl.replay import Buffer
from asyncrl.stats import usage
from asyncrl.storage import checkpoints
from tests.agents import Checker, Replaying
from tests.runs import CHECKED, in_turn, on_asyncio, on_trio, read_lines
from tests.simulators import Counting, Slow
from tests.waiting import until, wait_until

pytestmark = pytest.mark.anyio

STRICT = CHECKED | {"faults.restart": False}


class Plain:
    """The least that an agent can be. It declares no settings."""

    def __init__(self, spec, action=0):
        self.spec, self.action = spec, action
        self.state = {"body": OrderedDict(a=np.full(2, spec.seed), b=np.full(3, spec.seed))}

    def initial_state(self, count):
        return ()

    def act(self, rows, state, explore):
        return Decision(np.full(len(rows.streams), self.action + (not explore)))

    def set_weights(self, weights):
        pass

    def learn(self, batch):
        yield {"is_replayed": hasattr(batch, "keys")}

    def weights(self):
        return {}

    def save(self):
        return self.state

    def load(self, state):
        self.state = state


class Recorder:
    written: ClassVar[dict] = {}

    def __init__(self, folder):
        self.own = self.written[folder] = []

    def write(self, values):
        self.own.append(values)

    def close(self):
        self.own.append("closed")


@pytest.mark.slow
@in_turn("learn", [{}, {"train_ratio": 8, "warmup": 0}])
async def test_a_factory_makes_the_agent_and_a_ratio_gives_it_replay(tmp_path, learn):
    settings = {"env": Counting, "env_config.length": 2, "learn": learn}
    async with asyncrl.open_run(**settings, algo=lambda spec: Plain(spec, 5), dir=tmp_path) as run:
        # The workers' reports of episodes may come after the updates on them.
        await until(lambda: run.metrics()["updates"] >= 3 and run.metrics()["episodes"])
    row = run.result.metrics
    assert (row["episode_return"], row["is_replayed"]) == (10, bool(learn))
    with pytest.raises(asyncrl.UsageError, match="Give it again"):
        await asyncrl.evaluate(tmp_path)
    assert (await asyncrl.evaluate(tmp_path, algo=partial(Plain, action=1))).mean_return == 4


@in_turn(
    ("methods", "complaint"),
    [
        ({"learn": lambda self, batch: {"loss": 0}}, "must yield"),
        ({"learn": lambda self, batch: [{"x": np.zeros(3)}]}, "'x' is not one number"),
        ({"learn": lambda self, batch: [{"priorities": 1.0}]}, "one for each sample"),
        ({"act": lambda self, rows, state, explore: rows.streams}, "Return asyncrl.data.Decision"),
        ({"save": lambda self: {"net": {"w": object()}}}, "no checkpoint can hold"),
        ({"weights": lambda self: {"net": {"w": np.zeros(2)}}}, "'net', which is not an array"),
    ],
)
async def test_an_agent_that_breaks_the_protocol_is_told_how(tmp_path, methods, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        algo = type("Wrong", (Plain,), methods)
        await asyncrl.train(env=Counting, algo=algo, learn={"train_ratio": 8}, dir=tmp_path)


@pytest.mark.parametrize(
    "factory",
    [lambda spec: Replaying(spec), lambda spec: type("X", (Plain,), {"policy": Plain})(spec)],
)
async def test_a_function_may_not_hide_what_its_agent_declares(tmp_path, factory):
    with pytest.raises(asyncrl.UsageError, match=r"functools\.partial"):
        await asyncrl.train(env=Counting, algo=factory, workers=0, dir=tmp_path)


async def test_a_partial_may_make_the_policy(tmp_path):
    algo = type("Split", (Plain,), {"policy": partial(Plain, action=5)})
    settings = {"env": Counting, "env_config.length": 2, "workers": 0, "stop": {"episodes": 3}}
    result = await asyncrl.train(**settings, algo=algo, dir=tmp_path)
    assert result.metrics["episode_return"] == 10


@pytest.mark.parametrize("learn", [{}, {"train_ratio": 8, "warmup": 0, "length": 3, "context": 1}])
async def test_whole_numbers_at_first_cut_no_later_fractions(tmp_path, learn):
    actions, memories = set(), set()

    class Drifting(Plain):
        def initial_state(self, count):
            return [0] * count

        def act(self, rows, state, explore):
            memories.update(state.tolist())
            action = [0.5 if max(memories) else 0]
            return Decision([action] * len(state), np.minimum(state + 0.5, 1))

        def learn(self, batch):
            actions.update(batch.action.ravel().tolist())
            yield {}

    settings = {"env": "Pendulum-v1", "learn": learn, "workers": 0, "stop": {"updates": 5}}
    await asyncrl.train(**settings, algo=Drifting, dir=tmp_path)
    assert 0.5 in actions and memories == {0, 0.5, 1}


@pytest.mark.slow
@in_turn(
    "settings",
    [
        {"workers": 0},
        {"workers": 1, "inference.place": "worker", "eval.workers": 2},
        {"workers": 1, "learn.train_ratio": 8, "eval.env": lambda length: Counting(length)},
        {"vectorize": "async"},
    ],
    first="trio",
)
async def test_evaluation_envs_act_greedily_and_report_apart(tmp_path, settings):
    def env(length):
        context = asyncrl.env_context()
        assert context.evaluation == (context.index >= 2) and context.index < 4
        return Counting(length)

    lengths = {"env_config.length": 2, "eval.env_config.length": 7, "faults.restart": False}
    # The window takes many unrolls to fill, so the training envs have reported by then.
    settings, stop = settings | {"window": 200}, {"eval/episode_return": 7}
    result = await asyncrl.train(
        env=env, algo=Plain, envs=2, eval_envs=2, **lengths, **settings, dir=tmp_path, stop=stop
    )
    row = result.metrics
    assert (row["episode_return"], row["episode_length"], row["eval/episode_length"]) == (0, 2, 7)
    assert row["eval/env_steps"] >= 7 * row["eval/episodes"] >= 7 * 200


async def test_an_evaluation_env_with_other_spaces_is_refused(tmp_path):
    with pytest.raises(asyncrl.UsageError, match="but this run has"):
        await asyncrl.train(**CHECKED, eval_envs=1, eval={"env": "CartPole-v1"}, dir=tmp_path)


class Logging(gymnasium.Env):
    observation_space = spaces.Dict(
        {"x": spaces.Discrete(4), "log/x": spaces.Box(0, 9, ()), "log/v": spaces.Box(0, 9, (2,))}
    )
    action_space = spaces.Discrete(2)

    def observe(self):
        return {"x": self.x, "log/x": np.float32(self.x), "log/v": np.array([0, -self.x], "f")}

    def reset(self, seed=None, options=None):
        self.x = 0
        return self.observe(), {}

    def step(self, action):
        self.x += 1
        return self.observe(), 0, self.x == 3, False, {}


def many_logging(num_envs):
    return gymnasium.vector.SyncVectorEnv([Logging] * num_envs)


@pytest.mark.slow
@in_turn(
    "envs",
    [
        {"env": Logging},
        {"env": Logging, "wrappers": [{"FrameStackObservation": {"stack_size": 3}}]},
        {"env": many_logging, "vectorize": "vector_entry_point"},
    ],
)
async def test_log_entries_reach_the_statistics_and_not_the_agent(tmp_path, envs):
    class Blind(Plain):
        def act(self, rows, state, explore):
            assert list(rows.observation) == list(self.spec.observation_space) == ["x"]
            return super().act(rows, state, explore)

    async with asyncrl.open_run(**envs, algo=Blind, eval_envs=2, dir=tmp_path) as run:
        await until(lambda: {"log/x/sum", "eval/log/x/sum"} <= run.metrics().keys())
    row = run.result.metrics
    assert [row[f"log/x/{kind}"] for kind in ("sum", "mean", "max")] == [6, 2, 3]
    assert [row[f"eval/log/v/{kind}"] for kind in ("sum", "mean", "max")] == [-3, -1, -0.5]


@on_trio
async def test_an_episode_that_goes_silent_is_not_scored(tmp_path):
    class Pausing(Counting):
        def step(self, action):
            if is_second := self.row == 5:
                time.sleep(1.1)
            return self.observe(), 100 * is_second, self.row % 4 == 3, False, {}

    settings = {"envs": 1, "episode_timeout": 1, "window": 10**6, "stop": {"episodes": 5}}
    row = (await asyncrl.train(env=Pausing, algo=Plain, **settings, dir=tmp_path)).metrics
    assert row["silent_episodes"] >= 1 and row["episode_return"] == 0


@in_turn("learn", [{}, {"train_ratio": 8, "length": 3, "batch": 2}])
async def test_reports_of_every_shape_reach_the_sinks(tmp_path, learn):
    shapes = {"vector": (5,), "image": (8, 8, 3), "video": (4, 8, 8, 3)}

    class Reporting(Plain):
        def report(self, batch):
            return {"rows": len(batch.action)} | {
                k: np.ones(v, np.uint8) for k, v in shapes.items()
            }

    every = {"report": 0.01, "log": 1000}  # No row comes before the first report.
    settings = {"learn": learn, "report.length": 9, "every": every, "sinks": [Recorder]}
    stop = {"report/rows": 1}
    result = await asyncrl.train(env=Counting, algo=Reporting, **settings, dir=tmp_path, stop=stop)
    first, *_, last, closed = Recorder.written[tmp_path]
    assert (last, closed) == (result.metrics, "closed")
    assert last["report/rows"] == (9 if learn else 64)
    for arrays in (first, safetensors.numpy.load_file(tmp_path / "report.safetensors")):
        assert {name: arrays[f"report/{name}"].shape for name in shapes} == shapes


async def test_a_report_gets_its_batches_from_each_replay(tmp_path):
    made, reported = [], []

    def replay(spec):
        made.append((spec.evaluation, spec.capacity))
        return Buffer(spec)

    class Watching(Replaying):
        def report(self, batch):
            reported.append((set(batch.streams >= 4), batch.action.shape))
            return super().report(batch)

    settings = {
        "algo": Watching,
        "eval_envs": 1,
        "replay": {"factory": replay, "capacity": 5000},
        "report": {"batches": 2, "length": 7},
        "every.report": 0.01,
    }
    async with asyncrl.open_run(**STRICT | settings, dir=tmp_path) as run:
        await until(lambda: {"report/stream", "eval/report/stream"} <= run.metrics().keys())
        count = len(reported)
        await until(lambda: len(reported) >= count + 4)
    assert made == [(False, 5000), (True, 500)]
    rounds = [reported[i : i + 4] for i in range(len(reported))]
    assert [({False}, (8, 4))] * 2 + [({True}, (8, 4))] * 2 in rounds


@pytest.mark.slow
@on_trio
async def test_a_report_or_a_sink_that_fails_is_only_a_fault(tmp_path):
    class Failing(Plain):
        def report(self, batch):
            return {"note": "text"}

    sinks = [lambda folder: 1 / 0, lambda folder: SimpleNamespace(write=float), Recorder]
    settings = {"sinks": sinks, "every.report": 0.001, "stop": {"iterations": 9}}
    result = await asyncrl.train(env=Counting, algo=Failing, **settings, dir=tmp_path)
    whos = {fault["who"] for fault in read_lines(tmp_path / "faults.jsonl")}
    assert whos == {"the agent's report", "the sink <unnamed lambda>"}
    assert result.metrics in Recorder.written[tmp_path]


@pytest.mark.slow
async def test_a_sink_gets_every_row_and_its_close_however_late_it_starts(tmp_path, caplog):
    def late(folder):
        wait_until(lambda: "Waiting for the sink" in caplog.text)
        return Recorder(folder)

    own = {"sinks": [late], "every.log": 0.001, "faults.call_timeout": 1, "dir": tmp_path}
    async with asyncrl.open_run(**STRICT, **own):
        await until(lambda: len(read_lines(tmp_path / "metrics.jsonl")) > 300)
    rows = [row for row in Recorder.written[tmp_path] if "iterations" in row or row == "closed"]
    assert rows == [*read_lines(tmp_path / "metrics.jsonl"), "closed"]


@pytest.mark.slow
async def test_a_stuck_sink_holds_up_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("asyncrl.training.sinks.MAX_WAITING_ROWS", 256)
    free = threading.Event()
    sinks = [lambda folder: SimpleNamespace(write=lambda values: free.wait()), Recorder]
    try:
        async with asyncrl.open_run(
            **STRICT, sinks=sinks, every={"log": 0.001}, faults={"call_timeout": 1}, dir=tmp_path
        ) as run:
            await until(lambda: "lambda> is too slow" in caplog.text)
    finally:
        free.set()
    assert "lambda> had not finished" in caplog.text
    assert Recorder.written[tmp_path][-2:] == [run.result.metrics, "closed"]


@pytest.mark.slow
@in_turn("learn", [{}, {"train_ratio": 8, "warmup": 0}], first="trio")
async def test_a_learner_and_a_sink_each_stay_in_one_thread(tmp_path, learn):
    learners, sinks = set(), set()

    class Noting(Plain):
        def __getattribute__(self, name):
            if name in ("learn", "weights", "save"):
                learners.add(threading.get_ident())
            return super().__getattribute__(name)

    def sink(folder):
        sinks.add(threading.get_ident())
        return SimpleNamespace(write=lambda values: sinks.add(threading.get_ident()))

    settings = {"learn": learn, "sinks": [sink], "every": {"log": 0.002, "save": 0.02}}
    await asyncrl.train(env=Counting, algo=Noting, **settings, dir=tmp_path, stop={"episodes": 300})
    assert len(learners) == len(sinks) == 1 and learners != sinks


@on_asyncio
async def test_the_use_of_the_machine_is_logged(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_find_gpus", lambda: [1, 2])
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetMemoryInfo", lambda n: pynvml.c_nvmlMemory_t(used=n << 20)
    )
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetUtilizationRates", lambda n: pynvml.c_nvmlUtilization_t(gpu=10 * n)
    )
    stop = {"cpu_percent": 1}
    row = (await asyncrl.train(**STRICT, every={"log": 0.1}, dir=tmp_path, stop=stop)).metrics
    assert row["memory_mib"] > 50 and (row["gpu_memory_mib"], row["gpu_percent"]) == (3, 30)


async def test_a_run_starts_from_anothers_weights_unless_it_has_its_own(tmp_path):
    async def body(name, iterations=1, **settings):
        stop, folder = {"iterations": iterations}, tmp_path / name
        await asyncrl.train(env=Counting, algo=Plain, workers=0, dir=folder, stop=stop, **settings)
        return {k: v[0] for k, v in checkpoints.find(folder).snapshot.state["body"].items()}

    first, fresh = await body("first", seed=1), await body("fresh", seed=2)
    assert await body("all", seed=2, init={"run": tmp_path / "first"}) == first != fresh
    some = await body("some", seed=2, init={"run": tmp_path / "first", "only": "body/b*"})
    assert some == {"a": fresh["a"], "b": first["b"]}
    assert await body("some", 2, init={"run": tmp_path / "gone", "only": "*"}) == some
    with pytest.raises(asyncrl.UsageError, match="They include: body/a, body/b"):
        await body("none", init={"run": tmp_path / "first", "only": "head*"})
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("inference", "sizes"),
    [
        ({"batch": 3}, {1, 2, 3}),
        ({"batch": 2, "max_wait": 30, "threads": 2}, {1, 2}),
        ({"max_wait": 30}, {4}),
    ],
)
async def test_inference_batches_have_a_size_and_a_wait(tmp_path, inference, sizes):
    seen = []

    class Watching(Checker):
        def act(self, rows, state, explore):
            seen.append((len(rows.streams), threading.current_thread() is threading.main_thread()))
            return super().act(rows, state, explore)

    settings = {"algo": Watching, "workers": 1 if inference.get("batch") == 3 else 2}
    await asyncrl.train(
        **STRICT | settings,
        learn={"max_lag": 0},
        inference=inference,
        dir=tmp_path,
        stop={"iterations": 4},
    )
    assert max(sizes) in {size for size, _ in seen} <= sizes
    assert {in_loop for _, in_loop in seen} == {"threads" not in inference}


async def test_a_batch_that_cannot_fill_goes_after_the_longest_wait(tmp_path):
    slow = {"env": Slow, "env_config": {"seconds": 20, "culprit": 0}, "envs": 2, "workers": 2}
    settings = STRICT | slow | {"inference.max_wait": 0.002, "faults.close_timeout": 0.1}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 2, "seconds": 15})
    assert result.reason == "iterations"


async def test_inference_threads_act_at_the_same_time(tmp_path):
    meeting = threading.Barrier(2, timeout=20)

    class Meeting(Checker):
        def act(self, rows, state, explore):
            meeting.wait()
            return super().act(rows, state, explore)

    settings = {"algo": Meeting, "learn.max_lag": 0, "inference": {"threads": 2, "max_wait": 30}}
    await asyncrl.train(**STRICT | settings, dir=tmp_path, stop={"iterations": 2})
    assert not meeting.broken
