"""An imported run computes what the model did, and goes on from where that had got to."""

import io
import pickle

import cloudpickle
import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import asyncrl
from asyncrl.importing.archives import TorchFile
from asyncrl.nets.observed import Observed
from asyncrl.storage import checkpoints
from tests.importing.models import (
    ENV,
    OBSERVATIONS,
    Noise,
    assert_acts_alike,
    imported,
    learner_of,
    make_model,
    rewrite,
)
from tests.runs import call
from tests.tasks import Reach

pytestmark = pytest.mark.anyio


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "observation", "action", "options"),
    [
        ("PPO", "box", "discrete", {}),
        ("PPO", "doubles", "box", {"net_arch": {"pi": [8], "vf": [4, 6, 4]}}),
        ("PPO", "discrete", "choices", {"policy_kwargs": {"activation_fn": nn.ReLU}}),
        ("PPO", "dict", "bits", {"policy_kwargs": {"activation_fn": nn.ELU}}),
        ("PPO", "uneven", "box", {"net_arch": []}),
        ("DQN", "box", "discrete", {}),
        ("DQN", "dict", "discrete", {"policy_kwargs": {"activation_fn": nn.Tanh}}),
        ("SAC", "box", "box", {"net_arch": {"pi": [8], "qf": [4, 6]}}),
        ("SAC", "dict", "box", {"policy_kwargs": {"n_critics": 3}}),
        ("TD3", "doubles", "box", {}),
        ("DDPG", "discrete", "box", {}),
    ],
)
async def test_greedy_actions_are_the_models(algorithm, observation, action, options, tmp_path):
    model = make_model(algorithm, Noise(observation, action), steps=8, **options)
    run = await imported(model, tmp_path, env_config={"observation": observation, "action": action})
    assert_acts_alike(model, run, OBSERVATIONS[observation])
    saved = checkpoints.find(run)
    assert saved.settings["algo"] == algorithm.lower()
    assert saved.spaces.mask_key is None


@pytest.mark.parametrize("algorithm", ["PPO", "TD3"])
async def test_the_keys_of_a_dict_may_have_been_reordered(algorithm, tmp_path):
    model = make_model(algorithm, Noise("dict"))
    run = await imported(model, tmp_path, env_config={"observation": "sorted dict"})
    assert_acts_alike(model, run, OBSERVATIONS["sorted dict"])


async def test_a_stack_of_frames_is_made_by_two_wrappers(tmp_path):
    model = make_model("PPO", VecFrameStack(DummyVecEnv([lambda: Noise("uneven")]), 2))
    stack = {"FrameStackObservation": {"stack_size": 2, "padding_type": "zero"}}
    run = await imported(
        model,
        tmp_path,
        env_config={"observation": "uneven"},
        wrappers=[stack, "FlattenObservation"],
    )
    first, second = OBSERVATIONS["uneven"].sample(), OBSERVATIONS["uneven"].sample()
    async with asyncrl.open_deployment(run) as agent:
        ours = [await agent.act(first), await agent.act(second, 0.0)]
    stacks = np.array([np.r_[0 * first, first], np.r_[first, second]])
    np.testing.assert_allclose(ours, model.predict(stacks, deterministic=True)[0], atol=1e-5)


async def test_ppo_keeps_its_values_and_its_spread(tmp_path):
    model = make_model("PPO", Noise(), steps=8, net_arch={"pi": [8], "vf": [4, 6]})
    learner = learner_of(await imported(model, tmp_path))
    observations = torch.randn(9, 3)
    sample = torch.rand(9, 3) * 0.2
    action = torch.tensor(learner.heads.to_action(sample.numpy() * [1, 1, -1]))
    sample = torch.tensor(learner.heads.from_action(action.numpy()))
    parameters, values = learner.network(Observed(observations, ()))
    their_values, their_log_prob, _ = model.policy.evaluate_actions(observations, action)
    assert_close(values, their_values[:, 0])
    assert_close(learner.heads.log_prob(parameters, sample), their_log_prob)


