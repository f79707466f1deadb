"""Write, read, copy and prune a run's checkpoints. See docs/formats.md.

A checkpoint is a numbered folder of files, with a manifest that holds their format and checksums.
It appears whole or not at all, and nothing in it is pickled.
"""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.files import create_file, open_draft, replace_file, sync_folder
from asyncrl.replay import archive
from asyncrl.roles.messages import Snapshot
from asyncrl.safe_text import safe_text
from asyncrl.stats.metrics import Row
from asyncrl.storage import migrations
from asyncrl.wire import decode, encode

log = logging.getLogger("asyncrl")

FORMAT = 2
FOLDER = "checkpoints"
REPLAY = "replay"
"""The folder of replay's rows, which a run's checkpoints share."""
_MANIFEST = "manifest.json"
_WEIGHTS = "weights.safetensors"
_LEARNER_STATE = "learner.msgpack"
_RUN_STATE = "run.msgpack"
_REPLAY_STATE = "replay.msgpack"
_REQUIRED_FILES = (_WEIGHTS, _LEARNER_STATE, _RUN_STATE)
_PACKAGES = ("asyncrl", "gymnasium", "numpy", "torch")


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to resume a run, or to rebuild its policy."""

    settings: dict[str, Any]
    policy: str
    """The name of the policy's class."""
    spaces: Spaces
    snapshot: Snapshot
    metrics: dict[str, Any]
    assigned: dict[str, dict[int, Any]] = field(default_factory=dict)
    """The envs' attributes that were set, by name and by index."""
    replay: dict[str, Any] | None = None
    """The experience source's state. It lists the files that hold the rows, but has no rows."""
    wrapper_statistics: dict[str, Any] = field(default_factory=dict)
    """The statistics of wrappers such as `NormalizeObservation`, pooled over the envs."""
    env_changes: int = 0
    """How often the run was resumed with another `env_config`. Returns compare only within one."""
    opponents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The records of the other runs that it plays against. See `storage/opponents.py`."""


class Damaged(UsageError):
    """A checkpoint's files are not what was written. `problem` says how, without the remedy."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Use an older one.")
        self.problem = safe_text(problem)

    def __reduce__(self) -> tuple[type["Damaged"], tuple[str]]:
        return type(self), (self.problem,)  # Or else a copy would have the remedy twice.


def save(run: Path, checkpoint: Checkpoint, metrics: Row) -> Path:
    """Add a checkpoint to the run's folder, and return its path.

    It appears whole, or not at all. The row `metrics` goes in its manifest, for `metrics_of`.
    """
    # safetensors would scramble an array that is not C-contiguous.
    weights = {name: np.asarray(a, order="C") for name, a in checkpoint.snapshot.weights.items()}
    run_state = {
        "settings": checkpoint.settings,
        "policy": checkpoint.policy,
        "spaces": checkpoint.spaces.describe(),
        "ledger": checkpoint.metrics,
        "assigned": checkpoint.assigned,
        "wrapper_statistics": checkpoint.wrapper_statistics,
        "opponents": checkpoint.opponents,
    }
    files = {
        _WEIGHTS: safetensors.numpy.save(weights),
        _LEARNER_STATE: encode(checkpoint.snapshot.state),
        _RUN_STATE: encode(run_state),
    }
    replay_files = []
    if checkpoint.replay:
        files[_REPLAY_STATE] = encode(checkpoint.replay)
        for buffer in checkpoint.replay.get("buffers", {}).values():
            replay_files += [file["number"] for file in buffer["files"]]
    manifest = {
        "format": FORMAT,
        "packages": {package: version(package) for package in _PACKAGES},
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        "metrics": metrics,
        "env_changes": checkpoint.env_changes,
        "replay_files": replay_files,
    }
    files[_MANIFEST] = json.dumps(manifest, indent=2).encode() + b"\n"
    return _add(run, files)


def _add(run: Path, files: dict[str, bytes]) -> Path:
    """Write `files` into a draft folder, and then rename that to the next unused number."""
    folder = run / FOLDER
    folder.mkdir(exist_ok=True)
    taken = [path.stem for path in folder.iterdir() if path.stem.isdecimal()]
    path = folder / f"{max(map(int, taken), default=0) + 1:06d}"
    with open_draft(folder) as draft:
        draft.mkdir()
        for name, data in files.items():
            create_file(draft / name, data)
        sync_folder(draft)
        draft.rename(path)
    sync_folder(folder)
    return path


