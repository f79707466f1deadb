"""The messages that roles exchange, and at the end, the services on which they do so.

`Rows` and `Unrolls`, which users see too, are in `data`.
"""

from dataclasses import field
from typing import Any

from asyncrl.data.digests import Digest
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.samples import Samples, Sequences
from asyncrl.data.trees import Array, Tree
from asyncrl.envs.attributes import Query
from asyncrl.roles.answers import Answer
from asyncrl.stats.faults import Fault
from asyncrl.wire import Service, message


@message
class Actions:
    streams: Array
    action: Tree
    events: dict[str, Array]
    """The policy's."""


@message
class Reset:
    """Begin new episodes. The worker sends this back, ahead of their first rows."""

    streams: Array
    scored: bool = True
    """Whether the episodes from now on count in the run's statistics."""


@message
class Round:
    """Have each env play one episode with these weights, of `max_steps` at most."""

    weights: dict[str, Array]
    explore: bool
    max_steps: int
    after_version: int
    """In lockstep, it begins when all that this version of the weights may act for is done."""


@message
class Played:
    returns: list[float]
    """Of the episodes that finished, or reached `max_steps`."""
    crashed: list[float]
    """What each of the others had earned."""


@message
class Resume:
    pass


@message
class StreamsDown:
    """These streams' envs are down for a while, so nobody should wait for them."""

    streams: list[int]


@message
class Ask:
    streams: list[int]


@message
class Grant:
    """These streams may make one unroll each, with weights no older than `version`."""

    streams: list[int]
    version: int


@message
class Ready:
    """The learner has published `version` of the weights, and wants a batch."""

    version: int


@message
class Trained:
    rows: int
    """By the whole run."""
    priorities: list[tuple[Array, Array]]
    """Keys, and their new priorities."""
    version: int = 0
    """Of the learner's weights."""


@message
class Sampled:
    batches: list[Samples]


@message
class Peek:
    pass


@message
class Peeked:
    """Batches for the agent's report, by the prefix of the names to report under."""

    batches: dict[str, list[Sequences]]


@message
class Restore:
    spaces: dict[str, Any]
    state: dict[str, Any] | None
    env_steps: int


@message
class Store:
    pass


@message
class Stored:
    state: dict[str, Any] | None
    """What a checkpoint is to hold, if there is anything new."""
    faults: list[Fault]


@message
class Described:
    spaces: dict[str, Any]
    overlaps: bool = False
    """Whether the envs move at the same time, each at its own pace."""
    stop: int = 0
    """The index after that of the worker's last env."""


@message
class RegisterEnvs:
    first: int
    """The index of the worker's first env."""


@message
class Assigned:
    values: dict[str, dict[int, Any]]
    """The attributes that were set, by name and by the env's index."""


@message
class Weights:
    version: int
    arrays: dict[str, Array]


@message
class WorkerStats:
    """News from a worker. `step_calls` is its total, so it can be repeated or missed harmlessly."""

    worker: int = -1
    """Its number, or -1 if the news is another role's."""
    step_calls: int = 0
    episodes: list[tuple[float, int]] = field(default_factory=list)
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
    """For `Utilisation.merge`. Other roles send tallies of these alone."""
    mistake: str | None = None
    """What is wrong with how the env is written, should it prove to work nowhere."""
    envs_down: int = 0
    """Of a guest's envs, how many keep failing."""


@message
class Snapshot:
    """The learner between two iterations: the policy to hand over, and what `Learner.save` gave."""

    weights: dict[str, Array]
    state: dict[str, Any]


@message
class Begin:
    spaces: dict[str, Any]
    state: dict[str, Any] | None
    counts: dict[str, int]


@message
class Learned:
    """The learner has been built, or has done what `counts` says."""

    snapshot: Snapshot | None = None
    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    episodes: list[tuple[float, int]] = field(default_factory=list)
    report: dict[str, Array] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    answers: int = 0
    """The number of the `Save` that `snapshot` is for."""


@message
class Save:
    number: int
    halt: bool
    """Whether to learn no more."""


@message
class Proceed:
    pass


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

CHUNKS: Service[bytes | int, Answer] = Service("chunks")
"""Served by the head. Replay on a guest sends a file's bytes to store, or its number to fetch."""

DATA_PARALLEL: Service[None, str] = Service("data-parallel")
"""Served by the first of several learners. It tells the others where their process group meets."""

BATCHES: Service = Service("batches")
ARCHIVE: Service = Service("archive")
CONTROL: Service = Service("control")
