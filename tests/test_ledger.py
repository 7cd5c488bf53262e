"""Every call is charged exactly once: its usage if that is known, and otherwise an upper bound on its cost."""

import resource
import signal
from contextlib import contextmanager

import pytest

import raw_http
from harness import CHAT, MESSAGES, SHORT_POLICY_TIMEOUT, Usage, get_status_and_guard, read_events, to_nanos, wait_until

OK = (200, None)


def get_charge_and_hold(gateway):
    """Returns ((cost, is_exact), hold) for the first call in the log."""
    call = gateway.list_calls()[0]
    return (to_nanos(call["cost_usd"]), call["exact"]), to_nanos(call["held_usd"])


def assert_charged_upper_bound(gateway, provider):
    (cost, is_exact), hold = get_charge_and_hold(gateway)
    assert 0 < provider.billed_nanos <= cost <= hold
    assert (is_exact, to_nanos(gateway.get_usage()["bounded_usd"]), gateway.get_spent(), gateway.get_held()) == (
        False,
        cost,
        cost,
        0,
    )


@contextmanager
def simulate_full_disk(gateway):
    original_limits = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (0, original_limits[1]))
    yield
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, original_limits)


requires_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit another process")


def test_reported_usage_is_charged_exactly(gateway, provider, api, stream):
    provider.set_script(input=101, cache_read=53, cache_write=17, output=29, reasoning=11)
    gateway.start().create_key().call(api, stream=stream)
    assert get_charge_and_hold(gateway)[0] == (31 * 3000 + 53 * 300 + 17 * 3750 + 29 * 15_000, True)
    assert (gateway.get_spent(), gateway.get_held()) == (provider.billed_nanos, 0)


def test_cache_writes_in_router_specific_field_are_charged(gateway, provider):
    usage = {"prompt_tokens": 50, "completion_tokens": 5, "cache_creation_input_tokens": 40}
    provider.set_script(input=50, cache_write=40, transform_usage=lambda _: usage)
    gateway.start().create_key().call(CHAT)
    assert gateway.get_spent() == provider.billed_nanos


