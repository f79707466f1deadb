"""Guests that bring envs. `Checker` raises at any row that is out of place."""

import logging
import shutil
import sys
from dataclasses import replace

import anyio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.cluster.admission import Allocator
from asyncrl.cluster.protocol import PROTOCOL, SESSION, Accepted, Hello, Prepared, Welcome
from asyncrl.data.rows import Rows, Unrolls
from asyncrl.data.spaces import Spaces
from asyncrl.roles.messages import ACTIONS, CONTROL, UNROLLS, Ask, Grant, WorkerStats
from asyncrl.stats.utilisation import LAG
from asyncrl.wire.addresses import Address
from asyncrl.wire.credentials import client_credentials
from asyncrl.wire.handshake import call
from asyncrl.wire.trunk import open_trunk
from tests import cues
from tests.agents import Checker
from tests.cluster.guests import HEAD, REPLAYING, faults_of, open_guests, until_it_learns
from tests.roles.test_confirmation import Scripted
from tests.runs import in_turn, launch, on_asyncio, on_trio
from tests.simulators import Counting, Guess
from tests.waiting import until
from tests.wire.servers import open_proxy

pytestmark = pytest.mark.anyio


class Quick(Checker):
    """A policy that is cheap enough to act in each worker."""

    acts_in_workers = True


class Counted(Counting):
    """An env that counts the steps of all its copies in this process."""

    steps = 0
    level = 0

    def step(self, action):
        Counted.steps += 1
        return super().step(action)


@in_turn(
    ("settings", "workers"),
    [
        ({"learn.max_lag": 0}, 0),
        ({"envs": 3, "workers": 0, "eval_envs": 1}, 0),
        ({"algo": Quick, "learn.max_lag": 0}, 2),
        (REPLAYING, 0),
    ],
)
async def test_guests_come_and_go_and_the_run_goes_on(tmp_path, settings, workers):
    base = REPLAYING if settings is REPLAYING else HEAD
    async with open_guests() as guests, asyncrl.open_run(**base | settings, dir=tmp_path) as run:
        own = settings.get("envs", 0)
        first = guests.start(run, envs=3)
        await until_it_learns(run, guests=1)
        guests.start(run, workers=workers)
        await until_it_learns(run, guests=2)
        assert (
            len(set(await run.get_attr("length"))) == own + 5 == own + run.metrics()["guest_envs"]
        )
        first.cancel()
        await until_it_learns(run, guests=1)
        guests.start(run)
        await until_it_learns(run, guests=2)
        start = own + settings.get("eval_envs", 0)
        assert f"with envs {start}-{start + 1})" in str(run.tree())
    assert faults_of(run) == [] and run.result.metrics["lost_guests"] == 0
    assert (await asyncrl.evaluate(run.dir, episodes=1, workers=0)).lengths == [3]


async def test_a_guest_that_is_cut_off_comes_back_with_its_envs_and_catches_up(tmp_path):
    Counted.steps = 0
    settings = HEAD | {"env": Counted, "cluster.timeout": 0.3, "learn.max_lag": 0}
    settings["check_env"] = False  # Which would take steps of its own.
    async with (
        open_guests() as guests,
        asyncrl.open_run(**settings, dir=tmp_path) as run,
        open_proxy(Address.parse(run.address)) as proxy,
    ):
        guests.start(run)
        await run.set_attr("level", 1)
        cut_off = guests.start(run, str(proxy.address))
        await until_it_learns(run, guests=2)
        assert await run.get_attr("level") == [1] * 4
        await run.set_attr("level", [2, 3, 4, 5])
        rows = await run.get_attr("row")
        proxy.is_cut = True
        await until_it_learns(run, guests=1)
        await run.set_attr("level", 6)
        proxy.is_cut = False
        await until_it_learns(run, guests=2)
        assert await run.get_attr("level") == [6] * 4
        assert (np.array(await run.get_attr("row")) > rows).all()
        cut_off.cancel()
        await until_it_learns(run, guests=1)
    assert "was lost: it did not answer for 0.3 s" in faults_of(run)[0]
    assert run.result.metrics["lost_guests"] >= 1
    assert Counted.steps - 40 <= run.result.metrics["env_steps"] <= Counted.steps


