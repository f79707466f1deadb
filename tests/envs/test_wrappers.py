"""The wrappers that settings can name."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.data.spaces import Spaces
from asyncrl.envs.proxy_wrappers import SpacesOnlyEnv
from tests.runs import on_asyncio
from tests.shops import HEADS, Errand, Shop, SlowShop

shapes = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
seeds = st.integers(0, 1 << 20)


def box(shape, rng):
    low = rng.uniform(-9, 9, shape).astype(np.float32)
    return spaces.Box(low, low + rng.uniform(0.5, 9, shape).astype(np.float32))


KINDS = [
    box,
    lambda shape, rng: spaces.MultiDiscrete(
        rng.integers(1, 5, shape), start=rng.integers(-3, 3, shape)
    ),
    lambda shape, rng: spaces.MultiBinary(shape),
]
NESTS = [
    (lambda head: head, None),
    (lambda head: spaces.Dict(z=spaces.Discrete(2), arm=spaces.Tuple([head, head])), "arm/1"),
]


def acting_in(space, observation=None):
    return SpacesOnlyEnv(Spaces(observation or spaces.Discrete(2), space))


def assert_round_trip(env, seed):
    env.action_space.seed(seed)
    action = env.action_space.sample()
    assert env.action(action) in env.env.action_space
    np.testing.assert_equal(env.reverse_action(env.action(action)), action)
    env.env.action_space.seed(seed)
    inner = env.env.action_space.sample()
    assert env.reverse_action(inner) in env.action_space
    return inner, env.action(env.reverse_action(inner))


@given(st.sampled_from(KINDS), shapes, st.sampled_from(NESTS), seeds)
def test_a_split_head_makes_the_round_trip(kind, shape, nest, seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(size := int(np.prod(shape)))
    parts = np.array_split(order, rng.integers(1, size + 1))
    groups = {f"g{9 - number}": part.tolist() for number, part in enumerate(parts)}
    env = asyncrl.SplitHead(acting_in(nest[0](kind(shape, rng))), groups, nest[1])
    np.testing.assert_equal(*assert_round_trip(env, seed))


@given(shapes | st.just(()), st.integers(1, 40), st.sampled_from(NESTS), seeds)
def test_a_discretized_head_makes_the_round_trip_to_within_half_a_bin(shape, bins, nest, seed):
    head = box(shape, np.random.default_rng(seed)) if shape else spaces.Box(-1, 2, ())
    env = asyncrl.DiscretizeHeads(acting_in(nest[0](head)), bins, nest[1] and [nest[1]])
    before, after = assert_round_trip(env, seed)
    if nest[1]:
        np.testing.assert_equal((before["z"], before["arm"][0]), (after["z"], after["arm"][0]))
        before, after = before["arm"][1], after["arm"][1]
    assert (abs(before - after) <= (head.high - head.low) / bins / 2 + 1e-5).all()


def test_bins_are_centres_within_the_given_bounds():
    env = asyncrl.DiscretizeHeads(acting_in(HEADS), bins=4, low=0, high=1)
    assert env.action_space["d"] == spaces.MultiDiscrete([4, 4])
    assert env.action_space["e"] == spaces.Discrete(4) and env.action_space["f"] == HEADS["f"]
    action = env.action(env.action_space.sample() | {"d": [0, 3], "e": 1})
    assert (action["d"].tolist(), action["e"].tolist()) == ([0.125, 0.875], [0.375])


MASKED = spaces.Dict(action_mask=spaces.MultiBinary(4))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: asyncrl.SplitHead(acting_in(HEADS), {"x": [0, 1]}), "Give head, from: c, d, e, f"),
        (lambda: asyncrl.SplitHead(acting_in(HEADS), {"x": [0]}, "a"), "no Box or .* head 'a'"),
        (lambda: asyncrl.SplitHead(acting_in(HEADS), {"x": [0], "y": [0, 1]}, "d"), "0 to 1 once"),
        (lambda: asyncrl.SplitHead(acting_in(HEADS), [0, 1], "d"), "0 to 1 once"),
        (
            lambda: asyncrl.SplitHead(
                acting_in(spaces.MultiDiscrete([2, 2]), MASKED), {"x": [1, 0]}
            ),
            "mask",
        ),
        (lambda: asyncrl.DiscretizeHeads(acting_in(spaces.Box(0, np.inf)), 3), "finite bounds"),
        (lambda: asyncrl.DiscretizeHeads(acting_in(HEADS), 3, ["d"], low=-2), "bounds within"),
        (lambda: asyncrl.DiscretizeHeads(acting_in(HEADS), 2.5), "whole number"),
        (lambda: asyncrl.DiscretizeHeads(acting_in(spaces.Box(0, 3, (1,), int)), 3), "too few"),
        (lambda: asyncrl.DiscretizeHeads(Shop(), 3), "no Box head"),
        (lambda: asyncrl.TimeLimit(Shop()), "no limit in the env's spec"),
    ],
)
def test_what_cannot_work_is_refused(make, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        make()


def test_a_wrapped_env_can_be_made_again_from_its_spec():
    env = asyncrl.SplitHead(asyncrl.TimeLimit(gymnasium.make("Pendulum-v1"), 9), {"x": [0]})
    again = gymnasium.make(asyncrl.DiscretizeHeads(env, 3).spec)
    assert again.action_space == spaces.Dict(x=spaces.Discrete(3))


def test_a_time_limit_comes_from_the_spec_and_can_be_raised():
    env = asyncrl.TimeLimit(gymnasium.make("Pendulum-v1", max_episode_steps=3))
    assert isinstance(env, gymnasium.wrappers.TimeLimit)
    for limit in (3, 7):
        env.reset()
        assert [env.step([0])[3] for _ in range(limit)] == [False] * (limit - 1) + [True]
        assert env.spec.max_episode_steps == env.max_episode_steps == limit
        env.max_episode_steps = 7


@pytest.mark.anyio
@pytest.mark.parametrize("env", [Shop, SlowShop])
async def test_they_are_usable_from_settings_and_the_limit_changes_in_a_live_env(env):
    wrappers = [
        {"SplitHead": {"head": "d", "groups": {"left": [1], "right": [0]}}},
        {"DiscretizeHeads": {"bins": 3, "heads": ["d/left"]}},
        {"TimeLimit": {"max_episode_steps": 5}},
    ]
    settings = {"env": env, "env_config": {"actions": HEADS}, "envs": 1, "workers": 0}
    async with asyncrl.open_sampler(**settings, wrappers=wrappers) as sampler:
        assert sampler.action_space["d"] == spaces.Dict(
            left=spaces.Discrete(3), right=spaces.Box(-1, 1)
        )
        assert len((await sampler.sample(episodes=1))[0]) == 5
        await sampler.set_attr("max_episode_steps", 8)
        assert len((await sampler.sample(episodes=1))[0]) == 8


@pytest.mark.anyio
@on_asyncio
async def test_each_of_many_agents_that_has_the_head_gets_the_wrapper(tmp_path):
    settings = {"env": Errand, "wrappers": [{"DiscretizeHeads": {"bins": 2}}], "workers": 0}
    settings |= {"statistics": {"drop": "histogram"}, "learn": {"unroll": 8, "epochs": 1}}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 1})
    scores = await asyncrl.evaluate(result.dir, episodes=20, explore=True)
    assert scores.statistics["stats/drop"]["values"] == [-1, 1]
    async with asyncrl.open_deployment(result.dir, actor=("drop", 0)) as agent:
        assert (await agent.act([1])).tolist() in ([-1], [1])


@pytest.mark.parametrize("rewards", [[1, 2], (1.0, 2.0), np.array([1, 2], np.float32)])
def test_several_rewards_become_one(rewards):
    env = SpacesOnlyEnv(Spaces(spaces.Discrete(2), spaces.Discrete(2)))
    env.step = lambda action: (0, rewards, False, False, {})
    assert [asyncrl.SumRewards(env, w).step(0)[1] for w in (1, [10, -1])] == [3, 8]
    with pytest.raises(asyncrl.UsageError, match="3 weights for 2 rewards"):
        asyncrl.SumRewards(env, [1, 1, 1]).step(0)
