"""Write files so that neither a kill nor a full disk leaves half of something."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def write_durably(path: Path, data: bytes) -> None:
    """Write a file, and wait until the disk has it."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Wait until the disk has the folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes, *, durably: bool = True, private: bool = False) -> None:
    """Change a file so that a reader sees all of the old or all of the new."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        if private:
            draft.unlink(missing_ok=True)
            draft.touch(0o600, exist_ok=False)
        (write_durably if durably else Path.write_bytes)(draft, data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class JsonLines:
    """A file of JSON objects, one to a line, that only ever holds whole lines."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("a+b", buffering=0)

    def append(self, row: Mapping[str, Any]) -> None:
        end = self.file.seek(0, os.SEEK_END)
        unwritten = json.dumps(row, allow_nan=False).encode() + b"\n"
        try:
            while unwritten:
                unwritten = unwritten[self.file.write(unwritten) :]
        except OSError:
            self.file.truncate(end)
            raise

    def cut_at(self, is_too_new: Callable[[Any], bool]) -> None:
        """Drop the first row that `is_too_new` and all after it, and a last line that is torn."""
        size = 0
        with Path(self.file.name).open("rb") as lines:
            for line in lines:
                try:
                    if not line.endswith(b"\n") or is_too_new(json.loads(line)):
                        break
                except (ValueError, AttributeError, TypeError):
                    pass  # Not a row of ours, so not ours to drop.
                size += len(line)
        self.file.truncate(size)
