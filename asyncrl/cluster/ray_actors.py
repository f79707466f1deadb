"""Connect to Ray, start actors there, and call them without blocking the event loop.

Ray sends arguments in the clear, so those that may hold a secret are encrypted for one actor.
"""

import logging
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import anyio
from cryptography.fernet import Fernet
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from asyncrl.actors import ProcessDied
from asyncrl.config.cluster_schema import RaySettings
from asyncrl.errors import UsageError, import_extra

log = logging.getLogger("asyncrl")

_PADDING = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)
_KEY_BITS = 2048


async def connect_to_ray(settings: RaySettings) -> str:
    """Use the Ray cluster that this process is in, or else join one. Return this node's address.

    The other functions here need this to have been called.
    """
    ray = await anyio.to_thread.run_sync(import_extra, "ray", "ray")
    if not ray.is_initialized():
        try:  # In the main thread, Ray would take over SIGTERM.
            await anyio.to_thread.run_sync(partial(ray.init, settings.address))
        except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UsageError(
                f"can't reach Ray at '{settings.address}': {str(error).rstrip('.')}. Run this on a "
                "node of a Ray cluster, or set cluster.ray.address. If the cluster has a token, "
                "set the variable RAY_AUTH_MODE=token, and put the token in ~/.ray/auth_token."
            ) from None
    return str(ray.util.get_node_ip_address())


def start_actor(actor_class: type, needs: RaySettings) -> Any:
    """Return the handle of a new actor, which Ray starts once it has the resources."""
    remote_class = import_module("ray").remote(actor_class)
    placed = remote_class.options(
        num_cpus=needs.cpus,
        num_gpus=needs.gpus,
        memory=needs.memory,
        resources=needs.resources,
        max_concurrency=2,  # It can be told to stop during a long call.
    )
    return placed.remote()


def kill_actor(handle: Any) -> None:
    """End an actor at once, or withdraw the request for one that still awaits resources."""
    import_module("ray").kill(handle)


async def wait_for_result(reference: object) -> Any:
    """Return the result of a remote call. Raise `ProcessDied` if Ray has lost the actor."""
    ray = import_module("ray")
    try:
        # A wait may last the whole run, so it must not use up one of the shared pool's threads.
        return await anyio.to_thread.run_sync(
            ray.get, reference, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
    except ray.exceptions.RayError as error:
        raise ProcessDied(f"was lost by Ray: {type(error).__name__}", str(error)) from None


async def wait_for_end(reference: object, timeout: float) -> None:
    """Give a remote call `timeout` seconds to end in any way, even if this task is cancelled."""
    wait = partial(import_module("ray").wait, [reference], timeout=timeout)
    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(wait, limiter=anyio.CapacityLimiter(1))


def count_places(needs: RaySettings) -> int | None:
    """Return how many such actors Ray's nodes have room for, or None if they need nothing."""
    asked = {"CPU": needs.cpus, "GPU": needs.gpus, "memory": needs.memory, **needs.resources}
    amounts = {name: amount for name, amount in asked.items() if amount}
    if not amounts:
        return None
    nodes = [node["Resources"] for node in import_module("ray").nodes() if node["Alive"]]
    return sum(
        min(int(round(node.get(name, 0) / amount, 4)) for name, amount in amounts.items())
        for node in nodes
    )


def warn_if_short_of_places(needs: RaySettings, count: int, what: str) -> None:
    """Warn if Ray can't place `count` actors. It is no error, as an autoscaler may make room."""
    places = count_places(needs)
    if places is not None and places < count:
        log.warning(
            "Ray's nodes have what cluster.ray asks for %d of the %d %s, so the rest will wait",
            places,
            count,
            what,
        )


@dataclass(frozen=True)
class Encrypted:
    """A message that only one `Recipient` can read."""

    key: bytes
    """The symmetric key of the `body`, encrypted with the recipient's public key."""
    body: bytes


def encrypt(message: bytes, public_key: bytes) -> Encrypted:
    """Encrypt a message of any length for the `Recipient` that has this public key."""
    recipients_key = serialization.load_der_public_key(public_key)
    assert isinstance(recipients_key, rsa.RSAPublicKey)
    key = Fernet.generate_key()
    return Encrypted(recipients_key.encrypt(key, _PADDING), Fernet(key).encrypt(message))


class Recipient:
    """An actor's key pair, whose private half never leaves its process."""

    def __init__(self) -> None:
        self._key = rsa.generate_private_key(public_exponent=65537, key_size=_KEY_BITS)
        self.public_key = self._key.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )

    def decrypt(self, message: Encrypted) -> bytes:
        return Fernet(self._key.decrypt(message.key, _PADDING)).decrypt(message.body)
