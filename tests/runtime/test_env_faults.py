"""Whatever an env does, the run goes on, and `Checker` finds nothing wrong with its rows."""

import logging
import os
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import asyncrl
from asyncrl.actors.platform import LINUX
from tests.agents import Checker
from tests.runs import CHECKED, FLAKY, in_turn, on_asyncio, on_trio, read_lines
from tests.simulators import Counting, Flaky
from tests.waiting import is_running, until, until_all_step, wait_until

pytestmark = pytest.mark.anyio
GAPS = {"workers": 1, "learn.gaps": True}


@pytest.fixture
def diary(tmp_path_factory):
    return str(tmp_path_factory.mktemp("d") / "diary")  # Short enough to name a socket.


def built(diary, index):
    return [n for n in read_lines(diary) if (n["event"], n["index"]) == ("built", index)]


async def train_past(counter, count, **settings):
    """Train until `counter` reaches `count` and every env steps, and then a little more."""
    async with asyncrl.open_run(**FLAKY | settings) as run:
        await until(lambda: run.metrics()[counter] >= count)
        await until_all_step(run, settings.get("envs", FLAKY["envs"]))
        enough = run.metrics()["iterations"] + 10
        await until(lambda: run.metrics()["iterations"] >= enough)
    assert run.result.metrics["role_restarts"] == 0, read_lines(run.dir / "faults.jsonl")
    return run.result.metrics, read_lines(run.dir / "faults.jsonl")


@pytest.mark.slow
@in_turn(
    ("how", "where", "said"),
    [
        ("raise", "start", "ZeroDivisionError: the physics blew up"),
        ("raise", "reset", "ZeroDivisionError"),
        ("raise", "step", "ZeroDivisionError"),
        ("sys.exit", "step", "SystemExit"),
        ("nan", "reset", "NaN"),
        ("nan observation", "step", "NaN"),
        ("inf observation", "step", "infinite"),
        ("nan reward", "step", "reward nan"),
        ("-inf reward", "step", "reward -inf"),
    ],
    workers=[0, 1],
)
async def test_a_failing_env_is_rebuilt_alone(tmp_path, diary, workers, how, where, said):
    config = {"how": how, "where": where, "at": 6, "diary": diary, "helper": where != "start"}
    row, faults = await train_past(
        "env_restarts", 1, dir=tmp_path, workers=workers, env_config=config
    )
    assert (row["env_restarts"], row["worker_restarts"]) == (1, 0)
    assert row["interrupted_episodes"] == (where == "step")
    [fault] = faults
    assert fault["who"].startswith("env 1") and said in fault["what"]
    assert how != "raise" or "in maybe_fail" in fault["traceback"]
    assert [len(built(diary, index)) for index in range(4)] == [1, 2, 1, 1]
    seeds = [note["seed"] for note in read_lines(diary) if note["event"] == "built"]
    assert len(set(seeds)) == 5
    closed = [note for note in read_lines(diary) if note["event"] == "closed"]
    assert len(closed) == 5 - (where == "start")
    assert not any(is_running(pid) for note in closed for pid in note["pids"][1:])


@on_asyncio
async def test_repeats_are_logged_as_a_count_and_never_use_up_the_budget(tmp_path, caplog):
    config = {"lives": 40, "culprit": 1}
    row, faults = await train_past("env_restarts", 40, dir=tmp_path, env_config=config)
    assert row["env_restarts"] == 40 and [fault["count"] for fault in faults] == [1] * 32 + [8]
    assert caplog.text.count("Traceback") == 1 and "(32 times so far)" in caplog.text


