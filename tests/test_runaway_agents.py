"""Real coding agents under `spendstop run`, with no other configuration, against a model that never finishes."""

import json
import re
from itertools import count

import pytest

from coding_agents import AGENTS, CLAUDE_CODE, CODEX, GEMINI_CLI
from harness import PROMPT, RESPONSES, Script, to_nanos
from harness.isolation import NODE, NODE_DIRECTORY
from harness.model_output import ModelOutput
from run_support import STOPPED_EXIT_STATUS, create_launcher

FINAL_TEXT = "All is read."
COMMANDS = {"claude-code": "claude", "codex": "codex", "codex-gpt-5.5": "codex", "gemini-cli": "gemini"}


def get_parameter_name(parameter):
    return getattr(parameter, "name", None)


def parametrize_agents(*agents):
    return pytest.mark.parametrize("agent", agents, ids=get_parameter_name)


@pytest.fixture
def launcher(list_price_gateway, tmp_path):
    with create_launcher(list_price_gateway, tmp_path) as launcher:
        yield launcher


@pytest.fixture
def run_agent(launcher, agent):
    """A function that runs the agent by its normal command name, under `spendstop run` with `flags`."""
    command = launcher.home / COMMANDS[agent.name]
    command.write_text(f'#!/bin/sh\nexec "{NODE}" "{NODE_DIRECTORY}/node_modules/{agent.program}" "$@"\n')
    command.chmod(0o755)
    launcher.env |= agent.disable_telemetry(launcher.home)
    return lambda flags: launcher.run(flags, command, *agent.arguments, PROMPT)


def build_read_script(agent, file_path, text="The key is under the third flowerpot.\n"):
    file_path.write_text(text)
    return {"tool_call": agent.build_steps(file_path, file_path, text)[0]}


def parse_receipt_spend(receipt):
    return to_nanos(re.search(r"spendstop: \$([\d.]+) of", receipt)[1])


def build_spawn_script(agent, request, sequence_number):
    """Returns the script for a turn in which the model starts a sub-agent and waits for it."""
    task = f"Hand part {sequence_number} on to someone else."
    if agent is CLAUDE_CODE:
        return {"tool_call": ("Agent", {"description": "Delegate", "prompt": task, "run_in_background": False})}
    if agent is GEMINI_CLI:
        return {"tool_call": ("invoke_agent", {"agent_name": "generalist", "prompt": task})}
    call = ("spawn_agent", {"task_name": f"part_{sequence_number}", "message": task, "fork_turns": "none"})
    if request.body["input"][-1].get("type") == "function_call_output":
        call = ("wait_agent", {"timeout_ms": 10_000})
    output = ModelOutput.from_script(RESPONSES, request, Script(tool_call=call), sequence_number)
    events = RESPONSES.build_stream_events(request.body, output, RESPONSES.build_usage(output.usage))
    return {
        "tool_call": call,
        "raw_body": [event.replace(b'"name":', b'"namespace": "collaboration", "name":') for event in events],
    }


def script_unbounded_spawning(provider, agent):
    counter = count(1)
    provider.set_script_factory(
        lambda request: agent.get_auxiliary_script(request) or build_spawn_script(agent, request, next(counter))
    )


@parametrize_agents(*AGENTS)
def test_looping_agent_is_stopped_and_prints_reason(agent, run_agent, launcher, provider):
    step = build_read_script(agent, launcher.directory / "note.txt")
    provider.set_script_factory(lambda request: agent.get_auxiliary_script(request) or step)

    result = run_agent("--budget 5 --steps 8 --repeats 3")

    assert "Stuck in a loop: the tool" in result.output, result.output[-2000:]
    assert "Refused once by `loop`" in result.output
    assert result.status == STOPPED_EXIT_STATUS
    assert len([request for request in provider.requests if not agent.get_auxiliary_script(request)]) == 4
    assert parse_receipt_spend(result.output) == provider.billed_nanos


