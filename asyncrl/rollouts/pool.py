"""The pool: it runs functions on samplers in other processes, waiting for them or not.

`open_pool` is in `cluster/pool.py`, since guests may join one.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import cloudpickle
import numpy as np

from asyncrl.actors import Node
from asyncrl.config.resolve import count_workers
from asyncrl.config.specs import RunSpec
from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import Array, as_array
from asyncrl.errors import UsageError
from asyncrl.roles.answers import plain_copy
from asyncrl.roles.messages import ACTIONS, Weights
from asyncrl.roles.worker import ColocatedActor, WorkerSpec
from asyncrl.rollouts.dispatch import Dispatcher, PendingCall
from asyncrl.rollouts.pool_member import PoolCall, run_member
from asyncrl.rollouts.sampler import NO_WEIGHTS, whole_number
from asyncrl.rollouts.spec import SamplerSettings, sampler_spec
from asyncrl.runtime.placement import split_evenly
from asyncrl.runtime.system import Role
from asyncrl.wire import encode

Work = str | Callable[..., Any]
"""A function, plain or async, whose first argument is the sampler; or the name of its method."""

MAX_BACKLOG = 1024


class Pool:
    """A sampler in each of several workers, on which to run functions. Get one from `open_pool`.

    Each worker runs its calls one at a time, in order. Results must be plain data.
    """

    def __init__(
        self,
        spaces: Spaces,
        dispatcher: Dispatcher,
        *,
        max_in_flight: int,
        tree: Callable[[], Node],
        takes_weights: bool,
        address: str | None,
        token: str | None,
    ) -> None:
        self.address = address
        """With `token`, what `join` needs, if the pool listens."""
        self.token = token
        self.observation_space = spaces.observation
        self.action_space = spaces.action
        self.tree = tree
        """Returns a picture of the supervision tree as it stands."""
        self._dispatcher = dispatcher
        self._takes_weights = takes_weights
        self._max_in_flight = max_in_flight
        self._submitted: dict[PendingCall, Hashable] = {}  # Not yet fetched, with their tags.

    @property
    def workers(self) -> tuple[int, ...]:
        """The indices of the samplers that there are now. The local one is 0."""
        return self._dispatcher.members

    async def wait_for_workers(self, count: int) -> None:
        """Wait until guests have brought `workers` up to `count`."""
        count = whole_number("count", count)
        if self.address is None and count > len(self.workers):
            raise UsageError("no more workers can come, since the pool has no listen address.")
        await self._dispatcher.bell.until(lambda: len(self.workers) >= count)

    @property
    def weights(self) -> Mapping[str, Array] | None:
        """The weights that were last set."""
        return self._dispatcher.weights.arrays if self._dispatcher.weights else None

    @property
    def version(self) -> int:
        """The version of those weights, or 0 if none were set."""
        return self._dispatcher.weights.version if self._dispatcher.weights else 0

    def set_weights(self, weights: Mapping[str, Array], version: int | None = None) -> int:
        """Have every later call run with a copy of `weights`, and return their version."""
        version = whole_number("version", self.version + 1 if version is None else version)
        if not self._takes_weights:
            raise UsageError(NO_WEIGHTS)
        if not isinstance(weights, Mapping):
            raise UsageError(f"weights can't be a {type(weights).__name__}. Give arrays by name.")
        arrays = dict(weights)
        for name, value in weights.items():
            if hasattr(value, "detach"):  # It is a torch tensor.
                arrays[name] = as_array(value)
        self._dispatcher.weights = Weights(version, plain_copy(arrays, "the weights"))
        return version

    async def call(
        self,
        work: Work,
        /,
        *arguments: Any,
        workers: Iterable[int] | None = None,
        wait: bool = True,
        retries: int = 0,
        **keywords: Any,
    ) -> list[Any]:
        """Run `work` on `workers`, by default all, and return the results in that order.

        Without `wait`, return a handle for each, to be awaited. A call during which its worker
        dies is run again by the replacement, up to `retries` times.
        """
        await anyio.lowlevel.checkpoint()
        calls = self._send(
            work, arguments, keywords, workers=self._choose(workers), retries=retries
        )
        if not wait:
            return calls
        await self._dispatcher.bell.until(lambda: all(call.answer for call in calls))
        return [await call for call in calls]

    def submit(
        self,
        work: Work,
        /,
        *arguments: Any,
        tag: Hashable = "",
        workers: Iterable[int] | None = None,
        retries: int = 0,
        **keywords: Any,
    ) -> int:
        """Start `work` on each of `workers` that has room, and return how many did.

        A worker has room while fewer than `max_in_flight` of its submissions are unfetched.
        """
        in_flight = Counter(call.worker for call in self._submitted)
        free = []
        for worker in self._choose(workers):
            in_flight[worker] += 1
            if in_flight[worker] <= self._max_in_flight:
                free.append(worker)
        calls = self._send(work, arguments, keywords, workers=free, retries=retries)
        self._submitted |= dict.fromkeys(calls, tag)
        return len(free)

    async def ready(
        self, tag: Hashable = None, *, timeout: float | None = None, count: int | None = None
    ) -> list[tuple[int, Any]]:
        """Fetch the `(worker, result)` of what was submitted under `tag`, by default any.

        Waits until all of it has ended, or `count` calls have, or for `timeout` seconds. A
        failure is raised, and leaves the other results for the next fetch.
        """
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"timeout can't be {timeout!r}: give seconds, 0 to poll, or None.")
        calls = [call for call, own in self._submitted.items() if tag is None or own == tag]
        wanted = len(calls) if count is None else min(whole_number("count", count), len(calls))
        await anyio.lowlevel.checkpoint()
        with anyio.move_on_after(timeout):
            await self._dispatcher.bell.until(lambda: sum(bool(c.answer) for c in calls) >= wanted)
        # Another task may have fetched some of them meanwhile.
        ended = [call for call in calls if call.answer and call in self._submitted]
        failed = [call for call in ended if call.answer and call.answer.error is not None]
        fetched = failed[:1] or ended
        for call in fetched:
            del self._submitted[call]
        return [(call.worker, await call) for call in fetched]

    async def ready_then_submit(
        self,
        work: Work,
        /,
        *arguments: Any,
        tag: Hashable = "",
        timeout: float | None = 0,
        count: int | None = None,
        **keywords: Any,
    ) -> list[tuple[int, Any]]:
        """Call `ready`, by default without waiting, and then `submit`, under the same tag."""
        results = await self.ready(tag, timeout=timeout, count=count)
        self.submit(work, *arguments, tag=tag, **keywords)
        return results

    def _choose(self, workers: Iterable[int] | None) -> list[int]:
        """Check the workers that a caller named, and return them; or for None, all."""
        if self._dispatcher.is_closed:
            raise UsageError("this pool is closed. Use it inside its `async with` block.")
        if not isinstance(workers, Iterable | None):
            raise UsageError(f"workers can't be {workers!r}: list their numbers, as in [1, 2].")
        present = self.workers
        chosen = list(present if workers is None else workers)
        for worker in chosen:
            if worker not in present:
                raise UsageError(
                    f"there is no worker {worker!r}. Choose from {present[0]} to {present[-1]}."
                )
        return [int(worker) for worker in chosen]

    def _send(
        self,
        work: Work,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        *,
        workers: list[int],
        retries: int,
    ) -> list[PendingCall]:
        if not (isinstance(work, str) or callable(work)):
            raise UsageError(f"can't call {work!r:.80}. Give a function, or a method's name.")
        for worker in workers:
            if self._dispatcher.backlog(worker) >= MAX_BACKLOG:
                raise UsageError(
                    f"worker {worker} has {MAX_BACKLOG} calls to do. Await some first."
                )
        try:
            request = _pack(work, arguments, keywords)
        except Exception as error:
            raise UsageError(
                f"this call can't be sent to a worker ({error}). Have the function open what it "
                "needs itself, and not refer to the pool."
            ) from error
        retries = whole_number("retries", retries)
        return [self._dispatcher.send(worker, request, retries) for worker in workers]


def _pack(work: Work, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> PoolCall:
    """Encode a call as plain data if that loses nothing, and otherwise pickle it.

    A guest takes plain data even if it allows no code.
    """
    call = (work, arguments, keywords)
    if isinstance(work, str) and _is_plain(call):
        return PoolCall(encode(call), is_pickled=False)
    return PoolCall(cloudpickle.dumps(call), is_pickled=True)


def _is_plain(value: Any) -> bool:
    """Say whether `value` would come out of `encode` and `decode` as it went in."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return _is_plain([*value, *value.values()])
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, str, bytes)


