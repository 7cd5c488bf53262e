"""Secondary endpoints (completions, embeddings, moderation and others), and provider-specific variants."""

import openai
import pytest

from harness import CHAT, GEMINI, PROMPT, PROVIDER_KEY, RESPONSES, Usage, get_status_and_guard, to_nanos
from stub import (
    build_chat_completion,
    build_response,
    build_sse_response,
    compute_cost,
    create_openai_client,
    send_request,
)

pytest_plugins = ["stub.fixtures"]
# The SDK marks a route as deprecated, although providers still serve it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ARRAY_ROUTE = "/v1beta/models/gemini-test:streamGenerateContent"


def build_completion(input_tokens, output_tokens):
    choices = [{"index": 0, "text": "Hi", "finish_reason": "stop"}]
    return build_chat_completion(input_tokens, output_tokens, object="text_completion", choices=choices)


def build_embeddings(token_count):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
    return {"object": "list", "data": data, "usage": {"prompt_tokens": token_count, "total_tokens": token_count}}


def test_completion_gets_output_limit_and_is_charged(stub_gateway, stub, stream):
    completion = build_completion(11, 7)
    stub.add_route(
        "POST /v1/completions",
        build_sse_response(completion | {"usage": None}, completion | {"choices": []}, "[DONE]")
        if stream
        else completion,
    )
    client = create_openai_client(stub_gateway.start().create_key())
    response = client.completions.create(model="gpt-test", prompt=PROMPT, max_tokens=None, stream=stream)
    assert [chunk.choices[0].text for chunk in (response if stream else [response])] == ["Hi"]
    assert stub.requests[0].body["max_tokens"] == 1024
    assert stub_gateway.get_spent() == compute_cost(11, 7)


@pytest.mark.parametrize(
    ("fields", "generation_count"),
    [
        ({"prompt": [1, 2, 3]}, 1),
        ({"prompt": ["a", "b", "c"]}, 3),
        ({"prompt": [[1, 2], [3]]}, 2),
        ({"prompt": ["a", "b"], "n": 2, "best_of": 3}, 6),
    ],
)
def test_completion_holds_output_limit_for_each_generation(stub_gateway, stub, fields, generation_count):
    stub.add_route("POST /v1/completions", build_completion(5, 5))
    caller = stub_gateway.start(policy={"choices": 6}).create_key()
    assert get_status_and_guard(
        send_request(caller, "/v1/completions", {"model": "gpt-test", "max_tokens": 1000, **fields})
    ) == (200, None)
    assert to_nanos(stub_gateway.list_calls()[0]["held_usd"]) // compute_cost(0, 1000) == generation_count


def test_prompt_list_counts_against_choices_limit(stub_gateway, stub):
    refusal = send_request(
        stub_gateway.start().create_key(), "/v1/completions", {"model": "gpt-test", "prompt": ["a", "b"]}
    )
    assert (get_status_and_guard(refusal), stub.requests) == ((400, "choices"), [])


@pytest.mark.parametrize("embedding_input", ["text", ["one", "two"], [1, 2, 3], [[1, 2], [3]]])
def test_embeddings_get_no_output_limit_and_are_charged_for_input(stub_gateway, stub, embedding_input):
    stub.add_route("POST /v1/embeddings", build_embeddings(3))
    client = create_openai_client(stub_gateway.start().create_key())
    assert client.embeddings.create(model="gpt-test", input=embedding_input, encoding_format="float").data[
        0
    ].embedding == [0.5]
    assert stub.requests[0].body == {"model": "gpt-test", "input": embedding_input, "encoding_format": "float"}
    assert stub_gateway.get_spent() == compute_cost(3)


def test_embeddings_without_usage_are_charged_upper_bound(stub_gateway, stub):
    stub.add_route("POST /v1/embeddings", build_embeddings(0) | {"usage": None})
    response = send_request(
        stub_gateway.start().create_key(), "/v1/embeddings", {"model": "gpt-test", "input": list(range(100))}
    )
    assert response.headers["x-spendstop-exact"] == "false"
    assert compute_cost(100) <= stub_gateway.get_spent() <= to_nanos(stub_gateway.list_calls()[0]["held_usd"])


def test_moderation_is_served_with_zero_budget(stub_gateway, stub):
    stub.add_route("POST /v1/moderations", {"id": "modr-1", "results": [{"flagged": True}]})
    client = create_openai_client(stub_gateway.start(policy={"spend": {"total": 0}}).create_key())
    assert client.moderations.create(input=PROMPT).results[0].flagged
    assert stub_gateway.get_spent() == 0


