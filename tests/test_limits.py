"""Rate limits, quotas, concurrency, the queue, the breaker, the timeout, and the remaining-quota headers."""

from concurrent.futures import as_completed

import pytest

import raw_http
from harness import CHAT, MESSAGES, SHORT_POLICY_TIMEOUT, get_status_and_guard, read_events, to_nanos, wait_until
from scopes import SCOPES, build_scope_settings, create_scope_callers

OK = (200, None)
QUEUE_REFUSAL = (503, "queue")


def occupy_slots(provider, background, caller, call_count=1):
    """Blocks `call_count` calls in the provider. Returns the gate that releases them, and their futures."""
    gate = provider.create_gate()
    for _ in range(call_count):
        provider.enqueue_script(gate=gate)
    futures = [background(caller.call, CHAT) for _ in range(call_count)]
    gate.wait_for(call_count)
    return gate, futures


@pytest.mark.parametrize("scope", SCOPES)
def test_burst_is_admitted_exactly_up_to_rate_limit(gateway, provider, run_in_background, scope):
    gateway.start(policy={"concurrency": 20}, **build_scope_settings(scope, {"requests": {"hour": 5}}))
    callers = create_scope_callers(scope, gateway)
    calls = [run_in_background(callers[index % len(callers)].call, CHAT) for index in range(12)]
    assert sorted(get_status_and_guard(call.result()) for call in calls) == [OK] * 5 + [(429, "requests")] * 7
    assert len(provider.requests) == 5


@pytest.mark.parametrize(
    ("window", "max_wait_seconds", "should_retry"),
    [("minute", 61, None), ("hour", 3660, "false"), ("total", 0, "false")],
)
def test_rate_refusal_is_retryable_only_if_wait_is_short(gateway, api, window, max_wait_seconds, should_retry):
    caller = gateway.start(policy={"requests": {window: 1}}).create_key()
    caller.call(api)
    refusal = caller.call(api)
    assert (get_status_and_guard(refusal), refusal.headers.get("x-should-retry")) == ((429, "requests"), should_retry)
    assert max_wait_seconds // 2 <= int(refusal.headers.get("retry-after", 0)) <= max_wait_seconds
    assert f"`requests.{window}` in [policies.chat]" in refusal.json()["error"]["message"]


def test_sliding_window_reopens_regardless_of_refusals(gateway, provider):
    caller = gateway.start(policy={"requests": {"second": 1}}).create_key()
    caller.call(CHAT)
    wait_until(lambda: get_status_and_guard(caller.call(CHAT)) == OK)
    assert len(provider.requests) == 2


def test_call_refused_by_one_scope_consumes_no_quota_in_others(gateway):
    gateway.start(policy={"requests": {"total": 1}}, limits={"requests": {"total": 2}})
    first_caller, second_caller, third_caller = (gateway.create_key(name) for name in "abc")
    assert [first_caller.call(CHAT).status_code for _ in range(3)] == [200, 429, 429]
    assert get_status_and_guard(second_caller.call(CHAT, n=2)) == (400, "choices")
    assert [second_caller.call(CHAT).status_code, third_caller.call(CHAT).status_code] == [200, 429]


def test_token_quota_limits_free_model(gateway, provider, api):
    provider.set_script(output=10**6)
    zero_prices = dict.fromkeys(provider.prices, 0)
    caller = gateway.start(policy={"tokens": {"total": 5000}}, models={api.model: zero_prices}).create_key()
    assert [get_status_and_guard(caller.call(api)) for _ in range(6)] == [OK] * 5 + [(429, "tokens")]
    assert 4900 <= provider.billed_tokens <= 5000
    usage = gateway.get_usage()
    assert (usage["input_tokens"] + usage["output_tokens"], gateway.get_spent()) == (provider.billed_tokens, 0)


def test_token_rate_below_output_limit_is_still_retryable(gateway, provider):
    provider.set_script(output=10**6)
    caller = gateway.start(policy={"tokens": {"minute": 1000}}).create_key()
    assert get_status_and_guard(caller.call(CHAT, max_tokens=1024)) == OK
    refusal = caller.call(CHAT, max_tokens=1024)
    assert (get_status_and_guard(refusal), refusal.headers.get("x-should-retry")) == ((429, "tokens"), None)
    assert 1 <= int(refusal.headers["retry-after"]) <= 61


