"""The streams of `serve`'s clients: one for each agent, from a fixed number that all share."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, Protocol

from asyncrl.data.trees import Array, Tree
from asyncrl.deploy.messages import Observation
from asyncrl.deploy.session import Session
from asyncrl.deploy.spec import SessionSpec
from asyncrl.stats.faults import Fault

OnAction = Callable[[Any, dict[str, Array], int], None]
"""Takes a stream's action, the events of its whole batch, and its row in that batch."""


@dataclass(eq=False, slots=True)
class Stream:
    """A series of episodes, which one client plays one at a time."""

    number: int
    """A later client may be given the same."""
    client: int
    """The number of its connection, which no other ever has."""
    session: Session
    is_real_time: bool = False
    """Whether its client can't wait for an answer."""
    awaits_action: bool = False
    """Whether the responder has yet to answer its last observation."""
    is_whole: bool = True
    """Whether its episode has been seen from the start."""
    episode_return: float = 0.0
    """So far, in the client's own rewards."""
    given: Any = None
    """The action that the client was last given."""
    taken: Tree | None = None
    """What it took instead, if anything, as a batch of one."""


class Responder(Protocol):
    """Whatever chooses the actions of clients' streams."""

    def request(self, stream: Stream, observation: Observation, on_action: OnAction) -> None:
        """Have `on_action` called once, even for a last observation, whose action goes unused."""

    def release(self, stream: Stream) -> None:
        """Hear that a stream has been given up. No request of its is waiting."""


class StreamPool:
    """Hands out up to `capacity` streams, the lowest numbers first, and takes them back."""

    def __init__(
        self,
        spec: SessionSpec,
        responder: Responder,
        *,
        capacity: int,
        on_fault: Callable[[Fault], None],
    ) -> None:
        self.spec = spec
        self.responder = responder
        self.capacity = capacity
        self._on_fault = on_fault
        self._free = list(range(capacity))
        self._in_use: set[Stream] = set()

    @property
    def free(self) -> int:
        """How many more streams there can be."""
        return len(self._free)

    def open(self, client: int) -> Stream:
        """Return a new stream, if any is `free`."""
        session = Session(self.spec, self._on_fault)
        stream = Stream(heappop(self._free), client, session)
        self._in_use.add(stream)
        return stream

    def release(self, stream: Stream) -> None:
        """Take a stream back, and close its session."""
        self._in_use.remove(stream)
        heappush(self._free, stream.number)
        self.responder.release(stream)
        try:
            stream.session.close()
        except Exception as error:
            self._on_fault(Fault.of("a client's episode", error))

    def close(self) -> None:
        """Take back every stream."""
        for stream in list(self._in_use):
            self.release(stream)
