"""`spendstop replay`: limits, alerts and suggestions from a past call log."""

import json
import os
import pty
import random
import subprocess
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from harness import CHAT, PROMPT
from harness.gateway import BINARY

START_TIME = datetime(2027, 3, 1, tzinfo=UTC)
HOUR_SECONDS = 3600
DAY_SECONDS = 86400


def build_log_line(offset_seconds, key="app", **fields):
    return json.dumps({"time": (START_TIME + timedelta(seconds=offset_seconds)).isoformat(), "key": key, **fields})


def build_request_body(text, turn_count=1):
    return {"messages": [{"role": "user", "content": text}] * turn_count}


def summarize_refusals(report):
    return {(row["key"], row["guard"], row["table"]): (row["refused"], row["saved_usd"]) for row in report["refusals"]}


@pytest.fixture
def run_replay(gateway):
    def replay_lines(lines, *options, check=True):
        return gateway.run_cli("replay", "-", *options, input="\n".join(lines), check=check)

    return replay_lines


@pytest.fixture
def get_report(gateway, run_replay):
    """A function that returns the JSON report for `lines`, under the presets and `settings`."""

    def replay_as_json(lines, *options, settings=""):
        gateway.config_path.write_text(settings)
        return json.loads(run_replay(lines, "--json", *options).stdout)

    return replay_as_json


@pytest.fixture
def surge_log():
    """A log with two days at 10 calls per minute, followed by one hour at 100."""
    common_fields = {"tenant": "acme", "cost_usd": "0.0001"}
    return [
        build_log_line(0, count=28800, seconds=2 * DAY_SECONDS, **common_fields),
        build_log_line(2 * DAY_SECONDS, count=6000, seconds=HOUR_SECONDS, **common_fields),
    ]


def test_gateway_call_log_is_replayed_under_tighter_limit(gateway, provider, run_replay):
    caller = gateway.start().create_key("web")
    for _ in range(5):
        provider.enqueue_script(input=10, output=10)
        caller.call(CHAT)
    caller.call(CHAT, n=2)
    log = gateway.run_cli("calls").stdout.splitlines()
    gateway.configure({"requests": {"total": 2}})
    output = run_replay(log).stdout
    assert "would have refused 3 of them, and saved $0.00054" in output
    assert "Already refused in the log, and not replayed: 1" in output


def test_each_key_in_call_log_is_replayed_under_its_policy(gateway, get_report):
    for caller in gateway.start().create_key("web"), gateway.create_key("coder", policy="agent"):
        for _ in range(2):
            caller.call(CHAT)
    report = get_report(gateway.run_cli("calls").stdout.splitlines(), settings="policies.agent.requests.total = 1")
    assert list(summarize_refusals(report)) == [("coder", "requests", "policies.agent")]


def test_each_refusal_reports_guard_table_and_savings(get_report):
    settings = """
        limits.spend.total = 12
        tenants.acme.spend.day = 2
        policies.shared = { user.requests.hour = 1, models = ["small"] }
    """
    lines = [
        build_log_line(0, "expensive", count=8, seconds=HOUR_SECONDS, cost_usd=1),
        build_log_line(1, "member", tenant="acme", count=3, seconds=60, cost_usd=1),
        build_log_line(2, "long", input_tokens=5000, cost_usd=0.25),
        build_log_line(3, "chatty", request=build_request_body("hi", turn_count=21)),
        *(build_log_line(4, "site", policy="shared", user=user) for user in ["ann", "bob", "ann"]),
        build_log_line(5, "site", policy="shared", model="large"),
        *(build_log_line(offset_seconds, "slow", latency_ms=10_000) for offset_seconds in [6, 7, 8, 16]),
        build_log_line(DAY_SECONDS, "expensive", count=5, cost_usd=1),
        build_log_line(2 * DAY_SECONDS, "expensive", cost_usd=1),
    ]
    assert summarize_refusals(get_report(lines, settings=settings)) == {
        ("expensive", "spend", "policies.chat"): (3, "3.00"),
        ("expensive", "spend", "limits"): (1, "1.00"),
        ("member", "spend", "tenants.acme"): (1, "1.00"),
        ("long", "input_tokens", "policies.chat"): (1, "0.25"),
        ("chatty", "history_turns", "policies.chat"): (1, "0.00"),
        ("site", "requests", "policies.shared.user"): (1, "0.00"),
        ("site", "models", "policies.shared"): (1, "0.00"),
        ("slow", "concurrency", "policies.chat"): (1, "0.00"),
    }


