"""The experience source for policies that digest their own unrolls, into gradients or returns."""

from collections.abc import Hashable
from typing import Any

from asyncrl.data.digests import Digest, Results
from asyncrl.replay.source import AnyBatch, ExperienceSource, Feedback, LearnerBatch, SourceTraits
from asyncrl.stats.utilisation import QUEUED


class DigestQueue(ExperienceSource[Digest]):
    """A queue of the policies' results. A batch is all that there are, once those are `batch`.

    No stream is waited for. All grants stop while more than `max_lag` batches' worth is queued or
    being learned from. Granting to only some would stall a vector env, whose streams step together.
    """

    def __init__(self, *, unroll: int, batch: int, max_lag: int) -> None:
        super().__init__(SourceTraits(unroll=unroll, max_lag=max_lag, digests=True))
        self._batch_size = batch
        self._results: list[Any] = []
        self._steps_behind_results = 0
        self._is_learning = True  # Until the learner's first feedback.
        self._version = 0
        self._env_steps = 0
        self._unreported: list[AnyBatch] = []

    def grant(self) -> tuple[list[int], int]:
        under_way = len(self._results) // self._batch_size + int(self._is_learning)
        if under_way > self.traits.max_lag:
            return [], self._version
        return self.waiting.take(), self._version

    def add(self, experience: Digest, sender: Hashable) -> None:
        self._results += experience.results
        self._steps_behind_results += experience.steps

    def feedback(self, feedback: Feedback) -> None:
        self.utilisation.add(QUEUED, len(self._results) / self._batch_size)
        self._is_learning = False
        self._version = feedback.version
        self._env_steps = feedback.trained_steps

    def next_batches(self) -> list[LearnerBatch]:
        if self._is_learning or len(self._results) < self._batch_size:
            return []
        batch = Results(self._results, self._env_steps)
        counts = {"iterations": 1, "trained_steps": self._steps_behind_results}
        self._results = []
        self._steps_behind_results = 0
        self._is_learning = True
        self._unreported = [batch]
        return [LearnerBatch(batch, counts)]

    def report_batches(self) -> dict[str, list[AnyBatch]]:
        """Return the learner's newest batch, unless that has been reported on."""
        batches = self._unreported
        self._unreported = []
        return {"": batches}
