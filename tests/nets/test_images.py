import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.data import AgentSpec
from asyncrl.nets.images import Images
from asyncrl.nets.moments import RunningMoments
from asyncrl.nets.observed import Observed


@pytest.mark.parametrize(
    ("shape", "layers"),
    [((4, 84, 84), None), ((1, 16, 24), [[5, 4, 4]]), ((3, 20, 20), [[2, 12, 4]])],
)
def test_patches_give_the_features_and_gradients_of_the_plain_convolution(shape, layers):
    torch.manual_seed(0)
    model = ModelSettings(cnn=layers, normalize_images=False, bfloat16=False).model_dump()
    encoder = Images(spaces.Box(0, 255, shape, "uint8"), model)
    [network], images, results = encoder.networks, torch.randint(256, (6, *shape)).byte()[::2], []
    assert network._has_patches
    for network._has_patches in (True, False):
        features = encoder(images)
        results.append([features, torch.autograd.grad(features.sum(), list(encoder.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


SIDES = st.integers(1, 130)


@given(st.one_of(st.tuples(SIDES, SIDES, st.integers(1, 3)), st.tuples(st.just(2), SIDES, SIDES)))
@example((17, 19, 1))
@example((38, 42, 1))
@example((64, 96, 3))
@example((4, 128, 35))
def test_every_entry_of_an_observation_reaches_the_network(shape):
    space, model = spaces.Box(0, 1, shape, seed=0), ModelSettings(hidden=[2]).model_dump()
    ppo = PPO(AgentSpec(space, spaces.Discrete(2), model, {}, seed=0))
    observations = np.array([space.sample() for _ in range(4)])
    ppo.inputs.measure(observations, 4)
    features = torch.tensor(ppo.inputs(observations, 4), requires_grad=True)
    if ppo.network.encoder:
        read = torch.tensor(ppo.inputs.encoded(observations), requires_grad=True)
        outputs = ppo.network.encoder.module(read)
    else:
        read, outputs = features, ppo.network(Observed(features, (), None))[1]
    [gradient] = torch.autograd.grad(outputs.sum(), read)
    assert read.detach().std(0).all() and gradient.abs().sum(0).count_nonzero() == np.prod(shape)


@pytest.mark.parametrize("side", [16, 19, 32])
def test_a_board_keeps_its_resolution(side):
    encoder = Images(spaces.Box(0, 1, (side, side, 1)), ModelSettings().model_dump())
    cells = encoder.networks[0].layers(torch.zeros(1, 1, side, side)).shape[2:]
    assert cells == (side - 4, side - 4)  # Each window, one cell apart.


@pytest.mark.parametrize("is_normalized", [False, True])
def test_normalising_a_picture_brings_out_what_moves(is_normalized):
    model = ModelSettings(hidden=[2], normalize_pictures=is_normalized).model_dump()
    ppo = PPO(
        AgentSpec(spaces.Box(0, 255, (1, 40, 40), "uint8"), spaces.Discrete(2), model, {}, seed=0)
    )
    pictures = np.full((10, 1, 40, 40), 87, np.uint8)
    pictures[range(10), 0, 5, range(10)] = 97  # A faint ball.
    ppo.inputs.measure(pictures, 10)
    read = ppo.inputs.encoded(pictures)[0, 0]
    assert (read[5, 0], read[20, 20]) == pytest.approx(
        (3, 0) if is_normalized else (97, 87), abs=0.01
    )


def test_statistics_of_wide_batches_are_those_of_their_columns():
    rng = np.random.default_rng(0)
    wide, narrow = RunningMoments((3000,)), RunningMoments((4,))
    columns = [0, 1500, 2998, 2999]
    for oddity in (1.0, np.inf, 1e9):
        values = rng.normal(np.arange(3000), 1, (100, 3000))
        values[7, -1] = oddity
        wide.update(values)
        narrow.update(values[:, columns])
    assert wide.count == narrow.count == 300
    assert wide.mean[columns] == pytest.approx(narrow.mean)
    assert wide.variance[columns] == pytest.approx(narrow.variance)
