"""Guard what a run prints and logs: its text is made safe, and writing it can't hurt the run.

Child processes print into a pipe, which `forward_output` reads. In this process, `guard_output`
covers a run's own tasks and leaves the script's alone, and `guard_process` covers everything.
"""

import atexit
import codecs
import io
import logging
import os
import select
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from asyncrl.actors.stream_writer import StreamWriter, standard_writer
from asyncrl.errors import RunFailed
from asyncrl.safe_text import note_secret, safe_text, secret_names

_MAX_LINE = 1 << 16  # A longer line is shown without waiting for its end.
_GATHER = 0.01  # Seconds between reads of a child's output, so that each has more to show.
_SILENCE = 0.2  # Seconds after which a line that has no end is shown as it is.
_FORWARDER_EXIT_SECONDS = 2.0  # How long to wait at exit for the forwarder's last output.
_FORWARD = "from asyncrl.actors.output import forward_input; forward_input()"

_in_run = ContextVar("asyncrl.guards_output", default=False)
_covers_process = False
_open_guards: list[object] = []  # A token for each `guard_output` block that is under way.
_script_threads: set[threading.Thread] = set()  # Those older than the open guards.
_guards_lock = threading.Lock()


class SafeLines:
    """Makes a stream of text safe a line at a time, since a secret may come in two writes."""

    def __init__(self) -> None:
        self._held = ""

    def add(self, text: str) -> str:
        """Return the lines that `text` completes, made safe."""
        text = self._held + text
        # A final carriage return is held back, because a line feed may follow it.
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        if len(text) - end > _MAX_LINE:
            end = len(text)
        self._held = text[end:]
        return safe_text(text[:end])

    def rest(self) -> str:
        """Return the unfinished line that is held, made safe, and forget it."""
        text = self._held
        self._held = ""
        return safe_text(text)


