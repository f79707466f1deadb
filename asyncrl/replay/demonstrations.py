"""Learn from logged episodes: as a share of every batch (Ball et al., 2023), or from them alone.

They are held in a buffer of their own. If they don't all fit, they pass through it over and over,
each time in a new order.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import anyio
import numpy as np
from gymnasium.spaces import Box

from asyncrl.concurrency import Bell
from asyncrl.data.episodes import Recording
from asyncrl.data.logged import episode_readers
from asyncrl.data.rows import Unrolls
from asyncrl.data.samples import DEMONSTRATION, Samples, Sequences, join_samples, split_samples
from asyncrl.data.spaces import NUMERIC, Space, Spaces, are_possible, assemble, empty_column, leaves
from asyncrl.data.trees import Array, Tree, follow, tree_get, tree_map
from asyncrl.errors import UsageError
from asyncrl.replay.archive import ChunkStore
from asyncrl.replay.buffer import Buffer
from asyncrl.replay.buffer_source import BufferSource, SampleShape
from asyncrl.replay.frames import Frames
from asyncrl.replay.rate_limiter import FREE
from asyncrl.replay.returns import RunningReturns
from asyncrl.replay.source import Feedback, SourceContext, SourceOptions
from asyncrl.replay.storage import BOOKKEEPING

MOST_BYTES = 1 << 30
"""Of the observations of logged episodes that are in memory at a time."""
_DRAWS_FOR_A_NEW_ROW = 8  # While episodes are passing through.
_PARTS_HELD = 4


class LoggedBuffer:
    """Holds as many of the logged episodes as fit, and samples from them."""

    def __init__(
        self,
        options: SourceOptions,
        shape: SampleShape,
        spaces: Spaces,
        prepare: Callable[[Unrolls], Unrolls],
        seed: int,
    ) -> None:
        """`prepare` is applied to the rows before they are stored."""
        self._sources = options.demonstrations
        self._spaces = spaces
        self._prepare = prepare
        self._rng = np.random.default_rng([seed, 1])  # The buffer has `seed` itself.
        affordable = MOST_BYTES // (Frames(spaces.observation, 1).row_bytes + BOOKKEEPING)
        capacity = min(options.capacity, max(affordable, 2 * shape.stored_rows))
        self.buffer = Buffer(shape.buffer_spec(spaces.observation, capacity, seed))
        self._sample_rows = shape.stored_rows
        self._unread: deque[int] = deque()  # Episodes.
        self._parts: deque[Unrolls] = deque()  # What is left of the episode that was read last.
        self._rows_drawn = 0  # Less those that new rows have been read for.
        self._bell = Bell()

    async def fill(self) -> None:
        """Read episodes until there are no more, or no room."""
        self._readers = await anyio.to_thread.run_sync(episode_readers, self._sources)
        order = self._rng.permutation(len(self._readers)).tolist()
        self._unread.extend(order)
        capacity = self.buffer.spec.capacity
        rows = 0
        while (self._unread or self._parts) and rows < capacity:
            rows += await self._add_next()
        # The newest rows begin no sample until others follow, and the oldest are only context. So
        # the first episodes come again.
        padding = self._sample_rows
        self._holds_all = not (self._unread or self._parts) and rows + padding <= capacity
        while self._holds_all and rows and padding > 0:
            if not self._unread:
                self._unread.extend(order)
            padding -= await self._add_next(most_rows=padding)
        if not self.buffer.available:
            raise UsageError(
                f"{', '.join(self._sources)} has no step to learn from. Record some episodes."
            )

    async def keep_reading(self) -> None:
        """Replace the oldest rows as samples are drawn, unless all the episodes are held."""
        while not self._holds_all:
            await self._bell.until(lambda: self._rows_drawn > 0)
            rows = await self._add_next()
            self._rows_drawn -= _DRAWS_FOR_A_NEW_ROW * rows

    def sample(self, count: int, rows: int) -> Samples:
        """Draw `count` samples, which amount to `rows`. Their keys and streams are all -1."""
        self._rows_drawn += rows
        self._bell.ring()
        none = np.full(count, -1)
        return replace(self.buffer.sample(count), keys=none, streams=none)

    async def _add_next(self, most_rows: int | None = None) -> int:
        """Add the next part of an episode, and return how many rows that was.

        A long one comes in parts, so that its end doesn't push its start out before that is drawn.
        """
        if not self._parts:
            episode = await self._read_episode()
            rows = min(len(episode) + 1, most_rows or len(episode) + 1)
            length = max(self.buffer.spec.capacity // _PARTS_HELD, 1)
            self._parts.extend(_as_unrolls(episode, rows, length))
        if not self._parts:  # It has no step.
            return 0
        part = self._parts.popleft()
        self.buffer.add(self._prepare(part))
        return len(part.reward) - 1

    async def _read_episode(self) -> Recording:
        if not self._unread:
            self._unread.extend(self._rng.permutation(len(self._readers)).tolist())
        name, read = self._readers[self._unread.popleft()]
        episode = await anyio.to_thread.run_sync(read)
        if episode.spaces != self._spaces:
            raise UsageError(
                f"the episodes in {name} have {episode.spaces}, but the env has {self._spaces}. "
                "Use the env, env_config and wrappers that they were recorded with."
            )
        _check_values(episode, name)
        return episode


class DemonstrationSource(BufferSource):
    """A `BufferSource` in whose batches a share of the samples is of logged episodes."""

    async def open(
        self, spaces: Spaces, env_steps: int, saved: dict[str, Any] | None, store: ChunkStore | None
    ) -> list[str]:
        problems = await super().open(spaces, env_steps, saved, store)
        returns = RunningReturns(self._shape.gamma)
        self._logged = LoggedBuffer(
            self._options,
            self._shape,
            spaces,
            prepare=lambda unrolls: self._with_rewards(unrolls, returns),
            seed=self._options.seed + env_steps + 1,
        )
        await self._logged.fill()
        return problems

    async def run(self, context: SourceContext) -> None:
        await self._logged.keep_reading()

    def _draw(self, count: int, size: int) -> list[Samples]:
        logged_size = min(max(round(size * self._options.demonstration_share), 1), size - 1)
        if not logged_size:
            raise UsageError("a batch of one sample has no room for demonstrations. Raise it.")
        own = super()._draw(count, size - logged_size)
        logged = self._draw_logged(count, logged_size)
        return [_mix(*pair) for pair in zip(own, logged, strict=True)]

    def _draw_logged(self, count: int, size: int) -> list[Samples]:
        samples = self._logged.sample(count * size, count * size * (self._shape.length or 1))
        return split_samples(samples, size, self._env_steps)


class OfflineSource(DemonstrationSource):
    """Gives batches of logged episodes alone. The envs play a step an update, only to be scored."""

    def __init__(self, options: SourceOptions, shape: SampleShape, **settings: Any) -> None:
        settings.update(train_ratio=FREE, warmup=0)
        super().__init__(options, shape, **settings)
        self.traits = replace(self.traits, needs_envs=False)
        self._first_version: int | None = None

    async def open(
        self, spaces: Spaces, env_steps: int, saved: dict[str, Any] | None, store: ChunkStore | None
    ) -> list[str]:
        """Read the episodes. Any rows that the run saved while it was online stay as they are."""
        return await super().open(spaces, env_steps, None, None)

    def _training_capacity(self) -> int:
        return 1

    def grant(self) -> tuple[list[int], int]:
        updates = self._version - (self._first_version or 0)  # Like the steps, since the resume.
        return (self.waiting.take() if self._limiter.steps <= updates else []), 0

    def feedback(self, feedback: Feedback) -> None:
        super().feedback(feedback)
        if self._first_version is None:
            self._first_version = feedback.version

    def _store(self, unrolls: Unrolls) -> None:
        pass

    def _batches_available(self) -> float:
        return self._logged.buffer.available

    def _row_bytes(self) -> int:
        return self._logged.buffer.storage.row_bytes

    def _draw(self, count: int, size: int) -> list[Samples]:
        self._env_steps = self._version  # Schedules advance with or without an env.
        return self._draw_logged(count, size)


def _check_values(episode: Recording, name: str) -> None:
    """Refuse an episode with a value that no env of these spaces could have had."""
    parts = {
        "a reward": (episode.rewards, Box(-1, 1)),
        "an observation": (episode.observations, episode.spaces.observation),
        "an action": (episode.actions, episode.spaces.action),
    }
    for what, (columns, space) in parts.items():
        for path, leaf in leaves(space):
            if isinstance(leaf, NUMERIC) and not are_possible(follow(columns, path), leaf).all():
                raise UsageError(
                    f"{name} has {what} that is NaN, infinite or not among its space's options. "
                    "Mend that episode, or move it away."
                )


def _mix(own: Samples, logged: Samples) -> Samples:
    """Join two batches. What the policy would have added to the logged rows is zeros."""
    leading = logged.reward.shape

    def zeros_like(column: Array, shape: tuple[int, ...] = leading) -> Array:
        return np.zeros(shape + column.shape[len(shape) :], column.dtype)

    extras = tree_map(zeros_like, own.extras) | logged.extras
    logged = replace(logged, extras=extras | {DEMONSTRATION: np.ones(leading, bool)})
    if isinstance(own, Sequences) and isinstance(logged, Sequences):
        state = tree_map(lambda column: zeros_like(column, leading[1:]), own.state)
        logged = replace(logged, state=state)
    own = replace(own, extras=own.extras | {DEMONSTRATION: np.zeros(own.reward.shape, bool)})
    return join_samples([own, logged])


def _as_unrolls(episode: Recording, rows: int, length: int) -> Iterator[Unrolls]:
    """Yield the first `rows` of an episode as one stream's unrolls, of at most `length`."""
    steps = len(episode)
    observations = _cast(episode.observations, episode.spaces.observation)
    actions = _cast(episode.actions, episode.spaces.action)
    rewards = np.append(0.0, episode.rewards)
    for start in range(0, rows if steps else 0, length):
        # After the last row, the first stands in for the one that would open another episode.
        row = (np.arange(start, min(start + length, rows) + 1) % (steps + 1))[:, None]
        acted = np.minimum(row[:-1], steps - 1)
        yield Unrolls(
            streams=np.zeros(1, np.int64),
            state=(),
            observation=tree_get(observations, row),
            reward=rewards[row],
            is_first=row == 0,
            is_last=row == steps,
            is_terminal=(row == steps) & episode.terminated,
            action=tree_get(actions, acted),
            extras={},
            version=np.zeros(acted.shape, np.int64),
        )


def _cast(columns: Tree, space: Space) -> Tree:
    """Return `columns` in the dtypes of `space`."""
    arrays = (np.asarray(follow(columns, path), empty_column(x).dtype) for path, x in leaves(space))
    return assemble(space, arrays)
