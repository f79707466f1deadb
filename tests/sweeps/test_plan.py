"""A sweep's settings, its search space, and how values are drawn and trials pruned."""

from pathlib import Path
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import TimeLimit, UsageError
from asyncrl.algorithms import BUILT_IN
from asyncrl.config.layers import Layer
from asyncrl.config.sources import read_config
from asyncrl.sweeps.plan import make_plan
from asyncrl.sweeps.record import Trial
from asyncrl.sweeps.sampler import draw, is_behind
from asyncrl.sweeps.seeds import read_seeds
from asyncrl.sweeps.space import Choices, Range
from asyncrl.sweeps.sweep import Finalist, _write_best

pytestmark = pytest.mark.anyio
BASE = {"env": "CartPole-v1", "stop": {"steps": 1000}}


async def plan(**settings):
    return await make_plan([Layer("the test", BASE | settings)], Path("unused"))


async def test_a_range_is_of_whole_numbers_only_where_the_setting_is():
    search = {
        "learn": {"gae_lambda": {"low": 0, "high": 1}, "epochs": {"low": 2.0, "high": 1e1}},
        "model.hidden": [[8], [8, 8]],
        "env_config.size": {"low": 1, "high": 9},
        "env_config.noise": {"low": 0.0, "high": 1},
    }
    space = (await plan(search=search, env_config={"noise": 0})).space
    whole = {name for name, own in space.items() if getattr(own, "is_whole", False)}
    assert whole == {"learn.epochs", "env_config.size"}
    assert space["model.hidden"] == Choices([[8], [8, 8]])


@pytest.mark.parametrize("algo", sorted(BUILT_IN.keys() - {"bc", "iql"}))
async def test_each_algorithm_has_a_space_that_spares_what_the_user_has_fixed(algo):
    env = "Pendulum-v1" if algo in ("ddpg", "td3", "sac", "xqc") else "CartPole-v1"
    usual = (await plan(env=env, algo=algo)).space
    fixed = (await plan(env=env, algo=algo, learn={"lr": 0.01})).space
    assert len(usual) > 1 and usual.keys() - fixed.keys() == {"learn.lr"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("search:\n  learn.lrr: [1, 2]", "Did you mean 'learn.lr'"),
        ("search:\n  learn.lr: 0.1", "a list of choices, or a range"),
        ("search:\n  learn.lr: []", "a list of choices, or a range"),
        ("search:\n  learn.lr: {low: 1, high: 0}", "line 2.*less than high"),
        ("search:\n  learn.lr: {low: 0, high: 1, log: true}", "over 0"),
        ("search:\n  learn.lr: {low: 0.1}", "high' is required"),
        ("search:\n  learn.lr: {min: 0.1, max: 1}", "low:"),
        ("search:\n  learn.gamma: {low: 0.5, high: 2}", "learn.gamma.* can't be 2"),
        ("search:\n  stop.steps: [1, 2]", "can't be searched"),
        ("search: [learn.lr]", "search should give"),
        ("sweep: {trails: 3}", "Did you mean 'sweep.trials'"),
        ("stop: {steps: null, seconds: 5}", "needs a budget"),
        ("listen: 7400", "for one run at a time"),
    ],
)
async def test_a_mistake_is_refused_before_anything_runs(tmp_path, text, message):
    (tmp_path / "sweep.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        await make_plan([Layer("", BASE), read_config(tmp_path / "sweep.yaml")], tmp_path / "out")
    assert not (tmp_path / "out").exists()


async def test_the_best_file_has_every_value_that_can_be_written(tmp_path):
    settings = {"env_config": {"map": object(), "size": 1}, "wrappers": [TimeLimit], "trust": True}
    own = await plan(**settings, dir=tmp_path, search={"env_config.size": [1, 2]})
    file = _write_best(own, Finalist("trial-1", {"env_config.size": 2}, [0], 0, 0))
    values = read_config(file).values
    assert values["env_config"] == {"size": 2} and values["wrappers"] == ["asyncrl:TimeLimit"]
    assert "Give 'env_config.map' again" in file.read_text() and "trust" not in values


async def test_a_reward_for_crashing_is_part_of_what_a_sweep_is():
    plans = [await plan(faults=x) for x in ({}, {"budget": 3}, {"crash_reward": -1})]
    assert plans[0].identity() == plans[1].identity() != plans[2].identity()


@given(st.floats(1e-9, 1e9), st.floats(1.001, 1e3), st.floats(0, 1), st.booleans())
def test_a_rounded_draw_stays_within_its_range_and_near_the_draw(low, factor, where, log):
    own = Range(low, low * factor, log)
    drawn = own.low + where * (own.high - own.low)
    assert own.low <= own.value(drawn) <= own.high
    assert abs(own.value(drawn) - drawn) <= 0.006 * (drawn if log else own.high - own.low)


@pytest.mark.parametrize("sign", [1, -1])
def test_draws_close_in_on_the_best_and_keep_away_from_what_fails(sign):
    space, trials = {"x": Range(0, 1), "kind": Choices(["works", "fails"])}, []
    for number in range(40):
        draws = draw(space, trials, sign=sign, seed=number)
        state = "failed" if draws["kind"] else "complete"
        curves = [[-sign * abs(draws["x"] - 0.7)]]
        trials.append(Trial(number=number, draws=draws, state=state, curves=curves))
    late = trials[20:]
    assert median(abs(trial.draws["x"] - 0.7) for trial in late) < 0.15  # At random, 0.25.
    assert sum(trial.state == "failed" for trial in late) <= 5


def test_a_trial_is_judged_late_in_a_run_against_enough_others_at_the_same_point():
    def behind(curves, rivals=4, sign=1):
        others = [Trial(number=n, draws={}, curves=[[1, 2, 3, 4]] * 2) for n in range(rivals)]
        trial = Trial(number=9, draws={}, curves=curves)
        return is_behind(trial, [*others, trial], milestones=4, sign=sign)

    assert behind([[9, 9, 2.9]]) and not behind([[0, 0, 3]]) and not behind([[9, 9, 2]], sign=-1)
    assert not behind([[0, 0]]) and not behind([[0, 0, 0]], rivals=3)
    assert not behind([[1, 2, 5, 5], [0, 0, 2]]) and behind([[1, 2, 3, 5], [9, 9, 2]])


def test_seeds_are_read_as_ranges_and_lists():
    assert read_seeds("0-2, 7,2") == [0, 1, 2, 7]
    for text in ("", "3-1", "-1", "a", "0-99999999999999999"):
        with pytest.raises(UsageError, match="--seeds"):
            read_seeds(text)
