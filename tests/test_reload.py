"""Reloading settings on SIGHUP, graceful shutdown, and the `/readyz` probe."""

import json
import signal
import threading

import httpx
import pytest

from harness import CHAT, WAIT_TIMEOUT_SECONDS, Provider, get_status_and_guard, read_events, to_nanos, wait_until
from harness.model_output import OUTPUT_WORD
from harness.server import Listener, serve_http1
from operations import HIGH_LIMITS, OK, RELOAD_FAILED, RELOAD_SUCCEEDED, get_status, reload_settings, wait_for_queue
from test_ledger import requires_prlimit, simulate_full_disk


def test_stream_in_flight_keeps_its_original_settings(gateway, provider, api):
    provider.enqueue_script(output=50, gate=(gate := provider.create_gate()), gate_after=3)
    caller = gateway.start().create_key()
    response = caller.open_stream(api)
    changes = {"upstreams": {api.upstream: None}, "models": {api.model: {"output": 1000}}}
    assert reload_settings(gateway, {"output_tokens": 10, "timeout": "1ms"}, **changes) == RELOAD_SUCCEEDED
    assert get_status_and_guard(caller.call(api)) == (404, "route")
    gate.open()
    assert api.extract_streamed_text(read_events(response)) == OUTPUT_WORD * 50
    assert (gateway.get_spent(), gateway.get_held()) == (provider.billed_nanos, 0)


@pytest.mark.parametrize("table", ["policy", "limits", "tenants"])
def test_new_budget_counts_earlier_spend(gateway, provider, table):
    provider.set_script(output=1000)
    caller = gateway.start().create_key(tenant="acme")
    caller.call(CHAT)

    def reload_with_budget(budget_usd):
        budget = {"spend": {"total": budget_usd}}
        assert (
            reload_settings(gateway, **{table: {"acme": budget} if table == "tenants" else budget}) == RELOAD_SUCCEEDED
        )

    reload_with_budget(0.016)
    assert get_status_and_guard(caller.call(CHAT)) == (402, "spend")
    reload_with_budget(1)
    assert to_nanos(caller.call(CHAT).headers["x-spendstop-remaining-usd"]) == to_nanos(1) - provider.billed_nanos


def test_calls_in_flight_still_count_after_reload(gateway, provider, run_in_background):
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    caller = gateway.start({"concurrency": 1}, upstreams={"openai": {"concurrency": 1}}).create_key()
    run_in_background(caller.call, CHAT)
    gate.wait_for()
    reload_settings(gateway, {"wait": "100ms"})
    assert [get_status_and_guard(client.call(CHAT)) for client in (caller, gateway.create_key("other"))] == [
        (429, "concurrency"),
        (503, "queue"),
    ]


def test_reloads_under_traffic_drop_no_call_and_exceed_no_budget(gateway, provider, run_in_background):
    provider.set_script(output=100)
    caller = gateway.start(HIGH_LIMITS | {"spend": {"total": 0.2}}).create_key()
    stop_event = threading.Event()

    def reload_until_stopped():
        while not stop_event.is_set():
            assert reload_settings(gateway) == RELOAD_SUCCEEDED

    def call_until_refused(stream):
        return wait_until(
            lambda: (result := get_status_and_guard(caller.call(CHAT, max_tokens=100, stream=stream))) != OK and result
        )

    reload_future = run_in_background(reload_until_stopped)
    final_results = {
        call.result() for call in [run_in_background(call_until_refused, stream) for stream in [False, True] * 2]
    }
    stop_event.set()
    reload_future.result()
    assert final_results == {(402, "spend")}
    assert to_nanos("0.198") < provider.billed_nanos == gateway.get_spent() <= to_nanos("0.2")


def test_reload_changes_upstream_url(gateway, provider):
    caller = gateway.start().create_key()
    new_provider = Provider()
    caller.call(CHAT)
    with Listener(lambda *connection: serve_http1(new_provider, *connection)) as listener:
        reload_settings(gateway, upstreams={"openai": {"url": f"http://127.0.0.1:{listener.port}/v1"}})
        assert get_status_and_guard(caller.call(CHAT)) == OK
    assert (len(provider.requests), len(new_provider.requests)) == (1, 1)