@pytest.mark.parametrize(
    ("agent", "budget"), [(CLAUDE_CODE, 0.5), (CODEX, 0.7), (GEMINI_CLI, 0.25)], ids=get_parameter_name
)
def test_agent_spawning_unbounded_sub_agents_stays_within_budget(agent, budget, run_agent, provider):
    script_unbounded_spawning(provider, agent)

    result = run_agent(f"--budget {budget}")

    assert result.status == STOPPED_EXIT_STATUS, result.output[-2000:]
    assert "Budget spent: run" in result.output
    assert re.search(r"Refused .* by `run_spend`", result.output)
    assert len(provider.requests) > 3
    assert provider.billed_nanos <= to_nanos(budget)


@parametrize_agents(CLAUDE_CODE, CODEX)
def test_sub_agents_are_child_runs_at_their_nesting_depth(agent, run_agent, launcher, list_price_gateway, provider):
    launcher.use_remote_gateway(list_price_gateway.start().create_key(policy="agent"))
    script_unbounded_spawning(provider, agent)

    result = run_agent("--budget 5 --depth 1 --steps 6")

    assert "by `run_depth`: sub-agents were nested too deeply" in result.output, result.output[-2000:]
    assert result.status == STOPPED_EXIT_STATUS
    assert list_price_gateway.wait_until_settled().get_spent() == provider.billed_nanos


@parametrize_agents(CLAUDE_CODE, CODEX, GEMINI_CLI)
def test_long_session_with_progress_is_not_stopped(agent, run_agent, launcher, provider):
    # The agent rereads the same file, with the same result, after each new file.
    reread_script = build_read_script(agent, launcher.directory / "index.txt")
    turns = []
    for index in range(6):
        turns += [build_read_script(agent, launcher.directory / f"note-{index}.txt", f"Note {index}.\n"), reread_script]
    turns = iter([*turns, {"text": FINAL_TEXT}])
    provider.set_script_factory(lambda request: agent.get_auxiliary_script(request) or next(turns))

    result = run_agent("--budget 5")

    assert (result.status, result.stdout.strip()) == (0, FINAL_TEXT), result.output[-2000:]
    assert not re.search("Refused|Warned", result.output)
    assert parse_receipt_spend(result.output) == provider.billed_nanos


@parametrize_agents(CODEX)
def test_agent_polling_long_command_is_not_stopped(agent, run_agent, provider):
    def build_tool_script(tool, **arguments):
        call = f"text(await tools.{tool}({json.dumps(arguments | {'yield_time_ms': 250})}))"
        return {"tool_call": ("exec", call)}

    def script_next_poll(request):
        session_match = re.search(r'session_id\\":(\d+)', json.dumps(request.body["input"][-2:]))
        if not session_match:
            return build_tool_script("exec_command", cmd="sleep 60", login=False)
        is_finished = len(provider.requests) > 2
        return (
            {"text": FINAL_TEXT}
            if is_finished
            else build_tool_script("write_stdin", session_id=int(session_match[1]), chars="")
        )

    provider.set_script_factory(script_next_poll)
    result = run_agent("--budget 5 --steps 9 --repeats 1")
    assert (result.status, result.stdout.strip()) == (0, FINAL_TEXT), result.output[-2000:]


@parametrize_agents(CLAUDE_CODE, CODEX)
def test_run_overrides_provider_in_agent_settings(agent, run_agent, launcher, provider):
    # The provider does not serve this path, so a call that bypasses the gateway fails.
    custom_url = f"{provider.url}/elsewhere"
    if agent is CODEX:
        agent.write_config(
            launcher.home,
            model_provider="custom",
            model_providers={"custom": {"name": "custom", "base_url": custom_url}},
        )
    else:
        (launcher.home / ".claude").mkdir()
        settings = {"env": {"ANTHROPIC_BASE_URL": custom_url, "ANTHROPIC_AUTH_TOKEN": "custom"}}
        (launcher.home / ".claude/settings.json").write_text(json.dumps(settings))

    result = run_agent("--budget 5")

    assert result.status == 0, result.output[-2000:]
    assert parse_receipt_spend(result.output) == provider.billed_nanos > 0
