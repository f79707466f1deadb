"""Replay's end of `UNROLLS`: takes each stream's unrolls in order, and passes its grants back."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from asyncrl.concurrency import open_tasks
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Unrolls
from asyncrl.replay.gate import Gate
from asyncrl.replay.queue import UnrollQueue
from asyncrl.roles.messages import Ask, Grant, StreamsDown
from asyncrl.wire import Link, Outbox


class Grants:
    """`pacer` decides who may step. `on_change` is called after each message."""

    def __init__(
        self,
        pacer: Gate | UnrollQueue,
        on_unrolls: Callable[[Any, Link], None],
        on_change: Callable[[], None],
    ) -> None:
        self._pacer = pacer
        self._on_unrolls = on_unrolls
        self._on_change = on_change
        self._owners: dict[int, Outbox] = {}

    async def attend(self, link: Link) -> None:
        outbox = Outbox()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(outbox.deliver, link)
                while True:
                    match await link.receive():
                        case Ask(streams):
                            self._owners |= dict.fromkeys(streams, outbox)
                            self._pacer.ask(streams)
                        case StreamsDown(streams):
                            own = [s for s in streams if self._owners.get(s, outbox) is outbox]
                            self._pacer.forget(own)  # Another's word may be out of date.
                        case Unrolls() | Digest() as unrolls:
                            self._on_unrolls(unrolls, link)
                    self._on_change()
        finally:
            self._pacer.forget([s for s, owner in self._owners.items() if owner is outbox])
            self._on_change()

    def send(self) -> None:
        """Send the grants that are due."""
        streams, version = self._pacer.grant()
        by_owner = defaultdict(list)
        for stream in streams:
            by_owner[self._owners[stream]].append(stream)
        for owner, own in by_owner.items():
            owner.post(Grant(own, version))
