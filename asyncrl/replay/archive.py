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
# The limits of one file, whose rows are copied out of the buffer in one go.
_MAX_BYTES = 1 << 25
_MAX_ROWS = 1 << 16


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
        """Write `data` to a new file, which appears whole or not at all, and return its number."""
        return await anyio.to_thread.run_sync(self._write, data)

    async def get(self, number: int) -> bytes:
        """Read the file with this number."""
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
    """Saves one buffer's rows in a chunk store, and loads them.

    Each row is written only once. Rows may be added to the buffer while it is being saved.
    """

    def __init__(self, chunk_store: ChunkStore, buffer: Buffer) -> None:
        self._chunk_store = chunk_store
        self._buffer = buffer
        self._files: list[dict[str, Any]] = []
        self._written = 0  # The first id that is in no file.

    async def save(self) -> dict[str, Any]:
        """Write the rows that are new, and return all else that `load` needs."""
        storage = self._buffer.storage
        state = self._buffer.save()
        held = storage.ids
        rows_per_file = min(_MAX_BYTES // (storage.row_bytes + 1) + 1, _MAX_ROWS)
        while True:
            # The oldest rows may have been evicted while the last file was being written.
            start = max(self._written, storage.ids.start)
            if start >= held.stop:
                break
            ids = range(start, min(start + rows_per_file, held.stop))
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
    """Return the contents of a file of these rows, and its checksum."""
    data = encode({"format": FORMAT, "rows": rows})
    return data, hashlib.sha256(data).hexdigest()


def _unpack(data: bytes, file: Mapping[str, Any]) -> Any:
    """Return the rows in `data`, once it has matched the checksum in the entry `file`."""
    path = _path(Path("replay"), file["number"])
    if hashlib.sha256(data).hexdigest() != file["sha256"]:
        raise ValueError(f"{path} does not match its checksum")
    contents = decode(data)
    if contents["format"] > FORMAT:
        raise UsageError(f"{path} has replay format {contents['format']}. Upgrade asyncrl.")
    return contents["rows"]


def prune(folder: Path, needed: Iterable[int]) -> None:
    """Remove the files that no checkpoint needs.

    Those that are newer than all the `needed` ones stay, since the next checkpoint may list them.
    """
    kept = set(needed)
    newest = max(kept, default=0)
    for path in own_files(folder):
        if int(path.stem) < newest and int(path.stem) not in kept:
            path.unlink()


def own_files(folder: Path) -> list[Path]:
    """List the files of rows in `folder`. They are told from others' by their first bytes."""
    empty_file, _ = _pack({})
    header = empty_file[:-1]  # The last byte is the empty mapping of rows.
    ours = []
    for number in sorted(_numbered(folder)):
        path = _path(folder, number)
        with suppress(OSError):
            if not path.is_symlink() and path.is_file():
                with path.open("rb") as file:
                    if file.read(len(header)) == header:
                        ours.append(path)
    return ours


def _numbered(folder: Path) -> list[int]:
    return [int(path.stem) for path in folder.glob("*.msgpack") if path.stem.isdecimal()]


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.msgpack"
