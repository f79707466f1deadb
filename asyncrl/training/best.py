"""Choose the checkpoint in `best/`: the one that has scored highest in a run's evaluations.

With `eval.every_steps`, the evaluation loop plays the newest weights from time to time, and gives
the result to `BestCheckpoint.consider`. The score is the metric `eval.metric`, negated if
`eval.goal` is `min`. A tie goes to the newer weights, and crashing never helps a score.
"""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import anyio

from asyncrl.config.layers import are_equal
from asyncrl.config.schema import EvalSettings
from asyncrl.errors import UsageError
from asyncrl.files import unused_name
from asyncrl.rollouts.evaluator import Scores
from asyncrl.stats.metrics import EVAL, Row
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.compatibility import is_same_env
from asyncrl.storage.layout import BEST

log = logging.getLogger("asyncrl")

CRASHED = f"{EVAL}crashed_episodes"
_RETURN = f"{EVAL}episode_return"
# After a crash the score is not `eval.metric` as it stands, so the manifest of the best holds it.
_SCORE_WITH_CRASHES = f"{EVAL}score_with_crashes"
_SETTINGS_OF_A_SCORE = ("env", "env_config", "explore", "metric", "goal", "against")  # In `eval`.


@dataclass(frozen=True, kw_only=True)
class _Best:
    checkpoint: Checkpoint
    score: float
    crashed: int
    """How many episodes crashed in the evaluation that gave `score`."""


class BestCheckpoint:
    """The best checkpoint so far, and the folder `best/` that holds it.

    A resumed run goes on from the one that is there, if its score compares with new ones. That is
    judged by `stored`, the settings that this invocation will store. If not, the old folder is kept
    as `best-1/`, and a new one starts.
    """

    def __init__(
        self,
        run: Path,
        settings: EvalSettings,
        stored: Mapping[str, Any],
        worst_return: float | None = None,
    ) -> None:
        self._folder = run / BEST
        self._settings = settings
        self._best: _Best | None = None
        self._why_stale = self._read_folder(stored)
        self.worst_return = None if self._why_stale else worst_return
        """Of any episode in any evaluation. The run's checkpoints keep it for a resume."""

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The best checkpoint so far, if there is one."""
        return self._best.checkpoint if self._best else None

    def path(self) -> Path | None:
        """Return where it is on disk, unless that folder is to be set aside."""
        paths = [] if self._why_stale else checkpoints.numbered(self._folder)
        return paths[-1] if paths else None

    def has_score(self, row: Row) -> bool:
        """Say whether a row of metrics has a value for `eval.metric`."""
        return self._read_score(row) > -math.inf

    async def consider(self, checkpoint: Checkpoint, row: Row, scores: Scores) -> None:
        """Keep an evaluated checkpoint if it is the best yet. Raise `OSError` if that fails.

        `row` is its metrics, with those of the evaluation that gave `scores`.
        """
        score = self._score(row, scores, rival=self._best)
        if score == -math.inf or (self._best and score < self._best.score):
            return
        if score != self._read_score(row):
            row = {**row, _SCORE_WITH_CRASHES: score}
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._write, checkpoint, row)
        self._best = _Best(checkpoint=checkpoint, score=score, crashed=scores.crashed)

    def rescore(self, row: Row, scores: Scores) -> None:
        """Give the best checkpoint a new score, since its env has changed, as in a curriculum."""
        assert self._best is not None
        score = self._score(row, scores, rival=None)
        self._best = replace(self._best, score=score, crashed=scores.crashed)

    def set_aside_if_stale(self) -> None:
        """Move away a `best/` whose score no longer compares. Raise `OSError` if that fails."""
        if self._why_stale:
            aside = unused_name(self._folder)
            checkpoints.move_all(self._folder, aside)
            log.warning("%s %s, so it is kept as %s", self._folder, self._why_stale, aside.name)
            self._why_stale = None

    def _score(self, row: Row, scores: Scores, rival: _Best | None) -> float:
        """Return what an evaluation competes with, or minus infinity if it can't win.

        `scores.returns` has one entry for each episode, of which `scores.crashed` were cut short by
        a fault. Those are never higher than the worst that finished.

        If the metric is the return, each crashed episode is counted as the worst return seen so
        far. No such value can stand in for another metric, so weights that crashed more often than
        their `rival`, the best so far, can't take its place.
        """
        earlier = [] if self.worst_return is None else [self.worst_return]
        self.worst_return = worst = min([*earlier, *scores.returns])
        score = self._read_score(row)
        if not scores.crashed:
            return score
        if self._settings.metric == _RETURN and self._settings.goal == "max":
            finished = sorted(scores.returns)[scores.crashed :]  # The crashed are the lowest.
            return fmean(finished + [worst] * scores.crashed)
        if rival and rival.score > -math.inf and scores.crashed > rival.crashed:
            return -math.inf
        return score

    def _read_score(self, row: Row) -> float:
        """Return `eval.metric` from a row, with a sign that makes higher better."""
        metric = self._settings.metric
        value = row.get(metric)
        if isinstance(value, dict):
            raise UsageError(f"eval.metric is {metric}, a histogram. Name one number.")
        if value is None:
            return -math.inf
        return float(value) if self._settings.goal == "max" else -float(value)

    def _write(self, checkpoint: Checkpoint, row: Row) -> None:
        self.set_aside_if_stale()
        self._folder.mkdir(exist_ok=True)
        checkpoints.save(self._folder, replace(checkpoint, replay=None), row)
        with suppress(OSError):  # If the beaten one stays, the newest is still the one read.
            checkpoints.prune(self._folder, 1, keeps_best=False)

    def _read_folder(self, stored: Mapping[str, Any]) -> str | None:
        """Take up the checkpoint that is in `best/`, or else return why it no longer stands."""
        paths = checkpoints.numbered(self._folder)
        if not paths:
            return None
        try:
            checkpoint = checkpoints.load(paths[-1])
            row = checkpoints.metrics_of(paths[-1])
            float(row.get(checkpoint.settings["eval"]["metric"]) or 0)
            float(row.get(_SCORE_WITH_CRASHES, 0))
        except (UsageError, LookupError, TypeError, ValueError):  # A manifest has no checksum.
            return "is damaged"
        old = checkpoint.settings
        if old["seed"] != stored["seed"] or not is_same_env(old, stored):
            return "is of another env, env_config or seed"
        for key in _SETTINGS_OF_A_SCORE:
            if not are_equal(old["eval"].get(key) or None, stored["eval"].get(key) or None):
                return "was chosen under other settings of eval"
        crashed = row.get(CRASHED) or 0
        score = float(row.get(_SCORE_WITH_CRASHES, self._read_score(row)))
        self._best = _Best(checkpoint=checkpoint, score=score, crashed=crashed)
        return None
