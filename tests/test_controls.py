"""Freezes, grants and corrections: each takes effect immediately, persists, and writes an audit record."""

import json

import pytest

from harness import CHAT, get_status_and_guard, read_events, to_nanos, wait_until
from harness.model_output import OUTPUT_WORD
from operations import HIGH_LIMITS, OK, get_error_message, reload_settings

pytest_plugins = ["detection.fixtures"]

FROZEN_REFUSAL = (403, "frozen")
SPEND_REFUSAL = (402, "spend")
# The one call of `exhaust_budget` leaves too little of this budget for another.
SMALL_BUDGET = {"spend": {"total": 0.018}}


def exhaust_budget(caller, provider):
    provider.enqueue_script(output=1024)
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(2)] == [OK, SPEND_REFUSAL]


def list_audit_records(gateway):
    """Returns the audit log, oldest first."""
    return json.loads(gateway.run_cli("audit", "--json").stdout)[::-1]


def get_remaining_budget(caller):
    return to_nanos(caller.call(CHAT).headers["x-spendstop-remaining-usd"])


@pytest.mark.parametrize(
    ("scope_flags", "frozen_names"),
    [("--key a", "a"), ("--tenant acme", "ab"), ("--all", "abc")],
    ids=["key", "tenant", "all"],
)
def test_freeze_blocks_its_scope_across_reload_and_crash(gateway, provider, scope_flags, frozen_names):
    callers = [
        gateway.start().create_key("a", tenant="acme"),
        gateway.create_key("b", tenant="acme"),
        gateway.create_key("c"),
    ]

    def get_frozen_names():
        return "".join(caller.name for caller in callers if get_status_and_guard(caller.call(CHAT)) == FROZEN_REFUSAL)

    gateway.run_cli("freeze", *scope_flags.split())
    assert get_frozen_names() == frozen_names
    key_rows = [line.split()[:2] for line in gateway.run_cli("keys", "list").stdout.splitlines()]
    assert "".join(name for name, status in key_rows if status == "frozen") == frozen_names
    reload_settings(gateway)
    gateway.kill()
    gateway.start()
    assert get_frozen_names() == frozen_names
    assert len(provider.requests) == 2 * (3 - len(frozen_names))
    gateway.run_cli("unfreeze", *scope_flags.split())
    assert get_frozen_names() == ""


def test_freeze_is_not_retryable_hides_reason_and_lets_stream_finish(gateway, provider):
    provider.enqueue_script(gate=(gate := provider.create_gate()), gate_after=2)
    caller = gateway.start().create_key()
    open_stream = caller.open_stream(CHAT)
    gateway.run_cli("freeze", "--all", "--reason", "suspected fraud")
    response = caller.call(CHAT)
    assert (
        get_status_and_guard(response),
        response.headers["x-should-retry"],
        "fraud" in get_error_message(response),
    ) == (FROZEN_REFUSAL, "false", False)
    gate.open()
    assert CHAT.extract_streamed_text(read_events(open_stream)) == OUTPUT_WORD * 5


def test_frozen_key_stays_frozen_after_rotation_and_deployment_unfreeze(gateway):
    gateway.start().create_key()
    gateway.run_cli("freeze", "--key", "app")
    gateway.run_cli("unfreeze", "--all")
    assert (
        get_status_and_guard(gateway.create_caller(gateway.run_cli("keys", "rotate", "app").stdout.strip()).call(CHAT))
        == FROZEN_REFUSAL
    )


def test_unfreezing_key_reports_remaining_deployment_freeze(gateway):
    gateway.start().create_key()
    gateway.run_cli("freeze", "--all")
    assert "deployment" in gateway.run_cli("unfreeze", "--key", "app").stdout


def test_freeze_works_with_invalid_settings_file(gateway):
    caller = gateway.start().create_key()
    gateway.configure({"spend": {"dya": 1}}).run_cli("freeze", "--all")
    assert get_status_and_guard(caller.call(CHAT)) == FROZEN_REFUSAL


def test_ineffective_command_fails_without_audit_record(gateway):
    gateway.start().create_key(tenant="acme")
    original_records = list_audit_records(gateway)
    for command in [
        "freeze",
        "freeze --key ap",
        "freeze --tenant acne",
        "freeze --tenant ACME",
        "freeze --key app --all",
        "grant 5 --tenant acme",
        "grant 5 --all",
        "grant 5 --key app --expires 2020-01-01",
        "grant --key app -- -5",
        "correct 999 0",
    ]:
        assert gateway.run_cli(*command.split(), check=False).returncode != 0, command
    assert list_audit_records(gateway) == original_records


@pytest.mark.parametrize("scope_flags", ["--key app", "--tenant acme", "--all"])
def test_grant_raises_budget_and_survives_crash(gateway, provider, scope_flags):
    tables = {
        "--key": {"policy": SMALL_BUDGET},
        "--tenant": {"tenants": {"acme": SMALL_BUDGET}},
        "--all": {"limits": SMALL_BUDGET},
    }
    caller = gateway.start(**tables[scope_flags.split()[0]]).create_key(tenant="acme")
    exhaust_budget(caller, provider)
    for _ in range(2):
        gateway.run_cli("grant", "0.5", *scope_flags.split())
    gateway.kill()
    gateway.start()
    assert get_remaining_budget(caller) == to_nanos("1.018") - provider.billed_nanos


