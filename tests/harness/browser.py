"""Drives the dashboard in a real Chromium that can reach only loopback."""

import csv
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from .isolation import NODE_DIRECTORY, isolated_environment
from .settings import ADMIN_TOKEN
from .waiting import WAIT_TIMEOUT_SECONDS

CHROMIUM_NAMES = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
AXE_SCRIPT = NODE_DIRECTORY / "node_modules/axe-core/axe.min.js"
DESKTOP_VIEWPORT = {"width": 1360, "height": 900}
PHONE_VIEWPORT = {"width": 375, "height": 740}
PAGES = ["overview", "spend", "refusals", "alerts", "runs", "calls", "keys", "tenants", "audit", "status"]

expect.set_options(timeout=WAIT_TIMEOUT_SECONDS * 1000)


class Dashboard:
    """One browser tab. Its test fails on any script error, and on a token or a key in a URL."""

    def __init__(self, context, gateway):
        self.page = context.new_page()
        self.gateway = gateway
        self.script_errors = []
        self.urls = []
        self.page.set_default_timeout(WAIT_TIMEOUT_SECONDS * 1000)
        self.page.on("pageerror", lambda error: self.script_errors.append(error.stack))
        self.page.on("console", self._record_console_error)
        self.page.on("request", lambda request: self.urls.append(request.url))
        self.page.on("framenavigated", lambda frame: self.urls.append(frame.url))
        self.origin = gateway.admin_url
        self.page.goto(self.origin)
        self.main = self.page.get_by_role("main")
        self.dialog = self.page.get_by_role("dialog")

    def _record_console_error(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.script_errors.append(message.text)

    def sign_in(self, token=ADMIN_TOKEN):
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")
        self.page.locator(".view h1").wait_for()
        return self

    def navigate(self, route):
        """Navigates to `route`, and returns when its view has rendered."""
        navigation_script = """hash => new Promise(resolve => {
            if (location.hash === hash) return resolve();
            addEventListener("hashchange", () => resolve(), { once: true });
            location.hash = hash;
        })"""
        self.page.evaluate(navigation_script, f"#/{route}")
        expect(self.page.locator("#app.loading")).to_have_count(0)
        return self

    def click_button(self, label, container=None):
        (container or self.main).get_by_role("button", name=label).first.click()

    def submit_dialog(self, label, fields=None):
        """Fills in the open dialog's `fields` by name, and clicks the button `label`."""
        for name, value in (fields or {}).items():
            self.dialog.locator(f'[name="{name}"]').fill(value)
        self.click_button(label, self.dialog)

    def read_secret(self):
        """Reads a new key's secret from the open dialog, and closes the dialog."""
        secret = self.dialog.get_by_label("Secret").input_value()
        self.click_button("Done", self.dialog)
        return secret

    def get_tile(self, label):
        return self.page.locator(".tile", has=self.page.get_by_text(label, exact=True)).locator(".figure")

    @property
    def rows(self):
        return self.main.locator("tbody tr:visible")

    def export_csv(self):
        with self.page.expect_download() as download:
            self.click_button("Export CSV")
        with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def find_accessibility_violations(self):
        """Returns axe's violations, and "too wide" if the page is wider than the viewport."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE_SCRIPT.read_text())
        violations = self.page.evaluate(
            "axe.run({ resultTypes: ['violations'], preload: false }).then(result => result.violations)"
        )
        is_too_wide = self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
        return [(violation["id"], violation["nodes"][0]["html"][:200]) for violation in violations] + [
            "too wide"
        ] * is_too_wide

    def assert_no_errors_or_leaks(self):
        assert self.script_errors == []
        assert [url for url in self.urls if any(secret in url for secret in self.gateway.secrets)] == []
        assert [url for url in self.urls if not url.removeprefix("blob:").startswith(self.origin)] == []


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    executable = next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    with isolated_environment(tmp_path_factory.mktemp("web")) as env, sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS, env=env)


@pytest.fixture
def open_dashboard(chromium, gateway):
    """A function that opens the running gateway's dashboard. It takes Playwright's browser context options."""
    dashboards = []

    def open_tab(**options):
        dashboards.append(Dashboard(chromium.new_context(**{"viewport": DESKTOP_VIEWPORT, **options}), gateway))
        return dashboards[-1]

    yield open_tab
    for dashboard in dashboards:
        dashboard.page.context.close()
    for dashboard in dashboards:
        dashboard.assert_no_errors_or_leaks()
