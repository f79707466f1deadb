"""What a command does to its own process: standard streams, logging, signals, the event loop."""

import io
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

import anyio
from rich.console import Console

from asyncrl.actors.breakpoints import refuse_breakpoints
from asyncrl.actors.output import guard_process
from asyncrl.actors.stream_writer import StreamWriter, hurry_stream_writers
from asyncrl.concurrency import loop_scheduler
from asyncrl.errors import RunFailed
from asyncrl.safe_text import safe_text

_caught_signals: list[int] = []  # The signals that have asked this process to end.


class _WriterFile(io.TextIOBase):
    """A text file over a stream writer, which never blocks on a slow reader."""

    def __init__(self, writer: StreamWriter, encoding: str) -> None:
        self._writer = writer
        self._encoding = encoding

    def write(self, text: str) -> int:
        self._writer.write(text.encode(self._encoding, "backslashreplace"))
        return len(text)

    def flush(self) -> None:
        self._writer.flush()


class SafeConsole(Console):
    """A console on standard output, whose `print` passes text through `safe_text` first."""

    def print(self, *objects: Any, **options: Any) -> None:
        super().print(*(safe_text(x) if isinstance(x, str) else x for x in objects), **options)

    def print_figures(self, text: str) -> None:
        """Print our own numbers, which must stay whole even if one equals a secret."""
        super().print(text)


class _LogHandler(logging.Handler):
    """Prints our log: warnings to standard error, and the rest to the console."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._shares_terminal = console.is_terminal and os.isatty(2)

    def emit(self, record: logging.LogRecord) -> None:
        # On a terminal, only the console can print without tearing the live display.
        if record.levelno < logging.WARNING or self._shares_terminal:
            self._console.print(record.getMessage())
        else:
            print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def open_console(*, is_result: bool = False, debug: bool = False) -> Iterator[SafeConsole]:
    """Open a console that has standard output to itself, and send our log to it.

    Whatever an env prints goes to standard error. If the output `is_result` of the command, a
    failure to write it is an error. With `debug`, the streams stay as they are, for a debugger.
    """
    _open_closed_streams()
    if debug:
        yield _logging_console(sys.stdout, is_terminal=False)
        return
    refuse_breakpoints()
    sys.stdout.flush()
    writer = StreamWriter(os.dup(1))
    encoding = sys.stdout.encoding
    os.dup2(2, 1)  # For good, since an env's library may print even as the interpreter exits.
    sys.stdout = sys.stderr
    guard_process(streams=True)
    file = cast(TextIO, _WriterFile(writer, encoding))
    console = _logging_console(file, is_terminal=os.isatty(writer.descriptor))
    try:
        yield console
    finally:
        writer.drain(patiently=is_result and not _caught_signals)
    if is_result and writer.error and not isinstance(writer.error, BrokenPipeError):
        raise RunFailed(f"the output could not be written: {writer.error.strerror}.")


def _logging_console(file: TextIO, *, is_terminal: bool) -> SafeConsole:
    """Return a console on `file`, to which our log is sent."""
    console = SafeConsole(
        file=file,
        force_terminal=is_terminal,
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
    )
    log = logging.getLogger("asyncrl")
    log.addHandler(_LogHandler(console))
    log.setLevel(logging.INFO)
    log.propagate = False
    return console


def run_interruptibly(
    command: Callable[[], Awaitable[int]], notify: Callable[[int], None] = lambda number: None
) -> int:
    """Run `command` in an event loop, and return its exit status.

    A signal cancels it, after `notify` is given the signal's number. A second one exits at once.
    """
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)

    async def main() -> int:
        schedule = loop_scheduler()

        # Not a signal receiver: with `workers=0`, a stuck env keeps the event loop from running.
        def on_signal(number: int, _: object) -> None:
            if not _caught_signals:
                _caught_signals.append(number)
                notify(number)
                schedule(scope.cancel)
            elif number != signal.SIGHUP:  # A terminal that goes sends that one twice.
                os._exit(128 + number)

        with anyio.CancelScope() as scope:
            for number in numbers:
                signal.signal(number, on_signal)
            return await command()
        return 128 + _caught_signals[0]

    try:
        return anyio.run(main, backend_options={"use_uvloop": True})
    finally:
        if _caught_signals:
            hurry_stream_writers()
        else:  # All that is left is to wait for whoever reads the output.
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)


def _open_closed_streams() -> None:
    """Open the null device in place of a standard stream that is closed, as by `>&-`.

    Otherwise the next file to be opened would get its descriptor, and all that is printed.
    """
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))
