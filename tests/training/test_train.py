import multiprocessing
import random
import sys
import threading
from contextlib import ExitStack

import anyio
import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.config.sources import read_config
from asyncrl.storage import checkpoints
from tests.agents import Checker
from tests.runs import CHECKED, FLAKY, ROOT, call, in_turn, on_asyncio, on_trio, read_lines
from tests.simulators import Counting
from tests.waiting import is_running, until, until_all_step

pytestmark = pytest.mark.anyio

REQUIRED = {"seconds", "env_steps", "updates", "episodes", "episode_return", "episode_length"}


async def test_rows_are_yielded_and_written_and_end_with_the_result(tmp_path):
    settings = {"every.log": 0.02, "stop": {"seconds": 0.3}}
    async with asyncrl.open_run(**CHECKED, **settings, dir=tmp_path) as run:
        rows = [row async for row in run]
    assert rows == read_lines(tmp_path / "metrics.jsonl") and rows[-1] == run.result.metrics
    assert all(row.keys() >= REQUIRED for row in rows)
    assert [row["env_steps"] for row in rows] == sorted(row["env_steps"] for row in rows)
    assert run.result.reason == "seconds" and rows[-1]["seconds"] >= 0.3


@pytest.mark.parametrize("workers", [0, 2])
async def test_env_steps_are_real_calls_and_overshoot_little(tmp_path, workers):
    class Tallied(Counting):
        def step(self, action):
            with (tmp_path / "calls").open("a") as file:
                file.write(".")
            return super().step(action)

    settings = CHECKED | {"env": Tallied, "workers": workers, "stop": {"steps": 1000}}
    result = await asyncrl.train(**settings, dir=tmp_path / "run")
    assert 1000 <= result.metrics["env_steps"] <= 1000 + 2 * 4 * 8 + 32
    assert result.metrics["env_steps"] == (tmp_path / "calls").stat().st_size


@pytest.mark.slow
@on_asyncio
async def test_a_return_needs_a_full_window(tmp_path):
    result = await asyncrl.train(**CHECKED, dir=tmp_path, window=300, stop={"return": 1})
    assert result.reason == "return" and result.metrics["episodes"] >= 300


async def test_any_metric_can_stop_a_run(tmp_path):
    result = await asyncrl.train(**CHECKED, dir=tmp_path, stop={"updates": 7, "steps": 1e9})
    assert (result.reason, result.metrics["updates"]) == ("updates", 7)


async def test_the_loop_runs_while_the_learner_computes(tmp_path):
    entered, released = threading.Event(), threading.Event()

    class Busy(Checker):
        def learn(self, batch):
            entered.set()
            assert released.wait(20)
            return super().learn(batch)

    settings = CHECKED | {"algo": Busy, "every.log": 0.01, "faults.restart": False}
    async with asyncrl.open_run(**settings, dir=tmp_path) as run:
        await until(entered.is_set)
        assert (await anext(run))["iterations"] == 0
        assert (await run.save()).is_dir()
        released.set()
    assert run.result.reason == "interrupted"


@pytest.mark.parametrize("workers", [0, 2])
async def test_cancelling_saves_and_closes_every_env(tmp_path, tmp_path_factory, workers):
    diary = str(tmp_path_factory.mktemp("d") / "diary")
    config = {"diary": diary, "helper": True, "lives": 0}
    with anyio.CancelScope() as scope:
        async with asyncrl.open_run(
            **FLAKY, dir=tmp_path, workers=workers, env_config=config
        ) as run:
            await until(lambda: run.metrics()["iterations"])
            await until_all_step(run)
            scope.cancel()
            await run.wait()
    closed = [note for note in read_lines(diary) if note["event"] == "closed"]
    assert len(closed) == 4 and not any(is_running(note["pids"][1]) for note in closed)
    assert checkpoints.find(tmp_path).metrics["counts"]["iterations"]


@pytest.mark.slow
async def test_cancelling_at_any_moment_of_the_start_leaves_the_folder_usable(tmp_path):
    rng = random.Random(0)
    for _ in range(8):
        with anyio.move_on_after(rng.uniform(0, 0.7)):
            await asyncrl.train(**CHECKED, dir=tmp_path, workers=2, seed=0)
    assert read_lines(tmp_path / "faults.jsonl") == []
    result = await asyncrl.train(**CHECKED, dir=tmp_path, stop={"iterations": 3})
    assert result.reason == "iterations"


@pytest.mark.slow
@on_trio
async def test_an_env_registered_at_run_time_reaches_the_workers(tmp_path, monkeypatch):
    class Local(Counting):
        pass

    monkeypatch.setattr(gymnasium.envs.registration, "registry", gymnasium.registry)
    spec = gymnasium.envs.registration.EnvSpec("Local-v0", Local, kwargs={"length": 9})
    monkeypatch.setitem(gymnasium.registry, "Local-v0", spec)
    for number, env in enumerate(["Local-v0", lambda: gymnasium.make("Local-v0")]):
        settings = CHECKED | {"env": env, "workers": 1, "stop": {"episodes": 5}}
        result = await asyncrl.train(**settings, dir=tmp_path / str(number))
        assert result.metrics["episode_length"] == 9


