"""Make a service on another host look like one of this host's own."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.roles.messages import WEIGHTS, Described, Weights
from asyncrl.roles.weights import Publisher
from asyncrl.wire import Link, LinkBroken, Switchboard, splice
from asyncrl.wire.trunk import Trunk

Route = Callable[[], Awaitable[Trunk]]
"""Waits until there is a trunk that is up, and returns it."""


def no_gap(size: int) -> float:
    """Return the seconds to wait after sending weights of `size` bytes to a host."""
    return 0.0


async def forward(services: Iterable[str], route: Route, board: Switchboard) -> None:
    """Serve `services` until cancelled, by passing each of their links on over `route`."""

    async def pass_on(name: str) -> None:
        async def handle(near: Link) -> None:
            trunk = await route()
            if near.is_open:  # What one said who has since gone might undo its successor's words.
                with trunk.open(name) as far:
                    await splice(near, far)

        await board.serve(name, handle)

    async with open_tasks() as tasks:
        for name in services:
            if name == WEIGHTS.name:
                tasks.start_soon(_mirror_weights, route, board)
            else:
                tasks.start_soon(pass_on, name)


async def put_through(
    board: Switchboard,
    name: str,
    far: Link,
    validate: Callable[[Any], None] = lambda message: None,
    weights_gap: Callable[[int], float] = no_gap,
) -> None:
    """The other end of `forward`: join a link that has come to this host's service `name`."""
    with far, suppress(LinkBroken), await board.connect(name) as near:
        await (
            _feed_mirror(near, far, weights_gap)
            if name == WEIGHTS.name
            else splice(near, far, validate)
        )


async def _mirror_weights(route: Route, board: Switchboard) -> None:
    """Weights cross once for a whole host. Each is asked for, so none grows old in a queue."""
    while True:
        with suppress(LinkBroken), (await route()).open(WEIGHTS.name) as link:
            described: Described = await link.receive()
            publisher = Publisher()
            async with open_tasks() as tasks:
                tasks.start_soon(board.serve, WEIGHTS, publisher.attend)
                while True:
                    await link.send(None)
                    publisher.publish(described.spaces, await link.receive())


async def _feed_mirror(source: Link, mirror: Link, gap: Callable[[int], float]) -> None:
    newest: deque[Weights] = deque(maxlen=1)
    bell = Bell()

    async def follow() -> None:
        while True:
            newest.append(await source.receive())
            bell.ring()

    await mirror.send(await source.receive())
    async with open_tasks() as tasks:
        tasks.start_soon(follow)
        while True:
            await mirror.receive()
            await bell.until(lambda: newest)
            await mirror.send(weights := newest.pop())
            await anyio.sleep(gap(sum(array.nbytes for array in weights.arrays.values())))
