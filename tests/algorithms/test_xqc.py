import dataclasses

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.xqc import XQC, project_distribution
from asyncrl.data import Rows
from asyncrl.data.samples import RETURN
from asyncrl.engine.runner import Engine
from asyncrl.nets.ensemble import NormalizedEnsemble
from asyncrl.nets.moments import ReturnSpread
from asyncrl.nets.normalization import InputNormalization
from asyncrl.wire import decode, encode
from tests.batches import BOX, DISCRETE, make_spec, transitions
from tests.cues import Cues


def trained(updates=6, **fields):
    spec = dataclasses.replace(make_spec(BOX, {"activation": "relu"}), **fields)
    learner = XQC(spec)
    metrics = [next(learner.learn(transitions(spec, seed))) for seed in range(updates)]
    return spec, learner, metrics


@pytest.mark.parametrize("seed", range(5))
def test_projecting_keeps_the_mass_and_the_mean_of_what_lies_within_the_limit(seed):
    generator = torch.Generator().manual_seed(seed)
    probs = torch.rand(9, 11, generator=generator).softmax(1)
    values = torch.randn(9, 11, generator=generator) * 4
    values[0] = support = torch.linspace(-5, 5, 11)
    projected = project_distribution(probs, values, 5.0)
    assert (projected >= -1e-7).all()
    torch.testing.assert_close(projected[0], probs[0])
    torch.testing.assert_close(projected.sum(1), torch.ones(9))
    torch.testing.assert_close(projected @ support, (probs * values.clamp(-5, 5)).sum(1))


