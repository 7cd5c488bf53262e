"""Runs a driver method in a clean environment, and returns its result or raises `SdkError`."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import anthropic
import openai

from harness import WAIT_TIMEOUT_SECONDS

from .python import AnthropicDriver, OpenAiDriver

NODE_DIRECTORY = Path(__file__).resolve().parents[1] / "node"


class SdkError(Exception):
    """The SDK raised its `APIError`. `status` is None if the stream had already started."""

    def __init__(self, message, status=None):
        super().__init__(message)
        self.status = status


def run_python_driver(vendor, connection, method, arguments, env):
    with mock.patch.dict(os.environ, env, clear=True):
        driver = {"openai": OpenAiDriver, "anthropic": AnthropicDriver}[vendor](*connection)
        with driver.client:
            try:
                return getattr(driver, method)(*arguments)
            except (openai.APIError, anthropic.APIError) as error:
                raise SdkError(str(error), getattr(error, "status_code", None)) from error


def run_node_driver(vendor, connection, method, arguments, env):
    assert (NODE_DIRECTORY / "node_modules").is_dir(), "run `npm ci` in tests/node"
    job = json.dumps({"vendor": vendor, "connection": connection, "method": method, "args": arguments})
    command = [shutil.which("node") or "node", NODE_DIRECTORY / "run.mjs"]
    result = subprocess.run(command, input=job, env=env, capture_output=True, text=True, timeout=WAIT_TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr
    outcome = json.loads(result.stdout)
    if "error" in outcome:
        raise SdkError(**outcome["error"])
    return outcome["result"]
