"""Google's Gemini API: request and response formats. The path selects the model and streaming."""

import json
import re

from .api import Api
from .billing import count_tokens
from .model_output import encode_sse

PATH_PATTERN = re.compile(r"/v1(?:beta)?/models/(?P<model>[^:]+):(?P<method>\w+)")
OPERATIONS = {
    "generateContent": "generate",
    "streamGenerateContent": "generate",
    "countTokens": "count",
    "embedContent": "embed",
    "batchEmbedContents": "embed",
}
EMBEDDING_VECTOR = [0.25, -0.5, 0.75]


class GeminiApi(Api):
    name = "gemini"
    model = "gemini-test"
    route = f"/v1beta/models/{model}:generateContent"
    count_route = f"/v1beta/models/{model}:countTokens"
    upstream = "gemini"
    base_path = ""

    def get_route(self, fields):
        method = "streamGenerateContent?alt=sse" if fields.get("stream") else "generateContent"
        return f"/v1beta/models/{fields.get('model', self.model)}:{method}"

    def get_operation(self, path):
        match = PATH_PATTERN.fullmatch(path)
        return match and OPERATIONS.get(match["method"])

    def get_model(self, request):
        return PATH_PATTERN.match(request.path)["model"]

    def is_streamed(self, request):
        return PATH_PATTERN.match(request.path)["method"] == "streamGenerateContent"

    def build_headers(self, key):
        return {"x-goog-api-key": key}

    def build_request(self, prompt, model=None, stream=None, **fields):
        return {"contents": [{"role": "user", "parts": [{"text": prompt}]}], **fields}

    def extract_text(self, response):
        return "".join(part.get("text", "") for part in response["candidates"][0]["content"]["parts"])

    def extract_streamed_text(self, events):
        return "".join(self.extract_text(event) for event in events if "candidates" in event)

    def get_max_output_tokens(self, body):
        return _get_field(_get_generation_config(body), "maxOutputTokens")

    def get_choice_count(self, body):
        return _get_field(_get_generation_config(body), "candidateCount") or 1

    def count_prompt_tokens(self, body):
        return count_tokens([_get_field(body, name) for name in ("contents", "systemInstruction", "tools")])

    def build_count_response(self, body):
        return {"totalTokens": self.count_prompt_tokens(body.get("generateContentRequest", body))}

    def build_embedding_response(self, body):
        """Returns the response and the number of billed tokens."""
        inputs = body.get("requests", [body])
        token_count = count_tokens([item["content"]["parts"] for item in inputs])
        vectors = [{"values": EMBEDDING_VECTOR} for _ in inputs]
        response = {"embeddings": vectors} if "requests" in body else {"embedding": vectors[0]}
        return response | {"usageMetadata": {"promptTokenCount": token_count}}, token_count

    def build_error(self, message):
        return {"error": {"code": 500, "message": message, "status": "INTERNAL"}}

    def build_error_event(self, message):
        return encode_sse(self.build_error(message))

    def build_usage(self, usage):
        token_counts = {
            "promptTokenCount": usage.prompt_tokens,
            "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": usage.output - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.prompt_tokens + usage.output,
        }
        return {name: token_count for name, token_count in token_counts.items() if token_count}

    def build_response(self, output, usage):
        return _build_last_chunk(
            output, _build_function_call(output) if output.tool_name else {"text": output.text}, usage
        )

    def build_stream_events(self, body, output, usage):
        # A tool call is sent in a single chunk.
        *parts, last_part = (
            [_build_function_call(output)] if output.tool_name else [{"text": chunk} for chunk in output.chunks or [""]]
        )
        for part in parts:
            yield encode_sse(_build_chunk(output, part))
        yield encode_sse(_build_last_chunk(output, last_part, usage))


def _get_field(value, name):
    """Reads the field `name`, in camel case or snake case."""
    return value.get(name, value.get(re.sub("([A-Z])", r"_\1", name).lower()))


def _get_generation_config(body):
    return _get_field(body, "generationConfig") or {}


def _build_function_call(output):
    return {"functionCall": {"name": output.tool_name, "args": json.loads(output.text)}, "thoughtSignature": "c2lnbmVk"}


def _build_chunk(output, part, **finish_fields):
    content = {"role": "model", "parts": [part]}
    candidates = [{"index": index, "content": content, **finish_fields} for index in range(output.choice_count)]
    return {"candidates": candidates, "modelVersion": output.model, "responseId": f"response-{output.sequence_number}"}


def _build_last_chunk(output, part, usage):
    chunk = _build_chunk(output, part, finishReason="MAX_TOKENS" if output.reached_max_tokens else "STOP")
    return chunk | ({} if usage is None else {"usageMetadata": usage})
