"""Webhook delivery of alerts. Each test also checks that no webhook URL or secret is in the gateway's output."""

from datetime import timedelta

import pytest

from detection import SECRET_PATH, configure_ten_cent_calls, list_alerts, send_calls, wait_for_alerts
from harness import wait_until
from harness.script import Gate
from identity_provider import IdentityProvider, sign_token

pytest_plugins = ["detection.fixtures"]

MARKUP = '<!channel> <@U1> *a* & "b"'


@pytest.fixture
def gateway(gateway, provider):
    """A gateway on which each key's first call raises a budget alert."""
    return configure_ten_cent_calls(gateway, provider).configure({"spend": {"total": 0.12}})


def raise_alert(gateway, name="app"):
    send_calls(gateway.create_key(name), 1)
    return wait_for_alerts(gateway, name=name)[0]


def get_alert_names(messages):
    return [message.body["data"]["name"] for message in messages]


def wait_for_failures(gateway, min_count):
    wait_until(lambda: gateway.output.count("cannot deliver an alert") >= min_count)


def test_alert_open_and_close_messages_are_signed(gateway, clock, receiver):
    alert = raise_alert(gateway.start(), "客戶 café")
    gateway.run_cli("alerts", "--close", alert["id"])

    opened_message, closed_message = receiver.wait_for(2)
    assert opened_message.is_signed
    assert closed_message.is_signed
    assert receiver.url.endswith(opened_message.path)
    assert opened_message.headers["content-type"] == "application/json"
    assert int(opened_message.headers["webhook-timestamp"]) == clock.now.timestamp()
    assert opened_message.headers["webhook-id"] != closed_message.headers["webhook-id"]
    del alert["open"]
    assert opened_message.body == {"type": "alert.opened", "timestamp": alert["opened"], "data": alert}
    assert (closed_message.body["type"], closed_message.body["data"]["id"]) == ("alert.closed", alert["id"])


def test_slack_message_is_plain_text_with_names_escaped(gateway, new_receiver):
    slack_receiver = new_receiver("slack").add_to(gateway, slack=True)
    alert = raise_alert(gateway.start(), MARKUP)

    [message] = slack_receiver.wait_for(1)
    [block] = message.body["blocks"]
    assert (block["text"]["type"], message.body["mrkdwn"]) == ("plain_text", False)
    assert alert["message"] in block["text"]["text"]
    assert "&lt;!channel&gt;" in message.body["text"]
    assert b"<" not in message.raw_body


def test_jwt_subject_cannot_inject_log_line_or_terminal_escape(gateway):
    with IdentityProvider() as issuer:
        gateway.start(identity={"corp": issuer.settings})
        send_calls(gateway.create_caller(sign_token(sub="ada\x1b[2J\nforged line")), 1)

    wait_for_alerts(gateway)
    gateway.wait_for_log("forged line")
    for output in gateway.run_cli("alerts").stdout, gateway.output:
        assert "forged line" in output
        assert "\x1b[2J" not in output
        assert "\nforged line" not in output


def test_message_is_retried_with_same_id_and_order_is_preserved(gateway, receiver):
    receiver.status = 503
    gateway.start()
    for name in "first", "second":
        raise_alert(gateway, name)
    receiver.wait_for(1)
    receiver.status = 204

    wait_until(lambda: "second" in get_alert_names(receiver.messages))
    *attempts, second_message = receiver.messages
    assert get_alert_names(message for message in receiver.messages if message.status == 204) == ["first", "second"]
    assert len({(message.headers["webhook-id"], message.raw_body) for message in attempts}) == 1
    assert len(attempts) > 1
    assert second_message.is_signed


def test_message_is_dropped_after_ten_attempts_and_next_is_sent(gateway, clock, receiver):
    receiver.status = 500
    raise_alert(gateway.start(), "lost")
    for failure_count in range(1, 10):
        wait_for_failures(gateway, failure_count)
        # Advance past the maximum backoff each time, but by less than a day in total.
        deadline = clock.now + timedelta(minutes=150)

        def advance_clock_until_retry(failure_count=failure_count, deadline=deadline):
            clock.advance(minutes=clock.now < deadline)
            return len(receiver.messages) > failure_count

        wait_until(advance_clock_until_retry)
    gateway.wait_for_log("dropping it")
    receiver.status = 200
    raise_alert(gateway, "next")

    assert get_alert_names(receiver.wait_for(11)) == ["lost"] * 10 + ["next"]


