"""What a command does to its own process: standard streams, logging, signals, the event loop."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Carry on in silence. A run is worth more than whoever stopped reading about it."""
        self.quiet = True


class _Handler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        # On a terminal, only the console can print without tearing the live display.
        if record.levelno < logging.WARNING or (self._console.is_terminal and sys.stderr.isatty()):
            self._console.print(record.getMessage())
        else:
            with suppress(OSError):
                print(record.getMessage(), file=sys.stderr)


@contextmanager
def open_console() -> Iterator[Console]:
    """Keep standard output for our own lines. Whatever an env prints goes to standard error."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)  # For good, since an env's library may print even as the interpreter exits.
    sys.stdout = sys.stderr
    console = _Console(
        file=ours,
        force_terminal=ours.isatty(),
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
    )
    log = logging.getLogger("asyncrl")
    log.addHandler(_Handler(console))
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield console
    finally:
        with suppress(OSError):
            ours.close()


def run_interruptibly(
    command: Callable[[], Awaitable[int]], notify: Callable[[int], None] = lambda number: None
) -> int:
    """Return the command's exit status. A signal cancels it, and a second one exits at once."""
    caught: list[int] = []

    async def main() -> int:
        loop = asyncio.get_running_loop()

        # Not a signal receiver: with `workers=0`, a stuck env keeps the event loop from running.
        def on_signal(number: int, _: object) -> None:
            if caught:
                os._exit(128 + number)
            caught.append(number)
            notify(number)
            with suppress(RuntimeError):  # The loop has already closed.
                loop.call_soon_threadsafe(scope.cancel)

        with anyio.CancelScope() as scope:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, on_signal)
            return await command()
        return 128 + caught[0]

    return anyio.run(main, backend_options={"use_uvloop": True})
