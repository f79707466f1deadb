"""Send a run's metrics, reports and faults wherever they go: its folder, sinks, log and caller."""

from collections import deque
from typing import Any

import anyio

from asyncrl.data.trees import Array
from asyncrl.run.folder import Folder
from asyncrl.run.parts import Part
from asyncrl.run.sinks import Sink
from asyncrl.stats.faults import Fault, FaultLog
from asyncrl.stats.ledger import EVAL, Ledger
from asyncrl.stats.rollup import STATS
from asyncrl.stats.usage import Usage

_MAX_UNREAD_ROWS = 1000


class Records:
    def __init__(self, ledger: Ledger, folder: Folder, sinks: list[Part]) -> None:
        self.unread: deque[tuple[tuple[str, Any], ...]] = deque(maxlen=_MAX_UNREAD_ROWS)
        """The items of each row. Dicts this large and long-lived would fragment the C heap."""
        self.sinks = [Sink(factory, folder.path, self.add_fault) for factory in sinks]
        self._ledger = ledger
        self._folder = folder
        self._faults = FaultLog()

    def add_row(self, reason: str | None) -> None:
        """`reason` is why the run has stopped, if it has."""
        # The last row is to show the epoch that met the stop rule, if one did.
        if not str(reason).removeprefix(EVAL).startswith(STATS):
            self._ledger.close_epoch()
        self._ledger.close_loads()
        row = self._ledger.row()
        self.unread.append(tuple(row.items()))
        self._folder.add_row(row)
        for sink in self.sinks:
            sink.write(row)

    def add_report(self, arrays: dict[str, Array]) -> None:
        env_steps = self._ledger.counts["env_steps"]
        self._folder.write_report(arrays, env_steps)
        for sink in self.sinks:
            sink.write({"seconds": self._ledger.seconds, "env_steps": env_steps, **arrays})

    def add_fault(self, fault: Fault) -> None:
        self._faults.add(fault)
        self._folder.add_fault(fault, self._ledger.seconds)

    async def measure_usage(self, interval: float) -> None:
        usage = Usage()
        while True:
            self._ledger.usage = await anyio.to_thread.run_sync(usage.measure)
            await anyio.sleep(interval)
