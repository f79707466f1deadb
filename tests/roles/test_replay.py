"""Off-policy runs, with an agent that checks every sequence that it is given."""

import errno
import os
import shutil
import signal
import time

import numpy as np
import pytest

import asyncrl
from asyncrl.data import Decision
from asyncrl.replay import Buffer, archive
from asyncrl.stats.metrics import Metrics
from asyncrl.storage import checkpoints
from asyncrl.wire import decode
from tests.agents import Replaying
from tests.kinds import Awaited, vector_of
from tests.runs import CHECKED, call, flags, in_turn, launch, on_asyncio, on_trio, read_lines
from tests.simulators import Counting
from tests.waiting import pid_of, until, until_all_step, wait_until

pytestmark = pytest.mark.anyio

REPLAYED = CHECKED | {"algo": "tests.agents:Replaying"}
STRICT = REPLAYED | {"faults.restart": False}


class Idle(Replaying):
    def act(self, rows, state, explore):
        return Decision(rows.streams * 0, state)

    def learn(self, batch):
        yield {}


async def trains(run, batches=20):
    enough = run.metrics()["updates"] + batches
    await until(lambda: run.metrics()["updates"] >= enough)


def rows_on_disk(folder):
    files = sorted((folder / "replay").iterdir())
    return np.concatenate([decode(file.read_bytes())["rows"]["observation"] for file in files])


def assert_consistent(folder):
    saved = checkpoints.find(folder)
    assert saved.snapshot.state["iterations"] == saved.metrics["counts"]["trained_steps"] > 0
    return saved


@in_turn(
    "settings",
    [
        {"workers": 0, "replay.selector": "fifo", "learn.train_ratio": 1},
        {"workers": 2, "inference.place": "worker", "replay.selector": "prioritized"},
        {"workers": 2}
        | {f"{role}.place": "process" for role in ("replay", "learner", "inference")},
        {"env": Awaited},
        {"env": vector_of("SameStep"), "vectorize": "vector_entry_point"},
    ],
)
async def test_each_row_is_stored_once_and_sampled_in_its_place(tmp_path, settings):
    result = await asyncrl.train(**STRICT | settings, dir=tmp_path, stop={"updates": 60})
    assert_consistent(tmp_path)
    assert result.metrics["iterations"] == result.metrics["env_steps"] // 100
    index, _, row, _ = rows_on_disk(tmp_path).T
    for stream in range(4):
        assert row[index == stream].tolist() == list(range((index == stream).sum()))


@in_turn(
    "settings",
    [
        {"learn": {"ahead": 1, "train_ratio": 0.05, "unroll": 1}},
        {"learn": {"ahead": 1, "train_ratio": 1e3, "unroll": 1, "length": 40}},
        {"learn": {"train_ratio": 1e4, "unroll": 50}, "replay.selector": "fifo"},
        {"learn": {"train_ratio": -1, "warmup": 500}, "replay.capacity": 100},
        {"learn": {"ahead": 1, "batch": 300}, "replay": {"capacity": 700, "selector": "fifo"}},
        {"learn.ahead": 1, "env": vector_of("Disabled"), "vectorize": "vector_entry_point"},
    ],
    first="trio",
)
async def test_no_setting_leaves_both_sides_waiting(tmp_path, settings):
    async with asyncrl.open_run(**STRICT | settings, workers=0, dir=tmp_path) as run:
        await trains(run, 3)
        steps = run.metrics()["env_steps"]
        await until(lambda: run.metrics()["env_steps"] > steps)
        await trains(run, 3)


async def test_a_resumed_run_has_its_rows_priorities_and_limiter_once(tmp_path):
    settings = STRICT | {"replay.selector": "prioritized", "learn.warmup": 300, "workers": 0}
    await asyncrl.train(**settings, dir=tmp_path, stop={"updates": 50})
    before = assert_consistent(tmp_path).replay
    written = {path: path.read_bytes() for path in (tmp_path / "replay").iterdir()}
    restored = []

    class Watched(Buffer):
        def load(self, state):
            super().load(state)
            restored.append((self.storage.ids, self.save()["selector"]["priorities"]))

    result = await asyncrl.train(dir=tmp_path, replay={"factory": Watched}, stop={"updates": 150})
    [(ids, priorities)], old = restored, before["buffers"]["training"]
    assert ids == range(1, old["stop"]) and set(priorities[priorities > 0]) == {1, 2, 3, 4}
    np.testing.assert_array_equal(priorities, old["buffer"]["selector"]["priorities"])
    assert all(path.read_bytes() == data for path, data in written.items())
    after = assert_consistent(tmp_path).replay
    assert len(rows_on_disk(tmp_path)) == after["buffers"]["training"]["stop"] - 1
    owed = 4 * (after["limiter"]["steps"] - 300) - result.metrics["trained_steps"]
    assert 0 <= owed < 32 * 20 + 4 * 4 * 8
    assert read_lines(tmp_path / "metrics.jsonl")[-1] == result.metrics


