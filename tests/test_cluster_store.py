"""A gateway connects to its store in each documented way, and rejects a store that could lose data."""

import re

import pytest
import trustme

from cluster import OK, STORE_REFUSAL, get_startup_error, is_ready
from cluster.server import KEY_PREFIX, SentinelGroup
from harness import CHAT, RESPONSES, get_status_and_guard, wait_until
from harness.gateway import ROOT

pytest_plugins = ["cluster.fixtures"]

PASSWORD = "st0re@pass/5e1d"
ENCODED_PASSWORD = "st0re%40pass%2F5e1d"
WRONG_PASSWORD = "wrong-pass-77ab"


@pytest.fixture(autouse=True)
def register_password_secrets(gateway):
    gateway.secrets |= {PASSWORD, ENCODED_PASSWORD, WRONG_PASSWORD}


def add_credentials(url, credentials):
    return url.replace("://", f"://{credentials}@")


def assert_store_records_call(gateway, provider):
    caller = gateway.create_key()
    assert get_status_and_guard(caller.call(RESPONSES, user="ann", headers={"x-spendstop-run": "one"})) == OK
    assert (gateway.get_spent(), len(gateway.list_calls())) == (provider.billed_nanos, 1)
    output = gateway.call_admin_api("GET", "/admin/status").text + gateway.run_cli("check").stdout
    assert not [secret for secret in gateway.secrets if secret in output]
    return caller


@pytest.mark.parametrize("password_source", ["url", "environment"])
def test_password_is_read_from_url_or_environment(new_server, gateway, provider, password_source):
    server = new_server({"requirepass": PASSWORD})
    if password_source == "url":
        gateway.start(store=add_credentials(server.url, f":{ENCODED_PASSWORD}"))
    else:
        gateway.start(store=server.url, env={"SPENDSTOP_STORE_PASSWORD": PASSWORD})
    caller = assert_store_records_call(gateway, provider)

    server.kill()
    refusal = caller.call(CHAT)
    assert get_status_and_guard(refusal) == STORE_REFUSAL
    assert "5e1d" not in refusal.text + gateway.call_admin_api("GET", "/admin/status").text


