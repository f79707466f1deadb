"""The adapter for MLflow.

It uses only a client of its own, so a run that the user's script has started is left alone.
"""

import logging
import os
import re
import threading
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH
from sqlalchemy import make_url

from asyncrl.files import open_draft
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

_CHANGED = "changed."  # Begins the name of a tag that holds the present value of a param.
_UNSET = "unset"
_LONGEST_KEY = MAX_ENTITY_KEY_LENGTH - len(_CHANGED)
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_opening = threading.Lock()  # Alembic, which makes a database's tables, has global state.


class MLflow(Tracker):
    """A run in MLflow, whose params are the settings, and whose steps are `env_steps`."""

    name = "mlflow"

    def __init__(self, description: RunDescription) -> None:
        _note_credentials()
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        with _opening:
            _make_missing_sqlite_store(get_tracking_uri())
            self._client = MlflowClient()
        run = self._resume(description) or self._begin(description)
        self.run = TrackerRun(run.info.run_id, run.info.experiment_id)
        self._log_settings(description.settings, run)

    def log(self, values: Mapping[str, float | Histogram], env_steps: int) -> None:
        numbers: dict[str, float] = {}
        for name, value in values.items():
            if isinstance(value, Histogram):  # MLflow has no such type.
                shares = value.counts / value.counts.sum()
                numbers[f"{name}/mean"] = np.sum(value.values * shares)
                numbers[f"{name}/min"] = value.values.min()
                numbers[f"{name}/max"] = value.values.max()
            else:
                numbers[name] = value
        milliseconds = round(time.time() * 1000)
        metrics = [
            Metric(_key(name), float(number), milliseconds, env_steps)
            for name, number in numbers.items()
        ]
        self._client.log_batch(self.run.id, metrics=metrics, synchronous=True)

    def finish(self, outcome: Outcome) -> None:
        self._client.set_terminated(self.run.id, _STATUSES[outcome])

    def _resume(self, description: RunDescription) -> Run | None:
        """Reopen the newest of the earlier runs that this store has."""
        for earlier in reversed(description.earlier):
            try:
                run = self._client.get_run(earlier.id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                continue
            if run.info.lifecycle_stage == "active":
                self._client.update_run(earlier.id, status="RUNNING")
                return run
        if description.earlier:
            log.warning(
                "MLflow's store has no run %s, so a new one begins. If that is in another store, "
                "set MLFLOW_TRACKING_URI to it.",
                description.earlier[-1].id,
            )
        return None

    def _begin(self, description: RunDescription) -> Run:
        tags = {"group": description.group} if description.group else {}
        return self._client.create_run(self._experiment_id(), tags=tags, run_name=description.name)

    def _experiment_id(self) -> str:
        """Return the experiment that MLflow's variables name, or ours. It is made if need be."""
        if os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # Another run may have made it meanwhile.
                experiment = self._client.get_experiment_by_name(name)
                if experiment is None:
                    raise
        return str(experiment.experiment_id)

    def _log_settings(self, settings: Mapping[str, object], run: Run) -> None:
        """Log new settings as params. A param can't change, so a tag says what it is now."""
        now = {_key(name): str(value)[:MAX_PARAM_VAL_LENGTH] for name, value in settings.items()}
        first = run.data.params
        params = [Param(key, value) for key, value in now.items() if key not in first]
        changes = {
            _CHANGED + key: now.get(key, _UNSET)
            for key, value in first.items()
            if now.get(key) != value
        }
        tags = [RunTag(key, value) for key, value in changes.items()]
        self._client.log_batch(self.run.id, params=params, tags=tags, synchronous=True)
        for key in run.data.tags:
            if key.startswith(_CHANGED) and key not in changes:
                self._client.delete_tag(self.run.id, key)


def _make_missing_sqlite_store(uri: str) -> None:
    """Make a new SQLite store under another name, and put it in place once it is whole.

    MLflow makes one in many steps. Runs that did so at once, as a sweep's would, or one that was
    killed partway, would leave it broken for good.
    """
    if not uri.startswith("sqlite:"):
        return
    url = make_url(uri)
    if url.database in (None, "", ":memory:") or "uri" in url.query:
        return
    store = Path(str(url.database))
    if store.exists():
        return
    with open_draft(store.parent, ".db") as draft:
        MlflowClient(url.set(database=str(draft)).render_as_string()).search_experiments()
        with suppress(OSError):  # Another run was first; or there are no hard links here.
            store.hardlink_to(draft)


def _note_credentials() -> None:
    """Have MLflow's credentials hidden, should an error quote them."""
    note_secret("MLFLOW_TRACKING_PASSWORD")
    note_secret("MLFLOW_TRACKING_TOKEN")
    if urlsplit(os.environ.get("MLFLOW_TRACKING_URI", "")).password:
        note_secret("MLFLOW_TRACKING_URI")


def _key(name: str) -> str:
    """Return `name` in a form that MLflow takes: a plain relative path, of a few kinds of letter.

    A name that had to change ends in a checksum, so that `a<b` and `a>b` stay two metrics.
    """
    parts = re.sub(r"[^\w/.\- ]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    if key == name and len(key) <= _LONGEST_KEY:
        return key
    checksum = f"-{zlib.crc32(name.encode()):08x}"
    return key[: _LONGEST_KEY - len(checksum)] + checksum
