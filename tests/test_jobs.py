"""Background responses and batches: the hold remains until the result is known, and is then charged once."""

import json

import anthropic
import openai
import pytest

from harness import CHAT, MESSAGES, PROMPT, RESPONSES, get_status_and_guard, to_nanos, wait_until
from stub import (
    RawResponse,
    build_chat_completion,
    build_message,
    build_response,
    build_sse_response,
    compute_cost,
    create_anthropic_client,
    create_openai_client,
    send_request,
)

pytest_plugins = ["stub.fixtures"]

QUEUED_RESPONSE = {"id": "resp_1", "object": "response", "status": "queued", "output": [], "usage": None}
HALF_PRICE = {"tiers": {"batch": 0.5}}


def encode_jsonl(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class OpenAiBatches:
    api = CHAT
    output_limit_field = "max_completion_tokens"
    error_type = openai.APIStatusError
    start_route = "POST /v1/batches"
    status_path = "/v1/batches/batch_1"

    def __init__(self, stub):
        self.stub = stub
        stub.add_route("POST /v1/files", {"id": "file-in", "object": "file"})
        for route in self.start_route, f"GET {self.status_path}":
            stub.add_route(route, {"id": "batch_1", "status": "in_progress"})

    def start(self, caller, bodies):
        lines = [
            {"custom_id": str(index), "method": "POST", "url": CHAT.route, "body": body}
            for index, body in enumerate(bodies)
        ]
        client = create_openai_client(caller)
        file = client.files.create(file=("batch.jsonl", encode_jsonl(lines)), purpose="batch")
        client.batches.create(input_file_id=file.id, endpoint=CHAT.route, completion_window="24h")

    def get_upstream_bodies(self):
        return [
            json.loads(line)["body"] for line in self.stub.find_requests("POST /v1/files")[0].form["file"].splitlines()
        ]

    def complete(self, usages):
        """Completes the batch. Each of `usages` is (input tokens, output tokens), or None for a failed item."""
        results = [
            {"status_code": 200, "body": build_chat_completion(*usage)} if usage else {"status_code": 400}
            for usage in usages
        ]
        lines = [{"custom_id": str(index), "response": result, "error": None} for index, result in enumerate(results)]
        self.stub.add_route(
            "GET /v1/files/file-out/content", RawResponse(encode_jsonl(lines), "application/octet-stream")
        )
        self.stub.add_route(
            f"GET {self.status_path}", {"id": "batch_1", "status": "completed", "output_file_id": "file-out"}
        )

    def read_result_ids(self, caller):
        client = create_openai_client(caller)
        lines = client.files.content(client.batches.retrieve("batch_1").output_file_id).text.splitlines()
        return [json.loads(line)["custom_id"] for line in lines]


class AnthropicBatches:
    api = MESSAGES
    output_limit_field = "max_tokens"
    error_type = anthropic.APIStatusError
    start_route = "POST /v1/messages/batches"
    status_path = "/v1/messages/batches/batch_1"

    def __init__(self, stub):
        self.stub = stub
        for route in self.start_route, f"GET {self.status_path}":
            stub.add_route(route, {"id": "batch_1", "processing_status": "in_progress", "results_url": None})

    def start(self, caller, bodies):
        requests = [{"custom_id": str(index), "params": body} for index, body in enumerate(bodies)]
        create_anthropic_client(caller).messages.batches.create(requests=requests)

    def get_upstream_bodies(self):
        return [item["params"] for item in self.stub.find_requests(self.start_route)[0].body["requests"]]

    def complete(self, usages):
        results = [
            {"type": "succeeded", "message": build_message(*usage)} if usage else {"type": "errored"}
            for usage in usages
        ]
        lines = [{"custom_id": str(index), "result": result} for index, result in enumerate(results)]
        self.stub.add_route(f"GET {self.status_path}/results", RawResponse(encode_jsonl(lines), "application/x-jsonl"))
        url = f"{self.stub.url}{self.status_path}/results"
        self.stub.add_route(
            f"GET {self.status_path}", {"id": "batch_1", "processing_status": "ended", "results_url": url}
        )

    def read_result_ids(self, caller):
        return [result.custom_id for result in create_anthropic_client(caller).messages.batches.results("batch_1")]


@pytest.fixture(params=[OpenAiBatches, AnthropicBatches], ids=["openai", "anthropic"])
def batches(request, stub, stub_gateway):
    stub_gateway.configure(models={CHAT.model: HALF_PRICE, MESSAGES.model: HALF_PRICE})
    return request.param(stub)


@pytest.fixture
def queued_response(stub):
    stub.add_route("POST /v1/responses", QUEUED_RESPONSE)
    stub.add_route("GET /v1/responses/resp_1", QUEUED_RESPONSE)


def wait_for_final_spend(gateway):
    """Waits until nothing is held, and returns the spend in nano-dollars."""
    wait_until(lambda: gateway.get_held() == 0)
    return gateway.get_spent()


@pytest.mark.parametrize("stop_method", [None, "stop", "kill"])
def test_background_response_is_held_until_complete_and_charged_once(stub_gateway, stub, queued_response, stop_method):
    caller = stub_gateway.start().create_key()
    assert (
        create_openai_client(caller).responses.create(model="gpt-test", input=PROMPT, background=True).status
        == "queued"
    )
    hold = stub_gateway.get_held()
    assert hold >= compute_cost(5, 1024)
    # Looking up a stored object waits until the ledger is on disk.
    assert create_openai_client(caller).responses.retrieve("resp_1").status == "queued"
    if stop_method:
        getattr(stub_gateway, stop_method)()
        stub_gateway.start()
    assert (stub_gateway.get_spent(), stub_gateway.get_held()) == (0, hold)

    stub.add_route("GET /v1/responses/resp_1", build_response(20, 300))
    assert [create_openai_client(caller).responses.retrieve("resp_1").output_text for _ in range(2)] == ["Hi", "Hi"]
    assert wait_for_final_spend(stub_gateway) == compute_cost(20, 300)
    assert stub_gateway.restart().get_spent() == compute_cost(20, 300)


def test_background_response_is_charged_without_client_polling(stub_gateway, stub, queued_response):
    stub.add_route("GET /v1/responses/resp_1", build_response(20, 300))
    stub_gateway.start().create_key().call(RESPONSES, background=True)
    assert wait_for_final_spend(stub_gateway) == compute_cost(20, 300)


def test_interrupted_background_stream_is_polled_to_completion(stub_gateway, stub):
    stub.add_route("POST /v1/responses", build_sse_response({"type": "response.created", "response": QUEUED_RESPONSE}))
    stub.add_route("GET /v1/responses/resp_1", build_response(20, 300))
    caller = stub_gateway.start().create_key()
    caller.call(RESPONSES, background=True, stream=True)
    caller.get("/v1/responses/resp_1")
    assert wait_for_final_spend(stub_gateway) == compute_cost(20, 300)


@pytest.mark.parametrize(
    "final_response",
    [RawResponse(b"{}", status=404), QUEUED_RESPONSE | {"status": "cancelled"}],
    ids=["gone", "no usage"],
)
def test_background_response_with_lost_usage_is_charged_its_hold(stub_gateway, stub, queued_response, final_response):
    caller = stub_gateway.start().create_key()
    hold = to_nanos(caller.call(RESPONSES, background=True).headers["x-spendstop-held-usd"])
    stub.add_route("GET /v1/responses/resp_1", final_response)
    caller.get("/v1/responses/resp_1")
    assert wait_for_final_spend(stub_gateway) == hold > 0


def test_budget_held_for_background_response_cannot_be_spent(stub_gateway, queued_response):
    caller = stub_gateway.start(policy={"spend": {"total": 0.02}, "wait": "0s"}).create_key()
    assert [get_status_and_guard(caller.call(RESPONSES, background=True)) for _ in range(2)] == [
        (200, None),
        (429, "held"),
    ]


def test_each_batch_item_is_limited_and_held(stub_gateway, batches):
    output_limits = [100, 50_000, 300]
    batches.start(
        stub_gateway.start().create_key(),
        [
            batches.api.build_request(PROMPT, **{batches.output_limit_field: max_output_tokens})
            for max_output_tokens in output_limits
        ],
    )
    assert batches.get_upstream_bodies() == [
        batches.api.build_request(PROMPT, **{batches.output_limit_field: max_output_tokens})
        for max_output_tokens in (100, 1024, 300)
    ]
    assert compute_cost(15, 1424) / 2 <= stub_gateway.get_held() <= compute_cost(1500, 1424) / 2


@pytest.mark.parametrize("stop_method", [None, "stop", "kill"])
def test_batch_is_charged_once_at_batch_price_for_successful_items(stub_gateway, stub, batches, stop_method):
    caller = stub_gateway.start().create_key()
    batches.start(caller, [batches.api.build_request(PROMPT)] * 4)
    hold = stub_gateway.get_held()
    assert get_status_and_guard(caller.get(batches.status_path)) == (200, None)
    if stop_method:
        getattr(stub_gateway, stop_method)()
        stub_gateway.start()
    assert (stub_gateway.get_spent(), stub_gateway.get_held()) == (0, hold)

    batches.complete([(10, 200), None, (30, 400)])
    assert batches.read_result_ids(caller) == batches.read_result_ids(caller) == ["0", "1", "2"]
    assert wait_for_final_spend(stub_gateway) == compute_cost(40, 600) / 2
    assert stub_gateway.restart().get_spent() == compute_cost(40, 600) / 2
    assert not [request for request in stub.requests if caller.key in str(request.headers)]


@pytest.mark.parametrize(
    ("fields", "expected_guard"),
    [
        ({"model": "gpt-4o"}, "models"),
        ({"tools": [{"type": "web_search"}]}, "hosted_tools"),
        ({"turbo": True}, "unknown_fields"),
        ({"messages": [{"role": "user", "content": "a " * 5000}]}, "input_tokens"),
    ],
)
def test_one_item_violating_policy_refuses_entire_batch(stub_gateway, stub, batches, fields, expected_guard):
    caller = stub_gateway.start(policy={"models": ["*-test"]}).create_key()
    with pytest.raises(batches.error_type, match="Item `1`") as refusal:
        batches.start(caller, [batches.api.build_request(PROMPT), batches.api.build_request(PROMPT, **fields)])
    assert (get_status_and_guard(refusal.value.response)[1], stub.requests) == (expected_guard, [])


def test_batch_cannot_request_logprobs_that_need_rounding(stub_gateway, stub):
    caller = stub_gateway.start({"logprobs": {"top": 2, "decimals": 1}}).create_key()
    with pytest.raises(openai.BadRequestError) as refusal:
        OpenAiBatches(stub).start(caller, [CHAT.build_request(PROMPT, logprobs=True)])
    assert (get_status_and_guard(refusal.value.response), stub.requests) == ((400, "logprobs"), [])


def test_batch_exceeding_budget_is_not_started(stub_gateway, stub, batches):
    caller = stub_gateway.start(policy={"spend": {"total": 0.05}}).create_key()
    with pytest.raises(batches.error_type) as refusal:
        batches.start(caller, [batches.api.build_request(PROMPT)] * 7)
    assert (refusal.value.status_code, stub.find_requests(batches.start_route), stub_gateway.get_held()) == (402, [], 0)


def test_other_key_cannot_read_or_cancel_batch(stub_gateway, batches):
    batches.start(stub_gateway.start().create_key(), [batches.api.build_request(PROMPT)])
    other_caller = stub_gateway.create_key("other")
    assert (
        get_status_and_guard(other_caller.get(batches.status_path))
        == get_status_and_guard(send_request(other_caller, f"{batches.status_path}/cancel"))
        == (403, "owner")
    )


@pytest.mark.parametrize(("file_id", "refusal"), [("file-in", (400, "request")), ("file-unseen", (403, "owner"))])
def test_batch_accepts_only_file_validated_as_batch_input(stub_gateway, stub, file_id, refusal):
    OpenAiBatches(stub)
    caller = stub_gateway.start().create_key()
    create_openai_client(caller).files.create(file=("batch.jsonl", b"{}"), purpose="user_data")
    assert (
        get_status_and_guard(send_request(caller, "/v1/batches", {"input_file_id": file_id, "endpoint": CHAT.route}))
        == refusal
    )
    assert stub.find_requests("POST /v1/batches") == []
