"""The rate limiter, which holds an off-policy run to `learn.train_ratio`.

The ratio is the rows trained for each env step. Whichever side is ahead must wait. An env needs a
grant for each unroll, and `BufferSource.grant` gives none while `envs_may_step` says no. The
learner is sent only as many batches as `batches_due` says.
"""

import math
from collections.abc import Mapping
from typing import Any

FREE = -1
"""The ratio that lets both sides run free."""


class RateLimiter:
    """An account of rows: env steps earn them, and the learner spends them on batches.

    Each step after the first `warmup` earns `ratio` rows, and a batch costs `batch_rows`. The
    learner waits until it has earned a batch. The envs wait while it has `ahead` earned batches
    left to train on. As `ahead` is at least 1, the two never both wait.

    The settings behind these are `learn.train_ratio`, `learn.warmup` and `learn.ahead`.
    """

    def __init__(self, *, ratio: float, batch_rows: int, warmup: int, ahead: int) -> None:
        self.steps = 0
        self._ratio = ratio
        self._batch_rows = batch_rows
        self._warmup = warmup
        self._ahead = ahead
        # In rows, over the whole run.
        self._earned = 0.0
        self._handed_out = 0
        self._trained = 0

    def envs_may_step(self, *, can_sample: bool = True) -> bool:
        """Say whether the envs may make more unrolls now.

        Unless the buffer `can_sample` a batch, an idle learner can't spend what it has earned, so
        the envs go on whatever the ratio says.
        """
        if self._ratio == FREE:
            return True
        if not can_sample and not self.batches_held:
            return True
        return self._earned - self._trained < self._ahead * self._batch_rows

    @property
    def batches_due(self) -> float:
        """How many more batches the learner may be sent."""
        if self._ratio == FREE:
            return math.inf if self.steps >= self._warmup else 0
        return max((self._earned - self._handed_out) // self._batch_rows, 0)

    @property
    def batches_held(self) -> int:
        """How many batches the learner has been sent, and has not yet trained on."""
        return math.ceil((self._handed_out - self._trained) / self._batch_rows)

    def add_steps(self, count: int, *, earns: bool = True) -> None:
        """Note that the envs have taken `count` more steps.

        Those that could not be held back must earn nothing, or all other envs would wait for ever.
        """
        self.steps += count
        if earns and self._ratio != FREE:
            past_warmup = max(self.steps - self._warmup, 0)
            self._earned += self._ratio * min(count, past_warmup)

    def hand_out(self, batches: int) -> None:
        """Note that the learner has been sent that many batches."""
        self._handed_out += batches * self._batch_rows

    def note_trained(self, total: int) -> None:
        """Note that the run has trained on `total` rows in all."""
        self._trained = total
        self._handed_out = max(self._handed_out, total)

    def note_new_learner(self, trained: int) -> None:
        """Take back the batches that an earlier learner held.

        Earnings that were lost with an earlier replay are not made up.
        """
        self._trained = trained
        self._handed_out = trained
        self._earned = max(self._earned, trained)

    def save(self) -> dict[str, Any]:
        """Return what `load` needs. The rows trained are not in it: the learner tells of those."""
        return {"steps": self.steps, "earned": self._earned}

    def load(self, state: Mapping[str, Any]) -> None:
        """Take up what `save` returned."""
        self.steps = state["steps"]
        self._earned = state["earned"]
