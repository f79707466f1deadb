"""While any env works the run goes on; when none does, it saves and waits."""

import anyio
import pytest

import asyncrl
from asyncrl.runtime import outages
from asyncrl.storage import checkpoints
from tests.cluster.guests import open_guests, until_it_learns
from tests.runs import CHECKED, FLAKY, in_turn, read_lines
from tests.waiting import until, until_all_step

pytestmark = pytest.mark.anyio


@pytest.fixture
def outage(tmp_path):
    return tmp_path / "outage"


@pytest.fixture
def unreliable(tmp_path, outage):
    def settings(how="raise", where="step", **rest):
        config = {"outage": str(outage), "how": how, "where": where}
        own = {"env": "tests.simulators:Unreliable", "env_config": config, "dir": tmp_path / "run"}
        quick = {"faults.backoff": 0.001, "faults.max_backoff": 0.02}
        return CHECKED | own | quick | {"workers": 1, "learn.gaps": True} | rest

    return settings


def failures(run):
    return run.metrics()["env_restarts"] + run.metrics()["worker_restarts"]


@pytest.mark.slow
@in_turn(
    ("how", "where", "rest"),
    [
        ("raise", "start", {"learn.max_lag": 0}),
        ("raise", "reset", {"workers": 0, "learn.max_lag": 0}),
        ("raise", "start", {"vectorize": "async", "learn.max_lag": 0}),
        ("raise", "step", {"vectorize": "threads"}),
        ("nan reward", "step", {"workers": 2}),
        ("segfault", "step", {"workers": 4, "learn.max_lag": 0}),
        ("exit", "start", {"workers": 4, "learn.max_lag": 0}),
    ],
)
async def test_one_env_that_never_works_leaves_the_others_to_it(
    unreliable, outage, how, where, rest
):
    outage.write_text("1")
    async with asyncrl.open_run(**unreliable(how, where, **rest)) as run:
        await until(lambda: failures(run) > 12)
        await until_it_learns(run)
        await until(lambda: run.metrics()["envs_down"] == 1 and "env 1 (down" in str(run.tree()))
        outage.unlink()
        await until_all_step(run)
        assert run.metrics()["envs_down"] == 0
    assert run.result.metrics["role_restarts"] == 0


@pytest.mark.slow
@in_turn(("how", "where"), [("segfault", "start"), ("segfault", "step"), ("sleep", "reset")])
async def test_one_that_keeps_killing_its_worker_is_held_back_for_the_others(
    unreliable, outage, how, where
):
    own = {"faults.backoff": 0.5, "faults.reset_timeout": 0.5, "learn.max_lag": 0}
    outage.write_text("0")
    async with asyncrl.open_run(**unreliable(how, where, **own)) as run:
        await until(lambda: run.metrics()["envs_down"] == 1)
        await until_it_learns(run, by=300)
    assert run.result.metrics["worker_restarts"] <= 7  # At max_backoff it would be hundreds.


async def test_an_env_that_is_down_holds_up_no_query_and_gets_what_was_set(unreliable, outage):
    outage.write_text("2")
    async with asyncrl.open_run(**unreliable(where="start")) as run:
        with anyio.fail_after(20):
            await run.set_attr("length", 5)
            assert await run.get_attr("length") == [5, 5, None, 5]
        outage.unlink()
        await until_all_step(run)
        assert await run.get_attr("length") == [5] * 4


@in_turn(("how", "where"), [("raise", "step"), ("exit", "step")])
@pytest.mark.slow
async def test_when_all_are_down_it_saves_says_so_and_waits(
    unreliable, outage, monkeypatch, caplog, how, where
):
    monkeypatch.setattr(outages, "REMINDER_INTERVAL", 0.05)
    async with asyncrl.open_run(**unreliable(how, where, envs=2)) as run:
        await until_it_learns(run)
        learned = run.metrics()["iterations"]
        outage.write_text("all")
        await until(lambda: caplog.text.count("2 of 2 envs have been down") >= 3)
        assert checkpoints.find(run.dir).metrics["counts"]["iterations"] >= learned
        await until(lambda: failures(run) > 30)
        outage.unlink()
        await until_all_step(run, 2)
        await until(lambda: "envs work again" in caplog.text)


@pytest.mark.slow
async def test_an_outage_that_outlasts_its_timeout_fails_and_can_be_resumed(unreliable, outage):
    settings = unreliable(where="start", **{"faults.outage_timeout": 1})
    await asyncrl.train(**settings, stop={"iterations": 2})
    outage.write_text("all")
    with pytest.raises(asyncrl.RunFailed, match=r"(?s)faults.outage_timeout.*physics blew up"):
        await asyncrl.train(**settings, stop={"iterations": 4})
    patient = settings | {"faults.outage_timeout": 60}
    async with asyncrl.open_run(**patient, stop={"iterations": 4}) as run:
        await until(lambda: failures(run) > 200)
        outage.unlink()
        assert (await run.wait()).metrics["iterations"] >= 4
    faults = read_lines(run.dir / "faults.jsonl")
    assert len(faults) < 90 < 200 < sum(fault["count"] for fault in faults)


