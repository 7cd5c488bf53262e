"""Budget alerts, and forecasts of when a budget will be exhausted."""

import json
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from detection import configure_ten_cent_calls, list_alerts, send_calls, wait_for_alerts
from harness import CHAT, get_status_and_guard, wait_until

pytest_plugins = ["detection.fixtures"]


@pytest.fixture
def gateway(gateway, provider):
    return configure_ten_cent_calls(gateway, provider)


def get_budget(gateway, scope):
    [budget] = [
        candidate
        for candidate in gateway.call_admin_api("GET", "/admin/budgets").json()["budgets"]
        if candidate["scope"] == scope
    ]
    return budget


def test_each_threshold_alerts_once_across_restarts_and_closes_previous_alert(gateway, clock):
    caller = gateway.start({"spend": {"day": 1}}, alerts={"budget": [0.5, 0.8]}).create_key()
    send_calls(caller, 6)
    wait_for_alerts(gateway)
    gateway.restart()
    send_calls(caller, 3)
    wait_for_alerts(gateway, 2)
    send_calls(caller, 1)
    for _ in range(2):
        assert [get_status_and_guard(caller.call(CHAT)) for _ in range(2)] == [(402, "spend")] * 2
        gateway.restart()

    # The fake clock is stopped, so alert IDs do not reflect the order.
    alert_at_50, alert_at_80, exhausted_alert = sorted(list_alerts(gateway), key=lambda alert: alert["seen"])
    assert [
        (alert["signal"], alert["name"], alert["seen"], alert["usual"], alert["open"])
        for alert in (alert_at_50, alert_at_80, exhausted_alert)
    ] == [("budget", "app", spent_usd, 1, spent_usd == 1) for spent_usd in (0.5, 0.8, 1)]
    assert "Past 50%" in alert_at_50["message"]
    assert "calls are being refused" in exhausted_alert["message"]


def test_exhausted_budget_keeps_alert_of_other_window_open(gateway):
    caller = gateway.start({"spend": {"month": 0.5, "total": 0.6}}).create_key()
    send_calls(caller, 5)
    wait_for_alerts(gateway, 2)
    assert get_status_and_guard(caller.call(CHAT)) == (402, "spend")

    open_alerts = sorted((alert["usual"], alert["message"][:8]) for alert in list_alerts(gateway.restart(), open=True))
    assert open_alerts == [(0.5, "The budg"), (0.6, "Past 80%")]


def test_budget_alert_closes_with_its_window_and_next_window_alerts_again(gateway, clock):
    caller = gateway.start({"spend": {"day": 0.5}}).create_key()
    send_calls(caller, 4)
    [first_alert] = wait_for_alerts(gateway)
    assert first_alert["id"] in gateway.run_cli("alerts").stdout

    clock.advance(days=1)
    assert datetime.fromisoformat(first_alert["closed"]) == clock.now
    assert gateway.run_cli("alerts").stdout == "No alert is open.\n"
    send_calls(caller, 4)
    assert [alert["open"] for alert in wait_for_alerts(gateway, 2)] == [False, True]
    assert len(json.loads(gateway.run_cli("alerts", "--all", "--json").stdout)) == 2


def test_every_scope_except_end_user_raises_budget_alert(gateway):
    limits = {"spend": {"total": 0.5}}
    gateway.start(limits | {"user": limits}, limits=limits, tenants={"acme": limits}, upstreams={"openai": limits})
    send_calls(gateway.create_key(tenant="acme"), 4, user="ann")
    gateway.stop()

    raised_alerts = json.loads(gateway.run_cli("alerts", "--json").stdout)
    assert sorted(alert["scope"] for alert in raised_alerts) == ["deployment", "key", "tenant", "upstream"]


def test_refusal_by_another_limit_does_not_mark_budget_exhausted(gateway):
    caller = gateway.start({"spend": {"total": 1}, "user": {"spend": {"total": 0.1}}}).create_key()
    for user_index in range(9):
        send_calls(caller, 1, user=f"user-{user_index}")
    assert get_status_and_guard(caller.call(CHAT, user="user-0")) == (402, "spend")
    send_calls(caller, 1, user="another")

    assert [alert["message"][:8] for alert in list_alerts(gateway.restart())] == ["Past 80%"]


def test_grant_closes_budget_alerts_and_raised_budget_alerts_again(gateway):
    caller = gateway.start({"spend": {"total": 0.5}}).create_key()
    send_calls(caller, 5)
    wait_for_alerts(gateway)
    assert get_status_and_guard(caller.call(CHAT)) == (402, "spend")
    wait_for_alerts(gateway, 2)

    gateway.run_cli("grant", "0.5", "--key", "app")
    send_calls(caller, 3)

    assert [(alert["usual"], alert["open"]) for alert in wait_for_alerts(gateway, 3)] == [
        (0.5, False),
        (0.5, False),
        (1, True),
    ]


