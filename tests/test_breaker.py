"""The circuit breaker opens on consecutive upstream failures and allows one probe. A caller cannot open it."""

import pytest

import raw_http
from harness import CHAT, MESSAGES, SHORT_POLICY_TIMEOUT, get_status_and_guard, wait_until
from operations import HIGH_LIMITS, OK, get_error_message, get_upstream_status, reload_settings

BREAKER_REFUSAL = (503, "breaker")
# The cooldown must be long enough for a few calls to be refused, even on a busy machine.
COOLDOWN = "6s"


def start_with_breaker(gateway, cooldown="1h", kind="openai", **settings):
    upstream = {"kind": kind, "breaker": {"failures": 3, "cooldown": cooldown}}
    return gateway.start(HIGH_LIMITS, upstreams={"openai": upstream}, **settings).create_key()


def inject_failures(caller, provider, failure_count=3, **failure):
    for _ in range(failure_count):
        provider.enqueue_script(**failure or {"status": 500})
        assert get_status_and_guard(caller.call(CHAT, stream=True)) != BREAKER_REFUSAL


def wait_for_admission(caller):
    return wait_until(lambda: (result := get_status_and_guard(caller.call(CHAT))) != BREAKER_REFUSAL and result)


@pytest.mark.parametrize(
    "failure", [{"status": 500}, {"status": 502}, {"disconnect_after": 0}, {"disconnect_after": 2}], ids=str
)
def test_consecutive_failures_open_breaker_for_every_key(gateway, provider, failure):
    inject_failures(start_with_breaker(gateway), provider, **failure)
    other_caller = gateway.create_key("other")
    spent_nanos = gateway.get_spent()
    response = other_caller.call(CHAT)
    assert (get_status_and_guard(response), len(provider.requests), gateway.get_spent()) == (
        BREAKER_REFUSAL,
        3,
        spent_nanos,
    )
    assert 3500 < int(response.headers["retry-after"]) <= 3600
    assert "[upstreams.openai]" in get_error_message(response)
    assert get_upstream_status(gateway)["breaker_open"]
    assert get_status_and_guard(other_caller.call(MESSAGES)) == OK


def test_warning_is_logged_when_circuit_breaker_opens(gateway, provider):
    inject_failures(start_with_breaker(gateway), provider)
    gateway.stop()
    assert [line for line in gateway.output.splitlines() if "breaker" in line.partition("WARN")[2]]


def test_success_resets_failure_count(gateway, provider):
    caller = gateway.start(upstreams={"openai": {"breaker": {"failures": 3, "failure_rate": 1}}}).create_key()
    for _ in range(3):
        inject_failures(caller, provider, failure_count=2)
        assert get_status_and_guard(caller.call(CHAT)) == OK


def test_failure_rate_opens_breaker_without_consecutive_failures(gateway, provider):
    caller = start_with_breaker(gateway)
    provider.set_script_factory(lambda _: {"status": 500 if len(provider.requests) % 2 else 200})
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(16)][-1] == BREAKER_REFUSAL


def test_error_events_after_output_open_breaker_only_for_their_key(gateway, provider):
    failing_caller = start_with_breaker(gateway)
    inject_failures(failing_caller, provider, fail_after=2)
    assert get_status_and_guard(failing_caller.call(CHAT)) == BREAKER_REFUSAL
    assert get_status_and_guard(gateway.create_key("other").call(CHAT)) == OK


def test_single_probe_is_sent_and_its_success_closes_breaker(gateway, provider, run_in_background):
    caller = start_with_breaker(gateway, cooldown=COOLDOWN)
    inject_failures(caller, provider)
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    probe = run_in_background(wait_for_admission, caller)
    gate.wait_for()
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(3)] == [BREAKER_REFUSAL] * 3
    gate.open()
    assert [probe.result(), get_status_and_guard(caller.call(CHAT)), get_status_and_guard(caller.call(CHAT))] == [
        OK
    ] * 3


def test_failed_probe_reopens_breaker(gateway, provider):
    caller = start_with_breaker(gateway, cooldown=COOLDOWN)
    provider.set_script(status=500)
    inject_failures(caller, provider)
    assert [wait_for_admission(caller), get_status_and_guard(caller.call(CHAT)), len(provider.requests)] == [
        (500, None),
        BREAKER_REFUSAL,
        4,
    ]


def test_abandoned_probe_does_not_keep_breaker_open(gateway, provider):
    caller = start_with_breaker(
        gateway, cooldown="300ms", policies={"short-timeout": {"timeout": SHORT_POLICY_TIMEOUT}}
    )
    inject_failures(caller, provider)
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    assert wait_for_admission(gateway.create_key("short-timeout", policy="short-timeout")) == (504, "timeout")
    gate.wait_for()
    assert wait_for_admission(caller) == OK


@pytest.mark.parametrize("failure", [{"status": 400}, {"status": 404}, {"status": 429}], ids=str)
def test_client_errors_do_not_open_breaker(gateway, provider, failure):
    inject_failures(start_with_breaker(gateway), provider, failure_count=5, **failure)
    assert get_status_and_guard(gateway.create_key("other").call(CHAT)) == OK


def test_short_policy_timeouts_do_not_open_breaker_for_other_keys(gateway, provider):
    default_caller = start_with_breaker(gateway, policies={"short-timeout": {"timeout": "100ms"}})
    provider.set_script(gate=provider.create_gate())
    for name in "ab":
        short_timeout_caller = gateway.create_key(name, policy="short-timeout")
        assert [get_status_and_guard(short_timeout_caller.call(CHAT)) for _ in range(3)] == [(504, "timeout")] * 3
    provider.set_script()
    assert get_status_and_guard(default_caller.call(CHAT)) == OK


def test_client_disconnects_do_not_open_breaker(gateway, provider, stream):
    caller = start_with_breaker(gateway, policies={"chat": {"on_disconnect": "cancel"}})
    provider.set_script(gate=(gate := provider.create_gate()), gate_after=2 if stream else 0)
    for call_count in range(1, 5):
        with raw_http.send_request(caller, CHAT, stream=stream):
            gate.wait_for(call_count)
    gateway.wait_until_settled()
    provider.set_script()
    assert get_status_and_guard(caller.call(CHAT)) == OK


def test_self_hosted_failures_from_one_key_open_breaker_only_for_that_key(gateway, provider):
    failing_caller = start_with_breaker(gateway, kind="vllm")
    inject_failures(failing_caller, provider)
    assert get_status_and_guard(failing_caller.call(CHAT)) == BREAKER_REFUSAL
    assert get_status_and_guard(gateway.create_key("other").call(CHAT)) == OK


def test_self_hosted_failures_from_several_keys_open_breaker_for_all(gateway, provider):
    inject_failures(start_with_breaker(gateway, kind="vllm"), provider, failure_count=2)
    inject_failures(gateway.create_key("second"), provider, failure_count=1)
    assert get_status_and_guard(gateway.create_key("third").call(CHAT)) == BREAKER_REFUSAL


def test_reload_keeps_breaker_open_for_unchanged_upstream(gateway, provider):
    caller = start_with_breaker(gateway)
    inject_failures(caller, provider)
    reload_settings(gateway, {"output_tokens": 500})
    assert get_status_and_guard(caller.call(CHAT)) == BREAKER_REFUSAL


def test_breaker_can_be_disabled(gateway, provider):
    caller = gateway.start(upstreams={"openai": {"breaker": False}}).create_key()
    inject_failures(caller, provider, failure_count=10)
    assert get_status_and_guard(caller.call(CHAT)) == OK
