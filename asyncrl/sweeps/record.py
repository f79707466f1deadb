"""The record of a sweep: its trials and their scores, kept in `sweep.json` for resuming."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from asyncrl.actors.descriptors import keep_from_forks
from asyncrl.config.layers import differences
from asyncrl.data.seeds import seed_or_random
from asyncrl.errors import RunFailed, UsageError
from asyncrl.files import remove_drafts, replace_file, unused_name
from asyncrl.locks import Locked, hold_lock
from asyncrl.storage.layout import PREVIOUS

FORMAT = 1
RECORD = "sweep.json"
TRIALS = "trials"
_LOCK = ".sweep.lock"


class Trial(BaseModel):
    """One set of values for the searched settings, and how its runs have scored."""

    number: int
    draws: dict[str, float]
    """For each setting, a number from its range, or the index of a choice."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    curves: list[list[float]] = []
    """For each seed so far, the score at each milestone that its run has passed."""
    finished_runs: int = 0
    error: str | None = None

    @property
    def score(self) -> float:
        """The mean over its seeds of the last score."""
        return fmean(curve[-1] for curve in self.curves if curve)

    @property
    def area(self) -> float:
        """The mean of all its scores, which is higher for a trial that learns sooner."""
        return fmean(score for curve in self.curves for score in curve)

    def score_at(self, run: int, milestone: int) -> float | None:
        """Return the mean at one milestone of its runs up to `run`, if that has come so far."""
        if run >= len(self.curves) or milestone >= len(self.curves[run]):
            return None
        return fmean(curve[milestone] for curve in self.curves[: run + 1])


class Record(BaseModel):
    """The contents of `sweep.json`."""

    format: int = FORMAT
    seed: int
    settings: dict[str, Any]
    """Those that can't change when the sweep is resumed."""
    trials: list[Trial] = []

    def save(self, folder: Path) -> None:
        try:
            replace_file(folder / RECORD, json.dumps(self.model_dump()).encode())
        except OSError as error:
            raise RunFailed(f"can't write {folder / RECORD}: {error.strerror}.") from None


@contextmanager
def open_record(folder: Path, settings: dict[str, Any], seed: int | None) -> Iterator[Record]:
    """Lock a sweep's folder, and yield its record: the one that is there, or else a new one."""
    settings = json.loads(json.dumps(settings))  # As it would be read back.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = [path for path in folder.iterdir() if not path.name.startswith(".")]
        if others and not (folder / RECORD).exists():
            raise UsageError(
                f"{folder} is not a sweep's folder, and holds {others[0].name}. Choose another "
                "with --dir."
            )
    except OSError as error:
        raise UsageError(f"can't use {folder}: {error.strerror}. Choose another --dir.") from None
    try:
        with hold_lock(folder / _LOCK) as lock:
            keep_from_forks(lock)
            remove_drafts(folder)
            record = _read(folder) if others else None
            if record and any(trial.finished_runs for trial in record.trials):
                _refuse_changes(folder, record, settings, seed)
            elif record is None or not _is_same(record, settings, seed):
                record = _begin_anew(folder, settings, seed)
            yield record
    except Locked:
        raise UsageError(
            f"{folder} is in use by another sweep. Stop that one, or choose another --dir."
        ) from None


def _read(folder: Path) -> Record:
    file = folder / RECORD
    try:
        values = json.loads(file.read_bytes())
        is_newer = values["format"] > FORMAT
        record = None if is_newer else Record.model_validate(values)
    except (OSError, ValueError, LookupError, TypeError, ValidationError):
        raise UsageError(f"{file} is not a sweep's record. Choose another --dir.") from None
    if record is None:
        raise UsageError(f"{file} was written by a newer asyncrl. Upgrade asyncrl.")
    return record


def _changes(
    record: Record, settings: dict[str, Any], seed: int | None
) -> list[tuple[str, Any, Any]]:
    now = settings | {"seed": record.seed if seed is None else seed}
    return list(differences(record.settings | {"seed": record.seed}, now))


def _is_same(record: Record, settings: dict[str, Any], seed: int | None) -> bool:
    return not _changes(record, settings, seed)


def _refuse_changes(
    folder: Path, record: Record, settings: dict[str, Any], seed: int | None
) -> None:
    for name, before, after in _changes(record, settings, seed)[:1]:
        raise UsageError(
            f"{folder} holds a sweep with {name}={before}, so it can't go on with {name}={after}. "
            "Put that back, or choose another --dir."
        )


def _begin_anew(folder: Path, settings: dict[str, Any], seed: int | None) -> Record:
    """Begin a record. The runs of an earlier one, of which none was finished, are moved aside."""
    if (folder / TRIALS).exists():
        (folder / TRIALS).rename(unused_name(folder / PREVIOUS))
    record = Record(seed=seed_or_random(seed), settings=settings)
    record.save(folder)
    return record
