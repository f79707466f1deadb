"""A chunk store across hosts, by which replay on a guest keeps its files in the head's folder."""

from typing import Any

from asyncrl.replay.archive import ChunkStore
from asyncrl.roles.answers import Answer
from asyncrl.roles.messages import CHUNKS
from asyncrl.wire import Link, Switchboard


class RemoteChunkStore:
    """The guest's end: a `ChunkStore` that passes each call to the head."""

    def __init__(self, board: Switchboard) -> None:
        self._board = board

    async def put(self, data: bytes) -> int:
        return int(await self._call(data))

    async def get(self, number: int) -> bytes:
        return bytes(await self._call(number))

    async def _call(self, request: bytes | int) -> Any:
        with await self._board.connect(CHUNKS) as link:
            await link.send(request)
            answer = await link.receive()
        if answer.error is not None:
            raise OSError(answer.error)
        return answer.value


async def serve_chunks(store: ChunkStore, link: Link[Answer, bytes | int]) -> None:
    """The head's end: answer one request, to store bytes or to fetch them by their number."""
    request = await link.receive()
    try:
        if isinstance(request, bytes):
            answer = Answer(await store.put(request))
        else:
            answer = Answer(await store.get(request))
    except OSError as error:
        answer = Answer(None, str(error))
    await link.send(answer)
