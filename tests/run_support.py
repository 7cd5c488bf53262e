"""Helpers for runs, opened through the gateway's `/spendstop/` routes or by `spendstop run`."""

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass

from harness import WAIT_TIMEOUT_SECONDS, Caller
from harness.gateway import BINARY
from harness.isolation import isolated_environment, run_process

OK = (200, None)
STOPPED_EXIT_STATUS = 124


def call_spendstop_route(caller, method, path, **options):
    headers = {"authorization": f"Bearer {caller.key}", **options.pop("headers", {})}
    return caller.gateway.http.request(method, f"{caller.gateway.url}/spendstop/{path}", headers=headers, **options)


def get_error_message(response):
    return response.json()["error"]["message"]


def get_run_state(caller, run_id):
    """`run_id` is a run's ID, or the value of the header that started the run."""
    return call_spendstop_route(caller, "GET", f"runs/{run_id}").raise_for_status().json()


@dataclass
class Run:
    owner: Caller
    id: str
    # This caller authenticates with the run's key.
    caller: Caller

    @classmethod
    def open(cls, owner, **limits):
        response = call_spendstop_route(owner, "POST", "runs", json=limits)
        assert response.status_code == 201, response.text
        return cls(owner, response.json()["id"], owner.gateway.create_caller(response.json()["key"]))

    def open_child(self, **limits):
        return Run.open(self.caller, **limits)

    def call(self, *arguments, **fields):
        return self.caller.call(*arguments, **fields)

    def get_state(self):
        return get_run_state(self.owner, self.id)

    def stop(self):
        return call_spendstop_route(self.owner, "DELETE", f"runs/{self.id}")


class Launcher:
    """Runs `spendstop run` with a private gateway that uses the settings and secrets of `gateway`."""

    def __init__(self, gateway, directory, home, env):
        self.directory = directory
        self.home = home
        self.env = gateway.env | env | {"SPENDSTOP_CONFIG": str(gateway.config_path)}

    def use_remote_gateway(self, caller):
        del self.env["SPENDSTOP_CONFIG"], self.env["PROVIDER_KEY"]
        self.env |= {"SPENDSTOP_URL": caller.gateway.url, "SPENDSTOP_KEY": caller.key}

    def build_command(self, flags, program):
        return [str(BINARY), "run", *flags.split(), *(["--"] if program else []), *map(str, program)]

    def run(self, flags, *program):
        return run_process(self.build_command(flags, program), self.directory, self.env)

    @contextlib.contextmanager
    def start(self, flags, *program):
        """Starts the command in a new session, and kills its process group on exit."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": self.directory, "env": self.env, "text": True, "start_new_session": True}
        with subprocess.Popen(self.build_command(flags, program), **options, **pipes) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait(WAIT_TIMEOUT_SECONDS)


@contextlib.contextmanager
def create_launcher(gateway, tmp_path):
    (directory := tmp_path / "work").mkdir()
    with isolated_environment(home := tmp_path / "home") as env:
        yield Launcher(gateway, directory, home, env)
