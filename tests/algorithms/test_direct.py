"""Each gradient that is worked out in NumPy is held equal to autograd's."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

from asyncrl.algorithms.direct import ppo as direct_ppo
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.data import AgentSpec, Batch, Rows, Transitions
from asyncrl.data.trees import tree_map
from asyncrl.nets.optimizer import FlatAdam

T, B = 40, 30
DISCRETE, BOX = spaces.Discrete(3, start=2), spaces.Box(-2, 5, (2,))


def make_spec(action, model, learn, threads=1):
    observation = spaces.Dict(x=spaces.Box(-9, 9, (3,)))
    if action is DISCRETE:
        observation["action_mask"] = spaces.MultiBinary(3)
    model = ModelSettings(**{"hidden": [8, 8]} | model).model_dump()
    return AgentSpec(observation, action, model, learn, seed=0, threads=threads)


def observe(rng, *shape):
    mask = rng.random((*shape, 3)) < 0.7
    mask[..., 0] = True
    return {"x": rng.normal(size=(*shape, 3)).astype(np.float32), "action_mask": mask}


def unrolls(spec):
    rng = np.random.default_rng(0)
    observation, policy = observe(rng, T + 1, B), PPO.policy(spec)
    policy.set_weights(PPO(spec).weights())
    flat = tree_map(lambda x: x[:-1].reshape(T * B, 3), observation)
    extras = policy.act(Rows(np.arange(T * B), flat, *[None] * 4), (), True).extras
    extras = tree_map(lambda x: x.reshape(T, B, *x.shape[1:]), extras)
    is_last = rng.random((T + 1, B)) < 0.05
    columns = observation, rng.normal(size=(T + 1, B)), np.roll(is_last, 1, 0), is_last, is_last
    return Batch(np.arange(B), (), *columns, (), extras, np.zeros((T, B)), ~is_last[:-1], 0)


def assert_learn_alike(kind, overridden, spec, batches, monkeypatch):
    """Adam hides a gradient's scale, so the gradients themselves are compared."""

    def same(self, *arguments):
        return getattr(kind, overridden)(self, *arguments)

    def record(self, gradient, *rest):
        seen.append(gradient.numpy().copy())
        return apply(self, gradient, *rest)

    def refuse(*_):
        raise AssertionError("the other way was taken")

    apply, histories = FlatAdam.apply, []
    monkeypatch.setattr(FlatAdam, "apply", record)
    for own, unused in ((kind, "step"), (type("Plain", (kind,), {overridden: same}), "step_along")):
        with monkeypatch.context() as patch:
            patch.setattr(FlatAdam, unused, refuse)
            agent, seen = own(spec), []
            metrics = [step for batch in batches for step in agent.learn(batch)]
            histories.append([seen, tree_map(np.asarray, tuple(metrics))])
    close = {"rtol": 2e-3, "atol": 2e-5, "check_dtype": False}
    torch.testing.assert_close(*histories, **close)
    return histories[0][1]


@pytest.mark.parametrize("action", [DISCRETE, BOX])
@pytest.mark.parametrize(
    "model",
    [
        {},
        {"activation": "relu", "shared": True},
        {"activation": "elu", "temperature": 2.0, "log_std": -0.5},
        {"hidden": [], "shared": True},
    ],
)
def test_ppo(action, model, monkeypatch):
    monkeypatch.setattr(direct_ppo, "_CACHED", 1)  # So that a minibatch takes several passes.
    learn = {"epochs": 4, "minibatch": T * B, "lr": 0.02, "entropy": 0.1, "clip": 0.02}
    spec = make_spec(action, model, learn)
    batch = unrolls(spec)
    monkeypatch.setattr("asyncrl.nets.dense.suits_numpy", lambda x: False)
    metrics = assert_learn_alike(PPO, "loss", spec, [batch], monkeypatch)
    assert 0 < metrics[1]["clipped"] < 1

    agent = PPO(spec)
    direct = agent.prepare(batch)
    monkeypatch.setattr(direct_ppo.DirectPPO, "of", lambda network: None)
    plain = PPO(spec).prepare(batch)
    for name in ("log_prob", "advantage", "target"):
        torch.testing.assert_close(vars(direct)[name], vars(plain)[name], rtol=1e-4, atol=1e-4)


def transitions(seed, count=B):
    rng = np.random.default_rng(seed)
    extras = {"unit": rng.uniform(-1, 1, (count, 2)).astype(np.float32)}
    outcome = rng.normal(size=count) * 2, rng.choice([0, 0.9], count), observe(rng, count)
    names = np.arange(count), np.arange(count), rng.random(count).astype(np.float32)
    return Transitions(*names, observe(rng, count), rng.integers(2, 5, count), extras, *outcome)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dueling", [False, True])
def test_dqn(double, dueling, monkeypatch):
    learn = {"double": double, "dueling": dueling, "lr": 0.05, "target_every": 3}
    spec = make_spec(DISCRETE, {"activation": "relu"}, learn)
    assert_learn_alike(DQN, "loss", spec, [transitions(seed) for seed in range(5)], monkeypatch)


@pytest.mark.parametrize(("critics", "threads"), [(1, 1), (2, 1), (3, 2)])
def test_sac(critics, threads, monkeypatch):
    monkeypatch.setattr("asyncrl.nets.stack._WORTH_SHARING", 0)
    for module in ("asyncrl.algorithms.sac", "asyncrl.algorithms.direct.sac"):
        monkeypatch.setattr(f"{module}.LOG_STD_RANGE", (-0.2, 0.2))  # So that it binds.
    spec = make_spec(BOX, {}, {"critics": critics, "lr": 0.01, "alpha": 0.3, "tau": 0.5})
    spec = dataclasses.replace(spec, threads=threads)
    assert_learn_alike(SAC, "update", spec, [transitions(seed) for seed in range(4)], monkeypatch)


@pytest.mark.parametrize(("kind", "action", "name"), [(DQN, DISCRETE, "q"), (SAC, BOX, "critics")])
def test_a_subclass_keeps_its_own_optimiser_and_inputs(kind, action, name):
    class Refitted(kind):
        def __init__(self, spec):
            super().__init__(spec)
            self.optimizers[name] = FlatAdam(self.networks[name].parameters(), 1e-8)

    class Rewarded(kind):
        def unpack(self, batch):
            return super().unpack(dataclasses.replace(batch, reward=batch.reward + 50))

    def losses(own):
        agent = own(make_spec(action, {}, {"lr": 0.05}))
        return [step["loss"] for _ in range(3) for step in agent.learn(transitions(0))]

    assert losses(Refitted) == losses(kind) and losses(Rewarded)[0] > 10 * losses(kind)[0]


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (PPO, "loss"),
        *((DQN, name) for name in ("loss", "values", "unpack")),
        *((SAC, name) for name in ("update", "rsample", "unpack")),
    ],
)
def test_a_patched_method_is_the_one_that_runs(kind, name, on_class, monkeypatch):
    def patched(*_):
        raise RuntimeError("the patch ran")

    spec = make_spec(BOX if kind is SAC else DISCRETE, {}, {})
    agent, batch = kind(spec), unrolls(spec) if kind is PPO else transitions(0)
    monkeypatch.setattr(kind if on_class else agent, name, patched)
    with pytest.raises(RuntimeError, match="the patch ran"):
        list(agent.learn(batch))
