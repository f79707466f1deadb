"""Threaded, coroutine and native vector envs under training and evaluation; their attributes."""

import pytest

import asyncrl
from tests.kinds import MODES, Awaited, AwaitedFlaky, AwaitedGuess, Levelled, Stuck
from tests.runs import CHECKED, in_turn, read_lines
from tests.waiting import until

pytestmark = pytest.mark.anyio


@pytest.mark.slow
@in_turn("mode", MODES)
async def test_every_row_reaches_the_learner_and_evaluation_scores_each_env(mode, tmp_path):
    settings = CHECKED | MODES[mode] | {"faults.restart": False}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 8})
    scores = await asyncrl.evaluate(result.checkpoint, episodes=6, env=MODES[mode]["env"])
    assert scores.lengths == [3, 4, 5, 6, 3, 4]


@pytest.mark.slow
@in_turn(
    "settings",
    [
        {"env": AwaitedGuess, "envs": 32, "learn.unroll": 8, "stop.return": 0.95},
        {"env": "CartPole-v1", "vectorize": "vector_entry_point", "stop.return": 200}
        | {"deterministic": True},  # Or timing decides how well the last weights play.
    ],
    first="trio",
)
async def test_ppo_learns(settings, tmp_path):
    result = await asyncrl.train(**settings, **{"stop.steps": 200_000}, dir=tmp_path, seed=0)
    assert result.reason == "return"
    assert (await asyncrl.evaluate(result.checkpoint)).mean_return > settings["stop.return"] / 2


@pytest.mark.slow
@in_turn(
    ("settings", "what"),
    [
        ({"env": Awaited, "env_config.stuck": 1}, "env 1 hung in step for over 1 s"),
        ({"env": Awaited, "env_config.stuck": 1, "workers": 0}, "env 1 hung in step"),
        ({"env": Stuck, "vectorize": "threads"}, "killed because env 1 hung in step"),
        ({"env": AwaitedFlaky, "env_config.how": "sleep"}, "killed because env 1 hung in step"),
        ({"env": AwaitedFlaky, "env_config.how": "segfault"}, "SIGSEGV while env 1 was in step"),
        ({"env": AwaitedFlaky, "env_config.how": "sys.exit"}, "env 1 raised RuntimeError"),
    ],
)
async def test_a_failed_env_is_named_and_replaced(settings, what, tmp_path):
    faults = {"step_timeout": 1} if "hung" in what else {}
    async with asyncrl.open_run(**CHECKED | settings, dir=tmp_path, faults=faults) as run:
        [fault] = await until(lambda: read_lines(tmp_path / "faults.jsonl"))
        assert what in f"{fault['who']} {fault['what']}"
        iterations = run.metrics()["iterations"]
        await until(lambda: run.metrics()["iterations"] > iterations + 2)


@pytest.mark.slow
@in_turn("mode", MODES, first="trio")
async def test_attributes_are_read_set_and_called_and_survive_restarts(mode):
    async with asyncrl.open_sampler(**MODES[mode], envs=3, env_config={"crash_at": 2}) as sampler:
        await sampler.set_attr("level", 5)
        assert await sampler.get_attr("level") == [5, 5, 5]
        await sampler.set_attr("level", [1, 2, 3])
        assert await sampler.call("scaled", 10, offset=1) == [1, 11, 21]
        for episode in await sampler.sample(episodes=3):
            assert (episode.infos[0]["restarts"], episode.infos[0]["level"]) == (1, 1 + episode.env)
        with pytest.raises(asyncrl.CallFailed, match=r"(?s)no such level.*in fail"):
            await sampler.call("fail")
        with pytest.raises(asyncrl.UsageError, match="Did you mean 'level'"):
            await sampler.set_attr("levle", 1)
        with pytest.raises(asyncrl.UsageError, match="2 values of 'level' for 3 envs"):
            await sampler.set_attr("level", [1, 2])


@pytest.mark.slow
async def test_a_value_set_on_a_live_run_survives_its_worker_and_a_resume(tmp_path):
    settings = CHECKED | {"env": Levelled, "dir": tmp_path, "envs": 2, "workers": 1}
    async with asyncrl.open_run(**settings) as run:
        await run.set_attr("level", [7, 8])
        await run.save()
        with pytest.raises(asyncrl.CallFailed, match="died during 'die'"):
            await run.call("die")
        assert await run.get_attr("level") == [7, 8]
    with pytest.raises(asyncrl.CallFailed, match="closed"):
        await run.get_attr("level")
    async with asyncrl.open_run(dir=tmp_path, envs=3) as run:
        assert await run.get_attr("level") == [7, 8, 7]
