"""One guest's stay at the head, from its `Hello` to the end of its trunk."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio

from asyncrl.cluster.allocation import Refusal
from asyncrl.cluster.protocol import GOODBYE, Allocation, Goodbye
from asyncrl.cluster.proxy import put_through
from asyncrl.cluster.validation import Access
from asyncrl.concurrency import open_tasks
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.roles.worker_reports import check_spaces
from asyncrl.wire import Link, LinkBroken, Service, Switchboard, WireError
from asyncrl.wire.trunk import Trunk


@dataclass(eq=False)
class GuestSession:
    name: str
    trunk: Trunk
    link: Link | None = None
    allocation: Allocation | None = None
    roles: Collection[str] = ()
    access: Access | None = None
    """Once the guest has been admitted."""
    is_dismissed: bool = False
    ended: anyio.Event = field(default_factory=anyio.Event)

    async def dismiss(self, goodbye: Goodbye) -> None:
        """Say farewell, and give the guest a moment for its last tally."""
        if self.is_dismissed:
            return
        self.is_dismissed = True
        if self.link:
            with anyio.move_on_after(GOODBYE), suppress(LinkBroken):
                await self.link.send(goodbye)
                await self.ended.wait()
        self.trunk.close()

    async def put_calls_through(self, board: Switchboard) -> None:
        """Join the guest's links to our services, until its trunk ends."""
        async with open_tasks() as tasks:
            while True:
                name, link = await self.trunk.accept()
                if (
                    not (self.access and self.allocation)
                    or Service(name) not in self.access.services
                ):
                    raise WireError(f"it may not call {name!r}")
                validate = partial(self.access.validate, self.allocation, Service(name))
                tasks.start_soon(put_through, board, name, link, validate, self.access.weights_gap)


def check_guests_spaces(expected: Spaces | None, spaces: Spaces) -> None:
    try:
        check_spaces(expected, spaces)
    except UsageError as error:
        raise Refusal(str(error)) from None
