"""Anomaly alerts (surges, errors and sweeps) in a running gateway, and a policy's responses to them.

A gateway passes its calls to the detectors at shutdown, and one second after each time slot ends. A restart therefore
guarantees that the detectors have seen all earlier calls, and a clock that is stopped at the end of a slot makes them
run every second.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster import connect_to_node
from detection import NO_QUOTAS, configure_ten_cent_calls, generate_text, list_alerts, send_calls, wait_for_alerts
from harness import CHAT, PROMPT, get_status_and_guard, wait_until
from identity_provider import IdentityProvider, sign_token

pytest_plugins = ["detection.fixtures", "cluster.fixtures"]

# The number of one key's prompts that are sketched between two detector runs.
SAMPLE_SIZE = 32


def generate_baseline_prompt(seed):
    return generate_text(seed, 12, alphabet="abcdefgh", word_length=2)


def generate_sweep_prompt(seed):
    return generate_text(seed, 12, alphabet="stuvwxyz", word_length=2)


def send_prompts(caller, prompts):
    for prompt in prompts:
        send_calls(caller, 1, prompt=prompt)


def build_baseline(gateway, clock, callers, slot_count, calls_per_slot=1):
    """Sends baseline traffic, and then restarts the gateway with the clock at the end of a slot."""
    for _ in range(slot_count):
        for caller in callers:
            send_calls(caller, calls_per_slot)
        clock.advance(minutes=10)
    clock.advance(minutes=10, milliseconds=-1)
    gateway.restart()


def end_slot(gateway, clock):
    gateway.stop()
    clock.advance(minutes=10)
    gateway.start()


def test_surge_alert_opens_once_with_reasons_survives_restart_and_closes(gateway, clock, receiver):
    gateway.start(NO_QUOTAS)
    caller = gateway.create_key(tenant="acme")
    build_baseline(gateway, clock, [caller], slot_count=50)
    assert list_alerts(gateway) == []

    for _ in range(2):
        send_calls(caller, 60)
        end_slot(gateway, clock)
        wait_for_alerts(gateway, 3)

    raised_alerts = list_alerts(gateway)
    assert sorted((alert["scope"], alert["name"]) for alert in raised_alerts) == [
        ("deployment", ""),
        ("key", "app"),
        ("tenant", "acme"),
    ]
    [key_alert] = list_alerts(gateway, scope="key", signal="requests", open=True)
    assert key_alert["message"] == "Observed 6.0 requests a minute over ten minutes, against a baseline of 0.10."
    assert (key_alert["seen"], key_alert["usual"], key_alert["responses"]) == (
        pytest.approx(6),
        pytest.approx(0.1, rel=0.1),
        [],
    )
    assert key_alert["reasons"][0] in gateway.run_cli("alerts").stdout
    send_calls(caller, 1)

    clock.advance(hours=3)
    wait_until(lambda: not list_alerts(gateway, open=True))
    deliveries = [(message.body["type"], message.body["data"]["id"]) for message in receiver.wait_for(6)]
    assert sorted(deliveries) == sorted(
        (kind, alert["id"]) for kind in ("alert.opened", "alert.closed") for alert in raised_alerts
    )


def test_on_alert_throttles_or_freezes_only_surging_key_until_unfrozen(gateway, clock):
    policies = {name: {"on_alert": name, "requests": {"minute": 60}} for name in ("throttle", "freeze")}
    gateway.start(policies=policies)
    throttled_caller, frozen_caller = (gateway.create_key(name, policy=name) for name in policies)
    idle_caller = gateway.create_key("quiet", policy="freeze")
    build_baseline(gateway, clock, [throttled_caller, frozen_caller], slot_count=50)

    send_calls(idle_caller, 1)
    send_calls(throttled_caller, 60)
    send_calls(frozen_caller, 60)
    end_slot(gateway, clock)
    responses = {alert["name"]: alert["responses"] for alert in wait_for_alerts(gateway, 2, scope="key")}
    assert responses == {
        "throttle": ["key `throttle` is throttled to 6 requests a minute"],
        "freeze": ["key `freeze` is frozen"],
    }
    audit_records = gateway.call_admin_api("GET", "/admin/audit").json()["audit"]
    assert sorted(entry["action"] for entry in audit_records if entry["by"] == "detector") == ["freeze", "throttle"]

    clock.advance(hours=3)
    wait_until(lambda: not list_alerts(gateway, open=True))
    gateway.restart()
    assert [throttled_caller.call(CHAT).status_code for _ in range(7)] == [200] * 6 + [429]
    assert get_status_and_guard(frozen_caller.call(CHAT)) == (403, "frozen")
    send_calls(idle_caller, 1)

    for caller in throttled_caller, frozen_caller:
        gateway.call_admin_api("DELETE", f"/admin/keys/{caller.name}/freeze").raise_for_status()
        send_calls(caller, 7)


def test_on_alert_freezes_jwt_subject_without_stored_key(gateway, clock):
    with IdentityProvider() as issuer:
        gateway.start({"on_alert": "freeze"}, identity={"corp": issuer.settings})
        jwt_caller = gateway.create_caller(sign_token(exp=int(clock.now.timestamp()) + 86_400))
        build_baseline(gateway, clock, [jwt_caller], slot_count=50)
        send_calls(jwt_caller, 60)
        end_slot(gateway, clock)

        wait_for_alerts(gateway, name="corp:ada")
        assert get_status_and_guard(jwt_caller.call(CHAT)) == (403, "frozen")


def test_provider_errors_raise_alert_without_freezing_key(gateway, provider, clock):
    caller = gateway.start({"on_alert": "freeze"}, upstreams={"openai": {"breaker": False}}).create_key()
    build_baseline(gateway, clock, [caller], slot_count=10, calls_per_slot=30)

    provider.set_script(status=500)
    assert all(caller.call(CHAT).is_server_error for _ in range(15))
    end_slot(gateway, clock)

    [alert] = wait_for_alerts(gateway, scope="key")
    assert (alert["signal"], alert["reasons"], alert["responses"]) == ("errors", ["errors: 15", "timeouts: 0"], [])
    provider.set_script()
    send_calls(caller, 1)


def test_shared_new_template_raises_one_sweep_alert_excluding_batch_keys(gateway, clock, receiver):
    gateway.start(NO_QUOTAS, policies={"trial": {"on_alert": "freeze"}, "jobs": {"batch": True}})
    for key_index in range(12):
        send_prompts(
            gateway.create_key(f"baseline-{key_index}"),
            (generate_baseline_prompt(f"{key_index}/{index}") for index in range(SAMPLE_SIZE)),
        )
    gateway.restart()
    clock.advance(hours=2)

    templates = {"trial": f"Explain step by step {PROMPT}:", "jobs": "Put this ticket into one class:"}
    callers_by_policy = {
        policy: [gateway.create_key(f"{policy}-{index}", policy=policy) for index in range(5)] for policy in templates
    }
    for policy, template in templates.items():
        for caller in callers_by_policy[policy]:
            send_prompts(caller, (f"{template} {generate_text(f'{caller.name}/{index}', 8)}" for index in range(28)))
    gateway.restart()

    [alert] = list_alerts(gateway)
    assert (alert["signal"], alert["scope"]) == ("sweep", "deployment")
    assert alert["keys"] == [caller.name for caller in callers_by_policy["trial"]]
    assert "template share: 100% of prompts, baseline 0%" in alert["reasons"]
    assert {get_status_and_guard(caller.call(CHAT)) for caller in callers_by_policy["trial"]} == {(403, "frozen")}
    assert receiver.wait_for(1)[0].body["data"]["keys"] == alert["keys"]
    stored_bytes = b"".join(file.read_bytes() for file in gateway.data_dir.iterdir() if file.is_file())
    assert PROMPT.encode() not in stored_bytes


@pytest.fixture
def nodes_and_receiver(new_gateway, new_receiver, server):
    """Two gateways that share a store, and the webhook receiver of both."""
    nodes = [new_gateway(), new_gateway()]
    receiver = new_receiver("pager")
    for node in nodes:
        receiver.add_to(node.configure(NO_QUOTAS, store=server.url))
    return nodes, receiver


def is_delivery_queue_empty(server):
    return not [name for name in server.list_keys() if "delivery" in name]


def test_two_gateways_raise_and_deliver_budget_alert_once(nodes_and_receiver, server, provider):
    nodes, receiver = nodes_and_receiver
    for node in nodes:
        configure_ten_cent_calls(node, provider).start({"spend": {"total": 1}})
    first_caller = nodes[0].create_key()
    callers = [first_caller, connect_to_node(nodes[1], first_caller)]

    for caller in callers * 4:
        send_calls(caller, 1)
    # The alert is raised after the response, so the other gateway could raise it first with a later amount.
    wait_for_alerts(nodes[0])
    for caller in callers:
        send_calls(caller, 1)
    wait_for_alerts(nodes[0])
    assert [get_status_and_guard(caller.call(CHAT)) for caller in callers] == [(402, "spend")] * 2

    receiver.wait_for(3)
    wait_until(lambda: is_delivery_queue_empty(server))
    assert [(alert["seen"], alert["open"]) for alert in wait_for_alerts(nodes[1], 2)] == [(0.8, False), (1, True)]
    deliveries = sorted((message.body["data"]["seen"], message.body["type"]) for message in receiver.messages)
    assert deliveries == [(0.8, "alert.closed"), (0.8, "alert.opened"), (1, "alert.opened")]


def test_sweep_split_across_two_gateways_alerts_once_and_freezes_on_both(nodes_and_receiver, server):
    nodes, receiver = nodes_and_receiver
    for node in nodes:
        node.start({"on_alert": "freeze"})
    first_caller = nodes[0].create_key()
    callers = [first_caller, connect_to_node(nodes[1], first_caller)]

    with ThreadPoolExecutor() as pool:
        for round_index, generate_prompt in enumerate([generate_baseline_prompt] * 6 + [generate_sweep_prompt] * 2):
            batches = [
                [generate_prompt(f"{round_index}/{node_index}/{index}") for index in range(SAMPLE_SIZE)]
                for node_index in range(2)
            ]
            list(pool.map(send_prompts, callers, batches))
            list(pool.map(lambda node: node.restart(), nodes))
            if generate_prompt is generate_baseline_prompt:
                assert list_alerts(nodes[0]) == []

    [alert] = json.loads(nodes[1].run_cli("alerts", "--json").stdout)
    assert (alert["signal"], alert["name"]) == ("sweep", "app")
    assert "differ from its own baseline" in alert["message"]
    reasons = [reason.partition(":")[0] for reason in alert["reasons"]]
    assert reasons == ["drift", "novelty", "template share", "single turns", "output to input"]
    wait_until(lambda: [get_status_and_guard(caller.call(CHAT)) for caller in callers] == [(403, "frozen")] * 2)
    wait_until(lambda: is_delivery_queue_empty(server))
    assert [message.body["data"]["id"] for message in receiver.messages] == [alert["id"]]
