"""The first start, and the commands that report on settings, requests and past calls."""

import csv
import json
import re
import socket
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

from harness import CHAT, MESSAGES, PROMPT, Caller, get_status_and_guard, to_nanos, wait_until


def parse_table(output):
    """Parses a printed table into a dict, keyed by its first column."""
    return {cells[0]: cells[1:] for cells in (re.split(r" {2,}", line) for line in output.splitlines())}


def is_port_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


@pytest.fixture
def explain_request(gateway):
    def run_explain(body, *options):
        (gateway.directory / "request.json").write_text(json.dumps(body))
        return gateway.run_cli("explain", "request.json", *options, check=False)

    return run_explain


@pytest.fixture
def gateway_with_calls(gateway, provider):
    """A gateway that has served calls of $0.00018, $0.00033 and $0.00063, and refused one."""
    web_caller = gateway.start().create_key("web", tenant="acme")
    batch_caller = gateway.create_key("batch")
    ann_headers = {"x-spendstop-user": "ann", "x-spendstop-run": "r1"}
    for caller, api, output_tokens, headers in [
        (web_caller, CHAT, 10, ann_headers),
        (web_caller, MESSAGES, 20, {}),
        (batch_caller, CHAT, 40, ann_headers),
    ]:
        provider.enqueue_script(input=10, output=output_tokens)
        caller.call(api, headers=headers)
    web_caller.call(CHAT, n=2)
    return gateway


def test_first_start_without_settings_prints_working_key_and_example(gateway):
    if not (is_port_free(4000) and is_port_free(4001)):
        pytest.skip("the default ports are in use")
    gateway.config_path.unlink()
    gateway.start(env={"SPENDSTOP_ADMIN_TOKEN": None, "PROVIDER_KEY": None})
    expected_text = wait_until(lambda: re.search(r"The response is:\s+(.+)\n", gateway.output)).group(1)
    url, key, body = re.search(r"curl (\S+) .*Bearer (\S+)'.*-d '(.*?)'\n", gateway.output, re.DOTALL).groups()
    assert (url, json.loads(body)["model"]) == ("http://127.0.0.1:4000/v1/chat/completions", "simulated")
    caller = Caller(gateway, "default", key)
    assert CHAT.extract_text(caller.post(CHAT, body.encode()).json()) == expected_text

    key_occurrence_count = gateway.output.count(key)
    gateway.restart()
    assert get_status_and_guard(caller.call(MESSAGES, model="simulated")) == (200, None)
    gateway.stop()
    assert gateway.output.count("ssk-") == key_occurrence_count


@pytest.mark.parametrize(
    ("upstreams", "model", "expected_advice"),
    [
        (None, "claude-sonnet-5", "Set ANTHROPIC_API_KEY"),
        (None, "my-model", "[upstreams.NAME]"),
        ({"anthropic": None}, "claude-sonnet-5", "[upstreams.NAME]"),
    ],
)
def test_refusal_for_model_without_provider_key_names_variable(gateway, upstreams, model, expected_advice):
    refusal = gateway.start(upstreams=upstreams).create_key().call(MESSAGES, model=model)
    assert (get_status_and_guard(refusal), expected_advice in refusal.text) == ((404, "route"), True), refusal.text


def test_init_writes_valid_settings_and_never_overwrites(gateway):
    gateway.config_path.unlink()
    gateway.run_cli("init")
    assert parse_table(gateway.run_cli("check").stdout)["all keys together"] == ["$50.00", "$500.00"]
    gateway.config_path.write_text("# mine")
    assert gateway.run_cli("init", check=False).returncode == 1
    assert gateway.config_path.read_text() == "# mine"


def test_check_prints_max_spend_of_each_scope(gateway):
    gateway.configure(
        policy={"spend": {"day": 2}},
        upstreams={"openai": {"spend": {"month": 100}}, "anthropic": {"spend": {"day": 1}}},
        tenants={"acme": {"spend": {"total": 7}}},
    )
    max_spend_rows = parse_table(gateway.run_cli("check").stdout)
    assert max_spend_rows["all keys together"] == ["$101.00", "$131.00"]
    assert max_spend_rows["tenant acme"] == ["$7.00", "$7.00"]
    assert max_spend_rows["each key with policy chat"] == ["$2.00", "$62.00"]


def test_check_reports_missing_deployment_budget(gateway):
    output = gateway.run_cli("check").stdout
    assert parse_table(output)["all keys together"] == ["no ceiling", "no ceiling"]
    assert "set `spend` in [limits]" in output


def test_prices_lists_built_in_and_configured_prices_with_date_and_source(gateway):
    output = gateway.run_cli("prices").stdout
    assert parse_table(output)["gpt-test (settings)"] == ["3.00", "15.00", "0.30", "3.75", "6.00"]
    assert parse_table(output)["claude-haiku-4-5"] == ["1.00", "5.00", "0.10", "1.25", "2.00"]
    assert re.search(r"as of \d{4}-\d\d-\d\d, from genai-prices", output)


def test_prices_shows_model_tiers_or_suggests_nearest_name(gateway):
    gateway.configure(models={"gpt-test": {"tiers": {"priority": 2}}})
    assert parse_table(gateway.run_cli("prices", "gpt-test").stdout)["priority"] == [
        "6.00",
        "30.00",
        "0.60",
        "7.50",
        "12.00",
    ]
    result = gateway.run_cli("prices", "claude-tset", check=False)
    assert result.returncode == 1
    assert "closest name is `claude-test`" in result.stderr


