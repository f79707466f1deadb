"""Hosts as network namespaces on a bridge. None of them can reach anything else.

Each namespace is held by a process that ends with ours, so nothing is left behind.
Run as a program, this is the delay line between two bridges.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_TUNSETIFF, _TAP = 0x400454CA, 0x1002


def why_not():
    """Return the reason that namespaces can't be made here, if there is one."""
    probe = "ip link add name bridge0 type bridge && ip link add name one type veth peer name two"
    try:
        result = subprocess.run(["unshare", "-n", "sh", "-c", probe], capture_output=True)
    except OSError as error:
        return f"network namespaces need Linux's unshare: {error}"
    return f"can't make network namespaces: {result.stderr.decode()}" if result.returncode else None


class Host:
    """A network namespace, in which processes can be started. They end when `stack` closes."""

    def __init__(self, stack, ip=None):
        self.ip = ip
        self._stack = stack
        self._started = []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; read _"], **pipes)
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self._enter = ["nsenter", "-n", "-t", str(holder.pid)]
        self.configure("link set lo up")

    def configure(self, *commands):
        """Run commands of `ip`."""
        script = "\n".join(commands).encode()
        subprocess.run([*self._enter, "ip", "-batch", "-"], input=script, check=True)

    def python(self, *arguments, env=(), **options):
        """Start Python on this host, and return the process."""
        command = [*self._enter, sys.executable, *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": str(ROOT)} | dict(env)
        process = self._stack.enter_context(subprocess.Popen(command, env=env, **options))
        self._stack.callback(_kill_family, process)
        self._started.append(process)
        return process

    def plug(self, *, pulled=False):
        """Plug the host's cable in, or pull it out."""
        self.configure(f"link set eth0 {'down' if pulled else 'up'}")

    def power_off(self):
        """Kill the host's processes, in such a way that its peers are told nothing."""
        self.plug(pulled=True)
        for process in self._started:
            _kill_family(process)


class Network:
    """Hosts on a bridge. Those that are `far` are a `round_trip` of seconds from the others."""

    def __init__(self, stack, round_trip=0.0):
        self._stack = stack
        self._count = 0
        self._switch = Host(stack)
        self._far = "far" if round_trip else "near"
        for side in {"near", self._far}:
            self._switch.configure(f"link add name {side} type bridge", f"link set {side} up")
        if round_trip:
            self._switch.python(__file__, round_trip / 2, stdout=subprocess.PIPE).stdout.readline()
            self._switch.configure(*(f"link set tap-{s} master {s} up" for s in ("near", "far")))

    def add_lone_host(self):
        """Return a host that has only loopback."""
        return Host(self._stack)

    def add_host(self, *, far=False):
        """Return a new host on the bridge."""
        self._count += 1
        host = Host(self._stack, f"10.77.0.{self._count}")
        port = f"port{self._count}"
        self._switch.configure(
            f"link add name {port} type veth peer name eth0 netns {host.pid}",
            f"link set {port} master {self._far if far else 'near'} up",
        )
        host.configure(f"address add {host.ip}/24 dev eth0", "link set eth0 up")
        return host


@contextmanager
def open_network(round_trip=0.0):
    with ExitStack() as stack:
        yield Network(stack, round_trip)


def _kill_family(process):
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def _delay_frames(delay):
    """Pass frames between two taps, each after `delay` seconds. Not every kernel has netem."""
    taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for tap, name in zip(taps, (b"tap-near", b"tap-far"), strict=True):
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", name, _TAP))
    print(flush=True)
    frames = deque()  # Each is the time that it is due, the tap to write it to, and its bytes.
    while True:
        wait = max(frames[0][0] - time.monotonic(), 0) if frames else None
        for tap in select.select(taps, [], [], wait)[0]:
            other_tap = sum(taps) - tap
            frames.append((time.monotonic() + delay, other_tap, os.read(tap, 1 << 16)))
        while frames and frames[0][0] <= time.monotonic():
            _, target, frame = frames.popleft()
            with suppress(OSError):  # That tap is not up yet.
                os.write(target, frame)


if __name__ == "__main__":
    _delay_frames(float(sys.argv[1]))
