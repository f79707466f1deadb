"""The policy behind `serve`: it keeps each client's memory, and acts for clients in batches."""

from collections.abc import Mapping, Sequence

import anyio.lowlevel
import numpy as np

from asyncrl.actors import Actor
from asyncrl.concurrency import Bell
from asyncrl.data import Decision, Policy, Rows
from asyncrl.data.spaces import Space
from asyncrl.data.table import widen_dtype
from asyncrl.data.trees import Array, Tree, as_array, tree_get, tree_map, tree_put
from asyncrl.deploy.messages import Observation
from asyncrl.deploy.streams import OnAction, Stream
from asyncrl.envs.validation import Actions
from asyncrl.roles.batching import Batcher, Batching


class ServedPolicy:
    """The `Responder` that only acts, for up to `streams` streams."""

    def __init__(
        self,
        policy: Policy,
        action_space: Space,
        batching: Batching,
        *,
        streams: int,
    ) -> None:
        self._batching = batching
        self._streams = streams
        self._batcher = Batcher(
            policy,
            action_space,
            batching,
            slots=streams,
            explore=False,
            get_rows=self._get_rows,
            on_decision=self._answer,
        )
        self._actions = Actions(action_space)
        self._initial_memory = tree_map(as_array, policy.initial_state(1))
        self._memory = tree_map(lambda leaf: leaf.repeat(streams, axis=0), self._initial_memory)
        self._has_memory = not (isinstance(self._memory, tuple) and not self._memory)
        self._observations: dict[int, Observation] = {}
        self._callbacks: dict[int, OnAction] = {}
        self._bell = Bell()

    def set_weights(self, weights: Mapping[str, Array], *, explore: bool) -> None:
        """Act in this way from the next batch on. The clients' memories are kept."""
        self._batcher.set_weights(weights)
        self._batcher.explore = explore

    def request(self, stream: Stream, observation: Observation, on_action: OnAction) -> None:
        """Have `on_action` called with the action for `observation`, which is a batch of one."""
        if observation.is_last:
            on_action(None, {}, 0)
            return
        number = stream.number
        if observation.is_first:
            tree_put(self._memory, slice(number, number + 1), self._initial_memory)
        self._observations[number] = observation
        self._callbacks[number] = on_action
        self._batcher.add(number)
        self._bell.ring()

    def release(self, stream: Stream) -> None:
        """Do nothing, since a stream's memory is cleared as its next episode begins."""

    async def act_forever(self, actor: Actor) -> None:
        """Answer requests until cancelled, or until the policy raises."""
        while True:
            await self._bell.until(lambda: self._observations)
            await anyio.lowlevel.checkpoint()  # Requests that have come meanwhile join the batch.
            if self._batching.max_wait:
                await self._batcher.wait_to_fill(self._waiting, self._streams, self._bell)
            await self._batcher.act(self._waiting())
            actor.progressed()

    def _waiting(self) -> Array:
        return self._batcher.waiting.nonzero()[0]

    def _get_rows(self, streams: Array) -> tuple[Rows, Tree]:
        observations = [self._observations[stream] for stream in streams.tolist()]
        return as_rows(streams.copy(), observations), tree_get(self._memory, streams)

    def _answer(self, streams: Array, decision: Decision) -> None:
        if self._has_memory:
            self._memory = tree_map(widen_dtype, self._memory, decision.state)
            tree_put(self._memory, streams, decision.state)
        actions = self._actions.split(decision.action)
        for row, (stream, action) in enumerate(zip(streams.tolist(), actions, strict=True)):
            del self._observations[stream]
            on_action = self._callbacks.pop(stream)
            on_action(action, decision.events, row)


def as_rows(streams: Array, observations: Sequence[Observation]) -> Rows:
    """Return an observation of each of `streams` as one batch."""
    values, rewards, is_first, _, is_last, is_terminal = zip(*observations, strict=True)
    return Rows(
        streams=streams,
        observation=tree_map(lambda *parts: np.concatenate(parts), *values),
        reward=np.array(rewards),
        is_first=np.array(is_first),
        is_last=np.array(is_last),
        is_terminal=np.array(is_terminal),
    )
