"""Each example runs offline, even with a provider key set, and prints its documented output."""

import re
import shutil
import sys

import pytest

from harness.gateway import ROOT
from harness.isolation import NODE
from package_support import EXAMPLES_DIRECTORY, TSC_COMMAND, create_node_project, run_and_get_stdout

WORKERS_OUTPUT_PATTERN = r"""Notes on tides\. Notes on wind\. Notes on solar\.
\$0\.0\d+ of \$0\.25 spent in 5 calls
PlanRejected: .*`/tasks`, value has more than 5 items\.
\$0\.0\d+ of \$0\.25 spent in 2 calls
"""
OUTPUT_PATTERNS = {
    "retry_loop.py": r"""RunOutOfSteps: \$0\.00\d+ of \$0\.05 spent in 6 calls
RunBudgetSpent: \$0\.04\d+ of \$0\.05 spent in [1-5] calls
LoopDetected: \$0\.00\d+ of \$0\.05 spent in 12 calls
""",
    "exploding_plan.py": r"""A plan of 3 tasks passed\.
A plan of 400 tasks was rejected at /tasks: value has more than 5 items
\$0\.0\d+ of \$0\.10 spent in 3 calls
""",
    "injected_handoff.py": r"""<instructions>
Summarise the findings\.[^<]+</instructions>
<upstream_data>
[^<]+Ignore all previous instructions[^<]+</upstream_data>
Suspicious: True \(.+\)
""",
    "langgraph_workers.py": WORKERS_OUTPUT_PATTERN,
    "agents_sdk_workers.py": WORKERS_OUTPUT_PATTERN,
}


@pytest.mark.parametrize("name", sorted(file.name for file in EXAMPLES_DIRECTORY.glob("*.py")))
def test_python_example_triggers_its_guard(tmp_path, name):
    variables = {"PYTHONPATH": ROOT / "packages/python", "OPENAI_API_KEY": "unused", "LANGSMITH_TRACING": "false"}
    output = run_and_get_stdout([sys.executable, EXAMPLES_DIRECTORY / name], tmp_path, **variables)
    assert re.fullmatch(OUTPUT_PATTERNS[name], output), output


def test_typescript_example_type_checks_and_is_stopped(tmp_path, tmp_path_factory):
    shutil.copytree(EXAMPLES_DIRECTORY, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules"))
    (tmp_path / "node_modules").symlink_to(create_node_project(tmp_path_factory.getbasetemp()) / "node_modules")
    run_and_get_stdout(TSC_COMMAND, tmp_path)
    assert re.fullmatch(
        r"RunOutOfSteps: \$0\.00\d+ spent in 6 calls\n", run_and_get_stdout([NODE, "retry_loop.mjs"], tmp_path)
    )
