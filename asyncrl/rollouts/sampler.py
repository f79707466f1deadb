"""The sampler: acts for a set of envs in its caller's task, until it has what was asked for."""

import inspect
import numbers
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import anyio
import numpy as np

from asyncrl.concurrency import Bell, open_tasks
from asyncrl.data import AgentSpec
from asyncrl.data.episodes import RANDOM, Episode
from asyncrl.data.protocols import AgentTemplate, check_decision
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.envs.attributes import Query
from asyncrl.errors import RunFailed, UsageError
from asyncrl.nets.uniform import RandomPolicy
from asyncrl.roles.access import EnvAccess
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.env_rpc import ask_envs
from asyncrl.rollouts import quotas
from asyncrl.rollouts.streams import Streams
from asyncrl.wire import Service, Switchboard

NO_WEIGHTS = "there is no policy with a set_weights method. Give one as policy=."
_MAX_FAILURES = 100  # Of one env, while the quota gets no fuller.


@dataclass(frozen=True)
class SamplerSpec:
    """With `lockstep`, plain envs are acted for in one batch, which makes a seed's work repeat."""

    index: int
    indices: range
    service: Service
    policy: Callable[[AgentSpec], Any] | None
    agent: AgentTemplate
    unroll: int
    explore: bool
    keep_interrupted: bool
    lockstep: bool
    coupled: bool
    """Whether the envs are a native vector env's, and so move only together."""


@asynccontextmanager
async def attach_sampler(
    plan: SamplerSpec, board: Switchboard, incarnation: int
) -> AsyncIterator["Sampler"]:
    """Serve the plan's workers, and yield their sampler once the spaces are known."""
    bell, closed = Bell(), anyio.Event()
    connections = WorkerConnections(plan.indices, bell.ring)
    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, plan.service, connections.attend)
        await bell.until(lambda: connections.described)
        try:
            yield Sampler(plan, board, connections, bell, closed, incarnation)
        finally:
            closed.set()
            bell.ring()
        tasks.cancel_scope.cancel()


