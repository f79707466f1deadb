"""Measure utilisation: how busy each role is, and how much passes or waits between them."""

from collections.abc import Mapping
from time import monotonic

from asyncrl.concurrency import Bell

ENVS_BUSY = "busy/envs"
INFERENCE_BUSY = "busy/inference"
LEARNER_BUSY = "busy/learner"
INFERENCE_BATCH = "inference_batch"
LEARNER_BATCH = "learner_batch"
QUEUED = "queued_batches"
LAG = "policy_lag"
NAMES = ENVS_BUSY, INFERENCE_BUSY, LEARNER_BUSY, INFERENCE_BATCH, LEARNER_BATCH, QUEUED, LAG

Sums = dict[str, tuple[float, float]]
"""Each metric's numerator and denominator, by its name."""


class Utilisation:
    """Accumulates the utilisation metrics of a role, or of a whole run.

    Each metric is the ratio of two sums, so those of any number of roles and hosts add up.
    """

    def __init__(self) -> None:
        self.sums: Sums = {}
        self.bell = Bell()
        """Rings whenever `sums` has grown."""
        self._busy_until: float | None = None

    def add(self, name: str, amount: float, per: float = 1.0) -> None:
        """Add `amount` to a metric's numerator, and `per` to its denominator."""
        numerator, denominator = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = numerator + amount, denominator + per
        self.bell.ring()

    def add_work(self, name: str, began: float, at_once: int = 1) -> None:
        """Count the time since `began` as busy, for a role that can do `at_once` such things."""
        self.add_seconds(name, monotonic() - began, at_once)

    def add_seconds(self, name: str, seconds: float, at_once: int = 1) -> None:
        """As `add_work`, for work that took `seconds` in all and has just ended."""
        now = monotonic()
        elapsed = now - self._busy_until if self._busy_until else seconds  # With any idle time.
        self.add(name, seconds / at_once, per=elapsed)
        self._busy_until = now

    def merge(self, sums: Mapping[str, tuple[float, float]]) -> None:
        """Add what another's `take` returned. Unknown names are ignored."""
        for name in sums.keys() & NAMES:
            self.add(name, *sums[name])

    def take(self) -> Sums:
        """Return the sums, and begin again from none."""
        sums = self.sums
        self.sums = {}
        return sums

    def ratios(self) -> dict[str, float]:
        """Return the value of each metric that has been measured."""
        ratios = {}
        for name, (numerator, denominator) in self.sums.items():
            if denominator > 0:
                ratio = round(numerator / denominator, 3)
                # Overlapping work is counted as it ends, so it may have begun before the period.
                ratios[name] = min(ratio, 1.0) if name.startswith("busy/") else ratio
        return ratios
