"""A clock that stands still while this process is suspended, as by Ctrl-Z or a scheduler."""

import os
import signal
import threading
import time
from functools import cache

_TICK = 0.25
_SUSPENSION = 1.5  # Seconds without a tick.


class AwakeClock:
    """A monotonic clock that leaves out the time for which this process was suspended.

    Nothing announces SIGSTOP, so a thread ticks, and a long gap between ticks shows it.

    Code that holds the GIL makes a gap too, but uses the CPU meanwhile.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler takes it too.
        self._ticked_at, self._cpu_time = time.monotonic(), time.process_time()
        self._suspended = self._woke_at = 0.0
        self._doubts_gaps = False
        self._gap = self._gap_ended_at = 0.0  # The last one, if it has not been counted.
        threading.Thread(target=self._keep_ticking, name="asyncrl clock", daemon=True).start()

    def now(self) -> float:
        """Return `time.monotonic()`, less all the time spent suspended."""
        with self._lock:
            now = time.monotonic()
            if (gap := now - self._ticked_at) >= _TICK:
                cpu_time = time.process_time()
                idle = gap - (cpu_time - self._cpu_time)
                if idle > _SUSPENSION:
                    self._gap, self._gap_ended_at = idle - _TICK, now
                    if not self._doubts_gaps:
                        self._count_gap()
                self._ticked_at, self._cpu_time = now, cpu_time
            return now - self._suspended

    def woke_at(self) -> float:
        """Return when the last suspension ended, by `time.monotonic`."""
        self.now()
        return self._woke_at

    def doubt_gaps(self) -> None:
        """From now on, count a gap only with SIGCONT. An env here may wait, holding the GIL."""
        self._doubts_gaps = True
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGCONT) == signal.SIG_DFL:
            signal.signal(signal.SIGCONT, self._on_continue)
            signal.siginterrupt(signal.SIGCONT, False)

    def _on_continue(self, *_: object) -> None:
        with self._lock:
            self.now()
            if time.monotonic() - self._gap_ended_at < _SUSPENSION:
                self._count_gap()

    def _count_gap(self) -> None:
        self._suspended += self._gap
        self._gap, self._woke_at = 0.0, self._gap_ended_at

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(_TICK)
            self.now()


@cache
def awake_clock() -> AwakeClock:
    """Return this process's clock."""
    return AwakeClock()


os.register_at_fork(after_in_child=awake_clock.cache_clear)
