"""The messages that roles exchange, and at the end, the services on which they do so.

`Rows` and `Unrolls`, which users see too, are in `data`. `Feedback` is with the experience source.
"""

from collections.abc import Callable
from dataclasses import field
from typing import Any, TypeAlias

from asyncrl.data.digests import Digest
from asyncrl.data.goals import GoalAnswer, GoalQuery
from asyncrl.data.protocols import Decision
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.trees import Array, Tree
from asyncrl.envs.attributes import Query
from asyncrl.replay.source import AnyBatch, Feedback, LearnerBatch
from asyncrl.roles.answers import Answer
from asyncrl.stats.faults import Fault
from asyncrl.wire import Service, message

# Between a worker and whoever acts for it.


@message
class Described:
    """The first message from a worker, or from the learner: the env's spaces."""

    spaces: dict[str, Any]
    overlaps: bool = False
    """Whether the worker's envs step at the same time, each at its own pace."""
    stop: int = 0
    """The index after that of the worker's last env."""


@message
class Actions:
    """The answer to rows: an action for each of `streams`, and the policy's events."""

    streams: Array
    action: Tree
    events: dict[str, Array]


@message
class Reset:
    """A request to begin new episodes. The worker sends it back, ahead of their first rows."""

    streams: Array
    scored: bool = True
    """Whether the episodes from now on count in the run's statistics."""


@message
class StreamsDown:
    """Word that these streams' envs are down for a while, so nobody should wait for them."""

    streams: list[int]


DirectLoop: TypeAlias = Callable[[Rows, Callable[[Decision], Rows | None], float], Rows | None]
"""What a server offers a worker in its own process, to make several moves without a message.

It is given a row of each of the worker's envs; a function that steps them all and returns the rows
that are then ready; and the `time.monotonic` after which it is to begin no move. It returns the
rows that it has not taken, which are to be sent.
"""


# Between an inference server and replay, the learner and the confirmation of a stop.


@message
class Ask:
    """A request for a grant for each of these streams."""

    streams: list[int]


@message
class Grant:
    """Permission for each of these streams to make an unroll, with weights from `version` on."""

    streams: list[int]
    version: int


@message
class Weights:
    """A policy's weights. On-policy `version` counts iterations, and off-policy updates."""

    version: int
    arrays: dict[str, Array]


@message
class Round:
    """A request to have each env play one episode with these weights, of `max_steps` at most."""

    weights: dict[str, Array]
    explore: bool
    max_steps: int
    after_version: int
    """In lockstep, it begins when all that this version of the weights may act for is done."""
    episodes: int
    """How many more are needed. Simulators, which can't be held between rounds, play them all."""


@message
class Played:
    """The answer to a `Round`."""

    returns: list[float]
    """The returns of the episodes that finished, or reached `max_steps`."""
    crashed: list[float]
    """What each of the others had earned."""


@message
class Resume:
    """Word that there are no more rounds, and training goes on."""


# Between the learner and replay.


@message
class Batches:
    """Batches for the learner's prefetch queue."""

    batches: list[LearnerBatch]


@message
class ReportRequest:
    """A request for `ReportBatches`."""


@message
class ReportBatches:
    """Batches for the agent's `report`, by the prefix of the names to report under."""

    batches: dict[str, list[AnyBatch]]


# Between the coordinator and the other roles.


@message
class WorkerStats:
    """What has happened in a worker since its last message. Other roles send faults this way."""

    worker: int = -1
    """The worker's number, or -1 if the sender is another role."""
    step_calls: int = 0
    """The worker's total, so that a message can be repeated or missed without miscounting."""
    episodes: list[tuple[float, int]] = field(default_factory=list)
    """The return and length of each episode that has ended."""
    counts: dict[str, int] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    logs: list[dict[str, float]] = field(default_factory=list)
    """For each episode, the statistics of its `log/` entries."""
    evaluation: bool = False
    agent_returns: list[list[float]] = field(default_factory=list)
    """For each episode of many agents, what each earned; NaN if it took no part."""
    statistics: dict[str, Any] | None = None
    """What the envs' events have added to the epoch, if they are monitored."""
    utilisation: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Sums for `Utilisation.merge`."""
    mistake: str | None = None
    """What is wrong with how the env is written, should it prove to work nowhere."""
    envs_down: int = 0
    """Of a guest's envs, how many keep failing."""


@message
class Snapshot:
    """The learner between two batches: the policy to hand over, and what `Learner.save` gave."""

    weights: dict[str, Array]
    state: dict[str, Any]


