"""No reader of a run's output can hurt it, and no signal that can be caught costs its work."""

import ctypes
import fcntl
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import time
from contextlib import contextmanager

import anyio
import psutil
import pytest

import asyncrl
from asyncrl.actors import stream_writer
from asyncrl.storage import checkpoints
from tests.runs import CHECKED, call, flags, launch, read_lines
from tests.simulators import Counting
from tests.waiting import wait_until

CHATTY = CHECKED | {"env": "tests.simulators:Printing", "every.log": 0.01, "workers": 1}
SCRIPT = """
import anyio, asyncrl, logging, signal, sys
logging.basicConfig(level=logging.INFO)
{prelude}
anyio.run(lambda: asyncrl.train(**{settings!r}), backend={backend!r})
print("went on")
"""


def start(way, folder, settings, prelude="", backend="asyncio", **options):
    if way == "command":
        return launch("train", *flags(settings), "--dir", folder, **options)
    script = SCRIPT.format(
        prelude=prelude, settings=settings | {"dir": str(folder)}, backend=backend
    )
    return launch(python=["-c", script], **options)


def heed_hangups():
    """The tests may be running under nohup."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def steps(folder):
    return max((row["env_steps"] for row in read_lines(folder / "metrics.jsonl")), default=0)


def assert_it_saved(folder):
    assert checkpoints.find(folder).metrics["counts"]["env_steps"] == steps(folder) > 0
    assert read_lines(folder / "faults.jsonl") == []


@contextmanager
def bad_reader(kind):
    """Yield a descriptor to write to, and what makes it go bad."""
    if kind == "full disk":
        ours = theirs = os.open("/dev/full", os.O_WRONLY)
    else:
        ours, theirs = pty.openpty() if "terminal" in kind else os.pipe()
    open_ones = {ours, theirs}

    def spoil():
        if kind == "stopped terminal":
            os.write(ours, b"\x13")
        elif kind in ("closed pipe", "gone terminal"):
            open_ones.remove(ours)
            os.close(ours)

    try:
        yield theirs, spoil
    finally:
        for descriptor in open_ones:
            os.close(descriptor)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["closed pipe", "unread pipe", "full disk", "gone terminal", "stopped terminal"]
)
@pytest.mark.parametrize(("way", "workers"), [("command", 0), ("command", 1), ("script", 0)])
def test_a_run_goes_on_and_saves_whatever_becomes_of_its_reader(tmp_path, kind, way, workers):
    with bad_reader(kind) as (output, spoil):
        streams = {"stdout": output, "stderr": output}
        with start(way, tmp_path, CHATTY | {"workers": workers}, **streams) as process:
            wait_until(lambda: steps(tmp_path))
            spoil()
            enough = steps(tmp_path) + 3000  # Their lines fill any pipe or terminal.
            wait_until(lambda: steps(tmp_path) > enough)
            process.terminate()
            assert process.wait(30) == (143 if way == "command" else -signal.SIGTERM)
    assert_it_saved(tmp_path)


def test_a_run_needs_no_standard_streams_at_all(tmp_path):
    def close_them():
        os.close(1)
        os.close(2)

    settings = CHATTY | {"stop.steps": 100}
    with start("command", tmp_path, settings, preexec_fn=close_them) as process:
        assert process.wait(60) == 0
    assert_it_saved(tmp_path)


def test_a_terminal_that_hangs_up_has_the_run_save(tmp_path):
    def take_terminal():
        heed_hangups()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    with bad_reader("gone terminal") as (terminal, hang_up):
        options = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        options |= {"start_new_session": True, "preexec_fn": take_terminal}
        with start("command", tmp_path, CHATTY, **options) as process:
            wait_until(lambda: steps(tmp_path))
            hang_up()
            process.send_signal(signal.SIGHUP)  # As a shell passes it on.
            assert process.wait(30) == 129
    assert_it_saved(tmp_path)


@pytest.mark.parametrize(
    ("number", "backend"), [(signal.SIGTERM, "trio"), (signal.SIGHUP, "asyncio")]
)
def test_a_signal_to_a_script_saves_and_then_ends_it(tmp_path, number, backend):
    options = {"backend": backend, "preexec_fn": heed_hangups}
    with start("script", tmp_path, CHECKED | {"every.log": 0.01}, **options) as process:
        wait_until(lambda: steps(tmp_path))
        process.send_signal(number)
        out, _ = process.communicate()
    assert (process.returncode, out) == (-number, "")
    assert_it_saved(tmp_path)


def test_a_scripts_own_handler_is_left_to_it(tmp_path):
    prelude = "signal.signal(signal.SIGTERM, lambda *_: print('mine', flush=True))"
    with start("script", tmp_path, CHECKED | {"every.log": 0.01}, prelude) as process:
        wait_until(lambda: steps(tmp_path))
        process.terminate()
        assert process.stdout.readline() == "mine\n"
        enough = steps(tmp_path) + 500
        wait_until(lambda: steps(tmp_path) > enough)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_time_spent_suspended_does_not_count_and_kills_no_worker(tmp_path, workers):
    settings = CHECKED | {"every.log": 0.01, "stop.seconds": 3, "faults.step_timeout": 2}
    settings |= {"env": "tests.simulators:Slow", "workers": workers}
    with start("command", tmp_path, settings) as process:
        wait_until(lambda: steps(tmp_path))
        job = [main := psutil.Process(process.pid), *main.children(recursive=True)]
        for each in job:
            each.suspend()
        time.sleep(6)
        for each in job:
            each.resume()
        assert process.wait(30) == 0
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["seconds"] < 5
    assert_it_saved(tmp_path)


@pytest.mark.slow
def test_waiting_with_the_gil_held_is_not_taken_for_a_suspension(tmp_path):
    class Gil(Counting):
        def step(self, action):
            ctypes.PyDLL(None).sleep(2)
            return super().step(action)

    own = {"env": Gil, "envs": 1, "workers": 0, "dir": tmp_path, "stop.seconds": 1}
    assert anyio.run(lambda: asyncrl.train(**CHECKED | own)).metrics["seconds"] >= 2


@pytest.mark.slow
def test_a_result_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert "No space left" in call("settings", "faults", status=1, stdout=full)[1]


def test_a_stream_writer_drops_what_a_stalled_reader_leaves_and_says_so(monkeypatch):
    monkeypatch.setattr(stream_writer, "MAX_UNSENT", 1000)
    reading, writing = os.pipe()
    writer = stream_writer.StreamWriter(writing)
    for _ in range(300):
        writer.write(b"x" * 1000)
    data = b""
    while b"dropped]\n" not in data:
        data += os.read(reading, 1 << 16)
    assert data.count(b"x") < 300_000
    writer.drain(patiently=True)
    os.close(reading)
    os.close(writing)


@pytest.mark.slow
@pytest.mark.parametrize(("hard", "status"), [(4096, 0), (256, 2)])
def test_many_workers_raise_the_limit_on_descriptors_or_are_refused(tmp_path, hard, status):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    settings = CHECKED | {"envs": 32, "workers": 32, "learn.max_lag": 0, "stop.iterations": 2}
    _, err = call("train", *flags(settings), "--dir", tmp_path, status=status, preexec_fn=limit)
    assert "ulimit -Hn" in err if status else read_lines(tmp_path / "faults.jsonl") == []


@pytest.mark.slow
def test_off_linux_the_fork_server_loads_no_window_library():
    program = """
import importlib, sys
from asyncrl.config import registry
from asyncrl.runtime import placement
placement.LINUX = False
for env in ("CartPole-v1", "FrozenLake-v1", "LunarLander-v3", "Hopper-v5"):
    for module in placement.modules_to_preload(registry.find_env(env, stored=False).value):
        importlib.import_module(module)
print(sorted({"glfw", "pygame", "cv2", "mujoco"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
