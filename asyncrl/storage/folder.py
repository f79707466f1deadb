"""Lock a run's folder, and write its settings, metrics, faults, status and report.

`layout.py` names those files, and `checkpoints.py` writes the checkpoints.
"""

import fcntl
import json
import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import safetensors.numpy

from asyncrl.actors.descriptors import keep_from_forks
from asyncrl.config.layers import Layer
from asyncrl.config.sources import read_config, write_config
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.files import create_file, open_to_append, remove_drafts, replace_file, unused_name
from asyncrl.locks import Locked, hold_lock, is_locked, try_flock
from asyncrl.replay import archive
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import Row
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import (
    BEST,
    CONFIG,
    ENDPOINT_FILES,
    FAULTS,
    LOCK,
    METRICS,
    PREVIOUS,
    REPORT,
    STATUS,
    SUBFOLDERS,
    TENSORBOARD,
    TRACKER_RECORDS,
    WORKERS_LOCK,
    fault_lines,
    foreign_files,
    is_unedited_config,
    metric_lines,
    refuse_if_foreign,
)

log = logging.getLogger("asyncrl")

STATUS_FORMAT = 1
REPORT_FORMAT = 1
# In seconds. A killed run's fork server takes a little over two to end its workers.
_OLD_WORKERS_TIMEOUT = 5.0


