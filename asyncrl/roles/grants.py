"""An acting role's end of its link to replay: requests and unrolls go out, and grants come in."""

import numpy as np

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import Unrolls
from asyncrl.data.digests import Digest
from asyncrl.data.trees import Array
from asyncrl.roles.messages import Ask, FromInference, Grant, StreamsDown
from asyncrl.wire import Link, Outbox


class Grants:
    """Tracks which streams may make an unroll. Arrays are by slot, and slot 0 is `first_stream`.

    `bell` is rung when grants come. With `prefetched_credit`, a stream may go on to make that many
    unrolls while its next grant is on its way.
    """

    def __init__(
        self, first_stream: int, slots: int, bell: Bell, *, prefetched_credit: int = 0
    ) -> None:
        self.held = np.zeros(slots, bool)
        """Whether each stream has a grant."""
        self.is_down = np.zeros(slots, bool)
        self.oldest_version = 0
        """Of the weights that the grants allow."""
        self._first_stream = first_stream
        self._bell = bell
        self._prefetched_credit = prefetched_credit
        self._credit = np.zeros(slots, np.int64)
        self._asked = np.zeros(slots, bool)  # For a grant, which has yet to come.
        self._outbox: Outbox[FromInference] = Outbox()

    @property
    def backlog(self) -> int:
        """How many messages replay has yet to take."""
        return self._outbox.backlog

    async def feed_replay(self, link: Link[FromInference, Grant]) -> None:
        """Send replay the unrolls and the requests for grants, and take its grants."""
        # What was posted for an earlier link is void: this replay knows nothing of it.
        self._outbox = Outbox()
        self._tell(StreamsDown, np.flatnonzero(self.is_down))
        self._tell(Ask, np.flatnonzero(self._asked))
        async with open_tasks() as tasks:
            tasks.start_soon(self._outbox.deliver, link)
            while True:
                grant = await link.receive()
                slots = np.array(grant.streams) - self._first_stream
                slots = slots[self._asked[slots]]
                self._asked[slots] = False
                self.held[slots] = True
                self._credit[slots] = self._prefetched_credit
                self.oldest_version = max(self.oldest_version, grant.version)
                self._bell.ring()

    def grow(self, slots: int) -> None:
        """Make room for `slots` in all."""
        padding = (0, slots - len(self.held))
        self.held = np.pad(self.held, padding)
        self.is_down = np.pad(self.is_down, padding)
        self._asked = np.pad(self._asked, padding)
        self._credit = np.pad(self._credit, padding)

    def send(self, experience: Unrolls | Digest) -> None:
        """Send replay an unroll of each of some streams, which uses up their grants."""
        self._outbox.post(experience)
        slots = experience.streams - self._first_stream
        self.held[slots] = False
        if self._prefetched_credit:
            self.ask(slots)
            self.held[slots] = self._credit[slots] > 0
            self._credit[slots] -= 1

    def ask(self, slots: Array) -> None:
        """Note that these streams are up, and ask for a grant for each that lacks one."""
        self.is_down[slots] = False
        if np.count_nonzero(self.held[slots]) < len(slots):  # Faster than `all`.
            asking = slots[~(self.held[slots] | self._asked[slots])]
            self._asked[asking] = True
            self._tell(Ask, asking)

    def give_up(self, slots: Array) -> None:
        """Give up the grants of streams that are down, so that replay doesn't wait for them."""
        self.held[slots] = False
        self._asked[slots] = False
        self.is_down[slots] = True
        self._tell(StreamsDown, slots)

    def _tell(self, kind: type[Ask | StreamsDown], slots: Array) -> None:
        if len(slots):
            self._outbox.post(kind((slots + self._first_stream).tolist()))
