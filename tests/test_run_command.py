"""`spendstop run` (the program's environment, limits, exit status and receipt) and `spendstop demo`."""

import json
import re
import sys
from pathlib import Path

import pytest

from harness import CHAT, PRICES, PROVIDER_KEY, WAIT_TIMEOUT_SECONDS, get_status_and_guard, to_nanos, wait_until
from harness.gateway import BINARY
from harness.settings import ADMIN_TOKEN
from run_support import OK, STOPPED_EXIT_STATUS, Run, call_spendstop_route, create_launcher, get_run_state

CLIENT_PROGRAM = (sys.executable, Path(__file__).with_name("client_program.py"))
NO_CALL_WARNING = "made no call through the gateway"


@pytest.fixture
def launcher(gateway, tmp_path):
    with create_launcher(gateway, tmp_path) as launcher:
        yield launcher


@pytest.fixture
def owner(launcher, gateway):
    """Makes `launcher` open its runs on a running gateway, and returns the caller that owns them."""
    launcher.use_remote_gateway(caller := gateway.start().create_key(policy="agent"))
    return caller


@pytest.fixture(params=["private", "remote"])
def private_or_remote_launcher(request, launcher):
    if request.param == "remote":
        request.getfixturevalue("owner")
    return launcher


def test_receipt_lists_spend_by_model_and_is_not_on_stdout(private_or_remote_launcher, provider):
    result = private_or_remote_launcher.run("--budget 2", *CLIENT_PROGRAM, 3)

    assert (result.status, result.stdout) == (0, ""), result.output
    assert to_nanos(re.search(r"\$([\d.]+) of \$2.00 spent in 3 calls", result.output)[1]) == provider.billed_nanos
    assert re.search(r"gpt-test +3 +\d+ +15 +\$", result.output)
    assert not list(private_or_remote_launcher.home.iterdir())


def test_budget_stops_program_after_being_nearly_used(private_or_remote_launcher, provider):
    provider.set_script(output=100_000)
    result = private_or_remote_launcher.run("--budget 1", *CLIENT_PROGRAM, 100)
    assert (result.status, "Refused once by `run_spend`" in result.output) == (STOPPED_EXIT_STATUS, True), result.output
    assert to_nanos("0.9") < provider.billed_nanos <= to_nanos(1)


@pytest.mark.parametrize(
    ("flag", "prompt_mode"), [("--steps 2", "new"), ("--repeats 2", "same"), ("--budget 0", "new")]
)
def test_receipt_names_flag_that_stopped_program(launcher, flag, prompt_mode):
    result = launcher.run(flag, *CLIENT_PROGRAM, 9, prompt_mode)
    assert result.status == STOPPED_EXIT_STATUS
    assert flag.split()[0] in result.output


def test_program_that_retries_forever_is_terminated(launcher, provider):
    result = launcher.run("--steps 2", *CLIENT_PROGRAM, 10**9, "ignore-errors")
    assert (result.status, "keeps retrying refused calls" in result.output) == (STOPPED_EXIT_STATUS, True), (
        result.output
    )
    assert len(provider.requests) == 2


@pytest.mark.parametrize(
    ("quota", "program_arguments"), [("tokens", [3]), ("requests", [3]), ("tokens", [10**9, "ignore-errors"])], ids=str
)
def test_exhausted_quota_stops_program(launcher, gateway, quota, program_arguments):
    gateway.configure(policies={"agent": {quota: {"total": 1}}})
    result = launcher.run("", *CLIENT_PROGRAM, *program_arguments)
    assert (result.status, f"by `{quota}`: the quota" in result.output) == (STOPPED_EXIT_STATUS, True), result.output


def test_transient_rate_limit_does_not_stop_program(launcher, gateway):
    gateway.configure(policies={"agent": {"requests": {"minute": 1}}})
    result = launcher.run("", *CLIENT_PROGRAM, 3, "ignore-errors")
    assert (result.status, "by `requests`." in result.output) == (0, True), result.output


def test_quota_exhausted_in_child_run_is_reported_in_parent(gateway):
    parent = Run.open(gateway.start({"tokens": {"total": 1}}).create_key())
    assert get_status_and_guard(parent.open_child().call(CHAT)) == (429, "tokens")
    wait_until(lambda: parent.get_state()["spent_quotas"] == ["tokens"])


def test_freeze_terminates_program_that_keeps_calling(launcher, owner, gateway, provider):
    with launcher.start("", *CLIENT_PROGRAM, 10**9, "ignore-errors") as process:
        wait_until(lambda: provider.requests)
        gateway.run_cli("freeze", "--key", owner.name)
        _, receipt = process.communicate(timeout=WAIT_TIMEOUT_SECONDS)
    assert (process.returncode, "by `frozen`: " in receipt) == (STOPPED_EXIT_STATUS, True), receipt


def test_preset_daily_token_quota_does_not_preempt_budget(launcher, gateway):
    max_output_tokens = 600_000_000
    cheap_model = dict.fromkeys(PRICES, 0.001) | {"context": 1_000_000_000, "max_output": max_output_tokens}
    gateway.configure(
        policies={"agent": {"output_tokens": max_output_tokens, "min_output_tokens": max_output_tokens}},
        models={CHAT.model: cheap_model},
    )
    result = launcher.run("", *CLIENT_PROGRAM, 1)
    assert result.status == 0, result.output


