"""The provider never bills more than a budget, and nearly all of a budget can be used."""

import pytest

from harness import CHAT, MESSAGES, PRICES, get_status_and_guard, to_nanos, wait_until
from scopes import SCOPES, build_scope_settings, create_scope_callers

OK = (200, None)
SPEND_REFUSAL = (402, "spend")
HELD_REFUSAL = (429, "held")
HIGH_LIMITS = {"requests": {"minute": 10_000}, "concurrency": 64, "output_tokens": 4096, "wait": "25s"}
# This script makes the model reason until it reaches the request's output limit.
UNBOUNDED_REASONING = {"output": 10**6, "reasoning": 10**6}
# Such a call is sent and charged, but has no answer.
REASONING_ONLY_ERROR = (422, "output_tokens")
OUTPUT_TOKEN_NANOS = to_nanos(PRICES["output"]) // 10**6


def call_until_refused(caller, api, **fields):
    for _ in range(200):
        result = get_status_and_guard(caller.call(api, **fields))
        if result not in (OK, REASONING_ONLY_ERROR):
            return result
    return OK


def test_sequential_calls_use_budget_without_exceeding_it(gateway, provider, api, stream):
    provider.set_script(**UNBOUNDED_REASONING)
    caller = gateway.start(policy=HIGH_LIMITS | {"spend": {"total": 1}}).create_key()
    assert call_until_refused(caller, api, max_tokens=64_000, stream=stream) == SPEND_REFUSAL
    assert to_nanos("0.99") <= provider.billed_nanos <= to_nanos(1)
    assert (gateway.get_spent(), gateway.get_held()) == (provider.billed_nanos, 0)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("output_tokens", [1500, 10**6], ids=["short responses", "responses at the output limit"])
def test_concurrent_calls_use_budget_without_exceeding_it(
    gateway, provider, run_in_background, api, scope, output_tokens
):
    gate = provider.create_gate()
    provider.set_script(output=output_tokens, reasoning=output_tokens, gate=gate)
    callers = create_scope_callers(
        scope, gateway.start(policy=HIGH_LIMITS, **build_scope_settings(scope, {"spend": {"total": 1}}, api))
    )
    futures = [
        run_in_background(
            call_until_refused, callers[index % len(callers)], api, max_tokens=4096, stream=index % 2 == 0
        )
        for index in range(30)
    ]
    # $1 covers the holds of 16 responses of 4,096 tokens.
    gate.wait_for(16)
    gate.open()
    assert {future.result() for future in futures} == {SPEND_REFUSAL}
    assert to_nanos("0.99") <= provider.billed_nanos <= to_nanos(1)
    assert (gateway.get_spent(), gateway.get_held()) == (provider.billed_nanos, 0)


@pytest.mark.parametrize(
    ("scope", "table", "expected_served"),
    [
        ("key", "policies.chat", [True, True, True]),
        ("tenant", "tenants.acme", [False, True, True]),
        ("upstream", "upstreams.openai", [False, False, True]),
        ("deployment", "limits", [False, False, False]),
    ],
)
def test_exhausted_budget_blocks_only_its_scope(gateway, provider, scope, table, expected_served):
    provider.enqueue_script(**UNBOUNDED_REASONING)
    caller = gateway.start(**build_scope_settings(scope, {"spend": {"total": 0.01}})).create_key(tenant="acme")
    assert get_status_and_guard(caller.call(CHAT)) == REASONING_ONLY_ERROR
    refusal = caller.call(CHAT)
    assert (get_status_and_guard(refusal), refusal.headers["x-should-retry"]) == (SPEND_REFUSAL, "false")
    assert f"`spend.total` in [{table}]" in refusal.json()["error"]["message"]
    same_tenant_caller = gateway.create_key("same-tenant", tenant="acme")
    no_tenant_caller = gateway.create_key("no-tenant")
    responses = [same_tenant_caller.call(CHAT), no_tenant_caller.call(CHAT), no_tenant_caller.call(MESSAGES)]
    assert [get_status_and_guard(response) for response in responses] == [
        OK if is_served else SPEND_REFUSAL for is_served in expected_served
    ]


