"""What a subclass of a built-in algorithm writes is what runs, in the learner and in acting."""

import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.algorithms.a3c import A3C
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.td3 import TD3
from asyncrl.storage import checkpoints
from tests import cues, tasks

pytestmark = pytest.mark.anyio

QUICK = {"workers": 0, "learner.threads": 1, "seed": 0, "envs": 2, "faults.restart": False}
ON_POLICY = QUICK | {"learn.unroll": 16}
OFF_POLICY = QUICK | {"model.hidden": [8], "learn": {"warmup": 32, "batch": 8, "train_ratio": 8}}


class Predicts(PPO):
    def __init__(self, spec):
        super().__init__(spec)
        self.network.head = nn.Linear(4, 1)
        self.offset = nn.Parameter(torch.zeros(()))
        self.listed = [nn.Parameter(torch.zeros(()))]
        nn.init.zeros_(self.network.head.bias)

    def loss(self, rows):
        loss, metrics = super().loss(rows)
        guess = self.network.head(rows.observed.features) + self.offset + self.listed[0]
        return loss + (guess - 9).square().mean(), metrics


class Offsets:
    def __init__(self, spec):
        super().__init__(spec)
        self.offset = nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        loss, *rest = super().loss(batch)
        return loss + (self.offset - 9).square(), *rest

    def critic_loss(self, batch):
        loss, *rest = super().critic_loss(batch)
        return loss + (self.offset - 9).square(), *rest


class OffsetDQN(Offsets, DQN):
    pass


class OffsetTD3(Offsets, TD3):
    pass


class OffsetSAC(Offsets, SAC):
    pass


@pytest.mark.parametrize("algo", [Predicts, OffsetDQN, OffsetTD3, OffsetSAC])
async def test_added_parameters_train_and_are_saved(tmp_path, algo):
    env = {"env": cues.Cues}
    if algo in (OffsetTD3, OffsetSAC):
        env = {"env": cues.InUnits, "env_config.continuous": True}
    settings = ON_POLICY if algo is Predicts else OFF_POLICY
    first = await asyncrl.train(**env, algo=algo, dir=tmp_path, stop={"updates": 40}, **settings)
    before = checkpoints.find(tmp_path).snapshot.state["network"]
    assert before["added.offset"] > 0 and (
        algo is not Predicts or before["head.bias"] > 0 < before["added.listed_0"]
    )
    await asyncrl.train(dir=tmp_path, stop={"updates": first.metrics["updates"] + 1})
    after = checkpoints.find(tmp_path).snapshot.state["network"]
    assert after["added.offset"] > before["added.offset"]


class AlwaysThree:
    """Replaces `forward` on the object, with one that all but forbids the other actions."""

    def __init__(self, spec):
        super().__init__(spec)
        inner = self.network.forward

        def forward(observed):
            [log_probs], value = inner(observed)
            return [(log_probs + torch.tensor([0, 0, 0, 30])).log_softmax(-1)], value

        self.network.forward = forward


class ThreePPO(AlwaysThree, PPO):
    pass


class ThreeA3C(AlwaysThree, A3C):
    pass


class HookedPPO(PPO):
    def __init__(self, spec):
        super().__init__(spec)
        self.network.action.register_forward_hook(lambda *io: io[2] + torch.tensor([0, 0, 0, 30]))


class Favours(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 30 * (torch.arange(self.out_features) == 3)


class ThreeDQN(DQN):
    def __init__(self, spec):
        super().__init__(spec)
        self.network = Favours(self.size, 5)


class PaysForThree(cues.Cues):
    def pay(self, action):
        return float(action == 3)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        (ThreePPO, ON_POLICY),
        (ThreePPO, ON_POLICY | {"model.memory": "gru"}),
        pytest.param(ThreePPO, ON_POLICY | {"workers": 1}, marks=pytest.mark.slow),
        (ThreeA3C, ON_POLICY),
        (HookedPPO, ON_POLICY),
        (ThreeDQN, OFF_POLICY | {"learn.epsilon": 0}),
    ],
)
async def test_a_replaced_network_is_the_one_that_learns_and_acts(tmp_path, algo, settings):
    settings = settings | {"env": PaysForThree, "stop.updates": 20}
    row = (await asyncrl.train(algo=algo, dir=tmp_path, **settings)).metrics
    assert row["episode_return"] == 5 and row.get("entropy", 0) < 1e-3
    assert (await asyncrl.evaluate(tmp_path, explore=True, workers=0)).returns == [5] * 10
    assert asyncrl.load_policy(tmp_path).predict([1, 0, 0, 0])[0] == 3


class Saturates:
    def __init__(self, spec):
        super().__init__(spec)
        outputs = 2 if isinstance(self, SAC) else 1
        self.actor = nn.Sequential(nn.Linear(self.size, outputs), nn.Threshold(1e9, 9.0))
        self.critics = nn.Linear(self.size + 1, 1)


class SaturatedTD3(Saturates, TD3):
    pass


class SaturatedSAC(Saturates, SAC):
    pass


@pytest.mark.parametrize("algo", [SaturatedTD3, SaturatedSAC])
async def test_ordinary_modules_can_replace_an_actor_and_its_critics(tmp_path, algo):
    env = {"env": cues.InUnits, "env_config": {"continuous": True, "high": 7}}
    await asyncrl.train(**env, algo=algo, dir=tmp_path, stop={"updates": 10}, **OFF_POLICY)
    assert asyncrl.load_policy(tmp_path).predict([0, 0])[0] == pytest.approx([7])
    with pytest.raises(asyncrl.UsageError, match="can't be exported"):
        asyncrl.export(tmp_path, tmp_path / "policy.onnx")


class Contrary:
    def shape_rewards(self, batch):
        return -super().shape_rewards(batch)


class ContraryPPO(Contrary, PPO):
    pass


class ContraryDQN(Contrary, DQN):
    pass


@pytest.mark.parametrize(
    ("algo", "settings"), [(ContraryPPO, ON_POLICY), (ContraryDQN, OFF_POLICY)]
)
async def test_shaped_rewards_are_learned_from(tmp_path, algo, settings):
    settings = settings | {"stop.updates": 400, "learn.lr": 1e-2}
    await asyncrl.train(env=cues.InUnits, algo=algo, dir=tmp_path, **settings)
    assert (await asyncrl.evaluate(tmp_path)).returns == [-1] * 10


class Normalizes(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.learning, self.frozen = nn.BatchNorm1d(2), nn.BatchNorm1d(2).eval()
        self.dropout = nn.Dropout()

    def forward(self, observation):
        return self.dropout(self.learning(observation + 5)) + self.frozen(observation + 5)


@pytest.mark.parametrize("algo", ["ppo", "impala", "a3c", "dqn"])
async def test_an_encoders_batch_norm_learns_and_acting_has_no_dropout(tmp_path, algo):
    settings = (OFF_POLICY if algo == "dqn" else ON_POLICY) | {"model.encoder": Normalizes}
    await asyncrl.train(env=tasks.Recall, algo=algo, dir=tmp_path, stop={"updates": 40}, **settings)
    policy = asyncrl.load_policy(tmp_path)
    assert (policy.weights["encoder.module.learning.running_mean"] > 4).all()
    assert not policy.weights["encoder.module.frozen.running_mean"].any()
    rows = np.ones((8, 2), np.float32)
    assert len(np.unique(policy.inner.encoder.infer(rows), axis=0)) == 1
