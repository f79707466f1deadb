"""What trains in bfloat16, and what stays float32. Torch emulates it on a CPU that lacks it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

import asyncrl
from asyncrl.algorithms.ppo import PPO
from asyncrl.config.schema import ModelSettings
from asyncrl.data import AgentSpec, Rows
from asyncrl.data.trees import tree_map
from asyncrl.engine.target import Target
from asyncrl.nets.dense import dense
from asyncrl.nets.observed import Observed
from tests.tasks import Spot

STACK, PHOTO = (spaces.Box(0, 255, shape, np.uint8) for shape in [(4, 44, 44), (40, 48, 3)])


def pretend_cpu_has(features, monkeypatch):
    monkeypatch.setattr("asyncrl.nets.precision.this_cpu", lambda: Target("", features, "none"))


@pytest.fixture(autouse=True)
def cpu_with_bfloat16(monkeypatch):
    pretend_cpu_has("+avx2,+avx512bf16", monkeypatch)


class HalfProducts(TorchDispatchMode):
    """Counts the convolutions and the dense layers that are computed in bfloat16."""

    def __init__(self):
        super().__init__()
        self.counts = {torch.ops.aten.convolution: 0, torch.ops.aten.addmm: 0}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in self.counts:
            self.counts[function.overloadpacket] += result.dtype == torch.bfloat16
        return result


def make_spec(space, **model):
    return AgentSpec(space, spaces.Discrete(4), ModelSettings(**model).model_dump(), {}, seed=0)


def sample(space):
    space.seed(0)
    return tree_map(lambda *values: np.stack(values), *(space.sample() for _ in range(8)))


def run_network(agent, observation):
    features = agent.tensor(agent.inputs(observation, 8))
    return agent.network(Observed(features, agent.inputs.encoded(observation), None))


@pytest.mark.parametrize(
    ("space", "model", "expected"),
    [
        (STACK, {}, (3, True)),
        (PHOTO, {"shared": True}, (3, True)),
        (spaces.Dict(eyes=PHOTO, angle=spaces.Box(-1, 1, (2,))), {}, (3, False)),
        (PHOTO, {"bfloat16": False}, (0, False)),
        (spaces.Box(0, 10, (40, 48, 1)), {}, (0, False)),
        (spaces.Box(0, 255, (20, 24, 3), np.uint8), {}, (0, False)),
    ],
)
def test_only_pictures_are_rounded_to_bfloat16(space, model, expected, monkeypatch):
    def spy(*arguments, has_rounded_inputs, **keywords):
        rounded.add(has_rounded_inputs)
        return dense(*arguments, has_rounded_inputs=has_rounded_inputs, **keywords)

    agent, rounded = PPO(make_spec(space, **model)), set()
    monkeypatch.setattr("asyncrl.nets.actor_critic.dense", spy)
    with HalfProducts() as products:
        _, value = run_network(agent, sample(space))
    assert (sum(products.counts.values()), *rounded) == expected and value.dtype == torch.float32


def test_a_cpu_without_the_instructions_keeps_to_float32(monkeypatch):
    pretend_cpu_has("+avx2,-avx512bf16", monkeypatch)
    agent = PPO(make_spec(PHOTO))
    with HalfProducts() as products:
        run_network(agent, sample(PHOTO))
    assert not any(products.counts.values())


@pytest.mark.parametrize("space", [STACK, PHOTO])
def test_values_and_gradients_are_near_those_of_float32(space):
    values, gradients = [], []
    for bfloat16 in (True, False):
        agent = PPO(make_spec(space, bfloat16=bfloat16))
        values.append(run_network(agent, sample(space))[1])
        gradients.append(agent.optimizer.gradient(values[-1].square().mean()))
    torch.testing.assert_close(*values, atol=0.02, rtol=0)
    assert gradients[0].dtype == torch.float32
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


class Hooked(PPO):
    """Has a network of its own, so that its policy acts through a copy of the learner."""

    def __init__(self, spec):
        super().__init__(spec)
        self.network.action.register_forward_hook(lambda layer, inputs, output: 2 * output)


@pytest.mark.parametrize("algorithm", [PPO, Hooked])
def test_a_policy_acts_in_float32(algorithm):
    spec = AgentSpec(**vars(make_spec(STACK)) | {"find_algorithm": lambda: algorithm})
    policy, flags = algorithm.policy(spec), np.zeros((3, 8), bool)
    policy.set_weights(algorithm(spec).weights())
    assert (policy.learner is not None) == (algorithm is Hooked)
    with HalfProducts() as products:
        policy.act(Rows(np.arange(8), sample(STACK), np.zeros(8), *flags), (), explore=True)
    assert not any(products.counts.values())


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_run_may_resume_in_another_precision(tmp_path):
    settings = {"env": Spot, "env_config.zoom": 2, "envs": 2, "workers": 0, "dir": tmp_path}
    settings["learn"] = {"unroll": 8, "epochs": 1}
    await asyncrl.train(**settings, stop={"iterations": 1})
    result = await asyncrl.train(**settings, stop={"iterations": 2}, model={"bfloat16": False})
    assert result.metrics["iterations"] == 2
