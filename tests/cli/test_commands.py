import json
import os
import pty
import re
from contextlib import suppress

import pytest

from asyncrl.storage import checkpoints
from tests.runs import CHECKED, FLAKY, call, flags, launch, read_lines
from tests.waiting import wait_until


@pytest.mark.slow
def test_train_then_evaluate_then_status(tmp_path):
    command = "train", "--env", "CartPole-v1", "--algo", "PPO", "--stop", "steps=2e3"
    out, _ = call(*command, cwd=tmp_path, python=["-m", "asyncrl"])
    [folder] = (tmp_path / "runs").iterdir()
    assert out.splitlines()[0] == "ppo on CartPole-v1 stops at steps 2,000" and "\x1b" not in out
    *earlier, saved = sorted((folder / "checkpoints").iterdir())  # A slow stop saves twice.
    assert out.endswith(f"saved {folder}/checkpoints/00000{len(earlier) + 1}\n")

    lines = call("evaluate", folder, "--episodes", 3)[0].splitlines()
    scores = json.loads(call("evaluate", saved, "--episodes", 3, "--json")[0])
    assert lines[:3] == [f"Episode #{n}: reward: {r}" for n, r in enumerate(scores["returns"], 1)]
    assert scores["returns"] == scores["lengths"] and scores["mean_return"] > 8
    assert "met its stop rule (steps)" in call("status", folder)[0]


@pytest.mark.slow
def test_what_an_env_prints_stays_out_of_our_output(tmp_path):
    chatty = CHECKED | {"env": "tests.simulators:Chatty", "faults.restart": False}
    call("train", *flags(chatty), "--dir", tmp_path, "--stop", "iterations=2")
    for workers in (0, 1):
        out, err = call("evaluate", tmp_path, "--json", "--set", f"workers={workers}")
        assert len(json.loads(out)["returns"]) == 10 and "raw" in err


@pytest.mark.slow
def test_an_env_in_a_file_and_rewards_without_exponents(tmp_path):
    (tmp_path / "my env.py").write_text(
        "from tests.simulators import Guess\n"
        "class Tiny(Guess):\n"
        "    def step(self, action):\n"
        "        return [0], 1.5e-7, True, False, {}\n"
    )
    call("train", "--env", "my env.py:Tiny", "--dir", "run", "--stop", "iterations=1", cwd=tmp_path)
    assert call("evaluate", tmp_path / "run")[0].startswith("Episode #1: reward: 0.00000015\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--env CartPol-v1", "unknown env 'CartPol-v1'. Did you mean 'CartPole-v1'?"),
        ("--env tests.simulators:Gues", "Did you mean 'Guess'?"),
        ("--env nowhere.py:Env", "there is no file"),
        ("--env CartPole-v1 --algo pop", "unknown algorithm 'pop'. Did you mean 'ppo'?"),
        (
            "--env CartPole-v1 --set learn.gama=1",
            "'learn.gama' in --set. Did you mean 'learn.gamma'",
        ),
        ("--env CartPole-v1 --set device=cuda:99", "no such GPU"),
        ("--env CartPole-v1 --stop retrun=3", "Did you mean 'return'?"),
        ("CHECKED --set worker=1", "Did you mean 'workers'?"),
        ("CHECKED --set envs=0", "'envs' in --set can't be 0"),
        ("CHECKED --set env_config.lenght=1", "Did you mean 'length'?"),
        ("CHECKED --set wrappers=[TimeLimt]", "Did you mean 'TimeLimit'?"),
        ("CHECKED --set envs", "takes KEY=VALUE"),
        ("--env wordy.py:Wordy", "is not supported"),
        ("--config missing.yaml", "can't read the settings"),
        ("", "no env was given"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(tmp_path, arguments, complaint):
    (tmp_path / "wordy.py").write_text(
        "from tests.simulators import Counting, spaces\n"
        "class Wordy(Counting):\n"
        "    action_space = spaces.Text(5)\n"
    )
    words = [
        w for word in arguments.split() for w in (flags(CHECKED) if word == "CHECKED" else [word])
    ]
    _, err = call("train", *words, "--dir", "deep/run", cwd=tmp_path, status=2)
    assert err.startswith("error: ") and complaint in err and "Traceback" not in err
    assert not (tmp_path / "deep").exists()


def test_settings_lists_a_section_and_knows_another_librarys_names():
    assert "faults.step_timeout=60" in call("settings", "faults")[0]
    assert "a critic (docs/models.md) sees" in call("settings", "critic_only")[0]
    assert "Did you mean 'learn.unroll'?" in call("settings", "n_steps", status=2)[1]


@pytest.mark.parametrize("command", ["evaluate", "status"])
def test_a_folder_without_a_run_exits_2(tmp_path, command):
    assert "holds no" in call(command, tmp_path, status=2)[1]


@pytest.mark.slow
def test_an_env_that_never_works_exits_1_with_its_traceback(tmp_path):
    broken = FLAKY | {"env_config": {"where": "start", "lives": 99, "culprit": None}}
    _, err = call("train", *flags(broken), "--dir", tmp_path, status=1)
    assert re.search(r"(?s)error: the env has never worked.*in maybe_fail.*physics blew up", err)
    assert "physics blew up" in call("status", tmp_path)[0]


@pytest.mark.slow
def test_the_time_limit_exits_75_and_the_same_command_goes_on(tmp_path):
    command = ["train", *flags(CHECKED), "--dir", tmp_path]
    call(*command, "--stop", "iterations=1")  # The limit counts the start, which may use it up.
    call(*command, "--stop", "iterations=1e9", "--time-limit", 2, status=75)
    assert "unfinished" in call("status", tmp_path)[0]
    done = read_lines(tmp_path / "metrics.jsonl")[-1]["iterations"]
    assert checkpoints.find(tmp_path).metrics["counts"]["iterations"] == done
    assert "resuming" in call(*command, "--stop", f"iterations={done + 1}")[0]


@pytest.mark.slow
def test_status_shows_a_live_runs_tree_and_then_that_it_was_killed(tmp_path):
    def is_up_to_date():
        status = json.loads((tmp_path / "status.json").read_text())
        return status["metrics"]["env_restarts"] and "worker 2 (running, pid" in status["tree"]

    with launch("train", *flags(FLAKY), "--dir", tmp_path, "--set", "workers=2"):
        wait_until(lambda: (tmp_path / "status.json").exists() and is_up_to_date())
        out, _ = call("status", tmp_path)
    for pattern in ("is running", "steps/s", "env restarts 1", r"└─ worker 2 \(running, pid"):
        assert re.search(pattern, out)
    assert "was killed" in call("status", tmp_path)[0]


@pytest.mark.slow
def test_a_terminal_gets_a_live_line(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    ours, theirs = pty.openpty()
    shown = b""
    with launch("train", *flags(CHECKED), "--dir", tmp_path, "--stop", "seconds=2", stdout=theirs):
        os.close(theirs)
        with suppress(OSError):  # Linux's way to end a terminal.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    plain = re.sub(rb"\x1b\[[\d;]*m", b"", shown)
    assert re.search(rb"\x1b\[2K.*steps .* steps/s  return .*  restarts 0  0:00:0\d left", plain)


def test_help_imports_nothing_heavy():
    out, err = call("--help", python=["-X", "importtime", "-m", "asyncrl"])
    assert "evaluate" in out and "typer" in err
    assert not re.search(r"\b(torch|numpy|gymnasium|pydantic)\b", err)
