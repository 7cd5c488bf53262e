"""Compares a gateway on a shared store that syncs every write with the same gateway on SQLite.

    cargo build --release && python3 bench/cluster.py [ROUNDS]

It needs Linux, wrk, and valkey-server or redis-server on PATH or where tests/run installs it. Run it on an idle
machine.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cases import CASES
from load import ROUND_COUNT, ROUND_SECONDS
from servers import BINARY_PATH, SETTINGS_TEMPLATE, Server, find_unused_port, start_mock_provider, start_server

TARGET_DIRECTORY = Path(__file__).resolve().parent.parent / "target"
CASE = CASES[0]
LARGE_KEY_COUNT = 1000
# The store's cost depends on the number of calls per batch, which grows with the number of calls in flight.
CONNECTION_COUNT = CASE.connection_count
HIGH_CONNECTION_COUNT = 256
REVOCATION_COUNT = 20
TABLE_HEADER = """\
| Keys | Connections | Gateway on SQLite | On the store | Ratio | The store | Calls per second | Calls per batch |
|---|---|---|---|---|---|---|---|"""
TABLE_ROW = "| {:,} | {} | {:.0f} µs | {:.0f} µs | {:.2f}x | {:.1f} µs | {:,.0f} | {:.1f} |"
WRK_SCRIPT = """
local body = io.open({body}):read("*a")
local requests = {{}}
local request_index = 0
function init()
  for key in io.lines({keys}) do
    local headers = {{ ["content-type"] = "application/json", authorization = "Bearer " .. key }}
    requests[#requests + 1] = wrk.format("POST", nil, headers, body)
  end
end
function request()
  request_index = request_index % #requests + 1
  return requests[request_index]
end
"""
KEY_MEMORY_SCRIPT = """
local sum = 0
for _, key in ipairs(redis.call('KEYS', ARGV[1])) do sum = sum + redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0) end
return sum
"""


@dataclass
class Node:
    server: Server
    admin_port: int
    token: str

    def send_admin_request(self, method: str, path: str, body: object = None) -> Any:
        status, response = send_request(
            self.admin_port, method, path, json.dumps(body).encode() if body else b"", self.token
        )
        if status >= 300:
            raise SystemExit(f"{method} {path} returned {status}: {response.decode()}")
        return json.loads(response or "null")

    def create_keys(self, prefix: str, key_count: int) -> list[str]:
        names = (f"{prefix}-{index}" for index in range(key_count))
        return [
            self.send_admin_request("POST", "/admin/keys", {"name": name, "policy": "bench"})["key"] for name in names
        ]

    def wait_until_idle(self) -> None:
        """wrk exits with calls in flight, which would hold concurrency permits during the next round."""
        while any(upstream["in_flight"] for upstream in self.send_admin_request("GET", "/admin/status")["upstreams"]):
            time.sleep(0.01)

    def send_call(self, key: str) -> None:
        status, response = send_request(self.server.port, "POST", CASE.path, CASE.request, key)
        if status != 200:
            raise SystemExit(f"a call returned {status}: {response.decode()}")


def send_request(port: int, method: str, path: str, body: bytes, key: str) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, {"content-type": "application/json", "authorization": f"Bearer {key}"})
        response = connection.getresponse()
        return response.status, response.read()


def query_integer(store: Server, *command: str) -> int:
    with socket.create_connection(("127.0.0.1", store.port)) as connection, connection.makefile() as responses:
        encoded_arguments = "".join(f"${len(argument)}\r\n{argument}\r\n" for argument in command)
        connection.sendall(f"*{len(command)}\r\n{encoded_arguments}".encode())
        return int(responses.readline().removeprefix(":"))


def get_batch_count(store: Server) -> int:
    return query_integer(store, "HINCRBY", "{spendstop}:meta", "batches", "0")


@contextlib.contextmanager
def start_store(parent_directory: Path) -> Iterator[Server]:
    search_paths = None, TARGET_DIRECTORY / "store-server/bin"
    programs = (
        shutil.which(name, path=search_path)
        for search_path in search_paths
        for name in ("valkey-server", "redis-server")
    )
    program = next(filter(None, programs), None) or sys.exit(
        "valkey-server or redis-server was not found on PATH or in target/store-server/bin"
    )
    directory = tempfile.mkdtemp(dir=parent_directory)
    port = find_unused_port()
    flags = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always".split()
    command = [program, *flags, "--save", "", "--dir", directory]
    env = {"HOME": directory, "PATH": "/usr/bin:/bin"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any("ready to accept connections" in line.lower() for line in process.stdout or []):
                raise SystemExit(f"{program} did not start")
            yield Server(process.pid, port)
        finally:
            process.kill()


@contextlib.contextmanager
def start_node(parent_directory: Path, provider: Server, store: Server | None) -> Iterator[Node]:
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    port = find_unused_port()
    admin_port = find_unused_port()
    settings = SETTINGS_TEMPLATE.format(port=port, provider=provider.port, policy=CASE.policy)
    settings = settings.replace('"127.0.0.1:0"', f'"127.0.0.1:{admin_port}"')
    config = directory / "spendstop.toml"
    config.write_text((f'store = "redis://127.0.0.1:{store.port}"' if store else "") + settings)
    with start_server([BINARY_PATH, "--config", str(config), "serve"], port, directory) as server:
        # The admin API starts last, and writes this file when it is ready.
        while not (directory / f"data-{port}/admin-address").exists():
            time.sleep(0.001)
        yield Node(server, admin_port, (directory / f"data-{port}/admin-token").read_text().strip())


def run_load(
    node: Node, keys: list[str], connection_count: int, measured_servers: list[Server], directory: Path
) -> tuple[int, list[float]]:
    """Uses `keys` round-robin. Returns the call count, and each measured server's CPU microseconds per call."""
    body_path = directory / "body.json"
    keys_path = directory / "keys.txt"
    script = directory / "load.lua"
    body_path.write_bytes(CASE.request)
    keys_path.write_text("\n".join(keys))
    script.write_text(WRK_SCRIPT.format(body=json.dumps(str(body_path)), keys=json.dumps(str(keys_path))))
    url = f"http://127.0.0.1:{node.server.port}{CASE.path}"
    node.wait_until_idle()
    initial_cpu_seconds = [server.get_cpu_seconds() for server in measured_servers]
    command = ["wrk", "-t1", f"-c{connection_count}", f"-d{ROUND_SECONDS}", "--timeout", "30s", "-s", str(script), url]
    report = subprocess.check_output(command, text=True)
    cpu_seconds = [
        server.get_cpu_seconds() - initial_seconds
        for server, initial_seconds in zip(measured_servers, initial_cpu_seconds, strict=True)
    ]
    count_match = re.search(r"([1-9]\d*) requests in", report)
    if count_match is None or "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"calls failed\n{report}")
    return int(count_match[1]), [seconds * 1e6 / int(count_match[1]) for seconds in cpu_seconds]


