"""Run limits, child runs, stopping a run, and persistence across restarts."""

import signal
from itertools import count

import pytest

from conversations import parametrize_all_apis
from harness import CHAT, GEMINI, get_status_and_guard, to_nanos, wait_until
from run_support import OK, Run, call_spendstop_route, get_error_message, get_run_state

pytest_plugins = ["detection.fixtures"]

STEPS_REFUSAL = (402, "run_steps")
STOPPED_REFUSAL = (402, "run_stopped")
HIGH_LIMITS = {"concurrency": 100, "requests": {"minute": 10_000}, "run": {"fanout": 100}}
PROMPTS = (f"Question {index}" for index in count())


@pytest.fixture
def owner(gateway):
    return gateway.with_upstream(GEMINI).start(policy=HIGH_LIMITS).create_key()


def send_step(run, api=CHAT, **fields):
    """Sends a call with a unique prompt, so that loop detection does not apply."""
    return run.call(api, next(PROMPTS), **fields)


@parametrize_all_apis
def test_run_serves_its_step_limit_and_records_refusals(owner, provider, api, stream):
    run = Run.open(owner, steps=2)
    responses = [send_step(run, api, stream=stream) for _ in range(4)]

    assert [*map(get_status_and_guard, responses)] == [OK, OK, STEPS_REFUSAL, STEPS_REFUSAL]
    assert responses[-1].headers["x-should-retry"] == "false"
    assert run.id in get_error_message(responses[-1])
    state = wait_until(lambda: (state := run.get_state())["refusals"] == {"run_steps": 2} and state)
    assert (state["steps"], state["models"][api.model]["requests"]) == (2, 2)
    assert to_nanos(state["spent_usd"]) == owner.gateway.get_spent(key="app") == provider.billed_nanos
    assert get_status_and_guard(send_step(owner, api)) == OK


@parametrize_all_apis
def test_concurrent_calls_of_run_tree_stay_within_budget(owner, provider, run_in_background, api, stream):
    provider.set_script(output=100_000)
    parent = Run.open(owner, spend="0.05")
    runs = [parent, parent.open_child(), parent.open_child().open_child()]
    calls = [run_in_background(send_step, runs[index % 3], api, stream=stream) for index in range(24)]

    assert {get_status_and_guard(call.result()) for call in calls} == {OK, (402, "run_spend")}
    assert to_nanos("0.04") < to_nanos(parent.get_state()["spent_usd"]) == provider.billed_nanos <= to_nanos("0.05")


def test_concurrent_calls_of_run_tree_get_exactly_step_limit(owner, provider, run_in_background):
    parent = Run.open(owner, steps=7)
    children = [parent.open_child(steps=5) for _ in range(4)]
    calls = [run_in_background(send_step, children[index % 4]) for index in range(40)]

    assert [get_status_and_guard(call.result()) for call in calls].count(OK) == len(provider.requests) == 7
    assert sum(child.get_state()["steps"] for child in children) == parent.get_state()["steps"] == 7


def test_fanout_counts_calls_of_child_runs(owner, provider, run_in_background):
    parent = Run.open(owner, fanout=2)
    gate = provider.create_gate()
    provider.set_script(gate=gate)
    calls = [run_in_background(send_step, parent.open_child()) for _ in range(2)]
    gate.wait_for(2)

    refusal = send_step(parent)
    assert (get_status_and_guard(refusal), "retry-after" in refusal.headers) == ((429, "run_fanout"), True)
    assert to_nanos(parent.get_state()["held_usd"]) > 0
    gate.open()
    assert [*(get_status_and_guard(call.result()) for call in calls), get_status_and_guard(send_step(parent))] == [
        OK
    ] * 3


def test_run_and_children_expire_at_time_limit(clock, owner):
    parent = Run.open(owner, time="2s")
    child = parent.open_child(time="1h")
    assert get_status_and_guard(send_step(child)) == OK
    clock.advance(seconds=2)
    assert child.get_state()["status"] == "expired"
    assert {get_status_and_guard(send_step(parent)), get_status_and_guard(send_step(child))} == {(402, "run_time")}


def test_depth_limits_nesting(owner):
    child = Run.open(owner, depth=1).open_child(depth=5)
    assert get_status_and_guard(call_spendstop_route(child.caller, "POST", "runs", json={})) == (402, "run_depth")
    assert get_status_and_guard(call_spendstop_route(child.caller, "POST", "keys", json={})) == (402, "run_depth")


def test_run_limits_are_clamped_to_policy(gateway):
    run = Run.open(gateway.start().create_key(), steps=999, spend=999, time="99h", fanout=99, depth=9, repeats=99)
    assert run.get_state()["caps"] == Run.open(run.owner).get_state()["caps"]


