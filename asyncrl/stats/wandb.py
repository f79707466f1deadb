"""The adapter for Weights & Biases."""

import logging
import os
import re
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import wandb

from asyncrl.safe_text import note_secret
from asyncrl.stats.tracker import (
    DEFAULT_PROJECT,
    Histogram,
    Outcome,
    RunDescription,
    Tracker,
    TrackerRun,
)

log = logging.getLogger("asyncrl")

_BINS = 64
_LONGEST_NAME = 128  # Of a run or a group.
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # As wandb's own exit hook has them.
_starting = threading.Lock()  # The runs of one process share wandb's settings and its login.


class WeightsAndBiases(Tracker):
    """A run in Weights & Biases, whose charts have `env_steps` as their x axis.

    W&B drops a row whose step is below the last, as ours are after a kill. So it is left to count
    its own steps, and `env_steps` is a metric that the others are drawn against.
    """

    name = "wandb"

    def __init__(self, description: RunDescription) -> None:
        note_secret("WANDB_API_KEY")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # An error may quote a secret.
        with _starting:
            self._run = _start(description)
        self.run = TrackerRun(self._run.id, self._run.project)
        self._run.config.update(dict(description.settings), allow_val_change=True)  # type: ignore[no-untyped-call]
        self._run.define_metric("env_steps")
        self._run.define_metric("*", step_metric="env_steps")

    def log(self, values: Mapping[str, float | Histogram], env_steps: int) -> None:
        row = {
            _metric_name(name): _in_bins(value) if isinstance(value, Histogram) else value
            for name, value in values.items()
        }
        self._run.log(row | {"env_steps": env_steps})

    def finish(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=_EXIT_CODES[outcome])


def _start(description: RunDescription) -> wandb.Run:
    """Start or resume the run. What the user has set, as by `WANDB_PROJECT`, comes first."""
    users = wandb.setup().settings
    run = TrackerRun(secrets.token_hex(8), DEFAULT_PROJECT)
    if description.earlier:
        run = description.earlier[-1]
    folder = Path(os.environ.get("WANDB_DIR") or description.folder)
    group = description.group and description.group[-_LONGEST_NAME:]
    return wandb.init(
        id=run.id,
        resume="allow",
        project=users.project or run.project,
        name=users.run_name or description.name[-_LONGEST_NAME:],
        group=users.run_group or group,
        dir=folder,
        mode=_choose_mode(users, folder),
        reinit="create_new",  # This leaves `wandb.run`, and any other run of this process, alone.
        # The command line, the console, the code and git's remotes may all hold secrets.
        settings=wandb.Settings(
            console="off",
            save_code=False,
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_disable_stats=True,  # A row has the run's own use of the machine.
            x_save_requirements=False,
            quiet=True,
            symlink=False,
        ),
    )


def _choose_mode(users: wandb.Settings, folder: Path) -> Literal["offline"] | None:
    """Go offline if nobody is logged in, since a sink's thread can't ask for a key."""
    needs_login = users.mode in ("online", "run", "shared") and wandb.run is None
    if not needs_login or wandb.login(prompt=False, verify=False):
        return None
    log.warning(
        "you are not logged in to W&B, so this run is logged offline. To upload it, run "
        "`wandb login`, and then `wandb sync %s/offline-run-*`.",
        folder / "wandb",
    )
    return "offline"


def _metric_name(name: str) -> str:
    """Keep a metric clear of W&B's own, such as `_step`, and of its patterns, which have a `*`."""
    return re.sub(r"^_|^$", "metric_", name.replace("*", "_"))


def _in_bins(histogram: Histogram) -> wandb.Histogram:
    low = histogram.values.min()
    high = histogram.values.max()
    if low == high:
        edges = np.array([low - 0.5, high + 0.5])
    else:
        # By halves, since the whole range may overflow.
        edges = 2 * np.linspace(low / 2, high / 2, _BINS + 1)
    counts, _ = np.histogram(histogram.values, edges, weights=histogram.counts)
    return wandb.Histogram(np_histogram=(counts, edges))
