"""Folders that earlier releases wrote can still be shown, played and resumed.

Never change one of those fixtures: add another when a format changes.
"""

import json
import shutil
from functools import partial

import anyio
import pytest

import asyncrl
from asyncrl.config.sources import read_config
from asyncrl.replay import Buffer
from asyncrl.storage import checkpoints
from asyncrl.storage.migrations import upgrade_names, upgrade_settings
from asyncrl.wire import encode
from tests.cues import Everything
from tests.runs import ROOT, call, read_lines


@pytest.fixture(params=["run-format-1", "run-format-2"])
def folder(request, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "run")


@pytest.mark.slow
def test_an_old_run_is_shown_played_and_resumed(folder):
    assert "met its stop rule" in call("status", folder)[0]
    assert anyio.run(asyncrl.evaluate, folder).mean_return >= 450
    rows = read_lines(folder / "metrics.jsonl")
    before = checkpoints.find(folder).snapshot.state
    stop = {"iterations": rows[-1]["iterations"] + 1}
    result = anyio.run(lambda: asyncrl.train(dir=folder, stop=stop))
    after = checkpoints.find(folder).snapshot.state
    assert read_lines(folder / "metrics.jsonl")[: len(rows)] == rows
    assert after["optimizer"]["steps"] == result.metrics["updates"] > rows[-1]["updates"]
    assert all(after[k]["count"] > before[k]["count"] for k in ("observations", "rewards"))


def test_a_run_from_before_the_defaults_changed_plays_exactly_as_it_did(tmp_path):
    """The figures are what the release that stored it gave."""
    folder = shutil.copytree(ROOT / "tests/fixtures/defaults-format-1", tmp_path / "run")
    returns = anyio.run(lambda: asyncrl.evaluate(folder, episodes=4, trust=True)).returns
    assert returns == pytest.approx([78.834576, 99.432804, 3.9894975, 4.7630888], rel=1e-5)
    action, _ = asyncrl.load_policy(folder).predict(Everything().reset(seed=0)[0])
    assert action["move"] == 2 and action["spend"] == pytest.approx([0.18545368], rel=1e-4)


@pytest.mark.parametrize(
    ("fixture", "learn"),
    [
        ("defaults-format-1", {"lr_decay": 0, "weight_averaging": 0, "normalize_rewards": True}),
        ("replay-format-1", {"huber": 1, "normalize_rewards": False, "max_grad_norm": 10}),
    ],
)
def test_it_resumes_with_the_old_values_written_in(tmp_path, fixture, learn, caplog):
    folder = shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path / "run")
    for _ in range(2):  # From format 1, and then from what that became.
        stop = {"updates": checkpoints.find(folder).metrics["counts"]["updates"] + 1}
        anyio.run(partial(asyncrl.train, dir=folder, stop=stop, trust=True))
        stored = read_config(folder / "config.yaml").values
        assert stored["version"] == 2 and stored["learn"].items() >= learn.items()
        assert stored["model"].items() >= {"cnn_padding": False, "max_bound": 1e6}.items()
        assert stored["faults"]["budget"] is None  # Its 10 was only that release's default.
    changed = {line.partition(" was ")[0].rpartition(".")[2] for line in caplog.messages}
    assert changed.isdisjoint([*learn, "cnn_padding"])


def test_an_old_replay_comes_back_whole(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/replay-format-1", tmp_path / "run")
    before = checkpoints.find(folder)
    restored = []
    old = before.replay["buffers"]["training"]

    class Watched(Buffer):
        def load(self, state):
            super().load(state)
            restored.append((self.storage.ids.stop, self.save(), self.sample(8)))

    stop = {"updates": before.metrics["counts"]["updates"] + 1}
    result = anyio.run(lambda: asyncrl.train(dir=folder, replay={"factory": Watched}, stop=stop))
    [(rows, state, samples)] = restored
    assert (rows, encode(state)) == (old["stop"], encode(old["buffer"]))
    assert samples.observation.shape == (8, 2, 4) and set(samples.reward) <= {1, 1.99}
    assert checkpoints.find(folder).snapshot.state["progress"][1] == result.metrics["updates"]
    assert read_lines(folder / "faults.jsonl") == []


def test_a_newer_format_asks_for_an_upgrade(folder):
    manifest = checkpoints.numbered(folder)[-1] / "manifest.json"
    manifest.write_text(json.dumps({"format": checkpoints.FORMAT + 1}))
    with pytest.raises(asyncrl.UsageError, match="Upgrade asyncrl"):
        asyncrl.load_policy(folder)


def test_a_warm_start_from_an_old_run_takes_its_treatment_of_inputs(tmp_path):
    settings = {"env": Everything, "model.hidden": [2], "workers": 0, "stop.iterations": 1}
    settings |= {"init.run": ROOT / "tests/fixtures/defaults-format-1", "learn.unroll": 4}
    anyio.run(partial(asyncrl.train, dir=tmp_path, **settings))
    assert read_config(tmp_path / "config.yaml").values["model"]["max_bound"] == 1e6


def test_an_old_run_keeps_a_budget_that_it_was_given_and_the_copies_that_it_evaluated_on():
    old = {"version": 1, "envs": 8, "faults": {"budget": 1000}, "eval": {"every_steps": 9}}
    upgraded = upgrade_settings(old)
    assert (upgraded["faults"]["budget"], upgraded["eval_envs"]) == (1000, 8)


def test_built_in_classes_that_were_stored_by_path_get_their_stable_names(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")
    assert checkpoints.find(folder).policy == "asyncrl:DensePolicy"
    old = {
        "wrappers": [
            {"asyncrl.envs.wrappers:TimeLimit": {"max_episode_steps": 9}},
            "mine:SplitHead",
        ],
        "replay": {"factory": "asyncrl.replay.buffer:Buffer", "capacity": 9},
    }
    assert upgrade_names(old) == {
        "wrappers": [{"asyncrl:TimeLimit": {"max_episode_steps": 9}}, "mine:SplitHead"],
        "replay": {"factory": "asyncrl:Buffer", "capacity": 9},
    }


def test_a_run_stores_no_path_into_this_package(tmp_path):
    settings = {"env": "CartPole-v1", "algo": "dqn", "workers": 0, "replay.factory": Buffer}
    settings |= {"wrappers": [asyncrl.TimeLimit], "stop.steps": 10, "dir": tmp_path}
    result = anyio.run(partial(asyncrl.train, **settings))
    for path in (tmp_path / "config.yaml", result.checkpoint / "run.msgpack"):
        assert b"asyncrl." not in path.read_bytes() and b"asyncrl:Buffer" in path.read_bytes()
    anyio.run(partial(asyncrl.train, dir=tmp_path, stop={"steps": result.metrics["env_steps"] + 1}))
