"""The folder `best/`: whether what it holds still stands, and setting it aside if not."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl.config.layers import are_equal
from asyncrl.errors import UsageError
from asyncrl.files import unused_name
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.compatibility import is_same_env
from asyncrl.storage.layout import BEST

log = logging.getLogger("asyncrl")


class BestFolder:
    """A run's `best/`, as it was found by an invocation with `settings`."""

    def __init__(self, run: Path, settings: Mapping[str, Any]) -> None:
        self.path = run / BEST
        self.standing: tuple[Path, Checkpoint] | None = None
        """Its checkpoint, if that is whole and its score can be compared with new ones."""
        self._problem: str | None = None
        for path in checkpoints.numbered(self.path)[-1:]:
            try:
                checkpoint = checkpoints.load(path)
                score = checkpoints.metrics_of(path).get(checkpoint.settings["eval"]["metric"])
                float(score or 0)
            except (UsageError, LookupError, TypeError, ValueError):  # A manifest has no checksum.
                self._problem = "is damaged"
                continue
            own = checkpoint.settings
            if own["seed"] != settings["seed"] or not is_same_env(own, settings):
                self._problem = "is of another env or env_config"
            elif not are_equal(_terms(own), _terms(settings)):
                self._problem = "was chosen under other settings of eval"
            else:
                self.standing = path, checkpoint

    def newest(self) -> Path | None:
        """Return its checkpoint as things stand, unless that is one to be set aside."""
        paths = [] if self._problem else checkpoints.numbered(self.path)
        return paths[-1] if paths else None

    def set_aside_if_stale(self) -> None:
        """Raise `OSError` if it has to be moved, and can't be."""
        if self._problem:
            aside = unused_name(self.path)
            checkpoints.move_all(self.path, aside)
            log.warning("%s %s, so it is kept as %s", self.path, self._problem, aside.name)
            self._problem = None

    def keep(self, checkpoint: Checkpoint, metrics: Mapping[str, Any]) -> None:
        """Add a better checkpoint, and remove the one that it has beaten."""
        self.set_aside_if_stale()
        self.path.mkdir(exist_ok=True)
        checkpoints.save(self.path, replace(checkpoint, replay=None), dict(metrics))
        with suppress(OSError):  # The newest is the one that is read.
            checkpoints.prune(self.path, 1, keeps_best=False)


def _terms(settings: Mapping[str, Any]) -> list[Any]:
    """Return what a score depends on, besides the weights and the training env."""
    return [settings["eval"].get(key) for key in ("env", "env_config", "explore", "metric", "goal")]
