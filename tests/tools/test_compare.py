"""`asyncrl compare`, on folders that hold only settings and metrics."""

import json
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import trim_mean

from asyncrl import UsageError
from asyncrl.cli import results
from asyncrl.config.sources import write_config
from asyncrl.stats.interquartile import bootstrap_interval, interquartile_mean
from asyncrl.tools.compare import compare


def make_run(folder, returns, evaluations=None, **settings):
    """Write a run that has these returns in training, and in evaluation, by env steps."""
    folder.mkdir(parents=True)
    usual = {"env": "E", "algo": "ppo", "eval.every_steps": 10 if evaluations else None}
    (folder / "config.yaml").write_bytes(write_config(usual | settings))
    rows = [{"env_steps": steps, "episode_return": value} for steps, value in returns.items()]
    for steps, value in (evaluations or {}).items():
        rows.append({"env_steps": steps + 7, "eval/env_steps": steps, "eval/episode_return": value})
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def make_seeds(folder, scores, **settings):
    for seed, score in enumerate(scores):
        make_run(folder / f"seed-{seed}", {10: 0, 100: score}, seed=seed, **settings)


def summary(comparison):
    [ranking] = comparison.rankings
    return ranking.metric, ranking.env_steps, {each.name: each.iqm for each in ranking.estimates}


@pytest.mark.parametrize("runs", [1, 2, 3, 4, 5, 7, 8, 10, 25])
def test_the_interquartile_mean_is_scipys_trimmed_mean(runs):
    scores = np.random.default_rng(runs).standard_cauchy((3, runs))
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25, axis=1))


def test_the_interval_is_that_of_all_resamples_whatever_the_order():
    scores = np.array([3.0, 41, 17, 29, 8, 55])
    every_resample = trim_mean(list(product(scores, repeat=len(scores))), 0.25, axis=1)
    interval = bootstrap_interval(scores)
    assert interval == pytest.approx(np.quantile(every_resample, [0.025, 0.975]), abs=0.8)
    assert bootstrap_interval(scores[::-1]) == interval


def test_one_lucky_seed_does_not_win_and_only_what_differs_is_shown(tmp_path):
    make_seeds(tmp_path / "lucky", [1, 2, 4, 1000], learn={"lr": 0.1, "gamma": 0.9}, workers=1)
    make_seeds(tmp_path / "steady", [9, 10, 12, 13], learn={"gamma": 0.9, "lr": 0.2}, workers=2)
    comparison = compare(tmp_path)
    lines = [line.split() for line in str(comparison).splitlines()]
    assert lines[3] == ["steady", "4", "11.00", "9.00", "to", "13.00", "9.00", "to", "13.00"]
    assert lines[4][:3] == ["lucky", "4", "3.00"]
    assert lines[6:9] == [["experiment", "learn.lr"], ["steady", "0.2"], ["lucky", "0.1"]]
    assert comparison.rankings[0].notes == [
        "An interval from fewer than 10 runs is often too narrow."
    ]


def test_settings_of_one_algorithm_alone_count_only_among_its_own_experiments(tmp_path):
    make_seeds(tmp_path / "a", [3], learn={"clip": 1, "epochs": 1, "lr": 1})
    make_seeds(tmp_path / "b", [2], learn={"clip": 2, "epochs": 1, "lr": 1}, env_config={"g": 1})
    make_seeds(tmp_path / "c", [1], learn={"tau": 1, "lr": 2}, algo="sac")
    comparison = compare(tmp_path)
    assert comparison.rankings[0].differing == ["algo", "learn.clip", "learn.lr", "env_config.g"]
    assert ["learn.clip", "1", "2", "-"] in map(str.split, str(comparison).splitlines())


def test_a_longer_run_is_scored_where_the_shorter_ended(tmp_path):
    make_run(tmp_path / "short", {10: 0, 100: 50})
    make_run(tmp_path / "long", {50: 10, 150: 30, 1000: 900}, envs=2)
    comparison = compare(tmp_path)
    assert summary(comparison) == ("episode_return", 100, {"short": 50, "long": 20})
    assert "go on to 1,000 steps" in str(comparison) and "beginning with short" in str(comparison)


