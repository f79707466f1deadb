import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.config.sources import read_config
from asyncrl.data import AgentSpec, Batch, Rows
from asyncrl.storage import checkpoints
from asyncrl.wire import decode, encode
from tests.runs import in_turn, read_lines
from tests.simulators import Everything, Guess

pytestmark = pytest.mark.anyio

QUICK = {"envs": 4, "learn": {"unroll": 16, "epochs": 2, "minibatch": 32}, "seed": 3}
T, B = 6, 5


def weights_of(result):
    return encode(dict(sorted(checkpoints.load(result.checkpoint).snapshot.weights.items())))


@pytest.mark.slow
@in_turn(
    ("config", "settings"),
    [
        ({}, {"learn.max_lag": 0, "workers": 0}),
        ({"offset": 1.7e9}, {"device": "auto", "model.shared": True}),
        ({"continuous": True}, {"model.distributions": {"Box": "squashed_gaussian"}}),
    ],
)
async def test_ppo_learns(tmp_path, config, settings):
    result = await asyncrl.train(
        env=Guess,
        env_config=config,
        dir=tmp_path,
        seed=0,
        window=200,
        learn={"unroll": 32},
        stop={"return": 0.95, "steps": 20_000},
        **settings,
    )
    assert result.reason == "return"
    assert (await asyncrl.evaluate(result.checkpoint, episodes=50)).mean_return == 1


@pytest.mark.slow
async def test_every_space_trains_and_masks_hold_in_training_and_evaluation(tmp_path):
    strict = {"faults.restart": False, "stop": {"iterations": 5}}
    result = await asyncrl.train(env=Everything, dir=tmp_path, **QUICK, **strict)
    assert result.metrics["updates"] == 5 * 4
    for explore in (False, True):
        assert (await asyncrl.evaluate(tmp_path, explore=explore)).returns == [5] * 10
    env, policy = Everything(), asyncrl.load_policy(tmp_path)
    env.step(policy.predict(env.reset()[0])[0])


@pytest.mark.slow
@in_turn("max_lag", [0, 1])
async def test_one_seed_gives_one_result_for_any_number_of_workers(tmp_path, max_lag):
    def noisy():
        import random

        import gymnasium

        def noise(reward):
            return reward + random.random() + np.random.random() + env.action_space.sample()

        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformReward(env, noise)

    async def train(name, **settings):
        same = QUICK | {"env": noisy, "deterministic": True, "learn.max_lag": max_lag}
        return weights_of(await asyncrl.train(**same | settings, dir=tmp_path / name, stop=stop))

    stop = {"steps": 500}
    results = {await train(str(workers), workers=workers) for workers in (0, 1, 2)}
    assert len(results) == 1 and await train("other", seed=4, workers=0) not in results


@pytest.mark.slow
async def test_a_subclass_keeps_presets_and_weights_until_it_changes_the_loss(tmp_path):
    class Empty(PPO):
        pass

    class Decayed(PPO):
        class Settings(PPO.Settings):
            decay: float = 0.0

        def loss(self, rows):
            loss, metrics = super().loss(rows)
            size = self.network.value.weight.square().sum()
            return loss + self.settings.decay * size, metrics | {"size": size, "plain": 1.0}

    async def train(algo, **settings):
        same = {"env": "CartPole-v1", "seed": 1, "deterministic": True, "workers": 0}
        folder, stop = tmp_path / algo.__name__, {"iterations": 2}
        return await asyncrl.train(algo=algo, dir=folder, stop=stop, **same, **settings)

    torch.set_num_threads(2)
    with pytest.raises(asyncrl.UsageError, match="Did you mean 'return'"):
        await asyncrl.train(env=Guess, algo=Empty, dir=tmp_path / "typo", stop={"retrun": 1})
    plain, empty = await train(PPO), await train(Empty)
    assert torch.get_num_threads() == 2 and not (tmp_path / "typo").exists()
    decayed = await train(Decayed, learn={"decay": 0.5})
    assert weights_of(plain) == weights_of(empty) != weights_of(decayed)
    stored = read_config(decayed.dir / "config.yaml").values["learn"]
    assert stored.items() >= {**PPO.presets["CartPole"]["learn"], "decay": 0.5}.items()
    assert read_lines(decayed.dir / "metrics.jsonl")[-1]["size"] > 0
    assert len((await asyncrl.evaluate(decayed.dir, episodes=2)).returns) == 2


def make_spec(model=None, **learn):
    action = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 5, (2,))])
    model = ModelSettings(**model or {}).model_dump()
    return AgentSpec(spaces.Box(-9, 9, (3,)), action, model, {"epochs": 2, **learn}, seed=0)


