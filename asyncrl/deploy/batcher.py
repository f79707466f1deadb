"""Put many callers' questions to the inference server, by standing in for its three peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import Rows
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, tree_map
from asyncrl.deploy.messages import Question
from asyncrl.envs import validation
from asyncrl.roles.inference import Batching, InferenceSpec, run_inference
from asyncrl.roles.messages import ACTIONS, UNROLLS, WEIGHTS, Actions, Ask, Grant
from asyncrl.roles.weights import Publisher
from asyncrl.wire import Link, open_switchboard

Answer = Callable[[Any, dict[str, Array], int], None]
"""Takes an action; and the events of its batch, with its row in that."""


class Batcher:
    """Each caller is a stream, whose memory the server keeps. It has one question at a time."""

    def __init__(self, plan: InferenceSpec, spaces: Spaces, publisher: Publisher) -> None:
        self._plan, self._publisher = plan, publisher
        self._actions = validation.Actions(spaces.action)
        self._unsent: dict[int, Question] = {}
        self._waiting: dict[int, Answer] = {}
        self._bell = Bell()

    async def run(self, actor: Actor) -> None:
        services = dict.fromkeys((ACTIONS.name, UNROLLS.name, WEIGHTS.name))
        async with open_switchboard(services) as board, open_tasks() as tasks:
            tasks.start_soon(board.serve, WEIGHTS, self._publisher.attend)
            tasks.start_soon(board.serve, UNROLLS, _grant_all)
            tasks.start_soon(run_inference, self._plan, board, actor)
            await board.stay_linked(ACTIONS, partial(self._trade, actor))

    def ask(self, stream: int, question: Question, answer: Answer) -> None:
        self._unsent[stream], self._waiting[stream] = question, answer
        self._bell.ring()

    async def _trade(self, actor: Actor, link: Link) -> None:
        async with open_tasks() as tasks:
            tasks.start_soon(self._send_rows, link)
            while True:
                answer: Actions = await link.receive()
                each = zip(answer.streams.tolist(), self._actions.split(answer.action), strict=True)
                for row, (stream, action) in enumerate(each):
                    self._waiting.pop(stream)(action, answer.events, row)
                actor.progressed()
                self._bell.ring()

    async def _send_rows(self, link: Link) -> None:
        # A plain server acts on each message alone, so sending ahead would queue up tiny batches.
        may_overlap = self._plan.batching != Batching()

        def is_due() -> object:
            return self._unsent and (may_overlap or len(self._unsent) == len(self._waiting))

        while True:
            await self._bell.until(is_due)
            unsent, self._unsent = self._unsent, {}
            observations, rewards, firsts, _ = zip(*unsent.values(), strict=True)
            observation = tree_map(lambda *parts: np.concatenate(parts), *observations)
            no = np.zeros(len(unsent), bool)
            streams = np.array(list(unsent))
            await link.send(Rows(streams, observation, np.array(rewards), np.array(firsts), no, no))


async def _grant_all(link: Link) -> None:
    while True:
        if isinstance(news := await link.receive(), Ask):
            await link.send(Grant(news.streams, 0))
