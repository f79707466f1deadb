"""The commands with `--launcher ray`, on a cluster of several nodes that they reach by address."""

import json
import os
import secrets
import signal
import subprocess
import sys

import pytest

from asyncrl.cluster.ray_actors import Recipient, encrypt
from asyncrl.config.sources import read_config
from asyncrl.storage import checkpoints
from asyncrl.storage.folder import is_live
from asyncrl.sweeps.runner import read_status
from tests.runs import CHECKED, ROOT, flags, read_lines
from tests.sweeps.test_sweep import RUN, SMALL, SWEEP, trials_of
from tests.waiting import wait_until

PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
PATIENCE = 150


class Cluster:
    """Ray looks for cloud metadata unless it is kept from it, so its host has loopback alone."""

    def __init__(self, host, home):
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        off = "USAGE_STATS_ENABLED", "ENABLE_WINDOWS_OR_OSX_CLUSTER", "ENABLE_AUTO_CONNECT"
        self.env = {"HOME": str(home), "RAY_AUTH_MODE": "token"} | {
            f"RAY_{name}": "0" for name in off
        }
        (home / ".ray").mkdir()
        (home / ".ray/auth_token").write_text(secrets.token_hex(32))
        self.host = host
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.nodes = host.python(ROOT / "tests/cluster/ray_nodes.py", env=self.env, **pipes)
        self.address = self.nodes.stdout.readline().strip()

    def ask(self, command):
        """Return how many CPUs are free after a command of ray_nodes.py."""
        print(command, file=self.nodes.stdin, flush=True)
        return float(self.nodes.stdout.readline())

    def command(self, *arguments, python=("-m", "asyncrl"), **options):
        ray = "--launcher", "ray", "--set", f"cluster.ray.address={self.address}"
        return self.host.python(*python, *arguments, *ray, env=self.env, **PIPED, **options)


@pytest.fixture
def cluster(network, tmp_path):
    cluster = Cluster(network.add_lone_host(), tmp_path)
    cluster.ask("add")
    cluster.ask("add")
    yield cluster
    cluster.nodes.stdin.close()
    cluster.nodes.wait(60)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_run_goes_on_without_a_removed_node_and_takes_up_a_new_one(cluster, tmp_path):
    def wait_to_learn(guests):
        def fresh():
            assert head.poll() is None, head.stdout.read()
            return [row for row in read_lines(metrics)[known:] if row["guests"] == guests]

        known = len(read_lines(metrics))
        wait_until(lambda: len({row["iterations"] for row in fresh()}) > 1, PATIENCE)
        return fresh()[-1]

    metrics = tmp_path / "run/metrics.jsonl"
    settings = CHECKED | {"envs": 5, "workers": 2, "learn.gaps": True, "every.log": 0.2}
    head = cluster.command("train", "--dir", metrics.parent, *flags(settings))
    assert wait_to_learn(guests=2)["guest_envs"] == 5
    assert cluster.ask("free") == 0
    cluster.ask("remove")
    wait_to_learn(guests=1)
    cluster.ask("add")
    row = wait_to_learn(guests=2)
    assert (row["guest_envs"], row["lost_guests"]) == (5, 1) and row["worker_restarts"] >= 1
    head.terminate()
    assert "was lost by Ray" in head.communicate()[0]
    wait_until(lambda: cluster.ask("free") == 2, PATIENCE)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_runs_outlive_their_node_and_a_node_that_lacks_something_is_refused(cluster, tmp_path):
    brake = tmp_path / "brake"
    brake.touch()
    (tmp_path / "own.py").write_text("from tests.sweeps.dials import Dial\n")
    settings = SWEEP | {"env": "own.py:Dial", "env_config.brake": str(brake)}
    (tmp_path / "dial.json").write_text(json.dumps(settings | {"sweep": SMALL | {"trials": 2}}))
    folder = tmp_path / "runs/dial"
    sweep = cluster.command("sweep", "dial.json", cwd=tmp_path)
    wait_until(lambda: all(is_live(folder / f"trials/{n}/seed-0") for n in (1, 2)), PATIENCE)
    assert cluster.ask("free") == 0
    cluster.ask("remove")
    brake.unlink()
    out, _ = sweep.communicate()
    assert sweep.returncode == 0 and "2 at a time" in out and "goes on in a new actor" in out, out
    for trial in trials_of(folder):
        score = -abs(trial["draws"]["learn.turn"] - 0.7)
        assert trial["state"] == "complete"
        assert trial["curves"][0][-1] == pytest.approx(score, abs=1e-3)
    assert "launcher" not in read_config(folder / "best.yaml").values

    # A run that is killed goes on, one that is cut short saves, and a node's lack ends it all.
    run = tmp_path / "seeds/seed-0"
    own = RUN | {"env_config": {"pause": 0.1}, "stop": {"steps": 5000}, "every.log": 0.2}
    arguments = "train", "--seeds", 0, "--dir", run.parent, *flags(own)
    seeds = cluster.command(*arguments)
    first = wait_until(lambda: read_status(run).get("pid"), PATIENCE)
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: read_status(run)["pid"] != first, PATIENCE)
    wait_until(lambda: read_status(run)["metrics"]["iterations"], PATIENCE)
    seeds.send_signal(signal.SIGINT)
    out, _ = seeds.communicate()
    assert read_status(run)["reason"] == "interrupted" and checkpoints.numbered(run), out

    cluster.env["ONLY_HERE"] = "a value"
    seeds = cluster.command(*arguments, "--set", "env_config.notes=${env:ONLY_HERE}")
    out, _ = seeds.communicate()
    assert seeds.returncode == 2 and "can't train these runs" in out and "ONLY_HERE" in out, out

    private = tmp_path / "private"
    private.mkdir()
    mount = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none private && exec "$@"', "sh"]
    command = [*mount, sys.executable, "-m", "asyncrl"]
    python = "-c", f"import os, sys; os.execvp('unshare', {command} + sys.argv[1:])"
    sweep = cluster.command("sweep", "dial.json", "--dir", "private/a", python=python, cwd=tmp_path)
    out, _ = sweep.communicate()
    assert sweep.returncode == 2 and "doesn't share" in out and "trial 1 failed" not in out, out


def test_only_its_recipient_can_read_a_message_of_any_length():
    recipient = Recipient()
    message = b"a token" * 1000
    encrypted = encrypt(message, recipient.public_key)
    assert recipient.decrypt(encrypted) == message
    assert b"a token" not in encrypted.body
    with pytest.raises(ValueError, match="Decryption failed"):
        Recipient().decrypt(encrypted)
