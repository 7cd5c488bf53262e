"""Timeouts, and polling for the state of another process."""

import time

# Only a failing test waits this long.
WAIT_TIMEOUT_SECONDS = 30
# A policy `timeout` that a test lets expire. It is long enough for a busy machine to reach the provider first.
SHORT_POLICY_TIMEOUT = "3s"


def wait_until(predicate, timeout_seconds=WAIT_TIMEOUT_SECONDS):
    """Polls `predicate` and returns its first truthy result. Use it for state that no event announces."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout_seconds} s"
        time.sleep(0.01)
    return result
