"""Log probabilities on every API: refused in requests, and removed or rounded in responses."""

import re

import pytest

from harness import CHAT, GEMINI, MESSAGES, PROMPT, RESPONSES, get_status_and_guard
from stub import build_chat_completion, build_response, build_sse_response, send_request

pytest_plugins = ["stub.fixtures"]

ROUNDING_POLICY = {"top": 2, "decimals": 1}
EXACT_LOGPROBS = {"Hi": -0.123456, "Hello": -2.345678, "Howdy": -4.567891}
TOP_LOGPROBS = [{"token": token, "logprob": logprob} for token, logprob in EXACT_LOGPROBS.items()]
TOKEN_LOGPROBS = [TOP_LOGPROBS[0] | {"top_logprobs": TOP_LOGPROBS}]


def build_chat_case(stream):
    response_body = build_chat_completion(9, 1)
    [choice] = response_body["choices"]
    choice["logprobs"] = {"content": TOKEN_LOGPROBS}
    choice["delta" if stream else "message"] = choice.pop("message")
    return (
        CHAT.route,
        CHAT.build_request(PROMPT, stream=stream),
        build_sse_response(response_body, "[DONE]") if stream else response_body,
    )


def build_completions_case(stream):
    logprobs = {
        "tokens": ["Hi"],
        "token_logprobs": [EXACT_LOGPROBS["Hi"]],
        "top_logprobs": [EXACT_LOGPROBS],
        "text_offset": [0],
    }
    response_body = build_chat_completion(
        9, 1, choices=[{"index": 0, "text": "Hi", "finish_reason": "stop", "logprobs": logprobs}]
    )
    body = {"model": CHAT.model, "prompt": PROMPT, "stream": stream}
    return "/v1/completions", body, build_sse_response(response_body, "[DONE]") if stream else response_body


def build_responses_case(stream):
    response_body = build_response(9, 1)
    [item] = response_body["output"]
    [part] = item["content"]
    part["logprobs"] = TOKEN_LOGPROBS
    events = [
        {"type": "response.output_text.delta", "delta": "Hi", "logprobs": TOKEN_LOGPROBS},
        {"type": "response.output_text.done", "text": "Hi", "logprobs": TOKEN_LOGPROBS},
        {"type": "response.content_part.done", "part": part},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response_body},
    ]
    return (
        RESPONSES.route,
        RESPONSES.build_request(PROMPT, stream=stream),
        build_sse_response(*events) if stream else response_body,
    )


def build_gemini_case(stream):
    top_candidates = [{"token": token, "logProbability": logprob} for token, logprob in EXACT_LOGPROBS.items()]
    candidate = {
        "content": {"role": "model", "parts": [{"text": "Hi"}]},
        "finishReason": "STOP",
        "avgLogprobs": EXACT_LOGPROBS["Hi"],
        "logprobsResult": {"topCandidates": [{"candidates": top_candidates}], "chosenCandidates": top_candidates[:1]},
    }
    response_body = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 1}}
    return (
        GEMINI.get_route({"stream": stream}),
        GEMINI.build_request(PROMPT),
        build_sse_response(response_body) if stream else response_body,
    )


@pytest.mark.parametrize(
    ("logprobs_setting", "expected_values"),
    [(False, set()), (ROUNDING_POLICY, {-0.1, -2.3}), (True, set(EXACT_LOGPROBS.values()))],
    ids=["none", "rounded", "all"],
)
def test_response_contains_only_logprobs_allowed_by_policy_even_if_unrequested(
    stub_gateway, stub, logprobs_setting, expected_values
):
    caller = stub_gateway.start({"logprobs": logprobs_setting}).create_key()
    cases = [
        (build_case, stream)
        for build_case in (build_chat_case, build_completions_case, build_responses_case, build_gemini_case)
        for stream in (False, True)
    ]
    for build_case, stream in cases:
        route, body, provider_response = build_case(stream)
        stub.add_route("POST .*", provider_response)
        response = send_request(caller, route, body)

        assert (response.status_code, '"Hi"' in response.text) == (200, True), (route, stream)
        assert set(map(float, re.findall(r"-\d+\.\d+", response.text))) == expected_values, (route, stream)
        assert [token in response.text for token in ("Hello", "Howdy")] == [
            bool(logprobs_setting),
            logprobs_setting is True,
        ]
    assert {call["output_tokens"] for call in stub_gateway.list_calls()} == {1}


