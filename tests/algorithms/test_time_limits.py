"""The discount suits a short time limit, unless it was chosen."""

import gymnasium
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.appo import APPO
from asyncrl.algorithms.impala import IMPALA
from asyncrl.algorithms.ppo import PPO
from asyncrl.config.layers import Layer
from asyncrl.config.sources import read_config, write_config
from asyncrl.sweeps.runner import resolve_shared

pytestmark = pytest.mark.anyio
LEARN = {"warmup": 200, "target_every": 5, "n_step": 3, "lr": 0.02, "normalize_rewards": False}
QUICK = {"algo": "dqn", "envs": 1, "workers": 0, "seed": 0, "model.hidden": [8]}


class Steady(gymnasium.Env):
    """Pays 1 at each step, so that its value is 1 / (1 - gamma)."""

    observation_space = action_space = spaces.Discrete(1)

    def __init__(self, limit):
        self.limit = limit

    def reset(self, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, 1.0, False, self.time == self.limit, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "settings", "value"),
    [
        (25, {}, 25),
        (25, {"model.memory": "gru", "model.memory_size": 2, "learn.context": 1}, 25),
        (5, {}, 20),
        (100, {}, 100),
        (25, {"learn.gamma": 0.98}, 50),
    ],
)
async def test_values_look_as_far_ahead_as_the_time_limit(tmp_path, limit, settings, value):
    env = {"env": Steady, "env_config": {"limit": limit}}
    result = await asyncrl.train(
        **env, **QUICK, learn=LEARN, **settings, dir=tmp_path, stop={"updates": 1200}
    )
    assert result.metrics["value"] == pytest.approx(value, rel=0.08)


def noting_gamma(algorithm):
    class Noting(algorithm):
        metrics = None

        def learn(self, batch):
            for metrics in super().learn(batch):
                yield {**metrics, "gamma": self.fitted_gamma}

    return Noting


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("algorithm", "limit", "learn", "gamma"),
    [
        (PPO, 25, {}, 0.96),
        (APPO, 5, {}, 0.95),
        (IMPALA, 25, {}, 0.96),
        (PPO, 100, {}, 0.99),
        (PPO, 25, {"gamma": 0.98}, 0.98),
    ],
)
async def test_so_does_the_on_policy_discount(tmp_path, algorithm, limit, learn, gamma):
    settings = QUICK | {"algo": noting_gamma(algorithm), "env_config": {"limit": limit}}
    result = await asyncrl.train(
        env=Steady, **settings, learn=learn | {"unroll": 128}, dir=tmp_path, stop={"iterations": 30}
    )
    assert result.metrics["gamma"] == pytest.approx(gamma, abs=0.002)


async def test_it_is_kept_on_resuming_but_not_begun_in_a_run_that_has_its_gamma(tmp_path):
    async def is_fitted(**settings):
        nonlocal updates
        updates += 200
        await asyncrl.train(**settings, dir=tmp_path, stop={"updates": updates})
        return read_config(tmp_path / "config.yaml").values["learn"]["fit_gamma"]

    updates = -199
    assert await is_fitted(env=Steady, env_config={"limit": 9}, **QUICK, learn=LEARN)
    assert await is_fitted(env=Steady)
    assert not await is_fitted(env=Steady, learn={"gamma": 0.995})
    stored = dict(read_config(tmp_path / "config.yaml").values)
    del stored["learn"]["fit_gamma"]  # As an earlier release would have written it.
    (tmp_path / "config.yaml").write_bytes(write_config(stored))
    assert not await is_fitted(env=Steady)


async def test_a_gamma_that_is_given_is_exact_unless_fitting_is_asked_for_too():
    game = Layer("", {"env": "tests.games:Bidding", "algo": "dqn"})
    both = [Layer("", {"learn.fit_gamma": True}), Layer("", {"learn.gamma": 0.999})]
    assert (await resolve_shared([game, *both])).learn.fit_gamma
    spec = await resolve_shared([game, Layer("", {"policies.a.learn.gamma": 0.999})])
    assert spec.learn.fit_gamma and spec.settings.policies["a"].learn["fit_gamma"] is False
