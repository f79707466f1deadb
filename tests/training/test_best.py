"""Stopping at an episode's end, the evaluator, the best checkpoint, and videos."""

import re

import anyio
import av
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import asyncrl
from asyncrl.config.schema import EvalSettings
from asyncrl.data import Decision
from asyncrl.roles.worker_reports import WorkerReports
from asyncrl.storage import checkpoints
from asyncrl.training.best import BestCheckpoint
from tests.runs import call, in_turn, on_asyncio, on_trio, read_lines
from tests.shops import Clerk, Shop, SlowShop, UnevenShop
from tests.sweeps.test_sweep import RUN
from tests.waiting import until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("env", [Shop, SlowShop])
async def test_a_rollout_goes_on_past_an_episodes_end_unless_told_to_stop(env):
    policy = asyncrl.RandomPolicy(Shop.observation_space, Shop().action_space, seed=0)
    settings = {"env": env, "wrappers": [{"TimeLimit": {"max_episode_steps": 5}}], "workers": 0}
    async with asyncrl.open_sampler(**settings, envs=1, policy=policy) as sampler:
        assert list(map(len, await sampler.sample(steps=10))) == [5, 5]
        assert list(map(len, await sampler.sample(steps=10, stop_at_end=True))) == [5]
        assert list(map(len, await sampler.sample(steps=3, stop_at_end=True))) == [3]
        assert list(map(len, await sampler.sample(steps=10, stop_at_end=True))) == [2]


@in_turn("workers", [0, 2])
async def test_an_evaluator_tells_its_hook_each_time(workers):
    updates, settings = [], {"env": Shop, "env_config": {"length": 4}, "workers": workers}
    async with asyncrl.open_evaluator(
        Clerk(), episodes=3, on_scores=updates.append, **settings
    ) as evaluator:
        assert [await evaluator.evaluate(), await evaluator.evaluate()] == updates
    assert [scores.returns for scores in updates] == [[10] * 3] * 2 and evaluator.episodes == 6


async def test_no_unfinished_episode_is_carried_over():
    settings = {"env": UnevenShop, "envs": 2, "workers": 0, "statistics": {"sale": "count"}}
    async with asyncrl.open_evaluator(Clerk(), episodes=1, **settings) as evaluator:
        for calls in (1, 2, 3):
            scores = await evaluator.evaluate()
            assert (scores.lengths, scores.statistics["stats/sale"], evaluator.episodes) == (
                [2],
                2,
                calls,
            )


@pytest.mark.parametrize("workers", [0, 1])
async def test_a_workers_last_stats_are_heard_however_late_their_reader_is(monkeypatch, workers):
    attend = WorkerReports.attend

    async def attend_late(self, link):
        await anyio.sleep(0.2)
        await attend(self, link)

    monkeypatch.setattr(WorkerReports, "attend", attend_late)
    settings = {"env": Shop, "env_config": {"length": 3}, "statistics": {"sale": "count"}}
    async with asyncrl.open_evaluator(
        Clerk(), episodes=2, workers=workers, **settings
    ) as evaluator:
        assert (await evaluator.evaluate()).statistics == {"stats/sale": 6, "base_steps": 6}


class Tipster(Shop):
    """Pays the action, times `odds`, and says what its seed was."""

    def __init__(self, odds=1):
        super().__init__(length=1, actions=Discrete(10))
        self.odds = odds

    def step(self, action):
        context = asyncrl.env_context()
        asyncrl.emit(self, "seed", context.seed)
        asyncrl.emit(self, "index", context.index)
        observation, _, *rest = super().step(action)
        return observation, float(self.odds * action), *rest


class Peaking(Clerk):
    """Its action is 3 at first, 9 after any lesson, and 5 once the test says so."""

    is_past_it = False

    def act(self, rows, state, explore):
        return Decision(np.full(len(rows.streams), self.action))

    def set_weights(self, weights):
        self.action = weights["action"]

    def weights(self):
        return {"action": np.array(5 if self.is_past_it else 9 if self.lessons else 3)}


@pytest.mark.slow
@in_turn(["workers", "goal", "action"], [(1, "max", 9), (0, "min", 3)])
async def test_training_keeps_the_best_checkpoint(tmp_path, monkeypatch, workers, goal, action):
    own = {"every_steps": 50, "episodes": 2, "env_config": {"odds": 10}, "goal": goal, "seed": 7}
    settings = {"env": Tipster, "algo": Peaking, "envs": 2, "workers": workers, "eval": own}
    settings |= {"dir": tmp_path, "every.log": 0.01, "statistics": {"seed": "sum", "index": "min"}}
    settings["eval_envs"] = 2
    seeds = set()
    async with asyncrl.open_run(**settings) as run:
        async for row in run:
            seeds.add(row.get("eval/stats/seed"))
            if row.get("eval/episode_return") == 90:
                monkeypatch.setattr(Peaking, "is_past_it", True)
            if row.get("eval/episode_return") == 50:
                break
    assert len(seeds - {None}) == 1 and row["eval/stats/index"] == 2
    again = await asyncrl.train(
        **settings, stop={"iterations": run.result.metrics["iterations"] + 1}
    )
    assert [run.result.best] == [again.best] == checkpoints.numbered(tmp_path / "best")
    assert checkpoints.metrics_of(again.best)["eval/episode_return"] == 10 * action
    assert checkpoints.find(tmp_path / "best").snapshot.weights["action"] == action


