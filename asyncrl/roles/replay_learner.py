"""The off-policy learner: trains in a thread on the batches that replay keeps it stocked with."""

from collections import deque
from dataclasses import dataclass
from time import monotonic

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, OwnThread, open_tasks
from asyncrl.data.samples import PRIORITIES, Samples
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.roles.agent import Agent, LearnerSpec
from asyncrl.roles.messages import (
    BATCHES,
    CONTROL,
    WEIGHTS,
    Begin,
    Learned,
    Peek,
    Peeked,
    Sampled,
    Save,
    Trained,
    Weights,
)
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.roles.weights import Publisher
from asyncrl.stats.utilisation import LEARNER_BATCH, LEARNER_BUSY, QUEUED, Utilisation
from asyncrl.wire import Link, Outbox, Switchboard

_STINT = 0.05  # Seconds in the thread, after which it begins no further batch.
_PUBLISHING_GAP = 0.02  # Seconds at least; or this many times what `weights` takes:
_PUBLISHING_RATIO = 10


@dataclass(frozen=True)
class OffPolicyPlan(LearnerSpec):
    batch_rows: int


async def run_replay_learner(plan: OffPolicyPlan, board: Switchboard, actor: Actor) -> None:
    """Learn, and serve `WEIGHTS`, until cancelled."""
    publisher = Publisher()

    async def train(control: Link) -> None:
        begin: Begin = await control.receive()
        async with OwnThread().running() as thread, open_tasks() as tasks:
            agent = await thread.call(Agent, plan, begin)
            trainer = _Trainer(plan, agent, thread, begin, publisher)
            tasks.start_soon(trainer.take_orders, control)
            tasks.start_soon(report_utilisation, trainer.utilisation, board)
            tasks.start_soon(board.stay_linked, BATCHES, trainer.take_batches)
            await trainer.work(control, actor)

    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, WEIGHTS, publisher.attend)
        await board.stay_linked(CONTROL, train)


class _Trainer:
    """The version of its weights is the run's number of updates."""

    def __init__(
        self,
        plan: OffPolicyPlan,
        agent: Agent,
        thread: OwnThread,
        begin: Begin,
        publisher: Publisher,
    ) -> None:
        self.utilisation = Utilisation()
        self._plan = plan
        self._agent = agent
        self._thread = thread
        self._spaces = begin.spaces
        self._publisher = publisher
        self._updates, self._rows = begin.counts["updates"], begin.counts["trained_steps"]
        self._replay = Outbox()
        self._stock: deque[Samples] = deque()
        self._order: Save | None = None
        self._peeked: Peeked | None = None
        self._publish_at = 0.0
        self._bell = Bell()

    async def take_orders(self, control: Link) -> None:
        while True:
            self._order = await control.receive()
            self._bell.ring()

    async def take_batches(self, link: Link) -> None:
        # What an earlier replay handed out, and its keys, mean nothing to this one.
        self._replay, self._stock, self._peeked = Outbox(), deque(), None
        self._replay.post(Trained(self._rows, [], self._updates))
        async with open_tasks() as tasks:
            tasks.start_soon(self._replay.deliver, link)
            if self._agent.reports:
                tasks.start_soon(self._keep_peeking)
            while True:
                if isinstance(news := await link.receive(), Sampled):
                    self._stock += news.batches
                else:
                    self._peeked = news
                self._bell.ring()

    async def work(self, control: Link, actor: Actor) -> None:
        """Save, report and train in turn, so that none of them can starve another."""
        snapshot = await self._thread.call(self._agent.snapshot)
        await control.send(Learned(snapshot))
        self._publisher.publish(self._spaces, Weights(self._updates, snapshot.weights))
        while True:
            await self._bell.until(lambda: self._order or self._peeked or self._stock)
            if order := self._order:
                self._order = None
                snapshot = await self._thread.call(self._agent.snapshot)
                await control.send(Learned(snapshot, answers=order.number))
                if order.halt:
                    return
            if peeked := self._peeked:
                report = await self._thread.call(self._agent.report, peeked.batches)
                await control.send(report)
                self._peeked = None
                self._bell.ring()
            if self._stock:
                await control.send(await self._train())
                actor.progressed()

    async def _keep_peeking(self) -> None:
        while True:
            await anyio.sleep(self._plan.report_every)
            self._replay.post(Peek())
            await self._bell.until(lambda: self._peeked)
            await self._bell.until(lambda: not self._peeked)

    async def _train(self) -> Learned:
        replay, began = self._replay, monotonic()
        self.utilisation.add(QUEUED, len(self._stock))
        count, priorities, weights = await self._thread.call(self._stint, self._stock)
        (counts, metrics), rows = self._agent.account(), count * self._plan.batch_rows
        self._updates, self._rows = self._updates + counts["updates"], self._rows + rows
        priorities = priorities if replay is self._replay else []
        self._replay.post(Trained(self._rows, priorities, self._updates))
        self.utilisation.add_work(LEARNER_BUSY, began)
        self.utilisation.add(LEARNER_BATCH, rows, count)
        if weights is not None:
            self._publisher.publish(self._spaces, Weights(self._updates, weights))
        return Learned(counts=counts | {"trained_steps": rows}, metrics=metrics)

    def _stint(
        self, stock: deque[Samples]
    ) -> tuple[int, list[tuple[Array, Array]], dict[str, Array] | None]:
        """Use half of the stock at most, so that the rest lasts until replay has made it up."""
        count, most, priorities, began = 0, -(-len(stock) // 2), [], monotonic()
        while not count or (count < most and monotonic() < began + _STINT):
            batch, count = stock.popleft(), count + 1
            if (values := self._agent.learn(batch)) is not None:
                if values.shape != batch.keys.shape:
                    raise UsageError(
                        f"learn yielded {PRIORITIES} of shape {values.shape}. "
                        f"Give one for each sample: {batch.keys.shape}."
                    )
                priorities.append((batch.keys, values))
        if (now := monotonic()) < self._publish_at:
            return count, priorities, None
        weights = self._agent.weights()
        self._publish_at = now + max(_PUBLISHING_GAP, _PUBLISHING_RATIO * (monotonic() - now))
        return count, priorities, weights
