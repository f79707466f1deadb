"""Cut a byte stream into frames: a kind byte, a 4-byte big-endian length, and the payload."""

import struct
from collections.abc import Iterator

from asyncrl.wire.codec import WireError

MAX_FRAME = 1 << 30
_HEADER = struct.Struct(">BI")


def frame(kind: int, payload: bytes, limit: int = MAX_FRAME) -> bytes:
    """Put a header on `payload`."""
    _check_size(len(payload), limit)
    return _HEADER.pack(kind, len(payload)) + payload


class FrameReader:
    """Splits incoming bytes into frames. An oversized one is refused from its header alone."""

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self._limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the kind and payload of each frame that `data` completes."""
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._buffer)
            _check_size(size, self._limit)
            end = _HEADER.size + size
            if len(self._buffer) < end:
                return
            payload = bytes(memoryview(self._buffer)[_HEADER.size : end])
            del self._buffer[:end]
            yield kind, payload


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise WireError(f"a message of {size:,} bytes is over the limit of {limit:,}")