@on_trio
async def test_guests_outlast_a_pause_and_a_resume_has_the_same_endpoint(tmp_path):
    async with open_guests() as guests:
        async with asyncrl.open_run(**HEAD, dir=tmp_path) as run:
            guests.start(run)
            await until_it_learns(run, by=30)
            run.hold_guests()
        files = [(tmp_path / name).read_text() for name in ("address", "token", "certificate.pem")]
        assert files[:2] == [f"{run.address}\n", f"{run.token}\n"]
        assert run.token not in (tmp_path / "config.yaml").read_text()
        iterations = run.result.metrics["iterations"] + 3
        result = await asyncrl.train(dir=tmp_path, stop={"iterations": iterations})
    assert files == [(tmp_path / n).read_text() for n in ("address", "token", "certificate.pem")]
    assert result.metrics["env_steps"] < 2 * run.result.metrics["env_steps"]


@in_turn("is_slow_at_once", [True, False])
async def test_on_a_slow_link_inference_moves_to_the_guest(tmp_path, caplog, is_slow_at_once):
    caplog.set_level(logging.INFO, "asyncrl")
    settings = HEAD | {"cluster": {"slow_link": 0.03, "timeout": 0.5, "compress": True}}
    async with (
        asyncrl.open_run(**settings, dir=tmp_path) as run,
        open_proxy(Address.parse(run.address), 0.02 if is_slow_at_once else 0.0) as proxy,
        open_guests() as guests,
    ):
        guest = guests.start(run, str(proxy.address))
        await until_it_learns(run, by=1)
        assert ("inference moves" in caplog.text) == is_slow_at_once
        proxy.delay = 0.02
        await until(lambda: "inference moves" in caplog.text)
        await until_it_learns(run)
        guest.cancel()


@on_asyncio
async def test_a_guest_that_does_not_fit_is_refused_on_both_sides(tmp_path, caplog):
    async with asyncrl.open_run(**HEAD | {"envs": 1, "workers": 0}, dir=tmp_path) as run:
        for settings, complaint in (
            ({"token": "not the token"}, "the token is wrong"),
            ({"tls": False}, "Turn TLS off at both ends"),
            ({"env": Guess}, "but this run has observations"),
            ({"env": "Missing-v0"}, "unknown env 'Missing-v0'"),
            ({"env_config": {"width": 1}}, "unknown argument 'width'"),
            ({"wrappers": ["Bogus"], "allow_code": True}, "unknown wrapper 'Bogus'"),
            ({"algo": "Bogus", "allow_code": True}, "unknown algo"),
            ({"algo": "dqn", "role": "learner", "workers": None}, "unknown setting 'learn."),
        ):
            with pytest.raises(asyncrl.UsageError, match=complaint) as refusal:
                await asyncrl.join(run.address, **{"token": run.token, "workers": 0} | settings)
            heard = [r.getMessage() for r in caplog.records if "127.0.0.1" in r.getMessage()]
            assert complaint in heard[-1] and run.token not in str(refusal.value) + caplog.text
        await until_it_learns(run, guests=0)