def compare_stores(directory: Path, provider: Server, key_count: int, round_count: int) -> None:
    with (
        start_store(directory) as store,
        start_node(directory, provider, None) as sqlite_node,
        start_node(directory, provider, store) as valkey_node,
    ):
        sqlite_keys, valkey_keys = (node.create_keys("app", key_count) for node in (sqlite_node, valkey_node))
        for connection_count in CONNECTION_COUNT, HIGH_CONNECTION_COUNT:
            rows = []
            # Rounds are interleaved, so that a change in the machine's load affects both nodes.
            for _ in range(round_count):
                _, [sqlite_cpu_us] = run_load(
                    sqlite_node, sqlite_keys, connection_count, [sqlite_node.server], directory
                )
                initial_batch_count = get_batch_count(store)
                call_count, [valkey_cpu_us, store_cpu_us] = run_load(
                    valkey_node, valkey_keys, connection_count, [valkey_node.server, store], directory
                )
                calls_per_batch = call_count / (get_batch_count(store) - initial_batch_count)
                rows.append(
                    (
                        sqlite_cpu_us,
                        valkey_cpu_us,
                        valkey_cpu_us / sqlite_cpu_us,
                        store_cpu_us,
                        call_count / ROUND_SECONDS,
                        calls_per_batch,
                    )
                )
            medians = map(statistics.median, zip(*rows, strict=True))
            print(TABLE_ROW.format(key_count, connection_count, *medians), flush=True)