def load(path: Path) -> Checkpoint:
    """Read one checkpoint, verify all of it, and bring it up to the current format.

    Raise `Damaged` if its files are not what was written.
    """
    try:
        manifest = _read_manifest(path)
        if manifest["format"] > FORMAT:
            raise UsageError(
                f"{path} has checkpoint format {manifest['format']}, and this asyncrl reads up "
                f"to {FORMAT}. Upgrade asyncrl."
            )
        files = {name: (path / name).read_bytes() for name in _data_files(manifest)}
        for name, data in files.items():
            if hashlib.sha256(data).hexdigest() != manifest["sha256"][name]:
                raise ValueError(f"{name} does not match its checksum")
        run = decode(files[_RUN_STATE])
        learner = decode(files[_LEARNER_STATE])
        if any("." in key for key in run["settings"]):
            raise ValueError("a key of its settings has a dot")
        if manifest["format"] == 1:
            run = migrations.upgrade_run(run)
            learner = migrations.upgrade_learner(learner, run["policy"])
        return Checkpoint(
            settings=migrations.upgrade_settings(migrations.upgrade_names(run["settings"])),
            policy=migrations.upgrade_name(run["policy"]),
            spaces=Spaces.restore(run["spaces"]),
            snapshot=Snapshot(safetensors.numpy.load(files[_WEIGHTS]), learner),
            metrics=run["ledger"],
            assigned=run["assigned"],
            replay=decode(files[_REPLAY_STATE]) if _REPLAY_STATE in files else None,
            wrapper_statistics=run["wrapper_statistics"],
            env_changes=int(manifest.get("env_changes", 0)),
            opponents=run.get("opponents", {}),
        )
    except UsageError:
        raise
    except PermissionError as error:
        raise UsageError(f"can't read {error.filename}: {error.strerror}.") from None
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise Damaged(f"the checkpoint {path} is damaged: {error}.") from None


def load_newest(run: Path) -> tuple[Path, Checkpoint] | None:
    """Return the path and contents of the run's newest whole checkpoint, or None if it has none.

    Damaged ones are passed over with a warning. If all of them are damaged, raise `UsageError`.
    """
    paths = numbered(run)
    for path in reversed(paths):
        try:
            return path, load(path)
        except Damaged as damage:
            log.warning("%s", damage.problem)
    if paths:
        raise UsageError(
            f"every checkpoint in {run} is damaged. Restore one from a backup, or begin again "
            "in another folder."
        )
    return None


