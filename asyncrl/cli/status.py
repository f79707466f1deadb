"""`asyncrl status`: read a run's folder, and say how things stand."""

import json
from pathlib import Path

from asyncrl.errors import UsageError
from asyncrl.storage import checkpoints
from asyncrl.storage.folder import STATUS_FORMAT, is_live
from asyncrl.storage.layout import CONFIG, LOCK, STATUS
from asyncrl.training.progress import describe_reason, describe_row


def describe(path: Path) -> str:
    live = is_live(path)
    if not (live or (path / CONFIG).is_file() or checkpoints.numbered(path)):
        raise UsageError(f"{path} holds no run. Give the folder that `asyncrl train` printed.")
    try:
        status = json.loads((path / STATUS).read_bytes())
    except (OSError, ValueError):
        status = None
    if status and status["format"] > STATUS_FORMAT:
        raise UsageError(f"{path} was written by a newer asyncrl. Upgrade asyncrl.")

    if status is None or (live and (path / STATUS).stat().st_mtime < (path / LOCK).stat().st_mtime):
        lines = [f"the run {'is starting' if live else 'left no word of how it ended'}"]
    else:
        metrics = status["metrics"]
        if live and not status["reason"]:
            state = f"is running (pid {status['pid']}), and {status['rule']}"
        else:
            state = describe_reason(status["reason"]) if status["reason"] else "was killed"
        lines = [
            f"{status['algo']} on {status['env']} {state}",
            describe_row(metrics),
            ", ".join(
                f"{kind} restarts {metrics[f'{kind}_restarts']}"
                for kind in ("env", "worker", "role")
            ),
            status["error"] or (status["tree"] if live else ""),
        ]
    if saved := checkpoints.numbered(path):
        lines.append(f"newest checkpoint {saved[-1]}")
    if best := checkpoints.best(path):
        lines.append(f"best checkpoint {best}")
    return "\n".join(filter(None, lines))
