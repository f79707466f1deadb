"""Both ends of `CHUNKS`, by which replay on a guest keeps its rows in the head's folder."""

from typing import Any

from asyncrl.replay.archive import ChunkStore
from asyncrl.roles.answers import Answer
from asyncrl.roles.messages import CHUNKS
from asyncrl.wire import Link, Switchboard


class RemoteChunkStore:
    def __init__(self, board: Switchboard) -> None:
        self._board = board

    async def put(self, data: bytes) -> int:
        return int(await self._ask(data))

    async def get(self, number: int) -> bytes:
        return bytes(await self._ask(number))

    async def _ask(self, request: bytes | int) -> Any:
        with await self._board.connect(CHUNKS) as link:
            await link.send(request)
            answer: Answer = await link.receive()
        if answer.error is not None:
            raise OSError(answer.error)
        return answer.value


async def serve_chunks(chunk_store: ChunkStore, link: Link) -> None:
    request = await link.receive()
    try:
        answer = Answer(
            await (chunk_store.put if isinstance(request, bytes) else chunk_store.get)(request)
        )
    except OSError as error:
        answer = Answer(None, str(error))
    await link.send(answer)
