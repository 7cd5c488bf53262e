"""A real model behind the gateway. Run with `tests/run --real-model`; `-rP` also prints the measurements."""

import httpx
import pytest

from harness import CHAT, DEFAULT_APIS, PRICES, Usage, get_status_and_guard, read_events, to_dollars, to_nanos
from real_model.server import CONTEXT_TOKENS, MODEL, run_llama_server

pytestmark = pytest.mark.real_model

MAX_OUTPUT_TOKENS = 12
ZERO_PRICES = dict.fromkeys(PRICES, 0)
# The server's metrics exclude cached tokens. Pricing those at 0 lets the metrics alone determine the bill.
PAID_PRICES = ZERO_PRICES | {"input": 3.0, "cache_write": 3.0, "cache_write_1h": 3.0, "output": 15.0}
STORY_PROMPT = "Tell a long story about a lighthouse keeper."


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    with run_llama_server(tmp_path_factory.mktemp("llama")) as server:
        yield server


@pytest.fixture
def start_gateway(gateway, llama_server):
    def start_with_prices(prices, **policy):
        upstreams = {api.upstream: None for api in DEFAULT_APIS} | {
            "local": {"kind": "llama.cpp", "url": f"{llama_server.url}/v1"}
        }
        policy = {"output_tokens": MAX_OUTPUT_TOKENS, "min_output_tokens": 1, "timeout": "2m", **policy}
        gateway.http.timeout = 120
        return gateway.start(
            policy, upstreams=upstreams, models={MODEL: prices | {"context": CONTEXT_TOKENS}}
        ).create_key()

    return start_with_prices


def parse_usage(api, response, stream):
    """Returns the `Usage` that `response` reports."""
    parts = [part.get("message", part) for part in read_events(response)] if stream else [response.json()]
    usage = {name: token_count for part in parts for name, token_count in (part.get("usage") or {}).items()}
    if api is CHAT:
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return Usage(usage["prompt_tokens"] - cached_tokens, usage["completion_tokens"], cached_tokens)
    return Usage(usage["input_tokens"], usage["output_tokens"], usage["cache_read_input_tokens"])


def call_until_refused(caller, api, stream):
    """Returns the first refusal, and the total usage of the responses before it."""
    fields = {"stream_options": {"include_usage": True}} if stream and api is CHAT else {}
    total_usage = Usage()
    for day in range(100):
        response = caller.call(api, f"Day {day}. {STORY_PROMPT}", model=MODEL, stream=stream, temperature=0, **fields)
        if not response.is_success:
            return response, total_usage
        call_usage = parse_usage(api, response, stream)
        total_usage = Usage(
            total_usage.input + call_usage.input,
            total_usage.output + call_usage.output,
            total_usage.cache_read + call_usage.cache_read,
        )
    pytest.fail("no call was refused")


def test_model_answers_question(start_gateway, api, stream):
    response = start_gateway(ZERO_PRICES).call(
        api, "What is the capital of France?", model=MODEL, stream=stream, temperature=0
    )

    assert "Paris" in (
        api.extract_streamed_text(read_events(response)) if stream else api.extract_text(response.json())
    )


def test_token_quota_is_exhausted_with_ledger_equal_to_server_count(start_gateway, gateway, llama_server, api, stream):
    quota = 1000
    baseline_usage = llama_server.get_usage_since()

    refusal, reported_usage = call_until_refused(start_gateway(ZERO_PRICES, tokens={"total": quota}), api, stream)

    server_usage = llama_server.get_usage_since(baseline_usage)
    gateway_usage = gateway.get_usage()
    used_tokens = reported_usage.prompt_tokens + reported_usage.output
    print(f"{gateway_usage['requests']} calls used {used_tokens} of {quota} tokens: {reported_usage}")
    print(refusal.json()["error"]["message"])
    assert get_status_and_guard(refusal) == (429, "tokens")
    assert (server_usage.input, server_usage.output) == (reported_usage.input, reported_usage.output)
    assert (gateway_usage["input_tokens"], gateway_usage["output_tokens"]) == (
        server_usage.input + reported_usage.cache_read,
        server_usage.output,
    )
    assert quota / 2 < reported_usage.prompt_tokens + reported_usage.output <= quota
    assert gateway.get_spent() == 0


def test_budget_is_exhausted_with_ledger_equal_to_server_bill(start_gateway, gateway, llama_server, api, stream):
    budget = to_nanos("0.004")
    baseline_usage = llama_server.get_usage_since()

    refusal, reported_usage = call_until_refused(
        start_gateway(PAID_PRICES, spend={"total": to_dollars(budget)}), api, stream
    )

    billed_nanos = llama_server.get_usage_since(baseline_usage).compute_cost(PAID_PRICES)
    gateway_usage = gateway.get_usage()
    spent_usd = gateway_usage["spent_usd"]
    print(f"{gateway_usage['requests']} calls cost ${spent_usd} of ${to_dollars(budget)}: {reported_usage}")
    print(refusal.json()["error"]["message"])
    assert get_status_and_guard(refusal) == (402, "spend")
    assert gateway.get_spent() == billed_nanos == reported_usage.compute_cost(PAID_PRICES)
    assert budget / 2 < billed_nanos <= budget
    assert to_nanos(gateway_usage["bounded_usd"]) == gateway.get_held() == 0


def test_n_predict_overrides_max_tokens_on_server_but_not_through_gateway(start_gateway, llama_server):
    body = CHAT.build_request(
        STORY_PROMPT, model=MODEL, max_tokens=MAX_OUTPUT_TOKENS, n_predict=2 * MAX_OUTPUT_TOKENS, temperature=0
    )
    direct_response = httpx.post(llama_server.url + CHAT.route, json=body, trust_env=False, timeout=120)
    assert parse_usage(CHAT, direct_response, stream=False).output == 2 * MAX_OUTPUT_TOKENS
    baseline_usage = llama_server.get_usage_since()

    assert start_gateway(PAID_PRICES).post(CHAT, body).status_code == 200

    assert llama_server.get_usage_since(baseline_usage).output == MAX_OUTPUT_TOKENS


def test_both_choices_are_charged(start_gateway, gateway, llama_server, stream):
    baseline_usage = llama_server.get_usage_since()

    response = start_gateway(PAID_PRICES, choices=2).call(
        CHAT, STORY_PROMPT, model=MODEL, n=2, stream=stream, temperature=0
    )

    server_usage = llama_server.get_usage_since(baseline_usage)
    gateway_usage = gateway.get_usage()
    print(f"the server used {server_usage}; the ledger has {gateway_usage}")
    assert response.status_code == 200
    assert gateway_usage["output_tokens"] == server_usage.output == 2 * MAX_OUTPUT_TOKENS
    # The server evaluates the prompt once, and then copies it and its token count to the second choice.
    assert gateway.get_spent() == Usage(server_usage.input // 2, server_usage.output).compute_cost(PAID_PRICES)
