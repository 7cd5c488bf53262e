"""`spendstop migrate` moves all data between SQLite and a shared store, and never leaves both usable."""

import re

import pytest

from cluster import OK, get_startup_error
from harness import CHAT, RESPONSES, get_status_and_guard, wait_until

pytest_plugins = ["cluster.fixtures"]

PASSWORD = "store-pass-90c3"
REPORT_PATHS = [
    *(f"usage?by={group_by}" for group_by in ("key", "tenant", "user", "run", "model", "upstream")),
    *("keys", "calls", "guards", "audit", "runs"),
]


def fetch_reports(gateway):
    return {
        report: gateway.call_admin_api("GET", f"/admin/{report}").raise_for_status().json() for report in REPORT_PATHS
    }


def get_migration_error(gateway, *arguments):
    result = gateway.run_cli("migrate", *arguments, check=False)
    assert result.returncode != 0
    return result.stderr


def apply_printed_settings(gateway, output):
    """Changes the `store` setting as the `output` of `migrate` instructs."""
    if "remove `store` from" in output:
        return gateway.configure(store=None)
    return gateway.configure(store=re.search(r'set store = "(.*?)"', output)[1])


def test_keys_ledger_limits_runs_and_owners_survive_round_trip_migration(gateway, server, provider):
    provider.set_script(output=200)
    policies = {"low-budget": {"spend": {"total": 0.005}}, "low-rate": {"requests": {"hour": 1}}}
    gateway.start(policies={**policies, "public": {"user": {"spend": {"total": 0.005}}}})
    app_caller = gateway.create_key(tenant="acme", policy="public")
    revoked_caller = gateway.create_key("revoked")
    frozen_caller = gateway.create_key("frozen")
    low_budget_caller, low_rate_caller = (gateway.create_key(name, policy=name) for name in policies)
    run_caller = gateway.create_caller(app_caller.post(CHAT, {"steps": 1}, route="/spendstop/runs").json()["key"])
    response_id = app_caller.call(RESPONSES, max_output_tokens=200, user="ann").json()["id"]
    for caller in low_budget_caller, low_rate_caller, revoked_caller, run_caller:
        assert get_status_and_guard(caller.call(CHAT, max_tokens=200)) == OK
    gateway.call_admin_api("DELETE", "/admin/keys/revoked").raise_for_status()
    gateway.call_admin_api("POST", "/admin/keys/frozen/freeze", json={}).raise_for_status()

    for round_index, target in enumerate([server.url, "sqlite", server.url]):
        original_reports = fetch_reports(gateway)
        gateway.stop()
        output = gateway.run_cli("migrate", "--to", target).stdout
        assert f"Moved 5 keys, the ledger and {len(original_reports['calls']['calls'])} logged calls" in output
        assert fetch_reports(apply_printed_settings(gateway, output).start()) == original_reports

        refusals = [
            caller.call(CHAT, max_tokens=200)
            for caller in (low_budget_caller, low_rate_caller, revoked_caller, frozen_caller)
        ]
        refusals += [
            run_caller.call(CHAT, user="cy", max_tokens=200),
            app_caller.call(CHAT, user="ann", max_tokens=200),
        ]
        assert [get_status_and_guard(refusal)[1] for refusal in refusals] == [
            "spend",
            "requests",
            "auth",
            "frozen",
            "run_steps",
            "spend",
        ]
        follow_up_fields = {"previous_response_id": response_id, "max_output_tokens": 16, "user": f"user-{round_index}"}
        assert get_status_and_guard(app_caller.call(RESPONSES, **follow_up_fields)) == OK
        assert gateway.get_spent() == provider.billed_nanos
        ids = [call["id"] for call in gateway.list_calls()]
        assert ids == sorted(set(ids))


@pytest.mark.parametrize("is_shared", [False, True], ids=["from-sqlite", "to-sqlite"])
def test_holds_of_killed_gateway_are_migrated_as_charges(gateway, server, provider, run_in_background, is_shared):
    caller = gateway.start(store=server.url if is_shared else None).create_key()
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    run_in_background(caller.call, CHAT)
    gate.wait_for()
    hold = gateway.get_held()
    gateway.kill()
    # A killed gateway counts as running until its heartbeat expires.
    target = "sqlite" if is_shared else server.url
    output = wait_until(lambda: gateway.run_cli("migrate", "--to", target, check=False).stdout)
    apply_printed_settings(gateway, output).start()
    assert (gateway.get_spent(), gateway.get_held()) == (hold, 0)


