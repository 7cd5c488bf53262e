"""Measures the gateway under overload, and its memory use over time.

    cargo build --release && python3 bench/overload.py [flood] [streams] [calls] [runs] [--size N]

With no argument, it runs all four measurements. It needs Linux. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, cast

from cases import CASES
from servers import BINARY_PATH, FixedResponseProtocol, Server, find_unused_port, start_server

SMALL_CASE = CASES[0]
STREAM_CASE = CASES[2]
UPSTREAM_CONCURRENCY = 20
QUEUE_LENGTH = 40
CALL_SECONDS = 0.1
OVERLOAD_FACTOR = 10
LOW_RATE_FRACTION = 0.05
WARMUP_SECONDS = 2.0
CONNECTION_COUNT = 64
# One in every CALLS_PER_LOGGED_ERROR calls fails with an error that the gateway logs.
CALLS_PER_LOGGED_ERROR = 20
SETTINGS_TEMPLATE = """
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:0"
data_dir = "data"
[upstreams.openai]
kind = "openai"
url = "http://127.0.0.1:{provider}/v1"
concurrency = {concurrency}
queue = {queue_length}
[policies.chat]
concurrency = 10_000
requests = {{ minute = 100_000_000 }}
tokens = {{ day = 1_000_000_000_000 }}
spend = {{ day = 1_000_000 }}
timeout = "10m"
"""

WriteCallback = Callable[[bytes], None]
KeyFactory = Callable[[str], str]


def build_response(status: bytes, body: bytes) -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


OK_RESPONSE = build_response(b"200 OK", SMALL_CASE.events[0])
UNAUTHORIZED_RESPONSE = build_response(b"401 Unauthorized", b"{}")
PARTIAL_STREAM_RESPONSE = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    + b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in STREAM_CASE.events[:20])
)


class CallbackProtocol(FixedResponseProtocol):
    """Acts as its own transport, so that the `respond` callback decides what is written and when."""

    def __init__(self, respond: Callable[[WriteCallback], object]) -> None:
        super().__init__(b"")
        self.respond = respond

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.send = cast(asyncio.Transport, transport).write
        self.transport = cast(asyncio.Transport, self)

    def write(self, _: bytes) -> None:
        self.respond(self.send)


@contextlib.contextmanager
def start_callback_provider(respond: Callable[[WriteCallback], object]) -> Iterator[int]:
    """Yields the provider's port."""

    async def serve() -> None:
        await asyncio.get_running_loop().create_server(lambda: CallbackProtocol(respond), sock=listener, backlog=4096)
        await asyncio.Event().wait()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


@contextlib.contextmanager
def start_gateway(
    provider_port: int, concurrency: int = 256, queue_length: int = 1024
) -> Iterator[tuple[Server, KeyFactory]]:
    """Yields the server and a function that creates keys. The gateway's log goes to a pipe that is never read."""
    # The system's temporary directory may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=Path(__file__).resolve().parent.parent / "target") as directory:
        port = find_unused_port()
        config = Path(directory, "spendstop.toml")
        log_path = Path(directory, "log")
        config.write_text(
            SETTINGS_TEMPLATE.format(
                port=port, provider=provider_port, concurrency=concurrency, queue_length=queue_length
            )
        )
        command = [BINARY_PATH, "--config", str(config)]
        os.mkfifo(log_path)

        def create_key(key_name: str) -> str:
            create_command = [*command, "keys", "create", key_name, "--policy", "chat"]
            return subprocess.check_output(
                create_command, env={"HOME": directory}, stderr=subprocess.DEVNULL, text=True
            ).strip()

        with start_server(
            ["/bin/sh", "-c", 'exec "$@" 2<>"$0"', str(log_path), *command, "serve"], port, Path(directory)
        ) as server:
            yield server, create_key


def build_request(
    key: str, request_line: str = f"POST {SMALL_CASE.path}", body: bytes = SMALL_CASE.request, headers: str = ""
) -> bytes:
    head = f"{request_line} HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer {key}\r\ncontent-length: {len(body)}\r\n"
    return f"{head}{headers}\r\n".encode() + body


