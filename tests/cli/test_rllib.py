"""RLlib's command lines, and the folder of episodes that `--out` writes."""

import json
import re
import shutil

import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.cli.rllib import translate_config
from asyncrl.config.layers import Layer
from asyncrl.storage import checkpoints
from asyncrl.wire import decode, encode
from tests.runs import CHECKED, ROOT, call, read_lines

TINY = {
    "num_workers": 1,
    "num_gpus": 0,
    "framework": "torch",
    "min_time_s_per_reporting": 0.1,
    "timesteps_per_iteration": 5,
    "model": {"fcnet_hiddens": [10]},
}


def train(folder, algo, env, config, stop, *more, status=0):
    flags = f"--local-dir={folder}", f"--run={algo}", f"--env={env}", "--checkpoint-freq=1"
    rest = f"--config={json.dumps(config)}", f"--stop={json.dumps(stop)}", "--no-ray-ui"
    return call("train", *flags, *rest, *more, status=status)


def evaluate(folder, algo, steps):
    checkpoint, out = checkpoints.numbered(folder)[-1], folder / "rollouts.pkl"
    flags = f"--run={algo}", checkpoint, f"--steps={steps}", f"--out={out}", "--no-render"
    printed = call("evaluate", *flags)[0]
    assert sum(map(len, asyncrl.read_episodes(out))) == steps
    return [float(reward) for reward in re.findall(r"Episode #\d+: reward: (.*)", printed)]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["A3C", "DQN", "ES", "ARS", "IMPALA", "PPO", "DDPG", "SAC"])
def test_each_trains_an_iteration_and_evaluates_ten_steps(tmp_path, algo):
    env, config = "Pendulum-v1" if algo in ("DDPG", "SAC") else "CartPole-v0", TINY
    if algo in ("ES", "ARS"):
        config = TINY | {"episodes_per_batch": 1, "train_batch_size": 10, "noise_size": 250_000}
    _, err = train(tmp_path, algo, env, config, {"training_iteration": 1})
    assert ("note: noise_size has no meaning" in err) == (algo in ("ES", "ARS"))
    settings = checkpoints.find(tmp_path).settings
    assert (settings["workers"], settings["model"]["hidden"]) == (1, [10])
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["iterations"] >= 1
    evaluate(tmp_path, algo, 10)


@pytest.mark.slow
@pytest.mark.parametrize("agents", [0, 1, 2])
def test_ppo_trained_to_100_averages_100(tmp_path, agents):
    env, config = "CartPole-v0", {"num_workers": 1, "evaluation_config": {"explore": False}}
    config |= {"seed": 0, "deterministic": True}
    if agents:
        env, table = "asyncrl.envs.cartpoles:CartPoles", {f"agent_{n}": f"pol{n}" for n in (0, 1)}
        config |= {"env_config": {"agents": agents}, "policies": ["pol0", "pol1"]}
        config["policy_map"] = table
    train(tmp_path, "PPO", env, config, {"episode_reward_mean": 100}, "--checkpoint-at-end")
    assert np.mean(evaluate(tmp_path, "PPO", 400)) >= 100


@pytest.mark.parametrize(
    ("algo", "config", "expected"),
    [
        ("PPO", {"train_batch_size": 4000}, {"envs": 8, "learn.unroll": 500}),
        (
            "PPO",
            {"train_batch_size": 5, "num_gpus": 1},
            {"envs": 5, "learn.unroll": 1, "device": "cuda"},
        ),
        ("ES", {"num_workers": 10}, {"workers": 10, "envs": 80}),
        (
            "A3C",
            {"model": {"use_lstm": True, "encoder_config": {"a": 1}}},
            {"model.memory": "lstm", "model.encoder_config": {"a": 1}},
        ),
        ("DQN", {"train_batch_size": 32}, {"learn.batch": 32}),
        ("ES", {"episodes_per_batch": 5, "gamma": 1}, {"learn.batch": 3}),
        ("PPO", {"model": {"memory": "gru"}, "lr": 0.1}, {"model.memory": "gru", "learn.lr": 0.1}),
    ],
)
def test_keys_become_settings(algo, config, expected):
    assert translate_config(Layer("", config), algo).values == expected


def test_tensorflow_is_refused(tmp_path):
    _, err = train(tmp_path / "run", "PPO", "CartPole-v0", {"framework": "tf"}, {}, status=2)
    assert "runs on torch" in err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_restore_goes_on_from_an_older_checkpoint_and_overwrites_no_run(tmp_path):
    config = {"keep_checkpoints": 99, "envs": 4, "env_config": {"seconds": 0.002}}
    run = CHECKED["algo"], "tests.simulators:Slow", config
    train(tmp_path / "a", *run, {"training_iteration": 8})
    oldest, *later = checkpoints.numbered(tmp_path / "a")
    before = checkpoints.load(oldest).metrics["counts"]["iterations"]
    assert before < 8 and later
    stop, restore = {"training_iteration": before + 1}, f"--restore={oldest}"
    assert (
        "with the checkpoint from"
        in train(tmp_path / "b", "ES", *run[1:], stop, restore, status=2)[1]
    )
    assert not (tmp_path / "b").exists()
    assert "resuming" in train(tmp_path / "b", *run, stop, restore)[0]
    assert checkpoints.find(tmp_path / "b").snapshot.state["iterations"] == before + 1
    assert "Leave out --restore" in train(tmp_path / "a", *run, stop, restore, status=2)[1]


@pytest.mark.anyio
async def test_the_episodes_written_are_those_that_were_played(tmp_path):
    settings = {"env": "CartPole-v1", "workers": 0, "learn.lr": 0, "stop": {"iterations": 1}}
    run, out = (await asyncrl.train(**settings, dir=tmp_path / "run")).dir, tmp_path / "out"
    scores = await asyncrl.evaluate(run, episodes=23, explore=True, out=out)
    episodes, env = list(asyncrl.read_episodes(out)), gymnasium.make("CartPole-v1").unwrapped
    assert [e.rewards.sum() for e in episodes] == scores.returns and all(e.done for e in episodes)
    env.reset()
    env.state = episodes[-1].observations[0].astype(np.float64)
    replayed = [env.step(action)[0] for action in episodes[-1].actions[:5]]
    np.testing.assert_allclose(replayed, episodes[-1].observations[1:6], atol=1e-5)
    with pytest.raises(asyncrl.UsageError, match="holds episodes"):
        await asyncrl.evaluate(run, out=out)


def test_the_first_format_opens_and_a_newer_or_damaged_one_is_named(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/episodes-format-1", tmp_path, dirs_exist_ok=True)
    whole, partial = asyncrl.read_episodes(tmp_path)
    assert whole.terminated and not partial.done and len(whole) + len(partial) == 20
    assert whole.observations.shape == (len(whole) + 1, 4) and whole.rewards.sum() == len(whole)
    data = (file := tmp_path / "000001.msgpack").read_bytes()
    for bad, said in (
        (encode(decode(data) | {"format": 2}), "Upgrade"),
        (data[:-9], "not a whole"),
    ):
        file.write_bytes(bad)
        with pytest.raises(asyncrl.UsageError, match=f"000001.msgpack.*{said}"):
            list(asyncrl.read_episodes(tmp_path))