@pytest.mark.parametrize("algorithm", ["SAC", "TD3"])
async def test_critics_and_targets_are_the_models(algorithm, tmp_path):
    model = make_model(algorithm, Noise(), steps=8, net_arch={"pi": [8], "qf": [4, 6]})
    learner = learner_of(await imported(model, tmp_path))
    observations, actions = torch.randn(9, 3), torch.rand(9, 3)
    both = torch.cat([observations, actions], 1)
    assert_close(learner.critics(both), torch.stack(model.critic(observations, actions)))
    targets = torch.stack(model.critic_target(observations, actions))
    assert_close(learner.targets["critics"](both), targets)
    assert not learner.weights()["untrained"]
    if algorithm == "TD3":
        target_actions = learner.targets["actor"](observations)[0].tanh()
        assert_close(target_actions, model.actor_target(observations))
    else:
        mean, log_std, _ = model.actor.get_action_dist_params(observations)
        assert_close(learner.actor(observations)[0], torch.cat([mean, log_std], 1))
        assert model.log_ent_coef.item() != 0
        assert learner.log_alpha.item() == pytest.approx(model.log_ent_coef.item(), rel=1e-3)


async def test_dqn_keeps_its_values_and_its_target(tmp_path):
    model = make_model("DQN", Noise(action="discrete"), steps=8)
    learner = learner_of(await imported(model, tmp_path, env_config={"action": "discrete"}))
    observations = torch.randn(9, 3)
    assert_close(learner.act_on(observations), model.q_net(observations))
    assert_close(learner.targets["q"](observations)[0], model.q_net_target(observations))


@pytest.mark.parametrize("algorithm", ["PPO", "TD3"])
async def test_each_weight_keeps_its_own_second_moment(algorithm, tmp_path):
    model = make_model(algorithm, Noise(action="unit"), steps=16)
    learner = learner_of(await imported(model, tmp_path, env_config={"action": "unit"}))
    if algorithm == "PPO":
        theirs, ours, network = model.policy.optimizer, learner.optimizer, learner.network
    else:
        theirs, ours, network = (
            model.critic.optimizer,
            learner.optimizers["critics"],
            learner.critics,
        )
    their_pairs = [
        pair
        for weight, state in theirs.state.items()
        for pair in zip(weight.ravel().tolist(), state["exp_avg_sq"].ravel().tolist(), strict=True)
    ]
    weights = nn.utils.parameters_to_vector(network.parameters()).tolist()
    our_pairs = zip(weights, ours.save()["second_moment"].tolist(), strict=True)
    assert sorted(our_pairs) == sorted(their_pairs)
    assert ours.save()["steps"] == next(iter(theirs.state.values()))["step"].item()


@pytest.mark.parametrize(
    ("algorithm", "theirs", "ours"),
    [
        (
            "PPO",
            {"gamma": np.float32(0.5), "clip_range": 0.1, "ent_coef": 0.02, "learning_rate": 2e-4},
            {"gamma": 0.5, "clip": 0.1, "entropy": 0.02, "lr": 2e-4, "unroll": 8, "epochs": 1},
        ),
        ("PPO", {"learning_rate": lambda left: 1e-3 * left}, {"lr": 3e-5}),
        ("PPO", {"learning_rate": lambda left: 1e-3 * (1 + left)}, {"lr": 1e-3}),
        (
            "DQN",
            {"train_freq": 4, "target_update_interval": 800, "exploration_final_eps": 0.07},
            {"train_ratio": 4, "target_every": 100, "epsilon": 0.07, "n_step": 1, "double": False},
        ),
        (
            "DQN",
            {"train_freq": 32, "gradient_steps": 16, "target_update_interval": 8},
            {"train_ratio": 8, "target_every": 16},
        ),
        (
            "SAC",
            {"ent_coef": 0.3, "gradient_steps": -1, "tau": 0.02, "batch_size": 8, "n_steps": 3},
            {"alpha": 0.3, "train_ratio": 8, "tau": 0.02, "target_entropy": -3, "n_step": 3},
        ),
        (
            "TD3",
            {"action_noise": NormalActionNoise(np.zeros(3), np.full(3, 0.3)), "policy_delay": 3},
            {"noise": 0.3, "policy_delay": 3, "normalize_rewards": False},
        ),
    ],
)
async def test_hyperparameters_carry_over(algorithm, theirs, ours, tmp_path):
    config = {"action": "discrete" if algorithm == "DQN" else "box"}
    model = make_model(algorithm, make_vec_env(Noise, 2, env_kwargs=config), steps=16, **theirs)
    settings = checkpoints.find(await imported(model, tmp_path, env_config=config)).settings
    assert {name: settings["learn"][name] for name in ours} == ours
    assert settings["envs"] == 2


