"""Have Ray place each worker, as a guest in an actor of its own; and replace the lost."""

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
from asyncrl.cluster.protocol import GOODBYE
from asyncrl.config.cluster_schema import RaySettings
from asyncrl.errors import RunFailed, UsageError, import_extra

log = logging.getLogger("asyncrl")

_PADDING = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)
_KEY_BITS, _LONGEST_TOKEN = 2048, 190  # In bytes: all that such a key can seal.
_PROVEN = 30.0  # Seconds after which a guest that ends has not simply failed to start.


async def connect_to_ray(settings: RaySettings) -> str:
    """Use the cluster that this process is in, or else join one. Return this node's address."""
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


async def launch_on_ray(
    endpoint: Endpoint,
    variables: list[str],
    shares: Sequence[int],
    budget: Budget,
    on_exit: Callable[[Exit], None],
    is_over: Callable[[], object],
    has_worked: Callable[[], bool],
    actor: Actor,
) -> None:
    """Keep a guest running for each of `shares`, with that many envs, until cancelled.

    They are the user's own, so they may expand the `variables` that the run's settings name.
    """
    ray, needs = import_module("ray"), endpoint.settings.ray
    if len(endpoint.credentials.token.encode()) > _LONGEST_TOKEN:
        raise UsageError(f"on Ray, a token has {_LONGEST_TOKEN} bytes at most. Use a shorter one.")
    _warn_if_short(ray, needs, len(shares))
    failed: set[str] = set()

    async def keep(envs: int, own: Actor) -> None:
        """With no limit on restarts, a guest that fails is replaced, unless none has worked."""
        try:
            await _keep_guest(ray, endpoint, variables, is_over, envs, own)
        except (RunFailed, ProcessDied) as error:
            failed.add(own.name)
            if not math.isinf(budget.restarts):
                raise
            is_hopeless = len(failed) == len(shares) and not has_worked()
            if is_hopeless and (isinstance(error, RunFailed) or own.incarnation >= USUAL_RESTARTS):
                raise RunFailed(str(error)) from None
            raise ProcessDied(str(error), getattr(error, "details", "")) from None

    children = [
        Child(f"Ray worker {number}", partial(keep, envs), budget=budget)
        for number, envs in enumerate(shares, 1)
    ]
    fatal = UsageError, RunFailed
    await Supervisor(children, fatal=fatal, on_exit=on_exit, independent=True).run(actor)


def _warn_if_short(ray: ModuleType, needs: RaySettings, count: int) -> None:
    """An autoscaler may yet make room, so this is no error."""
    has = ray.cluster_resources()
    each = {"CPU": needs.cpus, "GPU": needs.gpus, "memory": needs.memory or 0, **needs.resources}
    for name, amount in each.items():
        if amount * count > has.get(name, 0):
            log.warning(
                "the workers need %g of %s, and Ray has %g, so some will wait",
                *(amount * count, name, has.get(name, 0)),
            )


async def _keep_guest(
    ray: ModuleType,
    endpoint: Endpoint,
    variables: list[str],
    is_over: Callable[[], object],
    envs: int,
    actor: Actor,
) -> None:
    needs = endpoint.settings.ray
    options = {"num_cpus": needs.cpus, "num_gpus": needs.gpus, "memory": needs.memory}
    guest = ray.remote(_Guest).options(**options, resources=needs.resources).remote()
    try:
        actor.detail = "awaits resources"
        pid, key = await _result(ray, guest.introduce.remote())
        actor.detail, began = f"pid {pid}", anyio.current_time()
        public = serialization.load_der_public_key(key)
        assert isinstance(public, rsa.RSAPublicKey)
        sealed = public.encrypt(endpoint.credentials.token.encode(), _PADDING)
        stay = guest.join.remote(
            str(endpoint.address), sealed, envs, endpoint.settings.tls, variables
        )
        try:
            failure = await _result(ray, stay)
        finally:
            if anyio.current_time() > began + _PROVEN:
                actor.progressed()
            with anyio.CancelScope(shield=True):  # Its envs may be closing.
                patience = GOODBYE if is_over() else 0
                await anyio.to_thread.run_sync(partial(ray.wait, [stay], timeout=patience))
    finally:
        ray.kill(guest)
    if failure:
        raise type(failure)(f"on Ray, {failure}")
    await anyio.sleep_forever()  # It was dismissed, as the run is ending.


async def _result(ray: ModuleType, reference: Any) -> Any:
    wait = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(1))
    try:
        return await wait(ray.get, reference, abandon_on_cancel=True)
    except ray.exceptions.RayError as error:
        raise ProcessDied(f"was lost by Ray: {type(error).__name__}", str(error)) from None


class _Guest:
    """Ray sends arguments in the clear, so the token comes sealed with a key that is made here."""

    def __init__(self) -> None:
        self._key = rsa.generate_private_key(65537, _KEY_BITS)

    def introduce(self) -> tuple[int, bytes]:
        form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        return os.getpid(), self._key.public_key().public_bytes(*form)

    def join(
        self, address: str, sealed: bytes, envs: int, tls: bool, variables: list[str]
    ) -> Exception | None:
        token = self._key.decrypt(sealed, _PADDING).decode()
        run_guest = partial(join, address, token=token, tls=tls)
        try:  # Ray has run the head's code already, so there is nothing left to withhold.
            anyio.run(
                partial(run_guest, workers=1, envs=envs, allow_code=True, allow_env=variables)
            )
        except (UsageError, RunFailed) as error:
            return error
        return None
