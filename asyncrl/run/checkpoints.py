"""Checkpoints: atomic, versioned, checksummed, and free of pickle. See docs/formats.md."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.files import sync_folder, write_durably
from asyncrl.replay import archive
from asyncrl.roles.messages import Snapshot
from asyncrl.run import migrations
from asyncrl.stats.ledger import Row
from asyncrl.wire import decode, encode

log = logging.getLogger("asyncrl")

FORMAT = 2
REPLAY = "replay"
"""The folder of replay's rows, which a run's checkpoints share."""
_MANIFEST, _REPLAY_STATE = "manifest.json", "replay.msgpack"
_FILES = ("weights.safetensors", "learner.msgpack", "run.msgpack")
_PACKAGES = ("asyncrl", "gymnasium", "numpy", "torch")


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]
    policy: str
    """The name of the policy's class."""
    spaces: Spaces
    snapshot: Snapshot
    ledger: dict[str, Any]
    assigned: dict[str, dict[int, Any]] = field(default_factory=dict)
    """The envs' attributes that were set, by name and by index."""
    replay: dict[str, Any] | None = None
    """All of replay but its rows, and which files hold those."""
    wrapper_statistics: dict[str, Any] = field(default_factory=dict)
    """Those of wrappers such as `NormalizeObservation`, pooled over the envs."""


class Damaged(UsageError):
    """A checkpoint's files are not what was written."""


def save(run: Path, checkpoint: Checkpoint, metrics: Row) -> Path:
    """Add a checkpoint to the run's folder. It appears whole, or not at all."""
    # safetensors would scramble an array that is not C-contiguous.
    weights = {name: np.asarray(a, order="C") for name, a in checkpoint.snapshot.weights.items()}
    about = {
        "settings": checkpoint.settings,
        "policy": checkpoint.policy,
        "spaces": checkpoint.spaces.describe(),
        "ledger": checkpoint.ledger,
        "assigned": checkpoint.assigned,
        "wrapper_statistics": checkpoint.wrapper_statistics,
    }
    contents = safetensors.numpy.save(weights), encode(checkpoint.snapshot.state), encode(about)
    files = dict(zip(_FILES, contents, strict=True))
    buffers = checkpoint.replay["buffers"].values() if checkpoint.replay else ()
    if checkpoint.replay:
        files[_REPLAY_STATE] = encode(checkpoint.replay)
    manifest = {
        "format": FORMAT,
        "packages": {package: version(package) for package in _PACKAGES},
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        "metrics": metrics,
        "replay_files": [file["number"] for buffer in buffers for file in buffer["files"]],
    }
    files[_MANIFEST] = json.dumps(manifest, indent=2).encode() + b"\n"

    folder = run / "checkpoints"
    folder.mkdir(exist_ok=True)
    taken = [path.stem for path in folder.iterdir() if path.stem.isdecimal()]
    path, draft = folder / f"{max(map(int, taken), default=0) + 1:06d}", folder / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        for name, data in files.items():
            write_durably(draft / name, data)
        sync_folder(draft)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync_folder(folder)
    return path


