"""Times the commands, and opening and closing a run through the Python and the TypeScript package.

    cargo build --release && python3 bench/commands.py [--rounds N] [--seconds S] [FILTER...]

Each FILTER is a substring that a row's name must contain. `replay` reads 100,000 lines per second of `--seconds`. The
TypeScript package is compiled with the tools that tests/run installs. bench/admin.py times `usage` on a large database.
"""

from __future__ import annotations

import json
import random
import shutil
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from load import TARGET_DIRECTORY, Options, create_scratch_directory, measure_sequential_latency, parse_options
from servers import BINARY_PATH, start_gateway, start_mock_provider
from workloads import REAL_INPUT_TOKEN_COUNTS, SMALL_CASE

NODE = shutil.which("node") or "node"
REPLAY_LINES_PER_SECOND = 100_000
REPLAY_KEY_COUNT = 1000
SEED_CALL_COUNT = 100
# Each script prints the duration of every run in seconds, so that interpreter start-up is excluded.
PYTHON_SCRIPT = """
import sys, time, spendstop
for _ in range(int(sys.argv[1])):
    start_time = time.perf_counter()
    with spendstop.run(budget=1):
        pass
    print(time.perf_counter() - start_time)
"""
TYPESCRIPT_SCRIPT = """
import { run } from "./typescript/index.js";
for (let round = 0; round < Number(process.argv[2]); round++) {
  const startTime = performance.now();
  await run({ budget: 1 }, async () => {});
  console.log((performance.now() - startTime) / 1000);
}
"""
Environment = dict[str, str]


class CommandRunner:
    """Runs programs in a directory with a gateway's settings. They do not inherit this process's environment."""

    def __init__(self, directory: Path, options: Options) -> None:
        self.directory = directory
        self.options = options

    def run_program(self, command: list[str], env: Environment) -> str:
        env = {"HOME": str(self.directory), "PATH": "/usr/bin:/bin", "SPENDSTOP_BIN": BINARY_PATH} | env
        result = subprocess.run(command, cwd=self.directory, env=env, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"{command} failed\n{result.stderr}")
        return result.stdout

    def time_command(self, arguments: str, env: Environment | None = None) -> float:
        """Returns the median duration in seconds. `NAME` in `arguments` is replaced by a unique value in each round."""
        durations = []
        for _ in range(self.options.round_count):
            command = [BINARY_PATH, *arguments.replace("NAME", uuid.uuid4().hex).split()]
            start_time = time.perf_counter()
            self.run_program(command, env or {})
            durations.append(time.perf_counter() - start_time)
        return statistics.median(durations)

    def time_runs(self, program: list[str], env: Environment) -> float:
        """Returns the median duration in seconds, excluding the first run, which loads modules."""
        return statistics.median(
            map(float, self.run_program([*program, str(self.options.round_count + 1)], env).split()[1:])
        )

    def time_python_run(self, env: Environment) -> float:
        return self.time_runs(
            [sys.executable, "-c", PYTHON_SCRIPT],
            env | {"PYTHONPATH": str(TARGET_DIRECTORY.parent / "packages/python")},
        )

    def time_typescript_run(self, env: Environment) -> float:
        if not (script := self.directory / "runs.js").exists():
            compiler = str(TARGET_DIRECTORY.parent / "tests/node/node_modules/typescript/bin/tsc")
            project = str(TARGET_DIRECTORY.parent / "packages/typescript")
            self.run_program([NODE, compiler, "--project", project, "--noCheck", "--outDir", "typescript"], {})
            (self.directory / "package.json").write_text('{"type": "module"}')
            script.write_text(TYPESCRIPT_SCRIPT)
        return self.time_runs([NODE, str(script)], env)


def write_log(log_path: Path, line_count: int) -> None:
    """Writes a week of evenly spaced calls, each with a random key and input size."""
    random_generator = random.Random(0)
    start_time = datetime(2027, 1, 1, tzinfo=UTC)
    interval = timedelta(days=7) / line_count
    with log_path.open("w") as log:
        for index in range(line_count):
            call = {
                "time": (start_time + interval * index).isoformat(),
                "key": f"key-{random_generator.randrange(REPLAY_KEY_COUNT)}",
            }
            usage = {
                "input_tokens": random_generator.choice(REAL_INPUT_TOKEN_COUNTS),
                "output_tokens": 200,
                "latency_ms": 2000,
            }
            print(json.dumps({**call, "model": "gpt-5-mini", "policy": "agent", **usage}), file=log)


def main() -> None:
    options = parse_options(__doc__)
    with (
        create_scratch_directory() as directory,
        start_mock_provider(SMALL_CASE) as provider,
        start_gateway(directory, provider, SMALL_CASE) as gateway,
    ):
        measure_sequential_latency(gateway, SMALL_CASE, options.seconds, SEED_CALL_COUNT)
        runner = CommandRunner(directory, options)
        gateway_env = {"SPENDSTOP_URL": gateway.url, "SPENDSTOP_KEY": gateway.headers["authorization"].split()[1]}
        measurements: dict[str, Callable[[], float]] = {
            f"`spendstop {arguments}`": partial(runner.time_command, arguments)
            for arguments in ["check", "usage", "keys create NAME"]
        }
        for mode, env in {"with a private gateway": {}, "on a running gateway": gateway_env}.items():
            measurements[f"`spendstop run -- true`, {mode}"] = partial(runner.time_command, "run -- true", env)
            measurements[f"A run in Python, {mode}"] = partial(runner.time_python_run, env)
            measurements[f"A run in TypeScript, {mode}"] = partial(runner.time_typescript_run, env)
        print("| Work | Wall time |\n|---|---|")
        for name in filter(options.matches_filters, measurements):
            print(f"| {name} | {measurements[name]() * 1e3:.1f} ms |", flush=True)
        if options.matches_filters("replay"):
            write_log(directory / "calls.jsonl", line_count := int(REPLAY_LINES_PER_SECOND * options.seconds))
            rate = line_count / runner.time_command("replay calls.jsonl")
            print(
                f"| `spendstop replay`, {line_count:,} lines of {REPLAY_KEY_COUNT:,} keys "
                f"| {rate:,.0f} lines per second |"
            )


if __name__ == "__main__":
    main()
