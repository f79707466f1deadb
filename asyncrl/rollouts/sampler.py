"""The sampler: it acts for a set of envs in its caller's task, until it has what was asked for."""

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
from asyncrl.data.chunks import ChunkTable
from asyncrl.data.episodes import RANDOM, Episode
from asyncrl.data.protocols import AgentTemplate, check_decision
from asyncrl.data.seeds import derive_seed
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.envs.attributes import Query
from asyncrl.errors import UsageError
from asyncrl.roles.connections import WorkerConnections
from asyncrl.roles.env_rpc import EnvAccess, ask_envs
from asyncrl.roles.messages import FromWorker, ToWorker
from asyncrl.rollouts import quotas
from asyncrl.rollouts.sampler_policy import (
    build_random_policy,
    build_sampling_policy,
    initial_state,
)
from asyncrl.rollouts.streams import Quota, Streams
from asyncrl.wire import Service, Switchboard

NO_WEIGHTS = "there is no policy with a set_weights method. Give one as policy=."


@dataclass(frozen=True, kw_only=True)
class SamplerSpec:
    """All that one sampler is built from."""

    index: int
    indices: range
    """The indices of its envs."""
    service: Service[FromWorker, ToWorker]
    """The service on which their workers send it rows."""
    policy: Callable[[AgentSpec], Any] | None
    """What makes the policy. With None, actions are random."""
    agent: AgentTemplate
    unroll: int
    explore: bool
    keep_interrupted: bool
    lockstep: bool
    """Whether to act for all envs in one batch, which makes a seed's episodes repeat. It applies
    only to envs that step one after another."""
    coupled: bool
    """Whether the envs are a native vector env's, and so move only together."""


@asynccontextmanager
async def attach_sampler(
    spec: SamplerSpec, board: Switchboard, incarnation: int
) -> AsyncIterator["Sampler"]:
    """Serve the workers of the spec's envs, and yield their sampler once the spaces are known."""
    bell = Bell()
    connections = WorkerConnections(spec.indices, bell.ring)
    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, spec.service, connections.attend)
        await bell.until(lambda: connections.described)
        sampler = Sampler(spec, board, connections, bell, incarnation)
        try:
            yield sampler
        finally:
            sampler._streams.close()
        tasks.cancel_scope.cancel()


