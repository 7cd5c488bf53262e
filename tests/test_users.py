"""Per-user budgets, which can only restrict their key's budget further."""

import pytest

from harness import CHAT, MESSAGES, RESPONSES, get_status_and_guard

OK = (200, None)
SPEND_REFUSAL = (402, "spend")
# A call holds and costs slightly more than $0.003, so $0.005 covers exactly one.
ONE_CALL_BUDGET = {"spend": {"total": 0.005}}


@pytest.fixture(autouse=True)
def script_full_output(provider):
    provider.set_script(output=200)


def call_as_user(caller, user):
    return get_status_and_guard(caller.call(CHAT, max_tokens=200, headers={"x-spendstop-user": user} if user else {}))


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (CHAT, {"max_tokens": 200, "user": "ann"}),
        (CHAT, {"max_tokens": 200, "safety_identifier": "ann", "user": "bob"}),
        (CHAT, {"max_tokens": 200, "headers": {"x-spendstop-user": "ann"}, "user": "bob"}),
        (RESPONSES, {"max_output_tokens": 200, "safety_identifier": "ann"}),
        (MESSAGES, {"max_tokens": 200, "metadata": {"user_id": "ann"}}),
    ],
)
def test_call_is_charged_to_named_end_user(gateway, api, fields):
    caller = gateway.start(policy={"user": ONE_CALL_BUDGET}).create_key()
    assert get_status_and_guard(caller.call(api, **fields)) == OK
    assert [call_as_user(caller, user) for user in ("ann", "bob")] == [SPEND_REFUSAL, OK]
    assert [call["user"] for call in gateway.list_calls()] == ["ann", "ann", "bob"]


def test_anonymous_calls_share_one_budget(gateway):
    caller = gateway.start(policy={"user": ONE_CALL_BUDGET}).create_key()
    assert [call_as_user(caller, user) for user in (None, None, "ann")] == [OK, SPEND_REFUSAL, OK]


def test_new_users_do_not_increase_key_budget(gateway):
    caller = gateway.start(policy={"user": ONE_CALL_BUDGET, "spend": {"total": 0.008}}).create_key()
    assert [call_as_user(caller, user) for user in ("ann", "bob", "cy")] == [OK, OK, SPEND_REFUSAL]


def test_same_user_name_under_another_key_is_separate_user(gateway):
    gateway.start(policy={"user": ONE_CALL_BUDGET})
    assert [call_as_user(gateway.create_key(name), "ann") for name in ("one", "two")] == [OK, OK]


def test_refusal_names_user_and_setting(gateway):
    caller = gateway.start(policy={"user": ONE_CALL_BUDGET}).create_key()
    call_as_user(caller, "ann")
    message = caller.call(CHAT, max_tokens=200, user="ann").json()["error"]["message"]
    assert "`ann`" in message
    assert "[policies.chat.user]" in message


def test_calls_in_flight_hold_user_budget(gateway, provider, run_in_background):
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    caller = gateway.start(policy={"user": ONE_CALL_BUDGET, "wait": "0s"}).create_key()
    first_call = run_in_background(call_as_user, caller, "ann")
    gate.wait_for()
    assert [call_as_user(caller, user) for user in ("ann", "bob")] == [(429, "held"), OK]
    gate.open()
    assert first_call.result() == OK


@pytest.mark.parametrize("window", ["hour", "total"])
@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_user_spend_survives_restart(gateway, window, stop_method):
    caller = gateway.start(policy={"user": {"spend": {window: 0.005}}}).create_key()
    assert call_as_user(caller, "ann") == OK
    getattr(gateway, stop_method)()
    gateway.start()
    assert [call_as_user(caller, user) for user in ("ann", "bob")] == [SPEND_REFUSAL, OK]


def test_key_at_user_limit_refuses_new_users_and_retains_existing_ones(gateway):
    caller = gateway.start(policy={"user": ONE_CALL_BUDGET | {"most": 2}}).create_key()
    assert [call_as_user(caller, user) for user in ("ann", "bob", "cy")] == [OK, OK, (429, "concurrency")]
    gateway.restart()
    assert [call_as_user(caller, user) for user in ("cy", "ann")] == [(429, "concurrency"), SPEND_REFUSAL]


def test_refused_user_does_not_count_toward_user_limit(gateway):
    caller = gateway.start(policy={"user": ONE_CALL_BUDGET | {"most": 1}}).create_key()
    assert (
        get_status_and_guard(caller.call(CHAT, max_tokens=1024, user="ann", n=1, prediction={"content": "a" * 1000}))
        == SPEND_REFUSAL
    )
    assert call_as_user(caller, "bob") == OK