@pytest.mark.slow
@on_asyncio
async def test_a_guest_runs_the_heads_code_only_if_it_allows_that(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / "only_here.py").write_text(
        "from tests.simulators import Counting\n"
        "def twice(x): return 2 * x\n"
        "class Sim(Counting):\n    def double(self, x): return twice(x)\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    settings = HEAD | {"env": f"{home}/only_here.py:Sim"}
    async with asyncrl.open_run(**settings, dir=tmp_path / "run") as run:
        shutil.rmtree(home)
        with pytest.raises(asyncrl.UsageError, match=r"lacks the env: .*--allow-code"):
            await asyncrl.join(run.address, token=run.token)
        assert "could not go on, as this host lacks the env" in faults_of(run)[0]
        monkeypatch.setenv("ASYNCRL_TOKEN", run.token)
        with launch("join", run.address, "--allow-code", "--workers", 1, "--envs", 2) as guest:
            assert await run.call("double", 4) == [8, 8]
            guest.terminate()
            assert await anyio.to_thread.run_sync(guest.wait) == 143
        assert len(faults_of(run)) == 1
    del sys.modules["only_here"]


@on_asyncio
async def test_a_guest_follows_no_name_to_a_function(tmp_path):
    settings = HEAD | {"env": "tests.cluster.test_guests:make_counting"}
    async with open_guests() as guests, asyncrl.open_run(**settings, dir=tmp_path) as run:
        with pytest.raises(asyncrl.UsageError, match=r"make_counting is not a class.*--env"):
            await asyncrl.join(run.address, token=run.token)
        guests.start(run, env=make_counting, env_config={"length": 7})
        assert await run.get_attr("length") == [7, 7]


@on_trio
async def test_another_env_cannot_set_the_spaces_by_coming_first(tmp_path):
    async with open_guests() as guests, asyncrl.open_run(**HEAD, dir=tmp_path) as run:
        with pytest.raises(asyncrl.UsageError, match="Guess is not the head's Counting"):
            await asyncrl.join(run.address, token=run.token, workers=0, env=Guess)
        guests.start(run)
        await until_it_learns(run, guests=1)
        guests.start(run, env=Counted)
        await until_it_learns(run, guests=2)


@on_asyncio
@pytest.mark.parametrize("env", [Counting, lambda: Counting()], ids=["named", "fetched"])
async def test_a_guests_own_wrappers_replace_the_heads(tmp_path, env):
    theirs = [{"TimeLimit": {"max_episode_steps": 100}}]
    ours = [{"TimeLimit": {"max_episode_steps": 200}}]
    settings = HEAD | {"env": env, "wrappers": theirs}
    async with open_guests() as guests, asyncrl.open_run(**settings, dir=tmp_path) as run:
        guests.start(run, wrappers=ours, allow_code=True)
        assert await run.get_attr("max_episode_steps") == [200, 200]


def make_counting(length=None):
    return Counting(length)


def make_hello(*, name="x", roles=(), workers=None, envs=None, former=None):
    return Hello(name=name, roles=list(roles), cpus=1, workers=workers, envs=envs, former=former)


async def test_whatever_an_admitted_peer_says_costs_only_its_own_session(tmp_path):
    spaces = Spaces(Counting.observation_space, Counting.action_space).describe()
    hello = make_hello(name="x\nforged", workers=1, envs=2)
    prepared = Prepared(spaces)
    # What is sent on the session's link, then any call to a service, and the fault that follows.
    cases = [
        ([None], None, "was lost"),
        ([make_hello(roles=["king"])], None, "was refused"),
        ([make_hello(roles=[1])], None, "was refused"),
        ([make_hello(workers=1, envs=1 << 40)], None, "envs at most"),
        ([hello, Prepared({"observation": 1})], None, "was lost"),
        ([hello, prepared, WorkerStats(0, 0, [], {"unknown": 1}, [])], None, "was lost"),
        ([hello, WorkerStats(0, 0, [(None, 1)], {}, [])], None, "wrong type"),
        (
            [hello, WorkerStats(0, 0, [], {}, [], statistics={"base_steps": "1"})],
            None,
            "wrong type",
        ),
        (
            [hello, WorkerStats(0, 0, [], {}, [], utilisation={LAG: (np.ones(2), 1.0)})],
            None,
            "wrong type",
        ),
        ([hello, prepared], (UNROLLS, Unrolls(np.array([1]), *[np.zeros(1)] * 9)), "and shapes"),
        ([hello, prepared], (ACTIONS, Rows(np.array([1]), *[np.zeros(1)] * 5)), "and shapes"),
        ([hello], (UNROLLS, Ask([1])), "may not call 'unrolls'"),
        ([hello, prepared], (CONTROL, None), "may not call 'control'"),
        ([hello, prepared], (UNROLLS, Grant([1], 0)), "sent a Grant"),
        ([hello, prepared], (UNROLLS, Ask([0])), "not about the envs that it has"),
        ([hello, prepared], (UNROLLS, Ask("1")), "not about the envs that it has"),
    ]
    async with asyncrl.open_run(**HEAD | {"envs": 1, "workers": 0}, dir=tmp_path) as run:
        credentials = client_credentials(run.token, tls=True)
        for number, (messages, service_call, complaint) in enumerate(cases):
            sock = await call(Address.parse(run.address), PROTOCOL, credentials)
            async with open_trunk(sock, is_caller=True, timeout=60) as trunk:
                link = trunk.open(SESSION.name)
                for message in messages:
                    await link.send(message)
                if service_call:
                    service, request = service_call
                    for _ in messages:
                        await link.receive()
                    await trunk.open(service.name).send(request)
                await until(lambda number=number: len(faults_of(run)) > number)
            assert complaint in faults_of(run)[number] and "\n" not in faults_of(run)[number]
        await until_it_learns(run, guests=0)
    assert run.result.metrics["role_restarts"] == 0


@on_asyncio
async def test_a_role_that_is_asked_for_twice_is_handed_over_and_taken_back_once(tmp_path):
    async with asyncrl.open_run(**REPLAYING | {"envs": 1, "workers": 0}, dir=tmp_path) as run:
        await until_it_learns(run)
        credentials = client_credentials(run.token, tls=True)
        sock = await call(Address.parse(run.address), PROTOCOL, credentials)
        async with open_trunk(sock, is_caller=True, timeout=60) as trunk:
            link = trunk.open(SESSION.name)
            await link.send(make_hello(roles=["replay", "replay"]))
            await link.expect(Welcome)
            await link.send(Prepared(None))
            await link.expect(Accepted)
        await until_it_learns(run, guests=0)
    assert run.result.metrics["role_restarts"] == 0


@on_trio
async def test_a_guest_hears_of_a_failed_run_and_gives_up_on_a_head_that_is_gone(tmp_path):
    async def join():
        with pytest.raises(asyncrl.RunFailed, match="the run has failed"):
            await asyncrl.join(run.address, token=run.token, workers=0)

    async with anyio.create_task_group() as tasks:
        with pytest.raises(asyncrl.RunFailed, match="has not been finite"):
            async with asyncrl.open_run(**HEAD, learn={"diverge_at": 2}, dir=tmp_path) as run:
                tasks.start_soon(join)
                await run.wait()
    with pytest.raises(asyncrl.RunFailed, match=r"for 0\.1 s: Connection refused"):
        await asyncrl.join(run.address, token=run.token, patience=0.1)


@pytest.mark.slow
@on_asyncio
async def test_settings_that_cannot_work_are_refused_at_once(tmp_path):
    for settings, complaint in (
        ({"listen": None}, "unless guests or simulators can call in"),
        ({"listen": "nowhere"}, "Give HOST:PORT"),
        ({"deterministic": True}, "can't be deterministic"),
        ({"listen": None, "envs": 1, "replay.place": "guest"}, "Give --listen"),
        ({"cluster.key": "a.key"}, "needs its certificate"),
        ({"cluster.certificate": tmp_path / "none.pem"}, "can't use the certificate"),
        ({"learners": 2}, "can't share a batch"),
    ):
        with pytest.raises(asyncrl.UsageError, match=complaint):
            await asyncrl.train(**HEAD | settings, dir=tmp_path / "run")
        assert not (tmp_path / "run").exists()
    for settings, complaint in (
        ({"token": None}, "Set ASYNCRL_TOKEN"),
        ({"learn.lr": 1}, "can't set 'learn.lr'"),
        ({"role": "replay", "envs": 2}, "either a role or envs"),
        ({"role": "critic"}, "'replay', 'inference' or 'learner'"),
    ):
        with pytest.raises(asyncrl.UsageError, match=complaint):
            await asyncrl.join("1", **{"token": "token"} | settings)


@given(st.lists(st.tuples(st.sampled_from(["new", "leave", "return"]), st.integers(1, 9))))
def test_no_two_guests_share_an_env_or_a_worker(events):
    allocator = Allocator(first_env=5, first_worker=3, envs_per_worker=4, vectorize="sync")
    present = []
    gone = []
    for event, count in events:
        if event == "leave" and present:
            gone.append(present.pop(count % len(present)))
            continue
        former = gone.pop() if event == "return" and gone else None
        hello = make_hello(workers=2, envs=count)
        if former:
            hello = make_hello(workers=former.workers, envs=former.envs, former=former)
        allocation = allocator.allocate(hello, present)
        taken = {index for other in present for index in other.env_indices}
        if former:
            assert (allocation == former) == taken.isdisjoint(former.env_indices)
        assert allocation.first_env >= 5 and taken.isdisjoint(allocation.env_indices)
        for other in present + gone:
            assert set(allocation.worker_numbers).isdisjoint(other.worker_numbers)
        present.append(allocation)


def test_a_guest_cannot_claim_the_worker_numbers_of_another():
    allocator = Allocator(first_env=0, first_worker=1, envs_per_worker=1, vectorize="sync")
    other = allocator.allocate(make_hello(workers=1, envs=1), [])
    own = allocator.allocate(make_hello(workers=1, envs=1), [other])
    forged = replace(own, first_worker=other.first_worker)
    given = allocator.allocate(make_hello(workers=1, envs=1, former=forged), [other])
    assert given.first_worker > own.first_worker


@in_turn("place", ["main", "worker"])
async def test_guests_envs_confirm_a_stop_and_give_their_wrappers_statistics(tmp_path, place):
    settings = {"env": cues.Cues, "algo": Scripted, "listen": "0", "envs": 0, "stop.return": 5}
    settings |= {"inference.place": place, "wrappers": ["NormalizeObservation"]}
    settings |= {"learn.greedy_from": 10**9, "cluster.slow_link": None}
    async with open_guests() as guests, asyncrl.open_run(**settings, dir=tmp_path) as run:
        guests.start(run, workers=int(place == "worker"))
        assert (await run.wait()).metrics["confirmed_return"] == 5
    policy = asyncrl.load_policy(tmp_path)
    assert policy.explores and faults_of(run) == []
    assert policy.wrapper_statistics["NormalizeObservation.obs_rms"]["count"] > 50


async def test_every_kind_of_opponent_reaches_a_guest(tmp_path):
    common = {"env": "tests.games:Bidding", "learn.unroll": 16, "learn.epochs": 1}
    await asyncrl.train(**common, workers=0, dir=tmp_path / "older", stop={"steps": 1})
    opponents = ["random", tmp_path / "older", "tests.training.test_self_play:High"]
    pool = {"pool": 2, "every": 100, "opponents": opponents}
    head = asyncrl.open_run(**common, listen=0, envs=0, self_play=pool, dir=tmp_path / "run")
    async with open_guests() as guests, head as run:
        shutil.rmtree(tmp_path / "older")
        guests.start(run)
        names = [f"self_play/against/{name}/win_rate" for name in ("random", "older", "High")]
        await until(lambda: all(name in run.metrics() for name in names))
        await until(lambda: run.metrics()["self_play/rating"] != 0)  # It has met a past version.
    assert run.result.metrics["self_play/against/High/win_rate"] == 0 and not faults_of(run)