def test_responses_token_count_is_free_and_does_not_open_breaker(gateway):
    client = create_openai_client(gateway.start(upstreams={"openai": {"breaker": {"failures": 1}}}).create_key())
    token_counts = [
        client.responses.input_tokens.count(model="gpt-test", input="x" * 40).input_tokens for _ in range(3)
    ]
    assert token_counts == [10, 10, 10]
    assert [(call["outcome"], to_nanos(call["cost_usd"])) for call in gateway.list_calls()] == [("ok", 0)] * 3


def test_compaction_has_no_output_limit_and_holds_model_max_output(stub_gateway, stub):
    stub.add_route("POST /v1/responses/compact", build_response(20, 300, object="response.compaction"))
    create_openai_client(stub_gateway.start().create_key()).responses.compact(model="gpt-test", input=PROMPT)
    assert "max_output_tokens" not in stub.requests[0].body
    assert to_nanos(stub_gateway.list_calls()[0]["held_usd"]) >= compute_cost(20, 64_000)
    assert stub_gateway.get_spent() == compute_cost(20, 300)


def test_gemini_stream_without_alt_sse_is_json_array(gateway, provider):
    response = (
        gateway.with_upstream(GEMINI).start().create_key().post(GEMINI, GEMINI.build_request(PROMPT), route=ARRAY_ROUTE)
    )
    assert response.headers["content-type"] == "application/json"
    assert GEMINI.extract_streamed_text(response.json()) == " word" * 5
    assert gateway.get_spent() == provider.billed_nanos > 0


def test_gemini_array_stream_past_output_limit_is_terminated(gateway, provider):
    provider.enqueue_script(output=500, ignore_max_tokens=True)
    body = GEMINI.build_request(PROMPT, generationConfig={"maxOutputTokens": 20})
    chunks = gateway.with_upstream(GEMINI).start().create_key().post(GEMINI, body, route=ARRAY_ROUTE).json()
    assert chunks[-1]["candidates"][0]["finishReason"] == "MAX_TOKENS"
    assert 20 <= len(GEMINI.extract_streamed_text(chunks).split()) <= 40


def test_interrupted_gemini_array_stream_ends_with_error(gateway, provider):
    provider.enqueue_script(disconnect_after=2)
    response = (
        gateway.with_upstream(GEMINI).start().create_key().post(GEMINI, GEMINI.build_request(PROMPT), route=ARRAY_ROUTE)
    )
    assert response.json()[-1]["error"]["code"] == 502
    assert gateway.get_spent() >= provider.billed_nanos


EMBED_REQUEST = {"model": "models/gemini-test", "content": {"parts": [{"text": "x" * 40}]}}


@pytest.mark.parametrize(
    ("method", "body", "token_count"),
    [("embedContent", EMBED_REQUEST, 10), ("batchEmbedContents", {"requests": [EMBED_REQUEST] * 3}, 30)],
)
def test_gemini_embeddings_are_charged_for_input(gateway, provider, method, body, token_count):
    caller = gateway.with_upstream(GEMINI).start().create_key()
    assert get_status_and_guard(caller.post(GEMINI, body, route=f"/v1beta/models/gemini-test:{method}")) == (200, None)
    assert provider.requests[0].body == body
    assert gateway.get_spent() == compute_cost(token_count)


def test_gemini_model_list_includes_supported_methods(stub_gateway):
    models = stub_gateway.start().create_key().get("/v1beta/models").json()["models"]
    methods = {model["name"]: model["supportedGenerationMethods"][0] for model in models}
    assert (methods["models/gemini-test"], methods["models/gemini-embedding-2"]) == ("generateContent", "embedContent")


def test_rejects_gemini_embedding_whose_model_differs_from_path(stub_gateway, stub):
    body = {"requests": [EMBED_REQUEST | {"model": "models/gemini-embedding-2"}]}
    refusal = send_request(stub_gateway.start().create_key(), "/v1beta/models/gemini-test:batchEmbedContents", body)
    assert (get_status_and_guard(refusal), stub.requests) == ((400, "request"), [])


@pytest.fixture
def azure_client(stub_gateway, stub):
    upstream = {"kind": "azure", "url": stub.url, "models": ["prod"]}
    caller = stub_gateway.start(upstreams={"openai": upstream}, models={"prod": {"like": "gpt-test"}}).create_key()
    http_client = openai.DefaultHttpxClient(trust_env=False)
    options = {"api_key": caller.key, "api_version": "2024-10-21", "max_retries": 0, "http_client": http_client}
    return openai.AzureOpenAI(azure_endpoint=stub_gateway.url, **options)