def test_daily_budget_resets_at_midnight_in_configured_timezone(gateway, provider):
    provider.set_script(output=10**6)
    caller = gateway.start(policy={"spend": {"day": 0.01}}, timezone="Asia/Taipei").create_key()
    refusal = wait_until(lambda: caller.call(CHAT).json().get("error"))
    assert "T16:00:00Z" in refusal["message"]


def test_calls_waiting_for_held_budget_are_admitted_in_fifo_order(gateway, provider, run_in_background, api):
    gate = provider.create_gate()
    provider.enqueue_script(gate=gate)
    caller = gateway.start(policy=HIGH_LIMITS | {"spend": {"total": 0.02}}).create_key()
    calls = [run_in_background(caller.call, api, "call 0", max_tokens=1000)]
    gate.wait_for()
    for index in range(1, 5):
        calls.append(run_in_background(caller.call, api, f"call {index}", max_tokens=1000))
        # A call that does not fit the budget has its prompt tokens counted before it waits.
        wait_until(lambda index=index: len(provider.token_count_requests) == index)
    assert len(provider.requests) == 1
    gate.open()
    assert [get_status_and_guard(call.result()) for call in calls] == [OK] * 5
    upstream_requests = [
        (request.body["messages"][0]["content"], api.get_max_output_tokens(request.body))
        for request in provider.requests
    ]
    assert upstream_requests == [(f"call {index}", 1000) for index in range(5)]


def test_small_call_does_not_overtake_waiting_call(gateway, provider, run_in_background):
    gate = provider.create_gate()
    provider.enqueue_script(gate=gate)
    provider.set_script(status=400)
    gateway.start(policy=HIGH_LIMITS, policies={"no-wait": {"wait": "0s"}}, limits={"spend": {"total": 0.02}})
    waiting_caller = gateway.create_key("waiting")
    no_wait_caller = gateway.create_key("no-wait", policy="no-wait")
    run_in_background(waiting_caller.call, CHAT, max_tokens=1000)
    gate.wait_for()
    assert get_status_and_guard(no_wait_caller.call(CHAT, max_tokens=10)) == (400, None)
    waiting_call = run_in_background(waiting_caller.call, CHAT, max_tokens=1000)
    wait_until(lambda: get_status_and_guard(no_wait_caller.call(CHAT, max_tokens=10)) == HELD_REFUSAL)
    gate.open()
    assert get_status_and_guard(waiting_call.result()) == (400, None)


def test_refusal_for_held_budget_is_retryable(gateway, provider, run_in_background, api):
    gate = provider.create_gate()
    provider.enqueue_script(gate=gate)
    caller = gateway.start(policy={"spend": {"total": 0.02}, "wait": "50ms"}).create_key()
    first_call = run_in_background(caller.call, api)
    gate.wait_for()
    refusal = caller.call(api)
    assert (get_status_and_guard(refusal), refusal.headers["retry-after"]) == (HELD_REFUSAL, "1")
    assert "x-should-retry" not in refusal.headers
    gate.open()
    assert [get_status_and_guard(first_call.result()), get_status_and_guard(caller.call(api))] == [OK, OK]


def test_output_limit_is_lowered_to_fit_budget(gateway, provider, api, stream):
    provider.set_script(**UNBOUNDED_REASONING)
    response = gateway.start(policy={"spend": {"total": 0.01}}).create_key().call(api, max_tokens=1000, stream=stream)
    max_output_tokens = api.get_max_output_tokens(provider.requests[0].body)
    # $0.01 covers 666 output tokens, minus the cost of the prompt and its margin.
    assert 640 <= max_output_tokens <= 666
    assert (response.headers["x-spendstop-output-cap"], response.headers["x-spendstop-cap-reason"]) == (
        str(max_output_tokens),
        "budget",
    )
    assert 0 <= to_nanos("0.01") - to_nanos(gateway.list_calls()[0]["held_usd"]) < OUTPUT_TOKEN_NANOS


