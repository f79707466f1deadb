"""Specs and made-up batches, for testing a learner without a run."""

import numpy as np
from gymnasium import spaces

from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.settings import ModelSettings
from asyncrl.data import AgentSpec, Batch, Rows, Transitions
from asyncrl.data.samples import RETURN
from asyncrl.data.trees import tree_map

T, B = 16, 8
DISCRETE, BOX = spaces.Discrete(3, start=2), spaces.Box(-2, 5, (2,))
PICTURE = spaces.Box(0, 255, (2, 40, 40), np.uint8)


def make_spec(action, model=None, learn=None, *, has_picture=False, **fields):
    observation = spaces.Dict(x=spaces.Box(-9, 9, (3,)))
    if action is DISCRETE:
        observation["action_mask"] = spaces.MultiBinary(3)
    if has_picture:
        observation["picture"] = PICTURE
    model = ModelSettings(**{"hidden": [8, 8], "bfloat16": False} | (model or {})).model_dump()
    return AgentSpec(observation, action, model, learn or {}, seed=0, **fields)


def observe(spec, rng, *shape):
    mask = rng.random((*shape, 3)) < 0.7
    mask[..., 0] = True
    entries = {
        "x": rng.normal(size=(*shape, 3)).astype(np.float32),
        "action_mask": mask,
        "picture": rng.integers(256, size=(*shape, *PICTURE.shape), dtype=np.uint8),
    }
    return {name: entries[name] for name in spec.observation_space}


def rows(spec, count, seed=0):
    observation = observe(spec, np.random.default_rng(seed), count)
    return Rows(np.arange(count), observation, np.zeros(count), *np.zeros((3, count), bool))


def unrolls(spec, seed=0):
    """Return a batch whose actions an untrained PPO drew, with no memory of earlier rows."""
    rng = np.random.default_rng(seed)
    spec = AgentSpec(spec.observation_space, spec.action_space, spec.model, {}, seed)
    acted_on, policy = rows(spec, (T + 1) * B, seed), PPO.policy(spec)
    policy.set_weights(PPO(spec).weights())
    extras = policy.act(acted_on, policy.initial_state((T + 1) * B), True).extras
    observation, extras = tree_map(
        lambda x: x.reshape(T + 1, B, *x.shape[1:]), (acted_on.observation, extras)
    )
    is_last = rng.random((T + 1, B)) < 0.05
    columns = observation, rng.normal(size=(T + 1, B)), np.roll(is_last, 1, 0), is_last, is_last
    taken = (), tree_map(lambda x: x[:-1], extras), np.zeros((T, B))
    return Batch(np.arange(B), policy.initial_state(B), *columns, *taken, ~is_last[:-1], 0)


def transitions(spec, seed=0, count=32):
    rng = np.random.default_rng(seed)
    names = np.arange(count), np.arange(count), rng.random(count).astype(np.float32)
    unit = rng.uniform(-1, 1, (count, 2)).astype(np.float32)
    action = 1.5 + 3.5 * unit if spec.action_space is BOX else rng.integers(2, 5, count)
    taken = action, {"unit": unit, RETURN: rng.normal(size=count) * 5}
    outcome = rng.normal(size=count) * 2, rng.choice([0, 0.9], count), observe(spec, rng, count)
    return Transitions(*names, observe(spec, rng, count), *taken, *outcome)
