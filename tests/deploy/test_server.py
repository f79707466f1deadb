"""`serve`, as its clients see it: the protocol, batching, newer checkpoints and the token."""

import hashlib
import hmac
import os
import re
import shutil
import signal
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import gymnasium
import msgpack
import numpy as np
import pytest
from anyio.streams.tls import TLSAttribute

import asyncrl
from asyncrl.data import Decision
from asyncrl.deploy import connection
from asyncrl.roles.messages import Snapshot
from asyncrl.storage import checkpoints
from asyncrl.wire import handshake
from asyncrl.wire.addresses import Address
from asyncrl.wire.credentials import client_credentials
from tests.deploy.envs import Smoothed, Weather, env_loop, train
from tests.runs import ROOT, call, launch
from tests.shops import Clerk, Shop
from tests.waiting import until

pytestmark = pytest.mark.anyio


class Abacus(Clerk):
    """Answers with its weight, the rows of the episode so far, and the size of the batch."""

    def initial_state(self, count):
        return np.zeros(count)

    def act(self, rows, state, explore):
        if (rows.observation["hour"] == 999).any():
            raise ZeroDivisionError
        return Decision([[self.weight, seen + 1, len(state)] for seen in state], state + 1)

    def set_weights(self, weights):
        self.weight = weights["lessons"]