@pytest.mark.parametrize("scope", ["key", "tenant", "deployment"])
def test_call_over_concurrency_limit_is_refused_immediately(gateway, provider, run_in_background, scope):
    gateway.configure(policy={"concurrency": 9})
    caller = gateway.start(**build_scope_settings(scope, {"concurrency": 3})).create_key(tenant="acme")
    gate, calls = occupy_slots(provider, run_in_background, caller, 3)
    assert get_status_and_guard(caller.call(CHAT)) == (429, "concurrency")
    assert get_status_and_guard(gateway.create_key("other").call(CHAT)) == (
        (429, "concurrency") if scope == "deployment" else OK
    )
    gate.open()
    assert [get_status_and_guard(call.result()) for call in calls] == [OK] * 3
    assert get_status_and_guard(caller.call(CHAT)) == OK


def test_stream_holds_slot_until_last_event(gateway, provider, api):
    gate = provider.create_gate()
    provider.enqueue_script(gate=gate, gate_after=3)
    caller = gateway.start(policy={"concurrency": 1}).create_key()
    response = caller.open_stream(api)
    assert get_status_and_guard(caller.call(api)) == (429, "concurrency")
    gate.open()
    assert api.extract_streamed_text(read_events(response)) == " word" * 5
    assert get_status_and_guard(caller.call(api)) == OK


def test_slot_is_released_for_every_outcome(gateway, provider, api, stream):
    upstream = {"concurrency": 1, "queue": 0, "breaker": False}
    caller = gateway.start(policy={"concurrency": 1}, upstreams={api.upstream: upstream}).create_key()
    failure_scripts = [
        {"status": 500},
        {"status": 524},
        {"disconnect_after": 0},
        {"disconnect_after": 1},
        {"fail_after": 2},
        {"raw_body": b"{"},
    ]
    for script in [*failure_scripts, {"ignore_max_tokens": True, "output": 50}]:
        provider.enqueue_script(**script)
        caller.call(api, stream=stream, max_tokens=10)
        assert get_status_and_guard(caller.call(api)) == OK, script
    assert gateway.get_held() == 0


def test_flooding_key_is_shed_from_queue_and_other_keys_are_served_fairly(gateway, provider, run_in_background):
    gateway.start(policy={"concurrency": 9, "wait": "25s"}, upstreams={"openai": {"concurrency": 1, "queue": 3}})
    flooding_caller = gateway.create_key("flood")
    low_rate_caller = gateway.create_key("quiet")
    gate, _ = occupy_slots(provider, run_in_background, flooding_caller)
    completed_calls = as_completed([run_in_background(flooding_caller.call, CHAT, "flood") for _ in range(4)])
    assert get_status_and_guard(next(completed_calls).result()) == QUEUE_REFUSAL
    low_rate_call = run_in_background(low_rate_caller.call, CHAT, "quiet")
    assert get_status_and_guard(next(completed_calls).result()) == QUEUE_REFUSAL
    gate.open()
    assert [get_status_and_guard(call.result()) for call in [*completed_calls, low_rate_call]] == [OK] * 3
    order = [request.body["messages"][0]["content"] for request in provider.requests[1:]]
    assert order == ["flood", "quiet", "flood"]
    assert (gateway.get_usage()["requests"], gateway.get_spent(), gateway.get_held()) == (4, provider.billed_nanos, 0)


def test_queue_timeout_releases_hold_and_quota(gateway, provider, run_in_background):
    policy = {"wait": "50ms", "requests": {"total": 2}}
    caller = gateway.start(policy=policy, upstreams={"openai": {"concurrency": 1}}).create_key()
    gate, [first_call] = occupy_slots(provider, run_in_background, caller)
    refusal = caller.call(CHAT)
    assert (get_status_and_guard(refusal), refusal.headers["retry-after"]) == (QUEUE_REFUSAL, "1")
    gate.open()
    assert [get_status_and_guard(first_call.result()), get_status_and_guard(caller.call(CHAT))] == [OK, OK]
    assert gateway.get_spent() == provider.billed_nanos


def test_call_that_disconnects_in_queue_is_not_sent_or_charged(gateway, provider, run_in_background):
    gateway.start(policy={"wait": "10m"}, upstreams={"openai": {"concurrency": 1}})
    gate, [first_call] = occupy_slots(provider, run_in_background, gateway.create_key("first"))
    with raw_http.send_request(gateway.create_key("disconnecting"), CHAT):
        wait_until(lambda: gateway.get_held(key="disconnecting"))
    wait_until(lambda: gateway.get_held(key="disconnecting") == 0)
    gate.open()
    assert get_status_and_guard(first_call.result()) == OK
    assert (len(provider.requests), gateway.get_spent(key="disconnecting")) == (1, 0)


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [([500, 502, 529], (503, "breaker")), ([500, 500, 200, 500, 500], OK), ([400, 429, 404], OK)],
    ids=["failures in a row", "a success between", "the caller's own errors"],
)
def test_breaker_opens_only_after_consecutive_provider_failures(gateway, provider, statuses, expected):
    caller = gateway.start(upstreams={"openai": {"breaker": {"failures": 3, "cooldown": "1h"}}}).create_key()
    for status in statuses:
        provider.enqueue_script(status=status)
        caller.call(CHAT)
    assert get_status_and_guard(caller.call(CHAT)) == expected
    assert len(provider.requests) == len(statuses) + (expected == OK)
    assert get_status_and_guard(caller.call(MESSAGES)) == OK