@pytest.mark.slow
@on_asyncio
async def test_wrappers_take_their_arguments(tmp_path):
    wrappers = ["RecordEpisodeStatistics", {"TimeLimit": {"max_episode_steps": 2}}]
    result = await asyncrl.train(**CHECKED, wrappers=wrappers, dir=tmp_path, stop={"episodes": 9})
    assert result.metrics["episode_length"] == 2
    assert (await asyncrl.evaluate(tmp_path, episodes=3)).lengths == [2] * 3


@pytest.mark.slow
@on_trio
async def test_every_env_and_worker_has_random_numbers_of_its_own(tmp_path):
    class Dice(Counting):
        def reset(self, seed=None, options=None):
            if seed is not None:
                with (tmp_path / "draws").open("a") as file:
                    file.write(f"{seed}\n{random.random()}\n{np.random.random()}\n")
            return super().reset()

    for seed in (0, 1):
        settings = CHECKED | {"env": Dice, "workers": 2, "learn.max_lag": 0, "seed": seed}
        await asyncrl.train(**settings, dir=tmp_path / str(seed), stop={"iterations": 1})
    assert len(set((tmp_path / "draws").read_text().split())) == 2 * 4 * 3


@pytest.mark.slow
@on_trio
async def test_a_stored_config_starts_the_same_run_again(tmp_path):
    first = await asyncrl.train(**CHECKED, dir=tmp_path / "a", stop={"iterations": 1})
    await asyncrl.train(config=first.dir / "config.yaml", dir=tmp_path / "b")
    assert (tmp_path / "a/config.yaml").read_text() == (tmp_path / "b/config.yaml").read_text()


@pytest.mark.slow
@on_trio
def test_a_script_needs_no_main_guard_and_its_workers_no_torch(tmp_path, anyio_backend):
    (tmp_path / "script.py").write_text(f"""
import sys, anyio, asyncrl
from tests.simulators import Guess
assert "torch" not in sys.modules
print("started")

class Mine(Guess):
    def step(self, action):
        assert "torch" not in sys.modules
        return super().step(action)

async def main():
    result = await asyncrl.train(env=Mine, stop={{"iterations": 2}}, faults={{"restart": False}})
    print(len((await asyncrl.evaluate(result.checkpoint, env=Mine)).returns))

anyio.run(main, backend="{anyio_backend}")
""")
    out, err = call(python=["script.py"], cwd=tmp_path)
    assert out.split() == ["started", "10"] and "give it again" in err
    [folder] = (tmp_path / "runs").iterdir()
    assert "--env" in call("evaluate", folder, status=2)[1]
    call("evaluate", folder, "--env", f"{ROOT}/tests/simulators.py:Guess", cwd=tmp_path)
    program = f"import asyncrl; print(asyncrl.load_policy({str(folder)!r}).predict([1])[0])"
    assert call(python=["-c", program])[0].strip() in ("7", "8")


async def test_a_fork_of_the_caller_holds_up_neither_the_stop_nor_the_next_run(tmp_path):
    with ExitStack() as pools:
        async with asyncrl.open_run(**CHECKED, dir=tmp_path) as run:
            await run.save()
            pools.enter_context(multiprocessing.get_context("fork").Pool(1))
        result = await asyncrl.train(dir=tmp_path, stop={"seconds": run.metrics()["seconds"] + 0.1})
    assert result.reason == "seconds"


async def test_huge_returns_break_no_average(tmp_path):
    def make():
        return gymnasium.wrappers.TransformReward(Counting(1), lambda _: -sys.float_info.max)

    class Trusting(Checker):
        def learn(self, batch):
            yield {}

    settings = CHECKED | {"env": make, "algo": Trusting, "stop": {"episodes": 30}}
    assert (await asyncrl.train(**settings, dir=tmp_path)).metrics["episode_return"] is None


@pytest.mark.slow
@on_asyncio
async def test_a_tuple_in_env_config_is_still_one_when_the_folder_is_used_again(tmp_path):
    settings = CHECKED | {"env": "tests.simulators:Picky", "env_config": {"size": (3, (4, 5))}}
    await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 1})
    assert (await asyncrl.train(dir=tmp_path, stop={"iterations": 2})).metrics["iterations"] == 2
    assert (await asyncrl.evaluate(tmp_path, episodes=np.int64(1))).lengths == [3]


@in_turn(("cpus", "workers", "threads"), [(1, 1, 1), (2, 2, 1), (4, 3, 1), (6, 4, 2), (64, 4, 4)])
async def test_workers_and_threads_fit_the_cpus(tmp_path, monkeypatch, cpus, workers, threads):
    class Measuring(Checker):
        def __init__(self, spec):
            super().__init__(spec)
            assert spec.threads == threads

    for module in ("resolve", "specs"):
        monkeypatch.setattr(f"asyncrl.config.{module}.granted_cpus", lambda: cpus)
    await asyncrl.train(**CHECKED | {"algo": Measuring}, dir=tmp_path, stop={"iterations": 1})
    assert read_config(tmp_path / "config.yaml").values["workers"] == workers
