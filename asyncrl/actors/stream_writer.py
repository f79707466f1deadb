"""Write to standard output or error in a way that no reader can block, and no error can fail.

The reader may be a pipe that has closed, a full disk, or a terminal that is stopped or gone.
"""

import atexit
import math
import os
import select
import sys
import threading
from collections.abc import Callable
from functools import cache
from time import monotonic

MAX_UNSENT = 1 << 24
"""Bytes that may wait for a reader that is slow, or has stopped. Further output is dropped."""
_CHUNK = 1 << 12  # Bytes in one write.
_FLUSH_SECONDS = 0.25  # How far a reader may fall behind before `flush` stops waiting for it.
_STALL_SECONDS = 1.0  # A reader that takes nothing for this long has stalled.
_HURRY_SECONDS = 3.0
_hurried_until = math.inf


class StreamWriter:
    """Writes to a file descriptor from a thread of its own, so that callers never block."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.error: OSError | None = None
        """The last error that cost some output."""
        self._unsent = bytearray()
        self._dropped = 0
        self._busy_since = 0.0  # When the queue last stopped being empty.
        self._progressed_at = 0.0
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="asyncrl output", daemon=True).start()

    def write(self, data: bytes) -> None:
        """Queue `data`, or drop it if the queue is full."""
        with self._changed:
            if len(self._unsent) >= MAX_UNSENT:
                self._dropped += len(data)
                return
            if not self._unsent:
                self._busy_since = self._progressed_at = monotonic()
            self._unsent += data
            self._changed.notify_all()

    def flush(self) -> None:
        """Wait for a reader that keeps up, so that lines appear in the order they were written."""
        self._wait_until_sent(lambda: self._busy_since + _FLUSH_SECONDS)

    def drain(self, *, patiently: bool = False) -> None:
        """Wait until all is written; or, unless `patiently`, until the reader has stalled."""
        self._wait_until_sent(lambda: math.inf if patiently else self._stall_time())

    def _stall_time(self) -> float:
        """Return when to give up on the reader, unless it takes more before then."""
        return min(self._progressed_at + _STALL_SECONDS, _hurried_until)

    def _wait_until_sent(self, deadline: Callable[[], float]) -> None:
        """Wait until the queue is empty, or `deadline()` has passed. That may move meanwhile."""
        with self._changed:
            while self._unsent:
                left = deadline() - monotonic()
                if left <= 0:
                    return
                self._changed.wait(min(left, _STALL_SECONDS))

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
                chunk = bytes(self._unsent[:_CHUNK])
            done = self._write_some(chunk)
            with self._changed:
                del self._unsent[:done]
                self._progressed_at = monotonic()
                if self._dropped:
                    self._unsent += f"\n[{self._dropped:,} bytes of output were dropped]\n".encode()
                    self._dropped = 0
                self._changed.notify_all()

    def _write_some(self, chunk: bytes) -> int:
        """Write some of `chunk`, and return how many bytes are done with.

        After an error the chunk is given up, and the next is tried all the same.
        """
        try:
            return os.write(self.descriptor, chunk)
        except BlockingIOError:  # Another program has made the terminal non-blocking.
            select.select([], [self.descriptor], [])
            return 0
        except OSError as error:
            self.error = error
            return len(chunk)


def hurry_stream_writers() -> None:
    """Limit every stream writer's `drain` to a few more seconds, however its reader keeps up."""
    global _hurried_until
    _hurried_until = monotonic() + _HURRY_SECONDS


@cache
def standard_writer(descriptor: int) -> StreamWriter:
    """Return this process's stream writer for standard output (1) or standard error (2)."""
    original = sys.__stdout__ if descriptor == 1 else sys.__stderr__
    if original is None:
        # It was closed when the process began, so by now that number is some other file's.
        descriptor = os.open(os.devnull, os.O_WRONLY)
    writer = StreamWriter(descriptor)
    atexit.register(writer.drain)
    return writer


os.register_at_fork(after_in_child=standard_writer.cache_clear)  # A fork has no threads.