class Sampler(EnvAccess):
    """Returns episodes, or chunks of them. Iterating over it gives whole ones as they end."""

    def __init__(
        self,
        plan: SamplerSpec,
        board: Switchboard,
        connections: WorkerConnections,
        bell: Bell,
        closed: anyio.Event,
        incarnation: int,
    ) -> None:
        super().__init__(self._own_spans, self._ask_envs)
        assert connections.described is not None
        spaces = Spaces.restore(connections.described.spaces)
        seed = derive_seed(plan.agent.seed, "policy", plan.index, incarnation)
        self.index = plan.index
        """From 1 in a pool's workers, and 0 in the main process."""
        self.envs = len(plan.indices)
        self.observation_space, self.action_space = spaces.observation, spaces.action
        self.policy: Any = plan.policy and plan.policy(replace(plan.agent, seed=seed).spec(spaces))
        self.weights: Mapping[str, Array] | None = None
        """What `set_weights` was last given."""
        self.version = 0

        self._plan, self._board, self._connections = plan, board, connections
        self._bell, self._closed, self._lock = bell, closed, anyio.Lock()
        self._random = cache(
            partial(RandomPolicy, spaces.observation, spaces.action, derive_seed(seed, "random"))
        )
        state = getattr(self.policy, "initial_state", lambda count: ())(1)
        self._streams = Streams(
            connections, plan.indices, state, keep_interrupted=plan.keep_interrupted
        )
        self._are_plain = not (connections.described.overlaps or plan.coupled)
        # Envs in other processes may have outlived an earlier sampler, in mid-episode.
        self._needs_reset = incarnation > 0
        self._is_untouched = not incarnation  # Every env is as its first reset left it.
        self._is_streaming = False
        self._turn = 0  # The slot that is next to play an episode more than the others.

    async def sample(
        self,
        *,
        steps: int | None = None,
        episodes: int | None = None,
        reset: bool = False,
        random: bool = False,
        stop_at_end: bool = False,
    ) -> list[Episode]:
        """Return chunks of at least `steps` steps in all, or exactly `episodes` whole episodes.

        With neither, `steps` is `envs` times `unroll`. `reset` begins new episodes first, and
        `random` sets the policy aside. With `stop_at_end`, no env goes past its episode's end.
        """
        if steps is not None and episodes is not None:
            raise UsageError("sample was given both steps and episodes. Give one.")
        if stop_at_end and self._plan.coupled:
            raise UsageError("a native vector env can't stop_at_end. Use vectorize=sync.")
        async with self._lock:
            self._is_streaming = False
            if episodes is not None:
                return await self._sample_episodes(whole_number("episodes", episodes), random)
            count = self.envs * self._plan.unroll if steps is None else steps
            return await self._sample_steps(
                whole_number("steps", count), reset, random, stop_at_end
            )

    def set_weights(self, weights: Mapping[str, Array], version: int | None = None) -> int:
        """Give the policy new weights, and return their version: by default, the next."""
        version = whole_number("version", self.version + 1 if version is None else version)
        if not hasattr(self.policy, "set_weights"):
            raise UsageError(NO_WEIGHTS)
        self.policy.set_weights(weights)
        self.weights, self.version = weights, version
        return version

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Episode:
        async with self._lock:
            if not self._is_streaming:
                self._reset()
                self._is_streaming = True
            await self._fill(quotas.NextChunk(self._streams), random=False)
            return self._streams.take_one()

    async def _sample_steps(
        self, count: int, reset: bool, random: bool, stop_at_end: bool
    ) -> list[Episode]:
        streams = self._streams
        streams.read()
        # A call that was cancelled may have left more steps than this one may return.
        if reset or self._needs_reset or (count and streams.steps.sum() >= count + self.envs):
            self._reset()
        if not count:
            return []
        if stop_at_end:
            await self._fill(quotas.Rollouts(streams, count), random)
        else:
            await self._fill(quotas.Steps(streams, count, even=self._are_plain), random)
        return streams.take_all()

    async def _sample_episodes(self, count: int, random: bool) -> list[Episode]:
        shares = np.roll((count + np.arange(self.envs)[::-1]) // self.envs, self._turn)
        self._turn = (self._turn + count) % self.envs
        self._reset()
        self._needs_reset = True
        await self._fill(quotas.Episodes(self._streams, shares, coupled=self._plan.coupled), random)
        chosen = []
        for chunk in self._streams.take_all():
            if shares[slot := chunk.env - self._plan.indices.start]:
                shares[slot] -= chunk.done
                chosen.append(chunk)
        return chosen

    def _reset(self) -> None:
        self._needs_reset = False
        if not self._is_untouched:
            self._streams.reset()

    async def _fill(self, quota: quotas.Quota, random: bool) -> None:
        streams, connections = self._streams, self._connections
        lockstep = self._plan.lockstep and self._are_plain
        record = -1
        streams.failures.clear()
        while True:
            self._check_open()
            streams.read()
            if (due := quota.due()) is None:
                return
            if quota.progress > record:
                record = quota.progress
                streams.failures.clear()
            elif (
                streams.failures
                and (worst := streams.failures.most_common(1)[0])[1] >= _MAX_FAILURES
            ):
                raise RunFailed(
                    f"env {worst[0]} failed in {_MAX_FAILURES} episodes in a row, and none got far "
                    "enough. The faults are logged above."
                )
            slots = (due & streams.waiting).nonzero()[0]
            if len(slots) and not (lockstep and (due & ~streams.waiting & ~streams.down).any()):
                await self._act(slots, random or self.policy is None)
            await self._bell.until(lambda: connections.has_messages or self._closed.is_set())

    async def _act(self, slots: Array, random: bool) -> None:
        self._is_untouched = False
        policy, version = (self._random(), RANDOM) if random else (self.policy, self.version)
        decision = policy.act(*self._streams.table.pending(slots), self._plan.explore)
        if inspect.isawaitable(decision):
            decision = await decision
        if not random:
            decision = check_decision(decision, self.action_space, len(slots))
        self._streams.answer(slots, decision, version)

    async def _own_spans(self) -> list[range]:
        return [self._plan.indices]

    async def _ask_envs(self, query: Query) -> list[Any]:
        self._check_open()
        self._is_untouched &= query.verb == "get"
        return await ask_envs(self._board, query)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise UsageError("this sampler is closed. Use it inside its `async with` block.")


def whole_number(name: str, value: Any) -> int:
    """Return `value`, which must be a count."""
    is_whole = isinstance(value, numbers.Real) and value % 1 == 0
    if not is_whole or value < 0:
        raise UsageError(f"{name} can't be {value!r}: give a whole number of at least 0.")
    return int(value)
