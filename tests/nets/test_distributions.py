"""Each distribution is held to `torch.distributions`, on arrays and on tensors."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference

from asyncrl import UsageError
from asyncrl.data.trees import tree_map
from asyncrl.nets import distributions as kinds
from asyncrl.nets.heads import ActionHeads

BOX = spaces.Box(np.float32([-1, 0, -30]), np.float32([1, 4, -10]))
RESCALE = reference.AffineTransform(torch.tensor([0.0, 2, -20]), torch.tensor([1.0, 2, 10]))
PLAIN = spaces.Box(-1, 1, (2,))


def normal(logits, temperature):
    return reference.Normal(logits[:, :3], logits[:, 3:].exp() * temperature)


def multi_categorical(logits, temperature):
    parts = [reference.Categorical(logits=x / temperature) for x in logits.split([2, 4, 3], 1)]
    padded = [torch.nn.functional.pad(part.probs, (0, 4 - part.probs.shape[1])) for part in parts]
    return reference.Categorical(torch.stack(padded, 1))


# Ours; its logit size; the reference, over [N, width]; and what takes our samples to its own.
CASES = {
    "categorical": (
        kinds.Categorical(spaces.Discrete(5, start=-2)),
        5,
        lambda logits, t: reference.Categorical(logits=logits[:, None] / t),
        [],
    ),
    "multi": (kinds.MultiCategorical(spaces.MultiDiscrete([2, 4, 3])), 9, multi_categorical, []),
    "bernoulli": (
        kinds.Bernoulli(spaces.MultiBinary([2, 2])),
        4,
        lambda logits, t: reference.Bernoulli(logits=logits / t),
        [],
    ),
    "gaussian": (kinds.Gaussian(BOX), 6, normal, [RESCALE]),
    "squashed": (kinds.SquashedGaussian(BOX), 6, normal, [reference.TanhTransform(), RESCALE]),
}


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("name", CASES)
def test_a_distribution_agrees_with_torch(name, convert, temperature):
    ours, size, make_base, transforms = CASES[name]
    rng, count = np.random.default_rng(0), 20_000
    logits = np.tile(rng.uniform(-1, 0, size).astype(np.float32), (count, 1))
    parameters = ours.parameters(convert(logits), None, temperature)
    base = make_base(torch.tensor(logits).double(), temperature)
    theirs = reference.TransformedDistribution(base, transforms) if transforms else base

    sample = ours.sample(parameters, rng)
    drawn = torch.as_tensor(sample).double()
    value = reference.ComposeTransform(transforms)(drawn)
    log_prob = theirs.log_prob(value).sum(-1)
    assert ours.logit_size == size
    np.testing.assert_allclose(ours.log_prob(parameters, sample), log_prob, atol=1e-4)
    np.testing.assert_allclose(ours.mode(parameters)[0], base.mode[0], atol=1e-6)
    entropy = float(ours.entropy(parameters)[0])
    assert entropy == pytest.approx(-log_prob.mean().item(), abs=0.03)
    if not transforms:
        assert entropy == pytest.approx(base.entropy()[0].sum().item(), abs=1e-4)
    torch.manual_seed(0)
    their_sample = base.sample().double()
    np.testing.assert_allclose(drawn.mean(0), their_sample.mean(0), atol=0.05)
    np.testing.assert_allclose(drawn.std(0), their_sample.std(0), atol=0.05)
    if transforms:
        inside = value.numpy().clip(BOX.low, BOX.high)
        np.testing.assert_allclose(ours.to_action(np.asarray(sample)), inside, atol=1e-4)


NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Discrete(3, start=5), BOX]),
    keys=spaces.MultiBinary(2),
    dials=spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 7]]),
    gear=spaces.Box(-2, 2, (), np.int8),
    count=spaces.Box(0, 1000, (2,), np.uint16),
    free=spaces.Box(0, np.inf, (1,), np.float64),
)


def sample_actions(heads, mask=None, count=200):
    rng = np.random.default_rng(0)
    outputs = rng.normal(0, 3, (count, heads.output_size)).astype(np.float32)
    masks = None if mask is None else heads.mask({"action_mask": mask}, count)
    parameters = heads.parameters(outputs, np.zeros(heads.free_size, np.float32), masks)
    assert np.isfinite(heads.entropy(parameters)).all()
    return [heads.to_action(s) for s in (heads.sample(parameters, rng), heads.mode(parameters))]


@pytest.mark.parametrize("overrides", [{}, {"arm/1": "squashed_gaussian"}])
def test_actions_lie_in_a_nested_space(overrides):
    for actions in sample_actions(ActionHeads(PLAIN, NESTED, overrides)):
        for row in range(200):
            assert tree_map(lambda column, row=row: column[row, ...], actions) in NESTED


def test_a_head_is_overridden_by_its_name_before_its_type():
    space = spaces.Dict(a=PLAIN, b=PLAIN)
    heads = ActionHeads(PLAIN, space, {"Box": "squashed_gaussian", "b": "gaussian"})
    action = heads.to_action(np.full((1, 4), 0.9, np.float32))
    assert (action["a"][0, 0], action["b"][0, 0]) == pytest.approx((np.tanh(0.9), 0.9))


@pytest.mark.parametrize("flat", [True, False])
def test_masked_options_are_never_chosen(flat):
    space = spaces.Tuple([spaces.Discrete(3), PLAIN, spaces.MultiDiscrete([2, 3])])
    allowed = np.tile([0, 1, 1, 1, 0, 0, 0, 1], (200, 1))
    nested = spaces.Tuple([spaces.MultiBinary(3), spaces.Tuple([]), spaces.MultiBinary(5)])
    heads = ActionHeads(
        spaces.Dict(action_mask=spaces.MultiBinary(8) if flat else nested), space, {}
    )
    for first, _, last in sample_actions(
        heads, allowed if flat else (allowed[:, :3], (), allowed[:, 3:])
    ):
        assert set(first.tolist()) == {1, 2} and (last == [0, 2]).all()


@pytest.mark.parametrize(
    ("space", "overrides", "complaint"),
    [
        (PLAIN, {"Box": "gausian"}, "Did you mean 'gaussian'"),
        (PLAIN, {"Bax": "gaussian"}, "Did you mean 'Box'"),
        (PLAIN, {"Box": "categorical"}, "it is continuous"),
        (spaces.Box(0, np.inf), {"Box": "squashed_gaussian"}, "not bounded"),
        (spaces.Text(4), {}, "not supported"),
    ],
)
def test_a_distribution_that_does_not_fit_is_refused(space, overrides, complaint):
    with pytest.raises(UsageError, match=complaint):
        ActionHeads(PLAIN, space, overrides)


def test_a_mask_that_allows_nothing_is_warned_of_with_the_order_of_heads():
    space = spaces.Dict({"verb": spaces.Discrete(2), "noun": spaces.Discrete(3)})
    heads = ActionHeads(spaces.Dict(action_mask=spaces.MultiBinary(5)), space, {})
    with pytest.warns(UserWarning, match="3 for noun, 2 for verb"):
        heads.warn_of_empty(np.array([[1, 0, 1, 0, 0]], bool))


@pytest.mark.parametrize("push", [0, 1e5, -1e9])
def test_only_masks_decide_what_is_allowed(push):
    actions = spaces.Dict(gear=spaces.Discrete(2), push=spaces.Box(-np.inf, np.inf, (1,)))
    heads = ActionHeads(spaces.Dict(action_mask=spaces.MultiBinary(2)), actions, {})
    for gear in (0, 1):
        sample = heads.from_action({"gear": np.array([gear]), "push": np.float32([[push]])})
        assert heads.allows({"action_mask": np.array([[0, 1]])}, sample) == bool(gear)
