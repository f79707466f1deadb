"""Guests within the test's own process, on loopback."""

from contextlib import asynccontextmanager

import anyio

import asyncrl
from asyncrl.concurrency import open_tasks
from tests.runs import CHECKED, read_lines
from tests.waiting import until

HEAD = CHECKED | {"listen": "0", "envs": 0, "learn.gaps": True, "cluster.slow_link": None}
REPLAYING = {key: value for key, value in HEAD.items() if key != "learn.gaps"}
REPLAYING["algo"] = "tests.agents:Replaying"


class Guests:
    """Starts guests as tasks."""

    def __init__(self, tasks):
        self.tasks = tasks

    def start(self, head, address=None, **settings):
        """Have a guest join `head`, and return the cancel scope by which to make it leave."""

        async def join():
            with scope:
                await asyncrl.join(address or head.address, token=head.token, **settings)

        if "role" not in settings:
            settings = {"workers": 0, "envs": 2} | settings
        scope = anyio.CancelScope()
        self.tasks.start_soon(join)
        return scope


@asynccontextmanager
async def open_guests():
    """Give a `Guests`. The block ends once all the guests have."""
    async with open_tasks() as tasks:
        yield Guests(tasks)


async def until_it_learns(run, guests=None, by=3):
    """Wait until the run has that many `guests`, and then until it has made `by` more updates."""
    if guests is not None:
        await until(lambda: run.metrics()["guests"] == guests)
    before = run.metrics()["updates"]
    await until(lambda: run.metrics()["updates"] >= before + by)


def faults_of(run):
    """Return the run's faults so far, as sentences."""
    return [f"{fault['who']} {fault['what']}" for fault in read_lines(run.dir / "faults.jsonl")]
