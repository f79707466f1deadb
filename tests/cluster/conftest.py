import os

import pytest

from tests.cluster.network import open_network, why_not


@pytest.fixture
def network():
    if reason := why_not():
        (pytest.fail if os.environ.get("ASYNCRL_NEEDS_NAMESPACES") else pytest.skip)(reason)
    with open_network() as network:
        yield network
