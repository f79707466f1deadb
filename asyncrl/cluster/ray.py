"""Start a run's workers on a Ray cluster, and replace those that are lost.

Ray only places processes. Each worker is an ordinary guest in a Ray actor of its own, and joins
the head as any other does, so no rows or weights pass through Ray.
"""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from asyncrl.actors import Actor, Budget, Child, Exit, ProcessDied, Supervisor
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.cluster import ray_actors
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.guest import join
from asyncrl.cluster.protocol import GOODBYE_TIMEOUT
from asyncrl.errors import RunFailed, UsageError
from asyncrl.wire import Switchboard

_PROVEN_AFTER = 30.0
"""Seconds after which a guest that ends has not simply failed to start."""


class RayLauncher:
    """The role that keeps one guest running on Ray for each of `env_counts`, with that many envs.

    The guests are the user's own, so they may expand the `variables` that the run's settings name.
    Each is restarted within `budget`, and `on_exit` hears of that. `has_ended` says whether the
    run has come to a good end, and `has_worked` whether any of its envs has ever stepped.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        env_counts: Sequence[int],
        variables: list[str],
        budget: Budget,
        on_exit: Callable[[Exit], None],
        has_ended: Callable[[], bool],
        has_worked: Callable[[], bool],
    ) -> None:
        self._endpoint = endpoint
        self._env_counts = env_counts
        self._variables = variables
        self._budget = budget
        self._on_exit = on_exit
        self._has_ended = has_ended
        self._has_worked = has_worked

    async def run(self, board: Switchboard, actor: Actor) -> None:
        """Supervise the guests until cancelled. `connect_to_ray` must have been called."""
        needs = self._endpoint.settings.ray
        ray_actors.warn_if_short_of_places(needs, len(self._env_counts), "workers")
        failed_workers: set[str] = set()
        children = []
        for number, envs in enumerate(self._env_counts, 1):
            run = partial(self._run_worker, envs, failed_workers)
            children.append(Child(f"Ray worker {number}", run, budget=self._budget))
        supervisor = Supervisor(
            children, fatal=(UsageError, RunFailed), on_exit=self._on_exit, independent=True
        )
        await supervisor.run(actor)

    async def _run_worker(self, envs: int, failed_workers: set[str], actor: Actor) -> None:
        """Run one guest, and decide whether its failure is the run's.

        The supervisor replaces it after `ProcessDied`, and gives up after `RunFailed`. With no
        limit on restarts, it is always replaced, unless all have failed and no env has ever worked.
        """
        try:
            await self._run_guest(envs, actor)
        except (RunFailed, ProcessDied) as error:
            failed_workers.add(actor.name)
            if not math.isinf(self._budget.restarts):
                raise
            none_works = len(failed_workers) == len(self._env_counts) and not self._has_worked()
            has_had_retries = isinstance(error, RunFailed) or actor.incarnation >= USUAL_RESTARTS
            if none_works and has_had_retries:
                raise RunFailed(str(error)) from None
            raise ProcessDied(str(error), getattr(error, "details", "")) from None

    async def _run_guest(self, envs: int, actor: Actor) -> None:
        """Start a guest in a new Ray actor, and raise what it fails with."""
        endpoint = self._endpoint
        guest = ray_actors.start_actor(_RayGuest, endpoint.settings.ray)
        try:
            actor.detail = "awaits resources"
            pid, public_key = await ray_actors.wait_for_result(guest.introduce.remote())
            actor.detail = f"pid {pid}"
            began = anyio.current_time()
            joining = guest.join.remote(
                address=str(endpoint.address),
                encrypted_token=ray_actors.encrypt(endpoint.credentials.token.encode(), public_key),
                envs=envs,
                tls=endpoint.settings.tls,
                variables=self._variables,
            )
            try:
                failure = await ray_actors.wait_for_result(joining)
            finally:
                if anyio.current_time() > began + _PROVEN_AFTER:
                    actor.progressed()
                timeout = GOODBYE_TIMEOUT if self._has_ended() else 0  # Its envs may be closing.
                await ray_actors.wait_for_end(joining, timeout)
        finally:
            ray_actors.kill_actor(guest)
        if failure:
            raise type(failure)(f"on Ray, {failure}")
        await anyio.sleep_forever()  # The head has said goodbye to it, as the run is ending.


class _RayGuest:
    """The Ray actor in which a guest runs."""

    def __init__(self) -> None:
        self._recipient = ray_actors.Recipient()

    def introduce(self) -> tuple[int, bytes]:
        """Return this process's id, and the public key with which to encrypt the token."""
        return os.getpid(), self._recipient.public_key

    def join(
        self,
        *,
        address: str,
        encrypted_token: ray_actors.Encrypted,
        envs: int,
        tls: bool,
        variables: list[str],
    ) -> Exception | None:
        """Be a guest until the run ends. An error is returned, so that Ray doesn't wrap it."""
        run_guest = partial(
            join,
            address,
            token=self._recipient.decrypt(encrypted_token).decode(),
            tls=tls,
            workers=1,
            envs=envs,
            allow_code=True,  # Ray has run the head's code already, so nothing is left to withhold.
            allow_env=variables,
        )
        try:
            anyio.run(run_guest)
        except (UsageError, RunFailed) as error:
            return error
        return None
