"""Have a script's runs save before SIGTERM or SIGHUP ends it, unless it handles those itself."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asyncrl.concurrency import loop_scheduler

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_PATIENCE = 60.0  # Seconds, after which a script whose event loop is stuck ends all the same.

_stoppers: list[Callable[[int], None]] = []  # One for each run under way.
_caught: list[int] = []
_owner = os.getpid()


@contextmanager
def saving_on_signals(stop: Callable[[int], None]) -> Iterator[None]:
    """Call `stop` in the event loop if a signal comes. Once all such blocks end, it takes effect.

    Only the main thread can catch a signal, so in any other this does nothing.
    """
    global _owner
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    schedule = loop_scheduler()

    def stopper(number: int) -> None:
        schedule(lambda: stop(number))

    _owner = os.getpid()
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
                os._exit(128 + _caught[0])  # A container's first process outlives that.


def _replace_handlers(old: object, new: "signal._HANDLER") -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) == old:
            signal.signal(number, new)


def _on_signal(number: int, _: object) -> None:
    if os.getpid() != _owner:  # A fork of the script, which has no run to save.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    if _caught:
        return
    _caught.append(number)
    if signal.getsignal(signal.SIGTERM) == _on_signal:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # So a second one ends the script at once.
    timer = threading.Timer(_PATIENCE, os._exit, [128 + number])
    timer.daemon = True
    timer.start()
    for stop in _stoppers:
        stop(number)
