"""With `degrade`, a call gets a cheaper model or a lower output limit instead of a refusal, and a header says so."""

import pytest

from harness import CHAT, MESSAGES, PRICES, RESPONSES, get_status_and_guard, to_nanos
from operations import HIGH_LIMITS, OK

CHEAP_MODEL = "gpt-cheap"
CHEAP_PRICES = {kind: round(price / 10, 3) for kind, price in PRICES.items()}
DEGRADE_AT_HALF_BUDGET = {"spend": {"total": 0.1}, "degrade": {"past": 0.5, "model": CHEAP_MODEL}}


@pytest.fixture(autouse=True)
def cheap_model(gateway, provider):
    provider.model_prices[CHEAP_MODEL] = CHEAP_PRICES
    gateway.configure(HIGH_LIMITS, models={CHEAP_MODEL: {**CHEAP_PRICES, "context": 200_000, "max_output": 64_000}})


def get_degraded_header(response):
    return response.headers.get("x-spendstop-degraded")


def spend_six_cents(caller, provider):
    for _ in range(4):
        provider.enqueue_script(output=1000)
        assert get_degraded_header(caller.call(CHAT).raise_for_status()) is None


def test_cheaper_model_serves_at_its_price_past_budget_threshold(gateway, provider, stream):
    caller = gateway.start(DEGRADE_AT_HALF_BUDGET).create_key()
    spend_six_cents(caller, provider)
    response = caller.call(CHAT, stream=stream)
    assert (get_status_and_guard(response), get_degraded_header(response)) == (
        OK,
        f"reason=budget, model={CHEAP_MODEL}",
    )
    assert provider.requests[-1].body["model"] == gateway.list_calls()[-1]["model"] == CHEAP_MODEL
    assert gateway.get_spent() == provider.billed_nanos
    assert get_degraded_header(gateway.create_key("other").call(CHAT)) is None


def test_output_limit_is_lowered_past_budget_threshold(gateway, provider, api):
    caller = gateway.start({"spend": {"total": 0.1}, "degrade": {"past": 0.5, "output_tokens": 100}}).create_key()
    spend_six_cents(caller, provider)
    response = caller.call(api, max_tokens=1000)
    assert (get_degraded_header(response), response.headers["x-spendstop-output-cap"]) == (
        "reason=budget, output_tokens=100",
        "100",
    )
    assert api.get_max_output_tokens(provider.requests[-1].body) == 100


def test_unchanged_call_has_no_degraded_header(gateway, provider):
    caller = gateway.start({"spend": {"total": 0.1}, "degrade": {"past": 0.5, "output_tokens": 100}}).create_key()
    spend_six_cents(caller, provider)
    assert get_degraded_header(caller.call(CHAT, max_tokens=50)) is None


@pytest.mark.parametrize("table", ["limits", "tenants", "upstreams"])
def test_threshold_applies_to_every_budget_of_call(gateway, provider, table):
    budget = {"spend": {"total": 0.1}}
    budgets = {"limits": budget, "tenants": {"acme": budget}, "upstreams": {"openai": budget}}
    caller = gateway.start({"degrade": DEGRADE_AT_HALF_BUDGET["degrade"]}, **{table: budgets[table]}).create_key(
        tenant="acme"
    )
    spend_six_cents(caller, provider)
    assert get_degraded_header(caller.call(CHAT)) == f"reason=budget, model={CHEAP_MODEL}"


def test_call_exceeding_budget_is_degraded_before_threshold(gateway):
    response = gateway.start(DEGRADE_AT_HALF_BUDGET | {"spend": {"total": 0.002}}).create_key().call(CHAT)
    assert (get_status_and_guard(response), get_degraded_header(response)) == (
        OK,
        f"reason=budget, model={CHEAP_MODEL}",
    )


def test_degraded_calls_stay_within_budget(gateway, provider, run_in_background):
    provider.set_script(output=1024)
    caller = gateway.start(DEGRADE_AT_HALF_BUDGET | {"spend": {"total": 0.05}}).create_key()
    responses = [call.result() for call in [run_in_background(caller.call, CHAT) for _ in range(40)]]
    assert {get_status_and_guard(response) for response in responses} == {OK, (402, "spend")}
    assert to_nanos("0.049") < provider.billed_nanos == gateway.get_spent() <= to_nanos("0.05")
    assert not any(get_degraded_header(response) for response in responses if response.is_error)


