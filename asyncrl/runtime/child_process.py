"""What a child process runs: a switchboard, and the roles that were placed in it.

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
_OBJECTS_PER_CALL = 64


async def host_role(
    role: RoleFunction, services: Mapping[str, Inherited], sockets: Path, seed: int, actor: Actor
) -> None:
    """Run one role, behind the listening sockets that the parent keeps open for it."""
    seed_globals(derive_seed(seed, f"globals of {actor.name}", actor.incarnation))
    listeners = {name: socket.socket(fileno=file.descriptor) for name, file in services.items()}
    async with open_switchboard(listeners, sockets) as board:
        await role(board, actor)


async def host_worker(plan: WorkerSpec, page: Inherited, sockets: Path, actor: Actor) -> None:
    """Run a worker, and its lodger if it has one."""
    group = plan.group
    colocated = plan.colocated
    heartbeat = Heartbeat(len(group.indices), page.descriptor)
    interrupt_when(lambda: (call := heartbeat.call()) is not None and call.name != "close")
    seed_globals(derive_seed(group.seed, "globals", group.worker, actor.incarnation))
    group.recipe.register()
    # Awaited calls begin and end in waves. To the collector each would look like new garbage,
    # and with thousands of envs it would take half of the worker's time.
    gc.set_threshold(gc.get_threshold()[0] + _OBJECTS_PER_CALL * len(group.indices))
    services = {plan.actions.name: None} if colocated else {}
    async with open_switchboard(services, sockets) as board, open_tasks() as tasks:
        tasks.start_soon(_keep_pulse, heartbeat)
        if colocated:
            own = actor if colocated.runs_user_code else Actor(actor.name, actor.incarnation)
            tasks.start_soon(colocated.run, board, own)
        await run_worker(plan, heartbeat, board)


async def _keep_pulse(heartbeat: Heartbeat) -> None:
    """Show that the event loop runs. An env's own thread may take the GIL between calls."""
    while True:
        await anyio.sleep(PULSE)
        heartbeat.rest()
        reap_orphans()
