"""The alert on the upper bounds of failed calls, and `spendstop correct --bounds`, which writes them off."""

from datetime import date, timedelta

import pytest

from harness import CHAT, MESSAGES, get_status_and_guard, to_nanos, wait_until
from operations import OK

WRITE_OFF_PATH = "/admin/write-offs"


def fail_call(caller, provider, api=CHAT):
    provider.enqueue_script(status=502)
    assert caller.call(api).status_code == 502


def list_open_alerts(gateway):
    alerts = gateway.call_admin_api("GET", "/admin/alerts").json()["alerts"]
    return [alert for alert in alerts if alert["open"] and alert["signal"] == "upper_bounds"]


def list_write_off_records(gateway):
    records = gateway.call_admin_api("GET", "/admin/audit").json()["audit"]
    return [record for record in records if record["action"] == "write off"]


def write_off_bounds(gateway, *arguments):
    return gateway.run_cli("correct", "--bounds", "--reason", "provider incident", *arguments).stdout


def test_write_off_removes_only_bounds_of_failed_calls_with_one_audit_record(gateway, provider):
    caller = gateway.start().create_key()
    assert get_status_and_guard(caller.call(CHAT)) == OK
    provider.enqueue_script(transform_usage=lambda _: None)
    assert get_status_and_guard(caller.call(CHAT)) == OK
    successful_nanos = gateway.get_spent()
    fail_call(caller, provider)
    fail_call(caller, provider)

    assert "in 2 failed calls" in write_off_bounds(gateway)
    assert gateway.get_spent() == successful_nanos
    assert "No matching failed call" in write_off_bounds(gateway)
    gateway.kill()
    gateway.restart()
    [record] = list_write_off_records(gateway)
    assert (record["reason"], gateway.get_spent()) == ("provider incident", successful_nanos)
    assert "in 2 calls" in record["detail"]


def test_write_off_applies_each_filter(gateway, provider):
    first_caller = gateway.start().create_key("first")
    second_caller = gateway.create_key("second")
    for caller in (first_caller, second_caller):
        fail_call(caller, provider, CHAT)
        fail_call(caller, provider, MESSAGES)

    assert "No matching" in write_off_bounds(gateway, "--since", date.today() + timedelta(2))
    assert "in 1 failed call" in write_off_bounds(gateway, "--key", "second", "--upstream", CHAT.upstream)
    assert [to_nanos(call["cost_usd"]) > 0 for call in gateway.list_calls()] == [True, True, False, True]
    gateway.stop()
    assert "in 3 failed calls" in write_off_bounds(gateway, "--since", date.today() - timedelta(2))


@pytest.mark.parametrize(
    "arguments",
    [["--bounds"], ["1", "0", "--bounds", "--reason", "x"], ["1", "0", "--key", "app"], ["--key", "app"], ["1"]],
    ids=" ".join,
)
def test_correct_rejects_incomplete_or_conflicting_arguments(gateway, arguments):
    assert gateway.run_cli("correct", *arguments, check=False).returncode == 2


def test_admin_api_requires_reason(gateway):
    gateway.start()
    for body in ({}, {"reason": " "}):
        response = gateway.call_admin_api("POST", WRITE_OFF_PATH, json=body)
        assert (response.status_code, "reason" in response.text) == (400, True)


def test_alert_tracks_total_and_closes_after_write_off(gateway, provider):
    caller = gateway.start(alerts={"upper_bounds": "0.000001"}).create_key()

    def wait_for_alert_with_current_total():
        expected_totals = [pytest.approx(gateway.get_spent() / 1e9)]
        wait_until(lambda: [alert["seen"] for alert in list_open_alerts(gateway)] == expected_totals)

    for _ in range(2):
        fail_call(caller, provider)
        wait_for_alert_with_current_total()
    [alert] = list_open_alerts(gateway)
    assert (alert["scope"], alert["name"]) == ("upstream", CHAT.upstream)
    assert "spendstop correct --bounds" in alert["reasons"][0]

    write_off_bounds(gateway)
    assert list_open_alerts(gateway) == []
    fail_call(caller, provider)
    wait_for_alert_with_current_total()
