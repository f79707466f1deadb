import gc
import os

import psutil
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.pop("ASYNCRL_TOKEN", None)  # A developer's own would make `serve` ask for it.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Threads that spin would take the other tests' cores.


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all of torch.


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def leaves_no_process():
    yield
    left = psutil.Process().children(recursive=True)
    for process in left:
        process.kill()
    assert not left
