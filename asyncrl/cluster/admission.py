"""Admit a guest to a job, or refuse it, and decide what it may then call.

A caller that gets this far has proved that it knows the token. `Admission.admit` takes it through
these steps, and the refusal at each is in brackets:

1. It has said `Hello`, which asks either for roles or for a number of envs.
2. The head looks for a place for it. [The job has no such role; another guest holds that role;
   there are `cluster.max_guests` guests already.]
3. The `Allocator` gives it env indices and worker numbers. [It asks for too many.]
4. The head sends `Welcome`, with that allocation and a description of the job.
5. The guest builds its actors. If it allows code, it may send a `CodeRequest` for each component
   that it can't import, and gets `Code`. [The component can't be pickled.]
6. It says `Prepared`, with its envs' spaces if it has envs. [They are not the job's spaces.]
7. The job takes in its envs or hands over its roles, and the head sends `Accepted`.

Only then may the guest open links to the head's services: those that its `Access` lists, with
the kinds of message that it lists.

A guest can fail to get in for three reasons, and each is an exception. After a `Refusal` it is
told why. With `GuestLeft` it has given up itself. If it breaks the protocol, with a `WireError`
or any other error, it is cut off. None of them harms the job or another guest.
"""

import hmac
import logging
import pickle
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NoReturn, Protocol

import anyio

from asyncrl.cluster.code import pickle_component
from asyncrl.cluster.protocol import (
    CALLED_BY,
    GOODBYE_TIMEOUT,
    Accepted,
    Allocation,
    Code,
    CodeRequest,
    ComponentName,
    ConnectionSettings,
    FromGuest,
    FromHead,
    Goodbye,
    Hello,
    PoolDescription,
    Prepared,
    RunDescription,
    Welcome,
)
from asyncrl.cluster.validation import EnvMessageValidator, restore_spaces, validate_stats
from asyncrl.config.cluster_schema import MAX_ENVS, MAX_WORKERS, ClusterSettings
from asyncrl.data.digests import Digest
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError, one_line
from asyncrl.roles.answers import Answer
from asyncrl.roles.messages import (
    ACTIONS,
    ENVS,
    ROUNDS,
    UNROLLS,
    WEIGHTS,
    Ask,
    Described,
    Played,
    RegisterEnvs,
    Reset,
    StreamsDown,
    WorkerStats,
)
from asyncrl.roles.worker_reports import check_spaces
from asyncrl.rollouts.pool_member import CALLS, Begun, Joined
from asyncrl.wire import Link, LinkBroken, Service, WireError
from asyncrl.wire.trunk import Trunk

log = logging.getLogger("asyncrl")

Permissions = Mapping[Service, tuple[type, ...]]
"""The services that a guest may call, each with the classes of message that it may send there."""

_FOR_ENVS: Permissions = {
    UNROLLS: (Ask, StreamsDown, Unrolls, Digest),
    ENVS: (RegisterEnvs, Answer),
    WEIGHTS: (),
    ROUNDS: (Played,),
}
_FOR_CENTRAL_INFERENCE: Permissions = {ACTIONS: (Described, Rows, StreamsDown, Reset)}
_FOR_POOL_SAMPLERS: Permissions = {CALLS: (Joined, Begun, Answer)}


class Refusal(Exception):
    """The head won't have this guest, and goes on without it. The guest is told the text."""


class GuestLeft(Exception):
    """The guest has said `Goodbye`."""

    def __init__(self, goodbye: Goodbye) -> None:
        self.goodbye = goodbye


