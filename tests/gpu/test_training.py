"""Whole runs on a real GPU. The table of what combines is also run there, by test_features.py."""

import os
import subprocess
import sys

import gymnasium
import pytest
import torch
from gymnasium import spaces
from torch import nn

import asyncrl
from asyncrl.algorithms.sac import SAC
from asyncrl.storage import checkpoints
from tests.batches import BOX, make_spec, transitions
from tests.runs import ROOT, read_lines
from tests.tasks import Recall, Spot

pytestmark = [pytest.mark.anyio, pytest.mark.gpu]
ON_GPU = {"device": "cuda", "seed": 0, "workers": 1, "faults.restart": False}
PICTURES = {"env": Spot, "env_config.zoom": 2, "window": 200}
RECALL = {
    "env": Recall,
    "envs": 32,
    "window": 200,
    "learn": {"unroll": 16, "epochs": 4, "lr": 3e-3},
}
DQN = {"algo": "dqn", "learn": {"warmup": 100, "epsilon": 0.02, "batch": 32}}
PPO = {"learn": {"unroll": 32, "epochs": 4}}
TASKS = {
    "ppo": ({"env": "CartPole-v1"}, 475),
    "appo": ({"env": "CartPole-v1", "algo": "appo"}, 450),
    "impala": ({"env": "CartPole-v1", "algo": "impala"}, 300),
    "a3c": ({"env": "CartPole-v1", "algo": "a3c"}, 150),
    "dqn": ({"env": "CartPole-v1", "algo": "dqn"}, 400),
    "ddpg": ({"env": "Pendulum-v1", "algo": "ddpg"}, -250),
    "td3": ({"env": "Pendulum-v1", "algo": "td3"}, -250),
    "sac": ({"env": "Pendulum-v1", "algo": "sac"}, -250),
    "lstm": (RECALL | {"model.memory": "lstm"}, 0.95),
    "gru": (RECALL | {"model.memory": "gru"}, 0.95),
    "ppo on pictures": (PICTURES | PPO, 0.95),
    "ppo acting on the GPU": (PICTURES | PPO | {"inference.place": "main"}, 0.95),
    "dqn acting on the GPU": (PICTURES | DQN | {"inference.place": "main"}, 0.95),
    "a learner process": (PICTURES | PPO | {"learner.place": "process"}, 0.95),
}


@pytest.mark.parametrize("task", TASKS)
async def test_it_learns_and_resumes(tmp_path, task):
    settings, score = TASKS[task]
    stop = {"return": score, "seconds": 70}
    first = await asyncrl.train(**ON_GPU | settings, dir=tmp_path, stop=stop)
    assert first.reason == "return" and first.metrics["skipped_updates"] == 0
    scores = await asyncrl.evaluate(tmp_path, episodes=30)
    assert scores.mean_return > score - 0.3 * abs(score)
    more = await asyncrl.train(dir=tmp_path, stop={"updates": first.metrics["updates"] + 20})
    assert more.metrics["updates"] >= first.metrics["updates"] + 20


class Reads(nn.Module):
    """Reads the observation's entries as a sequence."""

    def __init__(self, space, flattens):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, num_layers=2, dropout=0.1, batch_first=True)
        self.flattens = flattens

    def forward(self, observation):
        if self.flattens:
            self.lstm.flatten_parameters()
        return self.lstm(observation[:, :, None])[0].flatten(1)


@pytest.mark.parametrize("algo", [PPO, DQN])
@pytest.mark.parametrize(("flattens", "training"), [(False, False), (True, True)])
async def test_an_encoder_with_an_lstm_trains(tmp_path, algo, flattens, training):
    model = {"encoder": Reads, "encoder_config": {"flattens": flattens}}
    settings = ON_GPU | algo | {"env": Recall, "model": model | {"encoder_training": training}}
    weights = []
    for updates in (20, 200):
        await asyncrl.train(**settings, dir=tmp_path, stop={"updates": updates})
        weights.append(checkpoints.find(tmp_path).snapshot.state["network"])
    for name in weights[0]:
        assert "lstm" not in name or (weights[0][name] != weights[1][name]).any()


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1"},
        PICTURES | PPO,
        RECALL | {"model.memory": "lstm"},
        RECALL | {"model": {"encoder": Reads, "encoder_config": {"flattens": False}}},
    ],
)
async def test_a_deterministic_run_is_repeated_bit_for_bit(tmp_path, settings):
    settings = ON_GPU | settings | {"deterministic": True, "stop": {"iterations": 4}}
    for workers in (1, 2):
        await asyncrl.train(**settings | {"workers": workers}, dir=tmp_path / str(workers))
    one, two = (checkpoints.find(tmp_path / name).snapshot.state["network"] for name in "12")
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    assert not torch.are_deterministic_algorithms_enabled()


async def test_its_metrics_show_the_gpu_and_it_evaluates_where_there_is_none(tmp_path):
    settings = ON_GPU | PICTURES | PPO | {"every.log": 0.5}
    await asyncrl.train(**settings, dir=tmp_path, stop={"seconds": 5})
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["gpu_memory_mib"] > 100
    command = [sys.executable, "-m", "asyncrl", "evaluate", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)


class Signs(gymnasium.vector.VectorEnv):
    """Lives on the GPU, and draws its random numbers there. It pays for naming a number's sign."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space = spaces.Box(-9, 9, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_space = spaces.Box(-9, 9, (num_envs, 1))
        self.action_space = spaces.MultiDiscrete([2] * num_envs)

    def reset(self, *, seed=None, options=None):
        self.is_over = False
        self.numbers = torch.randn(self.num_envs, 1, device="cuda")
        return self.numbers, {}

    def step(self, actions):
        assert actions.is_cuda
        never = torch.zeros(self.num_envs, dtype=torch.bool, device="cuda")
        if self.is_over:
            return self.reset()[0], never.float(), never, never, {}
        self.is_over = True
        return self.numbers, (actions == (self.numbers[:, 0] > 0)).float(), ~never, never, {}


@pytest.mark.parametrize("workers", [0, 1])
async def test_an_env_on_the_gpu_is_learned(tmp_path, workers):
    env = {"env": Signs, "vectorize": "vector_entry_point", "envs": 64}
    stop = {"return": 0.9, "seconds": 60}
    settings = ON_GPU | PPO | env | {"workers": workers}
    assert (await asyncrl.train(**settings, dir=tmp_path, stop=stop)).reason == "return"


async def test_more_learners_than_gpus_are_refused(tmp_path):
    learners = torch.cuda.device_count() + 1
    with pytest.raises(asyncrl.UsageError, match="needs a GPU for each"):
        await asyncrl.train(**ON_GPU, env="CartPole-v1", learners=learners, dir=tmp_path / "run")


class Penalizes(SAC):
    penalty = 0.0

    def critic_loss(self, batch):
        loss, *rest = super().critic_loss(batch)
        return loss + self.penalty, *rest


class Counts(Penalizes):
    def critic_loss(self, batch):
        self.penalty += 100
        return super().critic_loss(batch)


def test_a_subclass_is_captured_only_for_as_long_as_that_is_right():
    spec = make_spec(BOX, device="cuda")

    def hundreds(learner):
        steps = (next(learner.learn(transitions(spec, seed))) for seed in range(3))
        return [float(step["loss"]) // 100 for step in steps]

    steady, counting = Penalizes(spec), Counts(spec)
    assert hundreds(steady) == [0, 0, 0]
    steady.penalty = 100.0
    assert hundreds(steady) == [1, 1, 1] and steady.tracer.runs == 4
    assert hundreds(counting) == [1, 2, 3] and not counting.tracer.runs
