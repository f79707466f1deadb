"""Send the coordinator a worker's spaces, and then its steps, episodes and faults as they come."""

from collections import Counter
from contextlib import suppress

import anyio

from asyncrl.concurrency import Bell
from asyncrl.envs.group import EnvGroup
from asyncrl.envs.heartbeat import Heartbeat
from asyncrl.roles.messages import REPORTS, Described, Report, WorkerStats
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, LinkBroken, LinkClosed, Switchboard

_URGENT_TIMEOUT = 1.0  # Seconds for a message that is sent even though the worker is cancelled.


class StatsSender:
    """A worker's end of `REPORTS`. It gathers `WorkerStats`, and sends them each `interval`."""

    def __init__(self, group: EnvGroup, heartbeat: Heartbeat, interval: float) -> None:
        self.bell = Bell()
        """Ring it when there may be something to send."""
        self.is_linked = anyio.Event()
        """Set once there is a link to the coordinator, so that a fault can be sent at once."""
        self.mistake: str | None = None
        """What is wrong with how the env is written, if that is known. Every message repeats it."""
        self._group = group
        self._heartbeat = heartbeat
        self._interval = interval
        self._link: Link[Report, None] | None = None
        self._counts: Counter[str] = Counter()
        self._faults: list[Fault] = []
        self._reported_step_calls = heartbeat.step_calls
        self._have_envs_changed = False
        self._unsent: WorkerStats | None = None

    def add_fault(self, fault: Fault) -> None:
        """Put a fault in the next message."""
        self._faults.append(fault)

    def count(self, name: str, amount: int) -> None:
        """Add to one of the counts in the next message."""
        self._counts[name] += amount

    def note_env_change(self) -> None:
        """Have a message sent, even an empty one, because an env was built or released.

        The message wakes those in the main process who read the heartbeat.
        """
        self._have_envs_changed = True
        self.bell.ring()

    async def run(self, link: Link[Report, None]) -> None:
        """Send the spaces as soon as they are known, and stats whenever there are any."""
        linked_at = anyio.current_time()
        has_sent_spaces = False
        self._have_envs_changed = True
        self._link = link
        self.is_linked.set()
        while True:
            await self.bell.until(self._has_anything_to_send)
            self._have_envs_changed = False
            if not has_sent_spaces and self._group.spaces is not None:
                await link.send(Described(self._group.spaces.describe()))
                has_sent_spaces = True
            await self._send(link)
            # A new worker sends more often, in case its envs always kill it early.
            age = anyio.current_time() - linked_at
            await anyio.sleep(min(self._interval, age / 8))

    async def send_now(self) -> None:
        """Send what there is without waiting for the interval, if the link is open."""
        if self._link is not None and self._link.is_open:
            with (
                anyio.move_on_after(_URGENT_TIMEOUT, shield=True),
                suppress(LinkBroken, LinkClosed),
            ):
                await self._link.send(self._take_stats())

    async def send_last(self, board: Switchboard) -> None:
        """Send what is left as the worker ends, even if it has been cancelled.

        This waits until that has been read, since its reader is the next to be stopped.
        """
        is_monitored = self._group.spec.watch.declared is not None
        if not (self._has_anything_to_send() or is_monitored):
            return
        with (
            anyio.move_on_after(_URGENT_TIMEOUT, shield=True),
            suppress(OSError, LinkBroken),
            await board.connect(REPORTS) as link,
        ):
            if self._unsent:
                await self._send(link)
            await self._send(link)
            await link.send(None)
            await link.receive()

    async def _send(self, link: Link[Report, None]) -> None:
        """Send one message. If that is interrupted, the same one is sent the next time."""
        if self._unsent is None:
            self._unsent = self._take_stats()
        await link.send(self._unsent)
        self._unsent = None

    def _has_anything_to_send(self) -> bool:
        group = self._group
        return bool(
            self._heartbeat.step_calls != self._reported_step_calls
            or group.columns.finished
            or group.columns.silent
            or self._have_envs_changed
            or self._unsent
            or self._faults
            or group.findings.write_errors
            or group.findings.inbox.period.base_steps
            or any(self._counts.values())
        )

    def _take_stats(self) -> WorkerStats:
        """Return all that has happened since the last call, and begin to gather afresh."""
        spec = self._group.spec
        columns = self._group.columns
        findings = self._group.findings
        self._reported_step_calls = self._heartbeat.step_calls
        while findings.write_errors:
            self._faults.append(Fault.of("the recorder", findings.write_errors.pop()))
        stats = WorkerStats(
            worker=spec.worker,
            step_calls=self._reported_step_calls,
            episodes=columns.finished,
            counts={
                **self._counts,
                "interrupted_episodes": columns.interrupted,
                "silent_episodes": columns.silent,
            },
            faults=self._faults,
            logs=columns.logs,
            evaluation=spec.evaluation,
            agent_returns=columns.agent_returns,
            statistics=None if spec.watch.declared is None else findings.inbox.take(),
            utilisation=self._group.utilisation.take(),
            mistake=self.mistake,
        )
        columns.finished = []
        columns.agent_returns = []
        columns.logs = []
        columns.interrupted = 0
        columns.silent = 0
        self._counts = Counter()
        self._faults = []
        return stats