def test_runs_with_no_value_there_are_left_out_and_named(tmp_path):
    make_seeds(tmp_path / "a", [4, 6])
    make_run(tmp_path / "a/crashed", {5: -100})
    make_run(tmp_path / "unbegun", {0: None}, envs=2)
    make_run(tmp_path / "one-row", {102: 7}, envs=3)
    comparison = compare(tmp_path)
    assert summary(comparison) == ("episode_return", 100, {"one-row": 7, "a": 5})
    assert "no episode_return at 100 steps: a/crashed, unbegun." in str(comparison)


def test_evaluations_are_used_only_if_every_run_has_them(tmp_path):
    make_run(tmp_path / "a", {10: 1, 100: 2}, {0: 0, 80: 30})
    make_run(tmp_path / "b", {10: 1, 100: 3}, {0: 0, 100: 20}, envs=2, **{"eval.explore": True})
    make_run(tmp_path / "unbegun", {}, envs=3)
    assert summary(compare(tmp_path)) == ("eval/episode_return", 80, {"a": 30, "b": 16})
    assert "differ in eval.explore" in str(compare(tmp_path))
    training = ("episode_return", 100, {"b": 3, "a": 2})
    assert summary(compare(tmp_path, metric="episode_return")) == training
    make_run(tmp_path / "c", {10: 1, 100: 4}, {0: 0}, envs=4)  # Only its first weights played.
    assert summary(compare(tmp_path))[0] == "episode_return"


def test_one_or_two_runs_get_no_interval_and_a_repeated_seed_is_noted(tmp_path):
    make_seeds(tmp_path / "a", [1, 2])
    [ranking] = compare(tmp_path).rankings
    assert ranking.estimates[0].interval is None and "may be luck" in ranking.notes[0]
    make_run(tmp_path / "a/copy", {10: 0, 100: 1}, seed=0)
    assert "Some runs of a share a seed" in str(compare(tmp_path))


def test_each_env_is_ranked_alone(tmp_path):
    make_run(tmp_path / "a", {10: 1})
    make_run(tmp_path / "b", {900: 2}, env="package:Other")
    make_run(tmp_path / "c", {}, env="Unbegun")
    comparison = compare(tmp_path)
    assert [(r.env, r.env_steps) for r in comparison.rankings] == [("E", 10), ("Other", 900)]
    assert "The runs on Unbegun are left out" in str(comparison)


def test_a_strangers_text_is_shown_as_text(tmp_path):
    make_seeds(tmp_path / "$\\x{<b>$", [1, 2, 3], env_config={"a": "<script>\x1b[2J"})
    make_seeds(tmp_path / "plain", [1])
    comparison = compare(tmp_path, out=tmp_path / "c.svg")
    page = comparison._repr_html_()
    assert "\x1b" not in str(comparison) + page
    assert "&lt;script&gt;" in page and "<script>" not in page and "data:image/png" in page
    assert "$\\x{<b>$" in set(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())


def test_the_command_prints_and_draws_or_without_matplotlib_prints(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_seeds(tmp_path / "a", [1, 2, 3])
    with monkeypatch.context() as without:
        without.setattr(results, "find_spec", lambda name: None)
        results.run_compare([tmp_path], None, None)
    out = capsys.readouterr().out
    assert "IQM" in out and "needs matplotlib" in out and not list(tmp_path.glob("*.png"))
    results.run_compare([tmp_path], None, None)
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input_is_explained(tmp_path):
    with pytest.raises(UsageError, match="holds no run"):
        compare(tmp_path)
    make_run(tmp_path / "unbegun", {})
    with pytest.raises(UsageError, match="no row of these runs has a value for 'episode_return'"):
        compare(tmp_path)
    make_seeds(tmp_path / "a", [1])
    with pytest.raises(UsageError, match="Did you mean 'episode_return'"):
        compare(tmp_path, metric="episode_retrun")