def test_explain_shows_same_hold_as_gateway(gateway, provider, explain_request, api):
    body = api.build_request(PROMPT, max_tokens=200)
    result = explain_request(body)
    assert (result.returncode, provider.requests, provider.token_count_requests) == (0, [], [])
    assert parse_table(result.stdout)["output, 1 x max output of 200"] == ["200", "$15.00", "$0.003"]
    assert PROMPT not in result.stdout
    gateway.start().create_key().post(api, body)
    assert parse_table(result.stdout)["total"][-1] == "$" + gateway.list_calls()[0]["held_usd"]


def test_explain_fails_with_guard_that_would_refuse(explain_request):
    body = CHAT.build_request(" word" * 5000)
    result = explain_request(body, "--policy", "chat")
    assert (result.returncode, parse_table(result.stdout)["input_tokens"]) == (1, ["4000", "5007"])
    assert "refused with 400 input_tokens" in result.stdout
    assert explain_request(body).returncode == 0


@pytest.mark.parametrize(
    ("group_by", "expected_spend"),
    [
        ("key", [("batch", "0.00063"), ("web", "0.00051")]),
        ("tenant", [(None, "0.00063"), ("acme", "0.00051")]),
        ("model", [("gpt-test", "0.00081"), ("claude-test", "0.00033")]),
        ("upstream", [("openai", "0.00081"), ("anthropic", "0.00033")]),
        ("user", [("ann", "0.00081"), (None, "0.00033")]),
        ("run", [("r1", "0.00081"), (None, "0.00033")]),
    ],
)
def test_usage_is_grouped_by_descending_spend_online_and_offline(gateway_with_calls, group_by, expected_spend):
    report = json.loads(gateway_with_calls.run_cli("usage", "--by", group_by, "--json").stdout)
    assert [(row[group_by], row["spent_usd"]) for row in report["rows"]] == expected_spend
    assert (report["requests"], report["spent_usd"]) == (3, "0.00114")
    gateway_with_calls.stop()
    assert json.loads(gateway_with_calls.run_cli("usage", "--by", group_by, "--json").stdout) == report


def test_usage_prints_table_or_csv(gateway_with_calls):
    assert parse_table(gateway_with_calls.run_cli("usage").stdout)["(total)"] == [
        "3",
        "30",
        "70",
        "0.00114",
        "0.00",
        "0.00",
    ]
    assert list(csv.reader(gateway_with_calls.run_cli("usage", "--csv").stdout.splitlines())) == [
        ["key", "requests", "input_tokens", "output_tokens", "spent_usd", "bounded_usd", "held_usd"],
        ["batch", "1", "10", "40", "0.00063", "0.00", "0.00"],
        ["web", "2", "20", "30", "0.00051", "0.00", "0.00"],
    ]


@pytest.mark.parametrize(
    ("option", "expected_spend"),
    [("--key=batch", "0.00063"), ("--tenant=acme", "0.00051"), ("--since=2999-01-01", "0.00")],
)
def test_usage_can_be_filtered(gateway_with_calls, option, expected_spend):
    assert json.loads(gateway_with_calls.run_cli("usage", option, "--json").stdout)["spent_usd"] == expected_spend


def test_since_accepts_duration_and_error_explains_format(gateway_with_calls):
    gateway_with_calls.stop()
    with closing(sqlite3.connect(gateway_with_calls.data_dir / "books.sqlite")) as database, database:
        database.execute("UPDATE calls SET time = time - 10 * 86400000 WHERE id = 1")
    assert [
        len(gateway_with_calls.run_cli("calls", "--since", duration).stdout.splitlines()) for duration in ("7d", "12d")
    ] == [3, 4]
    assert "expected a date such as" in gateway_with_calls.run_cli("usage", "--since", "last week", check=False).stderr


def test_user_name_cannot_inject_csv_formula_or_terminal_escape(gateway):
    gateway.start().create_key().call(CHAT, user='=1+1,"x"\x1b[2J')
    [row] = csv.DictReader(gateway.run_cli("usage", "--by", "user", "--csv").stdout.splitlines())
    assert row["user"].startswith('\'=1+1,"x"')
    assert "\x1b" not in gateway.run_cli("usage", "--by", "user").stdout


def test_call_log_has_one_line_per_call_and_no_prompt(gateway_with_calls):
    output = gateway_with_calls.run_cli("calls", "--key", "web").stdout
    first_call, *_ = calls = [json.loads(line) for line in output.splitlines()]
    outcomes = [(call["outcome"], call["cost_usd"]) for call in calls]
    assert outcomes == [("ok", "0.00018"), ("ok", "0.00033"), ("choices", "0.00")]
    attribution = {"key": "web", "tenant": "acme", "user": "ann", "run": "r1", "model": "gpt-test"}
    assert first_call.items() >= (attribution | {"input_tokens": 10, "output_tokens": 10, "exact": True}).items()
    assert to_nanos(first_call["held_usd"]) > 1024 * 15_000
    assert datetime.fromisoformat(first_call["time"]).tzinfo is not None
    assert PROMPT not in output


@pytest.mark.parametrize(
    ("retention", "retained_users"), [({"calls": 2}, ["3", "4"]), ({"keep": "1ms"}, [])], ids=["count", "age"]
)
def test_call_log_retention_does_not_affect_ledger(gateway, provider, retention, retained_users):
    caller = gateway.start(policy={"spend": {"total": 1}}, call_log=retention).create_key()
    for index in range(5):
        caller.call(CHAT, user=str(index))
    gateway.restart()
    wait_until(lambda: [call["user"] for call in gateway.list_calls()] == retained_users)
    assert (gateway.get_usage()["requests"], gateway.get_spent()) == (5, provider.billed_nanos)
    assert to_nanos(caller.call(CHAT).headers["x-spendstop-remaining-usd"]) == to_nanos(1) - provider.billed_nanos
