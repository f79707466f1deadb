"""Simulators that call a run, for the tests of that."""

import socket
import threading
from contextlib import contextmanager, suppress

import msgpack
import numpy as np
from anyio.to_thread import run_sync

import asyncrl
from asyncrl.algorithms.settings import OnPolicySettings, TransitionSettings
from asyncrl.data import Decision
from asyncrl.wire.addresses import Address
from tests.agents import Weightless
from tests.waiting import PATIENCE

NUMBER = {"type": "Box", "shape": [1]}
SPACES = {"observation": NUMBER, "action": NUMBER}
"""An observation is a number, and so is an action."""


class Witness(Weightless):
    """Answers an observation with itself, and keeps every batch. It needs `workers=0`."""

    batches = []  # noqa: RUF012
    may_learn = threading.Event()

    class Settings(OnPolicySettings):
        unroll: int = 4

    def __init__(self, spec):
        pass

    def initial_state(self, count):
        return np.zeros(count)

    def act(self, rows, state, explore):
        return Decision(rows.observation, state + 1, {"rows_before": state})

    def learn(self, batch):
        self.batches.append(batch)
        assert self.may_learn.wait(PATIENCE)
        yield {}


class ReplayWitness(Witness):
    """The same, which is given each transition once."""

    class Settings(TransitionSettings):
        unroll: int = 4
        batch: int = 1
        warmup: int = 0
        train_ratio: float = 1
        ahead: int = 2


class Caller:
    """A bare connection, which speaks the protocol with nothing of asyncrl's."""

    def __init__(self, run):
        self.socket = socket.create_connection(
            Address.parse((run / "simulators/address").read_text()), PATIENCE
        )
        self.replies = msgpack.Unpacker(
            self.socket.makefile("rb", buffering=0), strict_map_key=False
        )
        self.socket.sendall(msgpack.packb({"token": (run / "simulators/token").read_text()}))
        self.greeting = None

    async def receive(self):
        """Return the next message, or None if the server has hung up."""
        return await run_sync(next, self.replies, None)

    async def send(self, **request):
        self.greeting = self.greeting or await self.receive()
        self.socket.sendall(msgpack.packb(request))

    async def ask(self, **request):
        await self.send(**request)
        return await self.receive()

    async def play(self, numbers, **last):
        """Observe each number, with itself as the reward. `last` joins the last request."""
        for number in numbers:
            more = last if number == numbers[-1] else {}
            reply = await self.ask(observation=[number], reward=number, **more)
            assert "error" not in reply

    def hang_up(self):
        self.socket.shutdown(socket.SHUT_RDWR)


@contextmanager
def simulating(server, make_env, **options):
    """Play an env's episodes through `asyncrl.connect`, in a thread, while the block runs."""
    is_done = threading.Event()
    errors = []

    def play():
        env = make_env()
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        env.reset(seed=0)
        with asyncrl.connect(server, patience=0.2, **spaces | options) as client:
            while not is_done.is_set():
                with suppress(ConnectionError):
                    play_episode(client, env)

    def play_or_fail():
        try:
            play()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=play_or_fail, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join(PATIENCE)
    assert not errors and not thread.is_alive()


def play_episode(client, env):
    observation, info = env.reset()
    reward, terminated, truncated = None, False, False
    while not (terminated or truncated):
        action = client.act(observation, reward, info=info)
        observation, reward, terminated, truncated, info = env.step(action)
    client.finish(observation, reward, truncated=truncated, info=info)
