"""A private gateway subprocess. It exits when its standard input closes, so it cannot outlive this program."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import IO

from ._http import TIMEOUT_SECONDS, Connection
from ._values import Plan, Schema, format_dollars
from .errors import GatewayError

# Longer than the three seconds for which the gateway waits for calls in flight.
_SHUTDOWN_TIMEOUT_SECONDS = 5.0


def find_binary() -> str:
    """Returns `SPENDSTOP_BIN` if it is set, else the binary bundled in the wheel, else the one on `PATH`."""
    binary_path = os.environ.get("SPENDSTOP_BIN") or _find_bundled_binary() or shutil.which("spendstop")
    if not binary_path:
        raise GatewayError("`spendstop` binary not found: install the wheel, put it on PATH or set SPENDSTOP_BIN")
    return binary_path


def _find_bundled_binary() -> str | None:
    site_packages = Path(__file__).parent.parent
    files = [
        file
        for wheel in metadata.distributions(name="spendstop", path=[str(site_packages)])
        for file in wheel.files or ()
    ]
    # With `pip install --target`, the recorded path of the binary differs from the installed path.
    candidate_paths = [
        site_packages / "bin/spendstop",
        *(site_packages / file for file in files if file.name == "spendstop"),
    ]
    return next((os.path.abspath(path) for path in candidate_paths if path.is_file()), None)


class PrivateGateway:
    def __init__(self, caps: Mapping[str, object], config: Path | None, plans: Mapping[str, Plan | Schema]) -> None:
        command = [find_binary(), "run", "--attach", "--quiet", *(f"--{name}={limit}" for name, limit in caps.items())]
        with _prepare_settings_file(config, plans) as settings_path:
            command += [f"--config={settings_path}"] if settings_path else []
            try:
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace"
                )
            except OSError as error:
                raise GatewayError(f"cannot run {command[0]}: {error.strerror}") from error
            self._has_started = False
            self._startup_output: list[str] = []
            self._relay_thread = threading.Thread(target=self._relay_output, args=[self._process.stderr], daemon=True)
            self._relay_thread.start()
            try:
                self.id, self.connection = self._read_address()
            except BaseException:
                self.close()
                raise

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        # A forked process may still hold the pipe open.
        self._process.kill()
        self._process.wait()
        self._relay_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def _read_address(self) -> tuple[str, Connection]:
        assert self._process.stdout
        watchdog = threading.Timer(TIMEOUT_SECONDS, self._process.kill)
        watchdog.start()
        try:
            with self._process.stdout as output:
                run = json.loads(output.readline())
            address = run["id"], Connection(run["url"], run["key"])
        except (ValueError, LookupError, TypeError):
            self.close()
            reason = "".join(self._startup_output).strip() or f"it exited with status {self._process.returncode}"
            raise GatewayError(f"the private gateway did not start: {reason}") from None
        finally:
            watchdog.cancel()
        self._has_started = True
        sys.stderr.writelines(self._startup_output)
        return address

    def _relay_output(self, output: IO[str]) -> None:
        with output:
            for line in output:
                if self._has_started:
                    sys.stderr.write(line)
                else:
                    self._startup_output.append(line)


@contextmanager
def _prepare_settings_file(config: Path | None, plans: Mapping[str, Plan | Schema]) -> Iterator[Path | None]:
    """Yields the path of the settings with `plans` appended. The file is needed only until the gateway has started."""
    if not plans:
        yield config
        return
    if configured_path := config or os.environ.get("SPENDSTOP_CONFIG"):
        config = Path(configured_path)
    elif Path("spendstop.toml").exists():
        config = Path("spendstop.toml")
    with ExitStack() as exit_stack:
        temp_directory = Path(exit_stack.enter_context(TemporaryDirectory(prefix="spendstop-")))
        tables = [
            _build_plan_table(name, plan, temp_directory / f"{index}.json")
            for index, (name, plan) in enumerate(plans.items())
        ]
        try:
            original_settings = config.read_bytes() if config else b""
            # The copy goes in the directory of `config`, because relative paths in the settings resolve from there.
            copy_directory = config.parent if config else temp_directory
            settings_copy = exit_stack.enter_context(
                NamedTemporaryFile(dir=copy_directory, prefix=".spendstop-", suffix=".toml")
            )
        except OSError as error:
            raise GatewayError(f"cannot copy {config} within its directory to add `plans`: {error.strerror}") from error
        settings_copy.write(original_settings + "".join(tables).encode())
        settings_copy.flush()
        yield Path(settings_copy.name)


def _build_plan_table(name: str, plan_or_schema: Plan | Schema, schema_path: Path) -> str:
    plan = plan_or_schema if isinstance(plan_or_schema, Plan) else Plan(plan_or_schema)
    schema_path.write_text(
        json.dumps(dict(plan.schema) if isinstance(plan.schema, Mapping) else plan.schema.model_json_schema())
    )
    item_cost = None if plan.item_cost is None else format_dollars(plan.item_cost)
    settings = {"schema": str(schema_path), "replans": plan.replans, "item_cost": item_cost, "items": plan.items}
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items() if value is not None]
    return "\n".join(["", f"[plans.{json.dumps(name, ensure_ascii=False)}]", *lines, ""])