@pytest.mark.parametrize("latency_ms", [0, 2000], ids=["requests", "concurrency"])
def test_aggregated_line_is_refused_like_individual_calls(get_report, latency_ms):
    settings = "policies.chat.requests = {}" if latency_ms else ""
    aggregated_report = get_report(
        [build_log_line(0, count=6000, seconds=1500, latency_ms=latency_ms)], settings=settings
    )
    individual_report = get_report(
        [build_log_line(call_index / 4, latency_ms=latency_ms) for call_index in range(6000)], settings=settings
    )
    assert aggregated_report["refused"] == pytest.approx(individual_report["refused"], rel=0.02)


def test_aggregated_line_of_billion_calls_replays_quickly(get_report):
    report = get_report([build_log_line(0, count=10**9, seconds=DAY_SECONDS, cost_usd="0.001")], "--policy", "agent")
    assert (report["calls"], report["refused"], report["saved_usd"]) == (10**9, 10**9 - 50_000, "999950.00")


def test_call_without_cost_is_priced_by_model(get_report):
    lines = [
        build_log_line(0, model="m", input_tokens=1000, output_tokens=100),
        build_log_line(1, model="unknown", input_tokens=5),
    ]
    report = get_report(lines, settings="models.m = { input = 2, output = 10 }")
    assert (report["cost_usd"], report["unpriced"]) == ("0.003", 1)


def test_surge_alerts_for_key_tenant_and_deployment(run_replay, surge_log):
    alerts = [json.loads(alert) for alert in run_replay(surge_log, "--alerts", "--json").stdout.splitlines()]
    request_alerts = [alert for alert in alerts if alert["signal"] == "requests"]
    assert [(alert["key"], alert["tenant"]) for alert in request_alerts] == [
        ("app", None),
        (None, "acme"),
        (None, None),
    ]
    assert (
        timedelta(days=2) < datetime.fromisoformat(request_alerts[0]["time"]) - START_TIME <= timedelta(days=2, hours=1)
    )
    assert request_alerts[0]["message"] in run_replay(surge_log).stdout


@pytest.fixture
def sweep_log():
    rng = random.Random(1)

    def generate_prompt(alphabet):
        return " ".join("".join(rng.choices(alphabet, k=2)) for _ in range(12)) + " " + PROMPT

    texts = [generate_prompt("abcdefgh") for _ in range(400)]
    texts += [[{"type": "text", "text": generate_prompt("stuvwxyz")}] for _ in range(150)]
    return [build_log_line(60 * index, request=build_request_body(text)) for index, text in enumerate(texts)]


def test_sweep_is_detected_without_printing_prompts(run_replay, sweep_log):
    output = run_replay(sweep_log, "--alerts").stdout
    assert output.count("sweep  key `app`") == 1
    assert "novelty" in output
    assert PROMPT not in output


def test_batch_key_raises_no_sweep_alert(get_report, sweep_log):
    assert get_report(sweep_log, settings="policies.chat.batch = true")["alerts"] == []


def test_suggested_limits_are_valid_and_refuse_nothing(gateway, run_replay, get_report, surge_log):
    rng = random.Random(1)
    agent_fields = {
        "policy": "agent",
        "tenant": "a b.c",
        "input_tokens": 90_000,
        "output_tokens": 700,
        "latency_ms": 40_000,
    }
    lines = [
        *surge_log,
        *(build_log_line(rng.randrange(HOUR_SECONDS), "coder", cost_usd=0.31, **agent_fields) for _ in range(300)),
    ]
    suggested_settings = run_replay(lines, "--suggest").stdout
    assert "by key `app`, which raised an alert" in suggested_settings
    assert tomllib.loads(suggested_settings)["tenants"]["a b.c"] == {"spend": {"day": 190}}
    assert tomllib.loads(suggested_settings)["policies"]["agent"]["input_tokens"] == 180_000
    assert get_report(lines, settings=suggested_settings)["refused"] == 0


