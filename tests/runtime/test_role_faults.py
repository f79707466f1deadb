import errno
import os
import signal

import pytest

import asyncrl
from asyncrl.files import JsonLines
from asyncrl.replay.queue import UnrollQueue
from asyncrl.stats.metrics import Metrics
from asyncrl.storage import checkpoints
from tests.agents import Checker
from tests.runs import CHECKED, in_turn, on_asyncio, on_trio, read_lines
from tests.waiting import pid_of, until

pytestmark = pytest.mark.anyio


async def iterations(run, count):
    enough = run.metrics()["iterations"] + count
    await until(lambda: run.metrics()["iterations"] >= enough)


def assert_nothing_was_forgotten(result):
    """`Checker` counts its own iterations, and has compared them with every row's version."""
    state = checkpoints.load(result.checkpoint).snapshot.state
    assert state["iterations"] == result.metrics["iterations"]


def assert_only_the_unsaved_was_forgotten(result, at_most):
    state = checkpoints.load(result.checkpoint).snapshot.state
    assert 0 <= result.metrics["iterations"] - state["iterations"] <= at_most


async def iterations_until_restart(run, cause):
    """Save, call `cause`, and return the most iterations that the restart can have cost."""
    counted = checkpoints.load(await run.save()).metrics["counts"]["iterations"]
    restarts = run.metrics()["role_restarts"]
    await cause()
    await until(lambda: run.metrics()["role_restarts"] > restarts)
    return run.metrics()["iterations"] - counted


@pytest.mark.slow
@in_turn("role", ["inference", "replay", "learner"], max_lag=[0, 1])
async def test_a_killed_role_is_replaced(tmp_path, role, max_lag):
    learn = {"gaps": True, "restarts": role == "learner", "max_lag": max_lag}
    settings, unsaved = {f"{role}.place": "process", "learn": learn}, 0

    async def kill():
        os.kill(await pid_of(run, role), signal.SIGKILL)

    async with asyncrl.open_run(**CHECKED, **settings, dir=tmp_path, workers=2) as run:
        for _ in range(5):
            await iterations(run, 5)
            unsaved += await iterations_until_restart(run, kill)
        await iterations(run, 5)
    faults = read_lines(tmp_path / "faults.jsonl")
    assert [(fault["who"], fault["signal"]) for fault in faults] == [(role, "SIGKILL")] * 5
    assert_only_the_unsaved_was_forgotten(run.result, unsaved if learn["restarts"] else 0)


@pytest.mark.slow
@in_turn(
    ("role", "owner", "method"),
    [
        ("inference", Checker, "act"),
        ("replay", UnrollQueue, "add"),
        ("learner", Checker, "learn"),
        ("coordinator", Metrics, "add_episode"),
    ],
    max_lag=[0, 1],
    first="trio",
)
async def test_a_role_that_raises_is_restarted(tmp_path, monkeypatch, role, owner, method, max_lag):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise MemoryError("no room")

    async def fail():
        monkeypatch.setattr(owner, method, fail_once)

    learn = {"gaps": True, "restarts": role in ("learner", "coordinator"), "max_lag": max_lag}
    async with asyncrl.open_run(**CHECKED, learn=learn, dir=tmp_path, workers=2) as run:
        await iterations(run, 5)
        unsaved = await iterations_until_restart(run, fail)
        await iterations(run, 10)
    [fault] = read_lines(tmp_path / "faults.jsonl")
    assert fault["who"] == role and "no room" in fault["what"]
    assert_only_the_unsaved_was_forgotten(run.result, unsaved if learn["restarts"] else 0)


async def test_a_loss_that_is_briefly_not_finite_is_skipped(tmp_path, caplog):
    learn = {"diverge_at": 3, "diverge_for": 2}
    result = await asyncrl.train(**CHECKED, learn=learn, dir=tmp_path, stop={"iterations": 9})
    assert (result.metrics["updates"], result.metrics["skipped_updates"]) == (7, 2)
    assert "the loss was not finite" in caplog.text


@pytest.mark.slow
@on_asyncio
async def test_a_loss_that_stays_so_ends_the_run_and_spares_the_checkpoint(tmp_path):
    good = await asyncrl.train(**CHECKED, dir=tmp_path, stop={"iterations": 5})
    before = checkpoints.numbered(tmp_path)  # A slow stop saves twice.
    with pytest.raises(asyncrl.RunFailed, match="not been finite for 5 batches"):
        await asyncrl.train(dir=tmp_path, learn={"diverge_at": 1}, stop={"iterations": 99})
    assert checkpoints.numbered(tmp_path) == before and before[-1] == good.checkpoint


async def test_a_full_disk_is_reported_and_costs_no_checkpoint(tmp_path, monkeypatch, caplog):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    every = {"log": 0.01, "save": 1000}
    async with asyncrl.open_run(**CHECKED, dir=tmp_path, every=every, keep_checkpoints=1) as run:
        older = await run.save()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", no_space)
            patch.setattr(JsonLines, "append", no_space)
            with pytest.raises(asyncrl.RunFailed, match="No space left"):
                await run.save()
            await until(lambda: "metrics.jsonl: No space left" in caplog.text)
        assert list((tmp_path / "checkpoints").iterdir()) == [older]
        checkpoints.load(older)
        await iterations(run, 3)
    assert run.result.checkpoint != older
    assert read_lines(tmp_path / "metrics.jsonl")[-1] == run.result.metrics


@pytest.mark.slow
@on_trio
async def test_a_stop_amid_skipped_updates_still_saves(tmp_path):
    await asyncrl.train(**CHECKED, dir=tmp_path, stop={"iterations": 2})
    result = await asyncrl.train(dir=tmp_path, learn={"diverge_at": 9}, stop={"iterations": 9})
    assert result.metrics["skipped_updates"] == 1
    assert_nothing_was_forgotten(result)
