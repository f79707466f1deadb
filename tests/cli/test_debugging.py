"""Breakpoints, with `--debug` and without."""

import subprocess

import pytest

import asyncrl
from asyncrl.config.sources import read_config
from tests.runs import call, launch

PROGRAM = """
import os, pdb
from asyncrl.algorithms.ppo import PPO
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def step(self, action):
        answer = 41
        if self.fault == "breakpoint":
            breakpoint()
        if self.fault == "pdb":
            pdb.set_trace()
        if self.fault == "raises":
            return {}["lost key"]
        return super().step(action)

class Stops(PPO):
    def loss(self, *arguments, **keywords):
        answer = 41
        breakpoint()
        return super().loss(*arguments, **keywords)
"""
TRAIN = "train", "--env", "pole.py:Pole", "--dir", "run", "--stop", "iterations=1"
IN_THE_ENV = "--set", "env_config.fault=breakpoint"
IN_THE_LOSS = "--algo", "pole.py:Stops"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    (tmp_path / "pole.py").write_text(PROGRAM)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("where", [IN_THE_ENV, IN_THE_LOSS])
def test_with_debug_a_debugger_stops_each_time_in_the_commands_own_process(folder, where):
    elsewhere = "--set", "learner.place=process", "--set", "faults.step_timeout=0.01"
    with launch(
        *TRAIN, *where, *elsewhere, "--debug", cwd=folder, stdin=subprocess.PIPE
    ) as process:
        out, err = process.communicate("p answer + 1, os.getpid()\nc\n" * 5 + "q\n")
    assert out.count(f"(Pdb) (42, {process.pid})") == 5
    assert out.count("(Pdb)") == 11
    assert process.returncode == 130 and "Traceback" not in err
    stored = read_config(folder / "run/config.yaml").values
    assert stored["workers"] and stored["learner"]["place"] == "process" and "debug" not in stored
    assert stored["faults"]["restart"] and stored["faults"]["step_timeout"] == 0.01


@pytest.mark.parametrize("where", [IN_THE_ENV, IN_THE_LOSS, ("--set", "env_config.fault=pdb")])
def test_without_it_a_breakpoint_says_so_and_stops(folder, where):
    _, err = call(*TRAIN, *where, cwd=folder, status=2)
    assert "add --debug" in err and ("pole.py, line" in err or "started a debugger" in err)


@pytest.mark.anyio
async def test_with_debug_an_envs_error_is_raised_as_itself(folder):
    settings = {"env": f"{folder}/pole.py:Pole", "dir": folder / "run", "debug": True}
    await asyncrl.train(**settings, learn={"unroll": 8}, stop={"iterations": 1})
    faulty = {"env_config": {"fault": "raises"}}
    with pytest.raises(KeyError, match="lost key") as caught:
        await asyncrl.train(**settings, **faulty, stop={"iterations": 9})
    assert caught.traceback[-1].name == "step"
    with pytest.raises(KeyError, match="lost key"):
        await asyncrl.evaluate(folder / "run", **faulty, debug=True)
