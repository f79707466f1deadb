"""An evaluation's referee: stands in for learner, replay and reporter, granting by quota."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data.episodes import Recording
from asyncrl.data.joint import agent_returns
from asyncrl.data.recorder import Recorder
from asyncrl.data.rows import Unrolls
from asyncrl.data.scores import Score, Scorekeeper
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.errors import RunFailed
from asyncrl.roles.messages import (
    REPORTS,
    UNROLLS,
    WEIGHTS,
    Ask,
    Described,
    Grant,
    Weights,
    WorkerStats,
)
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.stats.faults import FaultLog
from asyncrl.stats.metrics import Metrics
from asyncrl.wire import Link, Outbox, Switchboard


@dataclass(frozen=True)
class Match:
    """`episodes` episodes or `steps` steps, whichever ends first, of the envs `streams`.

    Envs that are `coupled` move only together, so those that have played their share play on.
    """

    spaces: Spaces | None
    weights: dict[str, Array]
    streams: range
    episodes: float
    steps: float
    coupled: bool
    longest: float = np.inf
    """An episode that outlasts this many steps ends the match, with an error."""


class Referee:
    """Grants unrolls of one row. Scores go to `on_score`, and all other statistics to `metrics`.

    Episode n belongs to env n % `envs`. Taking the first to finish would favour short ones, and
    playing a crashed one again would favour the survivors. Only an env that keeps failing
    hands on the episodes that it has yet to begin.
    """

    def __init__(
        self,
        match: Match,
        metrics: Metrics,
        on_score: Callable[[Score], None],
        on_episode: Callable[[Recording], None] | None,
    ) -> None:
        self.scores: list[Score] = []
        self.steps = 0
        self.before_grant: Callable[[], Awaitable[None]] | None = None
        """Called while the envs that are to move next are at rest."""
        self.on_stats: Callable[[WorkerStats], None] = lambda stats: None
        envs = len(match.streams)
        self._reports = WorkerReports(self.take_stats, expected=match.spaces)
        self._match, self._metrics = match, metrics
        self._is_joint = bool(match.spaces and match.spaces.policy_map)
        self._on_episode = on_episode
        self._recorder = Recorder()
        self._on_score = on_score
        self._scorekeeper = Scorekeeper(envs)
        self._next_episode = list(range(envs))
        self._inherited: list[deque[int]] = [deque() for _ in range(envs)]
        self._resting: dict[int, Outbox] = {}  # Streams that asked when they had nothing to play.
        self._early: dict[int, Score] = {}  # Finished before an episode with a lower number.
        self._faults = FaultLog()
        self._bell = Bell()

    async def serve(self, board: Switchboard) -> None:
        """Serve `WEIGHTS`, `UNROLLS` and `REPORTS` until cancelled."""
        async with open_tasks() as tasks:
            tasks.start_soon(board.serve, WEIGHTS, self._publish)
            tasks.start_soon(board.serve, UNROLLS, self._attend_inference)
            tasks.start_soon(board.serve, REPORTS, self._reports.attend)

    async def wait(self) -> None:
        """Wait until the quota has been played."""
        await self._bell.until(lambda: self._is_done)
        for stream in filter(self._has_share_left, self._recorder.unfinished()):
            self._record(stream)

    def take_stats(self, stats: WorkerStats) -> None:
        for fault in stats.faults:
            self._faults.add(fault)
        self._reports.add_statistics(stats, self._metrics)
        self.on_stats(stats)

    def hand_on(self, indices: Iterable[int]) -> None:
        """Deal out to the other envs, if there are any, what these had yet to play."""
        first, envs = self._match.streams.start, len(self._match.streams)
        failing = {index - first for index in indices}
        heirs = [stream for stream in range(envs) if stream not in failing]
        if not heirs or self._match.episodes == np.inf:
            return
        for stream in sorted(failing):
            while self._has_share_left(stream):
                heir = min(heirs, key=lambda heir: len(self._inherited[heir]))
                self._inherited[heir].append(self._take_episode(stream))
                if outbox := self._resting.pop(heir, None):
                    outbox.post(Grant([first + heir], 0))

    @property
    def _is_done(self) -> bool:
        return len(self.scores) >= self._match.episodes or self.steps >= self._match.steps

    async def _publish(self, link: Link) -> None:
        await link.send(Described(await self._reports.described()))
        await link.send(Weights(0, self._match.weights))
        await link.receive()

    async def _attend_inference(self, link: Link) -> None:
        first, outbox = self._match.streams.start, Outbox()
        async with open_tasks() as tasks:
            tasks.start_soon(outbox.deliver, link)
            while True:
                match await link.receive():
                    case Ask(streams) if not self._is_done:
                        await self._grant(streams, outbox)
                    case Unrolls() as unrolls:
                        self._score(replace(unrolls, streams=unrolls.streams - first))

    async def _grant(self, indices: list[int], outbox: Outbox) -> None:
        due = []
        for index in indices:
            stream = index - self._match.streams.start
            if self._match.coupled or self._has_share_left(stream):
                due.append(index)
            else:
                self._resting[stream] = outbox
        if due:
            if self.before_grant:
                await self.before_grant()
            outbox.post(Grant(due, 0))

    def _has_share_left(self, stream: int) -> bool:
        return self._current_episode(stream) < self._match.episodes

    def _current_episode(self, stream: int) -> int:
        own, inherited = self._next_episode[stream], self._inherited[stream]
        return inherited[0] if inherited and own >= self._match.episodes else own

    def _take_episode(self, stream: int) -> int:
        """Return the number of a stream's current episode, and move on to its next."""
        if (number := self._next_episode[stream]) >= self._match.episodes:
            return self._inherited[stream].popleft()
        self._next_episode[stream] += len(self._next_episode)
        return number

    def _record(self, stream: int) -> None:
        if self._on_episode:
            spaces = self._reports.spaces
            assert spaces is not None
            self._on_episode(self._recorder.take(stream, self._current_episode(stream), spaces))

    def _score(self, unrolls: Unrolls) -> None:
        self.steps += int(unrolls.stepped.sum())
        if self._on_episode:
            self._recorder.add(unrolls)
        for score in self._scorekeeper.add(unrolls):
            if self._is_joint:  # A crashed episode's last row is the older of the two.
                rows = agent_returns(unrolls.observation)[0 if score.crashed else 1]
                [own] = rows[unrolls.streams == score.stream]
                score = score._replace(agent_returns=tuple(own.tolist()))
            if self._has_share_left(score.stream):
                if not score.crashed:
                    self._record(score.stream)
                self._early[self._take_episode(score.stream)] = score
        while len(self.scores) in self._early:
            self.scores.append(self._early.pop(len(self.scores)))
            self._on_score(self.scores[-1])
        if self._scorekeeper.lengths.max() > self._match.longest:
            raise RunFailed(
                f"an episode went on for over {self._match.longest:,} steps. Add a TimeLimit "
                "wrapper, or raise eval.max_steps; or to play a fixed number, give evaluate steps."
            )
        self._bell.ring()