async def test_the_users_settings_win_and_hindsight_carries_over(tmp_path):
    model = make_model("DQN", Reach(), replay_buffer_class=HerReplayBuffer, gamma=0.9)
    run = await imported(model, tmp_path, env=Reach, learn={"lr": 0.5}, algo="DQN")
    settings = checkpoints.find(run).settings
    assert (settings["learn"]["lr"], settings["learn"]["gamma"]) == (0.5, 0.9)
    assert settings["replay"]["hindsight"]


@pytest.mark.parametrize(
    ("algorithm", "observation", "options"),
    [
        ("PPO", "box", {}),
        ("PPO", "doubles", {"clip_obs": 0.7, "epsilon": 90.0}),
        ("PPO", "uneven", {"norm_obs": False}),
        ("SAC", "dict", {"norm_obs_keys": ["z"], "clip_obs": 1.0, "norm_reward": False}),
        ("TD3", "box", {"clip_obs": np.inf}),
    ],
)
async def test_the_statistics_of_a_vec_normalize_carry_over(
    algorithm, observation, options, tmp_path
):
    env = VecNormalize(DummyVecEnv([lambda: Noise(observation)]), **options)
    model = make_model(algorithm, env, steps=16)
    env.save(tmp_path / "statistics.pkl")
    config = {"observation": "sorted dict" if observation == "dict" else observation}
    run = await imported(
        model, tmp_path, env_config=config, vec_normalize=tmp_path / "statistics.pkl"
    )
    assert_acts_alike(model, run, OBSERVATIONS[observation], env.normalize_obs)

    learner = learner_of(run)
    assert learner.settings.normalize_rewards == env.norm_reward
    reward = np.full((1, 1), 20.0)
    if algorithm == "PPO":
        scaled = learner.scale_rewards(np.arange(1), reward, reward > 0, 0.99)
    else:
        scaled = learner.scale_rewards(reward[0])
    assert scaled.item() == pytest.approx(env.normalize_reward(reward).item())


async def test_nothing_is_unpickled(tmp_path, monkeypatch):
    env = VecNormalize(DummyVecEnv([Noise]))
    make_model("SAC", env, steps=8).save(tmp_path / "model.zip")
    env.save(tmp_path / "statistics.pkl")
    for module in (pickle, cloudpickle, torch):
        for name in ("load", "loads", "Unpickler"):
            monkeypatch.setattr(module, name, None, raising=False)
    run = await asyncrl.import_model(
        tmp_path / "model",  # As it would be given to `SAC.load`.
        dir=tmp_path / "run",
        env=ENV,
        workers=0,
        vec_normalize=tmp_path / "statistics.pkl",
    )
    assert checkpoints.numbered(run)


def test_tensors_are_read_as_torch_reads_them():
    base = torch.randn(4, 6)
    tensors = {"turned": base.T, "part": base[1:, ::2], "one": base[2, 3], "half": base.half()}
    stream = io.BytesIO()
    torch.save(tensors, stream)
    file = TorchFile(stream.getvalue())
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(file.tensor(file.contents[name]), tensor.float().numpy())


async def test_a_model_saved_without_its_optimisers_is_imported(tmp_path):
    model = make_model("PPO", Noise(), steps=8)
    model.save(tmp_path / "whole.zip")
    rewrite(tmp_path / "whole.zip", tmp_path / "model.zip", {"policy.optimizer.pth": None})
    run = await asyncrl.import_model(
        tmp_path / "model.zip", dir=tmp_path / "run", env=ENV, workers=0
    )
    assert_acts_alike(model, run, OBSERVATIONS["box"])


async def test_an_imported_run_is_exported(tmp_path):
    model = make_model("PPO", Noise("uneven"))
    run = await imported(model, tmp_path, env_config={"observation": "uneven"})
    asyncrl.export(run, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    observations = np.array([OBSERVATIONS["uneven"].sample() for _ in range(20)])
    actions = session.run(None, {session.get_inputs()[0].name: observations})[0]
    np.testing.assert_allclose(
        actions, model.predict(observations, deterministic=True)[0], atol=1e-5
    )


def test_the_command_makes_a_run_that_evaluates(tmp_path):
    make_model("PPO", gymnasium.make("CartPole-v1")).save(tmp_path / "model.zip")
    command = "import", "model.zip", "--env", "CartPole-v1", "--dir", "run"
    out, _ = call(*command, cwd=tmp_path)
    assert f"asyncrl evaluate {tmp_path / 'run'}" in out
    assert "Mean return" in call("evaluate", "run", "--episodes", 1, cwd=tmp_path)[0]
    assert "holds a run already" in call(*command, status=2, cwd=tmp_path)[1]
