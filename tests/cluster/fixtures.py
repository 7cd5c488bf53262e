"""Store server fixtures. A test module loads them with `pytest_plugins = ["cluster.fixtures"]`."""

import pytest

from .server import manage_servers


@pytest.fixture
def new_server(tmp_path):
    with manage_servers(tmp_path) as start_server:
        yield start_server


@pytest.fixture
def server(new_server):
    return new_server()