class Session:
    """The head's end of one guest's connection, from its `Hello` until it has ended.

    `trunk` is that connection, which carries many links. `link` is the first, for admission.
    """

    def __init__(self, trunk: Trunk, link: Link[FromHead, FromGuest], hello: Hello, ip: str):
        self.trunk = trunk
        self.link = link
        self.hello = hello
        self.name = f"{one_line(hello.name, 64)} ({ip})"
        self.roles = tuple(dict.fromkeys(hello.roles))
        """The roles that it asks for, each once. With none, it brings envs."""
        self.was_told_goodbye = False
        """Whether the head has said `Goodbye`."""
        self.ended = anyio.Event()
        """Set once its trunk is closed, and all that it held has been released."""

    async def say_goodbye(self, goodbye: Goodbye) -> None:
        """Send `goodbye`, give the guest a moment to send its last stats, and hang up."""
        if self.was_told_goodbye:
            return
        self.was_told_goodbye = True
        with anyio.move_on_after(GOODBYE_TIMEOUT), suppress(LinkBroken):
            await self.link.send(goodbye)
            await self.ended.wait()
        self.trunk.close()


class Job(Protocol):
    """What guests join: a training run or a pool."""

    kind: Literal["run", "pool"]
    allocator: "Allocator"
    movable_roles: Collection[str]
    """The roles that a guest may take. `inference` is one only if it runs outside the workers."""
    components: Mapping[ComponentName, object]
    """The objects behind the names in the job's description, for guests that allow code."""

    def describe(
        self, allocation: Allocation, roles: Collection[str]
    ) -> RunDescription | PoolDescription:
        """Return all that a guest builds its actors from."""

    async def expected_spaces(self) -> Spaces | None:
        """Return the job's spaces, or None if the first guest with envs is to set them."""

    async def add_guest(
        self, session: Session, allocation: Allocation, spaces: Spaces | None
    ) -> None:
        """Take in a guest's envs, which have `spaces`, or else hand over its roles.

        For envs it must not yield, or a second guest could set other spaces meanwhile. A
        `UsageError` means that the job itself is at fault, and fails it.
        """

    def remove_guest(self, session: Session, allocation: Allocation) -> None:
        """Undo `add_guest`."""

    def weights_gap(self, size: int) -> float:
        """Return the seconds to wait after sending weights of `size` bytes to a guest."""

    def take_stats(self, stats: WorkerStats) -> None:
        """Count a guest's steps and episodes, and record its faults."""

    def goodbye(self) -> Goodbye | None:
        """Say how the job has ended. Return None if it goes on, or has failed."""


@dataclass(frozen=True)
class Access:
    """What an admitted guest may do on the head."""

    permissions: Permissions
    env_validator: EnvMessageValidator | None
    """For a guest with envs. It holds the guest to its own streams, and to the job's shapes."""

    def validate(self, service: Service, message: object) -> None:
        """Raise `WireError` unless the guest may send `message` to `service`."""
        if not isinstance(message, self.permissions[service]):
            raise WireError(f"it sent a {type(message).__name__} to '{service}'")
        if self.env_validator is not None:
            self.env_validator.validate(message)