def place_members(
    spec: RunSpec[SamplerSettings],
    template: WorkerSpec,
    members: Sequence[int],
    first_env: int = 0,
    *,
    allows_code: bool = True,
) -> tuple[list[Role], list[WorkerSpec]]:
    """Share the envs among `members`, and return the roles and the workers that run them all.

    A member lives in the worker that has its envs. It is a role instead if it is member 0, which
    runs in this process, or if each env is to have a process of its own.
    """
    settings = spec.settings
    if settings.envs < len(members):
        raise UsageError(
            f"envs={settings.envs} is for the whole pool, and leaves some of its {len(members)} "
            "samplers without one. Raise it."
        )
    has_process_per_env = settings.vectorize == "async" and count_workers(settings) > 0
    shares = split_evenly(settings.envs, len(members), first_env)
    roles = []
    workers = []
    for index, share in zip(members, shares, strict=True):
        service = replace(ACTIONS, name=f"{ACTIONS}-{index}")
        own_spec = sampler_spec(spec, index=index, indices=share, service=service)
        run = partial(run_member, own_spec, allows_code=allows_code)
        worker = replace(template, actions=service)
        place = "process" if index else "main"
        as_role = Role(f"sampler {index}", run, (service,), place, restarts=math.inf)
        if has_process_per_env:
            roles.append(as_role)
            workers += [worker.with_envs(range(env, env + 1), env + 1) for env in share]
        elif index == 0:
            roles.append(as_role)
            workers.append(worker.with_envs(share, 0))
        else:
            colocated = ColocatedActor(run, runs_user_code=True)
            workers.append(replace(worker.with_envs(share, index), colocated=colocated))
    return roles, workers
