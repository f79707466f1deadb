"""Several learners, a process each, as one role. The first leads, and the others do as it does."""

import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import OwnThread, open_tasks
from asyncrl.data import Batch
from asyncrl.errors import UsageError
from asyncrl.roles.agent import Agent, LearnerSpec
from asyncrl.roles.messages import DATA_PARALLEL, Begin
from asyncrl.wire import Switchboard, decode, encode

Plan = TypeVar("Plan", bound=LearnerSpec)

_FOR_EVER = timedelta(days=365)  # A batch may be long in coming. A death ends them all anyway.


async def run_leader(
    run: Callable[[Plan, Switchboard, Actor], Coroutine[Any, Any, object]],
    plan: Plan,
    board: Switchboard,
    actor: Actor,
) -> None:
    """Serve `DATA_PARALLEL`, and `run` a learner that passes all it is given on to the others."""
    meeting = f"{board.folder}/crew-{secrets.token_hex(6)}"
    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, DATA_PARALLEL, lambda link: link.send(meeting))
        plan = await anyio.to_thread.run_sync(_join_group, plan, meeting, 0)
        await run(replace(plan, data_parallel=_Orders()), board, actor)


async def run_follower(plan: LearnerSpec, rank: int, board: Switchboard, actor: Actor) -> None:
    with await board.connect(DATA_PARALLEL) as link:
        meeting = await link.receive()
    plan = await anyio.to_thread.run_sync(_join_group, plan, meeting, rank)
    async with OwnThread().running(abandon_on_cancel=True) as thread:
        await thread.call(_obey, plan)
    await anyio.sleep_forever()  # The leader has ended, and will say why.


class _Orders:
    def __init__(self) -> None:
        self._is_learning = False

    def give(self, order: Any) -> None:
        if self._is_learning:
            raise RuntimeError("the learners were stopped within a batch, and are out of step")
        _broadcast(vars(order) if isinstance(order, Batch) else order)
        self._is_learning = not isinstance(order, Begin)

    def done(self) -> None:
        self._is_learning = False


def _obey(plan: LearnerSpec) -> None:
    agent = None
    while True:
        try:
            order = _broadcast(None)
        except RuntimeError:
            return
        if isinstance(order, Begin):
            agent = Agent(plan, order)
        elif agent:
            agent.learn(Batch(**order) if isinstance(order, dict) else order)
            agent.account()


def _broadcast(order: Any) -> Any:
    """Torch's own way of sending objects is pickle."""
    torch, data = import_module("torch"), bytearray(encode(order))
    torch.distributed.broadcast(size := torch.tensor(len(data)), 0)
    data += bytes(int(size) - len(data))
    torch.distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0)
    return decode(bytes(data)) if order is None else None


def _join_group(plan: Plan, meeting: str, rank: int) -> Plan:
    """Return the plan of that learner. On GPUs, each has its own, counting from `device`."""
    torch, agent = import_module("torch"), plan.agent
    device = import_module("asyncrl.nets.tensors").choose_device(agent.device)
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + rank)
        if device.index >= torch.cuda.device_count():
            raise UsageError(f"learners={agent.learners} needs a GPU for each. Use fewer.")
        torch.cuda.set_device(device)
    # Neither backend checks who calls, so they must not listen beyond loopback.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    start = partial(torch.distributed.init_process_group, timeout=_FOR_EVER)
    store = torch.distributed.FileStore(meeting, agent.learners)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    start(backend, store=store, rank=rank, world_size=agent.learners)
    return replace(plan, agent=replace(agent, rank=rank, device=str(device)))
