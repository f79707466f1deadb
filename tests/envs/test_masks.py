"""A mask is obeyed wherever the env keeps it. The env raises at any action that it forbids."""

from functools import partial

import gymnasium
import pytest

import asyncrl
from tests.cues import Masked
from tests.runs import call

pytestmark = pytest.mark.anyio

STRICT = {"workers": 0, "envs": 2, "faults.restart": False, "learn.unroll": 8, "learner.threads": 1}
STACK = {"FrameStackObservation": {"stack_size": 3}}
PLACES = {
    "method": {"env_config": {"where": "method"}},
    "info": {},
    "info, by name": {"env_config": {"key": "legal"}, "model.mask": "legal"},
    "key": {"env_config": {"where": "observation", "key": "mask"}, "model.mask": "mask"},
    "flattened": {"env_config": {"where": "observation"}, "wrappers": ["FlattenObservation"]},
    "stacked": {"env_config": {"where": "observation"}, "wrappers": [STACK]},
}


@pytest.mark.parametrize("place", PLACES)
async def test_it_holds_in_training_evaluation_sampling_and_deployment(tmp_path, place):
    own = {"env": Masked, **PLACES[place]}
    result = await asyncrl.train(**own, **STRICT, dir=tmp_path, stop={"episodes": 10})
    assert result.metrics["episode_return"] == 5
    assert (await asyncrl.evaluate(tmp_path, explore=True)).returns == [5] * 10
    for policy in (None, asyncrl.load_policy(tmp_path)):
        async with asyncrl.open_sampler(**own, policy=policy, workers=0, envs=2) as sampler:
            episodes = await sampler.sample(episodes=4)
        assert {sum(episode.rewards) for episode in episodes} == {5}
    env = Masked(**own.get("env_config", {}))
    observation, info = env.reset(seed=0)
    with asyncrl.open_blocking_deployment(tmp_path, explore=True) as agent:
        for _ in range(4):
            info = {"action_mask": env.mask()} if place == "method" else info
            observation, _, _, _, info = env.step(agent.act(observation, info=info))


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {"learn.warmup": 16, "learn.batch": 8, "model.hidden": [8], "wrappers": [STACK]}),
        ("a3c", {}),
        ("es", {"learn.batch": 2}),
    ],
)
async def test_other_kinds_of_algorithm_obey_it(tmp_path, algo, settings):
    own = STRICT | settings | {"stop.updates": 8}
    assert (await asyncrl.train(env=Masked, algo=algo, dir=tmp_path, **own)).metrics["episodes"]


def vector_of(where, mode, num_envs):
    return gymnasium.vector.SyncVectorEnv([partial(Masked, where)] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("where", ["info", "method"])
async def test_it_holds_in_a_native_vector_env(tmp_path, where, mode):
    own = {"env": partial(vector_of, where, mode), "vectorize": "vector_entry_point"}
    result = await asyncrl.train(**own, **STRICT, dir=tmp_path, stop={"iterations": 3})
    assert result.metrics["episode_return"] == 5


async def test_a_random_policy_for_the_envs_own_spaces_obeys_it():
    env = Masked()
    policy = asyncrl.RandomPolicy(env.observation_space, env.action_space)
    async with asyncrl.open_evaluator(policy, env=Masked, workers=0) as evaluator:
        assert (await evaluator.evaluate()).returns == [5] * 10


async def test_a_policy_that_needs_a_mask_refuses_to_act_without(tmp_path):
    await asyncrl.train(env=Masked, **STRICT, dir=tmp_path, stop={"iterations": 1})
    policy, blank = asyncrl.load_policy(tmp_path), [0, 0, 0, 0]
    assert policy.predict(blank, mask=[0, 0, 1, 0])[0] == 2
    with pytest.raises(asyncrl.UsageError, match="Give that as mask="):
        policy.predict(blank)
    with asyncrl.open_blocking_deployment(policy) as agent:
        for info in (None, {"action_mask": [1, 0]}):
            with pytest.raises(asyncrl.UsageError, match="with 4 entries, as info="):
                agent.act(blank, info=info)
        assert agent.act(blank, info={"action_mask": [0, 1, 0, 0]}) == 1


class Lenient(Masked):
    def pay(self, action):
        return 0.0


class TooShort(Masked):
    def mask(self):
        return super().mask()[:3]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": Masked, "model.mask": "action_msk"}, "Did you mean 'action_mask'"),
        ({"env": TooShort}, "has 3 entries"),
        ({"env": Lenient, "env_config.where": "step"}, "Return it from reset too"),
        ({"env": "Pendulum-v1", "model.mask": "mask"}, "no choice to mask"),
    ],
)
async def test_a_mask_that_cannot_be_obeyed_is_refused(tmp_path, settings, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(**settings, **STRICT, dir=tmp_path, stop={"iterations": 1})


async def test_it_can_be_turned_off(tmp_path):
    own = {"model.mask": False, "stop.iterations": 1}
    await asyncrl.train(env=Lenient, dir=tmp_path, **own, **STRICT)
    assert asyncrl.load_policy(tmp_path).observation_space == Lenient().observation_space


@pytest.mark.parametrize("where", ["observation", "info"])
@pytest.mark.slow
def test_check_finds_one_that_goes_unused(where):
    config = f"env_config={{where: {where}, key: legal_moves}}"
    out, _ = call("check", "tests.cues:Masked", "--set", config, status=1)
    assert "--set model.mask=legal_moves" in out
    out, _ = call("check", "tests.cues:Masked", "--set", config, "--set", "model.mask=legal_moves")
    assert "goes unused" not in out