def test_message_in_flight_at_kill_is_resent_with_same_id(gateway, clock, receiver):
    receiver.gate = Gate()
    raise_alert(gateway.start())
    receiver.gate.wait_for(1)
    gateway.kill()
    receiver.gate.open()
    clock.advance(minutes=1)
    gateway.start()

    first_message, retried_message = receiver.wait_for(2)
    assert (retried_message.headers["webhook-id"], retried_message.raw_body) == (
        first_message.headers["webhook-id"],
        first_message.raw_body,
    )
    assert int(retried_message.headers["webhook-timestamp"]) == clock.now.timestamp()
    assert retried_message.is_signed


def test_message_interrupted_by_shutdown_is_resent_before_lease_expires(gateway, clock, receiver):
    receiver.gate = Gate()
    raise_alert(gateway.start())
    receiver.gate.wait_for(1)
    assert gateway.stop() == 0
    receiver.gate.open()
    clock.advance(seconds=2)
    gateway.start()

    first_message, retried_message = receiver.wait_for(2)
    assert retried_message.headers["webhook-id"] == first_message.headers["webhook-id"]


def test_hung_or_unreachable_receivers_block_no_call_or_other_receiver(gateway, new_receiver, unreachable_url):
    hung_receiver, _, healthy_receiver = (new_receiver(name).add_to(gateway) for name in ("hung", "gone", "alive"))
    hung_receiver.gate = Gate()
    gateway.env["GONE_URL"] = unreachable_url + SECRET_PATH
    raise_alert(gateway.start(), "first")
    hung_receiver.gate.wait_for(1)

    raise_alert(gateway, "second")

    assert get_alert_names(healthy_receiver.wait_for(2)) == ["first", "second"]
    wait_for_failures(gateway, 1)
    assert set(get_alert_names(hung_receiver.messages)) == {"first"}
    assert gateway.stop() == 0


def test_redirect_is_failure_and_is_not_followed(gateway, receiver, new_receiver):
    redirect_target = new_receiver("elsewhere")
    receiver.status = 307
    receiver.headers = {"location": redirect_target.url}

    assert gateway.run_cli("alerts", "--test", check=False).stdout == "pager: the webhook returned 307\n"
    assert redirect_target.messages == []


def test_alerts_test_command_reports_each_webhook_and_stores_no_alert(gateway, receiver, new_receiver, unreachable_url):
    new_receiver("gone").add_to(gateway, slack=True)
    result = gateway.start(env={"GONE_URL": unreachable_url + SECRET_PATH}).run_cli("alerts", "--test", check=False)

    assert result.returncode == 1
    assert "pager: delivered" in result.stdout
    assert "refused" in result.stdout.partition("gone: ")[2]
    assert not [secret for secret in gateway.secrets if secret in result.stdout + result.stderr]
    assert [(message.body["type"], message.is_signed) for message in receiver.messages] == [("alert.test", True)]
    assert list_alerts(gateway) == []


@pytest.mark.parametrize(
    ("env", "expected_error"),
    [
        ({"PAGER_URL": None}, "needs PAGER_URL, which is not set"),
        ({"PAGER_URL": "127.0.0.1/5b8e1d0c7a"}, "must start with https://"),
        ({"WEBHOOK_SECRET": "short"}, "16 bytes or more"),
        ({"WEBHOOK_SECRET": "whsec_this is not base64 at all"}, "16 bytes or more"),
    ],
)
def test_invalid_webhook_settings_prevent_startup(gateway, receiver, env, expected_error):
    result = gateway.run_cli("serve", env=env, check=False)

    assert result.returncode != 0
    assert expected_error in result.stderr
    assert not [value for value in env.values() if value and value in result.stderr]
