"""Links over connected stream sockets."""

import socket
from abc import abstractmethod
from typing import Any

import anyio
from anyio.abc import TaskGroup

from asyncrl.wire.codec import WireError, decode, encode
from asyncrl.wire.frames import MAX_FRAME, frame
from asyncrl.wire.links import WINDOW, Link
from asyncrl.wire.pipes import Pipe

MESSAGE, REFUND = 0, 1


def socket_link(sock: socket.socket, tasks: TaskGroup, max_frame: int = MAX_FRAME) -> Link:
    """Make a link of `sock`, which it then owns. Its I/O runs in `tasks` until it ends."""
    link = _SocketLink(Pipe(sock, max_frame))
    tasks.start_soon(link.pump)
    return link


class PipeLink(Link):
    """A link whose messages go through `pipe`, which it may share with others."""

    copies = True

    def __init__(self, pipe: Pipe) -> None:
        super().__init__()
        self._pipe = pipe

    def offer(self, message: Any) -> bool:
        if possible := self._credits > 0 and self.is_open and not self._pipe.unsent:
            self._spend_credit(message)
        return possible

    def take(self, payload: bytes) -> None:
        """Deliver an encoded message that has come."""
        if len(self._inbox) + self._taken >= WINDOW:
            raise WireError("the peer sent more messages than it had credit for")
        self._on_message(decode(payload))

    @abstractmethod
    def _frame(self, kind: int, payload: bytes) -> bytes: ...

    def _spend_credit(self, message: Any) -> None:
        data = self._frame(MESSAGE, encode(message))
        self._credits -= 1
        self._pipe.write(data)

    async def _transmit(self, message: Any) -> None:
        self._spend_credit(message)
        await self._pipe.drained.until(lambda: not self._pipe.unsent or not self.is_open)
        if self._pipe.unsent:
            self._check_open()

    def _refund(self) -> None:
        self._pipe.write(self._frame(REFUND, b""))

    def _on_break(self, reason: str) -> None:
        super()._on_break(reason)
        self._pipe.drained.ring()


class _SocketLink(PipeLink):
    """A link that has a socket to itself."""

    def __init__(self, pipe: Pipe) -> None:
        super().__init__(pipe)
        self._scope = anyio.CancelScope()

    async def pump(self) -> None:
        reason = "the peer closed the link"
        try:
            with self._scope:
                await self._pipe.run(self._on_frame)
        except (OSError, WireError) as error:
            reason = str(error)
        finally:
            self._on_break(reason)

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == MESSAGE:
            self.take(payload)
        elif kind == REFUND:
            self._on_refund()
        else:
            raise WireError(f"unknown kind of frame {kind}")

    def _frame(self, kind: int, payload: bytes) -> bytes:
        return frame(kind, payload, self._pipe.max_frame)

    def _hang_up(self) -> None:
        self._scope.cancel()
