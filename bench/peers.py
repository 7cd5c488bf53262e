"""Compares LiteLLM and Portkey's gateway with nginx and spendstop, all proxying one mock provider on loopback.

    cargo build --release && python3 bench/peers.py [--rounds N] [--seconds S] [FILTER...]

The first run installs them under target/peers, with pip and npm. Each is one process that only routes: it has no
database, budget, cache, guardrail or log of calls. LiteLLM checks its master key, and Portkey checks no key.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from load import (
    TARGET_DIRECTORY,
    Options,
    compare_cpu,
    create_scratch_directory,
    measure_added_latency,
    measure_sequential_latency,
    parse_options,
)
from servers import Server, find_unused_port, start_gateway, start_mock_provider, start_nginx, start_server
from workloads import LARGE_CASE, SMALL_CASE, STREAM_CASE

LITELLM_VERSION = "1.115.2"
PORTKEY_VERSION = "1.15.2"
LITELLM_DIRECTORY = TARGET_DIRECTORY / f"peers/litellm-{LITELLM_VERSION}"
PORTKEY_DIRECTORY = TARGET_DIRECTORY / f"peers/portkey-{PORTKEY_VERSION}"
# With a later server, Portkey fails these streams: https://github.com/Portkey-AI/gateway/issues/1389
PORTKEY_PINS = ["@hono/node-server@1.14.1", "@hono/node-ws@1.2.0"]
API_KEY = "sk-only-for-this-benchmark-on-loopback"
WARMUP_SECONDS = 1
# Unless LITELLM_LOCAL_<name> is set, LiteLLM downloads each of these at start-up.
LITELLM_LOCAL_RESOURCES = [
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
]
# Portkey has no setting for its address, and would be an open proxy on every interface.
BIND_LOOPBACK_SCRIPT = """
const { prototype } = require("node:net").Server;
const { listen } = prototype;
prototype.listen = function (port, ...args) {
  return listen.call(this, port, "127.0.0.1", args.find((argument) => typeof argument === "function"));
};
"""


def install_peers() -> None:
    if not (LITELLM_DIRECTORY / "bin/litellm").exists():
        subprocess.check_call([sys.executable, "-m", "venv", LITELLM_DIRECTORY])
        subprocess.check_call(
            [LITELLM_DIRECTORY / "bin/pip", "install", "--quiet", f"litellm[proxy]=={LITELLM_VERSION}"]
        )
    if not (PORTKEY_DIRECTORY / "package-lock.json").exists():
        flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefix", str(PORTKEY_DIRECTORY)]
        subprocess.check_call(["npm", "install", *flags, f"@portkey-ai/gateway@{PORTKEY_VERSION}", *PORTKEY_PINS])


@contextlib.contextmanager
def start_litellm(home: Path, provider_port: int) -> Iterator[Server]:
    port = find_unused_port()
    config = home / "litellm.yaml"
    route = {"model": "openai/gpt-5-mini", "api_base": f"http://127.0.0.1:{provider_port}/v1", "api_key": API_KEY}
    models = [{"model_name": "gpt-5-mini", "litellm_params": route}]
    config.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": API_KEY}}))
    env = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_LOCAL_RESOURCES}
    env |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "HF_HUB_OFFLINE": "1"}
    env["LITELLM_TELEMETRY_DISABLED"] = "true"
    command = [
        str(LITELLM_DIRECTORY / "bin/litellm"),
        "--config",
        str(config),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with start_server(command, port, home, env=env, health_path="/health/liveliness") as server:
        server.headers["authorization"] = f"Bearer {API_KEY}"
        yield server


@contextlib.contextmanager
def start_portkey(home: Path, provider_port: int) -> Iterator[Server]:
    port = find_unused_port()
    preload = home / "loopback.cjs"
    preload.write_text(BIND_LOOPBACK_SCRIPT)
    program = PORTKEY_DIRECTORY / "node_modules/@portkey-ai/gateway/build/start-server.js"
    command = [shutil.which("node") or "node", "--require", str(preload), str(program), "--headless", f"--port={port}"]
    with start_server(command, port, home, env={"NODE_ENV": "production"}, health_path="/") as server:
        server.headers |= {"authorization": f"Bearer {API_KEY}", "x-portkey-provider": "openai"}
        server.headers["x-portkey-custom-host"] = f"http://127.0.0.1:{provider_port}/v1"
        yield server


def compare_peers(peers: dict[str, Server], provider_port: int, options: Options) -> None:
    print("| Call | Gateway | CPU | Against nginx | Added latency |\n|---|---|---|---|---|")
    for case in [case for case in (SMALL_CASE, LARGE_CASE, STREAM_CASE) if options.matches_filters(case.name)]:
        with (
            create_scratch_directory() as directory,
            start_mock_provider(case, provider_port) as provider,
            start_nginx(directory, provider, case) as nginx,
            start_gateway(directory, provider, case) as gateway,
        ):
            servers = {"nginx": nginx, "spendstop": gateway, **peers}
            for server in peers.values():
                # The first call loads modules, and the following calls warm up Node's JIT compiler.
                measure_sequential_latency(server, case, seconds=0)
                measure_sequential_latency(server, case, WARMUP_SECONDS)
            added_latencies_us = [
                measure_added_latency(server, provider, case, options.seconds) for server in servers.values()
            ]
            for name, (cpu_us, ratio), added_latency_us in zip(
                servers, compare_cpu([*servers.values()], case, options), added_latencies_us, strict=True
            ):
                print(
                    f"| {case.name} | {name} | {cpu_us:,.0f} µs | {ratio:.1f}x | {added_latency_us:,.0f} µs |",
                    flush=True,
                )


def main() -> None:
    options = parse_options(__doc__)
    install_peers()
    # The peers are slow to start, so they keep running while each case's provider reuses one port.
    port = find_unused_port()
    with (
        create_scratch_directory() as litellm_home,
        create_scratch_directory() as portkey_home,
        start_litellm(litellm_home, port) as litellm,
        start_portkey(portkey_home, port) as portkey,
    ):
        compare_peers({f"LiteLLM {LITELLM_VERSION}": litellm, f"Portkey {PORTKEY_VERSION}": portkey}, port, options)


if __name__ == "__main__":
    main()
