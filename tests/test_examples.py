import re

import pytest

from asyncrl.storage import checkpoints
from tests.runs import ROOT, call, read_lines

pytestmark = pytest.mark.slow


PRINTED = {
    "train_and_play": r"mean return: \d{3}.*\nbalanced for \d+ steps",
    "flaky_simulator": r"return \d+, after \d+ env restarts",
    "curriculum": r"mastered 32 cells.*\nthe metrics are in",
    "http_env": r"return \d+ after \d+ steps",
    "own_learner": r"version 20 balances for \d{3} steps",
    "own_agent": r"mean return: -1\d\.\d",
    "supervision": r"solver \(stopped, restarts: 2\)",
}


@pytest.mark.parametrize(("name", "printed"), PRINTED.items())
def test_an_example_runs(tmp_path, name, printed):
    assert re.search(printed, call(program=ROOT / f"examples/{name}.py", cwd=tmp_path)[0])


def test_the_custom_loss_runs_as_its_docstring_says(tmp_path):
    command = (ROOT / "examples/custom_loss.py").read_text().splitlines()[2].split()[1:]
    call(*command, "--dir", tmp_path, "--stop", "iterations=2")
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["penalty"] > 0


def test_xqc_runs_at_its_papers_size(tmp_path):
    config = "--config", ROOT / "examples/xqc_paper.yaml", "--set", "learn.warmup=50"
    call("train", *config, "--env", "Pendulum-v1", "--dir", tmp_path, "--stop", "updates=1")
    shapes = [x.shape for x in checkpoints.find(tmp_path).snapshot.state["network"].values()]
    assert shapes.count((2, 512, 512)) == shapes.count((1, 256, 256)) == 3


def test_self_play_runs_as_its_comments_say(tmp_path):
    text = (ROOT / "examples/self_play.yaml").read_text().replace("runs/tictactoe", str(tmp_path))
    train, evaluate = (command.split() for command in re.findall(r"#   asyncrl (.*)", text))
    call(*train, "--stop", "iterations=1")
    assert re.search(r"Wins \d+, draws \d+, losses \d+", call(*evaluate, "--episodes", 4)[0])


def test_every_example_is_used_by_a_test():
    """It is in the table above, or some test has its whole path."""
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    others = [path for path in (ROOT / "examples").glob("*.*") if path.stem not in PRINTED]
    assert [path for path in others if f'ROOT / "examples/{path.name}"' not in tests] == []
