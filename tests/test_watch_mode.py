"""A policy in watch mode records what it would have refused, and refuses no call whose cost is bounded."""

import pytest

from harness import CHAT, PROMPT, get_status_and_guard, wait_until
from operations import OK, get_status, reload_settings

SHADOW_MODE_POLICY = {"mode": "watch"}
TURNS = [{"role": role, "content": PROMPT} for role in ("user", "assistant", "user")]


def get_warning(response):
    assert get_status_and_guard(response) == OK, response.text
    return response.headers.get("x-spendstop-warning")


@pytest.mark.parametrize(
    ("guard_name", "policy", "fields"),
    [
        ("spend", {"spend": {"total": 0.0001}}, {}),
        ("tokens", {"tokens": {"day": 10}}, {}),
        ("requests", {"requests": {"total": 0}}, {}),
        ("spend", {"user": {"spend": {"day": 0.0001}}}, {"user": "ada"}),
        ("request_bytes", {}, {"prompt": "a" * 40_000}),
        ("input_tokens", {"input_tokens": 10}, {"prompt": "word " * 50}),
        ("history_turns", {"history_turns": 1}, {"messages": TURNS}),
        ("models", {"models": ["claude-*"]}, {}),
        ("choices", {}, {"n": 2}),
        ("logprobs", {}, {"logprobs": True}),
        ("unknown_fields", {}, {"novelty": 1}),
        ("run_spend", {"run": {"spend": 0.0001}}, {"headers": {"x-spendstop-run": "job"}}),
    ],
)
def test_violation_is_served_with_warning(gateway, provider, guard_name, policy, fields):
    enforced_caller = gateway.start(policy, policies={"trial": SHADOW_MODE_POLICY}).create_key("enforced")
    assert get_status_and_guard(enforced_caller.call(CHAT, **fields))[1] == guard_name
    assert get_warning(gateway.create_key(policy="trial").call(CHAT, **fields)) == guard_name
    [call] = gateway.list_calls(key="app")
    assert (call["outcome"], call["warning"]) == ("ok", guard_name)
    assert (len(provider.requests), gateway.get_spent(), gateway.get_held()) == (1, provider.billed_nanos, 0)


def test_call_counts_once_and_usage_carries_over_to_enforce_mode(gateway, stream):
    caller = gateway.start(SHADOW_MODE_POLICY | {"requests": {"total": 3}}).create_key()
    assert [get_warning(caller.call(CHAT, stream=stream)) for _ in range(5)] == [None] * 3 + ["requests"] * 2
    assert gateway.get_usage()["requests"] == 5
    assert "requests" in gateway.run_cli("guards").stdout
    reload_settings(gateway, {"mode": "enforce"})
    assert get_status_and_guard(caller.call(CHAT)) == (429, "requests")


def test_concurrency_violation_is_only_warned(gateway, provider, run_in_background):
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    caller = gateway.start(SHADOW_MODE_POLICY | {"concurrency": 1}).create_key()
    run_in_background(caller.call, CHAT)
    gate.wait_for()
    assert get_warning(caller.call(CHAT)) == "concurrency"


def test_loop_is_warned_where_enforce_mode_would_refuse(gateway):
    enforced_caller = gateway.start(policies={"trial": SHADOW_MODE_POLICY}).create_key("enforced")
    watched_caller = gateway.create_key(policy="trial")
    run_headers = {"x-spendstop-run": "job"}
    refusing_guards = [get_status_and_guard(enforced_caller.call(CHAT, headers=run_headers))[1] for _ in range(5)]
    assert "loop" in refusing_guards
    assert [get_warning(watched_caller.call(CHAT, headers=run_headers)) for _ in range(5)] == refusing_guards


def test_call_is_not_trimmed_and_output_limit_is_not_lowered(gateway, provider):
    caller = gateway.start(SHADOW_MODE_POLICY | {"history_turns": 1, "oversize": "trim"}).create_key()
    assert get_status_and_guard(caller.call(CHAT, messages=TURNS, max_tokens=5000)) == OK
    assert (provider.requests[0].body["messages"], CHAT.get_max_output_tokens(provider.requests[0].body)) == (
        TURNS,
        5000,
    )


def test_no_remaining_quota_headers_are_sent(gateway):
    response = gateway.start(SHADOW_MODE_POLICY).create_key().call(CHAT)
    assert [name for name in response.headers if "remaining" in name] == []


@pytest.mark.parametrize("table", ["limits", "tenants", "upstreams"])
def test_budgets_above_policy_are_still_enforced(gateway, provider, table):
    provider.set_script(output=64_000)
    budget = {"spend": {"total": 0.1}}
    tables = {"limits": budget, "tenants": {"acme": budget}, "upstreams": {"openai": budget}}
    caller = gateway.start(SHADOW_MODE_POLICY, **{table: tables[table]}).create_key(tenant="acme")
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(2)] == [OK, (402, "spend")]
    assert gateway.get_spent() == provider.billed_nanos <= 10**8


def test_freeze_and_unbounded_cost_are_still_refused(gateway, provider):
    caller = gateway.start(SHADOW_MODE_POLICY).create_key()
    assert get_status_and_guard(caller.call(CHAT, model="gpt-unpriced")) == (400, "price")
    assert get_status_and_guard(caller.call(CHAT, web_search_options={})) == (400, "hosted_tools")
    gateway.run_cli("freeze", "--key", "app")
    assert (get_status_and_guard(caller.call(CHAT)), provider.requests) == ((403, "frozen"), [])


def test_explicit_run_limit_is_still_enforced(gateway):
    caller = gateway.start(SHADOW_MODE_POLICY).create_key()
    mint_response = gateway.http.post(
        gateway.url + "/spendstop/keys", headers=CHAT.build_headers(caller.key), json={"steps": 1}
    )
    browser = gateway.create_caller(mint_response.json()["key"])
    assert [get_status_and_guard(browser.call(CHAT)) for _ in range(2)] == [OK, (402, "run_steps")]


def test_mode_is_off_by_default_and_reported_when_on(gateway):
    # The test's name must not contain "watch": `check` prints the temporary directory, which is named after the test.
    caller = gateway.start().create_key()

    def get_watch_mode_reports():
        policies = [policy["name"] for policy in get_status(gateway)["policies"] if policy["watch_mode"]]
        return (
            policies,
            caller.get("/spendstop/me").json()["watch_mode"],
            "watch" in gateway.run_cli("check").stdout.lower(),
        )

    assert (get_watch_mode_reports(), "WATCH MODE" in gateway.output) == (([], False, False), False)
    reload_settings(gateway, SHADOW_MODE_POLICY)
    assert get_watch_mode_reports() == (["chat"], True, True)
    gateway.restart()
    wait_until(lambda: gateway.output.count("WATCH MODE: policy `chat`") == 2)


def test_key_info_shows_no_sentinel_limits(gateway):
    caller = gateway.start(SHADOW_MODE_POLICY).create_key()
    response = caller.get("/spendstop/me")
    assert (response.status_code, str(1 << 62)[:9] in response.text) == (200, False)
