"""End a process together with everything it started."""

import os
import signal
from contextlib import suppress

import psutil

from asyncrl.actors.platform import child_pids

_PATIENCE = 2.0  # Only a process stuck inside the kernel outlasts SIGKILL by this long.


def kill_group(leader: int) -> None:
    """Kill the process group that `leader` leads or led."""
    with suppress(ProcessLookupError, PermissionError):  # macOS says EPERM of a zombie group.
        os.killpg(leader, signal.SIGKILL)


def kill_family(pid: int) -> list[psutil.Process]:
    """Kill `pid` and its descendants, and return them, parents first."""
    family = []
    with suppress(psutil.Error):
        family = [psutil.Process(pid)]
        family += family[0].children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    return family


def end_children(pids: set[int]) -> None:
    """Kill those of `pids` that are still our children, with their families, and wait for it."""
    if not pids:  # Listing our children is not free.
        return
    for pid in pids & child_pids():
        for process in kill_family(pid):
            with suppress(psutil.Error):
                process.wait(_PATIENCE)


def marked_children(variable: str, value: str) -> set[int]:
    """Return our children, adopted ones too, that were started with `variable` set to `value`."""
    marked = set()
    for pid in child_pids():
        with suppress(psutil.Error):
            if psutil.Process(pid).environ().get(variable) == value:
                marked.add(pid)
    return marked
