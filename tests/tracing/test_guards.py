"""A traced learner does just what an untraced one does, whatever its subclass is up to."""

import dataclasses
import logging
import random
import time
from contextlib import ExitStack
from math import sqrt
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.utils.checkpoint import checkpoint

from asyncrl.algorithms.appo import APPO
from asyncrl.algorithms.ddpg import DDPG
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.settings import value_at
from asyncrl.algorithms.td3 import TD3
from asyncrl.data.trees import as_array
from asyncrl.nets.dense import MLP
from asyncrl.nets.ensemble import Ensemble
from asyncrl.tracing.cpu import trace_on_cpu
from examples.custom_loss import PenalizedPPO
from tests.batches import BOX, DISCRETE, make_spec, transitions, unrolls

WEIGHT = 1.0
EPOCHS = {"epochs": 3, "minibatch": 64}
FALLING = [[0, 0.3], [600, 0.01]]


def history(kind, spec, between=None, batches=6):
    global WEIGHT
    WEIGHT = 1.0
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    learner, steps = kind(spec), []
    make_batch = unrolls if issubclass(kind, PPO) else transitions
    for number in range(batches):
        if between and number == batches // 2:
            between(learner)
        batch = dataclasses.replace(make_batch(spec, number % 2), env_steps=100 * number)
        steps += [
            {n: as_array(x).astype(float) for n, x in s.items()} for s in learner.learn(batch)
        ]
    return learner, [steps, learner.save_modules()]


def compare(kind, action=DISCRETE, model=None, learn=None, between=None):
    """Hold a traced learner equal to an untraced one, and return the first."""
    specs = (make_spec(action, model, learn, trace=trace) for trace in (True, False))
    (traced, ours), (_, theirs) = (history(kind, spec, between) for spec in specs)
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-4)
    return traced


@pytest.mark.parametrize(
    ("kind", "action", "model", "learn"),
    [
        (PPO, DISCRETE, {}, EPOCHS | {"clip": FALLING, "entropy": FALLING, "lr": 0.01}),
        (PPO, BOX, {"shared": True, "temperature": 2.0}, EPOCHS),
        (PPO, BOX, {"distributions": {"Box": "squashed_gaussian"}}, EPOCHS | {"entropy": 0.1}),
        (PPO, spaces.MultiDiscrete([2, 5]), {}, EPOCHS),
        (PPO, spaces.MultiBinary(3), {}, EPOCHS),
        (PPO, DISCRETE, {"memory": "lstm"}, {"epochs": 3, "minibatch": 128}),
        (APPO, BOX, {"memory": "gru"}, {"epochs": 3, "minibatch": 128}),
        (PenalizedPPO, DISCRETE, {}, EPOCHS),
        (DQN, DISCRETE, {}, {"target_every": 2, "huber": 0.5, "lr": [[0, 0.01], [600, 0.001]]}),
        (DDPG, BOX, {}, {"tau": 0.5, "lr": 0.01}),
        (TD3, BOX, {}, {"tau": 0.5, "lr": 0.01}),
        (SAC, BOX, {"activation": "relu"}, {"tau": 0.5, "lr": 0.01}),
    ],
)
def test_the_algorithms_are_traced(kind, action, model, learn):
    tracer = compare(kind, action, model, learn).tracer
    assert tracer.runs >= 4 and tracer.obstacle is None


def adding(term):
    """Return a DQN that adds `term(self, value)` to its loss."""

    class Adds(DQN):
        def __init__(self, spec):
            super().__init__(spec)
            self.factor, self.seen, self.table = 1.0, [], np.ones(1)
            self.python_rng, self.scale = random.Random(0), torch.ones(())
            self.head = MLP([1, 4, 1], "tanh", self.engine)

        def loss(self, batch):
            loss, value, error = super().loss(batch)
            return loss + term(self, value), value, error

    return Adds


def count(self, value):
    self.factor += 1
    return self.factor * value.mean()


