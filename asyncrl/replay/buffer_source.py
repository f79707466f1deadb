"""The off-policy experience source: a replay buffer, a rate limiter, and the buffer's files."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asyncrl.data.rows import OVERRIDDEN, UngrantedUnrolls, Unrolls
from asyncrl.data.samples import Samples, split_samples
from asyncrl.data.spaces import Space, Spaces
from asyncrl.data.trees import Array
from asyncrl.errors import UsageError
from asyncrl.replay.archive import Archive, ChunkStore
from asyncrl.replay.buffer import Buffer, ReplaySpec
from asyncrl.replay.frames import Frames
from asyncrl.replay.rate_limiter import RateLimiter
from asyncrl.replay.returns import RunningReturns
from asyncrl.replay.source import (
    AnyBatch,
    ExperienceSource,
    Feedback,
    LearnerBatch,
    SourceOptions,
    SourceTraits,
)
from asyncrl.replay.storage import check_room
from asyncrl.stats.metrics import EVAL
from asyncrl.stats.utilisation import LAG, QUEUED

# The buffers' names, which checkpoints hold.
_TRAINING = "training"
_EVALUATION = "evaluation"
_PREFETCH_BYTES = 1 << 26  # Of the batches that a learner holds, unless that is fewer than two.
_REPORT_LENGTH = 16  # Rows of a report's sequences, if the learner's own samples are transitions.


@dataclass(frozen=True, kw_only=True)
class SampleShape:
    """What one sample is: a sequence if it has a `length`, and otherwise a transition."""

    n_step: int = 1
    gamma: float = 0.99
    length: int | None = None
    context: int = 0
    lookahead: int = 0
    """Rows after a sequence's `length`, for the targets of the transitions that are cut from it.
    If there are any, `learn.batch` counts those transitions."""
    keeps_returns: bool = False
    """Whether each row is to have the extra `samples.RETURN`."""

    @property
    def stored_rows(self) -> int:
        """How many rows of the buffer a sample is made from."""
        return self.context + self.length + self.lookahead if self.length else self.n_step + 1

    def buffer_spec(self, space: Space, capacity: int, seed: int) -> ReplaySpec:
        """Return the spec of a buffer that gives such samples."""
        return ReplaySpec(
            space,
            capacity,
            seed=seed,
            n_step=self.n_step,
            gamma=self.gamma,
            length=self.length and self.length + self.lookahead,
            context=self.context,
        )


class BufferSource(ExperienceSource[Unrolls]):
    """Stores every unroll in a buffer, and samples batches from it at the train ratio.

    It sends batches ahead of need, so that the learner never waits for a round trip. All waiting
    streams get grants or none do, since a vector env's streams step only together. Evaluation envs
    have a buffer of their own, for reports. The keywords are the settings of `learn`.
    """

    def __init__(
        self,
        options: SourceOptions,
        shape: SampleShape,
        *,
        train_ratio: float,
        batch: int,
        warmup: int,
        ahead: int,
        unroll: int,
        iteration_steps: int,
        clip_rewards: bool,
    ) -> None:
        super().__init__(
            SourceTraits(
                unroll=unroll, iteration_steps=iteration_steps, keeps_states=shape.context > 0
            )
        )
        self._options = options
        self._shape = shape
        self._batch_size = batch // shape.length if shape.length and shape.lookahead else batch
        self._batch_rows = self._batch_size * (shape.length or 1)
        self._returns = RunningReturns(shape.gamma)
        self._ahead = ahead
        self._clip_rewards = clip_rewards
        self._report_length = options.report_length or shape.length or _REPORT_LENGTH
        self._eval_capacity = self._check_capacities()
        self._limiter = RateLimiter(
            ratio=train_ratio, batch_rows=self._batch_rows, warmup=warmup, ahead=ahead
        )
        self._buffers: dict[str, Buffer] = {}
        self._archives: dict[str, Archive] = {}
        self._senders: dict[int, Hashable] = {}  # By stream: who sent its last unroll.
        self._keys_handed_out: deque[Array] = deque(maxlen=max(ahead, 2))  # Of the last batches.
        self._env_steps = 0
        self._version = 0
        self._steps_seen = 0  # Like the next, since this source was built.
        self._truncations = 0

    async def open(
        self, spaces: Spaces, env_steps: int, saved: dict[str, Any] | None, store: ChunkStore | None
    ) -> list[str]:
        self._buffers = self._build_buffers(spaces.observation)
        self._env_steps = env_steps
        if store is None:
            return []
        self._archives = {name: Archive(store, buffer) for name, buffer in self._buffers.items()}
        if not saved:
            return []
        self._limiter.load(saved["limiter"])
        problems = []
        for name in self._buffers.keys() & saved["buffers"].keys():
            problems += await self._archives[name].load(saved["buffers"][name])
        return problems

    @property
    def envs_may_step(self) -> bool:
        """Whether the learner is far enough along for more unrolls to be made."""
        return self._limiter.envs_may_step(can_sample=self._batches_available() >= 1)

    def grant(self) -> tuple[list[int], int]:
        return (self.waiting.take() if self.envs_may_step else []), 0

    def add(self, experience: Unrolls, sender: Hashable) -> None:
        self._store(self._with_rewards(self._mark_breaks(experience, sender), self._returns))
        steps = int(experience.stepped.sum())
        self._limiter.add_steps(steps, earns=not isinstance(experience, UngrantedUnrolls))
        self._env_steps += steps
        self._steps_seen += steps
        is_truncated = experience.is_last[1:] & ~experience.is_terminal[1:] & experience.stepped
        self._truncations += int(np.count_nonzero(is_truncated))
        lag = (self._version - experience.version) * (experience.version != OVERRIDDEN)
        self.utilisation.add(LAG, max(float(lag.mean()), 0))

    def add_evaluation(self, unrolls: Unrolls, sender: Hashable) -> None:
        self._buffers[_EVALUATION].add(self._mark_breaks(unrolls, sender))

    def feedback(self, feedback: Feedback) -> None:
        self._version = feedback.version
        if feedback.is_new_learner:
            self._limiter.note_new_learner(feedback.trained_steps)
        else:
            self.utilisation.add(QUEUED, self._limiter.batches_held)
            self._limiter.note_trained(feedback.trained_steps)
        for keys, priorities in feedback.priorities:
            self._buffer.prioritize(keys, priorities)

    def next_batches(self) -> list[LearnerBatch]:
        """Fill the learner's prefetch queue, drawing all of the batches in one call."""
        affordable = _PREFETCH_BYTES // (self._batch_rows * self._row_bytes() + 1)
        room = max(min(self._ahead, affordable), 2) - self._limiter.batches_held
        count = int(min(room, self._limiter.batches_due, self._batches_available()))
        if count <= 0:
            return []
        batches = self._draw(count, self._batch_size)
        if self._truncations:
            steps = self._steps_seen // self._truncations
            batches = [replace(batch, steps_per_truncation=steps) for batch in batches]
        self._limiter.hand_out(count)
        self._keys_handed_out.extend(batch.keys for batch in batches)
        counts = {"trained_steps": self._batch_rows}
        return [LearnerBatch(batch, counts, keys=batch.keys) for batch in batches]

    def report_batches(self) -> dict[str, list[AnyBatch]]:
        """Return sequences that are drawn uniformly from each buffer."""
        by_prefix: dict[str, list[AnyBatch]] = {}
        for name, buffer in self._buffers.items():
            batches = by_prefix[EVAL if name == _EVALUATION else ""] = []
            for _ in range(self._options.report_batches):
                batch = buffer.report_batch(self._batch_size, self._report_length)
                if batch is not None:
                    batches.append(replace(batch, env_steps=self._env_steps))
        return by_prefix

    async def save(self) -> dict[str, Any] | None:
        """Write the buffers' new rows to their files, and return all the rest."""
        if not self._archives:
            return None
        limiter = self._limiter.save()
        # A selector that gives each sample only once must give these again after a resume.
        handed_out = list(self._keys_handed_out)
        untrained = handed_out[max(len(handed_out) - self._limiter.batches_held, 0) :]
        self._buffer.selector.note_untrained(np.array(untrained, np.int64).ravel())
        buffers = {name: await archive.save() for name, archive in self._archives.items()}
        return {"limiter": limiter, "buffers": buffers}

    @property
    def _buffer(self) -> Buffer:
        """The buffer of the training envs."""
        return self._buffers[_TRAINING]

    def _with_rewards(self, unrolls: Unrolls, returns: RunningReturns) -> Unrolls:
        """Return `unrolls` with their rewards clipped and summed, as far as either is asked for."""
        if self._clip_rewards:
            unrolls = replace(unrolls, reward=unrolls.reward.clip(-1, 1))
        return returns(unrolls) if self._shape.keeps_returns else unrolls

    def _training_capacity(self) -> int:
        return self._options.capacity

    def _store(self, unrolls: Unrolls) -> None:
        self._buffer.add(unrolls)

    def _batches_available(self) -> float:
        return self._buffer.available / self._batch_size

    def _row_bytes(self) -> int:
        return self._buffer.storage.row_bytes

    def _draw(self, count: int, size: int) -> list[Samples]:
        """Return `count` batches of `size` samples."""
        samples = self._buffer.sample(count * size, self._options.beta(self._env_steps))
        return split_samples(samples, size, self._env_steps)

    def _check_capacities(self) -> int:
        """Refuse a buffer that is too small, and return the evaluation buffer's capacity."""
        options = self._options
        needed = self._least_capacity(options.envs, self._shape.stored_rows)
        eval_rows = self._shape.context + self._report_length
        eval_needed = self._least_capacity(options.eval_envs, eval_rows)
        eval_capacity = options.eval_capacity or max(options.capacity // 10, eval_needed)
        _check_capacity("capacity", options.capacity, needed)
        _check_capacity("eval_capacity", eval_capacity, eval_needed)
        return eval_capacity

    def _least_capacity(self, envs: int, sample_rows: int) -> int:
        """Return the rows below which a sample's first might be gone before its last had come."""
        rows_of_an_env = self._options.frames + sample_rows + 2 * self.traits.unroll
        return envs * rows_of_an_env + 2 * self._batch_size

    def _build_buffers(self, space: Space) -> dict[str, Buffer]:
        options = self._options
        common = self._shape.buffer_spec(space, self._training_capacity(), options.seed)
        common = replace(common, frames=options.frames)
        specs = {_TRAINING: replace(common, selector=options.selector, alpha=options.alpha)}
        if options.eval_envs:
            specs[_EVALUATION] = replace(common, capacity=self._eval_capacity, evaluation=True)
        rows = sum(spec.capacity for spec in specs.values())
        check_room(rows, Frames(space, options.frames).row_bytes)
        buffers = {name: options.make_buffer(spec) for name, spec in specs.items()}
        if not all(isinstance(buffer, Buffer) for buffer in buffers.values()):
            raise UsageError("replay.factory must return an asyncrl.replay.Buffer. Subclass that.")
        return buffers

    def _mark_breaks(self, unrolls: Unrolls, sender: Hashable) -> Unrolls:
        """Mark as interrupted each stream whose unroll may not follow on from its last."""
        streams = unrolls.streams.tolist()
        is_break = [self._senders.get(stream) != sender for stream in streams]
        if not any(is_break):
            return unrolls
        self._senders |= dict.fromkeys(streams, sender)
        is_first = unrolls.is_first.copy()
        is_first[0] |= is_break
        return replace(unrolls, is_first=is_first)


def _check_capacity(setting: str, capacity: int, needed: int) -> None:
    if capacity < needed:
        raise UsageError(
            f"replay.{setting} is {capacity:,}, too few rows for each env to complete a sample. "
            f"Raise it to {needed:,}, or use fewer envs."
        )