async def test_fifo_skips_no_sample_across_a_stop(tmp_path):
    keys = []

    class Noting(Replaying):
        def learn(self, batch):
            keys.extend(zip(batch.streams, batch.observation[0, :, 2], strict=True))
            time.sleep(0.002)
            return super().learn(batch)

    settings = {"algo": Noting, "envs": 1, "replay.selector": "fifo", "learn.train_ratio": -1}
    for updates in (20, 100):
        await asyncrl.train(**STRICT | settings, workers=0, dir=tmp_path, stop={"updates": updates})
        if updates == 20:
            stopped_at = len(keys)
    assert keys[stopped_at] == (0, stopped_at)


@pytest.mark.slow
@in_turn("change", [{"learn.context": 1}, {"replay.frames": 1}])
async def test_a_resume_that_would_misread_the_rows_is_refused(tmp_path, change):
    wrappers = [{"FrameStackObservation": {"stack_size": 3}}]
    settings = {"env": "CartPole-v1", "algo": Idle, "workers": 0, "wrappers": wrappers}
    await asyncrl.train(**settings, learn={"context": 0}, dir=tmp_path, stop={"updates": 5})
    config = (tmp_path / "config.yaml").read_text()
    with pytest.raises(asyncrl.UsageError, match="frames=3 and no context"):
        await asyncrl.train(algo=Idle, **change, dir=tmp_path, stop={"updates": 999})
    assert (tmp_path / "config.yaml").read_text() == config
    shutil.rmtree(tmp_path / "replay")
    result = await asyncrl.train(algo=Idle, **change, dir=tmp_path, stop={"updates": 999})
    assert result.reason == "updates" and not result.metrics["role_restarts"]


async def test_extras_that_cannot_be_saved_are_still_replayed(tmp_path, caplog):
    class Odd(Idle):
        def act(self, rows, state, explore):
            return Decision(rows.streams * 0, state, {"x": np.full(len(rows.streams), tmp_path)})

    async with asyncrl.open_run(env=Counting, algo=Odd, workers=0, dir=tmp_path) as run:
        await trains(run)
        await run.save()
        await trains(run)
    assert "could not save its new rows" in caplog.text and not run.metrics()["role_restarts"]


@pytest.mark.slow
@on_asyncio
async def test_files_that_no_checkpoint_needs_are_removed(tmp_path):
    settings = STRICT | {"replay.capacity": 200, "keep_checkpoints": 1}
    async with asyncrl.open_run(**settings, dir=tmp_path) as run:
        for _ in range(6):
            await trains(run, 80)
            await run.save()
    states = [checkpoints.load(path).replay for path in checkpoints.numbered(tmp_path)]
    needed = {file["number"] for s in states for file in s["buffers"]["training"]["files"]}
    assert {int(path.stem) for path in (tmp_path / "replay").iterdir()} == needed
    assert len(needed) < max(needed)


@pytest.mark.slow
@on_trio
async def test_a_replay_that_is_lost_or_not_saved_begins_empty(tmp_path, caplog):
    await asyncrl.train(**STRICT, dir=tmp_path, stop={"updates": 5})
    for path in (tmp_path / "replay").iterdir():
        path.unlink()
    await asyncrl.train(dir=tmp_path, stop={"updates": 100})
    assert "replay left out" in caplog.text
    files = set((tmp_path / "replay").iterdir())
    await asyncrl.train(dir=tmp_path, replay={"save": False}, stop={"updates": 200})
    assert assert_consistent(tmp_path).replay is None
    assert set((tmp_path / "replay").iterdir()) == files


async def test_rows_that_found_no_room_on_disk_are_written_next_time(tmp_path, monkeypatch, caplog):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async with asyncrl.open_run(**STRICT, dir=tmp_path) as run:
        await trains(run)
        with monkeypatch.context() as patch:
            patch.setattr(archive, "create_file", no_space)
            await run.save()
    assert "replay could not save its new rows" in caplog.text
    stop = assert_consistent(tmp_path).replay["buffers"]["training"]["stop"]
    assert len(rows_on_disk(tmp_path)) == stop - 1


