"""Every algorithm maximises the expected reward as it is given, in whatever units."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.algorithms import BUILT_IN
from asyncrl.data import Decision
from asyncrl.nets.moments import ReturnScaler, RewardScaler
from tests import cues

pytestmark = pytest.mark.anyio

OFF_POLICY = {"model.hidden": [64, 64], "learn": {"warmup": 200, "batch": 64, "train_ratio": 32}}
BUDGETS = {
    "ppo": {"stop.steps": 8000},
    "appo": {"stop.steps": 16_000},
    "impala": {"stop.steps": 24_000, "envs": 8},
    "a3c": {"stop.steps": 24_000, "envs": 8},
    "es": {"stop.steps": 6000},
    "ars": {"stop.steps": 12_000},
    "dqn": {"stop.steps": 2500, **OFF_POLICY},
    **{name: {"stop.steps": 5000, **OFF_POLICY} for name in ("ddpg", "td3")},
    "sac": {"stop.steps": 7000, **OFF_POLICY, "learn.lr": 3e-3},
    "xqc": {"stop.steps": 5000, **OFF_POLICY},
    # With the usual expectile and beta, even a perfect fit to random play would miss by 0.1.
    "iql": {
        "stop.updates": 3000,
        "model.hidden": [32],
        "learn": {"lr": 3e-3, "tau": 0.05, "expectile": 0.9, "beta": 8},
    },
    "bc": {"stop.updates": 300},
}
UNITS = {
    "tiny": {"reward": 1e-4, "seen": 1e-7, "high": 1e-5},
    "huge": {"reward": 1e6, "seen": 1e6, "high": 1e6},
    "far from zero": {"reward": 5, "cost": 95, "balance": 5e4, "high": 1e9},
}
QUIET = {"workers": 0, "learner.threads": 1, "seed": 0, "faults.restart": False}


class Expert:
    def __init__(self, high):
        self.high = high

    def act(self, rows, state, explore):
        return Decision(self.high * (rows.observation[:, :1] > 0))


async def random_play(env, folder):
    sample = env["env"](**env["env_config"])
    policy = asyncrl.RandomPolicy(sample.observation_space, sample.action_space, seed=0)
    recording = {"episodes": 300, "workers": 0, "seed": 0, "record.dir": folder}
    async with asyncrl.open_evaluator(policy, **env, **recording) as evaluator:
        await evaluator.evaluate()
    return {"replay.demonstrations": folder}


def test_every_algorithm_has_a_budget():
    assert BUDGETS.keys() == BUILT_IN.keys()


@pytest.mark.slow
@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("algo", BUDGETS)
async def test_it_learns_in_any_units(tmp_path, algo, units):
    config = UNITS[units] | {"continuous": algo != "dqn"}
    env, settings = {"env": cues.InUnits, "env_config": config}, BUDGETS[algo]
    if algo == "bc":
        recording = {"episodes": 40, "workers": 0, "seed": 0, "record.dir": tmp_path / "episodes"}
        async with asyncrl.open_evaluator(Expert(config["high"]), **env, **recording) as evaluator:
            await evaluator.evaluate()
        settings = settings | {"learn.dataset": tmp_path / "episodes"}
    if algo == "iql":
        settings = settings | await random_play(env, tmp_path / "episodes")
    result = await asyncrl.train(**env, algo=algo, dir=tmp_path / "run", **QUIET, **settings)
    policy, played = asyncrl.load_policy(result.checkpoint), cues.InUnits(**config)
    misses = [played.miss(policy.predict(played.reset(seed=n)[0])[0]) for n in range(40)]
    assert np.mean(misses) < 0.15  # Chance is 0.5.


@pytest.mark.slow
@pytest.mark.parametrize("algo", [name for name in BUDGETS if name not in ("bc", "iql")])
async def test_it_takes_a_gamble_that_is_worth_more(tmp_path, algo):
    config = {"continuous": algo in ("ddpg", "td3", "sac", "xqc")}
    settings = {"env": cues.Gamble, "env_config": config, **QUIET, **BUDGETS[algo]}
    await asyncrl.train(**settings, algo=algo, dir=tmp_path)
    policy = asyncrl.load_policy(tmp_path)
    assert np.mean([policy.predict([x])[0] for x in np.linspace(0, 1, 20)]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "settings", "best"),
    [
        ("ppo", cues.FinalScore, {"stop.steps": 120_000}, 100),
        ("ppo", cues.Ranged, {"stop.steps": 6000}, 5),
        ("dqn", cues.Ranged, BUDGETS["dqn"], 5),
        (
            "ppo",
            cues.Prices,
            {"stop.steps": 6000, "wrappers": [{"FrameStackObservation": {"stack_size": 2}}]},
            5,
        ),
    ],
)
async def test_an_odd_but_ordinary_env_is_learned(tmp_path, algo, env, settings, best):
    await asyncrl.train(env=env, algo=algo, dir=tmp_path, **QUIET, **settings)
    assert (await asyncrl.evaluate(tmp_path)).mean_return > 0.95 * best


@given(st.integers(0, 1 << 30), st.sampled_from([1e-4, 1e6]), st.sampled_from([0, -100]))
def test_scaled_rewards_have_no_unit_and_keep_their_ratios(seed, unit, offset):
    rng = np.random.default_rng(seed)
    on_policy, off_policy = (ReturnScaler(), ReturnScaler()), (RewardScaler(), RewardScaler())
    for _ in range(3):
        reward = offset + rng.standard_cauchy((8, 2)) * (rng.random((8, 2)) < 0.3)
        stepped = rng.random((8, 2)) < 0.9
        pairs = zip(on_policy, off_policy, (reward, unit * reward), strict=True)
        scaled = [(on(np.arange(2), r, stepped, 0.99), off(r.ravel())) for on, off, r in pairs]
        for plain, in_units in zip(*scaled, strict=True):
            np.testing.assert_allclose(plain, in_units, rtol=1e-6)
            factors = plain.ravel()[reward.ravel() != 0] / reward[reward != 0]
            np.testing.assert_allclose(factors, factors[:1].repeat(len(factors)), rtol=1e-6)


def test_one_explosion_does_not_set_the_scale_of_rewards_but_a_second_does():
    scaler, rng, stepped = ReturnScaler(), np.random.default_rng(0), np.ones((100, 4), bool)

    def scale_after(peak):
        reward = rng.random((100, 4))
        reward[50, 0] = peak
        scaler(np.arange(4), reward, stepped, 0.0)
        return scaler.scale

    usual = scale_after(1)
    assert scale_after(-1e9) < 10 * usual and scale_after(-1e9) > 1e6 * usual