class AbacusShop(Shop):
    """An env whose actions have room for the three numbers of an `Abacus`."""

    def __init__(self):
        super().__init__(length=3, actions=gymnasium.spaces.Box(0, 1e3, (3,)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = {"env": AbacusShop, "algo": Abacus, "workers": 0, "stop": {"iterations": 1}}
    return anyio.run(lambda: asyncrl.train(**settings, dir=tmp_path_factory.mktemp("run"))).dir


@pytest.fixture
def abacus(trained, tmp_path):
    """Return a function that opens a server on a copy of the trained run."""
    return lambda **settings: asyncrl.open_server(
        shutil.copytree(trained, tmp_path / "run"), listen="0", algo=Abacus, **settings
    )


class Client:
    """A simulator's end of a connection to the server."""

    def __init__(self, stream):
        self.stream = stream
        self.replies = msgpack.Unpacker()

    async def receive(self):
        while (reply := next(self.replies, None)) is None:
            self.replies.feed(await self.stream.receive())
        return reply

    async def ask(self, observation=None, **rest):
        request = {"observation": observation or {"till": [0, 0], "hour": 0}, **rest}
        await self.stream.send(msgpack.packb(request, default=lambda array: array.tolist()))
        return await self.receive()

    async def is_dropped(self):
        try:
            await self.receive()
        except (anyio.EndOfStream, anyio.BrokenResourceError):
            return True


@asynccontextmanager
async def connect(server):
    async with await anyio.connect_tcp(*server.address) as stream:
        client = Client(stream)
        if server.token:
            await stream.send(msgpack.packb({"token": server.token}))
        client.greeting = await client.receive()
        yield client


async def test_many_clients_are_batched_and_each_has_its_own_memory(abacus):
    async def play(steps):
        async with connect(server) as client:
            for _ in range(2):
                answers = [(await client.ask(reward=1))["action"] for _ in range(steps)]
                assert [seen for _, seen, _ in answers] == list(range(1, steps + 1))
                assert await client.ask(reward=1, terminated=True) == {}
                sizes.extend(size for *_, size in answers)

    sizes = []
    async with abacus() as server:
        assert server.address[0] == "127.0.0.1"
        for _ in range(2):  # The second wave takes the places of the first.
            async with anyio.create_task_group() as tasks:
                for steps in range(1, 21):
                    tasks.start_soon(play, steps)
    assert max(sizes) > 1


class AsyncAbacus(Abacus):
    """Its memory begins as whole numbers, and goes on in halves."""

    def initial_state(self, count):
        return np.zeros(count, np.int64)

    async def act(self, rows, state, explore):
        await anyio.sleep(0.001)
        return Decision([[self.weight, seen + 0.5, len(state)] for seen in state], state + 0.5)


@pytest.mark.parametrize(("algo", "increment"), [(Abacus, 1), (AsyncAbacus, 0.5)])
@pytest.mark.parametrize(
    ("inference", "allowed_sizes"),
    [
        ({"batch": 2}, {1, 2}),
        ({"batch": 2, "threads": 2}, {1, 2}),
        ({"batch": 4, "max_wait": 60}, {4}),
    ],
)
async def test_the_inference_settings_shape_the_batches(
    trained, algo, increment, inference, allowed_sizes
):
    async def play():
        async with connect(server) as client:
            for step in range(1, 6):
                _, seen, size = (await client.ask())["action"]
                assert seen == step * increment and size in allowed_sizes

    async with (
        asyncrl.open_server(
            trained, listen="0", token=False, algo=algo, inference=inference
        ) as server,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(4):
            tasks.start_soon(play)


async def test_a_restarted_policy_has_the_newest_weights(abacus, tmp_path):
    async with abacus(reload=0.01) as server:
        run = tmp_path / "run"
        newer = replace(checkpoints.find(run), snapshot=Snapshot({"lessons": np.array(7)}, {}))
        path = checkpoints.save(run, newer, {})
        await until(lambda: server.checkpoint == path)
        async with connect(server) as client:
            with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
                await client.ask({"till": [0, 0], "hour": 999})
        async with connect(server) as client:
            assert (await client.ask())["action"][:2] == [7, 1]


async def test_newer_checkpoints_are_taken_up_without_dropping_a_client(abacus, tmp_path, caplog):
    async with abacus(reload=0.01) as server, connect(server) as client:
        assert (await client.ask())["action"][:2] == [1, 1]
        run = tmp_path / "run"
        old = checkpoints.find(run)
        (run / "checkpoints/000050").mkdir()
        (run / "checkpoints/000050/run.msgpack").touch()
        await until(lambda: "passed over" in caplog.text)
        checkpoints.save(run, replace(old, settings=old.settings | {"wrappers": ["A"]}), {})
        await until(lambda: "other spaces, wrappers" in caplog.text)
        old = replace(
            old, settings=old.settings | {"model": old.settings["model"] | {"bfloat16": False}}
        )
        path = checkpoints.save(
            run, replace(old, snapshot=Snapshot({"lessons": np.array(7)}, {})), {}
        )
        await until(lambda: server.checkpoint == path)
        assert (await client.ask())["action"][:2] == [7, 2]


async def test_a_bad_request_is_answered_and_the_episode_goes_on(abacus):
    bad = {
        "shape": {"observation": {"till": [0], "hour": 0}},
        "no observation 'hour'": {"observation": {"till": [0, 0]}},
        "not numeric": {"observation": {"till": ["a", None], "hour": 0}},
        "3 bytes": {"observation": {"till": b"abc", "hour": 0}},
        "reward": {"reward": [1, 2]},
        "info can't be": {"info": "x"},
        "true or false": {"terminated": "false"},
        "Did you mean 'terminated'": {"terminate": True},
    }
    async with abacus() as server, connect(server) as client:
        assert client.greeting["protocol"] == 1
        assert "no episode" in (await client.ask(truncated=True))["error"]
        await client.ask()
        for complaint, request in bad.items():
            assert complaint in (await client.ask(**request))["error"]
        await client.stream.send(msgpack.packb([1]))
        assert "a request is a map" in (await client.receive())["error"]
        assert (await client.ask({"till": bytes(8), "hour": 0}))["action"][1] == 2


@pytest.mark.parametrize(
    "data", [b"\xc1", b"\x91" * 2000, b"\xdd\xff\xff\xff\xff", b"\xc6\x7f\0\0\0" + bytes(5000)]
)
async def test_garbage_costs_only_its_own_connection(abacus, monkeypatch, data):
    monkeypatch.setattr(connection, "MAX_REQUEST", 4096)
    async with abacus(clients=2) as server, connect(server) as good:
        await good.ask()
        async with connect(server) as bad, connect(server) as third:
            assert "all 2 places" in third.greeting["error"]
            await bad.stream.send(data)
            assert "limit" in (await bad.receive())["error"] and await bad.is_dropped()
        assert (await good.ask())["action"][1] == 2
        async with connect(server) as successor:
            assert (await successor.ask())["action"][1] == 1


async def test_a_client_may_send_ahead_and_one_that_never_reads_holds_up_no_other(abacus):
    request = msgpack.packb({"observation": {"till": [0, 0], "hour": 0}})
    async with abacus() as server, connect(server) as eager:
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            deaf.connect(server.address)
            deaf.setblocking(False)
            deaf.send(bytes(1 << 20))  # Each byte is a request, and gets an error.
            await eager.stream.send(request * 50 + request[:7])
            assert [(await eager.receive())["action"][1] for _ in range(50)] == list(range(1, 51))
        await eager.stream.send(request[7:])
        assert (await eager.receive())["action"][1] == 51


async def test_a_policy_that_raises_is_restarted(abacus, caplog):
    async with abacus() as server:
        async with connect(server) as client:
            with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
                await client.ask({"till": [0, 0], "hour": 999})
        async with connect(server) as client:
            assert (await client.ask())["action"][1] == 1 and "ZeroDivisionError" in caplog.text


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    """Return a run with a wrapper and a memory, and the first actions of its own env loop."""
    settings = {"env_config": {"actions": "box"}, "wrappers": [Smoothed], "model.memory": "gru"}
    folder = train(tmp_path_factory.mktemp("run"), **settings)
    return folder, env_loop(folder, 10)


async def test_clients_get_the_wrappers_of_training_and_are_recorded(wrapped, tmp_path):
    run, expected = wrapped

    async def play():
        env = Weather("box")
        observation, _ = env.reset()
        actions = []
        async with connect(server) as client:
            for _ in range(10):
                actions.append((await client.ask(observation))["action"])
                observation = env.step(np.float32(actions[-1]))[0]
            await client.ask(observation, truncated=True)
        np.testing.assert_allclose(actions, expected, atol=1e-3)

    async with (
        asyncrl.open_server(run, listen="0", record={"dir": tmp_path}) as server,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(3):
            tasks.start_soon(play)
    assert list(map(len, asyncrl.read_episodes(tmp_path))) == [10] * 3


@pytest.mark.slow
def test_the_command_answers_the_example_client(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")
    with launch("serve", run, "--listen", "127.0.0.1:0") as server:
        assert str(run / "serve/token") in server.stdout.readline()
        port = re.search(r"on 127.0.0.1:(\d+)", server.stdout.readline())[1]
        assert re.search(
            r"balanced for [45]\d\d steps",
            call(run, port, python=[ROOT / "examples/serve_client.py"])[0],
        )
        assert "already in use" in call("serve", run, "--listen", port, status=2)[1]
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 143


@pytest.mark.parametrize("tls", [True, False])
async def test_with_a_token_only_those_who_prove_it_are_served(abacus, monkeypatch, caplog, tls):
    """The client is written from docs/formats.md alone."""
    monkeypatch.setenv("ASYNCRL_TOKEN", token := "sixteen or more characters")
    context = client_credentials("", tls=tls).context
    async with abacus(tls=tls) as server:
        with pytest.raises(asyncrl.UsageError, match="token is wrong"):
            wrong = client_credentials("guess", tls=tls)
            await handshake.call(Address(*server.address), connection.PROTOCOL, wrong)
        async with await anyio.connect_tcp(*server.address) as stream:
            assert "error" in await Client(stream).ask()
        options = {"ssl_context": context, "tls_standard_compatible": False}
        async with await anyio.connect_tcp(*server.address, **options) as stream:
            client, nonce = Client(stream), bytes(range(32))
            await stream.send(
                msgpack.packb({"protocol": "asyncrl serve", "version": 1, "nonce": nonce})
            )
            text = nonce + (await client.receive())["nonce"]
            if tls:
                text += hashlib.sha256(stream.extra(TLSAttribute.peer_certificate_binary)).digest()
            ours, theirs = (
                hmac.digest(token.encode(), b"asyncrl serve " + side + text, "sha256")
                for side in (b"client", b"server")
            )
            await stream.send(msgpack.packb({"proof": ours}))
            assert await client.receive() == {"proof": theirs}
            assert (await client.receive())["protocol"] == 1
            assert (await client.ask(info={"long": "x" * 100_000}))["action"][:2] == [1, 1]
    assert "token is wrong" in caplog.text and token not in caplog.text


async def test_loopback_needs_the_token_too(abacus):
    async with abacus() as server:
        for first in ({"token": "a guess"}, {"observation": 1}):
            async with await anyio.connect_tcp(*server.address) as stream:
                await stream.send(msgpack.packb(first))
                assert "token" in (await (client := Client(stream)).receive())["error"]
                assert await client.is_dropped()


async def test_with_token_false_it_greets_anyone_but_never_with_tls(abacus, trained):
    async with abacus(token=False) as server, connect(server) as client:
        assert server.token is None and client.greeting["protocol"] == 1
    with pytest.raises(asyncrl.UsageError, match="only for loopback"):
        await asyncrl.open_server(trained, listen="0", token=False, tls=True).__aenter__()


async def test_under_tls_the_token_is_never_taken_as_it_is(abacus):
    options = {"ssl_context": client_credentials("", tls=True).context}
    async with abacus(tls=True) as server:
        stream = await anyio.connect_tcp(*server.address, **options, tls_standard_compatible=False)
        async with stream:
            await stream.send(msgpack.packb({"token": server.token}))
            assert "error" in await Client(stream).receive()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_another_users_token_is_neither_used_nor_moved(abacus, tmp_path):
    opening = abacus()
    (tmp_path / "run/serve").mkdir()
    (tmp_path / "run/serve/token").write_text(theirs := "known to whoever made the run")
    os.chown(tmp_path / "run/serve/token", 12345, 12345)
    async with opening as server:
        assert server.token != theirs
    assert (tmp_path / "run/serve/token").read_text() == theirs


async def token_of(source, **settings):
    async with asyncrl.open_server(source, listen="0", algo=Abacus, **settings) as server:
        return server.token


@pytest.fixture
def strangers_run(trained, tmp_path, monkeypatch):
    """A run that somebody with another state folder has served, over TLS."""
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("serve"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "their state"))
    anyio.run(lambda: token_of(run, tls=True))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return run


def secrets_in(folder, suffix=""):
    return [(folder / f"{name}{suffix}").read_text() for name in ("token", "certificate.pem")]


async def test_secrets_that_came_with_a_run_are_replaced_once(strangers_run, caplog):
    caplog.set_level("INFO", "asyncrl")
    folder = strangers_run / "serve"
    theirs = secrets_in(folder)
    token = await token_of(strangers_run, tls=True, trust=True)
    ours = secrets_in(folder)
    assert ours[0] == f"{token}\n" and not set(ours) & set(theirs)
    assert secrets_in(folder, "-1") == theirs
    assert f"clients need the token in {folder / 'token'}" in caplog.text
    checkpoint = checkpoints.numbered(strangers_run)[-1]
    assert await token_of(checkpoint, tls=True) == token and secrets_in(folder) == ours


async def test_a_read_only_run_is_left_alone_and_has_a_lasting_token(
    strangers_run, tmp_path, monkeypatch
):
    folder = strangers_run / "serve"
    theirs = secrets_in(folder)
    access = os.access  # Root may write anywhere, whatever the mode says.
    monkeypatch.setattr(os, "access", lambda path, mode: path != folder and access(path, mode))
    token = await token_of(strangers_run, tls=True)
    [kept] = (tmp_path / "state/asyncrl/serve").iterdir()
    assert secrets_in(kept)[0] == f"{token}\n" and not set(secrets_in(kept)) & set(theirs)
    assert await token_of(strangers_run, tls=True) == token
    assert secrets_in(folder) == theirs and len(list(folder.iterdir())) == 2
