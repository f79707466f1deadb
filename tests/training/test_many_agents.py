import sys

import pytest

import asyncrl
from asyncrl.config.registry import find_env
from asyncrl.config.sources import read_config
from asyncrl.envs.cartpoles import CartPoles
from asyncrl.storage import checkpoints
from asyncrl.wire import encode
from tests import games
from tests.runs import call, in_turn, on_asyncio, on_trio, read_lines
from tests.simulators import Guess

pytestmark = pytest.mark.anyio
TINY = {"envs": 2, "workers": 0, "learn": {"unroll": 8, "epochs": 1}, "faults.restart": False}
ONCE = TINY | {"stop": {"iterations": 1}}


def weights_of(source, policy):
    weights = checkpoints.find(source).snapshot.weights
    return encode({n: weights[n] for n in sorted(weights) if n.startswith(f"{policy}/")})


@pytest.mark.slow
@in_turn(
    ("env", "settings"),
    [
        (games.ParallelWages, {"workers": 0, "learn.max_lag": 0}),
        (games.ParallelWages, {"workers": 1, "env_config.fails_every": 23}),
        (games.TurnWages, {"workers": 2, "policy_map": {"b": "one", "*": "other"}}),
        (games.TurnWages, {"workers": 0, "env_config.fails_every": 23, "learn.unroll": 1}),
        (games.AwaitedWages, {"workers": 1, "learn.max_lag": 3}),
    ],
)
async def test_each_reward_reaches_its_action_as_agents_come_and_go(tmp_path, env, settings):
    common = {"algo": games.Auditor, "envs": 4, "seed": 0, "stop": {"episodes": 60}}
    row = (await asyncrl.train(env=env, dir=tmp_path, **common, **settings)).metrics
    faults = read_lines(tmp_path / "faults.jsonl")
    assert all("the market crashed" in fault["what"] for fault in faults)
    assert bool(faults) == ("env_config.fails_every" in settings)
    assert sum(value for name, value in row.items() if name.endswith("/steps")) > 100


@pytest.mark.slow
@on_asyncio
async def test_two_policies_both_learn_and_have_their_own_metrics(tmp_path):
    def outer():
        return lambda agent: f"pol{agent[-1]}"

    async with asyncrl.open_run(
        env=CartPoles, dir=tmp_path, policy_map=outer(), seed=0, workers=1, every={"log": 0.1}
    ) as run:
        async for row in run:
            own = [row.get(f"policy/pol{n}/episode_return", 0) for n in (0, 1)]
            if min(own) > 60:
                break
    assert sum(own) == pytest.approx(row["episode_return"])
    assert row["policy/pol0/loss"] != row["policy/pol1/loss"]
    table = {"agent_0": "pol0", "agent_1": "pol1"}
    assert read_config(tmp_path / "config.yaml").values["policy_map"] == table
    assert "Episode #2: reward: " in call("evaluate", tmp_path, "--episodes", 2)[0]


async def test_policies_may_be_frozen_random_or_unused(tmp_path):
    policies = {"a": {}, "b": {"frozen": True}, "c": {"random": True}, "unused": None}
    settings = {"env": CartPoles, "env_config.agents": 3, "policies": policies, "dir": tmp_path}
    table = {"agent_0": "a", "agent_1": "b", "agent_2": "c"}
    first = await asyncrl.train(**ONCE, **settings, policy_map=table)
    second = await asyncrl.train(dir=tmp_path, stop={"episodes": 10})
    changed = [weights_of(first.checkpoint, n) != weights_of(second.checkpoint, n) for n in "ab"]
    assert changed == [True, False] and weights_of(tmp_path, "c") == encode({})
    assert all(second.metrics[f"policy/{name}/episode_return"] > 0 for name in "abc")
    with pytest.raises(asyncrl.UsageError, match="this run began with the policies"):
        await asyncrl.train(dir=tmp_path, policy_map={"*": "a"}, stop={"episodes": 99})
    with pytest.raises(asyncrl.UsageError, match="keeps the checkpoint's policies"):
        await asyncrl.evaluate(tmp_path, policies={"a": {"random": True}})


