"""Make a service or a role on another host look like one of this host's own.

Roles find each other by service name on their host's switchboard, and know nothing of hosts.
`proxy_services` serves a name here, and passes each link on over a trunk. At the other end,
`serve_proxy_link` joins that link to the real service. Head and guests use both.
`RemotePlacement` swaps one of the head's roles for such a proxy while a guest holds it.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.roles.messages import WEIGHTS, Described, Weights
from asyncrl.roles.weights import Publisher
from asyncrl.runtime.system import Role
from asyncrl.wire import Link, LinkBroken, Switchboard, splice
from asyncrl.wire.trunk import Trunk

Route = Callable[[], Awaitable[Trunk]]
"""A function that waits until a trunk to the other host is up, and returns it."""


async def proxy_services(services: Iterable[str], route: Route, board: Switchboard) -> None:
    """Serve `services` until cancelled, by passing each of their links on over `route`."""

    async def pass_on(name: str, local: Link) -> None:
        trunk = await route()
        # A client may have gone during the wait. Its messages could undo those of its successor.
        if local.is_open:
            with trunk.open(name) as remote:
                await splice(local, remote)

    async with open_tasks() as tasks:
        for name in services:
            if name == WEIGHTS.name:
                tasks.start_soon(_mirror_weights, route, board)
            else:
                tasks.start_soon(board.serve, name, partial(pass_on, name))


async def serve_proxy_link(
    board: Switchboard,
    name: str,
    remote: Link,
    validate: Callable[[object], None] = lambda message: None,
    weights_gap: Callable[[int], float] = lambda size: 0.0,
) -> None:
    """Join a link from another host's proxy to this host's service `name`, until either ends.

    `validate` sees each message before the service does. `weights_gap` gives the seconds to wait
    after sending weights of so many bytes.
    """
    with remote, suppress(LinkBroken), await board.connect(name) as local:
        if name == WEIGHTS.name:
            await _feed_mirror(local, remote, weights_gap)
        else:
            await splice(local, remote, validate)


async def _mirror_weights(route: Route, board: Switchboard) -> NoReturn:
    """Serve `WEIGHTS` from a local copy, so that they cross the network once for a whole host.

    Each version is asked for, by sending None, so that none grows old in a queue.
    """
    while True:
        with suppress(LinkBroken), (await route()).open(WEIGHTS.name) as link:
            described: Described = await link.receive()
            publisher = Publisher()
            async with open_tasks() as tasks:
                tasks.start_soon(board.serve, WEIGHTS, publisher.attend)
                while True:
                    await link.send(None)
                    weights: Weights = await link.receive()
                    publisher.publish(described.spaces, weights)


async def _feed_mirror(
    source: Link, mirror: Link[Described | Weights, None], gap: Callable[[int], float]
) -> None:
    """Answer each request of another host's `_mirror_weights` with the newest weights."""
    newest: deque[Weights] = deque(maxlen=1)
    bell = Bell()

    async def follow_source() -> NoReturn:
        while True:
            newest.append(await source.receive())
            bell.ring()

    described: Described = await source.receive()
    await mirror.send(described)
    async with open_tasks() as tasks:
        tasks.start_soon(follow_source)
        while True:
            await mirror.receive()
            await bell.until(lambda: newest)
            weights = newest.pop()
            await mirror.send(weights)
            await anyio.sleep(gap(sum(array.nbytes for array in weights.arrays.values())))


@dataclass(frozen=True)
class _Holder:
    """The guest that holds a role."""

    name: str
    trunk: Trunk

    async def route(self) -> Trunk:
        if self.trunk.reason is not None:  # It has ended, so the role is about to be taken back.
            await anyio.sleep_forever()
        return self.trunk


class RemotePlacement:
    """Runs each of `roles` on the head until a guest takes it over, and again once that has gone.

    A role never runs in two places: a guest's links all end before its role is taken back.
    """

    def __init__(self, roles: list[str]) -> None:
        self.roles = roles
        self._holders: dict[str, _Holder] = {}
        self._bell = Bell()

    def hand_over(self, role: str, guest: str, trunk: Trunk) -> None:
        """Stop `role` here, and pass its services on to the guest at the end of `trunk`."""
        self._holders[role] = _Holder(guest, trunk)
        self._bell.ring()

    def take_back(self, role: str) -> None:
        """Undo `hand_over`."""
        del self._holders[role]
        self._bell.ring()

    def is_on_guest(self, role: str) -> bool:
        return role in self._holders

    async def run(
        self,
        role: Role,
        run_here: Callable[[Actor], Awaitable[object]],
        open_board: Callable[[], AbstractAsyncContextManager[Switchboard]],
        actor: Actor,
    ) -> None:
        """Be the role's actor: run it here, or be a proxy for it, and change over as it moves."""
        while True:
            holder = self._holders.get(role.name)
            async with open_tasks() as tasks:
                tasks.start_soon(self._cancel_on_move, role.name, holder, tasks.cancel_scope)
                if holder:
                    actor.detail = f"on {holder.name}"
                    async with open_board() as board:
                        await proxy_services(role.service_names, holder.route, board)
                elif role.place == "guest":
                    actor.detail = "awaits a guest"
                    await anyio.sleep_forever()
                else:
                    actor.detail = ""
                    await run_here(actor)
                tasks.cancel_scope.cancel()
                return

    async def _cancel_on_move(
        self, role: str, holder: _Holder | None, scope: anyio.CancelScope
    ) -> None:
        await self._bell.until(lambda: self._holders.get(role) is not holder)
        scope.cancel()
