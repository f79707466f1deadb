"""Off-policy replay: stores unrolls, keeps the learner stocked, and holds both to a ratio."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asyncrl.actors import Actor
from asyncrl.algorithms.settings import OffPolicySettings, Schedule, value_at
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data.rows import Unrolls
from asyncrl.data.samples import split_samples
from asyncrl.data.spaces import Space, Spaces
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.replay.archive import Archive, ChunkStore
from asyncrl.replay.buffer import Buffer, ReplaySpec
from asyncrl.replay.frames import Frames
from asyncrl.replay.gate import EvaluationGate, Gate
from asyncrl.replay.limiter import Limiter
from asyncrl.replay.storage import check_room
from asyncrl.roles.grants import Grants
from asyncrl.roles.messages import (
    ARCHIVE,
    BATCHES,
    EVAL_UNROLLS,
    UNROLLS,
    Peek,
    Peeked,
    Restore,
    Sampled,
    Stored,
    Trained,
)
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.stats.faults import Fault
from asyncrl.stats.metrics import EVAL
from asyncrl.stats.utilisation import LAG, Utilisation
from asyncrl.wire import Link, Outbox, Switchboard, WireError

_STOCK_BYTES = 1 << 26  # Of the batches that a learner holds, unless that is fewer than two.


@dataclass(frozen=True)
class ReplayPlan:
    """`specs` make the spec of the `training` buffer, and maybe of one for `evaluation`."""

    factory: Callable[[ReplaySpec], Buffer]
    specs: dict[str, Callable[[Space], ReplaySpec]]
    learn: dict[str, Any]
    """The values of `OffPolicySettings`."""
    batch_rows: int
    envs: int
    eval_envs: int
    beta: Schedule
    report_batches: int
    report_length: int
    chunk_store: Callable[[Switchboard], ChunkStore] | None
    """Gives the place where rows are saved, if they are."""


async def run_replay(plan: ReplayPlan, board: Switchboard, actor: Actor) -> None:
    """Go on from the newest save; then serve `UNROLLS`, `EVAL_UNROLLS` and `BATCHES`."""
    server = _Server(plan, plan.chunk_store(board) if plan.chunk_store else None, actor)
    async with open_tasks() as tasks:
        tasks.start_soon(board.stay_linked, ARCHIVE, server.keep_archives)
        await server.bell.until(lambda: server.buffers)
        tasks.start_soon(board.serve, UNROLLS, server.training.attend)
        tasks.start_soon(board.serve, EVAL_UNROLLS, server.evaluation.attend)
        tasks.start_soon(board.serve, BATCHES, server.attend_learner)
        tasks.start_soon(report_utilisation, server.utilisation, board)


def _build_buffers(plan: ReplayPlan, space: Space) -> dict[str, Buffer]:
    specs = {name: spec(space) for name, spec in plan.specs.items()}
    row_bytes = Frames(space, specs["training"].frames).row_bytes
    check_room(sum(spec.capacity for spec in specs.values()), row_bytes)
    buffers = {name: plan.factory(spec) for name, spec in specs.items()}
    if not all(isinstance(buffer, Buffer) for buffer in buffers.values()):
        raise UsageError("replay.factory must return an asyncrl.replay.Buffer. Subclass that.")
    return buffers


class _Server:
    def __init__(self, plan: ReplayPlan, chunk_store: ChunkStore | None, actor: Actor) -> None:
        self._plan = plan
        self._chunk_store = chunk_store
        self._actor = actor
        self._learn = learn = OffPolicySettings(**plan.learn)
        self._limiter = Limiter(learn.train_ratio, plan.batch_rows, learn.warmup, learn.ahead)
        self._pace = EvaluationGate(plan.envs, plan.eval_envs)
        self.training = Grants(Gate(self._envs_may_step), self._take_training, self._dispatch)
        self.evaluation = Grants(self._pace, self._take_evaluation, self._dispatch)
        self.buffers: dict[str, Buffer] = {}
        self.bell = Bell()
        self._archives: dict[str, Archive] = {}
        self._senders: dict[int, Link] = {}
        self._learner: Outbox | None = None
        self._handed_out: deque[Array] = deque(maxlen=max(learn.ahead, 2))  # Each batch's keys.
        self._env_steps = self._version = 0
        self.utilisation = Utilisation()

    async def keep_archives(self, link: Link) -> None:
        restore: Restore = await link.receive()
        await link.send(Stored(None, [] if self.buffers else await self._restore(restore)))
        while True:
            await link.receive()
            await link.send(await self._store())

    async def attend_learner(self, link: Link) -> None:
        hello: Trained = await link.receive()
        self._limiter.meet_learner(hello.rows)
        self._version = hello.version
        self._learner = outbox = Outbox()
        async with open_tasks() as tasks:
            tasks.start_soon(outbox.deliver, link)
            while self._learner is outbox:
                self._dispatch()
                match await link.receive():
                    case Trained(rows, priorities, version) if self._learner is outbox:
                        self._version = version
                        self._limiter.note_trained(rows)
                        for keys, values in priorities:
                            self.buffers["training"].prioritize(keys, values)
                    case Peek():
                        outbox.post(self._peek())
            tasks.cancel_scope.cancel()

    async def _restore(self, restore: Restore) -> list[Fault]:
        plan, space = self._plan, Spaces.restore(restore.spaces).observation
        buffers = _build_buffers(plan, space)
        problems = []
        if self._chunk_store:
            self._archives = {name: Archive(self._chunk_store, b) for name, b in buffers.items()}
            if state := restore.state:
                self._limiter.load(state["limiter"])
                for name in buffers.keys() & state["buffers"].keys():
                    problems += await self._archives[name].load(state["buffers"][name])
        self.buffers, self._env_steps = buffers, restore.env_steps
        self.bell.ring()
        return [Fault("replay", problem) for problem in problems]

    async def _store(self) -> Stored:
        if not self._archives:
            return Stored(None, [])
        limiter, batches = self._limiter.save(), list(self._handed_out)
        untrained = batches[max(len(batches) - self._limiter.batches_held, 0) :]
        self.buffers["training"].selector.note_untrained(np.array(untrained, np.int64).ravel())
        try:
            buffers = {name: await archive.save() for name, archive in self._archives.items()}
        except (OSError, WireError) as error:
            return Stored(None, [Fault("replay", f"could not save its new rows: {error}")])
        return Stored({"limiter": limiter, "buffers": buffers}, [])

    def _take_training(self, unrolls: Unrolls, sender: Link) -> None:
        if self._learn.clip_rewards:
            unrolls = replace(unrolls, reward=unrolls.reward.clip(-1, 1))
        self.buffers["training"].add(self._mark_breaks(unrolls, sender))
        self._pace.count(unrolls, evaluation=False)
        self._limiter.add_steps(steps := int(unrolls.stepped.sum()))
        self._env_steps += steps
        self.utilisation.add(LAG, max(self._version - float(unrolls.version.mean()), 0))
        self._actor.progressed()

    def _take_evaluation(self, unrolls: Unrolls, sender: Link) -> None:
        self.buffers["evaluation"].add(self._mark_breaks(unrolls, sender))
        self._pace.count(unrolls, evaluation=True)

    def _mark_breaks(self, unrolls: Unrolls, sender: Link) -> Unrolls:
        """Only an unroll from the same link as its stream's last is known to follow on from it."""
        streams = unrolls.streams.tolist()
        if not any(breaks := [self._senders.get(stream) is not sender for stream in streams]):
            return unrolls
        self._senders |= dict.fromkeys(streams, sender)
        is_first = unrolls.is_first.copy()
        is_first[0] |= breaks
        return replace(unrolls, is_first=is_first)

    def _envs_may_step(self) -> bool:
        starves = self.buffers["training"].available < self._learn.batch
        return self._limiter.envs_may_step or (starves and not self._limiter.batches_held)

    def _dispatch(self) -> None:
        self._restock()
        self.training.send()
        self.evaluation.send()

    def _restock(self) -> None:
        buffer, limiter, size = self.buffers["training"], self._limiter, self._learn.batch
        affordable = _STOCK_BYTES // (self._plan.batch_rows * buffer.storage.row_bytes + 1)
        room = max(min(self._learn.ahead, affordable), 2) - limiter.batches_held
        count = int(min(room, limiter.batches_due, buffer.available / size))
        if self._learner and count > 0:
            samples = buffer.sample(count * size, value_at(self._plan.beta, self._env_steps))
            limiter.hand_out(count)
            self._handed_out += np.split(samples.keys, count)
            self._learner.post(Sampled(split_samples(samples, size, self._env_steps)))

    def _peek(self) -> Peeked:
        plan, batches = self._plan, {}
        for name, buffer in self.buffers.items():
            found = [
                buffer.peek(self._learn.batch, plan.report_length)
                for _ in range(plan.report_batches)
            ]
            prefix = EVAL if name == "evaluation" else ""
            batches[prefix] = [replace(b, env_steps=self._env_steps) for b in found if b]
        return Peeked(batches)