async def test_default_policies_may_differ_in_what_they_ignore_and_be_frozen_later(tmp_path):
    first = await asyncrl.train(**ONCE, env=games.Unequal, dir=tmp_path, model={"ignore": ["said"]})
    await asyncrl.train(dir=tmp_path, policies={"b": {"frozen": True}}, stop={"iterations": 3})
    changed = [weights_of(first.checkpoint, n) != weights_of(tmp_path, n) for n in "ab"]
    assert changed == [True, False]
    assert len((await asyncrl.evaluate(tmp_path, against=first.checkpoint)).returns) == 10


@pytest.mark.slow
@in_turn(
    ("env", "wages"),
    [(games.Shuffled, {"a": 1, "b": 5}), (games.Abrupt, {"pick/0": 5, "set/0": -1})],
)
async def test_each_agent_gets_its_own_reward_from_a_careless_env(tmp_path, env, wages):
    table = {agent: f"paid{wage}" for agent, wage in wages.items()}
    settings = TINY | {"env": env, "workers": 2, "policy_map": table, "stop": {"episodes": 60}}
    row = (await asyncrl.train(**settings, dir=tmp_path, window=60)).metrics
    assert all(row[f"policy/paid{wage}/episode_return"] == wage for wage in wages.values())
    await asyncrl.evaluate(tmp_path, episodes=2, out=tmp_path / "out")
    assert all(episode.terminated for episode in asyncrl.read_episodes(tmp_path / "out"))


@pytest.mark.slow
@on_asyncio
async def test_a_structured_env_gets_a_policy_for_each_sub_step(tmp_path):
    stop = {"policy/set/episode_return": -0.35, "steps": 40_000}
    settings = {"seed": 0, "window": 200, "workers": 0, "faults.restart": False, "stop": stop}
    result = await asyncrl.train(env=games.Factory, dir=tmp_path, learn={"unroll": 31}, **settings)
    assert result.reason == "policy/set/episode_return"
    policy = asyncrl.load_policy(tmp_path)
    assert policy.predict([0.7], actor=("set", 0))[0] > policy.predict([-0.7], actor="set/0")[0]
    seen = {"observation": [0, 0, 0], "action_mask": [0, 0, 1]}
    assert policy.predict(seen, actor=("pick", 0))[0] == 2
    with pytest.raises(asyncrl.UsageError, match="Give actor=, as one of pick/0, set/0"):
        policy.predict([0.7])


@pytest.mark.parametrize(
    ("anyio_backend", "env", "memory"),
    [
        ("asyncio", "classic/tictactoe-v3", "gru"),
        ("trio", "pettingzoo.classic.tictactoe_v3", "none"),
        ("asyncio", "mpe2:simple_spread_v4", "none"),
        ("trio", "mpe/simple_speaker_listener_v4", "lstm"),
    ],
)
async def test_pettingzoos_envs_go_by_id_or_module(tmp_path, env, memory):
    await asyncrl.train(env=env, dir=tmp_path, model={"memory": memory}, **ONCE)
    scores = await asyncrl.evaluate(tmp_path, episodes=4, explore=True)
    assert min(scores.lengths) >= 5  # A move that the mask forbids would end a game sooner.
    policy_map = checkpoints.find(tmp_path).spaces.policy_map
    assert policy_map.policies == (["listener", "speaker"] if "speaker" in env else ["shared"])


async def test_an_attribute_is_set_beneath_pettingzoos_wrappers(tmp_path):
    settings = TINY | {"env": "mpe/simple_spread-v4", "dir": tmp_path, "stop": {}}
    async with asyncrl.open_run(**settings) as run:
        await run.set_attr("max_cycles", 3)
        async for row in run:
            if row["episode_length"] == 3:
                break
        assert await run.get_attr("max_cycles") == [3, 3]


