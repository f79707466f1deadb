"""Start Ray, and train on it. To be run only as test_hosts.py does."""

import os
import signal
import sys
import tempfile

import anyio
import ray

import asyncrl
from tests.cluster.guests import faults_of, until_it_learns
from tests.runs import CHECKED
from tests.waiting import pid_of, until


async def main():
    needs = {"cpus": 0.5, "memory": 1 << 20}
    settings = CHECKED | {"envs": 5, "workers": 2, "learn.gaps": True, "cluster.ray": needs}
    async with asyncrl.open_run(**settings, launcher="ray", dir=sys.argv[1]) as run:
        await until_it_learns(run, guests=2)
        assert run.metrics()["guest_envs"] == 5
        await until(lambda: ray.available_resources().get("CPU", 0) == cpus - 1)
        os.kill(await pid_of(run, "Ray worker 1"), signal.SIGKILL)
        await until(lambda: run.metrics()["worker_restarts"] and run.metrics()["lost_guests"])
        await until_it_learns(run, guests=2)
    assert any("Ray worker 1 was lost by Ray" in fault for fault in faults_of(run))
    await until(lambda: ray.available_resources().get("CPU") == cpus)


with tempfile.TemporaryDirectory(dir="/tmp") as os.environ["RAY_TMPDIR"]:
    ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        num_gpus=0,
        resources={"TPU": 0},
    )
    try:
        cpus = ray.cluster_resources()["CPU"]
        anyio.run(main)
    finally:
        ray.shutdown()
