"""Roles that run here until a guest takes them over, and again once it has gone."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

import anyio

from asyncrl.actors import Actor
from asyncrl.cluster.proxy import forward
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.runtime.system import Role
from asyncrl.wire import Switchboard
from asyncrl.wire.trunk import Trunk


class RemotePlacement:
    """A role never runs in two places: a guest's links all end before its role is taken back."""

    def __init__(self, roles: list[str]) -> None:
        self.roles = roles
        self._holders: dict[str, tuple[str, Trunk]] = {}
        self._bell = Bell()

    def lend(self, role: str, guest: str, trunk: Trunk) -> None:
        self._holders[role] = guest, trunk
        self._bell.ring()

    def take_back(self, role: str) -> None:
        del self._holders[role]
        self._bell.ring()

    async def run(
        self,
        role: Role,
        run_here: Callable[[Actor], Awaitable[object]],
        open_board: Callable[[], AbstractAsyncContextManager[Switchboard]],
        actor: Actor,
    ) -> None:
        """Run the role here, if it may, or forward its services to the guest that holds it."""
        here = None if role.place == "guest" else run_here

        async def work(holder: tuple[str, Trunk] | None) -> None:
            async def route() -> Trunk:
                assert holder is not None
                if holder[1].reason is not None:  # The role is about to be taken back.
                    await anyio.sleep_forever()
                return holder[1]

            actor.detail = f"on {holder[0]}" if holder else "" if here else "awaits a guest"
            if holder:
                async with open_board() as board:
                    await forward(role.service_names, route, board)
            await (here(actor) if here else anyio.sleep_forever())

        async def end_at_a_move(holder: object, scope: anyio.CancelScope) -> None:
            await self._bell.until(lambda: self._holders.get(role.name) is not holder)
            scope.cancel()

        while True:
            async with open_tasks() as tasks:
                holder = self._holders.get(role.name)
                tasks.start_soon(end_at_a_move, holder, tasks.cancel_scope)
                await work(holder)
                return tasks.cancel_scope.cancel()
