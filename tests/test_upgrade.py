"""The current build opens the stores that commit 1a1ab86 wrote in format 1, with nothing lost.

`fixtures/format-v1/generate.py` shows what is in them. A failure usually means that a stored name has changed, or the
order of a binary record's fields. Fix the code or add a migration; do not regenerate the stores.
"""

import gzip
import json
from datetime import timedelta

import pytest

from cluster import OK, get_startup_error
from detection import list_alerts, send_calls, wait_for_alerts
from harness import CHAT, RESPONSES, WAIT_TIMEOUT_SECONDS, get_status_and_guard, to_nanos, wait_until
from run_support import get_run_state
from stub import RawResponse, build_chat_completion, build_message, build_response, compute_cost, send_request
from upgrade_support import (
    ANTHROPIC_BATCH_PATH,
    BACKGROUND_RESPONSE_PATH,
    COSTLY_MODEL,
    CRASH_TIME,
    FIXTURE_DIRECTORY,
    JOBS_MODEL,
    OPENAI_BATCH_PATH,
    REASONING,
    SESSION_HEADERS,
    UPGRADE_TIME,
    StoreEnvironment,
    fetch_reports,
)

pytest_plugins = ["cluster.fixtures", "detection.fixtures", "stub.fixtures"]

CONTEXT_TOKENS = 200_000


@pytest.fixture(params=["sqlite", "valkey"])
def backend(request):
    return request.param


@pytest.fixture
def environment(backend, gateway, clock, stub, new_server):
    """A gateway, not yet started, with the released store loaded."""
    environment = StoreEnvironment(gateway, clock, stub, new_server() if backend == "valkey" else None)
    environment.load(FIXTURE_DIRECTORY / backend)
    return environment


@pytest.fixture
def expected(backend):
    return read_expected_values(backend)


@pytest.fixture
def callers(environment, expected):
    """Starts the gateway, and returns a `Caller` for each stored key by name."""
    gateway = environment.start_and_recover()
    return {name: gateway.create_caller(key, name) for name, key in expected["keys"].items()}


def read_expected_values(backend):
    return json.loads((FIXTURE_DIRECTORY / backend / "expected.json").read_text())


