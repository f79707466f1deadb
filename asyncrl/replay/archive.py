"""Keep a buffer's rows on disk, in files that are written once. See docs/formats.md."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import anyio

from asyncrl.errors import UsageError
from asyncrl.files import create_file, open_draft, sync_folder
from asyncrl.replay.buffer import Buffer
from asyncrl.wire import decode, encode

FORMAT = 1
_MAX_BYTES, _MAX_ROWS = 1 << 25, 1 << 16  # Of a file, which is copied in one go.


class ChunkStore(Protocol):
    """A place for numbered files of rows, each written once. Both methods raise `OSError`."""

    async def put(self, data: bytes) -> int:
        """Keep `data` durably, and return its number."""

    async def get(self, number: int) -> bytes:
        """Return what `put` kept under `number`."""


class FolderChunkStore:
    """A `ChunkStore` in a folder of this host."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def put(self, data: bytes) -> int:
        return await anyio.to_thread.run_sync(self._write, data)

    async def get(self, number: int) -> bytes:
        return await anyio.to_thread.run_sync(_path(self._folder, number).read_bytes)

    def _write(self, data: bytes) -> int:
        self._folder.mkdir(exist_ok=True)
        number = max(_numbered(self._folder), default=0) + 1
        with open_draft(self._folder) as draft:
            create_file(draft, data)
            draft.rename(_path(self._folder, number))
        sync_folder(self._folder)
        return number


class Archive:
    """Saves one buffer's rows in a chunk store, and loads them. It may change during a save."""

    def __init__(self, chunk_store: ChunkStore, buffer: Buffer) -> None:
        self._chunk_store = chunk_store
        self._buffer = buffer
        self._files: list[dict[str, Any]] = []
        self._written = 0  # The first id that is in no file.

    async def save(self) -> dict[str, Any]:
        """Write the rows that are new, and return all else that `load` needs."""
        storage, state = self._buffer.storage, self._buffer.save()
        held, size = storage.ids, min(_MAX_BYTES // (storage.row_bytes + 1) + 1, _MAX_ROWS)
        while (start := max(self._written, storage.ids.start)) < held.stop:
            ids = range(start, min(start + size, held.stop))
            data, checksum = await anyio.to_thread.run_sync(_pack, self._buffer.export(ids))
            file = {"number": await self._chunk_store.put(data), "sha256": checksum}
            self._files.append(file | {"start": ids.start, "stop": ids.stop})
            self._written = ids.stop
        self._files = [file for file in self._files if file["stop"] > held.start]
        return {"files": list(self._files), "stop": held.stop, "buffer": state}

    async def load(self, state: Mapping[str, Any]) -> list[str]:
        """Fill the empty buffer. Return what was wrong with each file that had to be left out."""
        problems = []
        for file in state["files"]:
            try:
                data = await self._chunk_store.get(file["number"])
                rows = await anyio.to_thread.run_sync(_unpack, data, file)
            except (OSError, ValueError) as error:
                problems.append(f"left out {file['stop'] - file['start']:,} rows: {error}")
            else:
                self._buffer.restore(range(file["start"], file["stop"]), rows)
                self._files.append(file)
        self._buffer.skip_to(state["stop"])
        self._buffer.load(state["buffer"])
        self._written = state["stop"]
        return problems


def _pack(rows: Mapping[str, Any]) -> tuple[bytes, str]:
    data = encode({"format": FORMAT, "rows": rows})
    return data, hashlib.sha256(data).hexdigest()


def _unpack(data: bytes, file: Mapping[str, Any]) -> Any:
    path = _path(Path("replay"), file["number"])
    if hashlib.sha256(data).hexdigest() != file["sha256"]:
        raise ValueError(f"{path} does not match its checksum")
    if (contents := decode(data))["format"] > FORMAT:
        raise UsageError(f"{path} has replay format {contents['format']}. Upgrade asyncrl.")
    return contents["rows"]


def prune(folder: Path, needed: Iterable[int]) -> None:
    """Remove the files that no checkpoint needs, but none newer, which the next one may."""
    kept = set(needed)
    newest = max(kept, default=0)
    for path in own_files(folder):
        if int(path.stem) < newest and int(path.stem) not in kept:
            path.unlink()


def own_files(folder: Path) -> list[Path]:
    """List the files in `folder` that begin as ours do."""
    start = _pack({})[0][:-1]
    own = []
    for number in sorted(_numbered(folder)):
        with suppress(OSError):
            if not (path := _path(folder, number)).is_symlink() and path.is_file():
                with path.open("rb") as file:
                    own += [path] if file.read(len(start)) == start else []
    return own


def _numbered(folder: Path) -> list[int]:
    return [int(path.stem) for path in folder.glob("*.msgpack") if path.stem.isdecimal()]


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.msgpack"