class GuardedStream:
    """A replacement for `sys.stdout` or `sys.stderr` that guards what a run writes to it.

    The run's text is made safe, and can neither block nor fail. The script's own passes unchanged.
    """

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._lines = SafeLines()
        self._descriptor = _standard_descriptor(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        """Write `text`, through the guard if the caller is part of a run."""
        if not _is_guarded():
            self._flush_writer()
            return self.stream.write(text)
        self._send(self._lines.add(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        """Send what is held if the caller is part of a run, or else flush the stream itself."""
        if _is_guarded():
            self.finish()
        else:
            self.stream.flush()

    def finish(self) -> None:
        """Send a line that has no end yet, such as a prompt."""
        self._send(self._lines.rest())
        self._flush_writer()

    def _send(self, text: str) -> None:
        if text and self._descriptor:
            data = text.encode(self.stream.encoding, "backslashreplace")
            standard_writer(self._descriptor).write(data)
        elif text:  # It is a notebook's, or one that the script has put there.
            with suppress(OSError, ValueError):
                self.stream.write(text)
                self.stream.flush()

    def _flush_writer(self) -> None:
        if self._descriptor:
            standard_writer(self._descriptor).flush()


def forward_output(pipe: int) -> threading.Thread:
    """Start a thread that copies a pipe to standard error, made safe, and then closes the pipe."""
    writer = standard_writer(2)
    thread = threading.Thread(target=_copy, args=[pipe, writer], name="asyncrl pipe", daemon=True)
    thread.start()
    return thread


@contextmanager
def guard_output() -> Iterator[None]:
    """Guard what this task prints, logs and raises within the block.

    That covers the tasks that it starts, and any thread that starts while the block is open.
    """
    _guard_log_records()
    with _guards_lock:
        if not _open_guards:
            _script_threads.clear()
            _script_threads.update(threading.enumerate())
            _wrap_streams()
        guard = object()
        _open_guards.append(guard)
    token = _in_run.set(True)
    try:
        yield
    except Exception as error:
        safe = _without_secrets(error)
        if safe is error:
            raise
        raise safe from None
    finally:
        _in_run.reset(token)
        with _guards_lock:
            _open_guards.remove(guard)
            if not (_open_guards or _covers_process):
                _unwrap_streams()


def guard_process(*, streams: bool) -> None:
    """From now on, guard all that this process logs; and with `streams`, all that it prints."""
    global _covers_process
    _covers_process = True
    _guard_log_records()
    if streams:
        _wrap_streams()
        atexit.register(_unwrap_streams)  # After that, no thread runs.


@cache
def guard_descriptors() -> None:
    """Have all that is written to descriptors 1 and 2, as by C code, go through a forwarder.

    That is for envs in this process, and only if the process is ours and not a script's. It is a
    process, since such code may hold the GIL as it writes, or crash just after.
    """
    if not _covers_process:
        return
    writer = standard_writer(2)
    writer.flush()
    real = os.dup(writer.descriptor)
    writer.descriptor = real
    command = [sys.executable, "-P", "-c", _FORWARD, *secret_names()]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    forwarder = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=real,
        stderr=real,
        env=variables,
        start_new_session=True,
    )
    assert forwarder.stdin is not None
    with forwarder.stdin as pipe:
        os.dup2(pipe.fileno(), 1)
        os.dup2(pipe.fileno(), 2)

    @atexit.register
    def finish() -> None:
        os.dup2(real, 1)
        os.dup2(real, 2)
        with suppress(subprocess.TimeoutExpired):
            forwarder.wait(_FORWARDER_EXIT_SECONDS)


def forward_input() -> None:
    """Run the forwarder process of `guard_descriptors`: copy standard input, made safe.

    Its command-line arguments are the names of the secrets.
    """
    for name in sys.argv[1:]:
        note_secret(name)
    _copy(0, standard_writer(2))


def _is_guarded() -> bool:
    """Say whether the calling task or thread belongs to a run, and not to the user's script."""
    if _covers_process or _in_run.get():
        return True
    return bool(_open_guards) and threading.current_thread() not in _script_threads


def _copy(pipe: int, writer: StreamWriter) -> None:
    """Copy a pipe to `writer`, made safe, until the pipe ends."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    lines = SafeLines()
    with io.FileIO(pipe) as file:
        poller = select.poll()
        poller.register(file, select.POLLIN)
        while data := file.read(_MAX_LINE):
            writer.write(lines.add(decoder.decode(data)).encode())
            if len(data) < _MAX_LINE // 8:
                time.sleep(_GATHER)
            if not poller.poll(_SILENCE * 1000):
                writer.write(lines.rest().encode())
    writer.write((lines.add(decoder.decode(b"", final=True)) + lines.rest()).encode())


def _standard_descriptor(stream: TextIO) -> int | None:
    """Return 1 or 2 if `stream` writes straight to that descriptor, or else None."""
    with suppress(OSError, ValueError):
        if isinstance(stream, io.TextIOWrapper) and stream.fileno() in (1, 2):
            return stream.fileno()
    return None


def _wrap_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and not isinstance(stream, GuardedStream):
            with suppress(OSError, ValueError):
                stream.flush()
            _replace_stream(stream, GuardedStream(stream))


def _unwrap_streams() -> None:
    for name in ("stdout", "stderr"):
        guarded = getattr(sys, name)
        if isinstance(guarded, GuardedStream):
            guarded.finish()
            _replace_stream(guarded, guarded.stream)


def _replace_stream(old: TextIO | GuardedStream, new: TextIO | GuardedStream) -> None:
    """Put `new` in the place of `old`, in `sys` and in the `logging` handlers that hold it."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is old:
            setattr(sys, name, new)
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") is old:
                handler.stream = new


@cache
def _guard_log_records() -> None:
    """Make log records safe as they are made, and so for every handler that the script has."""
    make_record = logging.getLogRecordFactory()

    def make_safe_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if _is_guarded() or record.name == "asyncrl":
            _make_record_safe(record)
        return record

    logging.setLogRecordFactory(make_safe_record)


def _make_record_safe(record: logging.LogRecord) -> None:
    """Rewrite a log record's message and traceback, if either is not safe as it is."""
    with suppress(Exception):  # Its arguments don't fit, which the handler will report.
        message = record.getMessage()
        safe = safe_text(message)
        if safe != message:
            record.msg = safe
            record.args = None
    if record.exc_info and record.exc_info[1]:
        text = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        safe = safe_text(text)
        if safe != text:
            record.exc_info = None
            record.exc_text = safe


def _without_secrets(error: Exception) -> Exception:
    """Return an error whose traceback is safe to print, with its causes only if they are."""
    text = "".join(traceback.format_exception(error))
    if safe_text(text) == text:
        return error
    if safe_text(str(error)) != str(error):
        return RunFailed(text)
    error.__cause__ = error.__context__ = None
    return error
