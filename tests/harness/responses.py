"""OpenAI's Responses API: request and response formats."""

from .api import Api
from .billing import count_tokens
from .model_output import encode_sse


class ResponsesApi(Api):
    name = "responses"
    model = "gpt-test"
    route = "/v1/responses"
    count_route = "/v1/responses/input_tokens"
    upstream = "openai"
    base_path = "/v1"

    def build_headers(self, key):
        return {"authorization": f"Bearer {key}"}

    def build_request(self, prompt, **fields):
        return {"model": self.model, "input": prompt, **fields}

    def extract_text(self, response):
        return "".join(part["text"] for item in response["output"] for part in item.get("content", []))

    def extract_streamed_text(self, events):
        return "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")

    def get_max_output_tokens(self, body):
        return body.get("max_output_tokens")

    def count_prompt_tokens(self, body):
        return count_tokens([body.get("input"), body.get("instructions"), body.get("tools")])

    def build_count_response(self, body):
        return {"object": "response.input_tokens", "input_tokens": self.count_prompt_tokens(body)}

    def build_error(self, message):
        return {"error": {"message": message, "type": "server_error", "param": None, "code": None}}

    def build_error_event(self, message):
        error = {"code": "server_error", "message": message}
        response = {"id": "resp_failed", "object": "response", "status": "failed", "output": [], "error": error}
        return encode_sse({"type": "response.failed", "response": response}, "response.failed")

    def build_usage(self, usage):
        cache_write_tokens = usage.cache_write + usage.cache_write_1h
        return {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.output,
            "total_tokens": usage.prompt_tokens + usage.output,
            "input_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": cache_write_tokens},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def build_response(self, output, usage):
        status_fields = {"status": "completed"}
        if output.reached_max_tokens:
            status_fields = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return _build_initial_response(output) | status_fields | {"output": [_build_item(output)], "usage": usage}

    def build_stream_events(self, body, output, usage):
        response = self.build_response(output, usage)
        events = [
            ("created", {"response": _build_initial_response(output)}),
            *_build_item_events(output),
            (response["status"], {"response": response}),
        ]
        for index, (kind, fields) in enumerate(events):
            yield encode_sse({"type": f"response.{kind}", "sequence_number": index, **fields}, f"response.{kind}")


def _build_initial_response(output):
    metadata = {
        "id": f"resp_{output.sequence_number}",
        "object": "response",
        "created_at": 1700000000,
        "model": output.model,
    }
    return metadata | {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}


def _build_item(output):
    if not output.tool_name:
        message = {"type": "message", "id": f"msg_{output.sequence_number}", "role": "assistant"}
        return message | {"status": "completed", "content": [_build_text_part(output.text)]}
    call = {
        "id": f"fc_{output.sequence_number}",
        "call_id": f"call_{output.sequence_number}",
        "name": output.tool_name,
        "status": "completed",
    }
    if output.is_free_form:
        return call | {"type": "custom_tool_call", "input": output.text}
    return call | {"type": "function_call", "arguments": output.text}


def _build_item_events(output):
    item = _build_item(output)
    position = {"item_id": item["id"], "output_index": 0}
    if not output.tool_name:
        kind = "output_text"
        field = "text"
        empty_fields = {"content": []}
        position["content_index"] = 0
    elif output.is_free_form:
        kind = "custom_tool_call_input"
        field = "input"
        empty_fields = {"input": ""}
    else:
        kind = "function_call_arguments"
        field = "arguments"
        empty_fields = {"arguments": ""}

    yield "output_item.added", {"output_index": 0, "item": item | empty_fields | {"status": "in_progress"}}
    if not output.tool_name:
        yield "content_part.added", position | {"part": _build_text_part("")}
    for chunk in output.chunks:
        yield f"{kind}.delta", position | {"delta": chunk}
    yield f"{kind}.done", position | {field: output.text}
    if not output.tool_name:
        yield "content_part.done", position | {"part": _build_text_part(output.text)}
    yield "output_item.done", {"output_index": 0, "item": item}


def _build_text_part(text):
    return {"type": "output_text", "text": text, "annotations": []}
