"""Checks of deploy/ that need no container engine."""

import re
import subprocess
import tomllib

import pytest
import yaml

from cluster import OK
from cluster.server import StoreServer
from harness import CHAT, WAIT_TIMEOUT_SECONDS, get_status_and_guard, wait_until
from harness.gateway import ROOT

pytest_plugins = ["cluster.fixtures"]

DEPLOY_DIRECTORY = ROOT / "deploy"
PASSWORD = "store-pass-41c8"
DOCKERFILE = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
SYSTEMD_UNIT = (DEPLOY_DIRECTORY / "systemd/spendstop.service").read_text()
COMPOSE_SERVICES = yaml.safe_load((DEPLOY_DIRECTORY / "compose/compose.yaml").read_text())["services"]
KUBERNETES_SPECS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest["spec"]
    for file in ("gateway.yaml", "store.yaml")
    for manifest in yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes" / file).read_text())
}
GATEWAY_POD, STORE_POD = (
    KUBERNETES_SPECS["StatefulSet", name]["template"]["spec"] for name in ("spendstop", "spendstop-store")
)
SETTINGS = {file.parent.name: file.read_text() for file in DEPLOY_DIRECTORY.glob("*/spendstop.toml")}
SETTINGS["image"] = re.search(r"printf '(.*?)'", DOCKERFILE)[1].replace(r"\n", "\n")


@pytest.mark.parametrize("name", sorted(SETTINGS))
def test_settings_are_valid_and_use_persistent_data_directory(gateway, name):
    assert tomllib.loads(SETTINGS[name])["data_dir"] == "/var/lib/spendstop"
    gateway.config_path.write_text(SETTINGS[name].replace("/var/lib/spendstop", str(gateway.data_dir)))
    assert "is valid" in gateway.run_cli("check", env={"OPENAI_API_KEY": "sk-unused"}).stdout


def test_settings_refer_to_deployed_store():
    compose_store_url, kubernetes_store_url = (
        tomllib.loads(SETTINGS[name])["store"] for name in ("compose", "kubernetes")
    )
    [port] = KUBERNETES_SPECS["Service", "spendstop-store"]["ports"]
    assert kubernetes_store_url == f"redis://spendstop-store:{port['port']}"
    assert re.fullmatch(r"redis://(.*):6379", compose_store_url)[1] in COMPOSE_SERVICES


@pytest.mark.parametrize(
    "command", [COMPOSE_SERVICES["store"]["command"], STORE_POD["containers"][0]["args"]], ids=["compose", "kubernetes"]
)
def test_gateway_accepts_store_with_deployed_flags(gateway, request, tmp_path, command):
    flags = [PASSWORD if argument.startswith("$") else argument for argument in command[1:]]
    server = StoreServer(tmp_path / "store", {"requirepass": PASSWORD}, flags)
    request.addfinalizer(server.close)
    gateway.start(store=server.start().url, env={"SPENDSTOP_STORE_PASSWORD": PASSWORD})
    assert get_status_and_guard(gateway.create_key().call(CHAT)) == OK


def test_compose_health_check_reflects_store_availability(gateway, server):
    port = gateway.start(store=server.url).url.rpartition(":")[2]
    command = [
        argument.replace("/4000", f"/{port}") for argument in COMPOSE_SERVICES["gateway-1"]["healthcheck"]["test"][1:]
    ]

    def is_healthy():
        return subprocess.run(command, env={"PATH": "/usr/bin:/bin"}, timeout=WAIT_TIMEOUT_SECONDS).returncode == 0

    assert is_healthy()
    server.kill()
    wait_until(lambda: not is_healthy())


def test_shutdown_grace_period_exceeds_max_call_duration_of_presets():
    agent_preset = tomllib.loads((ROOT / "crates/core/presets.toml").read_text())["agent"]
    max_call_minutes = sum(int(agent_preset[setting].removesuffix("m")) for setting in ("wait", "timeout"))
    assert int(COMPOSE_SERVICES["gateway-1"]["stop_grace_period"].removesuffix("m")) > max_call_minutes
    assert GATEWAY_POD["terminationGracePeriodSeconds"] / 60 > max_call_minutes
    assert int(re.search(r"TimeoutStopSec=(\d+)min", SYSTEMD_UNIT)[1]) > max_call_minutes


def test_dockerfile_uses_workspace_rust_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["rust-version"]
    assert f"FROM rust:{version}-" in DOCKERFILE