class Admission:
    """Admits guests to one job, and knows which are present."""

    def __init__(self, job: Job, settings: ClusterSettings) -> None:
        self._job = job
        self._settings = settings
        self.allocations: dict[Session, Allocation] = {}
        """The guests that have a place, whether or not they have been accepted yet."""
        self.accepted: dict[Session, Access] = {}

    async def admit(self, session: Session) -> None:
        """Take a guest from `Hello` to `Accepted`. However this ends, `release` must follow."""
        self._check_job_has_roles(session.roles)
        await self._end_former_session(session.hello)
        self._check_place_is_free(session.roles)
        allocation = self._job.allocator.allocate(session.hello, self.allocations.values())
        description = self._job.describe(allocation, session.roles)
        self.allocations[session] = allocation

        connection = ConnectionSettings(
            timeout=self._settings.timeout,
            slow_link=self._settings.slow_link,
            compress=self._settings.compress,
        )
        await session.link.send(Welcome(allocation, connection, description))
        prepared = await self._send_code_until_prepared(session)

        spaces = None if session.roles else await self._check_spaces(prepared)
        access = self._decide_access(session.roles, allocation, description, spaces)
        await self._job.add_guest(session, allocation, spaces)
        self.accepted[session] = access
        await session.link.send(Accepted())
        log.info("%s joined, %s", session.name, self.summarize(session))

    async def take_stats_until_goodbye(self, session: Session) -> NoReturn:
        """Listen to an accepted guest, which has nothing left to send but stats and `Goodbye`."""
        raise _out_of_turn(await self._receive(session))

    def check_call(self, session: Session, service: Service) -> Access:
        """Return the guest's access, or raise `WireError` if it may not call `service` now."""
        access = self.accepted.get(session)
        if access is None or service not in access.permissions:
            raise WireError(f"it may not call {service.name!r}")
        return access

    def release(self, session: Session) -> None:
        """Free all that a guest held. Close its trunk first, so no role runs in two places."""
        allocation = self.allocations.pop(session, None)
        was_accepted = self.accepted.pop(session, None) is not None
        if allocation and was_accepted:
            self._job.remove_guest(session, allocation)

    def summarize(self, session: Session) -> str:
        """Say in a few words what a guest that has a place is here for."""
        if session.roles:
            return f"as {' and '.join(session.roles)}"
        indices = self.allocations[session].env_indices
        return f"with envs {indices[0]}-{indices[-1]}"

    def _check_job_has_roles(self, roles: Collection[str]) -> None:
        if roles and self._job.kind == "pool":
            raise Refusal("this is a pool, which has no roles to hand over. Leave out --role.")
        for role in roles:
            if role not in self._job.movable_roles:
                raise Refusal(
                    f"this run has no {role!r:.40} to hand over, as its policy acts in each "
                    "worker. Set inference.place=main or guest on the head."
                )

    async def _end_former_session(self, hello: Hello) -> None:
        """End the guest's last session, if it has called again before the head saw that break."""
        for other, allocation in list(self.allocations.items()):
            if allocation == hello.former:
                other.trunk.close("it has called again")
                await other.ended.wait()

    def _check_place_is_free(self, roles: Collection[str]) -> None:
        most = self._settings.max_guests
        if len(self.allocations) >= most:
            raise Refusal(f"all {most:,} places are taken. Raise cluster.max_guests on the head.")
        for other in self.allocations:
            for role in roles:
                if role in other.roles:
                    raise Refusal(f"{other.name} has the role {role}. Stop that guest first.")

    async def _send_code_until_prepared(self, session: Session) -> Prepared:
        while True:
            match await self._receive(session):
                case CodeRequest(component):
                    await session.link.send(Code(self._pickle(component)))
                case Prepared() as prepared:
                    return prepared
                case other:
                    raise _out_of_turn(other)

    def _pickle(self, component: ComponentName) -> bytes:
        value = self._job.components[component]
        try:
            return pickle_component(value)
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            raise Refusal(
                f"the {component} can't be sent: {error}. Install it on the guest."
            ) from None

    async def _check_spaces(self, prepared: Prepared) -> Spaces:
        """Return the spaces of the guest's envs, or refuse it if the job has others."""
        spaces = restore_spaces(prepared.spaces)
        expected = await self._job.expected_spaces()
        try:
            check_spaces(expected, spaces)
        except UsageError as error:
            raise Refusal(str(error)) from None
        return spaces

    def _decide_access(
        self,
        roles: Collection[str],
        allocation: Allocation,
        description: RunDescription | PoolDescription,
        spaces: Spaces | None,
    ) -> Access:
        if spaces is None:  # It holds roles, and is trusted with whatever those send.
            return Access({each: (object,) for role in roles for each in CALLED_BY[role]}, None)
        if isinstance(description, PoolDescription):
            return Access(_FOR_POOL_SAMPLERS, EnvMessageValidator(allocation, spaces, unroll=0))
        permissions = dict(_FOR_ENVS)
        if "inference" in self._job.movable_roles:
            permissions.update(_FOR_CENTRAL_INFERENCE)
        unroll = description.traits.unroll
        return Access(permissions, EnvMessageValidator(allocation, spaces, unroll=unroll))

    async def _receive(self, session: Session) -> FromGuest:
        """Return the guest's next message, apart from the two kinds that may come at any time.

        Its stats go to the job, under the guest's own number. Its `Goodbye` raises `GuestLeft`.
        """
        while True:
            message = await session.link.receive()
            if isinstance(message, Goodbye):
                raise GuestLeft(message)
            if not isinstance(message, WorkerStats):
                return message
            stats = validate_stats(message)
            faults = [replace(each, who=f"{each.who} on {session.name}") for each in stats.faults]
            number = self.allocations[session].first_worker
            self._job.take_stats(replace(stats, worker=number, faults=faults))


