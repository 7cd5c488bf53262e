"""The `spendstop check` audit, and shell completions."""

import json
import subprocess

import pytest

CONTROL_IDS = ["input", "output", "context", "rate", "quotas", "concurrency", "timeouts", "budget", "authentication"]
CONTROL_IDS += ["metering", "extraction", "shedding", "agents"]
STRICT_POLICY = {"input_tokens": 9000, "fingerprint": True, "degrade": {"under_load": True, "output_tokens": 256}}


def run_audit(gateway, **settings):
    return json.loads(gateway.configure(**settings).run_cli("check", "--json").stdout)


def get_controls(gateway, **settings):
    return {control["id"]: control for control in run_audit(gateway, **settings)["controls"]}


def join_advice(control):
    return " ".join(suggestion for finding in control["findings"] for suggestion in finding["improve"])


def test_lists_all_controls_with_advice_for_each_that_is_not_on(gateway):
    controls_by_id = get_controls(gateway, policies={"chat": {}})
    assert list(controls_by_id) == CONTROL_IDS
    assert [name for name, control in controls_by_id.items() if join_advice(control)] == [
        name for name, control in controls_by_id.items() if control["state"] != "on"
    ]
    assert controls_by_id["budget"]["state"] == "off"
    assert controls_by_id["input"]["findings"][0]["figures"] == "32.0 KiB per request, 4000 tokens"


def test_following_advice_turns_controls_on(gateway):
    controls_by_id = get_controls(
        gateway, limits={"spend": {"month": 9}}, policies={"chat": STRICT_POLICY, "agent": STRICT_POLICY}
    )
    assert {control["state"] for name, control in controls_by_id.items() if name != "metering"} == {"on"}


@pytest.mark.parametrize(
    ("settings", "control_id", "setting"),
    [
        ({"policy": {"requests": {}}}, "rate", "requests"),
        ({"policy": {"requests": {"day": 9}}}, "rate", "minute"),
        ({"policy": {"spend": {}}}, "quotas", "spend"),
        ({"policy": {"logprobs": True}}, "extraction", "logprobs"),
        ({"policy": {"hosted_tools": {"code_execution": {"allowance": 1}}}}, "budget", "allowance"),
        ({"upstreams": {"openai": {"breaker": False}}}, "timeouts", "breaker"),
        ({"listen": "0.0.0.0:4000"}, "authentication", "`tls`"),
    ],
)
def test_weakened_setting_is_reported_in_its_control(gateway, settings, control_id, setting):
    gateway.configure(limits={"spend": {"month": 9}}, policies={"chat": STRICT_POLICY, "agent": STRICT_POLICY})
    control = get_controls(gateway, **settings)[control_id]
    assert control["state"] == "partly"
    assert setting in join_advice(control)


def get_audited_policies(gateway, **settings):
    return {name for finding in get_controls(gateway, **settings)["input"]["findings"] for name in finding["of"]}


def test_preset_is_audited_only_when_in_use(gateway):
    assert get_audited_policies(gateway) == {"standard"}
    assert get_audited_policies(gateway, policies={"app": {}}) == {"app"}
    assert "the preset `agent` is not audited" in gateway.run_cli("check").stdout
    gateway.run_cli("keys", "create", "coder", "--policy", "agent")
    assert get_audited_policies(gateway) == {"app", "agent"}
    gateway.start().create_key()
    assert get_audited_policies(gateway) == {"app", "agent", "chat"}


def test_watch_mode_is_reported_before_and_after_audit_and_counts_as_off(gateway):
    controls_by_id = get_controls(gateway, policies={"chat": {"mode": "watch"}, "agent": {"mode": "watch"}})
    assert {controls_by_id[name]["state"] for name in ["input", "output", "rate", "quotas", "agents"]} == {"off"}
    assert run_audit(gateway)["watch_mode"] == ["chat", "agent"]
    header, *_, footer = gateway.run_cli("check").stdout.split("OWASP")
    assert "!!! WATCH MODE: policy `chat` enforces none of its limits" in header
    assert "!!! WATCH MODE" in footer


@pytest.mark.parametrize(
    ("timezone", "expected_cap_usd"), [("UTC", "111.00"), ("Asia/Taipei", "122.00"), ("Europe/London", "122.00")]
)
def test_suggested_billing_cap_exceeds_max_spend_in_provider_month(gateway, timezone, expected_cap_usd):
    billing_caps = run_audit(gateway, timezone=timezone, upstreams={"openai": {"spend": {"day": 10, "month": 100.5}}})[
        "billing_caps"
    ]
    assert [(billing_cap["upstreams"], billing_cap["month_usd"]) for billing_cap in billing_caps] == [
        (["openai"], expected_cap_usd),
        (["anthropic"], None),
    ]
    assert "$100.50" in billing_caps[0]["reason"]


def test_upstreams_on_one_account_share_billing_cap_and_self_hosted_has_none(gateway):
    second_upstream = gateway.settings["upstreams"]["openai"] | {"spend": {"month": 50}}
    self_hosted_upstream = {"kind": "vllm", "url": gateway.provider_url}
    billing_caps = run_audit(
        gateway,
        upstreams={"openai": {"spend": {"month": 50}}, "second": second_upstream, "self-hosted": self_hosted_upstream},
    )["billing_caps"]
    assert [(billing_cap["upstreams"], billing_cap["month_usd"]) for billing_cap in billing_caps] == [
        (["openai", "second"], "110.00"),
        (["anthropic"], None),
    ]


def test_audit_output_fits_100_columns(gateway):
    policies = {f"department-of-{index}": {"user": {"spend": {"day": 1}}} for index in range(20)}
    gateway.configure(policies=policies | {"trial": {"mode": "watch"}}, limits={"spend": {"day": 1000}})
    assert max(map(len, gateway.run_cli("check").stdout.splitlines())) <= 100


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell", "elvish"])
def test_completions_do_not_require_valid_settings(gateway, shell):
    gateway.config_path.write_text("not settings")
    assert "reconcile" in gateway.run_cli("completions", shell).stdout


def test_bash_completes_option(gateway):
    completion_command = (
        "COMP_WORDS=(spendstop reconcile --tol); COMP_CWORD=2; _spendstop spendstop --tol reconcile; echo $COMPREPLY"
    )
    script = gateway.run_cli("completions", "bash").stdout + completion_command
    result = subprocess.run(
        ["bash", "--norc"], input=script, env=gateway.env, capture_output=True, text=True, check=True
    )
    assert result.stdout == "--tolerance\n"