@pytest.mark.parametrize(
    ("path", "response", "send_sdk_request"),
    [
        (
            "/openai/deployments/prod/chat/completions",
            build_chat_completion(9, 0) | {"choices": []},
            lambda client: client.chat.completions.create(model="prod", messages=[{"role": "user", "content": "Hi"}]),
        ),
        (
            "/openai/deployments/prod/embeddings",
            build_embeddings(9),
            lambda client: client.embeddings.create(model="prod", input="Hi"),
        ),
        (
            "/openai/responses",
            build_response(9, 0) | {"output": []},
            lambda client: client.responses.create(model="prod", input="Hi"),
        ),
    ],
    ids=["chat", "embeddings", "responses"],
)
def test_azure_client_reaches_deployment_with_provider_key(
    stub_gateway, stub, azure_client, path, response, send_sdk_request
):
    stub.add_route(f"POST {path}", response)
    send_sdk_request(azure_client)
    [request] = stub.requests
    assert (request.query, request.headers["api-key"]) == ("api-version=2024-10-21", PROVIDER_KEY)
    assert "authorization" not in request.headers
    assert stub_gateway.get_spent() == compute_cost(9)


def test_rejects_unpriced_azure_deployment_regardless_of_body_model(stub_gateway, stub):
    caller = stub_gateway.start(upstreams={"openai": {"kind": "azure", "url": stub.url}}).create_key()
    refusal = send_request(caller, "/openai/deployments/other/chat/completions", CHAT.build_request(PROMPT))
    assert (get_status_and_guard(refusal), stub.requests) == ((400, "price"), [])


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp", "ollama", "openrouter", "compatible"])
def test_compatible_servers_get_lowest_output_limit_as_max_tokens(gateway, provider, kind):
    caller = gateway.start(upstreams={"openai": {"kind": kind}}).create_key()
    caller.call(CHAT, max_completion_tokens=50, n_predict=-1, max_new_tokens=900)
    upstream_body = provider.requests[0].body
    assert {name: upstream_body[name] for name in upstream_body.keys() - {"model", "messages", "provider"}} == {
        "max_tokens": 50
    }


def test_vllm_min_tokens_is_lowered_with_max_tokens(gateway, provider):
    gateway.start(upstreams={"openai": {"kind": "vllm"}}).create_key().call(CHAT, max_tokens=9000, min_tokens=5000)
    assert [provider.requests[0].body[name] for name in ("max_tokens", "min_tokens")] == [1024, 1024]


def test_vllm_tokenizes_prompt_when_byte_bound_exceeds_budget(stub_gateway, stub):
    stub.add_route("POST /tokenize", {"count": 1000})
    stub.add_route("POST /v1/chat/completions", build_chat_completion(1000, 5))
    caller = stub_gateway.start(policy={"spend": {"total": 0.01}}, upstreams={"openai": {"kind": "vllm"}}).create_key()
    assert get_status_and_guard(caller.call(CHAT, "information " * 1000, max_tokens=5)) == (200, None)
    assert [request.path for request in stub.requests] == ["/tokenize", "/v1/chat/completions"]


@pytest.mark.parametrize("api", [CHAT, RESPONSES], ids=lambda api: api.name)
def test_openrouter_max_price_is_limited_to_held_price(gateway, provider, api):
    caller = gateway.start(upstreams={"openai": {"kind": "openrouter"}}).create_key()
    caller.call(api, provider={"sort": "latency", "max_price": {"prompt": 500}})
    expected_max_price = {"prompt": 3, "completion": 15, "request": 0}
    assert provider.requests[0].body["provider"] == {"sort": "latency", "max_price": expected_max_price}


def test_openrouter_reported_cost_is_charged_when_above_table_price(gateway, provider):
    provider.enqueue_script(input=10, transform_usage=lambda usage: usage | {"cost": 0.002})
    gateway.start(upstreams={"openai": {"kind": "openrouter"}}).create_key().call(CHAT)
    assert gateway.get_spent() == 2_000_000


def test_openrouter_fallback_model_is_charged_at_its_price(stub_gateway, stub):
    stub.add_route("POST /v1/chat/completions", build_chat_completion(10, 4, model="gpt-expensive"))
    stub_gateway.start(
        upstreams={"openai": {"kind": "openrouter"}}, models={"gpt-expensive": {"input": 30, "output": 150}}
    )
    stub_gateway.create_key().call(CHAT, models=["gpt-expensive"])
    assert stub_gateway.get_spent() == 10 * Usage(10, 4).compute_cost()


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/realtime?model=gpt-test"])
def test_websocket_upgrade_returns_426_so_clients_fall_back(stub_gateway, stub, path):
    headers = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    refusal = send_request(stub_gateway.start().create_key(), path, method="GET", headers=headers)
    assert (get_status_and_guard(refusal), stub.requests) == ((426, "route"), [])
