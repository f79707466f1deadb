"""One guest's stay at the head, from its `Knock` to the end of its trunk."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import numpy as np

from asyncrl.cluster.messages import GOODBYE, Farewell, Share
from asyncrl.cluster.relay import no_gap, put_through
from asyncrl.cluster.shares import Refusal
from asyncrl.concurrency import open_tasks
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.listener import check_spaces
from asyncrl.roles.messages import Described, Seated
from asyncrl.wire import Link, LinkBroken, Switchboard, WireError
from asyncrl.wire.trunk import Trunk


@dataclass(frozen=True)
class Access:
    """The services that a guest may call, each with the classes of message that it may send."""

    services: Mapping[str, tuple[type, ...]] = field(default_factory=dict)
    spaces: Spaces | None = None
    """If it has envs, theirs. It may then speak for its own streams only."""
    weights_gap: Callable[[int], float] = no_gap


@dataclass(eq=False)
class Visit:
    name: str
    trunk: Trunk
    link: Link | None = None
    share: Share | None = None
    roles: Collection[str] = ()
    access: Access | None = None
    """Once the guest has been admitted."""
    is_dismissed: bool = False
    ended: anyio.Event = field(default_factory=anyio.Event)

    async def dismiss(self, farewell: Farewell) -> None:
        """Say farewell, and give the guest a moment for its last tally."""
        if not self.is_dismissed and self.link:
            self.is_dismissed = True
            with anyio.move_on_after(GOODBYE), suppress(LinkBroken):
                await self.link.send(farewell)
                await self.ended.wait()
            self.trunk.close()
        elif not self.link:
            self.is_dismissed = True
            self.trunk.close()

    async def put_calls_through(self, board: Switchboard) -> None:
        """Join the guest's links to our services, until its trunk ends."""
        async with open_tasks() as tasks:
            while True:
                name, link = await self.trunk.accept()
                if self.access is None or name not in self.access.services:
                    raise WireError(f"it may not call {name!r}")
                vet = partial(self._vet, self.access, name)
                tasks.start_soon(put_through, board, name, link, vet, self.access.weights_gap)

    def _vet(self, access: Access, service: str, message: Any) -> None:
        if not isinstance(message, access.services[service]):
            raise WireError(f"it sent a {type(message).__name__} to '{service}'")
        if access.spaces is None or self.share is None:
            return
        own = self.share.indices
        if isinstance(message, Described):
            is_own = Spaces.restore(message.spaces) == access.spaces and message.stop <= own.stop
        elif isinstance(message, Seated):
            is_own = message.first == own.start
        elif hasattr(message, "streams"):
            streams = np.asarray(message.streams)
            is_own = streams.dtype.kind == "i" and streams.ndim == 1 and len(streams) > 0
            is_own = is_own and own.start <= streams.min() and streams.max() < own.stop
        else:
            is_own = not hasattr(message, "index") or message.index in self.share.numbers
        if not is_own:
            raise WireError(f"its {type(message).__name__} is not about the envs that it has")


def check_guests_spaces(expected: Spaces | None, spaces: Spaces) -> None:
    try:
        check_spaces(expected, spaces)
    except UsageError as error:
        raise Refusal(str(error)) from None
