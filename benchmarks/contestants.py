"""Install each library in a virtual environment of its own, and run one workload on it."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from peers.workloads import SOLVE
from processes import footprint

DRIVERS, VENVS = Path(__file__).with_name("peers"), Path(__file__).parents[1] / ".peers"
OURS = "asyncrl"
_RAY_OFF = "USAGE_STATS_ENABLED", "ENABLE_WINDOWS_OR_OSX_CLUSTER", "ENABLE_AUTO_CONNECT"
# Ray looks for cloud metadata, so a peer gets a network of loopback alone.
_ALONE = (
    "unshare",
    "-n" if os.geteuid() == 0 else "-rn",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
)


@dataclass(frozen=True)
class Measure:
    value: float
    """A rate, or the seconds to solve."""
    mebibytes: float
    """The most that all its processes were seen to hold."""


def install(peer: str) -> None:
    """It gets the torch that asyncrl has."""
    venv, requirements = VENVS / peer, DRIVERS / f"{peer}.txt"
    if (done := venv / "installed").exists() and done.read_text() == requirements.read_text():
        return
    subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
    torch = f"torch=={version('torch').partition('+')[0]}"
    pip = venv / "bin/pip", "install", "--quiet"
    subprocess.run([*pip, torch, "-r", requirements], check=True)
    done.write_text(requirements.read_text())


def measure(
    library: str, workload: str, seed: int, setting: dict, *, own_venv: bool = True
) -> Measure:
    """Without `own_venv`, a peer must be installed beside asyncrl."""
    python = [sys.executable]
    if own_venv and library != OURS:
        python = [*_ALONE, "-", VENVS / library / "bin/python"]
    with TemporaryDirectory() as name:
        home = Path(name)
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = os.environ | {"HOME": name} | {f"RAY_{switch}": "0" for switch in _RAY_OFF}
        env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # So that starts are warm.
        env["PYTHONPATH"] = os.pathsep.join([str(DRIVERS), env.get("PYTHONPATH", name)])
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        arguments = workload, str(seed), json.dumps(setting), home / "result"
        command = [*python, DRIVERS / f"drive_{library}.py", *arguments]
        began, memory = time.time(), 0.0
        with (
            (home / "log").open("w") as log,
            subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log) as process,
        ):
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                memory = max(memory, footprint(process.pid).mebibytes)
        if not (home / "result").exists():
            raise RuntimeError(f"{library} failed at {workload}:\n{(home / 'log').read_text()}")
        return Measure(float((home / "result").read_text()) - began * (workload == SOLVE), memory)