def find(run_or_checkpoint: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint, or the newest whole one of a run."""
    return locate(run_or_checkpoint)[1]


def locate(run_or_checkpoint: str | os.PathLike[str]) -> tuple[Path, Checkpoint]:
    """Do as `find` does, and also return the folder that the checkpoint was read from."""
    path = Path(run_or_checkpoint).expanduser()
    if any(os.path.lexists(path / name) for name in (_MANIFEST, *_REQUIRED_FILES)):
        return path, load(path)
    newest = load_newest(path)
    if newest:
        return newest
    problem = "holds no checkpoint" if os.path.lexists(path) else "does not exist"
    raise UsageError(f"{path} {problem}. Give a run's folder, or one of its checkpoints/NNNNNN.")


def run_of(path: Path) -> Path:
    """Return the folder of the run that a checkpoint is in, or its own if it stands alone."""
    path = path.resolve()
    return path.parents[1] if path.parent.name == FOLDER else path


def is_copy(first: Path, second: Path) -> bool:
    """Say whether two whole checkpoints are the same."""
    return (first / _MANIFEST).read_bytes() == (second / _MANIFEST).read_bytes()


def copy_into(run: Path, source: Path) -> list[Path]:
    """Give `run` a copy of a whole checkpoint, with its replay files. Return all that was made."""
    manifest = _read_manifest(source)
    made = []
    try:
        for file in archive.own_files(run_of(source) / REPLAY):
            if int(file.stem) in manifest["replay_files"]:
                (run / REPLAY).mkdir(exist_ok=True)
                copy = run / REPLAY / file.name
                if os.path.lexists(copy):
                    raise FileExistsError(f"{copy} is in the way")
                replace_file(copy, file.read_bytes())
                made.append(copy)
        names = [_MANIFEST, *_data_files(manifest)]
        made.append(_add(run, {name: (source / name).read_bytes() for name in names}))
    except OSError as error:
        discard_copy(made)
        raise UsageError(f"can't copy {source} and its run's replay to {run}: {error}.") from None
    return made


def discard_copy(made: list[Path]) -> None:
    """Undo `copy_into`, given the paths that it returned."""
    for path in reversed(made):
        with suppress(OSError):
            if path.is_dir():
                _remove(path)
            else:
                path.unlink()
            path.parent.rmdir()  # This fails until it is empty.


def numbered(run: Path) -> list[Path]:
    """List the run's checkpoints, oldest first. Another tool's numbered folders are left out."""
    paths = [
        path
        for path in (run / FOLDER).glob("*")
        if path.name.isdecimal()
        and any(os.path.lexists(path / name) for name in (_LEARNER_STATE, _RUN_STATE))
    ]
    return sorted(paths, key=lambda path: int(path.name))


def metrics_of(path: Path) -> Row:
    """Return the row of metrics that a checkpoint was saved with."""
    return dict(_read_manifest(path)["metrics"])


def best(run: Path) -> Path | None:
    """Return the checkpoint with the highest `episode_return`, of the newest `env_config`."""
    bests = _best_of_each_env(run)
    return bests[max(bests)] if bests else None


def prune(run: Path, keep: int, *, keeps_best: bool = True) -> None:
    """Remove old checkpoints, and the replay files that only they needed.

    The last `keep` stay, and with `keeps_best` so does the best of each `env_config`. So does any
    that holds a file of the user's. If one can't be removed, the others still are, and its
    `OSError` is raised at the end.
    """
    bests = _best_of_each_env(run).values() if keeps_best else ()
    errors = []
    for path in numbered(run)[:-keep]:
        if path not in bests and _is_all_ours(path):
            try:
                _remove(path)
            except OSError as error:
                errors.append(error)
    needed = []
    # The best of an earlier `env_config` is kept for its policy. Its rows are another env's.
    outdated = set(bests) - {best(run), *numbered(run)[-keep:]}
    for path in set(numbered(run)) - outdated:
        with suppress(OSError, ValueError, LookupError, TypeError):
            needed += _read_manifest(path)["replay_files"]
    archive.prune(run / REPLAY, needed)
    if errors:
        raise errors[0]


def _best_of_each_env(run: Path) -> dict[int, Path]:
    """Return the checkpoint with the highest return for each value of `env_changes`.

    Of those that tie, the newest wins.
    """
    returns: dict[int, dict[Path, float]] = {}
    for path in reversed(numbered(run)):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            manifest = _read_manifest(path)
            score = float(manifest["metrics"]["episode_return"])
            returns.setdefault(int(manifest.get("env_changes", 0)), {})[path] = score
    return {changes: max(scores, key=scores.__getitem__) for changes, scores in returns.items()}


def _is_all_ours(path: Path) -> bool:
    """Say whether a checkpoint's folder holds nothing but what its manifest lists."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed = {_MANIFEST, *_read_manifest(path)["sha256"]}
        return not path.is_symlink() and {file.name for file in path.iterdir()} <= listed
    return False


def _remove(path: Path) -> None:
    with open_draft(path.parent) as trash:
        path.rename(trash)  # It is renamed first, so that a kill can't leave half a checkpoint.


def set_aside_after(run: Path, whole: Path) -> None:
    """Rename the damaged checkpoints that follow `whole`, so that they aren't kept in its place."""
    paths = numbered(run)
    for path in paths[paths.index(whole) + 1 :]:
        path.rename(path.with_suffix(".damaged"))


def move_all(run: Path, to: Path) -> None:
    """Move a run's checkpoints into another folder. Anything else stays where it is."""
    for path in numbered(run):
        (to / FOLDER).mkdir(parents=True, exist_ok=True)
        path.rename(to / FOLDER / path.name)
    with suppress(OSError):
        (run / FOLDER).rmdir()
        run.rmdir()


def _data_files(manifest: dict[str, Any]) -> list[str]:
    """List the files that a checkpoint has besides its manifest."""
    return [*_REQUIRED_FILES, *manifest["sha256"].keys() & {_REPLAY_STATE}]


def _read_manifest(path: Path) -> Any:
    return json.loads((path / _MANIFEST).read_bytes())