class Sampler(EnvAccess):
    """Returns episodes, or chunks of them. Iterating over it gives whole ones as they end.

    Get one from `open_sampler`, or as the first argument of a function that a pool calls.
    """

    def __init__(
        self,
        spec: SamplerSpec,
        board: Switchboard,
        connections: WorkerConnections,
        bell: Bell,
        incarnation: int,
    ) -> None:
        super().__init__(self._own_spans, self._ask_envs)
        assert connections.described is not None
        spaces = Spaces.restore(connections.described.spaces)
        seed = derive_seed(spec.agent.seed, "policy", spec.index, incarnation)
        self.index = spec.index
        """From 1 in a pool's workers, and 0 in the main process."""
        self.envs = len(spec.indices)
        self.observation_space = spaces.observation
        self.action_space = spaces.action
        self.policy: Any = None
        if spec.policy is not None:
            self.policy = build_sampling_policy(spec.policy, replace(spec.agent, seed=seed), spaces)
        self.weights: Mapping[str, Array] | None = None
        """What `set_weights` was last given."""
        self.version = 0

        self._spec = spec
        self._board = board
        self._lock = anyio.Lock()
        random_agent = replace(spec.agent, seed=derive_seed(seed, "random"))
        self._random_policy = cache(partial(build_random_policy, random_agent, spaces))
        self._envs_step_in_turn = not (connections.described.overlaps or spec.coupled)
        self._streams = Streams(
            connections,
            bell,
            spec.indices,
            ChunkTable(spec.indices, initial_state(self.policy, 1)),
            keep_interrupted=spec.keep_interrupted,
            lockstep=spec.lockstep and self._envs_step_in_turn,
        )
        # Envs in other processes may have outlived an earlier sampler, in mid-episode.
        self._needs_reset = incarnation > 0
        self._is_untouched = incarnation == 0  # Every env is as its first reset left it.
        self._is_iterating = False
        self._next_extra_episode = 0  # The slot that is next to play one more than the others.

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
        if stop_at_end and self._spec.coupled:
            raise UsageError("a native vector env can't stop_at_end. Use vectorize=sync.")
        async with self._lock:
            self._is_iterating = False
            if episodes is not None:
                count = whole_number("episodes", episodes)
                return await self._sample_episodes(count, random=random)
            count = whole_number("steps", self.envs * self._spec.unroll if steps is None else steps)
            return await self._sample_steps(
                count, reset=reset, random=random, stop_at_end=stop_at_end
            )

    def set_weights(self, weights: Mapping[str, Array], version: int | None = None) -> int:
        """Give the policy new weights, and return their version: by default, the next."""
        version = whole_number("version", self.version + 1 if version is None else version)
        if not hasattr(self.policy, "set_weights"):
            raise UsageError(NO_WEIGHTS)
        self.policy.set_weights(weights)
        self.weights = weights
        self.version = version
        return version

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Episode:
        async with self._lock:
            if not self._is_iterating:
                self._reset()
                self._is_iterating = True
            await self._fill(quotas.NextEpisode(self._streams), random=False)
            return self._streams.take_one()

    async def _sample_steps(
        self, count: int, *, reset: bool, random: bool, stop_at_end: bool
    ) -> list[Episode]:
        streams = self._streams
        streams.read()
        # A call that was cancelled may have left more steps than this one may return.
        holds_too_many = count > 0 and streams.steps.sum() >= count + self.envs
        if reset or self._needs_reset or holds_too_many:
            self._reset()
        if not count:
            return []
        quota: Quota
        if stop_at_end:
            quota = quotas.StepsUntilEnd(streams, count)
        else:
            quota = quotas.Steps(streams, count, even=self._envs_step_in_turn)
        await self._fill(quota, random=random)
        return streams.take_all()

    async def _sample_episodes(self, count: int, *, random: bool) -> list[Episode]:
        shares = self._deal_episodes(count)
        self._reset()
        self._needs_reset = True
        quota = quotas.Episodes(self._streams, shares, coupled=self._spec.coupled)
        await self._fill(quota, random=random)
        chosen = []
        for chunk in self._streams.take_all():
            slot = chunk.env - self._spec.indices.start
            if shares[slot]:  # A coupled env may have played on past its share.
                shares[slot] -= chunk.done
                chosen.append(chunk)
        return chosen

    def _deal_episodes(self, count: int) -> Array:
        """Return each env's share of `count` episodes, dealing on from the last call."""
        shares = np.full(self.envs, count // self.envs)
        shares[: count % self.envs] += 1
        shares = np.roll(shares, self._next_extra_episode)
        self._next_extra_episode = (self._next_extra_episode + count) % self.envs
        return shares

    def _reset(self) -> None:
        self._needs_reset = False
        if not self._is_untouched:
            self._streams.reset()

    async def _fill(self, quota: Quota, *, random: bool) -> None:
        is_random = random or self.policy is None
        await self._streams.fill(quota, self._act_at_random if is_random else self._act)

    async def _act(self, slots: Array) -> None:
        self._is_untouched = False
        version = self.version  # Another task may set weights while an async policy acts.
        rows, memory = self._streams.table.pending(slots)
        decision = self.policy.act(rows, memory, self._spec.explore)
        if inspect.isawaitable(decision):
            decision = await decision
        decision = check_decision(decision, self.action_space, len(slots))
        self._streams.answer(slots, decision, version)

    async def _act_at_random(self, slots: Array) -> None:
        self._is_untouched = False
        rows, memory = self._streams.table.pending(slots)
        decision = self._random_policy().act(rows, memory, self._spec.explore)
        self._streams.answer(slots, decision, RANDOM)

    async def _own_spans(self) -> list[range]:
        return [self._spec.indices]

    async def _ask_envs(self, query: Query) -> list[Any]:
        self._streams.check_open()
        if query.verb != "get":
            self._is_untouched = False
        return await ask_envs(self._board, query)


def whole_number(name: str, value: Any) -> int:
    """Return the argument `name` as an `int`, or raise `UsageError` if it is not a count."""
    is_whole = isinstance(value, numbers.Real) and value % 1 == 0
    if not is_whole or value < 0:
        raise UsageError(f"{name} can't be {value!r}: give a whole number of at least 0.")
    return int(value)
