"""`spendstop reconcile`, against fake cost APIs on loopback and CSV exports of the providers' consoles."""

import json
import subprocess
import sys
import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from harness import CHAT, MESSAGES, wait_until
from test_prices import FIXED_CLOCK_SOURCE

pytest_plugins = ["detection.fixtures"]

TODAY = datetime.now(UTC).date()
BILLING_DAY = TODAY - timedelta(5)
ADMIN_KEYS = {"OPENAI_ADMIN_KEY": "sk-admin-41c9", "ANTHROPIC_ADMIN_KEY": "sk-ant-admin-77b2"}
OPENAI_HEADER = "start_time,end_time,start_time_iso,amount_value,amount_currency,project_id,project_name\n"
ANTHROPIC_HEADER = "usage_date_utc,model,workspace,cost_usd\n"


class CostApiHandler(BaseHTTPRequestHandler):
    """Both cost APIs, with two days per page.

    `server.line_items` has (provider, day, project or workspace, dollars).
    """

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path == "/v1/organization/costs":
            is_admin = self.headers["authorization"] == f"Bearer {ADMIN_KEYS['OPENAI_ADMIN_KEY']}"
            start, end = (datetime.fromtimestamp(int(query[name]), UTC) for name in ["start_time", "end_time"])
            build_bucket = self.build_openai_bucket
            group_field = "project_id"
            max_limit = 180
        else:
            assert (url.path, self.headers["anthropic-version"]) == ("/v1/organizations/cost_report", "2023-06-01")
            is_admin = self.headers["x-api-key"] == ADMIN_KEYS["ANTHROPIC_ADMIN_KEY"]
            start, end = (datetime.fromisoformat(query[name]) for name in ["starting_at", "ending_at"])
            build_bucket = self.build_anthropic_bucket
            group_field = "workspace_id"
            max_limit = 31
        assert query["group_by[]"] == group_field
        assert int(query["limit"]) <= max_limit
        start = datetime.fromisoformat(query.get("page", start.isoformat()))
        days = [day for day in (start, start + timedelta(1)) if day < end]
        next_page_start = start + timedelta(2)
        page = {
            "data": [*map(build_bucket, days)],
            "has_more": next_page_start < end,
            "next_page": next_page_start.isoformat(),
        }
        status = self.server.failure_statuses.pop() if self.server.failure_statuses else 200 if is_admin else 401
        body = json.dumps(page if status == 200 else {"error": {"message": str(self.headers)}}).encode()
        self.send_response(status)
        self.send_header("retry-after", "0")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def get_line_items(self, provider, day):
        return [line[2:] for line in self.server.line_items if line[:2] == (provider, day.date())]

    def build_openai_bucket(self, day):
        line_items = self.get_line_items("openai", day)
        results = [
            {"amount": {"value": float(usd), "currency": "usd"}, "project_id": account_id}
            for account_id, usd in line_items
        ]
        return {"start_time": int(day.timestamp()), "results": results}

    def build_anthropic_bucket(self, day):
        line_items = self.get_line_items("anthropic", day)
        results = [
            {"amount": str(Decimal(usd) * 100), "currency": "USD", "workspace_id": account_id}
            for account_id, usd in line_items
        ]
        return {"starting_at": day.isoformat(), "results": results}

    def log_message(self, *_):
        pass


@pytest.fixture
def cost_server():
    with HTTPServer(("127.0.0.1", 0), CostApiHandler) as server:
        server.line_items = []
        server.failure_statuses = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_reconcile(gateway, cost_server):
    """A function that runs `reconcile`, and returns the exit status and either the bills or standard error."""

    def run_command(*options, env=ADMIN_KEYS):
        url = f"http://127.0.0.1:{cost_server.server_port}"
        gateway.configure(upstreams={"openai": {"url": f"{url}/v1"}, "anthropic": {"url": url}})
        result = gateway.run_cli("reconcile", "--json", *options, env=env, check=False)
        assert not [key for key in env.values() if key in result.stdout + result.stderr]
        return result.returncode, json.loads(result.stdout)["bills"] if result.stdout else result.stderr

    return run_command


