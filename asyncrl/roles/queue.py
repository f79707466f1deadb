"""On-policy replay: takes unrolls, hands out batches, and grants the budgets that pace both."""

from collections.abc import Callable
from typing import Any

from asyncrl.actors import Actor
from asyncrl.concurrency import open_tasks
from asyncrl.data.rows import Unrolls
from asyncrl.replay.digests import DigestQueue
from asyncrl.replay.gate import EvaluationGate
from asyncrl.replay.queue import UnrollQueue
from asyncrl.roles.grants import Grants
from asyncrl.roles.messages import BATCHES, EVAL_UNROLLS, UNROLLS, Ready
from asyncrl.roles.utilisation import report_utilisation
from asyncrl.stats.utilisation import QUEUED, Utilisation
from asyncrl.wire import Link, Outbox, Switchboard

Queue = UnrollQueue | DigestQueue


async def run_queue(
    make_queue: Callable[[], Queue], envs: int, eval_envs: int, board: Switchboard, actor: Actor
) -> None:
    """Serve `UNROLLS`, `EVAL_UNROLLS` and `BATCHES` until cancelled."""
    server = _Server(make_queue(), EvaluationGate(envs, eval_envs), actor)
    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, UNROLLS, server.training.attend)
        tasks.start_soon(board.serve, EVAL_UNROLLS, server.evaluation.attend)
        tasks.start_soon(board.serve, BATCHES, server.attend_learner)
        tasks.start_soon(report_utilisation, server.utilisation, board)


class _Server:
    def __init__(self, queue: Queue, pace: EvaluationGate, actor: Actor) -> None:
        self.training = Grants(queue, self._take_training, self._dispatch)
        self.evaluation = Grants(pace, self._take_evaluation, self._dispatch)
        self.utilisation = Utilisation()
        self._queue = queue
        self._pace = pace
        self._actor = actor
        self._learner = Outbox()

    async def attend_learner(self, link: Link) -> None:
        self._learner = Outbox()
        async with open_tasks() as tasks:
            tasks.start_soon(self._learner.deliver, link)
            while True:
                ready: Ready = await link.receive()
                self.utilisation.add(QUEUED, self._queue.depth)
                self._queue.learner_is_free(ready.version)
                self._dispatch()

    def _take_training(self, unrolls: Any, sender: Link) -> None:
        self._pace.count(unrolls, evaluation=False)
        self._queue.put(unrolls)

    def _take_evaluation(self, unrolls: Unrolls, sender: Link) -> None:
        self._pace.count(unrolls, evaluation=True)

    def _dispatch(self) -> None:
        self.training.send()
        self.evaluation.send()
        if (batch := self._queue.take()) is not None:
            self._learner.post(batch)
            self._actor.progressed()
