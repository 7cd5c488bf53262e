"""Frameworks work with the default policy and real model names, given only a base URL and a key."""

import pytest
from google.genai.errors import ClientError

from harness import GEMINI, PROMPT, PROVIDER_KEY
from harness.gemini import EMBEDDING_VECTOR
from harness.model_output import OUTPUT_WORD
from sdks.frameworks import FRAMEWORKS, MODELS, create_google_client, run_framework

pytestmark = pytest.mark.usefixtures("isolated_env")


@pytest.fixture
def google_models(list_price_gateway):
    with create_google_client(list_price_gateway.start().url, list_price_gateway.create_key().key) as client:
        yield client.models


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_tool_call_round_trips_and_spend_equals_bill(list_price_gateway, provider, name, stream):
    api = FRAMEWORKS[name][0]
    caller = list_price_gateway.start().create_key()
    provider.enqueue_script(tool_call=("weather", {"city": "Bergen"}))
    provider.set_script(output=9, reasoning=2, cache_read=3)

    assert run_framework(name, list_price_gateway.url, caller.key, stream) == OUTPUT_WORD * 7

    first_request, second_request = provider.requests
    assert b"sleet in Bergen" in second_request.raw_body
    for request in (first_request, second_request):
        assert api.get_operation(request.path.partition("?")[0]) == "generate"
        assert (api.is_streamed(request), api.get_max_output_tokens(request.body)) == (stream, 1024)
        assert PROVIDER_KEY in str(request.headers)
        assert caller.key not in str(request.headers)
    assert list_price_gateway.get_spent() == provider.billed_nanos > 0


def test_google_genai_token_count_is_free(google_models, list_price_gateway, provider):
    response = google_models.count_tokens(model=MODELS[GEMINI], contents=PROMPT)

    assert response.total_tokens == GEMINI.count_prompt_tokens(GEMINI.build_request(PROMPT))
    assert (len(provider.token_count_requests), provider.requests, list_price_gateway.get_spent()) == (1, [], 0)


def test_google_genai_embedding_spend_equals_bill(google_models, list_price_gateway, provider):
    response = google_models.embed_content(model="gemini-embedding-001", contents=[PROMPT, "another text"])

    assert [embedding.values for embedding in response.embeddings] == [EMBEDDING_VECTOR, EMBEDDING_VECTOR]
    assert list_price_gateway.get_spent() == provider.billed_nanos > 0


def test_google_genai_raises_gateway_message_when_budget_is_spent(list_price_gateway, provider, stream):
    caller = list_price_gateway.start(policy={"spend": {"total": 0.0001}}).create_key()

    with pytest.raises(ClientError, match=r"402.*Budget spent"):
        run_framework("google-genai", list_price_gateway.url, caller.key, stream)

    assert ([call["outcome"] for call in list_price_gateway.list_calls()], provider.requests) == (["spend"], [])
