"""The watermark, on a stub of llama.cpp and, with `--real-model`, on the real server."""

import json
import math
import random

import pytest

from detection import NO_QUOTAS, generate_text
from harness import CHAT, DEFAULT_APIS, PRICES, RESPONSES, get_status_and_guard, read_events
from real_model.server import CONTEXT_TOKENS, MODEL, run_llama_server
from stub import RawResponse, build_chat_completion, build_response

pytest_plugins = ["stub.fixtures"]

VOCABULARY = generate_text("vocabulary", 2000, word_length=7).split()
TOKEN_IDS = {word: token for token, word in enumerate(VOCABULARY)}
END_TOKEN_ID = 0
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


def start_gateway(gateway, url, **policy):
    upstreams = {api.upstream: None for api in DEFAULT_APIS} | {"local": {"kind": "llama.cpp", "url": f"{url}/v1"}}
    models = {api.model: None for api in DEFAULT_APIS} | {MODEL: PRICES | {"context": CONTEXT_TOKENS}}
    policy = NO_QUOTAS | {"watermark": True, "output_tokens": 250, "min_output_tokens": 1, **policy}
    return gateway.start(policy, upstreams=upstreams, models=models, policies={"plain": {"watermark": False}})


@pytest.fixture
def llama_stub(stub):
    """A llama.cpp stub whose model samples each word using only `logit_bias`."""
    rng = random.Random(1)

    def generate_completion(request):
        bias = dict(request.body.get("logit_bias", []))
        text = " ".join(rng.choices(VOCABULARY, [math.exp(bias.get(token, 0)) for token in TOKEN_IDS.values()], k=200))
        return build_chat_completion(
            9, 200, choices=[{"index": 0, "message": {"content": text}, "finish_reason": "stop"}]
        )

    stub.add_route("POST /v1/chat/completions", generate_completion)
    stub.add_route("POST /v1/responses", build_response(9, 1))
    stub.add_route("GET /v1/models", {"data": [{"id": MODEL, "meta": {"n_vocab": len(VOCABULARY)}}]})
    stub.add_route("POST /completion", {"generation_settings": {"logit_bias": [{"token": END_TOKEN_ID, "bias": None}]}})
    stub.add_route(
        "POST /tokenize",
        lambda request: {"tokens": [TOKEN_IDS.get(word, 1) for word in request.body["content"].split()]},
    )
    return stub


def request_text(caller, **fields):
    return CHAT.extract_text(caller.call(CHAT, model=MODEL, **fields).raise_for_status().json())


def find_watermark_owners(gateway, *texts):
    watermarks = (
        gateway.call_admin_api("POST", "/admin/provenance", json={"texts": texts})
        .raise_for_status()
        .json()["watermarks"]
    )
    return [(watermark["scope"], watermark["name"]) for watermark in watermarks if watermark["found"]]


def get_last_logit_bias(llama_stub):
    return llama_stub.find_requests("POST /v1/(chat/completions|responses)")[-1].body.get("logit_bias")


def test_text_is_traced_to_tenant_or_key_after_restart(gateway, llama_stub):
    start_gateway(gateway, llama_stub.url)
    callers = [
        gateway.create_key("one", tenant="acme"),
        gateway.create_key("two", tenant="zeta"),
        gateway.create_key("alone"),
    ]
    texts = [request_text(caller) for caller in [*callers, gateway.create_key("plain", policy="plain")]]
    gateway.restart()

    owners = [find_watermark_owners(gateway, text) for text in texts]

    assert owners == [[("tenant", "acme")], [("tenant", "zeta")], [("key", "alone")], []]
    assert "The text has the watermark of tenant `acme`" in gateway.run_cli("provenance", "-", input=texts[0]).stdout
    assert "The text has no watermark" in gateway.run_cli("provenance", "-", input=texts[3]).stdout


def test_tenant_keys_share_green_list_on_both_apis_and_end_token_bias_is_neutral(gateway, llama_stub):
    start_gateway(gateway, llama_stub.url)
    request_text(gateway.create_key("one", tenant="acme"))
    first_bias = get_last_logit_bias(llama_stub)
    gateway.create_key("two", tenant="acme").call(RESPONSES, model=MODEL).raise_for_status()

    assert get_last_logit_bias(llama_stub) == first_bias
    assert sum(bias == 2 for _, bias in first_bias) == pytest.approx(len(VOCABULARY) / 2, rel=0.15)
    assert dict(first_bias)[END_TOKEN_ID] == pytest.approx(math.log((1 + math.e**2) / 2), abs=0.01)


