"""Anthropic's Messages API: request and response formats."""

import json

from .api import Api
from .billing import count_tokens
from .model_output import encode_sse


class MessagesApi(Api):
    name = "messages"
    model = "claude-test"
    route = "/v1/messages"
    count_route = "/v1/messages/count_tokens"
    upstream = "anthropic"
    base_path = ""

    def build_headers(self, key):
        return {"x-api-key": key, "anthropic-version": "2023-06-01"}

    def build_request(self, prompt, **fields):
        return {"model": self.model, "max_tokens": 1024, "messages": [{"role": "user", "content": prompt}], **fields}

    def extract_text(self, response):
        return "".join(block.get("text", "") for block in response["content"])

    def extract_streamed_text(self, events):
        return "".join(event.get("delta", {}).get("text", "") for event in events)

    def get_max_output_tokens(self, body):
        return body["max_tokens"]

    def count_prompt_tokens(self, body):
        return count_tokens([body["messages"], body.get("system"), body.get("tools")])

    def build_count_response(self, body):
        return {"input_tokens": self.count_prompt_tokens(body)}

    def build_error(self, message):
        return {"type": "error", "error": {"type": "api_error", "message": message}}

    def build_error_event(self, message):
        return encode_sse(self.build_error(message), "error")

    def build_usage(self, usage):
        return {
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write + usage.cache_write_1h,
            "cache_creation": {
                "ephemeral_5m_input_tokens": usage.cache_write,
                "ephemeral_1h_input_tokens": usage.cache_write_1h,
            },
        }

    def build_response(self, output, usage):
        block = (
            _build_tool_use_block(output, json.loads(output.text))
            if output.tool_name
            else _build_text_block(output.text)
        )
        return _build_message(output, [block], _get_stop_reason(output)) | ({} if usage is None else {"usage": usage})

    def build_stream_events(self, body, output, usage):
        # `message_start` reports the input tokens, and `message_delta` the output tokens.
        start_usage = {} if usage is None else {"usage": usage | {"output_tokens": 1}}
        end_usage = {} if usage is None else {"usage": {"output_tokens": usage.get("output_tokens")}}
        block = _build_tool_use_block(output, {}) if output.tool_name else _build_text_block("")
        kind, field = ("input_json_delta", "partial_json") if output.tool_name else ("text_delta", "text")
        yield _encode_event("message_start", message=_build_message(output, [], None) | start_usage)
        yield _encode_event("content_block_start", index=0, content_block=block)
        for chunk in output.chunks:
            yield _encode_event("content_block_delta", index=0, delta={"type": kind, field: chunk})
        yield _encode_event("content_block_stop", index=0)
        yield _encode_event(
            "message_delta", delta={"stop_reason": _get_stop_reason(output), "stop_sequence": None}, **end_usage
        )
        yield _encode_event("message_stop")


def _encode_event(kind, **fields):
    return encode_sse({"type": kind, **fields}, kind)


def _build_message(output, content, stop_reason):
    metadata = {"id": f"msg_{output.sequence_number}", "type": "message", "role": "assistant", "model": output.model}
    return metadata | {"content": content, "stop_reason": stop_reason, "stop_sequence": None}


def _build_text_block(text):
    return {"type": "text", "text": text}


def _build_tool_use_block(output, arguments):
    return {"type": "tool_use", "id": f"toolu_{output.sequence_number}", "name": output.tool_name, "input": arguments}


def _get_stop_reason(output):
    return "tool_use" if output.tool_name else "max_tokens" if output.reached_max_tokens else "end_turn"
