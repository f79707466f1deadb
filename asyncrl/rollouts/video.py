"""Encode frames into a video file, of the kind that its name says."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.files import open_draft

_CODECS = {".mp4": ("libx264", "yuv420p"), ".webm": ("libvpx", "yuv420p"), ".gif": ("gif", "rgb8")}


@contextmanager
def open_video(path: Path) -> Iterator["Video"]:
    """Yield a video that appears at `path`, whole, only if the block succeeds."""
    if path.suffix.lower() not in _CODECS or path.is_dir():
        raise UsageError(f"can't make a video of {path}. End its name with {', '.join(_CODECS)}.")
    with open_draft(path.parent, path.suffix) as draft:
        video = Video(path, draft)
        try:
            yield video
        except BaseException:
            video.abandon()
            raise
        video.finish()


class Video:
    """A video that is being written to `draft`, in the place of `path`."""

    def __init__(self, path: Path, draft: Path) -> None:
        self._path = path
        self._draft = draft
        self._file: Any = None

    def add(self, frame: Array, rate: float) -> None:
        """Add an RGB picture. The first sets the video's size, and its frames a second."""
        try:
            if self._file is None:
                self._open(frame, rate)
            self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        except OSError as error:
            raise UsageError(f"can't write {self._path}: {error.strerror}.") from None

    def finish(self) -> None:
        """Give the file its name, if it has a frame."""
        if self._file is not None:
            try:
                with self._file:
                    self._file.mux(self._stream.encode())
                self._draft.replace(self._path)
            except OSError as error:
                raise UsageError(f"can't write {self._path}: {error.strerror}.") from None

    def abandon(self) -> None:
        """Close the file, and leave it without its name."""
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def _open(self, frame: Array, rate: float) -> None:
        codec, pixels = _CODECS[self._path.suffix.lower()]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._draft.touch()  # The encoder would find out only after many frames.
        self._file = av.open(str(self._draft.absolute()), "w")
        self._stream = self._file.add_stream(codec, Fraction(rate).limit_denominator(1000))
        # Colour is kept for squares of four pixels, so the sides must be even.
        height, width = frame.shape[:2]
        self._stream.height = height + height % 2
        self._stream.width = width + width % 2
        self._stream.pix_fmt = pixels