class ClientConnection(asyncio.Protocol):
    """A minimal HTTP client for one connection. An HTTP library would use more CPU than the gateway does."""

    @staticmethod
    async def connect(port: int) -> ClientConnection:
        return (await asyncio.get_running_loop().create_connection(ClientConnection, "127.0.0.1", port))[1]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.received = b""
        self.response_future: asyncio.Future[tuple[int, bytes]] | None = None

    def send_request(self, request: bytes) -> Awaitable[tuple[int, bytes]]:
        """Resolves to the status and the body. For a stream, the body is the part that arrived with the headers."""
        self.received = b""
        self.response_future = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self.response_future

    async def send_and_check(self, request: bytes, *statuses: int) -> bytes:
        status, body = await self.send_request(request)
        if status not in statuses:
            raise SystemExit(f"a call returned {status}: {body.decode()}")
        return body

    def data_received(self, data: bytes) -> None:
        if self.response_future and not self.response_future.done():
            self.received += data
            head, separator, body = self.received.partition(b"\r\n\r\n")
            length_match = re.search(rb"content-length: (\d+)", head)
            if separator and (length_match is None or len(body) >= int(length_match[1])):
                self.response_future.set_result((int(head[9:12]), body))

    def connection_lost(self, _: Exception | None) -> None:
        if self.response_future and not self.response_future.done():
            self.response_future.set_result((0, b"the connection was closed"))


async def send_at_rate(port: int, request: bytes, rate: float, seconds: float) -> list[tuple[int, float, float]]:
    """Sends `rate` requests per second without waiting for responses. Returns each status, end time and latency."""
    idle_clients: list[ClientConnection] = []
    start_time = time.perf_counter()

    async def send_call() -> tuple[int, float, float]:
        while idle_clients and idle_clients[-1].transport.is_closing():
            idle_clients.pop()
        client = idle_clients.pop() if idle_clients else await ClientConnection.connect(port)
        send_time = time.perf_counter()
        status, _ = await client.send_request(request)
        idle_clients.append(client)
        return status, time.perf_counter() - start_time, time.perf_counter() - send_time

    tasks = []
    for index in range(int(rate * seconds)):
        await asyncio.sleep(start_time + index / rate - time.perf_counter())
        tasks.append(asyncio.create_task(send_call()))
    return [await task for task in tasks]


async def measure_flood(seconds: int) -> None:
    capacity = UPSTREAM_CONCURRENCY / CALL_SECONDS
    total_seconds = WARMUP_SECONDS + seconds
    with (
        start_callback_provider(
            lambda write: asyncio.get_running_loop().call_later(CALL_SECONDS, write, OK_RESPONSE)
        ) as provider_port,
        start_gateway(provider_port, UPSTREAM_CONCURRENCY, QUEUE_LENGTH) as (server, create_key),
    ):
        rates = [
            (create_key("flood"), OVERLOAD_FACTOR * capacity),
            (create_key("low-rate"), LOW_RATE_FRACTION * capacity),
        ]
        # A garbage collection would pause this process, and the pause would be measured as gateway latency.
        gc.disable()
        flood_results, low_rate_results = await asyncio.gather(
            *(send_at_rate(server.port, build_request(key), rate, total_seconds) for key, rate in rates)
        )
        gc.enable()
    samples = [
        (status, latency)
        for status, end_time, latency in flood_results + low_rate_results
        if WARMUP_SECONDS <= end_time < total_seconds
    ]
    served_per_second = sum(status == 200 for status, _ in samples) / seconds
    refusal_latencies_ms = sorted(latency * 1e3 for status, latency in samples if status == 503) or [float("nan")]
    print(
        f"Offered {len(samples) / seconds:,.0f} calls/s at a capacity of {capacity:.0f}, "
        f"served {served_per_second:.1f}: "
        f"{served_per_second / capacity:.1%} of capacity.\n"
        f"A well-behaved key lost {sum(status != 200 for status, _, _ in low_rate_results)} "
        f"of {len(low_rate_results)} calls. "
        f"Its slowest took {max(latency for _, _, latency in low_rate_results):.2f} s, "
        f"of which {CALL_SECONDS} at the provider.\n"
        f"Refusals took {refusal_latencies_ms[len(refusal_latencies_ms) // 2]:.2f} ms at the median and "
        f"{refusal_latencies_ms[len(refusal_latencies_ms) * 99 // 100]:.2f} ms at p99. "
        f"{sum(status not in (200, 503) for status, _, _ in flood_results)} calls ended in any other way."
    )