def load(path: Path) -> Checkpoint:
    """Read one checkpoint, having verified all of it."""
    try:
        manifest = _read_manifest(path)
        if manifest["format"] > FORMAT:
            raise UsageError(
                f"{path} has checkpoint format {manifest['format']}, and this asyncrl reads up "
                f"to {FORMAT}. Upgrade asyncrl."
            )
        names = [*_FILES, *manifest["sha256"].keys() & {_REPLAY_STATE}]
        files = {name: (path / name).read_bytes() for name in names}
        for name, data in files.items():
            if hashlib.sha256(data).hexdigest() != manifest["sha256"][name]:
                raise ValueError(f"{name} does not match its checksum")
        weights, state, about = (files[name] for name in _FILES)
        run, learner = decode(about), decode(state)
        if manifest["format"] == 1:
            run = migrations.upgrade_run(run)
            learner = migrations.upgrade_learner(learner, run["policy"])
        return Checkpoint(
            settings=migrations.upgrade_settings(run["settings"]),
            policy=run["policy"],
            spaces=Spaces.restore(run["spaces"]),
            snapshot=Snapshot(safetensors.numpy.load(weights), learner),
            ledger=run["ledger"],
            assigned=run["assigned"],
            replay=decode(files[_REPLAY_STATE]) if _REPLAY_STATE in files else None,
            wrapper_statistics=run["wrapper_statistics"],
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
        raise Damaged(f"the checkpoint {path} is damaged: {error}. Use an older one.") from None


def load_newest(run: Path) -> tuple[Path, Checkpoint] | None:
    """Return the run's newest whole checkpoint, or None if it has no checkpoint at all."""
    paths = numbered(run)
    for path in reversed(paths):
        try:
            return path, load(path)
        except Damaged as damage:
            log.warning("%s", str(damage).removesuffix(" Use an older one."))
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
    """`find`, with the folder that the checkpoint was read from."""
    path = Path(run_or_checkpoint).expanduser()
    if any(os.path.lexists(path / name) for name in (_MANIFEST, *_FILES)):
        return path, load(path)
    if newest := load_newest(path):
        return newest
    problem = "holds no checkpoint" if os.path.lexists(path) else "does not exist"
    raise UsageError(f"{path} {problem}. Give a run's folder, or one of its checkpoints/NNNNNN.")


@contextmanager
def restored(run: Path, source: Path | None) -> Iterator[None]:
    """Copy in another run's checkpoint, or its newest; and out again if the run is refused."""
    is_copied = source is not None and _copy_in(run, source)
    try:
        yield
    except UsageError as error:
        if not (is_copied and len(numbered(run)) == 1):
            raise
        for name in ("checkpoints", REPLAY):
            shutil.rmtree(run / name, ignore_errors=True)
        raise UsageError(f"with the checkpoint from {source}, {error}") from error


def _copy_in(run: Path, source: Path) -> bool:
    path = locate(source)[0]
    manifest = (path / _MANIFEST).read_bytes()
    if own := load_newest(run):
        if (own[0] / _MANIFEST).read_bytes() == manifest:
            return False
        raise UsageError(
            f"{run} holds a run whose newest checkpoint is not {path}. Leave out --restore to "
            "resume it, or choose another folder."
        )
    draft = run / "checkpoints" / ".draft"
    try:
        if json.loads(manifest)["replay_files"]:
            shutil.copytree(path.resolve().parents[1] / REPLAY, run / REPLAY, dirs_exist_ok=True)
        shutil.copytree(path, draft, dirs_exist_ok=True)
        draft.rename(draft.with_name(f"{1:06d}"))
    except OSError as error:
        raise UsageError(f"can't copy {path} and its run's replay to {run}: {error}.") from None
    return True


def numbered(run: Path) -> list[Path]:
    """List the run's checkpoints, oldest first."""
    paths = [path for path in (run / "checkpoints").glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: int(path.name))


def metrics_of(path: Path) -> Row:
    """Return the row of metrics that a checkpoint was saved with."""
    return dict(_read_manifest(path)["metrics"])


def best(run: Path) -> Path | None:
    """Return the checkpoint that was saved with the highest `episode_return`."""
    returns = {}
    for path in reversed(numbered(run)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            returns[path] = float(metrics_of(path)["episode_return"])
    return max(returns, key=returns.__getitem__, default=None)


def prune(run: Path, keep: int, *, keeps_best: bool = True) -> None:
    """Remove all but the last `keep` checkpoints and the best, and what only they needed."""
    trash = run / "checkpoints" / ".trash"
    for path in set(numbered(run)[:-keep]) - {best(run) if keeps_best else None}:
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))  # Renamed first, so that a kill leaves no half of it.
    needed = []
    for path in numbered(run):
        with suppress(OSError, ValueError, LookupError, TypeError):
            needed += _read_manifest(path)["replay_files"]
    archive.prune(run / REPLAY, needed)


def set_aside_after(run: Path, whole: Path) -> None:
    """Rename the damaged checkpoints that follow `whole`, so that they aren't kept in its place."""
    paths = numbered(run)
    for path in paths[paths.index(whole) + 1 :]:
        path.rename(path.with_suffix(".damaged"))


def _read_manifest(path: Path) -> Any:
    return json.loads((path / _MANIFEST).read_bytes())
