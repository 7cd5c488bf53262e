"""Sends a case's requests to a server, concurrently or sequentially."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cases import SERIAL_PLACEHOLDER, Case
from servers import Server

TARGET_DIRECTORY = Path(__file__).resolve().parent.parent / "target"
ROUND_COUNT = 5
ROUND_SECONDS = 2
SEQUENTIAL_CALL_COUNT = 1000
SERIAL_COUNT = 10 ** len(SERIAL_PLACEHOLDER)


class Options(argparse.Namespace):
    filters: list[str]
    round_count: int
    seconds: float

    def matches_filters(self, name: str) -> bool:
        return all(substring in name for substring in self.filters)


def parse_options(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filters", nargs="*", metavar="FILTER", help="run only what has every FILTER in its name")
    parser.add_argument(
        "--rounds", dest="round_count", metavar="N", type=int, default=ROUND_COUNT, help="report the median of N rounds"
    )
    parser.add_argument("--seconds", type=float, default=ROUND_SECONDS, help="the duration of one round on one server")
    return parser.parse_intermixed_args(namespace=Options())


@contextlib.contextmanager
def create_scratch_directory() -> Iterator[Path]:
    # The system's temporary directory may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=TARGET_DIRECTORY) as directory:
        yield Path(directory)


def run_load(server: Server, case: Case, seconds: float) -> tuple[float, int]:
    """Returns the server's CPU seconds and the call count. Every call that starts is completed and counted."""
    with tempfile.NamedTemporaryFile() as request_file:
        for body in [case.request, *case.additional_requests]:
            headers = {"host": "127.0.0.1", "content-length": str(len(body))} | server.headers | case.headers
            head = f"POST {case.path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            request_file.write((b"%b\r\n%b\1" % (head.encode(), body)).replace(SERIAL_PLACEHOLDER.encode(), b"\2"))
        request_file.flush()
        timeout = f"{seconds + 60:.0f}s"
        script = Path(__file__).with_suffix(".lua")
        flags = f"-t1 -c{case.connection_count} -d {timeout} --timeout {timeout}".split()
        command = ["wrk", *flags, "-s", script, server.url]
        command += [
            "--",
            request_file.name,
            seconds,
            case.connection_count,
            random.randrange(SERIAL_COUNT),
            case.key_count or SERIAL_COUNT,
        ]
        initial_cpu_seconds = server.get_cpu_seconds()
        with subprocess.Popen(
            [*map(str, command), str(len(SERIAL_PLACEHOLDER))], stdout=subprocess.PIPE, text=True
        ) as wrk:
            assert wrk.stdout
            has_finished = "finished\n" in wrk.stdout
            wrk.send_signal(signal.SIGINT)
            report = wrk.stdout.read()
        cpu_seconds = server.get_cpu_seconds() - initial_cpu_seconds
    count_match = re.search(r"([1-9]\d*) requests in", report)
    if not has_finished or count_match is None or "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"{case.name}: calls failed\n{report}")
    return cpu_seconds, int(count_match[1])


def measure_cpu_per_call(server: Server, case: Case, seconds: float) -> float:
    """Returns microseconds. The cost of TLS handshakes is subtracted, because it would dominate a short round."""
    handshake_cpu_seconds, handshake_call_count = run_load(server, case, 0) if server.tls else (0, 0)
    cpu_seconds, call_count = run_load(server, case, seconds)
    return (cpu_seconds - handshake_cpu_seconds) * 1e6 / max(call_count - handshake_call_count, 1)


def measure_sequential_latency(
    server: Server, case: Case, seconds: float, max_calls: int = SEQUENTIAL_CALL_COUNT
) -> float:
    """Returns the median microseconds per call. Stops at `max_calls`, or at `seconds` once each body has been sent."""
    durations: list[float] = []
    bodies = [case.request, *case.additional_requests]
    deadline = time.perf_counter() + seconds
    with server.connect() as connection:
        for body_template in itertools.islice(itertools.cycle(bodies), max_calls):
            serial = f"{random.randrange(case.key_count or SERIAL_COUNT):0{len(SERIAL_PLACEHOLDER)}}"
            body = body_template.replace(SERIAL_PLACEHOLDER.encode(), serial.encode())
            headers = {
                name: value.replace(SERIAL_PLACEHOLDER, serial)
                for name, value in (server.headers | case.headers).items()
            }
            start_time = time.perf_counter()
            connection.request("POST", case.path, body, headers)
            response = connection.getresponse()
            response_body = response.read()
            durations.append(time.perf_counter() - start_time)
            if response.status != 200:
                raise SystemExit(f"{case.name}: a call returned {response.status}: {response_body[:500]!r}")
            if start_time > deadline and len(durations) >= len(bodies):
                break
    return statistics.median(durations) * 1e6


def measure_added_latency(server: Server, provider: Server, case: Case, seconds: float) -> float:
    return measure_sequential_latency(server, case, seconds) - measure_sequential_latency(provider, case, seconds)


def compare_cpu(servers: list[Server], case: Case, options: Options) -> list[tuple[float, float]]:
    """Returns each server's CPU microseconds per call and its ratio to the first server's, as medians over rounds."""
    # Rounds are interleaved, so that a change in the machine's load affects every server.
    samples = [
        [measure_cpu_per_call(server, case, options.seconds) for server in servers] for _ in range(options.round_count)
    ]
    return [
        (
            statistics.median(cpu_by_server[index] for cpu_by_server in samples),
            statistics.median(cpu_by_server[index] / cpu_by_server[0] for cpu_by_server in samples),
        )
        for index in range(len(servers))
    ]
