"""Guests that take over a role, and pools that span hosts."""

import anyio
import numpy as np
import pytest

import asyncrl
from asyncrl.storage import checkpoints
from asyncrl.wire import decode
from tests.cluster.guests import HEAD, REPLAYING, faults_of, open_guests, until_it_learns
from tests.cluster.test_guests import Quick
from tests.runs import in_turn, on_asyncio
from tests.simulators import Counting
from tests.waiting import until

pytestmark = pytest.mark.anyio
OWN = {"envs": 2, "workers": 0}


def stored_rows(folder):
    """Return the observations in the replay of the newest checkpoint."""
    files = checkpoints.find(folder).replay["buffers"]["training"]["files"]
    chunks = [(folder / f"replay/{file['number']:06d}.msgpack").read_bytes() for file in files]
    return np.concatenate([decode(chunk)["rows"]["observation"] for chunk in chunks])


@pytest.mark.slow
@in_turn(
    "settings",
    [HEAD | OWN | {"learn.restarts": True}, REPLAYING | OWN | {"replay.place": "process"}],
    roles=[["replay", "inference", "learner"], [["learner", "replay"]]],
)
async def test_roles_move_to_guests_and_back(tmp_path, settings, roles):
    async with open_guests() as guests, asyncrl.open_run(**settings, dir=tmp_path) as run:
        guests.start(run)
        await until_it_learns(run, guests=1)
        holders = []
        for role in roles:
            holders.append(guests.start(run, role=role))
            await until_it_learns(run, guests=1 + len(holders))
        assert str(run.tree()).count("(running, on ") == len(np.ravel(roles))
        with pytest.raises(asyncrl.UsageError, match="has the role replay"):
            await asyncrl.join(run.address, token=run.token, role="replay")
        await run.save()
        for number, holder in enumerate(holders):
            holder.cancel()
            await until_it_learns(run, guests=len(holders) - number)
        guests.start(run, role="replay")
        await until_it_learns(run, guests=2)
    assert len(faults_of(run)) == 1 and run.result.metrics["role_restarts"] == 0
    if "Replaying" in settings["algo"]:
        rows = stored_rows(tmp_path)
        assert len(np.unique(rows, axis=0)) == len(rows)
        assert (rows[:, 2] == 0).sum() == 4, "each env's first row has been through every move"


@on_asyncio
async def test_a_role_that_only_a_guest_may_have_is_waited_for_but_not_at_the_stop(tmp_path):
    settings = REPLAYING | OWN | {"replay.place": "guest"}
    async with open_guests() as guests, asyncrl.open_run(**settings, dir=tmp_path) as run:
        await until(lambda: "replay (running, awaits a guest)" in str(run.tree()))
        holder = guests.start(run, role="replay")
        await until_it_learns(run, guests=1)
        await run.save()
        saved = len(stored_rows(tmp_path))
        holder.cancel()
        await until(lambda: run.metrics()["guests"] == 0)
    assert len(stored_rows(tmp_path)) == saved > 0


@on_asyncio
async def test_a_policy_that_acts_in_workers_has_no_server_to_hand_over(tmp_path):
    async with asyncrl.open_run(**HEAD | {"algo": Quick}, dir=tmp_path) as run:
        with pytest.raises(asyncrl.UsageError, match=r"Set inference\.place=main"):
            await asyncrl.join(run.address, token=run.token, role="inference")


async def test_a_pool_spans_hosts(tmp_path):
    settings = {"env": Counting, "listen": "0", "workers": 0, "local": True, "envs": 2}
    async with open_guests() as guests, asyncrl.open_pool(**settings) as pool:
        guests.start(pool, workers=1, envs=None)
        await pool.wait_for_workers(2)
        trusting = guests.start(pool, workers=2, allow_code=True)
        await pool.wait_for_workers(4)
        assert pool.workers == (0, 1, 2, 3)
        chunks = await pool.call("sample", steps=2)
        indices = [sorted({int(e.observations[0][0]) for e in own}) for own in chunks]
        assert indices == [[0, 1], [2, 3], [4], [5]]
        assert await pool.call(lambda sampler: sampler.index, workers=[2, 3]) == [2, 3]
        with pytest.raises(asyncrl.UsageError, match="--allow-code"):
            await pool.call(lambda sampler: (tmp_path / "ran").touch(), workers=[1])
        with pytest.raises(asyncrl.UsageError, match="no method '__init__'"):
            await pool.call("__init__", workers=[1])
        [stuck] = await pool.call(lambda _: anyio.sleep_forever(), workers=[3], wait=False)
        trusting.cancel()
        with pytest.raises(asyncrl.CallFailed, match="worker 3"):
            await stuck
        await until(lambda: pool.workers == (0, 1))
        with pytest.raises(asyncrl.UsageError, match="no roles"):
            await asyncrl.join(pool.address, token=pool.token, role="replay")
    assert not (tmp_path / "ran").exists()
