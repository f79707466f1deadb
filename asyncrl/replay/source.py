"""The experience source: it takes the envs' unrolls, makes the learner's batches, and paces both.

`UnrollQueue` is for on-policy algorithms, `DigestQueue` for policies that digest
their own unrolls, and `BufferSource` for learning from a replay buffer. Its subclasses add
hindsight and demonstrations, and `JointSource` has one for each policy of many agents. The replay
role, the learner loop and the coordinator are the same for all of them.

To write a new kind of replay, subclass `ExperienceSource`, and have the algorithm's `Settings`
return it. This is a whole one, which hands each unroll to an off-policy learner once:

    from asyncrl.data.rows import Batch, Unrolls
    from asyncrl.replay.source import ExperienceSource, LearnerBatch, SourceTraits

    class PassThrough(ExperienceSource[Unrolls]):
        def __init__(self, unroll):
            super().__init__(SourceTraits(unroll=unroll, iteration_steps=1000))
            self.queue = []
            self.is_learning = False
            self.env_steps = 0

        def add(self, experience, sender):
            self.queue.append(experience)

        def grant(self):  # Envs wait while anything is queued. Version 0 allows any weights.
            return ([] if self.queue else self.waiting.take()), 0

        def feedback(self, feedback):
            self.is_learning = False
            self.env_steps = feedback.trained_steps  # The clock of the learner's schedules.

        def next_batches(self):
            if self.is_learning or not self.queue:
                return []
            self.is_learning = True
            unrolls = self.queue.pop(0)
            batch = Batch(**vars(unrolls), valid=unrolls.stepped, env_steps=self.env_steps)
            return [LearnerBatch(batch, {"trained_steps": int(batch.valid.sum())})]

        def report_batches(self):
            return {}

    class MyAlgorithm:  # With `learn` and the rest of a learner's methods.
        class Settings(asyncrl.algorithms.settings.LearnSettings):
            unroll: int = 8

            def experience_source(self, options):  # `options` are the run's `SourceOptions`.
                return functools.partial(PassThrough, self.unroll)

That partial may be called in another process, so give it plain values. A source that has state to
keep across a resume also writes `open` and `save`.

`Unrolls` are columns, [T + 1, B], of T steps of B streams and a last row to bootstrap from:
`observation`, `reward`, `is_first`, `is_last` and `is_terminal`. `action`, `extras` and `version`
are [T, B], and so is `stepped`, which is true where an action was carried out. A source must give
what its algorithm's `learn` takes. That is a `Batch` for PPO and the other on-policy ones, and
`Transitions` for DQN, SAC and the like. `Sequences` are for recurrent learners of your own.

Nothing else has to change. To change only how a buffer stores or samples its rows, there is a
shorter way: subclass `asyncrl.replay.Buffer`, and name the class in the setting `replay.factory`.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

from asyncrl.data.digests import Digest, Results
from asyncrl.data.goals import GoalAnswer, GoalQuery
from asyncrl.data.rows import Batch, Unrolls
from asyncrl.data.samples import PolicySamples, Sequences, Transitions
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array
from asyncrl.replay.archive import ChunkStore
from asyncrl.replay.buffer import Buffer, ReplaySpec
from asyncrl.stats.utilisation import Utilisation
from asyncrl.wire import message

Experience = TypeVar("Experience", Unrolls, Digest)
"""What a source takes in: unrolls, or if its traits say `digests`, what the policy made of them."""

AnyBatch = Batch | Results | Transitions | Sequences | PolicySamples
"""What an algorithm's `learn` is called with."""


@message
class SourceTraits:
    """All that the rest of a run needs to know about its experience source."""

    unroll: int
    """The rows that a stream makes for each grant."""
    iteration_steps: int | None = None
    """The env steps that count as an iteration. None means on-policy: each batch is one."""
    max_lag: int = 0
    """On-policy, how many versions of the weights acting may be behind learning."""
    keeps_states: bool = False
    """Whether unrolls are to hold the policy's memory before every row, not only the first."""
    keeps_infos: bool = False
    """Whether unrolls are to hold each row's `info`, encoded, as the extra `rows.INFO`."""
    digests: bool = False
    """Whether the policy's `digest` of each unroll is sent in its place."""
    keeps_pace: bool = False
    """Whether a batch waits for an unroll from every stream, so that none may run ahead."""
    needs_envs: bool = True
    """If not, it learns from `replay.demonstrations`, and any envs only score the policy."""
    keeps_order: bool = False
    """Whether the learner gets every unroll, once and in order. `deterministic` needs that, and so
    do many agents, unless the source is a `BufferSource`."""

    @property
    def on_policy(self) -> bool:
        """Whether the learner takes one batch at a time, and publishes its weights after each."""
        return self.iteration_steps is None


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The settings of a run, outside `learn`, that a source may use. Most are of `replay`."""

    envs: int
    """The head's own training envs. Guests' streams come and go on top of these."""
    eval_envs: int
    """The envs that play beside training all the time."""
    seed: int
    deterministic: bool
    capacity: int
    eval_capacity: int | None
    selector: Literal["uniform", "fifo", "prioritized"]
    alpha: float
    beta: Callable[[int], float]
    """The schedule `replay.beta`, as a function of the env steps."""
    frames: int
    make_buffer: Callable[[ReplaySpec], Buffer]
    report_batches: int
    report_length: int | None
    has_memory: bool = False
    """Whether there is a `model.memory`."""
    hindsight: bool = False
    demonstrations: tuple[str, ...] = ()
    demonstration_share: float = 0.5


@dataclass(frozen=True, kw_only=True)
class SourceContext:
    """What the replay role lets a source's `run` do."""

    judge_goals: Callable[[int, GoalQuery], Awaitable[GoalAnswer | None]]
    """Puts a query to one stream's env. It returns None if that is down, or its worker dies."""
    notify: Callable[[], None]
    """Has the role ask for grants and batches again."""


