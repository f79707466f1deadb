import atexit
import gc
import os
import tempfile

import psutil
import pytest
from hypothesis import settings

from asyncrl.engine.library import load_library
from asyncrl.engine.target import this_cpu

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.pop("ASYNCRL_TOKEN", None)  # A developer's own would make `serve` ask for it.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Threads that spin would take the other tests' cores.
_state = tempfile.TemporaryDirectory()  # For the record of trusted runs, in place of the user's.
atexit.register(_state.cleanup)
os.environ["XDG_STATE_HOME"] = _state.name


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):  # Compile the kernels once, before any test.
        load_library(this_cpu())


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all of torch.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no CUDA GPU")


def pytest_generate_tests(metafunc):
    """The actor toolkit, the wire and the fault tests run on both backends, unless they choose."""
    path = metafunc.definition.path
    marks = metafunc.definition.iter_markers("parametrize")
    has_chosen = any("anyio_backend" in mark.args[0] for mark in marks)
    needs_both = path.parent.name in ("actors", "wire") or path.stem.endswith("_faults")
    if "anyio_backend" in metafunc.fixturenames and needs_both and not has_chosen:
        metafunc.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def leaves_no_process():
    yield
    left = psutil.Process().children(recursive=True)
    for process in left:
        process.kill()
    assert not left
