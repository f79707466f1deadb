"""Send a run's metrics, reports and faults wherever they go: its folder, sinks, log and caller."""

from collections import deque
from typing import NamedTuple

import anyio

from asyncrl.concurrency import open_tasks
from asyncrl.config.registry import Component
from asyncrl.data.trees import Array
from asyncrl.stats.faults import Fault, FaultLog, kind_of
from asyncrl.stats.metrics import EVAL, Metrics, Row
from asyncrl.stats.rollup import STATS
from asyncrl.stats.usage import Usage
from asyncrl.storage.folder import Folder
from asyncrl.training.sinks import Sink
from asyncrl.wire import decode, encode

_MAX_UNREAD_ROWS = 1000
_LINES_OF_A_KIND = 32  # After these, a kind of fault gets a line only as its count doubles.
_MAX_KINDS_UNWRITTEN = 256


class _Repeats(NamedTuple):
    """The faults of one kind that no line of `faults.jsonl` counts yet."""

    last: Fault
    times: int


class RunLogger:
    """Writes rows and reports to the folder and the sinks, and faults to the folder and the log.

    It also keeps the rows for whoever iterates over the `Run`. `sink_timeout` is the seconds that
    one call of a sink may take, once the run has ended.
    """

    def __init__(
        self, metrics: Metrics, folder: Folder, sinks: list[Component], sink_timeout: float
    ) -> None:
        # The rows are kept encoded. As objects they would take five times the memory.
        self._unread: deque[bytes] = deque(maxlen=_MAX_UNREAD_ROWS)
        self.sinks = [Sink(factory, folder.path, self.add_fault, sink_timeout) for factory in sinks]
        self._metrics = metrics
        self._folder = folder
        self._faults = FaultLog()
        self._unwritten: dict[str, _Repeats] = {}  # By the kind of fault.

    @property
    def has_unread_rows(self) -> bool:
        """Whether `read_row` has a row to return."""
        return bool(self._unread)

    def read_row(self) -> Row:
        """Return the oldest row that the run's caller has not read. The last 1,000 are kept."""
        return dict(decode(self._unread.popleft()))

    def add_row(self, reason: str | None) -> None:
        """Log the metrics as they stand. `reason` is why the run has stopped, if it has."""
        # The last row is to show the epoch that met the stop rule, if one did.
        if not str(reason).removeprefix(EVAL).startswith(STATS):
            self._metrics.close_epoch()
        self._metrics.close_utilisation()
        row = self._metrics.row()
        self._unread.append(encode(row))
        self._folder.add_row(row)
        for sink in self.sinks:
            sink.write(row)

    def add_report(self, arrays: dict[str, Array]) -> None:
        """Log the arrays of the agent's report."""
        env_steps = self._metrics.counts["env_steps"]
        self._folder.write_report(arrays, env_steps)
        for sink in self.sinks:
            report = {"seconds": self._metrics.seconds, "env_steps": env_steps, **arrays}
            sink.write(report, is_report=True)

    def add_fault(self, fault: Fault) -> None:
        """Log a fault. One of a kind that keeps coming is counted, and written now and then."""
        self._faults.add(fault)
        kind = kind_of(fault)
        total = self._faults.count(kind)
        earlier = self._unwritten.pop(kind, None)
        times = earlier.times + 1 if earlier else 1
        is_power_of_two = total.bit_count() == 1
        if total <= _LINES_OF_A_KIND or is_power_of_two:
            self._folder.add_fault(fault, self._metrics.seconds, times)
        else:
            self._unwritten[kind] = _Repeats(fault, times)
            if len(self._unwritten) > _MAX_KINDS_UNWRITTEN:
                self.flush_faults()

    def flush_faults(self) -> None:
        """Write a line for each kind of fault that has repeats which no line counts yet."""
        for repeats in self._unwritten.values():
            self._folder.add_fault(repeats.last, self._metrics.seconds, repeats.times)
        self._unwritten.clear()

    async def close_sinks(self, hurry: anyio.Event) -> None:
        """Wait for each sink to finish; or once `hurry` is set, for only a few seconds more."""

        async def hurry_when_asked() -> None:
            await hurry.wait()
            for sink in self.sinks:
                sink.hurry()

        async with open_tasks() as helpers:
            helpers.start_soon(hurry_when_asked)
            async with open_tasks() as tasks:
                for sink in self.sinks:
                    tasks.start_soon(sink.close)
            helpers.cancel_scope.cancel()

    async def measure_usage(self, interval: float) -> None:
        """Keep the metrics of CPU, memory and GPU up to date, until cancelled."""
        usage = Usage()
        while True:
            self._metrics.set_usage(await anyio.to_thread.run_sync(usage.measure))
            await anyio.sleep(interval)
