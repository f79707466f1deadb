"""Read an untrusted file, the members of a zip, and the tensors of a `.pth`, within size limits."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, one_line
from asyncrl.importing.pickles import MALFORMED, Call, Name, describe, items_of

MAX_BYTES = 1 << 28
"""Of a file, of each member of a zip, and of all the tensors in one `.pth`."""
_STORAGE_TYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2"}
_BROKEN_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


@contextmanager
def refusing_damage(path: Path, saver: str) -> Iterator[None]:
    """Turn the errors that come of a malformed file into a `UsageError`.

    `saver` is the call that writes a good file of its kind.
    """
    try:
        yield
    except UsageError:
        raise
    except (*MALFORMED, *_BROKEN_ZIP) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"{path} is damaged, or is not what Stable-Baselines3's {saver} writes: "
            f"{one_line(problem, 200)}. Copy it again, or save it again with {saver}."
        ) from None


def read_file(path: Path) -> bytes:
    """Return the bytes of an ordinary file."""
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Give a file that Stable-Baselines3 saved.")
        _check_size("it", path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None


class Zip:
    """A zip in memory, whose members are unpacked only up to a limit."""

    def __init__(self, data: bytes) -> None:
        if not data.startswith(b"PK"):
            raise ValueError("a zip was expected")
        try:
            self._file = zipfile.ZipFile(io.BytesIO(data))
        except zipfile.BadZipFile:
            raise ValueError("the zip is cut short") from None
        self.names = self._file.namelist()

    def read(self, name: str, limit: int = MAX_BYTES) -> bytes:
        """Return the bytes of one member."""
        if name not in self._file.NameToInfo:
            raise KeyError(name)
        member = self._file.getinfo(name)
        _check_size(f"'{name}'", member.file_size, limit)
        # `zipfile` unpacks the other kinds with no limit, whatever size they declare.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"'{name}' is compressed in an unusual way")
        with self._file.open(member) as stream:
            return stream.read(member.file_size)


class TorchFile:
    """What `torch.save` wrote: a zip of one pickle, and of the raw storages that it refers to."""

    def __init__(self, data: bytes) -> None:
        self._zip = Zip(data)
        self._folder = self._zip.names[0].partition("/")[0]
        self._bytes_left = MAX_BYTES
        byte_order = f"{self._folder}/byteorder"
        if byte_order in self._zip.names and self._zip.read(byte_order) != b"little":
            raise ValueError("its tensors are big-endian")
        self.contents = items_of(describe(self._zip.read(f"{self._folder}/data.pkl")))
        """The dict that was saved, as `describe` gives it."""

    def tensor(self, described: Any) -> Array:
        """Return a tensor among the `contents`, as float32."""
        match described:
            case Call(name="_rebuild_tensor_v2", arguments=(storage, offset, shape, strides, *_)):
                values = self._storage(storage)
            case _:
                raise TypeError("it holds something other than tensors")
        numbers = [offset, *shape, *strides]
        if len(shape) > 8 or not all(type(x) is int and x >= 0 for x in numbers):
            raise ValueError("a tensor has an impossible shape")
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if last >= len(values) or not 0 < math.prod(shape) <= len(values):
            raise ValueError("a tensor doesn't fit its storage")
        steps = [stride * values.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(values[offset:], shape, steps).astype(np.float32)

    def _storage(self, described: Any) -> Array:
        match described:
            case Call(arguments=(("storage", Name(name=kind), str(key), *_),)):
                if kind in _STORAGE_TYPES:
                    data = self._zip.read(f"{self._folder}/data/{key}", self._bytes_left)
                    self._bytes_left -= len(data)
                    return np.frombuffer(data, _STORAGE_TYPES[kind])
        raise TypeError("a tensor holds something other than floats")


def _check_size(what: str, size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise ValueError(f"{what} has {size:,} bytes, and at most {limit:,} are read")
