"""Gateways that use the same store share keys, limits, runs and usage."""

import json
import re
import signal

import pytest

from cluster import OK, connect_to_node
from cluster.server import KEY_PREFIX
from harness import CHAT, MESSAGES, PROMPT, RESPONSES, get_status_and_guard, to_nanos, wait_until
from harness.settings import build_upstream_settings
from stub import RawResponse, build_message, compute_cost, send_request

pytest_plugins = ["cluster.fixtures", "stub.fixtures"]


@pytest.fixture
def start_nodes(server, new_gateway):
    """A function that starts two gateways on one store, with the same changes to their settings."""
    return lambda **settings: [new_gateway().start(store=server.url, **settings) for _ in range(2)]


@pytest.fixture
def start_callers(start_nodes):
    """A function that starts two gateways, and returns a caller on each with the same key."""

    def start_with_shared_key(**settings):
        first_node, second_node = start_nodes(**settings)
        return (caller := first_node.create_key(tenant="acme")), connect_to_node(second_node, caller)

    return start_with_shared_key


def open_run(caller, **limits):
    run_info = caller.post(CHAT, limits, route="/spendstop/runs").raise_for_status().json()
    return run_info["id"], caller.gateway.create_caller(run_info["key"])


def test_key_name_is_unique_and_rotation_propagates_to_all_nodes(start_callers):
    local_caller, remote_caller = start_callers()
    assert (
        remote_caller.gateway.call_admin_api("POST", "/admin/keys", json={"name": local_caller.name}).status_code == 409
    )
    rotated_caller = remote_caller.gateway.create_caller(
        remote_caller.gateway.call_admin_api("POST", "/admin/keys/app/rotate").json()["key"]
    )
    assert get_status_and_guard(connect_to_node(local_caller.gateway, rotated_caller).call(CHAT)) == OK
    assert [caller.call(CHAT).status_code for caller in (local_caller, remote_caller)] == [401, 401]


def test_rate_limit_counts_calls_on_all_nodes(start_callers):
    callers = start_callers(policy={"requests": {"hour": 3}})
    assert [get_status_and_guard(caller.call(CHAT)) for caller in callers * 3] == [OK] * 3 + [(429, "requests")] * 3


def test_budget_released_on_one_node_admits_call_waiting_on_another(start_callers, provider, run_in_background):
    local_caller, remote_caller = start_callers(policy={"spend": {"total": 0.005}, "wait": "30s"})
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    first_call = run_in_background(local_caller.call, CHAT, max_tokens=200)
    gate.wait_for()
    second_call = run_in_background(remote_caller.call, CHAT, "another prompt", max_tokens=200)
    # A call that does not fit has its tokens counted before it waits. By then it holds the key's last concurrency
    # permit.
    wait_until(lambda: provider.token_count_requests)
    assert (get_status_and_guard(local_caller.call(CHAT, max_tokens=1)), len(provider.requests)) == (
        (429, "concurrency"),
        1,
    )
    gate.open()
    assert [get_status_and_guard(call.result()) for call in (first_call, second_call)] == [OK, OK]


def test_end_user_budget_and_end_user_count_are_shared(start_callers, provider):
    provider.set_script(output=200)
    local_caller, remote_caller = start_callers(policy={"user": {"spend": {"total": 0.005}, "most": 2}})
    calls = [(local_caller, "ann"), (remote_caller, "ann"), (remote_caller, "bob"), (local_caller, "cy")]
    results = [get_status_and_guard(caller.call(CHAT, max_tokens=200, user=user)) for caller, user in calls]
    assert results == [OK, (402, "spend"), OK, (429, "concurrency")]


def test_run_steps_are_counted_on_all_nodes(start_callers):
    local_caller, remote_caller = start_callers()
    run_id, run_caller = open_run(local_caller, steps=3)
    callers = [remote_caller.gateway.create_caller(run_caller.key), run_caller]
    results = [get_status_and_guard(caller.call(CHAT, f"step {index}")) for index, caller in enumerate(callers * 2)]
    assert (results[:3], results[3][1]) == ([OK] * 3, "run_steps")
    assert remote_caller.get(f"/spendstop/runs/{run_id}").json()["steps"] == 3


def test_header_run_is_shared_by_all_nodes(start_callers):
    callers = start_callers(policy={"run": {"steps": 3}})
    headers = {"x-spendstop-run": "nightly"}
    results = [
        get_status_and_guard(caller.call(CHAT, f"step {index}", headers)) for index, caller in enumerate(callers * 2)
    ]
    assert (results[:3], results[3][1]) == ([OK] * 3, "run_steps")


def test_stored_response_ownership_is_immediately_visible_on_all_nodes(start_callers):
    local_caller, remote_caller = start_callers()
    other_caller = remote_caller.gateway.create_key("other")
    response_id = local_caller.call(RESPONSES).json()["id"]
    assert get_status_and_guard(remote_caller.call(RESPONSES, previous_response_id=response_id)) == OK
    assert get_status_and_guard(other_caller.call(RESPONSES, previous_response_id=response_id)) == (403, "owner")


def test_usage_and_call_log_match_on_all_nodes_and_offline(start_callers, provider):
    callers = start_callers()
    for index, caller in enumerate(callers * 2):
        assert get_status_and_guard(caller.call(CHAT, user=f"user-{index}")) == OK
    first_node, second_node = (caller.gateway for caller in callers)
    wait_until(lambda: first_node.get_spent() == second_node.get_spent() == provider.billed_nanos)
    assert first_node.get_usage(by="user") == second_node.get_usage(by="user")
    assert (calls := first_node.list_calls()) == second_node.list_calls()
    assert sorted(call["user"] for call in calls) == [f"user-{index}" for index in range(4)]

    assert [first_node.stop(), second_node.stop()] == [0, 0]
    assert to_nanos(json.loads(first_node.run_cli("usage", "--json").stdout)["spent_usd"]) == provider.billed_nanos