async def test_an_env_may_ask_for_a_restart_and_a_delay(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    began = time.monotonic()
    config = {"how": "ask", "lives": 3}
    settings = {"learn.max_lag": 0, "faults.restart": False, "workers": 0}
    _, faults = await train_past("env_restarts", 3, dir=tmp_path, env_config=config, **settings)
    assert time.monotonic() - began > 0.4
    assert [fault["requested"] for fault in faults] == [True] * 3 and not caplog.text


async def test_an_exception_loses_no_finished_episode(tmp_path):
    config = {"at": 8, "lives": 1 << 30, "culprit": None, "length": 3}
    row, _ = await train_past("env_restarts", 20, dir=tmp_path, envs=1, env_config=config)
    assert 0 <= row["episodes"] - 2 * row["interrupted_episodes"] <= 2
    assert row["episode_length"] == 3


async def test_a_crash_reward_makes_the_crash_a_terminal_step(tmp_path):
    ends = []

    class Witness(Checker):
        def learn(self, batch):
            crashed = batch.reward[1:] == -50
            ends.extend(batch.is_terminal[1:][crashed] & batch.valid[crashed])
            self.iterations += 1
            yield {}

    config = {"how": "nan observation", "at": 2, "lives": 3}
    settings = {"faults.crash_reward": -50, "algo": Witness, "learn.max_lag": 0, "workers": 0}
    row, faults = await train_past("env_restarts", 3, dir=tmp_path, env_config=config, **settings)
    assert ends == [True] * 3 and len(faults) == 3 and row["interrupted_episodes"] == 0


@pytest.mark.slow
@in_turn(
    ("how", "where", "said", "shown"),
    [
        ("sleep", "start", "env 1 hung in start", "maybe_fail"),
        ("sleep", "reset", "env 1 hung in reset", "maybe_fail"),
        ("hold the GIL", "step", "env 1 hung in step", "maybe_fail"),
        ("segfault", "step", "SIGSEGV while env 1 was in step", "string_at"),
        ("kill", "reset", "SIGKILL while env 1 was in reset", ""),
        ("exit", "step", "status 7 while env 1 was in step", ""),
    ],
    place=["worker", "main"],
)
async def test_a_hung_or_dead_process_is_replaced(tmp_path, diary, place, how, where, said, shown):
    config = {"how": how, "where": where, "at": 6, "diary": diary, "helper": True}
    settings = {"workers": 2, "inference.place": place, "learn": {"gaps": True, "max_lag": 0}}
    if "hung" in said:  # A crash may take its time, as when it dumps core.
        settings["faults"] = {f"{where}_timeout": 3 if where == "start" else 1}
    row, faults = await train_past(
        "worker_restarts", 1, dir=tmp_path, env_config=config, **settings
    )
    [fault] = faults
    assert (row["env_restarts"], row["worker_restarts"]) == (0, 1)
    assert fault["who"] == "worker 1" and said in fault["what"]
    assert shown in (fault["traceback"] or "")
    assert fault["signal"] == {"segfault": "SIGSEGV", "kill": "SIGKILL"}.get(how)
    assert [[n["restarts"] for n in built(diary, i)] for i in (1, 2)] == [[0, 1], [0]]
    assert not any(is_running(pid) for note in read_lines(diary) for pid in note["pids"])


@pytest.mark.slow
@on_trio
async def test_the_deadline_is_for_each_call(tmp_path):
    slow = {"env": "tests.simulators:Slow", "env_config": {"seconds": 0.1}, "envs": 14}
    settings = CHECKED | slow | {"workers": 1, "learn.unroll": 1, "faults.step_timeout": 1}
    await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 2})
    assert read_lines(tmp_path / "faults.jsonl") == []


@pytest.mark.slow
async def test_other_workers_go_on_while_one_hangs(tmp_path, diary):
    config = {"how": "hold the GIL", "diary": diary}
    settings = FLAKY | {"workers": 2, "faults.close_timeout": 0.2, "env_config": config}
    async with asyncrl.open_run(**settings, dir=tmp_path) as run:
        await until(lambda: any(note["event"] == "failing" for note in read_lines(diary)))
        enough = run.metrics()["iterations"] + 30
        await until(lambda: run.metrics()["iterations"] >= enough)
        await until(lambda: "in step for" in str(run.tree()))
    assert run.result.metrics["worker_restarts"] == run.result.metrics["role_restarts"] == 0


@pytest.mark.slow
@in_turn(
    ("how", "where", "workers", "said"),
    [
        ("raise", "start", 0, "in maybe_fail"),
        ("raise", "start", 1, "in maybe_fail"),
        ("raise", "reset", 1, "in maybe_fail"),
        ("raise", "step", 2, "in maybe_fail"),
        ("nan reward", "step", 1, "reward nan"),
        ("segfault", "step", 2, "SIGSEGV"),
        ("exit", "start", 1, "status 7"),
    ],
)
async def test_an_env_that_always_fails_ends_the_run(tmp_path, how, where, workers, said):
    config = {"how": how, "where": where, "at": 1, "lives": 1 << 30}
    settings = FLAKY | {"env_config": config, "workers": workers, "learn.gaps": True}
    with pytest.raises(asyncrl.RunFailed, match=f"(?s)failed 4 times in a row.*{said}"):
        await asyncrl.train(**settings, dir=tmp_path, faults={"budget": 3})
    assert len(read_lines(tmp_path / "faults.jsonl")) == 4
    assert (tmp_path / "checkpoints").exists() == any(
        row["iterations"] for row in read_lines(tmp_path / "metrics.jsonl")
    )


