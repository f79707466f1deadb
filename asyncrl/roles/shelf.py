"""Both ends of `SHELF`, by which replay on a guest keeps its rows in the head's folder."""

from typing import Any

from asyncrl.replay.archive import Shelf
from asyncrl.roles.answers import Answer
from asyncrl.roles.messages import SHELF
from asyncrl.wire import Link, Switchboard


class DistantShelf:
    def __init__(self, board: Switchboard) -> None:
        self._board = board

    async def put(self, data: bytes) -> int:
        return int(await self._ask(data))

    async def get(self, number: int) -> bytes:
        return bytes(await self._ask(number))

    async def _ask(self, request: bytes | int) -> Any:
        with await self._board.connect(SHELF) as link:
            await link.send(request)
            answer: Answer = await link.receive()
        if answer.error is not None:
            raise OSError(answer.error)
        return answer.value


async def attend_shelf(shelf: Shelf, link: Link) -> None:
    request = await link.receive()
    try:
        answer = Answer(await (shelf.put if isinstance(request, bytes) else shelf.get)(request))
    except OSError as error:
        answer = Answer(None, str(error))
    await link.send(answer)
