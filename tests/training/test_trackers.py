"""The sinks `wandb` and `mlflow`, against the real libraries: offline, and with a local store.

Both libraries' reports to their makers are turned off, and W&B's addresses are on loopback.
"""

import json
import os
import shutil
import sqlite3
import struct
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import numpy as np
import psutil
import pytest

import asyncrl
from asyncrl import UsageError
from asyncrl.config.registry import find_sink
from asyncrl.config.sources import write_config
from asyncrl.stats.tracker import Tracker, TrackerRun
from asyncrl.storage.folder import open_folder
from asyncrl.training.tracking import TrackerSink, name_run
from tests.runs import CHECKED, flags, launch, read_lines
from tests.waiting import is_running, wait_until

SECRET = "k7Qz-93mXw-p2Lr8"
NOWHERE = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def nothing_calls_out(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": NOWHERE,
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": NOWHERE,
        "NETRC": tmp_path / "home/netrc",
        **{f"WANDB_{name}_DIR": tmp_path / "home" for name in ("CONFIG", "CACHE", "DATA")},
        "SIMULATOR_KEY": SECRET,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("asyncrl.safe_text._secret_names", set())


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """A place for a database, which is slow to make, and so is copied for each test."""
    return tmp_path_factory.mktemp("mlflow") / "empty.db"


@pytest.fixture
def client(empty_store, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    if not empty_store.exists():
        MlflowClient(f"sqlite:///{empty_store}").search_experiments()
    shutil.copy(empty_store, tmp_path / "mlflow.db")
    return MlflowClient()


@pytest.fixture
def wandb(monkeypatch):
    for hook in ("exit", "excepthook"):  # wandb replaces these, so have them put back.
        monkeypatch.setattr(sys, hook, getattr(sys, hook))
    import wandb

    yield wandb
    wandb.teardown()


def open_sink(kind, folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_bytes(write_config({"env": "E", "algo": "ppo"} | settings))
    kind = find_sink(kind, stored=False).value if isinstance(kind, str) else kind
    return TrackerSink(kind, folder)


def invoke(kind, folder, rows=(), reason="steps", **settings):
    """Do to a sink what one invocation does, and return the id of its tracker run."""
    sink = open_sink(kind, folder, **settings)
    for row in rows:
        sink.write(row)
    (folder / "status.json").write_text(json.dumps({"reason": reason}))
    sink.close()
    [record] = folder.glob(f"{getattr(kind, 'name', kind)}-run.json")
    return json.loads(record.read_text())["runs"][-1]["id"]


class Offline:
    """What W&B has logged offline in one invocation, and would upload."""

    def __init__(self, file):
        from wandb.proto.wandb_internal_pb2 import Record

        records = [Record.FromString(data) for data in self._read_log(file.read_bytes())]
        self.run = next(record.run for record in records if record.HasField("run"))
        self.exit_code = next((r.exit.exit_code for r in records if r.HasField("exit")), None)
        self.config = self._as_dict(item for record in records for item in record.config.update)
        self.rows = [self._as_dict(r.history.item) for r in records if r.HasField("history")]
        self.axes = {r.metric.glob_name: r.metric.step_metric for r in records}

    @classmethod
    def all_in(cls, folder):
        files = folder.glob("wandb/offline-run-*/*.wandb")
        return sorted(map(cls, files), key=lambda log: log.run.start_time.ToNanoseconds())

    @staticmethod
    def _as_dict(items):
        return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}

    @staticmethod
    def _read_log(data):
        """Yield the records of a file in LevelDB's log format, after W&B's header."""
        header, block, ends_record = struct.Struct("<IHB"), 32768, (1, 4)
        position, record = 7, b""
        while position + header.size <= len(data):
            if -position % block < header.size:
                position += -position % block
            _, size, kind = header.unpack_from(data, position)
            position += header.size + size
            record += data[position - size : position]
            if kind in ends_record:
                yield record
                record = b""


class Fake(Tracker):
    """A tracker that keeps what it is told, for the tests that are about the run's folder."""

    name = "mlflow"

    def __init__(self, description):
        Fake.description = description
        self.run = (description.earlier or [TrackerRun(os.urandom(4).hex(), "p")])[-1]

    def log(self, values, env_steps):
        pass

    def finish(self, outcome):
        pass


@pytest.mark.parametrize(
    ("folder", "name", "group"),
    [
        ("/x/runs/a", "a", None),
        ("/x/runs/a/seed-3", "a/seed-3", "a"),
        ("/x/runs/a/3", "a/3", "a"),
        ("/x/lr/trials/12/seed-0", "lr/trials/12/seed-0", "lr/trials/12"),
        ("/x/lr/finals/best/seed-1", "lr/finals/best/seed-1", "lr/finals/best"),
        ("/7", "7", None),
    ],
)
def test_a_name_has_enough_of_the_path(folder, name, group):
    assert name_run(Path(folder)) == (name, group)


def test_a_moved_folder_keeps_its_tracker_run_and_a_copy_gets_its_own(tmp_path):
    first = invoke(Fake, tmp_path / "a")
    assert invoke(Fake, (tmp_path / "a").rename(tmp_path / "moved")) == first
    (tmp_path / "link").symlink_to(tmp_path / "moved")
    assert invoke(Fake, tmp_path / "link") == first
    copy = invoke(Fake, shutil.copytree(tmp_path / "moved", tmp_path / "copy"))
    assert invoke(Fake, tmp_path / "copy") == copy != first == invoke(Fake, tmp_path / "moved")
    (tmp_path / "moved").rename(tmp_path / "old")
    assert invoke(Fake, tmp_path / "moved") != first == invoke(Fake, tmp_path / "old")


def test_a_run_that_begins_anew_in_a_folder_gets_a_new_tracker_run(tmp_path):
    with open_folder(tmp_path, "") as folder:
        first = invoke(Fake, tmp_path)
        folder.add_row({"seconds": 1, "env_steps": 5, "trained_steps": 0})
        folder.set_aside_unsaved_run()
        assert invoke(Fake, tmp_path) != first
    assert first in (tmp_path / "previous-1/mlflow-run.json").read_text()


def test_anothers_file_is_kept_and_a_newer_format_is_refused(tmp_path):
    record = tmp_path / "mlflow-run.json"
    with_path = {"format": 1, "folder": "/", "runs": [{"id": "../x", "project": "p"}]}
    for number, text in enumerate(["mine", "[1]", json.dumps(with_path)], 1):
        record.write_text(text)
        invoke(Fake, tmp_path)
        assert (tmp_path / f"mlflow-run.json-{number}").read_text() == text
    record.write_text('{"format": 2}')
    with pytest.raises(UsageError, match="newer format"):
        invoke(Fake, tmp_path)


def test_secrets_are_hidden_in_the_settings(tmp_path):
    given = {
        "key": "${env:SIMULATOR_KEY}",
        "pasted": f"use {SECRET}",
        "api_key": "written-out",
        "token": "${env:OTHER}",
        "url": "https://me:p@ss@host/a?level=2&access_token=abc",
        "max_tokens": 5,
    }
    invoke(Fake, tmp_path, env_config=given, wrappers=[{"m:Login": {"password": "written-out"}}])
    assert Fake.description.settings == {
        "env": "E",
        "algo": "ppo",
        "env_config.key": "${env:SIMULATOR_KEY}",
        "env_config.pasted": "use ${env:SIMULATOR_KEY}",
        "env_config.api_key": "<hidden>",
        "env_config.token": "${env:OTHER}",
        "env_config.url": "https://<hidden>@host/a?level=2&access_token=<hidden>",
        "env_config.max_tokens": 5,
        "wrappers": [{"m:Login": {"password": "<hidden>"}}],
    }


@pytest.mark.parametrize(
    "given",
    [
        {"credentials": {"user": "u", "key": "8675309"}},
        {"password": 8675309},
        {"secrets": {"db": ["8675309"]}},
        {"url": "https://8675309@host/"},
        {"url": "postgres://me:a/8675309@host/db"},
        {"url": "https://host/?key=8675309"},
        {"arguments": ["--token=8675309"]},
        {"database": "host=h password=8675309 port=1"},
    ],
)
def test_a_credential_is_hidden_however_it_is_written(tmp_path, given):
    invoke(Fake, tmp_path, env_config=given)
    sent = str(Fake.description.settings)
    assert "<hidden>" in sent and "8675309" not in sent


def test_a_misspelt_sink_is_explained():
    with pytest.raises(UsageError, match="Did you mean 'wandb'"):
        find_sink("wanb", stored=False)


ODD_NAMES = ["a<b", "a>b", "stats//x/", "../up", "", "_step", "é*", "n" * 300, "n" * 301]
ODD_ROW = {
    "env_steps": 5,
    **{name: 100 + number for number, name in enumerate(ODD_NAMES)},
    "unknown": None,
    "nan": float("nan"),
    "histogram": {"values": [1, 5], "counts": [3, 1]},
    "empty": {"values": [], "counts": []},
    "array": np.array([[1, np.inf], [3, np.nan]], np.float32),
    "huge": np.array([-1e308, 1e308]),
    "constant": np.array([1e30]),
    "mask": np.array([True, False]),
    "no_entries": np.zeros(0),
}


@pytest.mark.slow
def test_mlflow_has_one_run_across_resumes_and_tags_what_changed(client, tmp_path):
    def rows(*steps):
        return [{"env_steps": step, "loss": step / 10} for step in steps]

    folder = tmp_path / "a/seed-0"
    run_id = invoke("mlflow", folder, rows(10, 30), "failed", learn={"lr": 1, "clip": 2})
    assert client.get_run(run_id).info.status == "FAILED"
    sink = open_sink("mlflow", folder, learn={"lr": 3}, envs=4)  # This one is killed.
    sink.write(*rows(20))
    run = client.get_run(run_id)
    changed = {key: value for key, value in run.data.tags.items() if key.startswith("changed.")}
    assert changed == {"changed.learn.lr": "3", "changed.learn.clip": "unset"}
    assert (run.info.status, run.data.params["learn.lr"]) == ("RUNNING", "1")

    assert invoke("mlflow", folder, rows(40), learn={"lr": 1, "clip": 2}, envs=4) == run_id
    [run] = client.search_runs([client.get_experiment_by_name("asyncrl").experiment_id])
    assert run.data.tags == {"mlflow.runName": "a/seed-0", "group": "a"}
    assert (run.info.status, run.data.params["envs"]) == ("FINISHED", "4")
    history = sorted((m.step, m.value) for m in client.get_metric_history(run_id, "loss"))
    assert history == [(10, 1), (20, 2), (30, 3), (40, 4)]


@pytest.mark.slow
def test_mlflow_takes_any_name_and_value(client, tmp_path):
    config = {"a[0]": "x" * 9000} | {f"key{number}": number for number in range(150)}
    run = client.get_run(invoke("mlflow", tmp_path / "a", [ODD_ROW], env_config=config))
    metrics = run.data.metrics
    assert {100 + number for number in range(len(ODD_NAMES))} <= set(metrics.values())
    assert [metrics[f"histogram/{part}"] for part in ("min", "mean", "max")] == [1, 2, 5]
    assert (metrics["array/mean"], metrics["huge/mean"], metrics["mask/mean"]) == (2, 0, 0.5)
    assert not [key for key in metrics if key.startswith(("unknown", "nan", "empty", "no_"))]
    assert len(run.data.params) == len(config) + 2


@pytest.mark.slow
def test_mlflow_follows_its_variables_and_a_change_of_store(
    client, empty_store, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    first = invoke("mlflow", tmp_path / "a")
    assert client.get_experiment(client.get_run(first).info.experiment_id).name == "mine"
    with monkeypatch.context() as elsewhere:
        other = shutil.copy(empty_store, tmp_path / "other.db")
        elsewhere.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{other}")
        assert invoke("mlflow", tmp_path / "a") != first and "has no run" in caplog.text
    assert invoke("mlflow", tmp_path / "a") == first
    client.delete_run(first)
    assert invoke("mlflow", tmp_path / "a") != first


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_runs_that_start_at_once_share_a_new_mlflow_store(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import pathlib, sys, asyncrl.stats.mlflow\n"
        "from asyncrl.training.tracking import TrackerSink\n"
        "print(flush=True), sys.stdin.read()\n"
        "TrackerSink(asyncrl.stats.mlflow.MLflow, pathlib.Path.cwd()).write({'env_steps': 1})"
    )
    with ExitStack() as stack:
        processes = []
        for seed in range(2):
            folder = tmp_path / f"a/seed-{seed}"
            folder.mkdir(parents=True)
            (folder / "config.yaml").write_text("env: E")
            processes.append(stack.enter_context(launch(python=[script], cwd=folder, stdin=PIPE)))
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        for process in processes:
            errors = process.stderr.read()
            assert process.wait() == 0, errors
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        runs = store.execute("SELECT name, experiment_id FROM runs JOIN metrics USING (run_uuid)")
        assert sorted(runs) == [("a/seed-0", 1), ("a/seed-1", 1)]


@pytest.mark.slow
def test_wandb_has_one_id_across_resumes_and_keeps_steps_that_go_back(wandb, tmp_path, monkeypatch):
    folder = tmp_path / "a/seed-0"
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    invoke("wandb", folder, [{"env_steps": 30}], "interrupted", learn={"lr": 1})
    wandb.teardown()
    monkeypatch.delenv("WANDB_PROJECT")
    run_id = invoke("wandb", folder, [{"env_steps": 20}, {"env_steps": 20}], learn={"lr": 3})
    logs = Offline.all_in(folder)
    runs = {(x.run.run_id, x.run.project, x.run.display_name, x.run.run_group) for x in logs}
    assert runs == {(run_id, "mine", "a/seed-0", "a")}
    assert [(log.config["learn.lr"], log.exit_code) for log in logs] == [(1, 255), (3, 0)]
    assert [row["env_steps"] for log in logs for row in log.rows] == [30, 20, 20]
    assert logs[1].axes["*"] == "env_steps"


@pytest.mark.slow
def test_wandb_takes_any_name_and_value_beside_other_runs(wandb, tmp_path):
    other = open_sink("wandb", tmp_path / "other")
    invoke("wandb", tmp_path / "a", [ODD_ROW])
    other.write({"env_steps": 9})
    other.close()
    assert wandb.run is None
    assert [row["env_steps"] for row in Offline.all_in(tmp_path / "other")[0].rows] == [9]
    [log] = Offline.all_in(tmp_path / "a")
    [row] = log.rows
    assert all(100 + number in row.values() for number in range(len(ODD_NAMES)))
    assert row.get("_step", 0) == 0 and log.run.project == "asyncrl"
    counts = {name: sum(row[f"{name}.values"]) for name in ("array", "huge", "constant", "mask")}
    assert counts == {"array": 2, "huge": 2, "constant": 1, "mask": 2}
    bins, values = row["histogram.bins"], row["histogram.values"]
    assert (bins[0], bins[-1], values[0], values[-1]) == (1, 5, 3, 1)
    assert not [key for key in row if key.startswith(("unknown", "nan", "empty", "no_"))]


@pytest.mark.slow
def test_wandb_without_a_login_logs_offline_and_says_so(wandb, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE")
    invoke("wandb", tmp_path, [{"env_steps": 1}])
    assert len(Offline.all_in(tmp_path)[0].rows) == 1 and "wandb login" in caplog.text


SIMULATOR = """
from tests.simulators import Counting

class Talkative(Counting):
    def __init__(self, key):
        super().__init__()
        print("logging in with", key)
"""


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_killed_run_resumes_in_both_trackers_and_leaks_nothing(client, wandb, tmp_path):
    folder = tmp_path / "run"
    (tmp_path / "talkative.py").write_text(SIMULATOR)
    settings = CHECKED | {
        "env": "talkative.py:Talkative",
        "env_config": {"key": "${env:SIMULATOR_KEY}"},
        "workers": 0,
        "sinks": ["wandb", "mlflow"],
        "every": {"log": 0.2, "save": 0.5},
        "stop": {"seconds": 100},
    }

    def has_logged_and_saved():
        return all(any(folder.glob(x)) for x in ("wandb-*", "mlflow-*", "checkpoints/0*"))

    with launch("train", *flags(settings), "--dir", folder, cwd=tmp_path) as process:
        wait_until(lambda: has_logged_and_saved() or process.poll() is not None, seconds=90)
        services = psutil.Process(process.pid).children(recursive=True)
    wait_until(lambda: not any(is_running(service.pid) for service in services))
    run_id = json.loads((folder / "wandb-run.json").read_text())["runs"][0]["id"]

    steps = read_lines(folder / "metrics.jsonl")[-1]["env_steps"] + 200
    with mock.patch.object(sys, "argv", ["script.py", "--key", SECRET]):
        last = (await asyncrl.train(dir=folder, stop={"steps": steps})).metrics
    assert read_lines(folder / "faults.jsonl") == []
    [run] = client.search_runs([client.get_experiment_by_name("asyncrl").experiment_id])
    assert (run.info.status, run.data.metrics["env_steps"]) == ("FINISHED", last["env_steps"])
    assert run.data.params["env_config.key"] == "${env:SIMULATOR_KEY}"
    logs = sorted(folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb"))
    resumed = Offline(logs[-1])
    assert (len(logs), resumed.exit_code, resumed.config["stop.steps"]) == (2, 0, steps)
    assert resumed.rows[-1]["episode_return"] == last["episode_return"]
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []
