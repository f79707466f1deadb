"""Run the command in a fork of an interpreter that has already imported what it needs.

That saves each call seconds. Run as a program, this is that interpreter. It is no child of the
tests, which check that they leave none; it ends when they close its socket.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from functools import cache
from tempfile import TemporaryFile


def run(arguments, cwd, env):
    """`arguments` begin with `asyncrl` or a script. Return the status, output and errors."""
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as replies, TemporaryFile() as out, TemporaryFile() as err:
        with theirs:
            socket.send_fds(_server(), [b"!"], [file.fileno() for file in (theirs, out, err)])
        ours.sendall(f"{json.dumps([arguments, str(cwd), env])}\n".encode())
        pid = int(replies.readline())
        try:
            status = int(replies.readline())
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        out.seek(0), err.seek(0)
        return status, *(file.read().decode(errors="replace") for file in (out, err))


@cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.run([sys.executable, "-P", __file__], stdin=theirs, check=True)
    return ours


def _serve():
    """Return only in the process that is to be the command."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(requests, 1, 3)[1]:
        reply, out, err = files
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if pid := os.fork():
                os.write(reply, b"%d\n" % pid)
                os.write(reply, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os._exit(0)
            for number, file in enumerate((os.open(os.devnull, os.O_RDONLY), out, err)):
                os.dup2(file, number)
            with os.fdopen(reply) as request:
                return json.loads(request.readline())
        for file in (reply, out, err):
            os.close(file)
    os._exit(0)


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    import asyncrl.algorithms.ppo
    import asyncrl.cli.commands  # noqa: F401

    gc.freeze()
    sys.argv[:], folder, variables = _serve()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = folder, variables["PYTHONPATH"]
    if sys.argv[0] == "asyncrl":
        runpy.run_module("asyncrl", run_name="__main__")
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