@pytest.mark.slow
@in_turn("role", ["worker 1", "inference", "replay", "learner"], first="trio")
async def test_a_killed_role_is_replaced_and_every_break_is_marked(tmp_path, role):
    apart = {f"{name}.place": "process" for name in ("replay", "learner", "inference")}
    async with asyncrl.open_run(**REPLAYED, **apart, dir=tmp_path, workers=2) as run:
        for deaths in range(1, 4):
            await until_all_step(run)
            await trains(run)
            await run.save()
            await trains(run)
            os.kill(await pid_of(run, role), signal.SIGKILL)
            await until(lambda n=deaths: len(read_lines(tmp_path / "faults.jsonl")) >= n)
        await until_all_step(run)
        await trains(run, 200)
    faults = read_lines(tmp_path / "faults.jsonl")
    assert [(fault["who"], fault["signal"]) for fault in faults] == [(role, "SIGKILL")] * 3


@in_turn(
    ("role", "owner", "method"),
    [
        ("replay", Buffer, "add"),
        ("learner", Replaying, "learn"),
        ("coordinator", Metrics, "add_episode"),
    ],
)
async def test_a_role_that_raises_is_restarted(tmp_path, monkeypatch, role, owner, method):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise MemoryError("no room")

    async with asyncrl.open_run(**REPLAYED, dir=tmp_path) as run:
        await trains(run)
        monkeypatch.setattr(owner, method, fail_once)
        await until(lambda: run.metrics()["role_restarts"])
        await trains(run, 100)
    [fault] = read_lines(tmp_path / "faults.jsonl")
    assert fault["who"] == role and "no room" in fault["what"]


@pytest.mark.slow
@on_trio
async def test_a_loss_that_stays_not_finite_spares_the_checkpoint(tmp_path):
    good = await asyncrl.train(**STRICT, dir=tmp_path, stop={"updates": 5})
    before = checkpoints.numbered(tmp_path)  # A slow stop saves twice.
    with pytest.raises(asyncrl.RunFailed, match="not been finite"):
        await asyncrl.train(dir=tmp_path, learn={"diverge_at": 1}, stop={"updates": 999})
    assert checkpoints.numbered(tmp_path) == before and before[-1] == good.checkpoint


@pytest.mark.slow
def test_a_folder_resumes_after_kills_and_signals_amid_constant_saving(tmp_path):
    settings = REPLAYED | {"every": {"log": 0.01, "save": 0.001}, "learn.ahead": 2}
    command = "train", *flags(settings), "--dir", tmp_path

    def newest():
        return max((int(path.name) for path in checkpoints.numbered(tmp_path)), default=0)

    for how, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        with launch(*command) as process:
            # Saving begins before training does.
            wait_until(lambda: any(r["updates"] for r in read_lines(tmp_path / "metrics.jsonl")))
            goal = newest() + 12
            wait_until(lambda goal=goal: newest() >= goal)
            process.send_signal(how)
            assert process.wait() == status
        saved = assert_consistent(tmp_path)
    call(*command, "--stop", f"updates={saved.metrics['counts']['updates'] + 50}")
    assert read_lines(tmp_path / "faults.jsonl") == []


async def test_stacked_frames_are_stored_once_without_being_asked(tmp_path):
    wrappers = [{"FrameStackObservation": {"stack_size": 3, "padding_type": "zero"}}]
    seen = []

    class Copying(Counting):
        def observe(self):
            return super().observe().copy()

    class Stacked(Replaying):
        def act(self, rows, state, explore):
            return Decision(rows.streams, state)

        def learn(self, batch):
            seen.append(batch.observation[..., 3].reshape(-1, 3))
            yield {}

    settings = {"env": Copying, "algo": Stacked, "wrappers": wrappers}
    await asyncrl.train(**settings, dir=tmp_path, stop={"updates": 30})
    times = np.concatenate(seen)
    assert (times == np.maximum(times[:, -1:] - [2, 1, 0], 0)).all()
    assert rows_on_disk(tmp_path).shape[1:] == (4,)


@in_turn(
    ("settings", "complaint"),
    [
        ({"replay.capacity": 10**12}, r"needs 80,000\.0 GB"),
        ({"replay.capacity": 10**12, "eval_envs": 1}, r"needs 88,000\.0 GB"),
        ({"replay.factory": lambda spec: []}, "must return an asyncrl.replay.Buffer"),
        ({"replay.capacity": 20}, "Raise it to 100"),
        ({"replay.frames": 2}, "no array in"),
        ({"learn.max_lag": 1}, "unknown setting 'learn.max_lag'"),
        ({"algo": "dqn", "learn.train_ratio": 0}, "over 0, or -1"),
        ({"deterministic": True}, "can't be deterministic"),
    ],
)
async def test_bad_settings_are_refused_and_leave_nothing(tmp_path, settings, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(**REPLAYED | settings, dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