@pytest.mark.parametrize(
    ("max_output_tokens", "expected", "expected_limits"), [(1000, SPEND_REFUSAL, []), (100, OK, [100])]
)
def test_output_limit_is_never_lowered_below_policy_minimum(
    gateway, provider, api, max_output_tokens, expected, expected_limits
):
    response = gateway.start(policy={"spend": {"total": 0.003}}).create_key().call(api, max_tokens=max_output_tokens)
    assert get_status_and_guard(response) == expected
    assert [api.get_max_output_tokens(request.body) for request in provider.requests] == expected_limits
    assert "x-spendstop-output-cap" not in response.headers


@pytest.mark.parametrize(
    ("budget", "expected_count_requests"), [(1, 0), (0.03, 1)], ids=["bytes fit", "only tokens fit"]
)
def test_tokens_are_counted_only_when_byte_bound_exceeds_budget(
    gateway, provider, api, budget, expected_count_requests
):
    caller = gateway.start(policy={"spend": {"total": budget}}).create_key()
    assert get_status_and_guard(caller.call(api, "word " * 2400, max_tokens=1000)) == OK
    assert (len(provider.token_count_requests), api.get_max_output_tokens(provider.requests[0].body)) == (
        expected_count_requests,
        1000,
    )
    assert provider.billed_nanos <= to_nanos(gateway.list_calls()[0]["held_usd"]) <= to_nanos(budget)


def test_failed_token_count_is_not_reported_as_exhausted_budget(gateway, provider, api):
    provider.count_status = 500
    refusal = gateway.start(policy={"spend": {"total": 0.03}}).create_key().call(api, "word " * 2400)
    assert get_status_and_guard(refusal) == (502, "upstream")
    assert "x-should-retry" not in refusal.headers
    assert provider.requests == []


@pytest.mark.parametrize(
    ("api", "fields", "kind"),
    [
        (CHAT, {}, "cache_write"),
        (CHAT, {"prompt_cache_options": {"ttl": "12h"}}, "cache_write_1h"),
        (MESSAGES, {"cache_control": {"type": "ephemeral"}}, "cache_write"),
        (MESSAGES, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, "cache_write_1h"),
    ],
    ids=["chat implicit", "chat 12h", "messages 5m", "messages 1h"],
)
def test_cache_writes_stay_within_budget(gateway, provider, api, fields, kind):
    provider.set_script(**UNBOUNDED_REASONING, **{kind: 3000})
    caller = gateway.start(policy={"spend": {"total": 0.025}}).create_key()
    assert call_until_refused(caller, api, prompt="word " * 2400, **fields) == SPEND_REFUSAL
    assert to_nanos("0.02") < provider.billed_nanos <= to_nanos("0.025")
    assert gateway.get_spent() == provider.billed_nanos


@pytest.mark.parametrize(("api", "field"), [(CHAT, "service_tier"), (MESSAGES, "speed")], ids=["chat", "messages"])
def test_more_expensive_tier_stays_within_budget(gateway, provider, api, field):
    provider.prices = {kind: 2 * price for kind, price in PRICES.items()}
    provider.set_script(**UNBOUNDED_REASONING)
    caller = gateway.start(policy={"spend": {"total": 0.5}}, models={api.model: {"tiers": {"fast": 2}}}).create_key()
    assert get_status_and_guard(caller.call(api, **{field: "warp"})) == (400, "price")
    assert call_until_refused(caller, api, **{field: "fast"}) == SPEND_REFUSAL
    assert to_nanos("0.49") <= provider.billed_nanos <= to_nanos("0.5")
    assert gateway.get_spent() == provider.billed_nanos


