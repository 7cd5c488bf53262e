"""Shared budgets stay hidden from end users, secrets stay out of the audit log, and deployments stay separate."""

import pytest

from detection import configure_ten_cent_calls, send_calls
from harness import CHAT, PROVIDER_KEY, get_status_and_guard
from harness.settings import ADMIN_TOKEN
from identity_provider import IdentityProvider, sign_token
from scopes import build_scope_settings

SHARED_LIMITS = {"spend": {"day": 0.137}, "requests": {"minute": 7}}


@pytest.fixture
def issuer(gateway):
    with IdentityProvider() as issuer:
        gateway.configure(identity={"corp": issuer.settings | {"claims": {"tenant": "org"}}})
        yield issuer


def create_delegated_caller(gateway, credential_kind, backend):
    if credential_kind == "jwt":
        return gateway.create_caller(sign_token(org="acme"))
    route, body = {"minted": ("/spendstop/keys", {"user": "ada"}), "run": ("/spendstop/runs", {})}[credential_kind]
    return gateway.create_caller(backend.post(CHAT, body, route=route).raise_for_status().json()["key"])


@pytest.mark.parametrize("credential_kind", ["jwt", "minted", "run"])
@pytest.mark.parametrize("scope", ["tenant", "upstream", "deployment"])
def test_delegated_caller_sees_no_shared_amounts(gateway, provider, issuer, scope, credential_kind):
    configure_ten_cent_calls(gateway, provider).start(**build_scope_settings(scope, SHARED_LIMITS))
    backend = gateway.create_key(tenant="acme")
    caller = create_delegated_caller(gateway, credential_kind, backend)

    responses = [caller.call(CHAT, f"question {index}") for index in range(2)]

    assert [get_status_and_guard(response) for response in responses] == [(200, None), (402, "spend")]
    for response in responses:
        assert float(response.headers["x-spendstop-remaining-usd"]) > 0.137
        assert response.headers.get("x-ratelimit-limit-requests") != "7"
    assert f"`spend.day` limit of the {scope}" in responses[1].text
    assert "$" not in responses[1].text
    assert scope not in {quota["scope"] for quota in caller.get("/spendstop/me").json()["quotas"]}
    backend_refusal = backend.call(CHAT)
    assert "$0.137 a day" in backend_refusal.text
    assert backend_refusal.headers["x-spendstop-remaining-usd"] == "0.037"


def test_jwt_sees_its_own_budget(gateway, provider, issuer):
    configure_ten_cent_calls(gateway, provider).start({"spend": {"day": 0.137}})
    caller = gateway.create_caller(sign_token(org="acme"))
    send_calls(caller, 1)
    refusal = caller.call(CHAT)
    assert "$0.137 a day" in refusal.text
    assert refusal.headers["x-spendstop-remaining-usd"] == "0.037"


def test_audit_log_has_no_secret(gateway):
    secret = gateway.start().create_key().key
    for pasted_secret in [secret, secret.removeprefix("ssk-"), sign_token(), ADMIN_TOKEN, PROVIDER_KEY]:
        gateway.run_cli("freeze", "--key", "app", "--reason", f"leaked: {pasted_secret}, see ticket 12")
        [entry, *_] = gateway.call_admin_api("GET", "/admin/audit").json()["audit"]
        assert pasted_secret[-20:] not in entry["reason"]
        assert entry["reason"].startswith("leaked: ")
        assert entry["reason"].endswith("*, see ticket 12")

    for new_key in [{"name": secret}, {"name": "other", "tenant": secret}]:
        response = gateway.call_admin_api("POST", "/admin/keys", json=new_key)
        assert (response.status_code, secret in response.text) == (400, False)


def test_new_key_does_not_inherit_overrides_of_revoked_key(gateway, provider):
    configure_ten_cent_calls(gateway, provider).start({"spend": {"day": 1}})
    send_calls(gateway.create_key(limits={"spend": {"day": 50}, "concurrency": 99}), 1)
    gateway.run_cli("grant", "100", "--key", "app")
    gateway.run_cli("keys", "revoke", "app")

    new_caller = gateway.create_key(limits={"requests": {"day": 9}})

    control = gateway.call_admin_api("GET", "/admin/keys/app/control").json()
    assert (control["limits"], control["grants"]) == ({"requests": {"day": 9}}, [])
    assert new_caller.call(CHAT).headers["x-spendstop-remaining-usd"] == "0.80"
    assert "remove limits and grants" in gateway.run_cli("audit").stdout


@pytest.fixture
def staging_path(gateway):
    """A second settings file without `data_dir`. The gateway's own file has none either, and has created a key."""
    gateway.configure(data_dir=None).run_cli("keys", "create", "production")
    path = gateway.directory / "staging" / "spendstop.toml"
    path.parent.mkdir()
    path.write_text(gateway.config_path.read_text())
    return path


@pytest.mark.parametrize("command", [["serve"], ["keys", "create", "test"], ["restore", "backup.sqlite"]], ids=str)
def test_second_settings_file_cannot_use_default_data_dir(gateway, staging_path, command):
    result = gateway.run_cli("--config", staging_path, *command, check=False)
    assert result.returncode == 1
    assert f"the keys and budgets of {gateway.config_path}" in result.stderr


def test_second_settings_file_cannot_reach_running_gateway(gateway, staging_path):
    gateway.start()
    assert gateway.run_cli("--config", staging_path, "freeze", "--all", check=False).returncode == 1
    staging_path.write_text("invalid")
    assert gateway.run_cli("--config", staging_path, "freeze", "--all", check=False).returncode == 1
    assert "production" in gateway.run_cli("--config", "./staging/../spendstop.toml", "keys", "list").stdout


@pytest.mark.parametrize("is_shared", [False, True])
def test_explicit_data_dir_separates_or_shares_keys(gateway, staging_path, is_shared):
    [owner_file] = gateway.directory.rglob("settings-file")
    data_dir = owner_file.parent if is_shared else "data"
    staging_path.write_text(f'data_dir = "{data_dir}"\n{staging_path.read_text()}')
    assert ("production" in gateway.run_cli("--config", staging_path, "keys", "list").stdout) == is_shared


def test_moved_settings_file_keeps_its_keys(gateway, staging_path):
    [owner_file] = gateway.directory.rglob("settings-file")
    assert f"delete {owner_file}" in gateway.run_cli("--config", staging_path, "keys", "list", check=False).stderr
    owner_file.unlink()
    assert "production" in gateway.run_cli("--config", staging_path, "keys", "list").stdout

    gateway.config_path.unlink()
    assert "production" in gateway.run_cli("keys", "list").stdout
    assert f"--config {staging_path}" in gateway.run_cli("serve", check=False).stderr
