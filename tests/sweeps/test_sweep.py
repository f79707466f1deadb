"""Whole sweeps, and `train --seeds`, with real processes."""

import json
import os
import shutil

import pytest

import asyncrl
from asyncrl.config.sources import read_config
from asyncrl.storage.folder import is_live
from tests.runs import ROOT, call, flags, launch, read_lines
from tests.waiting import wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
RUN = {
    "env": "tests.sweeps.dials:Dial",
    "algo": "tests.sweeps.dials:Turner",
    "envs": 1,
    "workers": 0,
    "stop": {"steps": 50},
}
SWEEP = RUN | {"seed": 0, "eval.episodes": 1, "search": {"learn.turn": {"low": 0, "high": 1}}}
SMALL = {"trials": 4, "seeds": 1, "leaders": 1, "final_seeds": 1}


def trials_of(folder):
    file = folder / "sweep.json"
    return json.loads(file.read_text())["trials"] if file.exists() else []


def test_a_killed_sweep_resumes_and_its_winner_beats_the_defaults_on_fresh_seeds(tmp_path):
    settings = SWEEP | {"sweep": SMALL | {"trials": 7, "leaders": 2, "final_seeds": 2}}
    (tmp_path / "dial.json").write_text(json.dumps(settings | {"env_config.pause": 0.005}))
    folder = tmp_path / "runs/dial"
    with launch("sweep", "dial.json", cwd=tmp_path):
        wait_until(lambda: sum(each["state"] == "complete" for each in trials_of(folder)) >= 2, 90)
    before = trials_of(folder)
    assert any(trial["state"] == "running" for trial in before)
    done = [folder / f"trials/{t['number']}" for t in before if t["state"] == "complete"]
    rows = [read_lines(trial / "seed-0/metrics.jsonl") for trial in done]

    out, _ = call("sweep", "dial.json", cwd=tmp_path)
    after = trials_of(folder)
    assert [trial["draws"] for trial in after[: len(before)]] == [t["draws"] for t in before]
    assert rows == [read_lines(trial / "seed-0/metrics.jsonl") for trial in done]
    assert len(after) == 7 and {trial["state"] for trial in after} <= {"complete", "pruned"}
    for trial in after:
        score = -abs(trial["draws"]["learn.turn"] - 0.7)
        assert trial["curves"][0][-1] == pytest.approx(score, abs=1e-3)
    best = min((trial["draws"]["learn.turn"] for trial in after), key=lambda x: abs(x - 0.7))
    assert read_config(folder / "best.yaml").values["learn"] == {"turn": round(best, 3)}
    assert "defaults        -0.7 " in out
    assert {path.name for path in folder.glob("finals/*/*")} == {"seed-100", "seed-101"}
    assert "return -0." in call("train", "--config", folder / "best.yaml", cwd=tmp_path)[0]

    _, error = call("sweep", "dial.json", "--set", "stop.steps=60", cwd=tmp_path, status=2)
    assert "holds a sweep with" in error and trials_of(folder) == after


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trials_that_fail_or_die_end_nothing_and_those_behind_are_cut_short(tmp_path):
    folder = tmp_path / "sweep"
    shutil.copytree(ROOT / "tests/fixtures/sweep-format-1", folder)
    # It has four complete trials, and these are under way: one behind, one broken and one fatal.
    search = SWEEP["search"] | {
        "env_config.broken": [False, True],
        "env_config.fatal": [False, True],
    }
    settings = SWEEP | {"search": search, "env_config.pause": 0.02, "stop": {"steps": 400}}
    settings |= {"faults.budget": 0, "eval.every_steps": 20, "eval_envs": 1}
    plan = SMALL | {"trials": 7}
    result = await asyncrl.sweep(**settings, sweep=plan, dir=folder, time_limit=0.01)
    assert result.best is None
    result = await asyncrl.sweep(**settings, sweep=plan, dir=folder)
    behind, broken, fatal = trials_of(folder)[4:]
    assert behind["state"] == "pruned" and len(behind["curves"][0]) > 10
    assert read_lines(folder / "trials/5/seed-0/metrics.jsonl")[-1]["env_steps"] < 400
    assert broken["state"] == "failed" and "no licence" in broken["error"]
    assert fatal["state"] == "failed" and "status 3" in fatal["error"]
    assert [(each.name, round(each.mean, 2)) for each in result.finalists] == [
        ("trial-2", 0),
        ("defaults", -0.7),
    ]


async def test_a_sweep_whose_trials_all_fail_gives_up_and_can_be_mended(tmp_path):
    settings = SWEEP | {"dir": tmp_path, "faults.budget": 0, "eval.goal": "min"}
    with pytest.raises(asyncrl.RunFailed, match=r"all failed.*no licence"):
        await asyncrl.sweep(**settings, env_config={"broken": True})
    result = await asyncrl.sweep(**settings, sweep=SMALL | {"trials": 2})
    assert result.finalists[0].name == "defaults"  # Nothing scores lower than they do.
    assert "learn" not in read_config(result.best).values


async def test_a_run_that_was_stopped_in_its_last_evaluation_is_not_scored_by_an_earlier(tmp_path):
    settings = SWEEP | {"dir": tmp_path, "sweep": SMALL | {"trials": 1}}
    await asyncrl.sweep(**settings)
    run = tmp_path / "finals/defaults/seed-100"
    status = json.loads((run / "status.json").read_text())
    (run / "status.json").write_text(json.dumps(status | {"last_evaluation": None}))
    stale = read_lines(run / "metrics.jsonl")[-1] | {"eval/episode_return": -9}
    (run / "metrics.jsonl").write_text(json.dumps(stale) + "\n")
    result = await asyncrl.sweep(**settings)
    assert result.finalists[1].scores == [pytest.approx(-0.7)]


async def test_a_run_whose_last_evaluation_is_given_up_has_no_score(tmp_path):
    settings = SWEEP | {
        "eval.env_config.endless": True,
        "eval.max_steps": 5,
        "eval.every_steps": 1000,
    }
    with pytest.raises(asyncrl.RunFailed, match="its last weights got no eval/episode_return"):
        await asyncrl.sweep(**settings, dir=tmp_path, sweep=SMALL | {"trials": 1})


async def test_another_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(asyncrl.UsageError, match="not a sweep's folder"):
        await asyncrl.sweep(**SWEEP, dir=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_seeds_are_trained_on_cpus_of_their_own_and_resumed(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    settings = RUN | {"env_config.notes": notes, "workers": None, "envs": 2}
    command = "train", *flags(settings), "--seeds", "3-4,9", "--dir", tmp_path / "runs"
    call(*command)
    shares = {tuple(json.loads(file.read_text())) for file in notes.iterdir()}
    assert sorted(cpu for share in shares for cpu in share) == sorted(os.sched_getaffinity(0))
    assert len(shares) == min(3, len(os.sched_getaffinity(0)))
    call(*command, "--stop", "steps=300")
    for seed in (3, 4, 9):
        run = tmp_path / f"runs/seed-{seed}"
        steps = [row["env_steps"] for row in read_lines(run / "metrics.jsonl")]
        assert steps[0] < 300 <= steps[-1] and not is_live(run)
        assert read_config(run / "config.yaml").values["seed"] == seed
    call(*command, "--stop", "steps=1e9", "--time-limit", 1, status=75)
