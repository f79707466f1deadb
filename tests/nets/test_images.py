import pytest
import torch
from gymnasium import spaces

from asyncrl.nets.images import Images


@pytest.mark.parametrize(
    ("shape", "layers"),
    [((4, 84, 84), None), ((1, 16, 24), [[5, 4, 4]]), ((3, 20, 20), [[2, 12, 4]])],
)
def test_patches_give_the_features_and_gradients_of_the_plain_convolution(shape, layers):
    torch.manual_seed(0)
    encoder = Images(spaces.Box(0, 255, shape, "uint8"), layers)
    [network], images, results = encoder.networks, torch.randint(256, (6, *shape)).byte()[::2], []
    assert network._has_patches
    for network._has_patches in (True, False):
        features = encoder(images)
        results.append([features, torch.autograd.grad(features.sum(), list(encoder.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