def remove_new_fields(actual, expected):
    """Returns `actual` without the object fields that `expected` lacks, since a later release may add fields."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: remove_new_fields(value, expected[name]) for name, value in actual.items() if name in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(remove_new_fields, actual, expected))
    return actual


def assert_reports_equal(gateway, expected_reports):
    reports = fetch_reports(gateway)
    for path, expected_report in expected_reports.items():
        assert remove_new_fields(reports[path], expected_report) == expected_report, path


def measure_hold(caller, api, **fields):
    assert get_status_and_guard(caller.call(api, **fields)) == OK
    return to_nanos(caller.gateway.list_calls(key=caller.name)[-1]["held_usd"])


def test_reports_equal_those_of_released_build_also_after_restart(environment, expected):
    gateway = environment.start_and_recover()
    assert_reports_equal(gateway, expected["reports"])
    environment.start_at(UPGRADE_TIME + timedelta(seconds=10))
    assert_reports_equal(gateway, expected["reports"])


def test_released_backup_is_restored_with_equal_reports(gateway, clock, stub, tmp_path):
    backup_path = tmp_path / "backup.sqlite"
    backup_path.write_bytes(gzip.decompress((FIXTURE_DIRECTORY / "sqlite/backup.gz").read_bytes()))
    environment = StoreEnvironment(gateway, clock, stub, server=None)
    environment.set_time(UPGRADE_TIME)
    gateway.run_cli("restore", backup_path)
    assert_reports_equal(environment.start_and_recover(), read_expected_values("sqlite")["reports"])


def test_stored_key_is_served_and_charged_at_stored_prices(gateway, provider, callers):
    spent_nanos = gateway.get_spent(key="app")
    provider.enqueue_script(output=100)
    assert get_status_and_guard(callers["app"].call(CHAT, model=COSTLY_MODEL)) == OK
    assert gateway.get_spent(key="app") == spent_nanos + to_nanos("0.10")


def test_exhausted_quotas_still_refuse(gateway, provider, callers):
    alerts = list_alerts(gateway)
    assert get_status_and_guard(callers["exhausted"].call(CHAT, model=COSTLY_MODEL)) == (402, "spend")
    assert get_status_and_guard(callers["single-request"].call(CHAT))[1] == "requests"
    assert get_status_and_guard(callers["public"].call(CHAT, model=COSTLY_MODEL, user="ann")) == (402, "spend")
    assert provider.requests == []
    assert get_status_and_guard(callers["public"].call(CHAT, model=COSTLY_MODEL, user="bob")) == OK
    # The stored record of the alert for `exhausted` prevents a second one.
    assert list_alerts(gateway.restart()) == alerts


def test_revocation_expiry_and_controls_still_apply(environment, callers):
    assert get_status_and_guard(callers["revoked"].call(CHAT)) == (401, "auth")
    assert get_status_and_guard(callers["frozen"].call(CHAT)) == (403, "frozen")
    assert get_status_and_guard(callers["expiring"].call(CHAT)) == OK
    assert [callers["throttled"].call(CHAT).status_code for _ in range(7)] == [200] * 6 + [429]
    environment.start_at(CRASH_TIME + timedelta(hours=1))
    assert get_status_and_guard(callers["expiring"].call(CHAT)) == (401, "auth")


def test_breaches_still_ban_field_and_raise_holds(callers):
    assert get_status_and_guard(callers["breached"].call(CHAT, turbo=True)) == (400, "unknown_fields")
    assert measure_hold(callers["breached"], CHAT) >= compute_cost(50_000) > measure_hold(callers["app"], CHAT)


def test_runs_and_sessions_continue(callers):
    assert [get_status_and_guard(callers["run"].call(CHAT, "Next step")) for _ in range(2)] == [OK, (402, "run_steps")]
    assert get_status_and_guard(callers["stopped-run"].call(CHAT)) == (402, "run_stopped")
    send_calls(callers["agent"], 1, headers=SESSION_HEADERS)
    assert get_run_state(callers["agent"], "nightly")["steps"] == 2


def test_minted_key_keeps_its_user_tenant_models_and_parent(gateway, callers):
    assert get_status_and_guard(callers["minted"].call(CHAT, model=COSTLY_MODEL))[1] == "models"
    send_calls(callers["minted"], 1, user="bob")
    last_call = gateway.list_calls(key="agent")[-1]
    assert (last_call["user"], last_call["tenant"]) == ("ada", "acme")
    gateway.call_admin_api("POST", "/admin/keys/agent/rotate").raise_for_status()
    assert get_status_and_guard(callers["minted"].call(CHAT)) == (401, "auth")


def test_provider_object_keeps_its_owner_size_and_model(stub, callers, expected):
    fields = {"previous_response_id": expected["response_id"], "reasoning": REASONING}
    # The first is another key, and the second another end user of the owning key.
    for name in "app", "minted":
        assert get_status_and_guard(callers[name].call(RESPONSES, **fields)) == (403, "owner")
    input_hold = measure_hold(callers["agent"], RESPONSES, **fields) - compute_cost(0, 1024)
    assert compute_cost(1000) <= input_hold <= compute_cost(2000)
    # The size is valid only for the tokenizer of the model that generated the response.
    stub.add_route("POST /v1/responses", build_response(10, 10))
    assert measure_hold(callers["agent"], RESPONSES, model=JOBS_MODEL, **fields) >= compute_cost(CONTEXT_TOKENS)


def test_uploaded_batch_file_can_start_batch(stub, callers):
    stub.add_route("POST /v1/batches", {"id": "batch_second", "status": "in_progress"})
    response = send_request(callers["jobs"], "/v1/batches", {"input_file_id": "file-input", "endpoint": CHAT.route})
    assert get_status_and_guard(response) == OK


def test_deferred_jobs_are_settled_from_their_results(gateway, stub, callers):
    openai_result = {"custom_id": "0", "response": {"status_code": 200, "body": build_chat_completion(10, 200)}}
    anthropic_result = {"custom_id": "0", "result": {"type": "succeeded", "message": build_message(30, 400)}}
    stub.add_route("GET /v1/files/file-output/content", RawResponse(json.dumps(openai_result).encode()))
    stub.add_route(f"GET {ANTHROPIC_BATCH_PATH}/results", RawResponse(json.dumps(anthropic_result).encode()))
    final_responses = {
        BACKGROUND_RESPONSE_PATH: build_response(20, 300, id="resp_background"),
        OPENAI_BATCH_PATH: {"id": "batch_openai", "status": "completed", "output_file_id": "file-output"},
        ANTHROPIC_BATCH_PATH: {"id": "batch_anthropic", "processing_status": "ended", "results_url": stub.url},
    }
    for path, final_response in final_responses.items():
        stub.add_route(f"GET {path}", final_response)
        assert get_status_and_guard(callers["jobs"].get(path)) == OK
    wait_until(lambda: gateway.get_held() == 0)
    assert gateway.get_spent(key="jobs") == compute_cost(20, 300) + compute_cost(40, 600) / 2

    # The response's size is known only if the job kept its input size and reasoning context.
    stub.add_route("POST /v1/responses", build_response(10, 10, id="resp_next"))
    fields = {"model": JOBS_MODEL, "previous_response_id": "resp_background", "reasoning": REASONING}
    assert measure_hold(callers["jobs"], RESPONSES, **fields) < compute_cost(CONTEXT_TOKENS)


def test_queued_webhook_messages_are_delivered(environment, receiver, expected):
    environment.start_and_recover()
    alerts = [alert for alert in expected["reports"]["alerts"]["alerts"] if alert["name"] == "exhausted"]
    expected_messages = [("alert.opened", alert["id"]) for alert in alerts]
    expected_messages += [("alert.closed", alert["id"]) for alert in alerts if not alert["open"]]
    messages = [(message.body["type"], message.body["data"]["id"]) for message in receiver.wait_for(3)]
    assert sorted(messages) == sorted(expected_messages)


def test_stored_baseline_detects_surge_that_spans_upgrade(environment, gateway, provider, callers):
    provider.set_script(output=1000)
    for slot_index in range(1, 4):
        environment.start_at(UPGRADE_TIME + slot_index * timedelta(minutes=10))
        send_calls(callers["surging"], 1, model=COSTLY_MODEL)
    gateway.restart()
    [alert] = wait_for_alerts(gateway, name="surging")
    assert (alert["signal"], alert["seen"], alert["usual"]) == ("spend", 6, pytest.approx(0.6, rel=0.1))


def test_stored_surge_alert_closes_without_further_calls(environment, gateway, callers):
    assert list_alerts(gateway, name="throttled", open=True)
    # The detectors run one second after a slot ends, and otherwise every 30 s.
    environment.start_at(CRASH_TIME + timedelta(hours=3, minutes=5, seconds=-1))
    wait_until(lambda: not list_alerts(gateway, name="throttled", open=True), 2 * WAIT_TIMEOUT_SECONDS)


def test_migrated_data_directory_stays_unusable(gateway, clock, stub):
    environment = StoreEnvironment(gateway, clock, stub, server=None)
    environment.load(FIXTURE_DIRECTORY / "migrated")
    environment.set_time(UPGRADE_TIME)
    assert "redis://127.0.0.1" in get_startup_error(gateway)