class Folder:
    """A run's folder, which `open_folder` has locked, and the writer of the files in it.

    Once the run is under way, a failure to write one of them is only warned of.
    """

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.path = path
        self._metrics = metric_lines(path)
        self._faults = fault_lines(path)
        files.callback(self._metrics.close)
        files.callback(self._faults.close)
        self._workers_lock = files.enter_context(open_to_append(path / WORKERS_LOCK))
        keep_from_forks(self._workers_lock)
        self._failing: set[str] = set()  # The files whose last write failed, and was warned of.
        self._moves: list[tuple[Path, Path]] = []  # From where and to where files were set aside.
        self._found_status: bytes | None = None

    async def outlast_old_workers(self) -> int:
        """Wait for the simulators of a run that was just killed here to free their ports.

        Return the descriptor whose lock our own fork server is to hold, so that the next run here
        can wait for ours in the same way.
        """
        with anyio.move_on_after(_OLD_WORKERS_TIMEOUT):
            while try_flock(self._workers_lock, fcntl.LOCK_EX) is False:
                # We poll because a blocking `flock` can't be cancelled.
                await anyio.sleep(_OLD_WORKERS_TIMEOUT / 100)
        return self._workers_lock.fileno()

    def has_history(self) -> bool:
        """Say whether a run has trained here, whether or not it left a checkpoint."""
        return any(self._metrics.rows()) or bool(checkpoints.numbered(self.path / BEST))

    def last_row(self) -> Row:
        """Return the last row of metrics, or an empty one."""
        last = deque(self._metrics.rows(), maxlen=1)
        return last[0] if last else {}

    def set_aside_unsaved_run(self) -> None:
        """Move what a run with no checkpoint left into a subfolder, so that a new one can begin."""
        replay = archive.own_files(self.path / checkpoints.REPLAY)
        if not (self.has_history() or replay):
            return
        aside = unused_name(self.path / PREVIOUS)
        log.warning(
            "%s holds a run that has no checkpoint to go on from. Its files are now in %s, and "
            "this run begins anew.",
            self.path,
            aside.name,
        )
        is_linked = (self.path / TENSORBOARD).is_symlink()
        events = () if is_linked else self.path.glob(f"{TENSORBOARD}/events.out.tfevents.*")
        # The settings are moved last, since they mark the folder as a run's.
        names = *TRACKER_RECORDS.values(), REPORT, STATUS, FAULTS, METRICS, CONFIG
        files = [self.path / name for name in names]
        paths = [*checkpoints.numbered(self.path / BEST), *replay, *events, *files]
        try:
            for path in filter(Path.exists, paths):
                moved = aside / path.relative_to(self.path)
                moved.parent.mkdir(parents=True, exist_ok=True)
                self._moves.append((path, path.rename(moved)))
        except OSError as error:
            raise UsageError(f"can't move them: {error}. Choose another --dir.") from None

    def put_back_unsaved_run(self) -> None:
        """Undo `set_aside_unsaved_run`, for an invocation that is refused before it has begun."""
        with suppress(OSError):  # Then the rest stays where the warning said.
            for path, moved in reversed(self._moves):
                path.parent.mkdir(parents=True, exist_ok=True)
                moved.replace(path)
                with suppress(OSError):
                    os.removedirs(moved.parent)  # As far up as they are empty.
        if self._moves:
            log.warning("the run that was in %s is back in its place", self.path)

    def begin(self) -> None:
        """Make the folder ready to be written to.

        Another's file in the place of the status or the report is renamed, unfinished drafts are
        removed, and the logs are opened.
        """
        for name in foreign_files(self.path, (STATUS, REPORT)):
            aside = unused_name(self.path / name)
            log.warning("%s is not one that asyncrl wrote, and is now %s", name, aside.name)
            (self.path / name).rename(aside)
        for name in (".", *SUBFOLDERS):
            remove_drafts(self.path / name)
        with suppress(FileNotFoundError):
            self._found_status = (self.path / STATUS).read_bytes()
        for name, lines in ((METRICS, self._metrics), (FAULTS, self._faults)):
            with self._warning_of_errors(name):
                lines.open()

    def read_config(self) -> Layer | None:
        """Return the settings in the folder's `config.yaml`, if it has one."""
        return read_config(self.path / CONFIG) if (self.path / CONFIG).exists() else None

    def write_config(self, settings: Mapping[str, Any]) -> None:
        """Write `config.yaml`.

        If the old one holds more than its values, such as a user's comments, a copy is kept.
        """
        with self._warning_of_errors(CONFIG):
            if (self.path / CONFIG).exists() and not is_unedited_config(self.path / CONFIG):
                kept = unused_name(self.path / CONFIG)
                create_file(kept, (self.path / CONFIG).read_bytes())
                log.warning("%s was edited by hand, and that form is kept as %s", CONFIG, kept.name)
            replace_file(self.path / CONFIG, write_config(settings))

    def drop_rows_after(self, totals: Mapping[str, float]) -> None:
        """Drop the rows of metrics that were logged after a checkpoint with these `totals`.

        The clock alone won't do: a row may follow a checkpoint within one of its ticks.
        """
        with self._warning_of_errors(METRICS):
            self._metrics.drop_from(
                lambda row: any((row.get(key) or 0) > totals[key] for key in totals)
            )

    def add_row(self, row: Row) -> None:
        """Append a row to `metrics.jsonl`."""
        with self._warning_of_errors(METRICS):
            self._metrics.append(row)

    def add_fault(self, fault: Fault, seconds: float, count: int) -> None:
        """Append a line to `faults.jsonl`, which stands for `count` faults of its kind."""
        when = {"time": round(time.time(), 3), "seconds": seconds}
        with self._warning_of_errors(FAULTS):
            self._faults.append({**when, **vars(fault), "count": count})

    def write_status(self, status: Mapping[str, Any]) -> None:
        """Replace `status.json`, which `asyncrl status` reads."""
        # With `indent`, each call would leave cycles of garbage, which pin the heap for long.
        text = json.dumps({"format": STATUS_FORMAT, **status})
        with self._warning_of_errors(STATUS):
            replace_file(self.path / STATUS, text.encode() + b"\n", durably=False)

    def write_report(self, arrays: Mapping[str, Array], env_steps: int) -> None:
        """Replace `report.safetensors` with the arrays of the agent's newest report."""
        metadata = {"format": str(REPORT_FORMAT), "env_steps": str(env_steps)}
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        data = safetensors.numpy.save(contiguous, metadata)
        with self._warning_of_errors(REPORT):
            replace_file(self.path / REPORT, data, durably=False)

    def restore_status(self) -> None:
        """Put back the status that was found, for an invocation that came to nothing."""
        if self._found_status is not None:
            with self._warning_of_errors(STATUS):
                replace_file(self.path / STATUS, self._found_status, durably=False)

    @contextmanager
    def _warning_of_errors(self, name: str) -> Iterator[None]:
        """Turn a failure to write the file `name` into a warning, once until a write succeeds."""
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
    """Lock `path` for a run, or without one a new folder under `runs/` that is named for `label`.

    A folder that is in use, or holds another tool's files, is refused. If no run comes of the
    block, things are left as they were found.
    """
    with ExitStack() as files:
        try:
            path, made = _make(path, label)
            files.callback(_remove_if_empty, made)
            if not is_live(path):  # Its files may be half made, and it is refused anyway.
                refuse_if_foreign(path)
            names = CONFIG, METRICS, FAULTS, STATUS, *ENDPOINT_FILES, WORKERS_LOCK, LOCK
            new = [path / name for name in names if not os.path.lexists(path / name)]
            lock = files.enter_context(hold_lock(path / LOCK))
            keep_from_forks(lock)
            with suppress(PermissionError):
                os.utime(lock.fileno())  # A status older than this is an earlier invocation's.
            folder = Folder(path, files)
        except Locked:
            raise UsageError(
                f"{path} is in use by another run. Stop that one, or choose another --dir."
            ) from None
        except OSError as error:
            raise UsageError(
                f"can't use {path or 'runs'} as the run's folder: {error.strerror}. "
                "Choose another with --dir."
            ) from None
        was_refused = False
        try:
            yield folder
        except UsageError:
            was_refused = True
            raise
        finally:
            has_saved = checkpoints.numbered(path) or checkpoints.numbered(path / BEST)
            has_work = has_saved or folder.last_row().get("env_steps")
            if (was_refused or not (path / CONFIG).exists()) and not has_work:
                for file in new:
                    with suppress(OSError):
                        file.unlink()


def is_live(path: Path) -> bool:
    """Say whether a run is using the folder now."""
    return is_locked(path / LOCK)


def _make(path: Path | None, label: str) -> tuple[Path, list[Path]]:
    """Make the run's folder. Return it, and the folders that are new, innermost first."""
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", label)[-60:].strip("-.")
    stem += time.strftime("-%Y%m%d-%H%M%S")
    for attempt in count(1):
        name = stem if attempt == 1 else f"{stem}-{attempt}"
        chosen = (path or Path("runs", name)).expanduser().absolute()
        made = [folder for folder in (chosen, *chosen.parents) if not os.path.lexists(folder)]
        try:
            chosen.mkdir(parents=True, exist_ok=path is not None)
            break
        except FileExistsError:
            if path is not None or not chosen.is_dir():
                raise
    return chosen, made


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
