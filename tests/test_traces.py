"""Each call is a span in its caller's trace, under the GenAI conventions. The receiver cannot delay a call."""

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai

from harness import ALL_APIS, CHAT, GEMINI, MESSAGES, PROMPT, RESPONSES, get_status_and_guard, to_nanos
from operations import HIGH_LIMITS, OK, reload_settings
from telemetry import MetricsScrape, TraceReceiver, get_attributes

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_SPAN_ID = "00f067aa0ba902b7"
GEN_AI_ATTRIBUTE_NAMES = {value for name, value in vars(gen_ai).items() if name.startswith("GEN_AI_")}
OPERATIONS = gen_ai.GenAiOperationNameValues
PROVIDERS = gen_ai.GenAiProviderNameValues
EXPORT_FAILED_MESSAGE = "cannot send traces"


@pytest.fixture
def receiver():
    with TraceReceiver() as receiver:
        yield receiver
        receiver.response_enabled.set()


@pytest.fixture
def caller(gateway, receiver):
    return gateway.with_upstream(GEMINI).start(policy=HIGH_LIMITS, traces=receiver.url).create_key(tenant="acme")


def test_call_of_each_api_is_client_span_with_gen_ai_attributes(caller, provider, receiver, stream):
    provider.set_script(input=101, cache_read=53, output=29)
    cases = [
        (CHAT, OPERATIONS.CHAT, PROVIDERS.OPENAI),
        (RESPONSES, OPERATIONS.CHAT, PROVIDERS.OPENAI),
        (MESSAGES, OPERATIONS.CHAT, PROVIDERS.ANTHROPIC),
        (GEMINI, OPERATIONS.GENERATE_CONTENT, PROVIDERS.GCP_GEMINI),
    ]
    for api, *_ in cases:
        assert (
            get_status_and_guard(
                caller.call(api, stream=stream, headers={"x-spendstop-user": "ann", "x-spendstop-run": "r"})
            )
            == OK
        )
    for span, (api, operation, provider_name) in zip(receiver.wait_for_spans(4), cases, strict=True):
        assert (span.name, span.kind) == (f"{operation.value} {api.model}", Span.SPAN_KIND_CLIENT)
        assert (len(span.trace_id), len(span.span_id), span.parent_span_id) == (16, 8, b"")
        assert span.status.code == Status.STATUS_CODE_UNSET
        assert 10**18 < span.start_time_unix_nano <= span.end_time_unix_nano
        span_attributes = get_attributes(span)
        assert {key for key in span_attributes if key.startswith("gen_ai.")} <= GEN_AI_ATTRIBUTE_NAMES
        assert "error.type" not in span_attributes
        expected_attributes = {
            gen_ai.GEN_AI_OPERATION_NAME: operation.value,
            gen_ai.GEN_AI_PROVIDER_NAME: provider_name.value,
            gen_ai.GEN_AI_REQUEST_MODEL: api.model,
            gen_ai.GEN_AI_USAGE_INPUT_TOKENS: 101,
            gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: 29,
            gen_ai.GEN_AI_CONVERSATION_ID: "r",
            "user.id": "ann",
            "spendstop.key": "app",
            "spendstop.tenant": "acme",
            "spendstop.exact": True,
        }
        assert {key: span_attributes.get(key) for key in expected_attributes} == expected_attributes
    assert get_attributes(receiver.list_resource_spans()[0].resource)["service.name"] == "spendstop"
    assert {(path, headers["content-type"]) for path, headers, _ in receiver.post_requests} == {
        ("/v1/traces", "application/json")
    }


def test_span_has_max_tokens_and_numeric_cost(caller, provider, receiver):
    caller.call(CHAT, max_tokens=77)
    span_attributes = get_attributes(*receiver.wait_for_spans(1))
    assert span_attributes[gen_ai.GEN_AI_REQUEST_MAX_TOKENS] == 77
    assert span_attributes["spendstop.cost_usd"] == pytest.approx(provider.billed_nanos / to_nanos(1))


def test_failure_and_refusal_each_produce_one_span_with_error_type(gateway, caller, provider, receiver):
    provider.enqueue_script(status=500)
    provider.enqueue_script(disconnect_after=0)
    assert [caller.call(CHAT, **fields).status_code for fields in [{}, {}, {"logprobs": True}]] == [500, 502, 400]
    gateway.stop()
    spans = receiver.wait_for_spans()
    assert [get_attributes(span)["error.type"] for span in spans] == ["provider_error", "lost", "logprobs"]
    assert {span.status.code for span in spans} == {Status.STATUS_CODE_ERROR}
    assert gen_ai.GEN_AI_USAGE_INPUT_TOKENS not in get_attributes(spans[-1])


