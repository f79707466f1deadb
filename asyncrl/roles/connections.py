"""The serving end of `ACTIONS`: the links to workers, and which of them has which stream."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from asyncrl.concurrency import open_tasks
from asyncrl.data import Decision, Rows
from asyncrl.data.trees import Array, tree_get
from asyncrl.roles.messages import Actions, Described, FromWorker, Reset, StreamsDown, ToWorker
from asyncrl.wire import Link, Outbox

WorkerMessage = Rows | StreamsDown | Reset | None
"""What a worker says about some of its streams. None stands for the end of its link."""


class WorkerConnections:
    """Receives the workers' messages for whoever acts, and sends each action to the right worker.

    Messages are queued until they are read, so that none changes a row that a policy is acting on.
    A worker sends little but answers, which bounds the queue. `on_message` is called as each comes.

    A slot is a stream's index in `streams`. Those of guests' streams come after them.
    """

    def __init__(self, streams: range, on_message: Callable[[], None]) -> None:
        self.described: Described | None = None
        """The latest description of a worker's envs."""
        self._first_stream = streams.start
        self._on_message = on_message
        self._last_link = 0  # Links are numbered from 1, as they come.
        self._outboxes: dict[int, Outbox[ToWorker]] = {}  # Of the open links, by number.
        # The number of each slot's link, negated once that has ended. It is 0 before the first.
        self._link_of = np.zeros(len(streams), np.int64)
        self._messages: deque[tuple[int, WorkerMessage]] = deque()  # Each with its link's number.

    def __len__(self) -> int:
        """Return how many workers are linked."""
        return len(self._outboxes)

    @property
    def slots(self) -> int:
        """How many slots there are. It grows when a guest brings more streams."""
        return len(self._link_of)

    @property
    def linked_streams(self) -> int:
        """How many streams have a worker, by the messages that have been read."""
        return int(np.count_nonzero(self._link_of > 0))

    def linked_slots(self) -> Array:
        """Return the slots of the workers that are linked."""
        return np.flatnonzero(np.isin(self._link_of, list(self._outboxes)))

    @property
    def has_messages(self) -> bool:
        """Whether any message waits to be read."""
        return bool(self._messages)

    async def attend(self, link: Link[ToWorker, FromWorker]) -> None:
        """Queue one worker's messages, and deliver what is sent to it, until its link ends."""
        self._last_link += 1
        number = self._last_link
        outbox: Outbox[ToWorker] = Outbox()
        self._outboxes[number] = outbox
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(outbox.deliver, link)
                while True:
                    message = await link.receive()
                    if isinstance(message, Described):
                        self.described = message
                        self._make_room(message.stop)
                    else:
                        if isinstance(message, StreamsDown):  # It may have no env to describe.
                            self._make_room(max(message.streams) + 1)
                        self._messages.append((number, message))
                    self._on_message()
        finally:
            del self._outboxes[number]
            self._messages.append((number, None))
            if not link.is_open:  # Otherwise it is this end that is stopping.
                self._on_message()

    def read(self) -> Iterator[tuple[Array, WorkerMessage]]:
        """Yield each queued message, after the slots that it is about.

        A stream belongs to the newest link that has spoken of it.
        """
        while self._messages:
            number, message = self._messages.popleft()
            if message is None:
                slots = np.flatnonzero(self._link_of == number)
                self._link_of[slots] = -number
            else:
                slots = np.asarray(message.streams) - self._first_stream
                former = max(self._link_of[slots].tolist(), key=abs)
                if abs(former) > number:
                    continue  # It is from a worker that has since been replaced.
                if 0 < former < number:  # The old link has ended, though word of it may come late.
                    orphans = np.flatnonzero(self._link_of == former)
                    self._link_of[orphans] = number
                    yield orphans, None
                self._link_of[slots] = number
            yield slots, message

    def send_actions(self, slots: Array, decision: Decision) -> None:
        """Send each worker its part of a decision, which has a row for each of `slots`."""
        for outbox, own in self._split_by_worker(slots):
            streams = slots[own] + self._first_stream
            events = tree_get(decision.events, own) if decision.events else decision.events
            outbox.post(Actions(streams, tree_get(decision.action, own), events))

    def send_resets(self, slots: Array, *, scored: bool = True) -> Array:
        """Have the envs begin new episodes. Return the slots whose workers are there to echo it."""
        is_told = np.zeros(len(slots), bool)
        for outbox, own in self._split_by_worker(slots):
            outbox.post(Reset(slots[own] + self._first_stream, scored))
            is_told[own] = True
        told: Array = slots[is_told]
        return told

    def _make_room(self, stop: int) -> None:
        """See that every stream before `stop` has a slot."""
        missing = stop - self._first_stream - self.slots
        if missing > 0:
            self._link_of = np.pad(self._link_of, (0, missing))

    def _split_by_worker(self, slots: Array) -> Iterator[tuple[Outbox[ToWorker], Array | slice]]:
        """Yield each linked worker's outbox, with the index that picks its own out of `slots`."""
        links = self._link_of[slots]
        numbers = set(links.tolist())
        for number in numbers & self._outboxes.keys():
            own = slice(None) if len(numbers) == 1 else links == number
            yield self._outboxes[number], own