@in_turn("backlog", [0, 5])
async def test_evaluations_that_training_outruns_are_merged_unless_they_may_wait(tmp_path, backlog):
    own = {"every_steps": 100, "episodes": 1, "backlog": backlog, "env_config": {"pause": 0.7}}
    result = await asyncrl.train(
        **RUN | {"stop": {"steps": 400}, "workers": 1},
        env_config={"pause": 0.001},
        eval=own,
        eval_envs=1,
        dir=tmp_path,
    )
    scored = {row.get("eval/env_steps") for row in read_lines(tmp_path / "metrics.jsonl")} - {None}
    assert result.metrics["eval/env_steps"] == max(scored) > 350
    assert ({round(steps / 100) for steps in scored} >= {0, 1, 2, 3, 4}) == bool(backlog)


@on_asyncio
async def test_any_metric_can_choose_and_the_last_weights_are_evaluated(tmp_path):
    own = {"every_steps": 1 << 30, "episodes": 1, "metric": "lessons"}
    settings = {"env": Shop, "env_config": {"length": 3}, "algo": Clerk, "workers": 0, "eval": own}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 3})
    assert checkpoints.find(result.best).snapshot.weights["lessons"] == 3
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["eval/episode_return"] == 6
    async with asyncrl.open_evaluator(result.best, episodes=2) as evaluator:
        for weights in (result.best, {"other": np.zeros(1)}):
            with pytest.raises(asyncrl.UsageError, match="not the policy's weights"):
                await evaluator.evaluate(weights)
        assert (await evaluator.evaluate()).returns == [6, 6]
    with pytest.raises(asyncrl.UsageError, match=r"eval\.seed is for training"):
        await asyncrl.evaluate(result.best, eval={"seed": 5})


@on_trio
async def test_the_newer_win_a_tie_and_other_eval_settings_start_a_new_best(tmp_path):
    settings = {"env": Shop, "algo": Clerk, "workers": 0, "dir": tmp_path}
    for length, lessons in ((4, 2), (2, 4)):
        own = {"every_steps": 1 << 30, "episodes": 1, "env_config": {"length": length}}
        best = (await asyncrl.train(**settings, eval=own, stop={"iterations": lessons})).best
        assert checkpoints.find(best).snapshot.weights["lessons"] >= lessons
        assert checkpoints.metrics_of(best)["eval/episode_length"] == length


@in_turn(
    ("own", "said"),
    [
        ({"max_steps": 20, "env_config": {"length": 1 << 30}}, "over 20 steps"),
        ({"metric": "eval/stats/sale"}, "It gave .*eval/stats/sale/1"),
    ],
)
async def test_an_evaluation_that_gives_no_score_says_why(tmp_path, own, said):
    settings = {"env": Shop, "env_config": {"length": 3}, "algo": Clerk, "workers": 0}
    settings |= {"eval": own | {"every_steps": 1 << 30}, "statistics": {"sale": {"by": "shelf"}}}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 2})
    assert (result.reason, result.best) == ("iterations", None)
    assert re.search(said, read_lines(tmp_path / "faults.jsonl")[-1]["what"])


@on_trio
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"eval.metric": "eval/episode_retrun"}, "Did you mean 'eval/episode_return'"),
        ({"eval.metric": "lesson"}, "Did you mean 'lessons'"),
        ({"eval.env_config.lenght": 3}, "Did you mean 'length'"),
        ({"deterministic": True}, "eval_envs=2"),
        ({"eval.every_steps": None, "eval.episodes": 2}, "nothing without eval.every_steps"),
    ],
)
async def test_bad_settings_of_the_best_checkpoint_are_refused(tmp_path, settings, complaint):
    usual = {"env": Shop, "env_config": {"length": 3}, "algo": Clerk, "workers": 0}
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(**usual | {"eval.every_steps": 10} | settings, dir=tmp_path)