def test_lower_budget_in_settings_is_reported_at_start_and_in_receipt(launcher, gateway):
    budgets = {"openai": {"spend": {"day": 7, "month": 70}}, "anthropic": {"spend": {"day": 500}}}
    gateway.configure(limits={"spend": {"day": 0}}, upstreams=budgets)
    output = launcher.run("--budget 500", *CLIENT_PROGRAM, 1).output
    warnings = re.findall(r"\[(\S+)\] in the settings allows (.*), which is less than --budget", output)
    assert warnings == [("limits", "$0.00 a day"), ("upstreams.openai", "$7.00 a day")]
    assert "by `spend`: the budget in [limits]" in output


def test_program_that_ignores_refusal_still_exits_as_stopped(private_or_remote_launcher):
    assert (
        private_or_remote_launcher.run("--steps 1", *CLIENT_PROGRAM, 2, "ignore-errors").status == STOPPED_EXIT_STATUS
    )


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 7", 7), ("kill -KILL $$", 137)])
def test_exit_status_is_forwarded_and_absence_of_calls_is_warned(launcher, script, status):
    result = launcher.run("--budget 1", "sh", "-c", script)
    assert (result.status, NO_CALL_WARNING in result.output) == (status, True)


def test_quiet_prints_nothing(launcher):
    assert launcher.run("--quiet", *CLIENT_PROGRAM, 1).output == ""


def test_launch_failures_use_exit_statuses_of_timeout_command(launcher):
    assert [launcher.run("", program).status for program in ("no-such-program", launcher.directory)] == [127, 126]
    launcher.env["SPENDSTOP_CONFIG"] = "missing.toml"
    result = launcher.run("", "echo", "started")
    assert (result.status, result.stdout, "missing.toml" in result.output) == (125, "", True)


def test_refused_key_does_not_start_program(launcher, owner):
    launcher.env["SPENDSTOP_KEY"] = "unknown"
    result = launcher.run("", "echo", "started")
    assert (result.status, result.stdout, "does not know the key" in result.output) == (125, "", True)


def test_no_secret_reaches_program(private_or_remote_launcher):
    secrets = {name: f"secret-of-{name}" for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY")}
    private_or_remote_launcher.env |= secrets | {
        "MY_HEADERS": "a: secret-of-OPENAI_API_KEY, b: secret-of-GOOGLE_API_KEY",
        "KEPT": "yes",
    }

    output = private_or_remote_launcher.run("", "env").stdout

    program_env = dict(line.split("=", 1) for line in output.splitlines())
    secret_values = [
        *secrets.values(),
        PROVIDER_KEY,
        ADMIN_TOKEN,
        private_or_remote_launcher.env.get("SPENDSTOP_KEY", PROVIDER_KEY),
    ]
    assert [secret for secret in secret_values if secret in output] == []
    assert {program_env[f"{name}_API_KEY"] for name in ("OPENAI", "ANTHROPIC", "GEMINI")} == {
        program_env["SPENDSTOP_KEY"]
    }
    assert (
        program_env["OPENAI_BASE_URL"]
        == program_env["ANTHROPIC_BASE_URL"] + "/v1"
        == program_env["GOOGLE_GEMINI_BASE_URL"] + "/v1"
    )
    assert program_env["KEPT"] == "yes"


def test_flags_override_preset_limits_but_not_remote_policy(private_or_remote_launcher):
    result = private_or_remote_launcher.run("--budget 500", *CLIENT_PROGRAM, 1)
    is_remote = "SPENDSTOP_URL" in private_or_remote_launcher.env
    assert ("of $20.00" if is_remote else "of $500.00") in result.output
    assert ("lowers --budget to $20.00" in result.output) == is_remote


def test_nested_run_counts_against_parent(launcher, provider):
    result = launcher.run("--steps 2", BINARY, "run", "--steps", "9", "--", *CLIENT_PROGRAM, 9)
    assert (result.status, len(provider.requests)) == (STOPPED_EXIT_STATUS, 2), result.output


def test_run_key_is_invalid_after_program_exits(launcher, owner, gateway):
    key = launcher.run("", "printenv", "OPENAI_API_KEY").stdout.strip()
    assert get_status_and_guard(gateway.create_caller(key).call(CHAT)) == (402, "run_stopped")


def test_attach_keeps_run_open_until_stdin_closes(launcher, owner, gateway):
    with launcher.start("--attach --steps 5") as process:
        run_info = json.loads(process.stdout.readline())
        assert get_status_and_guard(gateway.create_caller(run_info["key"]).call(CHAT)) == OK
        _, receipt = process.communicate(timeout=WAIT_TIMEOUT_SECONDS)
    assert (process.returncode, "in 1 call" in receipt) == (0, True)
    assert get_run_state(owner, run_info["id"])["status"] == "stopped"


def test_polling_runs_does_not_block_opening_new_runs(launcher, owner):
    # This is one minute of polling by 21 `spendstop run` processes. At least half falls in one clock minute.
    run_id = call_spendstop_route(owner, "POST", "runs", json={}).json()["id"]
    for _ in range(21 * 60):
        if call_spendstop_route(owner, "GET", f"runs/{run_id}").status_code != 200:
            break
    assert call_spendstop_route(owner, "POST", "runs", json={}).status_code == 201


def test_demo_triggers_each_guard_offline(launcher, gateway, provider):
    output = gateway.run_cli("demo", env=launcher.env).stdout
    for expected_text in (
        "60 were served",
        "400 input_tokens",
        "6 steps were served",
        "402 run_steps",
        "422 plan",
        "flagged",
    ):
        assert expected_text in output
    assert not provider.requests
    assert not list(launcher.home.iterdir())