@pytest.mark.parametrize(("how", "workers"), [("raise", 0), ("raise", 1), ("segfault", 1)])
async def test_without_restarts_the_first_error_reaches_the_caller(tmp_path, how, workers):
    settings = FLAKY | {"env_config": {"how": how}, "workers": workers, "faults.restart": False}
    with pytest.raises(asyncrl.RunFailed, match=r"(?s)env 1.*in maybe_fail") as failure:
        await asyncrl.train(**settings, dir=tmp_path)
    assert workers or isinstance(failure.value.__cause__, ZeroDivisionError)
    assert len(read_lines(tmp_path / "faults.jsonl")) == 1


@in_turn("how", ["raise", "hold the GIL"])
async def test_a_failure_in_close_is_recorded_and_spoils_no_result(tmp_path, how):
    config = {"how": how, "where": "close", "at": 1}
    patience = 30 if how == "raise" else 1
    settings = FLAKY | {"env_config": config, "faults.close_timeout": patience, "workers": 1}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 2})
    [fault] = read_lines(tmp_path / "faults.jsonl")
    assert result.reason == "iterations" and "close" in fault["who"] + fault["what"]


@in_turn("then", ["close", "__init__"], first="trio")
async def test_a_fault_is_on_record_before_its_cure_kills_the_worker(tmp_path, then):
    class Doomed(Flaky):
        def __init__(self):
            super().__init__()
            if then == "__init__" and (self.context.index, self.context.restarts) == (1, 1):
                os._exit(3)

        def close(self):
            if then == "close" and self.doomed:
                os._exit(3)

    _, faults = await train_past("worker_restarts", 1, dir=tmp_path, env=Doomed, **GAPS)
    assert sorted(fault["who"] for fault in faults) == ["env 1", "worker 1"]


@pytest.mark.slow
@on_asyncio
async def test_a_worker_that_hangs_between_calls_is_replaced(tmp_path):
    idle, folder = tmp_path / "idle", tmp_path / "run"

    def haunt():
        wait_until(idle.exists)
        re.match("(a*)*b", "a" * 100)

    class Haunted(Counting):
        def step(self, action):
            if (self.context.restarts, self.row) == (0, 0):
                threading.Thread(target=haunt).start()
            return super().step(action)

    class Pensive(Checker):  # With no lag, no env is in a call while this learns.
        def learn(self, batch):
            idle.touch()
            wait_until(lambda: read_lines(folder / "faults.jsonl"))
            return super().learn(batch)

    settings = {"env": Haunted, "algo": Pensive, "envs": 1, "faults.step_timeout": 1, **GAPS}
    settings["learn.max_lag"] = 0
    _, [fault] = await train_past("worker_restarts", 1, dir=folder, **settings)
    assert "hung between calls" in fault["what"] and "in match" in fault["traceback"]


@pytest.mark.skipif(not LINUX, reason="only Linux can adopt orphans")
async def test_a_simulator_ends_with_its_env_however_it_was_launched(tmp_path):
    class Launching(Flaky):
        def __init__(self):
            super().__init__(culprit=0, lives=3)
            assert not psutil.Process().children()
            self.pool = ThreadPoolExecutor(1)
            self.pool.submit(subprocess.Popen, ["/bin/sleep", "99"], env={}).result()
            self.launcher = subprocess.Popen(
                "read _; sleep 99 &", shell=True, stdin=subprocess.PIPE
            )

        def step(self, action):
            if self.launcher.returncode is None:
                self.launcher.communicate()
            return super().step(action)

    _, faults = await train_past("env_restarts", 3, dir=tmp_path, env=Launching, envs=1)
    assert all("physics blew up" in fault["what"] for fault in faults)


@pytest.mark.skipif(not LINUX, reason="only Linux can adopt orphans")
@on_trio
async def test_dead_orphans_do_not_pile_up(tmp_path):
    class Untidy(Counting):
        def step(self, action):
            if self.row == 0:
                os.system("true & " * 50)
                assert len(psutil.Process().children()) == 50  # They have been adopted.
            elif not psutil.Process().children():
                (tmp_path / "reaped").touch()
            return super().step(action)

    own = {"env": Untidy, "envs": 1, "faults.restart": False}
    async with asyncrl.open_run(**CHECKED | own, dir=tmp_path / "run"):
        await until((tmp_path / "reaped").exists)