@pytest.fixture
def record_spend(gateway, provider, tmp_path):
    """A function that makes one $0.30 call and two that are charged an upper bound, at 23:30 UTC on `day`.

    It returns the sum of the upper bounds.
    """
    if sys.platform != "linux":
        pytest.skip("sets the clock through LD_PRELOAD")

    def send_calls(day=BILLING_DAY, api=CHAT, key="app"):
        clock_library = tmp_path / f"{day}.so"
        timestamp = datetime.combine(day, time(23, 30), UTC).timestamp()
        command = ["cc", "-shared", "-fPIC", f"-DNOW={timestamp:.0f}", "-o", clock_library, "-xc", "-"]
        subprocess.run(command, input=FIXED_CLOCK_SOURCE, text=True, check=True)
        gateway.start({"output_tokens": 20_000}, env={"LD_PRELOAD": str(clock_library)}, timezone="Asia/Taipei")
        caller = gateway.create_key(f"{key}-{day}")
        for script in [{"input": 50, "output": 19_990}, {"status": 502}, {"status": 502}]:
            provider.enqueue_script(**script)
            caller.call(api, max_tokens=20_000)
        exact_cost, *bounded_costs = [Decimal(call["cost_usd"]) for call in gateway.list_calls(key=caller.name)]
        gateway.stop()
        del gateway.env["LD_PRELOAD"]
        assert exact_cost == Decimal("0.30")
        return sum(bounded_costs)

    return send_calls


@pytest.fixture
def clock_in_2026(clock):
    """Sets the clock for CSV files with dates in 2026, because daily rollups have a limited retention."""
    clock.now = datetime(2026, 12, 1, tzinfo=UTC)
    clock.advance()


def get_day_row(bill, day=BILLING_DAY):
    return next(row for row in bill["days"] if row["day"] == str(day))


@pytest.mark.parametrize(("index", "api"), [(0, CHAT), (1, MESSAGES)], ids=["openai", "anthropic"])
def test_utc_day_shows_ledger_upper_bounds_bill_and_drift(run_reconcile, record_spend, cost_server, index, api):
    bounded_usd = record_spend(api=api)
    cost_server.line_items = [(api.upstream, BILLING_DAY, None, "0.25"), (api.upstream, BILLING_DAY, "other", "0.15")]
    status, bills = run_reconcile()
    day_row = get_day_row(bills[index])
    amounts = [Decimal(day_row[f"{name}_usd"]) for name in ["books", "bounded", "bill", "drift"]]
    assert amounts == [Decimal("0.3") + bounded_usd, bounded_usd, Decimal("0.4"), Decimal("0.1") - bounded_usd]
    assert (status, day_row["verdict"], get_day_row(bills[1 - index])["books_usd"]) == (0, "bounds", "0.00")


def test_spend_bypassing_gateway_is_reported_and_fails_above_tolerance(gateway, run_reconcile, cost_server):
    cost_server.line_items = [("openai", BILLING_DAY, "proj_script", "12.5"), ("openai", TODAY, "proj_ours", "0.004")]
    status, [openai_bill, _] = run_reconcile()
    assert (status, openai_bill["bypassed_usd"], get_day_row(openai_bill)["verdict"]) == (3, "12.50", "bypassed")
    assert run_reconcile("--project", "proj_ours")[0] == run_reconcile("--tolerance", "12.50")[0] == 0
    assert run_reconcile("--project", "proj_ours", "--tolerance", "0")[0] == 3
    output = gateway.run_cli("reconcile", env=ADMIN_KEYS, check=False).stdout
    assert "$12.5000 BYPASSED THE GATEWAY" in output
    assert "proj_script" in output
    assert max(map(len, output.splitlines())) <= 100


@pytest.mark.parametrize("is_serving", [False, True])
def test_correct_lowers_only_upper_bounds_and_not_below_bill(
    gateway, run_reconcile, record_spend, cost_server, is_serving
):
    record_spend()
    cost_server.line_items = [("openai", BILLING_DAY, None, "0.412345679")]
    if is_serving:
        gateway.start()
    status, [openai_bill, _] = run_reconcile("--correct")
    assert (status, len(openai_bill["corrections"]), get_day_row(openai_bill)["bounded_usd"]) == (0, 2, "0.00")
    charges = [Decimal(json.loads(line)["cost_usd"]) for line in gateway.run_cli("calls").stdout.splitlines()]
    assert charges[0] == Decimal("0.30")
    assert 0 <= sum(charges) - Decimal("0.412345679") <= Decimal("2e-9")
    assert "reconciled with OpenAI's bill" in gateway.run_cli("audit").stdout
    assert run_reconcile("--correct")[1][0]["corrections"] == []


