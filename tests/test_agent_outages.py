"""A real coding agent finishes its task through a provider outage that opens the breaker, with no operator."""

import time

import pytest

from coding_agents import CLAUDE_CODE
from harness import PROMPT

FINAL_TEXT = "The task is finished."
OUTAGE_SECONDS = 3
FAILURES = {
    "502": lambda _: {"status": 502},
    # After an interrupted stream, Claude Code retries without streaming.
    "cut stream": lambda request: {"disconnect_after": 2 if CLAUDE_CODE.api.is_streamed(request) else 0},
}


@pytest.mark.parametrize("failure_name", FAILURES)
def test_claude_code_resumes_after_outage(list_price_gateway, provider, tmp_path, failure_name):
    # Two failures exceed `loss`, and the pause outlasts the outage.
    breaker = {"loss": "0.01", "cooldown": "4s", "max_cooldown": "4s"}
    gateway = list_price_gateway.start(upstreams={CLAUDE_CODE.api.upstream: {"breaker": breaker}})
    caller = gateway.create_key(policy="agent")
    request_times = []

    def choose_script(request):
        request_times.append(time.monotonic())
        is_in_outage = len(request_times) <= 2 or request_times[-1] - request_times[1] < OUTAGE_SECONDS
        return FAILURES[failure_name](request) if is_in_outage else {"text": FINAL_TEXT}

    provider.set_script_factory(choose_script)
    result = CLAUDE_CODE.run_task(gateway.url, caller.key, tmp_path / "work", PROMPT)

    assert (result.status, result.stdout.strip()) == (0, FINAL_TEXT), result.output
    assert [call["outcome"] for call in gateway.list_calls(admitted=True)] == ["lost", "lost", "ok"]
    gateway.wait_for_log("the breaker is open")