def count_globally(self, value):
    global WEIGHT
    WEIGHT += 1
    return WEIGHT * value.mean()


def remember(self, value):
    self.seen.append(value.detach().mean())
    return sum(self.seen)


def average_by_data(self, value):
    self.scale.data = (self.scale.data + value.detach().mean()) / 2
    return self.scale * value.mean()


def accumulate_gradients(self, value):
    self.head(value.detach()[:, None]).mean().backward()
    return self.head.layers[0].bias.grad.sum() * value.mean()


def pack(self, value):
    lengths = 1 + (value[:4] > 0).long()
    return nn.utils.rnn.pack_padded_sequence(value.view(-1, 4), lengths, False, False).data.sum()


def import_late(self, value):
    from random import random

    return random() * value.mean()


@pytest.mark.parametrize(
    "term",
    [
        count,
        count_globally,
        remember,
        import_late,
        average_by_data,
        pack,
        lambda self, value: value.mean() * torch.tensor([value.detach()[0], 0]).max(),
        lambda self, value: value.mean() * torch.Tensor([value.detach()[0]])[0],
        lambda self, value: value.tensor_split(1 + (value[:1] > 0).long())[0].sum(),
        lambda self, value: (value.sgn() * value).mean(),
        lambda self, value: value.mean() * torch.rand((), generator=torch.Generator()),
        lambda self, value: checkpoint(nn.functional.dropout, value, use_reentrant=False).mean(),
        lambda self, value: value.mean() * self.rng.random(),
        lambda self, value: value.mean() * self.python_rng.random(),
        lambda self, value: value.mean() * np.random.rand(),
        lambda self, value: value.mean() * random.random(),
        lambda self, value: value.mean() * (time.time() > 0),
        lambda self, value: value.mean() * float(self.table[0]),
        lambda self, value: value.mean() * float(self.inputs.weights()["observation.mean"][0]),
        lambda self, value: value.mean() * self.scale_rewards.moments.std,
        lambda self, value: value.mean() * value.detach().mean().item(),
        lambda self, value: value.mean() * float(value.detach().numpy()[0]),
        lambda self, value: value.mean() * value.tolist()[0],
        lambda self, value: value.mean() if value[0] > 0 else value.sum(),
        lambda self, value: value[value > 0].sum(),
        lambda self, value: print(end="") or 0,
        lambda self, value: value.mean() * self.updates,
        lambda self, value: value.mean() * value_at(FALLING, self.env_steps),
    ],
)
def test_a_loss_that_a_trace_would_get_wrong_is_run_as_it_is(term):
    assert compare(adding(term)).tracer.runs == 0


def test_gradients_that_are_left_to_accumulate_do():
    compare(adding(accumulate_gradients))