@in_turn(
    ("how", "where", "rest", "said"),
    [
        ("raise", "start", {"workers": 0}, "physics blew up"),
        ("raise", "step", {"workers": 2}, "physics blew up"),
        ("raise", "start", {"envs": 100}, "physics blew up"),
        ("segfault", "start", {}, "SIGSEGV"),
    ],
)
async def test_an_env_that_has_never_worked_fails_the_run(
    unreliable, outage, how, where, rest, said
):
    outage.write_text("all")
    with pytest.raises(asyncrl.RunFailed, match=f"(?s)never worked.*{said}"):
        await asyncrl.train(**unreliable(how, where, **rest))


async def test_what_worked_with_another_env_config_proves_nothing(unreliable, outage):
    await asyncrl.train(**unreliable(workers=0), stop={"iterations": 1})
    outage.write_text("all")
    with pytest.raises(asyncrl.RunFailed, match="never worked"):
        await asyncrl.train(**unreliable(where="start", workers=0), stop={"iterations": 2})


async def test_a_budget_that_is_given_still_ends_the_run_for_one_env(unreliable, outage):
    async with asyncrl.open_run(**unreliable()) as run:
        await until_it_learns(run)
    outage.write_text("1")
    with pytest.raises(asyncrl.RunFailed, match="env 1 failed 4 times in a row"):
        await asyncrl.train(**unreliable(), faults={"budget": 3})


async def test_a_deterministic_run_needs_every_env(unreliable, outage):
    settings = unreliable(deterministic=True, **{"faults.outage_timeout": 0.2})
    with pytest.raises(asyncrl.RunFailed, match="outage_timeout"):
        async with asyncrl.open_run(**settings) as run:
            await until_it_learns(run)
            outage.write_text("1")
            await run.wait()


@pytest.mark.slow
async def test_guests_outlast_an_outage_and_the_head_counts_their_envs(unreliable, outage, caplog):
    settings = unreliable(envs=0, workers=0) | {"listen": "0"}
    async with open_guests() as guests, asyncrl.open_run(**settings) as run:
        guests.start(run)
        await until_it_learns(run, guests=1)
        outage.write_text("1")
        await until(lambda: run.metrics()["envs_down"] == 1 and failures(run) > 25)
        await until_it_learns(run)
        outage.write_text("all")
        await until(lambda: checkpoints.numbered(run.dir))
        outage.unlink()
        await until(lambda: run.metrics()["envs_down"] == 0)
        await until_it_learns(run)


@pytest.mark.parametrize(("workers", "where"), [(0, "reset"), (2, "start")])
async def test_an_evaluation_deals_out_the_episodes_of_an_env_that_cannot_be_built(
    unreliable, outage, workers, where
):
    result = await asyncrl.train(**unreliable(where=where, workers=0), stop={"iterations": 1})
    outage.write_text("1 3")
    scores = await asyncrl.evaluate(result.dir, episodes=6, workers=workers)
    assert len(scores.lengths) == 6 and set(scores.lengths) == {3, 5}  # Those of envs 0 and 2.
    outage.write_text("all")
    with pytest.raises(asyncrl.RunFailed, match=r"(?s)every env keeps failing.*physics blew up"):
        await asyncrl.evaluate(result.dir, workers=workers)


async def test_an_outage_is_seen_while_an_evaluation_has_the_only_envs_place(
    unreliable, outage, caplog
):
    own = {
        "eval.every_steps": 1,
        "eval.env_config.length": -1,
        "eval.episodes": 50,
        "faults.max_backoff": 30,
    }
    async with asyncrl.open_run(
        **unreliable(envs=1, workers=0, **own, **{"faults.backoff": 1})
    ) as run:
        await until(lambda: "closed for an evaluation" in str(run.tree()))
        outage.write_text("all")
        await until(lambda: "1 of 1 envs have been down" in caplog.text)
        assert checkpoints.numbered(run.dir) and "closed for an evaluation" in str(run.tree())


async def test_one_that_kills_its_worker_mid_episode_does_not_starve_the_others(tmp_path):
    config = {"how": "exit", "at": 3, "lives": 1 << 30, "length": 50}
    own = {"env_config": config, "workers": 1, "learn.gaps": True, "faults.backoff": 0.2}
    async with asyncrl.open_run(**FLAKY | own, dir=tmp_path) as run:
        await until(lambda: run.metrics()["episodes"] > 6 and run.metrics()["envs_down"] == 1)


@pytest.mark.slow
async def test_an_outage_in_which_calls_hang_is_seen_after_the_first_timeout(
    unreliable, outage, caplog
):
    own = {"faults.step_timeout": 2, "faults.close_timeout": 0.1, "faults.backoff": 9}
    async with asyncrl.open_run(**unreliable("sleep", **own)) as run:
        await until_it_learns(run)
        outage.write_text("all")
        await until(lambda: "4 of 4 envs have been down" in caplog.text)
        assert run.metrics()["worker_restarts"] == 1 and checkpoints.numbered(run.dir)