@pytest.mark.slow
@on_trio
async def test_a_match_swaps_sides_and_counts_the_outcomes(tmp_path):
    settings = TINY | {"env": games.Bidding, "seed": 0, "learn": {"unroll": 64, "lr": 0.01}}
    await asyncrl.train(**settings, dir=tmp_path / "a", stop={"iterations": 10})
    other = {"algo": "impala", "model.hidden": [4], "learn": {"lr": 0.02}}
    await asyncrl.train(**settings | other, dir=tmp_path / "b", stop={"iterations": 60})
    assert asyncrl.load_policy(tmp_path / "a").predict(0)[0] == 2

    scores = await asyncrl.evaluate(tmp_path / "a", against="random", episodes=201)
    assert scores.wins > scores.draws > scores.losses == 0 and scores.wins + scores.draws == 201
    duel = {"against": tmp_path / "b", "episodes": 4, "out": tmp_path / "games", "workers": 1}
    scores = await asyncrl.evaluate(tmp_path / "a", **duel, env_config={"biased": True})
    assert (scores.returns, scores.wins, scores.losses) == ([-1, -1, 1, 1], 2, 2)
    assert [game.id for game in asyncrl.read_episodes(tmp_path / "games")] == [0, 1, 2, 3]


@on_asyncio
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"policy_map": {"agent_0": "a"}}, "no policy for agent_1"),
        ({"policy_map": {"agnet_0": "a", "agent_1": "b"}}, "no policy for agent_0"),
        ({"model.ignore": ["x"]}, "no agent has the 'x'"),
        ({"stop": {"policy/shared/episode_retrun": 1}}, "mean 'policy/shared/episode_return'"),
        ({"policy_map": lambda agent: 1 / 0}, "raised ZeroDivisionError"),
        ({"policy_map": lambda agent: "a/b"}, "Name a policy"),
        ({"policy_map": "a"}, "Give a table"),
        ({"policy_map": {"*": "pol"}, "policies": ["pol0"]}, "Did you mean 'pol0'"),
        ({"policies": ["pol0"]}, "Add a policy_map"),
        ({"policies.shared.frozen": True}, "Let one of them learn"),
        ({"env": games.Factory, "policy_map": {"*": "a"}}, "can't share the policy 'a'"),
        ({"env": Guess, "policies": ["a"]}, "are for PettingZoo envs"),
        ({"stop": {"policy/sharde/episode_return": 1}}, "Did you mean 'shared'"),
        ({"wrappers": ["FlattenObservation"]}, "is for one agent"),
        ({"faults.crash_reward": -1, "faults.restart": True}, "no one action"),
        ({"env_config.agents": 0}, "possible_agents"),
        ({"env": "json.decoder"}, "has no parallel_env"),
        ({"env": "classic/tictactoe-v9"}, "Did you mean 'classic/tictactoe-v3'"),
    ],
)
async def test_a_mistake_is_explained(tmp_path, settings, said):
    with pytest.raises(asyncrl.UsageError, match=said):
        await asyncrl.train(**ONCE | {"env": CartPoles, "dir": tmp_path} | settings)


@pytest.mark.parametrize(
    ("env", "missing"), [("classic/tictactoe-v3", "pettingzoo"), ("mpe/absent-v4", "mpe2")]
)
def test_an_id_whose_package_is_missing_says_what_to_install(env, missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(asyncrl.UsageError, match=f"(?i)install .*{missing}"):
        find_env(env, stored=False)


class FirstGameCrashes(games.Bidding):
    def step(self, actions):
        context = asyncrl.env_context()
        assert not (context.evaluation and context.index == 0 and context.restarts == 0)
        return super().step(actions)


async def test_a_crash_in_a_match_is_a_loss_and_costs_no_other_episode_its_file(tmp_path):
    await asyncrl.train(**ONCE, env=FirstGameCrashes, dir=tmp_path)
    own = {"against": "random", "episodes": 4, "out": tmp_path / "games", "faults.restart": True}
    scores = await asyncrl.evaluate(tmp_path, **own)
    assert scores.losses >= scores.crashed == 2
    assert [game.id for game in asyncrl.read_episodes(tmp_path / "games")] == [1, 3]
