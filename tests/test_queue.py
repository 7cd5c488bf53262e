"""The upstream queue with real disconnects and reloads. Its ordering and shedding are tested in process."""

import pytest

import raw_http
from harness import CHAT, get_status_and_guard, wait_until
from operations import HIGH_LIMITS, OK, get_upstream_status, reload_settings, wait_for_queue


class SaturatedUpstream:
    """An upstream whose only slot is occupied. Each call keeps the slot until the test releases it."""

    def __init__(self, gateway, provider, run_in_background):
        self.gateway = gateway
        self.provider = provider
        self.run_in_background = run_in_background
        self.gates = []
        provider.set_script_factory(self._script_blocked_call)

    def _script_blocked_call(self, _):
        self.gates.append(self.provider.create_gate())
        return {"gate": self.gates[-1]}

    def start(self, queue_size=100, policy=None, **settings):
        upstreams = {"openai": {"concurrency": 1, "queue": queue_size}}
        self.gateway.start(HIGH_LIMITS | (policy or {}), upstreams=upstreams, **settings)
        self.run_in_background(self.gateway.create_key("first").call, CHAT)
        wait_until(lambda: self.provider.requests)
        return self.gateway

    def enqueue_calls(self, *callers):
        """Enqueues one call for each of `callers`, in order, and returns their futures."""
        calls = []
        for caller in callers:
            queue_length = get_upstream_status(self.gateway)["waiting"]
            calls.append(self.run_in_background(caller.call, CHAT, caller.name))
            wait_for_queue(self.gateway, queue_length + 1)
        return calls

    def release_all(self):
        self.provider.set_script()
        self.provider.open_gates()


@pytest.fixture
def saturated_upstream(gateway, provider, run_in_background):
    return SaturatedUpstream(gateway, provider, run_in_background)


def test_disconnect_in_queue_costs_nothing_and_frees_queue_entry(saturated_upstream, provider, stream):
    gateway = saturated_upstream.start(queue_size=1, policies={"single": {"concurrency": 1, "requests": {"total": 1}}})
    caller = gateway.create_key(policy="single")
    with raw_http.send_request(caller, CHAT, stream=stream):
        wait_for_queue(gateway, 1)
    wait_for_queue(gateway, 0)
    wait_until(lambda: gateway.get_held(key="app") == 0)
    saturated_upstream.release_all()
    assert get_status_and_guard(caller.call(CHAT)) == OK
    assert (len(provider.requests), gateway.wait_until_settled().get_spent()) == (2, provider.billed_nanos)


def test_reload_that_adds_slots_serves_queued_calls(saturated_upstream, provider):
    gateway = saturated_upstream.start()
    caller = gateway.create_key()
    saturated_upstream.enqueue_calls(caller, caller, caller)
    reload_settings(gateway, upstreams={"openai": {"concurrency": 3}})
    wait_until(lambda: len(provider.requests) == 3)
    assert [get_upstream_status(gateway)[field] for field in ("in_flight", "waiting")] == [3, 1]


def test_no_slot_leaks_for_any_outcome(gateway, provider, run_in_background):
    scripts = [
        {},
        {"status": 500},
        {"disconnect_after": 0},
        {"disconnect_after": 2},
        {"fail_after": 2},
        {"status": 429},
    ]
    provider.set_script_factory(lambda _: scripts[len(provider.requests) % len(scripts)])
    caller = gateway.start(
        HIGH_LIMITS, upstreams={"openai": {"concurrency": 2, "queue": 20, "breaker": False}}
    ).create_key()
    calls = [run_in_background(caller.call, CHAT, stream=True) for _ in range(40)]
    for _ in range(20):
        raw_http.send_request(caller, CHAT).close()
    for call in calls:
        call.result()
    wait_until(lambda: [get_upstream_status(gateway)[field] for field in ("in_flight", "waiting")] == [0, 0])
    # The gateway may not yet have read a request whose client disconnected.
    wait_until(lambda: gateway.get_held() == 0)
    assert gateway.get_spent() >= provider.billed_nanos > 0