def test_accepts_log_format_variations(get_report):
    lines = [
        '\ufeff{"time": "2027-03-01T00:00:02Z", "key": "7", "cost_usd": "1.50", "tenant": null, "extra": [1]}\r',
        "",
        '{"time": "2027-03-01 08:00:00.5+08:00", "key": 7, "cost_usd": 1.5e0, "input_tokens": "12", "count": 2.0}',
        r'{"time": "2027-03-01T00:00:01z", "key": "7", "cost_usd": 1.5000000000000002, "user": "\ud83d"}',
    ]
    report = get_report(lines)
    assert (report["calls"], report["cost_usd"], report["from"]) == (4, "6.00", "2027-03-01T00:00:00.5Z")
    assert [(row["key"], row["first"]) for row in report["refusals"]] == [("7", "2027-03-01T00:00:02Z")]


@pytest.mark.parametrize(
    ("invalid_line", "expected_error"),
    [
        (json.dumps(PROMPT), "not a JSON object"),
        (build_log_line(0, request=build_request_body(PROMPT))[:-4], "not one complete JSON object"),
        (build_log_line(0, request=PROMPT), "`request` is not a Chat Completions body"),
        (build_log_line(0, request={"messages": [PROMPT]}), "`request` is not a Chat Completions body"),
        ('{"key": "app"}', "missing field `time`"),
        ('{"time": "2027-03-01T00:00:00", "key": "app"}', "with a UTC offset"),
        (build_log_line(0, key=""), "missing field `key`"),
        (build_log_line(0, cost_usd="1,50"), "`cost_usd` is `1,50`"),
        (build_log_line(0, count=-1), "`count` is `-1`"),
        (build_log_line(0, input_tokens=1.5), "not an integer"),
        (build_log_line(0, policy="agnet"), "unknown policy `agnet`"),
    ],
)
def test_invalid_line_is_reported_with_cause_and_without_prompt(run_replay, invalid_line, expected_error):
    result = run_replay([build_log_line(0), "", invalid_line], check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "line 3: " in result.stderr
    assert expected_error in result.stderr
    assert PROMPT not in result.stderr


def test_rejects_long_log_far_out_of_order(run_replay):
    result = run_replay([build_log_line(-60 * index) for index in range(5000)], check=False)
    assert "sort the log by `time`" in result.stderr


def test_empty_log_has_no_calls_or_suggestions(run_replay):
    assert run_replay([]).stdout == "The log has no calls.\n"
    assert "no served calls" in run_replay([], "--suggest", check=False).stderr


def test_progress_is_shown_only_on_terminal(gateway, surge_log):
    (gateway.directory / "log.jsonl").write_text("\n".join(surge_log))
    assert gateway.run_cli("replay", "log.jsonl").stderr == ""
    master_fd, terminal_fd = pty.openpty()
    command = [BINARY, "replay", "log.jsonl"]
    env = gateway.env | {"TERM": "xterm"}
    subprocess.run(command, cwd=gateway.directory, env=env, stdout=subprocess.DEVNULL, stderr=terminal_fd, check=True)
    os.close(terminal_fd)
    assert b" left" in os.read(master_fd, 10_000)
    os.close(master_fd)


@pytest.mark.parametrize(("mode", "expected_guards"), [("refuse", {"concurrency"}), ("wait", set())])
def test_calls_over_concurrency_are_refused_only_in_refuse_mode(get_report, mode, expected_guards):
    lines = [build_log_line(0, latency_ms=2000)] * 3
    report = get_report(lines, settings=f'policies.chat.on_concurrency_limit = "{mode}"')
    assert {refusal["guard"] for refusal in report["refusals"]} == expected_guards
