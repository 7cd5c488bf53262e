"""Failover with real connections and a provider's own bill. Its other rules are tested in process."""

import time
from email.utils import formatdate
from functools import partial

import pytest

from harness import (
    CHAT,
    RESPONSES,
    Provider,
    get_status_and_guard,
    to_nanos,
    wait_until,
)
from harness.server import Listener, serve_http1
from operations import HIGH_LIMITS, OK, get_upstream_status


@pytest.fixture
def backup_provider(gateway):
    """A second provider of the same models, which follows the first in the settings."""
    backup_provider = Provider()
    with Listener(partial(serve_http1, backup_provider)) as listener:
        upstream = gateway.settings["upstreams"]["openai"] | {"url": f"http://127.0.0.1:{listener.port}/v1"}
        gateway.configure(HIGH_LIMITS, upstreams={"backup": upstream})
        yield backup_provider
        backup_provider.open_gates()


def get_request_counts(*providers):
    return [len(provider.requests) for provider in providers]


def test_call_fails_over_from_unreachable_upstream(gateway, backup_provider, unreachable_url):
    assert (
        get_status_and_guard(
            gateway.start(upstreams={"openai": {"url": f"{unreachable_url}/v1"}}).create_key().call(CHAT)
        )
        == OK
    )
    assert gateway.get_spent() == backup_provider.billed_nanos > 0


def test_upstream_is_skipped_until_retry_after_date(gateway, provider, backup_provider):
    provider.enqueue_script(status=429, headers={"retry-after": formatdate(time.time() + 60, usegmt=True)})
    caller = gateway.start().create_key()
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(3)] == [OK] * 3
    assert get_request_counts(provider, backup_provider) == [1, 3]


def test_calls_return_to_first_upstream_after_successful_probe(gateway, provider, backup_provider):
    provider.enqueue_script(status=500)
    caller = gateway.start(upstreams={"openai": {"breaker": {"failures": 1, "cooldown": "200ms"}}}).create_key()
    wait_until(lambda: caller.call(CHAT).raise_for_status() and len(provider.requests) == 3)
    assert not get_upstream_status(gateway)["breaker_open"]


def test_each_upstream_stays_within_its_budget(gateway, provider, backup_provider):
    for upstream_provider in (provider, backup_provider):
        upstream_provider.set_script(output=1024)
    budget = {"spend": {"total": 0.04}}
    caller = gateway.start(upstreams={"openai": budget, "backup": budget}).create_key()
    assert [get_status_and_guard(caller.call(CHAT)) for _ in range(8)][-3:] == [OK, (402, "spend"), (402, "spend")]
    assert all(
        to_nanos("0.035") < upstream_provider.billed_nanos <= to_nanos("0.04")
        for upstream_provider in (provider, backup_provider)
    )


def test_stored_response_is_continued_on_its_upstream(gateway, provider, backup_provider):
    provider.enqueue_script(status=500)
    caller = gateway.start().create_key()
    response_id = caller.call(RESPONSES).json()["id"]
    assert get_status_and_guard(caller.call(RESPONSES, previous_response_id=response_id)) == OK
    assert get_request_counts(provider, backup_provider) == [1, 2]
    backup_provider.set_script(status=500)
    assert get_status_and_guard(caller.call(RESPONSES, previous_response_id=response_id)) == (500, None)
    assert get_request_counts(provider, backup_provider) == [1, 3]