@pytest.mark.parametrize(
    ("logprobs_setting", "expected_values"),
    [(False, set()), (ROUNDING_POLICY, {-0.1, -2.3}), (True, set(EXACT_LOGPROBS.values()))],
    ids=["none", "rounded", "all"],
)
def test_retrieved_response_contains_only_logprobs_allowed_by_policy(
    stub_gateway, stub, logprobs_setting, expected_values
):
    (*_, response_body) = build_responses_case(False)
    (*_, events) = build_responses_case(True)
    stub.add_route("POST /v1/responses", response_body)
    stub.add_route("POST /v1/conversations", {"id": "conv_1"})
    caller = stub_gateway.start({"logprobs": logprobs_setting}).create_key()
    caller.call(RESPONSES)
    send_request(caller, "/v1/conversations", {})
    for method, path, provider_response in [
        ("GET", "/v1/responses/resp_1", response_body),
        ("GET", "/v1/responses/resp_1", events),
        ("POST", "/v1/responses/resp_1/cancel", response_body),
        ("GET", "/v1/conversations/conv_1/items", {"data": response_body["output"]}),
    ]:
        stub.add_route(f"{method} {path}", provider_response)
        text = send_request(caller, path, method=method).text
        assert ('"Hi"' in text, set(map(float, re.findall(r"-\d+\.\d+", text)))) == (True, expected_values), path


STANDARD_REQUESTS = [
    (CHAT, {"logprobs": True}),
    (CHAT, {"logprobs": True, "top_logprobs": 20}),
    (RESPONSES, {"top_logprobs": 3}),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}),
    (GEMINI, {"generationConfig": {"responseLogprobs": True, "logprobs": 3}}),
    (GEMINI, {"generation_config": {"response_logprobs": True}}),
]
LOGIT_REVEALING_REQUESTS = [
    (CHAT, {"logit_bias": {"7": 100}}),
    (CHAT, {"prompt_logprobs": 0}),
    (CHAT, {"allowed_token_ids": [7, 8]}),
    (CHAT, {"echo": True}),
    (CHAT, {"verbose": True}),
    (RESPONSES, {"logit_bias": {"7": 100}}),
    (RESPONSES, {"n_probs": 5}),
    (MESSAGES, {"logit_bias": {"7": 100}}),
    (MESSAGES, {"n_probs": 5}),
]


@pytest.mark.parametrize(
    ("logprobs_setting", "refused_requests"),
    [(False, STANDARD_REQUESTS + LOGIT_REVEALING_REQUESTS), (ROUNDING_POLICY, LOGIT_REVEALING_REQUESTS), (True, [])],
    ids=["none", "rounded", "all"],
)
def test_request_may_include_only_logprob_fields_allowed_by_policy(
    gateway, provider, logprobs_setting, refused_requests
):
    caller = (
        gateway.with_upstream(GEMINI).start({"logprobs": logprobs_setting, "unknown_fields": "forward"}).create_key()
    )
    cases = [(case, stream) for case in STANDARD_REQUESTS + LOGIT_REVEALING_REQUESTS for stream in (False, True)]
    for (api, fields), stream in cases:
        expected = (400, "logprobs") if (api, fields) in refused_requests else (200, None)
        assert get_status_and_guard(caller.call(api, stream=stream, **fields)) == expected, (api.name, fields)
    assert len(provider.requests) == len(cases) - 2 * len(refused_requests)


def test_disabled_logprob_fields_are_accepted(gateway):
    caller = gateway.with_upstream(GEMINI).start().create_key()
    for api, fields in [
        (CHAT, {"logprobs": None, "top_logprobs": 0, "logit_bias": {}}),
        (RESPONSES, {"top_logprobs": 0, "include": []}),
        (GEMINI, {"generationConfig": {"responseLogprobs": False}}),
    ]:
        assert get_status_and_guard(caller.call(api, **fields)) == (200, None), fields


def test_self_hosted_logprob_extensions_are_removed_even_when_rounding_is_allowed(stub_gateway, stub, stream):
    extension_fields = {
        "prompt_logprobs": [EXACT_LOGPROBS],
        "completion_probabilities": TOKEN_LOGPROBS,
        "__verbose": {"probs": TOP_LOGPROBS},
    }
    response_body = build_chat_completion(9, 1, **extension_fields)
    stub.add_route("POST .*", build_sse_response(response_body, "[DONE]") if stream else response_body)

    response = stub_gateway.start({"logprobs": ROUNDING_POLICY}).create_key().call(CHAT, stream=stream)

    assert (response.status_code, "Hello" in response.text) == (200, False)
