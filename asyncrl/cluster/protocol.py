"""The messages of a session: what a guest and its head say on the first link of their trunk.

    guest                      head
    Hello                 ->
                          <-   Welcome
    CodeRequest           ->               any number of times, if the guest allows code
                          <-   Code
    Prepared              ->
                          <-   Accepted

After `Welcome`, the guest also sends `WorkerStats`. Either end may say `Goodbye` at any time. A
guest answers the head's with its own, and then the head hangs up. The names of these classes and
of their fields go on the wire, so a change to one needs a new version of `PROTOCOL`. See
docs/formats.md.
"""

from dataclasses import dataclass
from typing import Any, Literal

from asyncrl.replay.source import SourceTraits
from asyncrl.roles.env_rpc import Assignments
from asyncrl.roles.messages import (
    ARCHIVE,
    BATCHES,
    CHUNKS,
    CONTROL,
    GOALS,
    ROUNDS,
    UNROLLS,
    WEIGHTS,
    WorkerStats,
)
from asyncrl.roles.warm_start import WarmStart
from asyncrl.wire import Service, message
from asyncrl.wire.handshake import Protocol

PROTOCOL = Protocol("asyncrl cluster", 5)

GOODBYE_TIMEOUT = 2.0
"""Seconds for which an end that has said `Goodbye` waits for the other."""

CALLED_BY: dict[str, tuple[Service, ...]] = {
    "replay": (ARCHIVE, CHUNKS, GOALS),
    "inference": (WEIGHTS, UNROLLS, ROUNDS),
    "learner": (CONTROL, BATCHES),
}
"""The services that each role calls. A guest that holds the role reaches them through the head."""

ComponentName = Literal["env", "policy", "algorithm", "encoder", "replay", "opponents"]
"""The things of a job that are code, which a guest either imports or asks the head for."""


@message
class Allocation:
    """The env indices and worker numbers of one guest. A guest that holds roles has no envs."""

    signature: str
    """The head's HMAC of the numbers, with a key that is new each time that the head starts."""
    first_worker: int
    """No other guest of that head ever gets this number, so it also identifies the guest."""
    workers: int
    first_env: int
    envs: int

    @property
    def env_indices(self) -> range:
        return range(self.first_env, self.first_env + self.envs)

    @property
    def worker_numbers(self) -> range:
        """The numbers of its workers. A guest with no worker processes counts as one worker."""
        return range(self.first_worker, self.first_worker + max(self.workers, 1))


@message
class Hello:
    """A guest's first message, which asks either for roles or for envs."""

    name: str
    """The name of its host, for logs."""
    roles: list[str]
    cpus: int
    workers: int | None
    envs: int | None
    """For these two, None leaves the count to the head."""
    former: Allocation | None
    """The allocation of its last session, if any, which it would like to keep."""


@message
class ConnectionSettings:
    """The head's `cluster` settings of the same names, which apply to both ends."""

    timeout: float
    slow_link: float | None
    compress: bool


@dataclass(frozen=True)
class JobDescription:
    """All that a guest builds its actors from. It is plain data, and names code without holding it.

    Only the two subclasses are sent.
    """

    settings: dict[str, Any]
    """The job's settings as they would be stored, with variables not yet expanded."""
    policy: str | None
    """The name by which to find the policy's class, if there is one."""
    seed: int
    """This guest's own seed."""
    assigned: Assignments
    """The attributes to set in this guest's envs."""


@message
class PoolDescription(JobDescription):
    """The description of a pool."""


@message
class RunDescription(JobDescription):
    """The description of a training run."""

    traits: SourceTraits
    head_envs: int
    """How many training envs the head itself has."""
    required_env: str | None
    """The name that the guest's env must have, if this guest may be the one to set the spaces."""
    warm_start: WarmStart | None
    """The weights of `init.run`, for a guest that takes the learner."""
    opponent_records: dict[str, dict[str, Any]]
    """Of the other runs among `self_play.opponents`."""


@message
class Welcome:
    """The answer to `Hello`, if the head has a place for the guest."""

    allocation: Allocation
    connection: ConnectionSettings
    job: RunDescription | PoolDescription


@message
class CodeRequest:
    """A request for a component that the guest can't find by name, from one that allows code."""

    component: ComponentName


@message
class Code:
    """The answer to a `CodeRequest`."""

    pickled: bytes


@message
class Prepared:
    """Word that the guest has started its actors, and is ready to be admitted."""

    spaces: dict[str, Any] | None
    """The spaces of its envs, if it has any."""


@message
class Accepted:
    """The answer to `Prepared`. From now on, the guest may open other links."""


@message
class Goodbye:
    """The end of a session. After `paused`, the head is expected back."""

    outcome: Literal["done", "paused", "refused", "failed"]
    reason: str = ""


FromGuest = Hello | CodeRequest | Prepared | WorkerStats | Goodbye
FromHead = Welcome | Code | Accepted | Goodbye
SESSION: Service[FromGuest, FromHead] = Service("session")
"""The first link that a guest opens on its trunk."""