def test_key_grant_does_not_raise_tenant_or_other_key_budget(gateway, provider):
    tenant_caller = gateway.start(SMALL_BUDGET, tenants={"acme": SMALL_BUDGET}).create_key(tenant="acme")
    other_caller = gateway.create_key("other")
    for caller in (tenant_caller, other_caller):
        exhaust_budget(caller, provider)
    gateway.run_cli("grant", "5", "--key", "app")
    assert [get_status_and_guard(caller.call(CHAT)) for caller in (tenant_caller, other_caller)] == [SPEND_REFUSAL] * 2


def test_grant_expires_and_its_spend_remains_recorded(gateway, provider, clock):
    caller = gateway.start(HIGH_LIMITS | SMALL_BUDGET).create_key()
    exhaust_budget(caller, provider)
    gateway.call_admin_api(
        "POST", "/admin/keys/app/grants", json={"amount_usd": "1", "expires": "2s"}
    ).raise_for_status()
    assert get_status_and_guard(caller.call(CHAT)) == OK
    clock.advance(seconds=2)
    assert get_status_and_guard(caller.call(CHAT)) == SPEND_REFUSAL
    assert gateway.get_spent() == provider.billed_nanos


def test_correction_updates_every_budget_and_report_and_survives_crash(gateway, provider):
    larger_budget = {"spend": {"total": 0.02}}
    caller = gateway.start(
        SMALL_BUDGET | {"user": larger_budget}, tenants={"acme": larger_budget}, limits=larger_budget
    ).create_key(tenant="acme")
    provider.enqueue_script(disconnect_after=0)
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(2)] == [(502, "upstream"), SPEND_REFUSAL]
    lost_call = gateway.list_calls()[0]
    for cost_usd in ("0.01", "0.001", "0.001"):
        gateway.run_cli("correct", lost_call["id"], cost_usd)
    for _ in range(2):
        remaining_nanos = get_remaining_budget(caller)
        spent_nanos = to_nanos("0.001") + sum(request.cost_nanos for request in provider.requests[1:])
        assert remaining_nanos == to_nanos("0.018") - spent_nanos
        assert [gateway.get_spent(), gateway.get_spent(key="app"), gateway.get_spent(tenant="acme")] == [
            spent_nanos
        ] * 3
        assert (to_nanos(gateway.list_calls()[0]["cost_usd"]), to_nanos(gateway.get_usage()["bounded_usd"])) == (
            to_nanos("0.001"),
            0,
        )
        gateway.kill()
        gateway.start()


def test_upward_correction_can_exhaust_budget(gateway):
    caller = gateway.start().create_key()
    caller.call(CHAT)
    gateway.run_cli("correct", gateway.list_calls()[0]["id"], "7")
    assert (get_status_and_guard(caller.call(CHAT)), gateway.get_spent()) == (SPEND_REFUSAL, to_nanos(7))


def test_concurrent_corrections_are_idempotent(gateway, run_in_background):
    gateway.start().create_key().call(CHAT)
    path = f"/admin/calls/{gateway.list_calls()[0]['id']}/correction"
    for future in [run_in_background(gateway.call_admin_api, "POST", path, json={"cost_usd": "1"}) for _ in range(10)]:
        future.result().raise_for_status()
    assert gateway.get_spent() == gateway.restart().get_spent() == to_nanos(1)


def test_in_flight_or_refused_call_cannot_be_corrected(gateway, provider):
    provider.enqueue_script(gate=provider.create_gate(), gate_after=2)
    caller = gateway.start({"concurrency": 1}).create_key()
    open_stream = caller.open_stream(CHAT)
    caller.call(CHAT)
    for call in wait_until(lambda: len(calls := gateway.list_calls()) == 2 and calls):
        assert "has completed" in gateway.run_cli("correct", call["id"], "1", check=False).stderr
    assert (gateway.get_spent(), gateway.get_held()) == (0, to_nanos(open_stream.headers["x-spendstop-held-usd"]))


def test_every_change_is_audited_with_reason_and_no_secret(gateway):
    gateway.start().create_key().call(CHAT)
    gateway.run_cli("freeze", "--key", "app", "--reason", "leaked")
    gateway.run_cli("grant", "2.50", "--key", "app", "--reason", "launch")
    gateway.run_cli("correct", gateway.list_calls()[0]["id"], "0.25", "--reason", "invoice 7")
    gateway.create_caller(gateway.run_cli("keys", "rotate", "app").stdout.strip())
    gateway.kill()
    gateway.run_cli("unfreeze", "--key", "app")
    gateway.run_cli("keys", "revoke", "app")

    records = list_audit_records(gateway)
    assert [(record["action"].split()[0], record["by"], record["reason"]) for record in records] == [
        ("create", "admin API", None),
        ("freeze", "admin API", "leaked"),
        ("grant", "admin API", "launch"),
        ("correct", "admin API", "invoice 7"),
        ("rotate", "admin API", None),
        ("unfreeze", "command line", None),
        ("revoke", "command line", None),
    ]
    assert all("app" in record["subject"] for record in records)
    assert "$2.5" in records[2]["detail"] and "to $0.25" in records[3]["detail"]
    assert not any(secret in json.dumps(records) for secret in gateway.secrets)


def test_reason_cannot_inject_line_into_audit_table(gateway):
    gateway.start().run_cli("freeze", "--all", "--reason", "x\n2027-01-01  admin API  unfreeze\x1b[2K")
    output = gateway.run_cli("audit").stdout
    assert (len(output.splitlines()), "\x1b" in output) == (2, False)
