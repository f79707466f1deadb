"""The learner's end of `WEIGHTS`."""

from collections import deque
from typing import Any

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.roles.messages import Described, Weights
from asyncrl.wire import Link


class Publisher:
    """A server that is slow to read skips all but the last `depth` versions."""

    def __init__(self, depth: int = 1) -> None:
        self._described: Described | None = None
        self._published: deque[Weights] = deque(maxlen=depth)
        self._bell = Bell()

    def publish(self, spaces: dict[str, Any], weights: Weights) -> None:
        self._described = self._described or Described(spaces)
        self._published.append(weights)
        self._bell.ring()

    async def attend(self, link: Link) -> None:
        await self._bell.until(lambda: self._described)
        await link.send(self._described)
        sent = -1

        def unsent() -> Weights | None:
            return next((weights for weights in self._published if weights.version > sent), None)

        async with open_tasks() as tasks:
            tasks.start_soon(link.receive)  # Nothing comes, but this notices the peer's end.
            while True:
                await self._bell.until(unsent)
                if weights := unsent():
                    sent = weights.version
                    await link.send(weights)
