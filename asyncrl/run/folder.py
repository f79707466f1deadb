"""A run's folder: who may use it, and the files in it. Checkpoints have their own module."""

import fcntl
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import safetensors.numpy

from asyncrl.actors.descriptors import keep_from_forks
from asyncrl.cluster.door import DOOR_FILES
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.files import JsonLines, replace_file
from asyncrl.run import checkpoints
from asyncrl.run.config import read_config, write_config
from asyncrl.run.layers import Layer
from asyncrl.stats.faults import Fault
from asyncrl.stats.ledger import Row

log = logging.getLogger("asyncrl")

CONFIG, METRICS, FAULTS, STATUS, LOCK = FILES = (
    "config.yaml",
    "metrics.jsonl",
    "faults.jsonl",
    "status.json",
    ".lock",
)
REPORT = "report.safetensors"
STATUS_FORMAT = REPORT_FORMAT = 1
_PATIENCE = 5.0  # A killed run's fork server takes a little over two seconds to end its workers.


class Folder:
    """A locked folder. Once the run is under way, a failure to write its logs is only warned of."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.path = path
        self._metrics, self._faults = JsonLines(path / METRICS), JsonLines(path / FAULTS)
        for lines in (self._metrics, self._faults):
            keep_from_forks(files.enter_context(lines.file))
        # This lock tells `is_live` that we are here. Probing the other might turn a new run away.
        fcntl.flock(self._metrics.file, fcntl.LOCK_EX)
        self._faults.cut_at(lambda row: False)
        self._failing: set[str] = set()
        self._found_status = (path / STATUS).read_bytes() if (path / STATUS).exists() else None

    async def outlast_old_workers(self) -> int:
        """Wait for the simulators of a run that was just killed here to free their ports.

        Return the descriptor whose lock our own fork server is to hold, for our successor.
        """
        with anyio.move_on_after(_PATIENCE):
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(self._faults.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await anyio.sleep(_PATIENCE / 100)  # A blocking `flock` can't be cancelled.
        return self._faults.file.fileno()

    def read_config(self) -> Layer | None:
        return read_config(self.path / CONFIG) if (self.path / CONFIG).exists() else None

    def write_config(self, settings: Mapping[str, Any]) -> None:
        with self._warning_of_errors(CONFIG):
            replace_file(self.path / CONFIG, write_config(settings))

    def drop_rows_after(self, totals: Mapping[str, float]) -> None:
        """The clock alone won't do: a row may follow a checkpoint within one of its ticks."""
        self._metrics.cut_at(lambda row: any(row.get(key, 0) > totals[key] for key in totals))

    def add_row(self, row: Row) -> None:
        with self._warning_of_errors(METRICS):
            self._metrics.append(row)

    def add_fault(self, fault: Fault, seconds: float) -> None:
        with self._warning_of_errors(FAULTS):
            self._faults.append({"time": round(time.time(), 3), "seconds": seconds, **vars(fault)})

    def write_status(self, status: Mapping[str, Any]) -> None:
        # With `indent`, each call would leave cycles of garbage, which pin the heap for long.
        text = json.dumps({"format": STATUS_FORMAT, **status})
        with self._warning_of_errors(STATUS):
            replace_file(self.path / STATUS, text.encode() + b"\n", durably=False)

    def write_report(self, arrays: Mapping[str, Array], env_steps: int) -> None:
        about = {"format": str(REPORT_FORMAT), "env_steps": str(env_steps)}
        data = safetensors.numpy.save(
            {k: np.asarray(a, order="C") for k, a in arrays.items()}, about
        )
        with self._warning_of_errors(REPORT):
            replace_file(self.path / REPORT, data, durably=False)

    def restore_status(self) -> None:
        """Put back the status that was found, for an invocation that came to nothing."""
        if self._found_status is not None:
            with self._warning_of_errors(STATUS):
                replace_file(self.path / STATUS, self._found_status, durably=False)

    @contextmanager
    def _warning_of_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if name not in self._failing:
                log.warning(
                    "can't write %s: %s. The run goes on.", self.path / name, error.strerror
                )
            self._failing.add(name)
        else:
            self._failing.discard(name)


@contextmanager
def open_folder(path: Path | None, label: str) -> Iterator[Folder]:
    """Lock `path`, or a new folder under `runs/`. If no run comes of it, leave things as found."""
    with ExitStack() as files:
        try:
            path, made = _make(path, label)
            _refuse_if_foreign(path)
            _lock(path, files)
            is_new = not ((path / CONFIG).exists() or checkpoints.numbered(path))
            folder = Folder(path, files)
        except OSError as error:
            raise UsageError(
                f"can't use {path or 'runs'} as the run's folder: {error.strerror}. "
                "Choose another with --dir."
            ) from None
        misused = False
        try:
            yield folder
        except UsageError:
            misused = True
            raise
        finally:
            if (
                is_new
                and (misused or not (path / CONFIG).exists())
                and not checkpoints.numbered(path)
            ):
                with suppress(OSError):
                    for name in (*FILES, *DOOR_FILES):
                        (path / name).unlink(missing_ok=True)
                    for parent in made:
                        parent.rmdir()


def is_live(path: Path) -> bool:
    """Say whether a run is using the folder now."""
    try:
        with (path / METRICS).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _make(path: Path | None, label: str) -> tuple[Path, list[Path]]:
    """Return the folder, and the folders that were made for it, innermost first."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", label)[-60:].strip("-.")
    stem += time.strftime("-%Y%m%d-%H%M%S")
    for attempt in count(1):
        chosen = (
            (path or Path("runs", stem + f"-{attempt}" * (attempt > 1))).expanduser().absolute()
        )
        made = [folder for folder in (chosen, *chosen.parents) if not os.path.lexists(folder)]
        try:
            chosen.mkdir(parents=True, exist_ok=path is not None)
            break
        except FileExistsError:
            if path is not None or not chosen.is_dir():
                raise
    return chosen, made


def _refuse_if_foreign(path: Path) -> None:
    ours = (path / LOCK).exists() or any(
        (c / "run.msgpack").exists() for c in checkpoints.numbered(path)
    )
    for name in (
        *FILES,
        *DOOR_FILES,
        REPORT,
        "checkpoints",
        checkpoints.REPLAY,
        "best/checkpoints",
    ):
        if not ours and (path / name).exists():
            raise UsageError(
                f"{path} is not a run's folder, and a run would overwrite its {name}. "
                "Choose another with --dir."
            )


def _lock(path: Path, files: ExitStack) -> None:
    keep_from_forks(lock := files.enter_context((path / LOCK).open("ab")))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.utime(lock.fileno())  # A status older than this is an earlier invocation's.
    except BlockingIOError:
        raise UsageError(
            f"{path} is in use by another run. Stop that one, or choose another --dir."
        ) from None