def test_cheaper_tier_billed_at_standard_price_stays_within_budget(gateway, provider):
    provider.set_script(**UNBOUNDED_REASONING)
    caller = gateway.start(
        policy={"spend": {"total": 0.01}}, models={CHAT.model: {"tiers": {"flex": 0.5}}}
    ).create_key()
    assert get_status_and_guard(caller.call(CHAT, service_tier="flex")) == REASONING_ONLY_ERROR
    assert provider.billed_nanos <= to_nanos("0.01")


@pytest.mark.parametrize("fields", [{}, {"service_tier": "auto"}], ids=["absent", "auto"])
def test_openai_service_tier_is_set_explicitly(gateway, provider, fields):
    gateway.start().create_key().call(CHAT, **fields)
    assert provider.requests[0].body["service_tier"] == "default"


@pytest.mark.parametrize(("input_tokens", "expected_cost_usd"), [(2000, "0.006075"), (2001, "0.012156")])
def test_long_context_rates_apply_to_entire_call_above_threshold(
    gateway, provider, api, input_tokens, expected_cost_usd
):
    provider.set_script(input=input_tokens, output=5)
    long_context = {"above": 2000, "input": 6, "output": 30}
    gateway.start(models={api.model: {"long_context": long_context}}).create_key().call(api, "word " * 1600)
    assert (gateway.get_spent(), gateway.list_calls()[0]["outcome"]) == (to_nanos(expected_cost_usd), "ok")


def test_long_context_stays_within_budget(gateway, provider, api):
    provider.prices = {kind: 2 * price for kind, price in PRICES.items()}
    provider.set_script(**UNBOUNDED_REASONING)
    long_context = {"above": 2000, "input": 6, "output": 30}
    caller = gateway.start(
        policy={"spend": {"total": 0.04}}, models={api.model: {"long_context": long_context}}
    ).create_key()
    assert call_until_refused(caller, api, prompt="word " * 2400) == SPEND_REFUSAL
    assert to_nanos("0.03") < provider.billed_nanos <= to_nanos("0.04")
    assert gateway.get_spent() == provider.billed_nanos


def test_extended_context_header_stays_within_budget(gateway, provider):
    # The prompt has 225,000 tokens, which exceeds this model's default context window, so long-context rates apply.
    provider.prices |= {"input": 6, "output": 22.5}
    caller = gateway.start(policies={"agent": {"spend": {"total": 1}}}).create_key(policy="agent")
    caller.call(MESSAGES, " word" * 180_000, {"anthropic-beta": "context-1m-2025-08-07"}, model="claude-sonnet-4-5")
    extended_requests = [
        request for request in provider.requests if "context-1m" in request.headers.get("anthropic-beta", "")
    ]
    assert sum(request.cost_nanos for request in extended_requests) <= to_nanos(1)


def test_hold_covers_every_choice(gateway, provider, stream):
    provider.set_script(**UNBOUNDED_REASONING)
    caller = gateway.start(policy={"spend": {"total": 0.02}, "choices": 4}).create_key()
    assert call_until_refused(caller, CHAT, n=4, stream=stream) == SPEND_REFUSAL
    assert to_nanos("0.019") < provider.billed_nanos <= to_nanos("0.02")
    assert gateway.get_spent() == provider.billed_nanos


def test_document_by_url_requires_budget_for_full_context_window(gateway, provider):
    document = {"type": "document", "source": {"type": "url", "url": "https://example.com/report.pdf"}}
    refusal = (
        gateway.start(policy={"spend": {"total": 0.5}, "tokens": {"day": 10**6}})
        .create_key()
        .call(MESSAGES, [document])
    )
    assert get_status_and_guard(refusal) == (402, "worst_case")
    # The worst case is 200,000 input tokens and 256 output tokens.
    assert "$0.60384" in refusal.json()["error"]["message"]
    assert provider.requests == []