def make_batch(spec, weights, seed=0):
    """Act on random observations. Episodes end, at a time limit, on rows 2 and 5."""
    rng, policy = np.random.default_rng(seed), PPO.policy(spec)
    observation = rng.normal(5, 3, (T + 1, B, 3)).astype(np.float32)
    is_first, is_last, is_terminal = np.zeros((3, T + 1, B), bool)
    is_last[[2, 5]] = is_first[[3, 6]] = True
    policy.set_weights(weights)
    flat = observation[:-1].reshape(T * B, 3)
    extras = policy.act(Rows(np.arange(T * B), flat, *[None] * 4), (), True).extras
    extras = {name: x.reshape(T, B, *x.shape[1:]) for name, x in extras.items()}
    columns = observation, rng.normal(size=(T + 1, B)), is_first, is_last, is_terminal
    return Batch(np.arange(B), (), *columns, (), extras, np.zeros((T, B)), ~is_first[1:], 0)


def learned(agent, batch):
    list(agent.learn(batch))
    return encode(agent.save())


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"activation": "relu", "shared": True},
        {"activation": "elu", "temperature": 2.0},
        {"hidden": []},
    ],
)
def test_the_numpy_policy_is_the_torch_network(model):
    spec = make_spec(model, lr=0.01)
    agent = PPO(spec)
    learned(agent, make_batch(spec, agent.weights()))
    batch = make_batch(spec, agent.weights(), seed=1)
    agent.inputs.moments.update = lambda values: None
    expected = batch.extras["log_prob"].ravel()
    np.testing.assert_allclose(agent.prepare(batch).log_prob[:-B], expected, atol=1e-4)


def test_minibatches_hold_every_valid_row_and_come_in_few_sizes():
    agent, rng, sizes = PPO(make_spec()), np.random.default_rng(0), set()
    for share in [0.07, 0.3, *rng.uniform(0.9, 1, 100)]:
        valid = rng.random((32, 64)) < share
        minibatches = agent.split(valid, 512, shuffle=True)
        used = np.concatenate(minibatches)
        assert set(used) == set(np.flatnonzero(valid)) and len(used) < 1.04 * valid.sum()
        assert len(minibatches) == 4 and all(len(set(x)) == len(x) for x in minibatches)
        sizes |= set(map(len, minibatches))
    assert len(sizes) <= 10


def test_max_kl_holds_the_policy_back_and_not_the_critic():
    def moves(**learn):
        spec = make_spec(lr=0.01, epochs=1, minibatch=999, freeze_statistics=True, **learn)
        agent = PPO(spec)
        before = agent.save()["network"]
        after = decode(learned(agent, make_batch(spec, agent.weights())))["network"]
        return [abs(after[name] - before[name]).max() for name in ("action.bias", "value.bias")]

    (policy, critic), (free_policy, free_critic) = moves(max_kl=0.01), moves()
    assert policy == pytest.approx(free_policy / 1000, rel=0.01) and critic == free_critic > 0


def test_max_kl_is_what_a_batch_comes_to_and_frozen_statistics_stay():
    spec = make_spec(lr=0.01, max_kl=1e-3, freeze_statistics=True)
    agent, divergences, counts = PPO(spec), [], set()
    for seed in range(20):
        *_, last = agent.learn(make_batch(spec, agent.weights(), seed=seed))
        divergences.append(float(last["kl"]))
        counts.add(agent.inputs.moments.count)
    assert 1e-4 < np.median(divergences[-8:]) < 3e-3 and len(counts) == 1
    loaded = PPO(spec)
    loaded.load(decode(encode(agent.save())))
    assert loaded.save()["step_share"] == agent.save()["step_share"] > 1e-3


def test_nothing_is_learned_from_across_a_reset():
    spec = make_spec()
    batch = make_batch(spec, PPO(spec).weights())
    reward, extras = batch.reward.copy(), {k: x.copy() for k, x in batch.extras.items()}
    reward[3], extras["sample"][2], extras["log_prob"][2] = 1e6, 1, -40
    spoiled = dataclasses.replace(batch, reward=reward, extras=extras)
    assert learned(PPO(spec), batch) == learned(PPO(spec), spoiled)


def test_a_loaded_learner_goes_on_exactly_as_the_saved_one_would():
    spec = make_spec(minibatch=8)
    first, second = PPO(spec), PPO(dataclasses.replace(spec, seed=9))
    batch = make_batch(spec, first.weights())
    second.load(decode(learned(first, batch)))
    assert learned(first, batch) == learned(second, batch)


def test_schedules_follow_the_env_steps():
    spec = make_spec(lr=[[0, 1e-3], [1000, 0]])
    batch = dataclasses.replace(make_batch(spec, PPO(spec).weights()), env_steps=750)
    assert next(PPO(spec).learn(batch))["lr"] == pytest.approx(2.5e-4)


def test_clipping_stops_the_push_and_the_entropy_bonus_does_not():
    def pushes(entropy):
        spec = make_spec(entropy=entropy, value_weight=0)
        agent = PPO(spec)
        batch = make_batch(spec, agent.weights())
        rows = agent.prepare(batch)[np.flatnonzero(batch.valid)]
        beyond = dataclasses.replace(rows, log_prob=rows.log_prob - rows.advantage.sign())
        return torch.autograd.grad(agent.loss(beyond)[0], agent.network.log_std)[0].tolist()

    assert pushes(0) == [0, 0] and pushes(0.1) == pytest.approx([-0.1, -0.1])
