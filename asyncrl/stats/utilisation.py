"""Where a run's time goes: how busy each role is, and how much passes or waits between them."""

from collections.abc import Mapping
from time import monotonic

from asyncrl.concurrency import Bell

ENVS_BUSY, INFERENCE_BUSY, LEARNER_BUSY = "busy/envs", "busy/inference", "busy/learner"
INFERENCE_BATCH, LEARNER_BATCH = "inference_batch", "learner_batch"
QUEUED, LAG = "queued_batches", "policy_lag"
NAMES = ENVS_BUSY, INFERENCE_BUSY, LEARNER_BUSY, INFERENCE_BATCH, LEARNER_BATCH, QUEUED, LAG

Sums = dict[str, tuple[float, float]]


class Utilisation:
    """Each load is the ratio of two sums, so those of any number of roles and hosts add up."""

    def __init__(self) -> None:
        self.sums: Sums = {}
        self.bell = Bell()
        self._busy_until: float | None = None

    def add(self, name: str, amount: float, per: float = 1.0) -> None:
        above, below = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = above + amount, below + per
        self.bell.ring()

    def add_work(self, name: str, began: float, at_once: int = 1) -> None:
        """Count the time since `began` as busy, for a role that can do `at_once` such things."""
        now = monotonic()
        self.add(name, (now - began) / at_once, now - (self._busy_until or began))
        self._busy_until = now

    def merge(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name in sums.keys() & NAMES:
            self.add(name, *sums[name])

    def take(self) -> Sums:
        sums, self.sums = self.sums, {}
        return sums

    def ratios(self) -> dict[str, float]:
        ratios = {name: round(a / b, 3) for name, (a, b) in self.sums.items() if b > 0}
        # Work that overlaps is counted as it ends, and so may have begun before the period did.
        return {name: min(x, 1.0) if name.startswith("busy/") else x for name, x in ratios.items()}
