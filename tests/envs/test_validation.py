"""Values that pass to and from an env are copied, coerced to their space and checked."""

import inspect

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.data.spaces import Spaces
from asyncrl.data.trees import tree_leaves
from asyncrl.envs.validation import Actions, BadValue, Copier, Observations, as_reward
from asyncrl.wire import decode, encode

ONLY = np.array([0])
PAIR = spaces.Box(-1, 1, (2,))
BYTES = spaces.Box(0, 255, (2,), np.uint8)


def validated(space, value):
    observations = Observations(space, 1)
    observations.write(0, value)
    observations.require_valid(ONLY)
    return observations.take(ONLY)


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (PAIR, [0.5, 1], [0.5, 1]),
        (PAIR, np.float64([[0.5, 7]]), [0.5, 7]),
        (PAIR, torch.tensor([0.5, 1]), [0.5, 1]),
        (BYTES, np.float32([254.9999, 3]), [255, 3]),
        (spaces.Box(0, 1, (1,)), 0.25, [0.25]),
        (spaces.Discrete(3, start=-1), np.array([-1]), -1),
        (spaces.MultiBinary(2), (True, False), [1, 0]),
    ],
)
def test_observations_are_coerced_to_their_space(space, value, expected):
    column = validated(space, value)
    assert column.dtype == space.dtype and column.tolist() == [expected]


@pytest.mark.parametrize(
    ("space", "value", "complaint"),
    [
        (PAIR, np.zeros(3), r"shape \(3,\), but its space says \(2,\)"),
        (PAIR, np.float32(0), "shape"),
        (PAIR, np.float32([0, np.nan]), "NaN"),
        (PAIR, [0, 1e300], "infinite"),
        (PAIR, None, "not numeric"),
        (PAIR, [[1], 2], "not an array"),
        (BYTES, [0, 256], "uint8 can't hold"),
        (BYTES, [0, np.nan], "uint8 can't hold"),
        (spaces.Discrete(3), 3, "outside its space"),
        (spaces.MultiDiscrete([2, 2], start=[1, 1]), [1, 0], "outside its space"),
        (spaces.Dict(a=PAIR, b=PAIR), {"a": [0, 0]}, "no observation 'b'"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_unusable_observations_are_named(space, value, complaint):
    with pytest.raises(BadValue, match=complaint):
        validated(space, value)


def test_values_are_copied_in_both_directions():
    observations, reused = Observations(PAIR, 1), np.zeros(2, np.float32)
    observations.write(0, reused)
    taken = observations.take(ONLY)
    reused += 1
    observations.write(0, reused)
    Actions(PAIR).split(taken)[0][:] = 9
    assert not taken.any()


@pytest.mark.parametrize("value", [2, np.float32(2), np.array([2.0]), torch.tensor(2.0), [2]])
def test_any_one_number_is_a_reward(value):
    assert repr(as_reward(value)) == "2.0"


@pytest.mark.parametrize("value", [None, [1, 2], "much", {}])
def test_nothing_else_is_a_reward(value):
    with pytest.raises(BadValue, match="not one number"):
        as_reward(value)


def test_spaces_are_stored_whole_and_in_order():
    space = spaces.Dict(
        [
            ("z", spaces.Tuple([BYTES, spaces.Discrete(2, start=3)])),
            ("a", spaces.MultiDiscrete([[2, 3]], start=[[1, 1]])),
            ("m", spaces.MultiBinary([2, 3])),
            ("s", spaces.Box(-np.inf, 0, (), np.float64)),
        ]
    )
    restored = Spaces.restore(decode(encode(Spaces(space, PAIR).describe())))
    assert restored == Spaces(space, PAIR) and list(restored.observation) == list("zams")


@pytest.mark.skipif(
    "dtype" not in inspect.signature(spaces.Discrete).parameters,
    reason="a Discrete has a dtype of its own only from Gymnasium 1.2.2",
)
def test_a_discrete_space_is_stored_with_its_dtype():
    space = spaces.Discrete(2, start=3, dtype=np.int8)
    restored = Spaces.restore(decode(encode(Spaces(space, PAIR).describe())))
    assert restored.observation == space and restored.observation.dtype == np.int8


numbers = st.floats() | st.integers(-9, 9) | st.sampled_from([None, "1", True, 1e300])


@pytest.mark.filterwarnings("ignore:overflow")
@given(
    numbers | st.lists(numbers | st.lists(numbers, max_size=2), max_size=3),
    st.sampled_from([(), (1,), (2,)]),
)
def test_a_copiers_short_way_gives_what_the_long_one_does(value, shape):
    def outcome(space, value):
        try:
            [(_, batch)] = tree_leaves(Copier(space)(value))
        except BadValue:
            return None
        return batch.dtype, batch.tolist()

    box = spaces.Box(-1, 1, shape)
    expected = outcome(spaces.Tuple([box]), [value])
    assert outcome(box, value) == expected
    batch = Copier(box).from_list(value)
    assert batch is None or ((batch.dtype, batch.tolist()) == expected and np.isfinite(batch).all())
