"""Operator workflows in the dashboard, in a real browser, with names that contain HTML markup."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from harness import CHAT, browser, get_status_and_guard
from harness.browser import DESKTOP_VIEWPORT, PAGES, PHONE_VIEWPORT
from harness.settings import ADMIN_TOKEN
from identity_provider import IdentityProvider, sign_token
from run_support import OK, Run

chromium = browser.chromium
open_dashboard = browser.open_dashboard

KEY_NAME = "<img src=x onerror=alert(1)> \"'&#?%2e\u202e" + "W" * 60
TENANT_NAME = "<svg onload=alert(2)>`__proto__`"
USER_NAME = "=1+1;@SUM(A1)<script>alert(3)</script>"
RUN_NAME = "<b>run</b>"
REASON = "</td><iframe src=javascript:alert(4)>"
READ_TOKEN = "read-token-6f1d0c2b9a874e35"
HIGH_LIMITS = {"concurrency": 10, "requests": {"minute": 1000}, "timeout": "5m"}
# At these prices, each call of 500 output tokens costs $0.25.
QUARTER_DOLLAR_PRICES = {"input": 0, "output": 500}


def start_with_quarter_dollar_calls(gateway, provider, **settings):
    provider.set_script(output=500)
    models = {CHAT.model: QUARTER_DOLLAR_PRICES | {"cache_read": 0, "cache_write": 0, "cache_write_1h": 0}}
    return gateway.start(policy=HIGH_LIMITS, models=models, env={"SPENDSTOP_READ_TOKEN": READ_TOKEN}, **settings)


def send_call(caller, prompt="Hello", **headers):
    headers = {f"x-spendstop-{name}": value for name, value in headers.items()}
    return get_status_and_guard(caller.call(CHAT, prompt, headers, max_tokens=500))


@pytest.fixture
def running_gateway(gateway, provider):
    return start_with_quarter_dollar_calls(gateway, provider, limits={"spend": {"day": 100}})


@pytest.fixture
def detail_pages(running_gateway):
    """Creates data for every page, and returns the routes of the key, tenant and run detail pages."""
    caller = running_gateway.create_key(KEY_NAME, tenant=TENANT_NAME, limits={"spend": {"day": 1}})
    parent = Run.open(caller)
    send_call(parent.open_child().caller)
    assert [send_call(caller, f"Step {step}", user=USER_NAME, run=RUN_NAME) for step in range(4)][-1] == (402, "spend")
    running_gateway.call_admin_api(
        "POST", f"/admin/tenants/{quote(TENANT_NAME)}/freeze", json={"reason": REASON}
    ).raise_for_status()
    return [f"keys/{quote(KEY_NAME)}", f"tenants/{quote(TENANT_NAME)}", f"runs/{parent.id}"]


def test_key_can_be_created_topped_up_frozen_rotated_and_revoked(running_gateway, open_dashboard):
    dashboard = open_dashboard().sign_in().navigate("keys")
    dashboard.click_button("Create key")
    dashboard.submit_dialog("Create", {"name": KEY_NAME, "tenant": TENANT_NAME, "spend.day": "0.50"})
    caller = running_gateway.create_caller(dashboard.read_secret())
    expect(dashboard.navigate("overview").get_tile("Spent today")).to_have_text("$0.00")

    assert [send_call(caller) for _ in range(3)] == [OK, OK, (402, "spend")]
    expect(dashboard.get_tile("Spent today")).to_have_text("$0.50")
    expect(dashboard.get_tile("Left")).to_have_text("$99.50")
    expect(dashboard.get_tile("Refused today")).to_have_text("1")

    dashboard.main.get_by_role("link", name=KEY_NAME).first.click()
    dashboard.click_button("Top up")
    dashboard.submit_dialog("Top up", {"amount_usd": "2", "reason": REASON})
    expect(dashboard.main).to_contain_text("Topped up by $2.00")
    assert send_call(caller) == OK

    for action, expected_status, expected in [("Freeze", "Frozen", (403, "frozen")), ("Unfreeze", "Active", OK)]:
        dashboard.click_button(action)
        dashboard.submit_dialog(action, {"reason": REASON})
        expect(dashboard.page.locator(".heading")).to_contain_text(expected_status)
        assert send_call(caller) == expected

    dashboard.click_button("Rotate")
    dashboard.submit_dialog("Rotate")
    rotated_caller = running_gateway.create_caller(dashboard.read_secret())
    assert (send_call(caller), send_call(rotated_caller)) == ((401, "auth"), OK)
    dashboard.click_button("Revoke")
    dashboard.submit_dialog("Revoke")
    expect(dashboard.page.locator(".heading")).to_contain_text("Revoked")
    assert send_call(rotated_caller) == (401, "auth")
    expect(dashboard.navigate("audit").rows.filter(has_text=REASON)).to_have_count(3)


def test_spent_bounded_and_held_amounts_are_shown_separately(
    running_gateway, provider, run_in_background, open_dashboard
):
    caller = running_gateway.create_key()
    provider.enqueue_script(disconnect_after=0)
    send_call(caller)
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    run_in_background(send_call, caller)
    gate.wait_for()

    expect(open_dashboard().sign_in().main).to_contain_text("$0.25 spent, $0.25 of it bounded · $0.25 held")


def test_run_tree_larger_than_page_is_complete_and_stop_ends_only_its_branch(running_gateway, open_dashboard):
    root = Run.open(running_gateway.create_key())
    branch = root.open_child()
    leaves = [branch.open_child() for _ in range(55)]
    dashboard = open_dashboard().sign_in().navigate("runs")
    expect(dashboard.rows).to_have_count(57)

    dashboard.click_button("Stop", dashboard.rows.nth(1))
    dashboard.submit_dialog("Stop run")
    expect(dashboard.rows.filter(has_text="Stopped")).to_have_count(56)
    assert (send_call(leaves[0].caller), send_call(root.caller)) == ((402, "run_stopped"), OK)


def test_rejected_form_keeps_values_and_shows_gateway_error(running_gateway, open_dashboard):
    dashboard = open_dashboard().sign_in().navigate("tenants")
    dashboard.click_button("Create tenant")
    dashboard.submit_dialog("Create", {"name": "a/b", "spend.month": "30"})
    expect(dashboard.dialog.get_by_role("alert")).to_contain_text("name must have 1 to 128 bytes")
    assert dashboard.find_accessibility_violations() == []
    dashboard.submit_dialog("Create", {"name": TENANT_NAME})
    expect(dashboard.rows.filter(has_text=TENANT_NAME)).to_contain_text("$0.00 of $30.00 a month")


def test_keys_are_paginated_and_searched_by_keyboard_and_pasted_token_is_not_sent(running_gateway, open_dashboard):
    for index in range(52):
        running_gateway.create_key(f"app-{index:02}")
    dashboard = open_dashboard().sign_in().navigate("keys")
    for link_name, row_count in [("Next", 2), ("Previous", 50)]:
        dashboard.main.get_by_role("link", name=link_name).press("Enter")
        expect(dashboard.rows).to_have_count(row_count)

    search_box = dashboard.main.get_by_role("searchbox")
    search_box.press_sequentially("APP-4")
    expect(dashboard.rows).to_have_count(10)
    running_gateway.create_key("app-4x")
    expect(dashboard.rows).to_have_count(11)
    expect(search_box).to_be_focused()
    search_box.fill(ADMIN_TOKEN)
    expect(dashboard.page.locator("#notices")).to_contain_text("looks like a secret")


def test_calls_are_filtered_and_exported_with_formulas_escaped(detail_pages, open_dashboard):
    dashboard = open_dashboard().sign_in().navigate("calls")
    dashboard.main.get_by_role("textbox", name="User").fill(USER_NAME)
    dashboard.main.get_by_label("Outcome").select_option("ok")
    expect(dashboard.rows).to_have_count(3)

    escaped_user = "'=1+1;'@SUM(A1)<script>alert(3)</script>"
    assert [(row["key"], row["user"], row["cost_usd"]) for row in dashboard.export_csv()] == [
        (KEY_NAME, escaped_user, "0.25")
    ] * 3
    assert [row["user"] for row in dashboard.navigate("spend?by=user").export_csv()] == [escaped_user, ""]


def test_upper_bound_charge_can_be_found_and_corrected(running_gateway, provider, open_dashboard):
    caller = running_gateway.create_key()
    provider.enqueue_script(disconnect_after=0)
    assert [send_call(caller), send_call(caller)] == [(502, "upstream"), OK]
    dashboard = open_dashboard().sign_in().navigate("calls?outcome=bounded")
    expect(dashboard.rows).to_have_count(1)
    dashboard.click_button("Details")
    dashboard.submit_dialog("Correct the charge")
    dashboard.submit_dialog("Correct", {"cost_usd": "0.10"})
    expect(dashboard.rows).to_have_count(0)
    expect(dashboard.navigate("overview").get_tile("Spent today")).to_have_text("$0.35")


def test_deployment_can_be_limited_frozen_and_unfrozen(running_gateway, open_dashboard):
    caller = running_gateway.create_key()
    dashboard = open_dashboard().sign_in().navigate("status")
    dashboard.click_button("Edit limits")
    dashboard.submit_dialog("Save", {"spend.week": "7", "requests.minute": "90"})
    expect(dashboard.main).to_contain_text("$7.00 a week")
    dashboard.click_button("Edit limits")
    dashboard.submit_dialog("Save", {"spend.week": "", "spend.day": "3"})
    expect(dashboard.main).to_contain_text("$3.00 a day")
    expect(dashboard.main).not_to_contain_text("$7.00 a week")
    dashboard.click_button("Freeze all calls")
    dashboard.submit_dialog("Freeze")
    expect(dashboard.main).to_contain_text("The deployment is frozen")
    assert send_call(caller) == (403, "frozen")
    expect(dashboard.navigate("keys").rows).to_contain_text("Frozen by parent scope")

    dashboard.click_button("Unfreeze the whole deployment")
    dashboard.submit_dialog("Unfreeze")
    expect(dashboard.rows).to_contain_text("Active")
    assert send_call(caller) == OK
    expect(dashboard.navigate("audit").main).to_contain_text("90 requests a minute, $7.00 a week")


def test_alert_shows_evidence_until_closed(detail_pages, open_dashboard):
    dashboard = open_dashboard().sign_in().navigate("alerts")
    alert = dashboard.main.get_by_role("article").filter(has_text="$1.00 a day is spent")
    expect(alert).to_contain_text("Spent$1.00Limit$1.00")
    dashboard.click_button("Close", alert)
    dashboard.submit_dialog("Close alert")
    expect(alert).to_have_count(0)
    dashboard.navigate("alerts?show=all")
    expect(alert).to_contain_text("Closed")


def test_jwt_subject_can_be_found_and_frozen_on_phone_viewport(gateway, provider, open_dashboard):
    with IdentityProvider() as issuer:
        jwt_caller = start_with_quarter_dollar_calls(
            gateway, provider, identity={"corp": issuer.settings}
        ).create_caller(sign_token())
        assert send_call(jwt_caller) == OK
        dashboard = open_dashboard(viewport=PHONE_VIEWPORT).sign_in()
        dashboard.click_button("Menu", dashboard.page)
        dashboard.page.get_by_role("link", name="Calls", exact=True).click()
        expect(dashboard.page.locator(".view h1")).to_have_text("Calls")
        dashboard.rows.get_by_role("link", name="corp:ada").click()
        dashboard.click_button("Freeze")
        dashboard.submit_dialog("Freeze")
        expect(dashboard.page.locator(".heading")).to_contain_text("Frozen JWT identity")
        assert send_call(jwt_caller) == (403, "frozen")


def test_read_only_token_sees_no_mutating_buttons(detail_pages, open_dashboard):
    dashboard = open_dashboard().sign_in(READ_TOKEN)
    labels = {
        label
        for page in PAGES + detail_pages
        for label in dashboard.navigate(page).main.locator("button").all_inner_texts()
    }
    assert labels == {"Export CSV", "Filter", "Details"}


def test_token_is_kept_in_session_storage_and_unreachable_gateway_is_reported(running_gateway, open_dashboard):
    dashboard = open_dashboard()
    dashboard.page.get_by_label("Token").fill("not-the-token")
    dashboard.click_button("Sign in")
    expect(dashboard.page.get_by_role("alert")).to_contain_text("neither the admin token")
    assert dashboard.find_accessibility_violations() == []
    dashboard.sign_in().page.reload()
    expect(dashboard.get_tile("Left")).to_have_text("$100.00")
    assert dashboard.page.context.storage_state() == {"cookies": [], "origins": []}

    running_gateway.kill()
    expect(dashboard.main).to_contain_text("The gateway is not responding. This data is from")
    expect(dashboard.get_tile("Left")).to_have_text("$100.00")
    dashboard.click_button("Sign out", dashboard.page)
    assert dashboard.page.evaluate("sessionStorage.length") == 0


def test_empty_pages_show_placeholder_and_are_accessible(running_gateway, open_dashboard):
    dashboard = open_dashboard().sign_in()
    for page in PAGES[:-1]:
        expect(dashboard.navigate(page).main.locator(".empty").first).to_be_visible()
        expect(dashboard.main).not_to_contain_text("cannot be shown")
        assert dashboard.find_accessibility_violations() == [], page


@pytest.mark.parametrize(
    ("viewport", "scheme"), [(DESKTOP_VIEWPORT, "light"), (PHONE_VIEWPORT, "dark")], ids=["desktop", "dark phone"]
)
def test_populated_pages_are_accessible_and_escape_names(detail_pages, open_dashboard, viewport, scheme):
    dashboard = open_dashboard(viewport=viewport, color_scheme=scheme).sign_in()
    page_text = ""
    violations_by_page = {}
    for page in PAGES + detail_pages:
        page_text += dashboard.navigate(page).main.text_content()
        assert dashboard.main.locator("img, script, iframe, b, [onload]").count() == 0
        violations_by_page[page] = dashboard.find_accessibility_violations()
    assert {page: violations for page, violations in violations_by_page.items() if violations} == {}
    assert [name for name in [KEY_NAME, TENANT_NAME, USER_NAME, RUN_NAME, REASON] if name not in page_text] == []
    assert "cannot be shown" not in page_text


def test_budget_that_refuses_calls_before_it_is_spent_is_marked(gateway, provider, open_dashboard):
    caller = start_with_quarter_dollar_calls(gateway, provider, limits={"spend": {"total": 0.3}}).create_key()
    assert send_call(caller) == OK
    assert send_call(caller, "Again") == (402, "spend")
    expect(open_dashboard().sign_in().main).to_contain_text("Refusing calls")
