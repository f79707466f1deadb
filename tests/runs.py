"""Start runs, by the API or the command, and read what they leave."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest

from tests import warm

ROOT = Path(__file__).parents[1]
CHECKED = {"env": "tests.simulators:Counting", "algo": "tests.agents:Checker", "envs": 4}
FLAKY = CHECKED | {"env": "tests.simulators:Flaky"}

# For a test that is to have one backend, whatever conftest.py would give it.
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"])


def in_turn(names, cases, first="asyncio", **crossed):
    """Parametrize by `cases`, times the values in `crossed`, with the backends taking turns.

    They alternate like a chessboard's squares, so with `crossed` every value meets both.
    """
    if isinstance(names, str):
        names, cases = [names], [[case] for case in cases]
    rows = []
    for square in product(*map(enumerate, [cases, *crossed.values()])):
        places, (case, *rest) = zip(*square, strict=True)
        rows.append((*case, *rest, ("asyncio", "trio")[(sum(places) + (first == "trio")) % 2]))
    return pytest.mark.parametrize([*names, *crossed, "anyio_backend"], rows)


def read_lines(path):
    lines = Path(path).read_text().splitlines(keepends=True) if Path(path).exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def flags(settings):
    return ["--config", json.dumps(settings, default=str)]


@contextmanager
def launch(*arguments, cwd=ROOT, python=("-m", "asyncrl"), **options):
    """Start the command, and kill it if it outlives the block."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    command = [sys.executable, *map(str, (*python, *arguments))]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=cwd, env=env, errors="replace", **options) as process:
        try:
            yield process
        finally:
            process.kill()


def call(*arguments, status=0, cwd=ROOT, program="asyncrl", **options):
    """Run the command or a script, check its exit status, and return its standard output and error.

    With any option of `launch`, it gets an interpreter of its own.
    """
    if options:
        with launch(*arguments, cwd=cwd, **options) as process:
            out, err = process.communicate()
        found = process.returncode
    else:
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        found, out, err = warm.run(list(map(str, (program, *arguments))), cwd, env)
    assert found == status, err
    return out, err
