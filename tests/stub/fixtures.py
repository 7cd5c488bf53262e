"""Stub provider fixtures. A test module loads them with `pytest_plugins = ["stub.fixtures"]`."""

import pytest

from harness import CHAT, GEMINI, MESSAGES
from harness.server import Listener
from harness.settings import build_upstream_settings

from .server import Stub


@pytest.fixture
def stub():
    stub = Stub()
    with Listener(stub.serve) as listener:
        stub.url = f"http://127.0.0.1:{listener.port}"
        yield stub


@pytest.fixture
def stub_gateway(gateway, stub):
    """A gateway, not yet started, whose OpenAI, Anthropic and Gemini upstreams are the stub."""
    return gateway.configure(**build_upstream_settings([CHAT, MESSAGES, GEMINI], stub.url))
