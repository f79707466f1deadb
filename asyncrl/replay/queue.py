"""The on-policy queue: unrolls in, batches out, and budgets that bound the policy's lag."""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from asyncrl.data.rows import Unrolls, join_unrolls, slice_unrolls


class UnrollQueue:
    """Decides which streams may make their next unroll, and when the learner gets a batch.

    With `max_lag` 0, each live stream adds one unroll to a batch, and none acts during learning.
    Above 0, a batch is the first `size` unrolls from any streams, and grants stop when those
    being made, queued or learned from amount to `1 + max_lag` batches.

    The streams from `size` on are guests'. Each adds one to `size` while it is there.
    """

    def __init__(self, size: int, max_lag: int) -> None:
        self._own = size
        self._visiting: set[int] = set()
        self._max_lag = max_lag
        self._acting = set(range(size))  # Every stream is expected, until it is known to be away.
        self._asking: dict[int, None] = {}
        self._ready: deque[Unrolls] = deque()
        self._queued = 0
        self._served: set[int] = set()  # The streams that have added to the next batch.
        self._version = 0
        self._learning = True

    @property
    def _size(self) -> int:
        return max(self._own + len(self._visiting), 1)

    @property
    def depth(self) -> float:
        """How many batches wait."""
        return self._queued / self._size

    def ask(self, streams: Iterable[int]) -> None:
        """Note that `streams` want a grant."""
        for stream in streams:
            self._acting.discard(stream)
            self._asking[stream] = None
            if stream >= self._own:
                self._visiting.add(stream)

    def put(self, unrolls: Unrolls) -> None:
        """Take finished unrolls."""
        self._acting.difference_update(streams := unrolls.streams.tolist())
        self._served.update(streams)
        self._queued += len(streams)
        self._ready.append(unrolls)

    def forget(self, streams: Iterable[int]) -> None:
        """Stop waiting for `streams`, whose envs are down, and take back their grants."""
        for stream in streams:
            self._acting.discard(stream)
            self._asking.pop(stream, None)
            self._visiting.discard(stream)

    def learner_is_free(self, version: int) -> None:
        """Note that the learner has published `version` of the weights, and wants a batch."""
        self._version, self._learning = version, False

    def grant(self) -> tuple[list[int], int]:
        """Return the streams that may now make an unroll, and the oldest version they may use."""
        if self._max_lag == 0:
            chosen = [] if self._learning else [s for s in self._asking if s not in self._served]
            version = self._version
        else:
            ahead = self._queued + len(self._acting) + self._size * self._learning
            chosen = list(islice(self._asking, max((1 + self._max_lag) * self._size - ahead, 0)))
            version = self._version + ahead // self._size - self._max_lag
        for stream in chosen:
            del self._asking[stream]
        self._acting.update(chosen)
        return chosen, version

    def take(self) -> Unrolls | None:
        """Return the learner's next batch, if it is due. Call `grant` first."""
        queued = self._queued
        due = queued >= self._size if self._max_lag else queued and not self._acting
        if self._learning or not due:
            return None
        parts, wanted = [], self._size if self._max_lag else queued
        self._queued -= wanted
        self._served.clear()
        while wanted:
            unrolls = self._ready.popleft()
            if len(unrolls.streams) > wanted:
                self._ready.appendleft(slice_unrolls(unrolls, slice(wanted, None)))
                unrolls = slice_unrolls(unrolls, slice(wanted))
            parts.append(unrolls)
            wanted -= len(unrolls.streams)
        self._learning = True
        return join_unrolls(parts)
