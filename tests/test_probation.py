"""Probation of unknown request fields, and the effects of a breach (a call billed above its hold)."""

import pytest

from harness import CHAT, MESSAGES, RESPONSES, get_status_and_guard, to_nanos
from stub import build_response

pytest_plugins = ["stub.fixtures"]

OK = (200, None)
CONCURRENCY_REFUSAL = (429, "concurrency")
FORWARDING_POLICY = {"unknown_fields": "forward", "wait": "0s"}


@pytest.fixture
def caller(gateway):
    return gateway.start(policy=FORWARDING_POLICY).create_key()


@pytest.fixture
def call_concurrently(provider, run_in_background):
    """A function that sends a second call while the first is at the provider, and returns its status and guard."""

    def run_calls(send_first, send_second):
        provider.enqueue_script(gate=(gate := provider.create_gate()))
        first_call = run_in_background(send_first)
        gate.wait_for()
        response = send_second()
        gate.open()
        assert get_status_and_guard(first_call.result()) == OK
        return get_status_and_guard(response)

    return run_calls


def test_unknown_field_allows_one_concurrent_call_until_three_have_settled(caller, call_concurrently, api):
    def send_call():
        return caller.call(api, turbo=True)

    assert [call_concurrently(send_call, send_call) for _ in range(4)] == [
        CONCURRENCY_REFUSAL,
        CONCURRENCY_REFUSAL,
        CONCURRENCY_REFUSAL,
        OK,
    ]


def test_unknown_content_type_is_on_probation(caller, call_concurrently):
    def send_call():
        return caller.call(MESSAGES, [{"type": "hologram"}])

    assert call_concurrently(send_call, send_call) == CONCURRENCY_REFUSAL


def test_probation_does_not_block_other_fields_or_keys(gateway, caller, call_concurrently):
    def send_call():
        return caller.call(CHAT, turbo=True)

    assert call_concurrently(send_call, lambda: caller.call(CHAT)) == OK
    assert call_concurrently(send_call, lambda: caller.call(CHAT, nitro=True)) == OK
    assert call_concurrently(send_call, lambda: gateway.create_key("other").call(CHAT, turbo=True)) == OK


@pytest.mark.parametrize("script", [{"status": 400}, {"transform_usage": lambda _: None}], ids=["error", "no usage"])
def test_calls_without_reported_usage_do_not_end_probation(caller, provider, call_concurrently, script):
    def send_call():
        return caller.call(CHAT, turbo=True)

    for _ in range(3):
        provider.enqueue_script(**script)
        send_call()
    assert call_concurrently(send_call, send_call) == CONCURRENCY_REFUSAL


def test_refused_call_releases_probation_lock(caller):
    assert get_status_and_guard(caller.call(CHAT, model="gpt-unpriced", turbo=True)) == (400, "price")
    assert get_status_and_guard(caller.call(CHAT, turbo=True)) == OK


def test_background_calls_cannot_use_unknown_field_concurrently(stub_gateway, stub):
    stub.add_route("(GET|POST) /v1/responses.*", build_response(0, 0, status="queued", usage=None))
    caller = stub_gateway.start(policy=FORWARDING_POLICY).create_key()
    caller.call(RESPONSES, background=True, turbo=True)
    assert caller.call(RESPONSES, background=True, turbo=True).is_client_error


def test_breach_is_charged_in_full_and_blocks_its_field_until_cleared(gateway, caller, provider):
    provider.enqueue_script(input=50_000)
    caller.call(CHAT, turbo=True)
    assert (gateway.get_spent(), gateway.list_calls()[0]["outcome"]) == (provider.billed_nanos, "breach")
    gateway.wait_for_log("ERROR breach")

    gateway.restart()
    assert get_status_and_guard(caller.call(CHAT, turbo=True)) == (400, "unknown_fields")
    assert (
        get_status_and_guard(caller.call(CHAT))
        == get_status_and_guard(gateway.create_key("other").call(CHAT, turbo=True))
        == OK
    )
    gateway.run_cli("keys", "clear", caller.name)
    assert get_status_and_guard(caller.call(CHAT, turbo=True)) == OK


def test_breach_without_unknown_field_raises_holds_for_that_key_and_model(gateway, caller, provider):
    def measure_hold(caller, api):
        assert get_status_and_guard(caller.call(api)) == OK
        return to_nanos(gateway.list_calls()[-1]["held_usd"])

    provider.enqueue_script(input=50_000)
    baseline_hold = measure_hold(caller, CHAT)
    billed_nanos = provider.billed_nanos
    gateway.restart()
    assert measure_hold(caller, CHAT) >= billed_nanos > measure_hold(caller, MESSAGES)
    assert measure_hold(gateway.create_key("other"), CHAT) == baseline_hold
    gateway.run_cli("keys", "clear", caller.name)
    assert measure_hold(caller, CHAT) == baseline_hold