@pytest.mark.parametrize(("billed_usd", "retained_usd"), [("0.7", "0.1"), ("0.6", "0")])
def test_correct_keeps_max_possible_share_of_bill_for_each_key(
    gateway, run_reconcile, record_spend, cost_server, billed_usd, retained_usd
):
    record_spend(key="one")
    record_spend(key="two")
    cost_server.line_items = [("openai", BILLING_DAY, None, billed_usd)]
    status, [openai_bill, _] = run_reconcile("--correct")
    assert (status, len(openai_bill["corrections"])) == (0, 4)
    calls = [json.loads(line) for line in gateway.run_cli("calls").stdout.splitlines()]
    for key in ["one", "two"]:
        spent_usd = sum(Decimal(call["cost_usd"]) for call in calls if call["key"] == f"{key}-{BILLING_DAY}")
        assert 0 <= spent_usd - Decimal("0.3") - Decimal(retained_usd) <= Decimal("2e-9")
    status, [second_bill, _] = run_reconcile("--correct")
    assert (status, second_bill["corrections"], get_day_row(second_bill)) == (0, [], get_day_row(openai_bill))


@pytest.mark.parametrize(
    ("age_days", "billed_usd", "expected_verdict"),
    [(1, "0.3", "open"), (5, "0.2", "overcounted"), (5, "9", "bypassed")],
)
def test_correct_skips_open_day_and_day_with_inconsistent_bill(
    run_reconcile, record_spend, cost_server, age_days, billed_usd, expected_verdict
):
    # Midnight may have passed since the module was imported.
    record_spend(day := datetime.now(UTC).date() - timedelta(age_days))
    cost_server.line_items = [("openai", day, None, billed_usd)]
    status, [openai_bill, _] = run_reconcile("--correct")
    assert (status, get_day_row(openai_bill, day)["verdict"], openai_bill["corrections"]) == (
        0 if age_days == 1 else 3,
        expected_verdict,
        [],
    )


def test_correct_keeps_spend_possibly_billed_after_midnight(run_reconcile, record_spend, cost_server):
    record_spend()
    cost_server.line_items = [("openai", BILLING_DAY, None, "0.3"), ("openai", BILLING_DAY + timedelta(1), None, "0.2")]
    assert get_day_row(run_reconcile("--correct", "--until", BILLING_DAY)[1][0])["books_usd"] == "0.50"


def test_correct_allows_for_csv_rounded_to_cents(run_reconcile, record_spend, tmp_path):
    record_spend(api=MESSAGES)
    (csv_path := tmp_path / "cost.csv").write_text(
        f"{ANTHROPIC_HEADER}{BILLING_DAY},a,Default,0.40\n{BILLING_DAY},b,Default,0.00\n"
    )
    assert run_reconcile("--csv", csv_path, "--correct")[1][0]["corrections"] == []
    csv_path.write_text(csv_path.read_text() + f"{BILLING_DAY + timedelta(2)},a,Other,0.00\n")
    assert (
        get_day_row(run_reconcile("--csv", csv_path, "--correct", "--workspace", "default")[1][0])["books_usd"]
        == "0.41"
    )


def test_days_pruned_from_call_log_are_not_reported_as_bypass(gateway, run_reconcile, record_spend, cost_server):
    record_spend()
    gateway.start(call_log={"keep": "1d"})
    wait_until(lambda: not gateway.list_calls())
    cost_server.line_items = [("openai", BILLING_DAY, None, "0.3")]
    status, [openai_bill, _] = run_reconcile()
    assert (status, get_day_row(openai_bill)["verdict"], get_day_row(openai_bill)["books_usd"]) == (
        0,
        "not_in_log",
        None,
    )
    assert "no longer has all calls" in gateway.run_cli("reconcile", env=ADMIN_KEYS).stdout


