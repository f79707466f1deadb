"""The replay role: it connects an experience source to the inference servers and the learner.

The source decides everything: which streams may step, and what a batch is. This role only carries
its messages. See `replay/source.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import open_tasks
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Unrolls
from asyncrl.data.spaces import Spaces
from asyncrl.replay.archive import ChunkStore
from asyncrl.replay.source import ExperienceSource, Feedback, SourceContext, WaitingStreams
from asyncrl.roles.env_rpc import ask_about_goals
from asyncrl.roles.messages import (
    ARCHIVE,
    BATCHES,
    EVAL_UNROLLS,
    UNROLLS,
    Ask,
    Batches,
    FromInference,
    FromLearner,
    Grant,
    OpenReplay,
    ReplaySaved,
    ReportBatches,
    ReportRequest,
    SaveReplay,
    StreamsDown,
    ToLearner,
)
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.stats.faults import Fault
from asyncrl.wire import Link, Outbox, Switchboard, WireError


@dataclass(frozen=True, kw_only=True)
class ReplayRoleSpec:
    """What the replay role is built from."""

    make_source: Callable[[Spaces], ExperienceSource[Any]]
    envs: int
    eval_envs: int
    """The envs that play beside training all the time."""
    open_store: Callable[[Switchboard], ChunkStore] | None
    """Returns the place where the source may keep files. None means that it is to save nothing."""


async def run_replay(spec: ReplayRoleSpec, board: Switchboard, actor: Actor) -> None:
    """Open a new source from its last save, and then serve it until cancelled."""
    store = spec.open_store(board) if spec.open_store else None
    archiver = _SourceArchiver(spec.make_source, store)
    async with open_tasks() as tasks:
        tasks.start_soon(board.stay_linked, ARCHIVE, archiver.follow_coordinator)
        source = await archiver.opened()
        server = _ReplayServer(source, _EvaluationPacer(spec.envs, spec.eval_envs), actor)
        tasks.start_soon(board.serve, UNROLLS, server.training.serve)
        tasks.start_soon(board.serve, EVAL_UNROLLS, server.evaluation.serve)
        tasks.start_soon(board.serve, BATCHES, server.serve_learner)
        tasks.start_soon(report_utilisation, source.utilisation, board)
        judge_goals = partial(ask_about_goals, board)
        await source.run(SourceContext(judge_goals=judge_goals, notify=server.send_what_is_due))


class _SourceArchiver:
    """Opens the source once the coordinator has said from what, and saves it when asked."""

    def __init__(
        self, make_source: Callable[[Spaces], ExperienceSource[Any]], store: ChunkStore | None
    ) -> None:
        self._make_source = make_source
        self._store = store
        self._source: ExperienceSource[Any]
        self._is_open = anyio.Event()

    async def opened(self) -> ExperienceSource[Any]:
        """Wait until the source is open, and return it."""
        await self._is_open.wait()
        return self._source

    async def follow_coordinator(self, link: Link[ReplaySaved, OpenReplay | SaveReplay]) -> None:
        """Open the source, unless the coordinator has only restarted; then save it when asked."""
        request = await link.expect(OpenReplay)
        problems = []
        if not self._is_open.is_set():
            spaces = Spaces.restore(request.spaces)
            self._source = self._make_source(spaces)
            problems = await self._source.open(
                spaces, request.env_steps, request.saved, self._store
            )
            self._is_open.set()
        await link.send(ReplaySaved(None, [Fault("replay", problem) for problem in problems]))
        while True:
            await link.expect(SaveReplay)
            await link.send(await self._save())

    async def _save(self) -> ReplaySaved:
        try:
            return ReplaySaved(await self._source.save(), [])
        except (OSError, WireError) as error:
            return ReplaySaved(None, [Fault("replay", f"could not save its new rows: {error}")])


class _ReplayServer:
    """Passes each message to the source, and then sends whatever that has made due."""

    def __init__(
        self,
        source: ExperienceSource[Any],
        pacer: "_EvaluationPacer",
        actor: Actor,
    ) -> None:
        self.training = _GrantServer(source, self._add_training, self.send_what_is_due)
        self.evaluation = _GrantServer(pacer, self._add_evaluation, self.send_what_is_due)
        self._source = source
        self._pacer = pacer
        self._actor = actor
        self._learner: Outbox[ToLearner] | None = None

    async def serve_learner(self, link: Link[ToLearner, FromLearner]) -> None:
        """Send batches to one learner and take its feedback, until another takes its place."""
        self._source.feedback(await link.expect(Feedback))
        outbox: Outbox[ToLearner] = Outbox()
        self._learner = outbox
        async with open_tasks() as tasks:
            tasks.start_soon(outbox.deliver, link)
            while self._learner is outbox:
                self.send_what_is_due()
                match await link.receive():
                    case Feedback() as feedback if self._learner is outbox:
                        self._source.feedback(feedback)
                    case ReportRequest():
                        outbox.post(ReportBatches(self._source.report_batches()))
            tasks.cancel_scope.cancel()

    def _add_training(self, experience: Unrolls | Digest, sender: Hashable) -> None:
        self._source.add(experience, sender)
        self._pacer.count_training(experience.streams.tolist())
        if not self._source.traits.on_policy:  # On-policy, a restart would lose what was added.
            self._actor.progressed()

    def _add_evaluation(self, experience: Unrolls | Digest, sender: Hashable) -> None:
        if isinstance(experience, Unrolls):
            self._source.add_evaluation(experience, sender)
        self._pacer.count_evaluation(len(experience.streams))

    def send_what_is_due(self) -> None:
        """Send the grants and the batches that the source now has."""
        self.training.send_grants()
        self.evaluation.send_grants()
        if self._learner is None:
            return
        batches = self._source.next_batches()
        if not batches:
            return
        self._learner.post(Batches(batches))
        if self._source.traits.on_policy:  # Off-policy, saved rows give batches even if none come.
            self._actor.progressed()


class _Granter(Protocol):
    """Decides which streams may step. The methods are those of `ExperienceSource`."""

    def ask(self, streams: Iterable[int]) -> None: ...
    def forget(self, streams: Iterable[int]) -> None: ...
    def grant(self) -> tuple[list[int], int]: ...


class _GrantServer:
    """Replay's end of the links to inference servers: unrolls come in, and grants go out."""

    def __init__(
        self,
        granter: _Granter,
        on_experience: Callable[[Unrolls | Digest, Hashable], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called after each message, and when a link ends."""
        self._granter = granter
        self._on_experience = on_experience
        self._on_change = on_change
        self._owners: dict[int, Outbox[Grant]] = {}  # By stream: the server that last asked for it.

    async def serve(self, link: Link[Grant, FromInference]) -> None:
        """Serve one inference server. When it has gone, its streams are no longer waited for."""
        outbox: Outbox[Grant] = Outbox()
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(outbox.deliver, link)
                while True:
                    match await link.receive():
                        case Ask(streams):
                            self._owners |= dict.fromkeys(streams, outbox)
                            self._granter.ask(streams)
                        case StreamsDown(streams):
                            # What is said of another server's streams may be out of date.
                            own = [s for s in streams if self._owners.get(s, outbox) is outbox]
                            self._granter.forget(own)
                        case Unrolls() | Digest() as experience:
                            self._on_experience(experience, link)
                    self._on_change()
        finally:
            self._granter.forget([s for s, owner in self._owners.items() if owner is outbox])
            self._on_change()

    def send_grants(self) -> None:
        """Send the grants that are due, in one message to each server."""
        streams, version = self._granter.grant()
        by_owner = defaultdict(list)
        for stream in streams:
            by_owner[self._owners[stream]].append(stream)
        for owner, own in by_owner.items():
            owner.post(Grant(own, version))


class _EvaluationPacer:
    """Lets each evaluation env make as many unrolls as the average training env has."""

    def __init__(self, envs: int, eval_envs: int) -> None:
        self._envs = max(envs, 1)
        self._eval_envs = eval_envs
        self._seen: set[int] = set()
        self._waiting = WaitingStreams()
        # How many unrolls the average evaluation env is ahead of the average training env. It is
        # multiplied by both counts of envs, to stay a whole number.
        self._lead = 0

    def ask(self, streams: Iterable[int]) -> None:
        self._waiting.add(streams)

    def forget(self, streams: Iterable[int]) -> None:
        self._waiting.remove(streams)

    def grant(self) -> tuple[list[int], int]:
        if self._lead > 0:
            return [], 0
        return self._waiting.take(), 0

    def count_training(self, streams: list[int]) -> None:
        """Note that each of these training streams has made an unroll."""
        if self._eval_envs:
            self._seen.update(streams)  # Guests and simulators add to them.
            self._envs = max(self._envs, len(self._seen))
            self._lead -= len(streams) * self._eval_envs

    def count_evaluation(self, unrolls: int) -> None:
        """Note that the evaluation envs have made that many unrolls."""
        self._lead += unrolls * self._envs
