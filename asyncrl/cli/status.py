"""`asyncrl status`: read a run's folder, and say how things stand."""

import json
from pathlib import Path
from typing import Any

from asyncrl.errors import UsageError
from asyncrl.storage import checkpoints
from asyncrl.storage.folder import STATUS_FORMAT, is_live
from asyncrl.storage.layout import CONFIG, LOCK, STATUS
from asyncrl.training.progress import describe_reason, describe_row


def describe(path: Path) -> str:
    """Return a few lines on how the run in this folder is going, or how it ended."""
    live = is_live(path)
    if not (live or (path / CONFIG).is_file() or checkpoints.numbered(path)):
        raise UsageError(f"{path} holds no run. Give the folder that `asyncrl train` printed.")
    try:
        status = json.loads((path / STATUS).read_bytes())
    except (OSError, ValueError):
        status = None
    if status and status["format"] > STATUS_FORMAT:
        raise UsageError(f"{path} was written by a newer asyncrl. Upgrade asyncrl.")

    if status is None or (live and _is_from_earlier_start(path)):
        lines = ["the run is starting" if live else "the run left no word of how it ended"]
    else:
        lines = _describe_status(status, live=live)
    saved = checkpoints.numbered(path)
    if saved:
        lines.append(f"newest checkpoint {saved[-1]}")
    best = checkpoints.best(path)
    if best:
        lines.append(f"best checkpoint {best}")
    return "\n".join(filter(None, lines))


def _is_from_earlier_start(path: Path) -> bool:
    """Say whether the status file was written before the live run took the folder's lock."""
    return (path / STATUS).stat().st_mtime < (path / LOCK).stat().st_mtime


def _describe_status(status: dict[str, Any], *, live: bool) -> list[str]:
    """Return the run's state, metrics and restarts, and then its error or its tree of actors."""
    if status["reason"]:
        state = describe_reason(status["reason"])
    elif live:
        state = f"is running (pid {status['pid']}), and {status['rule']}"
    else:
        state = "was killed"
    metrics = status["metrics"]
    restarts = (
        f"{kind} restarts {metrics[f'{kind}_restarts']}" for kind in ("env", "worker", "role")
    )
    lines = [
        f"{status['algo']} on {status['env']} {state}",
        describe_row(metrics),
        ", ".join(restarts),
    ]
    if status["error"]:
        lines.append(status["error"])
    elif live:
        lines.append(status["tree"])
    return lines
