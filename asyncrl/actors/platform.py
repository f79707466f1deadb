"""All that is particular to Linux, each with a way that works on any POSIX system."""

import ctypes
import math
import os
import sys
import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

import psutil

LINUX = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_THREADS = Path("/proc/self/task")
_MAX_ZOMBIES = 32
_BIG_BLOCK = 30 << 20
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_most_cpus = sys.maxsize  # As `confine_to` has said.


def granted_cpus() -> int:
    """Count the CPUs this process may use: its affinity, less if a cgroup's quota says so."""
    if not LINUX:
        return min(os.cpu_count() or 1, _most_cpus)
    cpus = min(len(os.sched_getaffinity(0)), _most_cpus)
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # Not this version's file, or a quota of "max".
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    cpus = min(cpus, math.ceil(quota / period))
    return cpus


def split_cpus(count: int) -> list[frozenset[int]]:
    """Deal this process's CPUs into `count` sets. If there are too few, each set has them all."""
    cpus = sorted(os.sched_getaffinity(0) if LINUX else range(os.cpu_count() or 1))
    if count > len(cpus):
        return [frozenset(cpus)] * count
    bounds = [len(cpus) * number // count for number in range(count + 1)]
    return [frozenset(cpus[start:stop]) for start, stop in pairwise(bounds)]


def confine_to(allowed: frozenset[int] | None, count: int) -> None:
    """Have `granted_cpus` be at most `count`; on Linux, keep all later work on any `allowed`."""
    global _most_cpus
    _most_cpus = count
    if LINUX and allowed:
        os.sched_setaffinity(0, allowed)


def free_memory() -> int:
    """Return the bytes that this process could still use: fewer if a cgroup's limit says so."""
    free, used = int(psutil.virtual_memory().available), psutil.Process().memory_info().rss
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # Not this version's file, or a limit of "max".
                free = min(free, int((group / name).read_text()) - used)
    return free


def _cgroups(controller: str) -> list[Path]:
    """List this process's cgroup and all above it, each of which may set a limit.

    A line of /proc/self/cgroup is `number:controllers:path`, with no controllers in version 2.
    """
    groups = []
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = _CGROUPS / controller if controllers else _CGROUPS
                own = Path(path.lstrip("/"))
                groups += [root / part for part in (own, *own.parents)]
    return groups


def keep_freed_memory() -> None:
    """Have malloc reuse the blocks that each gradient step frees, rather than fault in new ones.

    glibc hands back blocks bigger than any it has yet freed, up to 32 MiB: see mallopt(3).
    """
    bytes(_BIG_BLOCK)


def release_freed_memory() -> None:
    """Have glibc's malloc hand back the free pages amid its heap, which restarts leave behind."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def scratch_file() -> IO[bytes]:
    """Open a file with no name, so that no way of dying leaves it behind; on Linux, in memory."""
    if LINUX:
        return os.fdopen(os.memfd_create("asyncrl"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that daemons can't slip away.

    Elsewhere than on Linux, only process groups and living parents tie descendants to us.
    """
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reap_orphans() -> None:
    """Collect dead children once they pile up, which shows that nobody is waiting for them."""
    if LINUX and len(pids := child_pids()) > _MAX_ZOMBIES:
        with suppress(ChildProcessError):  # Another thread was quicker.
            without_reaping = os.WEXITED | os.WNOHANG | os.WNOWAIT
            dead = [pid for pid in pids if os.waitid(os.P_PID, pid, without_reaping)]
            if len(dead) > _MAX_ZOMBIES:
                for pid in dead:
                    os.waitpid(pid, os.WNOHANG)


def thread_children(thread: int) -> set[int]:
    """Return the children that one thread of ours started. Only Linux can tell."""
    if LINUX:
        with suppress(OSError):
            return set(map(int, (_THREADS / str(thread) / "children").read_text().split()))
    return set()


def child_pids() -> set[int]:
    """Return this process's children. Linux lists them, which is far faster than searching."""
    if LINUX:
        with suppress(OSError):  # A thread has just ended, or the kernel lacks these files.
            lists = [(thread / "children").read_text() for thread in _THREADS.iterdir()]
            return set(map(int, " ".join(lists).split()))
    return {child.pid for child in psutil.Process().children()}
