"""The wheel and the npm package work when built with the dev profile and installed outside the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest

from harness import WAIT_TIMEOUT_SECONDS
from harness.gateway import BINARY, ROOT
from harness.isolation import NODE, isolated_environment, run_process
from package_support import run_and_get_stdout

NPM = shutil.which("npm")
# This job uses no SDK, and sends calls until one is refused.
PYTHON_JOB = """
import json, urllib.request, spendstop
with spendstop.run(budget=1, steps=2) as run:
    for step in range(3):
        body = json.dumps({"model": "simulated", "messages": [{"role": "user", "content": f"Say: {step}"}]})
        request = urllib.request.Request(run.openai["base_url"] + "/chat/completions", body.encode())
        request.add_header("authorization", f"Bearer {run.key}")
        try:
            urllib.request.urlopen(request)
        except OSError:
            break
print(json.dumps([spendstop.find_binary(), run.state().steps, run.state().refusals]))
"""
NODE_JOB = """
import * as spendstop from "spendstop";
const { steps, refusals } = await spendstop.run({ budget: 1, steps: 2 }, async (run) => {
  for (const step of [0, 1, 2]) {
    const body = JSON.stringify({ model: "simulated", messages: [{ role: "user", content: `Say: ${step}` }] });
    const headers = { authorization: `Bearer ${run.key}` };
    await fetch(`${run.openai.baseURL}/chat/completions`, { method: "POST", headers, body });
  }
  return run.state();
});
console.log(JSON.stringify([spendstop.findBinary(), steps, refusals]));
"""


def build_package(directory, *arguments):
    env = os.environ | {"npm_config_cache": str(directory / "cache"), "npm_config_update_notifier": "false"}
    subprocess.run([ROOT / "packages/build", "--dev", "--out", directory, *arguments], env=env, check=True)
    [package] = directory.glob("spendstop-*")
    return package


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Yields (directory, command, job). maturin runs cargo, which reuses most of the existing build."""
    directory = tmp_path_factory.mktemp("wheel")
    package = build_package(directory, "wheel")
    python = directory / "venv/bin/python"
    with zipfile.ZipFile(package) as files:
        assert "spendstop/py.typed" in files.namelist()
    run_and_get_stdout([sys.executable, "-m", "venv", "--without-pip", "venv"], directory)
    run_and_get_stdout([sys.executable, "-m", "pip", "--python", python, "install", "--no-index", package], directory)
    yield directory, directory / "venv/bin/spendstop", [python, "-c", PYTHON_JOB]
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def npm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("npm")
    package = build_package(directory, "--binary", BINARY, "npm")
    (directory / "package.json").write_text("{}")
    run_and_get_stdout(
        [NPM, "install", "--offline", "--ignore-scripts", "--no-audit", "--no-update-notifier", package], directory
    )
    assert (directory / "node_modules/spendstop/dist/index.d.ts").is_file()
    yield directory, directory / "node_modules/.bin/spendstop", [NODE, "--input-type=module", "-e", NODE_JOB]
    shutil.rmtree(directory)


@pytest.fixture(scope="module", params=["wheel", "npm"])
def installed_package(request):
    return request.getfixturevalue(request.param)


def test_library_stops_run_with_bundled_binary(installed_package):
    directory, command, job = installed_package
    binary, steps, refusals = json.loads(run_and_get_stdout(job, directory, SPENDSTOP_BIN=None))
    assert command.samefile(binary)
    assert (steps, refusals) == (2, {"run_steps": 1})


def test_command_enforces_limit_on_program_and_its_runs(installed_package):
    directory, command, job = installed_package
    with isolated_environment(directory / "home") as env:
        result = run_process([command, "run", "--steps", "1", "--", *job], directory, env)
    assert (result.status, json.loads(result.stdout)[1]) == (124, 1)
    assert "spent in 1 call" in result.output


def test_command_forwards_signal_and_exit_status(installed_package):
    directory, command, _ = installed_package
    # The script polls, because a shell blocked in `read` would miss a signal that arrived just before.
    script = "trap 'exit 7' TERM; echo ready; for _ in $(seq 600); do sleep 0.1; done"
    arguments = [command, "run", "--quiet", "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        isolated_environment(directory / "home") as env,
        subprocess.Popen(arguments, cwd=directory, env=env, **pipes) as process,
    ):
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(WAIT_TIMEOUT_SECONDS) == 7
