"""The serving end of `ACTIONS`: the links to workers, and which of them has which stream."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from asyncrl.concurrency import open_tasks
from asyncrl.data import Decision, Rows
from asyncrl.data.trees import Array, tree_get
from asyncrl.roles.messages import Actions, Described, Reset, StreamsDown
from asyncrl.wire import Link, Outbox


class WorkerConnections:
    """News waits here until it is read, so none changes a row that a policy is acting on.

    A worker says little but what it is asked, which bounds the wait. A slot is a stream's place
    in `streams`, or after them, for a guest's.
    """

    def __init__(self, streams: range, on_news: Callable[[], None]) -> None:
        self.described: Described | None = None
        self._first = streams.start
        self._on_news = on_news
        self._owner = np.zeros(len(streams), np.int64)  # A link's number; negated once it ends.
        self._outboxes: dict[int, Outbox] = {}
        self._links = 0
        self._news: deque[tuple[int, Rows | StreamsDown | Reset | None]] = deque()

    def __len__(self) -> int:
        """How many workers are linked."""
        return len(self._outboxes)

    @property
    def slots(self) -> int:
        return len(self._owner)

    @property
    def linked_streams(self) -> int:
        return int(np.count_nonzero(self._owner > 0))

    def linked_slots(self) -> Array:
        """Return the slots of the workers that are linked."""
        return np.flatnonzero(np.isin(self._owner, list(self._outboxes)))

    @property
    def has_messages(self) -> bool:
        return bool(self._news)

    async def attend(self, link: Link) -> None:
        self._links = number = self._links + 1
        outbox = self._outboxes[number] = Outbox()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(outbox.deliver, link)
                while True:
                    if isinstance(news := await link.receive(), Described):
                        self.described = news
                        self._make_room(news.stop)
                    else:
                        if isinstance(news, StreamsDown):  # Its worker may have no env to describe.
                            self._make_room(max(news.streams) + 1)
                        self._news.append((number, news))
                    self._on_news()
        finally:
            del self._outboxes[number]
            self._news.append((number, None))
            if not link.is_open:
                self._on_news()

    def _make_room(self, stop: int) -> None:
        if (more := stop - self._first - self.slots) > 0:
            self._owner = np.pad(self._owner, (0, more))

    def read(self) -> Iterator[tuple[Array, Rows | StreamsDown | Reset | None]]:
        """Yield each piece of news with the slots it concerns. None means their link has ended."""
        while self._news:
            number, news = self._news.popleft()
            if news is None:
                slots = np.flatnonzero(self._owner == number)
                self._owner[slots] = -number
            else:
                slots = np.asarray(news.streams) - self._first
                if abs(former := max(self._owner[slots].tolist(), key=abs)) > number:
                    continue  # From a worker that has since been replaced.
                if 0 < former < number:  # Its old link has ended, though that news may come late.
                    self._owner[orphans := np.flatnonzero(self._owner == former)] = number
                    yield orphans, None
                self._owner[slots] = number
            yield slots, news

    def send_actions(self, slots: Array, decision: Decision) -> None:
        for outbox, own in self._split(slots):
            events = decision.events and tree_get(decision.events, own)
            outbox.post(Actions(slots[own] + self._first, tree_get(decision.action, own), events))

    def send_resets(self, slots: Array, *, scored: bool = True) -> Array:
        """Return the slots whose workers are there to be told, and so will answer."""
        told = np.zeros(len(slots), bool)
        for outbox, own in self._split(slots):
            outbox.post(Reset(slots[own] + self._first, scored))
            told[own] = True
        answering: Array = slots[told]
        return answering

    def _split(self, slots: Array) -> Iterator[tuple[Outbox, Array | slice]]:
        owners = self._owner[slots]
        numbers = set(owners.tolist())
        for number in numbers & self._outboxes.keys():
            yield self._outboxes[number], slice(None) if len(numbers) == 1 else owners == number
