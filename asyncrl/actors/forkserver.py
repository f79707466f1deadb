"""The fork server's own process: it forks children on request, and lets none outlive the parent.

It has no threads and no event loop, so forking it is safe. A request is one byte, the backend's
number, that carries descriptors: a status socket, which stays here, and the child's own. On the
status socket the server writes the child's pid and, once the child and its family are gone, its
exit code. The parent writes a byte there to have the child killed.

When the request socket ends, the parent has gone, perhaps by `kill -9`. A child stuck in C code
can't notice that, which is why this process does.
"""

import gc
import importlib
import os
import selectors
import shutil
import signal
import socket
import struct
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from asyncrl.actors.child import BACKENDS, run_child
from asyncrl.actors.families import end_children, kill_family, kill_group
from asyncrl.actors.platform import adopt_orphans, child_pids

NUMBER = struct.Struct(">i")
MAX_FILES = 32
_GRACE = 2.0  # Seconds that children of a dead parent get to close what they hold.


def main(descriptor: int, folder: str, preload: list[str]) -> None:
    """Serve requests until the parent goes, then end every child and remove `folder`."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # A scheduler signals every process of a job.
    server = _Server(socket.socket(fileno=descriptor))
    try:
        for module in preload:
            with suppress(Exception):  # A child that needs it will fail, and say why.
                importlib.import_module(module)
        gc.freeze()  # Or each child's collector would write to, and so copy, the shared pages.
        server.serve()
    finally:
        server.end_all()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # The parent may be waiting, and the interpreter has nothing to put away.


class _Server:
    """Forks children on request, reports their exits, and kills what they leave behind."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._children: dict[int, socket.socket] = {}
        self._deaths, self._alarm = socket.socketpair()
        self._selector = selectors.PollSelector()
        self._selector.register(requests, selectors.EVENT_READ)
        self._selector.register(self._deaths, selectors.EVENT_READ)
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        adopt_orphans()

    def serve(self) -> None:
        """Handle requests, kills and deaths until the parent has gone."""
        while True:
            key, _ = self._selector.select()[0]
            if key.fileobj is self._deaths:
                self._deaths.recv(4096)
                self._reap()
            elif key.fileobj is self._requests:
                byte, descriptors, _, _ = socket.recv_fds(self._requests, 1, MAX_FILES)
                if not byte:
                    return
                self._fork(BACKENDS[byte[0]], socket.socket(fileno=descriptors[0]), descriptors[1:])
            else:
                self._selector.unregister(key.fileobj)
                with suppress(OSError):
                    if self._children[key.data].recv(1):
                        kill_family(key.data)

    def end_all(self) -> None:
        """Send every child SIGTERM, and kill those that outlast the grace period."""
        for pid in self._children:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        while self._children and (left := deadline - time.monotonic()) > 0:
            self._deaths.settimeout(left)
            with suppress(TimeoutError):
                self._deaths.recv(4096)
            self._reap()
        for pid in self._children:
            kill_family(pid)
            kill_group(pid)
        self._children.clear()
        self._end_orphans()

    def _fork(self, backend: str, status: socket.socket, descriptors: list[int]) -> None:
        if (pid := os.fork()) == 0:
            status.close()
            self._become_child(backend, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self._children[pid] = status
        self._selector.register(status, selectors.EVENT_READ, pid)
        with suppress(OSError):
            status.sendall(NUMBER.pack(pid))

    def _become_child(self, backend: str, descriptors: list[int]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            for sock in (self._requests, self._deaths, self._alarm, *self._children.values()):
                sock.close()
            adopt_orphans()
            run_child(backend, descriptors)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._children):
            ended, code = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            with self._children.pop(pid) as status:
                kill_group(pid)
                self._end_orphans()
                with suppress(KeyError):
                    self._selector.unregister(status)
                with suppress(OSError):
                    status.sendall(NUMBER.pack(os.waitstatus_to_exitcode(code)))

    def _end_orphans(self) -> None:
        # Living children adopt their own orphans, so any that reach us belonged to a dead one.
        tried: set[int] = set()
        while orphans := child_pids() - self._children.keys() - tried:
            end_children(orphans)
            tried |= orphans