@pytest.mark.parametrize("engine", [None, Engine(bfloat16=False)])
def test_the_network_is_torchs_batch_normalised_one_in_both_modes(engine):
    generator = torch.Generator().manual_seed(0)
    ours = NormalizedEnsemble(3, 4, {"hidden": [8], "activation": "relu"}, generator, engine)
    norms = [torch.nn.BatchNorm1d(size, momentum=0.01) for size in (3, 8)]
    with torch.no_grad():
        for norm, own in zip(norms, [ours.input_normalization, *ours.normalizations], strict=True):
            norm.weight.copy_(own.scale.normal_(generator=generator).view(-1))
            norm.bias.copy_(own.shift.normal_(generator=generator).view(-1))
    for is_training in (True, True, False):
        for module in (ours, *norms):
            module.train(is_training)
        x = torch.randn(16, 3, generator=generator) * 3 + 1
        hidden = norms[1](norms[0](x) @ ours.weight0[0]).relu()
        expected = (hidden @ ours.weight1[0] + ours.bias1[0])[5:]
        torch.testing.assert_close(ours(x, slice(5, None))[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("every", [1, 300, 5000])
def test_an_input_that_seldom_varies_is_no_larger_in_acting_than_it_was_in_training(every):
    normalization, x = InputNormalization(1, None), torch.zeros(1, 64, 1)
    x[0, 0] = 10
    for number in range(1, 3000):
        normalization(x * (number % every == 0))
    in_acting = normalization.eval()(x)[0, 0, 0].item()
    assert 7.5 < in_acting < 15  # In a batch, it is the root of 63.


def test_hidden_weights_stay_at_unit_norm_and_the_policy_is_the_actor():
    spec, learner, _ = trained()
    for network in (learner.actor, learner.critics):
        for weight in (network.weight0, network.weight1):
            torch.testing.assert_close(weight.norm(dim=1), torch.ones(len(weight), 8))
    policy, batch = XQC.policy(spec), transitions(spec)
    policy.set_weights(learner.weights())
    rows = Rows(batch.streams, batch.observation, *np.zeros((4, 32)))
    means = learner.actor.eval()(torch.tensor(learner.inputs(batch.observation, 32)))[0, :, :2]
    assert policy.learner is None
    unit = policy.act(rows, (), False).extras["unit"]
    np.testing.assert_allclose(unit, means.detach().tanh(), atol=1e-5)


def test_its_updates_are_traced_and_equal_plain_torchs():
    _, learner, metrics = trained(12)
    _, _, expected = trained(12, engine="torch")
    assert learner.tracer.runs >= 8, learner.tracer.obstacle
    torch.testing.assert_close(metrics, expected, atol=2e-3, rtol=2e-3)


def test_a_loaded_learner_goes_on_exactly_and_a_bad_batch_is_skipped():
    spec, saved, _ = trained()
    loaded = XQC(dataclasses.replace(spec, seed=1))
    loaded.load(decode(encode(saved.save())))
    for learner in (saved, loaded):
        for seed in range(4):
            next(learner.learn(transitions(spec, seed)))
    assert encode(saved.save()) == encode(loaded.save())
    bad = dataclasses.replace(transitions(spec), reward=np.full(32, np.nan))
    assert next(saved.learn(bad))["loss"].isnan()
    torch.testing.assert_close(list(saved.critics.parameters()), list(loaded.critics.parameters()))


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_unit_of_rewards_changes_nothing(unit):
    spec, _, expected = trained()
    learner = XQC(spec)
    for seed, metrics in enumerate(expected):
        batch = transitions(spec, seed)
        extras = batch.extras | {RETURN: batch.extras[RETURN] * unit}
        batch = dataclasses.replace(batch, reward=batch.reward * unit, extras=extras)
        torch.testing.assert_close(next(learner.learn(batch)), metrics, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("length", [1, 10, 50, 1000])
def test_values_that_look_beyond_a_time_limit_stay_within_the_bins(length):
    returns = -np.cumsum(0.99 ** np.arange(length))[np.arange(256) % length]
    scaled = ReturnSpread(5.0)(np.full(256, -1.0), np.full(256, 0.99), returns)
    assert 3 < -scaled[0] / (1 - 0.99) < 4.1


def normalized_dqn(updates, model=None, **fields):
    learn = {"batch_norm": True, "target_every": 5}
    spec = make_spec(DISCRETE, {"activation": "relu"} | (model or {}), learn, **fields)
    learner = DQN(spec)
    metrics = [next(learner.learn(transitions(spec, seed))) for seed in range(updates)]
    return spec, learner, metrics


def test_dqn_with_this_network_is_traced_keeps_unit_norms_and_acts_as_it_values():
    spec, learner, metrics = normalized_dqn(12)
    assert learner.tracer.runs >= 8, learner.tracer.obstacle
    expected = normalized_dqn(12, engine="torch")[2]
    torch.testing.assert_close(metrics, expected, atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(learner.network.weight1.norm(dim=1), torch.ones(1, 8))
    policy, batch = DQN.policy(spec), transitions(spec)
    policy.set_weights(learner.weights())
    outputs, _ = policy.outputs(Rows(batch.streams, batch.observation, *np.zeros((4, 32))), ())
    own = learner.network.eval()(torch.tensor(learner.inputs(batch.observation, 32)))[0]
    assert policy.learner is None
    np.testing.assert_allclose(outputs, own.detach(), atol=1e-5)


def test_dqns_target_normalises_as_the_network_does():
    spec, learner, _ = normalized_dqn(5, has_picture=True)  # It has just been copied.
    batch = transitions(spec)
    batch = dataclasses.replace(batch, next_observation=batch.observation)
    values, next_values, ranking = learner._estimate_jointly(learner.unpack(batch))
    torch.testing.assert_close([next_values, ranking], [values, values], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_dqn_learns_with_this_network(tmp_path):
    learn = {"batch_norm": True, "epsilon": [[0, 1], [2000, 0]], "warmup": 200}
    settings = {"env": Cues, "algo": "dqn", "workers": 0, "model.hidden": [32], "learn": learn}
    await asyncrl.train(**settings, seed=0, stop={"return": 5, "steps": 20_000}, dir=tmp_path)
    assert (await asyncrl.evaluate(tmp_path, workers=0)).mean_return >= 4.5