def test_call_under_load_goes_to_upstream_of_cheaper_model(gateway, provider, run_in_background):
    default_upstream = gateway.settings["upstreams"]["openai"]
    upstreams = {
        "openai": {"concurrency": 1, "models": [CHAT.model]},
        "small": default_upstream | {"models": [CHEAP_MODEL]},
    }
    caller = gateway.start({"degrade": {"under_load": True, "model": CHEAP_MODEL}}, upstreams=upstreams).create_key()
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    first_call = run_in_background(caller.call, CHAT)
    gate.wait_for()
    assert get_degraded_header(caller.call(CHAT)) == f"reason=load, model={CHEAP_MODEL}"
    gate.open()
    assert [get_degraded_header(first_call.result()), get_degraded_header(caller.call(CHAT))] == [None, None]
    assert gateway.get_spent() == provider.billed_nanos


def test_model_is_never_replaced_by_more_expensive_model(gateway, provider):
    gateway.configure(models={"gpt-tiny": {"input": 0.01, "output": 0.01, "context": 9000, "max_output": 2000}})
    caller = gateway.start(DEGRADE_AT_HALF_BUDGET).create_key()
    spend_six_cents(caller, provider)
    assert (get_degraded_header(caller.call(CHAT, model="gpt-tiny")), provider.requests[-1].body["model"]) == (
        None,
        "gpt-tiny",
    )


def test_call_is_not_degraded_when_cheaper_model_lacks_its_api(gateway, provider):
    caller = gateway.start(DEGRADE_AT_HALF_BUDGET).create_key()
    spend_six_cents(caller, provider)
    response = caller.call(MESSAGES)
    assert (get_status_and_guard(response), get_degraded_header(response), provider.requests[-1].body["model"]) == (
        OK,
        None,
        MESSAGES.model,
    )


def test_call_is_not_degraded_when_cheaper_model_is_unavailable(gateway, provider):
    """The cheaper model's breaker is open, and the budget still covers the requested model."""
    default_upstream = gateway.settings["upstreams"]["openai"]
    small_upstream = default_upstream | {"models": [CHEAP_MODEL], "breaker": {"failures": 1, "cooldown": "1h"}}
    caller = gateway.start(
        DEGRADE_AT_HALF_BUDGET, upstreams={"openai": {"models": [CHAT.model]}, "small": small_upstream}
    ).create_key()
    provider.enqueue_script(status=500)
    caller.call(CHAT, model=CHEAP_MODEL)
    spend_six_cents(caller, provider)
    response = caller.call(CHAT)
    assert (get_status_and_guard(response), get_degraded_header(response)) == (OK, None)


def test_stored_conversation_keeps_its_model(gateway, provider):
    caller = gateway.start(DEGRADE_AT_HALF_BUDGET).create_key()
    response_id = caller.call(RESPONSES).json()["id"]
    spend_six_cents(caller, provider)
    assert get_status_and_guard(caller.call(RESPONSES, previous_response_id=response_id)) == OK
    assert provider.requests[-1].body["model"] == RESPONSES.model


def test_disallowed_model_is_refused_instead_of_replaced(gateway, provider):
    caller = gateway.start(DEGRADE_AT_HALF_BUDGET | {"models": [CHAT.model, CHEAP_MODEL]}).create_key()
    spend_six_cents(caller, provider)
    assert get_status_and_guard(caller.call(CHAT, model="gpt-5")) == (403, "models")


@pytest.mark.parametrize(
    ("policy", "expected_error"),
    [
        ({"degrade": {"past": 0.5}}, "set both a trigger"),
        ({"degrade": {"model": CHEAP_MODEL}}, "set both a trigger"),
        ({"degrade": {"past": 80, "model": CHEAP_MODEL}}, "not a share"),
        ({"degrade": {"past": 0.5, "model": "gpt-unpriced"}}, "has no price"),
        ({"degrade": {"past": 0.5, "model": "gemini-2.5-flash"}}, "no upstream has"),
        (DEGRADE_AT_HALF_BUDGET | {"models": [CHAT.model]}, "not in this policy's `models`"),
    ],
)
def test_invalid_degrade_settings_fail_check(gateway, policy, expected_error):
    result = gateway.configure(policy).run_cli("check", check=False)
    assert result.returncode == 1
    assert expected_error in result.stderr
