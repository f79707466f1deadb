import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from functools import partial

import anyio
import psutil
import pytest
import sniffio

from asyncrl import UsageError
from asyncrl.actors import Actor, Child, ProcessDied, Supervisor, open_fork_server, platform
from asyncrl.concurrency import open_tasks
from tests.waiting import is_running, until

pytestmark = pytest.mark.anyio


async def test_a_closure_runs_in_another_process_on_our_backend(tmp_path, anyio_backend):
    async def work(actor):
        (tmp_path / "out").write_text(f"{sniffio.current_async_library()} {os.getpid()}")

    async with open_fork_server() as forks:
        await forks.run(work, Actor("a"))
        folder = forks.folder
    backend, pid = (tmp_path / "out").read_text().split()
    assert backend == anyio_backend and int(pid) != os.getpid()
    assert not folder.exists()


async def test_descriptors_stay_open_until_the_fork_server_has_them(monkeypatch):
    """macOS may lose one that is closed on its way. Here, their way is made to take a while."""
    send = socket.send_fds
    monkeypatch.setattr(socket, "send_fds", lambda *what: threading.Timer(0.2, send, what).start())

    async def work(actor):
        actor.progressed()

    async with open_fork_server() as forks:
        await forks.run(work, actor := Actor("a"))
    assert actor.has_progressed


@pytest.mark.parametrize(
    ("end", "reason", "details"),
    [
        (lambda: {}["key"], "raised KeyError", "Traceback"),
        (lambda: os._exit(3), "exited with status 3", ""),
        (lambda: os._exit(0), "exited with status 0", ""),
        (lambda: ctypes.string_at(0), "killed by SIGSEGV", "string_at"),
        (lambda: signal.raise_signal(signal.SIGKILL), "killed by SIGKILL", ""),
    ],
)
async def test_each_way_of_dying_is_told_apart(end, reason, details):
    async def work(actor):
        end()

    async with open_fork_server() as forks:
        with pytest.raises(ProcessDied, match=reason) as death:
            await forks.run(work, Actor("a"))
    assert details in death.value.details


async def test_a_supervisor_restarts_a_process_and_hears_of_its_progress():
    async def work(actor):
        if actor.incarnation < 15:  # More than the budget, which progress restores.
            actor.progressed()
            raise OSError

    exits = []
    async with open_fork_server() as forks, open_tasks() as tasks:
        child = Child("a", partial(forks.run, work), restart="transient")
        tasks.start_soon(Supervisor([child], on_exit=exits.append).run)
        await until(lambda: len(exits) == 16)
        tasks.cancel_scope.cancel()
    assert [exit.delay for exit in exits] == [0] * 15 + [None]


@pytest.mark.parametrize("stuck", [False, True])
async def test_stopping_asks_first_and_leaves_no_descendant(tmp_path, stuck):
    async def work(actor):
        helper = subprocess.Popen(["sleep", "100"], start_new_session=True)
        (tmp_path / "helper").write_text(str(helper.pid))
        actor.started()
        try:
            await anyio.sleep_forever()
        finally:
            (tmp_path / "asked").touch()
            if stuck:
                re.match("(a*)*b", "a" * 100)

    actor = Actor("a")
    async with open_fork_server() as forks:
        async with forks.open_process(work, actor, grace=1.5 if stuck else 30) as process:
            await until(lambda: actor.has_started)
        assert not is_running(process.pid)
        assert not is_running(int((tmp_path / "helper").read_text()))
    assert (tmp_path / "asked").exists()


async def test_a_killed_fork_server_takes_its_children_along_and_is_replaced():
    async def idle(actor):
        actor.started()
        await anyio.sleep_forever()

    async def finish(actor):
        actor.progressed()

    first, second = Actor("a"), Actor("b")
    async with open_fork_server() as forks:
        async with forks.open_process(idle, first) as process:
            await until(lambda: first.has_started)
            psutil.Process(process.pid).parent().kill()
            with pytest.raises(ProcessDied, match="fork server"):
                await process.wait()
        await forks.run(finish, second)
    assert second.has_progressed and not is_running(process.pid)


async def test_work_that_cannot_be_sent_is_explained():
    async with open_fork_server() as forks:
        with pytest.raises(UsageError, match=r"can't send a its work.*lock"):
            await forks.run(partial(print, threading.Lock()), Actor("a"))


@pytest.mark.parametrize("linux", {False, platform.LINUX})
def test_the_portable_ways_agree_with_linux(monkeypatch, linux):
    monkeypatch.setattr(platform, "LINUX", linux)
    assert 1 <= platform.granted_cpus() <= os.cpu_count()
    with platform.scratch_file() as file:
        file.write(b"page")
        assert os.pread(file.fileno(), 9, 0) == b"page" and os.fstat(file.fileno()).st_nlink == 0
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        assert platform.child_pids() == {child.pid}
        child.kill()


@pytest.mark.skipif(not platform.LINUX, reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"job/cpu.max": "200000 100000\n", "job/step/cpu.max": "max 100000\n"}, 2),
        ({"other/cpu.max": "100000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cpus(monkeypatch, tmp_path, files, cpus):
    fake_cgroups(monkeypatch, tmp_path, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert platform.granted_cpus() == cpus


@pytest.mark.parametrize("file", ["job/memory.max", "memory/job/step/memory.limit_in_bytes"])
def test_a_limit_on_a_cgroup_around_ours_bounds_the_free_memory(monkeypatch, tmp_path, file):
    limit = psutil.Process().memory_info().rss + (64 << 20)
    fake_cgroups(monkeypatch, tmp_path, {file: f"{limit}\n", "memory.max": "max\n"})
    assert platform.free_memory() == pytest.approx(64 << 20, abs=16 << 20)


def fake_cgroups(monkeypatch, root, files):
    own = "0::/job/step\n4:cpu,cpuacct:/job/step\n3:memory:/job/step\n"
    for name, text in (files | {"own": own}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(platform, "_CGROUPS", root)
    monkeypatch.setattr(platform, "_OWN_CGROUPS", root / "own")