def test_closing_alert_is_audited(gateway):
    send_calls(gateway.start({"spend": {"total": 0.5}}).create_key(), 4)
    [alert] = wait_for_alerts(gateway)

    gateway.run_cli("alerts", "--close", alert["id"])

    assert [alert["open"] for alert in list_alerts(gateway)] == [False]
    assert alert["id"] in gateway.call_admin_api("GET", "/admin/audit").text
    assert "no alert has that ID" in gateway.run_cli("alerts", "--close", "other", check=False).stderr


def test_open_alerts_are_paginated_without_reading_closed_alerts(gateway):
    assert gateway.start({"spend": {"total": 0.12}}).run_cli("alerts", "--all").stdout == "There are no alerts.\n"
    for name in "abc":
        send_calls(gateway.create_key(name), 1)
        wait_for_alerts(gateway, name=name)
    oldest_id, closed_id, newest_id = (alert["id"] for alert in list_alerts(gateway))
    gateway.run_cli("alerts", "--close", closed_id)
    gateway.stop()
    with closing(sqlite3.connect(gateway.data_dir / "books.sqlite")) as database, database:
        assert database.execute("UPDATE records SET value = x'00' WHERE id = ?", [closed_id]).rowcount == 1

    assert [alert["id"] for alert in json.loads(gateway.start().run_cli("alerts", "--json").stdout)] == [
        newest_id,
        oldest_id,
    ]
    for cursor, expected_id in [({}, newest_id), ({"after": newest_id}, oldest_id)]:
        page = gateway.call_admin_api("GET", "/admin/alerts", params={"open": True, "limit": 1, **cursor}).json()
        assert [alert["id"] for alert in page["alerts"]] == [expected_id]


def test_forecast_extrapolates_spend_rate_and_is_null_if_budget_suffices(gateway, clock):
    caller = gateway.start({"spend": {"day": 0.5}}, limits={"spend": {"day": 100}}).create_key()
    assert get_budget(gateway, "key")["runs_out"] is None
    clock.advance(hours=4)
    send_calls(caller, 4)

    assert datetime.fromisoformat(get_budget(gateway, "key")["runs_out"]) == clock.now + timedelta(hours=1)
    assert get_budget(gateway, "deployment")["runs_out"] is None
    assert wait_for_alerts(gateway)[0]["reasons"] == [
        "At the current rate, the budget runs out at 2030-03-05T05:00:00Z."
    ]


@pytest.mark.parametrize("window", ["month", "total"])
def test_forecast_for_new_tenant_excludes_time_before_first_call(gateway, clock, window):
    caller = gateway.start(tenants={"acme": {"spend": {window: 0.5}}}).create_key(tenant="acme")
    clock.advance(hours=4)
    send_calls(caller, 4)

    assert datetime.fromisoformat(get_budget(gateway, "tenant")["runs_out"]) <= clock.now + timedelta(hours=1)


def test_tenant_and_deployment_spend_rates_start_at_their_first_key(gateway, clock):
    limits = {"spend": {"month": 0.5}}
    gateway.start(limits=limits, tenants={"acme": limits})
    for name, tenant in [("z", None), ("y", "acme"), ("x", "acme")]:
        caller = gateway.create_key(name, tenant=tenant)
        clock.advance(hours=4)
    send_calls(caller, 4)

    for _ in range(2):
        exhaustion_times = [
            datetime.fromisoformat(get_budget(gateway, scope)["runs_out"]) for scope in ("tenant", "deployment")
        ]
        assert exhaustion_times == [clock.now + timedelta(hours=hours) for hours in (2, 3)]
        gateway.restart()


def test_breach_alerts_once_per_key_per_day_until_cleared(gateway, provider, clock):
    caller = gateway.start({"spend": {}}).create_key()
    for output_tokens in 1_000, 20_000:
        provider.enqueue_script(output=output_tokens, ignore_max_tokens=True)
        caller.call(CHAT)
    wait_until(lambda: [call["outcome"] for call in gateway.list_calls()] == ["breach"] * 2)

    [alert] = list_alerts(gateway.restart(), signal="breach")
    assert (alert["name"], alert["seen"], alert["usual"]) == ("app", 1, 0.1)
    assert alert["responses"] == ["this key's holds on this model are raised to match"]
    gateway.run_cli("keys", "clear", "app")
    assert list_alerts(gateway, open=True) == []
