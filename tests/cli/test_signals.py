import os
import random
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from asyncrl.storage import checkpoints
from tests.runs import CHECKED, FLAKY, call, flags, launch, read_lines
from tests.waiting import is_running, wait_until


@pytest.fixture
def scratch(monkeypatch):
    """The run's temporary folder, where its sockets are."""
    with TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("TMPDIR", name)
        yield Path(name)


def start(folder, scratch, settings=None, **config):
    config = {"diary": scratch / "diary", "helper": True, "lives": 0} | config
    settings = FLAKY | {"workers": 2, "every.log": 0.05, "env_config": config} | (settings or {})
    return launch("train", *flags(settings), "--dir", folder, start_new_session=True)


def events(scratch, kind):
    return [note for note in read_lines(scratch / "diary") if note["event"] == kind]


def family_once_under_way(process, folder, scratch):
    wait_until(lambda: read_lines(folder / "metrics.jsonl") and len(events(scratch, "built")) == 4)
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def assert_nothing_is_left(family, scratch):
    wait_until(lambda: not any(map(is_running, family)))
    assert len(family) >= 4 and not list(scratch.glob("asyncrl*"))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_closes_every_env(tmp_path, scratch, workers, number, status):
    with start(tmp_path, scratch, {"workers": workers}) as process:
        family = family_once_under_way(process, tmp_path, scratch)
        os.killpg(process.pid, number)
        _, err = process.communicate()
    assert (process.returncode, err) == (status, "")
    assert len(events(scratch, "closed")) == 4
    last = read_lines(tmp_path / "metrics.jsonl")[-1]
    assert checkpoints.find(tmp_path).metrics["counts"]["env_steps"] == last["env_steps"]
    assert_nothing_is_left(family, scratch)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleep", "hold the GIL"])
def test_a_hung_env_does_not_hold_up_ctrl_c(tmp_path, scratch, how):
    patient = {"faults": {"step_timeout": None, "close_timeout": None}}
    with start(tmp_path, scratch, patient, how=how, lives=1) as process:
        family = family_once_under_way(process, tmp_path, scratch)
        wait_until(lambda: events(scratch, "failing"))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert checkpoints.numbered(tmp_path)
    assert_nothing_is_left(family, scratch)


def test_a_second_ctrl_c_exits_at_once(tmp_path, scratch):
    with start(
        tmp_path, scratch, {"workers": 0}, how="sleep", where="close", at=1, lives=1, helper=False
    ) as process:
        family_once_under_way(process, tmp_path, scratch)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: events(scratch, "failing"))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


@pytest.mark.slow
def test_kill_9_leaves_nothing_even_of_a_hung_worker(tmp_path, scratch):
    with start(
        tmp_path, scratch, {"learner.place": "process"}, how="hold the GIL", lives=1
    ) as process:
        family = family_once_under_way(process, tmp_path, scratch)
        wait_until(lambda: events(scratch, "failing"))
        process.kill()
    wait_until(lambda: not any(map(is_running, family)))
    assert_nothing_is_left(family, scratch)


@pytest.mark.slow
def test_a_folder_resumes_after_kills_amid_constant_saving(tmp_path):
    rng = random.Random(0)
    command = [
        "train",
        *flags(CHECKED | {"every": {"log": 0.002, "save": 0.001}}),
        "--dir",
        tmp_path,
    ]

    def newest():
        return max((int(path.name) for path in checkpoints.numbered(tmp_path)), default=0)

    for _ in range(5):
        goal = newest() + rng.randint(2, 9)
        with launch(*command):
            wait_until(lambda goal=goal: newest() >= goal)
        saved = [checkpoints.load(path) for path in checkpoints.numbered(tmp_path)][-1]
        assert saved.snapshot.state["iterations"] == saved.metrics["counts"]["iterations"]
    call(*command, "--stop", f"iterations={saved.metrics['counts']['iterations'] + 5}")
    rows = read_lines(tmp_path / "metrics.jsonl")
    for name in ("seconds", "env_steps", "iterations"):
        assert [row[name] for row in rows] == sorted(row[name] for row in rows)


@pytest.mark.slow
def test_resuming_at_once_after_kill_9_waits_for_the_old_simulators(tmp_path, scratch):
    settings = {"every.save": 0.05, "learn.gaps": True}
    with start(tmp_path, scratch, settings, how="hold the GIL", lives=1) as process:
        wait_until(lambda: events(scratch, "failing") and checkpoints.numbered(tmp_path))
        wait_until(lambda: len(events(scratch, "built")) == 4)
        process.kill()
    with launch("train", "--dir", tmp_path, "--set", "env_config.lives=0") as process:
        wait_until(lambda: len(events(scratch, "built")) == 8)
        process.terminate()
        assert process.wait(30) == 143
    assert read_lines(tmp_path / "faults.jsonl") == []
