"""Base URLs with a missing or repeated version or extra slashes, in a client and in an upstream's `url`."""

import pytest

from harness import CHAT, GEMINI, MESSAGES, PROMPT, get_status_and_guard
from operations import OK
from stub import send_request

GEMINI_PATH = "/v1beta/models/gemini-test:generateContent"


@pytest.mark.parametrize(
    ("api", "client_path", "upstream_path"),
    [
        (CHAT, "/chat/completions", "/v1/chat/completions"),
        (CHAT, "//v1//chat/completions/", "/v1/chat/completions"),
        (MESSAGES, "/v1/v1/messages", "/v1/messages"),
        (GEMINI, "/v1" + GEMINI_PATH, GEMINI_PATH),
        (GEMINI, "/api" + GEMINI_PATH, GEMINI_PATH),
    ],
)
def test_normalized_client_path_is_served_and_charged(gateway, provider, api, client_path, upstream_path):
    caller = gateway.with_upstream(GEMINI).start().create_key()
    assert get_status_and_guard(send_request(caller, client_path, api.build_request(PROMPT))) == OK
    assert [request.path for request in provider.requests] == [upstream_path]
    assert gateway.get_spent() == provider.billed_nanos > 0


def test_normalized_path_lists_models(gateway):
    caller = gateway.start().create_key()
    expected = send_request(caller, "/v1/models", method="GET").raise_for_status().json()
    for path in "/models", "/v1/models/", "/v1/v1/models":
        assert send_request(caller, path, method="GET").json() == expected


def test_normalized_path_reaches_no_unmetered_route(gateway, provider):
    caller = gateway.start().create_key()
    for path in "/fine_tuning/jobs", "/v1/v1/tokenize", "//spendstop/keys", "/v1/spendstop/runs":
        refusal = send_request(caller, path, {})
        assert get_status_and_guard(refusal) == (404, "route")
        assert f"POST {path}" in refusal.text
    assert provider.requests == []


@pytest.mark.parametrize("base_path", ["", "/v1/v1", "//v1//"])
def test_upstream_url_is_normalized(gateway, provider, base_path):
    caller = gateway.start(upstreams={"openai": {"url": provider.url + base_path}}).create_key()
    assert get_status_and_guard(caller.call(CHAT)) == OK
    assert [request.path for request in provider.requests] == ["/v1/chat/completions"]
