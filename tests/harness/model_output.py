"""The scripted model's output for one request, independent of any API's format."""

import json
from dataclasses import dataclass

from .billing import Usage

OUTPUT_WORD = " word"


@dataclass(frozen=True)
class ModelOutput:
    # Numbers the provider's requests from 1, so that response IDs are unique.
    sequence_number: int
    model: str
    choice_count: int
    # The text of each choice, or the tool's arguments, with one token in each chunk.
    chunks: list[str]
    tool_name: str | None
    # Whether the tool's input is plain text instead of JSON.
    is_free_form: bool
    reached_max_tokens: bool
    usage: Usage

    @classmethod
    def from_script(cls, api, request, script, sequence_number):
        body = request.body
        max_output_tokens = None if script.ignore_max_tokens else api.get_max_output_tokens(body)
        choice_count = api.get_choice_count(body)
        output_tokens = script.output if max_output_tokens is None else min(script.output, max_output_tokens)
        reasoning_tokens = min(script.reasoning, output_tokens)
        tool_name = None
        is_free_form = False
        chunks = [OUTPUT_WORD] * (output_tokens - reasoning_tokens)
        if script.tool_call:
            tool_name, arguments = script.tool_call
            is_free_form = isinstance(arguments, str)
            arguments = arguments if is_free_form else json.dumps(arguments)
            chunks = _split_into_tokens(arguments)
        elif script.text is not None:
            chunks = _split_into_tokens(script.text)
        output_tokens = reasoning_tokens + len(chunks)
        prompt_tokens = api.count_prompt_tokens(body) if script.input is None else script.input
        cached_tokens = {kind: getattr(script, kind) for kind in ("cache_read", "cache_write", "cache_write_1h")}
        assert sum(cached_tokens.values()) <= prompt_tokens, "the script caches more tokens than the prompt has"
        usage = Usage(
            prompt_tokens - sum(cached_tokens.values()),
            output_tokens * choice_count,
            reasoning=reasoning_tokens * choice_count,
            **cached_tokens,
        )
        reached_max_tokens = not tool_name and script.text is None and output_tokens < script.output
        return cls(
            sequence_number,
            api.get_model(request),
            choice_count,
            chunks,
            tool_name,
            is_free_form,
            reached_max_tokens,
            usage,
        )

    @property
    def text(self):
        return "".join(self.chunks)


def _split_into_tokens(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def encode_sse(data, event_name=None):
    """Encodes one server-sent event."""
    line = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return (f"event: {event_name}\n{line}" if event_name else line).encode()