@pytest.mark.parametrize(
    "invalid_limits", [{"steps": -1}, {"spend": "much"}, {"time": 5}, {"fanout": 0}, {"budget": 1}], ids=str
)
def test_invalid_run_limit_is_refused_by_name(owner, invalid_limits):
    refusal = call_spendstop_route(owner, "POST", "runs", json=invalid_limits)
    assert get_status_and_guard(refusal) == (400, "request")
    assert next(iter(invalid_limits)) in get_error_message(refusal)


def test_stopping_run_stops_only_its_descendants(owner):
    parent = Run.open(owner)
    stopped_run = parent.open_child()
    sibling = parent.open_child()
    grandchild = stopped_run.open_child()

    assert [stopped_run.stop().json()["status"] for _ in range(2)] == ["stopped"] * 2
    assert [get_status_and_guard(send_step(run)) for run in (stopped_run, grandchild, sibling, parent)] == [
        STOPPED_REFUSAL,
        STOPPED_REFUSAL,
        OK,
        OK,
    ]
    assert get_status_and_guard(call_spendstop_route(stopped_run.caller, "POST", "runs", json={})) == STOPPED_REFUSAL


def test_stop_refuses_queued_call_and_charges_call_in_flight(gateway, provider, run_in_background):
    run = Run.open(gateway.start(upstreams={"openai": {"concurrency": 1}}).create_key())
    provider.set_script(gate=(gate := provider.create_gate()))
    first_call = run_in_background(send_step, run)
    gate.wait_for()
    held_nanos = gateway.get_held()
    queued_call = run_in_background(send_step, run)
    wait_until(lambda: gateway.get_held() > held_nanos)

    run.stop()
    gate.open()

    assert (get_status_and_guard(first_call.result()), get_status_and_guard(queued_call.result())) == (
        OK,
        STOPPED_REFUSAL,
    )
    assert (run.get_state()["steps"], to_nanos(run.get_state()["spent_usd"])) == (1, provider.billed_nanos)


def test_key_can_access_only_its_runs_and_their_descendants(owner):
    parent = Run.open(owner)
    child = parent.open_child()
    sibling = parent.open_child()
    for caller, run in [(owner.gateway.create_key("other"), parent), (child.caller, parent), (child.caller, sibling)]:
        assert {
            get_status_and_guard(call_spendstop_route(caller, method, f"runs/{run.id}")) for method in ("GET", "DELETE")
        } == {(404, "route")}
    assert get_run_state(owner, child.id)["parent"] == get_run_state(parent.caller, parent.id)["id"]


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["restart", "kill"])
def test_runs_survive_restart(owner, provider, stop_signal):
    parent = Run.open(owner, steps=3)
    stopped_run = Run.open(owner)
    child = parent.open_child()
    run_headers = {"x-spendstop-run": "nightly"}
    assert [
        get_status_and_guard(send_step(child)),
        get_status_and_guard(send_step(child)),
        get_status_and_guard(send_step(owner, headers=run_headers)),
    ] == [OK] * 3
    stopped_run.stop()

    owner.gateway.stop(stop_signal)
    owner.gateway.start()

    assert [get_status_and_guard(send_step(run)) for run in (parent, child, stopped_run)] == [
        OK,
        STEPS_REFUSAL,
        STOPPED_REFUSAL,
    ]
    send_step(owner, headers=run_headers)
    assert get_run_state(owner, "nightly")["steps"] == 2


def test_call_in_flight_at_kill_is_charged_to_run_and_releases_fanout(owner, provider, run_in_background):
    parent = Run.open(owner, fanout=1)
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    run_in_background(send_step, parent.open_child())
    gate.wait_for()

    owner.gateway.kill()
    owner.gateway.start()

    state = parent.get_state()
    assert (state["steps"], to_nanos(state["held_usd"])) == (1, 0)
    assert to_nanos(state["spent_usd"]) == to_nanos(state["bounded_usd"]) >= provider.billed_nanos
    assert get_status_and_guard(send_step(parent)) == OK


def test_revoking_key_ends_its_runs(owner):
    child = Run.open(owner).open_child()
    owner.gateway.call_admin_api("DELETE", "/admin/keys/app").raise_for_status()
    assert get_status_and_guard(send_step(child)) == (401, "auth")


def test_token_count_is_not_counted_as_step(owner):
    run = Run.open(owner, steps=1)
    body = {"model": CHAT.model, "input": "Hello"}
    assert {get_status_and_guard(run.caller.post(CHAT, body, route=CHAT.count_route)) for _ in range(5)} == {OK}
    assert (get_status_and_guard(send_step(run)), run.get_state()["steps"]) == (OK, 1)
