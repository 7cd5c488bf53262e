"""Times the admin API and `spendstop usage` on a large database, and call latency while reports run.

    cargo build --release && python3 bench/admin.py DIRECTORY [--calls N] [FILTER...]

A directory with no database is seeded first, which takes minutes and about 2 GB. Each FILTER is a substring that a
query's path must contain. It fails if a query takes more than 200 ms. Run it on an idle machine, on the day that the
directory was seeded.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import Any

from cases import CASES
from seed_database import seed_database
from servers import BINARY_PATH, Server, find_unused_port, start_mock_provider, start_server

TARGET_MS = 200
ROUND_COUNT = 3
LATENCY_SAMPLE_SECONDS = 4
CASE = CASES[0]
SETTINGS_TEMPLATE = """
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:0"
data_dir = "data"
call_log = {{ keep = "100d", calls = 20_000_000 }}
limits.spend = {{ day = 1_000_000, month = 10_000_000 }}
upstreams.openai = {{ kind = "openai", url = "http://127.0.0.1:{provider}/v1", spend = {{ month = 5_000_000 }} }}
upstreams.anthropic = {{ kind = "anthropic", url = "http://127.0.0.1:{provider}" }}
[policies.bench]
requests = {{ minute = 100_000_000 }}
tokens = {{ day = 1_000_000_000_000 }}
spend = {{ day = 1_000_000 }}
"""
# The queries that the dashboard's overview page sends concurrently.
OVERVIEW_QUERIES = ["status", "budgets", "days", "usage?by=key&limit=10&since={today}", "guards?limit=0&since={today}"]
QUERIES = [
    *OVERVIEW_QUERIES,
    "usage",
    *(
        f"usage?by={group}&limit=100{since}"
        for group in ["key", "tenant", "model", "user", "run"]
        for since in ["&since={month}", "&since={week}", "&since={last_30_days}", ""]
    ),
    "usage?by=key&tenant=tenant-007&since={last_30_days}",
    "usage?by=user&tenant=tenant-007&since={last_30_days}",
    "usage?by=key&tenant=none&since={last_30_days}",
    "usage?by=key&limit=100&since={last_90_days}",
    "guards?limit=0&tenant=tenant-007&since={last_30_days}",
    "usage?by=user&key=key-00000&since={last_30_days}",
    "days?key=key-00000",
    "days?tenant=tenant-007",
    "guards?limit=100&since={last_30_days}",
    "guards?limit=100",
    *(
        f"calls?newest_first=true&limit=100{call_filter}"
        for call_filter in ["", "&key=key-09999", "&tenant=tenant-007", "&outcome=timeout", "&user=none", "&run=none"]
    ),
    "calls?limit=100&since={today}",
    "keys",
    "keys?search=none",
    "keys?tenant=tenant-007",
    "keys/key-00000",
    "tenants",
    "tenants/tenant-007",
    "runs",
    "alerts",
    "alerts?open=true",
    "audit",
    "../metrics",
]


class GatewayInstance:
    """A directory with a gateway's settings and database."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.data_directory = directory / "data"
        self.base_command = [BINARY_PATH, "--config", str(directory / "spendstop.toml")]

    def configure(self, port: int, provider_port: int) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "spendstop.toml").write_text(SETTINGS_TEMPLATE.format(port=port, provider=provider_port))

    def run_command(self, *arguments: str) -> str:
        env = {"HOME": str(self.directory)}
        return subprocess.check_output([*self.base_command, *arguments], env=env, stderr=subprocess.DEVNULL, text=True)

    def query_admin(self, query: str) -> bytes:
        today = datetime.now(UTC).date()
        days_ago = {"today": 0, "week": 6, "last_30_days": 29, "last_90_days": 89, "month": today.day - 1}
        path = "/admin/" + query.format(**{name: today - timedelta(days) for name, days in days_ago.items()})
        address, token = ((self.data_directory / name).read_text().strip() for name in ["admin-address", "read-token"])
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", path.replace("/admin/..", ""), headers={"authorization": f"Bearer {token}"})
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(f"{path} returned {response.status}: {response.read()!r}")
            return response.read()

    @contextlib.contextmanager
    def serve(self, provider: Server) -> Iterator[Server]:
        self.configure(port := find_unused_port(), provider.port)
        with start_server([*self.base_command, "serve"], port, self.directory) as server:
            while not self.is_admin_ready():
                time.sleep(0.01)
            server.headers["authorization"] = f"Bearer {self.run_command('keys', 'rotate', 'bench').strip()}"
            yield server

    def is_admin_ready(self) -> bool:
        with contextlib.suppress(OSError, http.client.HTTPException):
            return bool(self.query_admin("status"))
        return False


