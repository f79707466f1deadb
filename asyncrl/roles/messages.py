"""The services that roles offer, and what is said on each. `Rows` and `Unrolls` are in `data`."""

from dataclasses import field
from typing import Any

from asyncrl.data.samples import Samples, Sequences
from asyncrl.data.trees import Array, Tree
from asyncrl.stats.faults import Fault
from asyncrl.wire import message

ACTIONS = "actions"
"""Workers send `Described`, then `Rows` and `Away`; whoever acts sends `Actions` and `Reset`."""

ENVS = "envs"
"""A worker sends `Seated`; the desk sends `Assigned`, then each `Query`, which gets an `Answer`."""

QUERIES = "queries"
"""Anyone sends the desk one `Query`, and gets an `Answer`."""

UNROLLS = "unrolls"
"""Inference servers send `Ask`, `Away`, and `Unrolls` or a `Digest`; replay sends `Grant`."""

ROUNDS = "rounds"
"""To confirm a `return` stop, inference servers are sent each `Round`, and answer with `Played`.

`Resume` has them go back to training.
"""

EVAL_ACTIONS, EVAL_UNROLLS = "eval-actions", "eval-unrolls"
"""The same two, for the evaluation envs that run beside training."""

BATCHES = "batches"
"""On-policy, the learner sends `Ready`, and replay answers with `Unrolls` or a `Digest`.

Off-policy, it sends `Trained`, and replay keeps it stocked with `Sampled`; `Peek` gets `Peeked`.
"""

ARCHIVE = "archive"
"""The reporter sends off-policy replay `Restore`, then each `Store`. All get `Stored`."""

SHELF = "shelf"
"""Replay on a guest sends the head one file's bytes, or its number, and gets an `Answer`."""

CREW = "crew"
"""The first of several learners tells each other one where their process group meets."""

WEIGHTS = "weights"
"""The learner sends each inference server `Described`, then `Weights` as they change."""

REPORTS = "reports"
"""Workers send the reporter `Described`, then each `Tally`."""

CONTROL = "control"
"""The reporter sends `Begin`, and the learner each `Learned`.

On-policy, each holds a snapshot, and waits for `Proceed`. Off-policy, `Save` asks for a snapshot.
"""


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
class Away:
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
class Seated:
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
class Tally:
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
    loads: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For `Loads.merge`. Other roles send tallies of these alone."""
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
