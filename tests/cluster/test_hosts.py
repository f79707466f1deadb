"""The commands, on hosts that are network namespaces."""

import shutil
import stat
import subprocess
import time
from itertools import takewhile

import numpy as np
import psutil
import pytest

from tests.cluster.test_roles import stored_rows
from tests.runs import ROOT, flags, read_lines
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

PARTITION = 10
SETTINGS = {
    "ppo": {"learn": {"unroll": 32, "epochs": 8, "minibatch": 320, "lr": [[0, 3e-3], [3e4, 3e-4]]}},
    "dqn": {
        "model.hidden": [128, 128],
        "learn": {"train_ratio": 16, "target_every": 100, "epsilon": [[1000, 1], [10_000, 0.01]]},
    },
}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("algo", SETTINGS)
def test_four_hosts_solve_cartpole_through_a_death_a_partition_and_a_restart(
    network, tmp_path, algo
):
    run = tmp_path / "run"
    log = (tmp_path / "log").open("a")
    brake = tmp_path / "brake"
    brake.touch()
    head, store, one, two = (network.add_host() for _ in range(4))
    settings = SETTINGS[algo] | {
        "env": "tests.cluster.poles:Pole",
        "env_config.brake": brake,
        "algo": algo,
        "envs": 0,
        "seed": 0,
        "replay.place": "guest",
        "learner.threads": 1,
        "cluster.timeout": 3,
        "every": {"log": 0.2, "save": 1},
        "stop": {"return": 475, "steps": 500_000},
    }

    def command(host, *arguments, **options):
        return host.python("-m", "asyncrl", *arguments, stdout=log, stderr=log, **options)

    def join(host, *arguments):
        return command(host, "join", address, *arguments, env={"ASYNCRL_TOKEN": token})

    def wait_to_learn(guests):
        def fresh():
            return [r for r in read_lines(run / "metrics.jsonl")[known:] if r["guests"] == guests]

        known = len(read_lines(run / "metrics.jsonl"))
        wait_until(lambda: len({row["updates"] for row in fresh()}) > 1, 60)

    first = command(head, "train", "--dir", run, "--listen", f"{head.ip}:0", *flags(settings))
    wait_until((run / "address").exists)
    address, token = ((run / name).read_text().strip() for name in ("address", "token"))
    workers = "--workers", 1, "--envs", 10
    guests = [join(store, "--role", "replay"), join(one, *workers)]
    join(two, *workers)
    wait_to_learn(guests=3)
    everyone = psutil.Process().children(recursive=True)
    assert token not in str([process.cmdline() for process in everyone])

    two.power_off()
    wait_to_learn(guests=2)
    guests.append(join(network.add_host(), *workers))
    wait_to_learn(guests=3)

    one.plug(pulled=True)
    healed_at = time.monotonic() + PARTITION
    wait_to_learn(guests=2)
    time.sleep(max(healed_at - time.monotonic(), 0))
    one.plug()
    wait_to_learn(guests=3)

    first.kill()
    first.wait()
    brake.unlink()
    assert command(head, "train", "--dir", run).wait() == 0
    assert [guest.wait(30) for guest in guests] == [0, 0, 0]
    log.close()
    last = read_lines(run / "metrics.jsonl")[-1]
    assert last["episode_return"] >= 475 and last["lost_guests"] >= 2
    assert token not in (tmp_path / "log").read_text() + (run / "faults.jsonl").read_text()
    assert stat.S_IMODE((run / "token").stat().st_mode) == 0o600
    if algo == "dqn":
        # The steps that confirm a return are not stored.
        metrics = read_lines(run / "metrics.jsonl")
        *_, unconfirmed = takewhile(lambda row: (row.get("episode_return") or 0) < 475, metrics)
        rows = stored_rows(run)
        assert len(np.unique(rows, axis=0)) == len(rows) > 0.8 * unconfirmed["env_steps"]


def test_off_loopback_serve_demands_tls_and_a_token_that_is_not_the_runs(network, tmp_path):
    server, client = network.add_host(), network.add_host()
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    serving = server.python("-m", "asyncrl", "serve", run, "--listen", "[::]:7470", **piped)
    assert "serve/token, and TLS" in serving.stdout.readline()
    assert "serving" in serving.stdout.readline()
    example = ROOT / "examples/secure_client.py"
    token = (run / "serve/token").read_text()
    for given, printed in ((token, "observation_space"), ("a guess", "the token is wrong")):
        asking = client.python(example, server.ip, env={"ASYNCRL_TOKEN": given}, **piped)
        assert printed in asking.communicate()[0]
    assert not (run / "token").exists()
