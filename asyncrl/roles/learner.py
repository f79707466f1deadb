"""The on-policy learner: trains on each batch in a thread, and publishes the weights after it."""

from dataclasses import dataclass, replace
from time import monotonic

import numpy as np

from asyncrl.actors import Actor
from asyncrl.concurrency import OwnThread, open_tasks
from asyncrl.data import Batch, Results
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Unrolls, slice_unrolls
from asyncrl.data.scores import Scorekeeper
from asyncrl.roles.agent import Agent, LearnerSpec
from asyncrl.roles.messages import BATCHES, CONTROL, WEIGHTS, Begin, Learned, Ready, Weights
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.roles.weights import Publisher
from asyncrl.stats.utilisation import LAG, LEARNER_BATCH, LEARNER_BUSY, Utilisation
from asyncrl.wire import Link, Switchboard


@dataclass(frozen=True)
class OnPolicyPlan(LearnerSpec):
    """With `lockstep`, no version of the weights is skipped, and episodes are scored here."""

    streams: int
    max_lag: int
    lockstep: bool = False


async def run_learner(plan: OnPolicyPlan, board: Switchboard, actor: Actor) -> None:
    """Learn, and serve `WEIGHTS`, until cancelled."""
    trainer = _Trainer(plan, board, actor)
    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, WEIGHTS, trainer.publisher.attend)
        tasks.start_soon(report_utilisation, trainer.utilisation, board)
        await board.stay_linked(CONTROL, trainer.train)


class _Trainer:
    def __init__(self, plan: OnPolicyPlan, board: Switchboard, actor: Actor) -> None:
        self.publisher = Publisher(1 + plan.max_lag if plan.lockstep else 1)
        self.utilisation = Utilisation()
        self._plan = plan
        self._board = board
        self._actor = actor
        self._scores = Scorekeeper(plan.streams) if plan.lockstep else None
        self._reported_at = monotonic()

    async def train(self, control: Link) -> None:
        """Go on from the reporter's snapshot, which is never more than one iteration old."""
        async with OwnThread().running() as thread:
            await self._train(control, thread)

    async def _train(self, control: Link, thread: OwnThread) -> None:
        begin: Begin = await control.receive()
        version = begin.counts["iterations"]
        env_steps = begin.counts["trained_steps"] + begin.counts["stale_steps"]
        agent = await thread.call(Agent, self._plan, begin)
        learned = Learned(await thread.call(agent.snapshot))
        with await self._board.connect(BATCHES) as batches:
            while True:
                await control.send(learned)
                await control.receive()
                self.publisher.publish(begin.spaces, Weights(version, agent.newest_weights))
                await batches.send(Ready(version))
                news, began = await batches.receive(), monotonic()
                batch, counts = self._prepare(news, version, env_steps)
                learned = await thread.call(self._iterate, agent, batch, counts)
                self.utilisation.add_work(LEARNER_BUSY, began)
                self.utilisation.add(LEARNER_BATCH, counts["trained_steps"])
                version, env_steps = version + 1, env_steps + sum(counts.values())
                self._actor.progressed()

    def _prepare(
        self, news: Unrolls | Digest, version: int, env_steps: int
    ) -> tuple[Batch | Results, dict[str, int]]:
        if isinstance(news, Digest):
            return Results(news.results, env_steps), {"trained_steps": news.steps}
        if self._plan.lockstep:  # They come in the order in which the workers finished.
            news = slice_unrolls(news, np.argsort(news.streams))
        valid = news.stepped & (version - news.version <= self._plan.max_lag)
        self.utilisation.add(LAG, version - float(news.version.mean()))
        trained, stepped = int(valid.sum()), int(news.stepped.sum())
        counts = {"trained_steps": trained, "stale_steps": stepped - trained}
        return Batch(**vars(news), valid=valid, env_steps=env_steps), counts

    def _iterate(self, agent: Agent, batch: Batch | Results, steps: dict[str, int]) -> Learned:
        agent.learn(batch)
        counts, metrics = agent.account()
        scores = self._scores.add(batch) if self._scores and isinstance(batch, Batch) else []
        report = Learned()
        if agent.reports and monotonic() >= self._reported_at + self._plan.report_every:
            report, self._reported_at = agent.report({"": [batch]}), monotonic()
        return replace(
            report,
            snapshot=agent.snapshot(),
            counts=counts | steps | {"iterations": 1},
            metrics=metrics | report.metrics,
            episodes=[
                (score.episode_return, score.length) for score in scores if not score.crashed
            ],
        )
