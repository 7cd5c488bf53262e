"""Metrics match the ledger and have bounded labels, the alert rules and panels use them, and logs can be JSON."""

import json
import re

import pytest
import yaml

from harness import CHAT, MESSAGES, get_status_and_guard, to_nanos, wait_until
from harness.gateway import ROOT
from operations import HIGH_LIMITS, OK, reload_settings, wait_for_queue
from telemetry import MetricsScrape, run_promtool
from test_ledger import requires_prlimit, simulate_full_disk

RULES_PATH = ROOT / "deploy/prometheus-rules.yml"
RULE_TESTS_PATH = ROOT / "tests/prometheus-rules.test.yml"
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
ALERT_RULES = [rule for group in yaml.safe_load(RULES_PATH.read_text())["groups"] for rule in group["rules"]]
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


@pytest.fixture
def full_scrape(gateway, provider):
    """A scrape in which every metric has a series."""
    gateway.start(limits={"spend": {"day": 10}}, policies={'wa"tch\\': {"mode": "watch"}})
    assert get_status_and_guard(gateway.create_key("tried", policy='wa"tch\\').call(CHAT, logprobs=True)) == OK
    caller = gateway.create_key()
    provider.enqueue_script(disconnect_after=0)
    caller.call(CHAT)
    caller.call(CHAT, logprobs=True)
    return MetricsScrape(gateway)


def test_promtool_accepts_metrics(full_scrape):
    run_promtool("check", "metrics", input=full_scrape.text)


