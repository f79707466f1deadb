"""A run deletes and overwrites only what it wrote, and no longer needs."""

import copy
import os
import shutil

import pytest

import asyncrl
from asyncrl.config.sources import read_config, write_config
from asyncrl.storage import checkpoints
from asyncrl.storage.folder import open_folder
from tests.runs import CHECKED, read_lines
from tests.shops import Clerk, Shop

pytestmark = pytest.mark.anyio

SHOP = {"env": Shop, "env_config.length": 3, "algo": Clerk, "workers": 0, "envs": 2, "seed": 1}
BEST = {"eval": {"every_steps": 1 << 30, "episodes": 1}}
REPLAYED = CHECKED | {"algo": "tests.agents:Replaying", "workers": 0, "env_config.length": 4}


def contents(folder):
    """Return the bytes of every file within a folder, by its path."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_users_files(folder, *names):
    """Write files that are not a run's, and return their contents by path."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"seconds": 3, "mine": 1}\n')
    return {folder / name: (folder / name).read_bytes() for name in names}


@pytest.mark.parametrize(
    "name",
    [
        *("config.yaml", "metrics.jsonl", "faults.jsonl", "status.json", "report.safetensors"),
        *("token", "address", "checkpoints/100/model.pt", "replay/000001.msgpack"),
    ],
)
async def test_another_tools_folder_is_refused_even_with_a_lock_in_it(tmp_path, name):
    before = add_users_files(tmp_path, name, ".lock")
    with pytest.raises(asyncrl.UsageError, match="is not a run's folder"):
        await asyncrl.train(**SHOP, dir=tmp_path)
    assert contents(tmp_path) == before


async def test_a_refused_run_leaves_what_it_found(tmp_path):
    before = add_users_files(tmp_path, ".lock", "notes.txt", "best/model.zip")
    with pytest.raises(asyncrl.UsageError, match="unknown argument"):
        await asyncrl.train(**SHOP, env_config={"lenght": 1}, dir=tmp_path)
    assert contents(tmp_path) == before


async def test_what_a_user_adds_to_a_run_outlives_its_pruning(tmp_path):
    settings = {"dir": tmp_path, "keep_checkpoints": 1, "replay.capacity": 300}
    first = await asyncrl.train(**REPLAYED, **settings, stop={"steps": 300})
    inside = first.checkpoint.relative_to(tmp_path) / "policy.onnx"
    names = "checkpoints/999/model.pt", "checkpoints/.draft/x", "replay/000000.msgpack", inside
    before = add_users_files(tmp_path, *names, ".config.yaml.draft", "address")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write("a note with no newline")
    for _ in range(2):
        steps = checkpoints.find(tmp_path).metrics["counts"]["env_steps"]
        await asyncrl.train(dir=tmp_path, stop={"steps": steps + 1000})
    with pytest.raises(asyncrl.UsageError, match=r"would overwrite .*address"):
        await asyncrl.train(dir=tmp_path, listen="0")
    assert contents(tmp_path).items() >= before.items()
    assert "a note with no newline" in (tmp_path / "metrics.jsonl").read_text().splitlines()


