"""What a run takes of its machine."""

import os
from contextlib import suppress
from functools import cache
from itertools import takewhile
from time import monotonic

import psutil
import pynvml

NAMES = ("cpu_percent", "memory_mib", "gpu_percent", "gpu_memory_mib")


class Usage:
    """Measures this process with its descendants, and the machine's NVIDIA GPUs as a whole."""

    def __init__(self) -> None:
        self._cpu_seconds: dict[int, float] = {}
        self._measured_at: float | None = None

    def measure(self) -> dict[str, float]:
        """Return those of `NAMES` that are known. CPU time counts from the last call."""
        us, cpu_seconds, memory, now = psutil.Process(), {}, 0, monotonic()
        for process in (us, *us.children(recursive=True)):
            with suppress(psutil.Error):  # It has just ended.
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                memory += process.memory_info().rss
        values = {"memory_mib": memory / 2**20, **_measure_gpus()}
        if self._measured_at is not None:
            spent = sum(max(t - self._cpu_seconds.get(pid, 0), 0) for pid, t in cpu_seconds.items())
            values["cpu_percent"] = 100 * spent / (now - self._measured_at)
        self._cpu_seconds, self._measured_at = cpu_seconds, now
        return {name: round(value, 1) for name, value in values.items()}


def count_gpus() -> int:
    """Return how many of the machine's NVIDIA GPUs this process may use, without opening any."""
    count, visible = len(_find_gpus()), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    # CUDA reads the list only as far as the first entry that is not a GPU's, such as -1.
    named = takewhile(lambda name: name.strip()[:1].isalnum(), visible.split(","))
    return min(count, len(list(named)))


def _measure_gpus() -> dict[str, float]:
    values: dict[str, float] = {}
    if gpus := _find_gpus():
        with suppress(pynvml.NVMLError):  # A partitioned GPU doesn't tell.
            used = sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus)
            values["gpu_memory_mib"] = used / 2**20
            values["gpu_percent"] = sum(pynvml.nvmlDeviceGetUtilizationRates(g).gpu for g in gpus)
    return values


@cache
def _find_gpus() -> list[object]:
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