class Allocator:
    """Gives each guest a run of env indices and a run of worker numbers, after the head's own.

    Indices are used again once their guest has gone, so that tables of streams stay small. Worker
    numbers never are. `envs_per_worker` is for guests that don't say how many envs they want.
    """

    def __init__(
        self, *, first_env: int, first_worker: int, envs_per_worker: int, vectorize: str
    ) -> None:
        self._key = secrets.token_bytes(32)
        self._first_env = first_env
        self._next_worker = first_worker
        self._envs_per_worker = envs_per_worker
        self._vectorize = vectorize

    def allocate(self, hello: Hello, present: Iterable[Allocation]) -> Allocation:
        """Return the guest's former allocation if that is still free, or else a new one."""
        workers, envs = (0, 0) if hello.roles else self._count_workers_and_envs(hello)
        first_env = self._find_free_indices(envs, hello.former, present)
        if hello.former:
            same = self._sign(hello.former.first_worker, workers, first_env, envs)
            if same == hello.former:
                return same
        allocation = self._sign(self._next_worker, workers, first_env, envs)
        self._next_worker = allocation.worker_numbers.stop
        return allocation

    def _sign(self, first_worker: int, workers: int, first_env: int, envs: int) -> Allocation:
        """Return an allocation that no guest could have made up, to claim another's numbers."""
        numbers = repr((first_worker, workers, first_env, envs)).encode()
        return Allocation(
            signature=hmac.new(self._key, numbers, "sha256").hexdigest(),
            first_worker=first_worker,
            workers=workers,
            first_env=first_env,
            envs=envs,
        )

    def _count_workers_and_envs(self, hello: Hello) -> tuple[int, int]:
        if hello.workers is not None:
            workers = hello.workers
        elif self._vectorize == "vector_entry_point":
            workers = 1
        else:
            workers = min(hello.cpus, MAX_WORKERS)
        envs = hello.envs or self._envs_per_worker * max(workers, 1)
        workers = envs if self._vectorize == "async" else min(workers, envs)
        if not (0 <= workers <= MAX_WORKERS and envs > 0):
            raise Refusal(f"a guest has {MAX_WORKERS:,} workers at most. Join with fewer.")
        return int(workers), int(envs)

    def _find_free_indices(
        self, envs: int, former: Allocation | None, present: Iterable[Allocation]
    ) -> int:
        """Return the first of `envs` free indices: the guest's former ones, or else the lowest."""
        taken = [other.env_indices for other in present if other.envs]
        candidates = [self._first_env, *sorted(indices.stop for indices in taken)]
        if former:
            candidates.insert(0, former.first_env)
        for first in candidates:
            if not self._first_env <= first <= MAX_ENVS - envs:
                continue
            if all(first + envs <= other.start or other.stop <= first for other in taken):
                return first
        raise Refusal(f"a run has {MAX_ENVS:,} envs at most. Join with fewer.")


def _out_of_turn(message: object) -> WireError:
    return WireError(f"it sent a {type(message).__name__} out of turn")