def test_span_is_child_of_client_span_and_parent_of_provider_span(caller, provider, receiver):
    caller.call(CHAT, headers={"traceparent": f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01", "tracestate": "vendor=1"})
    (span,) = receiver.wait_for_spans(1)
    (upstream_request,) = provider.requests
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, PARENT_SPAN_ID)
    assert upstream_request.headers["traceparent"] == f"00-{TRACE_ID}-{span.span_id.hex()}-01"
    assert upstream_request.headers.get("tracestate") == "vendor=1"


def test_unsampled_trace_is_propagated_without_span(gateway, caller, provider, receiver):
    caller.call(CHAT, headers={"traceparent": f"00-{TRACE_ID}-{PARENT_SPAN_ID}-00"})
    gateway.stop()
    assert (provider.requests[0].headers["traceparent"], receiver.wait_for_spans()) == (
        f"00-{TRACE_ID}-{PARENT_SPAN_ID}-00",
        [],
    )


def test_malformed_traceparent_starts_new_trace(caller, provider, receiver):
    malformed_headers = [
        "junk",
        f"00-{'0' * 32}-{PARENT_SPAN_ID}-01",
        f"00-{TRACE_ID[1:]}-{PARENT_SPAN_ID}-01",
        f"00-{TRACE_ID}-{'0' * 16}-01",
    ]
    for header in malformed_headers:
        assert get_status_and_guard(caller.call(CHAT, headers={"traceparent": header})) == OK
    for span, upstream_request in zip(receiver.wait_for_spans(4), provider.requests, strict=True):
        assert span.trace_id.hex() not in (TRACE_ID, "0" * 32)
        assert upstream_request.headers["traceparent"] == f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"


def test_traceparent_is_forwarded_unchanged_until_reload_enables_traces(gateway, provider, receiver):
    caller = gateway.start().create_key()
    caller.call(CHAT, headers={"traceparent": f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"})
    assert provider.requests[0].headers["traceparent"] == f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"
    reload_settings(gateway, traces=f"{receiver.url}/otlp/spans")
    caller.call(CHAT)
    assert (len(receiver.wait_for_spans(1)), receiver.post_requests[0][0]) == (1, "/otlp/spans")


def test_spans_metrics_and_log_contain_no_prompt_response_or_key(gateway, provider, receiver):
    gateway.secrets |= {"private-reply-90c2", "receiver-secret-31f7"}
    env = {"SPENDSTOP_LOG": "json", "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20receiver-secret-31f7,x-a=b"}
    caller = gateway.with_upstream(GEMINI).start(policy=HIGH_LIMITS, traces=receiver.url, env=env).create_key()
    provider.set_script(text="private-reply-90c2")
    for api in ALL_APIS:
        caller.call(api)
        provider.enqueue_script(status=400, raw_body=f'{{"error": {{"message": "{PROMPT}"}}}}'.encode())
        caller.call(api)
    caller.call(CHAT, model=PROMPT)
    caller.call(CHAT, **{PROMPT: caller.key})
    gateway.create_caller("ss-a-wrong-key-5c1d").call(CHAT)
    receiver.wait_for_spans(2 * len(ALL_APIS) + 2)
    telemetry_text = "".join(
        [MetricsScrape(gateway).text, gateway.output, *(body.decode() for _, _, body in receiver.post_requests)]
    )
    assert [secret for secret in gateway.secrets if secret in telemetry_text] == []
    assert receiver.post_requests[0][1]["authorization"] == "Bearer receiver-secret-31f7"


def test_calls_complete_while_receiver_hangs_and_spans_are_exported_later(gateway, caller, receiver):
    receiver.response_enabled.clear()
    caller.call(CHAT)
    receiver.wait_for_spans(1)
    assert {get_status_and_guard(caller.call(CHAT)) for _ in range(10)} == {OK}
    receiver.response_enabled.set()
    assert len(receiver.wait_for_spans(11)) == 11


def test_failing_receiver_is_logged_once_and_dropped_spans_are_counted(gateway, caller, receiver):
    receiver.status = 503
    for span_count in [1, 2]:
        assert get_status_and_guard(caller.call(CHAT)) == OK
        receiver.wait_for_spans(span_count)
    receiver.status = 200
    caller.call(CHAT)
    receiver.wait_for_spans(3)
    assert MetricsScrape(gateway)("spans_dropped_total") == 2
    gateway.stop()
    assert gateway.output.count(EXPORT_FAILED_MESSAGE) == 1


def test_unreachable_receiver_blocks_neither_calls_nor_shutdown(gateway, unreachable_url):
    caller = gateway.start(traces=unreachable_url).create_key()
    caller.call(CHAT)
    gateway.wait_for_log(EXPORT_FAILED_MESSAGE)
    assert get_status_and_guard(caller.call(CHAT)) == OK
    assert gateway.stop() == 0