@pytest.mark.parametrize(
    "between",
    [
        lambda sac: setattr(sac.targets["critics"], "network", sac.critics),
        lambda sac: sac.targets["critics"].network.register_forward_hook(lambda *io: io[2] + 5),
        lambda sac: setattr(sac.targets["critics"].network.bias2, "data", torch.ones(2, 1, 1)),
        lambda sac: sac.critics.weight0.register_hook(lambda gradient: -gradient),
        lambda sac: sac.actor.register_full_backward_pre_hook(lambda module, own: (-own[0],)),
    ],
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_change_to_what_only_built_in_code_reads_is_followed(between):
    compare(SAC, BOX, learn={"lr": 0.01}, between=between)


def test_a_hook_for_every_module_is_followed():
    def double(module, inputs, output):
        return 2 * output if isinstance(module, nn.Linear) else None

    results = []
    for engine in ("kernels", "torch"):
        with ExitStack() as hooks:
            register = nn.modules.module.register_module_forward_hook
            spec = make_spec(DISCRETE, learn=EPOCHS, engine=engine)
            results.append(history(PPO, spec, lambda _: hooks.enter_context(register(double)))[1])  # noqa: B023
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


def test_a_subclass_may_give_an_update_anything_and_get_tensors_or_numbers_back():
    class Listed(DQN):
        def action_columns(self, batch):
            return super().action_columns(batch) | {"noise": [batch.env_steps]}

        def loss(self, batch):
            loss, *rest = super().loss(batch)
            return loss + batch.noise[0], *rest

    class Clamps(DQN):
        def learn(self, batch):
            [metrics] = super().learn(batch)
            yield metrics | {"priorities": metrics["priorities"].clamp(max=1)}

    class Plain(PPO):
        def update(self, rows, lr):
            return {name: float(x) for name, x in super().update(rows, lr).items()}

    assert not compare(Listed).tracer.runs and compare(Clamps).tracer.runs
    assert not compare(Plain, learn=EPOCHS).tracer.runs


def set_weight(learner):
    global WEIGHT
    WEIGHT = 50.0


def patch_the_instance(learner):
    learner.values = lambda outputs: 3 * DQN.values(learner, outputs)


@pytest.mark.parametrize(
    "between",
    [
        set_weight,
        patch_the_instance,
        lambda learner: setattr(learner, "factor", 50.0),
        lambda learner: setattr(type(learner), "values", lambda self, outputs: outputs[0, :, :3]),
        lambda learner: setattr(learner, "scale", torch.tensor(50.0)),
        lambda learner: learner.scale.fill_(50),
        lambda learner: setattr(learner.scale, "data", torch.tensor(50.0)),
        lambda learner: learner.seen.append(50),
        lambda learner: learner.head.register_forward_hook(lambda *io: io[2] + 50),
        lambda learner: setattr(learner.head, "activation", "relu"),
        lambda learner: setattr(learner.head.layers[1].bias, "data", torch.tensor([50.0])),
        lambda learner: learner.load_modules({n: x / 2 for n, x in learner.save_modules().items()}),
    ],
)
def test_a_change_between_updates_is_followed(between):
    def term(self, value):
        factor = WEIGHT * sqrt(self.factor) * self.scale + sum(self.seen)
        return factor * self.head(value[:, None]).square().mean()

    specs = [make_spec(DISCRETE, trace=trace) for trace in (True, False)]
    (traced, ours), (_, theirs) = (history(adding(term), spec, between) for spec in specs)
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-4)
    assert traced.tracer.runs >= 3, traced.tracer.obstacle


def test_torchs_own_layers_with_their_state_are_traced():
    class Normalizes(SAC):
        def __init__(self, spec):
            super().__init__(spec)
            layers = nn.Linear(self.size + 2, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2)
            self.critics = nn.Sequential(*layers, nn.GELU(), nn.Linear(8, 1))

    tracer = compare(Normalizes, BOX).tracer
    assert tracer.runs == 5, tracer.obstacle


@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_normalized_critics_are_traced(kind):
    class Normalizes(TD3):
        def __init__(self, spec):
            super().__init__(spec)
            sizes = self.size + 2, 1
            self.critics = Ensemble(*sizes, spec.model, self.generator, self.engine, 2, kind)
            for number in range(2):  # Adam would make whole steps of their gradients' rounding.
                self.critics.get_parameter(f"bias{number}").requires_grad_(False)

    tracer = compare(Normalizes, BOX).tracer
    assert tracer.runs == 4, tracer.obstacle


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda self, value: self.rng.random(), "could read rng, a Generator"),
        (lambda self, value: self.updates, "keeps changing"),
    ],
)
def test_tracing_that_does_not_pay_is_soon_given_up_and_the_run_says_why(term, reason, caplog):
    caplog.set_level(logging.INFO, "asyncrl")
    with mock.patch("asyncrl.nets.traces.trace_on_cpu", wraps=trace_on_cpu) as trace:
        history(adding(term), make_spec(DISCRETE), batches=60)
    [message] = caplog.messages
    assert trace.call_count == 16 and reason in message
