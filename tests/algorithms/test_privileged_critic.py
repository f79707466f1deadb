"""`model.critic_only`: the critic reads those entries, and nothing that acts does."""

import dataclasses

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.algorithms.iql import IQL
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.td3 import TD3
from asyncrl.algorithms.xqc import XQC
from asyncrl.deploy.onnx import to_onnx
from tests import batches
from tests.deploy.test_server import connect


class Luck(gymnasium.Env):
    """One step, which pays the hidden luck, and 1 more for copying the sign."""

    observation_space = spaces.Dict(sign=spaces.Box(-1, 1, (1,)), luck=spaces.Box(2, 30, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.luck = self.np_random.choice([-1, 1]), self.np_random.uniform(2, 30)
        return {"sign": [self.sign], "luck": [self.luck]}, {}

    def step(self, action):
        reward = self.luck + (action == (self.sign > 0))
        return {"sign": [0], "luck": [2]}, reward, True, False, {}


def with_x(observation, x):
    return observation | {"x": np.full_like(observation["x"], x)}


@pytest.mark.parametrize("kind", [PPO, TD3, SAC, XQC, IQL])
@pytest.mark.parametrize("model", [{}, {"shared": True}])
def test_the_loss_depends_on_the_entries_and_no_action_does(kind, model):
    model = model | {"critic_only": ["x"]}
    spec = batches.make_spec(batches.BOX, model, has_picture=True)
    make = batches.unrolls if kind is PPO else batches.transitions
    batch = make(spec)
    reversed_x = batch.observation | {"x": batch.observation["x"][..., ::-1].copy()}
    learner = kind(spec)
    loss = next(learner.learn(batch))["loss"]
    other = next(kind(spec).learn(dataclasses.replace(batch, observation=reversed_x)))["loss"]
    assert not torch.equal(loss, other)

    policy, rows = kind.policy(spec), batches.rows(spec, 5)
    policy.set_weights(learner.weights())
    poisoned = dataclasses.replace(rows, observation=with_x(rows.observation, np.nan))
    actions = [policy.act(own, (), False).action for own in (rows, poisoned)]
    np.testing.assert_array_equal(*actions)


@pytest.mark.anyio
async def test_a_critic_that_sees_the_luck_explains_the_return_and_no_caller_needs_it(tmp_path):
    settings = {"env": Luck, "workers": 0, "seed": 0, "stop": {"iterations": 12}}
    settings |= {"learn": {"unroll": 32, "lr": 3e-3}, "wrappers": ["RecordEpisodeStatistics"]}
    blind = await asyncrl.train(**settings, model={"ignore": ["luck"]}, dir=tmp_path / "blind")
    result = await asyncrl.train(**settings, model={"critic_only": ["luck"]}, dir=tmp_path / "run")
    assert result.metrics["value_loss"] < blind.metrics["value_loss"] / 5

    policy = asyncrl.load_policy(result.dir)
    assert [policy.predict({"sign": [sign]})[0] for sign in (-1, 1)] == [0, 1]
    with pytest.raises(asyncrl.UsageError, match="sign"):
        policy.predict({"luck": [3]})
    async with asyncrl.open_deployment(result.dir) as agent:
        assert await agent.act({"sign": [1]}) == 1
    async with asyncrl.open_server(result.dir, listen="0") as server, connect(server) as client:
        assert "luck" not in client.greeting["observation_space"]
        assert await client.ask({"sign": np.float32(-1).tobytes()}) == {"action": 0}
    inputs = onnxruntime.InferenceSession(to_onnx(policy)).get_inputs()
    assert [entry.name for entry in inputs] == ["observation/sign"]


class Sensor(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation | {"sign": np.sign(np.float32(observation["luck"]) - 16)}


@pytest.mark.anyio
async def test_a_wrapper_that_may_read_the_entries_is_never_given_made_up_ones(tmp_path):
    settings = {"env": Luck, "wrappers": [Sensor], "model.critic_only": ["luck"], "workers": 0}
    await asyncrl.train(**settings, learn={"unroll": 4}, stop={"iterations": 1}, dir=tmp_path)
    async with asyncrl.open_deployment(tmp_path) as agent:
        with pytest.raises(asyncrl.UsageError, match="luck"):
            await agent.act({"sign": [1]})
        assert await agent.act({"sign": [1], "luck": [20]}) in (0, 1)
    async with asyncrl.open_deployment(tmp_path, wrappers=[]) as agent:
        assert await agent.act({"sign": [1]}) in (0, 1)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("names", "complaint"), [(["lock"], "Did you mean 'luck'"), (["luck", "sign"], "nothing to")]
)
async def test_names_that_cannot_be_meant_are_refused(tmp_path, names, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(env=Luck, workers=0, model={"critic_only": names}, dir=tmp_path)
