"""Several learners as one role, a process each, in a `torch.distributed` group.

The leader is an ordinary learner. It broadcasts its first state and each batch to the followers,
which do just as it does. How they share a batch and average gradients is the algorithm's business.
"""

import os
import secrets
import socket
from dataclasses import replace
from datetime import timedelta
from importlib import import_module

import anyio

from asyncrl.actors import Actor
from asyncrl.concurrency import OwnThread, open_tasks
from asyncrl.errors import UsageError
from asyncrl.replay.source import AnyBatch
from asyncrl.roles.agent import Agent, LearnerSpec
from asyncrl.roles.learner import run_learner
from asyncrl.roles.messages import DATA_PARALLEL, Begin
from asyncrl.wire import Link, Switchboard, decode, encode

_FOR_EVER = timedelta(days=365)  # A batch may be long in coming. A death ends them all anyway.


async def run_leader(spec: LearnerSpec, board: Switchboard, actor: Actor) -> None:
    """Run the learner of rank 0, and tell the others where the group meets."""
    rendezvous = f"{board.folder}/group-{secrets.token_hex(6)}"

    async def send_rendezvous(link: Link[str, None]) -> None:
        await link.send(rendezvous)

    async with open_tasks() as tasks:
        tasks.start_soon(board.serve, DATA_PARALLEL, send_rendezvous)
        spec = await anyio.to_thread.run_sync(_join_group, spec, rendezvous, 0)
        await run_learner(replace(spec, followers=_Followers()), board, actor)


async def run_follower(spec: LearnerSpec, rank: int, board: Switchboard, actor: Actor) -> None:
    """Run a learner of a higher rank, which learns from whatever the leader broadcasts."""
    with await board.connect(DATA_PARALLEL) as link:
        rendezvous = await link.receive()
    spec = await anyio.to_thread.run_sync(_join_group, spec, rendezvous, rank)
    async with OwnThread().running(abandon_on_cancel=True) as thread:
        await thread.call(_follow_leader, spec)
    await anyio.sleep_forever()  # The leader has ended, and will say why.


class _Followers:
    """The leader's end of the broadcasts."""

    def __init__(self) -> None:
        self._is_learning = False

    def send(self, work: Begin | AnyBatch) -> None:
        if self._is_learning:
            raise RuntimeError("the learners were stopped within a batch, and are out of step")
        _broadcast(encode(work))
        self._is_learning = not isinstance(work, Begin)

    def end_batch(self) -> None:
        self._is_learning = False


def _follow_leader(spec: LearnerSpec) -> None:
    agent = None
    while True:
        try:
            work: Begin | AnyBatch = decode(bytes(_broadcast(b"")))
        except RuntimeError:  # The leader has gone.
            return
        if isinstance(work, Begin):
            agent = Agent(spec, work)
        elif agent:
            agent.learn(work)
            agent.take_results()


def _broadcast(data: bytes) -> bytearray:
    """Return the leader's `data` on every rank. Torch's own way of sending objects is pickle."""
    torch = import_module("torch")
    size = torch.tensor(len(data))
    torch.distributed.broadcast(size, 0)
    buffer = bytearray(data.ljust(int(size), b"\0"))
    torch.distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
    return buffer


def _join_group(spec: LearnerSpec, rendezvous: str, rank: int) -> LearnerSpec:
    """Join the process group, and return the spec of the learner of that rank.

    On GPUs each learner has its own, counting from `device`.
    """
    torch = import_module("torch")
    agent = spec.agent
    device = import_module("asyncrl.nets.tensors").choose_device(agent.device)
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + rank)
        if device.index >= torch.cuda.device_count():
            raise UsageError(f"learners={agent.learners} needs a GPU for each. Use fewer.")
        torch.cuda.set_device(device)
    # Neither backend checks who calls, so they must not listen beyond loopback.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=torch.distributed.FileStore(rendezvous, agent.learners),
        rank=rank,
        world_size=agent.learners,
        timeout=_FOR_EVER,
    )
    return replace(spec, agent=replace(agent, rank=rank, device=str(device)))
