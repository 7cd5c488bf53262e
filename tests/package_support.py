"""Helpers for the tests of the Python and TypeScript packages."""

import re
import shutil
import subprocess
from functools import cache

from harness.gateway import BINARY, ROOT
from harness.isolation import NODE, NODE_DIRECTORY, isolated_environment, run_process

EXAMPLES_DIRECTORY = ROOT / "examples"
TYPESCRIPT_DIRECTORY = ROOT / "packages/typescript"
TSC_COMMAND = [NODE, NODE_DIRECTORY / "node_modules/typescript/bin/tsc"]
SHORT_LIST_SCHEMA = {"type": "object", "required": ["tasks"], "properties": {"tasks": {"type": "array", "maxItems": 2}}}


def read_guard_statuses():
    """Returns the HTTP status of each guard, parsed from the gateway's source."""
    source = (ROOT / "crates/core/src/refusal.rs").read_text()
    return {name: int(status) for name, status in re.findall(r'=> \("(\w+)", (\d{3})\)', source)}


@cache
def create_node_project(session_directory):
    """Returns a directory from which the SDKs and the compiled `spendstop` package (no binary) can be imported."""
    project = session_directory / "node-project"
    package = project / "node_modules/spendstop"
    subprocess.run(
        [*TSC_COMMAND, "--project", TYPESCRIPT_DIRECTORY, "--outDir", package / "dist", "--noCheck"], check=True
    )
    shutil.copy(TYPESCRIPT_DIRECTORY / "package.json", package)
    for dependency in (NODE_DIRECTORY / "node_modules").iterdir():
        (package.parent / dependency.name).symlink_to(dependency)
    return project


def run_and_get_stdout(command, directory, **variables):
    """Runs `command`, which must succeed. A variable whose value is None is unset."""
    with isolated_environment(directory / "home") as env:
        env |= {"SPENDSTOP_BIN": BINARY, **variables}
        result = run_process(command, directory, {name: str(value) for name, value in env.items() if value is not None})
    assert result.status == 0, result.output
    return result.stdout
