"""The on-policy experience source, where unrolls become batches.

An unroll is `learn.unroll` rows of one stream. A batch is unrolls side by side, `[T, B, ...]`.
"""

from collections import deque
from collections.abc import Hashable, Iterable

import numpy as np

from asyncrl.data.rows import OVERRIDDEN, Batch, Unrolls, join_unrolls, slice_unrolls
from asyncrl.data.scores import Scorekeeper
from asyncrl.replay.source import AnyBatch, ExperienceSource, Feedback, LearnerBatch, SourceTraits
from asyncrl.stats.utilisation import LAG, QUEUED


class UnrollQueue(ExperienceSource[Unrolls]):
    """A queue of unrolls, which hands each to the learner once, and bounds the policy's lag.

    A stream needs a grant for each unroll that it makes. With `max_lag` 0, each live stream adds
    one unroll to a batch, and none gets a grant while the learner works. Above 0, a batch is the
    first `envs` unrolls from any streams, and grants stop when the unrolls that are being made,
    queued or learned from amount to `1 + max_lag` batches.

    Streams numbered from `envs` on are guests' or simulators'. Each makes batches one larger while
    it is there.
    """

    def __init__(
        self, *, envs: int, unroll: int, max_lag: int, deterministic: bool = False
    ) -> None:
        keeps_pace = max_lag == 0 or deterministic
        super().__init__(
            SourceTraits(unroll=unroll, max_lag=max_lag, keeps_pace=keeps_pace, keeps_order=True)
        )
        self._envs = envs
        self._max_lag = max_lag
        self._deterministic = deterministic
        self._scorekeeper = Scorekeeper(envs)
        self._guest_streams: set[int] = set()
        # The streams that owe an unroll. At first that is all, until some are known to be down.
        self._acting = set(range(envs))
        self._queue: deque[Unrolls] = deque()
        self._queued = 0  # Unrolls, of which one entry of `_queue` may hold several.
        self._in_next_batch: set[int] = set()
        self._is_learning = True  # Until the learner's first feedback.
        self._version = 0
        self._env_steps = 0
        self._unreported: list[AnyBatch] = []

    @property
    def _batch_size(self) -> int:
        """How many unrolls make a batch."""
        return max(self._envs + len(self._guest_streams), 1)

    def ask(self, streams: Iterable[int]) -> None:
        asking = list(streams)
        self.waiting.add(asking)
        self._acting.difference_update(asking)
        self._guest_streams.update(stream for stream in asking if stream >= self._envs)

    def forget(self, streams: Iterable[int]) -> None:
        gone = list(streams)
        self.waiting.remove(gone)
        self._acting.difference_update(gone)
        self._guest_streams.difference_update(gone)

    def grant(self) -> tuple[list[int], int]:
        if self._max_lag == 0:
            chosen = [] if self._is_learning else self.waiting.take(skip=self._in_next_batch)
            oldest_version = self._version
        else:
            size = self._batch_size
            under_way = len(self._acting) + self._queued + (size if self._is_learning else 0)
            room = max((1 + self._max_lag) * size - under_way, 0)
            chosen = self.waiting.take(room)
            # These unrolls will be learned from after the whole batches that are ahead of them.
            oldest_version = self._version + under_way // size - self._max_lag
        self._acting.update(chosen)
        return chosen, oldest_version

    def add(self, experience: Unrolls, sender: Hashable) -> None:
        streams = experience.streams.tolist()
        self._acting.difference_update(streams)
        self._in_next_batch.update(streams)
        self._queued += len(streams)
        self._queue.append(experience)

    def feedback(self, feedback: Feedback) -> None:
        self.utilisation.add(QUEUED, self._queued / self._batch_size)
        self._is_learning = False
        self._version = feedback.version
        self._env_steps = feedback.trained_steps + feedback.stale_steps

    def next_batches(self) -> list[LearnerBatch]:
        if self._is_learning:
            return []
        if self._max_lag == 0:
            count = 0 if self._acting else self._queued
        else:
            count = self._batch_size if self._queued >= self._batch_size else 0
        if not count:
            return []
        self._is_learning = True
        self._in_next_batch.clear()
        return [self._make_batch(self._take_unrolls(count))]

    def report_batches(self) -> dict[str, list[AnyBatch]]:
        """Return the learner's newest batch, unless that has been reported on."""
        batches = self._unreported
        self._unreported = []
        return {"": batches}

    def _take_unrolls(self, count: int) -> Unrolls:
        """Remove the `count` oldest unrolls from the queue, and put them side by side."""
        self._queued -= count
        taken = []
        while count:
            unrolls = self._queue.popleft()
            if len(unrolls.streams) > count:
                self._queue.appendleft(slice_unrolls(unrolls, slice(count, None)))
                unrolls = slice_unrolls(unrolls, slice(count))
            taken.append(unrolls)
            count -= len(unrolls.streams)
        return join_unrolls(taken)

    def _make_batch(self, unrolls: Unrolls) -> LearnerBatch:
        """Mark the steps to train on: those that were carried out, by weights not too old."""
        if self._deterministic:  # They come in the order in which the workers finished.
            unrolls = slice_unrolls(unrolls, np.argsort(unrolls.streams))
        lag = self._version - unrolls.version
        is_own = unrolls.version != OVERRIDDEN
        valid = unrolls.stepped & is_own & (lag <= self._max_lag)
        batch = Batch(**vars(unrolls), valid=valid, env_steps=self._env_steps)
        self.utilisation.add(LAG, float((lag * is_own).mean()))
        self._unreported = [batch]

        trained = int(valid.sum())
        stale = int(unrolls.stepped.sum()) - trained
        counts = {"iterations": 1, "trained_steps": trained, "stale_steps": stale}
        # Workers report episodes too, but in an order that depends on timing.
        scores = self._scorekeeper.add(batch) if self._deterministic else []
        episodes = [(score.episode_return, score.length) for score in scores if not score.crashed]
        return LearnerBatch(batch, counts, episodes=episodes)