def test_charge_with_assumed_region_is_not_marked_exact(gateway, provider):
    gateway.start(models={MESSAGES.model: {"regions": {"us": 1.1}}}).create_key().call(MESSAGES)
    assert get_charge_and_hold(gateway)[0] in [(provider.billed_nanos, True), (provider.billed_nanos * 11 // 10, False)]


@pytest.mark.parametrize(
    ("usage", "expected_usage"),
    [
        ({"total_tokens": 90}, Usage(input=50, output=40)),
        ({"completion_tokens_details": {"reasoning_tokens": 30}}, Usage(input=50, output=40)),
        ({"prompt_tokens_details": {"cached_tokens": 60}}, Usage(input=50, cache_read=60, output=10)),
    ],
    ids=["total above its parts", "reasoning above output", "cache above prompt"],
)
def test_inconsistent_usage_is_charged_at_most_expensive_interpretation(
    gateway, provider, stream, usage, expected_usage
):
    provider.set_script(transform_usage=lambda _: {"prompt_tokens": 50, "completion_tokens": 10} | usage)
    gateway.start().create_key().call(CHAT, stream=stream)
    assert get_charge_and_hold(gateway)[0] == (expected_usage.compute_cost(), False)


@pytest.mark.parametrize("token_count", [None, 0, -7, "many", 10**30])
def test_missing_or_impossible_usage_is_charged_as_hold(gateway, provider, api, stream, token_count):
    usage_fields = ["prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"]
    provider.set_script(
        transform_usage=lambda _: None if token_count is None else dict.fromkeys(usage_fields, token_count)
    )
    assert get_status_and_guard(gateway.start().create_key().call(api, stream=stream)) == OK
    charge, hold = get_charge_and_hold(gateway)
    assert charge == (hold, False)


def test_unsent_call_costs_nothing(gateway, unreachable_url):
    assert get_status_and_guard(
        gateway.start(upstreams={"openai": {"url": f"{unreachable_url}/v1"}}).create_key().call(CHAT)
    ) == (502, "upstream")
    assert (get_charge_and_hold(gateway)[0], gateway.get_held()) == ((0, True), 0)


@pytest.mark.parametrize("status", [400, 429, 500, 529])
def test_provider_error_is_relayed_and_costs_nothing(gateway, provider, api, status):
    provider.set_script(status=status)
    response = gateway.start().create_key().call(api)
    assert (get_status_and_guard(response), response.json()) == ((status, None), api.build_error("scripted failure"))
    assert (get_charge_and_hold(gateway)[0], gateway.get_held(), len(provider.requests)) == ((0, True), 0, 1)


@pytest.mark.parametrize(
    "failure_script",
    [{"status": 502}, {"status": 504}, {"status": 524}, {"disconnect_after": 0}],
    ids=["502", "504", "524", "no response"],
)
def test_lost_response_is_charged_upper_bound_and_not_retried(gateway, provider, api, failure_script):
    provider.set_script(billed_usage=Usage(input=6, output=1024), **failure_script)
    assert get_status_and_guard(gateway.start().create_key().call(api)) == (
        504 if failure_script == {"status": 504} else 502,
        "upstream",
    )
    assert_charged_upper_bound(gateway, provider)
    assert len(provider.requests) == 1


def test_lost_call_with_long_prompt_is_charged_by_tokens_not_bytes(gateway, provider, api):
    provider.set_script(output=100, disconnect_after=0)
    gateway.start().create_key().call(api, "word " * 2400, max_tokens=100)
    assert_charged_upper_bound(gateway, provider)
    assert gateway.get_spent() < 1.5 * provider.billed_nanos


def test_timed_out_call_is_charged_upper_bound(gateway, provider, api):
    provider.set_script(output=1024, gate=(gate := provider.create_gate()))
    assert get_status_and_guard(gateway.start(policy={"timeout": SHORT_POLICY_TIMEOUT}).create_key().call(api)) == (
        504,
        "timeout",
    )
    gate.wait_for()
    assert_charged_upper_bound(gateway, provider)


@pytest.mark.parametrize("failure_field", ["disconnect_after", "fail_after"])
def test_interrupted_stream_ends_with_error_and_is_charged_full_output_limit(gateway, provider, api, failure_field):
    provider.set_script(input=20, output=1024, reasoning=1000, **{failure_field: 4})
    assert "error" in read_events(gateway.start().create_key().call(api, stream=True))[-1]
    assert_charged_upper_bound(gateway, provider)
    if api is MESSAGES:
        # The first event of a Messages stream reports the input tokens.
        assert gateway.get_spent() == 20 * 3000 + 1024 * 15_000


def test_usage_at_start_of_stream_is_not_treated_as_final(gateway, provider):
    initial_usage_event = b'data: {"choices":[],"usage":{"prompt_tokens":6,"completion_tokens":0}}\n\n'
    provider.set_script(raw_body=[initial_usage_event], disconnect_after=1, output=1024)
    gateway.start().create_key().call(CHAT, stream=True)
    assert_charged_upper_bound(gateway, provider)


def test_disconnected_client_keeps_slot_and_is_charged_usage(gateway, provider, api, stream):
    gate = provider.create_gate()
    provider.set_script(output=300, gate=gate, gate_after=3 if stream else 0)
    caller = gateway.start(policy={"concurrency": 1}).create_key()
    with raw_http.send_request(caller, api, stream=stream):
        gate.wait_for()
    assert get_status_and_guard(caller.call(api)) == (429, "concurrency")
    gate.open()
    assert get_charge_and_hold(gateway.wait_until_settled())[0] == (provider.billed_nanos, True)


def test_cancel_on_disconnect_frees_slot_and_charges_upper_bound(gateway, provider, api, stream):
    gate = provider.create_gate()
    provider.enqueue_script(output=1024, gate=gate, gate_after=3 if stream else 0)
    caller = gateway.start(policy={"concurrency": 1, "on_disconnect": "cancel"}).create_key()
    with raw_http.send_request(caller, api, stream=stream):
        gate.wait_for()
    assert_charged_upper_bound(gateway.wait_until_settled(), provider)
    assert get_status_and_guard(caller.call(api)) == OK


def test_stream_past_output_limit_is_terminated_with_length_reason(gateway, provider, api):
    provider.set_script(output=1000, ignore_max_tokens=True)
    stream_events = read_events(gateway.start().create_key().call(api, stream=True, max_tokens=100))
    word_count = len(api.extract_streamed_text(stream_events).split())
    assert 100 <= word_count <= 200
    if api is CHAT:
        assert stream_events[-1]["choices"][0]["finish_reason"] == "length"
    else:
        assert (stream_events[-2]["delta"]["stop_reason"], stream_events[-1]["type"]) == ("max_tokens", "message_stop")
    (cost, is_exact), hold = get_charge_and_hold(gateway)
    assert cost >= max(hold, word_count * 15_000)
    assert not is_exact


def test_breach_is_charged_in_full_and_raises_key_holds_until_cleared(gateway, provider, api):
    provider.enqueue_script(input=5000)
    caller = gateway.start().create_key()
    other_caller = gateway.create_key("other")

    def measure_hold(caller):
        caller.call(api, max_tokens=100)
        return to_nanos(gateway.list_calls()[-1]["held_usd"])

    baseline_hold = measure_hold(caller)
    breach_cost = 5000 * 3000 + 5 * 15_000
    assert (gateway.get_spent(), gateway.list_calls()[0]["outcome"]) == (breach_cost, "breach")
    gateway.wait_for_log("ERROR breach")
    assert [measure_hold(caller), measure_hold(other_caller)] == [breach_cost, baseline_hold]
    gateway.restart()
    assert measure_hold(caller) == breach_cost
    gateway.run_cli("keys", "clear", "app")
    assert measure_hold(caller) == baseline_hold


def test_breach_raises_hold_of_waiting_call(gateway, provider, run_in_background):
    gate = provider.create_gate()
    provider.set_script(input=500, output=1000, gate=gate)
    caller = gateway.start(policy={"spend": {"total": 0.03}}).create_key()
    run_in_background(caller.call, CHAT, max_tokens=1000)
    gate.wait_for()
    waiting_call = run_in_background(caller.call, CHAT, max_tokens=1000)
    wait_until(lambda: provider.token_count_requests)
    gate.open()
    assert get_status_and_guard(waiting_call.result()) == (402, "spend")
    assert provider.billed_nanos <= to_nanos("0.03")


def test_call_in_flight_at_kill_is_charged_its_hold_once(gateway, provider, api):
    gate = provider.create_gate()
    provider.enqueue_script(output=1024, gate=gate)
    caller = gateway.start(policy={"spend": {"total": 0.018}}).create_key()
    with raw_http.send_request(caller, api):
        gate.wait_for()
        gateway.kill()
    charge, hold = get_charge_and_hold(gateway.start())
    assert (charge, gateway.list_calls()[0]["outcome"]) == ((hold, False), "gateway_died")
    gateway.kill()
    assert_charged_upper_bound(gateway.start(), provider)
    assert get_status_and_guard(caller.call(api)) == (402, "spend")


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_spend_survives_restart(gateway, provider, stop_signal):
    caller = gateway.start(policy={"spend": {"total": 1}}).create_key()
    for _ in range(3):
        caller.call(CHAT)
    assert gateway.get_spent() == provider.billed_nanos
    gateway.stop(stop_signal)
    gateway.start()
    assert to_nanos(caller.call(CHAT).headers["x-spendstop-remaining-usd"]) == to_nanos(1) - provider.billed_nanos
    assert gateway.get_spent() == provider.billed_nanos


def test_sigterm_drains_call_in_flight_and_charges_its_usage(gateway, provider, run_in_background, stream):
    gate = provider.create_gate()
    provider.enqueue_script(gate=gate, gate_after=2 if stream else 0)
    call = run_in_background(gateway.start().create_key().call, CHAT, stream=stream)
    gate.wait_for()
    gateway.process.terminate()
    gateway.wait_for_log("draining")
    gate.open()
    response = call.result()
    assert (
        CHAT.extract_streamed_text(read_events(response)) if stream else CHAT.extract_text(response.json())
    ) == " word" * 5
    wait_until(lambda: gateway.process.poll() is not None)
    assert gateway.process.returncode == 0
    assert get_charge_and_hold(gateway.start())[0] == (provider.billed_nanos, True)


@requires_prlimit
def test_no_call_is_sent_while_disk_is_full(gateway, provider):
    caller = gateway.start(policy={"spend": {"total": 1}}).create_key()
    with simulate_full_disk(gateway):
        refusals = [caller.call(CHAT) for _ in range(3)]
    assert [(get_status_and_guard(response), response.headers["retry-after"]) for response in refusals] == [
        ((503, "store"), "1")
    ] * 3
    assert provider.requests == []
    assert to_nanos(caller.call(CHAT).headers["x-spendstop-remaining-usd"]) == to_nanos(1) - provider.billed_nanos
    assert gateway.restart().get_spent() == provider.billed_nanos > 0


@requires_prlimit
def test_call_ending_on_full_disk_is_delivered_and_charged_later(gateway, provider, run_in_background):
    gate = provider.create_gate()
    provider.enqueue_script(gate=gate)
    caller = gateway.start().create_key()
    call = run_in_background(caller.call, CHAT)
    gate.wait_for()
    with simulate_full_disk(gateway):
        gate.open()
        assert CHAT.extract_text(call.result().json()) == " word" * 5
        assert get_status_and_guard(caller.call(CHAT)) == (503, "store")
    wait_until(lambda: gateway.get_held() == 0)
    gateway.kill()
    assert get_charge_and_hold(gateway.start())[0] == (provider.billed_nanos, True)


def test_second_gateway_cannot_use_same_database(gateway):
    caller = gateway.start().create_key()
    result = gateway.run_cli("serve", check=False)
    assert result.returncode == 1
    assert f"another spendstop process is using {gateway.data_dir}" in result.stderr
    assert get_status_and_guard(caller.call(CHAT)) == OK


@pytest.mark.parametrize(
    "file_content", [None, b"", b"not a database" * 100], ids=["deleted", "emptied", "overwritten"]
)
def test_lost_database_does_not_reset_budget(gateway, file_content):
    gateway.start().create_key().call(CHAT)
    gateway.stop()
    for file in gateway.data_dir.glob("books.sqlite*"):
        file.unlink()
    if file_content is not None:
        (gateway.data_dir / "books.sqlite").write_bytes(file_content)
    result = gateway.run_cli("serve", check=False)
    assert result.returncode == 1
    assert str(gateway.data_dir / "books.sqlite") in result.stderr
