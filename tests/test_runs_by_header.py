"""Runs started by a header: `x-spendstop-run`, and the session and sub-agent headers of coding agents."""

import pytest

from conversations import parametrize_all_apis
from harness import CHAT, GEMINI, get_status_and_guard
from run_support import OK, Run, call_spendstop_route, get_run_state

STEPS_REFUSAL = (402, "run_steps")


def build_claude_code_headers(agent=None, parent=None):
    headers = {"session-id": "main", "agent-id": agent, "parent-agent-id": parent}
    return {f"x-claude-code-{name}": value for name, value in headers.items() if value}


def build_codex_headers(agent=None, parent=None):
    parent_headers = {"x-codex-parent-thread-id": parent or "main"} if agent else {}
    return {"session-id": "main", "thread-id": agent or "main", **parent_headers}


parametrize_agent_headers = pytest.mark.parametrize(
    "build_headers", [build_claude_code_headers, build_codex_headers], ids=["claude_code", "codex"]
)


def send_calls(caller, *headers_per_call, api=CHAT):
    return [
        get_status_and_guard(caller.call(api, f"Question {index}", headers))
        for index, headers in enumerate(headers_per_call)
    ]


@parametrize_all_apis
@pytest.mark.parametrize("header", ["x-spendstop-run", "x-claude-code-session-id", "session-id"])
def test_each_header_value_is_separate_run_per_key(gateway, api, header):
    caller = gateway.with_upstream(GEMINI).start(policy={"run": {"steps": 1}}).create_key()
    first_run_headers = {header: "one"}
    second_run_headers = {header: "other"}
    assert send_calls(caller, first_run_headers, first_run_headers, second_run_headers, {}, {}, api=api) == [
        OK,
        STEPS_REFUSAL,
        OK,
        OK,
        OK,
    ]
    assert send_calls(gateway.create_key("second"), first_run_headers, api=api) == [OK]


def test_concurrent_first_calls_start_one_run(gateway, provider, run_in_background):
    caller = gateway.start(policy={"concurrency": 50, "run": {"steps": 5, "fanout": 50}}).create_key()
    calls = [
        run_in_background(caller.call, CHAT, f"Question {index}", build_claude_code_headers(f"agent-{index % 3}"))
        for index in range(30)
    ]
    assert [get_status_and_guard(call.result()) for call in calls].count(OK) == len(provider.requests) == 5


def test_header_cannot_escape_run_of_run_key(gateway):
    run = Run.open(gateway.start().create_key(), steps=1)
    assert send_calls(
        run.caller, {}, {"x-spendstop-run": "fresh"}, build_claude_code_headers("a"), build_codex_headers("b")
    ) == [OK, *[STEPS_REFUSAL] * 3]


@parametrize_agent_headers
def test_sub_agents_count_against_their_session(gateway, build_headers):
    caller = gateway.start(policy={"run": {"steps": 3}}).create_key()
    assert send_calls(caller, build_headers(), build_headers("a"), build_headers("b", "a"), build_headers("c")) == [
        OK,
        OK,
        OK,
        STEPS_REFUSAL,
    ]
    assert get_run_state(caller, "main")["steps"] == 3


@parametrize_agent_headers
def test_sub_agent_nesting_is_limited_by_depth(gateway, build_headers):
    caller = gateway.start().create_key()
    nested_headers = [
        build_headers(),
        build_headers("a"),
        build_headers("b", "a"),
        build_headers("c", "b"),
        build_headers("b", "a"),
    ]
    assert send_calls(caller, *nested_headers) == [OK, OK, OK, (402, "run_depth"), OK]


@parametrize_agent_headers
def test_stopping_session_by_name_stops_its_sub_agents(gateway, build_headers):
    caller = gateway.start().create_key()
    send_calls(caller, build_headers(), build_headers("a"))
    assert call_spendstop_route(caller, "DELETE", "runs/main").json()["status"] == "stopped"
    assert send_calls(caller, build_headers(), build_headers("a"), build_headers("new")) == [(402, "run_stopped")] * 3


def test_call_log_records_run_name(gateway):
    send_calls(gateway.start().create_key(), {"x-spendstop-run": "nightly"}, build_claude_code_headers("a"), {})
    assert [call.get("run") for call in gateway.list_calls()] == ["nightly", "main", None]


def test_oversized_run_name_is_refused(gateway):
    assert send_calls(gateway.start().create_key(), {"x-spendstop-run": "n" * 5000}) == [(400, "request")]