@in_turn("kind", ["mp4", "webm", "gif"])
async def test_evaluate_writes_a_video(tmp_path, kind):
    settings = {"env": Shop, "env_config": {"length": 4}, "algo": Clerk, "workers": 0}
    await asyncrl.train(**settings, dir=tmp_path / "run", stop={"iterations": 1})
    if kind == "mp4":
        call(
            "evaluate",
            tmp_path / "run",
            "--episodes=2",
            "--set=workers=1",
            "--video",
            tmp_path / "a.mp4",
        )
    else:
        await asyncrl.evaluate(tmp_path / "run", episodes=2, video=tmp_path / f"a.{kind}")
    with av.open(tmp_path / f"a.{kind}") as video:
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
    assert shades == pytest.approx([0, 20, 40, 60, 80] * 2, abs=9)
    good = (tmp_path / f"a.{kind}").read_bytes()
    with pytest.raises(asyncrl.RunFailed):
        broken = {"env_config.breaks_at": 3, "faults.restart": False}
        await asyncrl.evaluate(tmp_path / "run", video=tmp_path / f"a.{kind}", **broken)
    assert (tmp_path / f"a.{kind}").read_bytes() == good
    with pytest.raises(asyncrl.UsageError, match="not an RGB array"):
        await asyncrl.evaluate(
            tmp_path / "run", video=tmp_path / "b.mp4", env_config={"render_mode": None}
        )
    assert {path.name for path in tmp_path.iterdir()} == {"run", f"a.{kind}"}


class Gambler(Tipster):
    """In evaluation, the best paid action crashes every env but the first."""

    def step(self, action):
        context = asyncrl.env_context()
        assert not (context.evaluation and action == 9 and context.index > 4)
        return super().step(action)


async def test_surviving_episodes_cannot_win_and_rows_say_which_weights_were_scored(tmp_path):
    own = {"eval": {"every_steps": 50, "episodes": 4}, "envs": 4, "workers": 0, "every.log": 0.01}
    own["eval_envs"] = 4
    async with asyncrl.open_run(env=Gambler, algo=Peaking, dir=tmp_path, **own) as run:
        async for row in run:
            if row.get("eval/crashed_episodes"):
                break
    assert row["eval/crashed_episodes"] == 3 and 0 < row["eval/env_steps"] <= row["env_steps"]
    assert asyncrl.load_policy(run.result.best).weights["action"] == 3


async def test_a_score_that_crashes_lowered_is_the_same_after_a_resume(tmp_path):
    settings = {"env": Tipster, "algo": Peaking, "envs": 2, "workers": 0, "dir": tmp_path}
    checkpoint = checkpoints.load((await asyncrl.train(**settings, stop={"steps": 1})).checkpoint)

    async def consider(best, returns, crashed=0):
        scores = asyncrl.Scores(returns=returns, lengths=[1] * len(returns), crashed=crashed)
        await best.consider(checkpoint, {"eval/episode_return": scores.mean_return}, scores)
        return checkpoints.metrics_of(best.path())["eval/episode_return"]

    first = BestCheckpoint(tmp_path, EvalSettings(), checkpoint.settings)
    await consider(first, [0, 0])
    assert await consider(first, [10, 10], crashed=1) == 10  # It competes with 5.
    resumed = BestCheckpoint(tmp_path, EvalSettings(), checkpoint.settings)
    assert await consider(resumed, [4, 4]) == 10
    assert await consider(resumed, [6, 6]) == 6


async def test_the_worst_return_that_stands_for_a_crash_outlasts_a_resume(tmp_path, monkeypatch):
    own = {"eval": {"every_steps": 50, "episodes": 1}, "envs": 2, "workers": 0, "every.log": 0.01}
    own |= {"env": Tipster, "algo": Peaking, "dir": tmp_path}
    for is_past_it, expected in ((True, 5), (False, 9)):
        monkeypatch.setattr(Peaking, "is_past_it", is_past_it)
        async with asyncrl.open_run(**own) as run:
            async for row in run:
                if row.get("eval/episode_return") == expected:
                    break
        assert checkpoints.load(run.result.checkpoint).metrics["worst_eval_return"] == 5


async def test_evaluations_follow_a_curriculum_and_an_easy_best_score_does_not_stand(
    tmp_path, monkeypatch
):
    own = {"eval": {"every_steps": 50, "episodes": 1}, "envs": 2, "workers": 0, "every.log": 0.01}
    async with asyncrl.open_run(env=Tipster, algo=Peaking, dir=tmp_path, **own) as run:
        await until(lambda: run.metrics().get("eval/episode_return") == 9)
        await run.set_attr("odds", -1)
        await until(lambda: run.metrics().get("eval/episode_return") == -9)
        monkeypatch.setattr(Peaking, "is_past_it", True)
        await until(lambda: run.metrics().get("eval/episode_return") == -5)
    assert checkpoints.metrics_of(run.result.best)["eval/episode_return"] == -5
