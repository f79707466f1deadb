"""A learner's weights on their way out: published to those who act, and averaged for saving."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.nets.features import SCALE
from asyncrl.roles.messages import WEIGHTS, Described, Weights
from asyncrl.wire import Link, LinkBroken, Switchboard


class Publisher:
    """Sends the spaces, and then each new version of the weights, to every inference server.

    A server that is slow to read skips all but the last `versions_kept` versions.
    """

    def __init__(self, versions_kept: int = 1) -> None:
        self._described: Described | None = None
        self._published: deque[Weights] = deque(maxlen=versions_kept)
        self._bell = Bell()

    def publish(self, spaces: dict[str, Any], weights: Weights) -> None:
        """Offer a new version. Only the first call's `spaces` are used."""
        if self._described is None:
            self._described = Described(spaces)
        self._published.append(weights)
        self._bell.ring()

    async def attend(self, link: Link[Described | Weights, None]) -> None:
        """Serve one link to `WEIGHTS`."""
        await self._bell.until(lambda: self._described)
        assert self._described is not None
        await link.send(self._described)
        last_sent = -1

        def unsent() -> list[Weights]:
            return [weights for weights in self._published if weights.version > last_sent]

        async with open_tasks() as tasks:
            tasks.start_soon(link.receive)  # Nothing comes, but this notices the peer's end.
            while True:
                await self._bell.until(unsent)
                oldest = unsent()[0]
                last_sent = oldest.version
                await link.send(oldest)


async def fetch_spaces(board: Switchboard) -> Spaces:
    """Return the spaces to build a policy from, which the learner sends ahead of its weights."""
    while True:
        with suppress(LinkBroken), await board.connect(WEIGHTS) as link:
            described = await link.expect(Described)
            return Spaces.restore(described.spaces)


class Subscriber:
    """Collects the weights that the learner publishes, and rings `bell` as each version comes.

    It holds only the newest, unless it `keeps_all`.
    """

    def __init__(self, bell: Bell, *, keeps_all: bool = False) -> None:
        self._bell = bell
        self._weights: deque[Weights] = deque(maxlen=None if keeps_all else 1)

    async def follow(self, link: Link[None, Described | Weights]) -> None:
        """Read one link to `WEIGHTS`."""
        await link.expect(Described)
        while True:
            self._weights.append(await link.expect(Weights))
            self._bell.ring()

    def has(self, version: int) -> bool:
        """Say whether weights of that version, or a later one, have come."""
        return bool(self._weights) and self._weights[-1].version >= version

    def oldest_from(self, version: int) -> Weights:
        """Return the oldest weights that are not older than `version`, and forget any that are."""
        while self._weights[0].version < version:
            self._weights.popleft()
        return self._weights[0]


class WeightAverage:
    """A running mean of a policy's weights, which is what a checkpoint holds.

    Each gradient step moves the policy a little at random. A run acts with hundreds of versions in
    one episode, so its returns are those of their blend, while any one of them may play far worse.
    This is polynomial-decay averaging (Shamir and Zhang, 2013), over about the last `fraction` of
    the updates. With 0, the mean is just the newest weights.
    """

    def __init__(self, fraction: float) -> None:
        self.weights: dict[str, Array] = {}
        self._fraction = fraction
        self._updates = 0

    def add(self, weights: Mapping[str, Array], updates: int) -> None:
        """Take in the weights as they are after the run's first `updates` updates."""
        kept = 0.0
        if self._fraction and self._updates:
            kept = (self._updates / updates) ** (1 / self._fraction)
        self._updates = updates
        self.weights = {name: self._blend(name, new, kept) for name, new in weights.items()}

    def _blend(self, name: str, new: Array, kept: float) -> Array:
        """Return one array of the mean. Counts, flags and single numbers aren't averaged."""
        old = self.weights.get(name)
        if not kept or old is None or new.dtype.kind != "f" or not new.ndim:
            return new
        if name.endswith(SCALE):  # It falls by orders of size once a feature begins to vary.
            old = np.minimum(old, 2 * new)
        return np.asarray(new + kept * (old - new), new.dtype)