def test_promtool_accepts_rules_and_each_rule_has_firing_test():
    run_promtool("check", "rules", RULES_PATH)
    run_promtool("test", "rules", RULE_TESTS_PATH)
    cases = [case for test in yaml.safe_load(RULE_TESTS_PATH.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == {rule["alert"] for rule in ALERT_RULES}


def test_grafana_queries_are_valid(tmp_path):
    expanded_queries = [re.sub(r"\$__\w+", "5m", query) for query in QUERIES]
    rules = [{"record": f"panel:{index}", "expr": query} for index, query in enumerate(expanded_queries)]
    (file := tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    run_promtool("check", "rules", file)


def test_rules_and_grafana_queries_use_only_existing_metrics_and_labels(full_scrape):
    for query in QUERIES + [rule["expr"] for rule in ALERT_RULES]:
        labels = {"job", "instance"}
        for metric in re.findall(r"\bspendstop_\w+", query):
            samples = [sample for sample in full_scrape.samples if sample.name == metric]
            assert samples, metric
            labels.update(samples[0].labels)
        grouping_labels = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        assert {*grouping_labels, *re.findall(r'(\w+)(?:=|!=|=~|!~)"', query)} <= labels, query


def test_docs_list_every_metric_and_rule(full_scrape):
    page = (ROOT / "docs/telemetry.md").read_text()
    assert set(re.findall(r"`(spendstop_\w+)`", page)) == set(re.findall(r"# TYPE (\w+)", full_scrape.text))
    assert set(re.findall(r"`(Spendstop\w+)`", page)) == {rule["alert"] for rule in ALERT_RULES}


def test_counters_match_ledger(gateway, provider):
    caller = gateway.start(policy=HIGH_LIMITS, tenants={"acme": {"spend": {"total": 3}}}).create_key(tenant="acme")
    for script in [{"input": 101, "cache_read": 53}, {"status": 500}, {"disconnect_after": 0}]:
        provider.enqueue_script(**script)
        caller.call(CHAT)
    caller.call(MESSAGES, stream=True)
    caller.call(CHAT, logprobs=True)
    scrape = MetricsScrape(gateway)
    usage = gateway.get_usage()
    assert [scrape("calls_total", outcome=outcome) for outcome in ["ok", "provider_error", "lost"]] == [2, 1, 1]
    assert scrape("calls_total") == scrape("call_duration_seconds_count") == usage["requests"]
    assert scrape("calls_total", policy="chat", upstream="anthropic", model=MESSAGES.model) == 1
    assert scrape("refusals_total") == scrape("refusals_total", policy="chat", guard="logprobs") == 1
    for direction in ["input", "output"]:
        assert scrape("tokens_total", direction=direction) == usage[f"{direction}_tokens"]
    assert scrape("spend_dollars_total") == pytest.approx(float(usage["spent_usd"]))
    assert scrape("spend_dollars_total", exact="false") == pytest.approx(float(usage["bounded_usd"]))
    reload_settings(gateway)
    assert MetricsScrape(gateway)("calls_total") == 4
    scrape_after_restart = MetricsScrape(gateway.restart())
    budget_labels = {"scope": "tenant", "name": "acme", "window": "total"}
    assert scrape_after_restart("budget_spent_dollars", **budget_labels) == pytest.approx(float(usage["spent_usd"]))
    assert scrape_after_restart("budget_limit_dollars", **budget_labels) == 3


def test_gauges_report_slots_queue_and_held_budget(gateway, provider, run_in_background):
    provider.set_script(gate=(gate := provider.create_gate()))
    caller = gateway.start(
        policy=HIGH_LIMITS, limits={"spend": {"total": 5}}, upstreams={"openai": {"concurrency": 1}}
    ).create_key()
    run_in_background(caller.call, CHAT)
    gate.wait_for()
    assert MetricsScrape(gateway)("budget_held_dollars") == pytest.approx(gateway.get_held() / to_nanos(1))
    run_in_background(caller.call, CHAT)
    wait_for_queue(gateway, 1)
    scrape = MetricsScrape(gateway)
    assert [scrape(f"upstream_{gauge}", upstream="openai") for gauge in ["slots", "in_flight", "waiting"]] == [1, 1, 1]


def test_gauges_report_open_breaker_and_open_alert(gateway, provider):
    upstreams = {"openai": {"breaker": {"failures": 1, "cooldown": "1h"}}}
    caller = gateway.start(
        policy={"spend": {"total": 0.005}}, alerts={"budget": [0.01]}, upstreams=upstreams
    ).create_key()
    caller.call(CHAT, max_tokens=10)
    provider.enqueue_script(status=500)
    caller.call(CHAT, max_tokens=10)
    assert MetricsScrape(gateway)("upstream_breaker_open", upstream="openai") == 1
    wait_until(lambda: MetricsScrape(gateway)("alerts_open", signal="budget") == 1)


def test_auth_failures_are_counted(gateway):
    gateway.start().create_caller("ss-no-such-key-77e0").call(CHAT)
    assert MetricsScrape(gateway)("refusals_total", guard="auth") == 1


@requires_prlimit
def test_metrics_are_served_while_disk_is_full(gateway):
    caller = gateway.start().create_key()
    with simulate_full_disk(gateway):
        caller.call(CHAT)
        scrape = MetricsScrape(gateway)
    assert (scrape("store_up"), scrape("refusals_total", guard="store")) == (0, 1)


def test_client_chosen_names_add_no_series(gateway):
    def send_traffic_with_name(name):
        gateway.call_admin_api(
            "POST", "/admin/tenants", json={"name": name, "limits": {"spend": {"day": 1}}}
        ).raise_for_status()
        caller = gateway.create_key(name, tenant=name, limits={"spend": {"day": 1}})
        assert get_status_and_guard(caller.call(CHAT, user=name, headers={"x-spendstop-run": name})) == OK
        for fields in [{"model": name}, {"model": f"{CHAT.model}-{name}"}, {name: 1}, {"service_tier": name}]:
            assert caller.call(CHAT, **fields).is_client_error
        caller.get(f"/v1/{name}")
        gateway.create_caller(f"wrong-{name}").call(CHAT)

    gateway.start(policy=HIGH_LIMITS)
    send_traffic_with_name("hostile")
    initial_scrape = MetricsScrape(gateway)
    for index in range(10):
        send_traffic_with_name(f'hostile"}} {index}\\n')
    final_scrape = MetricsScrape(gateway)
    assert (final_scrape.series, final_scrape("calls_total")) == (initial_scrape.series, 11)
    assert "hostile" not in final_scrape.text


def test_each_json_log_line_is_object_with_structured_fields(gateway):
    gateway.start(policy={"spend": {"total": 0.005}}, alerts={"budget": [0.01]}, env={"SPENDSTOP_LOG": "json"})
    startup_banner = wait_until(lambda: "to create a key.\n" in gateway.output and gateway.output)
    gateway.create_key('a"} {\\n').call(CHAT, max_tokens=10)
    gateway.wait_for_log("alert")
    gateway.stop()
    alert_line, *_, last_line = [json.loads(line) for line in gateway.output.removeprefix(startup_banner).splitlines()]
    assert (alert_line["level"], alert_line["signal"], last_line["level"]) == ("WARN", "budget", "INFO")
    assert 'a"} {' in alert_line["subject"].replace('\\"', '"')
    assert all(line["timestamp"] and line["message"] for line in [alert_line, last_line])


def test_startup_error_is_logged_as_json(gateway):
    result = gateway.configure(lisen=1).run_cli("serve", "--log", "json", check=False)
    (line,) = [json.loads(line) for line in result.stderr.splitlines()]
    assert (result.returncode, line["level"]) == (1, "ERROR")
    assert "lisen" in line["message"]