@pytest.mark.parametrize(
    ("method", "path", "refusal"),
    [
        ("DELETE", "/admin/keys/app", (401, "auth")),
        ("POST", "/admin/keys/app/freeze", (403, "frozen")),
        ("POST", "/admin/tenants/acme/freeze", (403, "frozen")),
        ("POST", "/admin/deployment/freeze", (403, "frozen")),
        ("DELETE", "/admin/runs/{run}", (402, "run_stopped")),
    ],
)
def test_revoke_freeze_and_stop_propagate_to_other_nodes(start_callers, method, path, refusal):
    local_caller, remote_caller = start_callers(policy={"requests": {}, "run": {"steps": 10_000}})
    run_id, run_caller = open_run(local_caller)
    run_caller = remote_caller.gateway.create_caller(run_caller.key)
    assert get_status_and_guard(run_caller.call(CHAT)) == OK
    local_caller.gateway.call_admin_api(method, path.format(run=run_id), json={}).raise_for_status()
    # bench/cluster.py measures the propagation delay.
    wait_until(lambda: get_status_and_guard(run_caller.call(CHAT)) == refusal)


def test_node_with_different_settings_is_reported_until_reload(start_nodes):
    first_node, second_node = start_nodes()

    def get_same_settings_flags():
        return sorted(
            node["same_settings"] for node in first_node.call_admin_api("GET", "/admin/status").json()["gateways"]
        )

    wait_until(lambda: get_same_settings_flags() == [True, True])
    second_node.configure(policy={"spend": {"day": 500}}).process.send_signal(signal.SIGHUP)
    wait_until(lambda: get_same_settings_flags() == [False, True])
    first_node.wait_for_log("settings differ")
    assert f":{second_node.url.rpartition(':')[2]}" in first_node.output.partition("settings differ")[2]

    first_node.configure(policy={"spend": {"day": 500}}).process.send_signal(signal.SIGHUP)
    wait_until(lambda: get_same_settings_flags() == [True, True])


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_batch_of_stopped_node_is_adopted_and_charged_once(start_callers, stub, stop_signal):
    path = "/v1/messages/batches/batch_1"
    for route in "POST /v1/messages/batches", f"GET {path}":
        stub.add_route(route, {"id": "batch_1", "processing_status": "in_progress", "results_url": None})
    settings = build_upstream_settings([MESSAGES], stub.url)
    settings["models"][MESSAGES.model]["tiers"] = {"batch": 0.5}
    local_caller, remote_caller = start_callers(**settings)
    items = [{"custom_id": "0", "params": MESSAGES.build_request(PROMPT, max_tokens=1000)}]
    assert get_status_and_guard(send_request(local_caller, "/v1/messages/batches", {"requests": items})) == OK
    hold = local_caller.gateway.get_held()
    local_caller.gateway.stop(stop_signal)
    assert (remote_caller.gateway.get_spent(), remote_caller.gateway.get_held()) == (0, hold)

    result = {"custom_id": "0", "result": {"type": "succeeded", "message": build_message(10, 200)}}
    stub.add_route(f"GET {path}/results", RawResponse(json.dumps(result).encode() + b"\n", "application/x-jsonl"))
    stub.add_route(
        f"GET {path}", {"id": "batch_1", "processing_status": "ended", "results_url": f"{stub.url}{path}/results"}
    )
    wait_until(lambda: remote_caller.gateway.get_held() == 0)
    assert remote_caller.gateway.get_spent() == compute_cost(10, 200) / 2


def test_every_store_key_from_callers_expires_or_is_bounded(start_callers, server):
    # Valkey trims a stream in whole nodes, so make the nodes small.
    server.client.config_set("stream-node-max-entries", 2)
    callers = start_callers(policy={"user": {"spend": {"day": 1}}}, call_log={"calls": 2})
    for index, caller in enumerate(callers * 20):
        headers = {"x-spendstop-run": f"run-{index}", "x-spendstop-user": f"user-{index}"}
        assert get_status_and_guard(caller.call(RESPONSES, headers=headers)) == OK
    assert [caller.gateway.stop() for caller in callers] == [0, 0]

    client = server.client
    keys = server.list_keys()
    persistent_keys = {key for key in keys if client.pttl(KEY_PREFIX + key) == -1}
    record_kinds = {key.removeprefix("records:") for key in keys if key.startswith("records:")}
    operator_accounts = {key for key in persistent_keys if re.match("account:(?!run|user)", key)}
    indexes = {f"{part}:{kind}" for kind in record_kinds for part in ("records", "ids")}
    assert persistent_keys - operator_accounts - indexes == {
        "meta",
        "log",
        "changes",
        "expiries",
        "sheet:spend/all",
        "sheet:totals/all",
    }
    assert len(operator_accounts) <= len(["deployment", "upstream", "tenant", "key"])
    for kind in record_kinds - {"key", "time_zone"}:
        members = [kind.encode() + b":" + record_id for record_id in client.hkeys(f"{KEY_PREFIX}records:{kind}")]
        assert None not in client.zmscore(KEY_PREFIX + "expiries", members), kind
    assert client.xlen(KEY_PREFIX + "log") <= 4

    aof_bytes = b"".join(file.read_bytes() for file in server.directory.rglob("*.aof"))
    assert b"user-39" in aof_bytes
    assert not [secret for secret in callers[0].gateway.secrets if secret.encode() in aof_bytes]
