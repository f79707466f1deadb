"""Samplers and pools on envs of many agents, whose episodes are joint ones."""

import numpy as np
import pytest

import asyncrl
from asyncrl.data import Decision
from asyncrl.data.trees import tree_map
from asyncrl.envs.cartpoles import CartPoles
from tests import games

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("workers", [0, 1])
async def test_with_no_policy_each_agent_obeys_its_mask(workers):
    async with asyncrl.open_sampler(env="classic/tictactoe-v3", workers=workers) as sampler:
        await sampler.sample(steps=20)
        episodes = await sampler.sample(episodes=40)
    assert min(map(len, episodes)) >= 5  # A move that the mask forbids would end a game sooner.
    for episode in episodes:
        assert episode.terminated and set(episode.actions) == {"player_1", "player_2"}
        assert (episode.observations["present"][:-1].sum(axis=1) == 1).all()


async def test_a_loaded_policy_gives_episodes_in_the_form_that_evaluate_writes(tmp_path):
    table = {"agent_0": "left", "agent_1": "right"}
    settings = {"env": CartPoles, "envs": 2, "workers": 0}
    learning = {"model.memory": "gru", "learn": {"unroll": 8}, "stop": {"iterations": 1}}
    await asyncrl.train(**settings, **learning, policy_map=table, dir=tmp_path / "run")
    await asyncrl.evaluate(tmp_path / "run", episodes=1, out=tmp_path / "out")
    [written] = asyncrl.read_episodes(tmp_path / "out")
    policy = asyncrl.load_policy(tmp_path / "run")
    async with asyncrl.open_sampler(**settings, policy=policy) as sampler:
        await sampler.sample(steps=4, random=True)
        [sampled] = await sampler.sample(episodes=1)

    def form(episode):
        columns = {name: getattr(episode, name) for name in ("observations", "actions", "extras")}
        steps = tree_map(lambda column: (column.shape[1:], column.dtype), columns)
        return steps, tree_map(np.shape, episode.state)

    assert form(sampled) == form(written) and set(sampled.extras) == {"left", "right"}
    assert sampled.rewards.sum() == sampled.observations["returns"][-1].sum()


async def test_an_algorithms_name_gives_a_pool_the_policies_that_training_begins_with():
    async with asyncrl.open_pool(env=games.Factory, policy="ppo", workers=1, envs=2) as pool:
        assert {name.split("/")[0] for name in pool.weights} == {"pick", "set"}
        [chunks] = await pool.call("sample", steps=30)
    columns = asyncrl.to_columns(chunks)
    assert columns["extras"]["pick"]["log_prob"].shape == (30, 1)
    assert set(columns["actions"]) == {("pick", 0), ("set", 0)}


async def test_an_object_gets_joint_rows_but_a_class_must_be_a_whole_policy():
    class Apart:
        def __init__(self, spec=None):
            pass

        def act(self, rows, state, explore):
            left = np.zeros(len(rows.observation["present"]), int)
            return Decision({"agent_0": left, "agent_1": left + 1})

    async with asyncrl.open_sampler(env=CartPoles, workers=0, policy=Apart()) as sampler:
        [episode] = await sampler.sample(episodes=1)
    assert {agent: set(own) for agent, own in episode.actions.items()} == {
        "agent_0": {0},
        "agent_1": {1},
    }
    with pytest.raises(asyncrl.UsageError, match="needs the method initial_state"):
        async with asyncrl.open_sampler(env=CartPoles, workers=0, policy=Apart):
            pass
