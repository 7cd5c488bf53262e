"""Chat Completions cases of other shapes and sizes, and cases that each exercise one feature of the gateway."""

from __future__ import annotations

import json
import random
from dataclasses import replace
from pydoc_data.topics import topics

from cases import (
    CASES,
    SERIAL_PLACEHOLDER,
    TURN_BYTES,
    Case,
    Json,
    build_chat_exchange,
    build_conversation,
    split_into_turns,
)

# The median input tokens of each of 20 quantile bins of 40,216 real calls, from Microsoft's Azure/AzurePublicDataset
# (CC-BY-4.0) and kvcache-ai/Mooncake (Apache-2.0). Their responses average 210 tokens; the mock's has 200.
REAL_INPUT_TOKEN_COUNTS = [96, 206, 378, 399, 426, 893, 979, 1037, 1082, 1139]
REAL_INPUT_TOKEN_COUNTS += [1312, 1590, 2091, 2667, 3865, 4317, 6213, 9024, 15320, 29741]
BYTES_PER_TOKEN = 4
PROSE = " ".join(" ".join(topics.values()).split())
CHINESE_WORDS = "网关 位于 应用 和 模型 之间 每次 调用 都要 先 预留 费用 然后 按照 实际 用量 结算"
CHINESE_WORDS += " 如果 预算 不足 请求 就会 被 拒绝 的 了 。"
TASKS_SCHEMA = {"type": "array", "maxItems": 20, "items": {"type": "object", "required": ["kind", "goal"]}}
PLAN_SCHEMA = {"type": "object", "required": ["tasks"], "properties": {"tasks": TASKS_SCHEMA}}
SMALL_CASE, LARGE_CASE, STREAM_CASE = CASES[:3]


def build_body(turns: list[Json], **extra_fields: object) -> bytes:
    return json.dumps(build_chat_exchange(turns)[1] | extra_fields, ensure_ascii=False).encode()


def build_large_case(name: str, turns: list[Json], **extra_fields: object) -> Case:
    return replace(LARGE_CASE, name=f"Chat, {name}", request=build_body(turns, **extra_fields))


def build_chinese_turns(size_bytes: int) -> list[Json]:
    text = "".join(random.Random(0).choices(CHINESE_WORDS.split(), k=size_bytes // 3))
    return split_into_turns(text[: size_bytes // 3], TURN_BYTES // 3)


def build_tools(tool_count: int) -> list[Json]:
    def build_tool(index: int) -> Json:
        description = PROSE[index * 300 :][:300]
        fields = {name: {"type": "string", "description": description[-50:]} for name in ["path", "query", "format"]}
        parameters = {"type": "object", "properties": fields, "required": ["path"]}
        return {"name": f"tool_{index}", "description": description, "parameters": parameters}

    return [{"type": "function", "function": build_tool(index)} for index in range(tool_count)]


def build_agent_history_case() -> Case:
    turns: list[Json] = [{"role": "user", "content": "Find out why the tests hang."}]
    for index, turn in enumerate(build_conversation(90_000)):
        function = {"name": "tool_0", "arguments": json.dumps({"path": f"src/part_{index}.py"})}
        call = {"id": f"call_{index:024}", "type": "function", "function": function}
        turns.append({"role": "assistant", "content": None, "tool_calls": [call]})
        turns.append({"role": "tool", "tool_call_id": call["id"], "content": turn["content"]})
    # Within a run, an identical request would be refused as a loop.
    turns[-1]["content"] += SERIAL_PLACEHOLDER
    return build_large_case("100 KB agent history", turns, tools=build_tools(1))


def with_run(case: Case) -> Case:
    run_settings = "run = { steps = 1_000_000_000, spend = 1_000_000, fanout = 500 }"
    return replace(case, name=f"{case.name} in a run", headers={"x-spendstop-run": "bench"}, settings=run_settings)


def build_token_counting_case() -> Case:
    """`input_tokens` is above the token count (about 22,000) but below the byte bound, so the gateway must tokenize."""
    turns = build_conversation(100_000)
    turns[-1]["content"] = SERIAL_PLACEHOLDER + turns[-1]["content"]
    return replace(build_large_case("100 KB counted, last turn new", turns), settings="input_tokens = 25_000")


def build_plan_case() -> Case:
    response = json.loads(SMALL_CASE.events[0])
    tasks = [{"kind": "search", "goal": PROSE[index * 80 :][:80]} for index in range(10)]
    response["choices"][0]["message"]["content"] = json.dumps({"tasks": tasks})
    case = replace(SMALL_CASE, name="Chat, 1 KB under a plan", events=[json.dumps(response).encode()])
    settings = 'plan = "tasks"\n[plans.tasks]\nschema = "tasks.json"'
    return replace(case, settings=settings, files={"tasks.json": json.dumps(PLAN_SCHEMA)})


def build_handoff_case(name: str, size_bytes: int) -> Case:
    """The gateway serves this route itself. Behind nginx, the provider sends a response of the same size."""
    request = json.dumps({"task": "Summarise this.", "source_model": "planner", "content": PROSE[:size_bytes]}).encode()
    return replace(LARGE_CASE, name=f"Handoff, {name}", path="/spendstop/handoff", request=request, events=[request])


def build_long_stream_case() -> Case:
    *word_events, stop_event, usage_event, done_event = STREAM_CASE.events
    usage_event = usage_event.replace(b'"completion_tokens":200', b'"completion_tokens":2000')
    return replace(
        STREAM_CASE,
        name="Chat, 2,000 events",
        policy="agent",
        events=[*word_events * 10, stop_event, usage_event, done_event],
    )


def build_real_sizes_case() -> Case:
    bodies = [
        build_body(split_into_turns(PROSE[: token_count * BYTES_PER_TOKEN])) for token_count in REAL_INPUT_TOKEN_COUNTS
    ]
    random.Random(0).shuffle(bodies)
    return replace(LARGE_CASE, name="Chat, real sizes", request=bodies[0], additional_requests=bodies[1:])


MANY_TURNS_CASE = build_large_case("2,000 turns", split_into_turns(PROSE[:200_000], 100))
WORKLOADS = [
    build_token_counting_case(),
    build_large_case("100 KB of prose", split_into_turns(PROSE[:100_000])),
    build_large_case("100 KB of Chinese", build_chinese_turns(100_000)),
    build_large_case("1 MB", build_conversation(1_000_000)),
    build_large_case("200 tools", build_conversation(900), tools=build_tools(200)),
    MANY_TURNS_CASE,
    build_long_stream_case(),
    build_agent_history_case(),
    with_run(build_agent_history_case()),
    build_plan_case(),
    build_handoff_case("1 KB", 900),
    build_handoff_case("100 KB", 100_000),
    replace(SMALL_CASE, name="Chat, 1 KB with a JWT", has_jwt=True),
    replace(SMALL_CASE, name="Chat, 1 KB over TLS", has_tls=True),
    replace(SMALL_CASE, name="Chat, 1 KB over 100,000 keys", key_count=100_000),
    build_real_sizes_case(),
]
PACED_STREAM_CASE = replace(
    STREAM_CASE, name="1,000 streams", connection_count=1000, event_interval_ms=20, settings="concurrency = 1024"
)
