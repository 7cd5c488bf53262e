"""The reported state of a budget matches what it enforces: exhaustion, alerts, overrides and ceilings."""

import json

import pytest

from detection import configure_ten_cent_calls, list_alerts, send_calls, wait_for_alerts
from harness import CHAT, get_status_and_guard, wait_until

pytest_plugins = ["cluster.fixtures", "detection.fixtures"]

SPEND_REFUSAL = (402, "spend")


@pytest.fixture(params=["sqlite", "valkey"])
def gateway(gateway, provider, request):
    store = request.getfixturevalue("server").url if request.param == "valkey" else None
    return configure_ten_cent_calls(gateway, provider).configure(store=store)


def is_exhausted(gateway):
    [budget] = gateway.call_admin_api("GET", "/admin/budgets").json()["budgets"]
    return budget["exhausted"]


def list_open_alerts(gateway):
    return [alert["message"] for alert in list_alerts(gateway, open=True)]


def correct_call(gateway, call_index, cost_usd):
    gateway.run_cli("correct", gateway.list_calls()[call_index]["id"], cost_usd)


@pytest.fixture
def refused_caller(gateway):
    """A caller whose budget has refused a call with 62.5% spent."""
    caller = gateway.start({"spend": {"total": 0.16}}).create_key()
    send_calls(caller, 1)
    assert not is_exhausted(gateway)
    assert get_status_and_guard(caller.call(CHAT)) == SPEND_REFUSAL
    wait_for_alerts(gateway)
    return caller


def test_refusing_budget_is_exhausted_until_it_admits_a_call(gateway, provider, refused_caller):
    assert list_open_alerts(gateway) == [
        "The budget of $0.16 in total is refusing calls: $0.06 is left, and a call required $0.10."
    ]
    assert is_exhausted(gateway.restart())
    assert "exhausted" in gateway.run_cli("budgets").stdout
    assert "exhausted" in gateway.run_cli("keys", "list").stdout

    provider.set_script(output=10)
    send_calls(refused_caller, 1, max_tokens=10)
    assert not is_exhausted(gateway)
    wait_until(lambda: not list_open_alerts(gateway))

    # Alternating refusals and admissions change the state, but do not repeat the alert.
    assert get_status_and_guard(refused_caller.call(CHAT)) == SPEND_REFUSAL
    wait_until(lambda: is_exhausted(gateway))
    assert len(list_alerts(gateway)) == 1


def test_grant_ends_exhaustion(gateway, refused_caller):
    gateway.run_cli("grant", "1", "--key", "app")
    assert (is_exhausted(gateway), list_open_alerts(gateway)) == (False, [])


def test_correction_ends_exhaustion_only_if_refused_call_fits(gateway, refused_caller):
    correct_call(gateway, 0, "0.09")
    assert (is_exhausted(gateway), len(list_open_alerts(gateway))) == (True, 1)
    correct_call(gateway, 0, "0.01")
    assert (is_exhausted(gateway), list_open_alerts(gateway)) == (False, [])


@pytest.mark.parametrize("gateway", ["sqlite"], indirect=True)
def test_exhaustion_ends_with_window(gateway, clock):
    caller = gateway.start({"spend": {"day": 0.05}}).create_key()
    assert get_status_and_guard(caller.call(CHAT)) == SPEND_REFUSAL
    wait_for_alerts(gateway)
    assert is_exhausted(gateway)
    clock.advance(days=1)
    assert (is_exhausted(gateway), list_open_alerts(gateway)) == (False, [])


def test_correction_closes_and_reopens_threshold_alerts(gateway):
    caller = gateway.start({"spend": {"total": 0.5}}).create_key()
    send_calls(caller, 5)
    assert get_status_and_guard(caller.call(CHAT)) == SPEND_REFUSAL
    wait_until(lambda: [message[:10] for message in list_open_alerts(gateway)] == ["The budget"])

    correct_call(gateway, 0, "0")
    assert list_open_alerts(gateway) == ["Past 80% of the budget of $0.50 in total: $0.40 is used."]
    correct_call(gateway, 1, "0")
    assert list_open_alerts(gateway) == []
    correct_call(gateway, 1, "0.11")
    assert list_open_alerts(gateway) == ["Past 80% of the budget of $0.50 in total: $0.41 is used."]


def test_write_off_closes_budget_alert(gateway, provider):
    caller = gateway.start({"spend": {"total": 0.12}}).create_key()
    provider.enqueue_script(disconnect_after=0)
    caller.call(CHAT)
    wait_for_alerts(gateway)
    gateway.run_cli("correct", "--bounds", "--reason", "not billed")
    assert list_open_alerts(gateway) == []


def test_setting_one_window_keeps_the_others(gateway):
    gateway.start({"spend": {"month": 100}}).create_key()

    def put_limits(limits):
        gateway.call_admin_api("PUT", "/admin/keys/app/limits", json=limits).raise_for_status()
        quotas = gateway.call_admin_api("GET", "/admin/keys/app").json()["quotas"]
        return {quota["window"]: quota["limit"] for quota in quotas if quota["meter"] == "spend"}

    assert put_limits({"spend": {"day": 5}}) == {"day": "5.00", "month": "100.00"}
    assert put_limits({"spend": {"month": 50}}) == {"day": "5.00", "month": "50.00"}
    assert put_limits({"spend": {"day": 0.016}}) == {"day": "0.016", "month": "50.00"}
    assert put_limits({"concurrency": 3}) == {"day": "0.016", "month": "50.00"}
    assert put_limits({"spend": {"day": None}}) == {"month": "50.00"}
    assert put_limits({"spend": {"month": None}}) == {"month": "100.00"}
    assert put_limits({"spend": {}}) == {}
    assert put_limits({"spend": None}) == {"month": "100.00"}


def test_check_reports_ceilings_in_force(gateway):
    gateway.start({"spend": {"total": 1}}, limits={"spend": {"total": 0.002}}).create_key(tenant="acme")
    gateway.call_admin_api("PUT", "/admin/deployment/limits", json={"spend": {"total": 50}}).raise_for_status()
    gateway.call_admin_api("PUT", "/admin/tenants/acme/limits", json={"spend": {"total": 20}}).raise_for_status()
    gateway.run_cli("grant", "10", "--all")
    gateway.run_cli("grant", "2", "--key", "app")

    report = json.loads(gateway.run_cli("check", "--json").stdout)

    ceilings = {ceiling["scope"]: ceiling["month_usd"] for ceiling in report["ceilings"]}
    assert [ceilings[scope] for scope in ("all keys together", "tenant acme", "key app")] == ["60.00", "20.00", "3.00"]
    assert {cap["month_usd"] for cap in report["billing_caps"]} == {"55.00"}
    assert any("set at run time" in note for note in report["notes"])
