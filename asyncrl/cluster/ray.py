"""Start a run's workers on a Ray cluster, and replace those that are lost.

Ray only places processes. Each worker is an ordinary guest in a Ray actor of its own, and joins
the head as any other does, so no rows or weights pass through Ray.
"""

import logging
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import anyio
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from asyncrl.actors import Actor, Budget, Child, Exit, ProcessDied, Supervisor
from asyncrl.actors.specs import USUAL_RESTARTS
from asyncrl.cluster.endpoint import Endpoint
from asyncrl.cluster.guest import join
from asyncrl.cluster.protocol import GOODBYE_TIMEOUT
from asyncrl.config.cluster_schema import RaySettings
from asyncrl.errors import RunFailed, UsageError, import_extra
from asyncrl.wire import Switchboard

log = logging.getLogger("asyncrl")

_PADDING = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)
_KEY_BITS = 2048
_MAX_TOKEN_BYTES = 190
"""The most that a key of that size can encrypt, with that padding."""
_PROVEN_AFTER = 30.0
"""Seconds after which a guest that ends has not simply failed to start."""


async def connect_to_ray(settings: RaySettings) -> str:
    """Use the Ray cluster that this process is in, or else join one. Return this node's address."""
    ray = await anyio.to_thread.run_sync(import_extra, "ray", "ray")
    if not ray.is_initialized():
        try:  # In the main thread, Ray would take over SIGTERM.
            await anyio.to_thread.run_sync(partial(ray.init, settings.address))
        except (OSError, ValueError) as error:
            raise UsageError(
                f"can't reach Ray at '{settings.address}': {error} Run this on a node of a Ray "
                "cluster, or set cluster.ray.address."
            ) from None
    return str(ray.util.get_node_ip_address())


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
        ray = import_module("ray")
        if len(self._endpoint.credentials.token.encode()) > _MAX_TOKEN_BYTES:
            raise UsageError(
                f"on Ray, a token has {_MAX_TOKEN_BYTES} bytes at most. Use a shorter one."
            )
        _warn_if_short_of_resources(ray, self._endpoint.settings.ray, len(self._env_counts))
        failed_workers: set[str] = set()
        children = []
        for number, envs in enumerate(self._env_counts, 1):
            run = partial(self._run_worker, ray, envs, failed_workers)
            children.append(Child(f"Ray worker {number}", run, budget=self._budget))
        supervisor = Supervisor(
            children, fatal=(UsageError, RunFailed), on_exit=self._on_exit, independent=True
        )
        await supervisor.run(actor)

    async def _run_worker(
        self, ray: ModuleType, envs: int, failed_workers: set[str], actor: Actor
    ) -> None:
        """Run one guest, and decide whether its failure is the run's.

        The supervisor replaces it after `ProcessDied`, and gives up after `RunFailed`. With no
        limit on restarts, it is always replaced, unless all have failed and no env has ever worked.
        """
        try:
            await self._run_guest(ray, envs, actor)
        except (RunFailed, ProcessDied) as error:
            failed_workers.add(actor.name)
            if not math.isinf(self._budget.restarts):
                raise
            none_works = len(failed_workers) == len(self._env_counts) and not self._has_worked()
            has_had_retries = isinstance(error, RunFailed) or actor.incarnation >= USUAL_RESTARTS
            if none_works and has_had_retries:
                raise RunFailed(str(error)) from None
            raise ProcessDied(str(error), getattr(error, "details", "")) from None

    async def _run_guest(self, ray: ModuleType, envs: int, actor: Actor) -> None:
        """Start a guest in a new Ray actor, and raise what it fails with."""
        endpoint = self._endpoint
        needs = endpoint.settings.ray
        guest_class = ray.remote(_RayGuest).options(
            num_cpus=needs.cpus, num_gpus=needs.gpus, memory=needs.memory, resources=needs.resources
        )
        guest = guest_class.remote()
        try:
            actor.detail = "awaits resources"
            pid, public_key = await _wait_for_result(ray, guest.introduce.remote())
            actor.detail = f"pid {pid}"
            began = anyio.current_time()
            joining = guest.join.remote(
                address=str(endpoint.address),
                encrypted_token=_encrypt(endpoint.credentials.token, public_key),
                envs=envs,
                tls=endpoint.settings.tls,
                variables=self._variables,
            )
            try:
                failure = await _wait_for_result(ray, joining)
            finally:
                if anyio.current_time() > began + _PROVEN_AFTER:
                    actor.progressed()
                with anyio.CancelScope(shield=True):  # Its envs may be closing.
                    timeout = GOODBYE_TIMEOUT if self._has_ended() else 0
                    await anyio.to_thread.run_sync(partial(ray.wait, [joining], timeout=timeout))
        finally:
            ray.kill(guest)
        if failure:
            raise type(failure)(f"on Ray, {failure}")
        await anyio.sleep_forever()  # The head has said goodbye to it, as the run is ending.


def _warn_if_short_of_resources(ray: ModuleType, needs: RaySettings, workers: int) -> None:
    """Warn if Ray can't place all the workers. It is no error, as an autoscaler may make room."""
    available = ray.cluster_resources()
    each = {"CPU": needs.cpus, "GPU": needs.gpus, "memory": needs.memory or 0, **needs.resources}
    for name, amount in each.items():
        if amount * workers > available.get(name, 0):
            log.warning(
                "the workers need %g of %s, and Ray has %g, so some will wait",
                amount * workers,
                name,
                available.get(name, 0),
            )


async def _wait_for_result(ray: ModuleType, reference: object) -> Any:
    """Return the result of a remote call. Raise `ProcessDied` if Ray has lost the actor."""
    try:
        # A wait may last the whole run, so it must not use up one of the shared pool's threads.
        return await anyio.to_thread.run_sync(
            ray.get, reference, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
    except ray.exceptions.RayError as error:
        raise ProcessDied(f"was lost by Ray: {type(error).__name__}", str(error)) from None


def _encrypt(token: str, public_key: bytes) -> bytes:
    key = serialization.load_der_public_key(public_key)
    assert isinstance(key, rsa.RSAPublicKey)
    return key.encrypt(token.encode(), _PADDING)


class _RayGuest:
    """The Ray actor in which a guest runs.

    Ray sends arguments in the clear, so the token comes encrypted with a key that is made here.
    """

    def __init__(self) -> None:
        self._key = rsa.generate_private_key(public_exponent=65537, key_size=_KEY_BITS)

    def introduce(self) -> tuple[int, bytes]:
        """Return this process's id, and the public key with which to encrypt the token."""
        public_key = self._key.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        return os.getpid(), public_key

    def join(
        self, *, address: str, encrypted_token: bytes, envs: int, tls: bool, variables: list[str]
    ) -> Exception | None:
        """Be a guest until the run ends. An error is returned, so that Ray doesn't wrap it."""
        run_guest = partial(
            join,
            address,
            token=self._key.decrypt(encrypted_token, _PADDING).decode(),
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