async def measure_stream_memory(stream_count: int) -> None:
    with (
        start_callback_provider(lambda write: write(PARTIAL_STREAM_RESPONSE)) as provider_port,
        start_gateway(provider_port, stream_count + CONNECTION_COUNT) as (server, create_key),
    ):
        request = build_request(create_key("streams"), body=STREAM_CASE.request)
        clients = []

        async def open_streams(indexes: Iterator[int]) -> None:
            for _ in indexes:
                clients.append(client := await ClientConnection.connect(server.port))
                await client.send_and_check(request, 200)

        rss_samples = []
        for indexes in (iter(range(CONNECTION_COUNT)), iter(range(stream_count))):
            await asyncio.gather(*(open_streams(indexes) for _ in range(CONNECTION_COUNT)))
            rss_samples.append(server.get_memory_bytes("VmRSS"))
        if any(client.transport.is_closing() for client in clients):
            raise SystemExit("a stream was closed")
    print(
        f"{stream_count:,} open streams add {(rss_samples[1] - rss_samples[0]) / stream_count / 1e3:.1f} KB "
        "each to the resident memory."
    )


async def sample_memory(
    description: str, server: Server, step_count: int, step: Callable[[ClientConnection, int], Awaitable[object]]
) -> None:
    async def run_steps(client: ClientConnection, indexes: Iterator[int]) -> None:
        for index in indexes:
            await step(client, index)

    clients = [await ClientConnection.connect(server.port) for _ in range(CONNECTION_COUNT)]
    rss_samples = []
    start_time = time.perf_counter()
    for decile in range(10):
        indexes = iter(range(step_count * decile // 10, step_count * (decile + 1) // 10))
        await asyncio.gather(*(run_steps(client, indexes) for client in clients))
        rss_samples.append(f"{server.get_memory_bytes('VmRSS') / 1e6:.1f}")
    print(
        f"{step_count:,} {description}, in {time.perf_counter() - start_time:.0f} s. "
        f"MB resident after each tenth: {' '.join(rss_samples)}"
    )


async def measure_call_memory(call_count: int) -> None:
    responses = itertools.cycle([UNAUTHORIZED_RESPONSE] + [OK_RESPONSE] * (CALLS_PER_LOGGED_ERROR - 1))
    with (
        start_callback_provider(lambda write: write(next(responses))) as provider_port,
        start_gateway(provider_port) as (server, create_key),
    ):
        request = build_request(create_key("calls"))
        description = f"calls with the log's reader stalled and one in {CALLS_PER_LOGGED_ERROR} logged"
        await sample_memory(description, server, call_count, lambda client, _: client.send_and_check(request, 200, 502))


async def measure_run_memory(run_count: int) -> None:
    with (
        start_callback_provider(lambda write: write(OK_RESPONSE)) as provider_port,
        start_gateway(provider_port) as (server, create_key),
    ):
        secret = create_key("runs")

        async def exercise_run(client: ClientConnection, index: int) -> None:
            if index % 2:
                await client.send_and_check(build_request(secret, headers=f"x-spendstop-run: run-{index}\r\n"), 200)
            else:
                run = json.loads(await client.send_and_check(build_request(secret, "POST /spendstop/runs", b""), 201))
                await client.send_and_check(build_request(secret, f"DELETE /spendstop/runs/{run['id']}", b""), 200)

        await sample_memory("runs, half opened and stopped and half named by one call", server, run_count, exercise_run)


# Each measurement with its default `--size`: seconds for `flood`, and a count for the others.
MEASUREMENTS: dict[str, tuple[Callable[[int], Coroutine[Any, Any, None]], int]] = {
    "flood": (measure_flood, 15),
    "streams": (measure_stream_memory, 5000),
    "calls": (measure_call_memory, 1_000_000),
    "runs": (measure_run_memory, 1_000_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurements", nargs="*", metavar="MEASUREMENT", help=", ".join(MEASUREMENTS))
    parser.add_argument("--size", type=int, help="seconds of the flood, or the number of streams, calls or runs")
    options = parser.parse_args()
    if unknown_names := set(options.measurements) - set(MEASUREMENTS):
        parser.error(f"unknown measurement `{unknown_names.pop()}`")
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    for name in options.measurements or MEASUREMENTS:
        measure, default_size = MEASUREMENTS[name]
        asyncio.run(measure(options.size or default_size))


if __name__ == "__main__":
    main()