def test_breaker_closes_after_successful_probe(gateway, provider):
    caller = gateway.start(upstreams={"openai": {"breaker": {"failures": 1, "cooldown": "200ms"}}}).create_key()
    provider.enqueue_script(status=500)
    caller.call(CHAT)
    wait_until(lambda: get_status_and_guard(caller.call(CHAT)) == OK)
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(3)] == [OK] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_error_in_response_body_does_not_open_breaker_for_other_keys(gateway, provider, stream):
    caller = gateway.start(upstreams={"openai": {"breaker": {"failures": 1, "cooldown": "1h"}}}).create_key()
    error = b'{"error":{"message":"The prompt is too long."}}'
    provider.enqueue_script(raw_body=[b"data: %b\n\n" % error] if stream else error)
    assert "The prompt is too long." in caller.call(CHAT, stream=stream).text
    assert get_status_and_guard(gateway.create_key("other").call(CHAT)) == OK


def test_disabled_breaker_never_opens(gateway, provider):
    provider.set_script(status=500)
    caller = gateway.start(upstreams={"openai": {"breaker": False}}).create_key()
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(8)] == [(500, None)] * 8


def test_stream_exceeding_timeout_ends_with_error_event(gateway, provider, api):
    provider.enqueue_script(gate=provider.create_gate(), gate_after=3)
    stream_events = read_events(
        gateway.start(policy={"timeout": SHORT_POLICY_TIMEOUT}).create_key().call(api, stream=True)
    )
    assert api.extract_streamed_text(stream_events).startswith(" word")
    assert "`timeout` in [policies.chat]" in stream_events[-1]["error"]["message"]
    assert (gateway.list_calls()[0]["outcome"], gateway.get_held()) == ("timeout", 0)


@pytest.mark.parametrize(
    ("api", "header_format"),
    [(CHAT, "x-ratelimit-{field}-{meter}"), (MESSAGES, "anthropic-ratelimit-{meter}-{field}")],
    ids=["chat", "messages"],
)
def test_responses_and_refusals_report_remaining_quota_of_tightest_limits(gateway, provider, api, header_format):
    def read_quota_headers(response):
        header_fields = [(meter, field) for meter in ("requests", "tokens") for field in ("limit", "remaining")]
        quotas = [
            int(response.headers[header_format.format(meter=meter, field=field)]) for meter, field in header_fields
        ]
        return [*quotas, response.headers["x-spendstop-remaining-usd"], response.headers["x-spendstop-cost-usd"]]

    provider.set_script(input=40, output=10, headers={header_format.format(meter="requests", field="limit"): "9999"})
    policy = {"requests": {"hour": 7}, "tokens": {"hour": 9000}, "spend": {"total": 2}}
    caller = gateway.start(policy=policy, tenants={"acme": {"spend": {"total": 1}}}).create_key(tenant="acme")
    assert read_quota_headers(caller.call(api)) == [7, 6, 9000, 8950, "0.99973", "0.00027"]
    assert read_quota_headers(caller.call(api, logprobs=True)) == [7, 6, 9000, 8950, "0.99973", "0.00"]


def test_call_in_flight_is_reported_as_held(gateway, provider):
    gate = provider.create_gate()
    provider.enqueue_script(gate=gate, gate_after=2)
    caller = gateway.start(policy={"spend": {"total": 1}}).create_key()
    response = caller.open_stream(CHAT)
    held_nanos = to_nanos(response.headers["x-spendstop-held-usd"])
    assert (
        1024 * 15_000
        < held_nanos
        == gateway.get_held()
        == to_nanos(1) - to_nanos(response.headers["x-spendstop-remaining-usd"])
    )

    def get_budget_amounts():
        [quota] = [quota for quota in caller.get("/spendstop/me").json()["quotas"] if quota["meter"] == "spend"]
        return [to_nanos(quota[field]) for field in ("spent", "held", "left")]

    assert get_budget_amounts() == [0, held_nanos, to_nanos(1) - held_nanos]
    gate.open()
    response.read()
    assert get_budget_amounts() == [provider.billed_nanos, 0, to_nanos(1) - provider.billed_nanos]