def test_migrates_between_shared_stores(gateway, new_server):
    assert get_status_and_guard(gateway.start(store=new_server().url).create_key().call(CHAT)) == OK
    original_reports = fetch_reports(gateway)
    gateway.stop()
    apply_printed_settings(gateway, gateway.run_cli("migrate", "--to", new_server().url).stdout)
    assert fetch_reports(gateway.start()) == original_reports


def test_source_store_is_unusable_after_migration(gateway, new_gateway, server):
    gateway.start().create_key()
    gateway.stop()
    gateway.run_cli("migrate", "--to", server.url)
    assert f"the data was migrated from SQLite to {server.url}" in get_startup_error(gateway)

    gateway.configure(store=server.url).run_cli("migrate", "--to", "sqlite")
    for node in gateway, new_gateway().configure(store=server.url):
        assert f"the data was migrated from {server.url} to SQLite" in get_startup_error(node)


def test_setting_store_without_migrating_does_not_reset_budget(gateway, server):
    assert get_status_and_guard(gateway.start().create_key().call(CHAT)) == OK
    gateway.stop()
    assert "spendstop migrate" in get_startup_error(gateway.configure(store=server.url))
    assert "Moved 1 key, the ledger and 1 logged call to" in gateway.run_cli("migrate", "--from", "sqlite").stdout
    assert gateway.start().get_spent() > 0


def test_migration_fails_while_gateway_runs_on_either_store(gateway, new_gateway, server):
    caller = gateway.start().create_key()
    assert "gateway" in get_migration_error(gateway, "--to", server.url)
    gateway.stop()
    other_gateway = new_gateway().start(store=server.url)
    assert "stop every gateway first" in get_migration_error(gateway, "--to", server.url)
    assert "stop every gateway first" in get_migration_error(other_gateway, "--to", "sqlite")
    gateway.start()
    assert [get_status_and_guard(client.call(CHAT)) for client in (caller, other_gateway.create_key())] == [OK, OK]


def test_migration_never_overwrites_existing_ledger(gateway, new_gateway, server, provider):
    nodes = gateway.start(), new_gateway().start(store=server.url)
    for node in nodes:
        assert (get_status_and_guard(node.create_key().call(CHAT)), node.stop()) == (OK, 0)
    assert "would be lost" in get_migration_error(gateway, "--to", server.url)
    assert [node.start().get_spent() for node in nodes] == [request.cost_nanos for request in provider.requests]


def test_interrupted_migration_completes_when_rerun(gateway, server, provider):
    caller = gateway.start().create_key()
    assert get_status_and_guard(caller.call(CHAT)) == OK
    original_reports = fetch_reports(gateway)
    gateway.stop()
    # The target is erased after both stores are marked, and that is the only step that uses SCAN.
    server.client.execute_command("ACL", "SETUSER", "default", "-scan")
    get_migration_error(gateway, "--to", server.url)
    server.client.execute_command("ACL", "SETUSER", "default", "+scan")
    assert "the data was migrated" in get_startup_error(gateway)
    assert "run `spendstop migrate` again" in get_startup_error(gateway.configure(store=server.url))

    gateway.run_cli("migrate", "--from", "sqlite")
    assert fetch_reports(gateway.start()) == original_reports


@pytest.mark.parametrize("credentials", [f"ledger:{PASSWORD}", "ledger"])
def test_printed_store_url_keeps_user_and_options_but_not_password(gateway, new_server, credentials):
    server = new_server({"user": f"ledger on >{PASSWORD} ~* +@all -config"})
    gateway.start().create_key()
    gateway.stop()
    env = {"SPENDSTOP_STORE_PASSWORD": PASSWORD if credentials == "ledger" else None}
    output = gateway.run_cli("migrate", "--to", f"redis://{credentials}@{server.address}?durable=trust", env=env).stdout
    assert PASSWORD not in output
    assert re.search(rf"redis://ledger\b.*@{server.address}\?durable=trust", output), output
