"""The functions that child processes run: a role or a worker, with a switchboard of its own.

The fork server imports this module, and with it all that a worker needs, ahead of time.
"""

import gc
import socket
from collections.abc import Mapping
from pathlib import Path

import anyio

from asyncrl.actors import Actor, Inherited
from asyncrl.actors.child import interrupt_when
from asyncrl.actors.platform import reap_orphans
from asyncrl.concurrency import open_tasks
from asyncrl.data.seeds import derive_seed
from asyncrl.envs.generators import seed_globals
from asyncrl.envs.heartbeat import Heartbeat
from asyncrl.roles import RoleFunction
from asyncrl.roles.worker import WorkerSpec, run_worker
from asyncrl.wire import open_switchboard

PULSE = 1.0
"""Seconds between the times that an idle worker shows on its heartbeat that it is alive."""
_OBJECTS_PER_CALL = 64  # Roughly how many Python objects one awaited env call keeps alive.


async def host_role(
    role: RoleFunction, services: Mapping[str, Inherited], sockets: Path, seed: int, actor: Actor
) -> None:
    """Run one role, behind the listening sockets that the parent keeps open for it.

    `sockets` is the folder in which the sockets of all services are found.
    """
    seed_globals(derive_seed(seed, f"globals of {actor.name}", actor.incarnation))
    listeners = {name: socket.socket(fileno=file.descriptor) for name, file in services.items()}
    async with open_switchboard(listeners, sockets) as board:
        await role(board, actor)


async def host_worker(spec: WorkerSpec, page: Inherited, sockets: Path, actor: Actor) -> None:
    """Run a worker, and its colocated actor if it has one. `page` is its heartbeat's file."""
    group = spec.group
    colocated = spec.colocated
    heartbeat = Heartbeat(len(group.indices), page.descriptor)

    def is_blocked_by_env() -> bool:
        call = heartbeat.call()
        return call is not None and call.name != "close"

    # A blocking call can't be cancelled, so SIGTERM may interrupt it. An env may finish closing.
    interrupt_when(is_blocked_by_env)
    seed_globals(derive_seed(group.seed, "globals", group.worker, actor.incarnation))
    group.recipe.register()
    # Awaited calls begin and end in waves. To the collector each would look like new garbage,
    # and with thousands of envs it would take half of the worker's time.
    gc.set_threshold(gc.get_threshold()[0] + _OBJECTS_PER_CALL * len(group.indices))
    services = {spec.actions.name: None} if colocated else {}
    async with open_switchboard(services, sockets) as board, open_tasks() as tasks:
        tasks.start_soon(keep_pulse, heartbeat)
        if colocated:
            # With an `Actor` of its own, its progress doesn't clear the worker's failures.
            own = actor if colocated.runs_user_code else Actor(actor.name, actor.incarnation)
            tasks.start_soon(colocated.run, board, own)
        await run_worker(spec, heartbeat, board)


async def keep_pulse(heartbeat: Heartbeat) -> None:
    """Keep showing the watchdog that the event loop runs, and reap the orphans that have died.

    A process can hang between env calls too: a thread that an env started may hold the GIL.
    """
    while True:
        await anyio.sleep(PULSE)
        heartbeat.rest()
        reap_orphans()
