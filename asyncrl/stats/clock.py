"""A clock that stands still while this process is suspended, as by Ctrl-Z or a scheduler."""

import os
import threading
import time
from functools import cache

_TICK = 0.25
_SUSPENSION = 1.5  # Seconds without a tick.


class AwakeClock:
    """Nothing announces SIGSTOP, so a thread ticks, and a long gap between ticks shows it.

    Code that holds the GIL makes a gap too, but uses the CPU meanwhile.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ticked_at, self._cpu_time = time.monotonic(), time.process_time()
        self._suspended = self._woke_at = 0.0
        threading.Thread(target=self._keep_ticking, name="asyncrl clock", daemon=True).start()

    def now(self) -> float:
        """Return `time.monotonic()`, less all the time spent suspended."""
        with self._lock:
            now = time.monotonic()
            if (gap := now - self._ticked_at) >= _TICK:
                cpu_time = time.process_time()
                idle = gap - (cpu_time - self._cpu_time)
                if idle > _SUSPENSION:
                    self._suspended += idle - _TICK
                    self._woke_at = now
                self._ticked_at, self._cpu_time = now, cpu_time
            return now - self._suspended

    def woke_at(self) -> float:
        """Return when the last suspension ended, by `time.monotonic`."""
        self.now()
        return self._woke_at

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(_TICK)
            self.now()


@cache
def awake_clock() -> AwakeClock:
    """Return this process's clock."""
    return AwakeClock()


os.register_at_fork(after_in_child=awake_clock.cache_clear)
