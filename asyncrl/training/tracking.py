"""The sink that logs a run to an experiment tracker, as one tracker run across its resumes.

The run's folder keeps a record of which tracker run is its own. Text reaches a tracker only
through this file, which hides the secrets in it.
"""

import json
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.config.layers import flatten
from asyncrl.config.sources import read_config
from asyncrl.errors import UsageError
from asyncrl.files import replace_file, unused_name
from asyncrl.safe_text import safe_text
from asyncrl.secret_values import note_secrets, variables_in
from asyncrl.stats.tracker import Histogram, Outcome, RunDescription, Tracker, TrackerRun
from asyncrl.storage.layout import CONFIG, STATUS, TRACKER_RECORDS, refuse_link

log = logging.getLogger("asyncrl")

RECORD_FORMAT = 1
_HIDDEN = "<hidden>"
_SECRET_WORDS = (
    r"passwords?|passwd|secrets?|token|credentials?|authorization"
    r"|(?:api|access|secret|private).?keys?"
)
_NAME_OF_A_SECRET = re.compile(rf"(?:{_SECRET_WORDS})$", re.IGNORECASE)
# In each of these, the first group is kept, and the second is the credential.
_WITHIN_TEXT = (
    re.compile(r"(://)([^/@\s]*:[^\s]+|[^/\s]+)(?=@)"),  # A URL's login.
    re.compile(rf"((?:{_SECRET_WORDS}|[?&][\w-]*key)=)([^&\s]+)", re.IGNORECASE),
)
_SEED_FOLDER = re.compile(r"(seed[-_]?)?\d+")
_SWEEP_FOLDERS = ("trials", "finals")


class TrackerSink:
    """A sink that opens a run in a tracker of this `kind`, and passes it the rows and reports."""

    def __init__(self, kind: type[Tracker], folder: Path) -> None:
        self._folder = folder
        refuse_link(folder / kind.name)  # A tracker may keep files of its own there.
        record = folder / TRACKER_RECORDS[kind.name]
        description = _describe(folder, _earlier_runs(record))
        self._tracker = kind(description)
        others = [run for run in description.earlier if run.id != self._tracker.run.id]
        _write_record(record, [*others, self._tracker.run])

    def write(self, values: Mapping[str, Any]) -> None:
        """Log the finite numbers, the histograms and the arrays of a row or a report."""
        loggable = {safe_text(name): _loggable(value) for name, value in values.items()}
        known = {name: value for name, value in loggable.items() if value is not None}
        self._tracker.log(known, values["env_steps"])

    def close(self) -> None:
        self._tracker.finish(_read_outcome(self._folder))


def name_run(folder: Path) -> tuple[str, str | None]:
    """Return a run's name, and that of its group of seeds if it has one.

    The name is as much of the path as tells it from others: `a`, `a/seed-0` or `a/trials/3/seed-0`.
    """
    parts = folder.absolute().parts[1:]
    is_seed = len(parts) > 1 and _SEED_FOLDER.fullmatch(folder.name) is not None
    length = 2 if is_seed else 1
    if len(parts) > length and parts[-length - 1] in _SWEEP_FOLDERS:
        length += 2
    name = safe_text("/".join(parts[-length:]))
    return name, name.rpartition("/")[0] if is_seed else None


def _describe(folder: Path, earlier: tuple[TrackerRun, ...]) -> RunDescription:
    config = read_config(folder / CONFIG).nested()
    note_secrets(config)
    name, group = name_run(folder)
    settings = dict(flatten(_without_secrets(config)))
    return RunDescription(folder=folder, name=name, group=group, settings=settings, earlier=earlier)


def _without_secrets(value: Any, *, is_secret: bool = False) -> Any:
    """Return settings with their secrets hidden. `is_secret` says that a name above marks one.

    `${env:NAME}` is stored as it is, and so gives nothing away. But a tracker is seen by more
    people than a folder, so what looks like a credential that was written out is hidden too.
    """
    if isinstance(value, Mapping):
        return {
            safe_text(str(key)): _without_secrets(
                own, is_secret=is_secret or bool(_NAME_OF_A_SECRET.search(str(key)))
            )
            for key, own in value.items()
        }
    if isinstance(value, list | tuple):
        return [_without_secrets(item, is_secret=is_secret) for item in value]
    if is_secret and not isinstance(value, bool | None):
        return safe_text(_hidden(str(value)))
    if not isinstance(value, str):
        return value
    for pattern in _WITHIN_TEXT:
        value = pattern.sub(lambda found: found[1] + _hidden(found[2]), value)
    return safe_text(value)


def _hidden(credential: str) -> str:
    return credential if variables_in(credential) else _HIDDEN


def _loggable(value: Any) -> float | Histogram | None:
    """Return a metric as a finite number or a histogram, or None if it has nothing to show."""
    if isinstance(value, Mapping):
        values = np.asarray(value["values"], np.float64)
        counts = np.asarray(value["counts"], np.float64)
        return Histogram(values, counts) if counts.sum() else None
    if isinstance(value, np.ndarray):
        finite = value[np.isfinite(value)].astype(np.float64)
        return Histogram(finite, np.ones_like(finite)) if len(finite) else None
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    return None


def _read_outcome(folder: Path) -> Outcome:
    """Say how the invocation ended. The driver writes its last status before it closes a sink."""
    reason = None
    with suppress(OSError, ValueError):
        reason = json.loads((folder / STATUS).read_bytes()).get("reason")
    if reason == "failed":
        return "failed"
    return "interrupted" if reason in (None, "interrupted", "time_limit") else "finished"


def _earlier_runs(record: Path) -> tuple[TrackerRun, ...]:
    """Return the tracker runs that this folder has logged to.

    A folder that was moved keeps them. A copy doesn't, since its original may go on too.
    """
    if not record.exists():
        return ()
    try:
        written_in, runs = _read_record(record)
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError):
        aside = record.rename(unused_name(record))
        log.warning("%s is not one that asyncrl wrote, and is now %s", record.name, aside.name)
        return ()
    original = written_in / record.name
    with suppress(OSError, ValueError, TypeError, KeyError):  # Then the original is gone.
        is_elsewhere = original.is_file() and not written_in.samefile(record.parent)
        if is_elsewhere and set(runs) & set(_read_record(original)[1]):
            log.info("this is a copy of %s, so it gets a tracker run of its own", written_in)
            return ()
    return runs


def _read_record(record: Path) -> tuple[Path, tuple[TrackerRun, ...]]:
    """Return the folder in which a record was written, and its tracker runs."""
    values = json.loads(record.read_bytes())
    if values["format"] > RECORD_FORMAT:
        raise UsageError(
            f"{record} is of a newer format than this asyncrl knows. Upgrade asyncrl, or remove "
            "the file to begin a new tracker run."
        )
    runs = tuple(TrackerRun(run["id"], run["project"]) for run in values["runs"])
    if not all(re.fullmatch(r"[\w-]+", run.id) for run in runs):  # An id becomes part of paths.
        raise ValueError("an id is not a word")
    return Path(values["folder"]), runs


def _write_record(record: Path, runs: list[TrackerRun]) -> None:
    values = {
        "format": RECORD_FORMAT,
        "folder": str(record.parent.resolve()),
        "runs": [run._asdict() for run in runs],
    }
    try:
        replace_file(record, json.dumps(values).encode() + b"\n")
    except OSError as error:
        log.warning(
            "can't write %s: %s. A resume will begin a new tracker run.", record, error.strerror
        )
