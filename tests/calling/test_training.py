"""Whole runs that simulators call: they learn, stop, are evaluated and resume."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import gymnasium
import numpy as np
import psutil
import pytest
from anyio.to_thread import run_sync

import asyncrl
from asyncrl.algorithms import BUILT_IN
from tests import cues
from tests.calling.clients import play_episode, simulating
from tests.runs import ROOT, launch, on_trio, read_lines
from tests.tasks import TAXI
from tests.waiting import PATIENCE, pid_of, until, wait_until

pytestmark = pytest.mark.anyio

CALLED = {"simulators.listen": 0, "seed": 0, "learner.threads": 1}
OFF_POLICY = {"model.hidden": [32], "learn": {"warmup": 100, "batch": 32, "train_ratio": 32}}


class Recall(gymnasium.Env):
    """A side is shown once, and is to be chosen a step later. Action 2 is masked, and costs."""

    observation_space = gymnasium.spaces.Dict(
        shown=gymnasium.spaces.Box(-1, 1, (1,)), action_mask=gymnasium.spaces.MultiBinary(3)
    )
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.steps = int(self.np_random.integers(2)), 0
        return self.observe(2 * self.side - 1), {}

    def step(self, action):
        assert action != 2
        self.steps += 1
        is_over = self.steps == 2
        return self.observe(0), float(is_over and action == self.side), is_over, False, {}

    def observe(self, shown):
        return {"shown": np.float32([shown]), "action_mask": np.int8([1, 1, 0])}


async def test_one_simulator_is_enough_to_stop_evaluate_resume_and_deploy(tmp_path):
    settings = CALLED | {"dir": tmp_path, "eval.every_steps": 500, "learn.lr": 5e-3}
    with simulating(tmp_path, cues.InUnits):
        result = await asyncrl.train(**settings, stop={"return": -0.05, "steps": 20_000})
        assert result.reason == "return" and result.metrics["confirmed_return"] >= -0.05
        assert result.metrics["eval/episode_return"] == 0 and result.best
        scores = await asyncrl.evaluate(tmp_path / "best", episodes=30)
        assert scores.returns == [0] * 30 and scores.lengths == [1] * 30

        steps = result.metrics["env_steps"] + 300
        again = await asyncrl.train(dir=tmp_path, stop={"steps": steps})
        assert again.reason == "steps" and again.metrics["episode_return"] > -0.3

    async with asyncrl.open_server(tmp_path, listen=0) as server:
        env = cues.InUnits()
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        with asyncrl.connect(str(server.address[1]), token=server.token, **spaces) as client:
            await run_sync(play_episode, client, env)
            seen = {side: {"observation": [side, 0]} for side in (0, 1)}
            assert await run_sync(client.act_for, seen) == {0: 0, 1: 1}


@on_trio
async def test_they_train_beside_envs_with_tls_and_outlive_their_role(tmp_path):
    settings = CALLED | {"env": cues.InUnits, "envs": 1, "simulators.tls": True, "dir": tmp_path}
    richer = cues.InUnits(cost=-1000)
    with simulating(tmp_path, lambda: richer, tls=True):
        async with asyncrl.open_run(**settings, window=200) as run:
            await until(lambda: 1 < (run.metrics()["episode_return"] or 0) < 990)
            psutil.Process(await pid_of(run, "simulators")).kill()
            await until(lambda: run.metrics()["role_restarts"])
            richer.cost = -1e6
            await until(lambda: run.metrics()["episode_return"] > 2000)


async def test_an_env_may_give_only_the_spaces_and_its_mask_comes_in_info(tmp_path):
    settings = CALLED | {"env": TAXI, "envs": 0, "dir": tmp_path, "stop.steps": 300}

    class Strict(gymnasium.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    with simulating(tmp_path, lambda: Strict(gymnasium.make(TAXI))):
        result = await asyncrl.train(**settings)
    assert result.metrics["trained_steps"] > 200


async def test_a_client_with_a_wrong_token_or_other_spaces_is_told_so(tmp_path):
    async with asyncrl.open_run(**CALLED, env="CartPole-v1", envs=0, workers=0, dir=tmp_path):
        with (
            asyncrl.connect(tmp_path, token="x" * 20) as client,
            pytest.raises(asyncrl.UsageError, match="token is wrong"),
        ):
            await run_sync(client.act, [0] * 4)
        env = gymnasium.make("MountainCar-v0")
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        with (
            asyncrl.connect(tmp_path, **spaces) as client,
            pytest.raises(asyncrl.UsageError, match="its 'observation' is"),
        ):
            await run_sync(client.act, [0, 0])


@pytest.mark.slow
def test_a_client_outlives_a_trainer_that_is_killed_and_its_episode_goes_on(tmp_path):
    command = "train", "--simulators", 0, "--dir", tmp_path, "--set", "every.log=0.05"
    env = gymnasium.make("CartPole-v1")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with asyncrl.connect(tmp_path, patience=3 * PATIENCE, **spaces) as client:
        with launch(*command, "--set", "every.save=0.1"):
            client.act([0] * 4)
            wait_until(lambda: list(tmp_path.glob("checkpoints/0*")))
        with launch("train", "--dir", tmp_path):
            client.act([0] * 4, 5)
            client.finish([0] * 4, 5)
            client.act([0] * 4)
            client.finish([0] * 4, 7)
            wait_until(lambda: read_lines(tmp_path / "metrics.jsonl")[-1]["episodes"])
    row = read_lines(tmp_path / "metrics.jsonl")[-1]
    assert (row["episodes"], row["episode_return"], row["env_steps"]) == (1, 7, 2)


@pytest.mark.slow
@pytest.mark.parametrize("algo", sorted(BUILT_IN.keys() - {"a3c", "es", "ars", "bc", "iql"}))
async def test_every_algorithm_that_learns_from_rows_learns_from_them(tmp_path, algo):
    is_continuous = algo in ("ddpg", "td3", "sac", "xqc")
    settings = CALLED | {"algo": algo, "stop": {"return": -0.2, "steps": 30_000}}
    if is_continuous or algo == "dqn":
        settings |= OFF_POLICY
    with simulating(tmp_path, partial(cues.InUnits, continuous=is_continuous)):
        result = await asyncrl.train(**settings, dir=tmp_path, **{"learn.lr": 3e-3})
    assert result.reason == "return"  # Chance is -0.5.


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
async def test_with_memory_and_masks(tmp_path, algo):
    settings = CALLED | {"algo": algo, "model.memory": "gru", "model.memory_size": 16}
    if algo == "dqn":
        settings |= OFF_POLICY | {"learn.epsilon": 0.1, "learn.context": 2}
    with simulating(tmp_path, Recall):
        stop = {"return": 0.9, "steps": 30_000}
        result = await asyncrl.train(**settings, dir=tmp_path, stop=stop, window=50)
    assert result.reason == "return"


@contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield
            assert process.poll() is None
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_the_plant_in_c_is_trained_and_then_deployed(tmp_path):
    plant, folder = tmp_path / "plant", tmp_path / "run"
    source = ROOT / "examples/plant.c"
    subprocess.run(["cc", "-O2", "-Wall", "-Werror", "-o", plant, source, "-lm"], check=True)
    stop = {"return": -25, "steps": 100_000}
    async with asyncrl.open_run(**CALLED, dir=folder, stop=stop) as run:
        port = (folder / "simulators/address").read_text().strip().rpartition(":")[2]
        with running(plant, port, folder / "simulators/token"):
            result = await run.wait()
    assert result.reason == "return" and result.metrics["overridden_steps"]

    async with asyncrl.open_server(folder, listen=0) as server:
        command = [plant, str(server.address[1]), folder / "serve/token", "200"]
        printed = await run_sync(partial(subprocess.check_output, command, text=True))
    assert fmean(map(float, re.findall(r"return (\S+)", printed))) > -40


@pytest.mark.slow
async def test_the_game_in_javascript_is_trained(tmp_path):
    assert shutil.which("node"), "this test needs Node.js"
    with running("node", ROOT / "examples/catch.js", tmp_path):
        result = await asyncrl.train(**CALLED, dir=tmp_path, stop={"return": 0.9, "steps": 1e6})
    assert result.reason == "return"  # Chance is -0.7.
