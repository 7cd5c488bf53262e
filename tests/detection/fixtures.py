"""Fixtures for a fake clock and for webhook receivers."""

import base64
import hmac
import json
import mmap
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from harness import wait_until
from harness.script import Gate
from harness.server import Listener

from . import SECRET_PATH

SECRET_BYTES = b"a webhook's secret, 9d41c7e2"
SECRET = "whsec_" + base64.b64encode(SECRET_BYTES).decode()


class FakeClock:
    """A wall clock that changes only on `advance`. A gateway that is started with `env` uses it."""

    def __init__(self, library, file):
        file.write_bytes(bytes(8))
        with file.open("r+b") as clock_file:
            self._timestamp_ms = memoryview(mmap.mmap(clock_file.fileno(), 8)).cast("q")
        self.env = {"LD_PRELOAD": str(library), "TEST_CLOCK": str(file)}
        self.now = datetime(2030, 3, 5, tzinfo=UTC)
        self.advance()

    def advance(self, **duration):
        self.now += timedelta(**duration)
        self._timestamp_ms[0] = round(self.now.timestamp() * 1000)


@dataclass
class WebhookMessage:
    path: str
    headers: dict
    raw_body: bytes
    status: int

    @property
    def body(self):
        return json.loads(self.raw_body)

    @property
    def is_signed(self):
        signed_content = f"{self.headers['webhook-id']}.{self.headers['webhook-timestamp']}.".encode() + self.raw_body
        signature = base64.b64encode(hmac.digest(SECRET_BYTES, signed_content, "sha256")).decode()
        return self.headers["webhook-signature"] == f"v1,{signature}"


class WebhookReceiver(Listener):
    """Responds to each message with `status` and `headers`, after the message has passed `gate`."""

    def __init__(self, name):
        self.name = name
        self.messages = []
        self.status = 200
        self.headers = {}
        self.gate = Gate()
        self.gate.open()
        super().__init__(self._handle_connection)
        self.url = f"http://127.0.0.1:{self.port}{SECRET_PATH}"

    def add_to(self, gateway, slack=False):
        variable = f"{self.name.upper()}_URL"
        gateway.env |= {variable: self.url, "WEBHOOK_SECRET": SECRET}
        gateway.secrets |= {SECRET, *SECRET_PATH.rpartition("/")[2].split("?")}
        webhook_settings = {"slack": True} if slack else {"secret_env": "WEBHOOK_SECRET"}
        gateway.configure(webhooks={self.name: {"url_env": variable, **webhook_settings}})
        return self

    def wait_for(self, min_count):
        wait_until(lambda: len(self.messages) >= min_count)
        return self.messages

    def _handle_connection(self, connection, _):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                message = WebhookMessage(
                    self.path, headers, self.rfile.read(int(headers["content-length"])), receiver.status
                )
                receiver.messages.append(message)
                receiver.gate.wait_until_open()
                self.send_response(message.status)
                for name, value in (receiver.headers | {"content-length": "0"}).items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        Handler(connection, ("127.0.0.1", 0), None)


@pytest.fixture(scope="session")
def clock_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("clock") / "clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("clock.c")], check=True)
    return library


@pytest.fixture
def clock(clock_library, gateway, tmp_path):
    """The fake clock of `gateway`. It starts at midnight UTC."""
    clock = FakeClock(clock_library, tmp_path / "clock")
    gateway.env |= clock.env
    return clock


@pytest.fixture
def new_receiver():
    with ExitStack() as exit_stack:

        def create_receiver(name):
            receiver = exit_stack.enter_context(WebhookReceiver(name))
            exit_stack.callback(lambda: receiver.gate.open())
            return receiver

        yield create_receiver


@pytest.fixture
def receiver(new_receiver, gateway):
    """The receiver of the signed webhooks of `gateway`."""
    return new_receiver("pager").add_to(gateway)
