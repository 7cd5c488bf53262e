"""Runs the gateway binary in a private directory and environment."""

import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import tomli_w

from .billing import to_nanos
from .client import Caller, PerThreadTransport
from .settings import (
    ADMIN_TOKEN,
    PROMPT,
    PROVIDER_KEY,
    PROVIDER_KEY_VARIABLE,
    build_default_settings,
    build_upstream_settings,
    merge_settings,
)
from .waiting import WAIT_TIMEOUT_SECONDS, wait_until

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("SPENDSTOP_BIN", ROOT / "target/debug/spendstop")).resolve()
ADDRESS_PATTERN = re.compile(r"listening on (https?://\S+)\n.*?(?:admin API|dashboard) +(https?://[^\s,]+),", re.DOTALL)


class Gateway:
    def __init__(self, directory, provider_url):
        self.directory = directory
        self.config_path = directory / "spendstop.toml"
        self.data_dir = directory / "data"
        (directory / "home").mkdir(parents=True)
        self.env = {
            "HOME": str(directory / "home"),
            "SPENDSTOP_ADMIN_TOKEN": ADMIN_TOKEN,
            PROVIDER_KEY_VARIABLE: PROVIDER_KEY,
        }
        self.provider_url = provider_url
        self.settings = build_default_settings(provider_url) | {"data_dir": str(self.data_dir)}
        # These must never appear in the output of `serve`.
        self.secrets = {PROVIDER_KEY, ADMIN_TOKEN, PROMPT}
        self.process = None
        self.url = None
        self.admin_url = None
        self.http = httpx.Client(transport=PerThreadTransport(), trust_env=False, timeout=WAIT_TIMEOUT_SECONDS)
        self._log_path = directory / "output.log"
        self._log_path.touch()
        self.configure()

    def configure(self, policy=None, **settings):
        """Merges `settings` into the settings file. `policy` is merged into the default policy's table."""
        self.settings = merge_settings(self.settings, settings)
        if policy:
            self.settings = merge_settings(self.settings, {"policies": {"chat": policy}})
        self.config_path.write_text(tomli_w.dumps(self.settings))
        return self

    def with_upstream(self, api):
        """Adds the upstream and model of `api` to the settings file."""
        return self.configure(**build_upstream_settings([api], self.provider_url))

    def start(self, policy=None, env=None, **settings):
        """Applies these changes and starts `serve`. Without `policy` or `settings`, the file is not rewritten."""
        if policy or settings:
            self.configure(policy, **settings)
        self.env = merge_settings(self.env, env or {})
        return self.launch()

    def launch(self, wrapper=()):
        """Starts `serve` with the existing settings file. `wrapper` is a command that executes its arguments."""
        assert self.process is None or self.process.poll() is not None, "the gateway is already running"
        log_offset = len(self.output)
        with self._log_path.open("ab") as log:
            command = [*wrapper, BINARY, "serve"]
            self.process = subprocess.Popen(
                command, cwd=self.directory, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def find_addresses():
            assert self.process.poll() is None, f"the gateway did not start:\n{self.output[log_offset:]}"
            return ADDRESS_PATTERN.search(self.output, log_offset)

        self.url, self.admin_url = wait_until(find_addresses).groups()
        return self

    def stop(self, stop_signal=signal.SIGTERM):
        """Sends `stop_signal`, and returns the exit status."""
        self.process.send_signal(stop_signal)
        return self.process.wait(WAIT_TIMEOUT_SECONDS)

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self, **changes):
        """Stops and starts the gateway. Its ports change, and existing callers use the new ones."""
        self.stop()
        return self.start(**changes)

    def close(self):
        if self.process:
            self.kill()
        self.http.close()
        output = self.output
        assert not [secret for secret in self.secrets if secret in output], f"a secret was printed:\n{output}"
        assert "panicked" not in output, output

    @property
    def output(self):
        """The standard output and standard error of every start."""
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, text):
        """Waits for `text`. A separate thread writes the log, so a line can appear after the related response."""
        wait_until(lambda: text in self.output)

    def run_cli(self, *arguments, env=None, check=True, input=""):
        """Runs a CLI command in the gateway's directory, whether or not the gateway is running."""
        result = subprocess.run(
            [BINARY, *map(str, arguments)],
            cwd=self.directory,
            env=merge_settings(self.env, env or {}),
            input=input,
            capture_output=True,
            text=True,
            timeout=WAIT_TIMEOUT_SECONDS,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    def call_admin_api(self, method, path, **options):
        headers = {"authorization": f"Bearer {ADMIN_TOKEN}"}
        return self.http.request(method, self.admin_url + path, headers=headers, **options)

    def create_key(self, name="app", **fields):
        """Creates a key and returns its `Caller`. `fields` can be `policy`, `tenant`, `expires` or `limits`.

        The default policy is `chat`, which `start(policy=...)` configures. `policy=None` selects the gateway's default.
        """
        response = self.call_admin_api("POST", "/admin/keys", json={"name": name, "policy": "chat", **fields})
        assert response.status_code == 201, response.text
        return self.create_caller(response.json()["key"], name)

    def create_caller(self, key, name=None):
        """Returns a `Caller` for an existing `key`."""
        self.secrets.add(key)
        return Caller(self, name, key)

    def get_usage(self, **query):
        return self.call_admin_api("GET", "/admin/usage", params=query).raise_for_status().json()

    def get_spent(self, **query):
        """Returns nano-dollars, as does `get_held`."""
        return to_nanos(self.get_usage(**query)["spent_usd"])

    def get_held(self, **query):
        return to_nanos(self.get_usage(**query)["held_usd"])

    def list_calls(self, **query):
        """Returns the call log, oldest first, including refusals."""
        return (
            self.call_admin_api("GET", "/admin/calls", params={"limit": 10_000, **query})
            .raise_for_status()
            .json()["calls"]
        )

    def wait_until_settled(self):
        """Waits until no call is in flight. This is needed only if a caller did not read a full response."""
        wait_until(lambda: all(call["outcome"] != "in_flight" for call in self.list_calls()))
        return self
