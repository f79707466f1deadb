"""What scripts and notebooks use: calls that block, policy objects, batches and `reset_options`."""

import asyncio
import signal
import threading

import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.storage import checkpoints
from tests import games, tasks
from tests.runs import read_lines
from tests.waiting import wait_until

QUICK = {"workers": 0, "seed": 0, "envs": 2, "learn.unroll": 8, "stop": {"iterations": 1}}


def test_a_loaded_policy_is_evaluated_as_its_run_is_but_with_its_own_weights(tmp_path):
    env = {"env": "CartPole-v1", "env_config.max_episode_steps": 60}
    result = asyncrl.blocking.train(**env, wrappers=["NormalizeObservation"], **QUICK, dir=tmp_path)
    policy = asyncrl.load_policy(result.dir)
    stored = asyncrl.blocking.evaluate(result.dir, workers=0)
    assert asyncrl.blocking.evaluate(policy, workers=0).returns == stored.returns
    policy.set_weights({name: 0 * array for name, array in policy.weights.items()})
    changed = asyncrl.blocking.evaluate(policy, workers=0).returns
    assert changed != stored.returns and max(changed) < 13  # It always pushes left.
    with pytest.raises(asyncrl.UsageError, match="no env was given"):
        asyncrl.blocking.evaluate(asyncrl.RandomPolicy(None, policy.action_space))


class Paid(tasks.Recall):
    wage = 1

    def step(self, action):
        return [0, 0], self.wage, True, False, {}


@pytest.mark.anyio
async def test_a_loaded_policy_meets_the_attributes_that_training_set(tmp_path):
    async with asyncrl.open_run(env=Paid, **QUICK | {"stop": {}}, dir=tmp_path) as run:
        await run.set_attr("wage", 7)
        await run.save()
    policy = asyncrl.load_policy(tmp_path)
    assert (await asyncrl.evaluate(policy, workers=0)).mean_return == 7
    assert (await asyncrl.evaluate(policy, env=Paid, workers=0)).mean_return == 1


@pytest.mark.parametrize("has_loop", [False, True])
def test_interrupting_a_blocking_call_saves_the_run_even_within_a_notebooks_loop(
    tmp_path, has_loop
):
    def interrupt():
        wait_until(lambda: read_lines(tmp_path / "metrics.jsonl"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def train():
        with pytest.raises(KeyboardInterrupt):
            asyncrl.blocking.train(
                env=tasks.Recall, **QUICK | {"stop": {}, "every.log": 0.1}, dir=tmp_path
            )

    async def cell():
        train()

    threading.Thread(target=interrupt, daemon=True).start()
    if has_loop:
        loop = asyncio.new_event_loop()
        loop.run_until_complete(cell())
        loop.close()
    else:
        train()
    assert checkpoints.numbered(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": tasks.Recall, "model.memory": "lstm", "env_config": {"continuous": True}},
        {"env": tasks.Nested, "env_config": {"masked": True}},
        {"env": tasks.TAXI},
    ],
)
def test_a_batch_is_predicted_as_its_rows_would_be(tmp_path, settings):
    asyncrl.blocking.train(**settings, **QUICK, dir=tmp_path)
    policy, env = asyncrl.load_policy(tmp_path), settings["env"]
    env = gymnasium.make(env) if isinstance(env, str) else env(**settings["env_config"])
    utils, rng = gymnasium.vector.utils, np.random.default_rng(0)
    state, states = None, [None] * 3
    for step in range(4):
        observations, infos = zip(*(env.reset(seed=9 * step + n) for n in range(3)), strict=True)
        masks = [info.get("action_mask") for info in infos]
        is_first = rng.random(3) < 0.4
        space = env.observation_space
        batch = utils.concatenate(space, observations, utils.create_empty_array(space, 3))
        mask = None if masks[0] is None else np.array(masks)
        actions, state = policy.predict(batch, state, mask=mask, is_first=is_first)
        for row, action in enumerate(
            utils.iterate(utils.batch_space(env.action_space, 3), actions)
        ):
            own = None if is_first[row] else states[row]
            expected, states[row] = policy.predict(observations[row], own, mask=masks[row])
            flat = (gymnasium.spaces.flatten(env.action_space, x) for x in (action, expected))
            np.testing.assert_allclose(*flat, atol=1e-6)
            np.testing.assert_allclose(np.array(state)[row : row + 1], states[row], atol=1e-6)
    if "model.memory" in settings:
        with pytest.raises(asyncrl.UsageError, match="not that of 1 observation"):
            policy.predict(observations[0], state)


class Waged(tasks.Recall):
    """Pays the wage in its options, which it needs, and uses up."""

    def reset(self, seed=None, options=None):
        self.wage = options["wages"].pop()
        return super().reset(seed=seed)

    def step(self, action):
        return [0, 0], self.wage, True, False, {}


class WagedGame(games.Bidding):
    def reset(self, seed=None, options=None):
        self.wage = options["wages"].pop()
        return super().reset()

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"a": self.wage, "b": 0}, *rest


@pytest.mark.parametrize("env", [Waged, WagedGame])
def test_reset_options_reach_every_reset_and_are_stored(tmp_path, env):
    settings = {"env": env, "reset_options": {"wages": [3]}}
    result = asyncrl.blocking.train(**settings, **QUICK, faults={"restart": False}, dir=tmp_path)
    assert result.metrics["episode_return"] == 3
    play = {"env": env, "workers": 0, "episodes": 3}
    assert asyncrl.blocking.evaluate(tmp_path, **play).returns == [3] * 3
    assert (
        asyncrl.blocking.evaluate(tmp_path, **play, reset_options={"wages": [5]}).mean_return == 5
    )


def test_check_reports_on_a_class_and_on_a_native_vector_env():
    class Broken(tasks.Recall):
        def step(self, action):
            return [0, np.nan], 0, False, False, {}

    report = asyncrl.blocking.check(Broken)
    assert not report.can_train and "NaN" in repr(report) and report.settings == {}
    report = asyncrl.blocking.check("CartPole-v1", vectorize="vector_entry_point", envs=2)
    assert report.can_train and not report.problems and "Discrete(2)" in report.text
    assert report.settings == {"vectorize": "vector_entry_point"}

    def breaks(num_envs):
        env = gymnasium.make_vec("CartPole-v1", num_envs)
        env.step = lambda actions: 1 / 0
        return env

    report = asyncrl.blocking.check(breaks, vectorize="vector_entry_point")
    assert not report.can_train and "ZeroDivisionError" in report.text


@pytest.mark.slow
def test_check_does_not_take_an_import_for_a_slow_start(tmp_path):
    (tmp_path / "heavy_library.py").write_text("import time; time.sleep(2.1)")
    (tmp_path / "importer.py").write_text(
        "from tests.tasks import Recall\ndef make():\n    import heavy_library\n    return Recall()"
    )
    assert asyncrl.blocking.check(f"{tmp_path}/importer.py:make").settings["vectorize"] == "sync"
