"""`asyncrl plot`, on folders that hold only settings and metrics."""

import json
from xml.etree import ElementTree

import pytest

from asyncrl import UsageError
from asyncrl.config.sources import write_config
from asyncrl.tools.plot import plot, read_curves


def make_run(folder, points, **settings):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_bytes(write_config({"env": "E", "algo": "ppo"} | settings))
    rows = [{"env_steps": x, "episode_return": y} for x, y in points]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows) + '{"env_')


@pytest.fixture
def runs(tmp_path):
    make_run(tmp_path / "a/0", [(0, None), (10, 0), (30, 4)], seed=0, learn={"lr": 1})
    make_run(
        tmp_path / "a/1", [(10, 2), (20, 8)], seed=1, learn={"lr": 1}, stop={"steps": 20}, workers=9
    )
    make_run(tmp_path / "é b", [(10, 1)], seed=0, learn={"lr": "$\\x{ <&$"})
    make_run(tmp_path / "unbegun", [], algo="dqn")
    return tmp_path


def test_seeds_share_a_band_as_far_as_each_got(runs):
    seeds, other = read_curves([runs, runs / "a/0"], ["episode_return"], "env_steps")
    assert (seeds.label, seeds.runs, other.runs) == ("ppo, learn.lr=1", 2, 1)
    found = [list(values) for values in (seeds.x, seeds.low, seeds.mean, seeds.high)]
    assert found == [[10, 20, 30], [0, 2, 4], [1, 5, 4], [2, 8, 4]]
    assert list(seeds.is_whole) == [True, True, False]


def test_a_label_is_drawn_as_its_text(runs):
    plot(runs, out=runs / "new/c.SVG")
    texts = set(ElementTree.parse(runs / "new/c.SVG").getroot().itertext())
    assert {"ppo, learn.lr=1 (2 runs)", "ppo, learn.lr=$\\x{ <&$"} <= texts


def test_bad_input_is_explained(runs):
    with pytest.raises(UsageError, match="Did you mean 'episode_return'"):
        read_curves([runs], ["episode_retrun"], "env_steps")
    with pytest.raises(UsageError, match="holds no run"):
        read_curves([runs / "nothing"], ["episode_return"], "env_steps")
    with pytest.raises(UsageError, match=r"\.png or \.svg"):
        plot(runs, out=runs / "c.txt")
    with pytest.raises(UsageError, match="no folder was given"):
        plot()
    with pytest.raises(UsageError, match="an argument of its own"):
        plot([runs])


def test_an_evaluations_score_is_drawn_where_its_weights_were_taken(tmp_path):
    make_run(tmp_path / "run", [], eval={"every_steps": 10})
    rows = [
        {"env_steps": now, "eval/env_steps": then, "eval/episode_return": score}
        for now, then, score in [(15, 0, 1), (30, 0, 1), (45, 20, 7)]
    ]
    (tmp_path / "run/metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
    [curve] = read_curves([tmp_path], ["eval/episode_return"], "env_steps")
    assert (curve.x.tolist(), curve.mean.tolist()) == ([0, 20], [1, 7])


def test_a_notebook_is_given_the_picture_and_no_file_is_written(runs, monkeypatch):
    monkeypatch.chdir(runs)
    before = set(runs.rglob("*"))
    drawn = plot("a", "é b", metrics="episode_return", x="steps")
    assert drawn._repr_png_().startswith(b"\x89PNG") and set(runs.rglob("*")) == before
    assert [axes.get_xlabel() for axes in drawn.figure.axes] == ["env_steps"]


def test_a_sweeps_runs_are_found_and_told_apart_by_their_folders(tmp_path):
    for number, name in enumerate(["trials/0", "finals/best"]):
        for seed in range(2):
            folder = tmp_path / f"runs/sweep/{name}/seed-{seed}"
            make_run(folder, [(10, 1)], seed=seed, learn=dict.fromkeys("abc", number))
    make_run(folder / "previous-1", [(10, 1)], learn=dict.fromkeys("abc", 7))
    curves = read_curves([tmp_path], ["episode_return"], "env_steps")
    found = [(curve.label.rpartition(", ")[2], curve.runs) for curve in curves]
    assert found == [("as in finals/best", 2), ("as in trials/0", 2)]