def measure_store_memory(directory: Path, provider: Server) -> None:
    with start_store(directory) as store, start_node(directory, provider, store) as node:

        def get_size_bytes(pattern: str = "*") -> int:
            # A report blocks until the gateway has flushed its pending writes.
            node.send_admin_request("GET", "/admin/usage")
            return query_integer(store, "EVAL", KEY_MEMORY_SCRIPT, "0", "{spendstop}:" + pattern)

        def get_size_without_logs() -> int:
            return get_size_bytes() - get_size_bytes("log") - get_size_bytes("changes")

        initial_bytes = get_size_without_logs()
        keys = node.create_keys("app", LARGE_KEY_COUNT)
        for key in keys:
            node.send_call(key)
        bytes_per_key = (get_size_without_logs() - initial_bytes) / LARGE_KEY_COUNT
        bytes_per_sequential_call = get_size_bytes("log") / LARGE_KEY_COUNT

        initial_bytes = get_size_without_logs()
        for _ in range(LARGE_KEY_COUNT):
            node.send_call(
                json.loads(send_request(node.server.port, "POST", "/spendstop/runs", b"{}", keys[0])[1])["key"]
            )
        bytes_per_run = (get_size_without_logs() - initial_bytes) / LARGE_KEY_COUNT

        initial_bytes = get_size_bytes("log")
        call_count, _ = run_load(node, keys, CONNECTION_COUNT, [], directory)
        bytes_per_call = (get_size_bytes("log") - initial_bytes) / call_count
    print(f"\nThe store's memory: {bytes_per_call:.0f} bytes per logged call under load,", end=" ")
    print(f"{bytes_per_sequential_call:.0f} per sequential call,")
    print(
        f"{bytes_per_key:,.0f} per key with one call and its audit entry, {bytes_per_run:,.0f} per run with one call."
    )


def measure_revocation_delay(directory: Path, provider: Server) -> None:
    """Polls `/v1/models`, which does not use the store, so that the second node stays idle until it syncs."""
    with (
        start_store(directory) as store,
        start_node(directory, provider, store) as revoking_node,
        start_node(directory, provider, store) as idle_node,
    ):
        durations = []
        for index, key in enumerate(revoking_node.create_keys("app", REVOCATION_COUNT)):
            idle_node.send_call(key)
            start_time = time.perf_counter()
            revoking_node.send_admin_request("DELETE", f"/admin/keys/app-{index}")
            while send_request(idle_node.server.port, "GET", "/v1/models", b"", key)[0] != 401:
                time.sleep(0.005)
            durations.append(time.perf_counter() - start_time)
    print(
        f"Of {REVOCATION_COUNT} revocations, the slowest reached an idle gateway after {max(durations) * 1e3:.0f} ms."
    )


def main(round_count: int) -> None:
    print(TABLE_HEADER)
    # The system's temporary directory may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=TARGET_DIRECTORY) as directory, start_mock_provider(CASE) as provider:
        for key_count in 1, LARGE_KEY_COUNT:
            compare_stores(Path(directory), provider, key_count, round_count)
        measure_store_memory(Path(directory), provider)
        measure_revocation_delay(Path(directory), provider)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else ROUND_COUNT)
