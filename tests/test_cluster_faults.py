"""With three gateways under load, the provider's bill stays within the budget under each injected fault."""

import shutil
import signal

import pytest

from cluster import OK, STORE_REFUSAL, Relay, get_startup_error, is_ready
from cluster.cluster_fixture import BUDGET_NANOS
from cluster.load import CALLERS_PER_NODE
from cluster.parallel import run_concurrently
from cluster.server import SENTINEL_SERVICE, SentinelGroup, start_store_cluster
from harness import CHAT, get_status_and_guard, wait_until

pytest_plugins = ["cluster.parallel"]


@run_concurrently
def test_killed_node_has_holds_charged_and_concurrency_permits_released(cluster):
    faulty_node, *healthy_nodes = cluster.start(cluster.new_server().url)
    cluster.stall_two_calls(faulty_node)
    assert cluster.call_with_limited_key(healthy_nodes[0]) == (429, "concurrency")
    cluster.load.send_burst()
    faulty_node.kill()
    cluster.load.send_burst()

    cluster.wait_for_takeover(healthy_nodes[0])
    assert cluster.call_with_limited_key(healthy_nodes[1]) == OK
    assert len(healthy_nodes[0].call_admin_api("GET", "/admin/status").json()["gateways"]) == 2
    cluster.exhaust_budget_and_verify(healthy_nodes, lost_call_count=2 + CALLERS_PER_NODE)


@run_concurrently
def test_paused_node_corrects_charged_holds_after_resuming(cluster):
    faulty_node, *healthy_nodes = cluster.start(cluster.new_server().url)
    cluster.stall_two_calls(faulty_node)
    cluster.load.send_burst()
    faulty_node.process.send_signal(signal.SIGSTOP)
    cluster.load.send_burst()
    cluster.wait_for_takeover(healthy_nodes[0])

    cluster.load.send_burst()
    faulty_node.process.send_signal(signal.SIGCONT)
    cluster.finish_stalled_calls()
    cluster.exhaust_budget_and_verify()
    faulty_node.wait_for_log("this gateway was marked dead")


@pytest.mark.parametrize("is_marked_dead", [False, True], ids=["responses-lost", "until-marked-dead"])
@run_concurrently
def test_partitioned_node_refuses_calls_and_settles_after_recovery(cluster, is_marked_dead):
    relay = cluster.enter_context(Relay(server := cluster.new_server()))
    faulty_node, *healthy_nodes = cluster.start(server.url, first_node_store=relay.url)
    cluster.stall_two_calls(faulty_node)
    cluster.load.send_burst()
    (relay.block_traffic if is_marked_dead else relay.block_responses)()
    served_count = cluster.load.result_counts[faulty_node][OK]
    wait_until(lambda: not is_ready(faulty_node))
    cluster.load.wait_for_result(STORE_REFUSAL, [faulty_node])
    cluster.load.send_burst()
    if is_marked_dead:
        cluster.wait_for_takeover(healthy_nodes[0])
    cluster.finish_stalled_calls()
    # Each of the node's callers may have had one call admitted before the partition.
    assert cluster.load.result_counts[faulty_node][OK] <= served_count + CALLERS_PER_NODE

    relay.restore_traffic()
    cluster.exhaust_budget_and_verify()


@pytest.mark.parametrize("trigger", ["killed", "paused", "manual"])
@run_concurrently
def test_sentinel_failover_loses_no_data(cluster, trigger):
    sentinel_group = SentinelGroup(cluster.new_server)
    cluster.stall_two_calls(cluster.start(sentinel_group.url)[0])
    old_primary = sentinel_group.primary
    cluster.load.send_burst()
    if trigger == "manual":
        sentinel_group.sentinel.client.execute_command("SENTINEL", "FAILOVER", SENTINEL_SERVICE)
    else:
        old_primary.process.send_signal(signal.SIGKILL if trigger == "killed" else signal.SIGSTOP)
    wait_until(lambda: sentinel_group.primary is not old_primary)
    old_primary.process.send_signal(signal.SIGCONT)

    cluster.finish_stalled_calls()
    cluster.exhaust_budget_and_verify()


@run_concurrently
def test_gateways_find_slot_primary_and_follow_cluster_failover(cluster):
    slot_primary, replica, other_primary = start_store_cluster(cluster.new_server)
    cluster.start(other_primary.url, first_node_store=replica.url)
    cluster.load.send_burst()
    replica.client.execute_command("CLUSTER", "FAILOVER")
    wait_until(lambda: slot_primary.client.info("replication")["role"] == "slave")
    cluster.exhaust_budget_and_verify()
    assert ("meta" in replica.list_keys(), other_primary.list_keys()) == (True, [])


@run_concurrently
def test_calls_in_flight_complete_during_store_outage_and_are_charged_afterwards(cluster):
    nodes = cluster.start((server := cluster.new_server()).url)
    cluster.stall_two_calls(nodes[0])
    cluster.load.send_burst()
    server.kill()
    cluster.load.wait_for_result(STORE_REFUSAL, nodes)
    assert not any(map(is_ready, nodes))
    assert {node.http.get(node.url + "/healthz").status_code for node in nodes} == {200}
    cluster.finish_stalled_calls()

    server.start()
    cluster.exhaust_budget_and_verify()


@run_concurrently
def test_flushed_store_does_not_reset_budget_even_after_restart(cluster):
    nodes = cluster.start((server := cluster.new_server()).url)
    cluster.load.send_burst()
    server.client.flushall()
    cluster.load.wait_for_result(STORE_REFUSAL, nodes)
    cluster.load.stop()
    billed_nanos = cluster.provider.billed_nanos
    assert [get_status_and_guard(node.create_caller(cluster.limited_caller.key).call(CHAT)) for node in nodes] == [
        STORE_REFUSAL
    ] * 3

    for node, stop_signal in (nodes[0], signal.SIGTERM), (nodes[1], signal.SIGKILL):
        node.stop(stop_signal)
        message = get_startup_error(node)
        assert "is empty, but previously had data" in message
        assert str(node.data_dir / "store-seen") in message
    assert cluster.provider.billed_nanos == billed_nanos <= BUDGET_NANOS


@run_concurrently
def test_rolled_back_store_is_rejected_until_latest_data_is_restored(cluster):
    def restart_from_snapshot(snapshot_name):
        shutil.rmtree(server.directory)
        shutil.copytree(cluster.directory / snapshot_name, server.directory)
        server.start()

    nodes = cluster.start((server := cluster.new_server()).url)
    shutil.copytree(server.directory, cluster.directory / "older")
    # A report also writes to the store. A gateway with no write since the snapshot could not detect the rollback.
    assert [node.get_spent() for node in nodes] == [0] * 3
    cluster.load.send_burst()
    server.kill()
    shutil.copytree(server.directory, cluster.directory / "newest")
    restart_from_snapshot("older")
    for node in nodes:
        node.wait_for_log("has lost writes")
    cluster.load.wait_for_result(STORE_REFUSAL, nodes)

    server.kill()
    restart_from_snapshot("newest")
    cluster.exhaust_budget_and_verify()