def test_documented_acl_user_has_all_required_permissions(new_server, gateway, provider):
    server = new_server({"requirepass": "the-administrators-own"})
    rules = re.search(r"ACL SETUSER (.*?)\n```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)[1]
    server.client.execute_command("ACL", "SETUSER", *rules.replace("PASSWORD", PASSWORD).split())
    gateway.start(store=add_credentials(server.url, "spendstop") + "/2", env={"SPENDSTOP_STORE_PASSWORD": PASSWORD})
    assert_store_records_call(gateway, provider)
    gateway.stop()
    gateway.run_cli("migrate", "--to", "sqlite")
    gateway.run_cli("migrate", "--from", "sqlite")
    assert gateway.start().get_spent() == provider.billed_nanos
    assert server.client.acl_log() == []


@pytest.mark.parametrize("credentials", [f":{WRONG_PASSWORD}", f"nobody:{WRONG_PASSWORD}", None])
def test_startup_error_reports_wrong_or_missing_password(new_server, gateway, credentials):
    server = new_server({"requirepass": PASSWORD})
    gateway.configure(store=add_credentials(server.url, credentials) if credentials else server.url)
    assert "password" in get_startup_error(gateway)


@pytest.mark.parametrize(
    "line",
    [
        f'store = "redis://:{WRONG_PASSWORD}@127.0.0.1:port"',
        f'store = "http://:{WRONG_PASSWORD}@127.0.0.1"',
        f'store = "redis://:{WRONG_PASSWORD}@127.0.0.1',
        f'stor = "redis://:{WRONG_PASSWORD}@127.0.0.1"',
        f'store = "redis://:{WRONG_PASSWORD}@127.0.0.1"\ntimezone = "Mars"',
    ],
    ids=["port", "scheme", "unclosed", "misspelt", "next-line"],
)
def test_settings_error_does_not_quote_password(gateway, line):
    gateway.config_path.write_text(line + "\n")
    result = gateway.run_cli("check", check=False)
    assert result.returncode != 0
    assert WRONG_PASSWORD not in result.stdout + result.stderr


@pytest.mark.parametrize("sentinel_password", [None, PASSWORD], ids=["open", "same-password"])
def test_sentinel_may_use_primary_password_or_none(new_server, gateway, provider, sentinel_password):
    sentinel_group = SentinelGroup(new_server, PASSWORD, sentinel_password)
    assert_store_records_call(
        gateway.start(store=add_credentials(sentinel_group.url, f":{ENCODED_PASSWORD}")), provider
    )


def test_tls_requires_trusted_certificate(new_server, gateway, provider, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        server_pem_path := tmp_path / "store.pem"
    )
    authority.cert_pem.write_to_path(trusted_ca_path := tmp_path / "trusted.pem")
    trustme.CA().cert_pem.write_to_path(untrusted_ca_path := tmp_path / "other.pem")
    server = new_server(
        {
            "tls-cert-file": server_pem_path,
            "tls-key-file": server_pem_path,
            "tls-auth-clients": "no",
            "requirepass": PASSWORD,
        }
    )
    gateway.configure(store=f"rediss://:{ENCODED_PASSWORD}@{server.address}").env["SSL_CERT_FILE"] = str(
        untrusted_ca_path
    )
    assert "certificate" in get_startup_error(gateway)
    assert_store_records_call(gateway.start(env={"SSL_CERT_FILE": str(trusted_ca_path)}), provider)


@pytest.mark.parametrize(
    ("settings", "expected_advice"),
    [
        ({"appendonly": "no", "appendfsync": "everysec"}, "`appendonly yes` and `appendfsync always`"),
        ({"no-appendfsync-on-rewrite": "yes"}, "`no-appendfsync-on-rewrite no`"),
        ({"maxmemory": "100mb", "maxmemory-policy": "volatile-lru"}, "`maxmemory-policy noeviction`"),
        ({"rename-command": 'CONFIG ""'}, "?durable=trust"),
    ],
    ids=["sync", "rewrite", "eviction", "hidden"],
)
def test_non_durable_store_is_rejected_with_required_settings(new_server, gateway, settings, expected_advice):
    server = new_server(settings)
    assert expected_advice in get_startup_error(gateway.configure(store=server.url))
    assert server.list_keys() == []


def test_durable_trust_option_accepts_store_without_config_command(new_server, gateway, provider):
    server = new_server({"rename-command": 'CONFIG ""'})
    assert_store_records_call(gateway.start(store=server.url + "?durable=trust"), provider)


def test_calls_are_refused_while_store_fsync_is_disabled(server, gateway):
    caller = gateway.start(store=server.url).create_key()
    server.client.config_set("appendfsync", "everysec")
    gateway.wait_for_log("`appendfsync always`")
    assert get_status_and_guard(caller.call(CHAT)) == STORE_REFUSAL
    server.client.config_set("appendfsync", "always")
    wait_until(lambda: get_status_and_guard(caller.call(CHAT)) == OK)


def test_full_store_refuses_calls_without_data_loss(server, gateway, provider):
    caller = assert_store_records_call(gateway.start(store=server.url), provider)
    server.client.config_set("maxmemory", 1)
    assert get_status_and_guard(caller.call(CHAT)) == STORE_REFUSAL
    server.client.config_set("maxmemory", 0)
    wait_until(lambda: get_status_and_guard(caller.call(CHAT)) == OK)
    assert (gateway.get_spent(), gateway.get_held()) == (provider.billed_nanos, 0)


def test_hold_requires_replica_acknowledgement(server, new_server, new_gateway, gateway, provider):
    replica = new_server({"replicaof": f"127.0.0.1 {server.port}"})
    server.wait_for_replicas(1)
    caller = assert_store_records_call(gateway.start(store=server.url), provider)
    assert "must point to the primary" in get_startup_error(new_gateway().configure(store=replica.url))

    replica.kill()
    assert (get_status_and_guard(caller.call(CHAT)), len(provider.requests)) == (STORE_REFUSAL, 1)
    gateway.wait_for_log("no replica of the store")
    replica.start()
    wait_until(lambda: is_ready(gateway))
    assert get_status_and_guard(caller.call(CHAT)) == OK
    assert (gateway.get_spent(), gateway.get_held()) == (provider.billed_nanos, 0)


def test_different_store_is_rejected_until_checkpoint_file_is_deleted(new_server, new_gateway, gateway, provider):
    first_server = new_server()
    second_server = new_server()
    gateway.start(store=first_server.url).stop()
    new_gateway().start(store=second_server.url).stop()
    assert "has a different store ID than before" in get_startup_error(gateway.configure(store=second_server.url))
    (gateway.data_dir / "store-seen").unlink()
    assert_store_records_call(gateway.start(), provider)


def test_new_gateway_rejects_store_that_other_nodes_reject(server, gateway, new_gateway):
    gateway.start(store=server.url).create_key()
    server.client.flushall()
    wait_until(lambda: not is_ready(gateway))
    assert "budgets could be spent again" in get_startup_error(new_gateway().configure(store=server.url))


def test_databases_on_one_server_have_separate_ledgers(server, new_gateway):
    first_gateway, second_gateway = (
        new_gateway().start(store=f"{server.url}/{database_index}") for database_index in (1, 2)
    )
    assert get_status_and_guard(first_gateway.create_key().call(CHAT)) == OK
    assert (second_gateway.create_key().name, second_gateway.get_spent(), server.list_keys()) == ("app", 0, [])


def test_startup_rejects_store_with_newer_format(server, gateway):
    gateway.start(store=server.url).stop()
    server.client.hset(KEY_PREFIX + "meta", "format", 99)
    assert "newer" in get_startup_error(gateway)
