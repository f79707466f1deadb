import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.algorithms.settings import ModelSettings
from asyncrl.engine.runner import Engine
from asyncrl.nets.features import Features
from asyncrl.nets.moments import RunningMoments, measure
from asyncrl.nets.optimizer import FlatAdam

engines = pytest.mark.parametrize("engine", [None, Engine()], ids=["torch", "kernels"])


@engines
def test_flat_adam_is_adam_with_clipping(engine):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
    theirs, x = copy.deepcopy(ours), torch.randn(20, 3)
    flat, adam = (
        FlatAdam(ours.parameters(), engine=engine),
        torch.optim.Adam(theirs.parameters(), 0.05, eps=1e-5),
    )
    for _ in range(20):
        norm = flat.step(ours(x).square().mean(), lr=0.05, max_norm=0.3).grad_norm
        adam.zero_grad()
        theirs(x).square().mean().backward()
        expected = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        assert norm == pytest.approx(expected.item(), rel=1e-3)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "spoil", [lambda y: y * math.nan, lambda y: y + math.inf, lambda y: (y * 0).sqrt()]
)
@engines
def test_a_loss_or_gradient_that_is_not_finite_changes_nothing(spoil, engine):
    layer = torch.nn.Linear(2, 1)
    optimizer, before = (
        FlatAdam(layer.parameters(), engine=engine),
        copy.deepcopy(layer.state_dict()),
    )
    assert math.isnan(optimizer.step(spoil(layer(torch.ones(2)).sum()), lr=1, max_norm=1).loss)
    torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0)
    assert not any(array.any() for array in optimizer.save().values())


@engines
def test_parameters_that_are_moved_out_of_the_buffer_are_still_trained(engine):
    layer = torch.nn.Linear(2, 1)
    optimizer = FlatAdam(layer.parameters(), engine=engine)
    layer.weight.data = torch.ones(1, 2)  # As an RNN's `flatten_parameters` does on a GPU.
    optimizer.step(layer(torch.ones(2)).sum(), lr=0.25)
    torch.testing.assert_close(layer.weight, torch.full((1, 2), 0.75))


@engines
def test_an_idle_parameters_averages_never_stay_subnormal(engine):
    layer = torch.nn.Linear(2, 1)
    optimizer = FlatAdam(layer.parameters(), engine=engine)
    for step in range(1100):
        optimizer.apply(torch.full((3,), float(step == 0)), 0.0, lr=0.1, max_norm=9)
        momentum = np.abs(optimizer.save()["momentum"])
        assert not ((momentum > 0) & (momentum < np.finfo(np.float32).tiny)).any()


@given(st.lists(st.lists(st.floats(-50, 50), min_size=1), min_size=1))
def test_running_moments_equal_those_of_all_the_values(batches):
    moments, everything = RunningMoments(), np.concatenate(batches)
    for batch in batches:
        moments.merge(measure(np.array(batch)))
    assert moments.mean == pytest.approx(everything.mean(), abs=1e-6)
    assert moments.variance == pytest.approx(everything.var(), abs=1e-6)


def test_features_are_gymnasiums_flattening():
    space = spaces.Dict(
        a=spaces.Discrete(3, start=-1),
        b=spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.MultiDiscrete([2, 3], start=[4, 0])]),
        c=spaces.MultiBinary(2),
        seed=0,
    )
    value = space.sample()
    batched = {
        "a": value["a"][None],
        "b": tuple(x[None] for x in value["b"]),
        "c": value["c"][None],
    }
    np.testing.assert_allclose(
        Features(space, ModelSettings().model_dump())(batched, 1)[0], spaces.flatten(space, value)
    )


def test_moments_shrug_off_one_explosion_but_follow_a_real_change():
    moments, rng = RunningMoments(), np.random.default_rng(0)
    moments.update(rng.normal(size=10_000))
    moments.update(np.array([1e30]))
    assert moments.std < 2
    for _ in range(10):
        moments.update(rng.normal(0, 1e9, size=10_000))
    assert moments.std > 5e8