@message
class LearnerBatch:
    """A batch on its way to the learner, with what the run is to count once it is learned."""

    batch: AnyBatch
    counts: dict[str, int]
    """What to add to `trained_steps`, and on-policy to `iterations` and `stale_steps`."""
    keys: Array | None = None
    """Names for its samples. If there are any, the learner's priorities come back under them."""
    episodes: list[tuple[float, int]] = field(default_factory=list)
    """Under `deterministic`, the return and length of each episode that ends in it."""


@message
class Feedback:
    """What the learner says when it has learned from some batches, and wants more."""

    version: int
    """The version of its newest weights."""
    trained_steps: int
    """The steps that the whole run has trained on."""
    stale_steps: int
    """The steps that the whole run has left out, because their weights were too old."""
    priorities: list[tuple[Array, Array]]
    """For each batch that had keys and was given priorities, those two."""
    is_new_learner: bool
    """Whether it has just connected. It then holds none of the batches handed out before."""


class WaitingStreams:
    """The streams that have asked for a grant and not yet had it, the longest waiting first."""

    def __init__(self) -> None:
        self._streams: dict[int, None] = {}

    def add(self, streams: Iterable[int]) -> None:
        self._streams |= dict.fromkeys(streams)

    def remove(self, streams: Iterable[int]) -> None:
        for stream in streams:
            self._streams.pop(stream, None)

    def newest(self) -> int | None:
        """Return the stream that asked last, if any is waiting."""
        return next(reversed(self._streams), None)

    def take(self, most: int | None = None, *, skip: set[int] | None = None) -> list[int]:
        """Remove and return up to `most` of them, or all, but none of those in `skip`."""
        eligible = (stream for stream in self._streams if not skip or stream not in skip)
        chosen = list(islice(eligible, most))
        self.remove(chosen)
        return chosen


class ExperienceSource(ABC, Generic[Experience]):
    """The base class of every kind of replay.

    A stream is one env's series of rows. It needs a grant for each unroll that it makes, so a
    source makes envs wait by holding grants back, and the learner by holding batches back.

    The replay role builds a new source each time it starts, and calls `open`. Then it passes on
    each message as it comes, and after each it calls `grant`, and then, if a learner has given
    feedback, `next_batches`. All calls are made in one event loop. A source is also built once
    just for its `traits`, so `__init__` should check its arguments, and leave large arrays to
    `open`.
    """

    def __init__(self, traits: SourceTraits) -> None:
        self.traits = traits
        self.waiting = WaitingStreams()
        """The streams that have asked for a grant. `grant` takes its streams from here."""
        self.utilisation = Utilisation()
        """Where to add the metrics `queued_batches` and `policy_lag`."""

    async def open(
        self, spaces: Spaces, env_steps: int, saved: dict[str, Any] | None, store: ChunkStore | None
    ) -> list[str]:
        """Get ready, going on from what `save` last returned, if anything.

        `store` keeps files beside the checkpoints. It is None under `replay.save=false`. Return a
        sentence for each thing that could not be restored.
        """
        return []

    async def run(self, context: SourceContext) -> None:
        """Do any work that has to wait, such as reading files. It is begun once `open` is done."""

    def ask(self, streams: Iterable[int]) -> None:
        """Note that `streams` want a grant."""
        self.waiting.add(streams)

    def forget(self, streams: Iterable[int]) -> None:
        """Stop waiting for `streams`, whose envs are down or gone."""
        self.waiting.remove(streams)

    @abstractmethod
    def grant(self) -> tuple[list[int], int]:
        """Return the waiting streams that may now make an unroll, and the oldest version of the
        weights that may act for it, or 0 for any."""

    @abstractmethod
    def add(self, experience: Experience, sender: Hashable) -> None:
        """Take in an unroll of each of some streams.

        It follows on from a stream's last unroll only if both have the same `sender`.
        """

    def add_evaluation(self, unrolls: Unrolls, sender: Hashable) -> None:
        """Take in unrolls of the evaluation envs, which must not be trained on."""

    @abstractmethod
    def next_batches(self) -> list[LearnerBatch]:
        """Return the batches that are due now, if any.

        On-policy, that is one for each feedback. Off-policy, the learner queues all that it is
        sent, so keep to a few more than its feedback says it has trained on.
        """

    @abstractmethod
    def feedback(self, feedback: Feedback) -> None:
        """Hear how far the learner has got. No batch is asked for before the first call."""

    @abstractmethod
    def report_batches(self) -> dict[str, list[AnyBatch]]:
        """Return batches for the agent's `report`, by the prefix of their metrics: "" or "eval/".

        They count toward nothing.
        """

    async def save(self) -> dict[str, Any] | None:
        """Return what a checkpoint is to hold for `open`, as arrays and plain data, or None.

        Rows that are too many to copy each time go in files of the store: see `Archive`. List what
        `Archive.save` returns under the key `buffers`, by any names, so that the files are kept.
        """
        return None
