"""Real coding agents run through the gateway with the `agent` preset, each on its default model."""

import re
from contextlib import ExitStack

import pytest

from coding_agents import AGENTS, CLAUDE_CODE, CODEX
from harness import PROMPT, PROVIDER_KEY, WAIT_TIMEOUT_SECONDS, wait_until
from harness.model_output import OUTPUT_WORD
from harness.recording_proxy import RecordingProxy
from sdks.frameworks import FRAMEWORKS, run_framework

NOTE_TEXT = "The key is under the third flowerpot.\n"
FINAL_TEXT = "The note is copied."
# The last alternative is Gemini's ping: an HTTP chunk that contains only a newline.
PING_PATTERN = re.compile(rb"event: ping|event: keepalive|\n: |\r\n1\r\n\n\r\n")

parametrize_all_agents = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)


@pytest.fixture
def work_directory(tmp_path):
    (directory := tmp_path / "work").mkdir()
    (directory / "note.txt").write_text(NOTE_TEXT)
    return directory


def build_copy_steps(agent, directory):
    return agent.build_steps(directory / "note.txt", directory / "copy.txt", NOTE_TEXT)


def script_agent_turns(provider, agent, scripts):
    """Scripts the model's turns with `scripts`, independently of the agent's auxiliary requests."""
    scripts = iter(scripts)
    provider.set_script_factory(lambda request: agent.get_auxiliary_script(request) or next(scripts))


def list_outcomes(gateway):
    return [call["outcome"] for call in gateway.list_calls()]


def strip_gateway_fields(request):
    """Returns the request body without the fields that the gateway sets, as the prompt cache compares it."""
    body = request.body
    for name in ("max_tokens", "max_output_tokens", "service_tier"):
        body.pop(name, None)
    body.get("generationConfig", {}).pop("maxOutputTokens", None)
    return body | {"tools": [tool for tool in body.get("tools", []) if tool.get("type") != "web_search"]}


@parametrize_all_agents
def test_agent_completes_task_and_requests_are_forwarded_unchanged(agent, list_price_gateway, provider, work_directory):
    caller = list_price_gateway.start().create_key(policy="agent")
    turns = [*({"tool_call": step} for step in build_copy_steps(agent, work_directory)), {"text": FINAL_TEXT}]
    script_agent_turns(provider, agent, [turn | {"reasoning": 20, "cache_read": 3000} for turn in turns])

    with RecordingProxy(list_price_gateway.url) as proxy:
        result = agent.run_task(proxy.url, caller.key, work_directory, PROMPT)

    assert (result.status, result.stdout.strip()) == (0, FINAL_TEXT), result.output
    assert (work_directory / "copy.txt").read_text() == NOTE_TEXT
    assert NOTE_TEXT.strip().encode() in provider.requests[-1].raw_body
    assert set(list_outcomes(list_price_gateway)) == {"ok"}
    assert list_price_gateway.get_spent() == provider.billed_nanos > 0

    client_requests = sorted(proxy.post_requests, key=lambda request: len(request.raw_body))
    for client_request, upstream_request in zip(client_requests, provider.requests, strict=True):
        assert upstream_request.path == client_request.path
        assert strip_gateway_fields(upstream_request) == strip_gateway_fields(client_request)
        assert [upstream_request.headers.get(name) for name in agent.client_headers] == [
            *map(client_request.headers.get, agent.client_headers)
        ]
        assert all(name in client_request.headers for name in agent.client_headers)
        assert agent.cache_marker in upstream_request.raw_body
        assert "web_search" not in [tool.get("type") for tool in upstream_request.body.get("tools", [])]
        requested_limit = agent.api.get_max_output_tokens(client_request.body)
        assert agent.api.get_max_output_tokens(upstream_request.body) == (requested_limit or 32_000)
        assert PROVIDER_KEY in str(upstream_request.headers)
        assert caller.key not in str(upstream_request.headers)


@parametrize_all_agents
def test_agent_prints_refusal_and_exits_when_budget_is_spent(agent, list_price_gateway, provider, work_directory):
    caller = list_price_gateway.start(policies={"agent": {"spend": {"total": 1}}}).create_key(policy="agent")
    read_step = build_copy_steps(agent, work_directory)[0]

    def reason_until_output_limit(request):
        return agent.get_auxiliary_script(request) or {"tool_call": read_step} | dict.fromkeys(
            ["output", "reasoning"], agent.api.get_max_output_tokens(request.body) - 100
        )

    provider.set_script_factory(reason_until_output_limit)

    result = agent.run_task(list_price_gateway.url, caller.key, work_directory, PROMPT)

    assert result.status != 0
    assert "Budget spent: key `app` may use $1.00 in total" in result.output
    assert "set `spend.total` in [policies.agent]" in result.output
    assert provider.requests
    assert list_outcomes(list_price_gateway) == ["ok"] * len(provider.requests) + ["spend"]
    assert list_price_gateway.get_spent() == provider.billed_nanos <= 10**9


@pytest.mark.usefixtures("isolated_env")
def test_every_client_accepts_keepalive_pings_on_idle_stream(list_price_gateway, provider, run_in_background, tmp_path):
    # All clients wait concurrently, because a ping is sent only after a long idle period.
    key = list_price_gateway.start().create_key(policy="agent").key
    provider.set_script(gate=(gate := provider.create_gate()), gate_after=1)
    agents = [CLAUDE_CODE, CODEX]
    frameworks = list(FRAMEWORKS)

    with ExitStack() as exit_stack:
        names = [*(agent.name for agent in agents), *frameworks]
        proxies = {name: exit_stack.enter_context(RecordingProxy(list_price_gateway.url)) for name in names}
        agent_futures = [
            run_in_background(agent.run_task, proxies[agent.name].url, key, tmp_path / agent.name, PROMPT)
            for agent in agents
        ]
        framework_futures = {
            name: run_in_background(run_framework, name, proxies[name].url, key, stream=True) for name in frameworks
        }

        # Give each client a separate timeout, because a busy machine is slow to start them all.
        for started_count in range(1, len(proxies) + 1):
            gate.wait_for(started_count)
        for proxy in proxies.values():
            wait_until(lambda proxy=proxy: PING_PATTERN.search(proxy.response_bytes), 2 * WAIT_TIMEOUT_SECONDS)
        gate.open()

        assert {
            name: future.result(WAIT_TIMEOUT_SECONDS) for name, future in framework_futures.items()
        } == dict.fromkeys(framework_futures, OUTPUT_WORD * 5)
        for result in (future.result(WAIT_TIMEOUT_SECONDS) for future in agent_futures):
            assert (result.status, result.stdout.split()) == (0, (OUTPUT_WORD * 5).split()), result.output

    assert list_outcomes(list_price_gateway) == ["ok"] * len(proxies)
    assert list_price_gateway.get_spent() == provider.billed_nanos
