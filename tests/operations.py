"""Operator actions on a running gateway: status queries and reloads."""

import re
import signal

from harness import wait_until

OK = (200, None)
# A policy with limits so high that only those which a test sets can refuse a request.
HIGH_LIMITS = {"concurrency": 1000, "requests": {"minute": 1_000_000}, "tokens": {"day": 10**12}, "wait": "30s"}
RELOAD_SUCCEEDED = "settings reloaded"
RELOAD_FAILED = "reload failed; keeping the previous settings"


def get_error_message(response):
    return response.json()["error"]["message"]


def get_status(gateway):
    return gateway.call_admin_api("GET", "/admin/status").raise_for_status().json()


def get_upstream_status(gateway, name="openai"):
    return next(upstream for upstream in get_status(gateway)["upstreams"] if upstream["name"] == name)


def wait_for_queue(gateway, queue_length):
    wait_until(lambda: get_upstream_status(gateway)["waiting"] == queue_length)


def reload_settings(gateway, policy=None, **settings):
    """Applies these changes to the settings file, sends SIGHUP, and returns the logged result."""
    if policy or settings:
        gateway.configure(policy, **settings)
    log_offset = len(gateway.output)
    gateway.process.send_signal(signal.SIGHUP)
    result_pattern = re.compile(f"{RELOAD_SUCCEEDED}|{RELOAD_FAILED}.*\n", re.DOTALL)
    return wait_until(lambda: result_pattern.search(gateway.output, log_offset))[0].strip()
