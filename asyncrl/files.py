"""Write files so that neither a kill nor a full disk leaves half of something.

No write here follows a symbolic link, or changes a file through one of several hard links.
"""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

_DRAFT = ".asyncrl-draft-"


@contextmanager
def open_draft(folder: Path, suffix: str = "") -> Iterator[Path]:
    """Yield an unused path in `folder`. Whatever is still there when the block ends is removed."""
    draft = folder / f"{_DRAFT}{secrets.token_hex(6)}{suffix}"
    try:
        yield draft
    finally:
        _remove(draft)


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that a killed process left in a folder which nobody else is writing to."""
    for draft in folder.glob(f"{_DRAFT}*"):
        _remove(draft)


def create_file(path: Path, data: bytes, *, durably: bool = True, private: bool = False) -> None:
    """Write a new file, and if `durably`, wait until the disk has it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
        if durably:
            file.flush()
            os.fsync(file.fileno())


def replace_file(path: Path, data: bytes, *, durably: bool = True, private: bool = False) -> None:
    """Change a file so that a reader sees all of the old or all of the new."""
    with open_draft(path.parent) as draft:
        create_file(draft, data, durably=durably, private=private)
        draft.replace(path)


def sync_folder(path: Path) -> None:
    """Wait until the disk has the folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def state_folder() -> Path:
    """Return where this user's state is kept, outside every run. It may not exist yet."""
    home = os.path.expanduser("~/.local/state")  # noqa: PTH111  # `Path` raises with no home.
    return Path(os.environ.get("XDG_STATE_HOME") or home, "asyncrl")


def unused_name(path: Path) -> Path:
    """Return `path` with the first of -1, -2 and so on that nothing has."""
    number = 1
    while os.path.lexists(numbered := path.with_name(f"{path.name}-{number}")):
        number += 1
    return numbered


def open_to_append(path: Path) -> BinaryIO:
    """Open or make a file, unbuffered. A symbolic link raises `OSError`."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    return os.fdopen(descriptor, "a+b", buffering=0)


class JsonLines:
    """A file of JSON objects, one to a line, to which only whole lines are added.

    Ours all begin with the key `first_key`. Any other line is somebody else's, and is kept.
    """

    def __init__(self, path: Path, first_key: str, other_key: str) -> None:
        """Name the file, without opening it. A row of ours has both `first_key` and `other_key`."""
        self._path = path
        self._start = json.dumps({first_key: 0}).encode()[:-2]
        self._other_key = other_key
        self._file: BinaryIO | None = None

    def close(self) -> None:
        """Close the file. A later `append` opens it again."""
        if self._file:
            self._file.close()
            self._file = None

    def open(self) -> BinaryIO:
        """Make the file if there is none, and see that it ends with a whole line."""
        if self._file is None:
            self.drop_from(lambda row: False)
            self._file = open_to_append(self._path)
        return self._file

    def append(self, row: Mapping[str, Any]) -> None:
        """Add a row as one line. If the write fails, no part of it stays."""
        file = self.open()
        end = file.seek(0, os.SEEK_END)
        unwritten = json.dumps(row, allow_nan=False).encode() + b"\n"
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            unwritten = b"\n" + unwritten
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError:
            file.truncate(end)
            raise

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows that are ours."""
        return (row for line in self._lines() if (row := self._read(line)))

    def is_foreign(self) -> bool:
        """Say whether the file begins with a line that we did not write."""
        return any(
            not (self._read(line) or self._is_torn(line)) for line in islice(self._lines(), 1)
        )

    def drop_from(self, is_too_new: Callable[[dict[str, Any]], bool]) -> None:
        """Drop our first row that `is_too_new`, all of ours after it, and a torn last line."""
        kept_size, kept_after, is_cut = 0, b"", False
        for line in self._lines():
            row = self._read(line)
            if self._is_torn(line) or (row and (is_cut or is_too_new(row))):
                is_cut = True
            elif is_cut:
                kept_after += line
            else:
                kept_size += len(line)
        is_shared = self._path.exists() and self._path.stat().st_nlink > 1
        if kept_after or is_shared:
            self.close()
            replace_file(self._path, self._path.read_bytes()[:kept_size] + kept_after)
        elif is_cut:  # Which needs no room on the disk.
            with open_to_append(self._path) as file:
                file.truncate(kept_size)

    def _lines(self) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            yield from lines

    def _read(self, line: bytes) -> dict[str, Any] | None:
        with suppress(ValueError):
            if line.startswith(self._start) and self._other_key in (row := json.loads(line)):
                return dict(row)
        return None

    def _is_torn(self, line: bytes) -> bool:
        """Say whether `line` is the unfinished start of one of ours.

        A kill can cut a line short, and a power cut can leave zeros in its place.
        """
        written = line.rstrip(b"\0")
        if line.endswith(b"\n") or not self._start.startswith(written[: len(self._start)]):
            return False
        with suppress(ValueError):
            return self._other_key in json.loads(written)
        return True


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
