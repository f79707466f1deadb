"""Name the files in a run's folder, and tell a file of ours from somebody else's.

A name proves nothing, so each file is known by what it holds.
"""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import safetensors

from asyncrl.config.sources import read_config, write_config
from asyncrl.errors import UsageError
from asyncrl.files import JsonLines
from asyncrl.storage import checkpoints

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
FAULTS = "faults.jsonl"
STATUS = "status.json"
REPORT = "report.safetensors"
ADDRESS = "address"
TOKEN = "token"
CERTIFICATE = "certificate.pem"
ENDPOINT_FILES = (ADDRESS, TOKEN, CERTIFICATE)
"""The files by which guests find a run that listens, and prove that they may join it."""
SIMULATORS = "simulators"
"""The folder of the same files, for simulators."""
LOCK = ".lock"
WORKERS_LOCK = ".workers.lock"
TENSORBOARD = "tensorboard"
TRACKER_RECORDS = {"wandb": "wandb-run.json", "mlflow": "mlflow-run.json"}
"""For each experiment tracker, the file that says which of its runs is this folder's."""
BEST = "best"
PREVIOUS = "previous"
"""With a number added, the subfolder that takes the files of a run that left no checkpoint."""
SUBFOLDERS = (checkpoints.FOLDER, checkpoints.REPLAY, BEST, f"{BEST}/{checkpoints.FOLDER}")


def metric_lines(run: Path) -> JsonLines:
    """Return a reader and writer of the run's `metrics.jsonl`."""
    return JsonLines(run / METRICS, "seconds", "trained_steps")


def fault_lines(run: Path) -> JsonLines:
    """Return a reader and writer of the run's `faults.jsonl`."""
    return JsonLines(run / FAULTS, "time", "who")


def refuse_if_foreign(run: Path) -> None:
    """Raise `UsageError` if a run in this folder would write over, or through, another's file."""
    for name in (*_IS_OURS, LOCK, WORKERS_LOCK, *SUBFOLDERS):
        refuse_link(run / name)
    if checkpoints.numbered(run):
        return
    foreign = foreign_files(run, _IS_OURS)
    # Without the lock beside it, a run's config.yaml is a copy, and so its user's.
    if (run / LOCK).exists() and (run / CONFIG).exists() and CONFIG not in foreign:
        return
    taken = [CONFIG, *ENDPOINT_FILES, *(name for name in SUBFOLDERS if name != BEST)]
    foreign += [name for name in taken if (run / name).exists()]
    if foreign:
        raise UsageError(
            f"{run} is not a run's folder, and a run would overwrite its {foreign[0]}. "
            "Choose another with --dir."
        )


def refuse_link(path: Path) -> None:
    """Raise `UsageError` if `path` is a symbolic link, which a run must not write through."""
    if path.is_symlink():
        raise UsageError(
            f"{path} is a symbolic link, and a run writes nothing outside its folder. Put what it "
            "points to in its place, or link the whole folder."
        )


def is_unedited_config(path: Path) -> bool:
    """Say whether a `config.yaml` is just as we would write its values."""
    with suppress(UsageError):
        return _is_config(path) and write_config(read_config(path).values) == path.read_bytes()
    return False


def foreign_files(run: Path, names: Iterable[str]) -> list[str]:
    """Return those of `names` that are there, and are not known to be ours."""
    foreign = []
    for name in names:
        path = run / name
        if not os.path.lexists(path):
            continue
        is_ours = False
        with suppress(OSError, ValueError, TypeError, safetensors.SafetensorError):
            is_ours = path.is_file() and _IS_OURS[name](path)
        if not is_ours:
            foreign.append(name)
    return foreign


def _is_config(path: Path) -> bool:
    return read_config(path).values.keys() >= {"version", "env", "algo", "keep_checkpoints"}


def _is_status(path: Path) -> bool:
    """Say whether a `status.json` is ours. It isn't synced, so a power cut can leave it empty."""
    data = path.read_bytes()
    return not data.strip(b"\0") or set(json.loads(data)) >= {"format", "pid", "rule"}


def _is_report(path: Path) -> bool:
    with safetensors.safe_open(path, "numpy") as file:
        return set(file.metadata() or ()) == {"format", "env_steps"}


_IS_OURS: dict[str, Callable[[Path], bool]] = {
    CONFIG: _is_config,
    METRICS: lambda path: not metric_lines(path.parent).is_foreign(),
    FAULTS: lambda path: not fault_lines(path.parent).is_foreign(),
    STATUS: _is_status,
    REPORT: _is_report,
}
"""For each file that a run writes, the test of whether a file of that name is one of ours."""