@message
class Begin:
    """What a learner starts from: the spaces, any saved state, and the run's counters."""

    spaces: dict[str, Any]
    state: dict[str, Any] | None
    counts: dict[str, int]


@message
class SnapshotRequest:
    """A request for a snapshot, as soon as the learner is between two batches."""

    number: int
    halt: bool
    """Whether to learn no more after it."""


@message
class Learned:
    """What the learner has done since its last message. Its first holds only a snapshot."""

    snapshot: Snapshot | None = None
    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    episodes: list[tuple[float, int]] = field(default_factory=list)
    report: dict[str, Array] = field(default_factory=dict)
    """The arrays of the agent's `report`."""
    faults: list[Fault] = field(default_factory=list)
    seconds: float = 0.0
    """How long the learning took, or the snapshot if there is nothing else."""
    answers: SnapshotRequest | None = None
    """The request that `snapshot` is for, if any."""


@message
class Proceed:
    """Permission for an on-policy learner to publish its weights, and ask for a batch."""


@message
class OpenReplay:
    """What replay starts from: the spaces, what it last saved, and the run's age."""

    spaces: dict[str, Any]
    saved: dict[str, Any] | None
    env_steps: int
    """For a source that needs no envs, the updates."""


@message
class SaveReplay:
    """A request for replay to save."""


@message
class ReplaySaved:
    """The answer to `OpenReplay` or `SaveReplay`."""

    state: dict[str, Any] | None
    """What a checkpoint is to hold, if there is anything new."""
    faults: list[Fault]


# Between a worker and the env RPC.


@message
class RegisterEnvs:
    """A worker's first message, which says whose queries it takes."""

    first: int
    """The index of the worker's first env."""


@message
class Assigned:
    """The attributes that were set before a worker started, by name and by the env's index."""

    values: dict[str, dict[int, Any]]


# The services. Each has the type of what its clients send, and of what they get.

FromWorker = Described | Rows | StreamsDown | Reset
ToWorker = Actions | Reset
ACTIONS: Service[FromWorker, ToWorker] = Service("actions")
"""Served by whoever acts. A worker sends `Described`, and then `Rows`, which get `Actions`."""

FromInference = Ask | StreamsDown | Unrolls | Digest
UNROLLS: Service[FromInference, Grant] = Service("unrolls")
"""Served by replay. An inference server sends `Ask` for each unroll, and gets a `Grant`."""

EVAL_ACTIONS: Service[FromWorker, ToWorker] = Service("eval-actions")
EVAL_UNROLLS: Service[FromInference, Grant] = Service("eval-unrolls")
"""The same two, for the evaluation envs that run beside training."""

WEIGHTS: Service[None, Described | Weights] = Service("weights")
"""Served by the learner. An inference server gets `Described`, then `Weights` as they change."""

ROUNDS: Service[Played, Round | Resume] = Service("rounds")
"""To confirm a `return` stop, each inference server gets a `Round`, and answers with `Played`."""

Report = Described | WorkerStats | None
REPORTS: Service[Report, None] = Service("reports")
"""Served by the coordinator. A worker sends `Described`, each `WorkerStats`, and at last None."""

ENVS: Service[RegisterEnvs | Answer, Assigned | Query] = Service("envs")
"""Served by the env RPC. `RegisterEnvs` gets `Assigned`; then each `Query` gets an `Answer`."""

QUERIES: Service[Query, Answer] = Service("queries")
"""Served by the env RPC. Anyone sends one `Query`, and gets its `Answer`."""

GOALS: Service[tuple[int, GoalQuery], GoalAnswer | None] = Service("goals")
"""Served by the env RPC. Replay sends an env's index and a query, and gets that env's answer."""

CHUNKS: Service[bytes | int, Answer] = Service("chunks")
"""Served by the head. Replay on a guest sends a file's bytes to store, or its number to fetch."""

DATA_PARALLEL: Service[None, str] = Service("data-parallel")
"""Served by the first of several learners. It tells the others where their process group meets."""

FromLearner = Feedback | ReportRequest
ToLearner = Batches | ReportBatches
BATCHES: Service[FromLearner, ToLearner] = Service("batches")
"""Served by replay. The learner begins with `Feedback`, and sends more as it uses up `Batches`."""

FromCoordinator = Begin | SnapshotRequest | Proceed
CONTROL: Service[Learned, FromCoordinator] = Service("control")
"""Served by the coordinator. The learner gets `Begin`, and then tells of all that it learns."""

ARCHIVE: Service[ReplaySaved, OpenReplay | SaveReplay] = Service("archive")
"""Served by the coordinator. Replay gets `OpenReplay`, then each `SaveReplay`, and answers all."""
