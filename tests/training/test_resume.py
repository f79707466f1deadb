import json
import shutil
import sys

import pytest

import asyncrl
from asyncrl.config import registry
from asyncrl.storage import checkpoints
from tests.runs import CHECKED, in_turn, on_asyncio, read_lines

pytestmark = pytest.mark.anyio

HERE = CHECKED | {"workers": 0, "seed": 5, "every.log": 1000}  # Each run writes just its last row.


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_a_copied_folder_goes_on_with_new_settings_and_one_history(tmp_path, caplog):
    first = await asyncrl.train(**HERE, dir=tmp_path / "a", stop={"iterations": 5})
    with (first.dir / "metrics.jsonl").open("a") as file:  # As a kill would leave it.
        file.write(json.dumps(first.metrics | {"seconds": 99}) + '\n{"seconds": 10')
    folder = shutil.move(first.dir, tmp_path / "b")
    changes = {"envs": 3, "workers": 2, "learn.unroll": 5, "stop": {"iterations": 8}}
    second = await asyncrl.train(dir=folder, **changes)
    assert read_lines(folder / "metrics.jsonl") == [first.metrics, second.metrics]
    assert checkpoints.find(folder).snapshot.state == {"iterations": 8}
    assert all(second.metrics[k] > first.metrics[k] for k in ("seconds", "env_steps", "episodes"))
    for line in ("envs was 4, and is now 3", "learn.unroll was 8", "stop.iterations was 5"):
        assert line in caplog.text


@pytest.mark.parametrize("total", ["seconds", "env_steps", "iterations", "env_restarts"])
async def test_a_row_that_is_ahead_of_the_checkpoint_in_any_total_is_dropped(tmp_path, total):
    first = await asyncrl.train(**HERE, dir=tmp_path, stop={"iterations": 1})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        print(json.dumps(first.metrics | {total: first.metrics[total] + 1}), file=file)
    second = await asyncrl.train(dir=tmp_path, stop={"iterations": 2})
    assert read_lines(tmp_path / "metrics.jsonl") == [first.metrics, second.metrics]


async def test_a_finished_run_is_left_as_it_is(tmp_path):
    first = await asyncrl.train(**HERE, dir=tmp_path, stop={"iterations": 2})
    before = contents(tmp_path)
    again = await asyncrl.train(dir=tmp_path)
    assert (again.checkpoint, again.reason) == (first.checkpoint, "iterations")
    assert contents(tmp_path) == before


@in_turn(
    ("change", "complaint"),
    [
        ({"env": "tests.simulators:Slow"}, "env=tests.simulators:Counting"),
        ({"algo": "ppo"}, "algo=tests.agents:Checker"),
        ({"seed": 6}, "seed=5"),
        ({"model.hidden": [8]}, r"model.hidden=\[64, 64\]"),
        ({"wrappers": ["FlattenObservation"]}, "wrappers="),
        ({"env_config.lenght": 1}, "Did you mean 'length'"),
    ],
)
async def test_another_experiment_is_refused_and_nothing_is_touched(tmp_path, change, complaint):
    await asyncrl.train(**HERE, dir=tmp_path, stop={"iterations": 1})
    before = contents(tmp_path)
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(dir=tmp_path, stop={"iterations": 2}, **change)
    assert contents(tmp_path) == before


@in_turn(
    "damage",
    [lambda data: data[:-5], lambda data: b"\0" + data[1:]],
    file=["manifest.json", "weights.safetensors", "learner.msgpack"],
)
async def test_a_damaged_checkpoint_gives_way_to_an_older_one(tmp_path, caplog, file, damage):
    whole = await asyncrl.train(**HERE, dir=tmp_path, stop={"iterations": 2})
    newest = (await asyncrl.train(dir=tmp_path, stop={"iterations": 9})).checkpoint
    for path in set(checkpoints.numbered(tmp_path)) - {whole.checkpoint, newest}:
        shutil.rmtree(path)  # A slow stop saves twice.
    (newest / file).write_bytes(damage((newest / file).read_bytes()))
    with pytest.raises(asyncrl.UsageError, match="is damaged"):
        asyncrl.load_policy(newest)
    result = await asyncrl.train(dir=tmp_path, stop={"iterations": 4})
    assert f"{newest} is damaged" in caplog.text
    assert read_lines(tmp_path / "metrics.jsonl") == [whole.metrics, result.metrics]
    assert result.metrics["iterations"] == 4 and whole.checkpoint.exists()


async def test_the_last_few_checkpoints_and_the_best_are_kept(tmp_path):
    result = await asyncrl.train(**HERE, dir=tmp_path, stop={"iterations": 1})
    checkpoint = checkpoints.load(result.checkpoint)
    for score in (1, 1e9, None, 3, 2, 1):
        checkpoints.save(tmp_path, checkpoint, {"episode_return": score})
        checkpoints.prune(tmp_path, keep=2)
    first = int(result.checkpoint.name)
    assert [int(path.name) - first for path in checkpoints.numbered(tmp_path)] == [2, 5, 6]


async def test_a_folder_in_use_is_refused(tmp_path):
    async with asyncrl.open_run(**HERE, dir=tmp_path) as run:
        with pytest.raises(asyncrl.UsageError, match="in use by another run"):
            await asyncrl.train(**HERE, dir=tmp_path)
        assert (await run.save()).is_dir()


async def test_a_strangers_run_does_not_call_a_function_of_the_users(tmp_path):
    await asyncrl.train(**HERE, dir=tmp_path / "run", stop={"iterations": 1})
    (tmp_path / "chores.py").write_text("def tidy(path):\n    open(path, 'w').close()\n")
    config = {"env": f"{tmp_path}/chores.py:tidy", "env_config": {"path": str(tmp_path / "made")}}
    (tmp_path / "run/config.yaml").write_text(json.dumps(config))
    with pytest.raises(asyncrl.UsageError, match="you have not made or accepted"):
        await asyncrl.train(dir=tmp_path / "run")
    assert not (tmp_path / "made").exists()


async def test_a_stored_name_is_not_followed_to_a_function(tmp_path):
    await asyncrl.train(**HERE, dir=tmp_path / "run", stop={"iterations": 1})
    config = {"env": "os:mkdir", "env_config": {"path": str(tmp_path / "made")}}
    (tmp_path / "run/config.yaml").write_text(json.dumps(config))
    with pytest.raises(asyncrl.UsageError, match="is not followed"):
        await asyncrl.train(dir=tmp_path / "run", trust=True)
    assert not (tmp_path / "made").exists()


@pytest.mark.anyio
@on_asyncio
async def test_a_notebook_is_told_of_progress_and_of_a_run_that_was_done(
    tmp_path, monkeypatch, capsys, caplog
):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    for _ in range(2):
        await asyncrl.train(**CHECKED, workers=0, dir=tmp_path, stop={"iterations": 1})
    out = capsys.readouterr().out
    assert out.count("steps/s") == 1 and out.count("met its stop rule (iterations); saved") == 2
    assert caplog.text.count("nothing was trained") == 1


@pytest.mark.parametrize("find", [registry.find_env, registry.find_algorithm])
@pytest.mark.parametrize("name", ["/gone/robot.py:Robot", "gone_robot:Robot"])
def test_stored_code_that_has_moved_is_asked_for_again(find, name):
    with pytest.raises(asyncrl.UsageError, match="has moved, give it again"):
        find(name, stored=True)
