"""Runs llama-server and reads its token metrics."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from harness import Usage, wait_until
from harness.gateway import ROOT

MODEL = "smollm2"
CONTEXT_TOKENS = 1024
SLOT_COUNT = 2
WEIGHTS_PATH = ROOT / "target/real-model/SmolLM2-135M-Instruct.gguf"
NOT_INSTALLED_MESSAGE = (
    "llama-server is not on PATH. `micromamba create -p DIR -c conda-forge llama.cpp` installs it in DIR/bin."
)


class LlamaServer:
    def __init__(self, url):
        self.url = url

    def is_ready(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def get_usage_since(self, baseline=None):
        """Returns the server's usage minus `baseline`. `input` counts evaluated tokens, and excludes cached ones."""
        baseline = baseline or Usage()
        metrics = httpx.get(f"{self.url}/metrics", trust_env=False).text
        totals = {name: int(total) for name, total in re.findall(r"^llamacpp:(\w+)_total (\d+)$", metrics, re.M)}
        return Usage(totals["prompt_tokens"] - baseline.input, totals["tokens_predicted"] - baseline.output)


@contextmanager
def run_llama_server(directory):
    executable = shutil.which("llama-server")
    assert executable, NOT_INSTALLED_MESSAGE
    if not WEIGHTS_PATH.exists():
        script = Path(__file__).with_name("convert.py")
        subprocess.run(
            [sys.executable, script, WEIGHTS_PATH], env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, check=True
        )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--alias {MODEL} --host 127.0.0.1 --port {port}"
    options += f" --ctx-size {CONTEXT_TOKENS * SLOT_COUNT} --parallel {SLOT_COUNT}"
    command = [executable, "--model", WEIGHTS_PATH, *options.split(), "--threads", "1", "--metrics", "--offline"]
    env = {"HOME": str(directory), "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    log = directory / "llama-server.log"
    with log.open("wb") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as process:
        try:
            server = LlamaServer(f"http://127.0.0.1:{port}")
            wait_until(lambda: process.poll() is not None or server.is_ready(), timeout_seconds=120)
            assert process.poll() is None, log.read_text()
            yield server
        finally:
            process.kill()