def time_operation(name: str, operation: Callable[[], object]) -> bool:
    """Prints the median duration and returns whether it is within `TARGET_MS`. Far slower operations run only once."""
    durations: list[float] = []
    while len(durations) < ROUND_COUNT and min(durations, default=0) < 4 * TARGET_MS:
        start_time = time.perf_counter()
        operation()
        durations.append((time.perf_counter() - start_time) * 1e3)
    median = statistics.median(durations)
    print(f"| `{name}` | {median:.0f} ms | {'' if median <= TARGET_MS else 'too slow'} |", flush=True)
    return median <= TARGET_MS


def measure_call_latency(server: Server) -> str:
    durations = []
    deadline = time.perf_counter() + LATENCY_SAMPLE_SECONDS
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        while (start_time := time.perf_counter()) < deadline:
            connection.request("POST", CASE.path, CASE.request, server.headers)
            response = connection.getresponse()
            if not response.read() or response.status != 200:
                raise SystemExit(f"a call returned {response.status}")
            durations.append((time.perf_counter() - start_time) * 1e3)
    durations.sort()
    p99_ms = durations[len(durations) * 99 // 100]
    return f"{statistics.median(durations):.2f} ms | {p99_ms:.2f} ms | {durations[-1]:.1f} ms"


def query_forever(instance: GatewayInstance, queries: list[str], response_count: Synchronized[Any]) -> None:
    while True:
        for query in queries:
            instance.query_admin(query)
            response_count.value += 1


def measure_calls_during_reports(instance: GatewayInstance, server: Server, queries: list[str]) -> None:
    print("\n| Sequential calls, concurrent with | Median | 99th percentile | Maximum |\n|---|---|---|---|")
    print(f"| nothing | {measure_call_latency(server)} |", flush=True)
    for name, reader_queries in [("the overview", OVERVIEW_QUERIES), ("every query", queries)]:
        response_count = multiprocessing.Value("i", 0)
        reader = multiprocessing.Process(target=query_forever, args=(instance, reader_queries, response_count))
        reader.start()
        try:
            latency_columns = measure_call_latency(server)
        finally:
            reader.kill()
        print(f"| {name}, in a loop ({response_count.value} responses) | {latency_columns} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("filters", nargs="*")
    parser.add_argument(
        "--calls", type=int, default=10_000_000, help="the number of calls to seed a new directory with"
    )
    options = parser.parse_intermixed_args()
    instance = GatewayInstance(options.directory.resolve())
    if not instance.data_directory.exists():
        instance.configure(0, 1)
        instance.run_command("keys", "create", "bench", "--policy", "bench")
        seed_database(instance.data_directory / "books.sqlite", options.calls)
    queries = [query for query in QUERIES if all(substring in query for substring in options.filters)]
    with start_mock_provider(CASE) as provider, instance.serve(provider) as server:
        call_count = json.loads(instance.query_admin("calls?newest_first=true&limit=1"))["calls"][0]["id"]
        print(f"{call_count:,} calls. Ready after {server.startup_seconds * 1e3:.0f} ms.\n")
        print("| Query | Time | |\n|---|---|---|")
        within_target = [time_operation(query, partial(instance.query_admin, query)) for query in queries]
        within_target.append(time_operation("spendstop usage", partial(instance.run_command, "usage")))
        measure_calls_during_reports(instance, server, queries or OVERVIEW_QUERIES)
        print(f"\nThe gateway's memory peaked at {server.get_memory_bytes('VmHWM') / 1e6:.0f} MB.\n")
    within_target.append(
        time_operation("spendstop usage, with no gateway running", partial(instance.run_command, "usage"))
    )
    if not all(within_target):
        raise SystemExit(f"{within_target.count(False)} of {len(within_target)} took more than {TARGET_MS} ms")


if __name__ == "__main__":
    main()
