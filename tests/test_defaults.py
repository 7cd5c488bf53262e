"""Ordinary applications work with a key that was created without a policy, and no limit damages a request silently."""

import base64
import json
import struct

import pytest

from cluster import connect_to_node
from harness import CHAT, GEMINI, MESSAGES, PRICES, get_status_and_guard

pytest_plugins = ["cluster.fixtures"]

OK = (200, None)
THINKING = {"type": "enabled", "budget_tokens": 3000}


def build_photo_message():
    header = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sIIBBBBBI", 13, b"IHDR", 4032, 3024, 8, 2, 0, 0, 0, 0)
    url = "data:image/png;base64," + base64.b64encode(header + bytes(1_800_000)).decode()
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def list_users(gateway):
    calls = gateway.call_admin_api("GET", "/admin/calls").raise_for_status().json()["calls"]
    return sorted(call["user"] for call in calls)


def test_default_key_serves_rag_prompt_photo_and_long_reasoning(gateway, provider):
    caller = gateway.start().create_key(policy=None)
    assert caller.get("/spendstop/me").json()["policy"] == "standard"
    assert get_status_and_guard(caller.call(CHAT, "The quarterly report says more. " * 3300)) == OK
    provider.set_script_factory(lambda _: {"input": 1000})
    assert get_status_and_guard(caller.call(CHAT, messages=[build_photo_message()])) == OK
    thinking = {"type": "enabled", "budget_tokens": 50_000}
    assert get_status_and_guard(caller.call(MESSAGES, max_tokens=60_000, thinking=thinking)) == OK
    assert provider.requests[-1].body["max_tokens"] == 60_000
    assert provider.requests[-1].body["thinking"] == thinking


@pytest.mark.parametrize("policy", ["standard", "agent"])
@pytest.mark.parametrize(("requested_tokens", "expected_tokens"), [(None, 32_000), (50_000, 50_000), (99_000, 64_000)])
def test_keeps_output_limit_up_to_model_maximum(gateway, provider, policy, requested_tokens, expected_tokens):
    gateway.start().create_key(policy=policy).call(CHAT, max_completion_tokens=requested_tokens).raise_for_status()
    assert provider.requests[0].body["max_completion_tokens"] == expected_tokens


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
def test_burst_of_50_calls_waits_for_permits(request, new_gateway, provider, run_in_background, store):
    settings = {"store": request.getfixturevalue("server").url} if store == "valkey" else {}
    callers = [new_gateway().start(**settings).create_key(policy=None)]
    if settings:
        callers.append(connect_to_node(new_gateway().start(**settings), callers[0]))
    gate = provider.create_gate()
    provider.set_script_factory(lambda _: {"gate": gate})
    calls = [run_in_background(callers[index % len(callers)].call, CHAT, max_tokens=50) for index in range(50)]
    gate.wait_for(16)
    assert gate.arrival_count == 16
    gate.open()
    assert [get_status_and_guard(call.result()) for call in calls] == [OK] * 50


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
def test_wait_for_holds_is_reported_to_caller_and_operator(request, gateway, provider, run_in_background, store):
    settings = {"store": request.getfixturevalue("server").url} if store == "valkey" else {}
    caller = gateway.start(policies={"standard": {"spend": {"day": 0.6}}}, **settings).create_key(policy=None)
    gate = provider.create_gate()
    provider.set_script_factory(lambda _: {"gate": gate})
    first_call = run_in_background(caller.call, CHAT)
    gate.wait_for(1)
    second_call = run_in_background(caller.call, CHAT)
    gateway.wait_for_log("send a lower `max_tokens`, or lower `output_tokens` in [policies.standard]")
    gate.open()
    assert [call.result().headers.get("x-spendstop-warning") for call in (first_call, second_call)] == [None, "held"]
    calls = gateway.call_admin_api("GET", "/admin/calls").json()["calls"]
    assert {call.get("warning") for call in calls} == {None, "held"}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (MESSAGES, {"max_tokens": 8000, "thinking": THINKING}),
        (CHAT, {"reasoning": {"max_tokens": 3000}}),
        (GEMINI, {"generationConfig": {"thinkingConfig": {"thinkingBudget": 3000}}}),
    ],
    ids=["messages", "chat", "gemini"],
)
def test_refuses_thinking_that_policy_limit_cannot_fit(gateway, provider, api, fields):
    response = gateway.with_upstream(api).start({"output_tokens": 600}).create_key().call(api, **fields)
    assert get_status_and_guard(response) == (400, "output_tokens")
    assert "`output_tokens` in [policies.chat]" in response.text
    assert not provider.requests


