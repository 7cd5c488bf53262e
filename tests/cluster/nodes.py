"""Helpers for a single node of a cluster."""

import pytest

from harness import wait_until

OK = (200, None)
STORE_REFUSAL = (503, "store")


def connect_to_node(node, caller):
    """Returns a `Caller` for the same key on `node`, after the key has propagated to it."""
    caller = node.create_caller(caller.key, caller.name)
    wait_until(lambda: caller.get("/spendstop/me").status_code != 401)
    return caller


def is_ready(node):
    return node.http.get(node.url + "/readyz").status_code == 200


def get_startup_error(gateway):
    """Starts `serve`, which must fail, and returns its output."""
    log_offset = len(gateway.output)
    with pytest.raises(AssertionError, match="the gateway did not start"):
        gateway.launch()
    assert gateway.process.returncode != 0
    return gateway.output[log_offset:]