@pytest.mark.parametrize("name", ["faults.jsonl", "status.json", ".lock", "replay", "best"])
async def test_no_write_follows_a_link_out_of_the_folder(tmp_path, name):
    run = (await asyncrl.train(**SHOP, dir=tmp_path / "run", stop={"iterations": 1})).dir
    (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(tmp_path / "outside")
    with pytest.raises(asyncrl.UsageError, match="is a symbolic link"):
        await asyncrl.train(dir=run, stop={"iterations": 2})
    assert not (tmp_path / "outside").exists()


async def test_a_copy_made_of_hard_links_leaves_its_original_alone(tmp_path):
    await asyncrl.train(**SHOP, dir=tmp_path / "a", stop={"iterations": 1})
    before = contents(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=os.link)
    await asyncrl.train(dir=tmp_path / "b", stop={"iterations": 3})
    assert contents(tmp_path / "a") == before


async def test_a_run_with_no_checkpoints_is_set_aside_whole(tmp_path):
    await asyncrl.train(**SHOP, **BEST, dir=tmp_path, stop={"iterations": 2})
    shutil.rmtree(tmp_path / "checkpoints")
    before = {path: data for path, data in contents(tmp_path).items() if "lock" not in path.name}
    for mistake in ({"env_config.lenght": 3}, {"algo_config.gama": 3}):
        with pytest.raises(asyncrl.UsageError, match="Did you mean"):
            await asyncrl.train(**SHOP, **mistake, dir=tmp_path)
        assert contents(tmp_path).items() >= before.items() and not [*tmp_path.glob("previous*")]
    result = await asyncrl.train(**CHECKED, workers=0, dir=tmp_path, stop={"iterations": 1})
    for path, data in before.items():
        assert (tmp_path / "previous-1" / path.relative_to(tmp_path)).read_bytes() == data
    assert result.best is None and read_lines(tmp_path / "metrics.jsonl") == [result.metrics]


async def test_a_mistake_after_a_restore_costs_no_training_and_a_refusal_leaves_no_copy(tmp_path):
    settings = {"restore": tmp_path / "a", "dir": tmp_path / "b", "stop": {"iterations": 5}}
    await asyncrl.train(**SHOP, dir=tmp_path / "a", stop={"iterations": 1}, keep_checkpoints=1)
    with pytest.raises(asyncrl.UsageError, match=r"with the checkpoint from .*lenght"):
        await asyncrl.train(**settings, env_config={"lenght": 1})
    assert not (tmp_path / "b").exists()
    with pytest.raises(asyncrl.UsageError, match="episodes can't be 0"):
        async with asyncrl.open_run(**settings) as run:
            await asyncrl.evaluate((await run.wait()).checkpoint, episodes=0)
    assert checkpoints.find(tmp_path / "b").metrics["counts"]["iterations"] >= 5


async def test_a_damaged_checkpoint_says_its_remedy_only_if_no_older_one_is_taken(tmp_path, caplog):
    older = await asyncrl.train(**SHOP, dir=tmp_path, stop={"iterations": 1})
    newer = await asyncrl.train(dir=tmp_path, stop={"iterations": 30})
    (newer.checkpoint / "weights.safetensors").write_bytes(b"")
    with pytest.raises(checkpoints.Damaged, match=r"checksum\. Use an older one\.$") as raised:
        checkpoints.load(newer.checkpoint)
    assert str(copy.copy(raised.value)) == str(raised.value)
    assert checkpoints.locate(tmp_path)[0] == older.checkpoint
    assert caplog.messages[-1].endswith("weights.safetensors does not match its checksum.")


async def test_a_failed_prune_is_no_failed_save(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(f"{path} is busy")

    await asyncrl.train(**SHOP, dir=tmp_path, stop={"iterations": 1}, keep_checkpoints=1)
    monkeypatch.setattr(checkpoints, "_remove", refuse)
    result = await asyncrl.train(dir=tmp_path, stop={"iterations": 30})
    assert checkpoints.load(result.checkpoint).metrics["counts"]["iterations"] >= 30
    assert "could not be removed" in read_lines(tmp_path / "faults.jsonl")[0]["what"]


@pytest.mark.parametrize("change", ["env_config", "no more evaluations", "damage", "bit"])
async def test_a_best_that_no_longer_stands_is_set_aside(tmp_path, change):
    first = await asyncrl.train(**SHOP, **BEST, dir=tmp_path, stop={"iterations": 1})
    settings = {} if change in ("damage", "bit") else {"env_config.length": 2}
    if change == "no more evaluations":
        settings["eval.every_steps"] = None
    if change == "damage":
        (first.best / "weights.safetensors").write_bytes(b"")
    if change == "bit":
        manifest = first.best / "manifest.json"
        manifest.write_text(manifest.read_text().replace('"metrics"', '"metricr"'))
    before = contents(first.best)
    second = await asyncrl.train(dir=tmp_path, stop={"iterations": 9}, **settings)
    [aside] = checkpoints.numbered(tmp_path / "best-1")
    assert sorted(contents(aside).values()) == sorted(before.values())
    score = second.best and checkpoints.metrics_of(second.best)["eval/episode_return"]
    assert score == {"env_config": 3, "no more evaluations": None, "damage": 6, "bit": 6}[change]


async def test_old_returns_meet_no_stop_rule_and_their_best_checkpoint_is_kept(tmp_path):
    settings = {"dir": tmp_path, "keep_checkpoints": 1, "stop": {"return": 6, "iterations": 200}}
    first = await asyncrl.train(**SHOP, **settings)
    second = await asyncrl.train(**settings, env_config={"length": 2})
    assert (first.reason, second.reason) == ("return", "iterations")
    assert checkpoints.numbered(tmp_path) == [first.checkpoint, second.checkpoint]
    assert checkpoints.best(tmp_path) == second.checkpoint


async def test_evaluate_plays_the_env_that_the_folders_settings_show(tmp_path):
    result = await asyncrl.train(**SHOP, dir=tmp_path, stop={"iterations": 1})
    edited = read_config(tmp_path / "config.yaml").values | {"env_config": {"length": 2}}
    (tmp_path / "config.yaml").write_bytes(write_config(edited))
    assert (await asyncrl.evaluate(tmp_path, episodes=1)).lengths == [2]
    assert (await asyncrl.evaluate(result.checkpoint, episodes=1)).lengths == [3]


@pytest.mark.parametrize("keep", [True, False])
async def test_replay_of_another_env_config_is_asked_about(tmp_path, keep):
    def rows():
        return checkpoints.find(tmp_path).replay["buffers"]["training"]["files"]

    first = await asyncrl.train(**REPLAYED, dir=tmp_path, stop={"steps": 300})
    before = contents(tmp_path)
    old_rows = rows()
    change = {"env_config.length": 5, "stop": {"steps": first.metrics["env_steps"] + 300}}
    with pytest.raises(asyncrl.UsageError, match=r"replay\.keep=true.*replay\.keep=false"):
        await asyncrl.train(dir=tmp_path, **change)
    assert contents(tmp_path) == before
    await asyncrl.train(dir=tmp_path, **change, replay={"keep": keep})
    assert (old_rows[0] in rows()) == keep
    assert "keep" not in read_config(tmp_path / "config.yaml").values["replay"]


async def test_a_hand_written_config_is_kept_and_does_not_change_what_is_evaluated(tmp_path):
    await asyncrl.train(**SHOP, dir=tmp_path, stop={"iterations": 1})
    mine = "# my notes\nseed: 1\n"
    (tmp_path / "config.yaml").write_text(mine)
    assert (await asyncrl.evaluate(tmp_path, episodes=1)).lengths == [3]
    for iterations in (5, 9):
        await asyncrl.train(**SHOP, dir=tmp_path, stop={"iterations": iterations})
    assert [path.read_text() for path in tmp_path.glob("config.yaml-*")] == [mine]


async def test_nan_in_env_config_is_no_change(tmp_path):
    settings = SHOP | BEST | {"env_config.breaks_at": float("nan"), "dir": tmp_path}
    for iterations in (1, 9):
        await asyncrl.train(**settings, stop={"iterations": iterations})
    assert checkpoints.find(tmp_path).env_changes == 0 and not (tmp_path / "best-1").exists()


@pytest.mark.parametrize(("steps", "is_kept"), [(0, False), (1, True)])
def test_a_refused_run_keeps_its_folder_only_if_it_took_a_step(tmp_path, steps, is_kept):
    with pytest.raises(asyncrl.UsageError), open_folder(tmp_path / "run", "") as folder:
        folder.add_row({"seconds": 0.1, "env_steps": steps, "trained_steps": 0})
        raise asyncrl.UsageError("refused")
    assert (tmp_path / "run").exists() == is_kept
