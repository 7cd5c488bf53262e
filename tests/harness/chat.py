"""OpenAI's Chat Completions API: request and response formats."""

from .api import Api
from .billing import count_tokens
from .model_output import encode_sse


class ChatApi(Api):
    name = "chat"
    model = "gpt-test"
    route = "/v1/chat/completions"
    # Chat Completions has no token counting route, so the gateway uses that of the Responses API.
    count_route = "/v1/responses/input_tokens"
    upstream = "openai"
    base_path = "/v1"

    def build_headers(self, key):
        return {"authorization": f"Bearer {key}"}

    def build_request(self, prompt, **fields):
        return {"model": self.model, "messages": [{"role": "user", "content": prompt}], **fields}

    def extract_text(self, response):
        return response["choices"][0]["message"]["content"]

    def extract_streamed_text(self, events):
        choices = [choice for event in events for choice in event.get("choices", []) if choice["index"] == 0]
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    def get_max_output_tokens(self, body):
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def get_choice_count(self, body):
        return body.get("n") or 1

    def count_prompt_tokens(self, body):
        return count_tokens([body["messages"], body.get("tools")])

    def build_error(self, message):
        return {"error": {"message": message, "type": "server_error", "param": None, "code": None}}

    def build_error_event(self, message):
        return encode_sse(self.build_error(message))

    def build_usage(self, usage):
        cache_write_tokens = usage.cache_write + usage.cache_write_1h
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt_tokens + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": cache_write_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def build_response(self, output, usage):
        message = {"role": "assistant", "content": output.text}
        if output.tool_name:
            message |= {"content": None, "tool_calls": [_build_tool_call(output, output.text)]}
        choices = [
            {"index": index, "message": message, "finish_reason": _get_finish_reason(output)}
            for index in range(output.choice_count)
        ]
        return _build_envelope("chat.completion", output, choices) | ({} if usage is None else {"usage": usage})

    def build_stream_events(self, body, output, usage):
        if output.tool_name:
            deltas = [{"role": "assistant", "tool_calls": [{"index": 0, **_build_tool_call(output, "")}]}]
            deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": chunk}}]} for chunk in output.chunks]
        else:
            deltas = [{"role": "assistant", "content": ""}, *({"content": chunk} for chunk in output.chunks)]
        for delta, finish_reason in [*((delta, None) for delta in deltas), ({}, _get_finish_reason(output))]:
            for index in range(output.choice_count):
                choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
                yield encode_sse(_build_envelope("chat.completion.chunk", output, [choice]))
        if usage is not None and (body.get("stream_options") or {}).get("include_usage"):
            yield encode_sse(_build_envelope("chat.completion.chunk", output, []) | {"usage": usage})
        yield encode_sse("[DONE]")


def _build_envelope(kind, output, choices):
    return {"id": "chatcmpl-1", "object": kind, "created": 1700000000, "model": output.model, "choices": choices}


def _build_tool_call(output, arguments):
    function = {"name": output.tool_name, "arguments": arguments}
    return {"id": f"call_{output.sequence_number}", "type": "function", "function": function}


def _get_finish_reason(output):
    return "tool_calls" if output.tool_name else "length" if output.reached_max_tokens else "stop"