def test_vocabulary_is_fetched_once_for_all_green_lists(gateway, llama_stub):
    start_gateway(gateway, llama_stub.url)
    for name in "one", "two", "three":
        request_text(gateway.create_key(name))

    assert len(llama_stub.find_requests("POST /completion")) == 1


def test_tools_and_structured_formats_are_unmarked_but_empty_settings_are_marked(gateway, llama_stub):
    caller = start_gateway(gateway, llama_stub.url).create_key()
    cases = [
        (CHAT, {"tools": TOOLS}, False),
        (CHAT, {"response_format": {"type": "json_object"}}, False),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}, False),
        (CHAT, {"tools": []}, True),
        (CHAT, {"response_format": None}, True),
        (CHAT, {"response_format": {"type": "text"}}, True),
        (RESPONSES, {"text": {"format": {"type": "text"}}}, True),
    ]

    def is_marked(api, fields):
        caller.call(api, model=MODEL, **fields).raise_for_status()
        return get_last_logit_bias(llama_stub) is not None

    assert [(api, fields, is_marked(api, fields)) for api, fields, _ in cases] == cases


def test_client_cannot_override_or_read_green_list(gateway, llama_stub):
    caller = start_gateway(gateway, llama_stub.url, logprobs={"top": 3, "decimals": 1}).create_key()

    for fields in {"logit_bias": {"7": 1}}, {"verbose": True}, {"n_probs": 5}:
        assert get_status_and_guard(caller.call(CHAT, model=MODEL, **fields)) == (400, "logprobs")
    request_text(caller, logit_bias={})
    assert llama_stub.find_requests("POST /v1/chat/completions")[-1].raw_body.count(b"logit_bias") == 1
    assert len(get_last_logit_bias(llama_stub)) > 500


def test_call_is_served_unmarked_with_warning_if_vocabulary_is_unavailable(gateway, llama_stub):
    llama_stub.add_route("GET /v1/models", RawResponse(b"{}", status=404))

    request_text(start_gateway(gateway, llama_stub.url).create_key())

    assert get_last_logit_bias(llama_stub) is None
    gateway.wait_for_log("calls are not watermarked")


def test_fingerprints_still_match_while_tokenizer_is_unavailable(gateway, llama_stub):
    text = request_text(start_gateway(gateway, llama_stub.url, fingerprint=True).create_key("copier"))
    llama_stub.add_route("POST /tokenize", RawResponse(b"{}", status=503))

    result = gateway.run_cli("provenance", "-", input=text, check=False)

    assert "copier" in result.stdout
    assert "cannot tokenize" in result.stdout + result.stderr


def test_incompatible_watermark_settings_fail_check(gateway):
    assert "llama.cpp" in gateway.configure({"watermark": True}).run_cli("check", check=False).stderr
    assert "green list" in gateway.configure({"logprobs": True}).run_cli("check", check=False).stderr


@pytest.mark.real_model
def test_real_model_text_is_traced_only_to_its_tenant(gateway, tmp_path):
    topics = ["a lighthouse keeper", "the history of tea", "how bees live", "a journey by train", "a good garden"]

    def generate_texts(caller, text_count):
        prompts = [f"Write a long essay about {topic}." for topic in topics[:text_count]]
        responses = [
            caller.call(CHAT, prompt, model=MODEL, stream=True, seed=index) for index, prompt in enumerate(prompts)
        ]
        return [CHAT.extract_streamed_text(read_events(response)) for response in responses]

    with run_llama_server(tmp_path) as server:
        gateway.http.timeout = 300
        start_gateway(gateway, server.url, timeout="5m")
        marked_texts = generate_texts(gateway.create_key("one", tenant="acme"), 4)
        unmarked_texts = generate_texts(gateway.create_key("two", policy="plain"), 1)

        (gateway.directory / "pool.json").write_text(json.dumps(marked_texts))
        print(gateway.run_cli("provenance", "pool.json").stdout, gateway.get_usage(key="one"))
        assert [find_watermark_owners(gateway, *texts) for texts in (marked_texts, unmarked_texts)] == [
            [("tenant", "acme")],
            [],
        ]
