import re

import pytest

from asyncrl.algorithms import BUILT_IN
from asyncrl.algorithms.settings import SequenceSettings
from asyncrl.run.layers import flatten
from asyncrl.run.parts import find_algorithm
from asyncrl.sampling.plan import PoolSettings
from asyncrl.stats.ledger import Ledger
from tests.runs import ROOT, call, read_lines


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("train_and_play", r"mean return: \d{3}.*\nbalanced for \d+ steps"),
        ("flaky_simulator", r"return \d+, after \d+ env restarts"),
        ("http_env", r"return \d+ after \d+ steps"),
        ("own_learner", r"version 20 balances for \d{3} steps"),
        ("own_agent", r"mean return: -1\d\.\d"),
        ("supervision", r"solver \(stopped, restarts: 2\)"),
    ],
)
def test_an_example_runs(tmp_path, name, printed):
    assert re.search(printed, call(program=ROOT / f"examples/{name}.py", cwd=tmp_path)[0])


def test_the_custom_loss_runs_as_its_docstring_says(tmp_path):
    command = (ROOT / "examples/custom_loss.py").read_text().splitlines()[2].split()[1:]
    call(*command, "--dir", tmp_path, "--stop", "iterations=2")
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["penalty"] > 0


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_setting_and_metric_is_in_the_docs(name):
    algorithm = find_algorithm(name, stored=False).value
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    learn = SequenceSettings().model_dump() | algorithm.Settings().model_dump()
    names = *dict(flatten(PoolSettings(learn=learn).model_dump())), *Ledger(1).names
    assert [name for name in (*names, *algorithm.metrics) if f"`{name}`" not in docs] == []