@pytest.mark.parametrize("headers", [{}, {"x-spendstop-run": "task"}], ids=["key", "run"])
def test_budget_never_disables_thinking(gateway, provider, headers):
    policy = {"output_tokens": 8000, "spend": {"day": 0.015}, "run": {"spend": 0.02}}
    caller = gateway.start(policy).create_key()
    response = caller.call(MESSAGES, headers=headers, max_tokens=8000, thinking=THINKING)
    assert response.status_code == 402
    assert not provider.requests
    assert get_status_and_guard(caller.call(MESSAGES, headers=headers, max_tokens=8000)) == OK


@pytest.mark.parametrize("word_count", [1000, 24_000])
def test_added_output_limit_fits_context_window(gateway, provider, word_count):
    model = {**PRICES, "context": 32_768, "tokenizer": "o200k"}
    caller = gateway.start(models={CHAT.model: model}).create_key(policy=None)
    provider.set_script_factory(lambda _: {"input": word_count})
    response = caller.call(CHAT, "word " * word_count)
    max_tokens = provider.requests[0].body["max_completion_tokens"]
    assert 0.9 * 32_768 < word_count + max_tokens <= 32_768
    assert response.headers["x-spendstop-cap-reason"] == "model"


def test_model_exclusion_refuses_call(gateway):
    caller = gateway.start({"models": ["*", f"!{MESSAGES.model}"]}).create_key()
    assert [get_status_and_guard(caller.call(api)) for api in (CHAT, MESSAGES)] == [OK, (403, "models")]


def test_user_header_takes_precedence_over_other_user_fields(gateway):
    caller = gateway.start({"user_header": "X-OpenWebUI-User-Id"}).create_key()
    caller.call(CHAT, headers={"x-openwebui-user-id": "ann", "x-spendstop-user": "other"}, user="other")
    caller.call(CHAT, headers={"x-spendstop-user": "bob"}, user="other")
    caller.call(CHAT, user="cy")
    assert list_users(gateway) == ["ann", "bob", "cy"]


def test_claude_code_sessions_share_one_end_user(gateway, provider):
    caller = gateway.start().create_key()
    user_ids = [json.dumps({"device_id": "d1", "account_uuid": "", "session_id": "s1"}), "user_d1_account__session_s2"]
    for user_id in user_ids:
        caller.call(MESSAGES, metadata={"user_id": user_id})
    assert list_users(gateway) == ["d1", "d1"]
    assert [request.body["metadata"]["user_id"] for request in provider.requests] == user_ids


def test_accepts_unpaired_surrogate(gateway, provider, api):
    assert get_status_and_guard(gateway.start().create_key().call(api, "cut \ud83d")) == OK
    assert rb"cut \ufffd" in provider.requests[0].raw_body


def test_accepts_content_parts_that_a_provider_returned(gateway, provider):
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Add them."}], "closed": True},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Add them."}]},
        {"type": "reference", "reference_ids": [1]},
        {"type": "text", "text": "4"},
    ]
    messages = [{"role": "assistant", "content": parts}, {"role": "user", "content": "Why?"}]
    assert get_status_and_guard(gateway.start().create_key().call(CHAT, messages=messages)) == OK
    assert provider.requests[0].body["messages"] == messages
