"""Compares the gateway with a plain nginx proxy, with the default guards enabled and holds synced to disk.

    cargo build --release && python3 bench/run.py [--rounds N] [--seconds S] [FILTER...]

Each FILTER is a substring of a case's name, or of `streams`, `cores`, `sync`, `start-up` or `memory`. It needs Linux,
nginx, wrk and openssl. Run it on an idle machine.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import resource
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from cases import CASES, Case, build_image_case
from load import (
    SEQUENTIAL_CALL_COUNT,
    Options,
    compare_cpu,
    create_scratch_directory,
    measure_added_latency,
    measure_sequential_latency,
    parse_options,
    run_load,
)
from servers import Server, start_gateway, start_mock_provider, start_nginx
from workloads import MANY_TURNS_CASE, PACED_STREAM_CASE, SMALL_CASE, WORKLOADS

PAGE_BYTES = 4096
SYNC_COUNT = 200


@contextlib.contextmanager
def start_proxies(case: Case) -> Iterator[tuple[Server, Server, Server]]:
    with (
        create_scratch_directory() as directory,
        start_mock_provider(case) as provider,
        start_nginx(directory, provider, case) as nginx,
        start_gateway(directory, provider, case) as gateway,
    ):
        yield provider, nginx, gateway


def measure_case(case: Case, options: Options) -> None:
    with start_proxies(case) as (provider, nginx, gateway):
        # This runs first, so that the gateway's lazy initialization on its first call is not part of any round.
        added_latency_us = measure_added_latency(gateway, provider, case, options.seconds / 2)
        (nginx_cpu_us, _), (gateway_cpu_us, ratio) = compare_cpu([nginx, gateway], case, options)
    print(
        f"| {case.name} | {nginx_cpu_us:.0f} µs | {gateway_cpu_us:.0f} µs | {ratio:.2f}x | {added_latency_us:.0f} µs |",
        flush=True,
    )


def measure_streams(options: Options) -> None:
    """A round lasts at least as long as one stream, which is four seconds."""
    with start_proxies(PACED_STREAM_CASE) as (provider, nginx, gateway):
        start_time = time.perf_counter()
        initial_cpu_seconds = provider.get_cpu_seconds()
        (nginx_cpu_us, _), (gateway_cpu_us, ratio) = compare_cpu([nginx, gateway], PACED_STREAM_CASE, options)
        elapsed_seconds = time.perf_counter() - start_time
        provider_utilization = (provider.get_cpu_seconds() - initial_cpu_seconds) / elapsed_seconds
    event_count = len(PACED_STREAM_CASE.events)
    print(
        f"\n{PACED_STREAM_CASE.name} with an event every {PACED_STREAM_CASE.event_interval_ms} ms, CPU per event:",
        end=" ",
    )
    print(f"nginx {nginx_cpu_us / event_count:.1f} µs, spendstop {gateway_cpu_us / event_count:.1f} µs, {ratio:.2f}x.")
    print(
        f"A round took {elapsed_seconds / options.round_count / 2:.1f} s, "
        f"and the provider was {provider_utilization:.0%} busy."
    )


def measure_core_scaling(options: Options) -> None:
    """Uses requests that cost the gateway more CPU than the load generator, which keeps all cores throughout."""
    all_cores = sorted(os.sched_getaffinity(0))
    rates_by_core_count = dict[int, list[float]]()
    with (
        create_scratch_directory() as directory,
        start_mock_provider(MANY_TURNS_CASE) as provider,
        start_gateway(directory, provider, MANY_TURNS_CASE) as gateway,
    ):
        for _, core_count in itertools.product(range(options.round_count), range(1, len(all_cores) + 1)):
            for thread in Path(f"/proc/{gateway.pid}/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), all_cores[:core_count])
            rates_by_core_count.setdefault(core_count, []).append(
                run_load(gateway, MANY_TURNS_CASE, options.seconds)[1] / options.seconds
            )
    summaries = [
        f"{statistics.median(rates):,.0f} on {core_count}" for core_count, rates in rates_by_core_count.items()
    ]
    print(f"\n{MANY_TURNS_CASE.name}, calls per second by core count: {', '.join(summaries)}.")


def measure_disk_sync(file: Path) -> float:
    """Returns the median microseconds to write and sync a page: an append if `file` is new, else an overwrite."""
    durations = []
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT)
    for _ in range(SYNC_COUNT):
        page = os.urandom(PAGE_BYTES)
        start_time = time.perf_counter()
        os.write(descriptor, page)
        os.fdatasync(descriptor)
        durations.append(time.perf_counter() - start_time)
    os.close(descriptor)
    return statistics.median(durations) * 1e6


def measure_sync_latency(options: Options) -> None:
    with (
        create_scratch_directory() as directory,
        start_mock_provider(SMALL_CASE) as provider,
        start_gateway(directory, provider, SMALL_CASE) as gateway,
    ):
        files = [directory / f"sync-{index}" for index in range(options.round_count)]
        samples = [
            (
                measure_added_latency(gateway, provider, SMALL_CASE, options.seconds),
                measure_disk_sync(file),
                measure_disk_sync(file),
            )
            for file in files
        ]
    added_latency_us, append_us, overwrite_us = map(statistics.median, zip(*samples, strict=True))
    print(f"\nA sequential 1 KB call takes {added_latency_us:.0f} µs longer through the gateway.", end=" ")
    print(f"One disk sync in its data directory takes {overwrite_us:.0f} µs, or {append_us:.0f} µs if the file grows.")


def measure_startup(options: Options) -> None:
    startup_durations = []
    rss_samples = []
    for _ in range(options.round_count):
        with (
            create_scratch_directory() as directory,
            start_mock_provider(SMALL_CASE) as provider,
            start_gateway(directory, provider, SMALL_CASE) as gateway,
        ):
            measure_sequential_latency(gateway, SMALL_CASE, seconds=60)
            startup_durations.append(gateway.startup_seconds)
            rss_samples.append(gateway.get_memory_bytes("VmRSS"))
    print(f"\nReady after {statistics.median(startup_durations) * 1e3:.0f} ms on a database with one key.", end=" ")
    print(f"Idle after {SEQUENTIAL_CALL_COUNT} calls: {statistics.median(rss_samples) / 1e6:.1f} MB resident.")


def measure_large_call_memory(_: Options) -> None:
    case = build_image_case()
    with (
        create_scratch_directory() as directory,
        start_mock_provider(case) as provider,
        start_gateway(directory, provider, case) as gateway,
    ):
        initial_rss_bytes = gateway.get_memory_bytes("VmRSS")
        measure_sequential_latency(gateway, case, seconds=0)
        added_bytes = gateway.get_memory_bytes("VmHWM") - initial_rss_bytes
    print(f"\nA {len(case.request) / 1e6:.0f} MB call with images adds {added_bytes / 1e6:.1f} MB at its peak.")


def main() -> None:
    options = parse_options(__doc__)
    # A proxy has two sockets for each stream.
    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    if selected_cases := [case for case in CASES + WORKLOADS if options.matches_filters(case.name)]:
        print("| Call | nginx CPU | spendstop CPU | Ratio | Added latency |\n|---|---|---|---|---|")
    for case in selected_cases:
        measure_case(case, options)
    other_measurements = {
        "streams": measure_streams,
        "cores": measure_core_scaling,
        "sync": measure_sync_latency,
        "start-up": measure_startup,
        "memory": measure_large_call_memory,
    }
    for name, measure in other_measurements.items():
        if options.matches_filters(name):
            measure(options)


if __name__ == "__main__":
    main()
