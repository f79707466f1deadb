"""Let a script's runs save before SIGTERM or SIGHUP ends it.

A signal that the script handles itself is left alone.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asyncrl.concurrency import loop_scheduler

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_EXIT_TIMEOUT = 60.0  # Seconds, after which a script whose event loop is stuck ends all the same.

_stoppers: list[Callable[[int], None]] = []  # One for each run under way.
_caught: list[int] = []  # The first signal to come, once one has.
_owner_pid = os.getpid()


@contextmanager
def saving_on_signals(stop: Callable[[int], None]) -> Iterator[None]:
    """Hold back a signal that would end the process, and call `stop` with it in the event loop.

    The signal takes effect once all such blocks have ended. Only the main thread can catch a
    signal, so in any other this does nothing.
    """
    global _owner_pid
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    schedule = loop_scheduler()

    def stopper(number: int) -> None:
        schedule(lambda: stop(number))

    _owner_pid = os.getpid()
    _stoppers.append(stopper)
    if _caught:
        stopper(_caught[0])
    else:
        _replace_handlers(signal.SIG_DFL, _on_signal)
    try:
        yield
    finally:
        _stoppers.remove(stopper)
        if not _stoppers:
            _replace_handlers(_on_signal, signal.SIG_DFL)
            if _caught:
                signal.raise_signal(_caught[0])
                # A container's first process ignores a signal that it has no handler for.
                os._exit(128 + _caught[0])


def _replace_handlers(old: object, new: "signal._HANDLER") -> None:
    """Install `new` for each of our signals whose handler is `old`."""
    for number in _SIGNALS:
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def _on_signal(number: int, _: object) -> None:
    """Stop every run, and start a timer that ends the process if they take too long."""
    if os.getpid() != _owner_pid:  # A fork of the script, which has no run to save.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    if _caught:
        return
    _caught.append(number)
    if signal.getsignal(signal.SIGTERM) == _on_signal:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # So a second one ends the script at once.
    timer = threading.Timer(_EXIT_TIMEOUT, os._exit, [128 + number])
    timer.daemon = True
    timer.start()
    for stop in _stoppers:
        stop(number)
