"""With `eval.every_steps`, there are never more instances than `envs + eval_envs`."""

import os
from pathlib import Path

import pytest
from gymnasium.vector import AutoresetMode

import asyncrl
from tests.kinds import Levelled, vector_of
from tests.runs import CHECKED, in_turn, read_lines
from tests.shops import Clerk, Shop
from tests.simulators import Counting
from tests.waiting import until

pytestmark = pytest.mark.anyio


class Licensed(Counting):
    """Takes one of the `licences`, and the port of its index. It raises if either is taken."""

    def __init__(self, folder, licences, length=None):
        super().__init__(length)
        self.licence = Path(folder, str(self.context.index))
        assert len(os.listdir(folder)) < licences  # noqa: PTH208
        self.licence.touch(exist_ok=False)

    def close(self):
        self.licence.unlink()


@pytest.fixture
def licensed(tmp_path):
    def settings(envs, eval_envs=0, length=None, **rest):
        (tmp_path / "licences").mkdir()
        config = {
            "folder": str(tmp_path / "licences"),
            "licences": envs + eval_envs,
            "length": length,
        }
        own = {"env": Licensed, "env_config": config, "envs": envs, "eval_envs": eval_envs}
        own["check_env"] = False  # Its steps would be rows that `Checker` never gets.
        own |= {"eval.every_steps": 20, "eval.episodes": 3}
        return CHECKED | own | {"dir": tmp_path / "run"} | rest

    return settings


async def until_evaluated(run, times):
    ages = set()
    await until(lambda: ages.add(run.metrics().get("eval/env_steps")) or len(ages) > times)


@pytest.mark.slow
@in_turn(
    ("envs", "eval_envs", "rest"),
    [
        (1, 0, {"workers": 0}),
        (1, 0, {"workers": 1, "learn.max_lag": 0}),
        (8, 0, {"workers": 3, "learn.max_lag": 0}),
        (4, 0, {"workers": 1, "vectorize": "threads"}),
        (2, 0, {"workers": 0, "algo": "tests.agents:Replaying"}),
        (2, 1, {"workers": 0}),
    ],
)
async def test_evaluations_keep_within_the_licences_and_cut_no_episode(
    licensed, envs, eval_envs, rest
):
    async with asyncrl.open_run(**licensed(envs, eval_envs, length=50, **rest)) as run:
        await until_evaluated(run, 3)
    row = run.result.metrics
    assert read_lines(run.dir / "faults.jsonl") == [] and run.result.best
    assert (row["interrupted_episodes"], row["env_restarts"], row["episode_length"]) == (0, 0, 50)


async def test_an_endless_episode_makes_way_after_the_step_limit(licensed):
    own = {"eval.env_config.length": 5, "eval.max_steps": 40, "learn.gaps": True, "workers": 0}
    async with asyncrl.open_run(**licensed(1, length=-1, **own)) as run:
        await until_evaluated(run, 2)
    assert run.result.metrics["eval/episode_length"] == 5 and not run.result.metrics["episodes"]


async def test_a_vector_env_makes_way_once_each_sub_env_has_ended_an_episode(tmp_path):
    own = {"env": vector_of(AutoresetMode.NEXT_STEP, Levelled), "vectorize": "vector_entry_point"}
    own |= {"eval.every_steps": 10, "learn.gaps": True, "workers": 0}
    async with asyncrl.open_run(**CHECKED | own, dir=tmp_path) as run:
        await until_evaluated(run, 3)
    assert read_lines(tmp_path / "faults.jsonl") == [] and run.result.metrics["episodes"] >= 12


@pytest.mark.slow
async def test_a_lone_simulator_still_confirms_a_return(tmp_path):
    own = {"env": Shop, "env_config.length": 3, "algo": Clerk, "envs": 1, "workers": 0}
    result = await asyncrl.train(**own, eval={"every_steps": 1}, stop={"return": 6}, dir=tmp_path)
    assert result.metrics["confirmed_return"] == result.metrics["eval/episode_return"] == 6


async def test_an_env_that_is_down_is_not_the_one_to_make_way(tmp_path):
    (tmp_path / "outage").write_text("3")
    own = {"env": "tests.simulators:Unreliable", "eval.every_steps": 20, "workers": 0}
    own["env_config"] = {"outage": str(tmp_path / "outage"), "where": "start"}
    async with asyncrl.open_run(**CHECKED | own, dir=tmp_path / "run") as run:
        await until_evaluated(run, 2)
    assert run.result.metrics["eval/episode_length"] == 3 + 2  # That of env 2.


class LastIsBad(Counting):
    def __init__(self, how):
        super().__init__()
        self.is_bad = self.context.index == 3
        if self.is_bad and how == "dies when rebuilt" and self.context.restarts:
            os._exit(1)
        self.is_bad &= how == "gives nonsense"

    def step(self, action):
        return None if self.is_bad else super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["gives nonsense", "dies when rebuilt"])
async def test_evaluations_go_on_when_the_env_that_made_way_is_broken(tmp_path, how):
    own = {"env": LastIsBad, "env_config.how": how, "eval.every_steps": 20, "learn.gaps": True}
    async with asyncrl.open_run(**CHECKED | own, workers=1, dir=tmp_path) as run:
        await until_evaluated(run, 3)