def test_errors_report_cause_without_admin_key(run_reconcile, cost_server):
    cost_server.line_items = [("anthropic", BILLING_DAY, "wrkspc_1", "1")]
    assert "OPENAI_ADMIN_KEY is not set" in run_reconcile(env={})[1]
    assert "must be an admin key" in run_reconcile(env={"OPENAI_ADMIN_KEY": "sk-proj-1d"})[1]
    assert 'no workspace "wrkspc_l", only {"wrkspc_1"}' in run_reconcile("--workspace", "wrkspc_l")[1]
    assert "no upstream `opnai`" in run_reconcile("--upstream", "opnai")[1]
    assert "no day to compare" in run_reconcile("--since", TODAY, "--until", BILLING_DAY)[1]
    cost_server.failure_statuses = [500, 429]
    assert run_reconcile("--upstream", "openai")[0] == 0
    cost_server.failure_statuses = [400]
    assert "400 Bad Request" in run_reconcile()[1]


@pytest.mark.parametrize(
    "text",
    [
        OPENAI_HEADER + "1789862400,1789948800,2026-09-20T00:00:00,1234.500000000000000000000000000000,usd,p,P\n"
        "1789862400,1789948800,2026-09-20T00:00:00+00:00,0E-6176,usd,p,P\n1789948800,,2026-09-21T00:00:00,,,,\n",
        OPENAI_HEADER + "1.79E+09,1.79E+09,9/20/2026 0:00,1234.5,USD,p,P\n",
        "\ufeffsep=;\r\nCosts\r\n;\r\nUsage Date (UTC);COST_USD\r\n20.09.2026;1.234,50\r\n;\r\nTotal;1.234,50\r\n",
        "usage_date_utc\tcost_usd\r20-Sep-26\t$1,235.00\r20/09/2026\t($0.50)\r",
        'usage_date_utc,cost_usd\n"September 20, 2026","1 234,5"\n',
        "usage_date_utc,cost_usd\n46285,1234.5\nusage_date_utc,cost_usd\n2026/9/20,--\n",
    ],
)
def test_csv_parses_identically_in_every_spreadsheet_format(run_reconcile, clock_in_2026, tmp_path, text):
    (csv_path := tmp_path / "cost.csv").write_bytes(text.encode())
    assert get_day_row(run_reconcile("--csv", csv_path, env={})[1][0], date(2026, 9, 20))["bill_usd"] == "1234.50"


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("usage_date_utc,cost_usd\n03/04/2026,1\n", 'line 2: "03/04/2026" is ambiguous; pass --dates'),
        ("usage_date_utc;cost_usd\n2026-03-04;1,234\n", 'line 2: "1,234" is ambiguous; pass --decimal'),
        ("usage_date_utc;cost_usd\n2026-03-04;1,5\n2026-03-04;1.5\n", "use different formats"),
        ("usage_date_utc,cost_usd\n2026-03-04,1,5\n", "line 2: the row has more cells than the header"),
        ("usage_date_utc,cost_usd\n2026-03-04,1\n,1\n", 'line 3: "" is not a date'),
        ("usage_date_utc,cost_usd\n2026-03-04,####\n", "is not an amount"),
        (ANTHROPIC_HEADER + "2026-03-04,a,Default,\n", "line 2: the cost is missing"),
        (OPENAI_HEADER + "1789862400,,,1,eur,p,P\n", "not USD"),
        ("usage_date_utc,usage_output_tokens\n2026-03-04,9\n", "export costs instead of usage"),
        (ANTHROPIC_HEADER, "no rows"),
        ("", "no row has OpenAI's columns"),
    ],
)
def test_ambiguous_or_invalid_csv_is_rejected_with_cause(run_reconcile, tmp_path, text, expected_error):
    (csv_path := tmp_path / "cost.csv").write_text(text)
    status, error = run_reconcile("--csv", csv_path)
    assert status == 1
    assert expected_error in error


def test_options_disambiguate_csv(run_reconcile, clock_in_2026, tmp_path):
    (csv_path := tmp_path / "cost.csv").write_text("usage_date_utc;cost_usd\n03/04/2026;1,234\n")
    _, [bill] = run_reconcile("--csv", csv_path, "--dates", "day-first", "--decimal", "comma")
    assert get_day_row(bill, date(2026, 4, 3))["bill_usd"] == "1.234"