def test_change_requiring_restart_is_reported_and_nothing_is_applied(gateway, provider):
    caller = gateway.start().create_key()
    original_settings = gateway.settings
    restart_only_settings = {
        "listen": "127.0.0.1:1",
        "admin_listen": "127.0.0.1:1",
        "connections": 5,
        "data_dir": "elsewhere",
        "store": "redis://127.0.0.1:1",
        "timezone": "Asia/Taipei",
        "call_log": {"keep": "1d"},
    }
    for setting, value in restart_only_settings.items():
        gateway.settings = original_settings
        log_message = reload_settings(gateway, {"output_tokens": 300}, **{setting: value})
        assert log_message == f"{RELOAD_FAILED}: a change to `{setting}` needs a restart"
    assert caller.call(CHAT).headers["x-spendstop-output-cap"] == "1024"


@pytest.mark.parametrize(
    "break_settings",
    [
        lambda gateway: gateway.config_path.write_text("[policies.chat"),
        lambda gateway: gateway.config_path.unlink(),
        lambda gateway: gateway.configure({"spend": {"day": -1}}),
        lambda gateway: gateway.configure(upstreams={"anthropic": {"api_key_env": "NOT_SET"}}),
    ],
    ids=["unreadable", "missing", "negative budget", "no provider key"],
)
def test_invalid_settings_leave_previous_settings_active(gateway, break_settings):
    caller = gateway.start().create_key()
    gateway.configure(upstreams={"openai": {"concurrency": 7}})
    break_settings(gateway)
    assert reload_settings(gateway).startswith(RELOAD_FAILED)
    assert (get_status_and_guard(caller.call(CHAT)), get_status(gateway)["upstreams"][0]["concurrency"]) == (OK, 256)


def test_keys_with_removed_policy_are_refused_and_logged(gateway):
    caller = gateway.start(policies={"support": {"choices": 2}}).create_key(policy="support")
    reload_settings(gateway, policies=None)
    gateway.stop()
    assert "`support`" in gateway.output
    gateway.start()
    assert get_status_and_guard(caller.call(CHAT)) == (401, "auth")


def test_shutdown_drains_queue_and_accepts_no_new_connection(gateway, provider, run_in_background):
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    caller = gateway.start(HIGH_LIMITS, upstreams={"openai": {"concurrency": 1}}).create_key()
    calls = [run_in_background(caller.call, CHAT) for _ in range(3)]
    wait_for_queue(gateway, 2)
    gateway.process.terminate()

    def is_unreachable():
        try:
            return gateway.http.get(gateway.url + "/readyz").is_error
        except httpx.TransportError:
            return True

    wait_until(is_unreachable)
    gate.open()
    assert [get_status_and_guard(call.result()) for call in calls] == [OK] * 3
    assert gateway.process.wait(WAIT_TIMEOUT_SECONDS) == 0
    assert gateway.start().get_spent() == provider.billed_nanos


def test_second_signal_stops_immediately_and_charges_holds(gateway, provider):
    provider.enqueue_script(output=1024, gate=provider.create_gate(), gate_after=2)
    response = gateway.start().create_key().open_stream(CHAT)
    gateway.process.terminate()
    gateway.wait_for_log("draining")
    assert gateway.stop(signal.SIGINT) == 0
    assert gateway.start().get_spent() == to_nanos(response.headers["x-spendstop-held-usd"]) >= provider.billed_nanos


@requires_prlimit
def test_readyz_fails_while_store_is_unwritable_and_recovers_without_call(gateway):
    caller = gateway.start().create_key()

    def get_probe_statuses():
        return [gateway.http.get(gateway.url + path).status_code for path in ("/healthz", "/readyz")]

    assert get_probe_statuses() == [200, 200]
    with simulate_full_disk(gateway):
        assert get_status_and_guard(caller.call(CHAT)) == (503, "store")
        assert get_probe_statuses() == [200, 503]
        assert get_status(gateway)["store_fault"]
    wait_until(lambda: get_probe_statuses() == [200, 200])


def test_log_format_can_be_json(gateway):
    gateway.start(env={"SPENDSTOP_LOG": "json"})
    reload_settings(gateway)
    line = json.loads(gateway.output.splitlines()[-1])
    assert (line["level"], line["message"]) == ("INFO", RELOAD_SUCCEEDED)
